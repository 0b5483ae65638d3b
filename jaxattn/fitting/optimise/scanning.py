"""Fitting a parameter in which the likelihood has cusps.

A non-decision time under fixations is one: the density moves as the square root of the time since
the last switch. That one variable is scanned on finer and finer
grids, with the others at their best, and its curvature is that of a parabola through the scans.
"""

import numpy as np

from jaxattn._numerics import optimiser
from jaxattn._numerics.optimiser import Box, Hessians, Minimum, Objective
from jaxattn.fitting.optimise.sharing import held

_OFFSETS = np.linspace(-1, 1, 9)
_REACHES = (0.5, 0.125, 0.03)  # in the variable's natural size
_MOST_MOVES = 6
_NEAR = 6.0  # in log-likelihood: the parabola is fitted to the points this close to the best


def _scan(
    objective: Objective,
    x: np.ndarray,
    box: Box,
    tolerance: np.ndarray,
    rough: np.ndarray,
    rows: np.ndarray,
    reach: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return points on a grid about some rows of x, as rows by offsets by variables, and losses."""
    owner = np.repeat(rows, _OFFSETS.size)
    points = box.clip(owner, x[owner] + reach * np.tile(_OFFSETS, rows.size)[:, None] * rough)
    ends, loss = optimiser.descend(
        lambda some, x: objective(owner[some], x),
        points,
        held(Box(*(limit[owner] for limit in box)), points, rough),
        tolerance[owner],
        lambda _: None,
    )
    return ends.reshape(rows.size, _OFFSETS.size, -1), loss.reshape(rows.size, -1)


def _ridge(
    points: np.ndarray, drop: np.ndarray, spacing: np.ndarray, rough: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the profile's curvature in the rough variable, and how the others follow that one."""
    near = np.isfinite(drop) & (drop <= max(_NEAR, np.sort(drop)[8]))
    along, weights = points[near][:, rough].ravel(), np.sqrt(spacing[near])[:, None]
    powers = np.vander(along - along.mean(), 3) * weights
    curvature = 2 * np.linalg.lstsq(powers, drop[near] * weights[:, 0])[0][0]
    return curvature, np.linalg.lstsq(powers[:, 1:], points[near] * weights)[0][0]


def polish(
    objective: Objective,
    x: np.ndarray,
    box: Box,
    tolerance: np.ndarray,
    hessians: Hessians,
    rough: np.ndarray,
    sizes: np.ndarray,
) -> Minimum:
    """Like `optimiser.polish`, for mean losses over `sizes` trials with one rough variable."""
    x, every = x.copy(), np.arange(len(x))
    points = np.empty((len(x), len(_REACHES), _OFFSETS.size, x.shape[1]))
    losses, bracketed = np.empty(points.shape[:3]), np.ones(len(x), bool)
    for level, reach in enumerate(_REACHES):
        rows = every
        for _ in range(_MOST_MOVES):
            ends, loss = _scan(objective, x, box, tolerance, rough, rows, reach)
            points[rows, level], losses[rows, level], best = ends, loss, loss.argmin(1)
            x[rows] = ends[np.arange(rows.size), best]
            inside = ((box.lower < x) & (x < box.upper))[rows][:, rough].ravel()
            if not (rows := rows[inside & (np.abs(_OFFSETS[best]) == 1)]).size:
                break
        bracketed[rows] = False

    found = optimiser.polish(objective, x, held(box, x, rough), tolerance, hessians)
    inside = (box.lower < found.x) & (found.x < box.upper)
    spacing = np.repeat(_REACHES, _OFFSETS.size)
    for row in np.flatnonzero(found.converged & inside[:, rough].ravel()):
        drop = (losses[row] - losses[row].min()).ravel() * sizes[row]
        curvature, follows = _ridge(points[row].reshape(drop.size, -1), drop, spacing, rough)
        # In variables that measure the others from the ridge, the Hessian has no cross terms.
        shear = np.eye(rough.size) - np.outer(follows * (inside[row] & ~rough), rough)
        found.hessian[row][rough, rough] = curvature / sizes[row]
        found.hessian[row] = shear.T @ found.hessian[row] @ shear
        found.least_curvature[row] = np.linalg.eigvalsh(found.hessian[row])[0]
    return found._replace(converged=found.converged & bracketed)
