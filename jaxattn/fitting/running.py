"""A whole fit by maximum likelihood: in turns that are kept as they finish, here or on Dask."""

import contextlib
import importlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxattn import cluster
from jaxattn._numerics import batching, devices
from jaxattn._numerics.devices import Placement
from jaxattn.fitting import resuming
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.inference import bands
from jaxattn.fitting.inference.analysis import Analysis, analyse
from jaxattn.fitting.keywords import Progress
from jaxattn.fitting.optimise import starts
from jaxattn.fitting.optimise.lanes import workers
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.objective import Objective
from jaxattn.fitting.optimise.optima import Estimates
from jaxattn.fitting.optimise.search import search
from jaxattn.fitting.results import description, distributions, tabulation
from jaxattn.fitting.results.fits import Fits
from jaxattn.tables.table import InputError

_TURN_SECONDS = 15.0  # how long a turn after the first should take


def _work(study: Study) -> np.ndarray:
    """Return each group's work in plain trials."""
    return study.sizes * study.model.trial_cost * study.options.refits


@contextlib.contextmanager
def _placed(runs_users_code: bool, float32: bool) -> Iterator[Placement | None]:
    """Compute in float64, on the CPU if the search is in float32. Yield where that search is."""
    is_rough = (float32 or devices.lacks_float64()) and not runs_users_code
    rough = Placement.current()._replace(is_float64=False) if is_rough else None
    try:
        exact = Placement(devices.cpu(), True).active() if is_rough else contextlib.nullcontext()
    except RuntimeError:
        raise InputError("A search in float32 ends on the CPU. Add cpu to JAX_PLATFORMS.") from None
    with exact, devices.float64(runs_users_code=runs_users_code):
        yield rough


class _Job:
    """One model's groups, and those of them that are finished."""

    def __init__(self, objective: Objective, out: Path | None, progress: Progress) -> None:
        self.objective, self.progress, self.count = objective, progress, objective.study.sizes.size
        self.kept = None if out is None else resuming.Finished(out, self._fingerprint())
        self.parts = [*self.kept.parts()] if self.kept else []
        if self.parts:
            self._report(resuming.RESUMED)

    def _fingerprint(self) -> str:
        objective, probe = self.objective, None
        if objective.model.runs_users_code:
            # The user's code is known only by what it computes.
            groups = np.arange(self.count)
            x = objective.layout.box.clip(groups, starts.starts(objective.layout, groups, 2)[:, -1])
            probe = x, objective.totals(objective.kernel(1, gradient=True), groups, x)
        return resuming.fingerprint(objective.study, probe)

    def _report(self, stage: str) -> None:
        self.progress(self.objective.model.name, stage, self.count - self.left.size, self.count)

    @property
    def left(self) -> np.ndarray:
        return np.setdiff1d(
            np.arange(self.count), [g for part in self.parts for g in part["groups"]]
        )

    def add(self, found: Analysis) -> None:
        self.parts.append(found.arrays())
        self._report(self.kept.keep(found.groups[0], self.parts[-1]) if self.kept else "fitting")

    def _turn(self, groups: np.ndarray) -> Analysis:
        own, before = self.objective, self.count - self.left.size

        def progress(name: str, stage: str, finished: int, total: int) -> None:
            counts_groups = stage not in ("resampling", "cross-validating")
            self.progress(
                name,
                stage,
                *((before + finished, self.count) if counts_groups else (finished, total)),
            )

        if groups.size < self.count:
            own = own.regrouped([own.study.members[group] for group in groups], groups, groups)
        return analyse(own, progress)

    def run(self) -> None:
        study, work = self.objective.study, _work(self.objective.study)
        in_turns = self.kept and not study.options.shared
        budget = batching.at_once(batching.TURN_TRIAL) if in_turns else np.inf
        while (left := self.left).size:
            # A small remainder joins this turn, since each turn has a cost of its own.
            totals, began = np.cumsum(work[left]), time.perf_counter()
            count = (
                left.size
                if totals[-1] < 1.5 * budget
                else max(int(np.searchsorted(totals, budget)), 1)
            )
            self.add(self._turn(left[:count]))
            budget = totals[count - 1] * min(_TURN_SECONDS / (time.perf_counter() - began), 16)


def _on_worker(shared: Any, task: tuple[int, np.ndarray]) -> Analysis:
    (layout, blocks, float32), groups = shared[task[0]], task[1]
    part = layout.regrouped([layout.study.members[group] for group in groups], groups, groups)
    # The cluster has moved a worker with no float64 to its CPU. The search may use its device.
    with (
        Placement(None, True).active(),
        _placed(layout.model.runs_users_code, float32) as rough,
        workers() as threads,
    ):
        return analyse(Objective(part, threads, rough, blocks))


def _on_cluster(jobs: Sequence[_Job], scheduler: Any, float32: bool) -> None:
    with cluster.connected(scheduler) as client:
        offered, tasks = cluster.workers(client), []
        accelerators = [worker.devices for worker in offered if worker.platform != "cpu"]
        for index, job in enumerate(jobs):
            work = _work(job.objective.study)[job.left].sum()
            if count := min(batching.tasks(work, accelerators), job.left.size):
                tasks += [(index, groups) for groups in np.array_split(job.left, count)]
        shared = [(job.objective.layout, job.objective.blocks, float32) for job in jobs]
        for number, found in cluster.run(client, _on_worker, shared, tasks):
            jobs[tasks[number][0]].add(found)


def fit(
    studies: Sequence[Study], scheduler: Any, out: Path | None, progress: Progress, float32: bool
) -> Fits:
    """Fit every group under every model. What an earlier run finished in `out` is not redone."""
    runs_users_code = any(study.model.runs_users_code for study in studies)
    with _placed(runs_users_code, float32) as rough, workers() as threads:
        layouts = [Layout(study, studies) for study in studies]
        jobs = []
        for layout in layouts:
            jobs.append(job := _Job(Objective(layout, threads, rough), out, progress))
            if scheduler is None and job.left.size:
                search(job.objective)  # so that later kernels compile while earlier ones run
        if out is not None:
            # The report needs it, and a core is idle while the last kernel compiles.
            threads.compilers.submit(importlib.import_module, "matplotlib.figure")
        if scheduler is not None:
            _on_cluster(jobs, scheduler, float32)
        for job in jobs:
            job.run()
            progress(job.objective.model.name, "done", job.count, job.count)
        analyses = [Analysis.joined(job.parts) for job in jobs]
        optima = [each.optima for each in analyses]
        estimates = {
            layout.model.name: Estimates(
                found.status, layout.estimates(np.arange(len(found.x)), found.x)
            )
            for layout, found in zip(layouts, optima, strict=True)
        }
        predicted = distributions.at_optima([job.objective for job in jobs], optima, estimates)
        curves = map(bands.tabulate, layouts, optima, (each.is_quadratic for each in analyses))
        table = tabulation.fits(layouts, analyses)
        intervals = tabulation.intervals(layouts, analyses, table)
        return Fits(
            table=table,
            intervals=intervals,
            studies={study.model.name: study for study in studies},
            optima=estimates,
            predictions=predicted,
            curves=pd.concat(curves, ignore_index=True),
            lines=description.of_fits(studies, table, intervals),
        )
