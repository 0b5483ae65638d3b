"""A fit averages a range of starts with fewer nodes, and must still be right."""

import jax
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import ddm
from jaxattn.ddm import _observed


@pytest.mark.computes_much
@pytest.mark.parametrize(("resolution", "leniency"), [(1, 10), (2, 1)])
def test_wide_ranges_and_strong_drifts_against_a_plain_average(resolution, leniency):
    random, count = np.random.default_rng(0), 3000
    height, drift = np.exp(random.uniform(-1.5, 1.2, count)), random.normal(0, 6, count)
    width, t = 2 * height * random.uniform(0.6, 0.98, count), np.exp(random.uniform(-5, 1, count))
    choice = random.integers(2, size=count)

    def model(**options):
        return ddm.DDM(drift, ddm.Constant(height), drift_sd=1.0, **options)

    nodes, weights = np.polynomial.legendre.leggauss(300)
    each = model(start=width * nodes[:, None] / 2).log_prob(t, choice)
    expected = jax.nn.logsumexp(each, 0, weights[:, None] / 2)
    own = model(start_range=width, resolution=resolution)
    found = jax.jit(lambda t: _observed.log_likelihood(own, t, choice, None).value)(t)
    assert_allclose(found, expected, atol=leniency * 1e-4, rtol=leniency * 2e-5)
