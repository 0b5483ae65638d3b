"""The batched optimiser, on problems with known answers."""

import numpy as np
from comparisons import assert_allclose
from scipy import optimize

from jaxattn._numerics.optimiser import Box, descend, polish


def minimise(objective, start, lower=-np.inf, upper=np.inf):
    start = np.array(start, float)
    box = Box(np.broadcast_to(lower, start.shape), np.broadcast_to(upper, start.shape))
    tolerance = np.full(len(start), 1e-12)
    return polish(
        objective, descend(objective, start, box, tolerance, lambda _: None)[0], box, tolerance
    )


def test_rosenbrock_from_many_starts():
    def objective(_, x):
        return optimize.rosen(x.T), optimize.rosen_der(x.T).T

    found = minimise(objective, np.random.default_rng(0).uniform(-2, 2, (100, 2)))
    assert found.converged.all()
    assert_allclose(found.x, 1, atol=1e-5)


def test_limits_are_reached_exactly_as_in_scipy():
    random = np.random.default_rng(1)
    matrices, targets = random.normal(size=(30, 12, 5)), random.normal(size=(30, 12))

    def objective(rows, x):
        residual = np.einsum("pij,pj->pi", matrices[rows], x) - targets[rows]
        return (residual**2).sum(1) / 2, np.einsum("pij,pi->pj", matrices[rows], residual)

    found = minimise(objective, np.ones((30, 5)), lower=0.0)
    expected = np.array(
        [optimize.nnls(*problem)[0] for problem in zip(matrices, targets, strict=True)]
    )
    assert_allclose(found.x, expected, atol=1e-6)
    assert ((found.x == 0) == (expected == 0)).all()


def test_a_start_on_a_maximum_is_not_reported_as_the_minimum():
    found = minimise(lambda _, x: (np.cos(x[:, 0]), -np.sin(x)), [[0.0]])
    assert found.converged.all()
    assert_allclose(found.value, -1)


def test_no_minimum_and_no_feasible_start_are_not_converged():
    def objective(rows, x):
        return np.where(rows == 0, -x[:, 0], np.nan), -np.ones_like(x)

    assert not minimise(objective, [[0.0], [0.0]]).converged.any()
