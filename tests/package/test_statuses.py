"""What every subject does alike: statuses, and the check of counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import attention, deadline, learning, stopping
from jaxattn._numerics.checks import whole_number


def screening(cost, horizon=2):
    costs = {"false_alarm_cost": 10, "miss_cost": 12, "delay_cost": 0.05, "event_cost": 14}
    kernels = [[0.9, 0.1], [0.5, 0.5]], [[0.5, 0.5], [0.1, 0.9]]
    return deadline.Problem(*kernels, 0.03, horizon, sample_cost=cost, **costs)


@pytest.mark.parametrize("subject", [attention, deadline, stopping])
def test_statuses_share_their_numbering_and_have_messages(subject):
    assert (subject.Status.OK, subject.Status.NOT_CONVERGED) == (0, 1)
    assert subject.Status(jnp.int8(0)).message == "ok"
    assert len({status.message for status in subject.Status}) == len(subject.Status)


@pytest.mark.parametrize(
    ("subject", "solve"),
    [
        (attention, lambda x: attention.solve(jnp.eye(2), jnp.ones(2), x)),
        (attention, lambda x: attention.path(jnp.eye(2), jnp.ones(2), x)),
        pytest.param(deadline, lambda x: deadline.solve(screening(x)), marks=pytest.mark.slow),
        pytest.param(
            stopping, lambda x: stopping.solve(x, lambda t: 2 / (1 + t)), marks=pytest.mark.slow
        ),
    ],
)
def test_bad_input_raises_or_under_a_trace_marks_its_own_element(subject, solve):
    found = jax.vmap(solve)(jnp.array([0.1, -1.0]))
    assert found.converged.tolist() == [True, False]
    assert found.status.dtype == jnp.int8
    assert subject.Status(found.status[1]).name.startswith("BAD_")
    with pytest.raises(ValueError, match="must be"):
        solve(-1.0)


@pytest.mark.parametrize("value", [1000, 1e3, np.int16(1000), np.float64(1000), np.array(1000)])
def test_a_count_may_be_any_whole_number(value):
    assert repr(whole_number("size", value)) == "1000"


@pytest.mark.parametrize("value", [2.5, -1, True, "3", None, np.nan, np.inf, [3], 10**9])
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("observations", lambda n: attention.myopic_sequence(np.eye(2), np.ones(2), n)),
        ("horizon", lambda n: screening(1, n)),
        ("candidates", learning.secretary),
        ("resolution", lambda n: stopping.solve(1, lambda t: 2 / (1 + t), resolution=n)),
    ],
)
def test_a_bad_count_is_refused_in_the_same_words(name, use, value):
    with pytest.raises(ValueError, match=rf"^{name} must be a whole number from \d to [\d,]+, but"):
        use(value)


def test_a_traced_count_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="is traced; make it static"):
        jax.jit(learning.secretary)(5)


@pytest.mark.slow
def test_a_paths_variance_has_the_derivatives_of_the_solvers():
    def by_path(covariance, weights, budget):
        return attention.path(covariance, weights).variance(budget)

    def by_solver(*arguments):
        return attention.solve(*arguments).variance

    arguments = jnp.array([[10.0, -3], [-3, 1]]), jnp.array([1.0, 4]), 0.5
    found, expected = (jax.value_and_grad(f, (0, 1, 2))(*arguments) for f in (by_path, by_solver))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), found, expected)
