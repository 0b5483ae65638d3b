"""A failed element can be masked out of a derivative, and spoils it otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import BinaryChoice, attention, deadline, learning, stopping
from jaxattn._numerics.checks import shield, spoil
from jaxattn.attention import providers

FIRST = [jax.jacrev, jax.jacfwd]


def root_of_product(shared, own):
    failed = ~(own > 0)
    safe_shared, safe_own = shield((shared, own), failed)
    return spoil(jnp.sqrt(safe_shared * safe_own), failed, (shared, own))


@pytest.mark.parametrize(
    "function", [root_of_product, jax.vmap(jax.jit(root_of_product), (None, 0))]
)
@pytest.mark.parametrize("inner", FIRST)
@pytest.mark.parametrize("outer", [lambda function: function, *FIRST])
def test_a_failure_spoils_derivatives_of_either_order_unless_masked(function, inner, outer):
    def total(x):
        values = function(x[0], x[1:])
        return (jnp.where(jnp.isnan(values), 0, values) ** 3).sum()

    x = jnp.array([2.0, 3.0, -1.0, jnp.nan])
    masked, expected, unmasked = (
        jax.jit(outer(inner(each)))(x)
        for each in (total, lambda x: (x[0] * x[1]) ** 1.5, lambda x: function(x[0], x[1:]).sum())
    )
    assert_allclose(masked, expected)
    diagonal = unmasked if unmasked.ndim == 1 else jnp.diag(unmasked)
    assert np.isnan(diagonal[np.array([0, 2, 3])]).all()


def prior(shared, own):
    """Indefinite for a large `own`."""
    return jnp.array([[2 * shared, own], [own, 1.5]]), jnp.array([1.0, shared])


def screening(shared, own):
    rates = jnp.array([[0, 0.1 * shared], [0.5, 0]]), jnp.array([[0, own], [0.1, 0]])
    costs = {"false_alarm_cost": 10, "miss_cost": 12 * shared, "event_cost": 14, "delay_cost": 0.05}
    return deadline.Problem.from_rates(*rates, 0.03, 2, sample_cost=0.1, **costs)


def diffusion(shared, own):
    costs = dict.fromkeys(deadline.problem.COSTS, 1)
    return deadline.Problem.from_diffusion(0, shared, own, 1.5, 2, levels=[0, 1, 2], **costs)


def policy(shared, own):
    return deadline.solve(screening(shared, own), points=128, tolerance=0.5)


def stopped(shared, own):
    found = stopping.solve(own / 10, lambda t: 2 / (1 + shared * t))
    return found.belief(shared) + found.value(shared / 9)


def chooser(shared, own):
    return BinaryChoice(jnp.array([0.1 * shared, 0]), prior(shared, own)[0], 0.05 * shared)


def normal(shared, own):
    return learning.Independent(jnp.array([0, shared]), jnp.array([own, shared]))


def correlated(shared, own):
    return learning.Correlated(jnp.array([0, shared]), prior(shared, own)[0])


def beta(shared, own):
    return learning.Beta(jnp.array([own, shared]), jnp.array([shared, 2]))


def trip(shared, own):
    roads = learning.Network([("a", "b"), ("a", "b")], "a", "b")
    return learning.trip_cost(jax.random.key(0), roads, [1, shared], own, "junction").value


# A function of a shared number and of each element's own, and a value of that which makes it fail.
QUICK = {
    "attention.solve": (lambda s, x: attention.solve(*prior(s, x), s).variance, 5),
    "posterior": (lambda s, x: attention.posterior_variance(*prior(s, x), jnp.ones(2)), 5),
    "two_sources": (lambda s, x: attention.two_sources(*prior(s, x)).switch_time, 5),
    "uncertain": (lambda s, x: stopping.UncertainDifference(x / 10, s).belief(s), -1),
    "uncertain's time": (lambda s, x: stopping.UncertainDifference(0.1, s)(x), -1),
    "certain": (lambda s, x: stopping.CertainDifference(x / 10, s).value(), -1),
    "online": (
        lambda s, x: learning.online_knowledge_gradient(normal(s, x), s, remaining=s)[0],
        -1,
    ),
    "beta": (lambda s, x: learning.knowledge_gradient(beta(s, x), repeats=9)[0], -1),
    "update": (lambda s, x: normal(s, x).update(0, s, s).mean[0], -1),
    "beta's entropy": (lambda s, x: beta(s, x).entropy() + beta(s, x).variance[0], -1),
}
SLOW = {
    "path.variance": (lambda s, x: attention.path(*prior(s, x)).variance(s), 5),
    "path.starts": (lambda s, x: attention.path(*prior(s, x)).starts[1], 5),
    "myopic": (lambda s, x: attention.myopic_sequence(*prior(s, x), 2).variances[1], 5),
    "payoffs": (lambda s, x: providers.payoffs(*prior(s, x), 1.0, s)[0], 5),
    "stopping.solve": (stopped, -1),
    "implied_cost": (lambda s, x: stopping.implied_cost([s, 1, x], [0, 1, 2], prior_sd=s)[1], -1),
    "correlated": (lambda s, x: learning.knowledge_gradient(correlated(s, x), s)[0], 5),
    "correlated update": (lambda s, x: correlated(s, x).update(0, s, s).mean[1], 5),
    "gittins_normal": (lambda s, x: learning.gittins_normal(s, x, s, 0.5), -1),
    "gittins_bernoulli": (lambda s, x: learning.gittins_bernoulli(x, s, 0.5), -1),
    "optimum": (lambda s, x: learning.optimum(learning.Problem(beta(s, x), 2)).value, -1),
    "trip_cost": (trip, -1),
    "deadline.solve": (lambda s, x: policy(s, x).risk(0.4 * s, 0), -1),
    "deadline's prior": (lambda s, x: policy(s, 0.5).risk_parts(x, 0).miss, 2),
    "filter_beliefs": (
        lambda s, x: deadline.filter_beliefs(screening(s, 1), x, [0, 2], [0, 1])[1],
        2,
    ),
    "diffusion": (lambda s, x: deadline.surprise(diffusion(s, x), 0.4 * s, 0, 2), -1),
    "BinaryChoice": (lambda s, x: chooser(s, x).value(), 5),
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_every_subject_lets_a_failure_be_masked(name):
    function, bad = (QUICK | SLOW)[name]

    @jax.jit
    def evaluate(shared, own, weights):
        values, pull_back = jax.vjp(jax.vmap(function), shared, own)
        return values, *pull_back(weights)

    # The last four elements give finite differences.
    step = 1e-5
    shared = 1.1 + step * np.array([0, 0, 0, 1, -1, 0, 0])
    own = np.array([0.4, bad, np.nan, 0.4, 0.4, 0.4 + step, 0.4 - step])
    values, by_shared, by_own = evaluate(shared, own, np.eye(7)[0])
    assert np.flatnonzero(np.isnan(values)).tolist() == [1, 2]
    slopes = (values[3::2] - values[4::2]) / (2 * step)
    assert_allclose([by_shared.sum(), by_own.sum()], slopes, rtol=2e-3)
    _, by_shared, by_own = evaluate(shared, own, np.ones(7))
    assert np.isnan([by_shared[1], by_own[1]]).all()
    assert np.isfinite([by_shared[0], by_own[0]]).all()


def test_masking_over_batch_axes():
    def total(weights, covariances):
        found = attention.solve(covariances, weights, 1.0)
        return jnp.where(found.converged, found.variance, 0).sum()

    covariances = np.array([np.eye(2), [[1, 2], [2, 1]], np.full((2, 2), np.nan)])
    by_weight, by_covariance = jax.jit(jax.grad(total, (0, 1)))(np.ones(2), covariances)
    # Each source gets 1/2, which leaves it a variance of 2/3.
    assert_allclose(by_weight, [4 / 3, 4 / 3])
    assert_allclose(by_covariance, [np.full((2, 2), 4 / 9), np.zeros((2, 2)), np.zeros((2, 2))])
