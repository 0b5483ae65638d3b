"""Finding each group's maximum likelihood, and deciding whether to trust it.

An optimiser finds a solver's errors. So every optimum is evaluated again at twice the
resolution, and sought again at that resolution while the two disagree.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxattn._numerics import optimiser
from jaxattn._numerics.optimiser import Box, Objective
from jaxattn.fitting import scanning, sharing, spline
from jaxattn.fitting.kernels import Kind
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima, Status, has_numbers
from jaxattn.fitting.starts import starts as usual_starts

# Told the boundary, what is being done, and how many groups of how many are finished.
Progress = Callable[[str, str, int, int], None]

# In log-likelihood, for a group of up to _LARGE_GROUP trials; past that, in proportion.
_GAIN_LEFT, _ERROR_ALLOWED, _LARGE_GROUP = 1e-5, 1e-3, 10_000
# A direction is flat if its standard error is ten times the natural size of its variables.
_LEAST_CURVATURE = 1e-2
# In standard errors: how far finer, fresh paths may move a simulated fit. The error that is left
# after the move is about half as great.
_SHIFT_ALLOWED = 0.7
# No density of response times is this many times higher than 1/(interquartile range).
_SPIKE = 100.0
_SMOOTHING_ROUNDS = 4


def spiked(likelihood: Likelihood, groups: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """Say where the highest log density of a trial is one that no real responses have."""
    summary = likelihood.study.summary
    return peak > np.log(_SPIKE / np.maximum(summary.spread, 0.01 * summary.median)[groups])


class _Audit(NamedTuple):
    """A finer look at some optima."""

    x: np.ndarray
    value: np.ndarray
    peak: np.ndarray
    accurate: np.ndarray


class _Search:
    """The search for one boundary."""

    resolutions: tuple[int, ...] = (1, 2, 4)
    gain_left, large_group, leniency = _GAIN_LEFT, _LARGE_GROUP, 1

    def __init__(self, likelihood: Likelihood, progress: Progress) -> None:
        self.likelihood, self.layout, self.study = likelihood, likelihood.layout, likelihood.study
        name, count = likelihood.family.name, self.study.sizes.size
        self.report = lambda stage, left: progress(name, stage, count - left, count)
        self.slack = np.maximum(self.study.sizes / self.large_group, 1)
        self.tolerance = self.gain_left * self.slack / self.study.sizes
        self.optima = Optima.blank(count, self.layout.size)
        self._kinds(self.resolutions[0])

    def _kinds(self, resolution: int) -> tuple[Kind, Kind, Kind]:
        """Name the kernels that descend from the starts, that polish, and that check."""
        kind = self.likelihood.kind(resolution, gradient=True)
        return kind, kind, self.likelihood.kind(2 * resolution, gradient=False)

    def _problems(self, kind: Kind, groups: np.ndarray) -> tuple[Objective, Box]:
        def mean_loss(rows: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient, *_ = self.likelihood.totals(kind, groups[rows], x)
            sizes = self.study.sizes[groups[rows]]
            return -value / sizes, -gradient / sizes[:, None]

        return mean_loss, Box(*(limit[groups] for limit in self.layout.box))

    def _judge(
        self, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods and peaks from a kernel that the descent did not use."""
        return self.likelihood.value_and_peak(self._kinds(resolution)[2], groups, x)

    def _audit(self, resolution: int, groups: np.ndarray, found: optimiser.Minimum) -> _Audit:
        value, peak = self._judge(resolution, groups, found.x)
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * self.study.sizes[groups])
        return _Audit(
            found.x, value, peak, error <= self.leniency * _ERROR_ALLOWED * self.slack[groups]
        )

    def _best_ends(
        self,
        resolution: int,
        groups: np.ndarray,
        starts: np.ndarray,
        holding: np.ndarray | None = None,
    ) -> np.ndarray:
        """Descend from every start, and return each group's best honest end."""
        count, each = starts.shape[:2]
        repeated = np.repeat(groups, each)
        objective, box = self._problems(self._kinds(resolution)[0], repeated)
        points = np.clip(starts.reshape(count * each, -1), *box)
        ends, loss = optimiser.descend(
            objective,
            points,
            box if holding is None else sharing.held(box, points, holding),
            self.tolerance[repeated] / 10,
            lambda running: self.report("fitting", int(running.reshape(count, each).any(1).sum())),
        )
        value, peak = self._judge(resolution, repeated, ends)
        # An end that the finer solver rejects is kept in the running, to be refined.
        value = np.where(np.isnan(value), -loss * self.study.sizes[repeated], value)
        rank = np.where(spiked(self.likelihood, repeated, peak), -np.finfo(float).max, value)
        return ends.reshape(count, each, -1)[np.arange(count), rank.reshape(count, each).argmax(1)]

    def _agreed_ends(self, resolution: int, groups: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return each group's best end, once its pool has agreed on a value for what it shares."""
        shared, pools = self.layout.shared, self.study.pools[groups]
        if not shared.any() or (starts.shape[1] == 1 and self._agree(pools, starts[:, 0])):
            return self._best_ends(resolution, groups, starts, shared)
        # Networks fitted apart have no average, and all start alike anyway.
        apart = self._best_ends(resolution, groups, starts, shared & (self.layout.decay > 0))
        starts = np.concatenate([apart[:, None], starts], axis=1)
        objective, ends = self._problems(self._kinds(resolution)[0], groups)[0], apart.copy()
        left = np.arange(groups.size)
        # The median may be impossible for some group, as a long non-decision time is.
        for share in (0.5, 0, 1):
            for pool in np.unique(pools[left]):
                own = pools == pool
                agreed = np.quantile(apart[own][:, shared], share, axis=0)
                starts[np.ix_(own, np.ones(starts.shape[1], bool), shared)] = agreed
            ends[left] = self._best_ends(resolution, groups[left], starts[left], shared)
            impossible = left[~np.isfinite(objective(left, ends[left])[0])]
            if not (left := np.flatnonzero(np.isin(pools, pools[impossible]))).size:
                break
        return ends

    def _agree(self, pools: np.ndarray, x: np.ndarray) -> bool:
        _, firsts, pool = np.unique(pools, return_index=True, return_inverse=True)
        return bool((x == x[firsts[pool]])[:, self.layout.shared].all())

    def _polish(self, kind: Kind, groups: np.ndarray, x: np.ndarray) -> optimiser.Minimum:
        objective, box = self._problems(kind, groups)
        idle, tolerance, shared = self.layout.idle(x), self.tolerance[groups], self.layout.shared
        x[idle] = box.lower[idle] = box.upper[idle] = 0
        pools, sizes = self.study.pools[groups], self.study.sizes[groups]
        # A network's valleys are long and curved.
        hessians, rounds = self.likelihood.hessians, 100 if self.layout.decay.any() else 25
        if self.study.design.gaze is not None and self.study.terms["non_decision"].size:
            rough = np.isin(np.arange(self.layout.size), self.layout.variables["non_decision"])
            return scanning.polish(objective, x, box, tolerance, hessians, rough, sizes)
        if not shared.any():
            return optimiser.polish(objective, x, box, tolerance, hessians, rounds)
        return sharing.polish(objective, x, box, tolerance, hessians, shared, pools, sizes)

    def _smoothed(self, kind: Kind, groups: np.ndarray, x: np.ndarray) -> optimiser.Minimum:
        """Polish, and for a spline alternate that with choosing its smoothness."""
        likelihood, found = self.likelihood, self._polish(kind, groups, x)
        chooses = likelihood.roughness.any() and self.study.options.smoothness is None
        for _ in range(_SMOOTHING_ROUNDS * chooses):
            before = likelihood.smoothness[groups]
            information = np.nan_to_num(found.hessian) * self.study.sizes[groups, None, None]
            after = spline.likeliest_smoothness(found.x, information, likelihood.roughness, before)
            pools = self.study.pools[groups] if self.layout.shared.any() else groups
            again = np.isin(pools, pools[after != before])
            if not again.any():
                break
            likelihood.smoothness[groups] = after
            refitted = self._polish(kind, groups[again], found.x[again])
            for whole, part in zip(found, refitted, strict=True):
                whole[again] = part
        return found

    def _attempt(self, resolution: int, groups: np.ndarray, starts: np.ndarray) -> None:
        first, kind, _ = self._kinds(resolution)
        self.report("compiling" if resolution == self.resolutions[0] else "refining", groups.size)
        self.likelihood.wait_for(first)
        found = self._smoothed(kind, groups, self._agreed_ends(resolution, groups, starts))
        x, value, peak, accurate = self._audit(resolution, groups, found)

        sizes = self.study.sizes[groups]
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * sizes)
        verdicts = {
            Status.DEGENERATE: spiked(self.likelihood, groups, peak),
            Status.NOT_CONVERGED: ~found.converged,
            Status.INACCURATE: ~accurate,
            Status.NOT_IDENTIFIED: found.least_curvature * sizes
            < _LEAST_CURVATURE * self.slack[groups],
            Status.CONVERGED: np.ones(groups.size, bool),
        }
        optima = self.optima
        optima.x[groups], optima.error[groups], optima.resolution[groups] = x, error, resolution
        optima.log_likelihood[groups] = value + self.likelihood.penalty(groups, x)[0]
        optima.information[groups] = found.hessian * sizes[:, None, None]
        optima.status[groups] = np.array(list(verdicts), object)[
            np.argmax(list(verdicts.values()), 0)
        ]

    def _with_partners(self, chosen: np.ndarray) -> np.ndarray:
        """Add the groups that share parameters with the chosen ones."""
        if not self.layout.shared.any():
            return chosen
        pools = self.study.pools
        return np.isin(pools, pools[chosen]) & (self.optima.status != Status.TOO_FEW_TRIALS)

    def _finish(self) -> Optima:
        optima, likelihood = self.optima, self.likelihood
        failed = ~has_numbers(optima.status) & (optima.status != Status.TOO_FEW_TRIALS)
        optima.status[self._with_partners(failed) & ~failed] = Status.PARTNER_FAILED
        optima.x, optima.smoothness = (
            self.layout.without_least_spreads(optima.x),
            likelihood.smoothness,
        )
        if likelihood.roughness.any() or self.layout.decay.any():
            good = np.flatnonzero(optima.has_numbers)
            inverse = np.linalg.pinv(optima.information[good], hermitian=True)
            optima.absorbed[good] = np.einsum(
                "pij,pji->p", inverse, likelihood.penalty_matrices(good)
            )
        self.report("done", 0)
        return optima

    def run(self, starts: np.ndarray | None = None) -> Optima:
        """Fit every group, from these starts or else from the usual ones."""
        optima, (lower, upper) = self.optima, self.layout.box
        own = (lower < upper) & ~self.layout.shared & (self.layout.decay == 0)
        groups = np.flatnonzero(self.study.responded > own.sum(1))
        starts = (usual_starts(self.layout) if starts is None else starts)[groups]
        for resolution in self.resolutions[: 1 if self.likelihood.is_exact else None]:
            if groups.size:
                self._attempt(resolution, groups, starts)
            unsure = (optima.status == Status.INACCURATE) | (optima.status == Status.NOT_CONVERGED)
            groups = np.flatnonzero(self._with_partners(unsure))
            starts = optima.x[groups, None]
        return self._finish()


class _MarchingSearch(_Search):
    """A varying drift's solver is the less accurate, and is held to 3e-5 a trial."""

    gain_left, large_group, leniency = 3e-4, 300, 10


class _SimulatedSearch(_Search):
    """With simulated paths, accuracy is judged in the estimates' own standard errors."""

    resolutions = (2, 4)
    gain_left = 1e-3

    def _kinds(self, resolution: int) -> tuple[Kind, Kind, Kind]:
        rough, kind, finer = (
            self.likelihood.kind(each, gradient=True)
            for each in (resolution // 2, resolution, 2 * resolution)
        )
        return rough, kind, finer

    def _judge(
        self, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        totals = self.likelihood.totals(self._kinds(resolution)[1], groups, x)
        return totals.value, totals.peak

    def _audit(self, resolution: int, groups: np.ndarray, found: optimiser.Minimum) -> _Audit:
        finer = self.likelihood.totals(self._kinds(resolution)[2], groups, found.x)
        lower, upper = (limit[groups] for limit in self.layout.box)
        pull = finer.gradient * ((lower < found.x) & (found.x < upper) & ~self.layout.idle(found.x))
        information = np.nan_to_num(found.hessian) * self.study.sizes[groups, None, None]
        curvatures, axes = np.linalg.eigh(information)
        along = np.einsum("pij,pi->pj", axes, pull)
        shift = np.sqrt((along**2 / np.maximum(curvatures, _LEAST_CURVATURE)).sum(1))
        self.optima.standard_error[groups] = np.sqrt(finer.variance)
        self.optima.shift[groups] = shift
        # One Newton step takes the estimates to the finer paths' maximum.
        steps = np.where(curvatures > 1, along / np.maximum(curvatures, 1), 0)
        x = self.layout.box.clip(
            groups, found.x + np.nan_to_num(np.einsum("pij,pj->pi", axes, steps))
        )
        value = finer.value + (pull * (x - found.x)).sum(1) / 2
        return _Audit(x, value, finer.peak, (shift < _SHIFT_ALLOWED) & (finer.worst_error < 0.25))


def search(likelihood: Likelihood, progress: Progress = lambda *_: None) -> _Search:
    """Return a search that is ready to run. Its kernels compile in the meantime."""
    if likelihood.study.options.by_paths:
        return _SimulatedSearch(likelihood, progress)
    return (_MarchingSearch if likelihood.study.solves_each else _Search)(likelihood, progress)
