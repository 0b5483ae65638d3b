"""Finding each group's maximum likelihood, and deciding whether to trust it.

An optimiser finds a solver's errors. So every optimum is evaluated again at twice the
resolution, and sought again at that resolution while the two disagree.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxattn._numerics import optimiser
from jaxattn._numerics.optimiser import Box, Objective
from jaxattn.fitting.kernels import Kind
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima, Status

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


class _Audit(NamedTuple):
    """A finer look at some optima."""

    x: np.ndarray
    value: np.ndarray
    peak: np.ndarray
    accurate: np.ndarray


class _Search:
    """The search for one boundary."""

    resolutions: tuple[int, ...] = (1, 2, 4)
    gain_left = _GAIN_LEFT

    def __init__(self, likelihood: Likelihood, progress: Progress) -> None:
        family = likelihood.family
        self.likelihood, self.family, self.study = likelihood, family, likelihood.study
        count, box = self.study.sizes.size, self.study.box(family)
        self.report = lambda stage, left: progress(family.name, stage, count - left, count)
        self.slack = np.maximum(self.study.sizes / _LARGE_GROUP, 1)
        self.tolerance = self.gain_left * self.slack / self.study.sizes
        self.optima = Optima(
            np.zeros_like(box.lower),
            np.full(count, np.nan),
            np.full(count, np.nan),
            np.full(count, np.nan),
            np.full(count, np.nan),
            np.full(count, Status.TOO_FEW_TRIALS, object),
            box,
            np.zeros((*box.lower.shape, box.lower.shape[1])),
        )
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

        return mean_loss, Box(*(limit[groups] for limit in self.optima.box))

    def _spiked(self, groups: np.ndarray, peak: np.ndarray) -> np.ndarray:
        summary = self.study.summary
        return peak > np.log(_SPIKE / np.maximum(summary.spread, 0.01 * summary.median)[groups])

    def _judge(
        self, resolution: int, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods and peaks from a kernel that the descent did not use."""
        return self.likelihood.value_and_peak(self._kinds(resolution)[2], groups, x)

    def _audit(self, resolution: int, groups: np.ndarray, found: optimiser.Minimum) -> _Audit:
        value, peak = self._judge(resolution, groups, found.x)
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * self.study.sizes[groups])
        return _Audit(found.x, value, peak, error <= _ERROR_ALLOWED * self.slack[groups])

    def _best_ends(self, resolution: int, groups: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Descend from every start, and return each group's best honest end."""
        count, each = starts.shape[:2]
        repeated = np.repeat(groups, each)
        objective, box = self._problems(self._kinds(resolution)[0], repeated)
        ends, loss = optimiser.descend(
            objective,
            starts.reshape(count * each, -1),
            box,
            self.tolerance[repeated] / 10,
            lambda running: self.report("fitting", int(running.reshape(count, each).any(1).sum())),
        )
        value, peak = self._judge(resolution, repeated, ends)
        spiked = self._spiked(repeated, peak)
        # An end that the finer solver rejects is kept in the running, to be refined.
        value = np.where(np.isnan(value), -loss * self.study.sizes[repeated], value)
        rank = np.where(spiked, -np.finfo(float).max, value).reshape(count, each)
        return ends.reshape(count, each, -1)[np.arange(count), rank.argmax(1)]

    def _polish(self, kind: Kind, groups: np.ndarray, x: np.ndarray) -> optimiser.Minimum:
        objective, box = self._problems(kind, groups)
        idle = self.family.idle(x)
        x[idle] = box.lower[idle] = box.upper[idle] = 0
        return optimiser.polish(objective, x, box, self.tolerance[groups])

    def _attempt(self, resolution: int, groups: np.ndarray, starts: np.ndarray) -> None:
        first, kind, _ = self._kinds(resolution)
        self.report("compiling" if resolution == self.resolutions[0] else "refining", groups.size)
        self.likelihood.wait_for(first)
        found = self._polish(kind, groups, self._best_ends(resolution, groups, starts))
        x, value, peak, accurate = self._audit(resolution, groups, found)

        sizes = self.study.sizes[groups]
        with np.errstate(invalid="ignore"):
            error = np.abs(value + found.value * sizes)
        verdicts = {
            Status.DEGENERATE: self._spiked(groups, peak),
            Status.NOT_CONVERGED: ~found.converged,
            Status.INACCURATE: ~accurate,
            Status.NOT_IDENTIFIED: found.least_curvature * sizes
            < _LEAST_CURVATURE * self.slack[groups],
            Status.CONVERGED: np.ones(groups.size, bool),
        }
        optima = self.optima
        optima.x[groups], optima.log_likelihood[groups], optima.error[groups] = (
            x,
            value,
            error,
        )
        optima.information[groups] = found.hessian * sizes[:, None, None]
        optima.status[groups] = np.array(list(verdicts), object)[
            np.argmax(list(verdicts.values()), 0)
        ]

    def run(self) -> Optima:
        optima = self.optima
        groups = np.flatnonzero(self.study.responded > optima.parameter_counts)
        starts = self.study.starts(self.family)[groups]
        for resolution in self.resolutions[: 1 if self.likelihood.is_exact else None]:
            if groups.size:
                self._attempt(resolution, groups, starts)
            status = optima.status
            groups = np.flatnonzero(
                (status == Status.INACCURATE) | (status == Status.NOT_CONVERGED)
            )
            starts = optima.x[groups, None]
        optima.x = self.study.without_least_spreads(optima.x)
        self.report("done", 0)
        return optima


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
        lower, upper = (limit[groups] for limit in self.optima.box)
        pull = finer.gradient * ((lower < found.x) & (found.x < upper) & ~self.family.idle(found.x))
        information = np.nan_to_num(found.hessian) * self.study.sizes[groups, None, None]
        curvatures, axes = np.linalg.eigh(information)
        along = np.einsum("pij,pi->pj", axes, pull)
        shift = np.sqrt((along**2 / np.maximum(curvatures, _LEAST_CURVATURE)).sum(1))
        self.optima.standard_error[groups] = np.sqrt(finer.variance)
        self.optima.shift[groups] = shift
        # One Newton step takes the estimates to the finer paths' maximum.
        steps = np.where(curvatures > 1, along / np.maximum(curvatures, 1), 0)
        x = self.optima.box.clip(
            groups, found.x + np.nan_to_num(np.einsum("pij,pj->pi", axes, steps))
        )
        value = finer.value + (pull * (x - found.x)).sum(1) / 2
        return _Audit(x, value, finer.peak, (shift < _SHIFT_ALLOWED) & (finer.worst_error < 0.25))


def search(likelihoods: Sequence[Likelihood], progress: Progress) -> dict[str, Optima]:
    """Fit every group with every boundary. Later kernels compile while earlier ones run."""
    kind = _SimulatedSearch if likelihoods[0].study.options.by_paths else _Search
    searches = [kind(likelihood, progress) for likelihood in likelihoods]
    return {each.family.name: each.run() for each in searches}
