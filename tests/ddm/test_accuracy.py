"""Accuracy and difficulty given the time, against the slides' theorems and quadrature."""

import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import ddm, stopping

TIMES = np.linspace(0.05, 3, 60)


@pytest.mark.parametrize(
    ("boundary", "for_one_drift", "on_average"),
    [
        (lambda t: 1 + 0 * t, "constant", "falling"),
        (lambda t: 1 - 0.3 * t, "falling", "falling"),
        (lambda t: (1 + t) ** 0.25, "rising", "falling"),
        (lambda t: (1 + t) ** 0.5, "rising", "constant"),
        (lambda t: 1 + t, "rising", "rising"),
        (lambda t: 1 + t * (2 - t) / 4, "mixed", "falling"),
    ],
)
def test_accuracy_follows_the_boundary(boundary, for_one_drift, on_average):
    assert ddm.given_time(ddm.DDM(-0.7, boundary), TIMES).trend == for_one_drift
    assert ddm.given_time(ddm.DDM(0.0, boundary, drift_sd=1), TIMES).trend == on_average


@pytest.mark.parametrize("prior_sd", [0.3, 1.0, 5.0])
def test_optimal_stopping_has_decreasing_accuracy_and_hard_trials_come_late(prior_sd):
    rule = stopping.UncertainDifference(0.05, prior_sd, 1.0)
    given = ddm.given_time(ddm.DDM(0.0, rule, 2**0.5, drift_sd=2**0.5 * prior_sd), TIMES)
    assert given.trend == "falling"
    assert (np.diff(given.difficulty_cdf(np.linspace(0.1, 1, 9)[:, None])) > 0).all()


@pytest.mark.parametrize(("drift", "start"), [(0.0, 0.0), (0.6, -0.3)])
@pytest.mark.slow
def test_against_quadrature_over_the_drift(drift, start):
    boundary, t = ddm.Linear(1.2, 0.3), np.array([0.2, 1.0, 2.5])
    drifts = (np.arange(-8000, 8000) + 0.5) / 1000
    density = np.exp(
        ddm.DDM(drifts, boundary, 0.8, start).log_prob(t[:, None], np.arange(2)[:, None, None])
    )
    joint = density * np.exp(-((drifts - drift) ** 2) / (2 * 0.9**2))
    joint /= joint.sum((0, 2))[:, None]
    given = ddm.given_time(ddm.DDM(drift, boundary, 0.8, start, drift_sd=0.9), t)
    assert_allclose(given.accuracy, joint[1] @ (drifts > 0) + joint[0] @ (drifts < 0), rtol=1e-6)
    assert_allclose(given.difficulty_cdf(0.5), joint.sum(0) @ (abs(drifts) < 0.5), rtol=1e-5)
    assert_allclose(given.mean_drift_size, joint.sum(0) @ abs(drifts), rtol=1e-6)
    one = ddm.given_time(ddm.DDM(drifts[8700], boundary, 0.8, start), t)
    assert_allclose(one.accuracy, density[1, :, 8700] / density[..., 8700].sum(0), rtol=1e-9)
