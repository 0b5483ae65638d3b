"""Profile-likelihood intervals: how far an estimate can move before the likelihood drops by z^2/2.

An estimate is any function of the variables, so it is not held fixed. A quadratic penalty pulls it
toward a target. Each penalised maximum is on the profile, and its Lagrange multiplier is the
profile's slope (Venzon and Moolgavkar 1988, doi:10.2307/2347496, solve the same conditions).
Newton's method on the root of the drop then moves the target.

That follows one ridge, and there may be others. But any point that is likely enough lies within all
the intervals. So an end is sought again from another maximum, or another end, that lies beyond it.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxattn._numerics.gauss import normal_quantile
from jaxattn._numerics.optimiser import Box, restricted
from jaxattn.fitting.inference import uncertainty
from jaxattn.fitting.inference.quadratic import OtherGroups
from jaxattn.fitting.optimise.objective import Objective
from jaxattn.fitting.optimise.optima import Optima, Rivals
from jaxattn.fitting.optimise.search import spikes
from jaxattn.models.parameters import REAL

_PENALTY = 100.0  # over the squared distance sought
# In log-likelihood: what may be left to gain to move the target, and to finish; and the final miss.
_LOOSE, _TIGHT, _MISS = 0.05, 3e-4, 0.02
# In variables' natural sizes, and in log ratio. An end further than this is none.
_ENDLESS, _ENDLESS_RATIO = 40.0, np.log(1e4)
_OVERSHOOT = 3.0  # in log-likelihood: a step that lands further past the end is not taken
# As shares of the distance: how closely an end is bracketed at a cliff, and when time runs out.
_CLOSE, _NEAR = 0.005, 0.2
# The most that a finer solve may change a drop, and so move its end as a share of the distance.
_MOST_ERROR, _MOST_CORRECTION = 0.1, 0.04
_MOST_RESUMPTIONS = 3
_LEAST_SHARE = 1e-13  # of the largest curvature
_MOST_ROUNDS, _STALLED_ROUNDS, _MOST_NUMBERS = 120, 20, 10_000_000

HIGHER = "The profile found a higher likelihood. Fix a parameter, or simplify the model."
LOST = "The profile could not be followed to its end. Try --intervals bootstrap."


class Ends(NamedTuple):
    """Intervals, as groups by estimates by (lower, upper), and why any end is missing."""

    values: np.ndarray
    messages: np.ndarray

    @classmethod
    def blank(cls, groups: int, estimates: int) -> "Ends":
        shape = (groups, estimates, 2)
        return cls(np.full(shape, np.nan), np.full(shape, "", object))


def _positive_definite(matrices: np.ndarray, least: float) -> np.ndarray:
    """Raise the curvatures to `least`, and so far that rounding cannot make a matrix singular."""
    curvatures, axes = np.linalg.eigh(np.nan_to_num(matrices, posinf=0, neginf=0))
    floor = np.maximum(_LEAST_SHARE * np.abs(curvatures).max(1, keepdims=True), least)
    return axes * np.maximum(np.abs(curvatures), floor)[:, None] @ axes.swapaxes(1, 2)


def _newton_step(hessian: np.ndarray, gradient: np.ndarray, room: Box) -> np.ndarray:
    """Descend a quadratic, holding each variable at the first limit that it meets."""
    step, every = np.zeros_like(gradient), np.arange(len(gradient))
    free = room.movable(every, step, gradient)
    while every.size:
        own, matrix = free[every], hessian[every]
        pull = (gradient[every] + np.einsum("pij,pj->pi", matrix, step[every])) * own
        matrix = restricted(matrix, own) * (1 + _LEAST_SHARE * np.eye(own.shape[1]))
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
    usable = (before > 1e-9) & np.isfinite(new).all((1, 2))
    return _positive_definite(np.where(usable[:, None, None], new, hessian), 1e-8)


class _Profiles:
    """One problem for each end of each wanted estimate. `distance` is from the estimate."""

    def __init__(
        self,
        objective: Objective,
        others: OtherGroups,
        resolution: int,
        groups: np.ndarray,
        wanted: np.ndarray,
    ) -> None:
        self.objective, self.layout, self.resolution = objective, objective.layout, resolution
        self.kernel, self.labels = (
            objective.kernel(resolution, gradient=True),
            objective.study.fitted,
        )
        self.z = normal_quantile(objective.study.options.level)
        self.others = others
        owner, self.column, end = np.nonzero(np.stack([wanted, wanted], axis=-1))
        box, x = Box(*(limit[groups] for limit in self.layout.box)), others.origin[groups]
        # An idle range is widest, so that it grows as soon as its centre does.
        x = np.where(self.layout.idle_range(groups, x), box.upper, x)

        def loss(rows: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._loss(groups[rows], x)

        rows = np.arange(groups.size)
        least, gradient = loss(rows, x)
        hessian = objective.hessians(loss, rows, x, gradient, box, box.lower < box.upper)
        self.groups, self.sign, self.least = groups[owner], 2.0 * end - 1, least[owner]
        self.box, self.origin = Box(*(limit[owner] for limit in box)), x[owner]
        self.x, self.gradient = x[owner], gradient[owner]
        self.hessian, every = _positive_definite(hessian, 0.05)[owner], np.arange(owner.size)
        self.estimate = self._estimates(every, self.x)
        self.in_logs = uncertainty.are_positive(self.layout)[self.column] & (self.estimate > 0)
        # What cannot be negative has an end of 0 at the least.
        shown, bounded = objective.study.shown, objective.study.options.bounds
        sizes = [n for n, own in shown.items() if own and own.lower == 0 and n not in bounded]
        self.is_size = np.isin(self.labels, sizes)[self.column]
        # One that is a function of several variables may have limits that are no variable's.
        limits = np.array([(shown[n] or REAL)[:2] for n in self.labels], float)[self.column]
        is_derived = ~np.isin(self.labels, list(bounded))[self.column] & np.isfinite(limits).all(1)
        self.limit = np.where(is_derived, limits[np.arange(owner.size), end], np.nan)
        self.knee = self.layout.knees()[self.groups, self.column]
        self.drop, self.distance, self.reached, self.end = np.zeros((4, owner.size))
        self.slope = self._slopes(every, self.x)

        along = np.linalg.solve(self.hessian, np.nan_to_num(self.slope)[..., None])[..., 0]
        first = self.z * np.sqrt((along * self.slope).sum(1))
        first = np.where(self.in_logs, np.minimum(first, 1), first)
        self.beyond, self.shrink = np.full(owner.size, np.inf), np.ones(owner.size)
        self.penalty, self.target = np.ones((2, owner.size))
        self.result, self.message = np.full(owner.size, np.nan), np.full(owner.size, "", object)
        # A range that is 0 with its centre has no slope there, and can still grow.
        first = np.where((self.knee > 0) & (self.estimate == 0), self.knee, first)
        self.running = np.isfinite(self.estimate) & (first > 0)
        self._aim(every[self.running], first[self.running], self.z**2 / first[self.running])

    def _loss(self, groups: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        totals, (rest, pull) = self.objective.totals(self.kernel, groups, x), self.others(groups, x)
        return rest - totals.value, pull - totals.gradient

    def _estimates(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        values = self.layout.fitted_values(self.groups[rows], x)
        return values[np.arange(rows.size), self.column[rows]]

    def _straightened(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Put estimates on a scale on which they are nearly linear in the variables."""
        knee = self.knee[rows]
        return np.select(
            [self.in_logs[rows], knee > 0], [np.log(values), np.hypot(values, knee)], values
        )

    def _distances(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        now, first = self._estimates(rows, x), self.estimate[rows]
        with np.errstate(all="ignore"):
            return self.sign[rows] * (
                self._straightened(rows, now) - self._straightened(rows, first)
            )

    def _slopes(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        box = Box(*(limit[rows] for limit in self.box))
        found = uncertainty.slopes(
            functools.partial(self._distances, rows), x, box, box.lower < box.upper
        )
        # What is left of an exact 0 by rounding would hide that an estimate is against its limit.
        return np.where(np.abs(found) < 1e-7 * np.abs(found).max(1, keepdims=True), 0, found)

    def _aim(self, rows: np.ndarray, distance: np.ndarray, multiplier: np.ndarray) -> None:
        # Far from the estimate, a narrow ridge may be stiffer than the usual penalty.
        slope = np.nan_to_num(self.slope[rows])
        give = (np.linalg.solve(self.hessian[rows], slope[..., None])[..., 0] * slope).sum(1)
        penalty = _PENALTY / distance**2
        with np.errstate(divide="ignore"):
            self.penalty[rows] = np.clip(10 / give, penalty, 1e4 * penalty)
        self.shrink[rows] = 1
        self.target[rows] = distance + multiplier / self.penalty[rows]

    def _finish(self, rows: np.ndarray, distance: np.ndarray | float, message: str = "") -> None:
        knee, self.end[rows] = self.knee[rows], distance
        with np.errstate(all="ignore"):
            end = self._straightened(rows, self.estimate[rows]) + self.sign[rows] * distance
            variability = np.sqrt(np.maximum(end, knee) ** 2 - knee**2)
            self.result[rows] = np.select(
                [self.in_logs[rows], knee > 0], [np.exp(end), variability], end
            )
        self.result[rows] = np.maximum(self.result[rows], np.where(self.is_size[rows], 0, -np.inf))
        self.running[rows], self.message[rows] = False, message

    def _plan(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps to the balance, the slope of the energy along them, and their gain."""
        slope, penalty = self.slope[rows], self.penalty[rows, None]
        pull = self.gradient[rows] + penalty * (self.distance - self.target)[rows, None] * slope
        matrix = self.hessian[rows] + (penalty * slope)[:, :, None] * slope[:, None]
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
        reported = self._estimates(rows, self.layout.without_least_variabilities(x))
        vanishes = self.is_size[rows] & (self.sign[rows] < 0) & (reported == 0)
        is_extreme = np.abs(reported / self.limit[rows] - 1) < _CLOSE
        reported = np.where(is_extreme, self.limit[rows], reported)
        is_on_limit = inside & (stuck.all(1) | vanishes | is_extreme)
        on_limit = rows[is_on_limit]
        self._finish(on_limit, self.distance[on_limit])
        self.result[on_limit] = reported[is_on_limit]
        self._finish(rows[inside & far & self.running[rows]], np.inf)
        is_estimate = ~self.layout.is_past_ceiling(self.groups[rows], x)
        self._finish(rows[(self.drop[rows] < -_MISS) & is_estimate], np.nan, HIGHER)
        broken = ~np.isfinite(slope).all(1) | (self.shrink[rows] < 1e-5)
        self._finish(rows[broken & self.running[rows]], np.nan, LOST)
        rows = rows[self.running[rows]]

        step, _, gain = self._plan(rows)
        # Where the solver's own error halts the steps, the balance is as good as it will get.
        tight = (gain < _TIGHT) | (self.shrink[rows] < 1e-2) & (gain < _MISS / 4)
        rows, step, tight, gain = (each[gain < _LOOSE] for each in (rows, step, tight, gain))
        distance = self.distance[rows] + (self.slope[rows] * step).sum(1)
        bend = np.einsum("pi,pij,pj->p", step, self.hessian[rows], step) / 2
        drop = self.drop[rows] + (self.gradient[rows] * step).sum(1) + bend
        multiplier = self.penalty[rows] * (self.target[rows] - distance)
        root, over = np.sqrt(2 * np.maximum(drop, 1e-8)), drop > allowed + _MISS + 10 * gain
        self.beyond[rows[over]] = np.minimum(self.beyond[rows[over]], distance[over])
        self.beyond[rows[self.beyond[rows] <= self.reached[rows]]] = np.inf
        newton = distance + (self.z - root) * root / np.maximum(multiplier, 1e-12)
        done = tight & (np.abs(drop - allowed) < _MISS)
        # Where the profile is flat, Newton's last step would be a guess.
        self._finish(rows[done], np.clip(newton, 0.95 * distance, 1.05 * distance)[done])
        at_cliff = ~done & (self.beyond[rows] < (1 + _CLOSE) * self.reached[rows])
        self._finish(rows[at_cliff], self.beyond[rows[at_cliff]])
        done |= at_cliff

        low, high = self.reached[rows], np.minimum(self.beyond[rows], 3 * np.abs(self.target[rows]))
        high = np.where(drop > allowed, np.minimum(high, np.maximum(distance, 1.01 * low)), high)
        # Near the end, a new target would only delay the balance. Against a wall, it is the way on.
        moves = ~done & (np.abs(drop - allowed) >= _MISS)
        within = (newton > low) & (newton < high) & (root > 0.01)
        fallback = np.where(np.isinf(self.beyond[rows]) & (drop < allowed), high, (low + high) / 2)
        sought = np.where(within, newton, fallback)
        multiplier = np.where(
            within, multiplier * np.clip(self.z / root, 0.3, 3), self.z**2 / sought
        )
        self._aim(rows[moves], sought[moves], np.maximum(multiplier, 0)[moves])

    def _advance(self, rows: np.ndarray) -> None:
        step, descent, _ = self._plan(rows)
        length = self.shrink[rows] / np.maximum(np.abs(step).max(1) / 1.5, 1)
        trial = self.box.clip(rows, self.x[rows] + length[:, None] * step)
        for limit in self.box:
            trial = np.where(np.abs(trial - limit[rows]) < 1e-13, limit[rows], trial)
        loss, gradient = self._loss(self.groups[rows], trial)
        distance = self._distances(rows, trial)
        drop, target = loss - self.least[rows], self.target[rows]
        with np.errstate(all="ignore"):
            stretch = (distance - target) ** 2 - (self.distance[rows] - target) ** 2
            rise = drop - self.drop[rows] + self.penalty[rows] * stretch / 2
            good = (rise <= 1e-4 * length * descent + 1e-9) & np.isfinite(gradient).all(1)
            parabola = np.nan_to_num(-length * descent / (2 * (rise - length * descent)))
        overshoots = good & (drop > np.maximum(self.z**2 / 2 + _OVERSHOOT, self.drop[rows]))
        good &= ~overshoots
        self.shrink[rows] = np.where(
            good,
            np.minimum(4 * self.shrink[rows], 1),
            self.shrink[rows] * np.clip(parabola, 0.2, 0.5),
        )
        is_seen = good | overshoots
        seen, slope = rows[is_seen], self._slopes(rows[is_seen], trial[is_seen])
        # Where the likelihood is flat, the estimate's own curvature is what holds the point. So
        # the Hessian is the Lagrangian's.
        multiplier = np.clip(self.penalty[rows] * (target - distance), 0, self.z**2 / distance)
        bending = np.nan_to_num(
            np.maximum(multiplier[is_seen, None], 0) * (slope - self.slope[seen])
        )
        change = gradient[is_seen] - self.gradient[seen] - bending
        self.hessian[seen] = _updated(self.hessian[seen], trial[is_seen] - self.x[seen], change)
        here = np.maximum(self.distance[rows], 0)
        nearer = (here + (np.maximum(distance, 1.01 * here + 1e-9) - here) / 2)[overshoots]
        self._aim(rows[overshoots], nearer, np.zeros(nearer.size))
        rows, gradient = rows[good], gradient[good]
        self.x[rows], self.gradient[rows] = trial[good], gradient
        self.drop[rows], self.distance[rows] = drop[good], distance[good]
        self.slope[rows] = slope[good[is_seen]]
        inside = rows[self.drop[rows] < self.z**2 / 2]
        self.reached[inside] = np.maximum(self.reached[inside], self.distance[inside])

    def _follow(self) -> None:
        earlier = self.distance.copy()
        for number in range(1, _MOST_ROUNDS + 1):
            self._settle(np.flatnonzero(self.running))
            if number % _STALLED_ROUNDS == 0:
                # One in a cycle would hold up all the others. Near its end it may yet creep out.
                is_still = np.abs(self.distance - earlier) < 1e-6 * np.abs(earlier)
                is_far = np.abs(self.drop - self.z**2 / 2) > 3 * _MISS
                self._finish(np.flatnonzero(self.running & is_still & is_far), np.nan, LOST)
                earlier = self.distance.copy()
            if not self.running.any():
                break
            self._advance(np.flatnonzero(self.running))
        self._finish(np.flatnonzero(self.running), np.nan, LOST)
        # On a rugged ridge, the nearest place found to be outside is a safe end.
        near = np.flatnonzero((self.message == LOST) & (self.beyond < (1 + _NEAR) * self.reached))
        self._finish(near, self.beyond[near])

    def _resume(self, rivals: Rivals) -> bool:
        """Move each problem to the furthest point known to be inside, if that is past its end."""
        inside = self.drop < self.z**2 / 2 + _MISS
        owners, points = np.r_[self.groups[inside], rivals.groups], np.r_[self.x[inside], rivals.x]
        values, furthest = self.layout.fitted_values(owners, points), self.x.copy()
        for column, sign in itertools.product(np.unique(self.column), (-1, 1)):
            reach = np.where(np.isfinite(values[:, column]), sign * values[:, column], -np.inf)
            order = np.lexsort((-reach, owners))
            rows = (self.column == column) & (self.sign == sign) & np.isin(self.groups, owners)
            furthest[rows] = points[order[np.searchsorted(owners[order], self.groups[rows])]]
        distance = self._distances(np.arange(len(furthest)), furthest)
        is_open = np.isfinite(self.result) | (self.message == LOST)
        known = np.maximum(self.reached, self.distance * inside)
        self._finish(np.flatnonzero(is_open & (distance == np.inf)), np.inf)
        rows = np.flatnonzero(is_open & (distance > 1.02 * known + 1e-6) & (distance < np.inf))
        if rows.size:
            self.x[rows], self.distance[rows] = furthest[rows], distance[rows]
            loss, self.gradient[rows] = self._loss(self.groups[rows], self.x[rows])
            self.drop[rows] = loss - self.least[rows]
            self.slope[rows] = self._slopes(rows, self.x[rows])
            self.reached[rows], self.beyond[rows] = 0.98 * distance[rows], np.inf
            self.running[rows] = True
            self._aim(rows, distance[rows], self.z**2 / distance[rows])
        return bool(rows.size)

    def run(self, rivals: Rivals) -> Ends:
        self._follow()
        for _ in range(_MOST_RESUMPTIONS):
            if not self._resume(rivals):
                break
            self._follow()
        # The ends are checked as the optimum was.
        finer = self.objective.kernel(2 * self.resolution, gradient=False)
        value, peak = self.objective.value_and_peak(finer, self.groups, self.x)
        groups, first, place = np.unique(self.groups, return_index=True, return_inverse=True)
        best = self.objective.value_and_peak(finer, groups, self.origin[first])[0][place]
        drop = best - value + self.others(self.groups, self.x)[0]
        error, allowed = drop - self.drop, self.z**2 / 2
        # A small error moves an end along the profile's slope, or leaves it on its limit.
        shift = -error / (self.penalty * (self.target - self.distance))
        is_small = (np.abs(error) >= _MISS) & (np.abs(error) < _MOST_ERROR) & (self.message == "")
        is_inside = np.maximum(drop, self.drop) < allowed - _MISS
        moves = is_small & (np.abs(self.drop - allowed) < 2 * _MISS)
        moves &= np.abs(shift) < _MOST_CORRECTION * self.distance
        self._finish(np.flatnonzero(moves), (self.end + shift)[moves])
        wrong = ~((np.abs(error) < _MISS) | moves | is_small & is_inside)
        wrong |= spikes(self.objective, self.groups, peak)
        self._finish(np.flatnonzero(wrong), np.nan, LOST)
        # Where the two solves agree and the gradient is smooth, a finer one would be lost too.
        self.is_doubtful = ~(np.abs(error) < _MISS / 10) | self.objective.model.moves_its_steps
        return Ends(self.result.reshape(-1, 2), self.message.reshape(-1, 2))


def find_ends(
    objective: Objective,
    optima: Optima,
    others: OtherGroups,
    rivals: Rivals,
    wanted: np.ndarray,
    ends: Ends,
) -> tuple[dict[int, np.ndarray], Rivals]:
    """Profile the estimates in a mask of groups by `study.fitted`, and write them in `ends`.

    Return a better point than the optimum, for each group in which one turned up. Also return the
    rivals, joined by the points at which profiles ended, since those are within every interval.
    """
    at_once = max(_MOST_NUMBERS // (2 * max(wanted.shape[1], 1) * objective.layout.size**2), 1)
    lost, higher, reached = np.zeros_like(wanted), {}, [rivals]
    for resolution in (1, 2, 4):
        now = wanted & (optima.resolution == resolution)[:, None] | lost
        groups, doubtful = np.flatnonzero(now.any(1)), np.zeros_like(wanted)
        for first in range(0, groups.size, at_once):
            some = groups[first : first + at_once]
            profiles = _Profiles(objective, others, resolution, some, now[some])
            pairs = profiles.groups[::2], profiles.column[::2]
            # A problem whose numbers overflow is lost, and says so.
            with np.errstate(all="ignore"):
                ends.values[pairs], ends.messages[pairs] = profiles.run(rivals)
            doubtful[pairs] = (
                (profiles.is_doubtful & (profiles.message == LOST)).reshape(-1, 2).any(1)
            )
            is_inside = (profiles.drop < profiles.z**2 / 2 + _MISS) & (profiles.message == "")
            reached.append(Rivals(profiles.groups[is_inside], profiles.x[is_inside]))
            for row in np.argsort(-profiles.drop):
                if profiles.message[row] == HIGHER:
                    higher[int(profiles.groups[row])] = profiles.x[row]
        lost = doubtful & (resolution == 1 and not objective.is_exact)
    return higher, Rivals(*map(np.concatenate, zip(*reached, strict=True)))
