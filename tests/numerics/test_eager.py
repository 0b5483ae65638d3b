"""Eager calls are compiled apart from JAX's own rules, so each is compared with those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose

import jaxattn
from jaxattn import ddm, races
from jaxattn._numerics import eager

X, Y = np.array([0.3, 1.2, -0.7]), np.array([0.5, 0.1, 2.0])


def plain(x, y, power):
    wave = jnp.sin(x) * y**power
    return {"wave": wave, "sum": wave.sum() * x[0], "fixed": jax.lax.stop_gradient(x), "n": power}


quick = eager.jit(lambda *_: True)(plain)


def total(f):
    return lambda x, y=Y: f(x, y, 2)["wave"] @ jnp.arange(3.0) + f(x, y, 3)["sum"]


TRANSFORMATIONS = {
    "value": lambda f: f(X),
    "grad": lambda f: jax.grad(f, (0, 1))(X, Y),
    "jvp": lambda f: jax.jvp(f, (X,), (Y,)),
    "jacfwd": lambda f: jax.jacfwd(f)(X),
    "jacrev": lambda f: jax.jacrev(f)(X),
    "hessian": lambda f: jax.hessian(f)(X),
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x).sum())(X),
    "two derivatives at once": lambda f: jax.grad(lambda y: jax.grad(f)(X, y).sum())(Y),
    "vmap": lambda f: jax.vmap(f)(np.stack([X, Y])),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f))(np.stack([X, Y])),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum())(np.stack([X, Y])),
    "jit of grad": lambda f: jax.jit(jax.grad(f))(X),
    "a constant under jit": lambda f: jax.jit(lambda z: z * jax.grad(f)(X))(2.0),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f))(X),
    "a kept pullback, under jit": lambda f: jax.jit(jax.vjp(f, X)[1])(1.0),
    "a kept linear map, under jit": lambda f: jax.jit(jax.linearize(f, X)[1])(Y),
    "a derivative of the linear map": lambda f: jax.grad(jax.linearize(f, X)[1])(Y),
    "a derivative of the pullback": lambda f: jax.jacfwd(jax.vjp(f, X)[1])(1.0),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_transformation_gives_what_it_does_of_the_plain_function(name):
    found, expected = (jax.tree.leaves(TRANSFORMATIONS[name](total(f))) for f in (quick, plain))
    for mine, theirs in zip(found, expected, strict=True):
        assert_allclose(mine, theirs, rtol=1e-13)


def test_what_has_no_derivative_stays_concrete():
    def loss(x):
        found = quick(x, Y, 2)
        assert found["n"] == 2
        assert np.array_equal(found["fixed"], X)
        return found["wave"].sum()

    assert_allclose(jax.grad(loss)(X), np.cos(X) * Y**2)


def test_a_result_that_is_not_used_adds_no_nan():
    both = eager.jit()(lambda x: (jnp.sqrt(x), 3 * x))
    assert jax.grad(lambda x: both(x)[1])(0.0) == 3


def test_integers_and_constant_results_have_no_derivative():
    scaled = eager.jit()(lambda x, count: (x * count, jnp.floor(jax.lax.stop_gradient(x))))
    count = jnp.array(3)
    assert jax.grad(lambda *a: scaled(*a)[0], (0, 1), allow_int=True)(2.0, count)[0] == 3
    changes = (1.0, np.zeros((), jax.dtypes.float0))
    assert jax.jvp(lambda *a: scaled(*a)[0], (2.0, count), changes)[1] == 3
    assert jax.grad(lambda x: x * scaled(x, count)[1])(2.5) == 2
    assert jax.grad(lambda x: x * eager.jit()(lambda x: x > 0)(x))(2.5) == 1


def test_a_users_function_may_close_over_what_is_differentiated():
    apply = eager.jit()(lambda function, x: function(x))
    assert_allclose(jax.grad(lambda a: apply(lambda x: a * x, X).sum())(2.0), X.sum())
    # Here the function's value is concrete, though what it reads is traced.
    held = jax.grad(lambda a: a * apply(lambda x: jax.lax.stop_gradient(a) * x, X).sum())
    assert_allclose(held(2.0), 2 * X.sum())
    batched = jax.vmap(lambda a: apply(lambda x: a * x, X))
    assert_allclose(batched(Y), np.outer(Y, X))


def test_a_users_own_rule_for_the_gradient_is_followed():
    @jax.custom_vjp
    def odd(x):
        return x

    odd.defvjp(lambda x: (x, None), lambda _, weight: (7 * weight,))
    assert jax.grad(lambda x: eager.jit()(lambda f, x: 2 * f(x))(odd, x))(1.0) == 14


def test_a_models_eager_gradient_is_the_compiled_one():
    rt = np.r_[np.linspace(0.4, 3, 40), np.nan]

    def loss(model):
        return jnp.where(np.isnan(rt), 0, model.log_prob(rt, 1)).sum()

    model = ddm.DDM(np.linspace(0, 1, 41), ddm.Hyperbolic(0.6, 0.15), non_decision=0.3)
    found, expected = (jax.tree.leaves(f(model)) for f in (jax.grad(loss), jax.jit(jax.grad(loss))))
    for mine, theirs in zip(found, expected, strict=True):
        assert_allclose(mine, theirs, rtol=1e-9, atol=1e-9)


CALLS = {
    "a race": lambda rt: races.LBA(np.stack([rt, 1 + 0 * rt], -1), 1.0, 0.5).log_prob(rt, 1),
    "attributes": lambda rt: jaxattn.AttributeChoice(np.eye(2), [1, 0.5], 0.05).log_prob(
        rt, 1, np.stack([rt, 1 - rt], -1)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_another_number_of_trials_compiles_nothing(name, caplog):
    rt = np.linspace(0.4, 3, 60)
    whole = CALLS[name](rt)
    with jax.log_compiles():
        part = CALLS[name](rt[:50])
    assert not [line for line in caplog.messages if "Compiling" in line and "stage" not in line]
    assert_allclose(part, np.asarray(whole)[:50], rtol=1e-12)
