"""Probabilities, moments, quantiles and samples, against closed forms and SciPy."""

import jax
import numpy as np
import pytest
import shapes
from comparisons import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxattn import ddm


@pytest.fixture
def full_model():
    return ddm.DDM(0.8, ddm.Hyperbolic(0.6, 0.15), 1.1, 0.2, 0.3, lapse=0.05, lapse_max=4.0)


@pytest.mark.parametrize("float64", [True, False])
def test_textbook_values(float64):
    with jax.enable_x64(float64):
        model = ddm.DDM(1.0, ddm.Constant(1.0))
        assert_allclose([model.choice_probability(), model.mean()], [0.880797, 0.761594], atol=2e-6)


@pytest.mark.slow
def test_closed_forms_for_an_array_of_drifts():
    drift = np.array([-40, -3, -0.2, 0.01, 1, 12])
    model = ddm.DDM(drift, ddm.Constant(1.5))
    assert_allclose(model.choice_probability(), 1 / (1 + np.exp(-3 * drift)), rtol=1e-6)
    assert_allclose(model.mean(), 1.5 / drift * np.tanh(1.5 * drift), rtol=1e-6)
    variance = 1.5 / drift**3 * (np.tanh(1.5 * drift) - 1.5 * drift / np.cosh(1.5 * drift) ** 2)
    assert_allclose(model.variance(), variance, rtol=1e-6)


def test_start_near_a_boundary():
    model = ddm.DDM(-2.0, ddm.Constant(0.5), start=np.array([0, 0.47, 0.49]))
    assert_allclose(model.cdf(0.7, 0), [0.871199, 0.112877, 0.039139], atol=1e-6)


@pytest.mark.parametrize(("drift", "rate"), [(0.0, 1.0), (3.0, 5.0)])
def test_closing_boundary_decides_every_trial(drift, rate):
    model = ddm.DDM(drift, ddm.Linear(1.0, rate))
    assert_allclose(model.cdf(1 / rate), 1, atol=1e-7)
    assert model.survival(1 / rate) == 0


@pytest.mark.slow
def test_growing_boundary_reports_its_undecided_mass():
    model = ddm.DDM(0.0, ddm.Linear(1.0, -0.5))
    # Doob's formula for never leaving the wedge.
    expected = sum((-1) ** k * np.exp(-(k**2)) for k in range(-8, 9))
    assert_allclose([model.undecided_probability(), model.survival(np.inf)], expected, atol=1e-6)
    assert np.isinf(model.quantile(0.8))
    rt, choice = model.sample(jax.random.key(0), 20_000)
    assert_array_equal(np.isinf(rt), choice == -1)
    assert_allclose(np.isinf(rt).mean(), expected, atol=0.012)


def test_a_mean_that_diverges_is_infinite():
    assert np.isinf(ddm.DDM(0.5, ddm.Linear(1.0, -0.5)).mean())


@pytest.mark.parametrize("name", shapes.NAMES)
@pytest.mark.slow
def test_total_mass_is_one(name):
    for parameters, start, drift, _ in shapes.at_random(name, 12, seed=4):
        model = ddm.DDM(3 * drift, shapes.build(name, parameters), start=start)
        assert_allclose(model.cdf(np.inf), 1, atol=1e-5)


def test_integrals_match_simpson(full_model):
    # The lapses end at 4, so each side of that is integrated apart.
    pieces = [np.linspace(0, 1, 2001), np.linspace(1, 4, 2001), np.linspace(4 + 1e-12, 30, 2001)]
    density = [np.exp(full_model.log_prob(t, 0)) for t in pieces]
    mass, first = (
        np.cumsum(
            [integrate.simpson(f * t**power, x=t) for f, t in zip(density, pieces, strict=True)]
        )
        for power in (0, 1)
    )
    assert_allclose(full_model.cdf(np.array([1, 4, 30]), 0), mass, rtol=1e-6)
    assert_allclose(full_model.mean(0), first[-1] / mass[-1], rtol=1e-6)


def test_tails_are_right_in_ratio():
    model, late, early = (
        ddm.DDM(0.0, ddm.Constant(1.0)),
        np.array([5, 20, 50.0]),
        np.array([0.01, 0.03, 0.1]),
    )
    assert_allclose(model.survival(late), 4 / np.pi * np.exp(-(np.pi**2) * late / 8), rtol=1e-4)
    assert_allclose(model.cdf(early), 4 * stats.norm.sf(1 / np.sqrt(early)), rtol=1e-4)


@pytest.mark.slow
def test_quantiles_invert_the_distribution(full_model):
    p = np.array([1e-6, 0.1, 0.5, 0.999])
    share = full_model.cdf(full_model.quantile(p, 0), 0) / full_model.cdf(np.full(4, np.inf), 0)
    assert_allclose(share, p, rtol=1e-6)
    assert_allclose(full_model.cdf(full_model.quantile(p)), p, rtol=1e-5)
    assert_array_equal(full_model.quantile(np.array([0, 0, 1, 1.0])), [0, 0, np.inf, np.inf])


@pytest.mark.parametrize("float64", [True, False])
def test_samples_follow_the_distribution(full_model, float64):
    with jax.enable_x64(float64):
        model = ddm.DDM(0.8, ddm.Hyperbolic(0.6, 0.15), 1.1, 0.2, 0.3, lapse=0.05, lapse_max=4.0)
        rt, choice = map(np.asarray, model.sample(jax.random.key(0), (200_000,)))
    times = np.array([0.5, 1.0, 2.5, np.inf])
    for side in (0, 1):
        expected = full_model.cdf(times, side)
        observed = np.mean((rt <= times[:, None]) & (choice == side), axis=1)
        assert (
            np.abs(observed - expected) < 4 * np.sqrt(expected * (1 - expected) / rt.size)
        ).all()


@pytest.mark.slow
def test_samples_with_a_drift_for_each_trial():
    drift = np.linspace(-3, 3, 5000)
    model = ddm.DDM(drift, ddm.Constant(1.0))
    rt, choice = model.sample(jax.random.key(0))
    assert stats.kstest(np.asarray(model.cdf(rt)), "uniform").pvalue > 0.01
    upper = 1 / (1 + np.exp(-2 * drift))
    assert abs(((choice - upper) * drift).sum()) < 4 * np.sqrt(
        (upper * (1 - upper) * drift**2).sum()
    )


def test_one_key_repeats_and_two_subjects_differ():
    model = ddm.DDM(1.0, ddm.Constant(np.ones((2, 1))))
    first, again = (model.sample(jax.random.key(3), (2, 50))[0] for _ in range(2))
    assert_array_equal(first, again)
    assert not np.isin(first[0], first[1]).any()
