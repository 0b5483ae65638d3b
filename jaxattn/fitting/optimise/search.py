"""Finding each group's maximum likelihood, and deciding whether to trust it.

An optimiser finds a solver's errors. So every optimum is evaluated again at twice the
resolution, and sought again at that resolution while the two disagree.
"""

from typing import NamedTuple

import numpy as np

from jaxattn._numerics import optimiser
from jaxattn._numerics.gauss import normal_quantile
from jaxattn._numerics.optimiser import Box
from jaxattn.fitting.keywords import Progress
from jaxattn.fitting.optimise import scanning, sharing, smoothing
from jaxattn.fitting.optimise import starts as starting
from jaxattn.fitting.optimise.lanes import Kernel
from jaxattn.fitting.optimise.objective import Objective
from jaxattn.fitting.optimise.optima import Optima, Rivals, Status, has_numbers

# In log-likelihood, for a group of up to _LARGE_GROUP trials; past that, in proportion.
_GAIN_LEFT, _ERROR_ALLOWED, _LARGE_GROUP = 1e-5, 1e-3, 10_000
_FLOAT32_GAIN_LEFT = 3e-6  # for each trial; a smaller one is lost in rounding
# A direction is flat if its standard error is ten times the natural size of its variables.
_LEAST_CURVATURE = 1e-2
# In standard errors: how far finer, fresh paths may move a simulated fit. The error that is left
# after the move is about half as great.
_SHIFT_ALLOWED = 0.7
# No density of response times is this many times higher than 1/(interquartile range).
_SPIKE = 100.0
_SMOOTHING_ROUNDS = 4
_DEGENERATE = -np.finfo(float).max  # the rank of such an end, above only the impossible
# In log-likelihood: ends this close are one maximum, and one this far down is no rival to it.
_SAME_MAXIMUM, _NO_RIVAL = 3e-3, 2.5


def spikes(objective: Objective, groups: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """Say where the highest log density of a trial is one that no real responses have."""
    scales = objective.study.scales
    return peak > np.log(_SPIKE / np.maximum(scales.spread, 0.01 * scales.median)[groups])


class _Audit(NamedTuple):
    """A finer look at some optima."""

    x: np.ndarray
    value: np.ndarray
    peak: np.ndarray
    accurate: np.ndarray


class Search:
    """The search for one model."""

    resolutions: tuple[int, ...] = (1, 2, 4)
    gain_left, large_group, leniency = _GAIN_LEFT, _LARGE_GROUP, 1

    def __init__(self, objective: Objective, progress: Progress) -> None:
        self.objective, self.layout, self.study = objective, objective.layout, objective.study
        name, count = objective.model.name, self.study.sizes.size
        self.report = lambda stage, left: progress(name, stage, count - left, count)
        self.slack = np.maximum(self.study.sizes / self.large_group, 1)
        self.tolerance = self.gain_left * self.slack / self.study.sizes
        self.optima = Optima.blank(count, self.layout.size)
        # Every end of a descent: its group, its log-likelihood and its variables.
        self._seen = [np.zeros((0, 2 + self.layout.size))]
        self._rough = objective.rough_kernel()
        self._kernels(self.resolutions[0])

    def _kernels(self, resolution: int) -> tuple[Kernel, Kernel, Kernel]:
        """Name the kernels that descend from the starts, that polish, and that check."""
        kernel = self.objective.kernel(resolution, gradient=True)
        return kernel, kernel, self.objective.kernel(2 * resolution, gradient=False)

    def _problems(self, kernel: Kernel, groups: np.ndarray) -> tuple[optimiser.Objective, Box]:
        def mean_loss(rows: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient, *_ = self.objective.totals(kernel, groups[rows], x)
            sizes = self.study.sizes[groups[rows]]
            return -value / sizes, -gradient / sizes[:, None]

        return mean_loss, Box(*(limit[groups] for limit in self.layout.box))

    def _judge(
        self, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods and peaks from a kernel that the descent did not use."""
        return self.objective.value_and_peak(self._kernels(resolution)[2], groups, x)

    def _audit(self, resolution: int, groups: np.ndarray, found: optimiser.Minimum) -> _Audit:
        value, peak = self._judge(
            resolution, groups, self.layout.without_least_variabilities(found.x)
        )
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * self.study.sizes[groups])
        return _Audit(
            found.x, value, peak, error <= self.leniency * _ERROR_ALLOWED * self.slack[groups]
        )

    def _is_degenerate(self, groups: np.ndarray, x: np.ndarray, peak: np.ndarray) -> np.ndarray:
        return spikes(self.objective, groups, peak) | self.layout.is_past_ceiling(groups, x)

    def _ends(
        self, resolution: int, groups: np.ndarray, starts: np.ndarray, holding: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Descend from every start. Return the ends, and log-likelihoods (low if degenerate)."""
        count, each = starts.shape[:2]
        repeated = np.repeat(groups, each)
        loss, box = self._problems(self._kernels(resolution)[0], repeated)
        points = np.clip(starts.reshape(count * each, -1), *box)
        box, tolerance = sharing.held(box, points, holding), self.tolerance[repeated] / 10

        def report(running: np.ndarray) -> None:
            self.report("fitting", int(running.reshape(count, each).any(1).sum()))

        if self._rough and resolution == self.resolutions[0]:
            # Where float32 fails, a start stays as it is, and float64 takes it all the way.
            rough = self._problems(self._rough, repeated)[0]
            loose = np.maximum(tolerance, _FLOAT32_GAIN_LEFT)
            points = optimiser.descend(rough, points, box, loose, report, siblings=each)[0]
        ends, least = optimiser.descend(loss, points, box, tolerance, report, siblings=each)
        _, firsts, twin = np.unique(np.c_[repeated, ends], True, True, axis=0)
        judged = self._judge(resolution, repeated[firsts], ends[firsts])
        value, peak = (figure[twin.ravel()] for figure in judged)
        # An end that the finer solver rejects is kept in the running, to be refined.
        value = np.where(np.isnan(value), -least * self.study.sizes[repeated], value)
        rank = np.where(self._is_degenerate(repeated, ends, peak), _DEGENERATE, value)
        self._seen.append(np.c_[repeated, rank, ends][firsts])
        return ends.reshape(count, each, -1), rank.reshape(count, each)

    def _best_ends(
        self, resolution: int, groups: np.ndarray, starts: np.ndarray, holding: np.ndarray
    ) -> np.ndarray:
        """Descend from every start, and return each group's highest end that is not degenerate."""
        ends, value = self._ends(resolution, groups, starts, holding)
        return ends[np.arange(groups.size), value.argmax(1)]

    def _explored(self, groups: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Return each group's best end. Try many more starts where the first find rival maxima."""
        resolution, nothing = self.resolutions[0], np.zeros(self.layout.size, bool)
        ends, value = self._ends(resolution, groups, first, nothing)
        best = ends[np.arange(groups.size), value.argmax(1)]
        with np.errstate(invalid="ignore", over="ignore"):
            short = value.max(1, keepdims=True) - value
        agrees = short < _SAME_MAXIMUM * self.leniency * self.slack[groups, None]
        unsure = (~agrees & (short < _NO_RIVAL)).any(1) | (2 * agrees.sum(1) < agrees.shape[1])
        if unsure.any():
            more = starting.starts(self.layout, groups[unsure], starting.THOROUGH)
            more[:, : first.shape[1]] = ends[unsure]
            best[unsure] = self._best_ends(resolution, groups[unsure], more, nothing)
        return best

    def _agreed_ends(self, resolution: int, groups: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return each group's best end, once its pool has agreed on a value for what it shares."""
        shared, pools = self.layout.shared, self.study.origin.pools[groups]
        if not shared.any() or (starts.shape[1] == 1 and self._agree(pools, starts[:, 0])):
            return self._best_ends(resolution, groups, starts, shared)
        # Networks fitted apart have no average, and all start alike anyway.
        apart = self._best_ends(resolution, groups, starts, shared & (self.layout.decay > 0))
        starts = np.concatenate([apart[:, None], starts], axis=1)
        loss, ends = self._problems(self._kernels(resolution)[0], groups)[0], apart.copy()
        left = np.arange(groups.size)
        # The median may be impossible for some group, as a long non-decision time is.
        for share in (0.5, 0, 1):
            for pool in np.unique(pools[left]):
                own = pools == pool
                agreed = np.quantile(apart[own][:, shared], share, axis=0)
                starts[np.ix_(own, np.ones(starts.shape[1], bool), shared)] = agreed
            ends[left] = self._best_ends(resolution, groups[left], starts[left], shared)
            impossible = left[~np.isfinite(loss(left, ends[left])[0])]
            if not (left := np.flatnonzero(np.isin(pools, pools[impossible]))).size:
                break
        return ends

    def _agree(self, pools: np.ndarray, x: np.ndarray) -> bool:
        _, firsts, pool = np.unique(pools, return_index=True, return_inverse=True)
        return bool((x == x[firsts[pool]])[:, self.layout.shared].all())

    def _polish(self, kernel: Kernel, groups: np.ndarray, x: np.ndarray) -> optimiser.Minimum:
        loss, box = self._problems(kernel, groups)
        idle = self.layout.idle(groups, x)
        tolerance = self.tolerance[groups]
        shared = self.layout.shared
        x[idle] = box.lower[idle] = box.upper[idle] = 0
        pools, sizes = self.study.origin.pools[groups], self.study.sizes[groups]
        # A network's valleys are long and curved.
        hessians, rounds = self.objective.hessians, 100 if self.layout.decay.any() else 25
        if (rough := self.layout.has_cusps).any():
            return scanning.polish(loss, x, box, tolerance, hessians, rough, sizes)
        if not shared.any():
            return optimiser.polish(loss, x, box, tolerance, hessians, rounds)
        return sharing.polish(loss, x, box, tolerance, hessians, shared, pools, sizes)

    def _smoothed(self, kernel: Kernel, groups: np.ndarray, x: np.ndarray) -> optimiser.Minimum:
        """Polish, and alternate that with choosing any smoothness."""
        objective, was_idle = self.objective, self.layout.idle(groups, x)
        found = self._polish(kernel, groups, x)
        if (self.layout.idle(groups, found.x) != was_idle).any():
            found = self._polish(kernel, groups, found.x)
        chooses = self.layout.roughness.any() and self.study.model.smoothness is None
        for _ in range(_SMOOTHING_ROUNDS * chooses):
            before = objective.smoothness[groups]
            information = np.nan_to_num(found.hessian) * self.study.sizes[groups, None, None]
            after = smoothing.likeliest(found.x, information, self.layout.roughness, before)
            pools = self.study.origin.pools[groups] if self.layout.shared.any() else groups
            again = np.isin(pools, pools[after != before])
            if not again.any():
                break
            objective.smoothness[groups] = after
            refitted = self._polish(kernel, groups[again], found.x[again])
            for whole, part in zip(found, refitted, strict=True):
                whole[again] = part
        return found

    def _attempt(
        self, resolution: int, groups: np.ndarray, starts: np.ndarray, explores: bool
    ) -> None:
        first, kernel, _ = self._kernels(resolution)
        self.report("compiling" if resolution == self.resolutions[0] else "refining", groups.size)
        optimiser.ready_for(groups.size * starts.shape[1], self.layout.size)  # in the meantime
        (self._rough or first).compiled()
        if explores:
            ends = self._explored(groups, starts)
        else:
            ends = self._agreed_ends(resolution, groups, starts)
        found = self._smoothed(kernel, groups, ends)
        x, value, peak, accurate = self._audit(resolution, groups, found)

        sizes = self.study.sizes[groups]
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * sizes)
        verdicts = {
            Status.DEGENERATE: self._is_degenerate(groups, x, peak),
            Status.NOT_CONVERGED: ~found.converged,
            Status.INACCURATE: ~accurate,
            Status.NOT_IDENTIFIED: found.least_curvature * sizes
            < _LEAST_CURVATURE * self.slack[groups],
            Status.CONVERGED: np.ones(groups.size, bool),
        }
        optima = self.optima
        optima.x[groups], optima.error[groups], optima.resolution[groups] = x, error, resolution
        optima.log_likelihood[groups] = value + self.objective.penalty(groups, x)[0]
        optima.information[groups] = found.hessian * sizes[:, None, None]
        optima.status[groups] = np.array(list(verdicts), object)[
            np.argmax(list(verdicts.values()), 0)
        ]

    def _with_partners(self, chosen: np.ndarray) -> np.ndarray:
        """Add the groups that share parameters with the chosen ones."""
        if not self.layout.shared.any():
            return chosen
        pools = self.study.origin.pools
        return np.isin(pools, pools[chosen]) & (self.optima.status != Status.TOO_FEW_TRIALS)

    def _finish(self) -> Optima:
        optima, objective = self.optima, self.objective
        # Where the only maxima were degenerate, a search that stalls is on its way to one.
        group, rank = np.concatenate(self._seen)[:, :2].T
        saw_one = np.isin(np.arange(len(optima.x)), group[rank == _DEGENERATE])
        optima.status[saw_one & (optima.status == Status.NOT_CONVERGED)] = Status.DEGENERATE
        failed = ~has_numbers(optima.status) & (optima.status != Status.TOO_FEW_TRIALS)
        optima.status[self._with_partners(failed) & ~failed] = Status.PARTNER_FAILED
        optima.x, optima.smoothness = (
            self.layout.without_least_variabilities(optima.x),
            objective.smoothness,
        )
        if self.layout.roughness.any() or self.layout.decay.any():
            good = np.flatnonzero(optima.has_numbers)
            inverse = np.linalg.pinv(optima.information[good], hermitian=True)
            optima.absorbed[good] = np.einsum(
                "pij,pji->p", inverse, objective.penalty_matrices(good)
            )
        return optima

    def _settle(self, groups: np.ndarray, starts: np.ndarray, explores: bool = False) -> Optima:
        """Fit these groups, at finer resolutions for as long as they are in doubt."""
        status, chosen = self.optima.status, np.isin(np.arange(len(self.optima.x)), groups)
        for resolution in self.resolutions[: 1 if self.objective.is_exact else None]:
            if groups.size:
                self._attempt(resolution, groups, starts, explores)
            unsure = (status == Status.INACCURATE) | (status == Status.NOT_CONVERGED)
            groups = np.flatnonzero(self._with_partners(unsure & chosen))
            starts, explores = self.optima.x[groups, None], False
        return self._finish()

    def run(self, starts: np.ndarray | None = None) -> Optima:
        """Fit every group, from these starts or else from the usual ones."""
        lower, upper = self.layout.box
        own = (lower < upper) & ~self.layout.shared & (self.layout.decay == 0)
        groups = np.flatnonzero(self.study.responded > own.sum(1))
        if not groups.size:
            return self._finish()
        if starts is not None:
            return self._settle(groups, starts[groups])
        options, model = self.study.options, self.study.model
        first = starting.starts(self.layout, groups, options.starts or model.first_attempts)
        # Shared variables tie the groups' maxima together, and simulated ones differ by chance.
        explores = not (options.starts or options.shared or model.simulates)
        return self._settle(groups, first, explores and first.shape[1] > 1)

    def rivals(self) -> Rivals:
        """Return the other maxima that were found within the reach of an interval."""
        seen, optima = np.concatenate(self._seen), self.optima
        groups = seen[:, 0].astype(int)
        best = optima.log_likelihood - self.objective.penalty(np.arange(len(optima.x)), optima.x)[0]
        is_close = best[groups] - seen[:, 1] < normal_quantile(self.study.options.level) ** 2 / 2
        # With shared variables, a group's ends were found without regard to the others.
        kept = is_close & optima.has_numbers[groups] & (not self.layout.shared.any())
        return Rivals(groups[kept], seen[kept, 2:])

    def restart(self, better: dict[int, np.ndarray]) -> np.ndarray:
        """Fit some groups again from better points. Return any that gain, with their partners."""
        groups, points = np.array(list(better)), np.array(list(better.values()))
        resolution = int(self.optima.resolution[groups].max())
        ends, value = self._ends(
            resolution, groups, points[:, None], np.zeros_like(self.layout.shared)
        )
        before = (
            self.optima.log_likelihood[groups]
            - self.objective.penalty(groups, self.optima.x[groups])[0]
        )
        gains = value[:, 0] > before + _SAME_MAXIMUM
        x, chosen = self.optima.x.copy(), np.zeros(len(self.optima.x), bool)
        x[groups[gains]], chosen[groups[gains]] = ends[gains, 0], True
        groups = np.flatnonzero(self._with_partners(chosen))
        self._settle(groups, x[groups, None])
        return groups


class _SteppedSearch(Search):
    """For solvers that step through time. They are less accurate, and may err by 3e-5 a trial."""

    gain_left, large_group, leniency = 3e-4, 300, 10


class _SimulatedSearch(Search):
    """With simulated paths, accuracy is judged in the estimates' own standard errors."""

    resolutions = (2, 4)
    gain_left = 1e-3

    def _kernels(self, resolution: int) -> tuple[Kernel, Kernel, Kernel]:
        rough, kernel, finer = (
            self.objective.kernel(each, gradient=True)
            for each in (resolution // 2, resolution, 2 * resolution)
        )
        return rough, kernel, finer

    def _judge(
        self, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        totals = self.objective.totals(self._kernels(resolution)[1], groups, x)
        return totals.value, totals.peak

    def _audit(self, resolution: int, groups: np.ndarray, found: optimiser.Minimum) -> _Audit:
        finer = self.objective.totals(self._kernels(resolution)[2], groups, found.x)
        lower, upper = (limit[groups] for limit in self.layout.box)
        pull = finer.gradient * (
            (lower < found.x) & (found.x < upper) & ~self.layout.idle(groups, found.x)
        )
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


def search(objective: Objective, progress: Progress = lambda *_: None) -> Search:
    """Return a search that is ready to run. Its kernels compile in the meantime."""
    if objective.model.simulates:
        return _SimulatedSearch(objective, progress)
    in_steps = objective.model.marches or objective.model.is_stepped
    return (_SteppedSearch if in_steps else Search)(objective, progress)
