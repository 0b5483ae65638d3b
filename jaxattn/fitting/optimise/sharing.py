"""Maximising over groups that share some variables.

Newton's method moves the shared variables. At each of its points every group finds its own
optimum, and eliminating those variables from its Hessian gives the exact outer curvature.
"""

import numpy as np

from jaxattn._numerics import optimiser
from jaxattn._numerics.optimiser import Box, Hessians, Minimum, Objective, restricted


def held(box: Box, x: np.ndarray, variables: np.ndarray) -> Box:
    """Return limits that keep some variables where they are."""
    return Box(*(np.where(variables, x, limit) for limit in box))


class _Pools:
    """The loss of each pool of groups, at its best for given shared variables."""

    def __init__(
        self,
        objective: Objective,
        x: np.ndarray,
        box: Box,
        tolerance: np.ndarray,
        hessians: Hessians,
        shared: np.ndarray,
        pool_of_group: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        self.objective, self.box, self.tolerance = objective, box, tolerance
        self.hessians, self.shared, self.pool_of_group = hessians, shared, pool_of_group
        self.weights = sizes / np.bincount(pool_of_group, sizes)[pool_of_group]
        count, size = x.shape
        # The state at each pool's best point so far.
        self.best = np.full(pool_of_group.max() + 1, np.inf)
        self.x, self.value, self.converged = x.copy(), np.full(count, np.inf), np.zeros(count, bool)
        self.hessian, self.free = np.full((count, size, size), np.nan), np.zeros(x.shape, bool)
        self.reduced = np.full((count, shared.sum(), shared.sum()), np.nan)

    def _summed(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals = np.zeros((self.best.size, *values.shape[1:]))
        np.add.at(totals, self.pool_of_group[rows], (values.T * self.weights[rows]).T)
        return totals

    def __call__(self, pools: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(np.isin(self.pool_of_group, pools))
        x, shared, every = self.x[rows], self.shared, np.arange(rows.size)
        x[:, shared] = point[np.searchsorted(pools, self.pool_of_group[rows])]
        box = Box(*(limit[rows] for limit in self.box))

        def objective(some: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self.objective(rows[some], x)

        found = optimiser.polish(
            objective, x, held(box, x, shared), self.tolerance[rows], self.hessians
        )
        gradient = objective(every, found.x)[1]
        free = box.movable(every, found.x, gradient) & ~shared
        hessian = self.hessians(objective, every, found.x, gradient, box, free | shared)
        usable = np.isfinite(hessian).all((1, 2)) & np.isfinite(found.value)
        hessian[~usable], gradient[~usable] = np.eye(shared.size), 0

        # One more Newton step in a group's own variables removes what their tolerance left.
        inverse = np.linalg.pinv(restricted(hessian, free), rcond=1e-9, hermitian=True)
        coupling, own = hessian[:, shared] * free[:, None], gradient * free
        step = np.einsum("pij,pj->pi", inverse, own) * found.converged[:, None]
        value = np.where(usable, found.value - np.abs(own * step).sum(1) / 2, np.inf)
        pull = gradient[:, shared] - np.einsum("psi,pi->ps", coupling, step)
        reduced = hessian[:, shared][:, :, shared] - coupling @ inverse @ coupling.swapaxes(1, 2)

        totals = self._summed(rows, value)
        better = (totals < self.best)[self.pool_of_group[rows]]
        self.best[pools] = np.minimum(self.best, totals)[pools]
        states = (self.x, self.value, self.converged, self.hessian, self.free, self.reduced)
        news = (found.x, found.value, found.converged, hessian, free, reduced)
        for state, new in zip(states, news, strict=True):
            state[rows[better]] = new[better]
        return totals[pools], self._summed(rows, pull)[pools]

    def curvature(self) -> np.ndarray:
        return self._summed(np.arange(len(self.x)), self.reduced)


def polish(
    objective: Objective,
    x: np.ndarray,
    box: Box,
    tolerance: np.ndarray,
    hessians: Hessians,
    shared: np.ndarray,
    pools: np.ndarray,
    sizes: np.ndarray,
) -> Minimum:
    """Like `optimiser.polish`, for mean losses over `sizes` trials, in pools that share variables.

    Each group's Hessian includes what the others say of the shared variables.
    """
    _, firsts, pool_of_group = np.unique(pools, return_index=True, return_inverse=True)
    inner = _Pools(objective, x, box, tolerance, hessians, shared, pool_of_group, sizes)
    outer_box = Box(*(limit[firsts][:, shared] for limit in box))

    def hessians_at(_: Objective, rows: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        return restricted(inner.curvature()[rows], rest[-1])

    pooled = np.bincount(pool_of_group, tolerance * inner.weights)
    outer = optimiser.polish(
        inner, x[firsts][:, shared], outer_box, pooled, hessians_at=hessians_at
    )

    hessian, at = inner.hessian.copy(), np.flatnonzero(shared)
    others = inner.curvature()[pool_of_group] / inner.weights[:, None, None] - inner.reduced
    hessian[:, at[:, None], at] += others
    inside = (box.lower < inner.x) & (inner.x < box.upper)
    hessian = restricted(hessian, inner.free | shared & inside)
    least = np.linalg.eigvalsh(np.nan_to_num(hessian))[:, 0]
    # Where one group fails, the others are not to blame, and keep their own verdicts.
    whole = np.bincount(pool_of_group, ~inner.converged) == 0
    converged = inner.converged & (outer.converged | ~whole)[pool_of_group]
    return Minimum(inner.x, inner.value, converged, least, hessian)
