"""A study's likelihood at many points at once, on all cores."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxattn.fitting import kernels
from jaxattn.fitting.families import MOST_COORDINATES, Family
from jaxattn.fitting.kernels import Kind, Lanes
from jaxattn.fitting.study import PER_BLOCK, Study
from jaxattn.fitting.terms import without_dust

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
    """Start the threads. An interruption drops the work that they have not begun."""
    started = Workers()
    try:
        yield started
    finally:
        for pool in (started.compilers, started.runners):
            pool.shutdown(cancel_futures=True)


class Likelihood:
    """One boundary's likelihood. Each point x belongs to one of the study's groups."""

    def __init__(self, study: Study, family: Family, workers: Workers) -> None:
        self.study, self.family, self._workers = study, family, workers
        sharing = [other.name for other in study.options.families if other.solver == family.solver]
        self._families = ("linear",) if family.is_exact else tuple(sorted(sharing))
        index = np.full(
            study.sizes.size, 0 if family.is_exact else self._families.index(family.name)
        )
        self._units = np.column_stack([*study.units, study.lapse_max, index])
        self._per_block = tuple(name for name in PER_BLOCK if name in study.terms)
        self._per_trial = tuple(name for name in study.terms if name not in PER_BLOCK)

    @property
    def is_exact(self) -> bool:
        """Whether nothing is solved, summed or simulated, so that no finer look differs."""
        study = self.study
        averages = {"start_range", "non_decision_range"} & set(study.terms)
        return self.family.is_exact and not (
            averages or study.blocks.late_slots or study.options.by_paths
        )

    def kind(self, resolution: int, *, gradient: bool) -> Kind:
        """Name one of this likelihood's kernels, and start compiling it in the background."""
        study = self.study
        symmetric, width = study.terms["start"].fixed == 0, study.blocks.rows.shape[1]
        by_paths = study.options.by_paths
        if self.is_exact:
            symmetric, resolution = False, 1
        kind = Kind(
            self._families,
            width,
            symmetric,
            study.has_lapses,
            resolution,
            gradient,
            by_paths,
            self._per_block,
            self._per_trial,
            study.blocks.late_slots,
        )
        self._workers.compile(kind)
        return kind

    def wait_for(self, kind: Kind) -> Callable[..., Any]:
        """Return a kernel once it is compiled."""
        return self._workers.compile(kind).result()

    def _share_out(
        self, kind: Kind, count: int, task: Callable[[slice], np.ndarray]
    ) -> list[np.ndarray]:
        calls_per_task = min(
            -(-count // (kind.lanes * _CORES)), _TRIALS_PER_TASK // (kind.lanes * kind.width)
        )
        size = max(calls_per_task, 1) * kind.lanes
        parts = [slice(first, first + size) for first in range(0, count, size)]
        return list(map(task, parts) if len(parts) == 1 else self._workers.runners.map(task, parts))

    def _design(self, name: str, blocks: np.ndarray) -> np.ndarray | None:
        matrix = self.study.terms[name].matrix
        width = 1 if name in PER_BLOCK else None
        return None if matrix is None else matrix[self.study.blocks.filled[blocks, :width]]

    def lanes(self, groups: np.ndarray, x: np.ndarray, blocks: np.ndarray) -> Lanes:
        """Lay out one block for each point."""
        values = {}
        for name, term in self.study.terms.items():
            if term.fixed is not None:
                signs = self._design(name, blocks)
                values[name] = term.fixed * (
                    np.ones((len(x), 1)) if signs is None else signs[..., 0]
                )
                continue
            coefficients, design = (
                self.study.coefficients(name, groups, x),
                self._design(name, blocks),
            )
            values[name] = (
                coefficients
                if design is None
                else without_dust(np.einsum("bwk,bk->bw", design, coefficients))
            )
        varying = np.empty((len(x), len(self._per_trial), self.study.responses.shape[-1]))
        for index, name in enumerate(self._per_trial):
            varying[:, index] = values[name]
        shared = np.hstack([x[:, :MOST_COORDINATES], *(values[name] for name in self._per_block)])
        units = np.column_stack(
            [self._units[groups], np.full(len(x), self.study.options.seed), blocks]
        )
        return Lanes(shared, varying, units, self.study.responses[blocks])

    def _pull_back(
        self, groups: np.ndarray, blocks: np.ndarray, shared: np.ndarray, varying: np.ndarray
    ) -> np.ndarray:
        """Carry gradients from a block's parameter values back to the variables."""
        by_value = {name: varying[:, i] for i, name in enumerate(self._per_trial)}
        by_value |= {
            name: shared[:, MOST_COORDINATES + i, None] for i, name in enumerate(self._per_block)
        }
        parts = [shared[:, :MOST_COORDINATES]]
        for name, term in self.study.terms.items():
            if term.fixed is None:
                design = self._design(name, blocks)
                by_coefficient = (
                    by_value[name].sum(1, keepdims=True)
                    if design is None
                    else np.einsum("bwk,bw->bk", design, by_value[name])
                )
                parts.append(
                    np.einsum("bij,bi->bj", self.study.bases[name][groups], by_coefficient)
                )
        return np.hstack(parts)

    def _reduce(
        self, kind: Kind, groups: np.ndarray, x: np.ndarray, summarise: Callable[..., np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run every block of every point. Return their summaries, and each point's first block."""
        kernel, (owner, blocks) = self.wait_for(kind), self.study.blocks.of_groups(groups)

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
        if not kind.by_paths:
            return Totals(sums[:, 0], gradient, *np.zeros((3, len(x))))
        return Totals(
            sums[:, 0], gradient, sums[:, 1], *np.maximum.reduceat(summaries[:, -2:], firsts).T
        )

    def value_and_peak(
        self, kind: Kind, groups: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods, and the highest log density of any one trial."""

        def summarise(_: np.ndarray, blocks: np.ndarray, densities: np.ndarray) -> np.ndarray:
            rt, choice = self.study.responses[blocks].swapaxes(0, 1)
            real = np.where(np.isnan(rt) | (choice < 0), -np.inf, densities)
            return np.column_stack([densities.sum(1), real.max(1)])

        summaries, firsts = self._reduce(kind, groups, x, summarise)
        return np.add.reduceat(summaries[:, 0], firsts), np.maximum.reduceat(
            summaries[:, 1], firsts
        )
