"""A study's likelihood at many points at once, on all cores."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxattn._numerics import devices, optimiser
from jaxattn.fitting import kernels, spline
from jaxattn.fitting.families import FAMILIES
from jaxattn.fitting.family import Family
from jaxattn.fitting.kernels import Kind, Lanes
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.observation import Observation
from jaxattn.fitting.terms import without_dust

_CORES = devices.cores()
_TRIALS_PER_TASK = 1 << 16


class Totals(NamedTuple):
    """Log-likelihoods and their gradients. The last three fields are for simulated ones."""

    value: np.ndarray
    gradient: np.ndarray
    variance: np.ndarray
    peak: np.ndarray  # the highest log density of any one trial
    worst_error: np.ndarray  # likewise, of its standard error


class Workers:
    """The threads that compile and run a study's kernels."""

    def __init__(self) -> None:
        # XLA compiles on several cores itself; a second thread fills the gaps while one traces.
        self.compilers, self.runners = (
            ThreadPoolExecutor(min(_CORES, 2)),
            ThreadPoolExecutor(_CORES),
        )
        self._kernels: dict[Kind, Future[Callable[..., Any]]] = {}

    def compile(self, kind: Kind) -> Future[Callable[..., Any]]:
        """Start compiling a kernel, unless that has begun already."""
        if kind not in self._kernels:
            self._kernels[kind] = self.compilers.submit(kernels.compiled, kind)
        return self._kernels[kind]


@contextmanager
def workers() -> Iterator[Workers]:
    """Start the threads. An interruption drops what they have not begun, and waits for none."""
    started = Workers()
    wait = True
    try:
        yield started
    except KeyboardInterrupt:
        wait = False
        raise
    finally:
        for pool in (started.compilers, started.runners):
            pool.shutdown(wait, cancel_futures=True)


class Likelihood:
    """One boundary's log-likelihood, less any penalty. Each point x belongs to a group."""

    def __init__(self, layout: Layout, workers: Workers) -> None:
        study, family = layout.study, layout.family
        self.layout, self.study, self.family, self.workers = layout, study, family, workers
        self._families: tuple[Family, ...] = (
            FAMILIES["linear"] if family.is_exact and not layout.direct else family,
        )
        if not (family.is_exact or layout.direct):
            others = [f for f in study.options.families if f.name not in study.options.direct]
            sharing = [other for other in others if other.solver == family.solver]
            self._families = tuple(sorted(sharing, key=repr))
        index = self._families.index(family) if len(self._families) > 1 else 0
        common = np.tile([study.trials.deadline or np.inf, index], (study.sizes.size, 1))
        self._units = np.column_stack([*study.units, study.lapse_max, common])
        self._observation = Observation.of(study, family, layout.blocks.conditions)
        # A direct optimal boundary is in the ratings' units, which the drift's slope converts.
        converts = layout.direct and family.sets_unit
        self._per_block = (*layout.per_block, *(["unit"] if converts else []))
        self._per_trial = tuple(layout.per_trial)
        self.roughness = layout.roughness()
        self.smoothness = np.full(
            study.sizes.size, study.options.smoothness or spline.FIRST_SMOOTHNESS
        )

    @property
    def is_exact(self) -> bool:
        """Whether nothing is solved, summed or simulated, so that no finer look differs."""
        averages = {"start_range", "non_decision_range"} & set(self.study.terms)
        return self.family.is_exact and not (
            averages or self._observation or self.study.solves_each
        )

    @property
    def hessians(self) -> optimiser.Hessians:
        """How to difference the gradient. The steps of a varying drift's solver move in jumps."""
        jumps = self.study.solves_each and not self.study.options.by_paths
        return optimiser.wide_hessians if jumps else optimiser.difference_hessians

    def kind(self, resolution: int, *, gradient: bool) -> Kind:
        """Name one of this likelihood's kernels, and start compiling it in the background."""
        study, blocks, gaze = self.study, self.layout.blocks, self.study.design.gaze
        kind = Kind(
            families=self._families,
            direct=self.layout.direct,
            drift=study.options.drift,
            width=blocks.rows.shape[1],
            symmetric=study.terms["start"].fixed == 0 and not self.is_exact,
            lapses=study.has_lapses,
            lapse_tail=study.options.lapse_tail * study.has_lapses,
            resolution=1 if self.is_exact else resolution,
            gradient=gradient,
            by_paths=study.options.by_paths,
            solves_each=study.solves_each,
            per_block=self._per_block,
            per_trial=self._per_trial,
            observation=self._observation,
            fixations=0 if gaze is None else gaze.shape[-1],
        )
        self.workers.compile(kind)
        return kind

    def penalty_matrices(self, groups: np.ndarray) -> np.ndarray:
        """Return the penalty's Hessians."""
        return self.smoothness[groups, None, None] * self.roughness + np.diag(self.layout.decay)

    def penalty(self, groups: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the penalty on a spline's bends and a network's weights, and its gradient."""
        gradient = self.smoothness[groups, None] * (x @ self.roughness) + self.layout.decay * x
        return (x * gradient).sum(1) / 2, gradient

    def wait_for(self, kind: Kind) -> Callable[..., Any]:
        """Return a kernel once it is compiled."""
        return self.workers.compile(kind).result()

    def _share_out(
        self, kind: Kind, count: int, task: Callable[[slice], np.ndarray]
    ) -> list[np.ndarray]:
        calls_per_task = min(
            -(-count // (kind.lanes * _CORES)), _TRIALS_PER_TASK // (kind.lanes * kind.width)
        )
        size = max(calls_per_task, 1) * kind.lanes
        parts = [slice(first, first + size) for first in range(0, count, size)]
        return list(map(task, parts) if len(parts) == 1 else self.workers.runners.map(task, parts))

    def _rows(self, name: str, blocks: np.ndarray) -> np.ndarray:
        return self.layout.blocks.filled[blocks, : 1 if name in self._per_block else None]

    def _value(
        self, name: str, groups: np.ndarray, x: np.ndarray, blocks: np.ndarray
    ) -> np.ndarray:
        """Return a term or covariate on each block's trials, or once if it cannot vary there."""
        study, layout = self.study, self.layout
        if name in study.design.covariates:
            return study.design.covariates[name][self._rows(name, blocks)]
        if name == "unit":
            if layout.unit_term is None:
                return np.ones((len(x), 1))
            return layout.coefficients("drift", groups, x)[:, [layout.unit_term]]
        term = study.terms[name]
        coefficients = (
            layout.coefficients(name, groups, x) if term.size else np.full((len(x), 1), term.fixed)
        )
        if term.matrix is None:
            return coefficients
        rows = self._rows(name, blocks)
        values = without_dust(np.einsum("bwk,bk->bw", term.matrix[rows], coefficients))
        if name not in study.options.bounds:
            return values
        # With several covariates, some trials can lie outside the anchors.
        sign, (lower, upper) = study.trials.sign, study.options.bounds[name]
        size = values * sign[rows] if name == "drift" and sign is not None else values
        inside = np.clip(size, -np.inf if lower is None else lower, upper)
        return np.where(np.isclose(size, inside, rtol=1e-9, atol=1e-12), values, np.nan)

    def lanes(self, groups: np.ndarray, x: np.ndarray, blocks: np.ndarray) -> Lanes:
        """Lay out one block for each point."""
        packed, gaze = self.layout.blocks, self.study.design.gaze
        varying = np.empty((len(x), len(self._per_trial), packed.rows.shape[1]))
        for index, name in enumerate(self._per_trial):
            varying[:, index] = self._value(name, groups, x, blocks)
        per_block = (self._value(name, groups, x, blocks) for name in self._per_block)
        shared = np.hstack([x[:, : self.layout.coordinate_count], *per_block])
        # A block's random numbers rest on its group's own number, however the work is shared out.
        stream = self.study.numbers[groups] * 65_537 + blocks - packed.first[groups]
        seeds = np.full(len(x), self.study.options.seed), stream % 2**32
        responses = packed.responses[blocks]
        if gaze is not None:
            looks = gaze[packed.filled[blocks]].reshape(len(x), packed.rows.shape[1], -1)
            responses = np.concatenate([responses, looks.swapaxes(1, 2)], axis=1)
        return Lanes(shared, varying, np.column_stack([self._units[groups], *seeds]), responses)

    def _pull_back(
        self, groups: np.ndarray, blocks: np.ndarray, shared: np.ndarray, varying: np.ndarray
    ) -> np.ndarray:
        """Carry gradients from a block's parameter values back to the linear variables."""
        layout, count = self.layout, self.layout.coordinate_count
        by_value = {name: varying[:, i] for i, name in enumerate(self._per_trial)}
        by_value |= {name: shared[:, count + i, None] for i, name in enumerate(self._per_block)}
        gradient = np.zeros((len(blocks), layout.size))
        gradient[:, :count] = shared[:, :count]
        for name, part in layout.parts.items():
            if not (term := self.study.terms[name]).size:
                continue
            if term.matrix is None:
                by_coefficient = by_value[name].sum(1, keepdims=True)
            else:
                design = term.matrix[self._rows(name, blocks)]
                by_coefficient = np.einsum("bwk,bw->bk", design, by_value[name])
            if name == "drift" and "unit" in by_value and layout.unit_term is not None:
                by_coefficient[:, layout.unit_term] += by_value["unit"][:, 0]
            gradient[:, part.variables] = np.einsum(
                "bij,bi->bj", part.basis[groups], by_coefficient
            )
        return gradient

    def _reduce(
        self, kind: Kind, groups: np.ndarray, x: np.ndarray, summarise: Callable[..., np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run every block of every point. Return their summaries, and each point's first block."""
        kernel, (owner, blocks) = self.wait_for(kind), self.layout.blocks.of_groups(groups)

        def task(part: slice) -> np.ndarray:
            own_groups = groups[owner[part]]
            result = kernels.run(kind, kernel, self.lanes(own_groups, x[owner[part]], blocks[part]))
            with np.errstate(invalid="ignore", over="ignore"):
                return summarise(own_groups, blocks[part], result)

        summaries = np.concatenate(self._share_out(kind, blocks.size, task))
        return summaries, np.searchsorted(owner, np.arange(groups.size))

    def totals(self, kind: Kind, groups: np.ndarray, x: np.ndarray) -> Totals:
        """Run a gradient kernel."""

        def summarise(groups: np.ndarray, blocks: np.ndarray, result: Any) -> np.ndarray:
            return np.column_stack([self._pull_back(groups, blocks, *result[0]), result[1]])

        summaries, firsts = self._reduce(kind, groups, x, summarise)
        with np.errstate(invalid="ignore", over="ignore"):
            gradient, sums = np.split(np.add.reduceat(summaries, firsts), [x.shape[1]], axis=1)
            gradient = self.layout.reparameterisation.pull_back(groups, x, gradient)
            penalty, pull = self.penalty(groups, x)
            value, gradient = sums[:, 0] - penalty, gradient - pull
        if not kind.by_paths:
            return Totals(value, gradient, *np.zeros((3, len(x))))
        return Totals(
            value, gradient, sums[:, 1], *np.maximum.reduceat(summaries[:, -2:], firsts).T
        )

    def value_and_peak(
        self, kind: Kind, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods, and the highest log density of any one trial."""

        def summarise(_: np.ndarray, blocks: np.ndarray, densities: np.ndarray) -> np.ndarray:
            rt, choice = self.layout.blocks.responses[blocks, :2].swapaxes(0, 1)
            real = np.where(np.isnan(rt) | (choice < 0), -np.inf, densities)
            return np.column_stack([densities.sum(1), real.max(1)])

        summaries, firsts = self._reduce(kind, groups, x, summarise)
        value = np.add.reduceat(summaries[:, 0], firsts) - self.penalty(groups, x)[0]
        return value, np.maximum.reduceat(summaries[:, 1], firsts)
