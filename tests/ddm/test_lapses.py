import jax
import numpy as np
import pytest
from comparisons import assert_allclose
from scipy import stats

from jaxattn import ddm

LATEST, TAIL = 2.0, 0.25
TIMES = np.array([0.1, 1.9, 2.0, 2.5, 40.0, 1174.8])


def guessing(lapse=1.0):
    return ddm.DDM(1.0, ddm.Constant(1.0), lapse=lapse, lapse_max=LATEST, lapse_tail=TAIL)


def mixed(method, *arguments):
    """The same distribution from SciPy's: a uniform, and a Pareto that joins it."""
    parts = stats.uniform(0, LATEST), stats.pareto((1 - TAIL) / TAIL, scale=LATEST)
    plateau, tail = (getattr(part, method)(*arguments) for part in parts)
    return (1 - TAIL) * plateau + TAIL * tail


def test_a_tail_of_lapses_is_a_pareto_that_joins_the_plateau():
    model, off_the_join = guessing(), TIMES != LATEST
    density = np.exp(model.log_prob(TIMES, 1))
    assert_allclose(density[off_the_join], mixed("pdf", TIMES[off_the_join]) / 2, rtol=1e-12)
    assert_allclose(density[2], density[1], rtol=1e-12)
    assert_allclose(model.survival(TIMES), mixed("sf", TIMES), rtol=1e-12)
    # The plateau's first two moments are 1 and 4/3, and the Pareto's 3 and 12.
    assert_allclose([model.mean(), model.variance()], [1.5, 4 - 1.5**2], rtol=1e-12)
    assert model.moment(3) == np.inf


@pytest.mark.parametrize(
    "draw", [ddm.DDM.sample, lambda m, k, n: ddm.simulate_paths(k, m, n, horizon=1e3)]
)
def test_drawn_lapses_have_the_tail(draw):
    rt = draw(guessing(), jax.random.key(0), (20_000,))[0]
    assert stats.kstest(np.asarray(rt), lambda t: mixed("cdf", t)).pvalue > 0.01


def test_a_tail_is_a_share():
    with pytest.raises(ValueError, match="lapse_tail"):
        ddm.DDM(1.0, ddm.Constant(1.0), lapse_tail=1.0)
