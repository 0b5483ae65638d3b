"""Profile-likelihood intervals: how far an estimate can move before the likelihood drops by z^2/2.

An estimate is any function of the variables, so it is not held fixed. It is pulled toward a target
by a stiff spring. Wherever spring and likelihood balance is on the profile, and the spring's
tension is the profile's slope. Newton's method on the root of the drop then moves the target.
"""

from typing import NamedTuple

import numpy as np

from jaxattn._numerics.optimiser import Box, restricted
from jaxattn.fitting import uncertainty
from jaxattn.fitting.bands import normal_quantile
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima
from jaxattn.fitting.search import spiked

_STIFFNESS = 100.0  # over the squared distance sought
# In log-likelihood: what may be left to gain to move the target, and to finish; and the final miss.
_LOOSE, _TIGHT, _MISS = 0.05, 3e-4, 0.02
# In variables' natural sizes, and in log ratio. An end further than this is none.
_ENDLESS, _ENDLESS_RATIO = 40.0, np.log(1e4)
_MOST_ROUNDS, _MOST_NUMBERS = 250, 10_000_000

HIGHER = "The profile found a higher likelihood. Try more --starts."
LOST = "The profile could not be followed to its end. Try --intervals bootstrap."


class Ends(NamedTuple):
    """Intervals, as groups by estimates by (lower, upper), and why any end is missing."""

    values: np.ndarray
    messages: np.ndarray


def _positive_definite(matrices: np.ndarray) -> np.ndarray:
    curvatures, axes = np.linalg.eigh(np.nan_to_num(matrices))
    return axes * np.maximum(np.abs(curvatures), 0.05)[:, None] @ axes.swapaxes(1, 2)


def _newton_step(hessian: np.ndarray, gradient: np.ndarray, room: Box) -> np.ndarray:
    """Descend a quadratic, holding each variable at the first limit that it meets."""
    step, every = np.zeros_like(gradient), np.arange(len(gradient))
    free = room.movable(every, step, gradient)
    while every.size:
        own, matrix = free[every], hessian[every]
        pull = (gradient[every] + np.einsum("pij,pj->pi", matrix, step[every])) * own
        matrix = restricted(matrix, own)
        move = -np.linalg.solve(matrix, pull[..., None])[..., 0]
        wall = np.where(move > 0, room.upper[every], room.lower[every])
        with np.errstate(all="ignore"):
            shares = np.where(move != 0, (wall - step[every]) / move, np.inf)
        first, share = shares.argmin(1), shares.min(1)
        step[every] += np.minimum(share, 1)[:, None] * move
        stopped = np.flatnonzero(share < 1)
        every, first = every[stopped], first[stopped]
        step[every, first], free[every, first] = wall[stopped, first], False
    return step


def _updated(hessian: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Apply BFGS, with Powell's damping to keep the curvature positive."""
    expected = np.einsum("pij,pj->pi", hessian, step)
    before, now = (expected * step).sum(1) + 1e-300, (change * step).sum(1)
    with np.errstate(all="ignore"):
        share = np.where(now < 0.2 * before, 0.8 * before / (before - now), 1)[:, None]
        change = share * change + (1 - share) * expected
        added = change[:, :, None] * (change / (change * step).sum(1)[:, None])[:, None]
        new = hessian + added - expected[:, :, None] * (expected / before[:, None])[:, None]
    return np.where((before > 1e-9)[:, None, None], new, hessian)


class _Profiles:
    """One problem for each end of each estimate of some groups. `distance` is from the estimate."""

    def __init__(
        self, likelihood: Likelihood, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> None:
        self.likelihood, self.layout, self.resolution = likelihood, likelihood.layout, resolution
        self.kind, self.labels = likelihood.kind(resolution, gradient=True), self.layout.fitted
        self.z = normal_quantile(likelihood.study.options.level)
        owner, self.column, end = np.indices((groups.size, len(self.labels), 2)).reshape(3, -1)
        box = Box(*(limit[groups] for limit in self.layout.box))
        x = np.clip(x, *box)

        def loss(rows: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            totals = likelihood.totals(self.kind, groups[rows], x)
            return -totals.value, -totals.gradient

        rows = np.arange(groups.size)
        least, gradient = loss(rows, x)
        hessian = likelihood.hessians(loss, rows, x, gradient, box, box.lower < box.upper)
        self.groups, self.sign, self.least = groups[owner], 2.0 * end - 1, least[owner]
        self.box, self.origin = Box(*(limit[owner] for limit in box)), x[owner]
        self.x, self.gradient = x[owner], gradient[owner]
        self.hessian, every = _positive_definite(hessian)[owner], np.arange(owner.size)
        self.estimate = self._estimates(every, self.x)
        self.in_logs = np.isin(self.labels, uncertainty.SCALES)[self.column] & (self.estimate > 0)
        self.drop, self.distance, self.reached = np.zeros((3, owner.size))
        self.slope = self._slopes(every)

        along = np.linalg.solve(self.hessian, np.nan_to_num(self.slope)[..., None])[..., 0]
        first = self.z * np.sqrt((along * self.slope).sum(1))
        first = np.where(self.in_logs, np.minimum(first, 1), first)
        self.beyond, self.shrink = np.full(owner.size, np.inf), np.ones(owner.size)
        self.stiffness, self.target = np.ones((2, owner.size))
        self.result, self.message = np.full(owner.size, np.nan), np.full(owner.size, "", object)
        self.running = np.isfinite(self.estimate) & (first > 0)
        self._aim(every[self.running], first[self.running], self.z**2 / first[self.running])

    def _estimates(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = self.layout.estimates(self.groups[rows], x)
        return np.array([found[label] for label in self.labels])[
            self.column[rows], np.arange(rows.size)
        ]

    def _distances(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        now, first = self._estimates(rows, x), self.estimate[rows]
        with np.errstate(all="ignore"):
            return self.sign[rows] * np.where(self.in_logs[rows], np.log(now / first), now - first)

    def _slopes(self, rows: np.ndarray) -> np.ndarray:
        box = Box(*(limit[rows] for limit in self.box))
        found = uncertainty.slopes(
            lambda x: self._distances(rows, x), self.x[rows], box, box.lower < box.upper
        )
        # What is left of an exact 0 by rounding would hide that an estimate is against its limit.
        return np.where(np.abs(found) < 1e-7 * np.abs(found).max(1, keepdims=True), 0, found)

    def _aim(self, rows: np.ndarray, distance: np.ndarray, tension: np.ndarray) -> None:
        self.stiffness[rows], self.shrink[rows] = _STIFFNESS / distance**2, 1
        self.target[rows] = distance + tension / self.stiffness[rows]

    def _finish(self, rows: np.ndarray, distance: np.ndarray | float, message: str = "") -> None:
        shift, first = self.sign[rows] * distance, self.estimate[rows]
        with np.errstate(over="ignore", invalid="ignore"):
            self.result[rows] = np.where(self.in_logs[rows], first * np.exp(shift), first + shift)
        self.running[rows], self.message[rows] = False, message

    def _plan(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps to the balance, the slope of the energy along them, and their gain."""
        slope, stiffness = self.slope[rows], self.stiffness[rows, None]
        pull = self.gradient[rows] + stiffness * (self.distance - self.target)[rows, None] * slope
        matrix = self.hessian[rows] + (stiffness * slope)[:, :, None] * slope[:, None]
        step = _newton_step(matrix, pull, Box(*(limit[rows] - self.x[rows] for limit in self.box)))
        descent = (pull * step).sum(1)
        return step, descent, -descent - np.einsum("pi,pij,pj->p", step, matrix, step) / 2

    def _settle(self, rows: np.ndarray) -> None:
        """Finish the problems that are at their ends, and give new targets to those in balance."""
        x, slope, allowed = self.x[rows], self.slope[rows], self.z**2 / 2
        inside = self.drop[rows] < allowed
        stuck = (slope == 0) | np.where(
            slope > 0, x >= self.box.upper[rows], x <= self.box.lower[rows]
        )
        far = np.abs(x - self.origin[rows]).max(1) > _ENDLESS
        far |= self.in_logs[rows] & (self.distance[rows] > _ENDLESS_RATIO)
        on_limit = rows[inside & stuck.all(1)]
        self._finish(on_limit, self.distance[on_limit])
        self.result[on_limit] = self._estimates(
            on_limit, self.layout.without_least_spreads(self.x[on_limit])
        )
        self._finish(rows[inside & far & self.running[rows]], np.inf)
        self._finish(rows[self.drop[rows] < -_MISS], np.nan, HIGHER)
        broken = ~np.isfinite(slope).all(1) | (self.shrink[rows] < 1e-7)
        self._finish(rows[broken & self.running[rows]], np.nan, LOST)
        rows = rows[self.running[rows]]

        step, _, gain = self._plan(rows)
        # Where the solver's own error halts the steps, the balance is as good as it will get.
        tight = (gain < _TIGHT) | (self.shrink[rows] < 1e-2) & (gain < _MISS / 4)
        rows, step, tight = (each[gain < _LOOSE] for each in (rows, step, tight))
        distance = self.distance[rows] + (self.slope[rows] * step).sum(1)
        bend = np.einsum("pi,pij,pj->p", step, self.hessian[rows], step) / 2
        drop = self.drop[rows] + (self.gradient[rows] * step).sum(1) + bend
        tension = self.stiffness[rows] * (self.target[rows] - distance)
        root, over = np.sqrt(2 * np.maximum(drop, 1e-8)), tight & (drop > allowed + _MISS)
        self.beyond[rows[over]] = np.minimum(self.beyond[rows[over]], distance[over])
        self.beyond[rows[self.beyond[rows] <= self.reached[rows]]] = np.inf
        newton = distance + (self.z - root) * root / np.maximum(tension, 1e-12)
        done = tight & (np.abs(drop - allowed) < _MISS)
        self._finish(rows[done], newton[done])

        low, high = self.reached[rows], np.minimum(self.beyond[rows], 3 * np.abs(self.target[rows]))
        # Near the end, a new target would only delay the balance. Against a wall, it is the way on.
        moves = ~done & (np.abs(drop - allowed) >= _MISS)
        within = (newton > low) & (newton < high) & (root > 0.01)
        fallback = np.where(np.isinf(self.beyond[rows]) & (drop < allowed), high, (low + high) / 2)
        sought = np.where(within, newton, fallback)
        tension = np.where(within, tension * np.clip(self.z / root, 0.3, 3), self.z**2 / sought)
        self._aim(rows[moves], sought[moves], np.clip(tension, 0, _STIFFNESS / sought)[moves])

    def _advance(self, rows: np.ndarray) -> None:
        step, descent, _ = self._plan(rows)
        length = self.shrink[rows] / np.maximum(np.abs(step).max(1) / 1.5, 1)
        trial = self.box.clip(rows, self.x[rows] + length[:, None] * step)
        for limit in self.box:
            trial = np.where(np.abs(trial - limit[rows]) < 1e-13, limit[rows], trial)
        totals, distance = (
            self.likelihood.totals(self.kind, self.groups[rows], trial),
            self._distances(rows, trial),
        )
        drop, target = -totals.value - self.least[rows], self.target[rows]
        with np.errstate(all="ignore"):
            stretch = (distance - target) ** 2 - (self.distance[rows] - target) ** 2
            rise = drop - self.drop[rows] + self.stiffness[rows] * stretch / 2
            good = (rise <= 1e-4 * length * descent + 1e-9) & np.isfinite(totals.gradient).all(1)
            parabola = np.nan_to_num(-length * descent / (2 * (rise - length * descent)))
        self.shrink[rows] = np.where(
            good,
            np.minimum(4 * self.shrink[rows], 1),
            self.shrink[rows] * np.clip(parabola, 0.2, 0.5),
        )
        rows, gradient = rows[good], -totals.gradient[good]
        self.hessian[rows] = _updated(
            self.hessian[rows], trial[good] - self.x[rows], gradient - self.gradient[rows]
        )
        self.x[rows], self.gradient[rows] = trial[good], gradient
        self.drop[rows], self.distance[rows] = drop[good], distance[good]
        self.slope[rows] = self._slopes(rows)
        inside = rows[self.drop[rows] < self.z**2 / 2]
        self.reached[inside] = np.maximum(self.reached[inside], self.distance[inside])

    def run(self) -> Ends:
        for _ in range(_MOST_ROUNDS):
            self._settle(np.flatnonzero(self.running))
            if not self.running.any():
                break
            self._advance(np.flatnonzero(self.running))
        self._finish(np.flatnonzero(self.running), np.nan, LOST)
        # The ends are checked as the optimum was.
        finer = self.likelihood.kind(2 * self.resolution, gradient=False)
        value, peak = self.likelihood.value_and_peak(finer, self.groups, self.x)
        each = 2 * len(self.labels)
        best = self.likelihood.value_and_peak(finer, self.groups[::each], self.origin[::each])[0]
        wrong = ~(np.abs(np.repeat(best, each) - value - self.drop) < _MISS) | spiked(
            self.likelihood, self.groups, peak
        )
        self._finish(np.flatnonzero(wrong), np.nan, LOST)
        shape = (-1, len(self.labels), 2)
        return Ends(self.result.reshape(shape), self.message.reshape(shape))


def intervals(likelihood: Likelihood, optima: Optima) -> Ends:
    """Profile every fitted estimate of every fit that has numbers."""
    layout = likelihood.layout
    shape = (len(optima.x), len(layout.fitted), 2)
    ends = Ends(np.full(shape, np.nan), np.full(shape, "", object))
    at_once = max(_MOST_NUMBERS // (2 * max(shape[1], 1) * layout.size**2), 1)
    lost = np.zeros(shape[0], bool)
    for resolution in (1, 2, 4) if shape[1] else ():
        groups = np.flatnonzero(optima.has_numbers & (optima.resolution == resolution) | lost)
        for first in range(0, groups.size, at_once):
            some = groups[first : first + at_once]
            found = _Profiles(likelihood, resolution, some, optima.x[some]).run()
            ends.values[some], ends.messages[some] = found
        lost = (ends.messages == LOST).any((1, 2)) & (resolution == 1 and not likelihood.is_exact)
    return ends
