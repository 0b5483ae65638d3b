"""A whole fit by maximum likelihood: in turns that are kept as they finish, here or on Dask."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxattn import cluster
from jaxattn._numerics import devices
from jaxattn.fitting import resuming
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.inference import bands
from jaxattn.fitting.inference.analysis import Analysis, analyse
from jaxattn.fitting.keywords import Progress
from jaxattn.fitting.optimise import starts
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.objective import Objective, workers
from jaxattn.fitting.optimise.optima import Estimates
from jaxattn.fitting.optimise.search import search
from jaxattn.fitting.results import description, distributions, tabulation
from jaxattn.fitting.results.fits import Fits

_MOST_TASKS = 256
# The first turn's work, in plain trials. Later turns are sized to take about this many seconds.
_FIRST_TURN, _TURN_SECONDS = 12_000, 15.0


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
        study, options = self.objective.study, self.objective.study.options
        refits = (
            1 + (options.folds or 0) + options.resamples / 20 * (options.intervals == "bootstrap")
        )
        work = study.sizes * study.model.trial_cost * refits
        budget = _FIRST_TURN if self.kept and not options.shared else np.inf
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
    (layout, blocks), groups = shared[task[0]], task[1]
    part = layout.regrouped([layout.study.members[group] for group in groups], groups, groups)
    with workers() as threads:
        return analyse(Objective(part, threads, blocks))


def _on_cluster(jobs: Sequence[_Job], scheduler: Any) -> None:
    tasks = [
        (index, groups)
        for index, job in enumerate(jobs)
        if job.left.size
        for groups in np.array_split(job.left, min(job.left.size, _MOST_TASKS))
    ]
    shared = [(job.objective.layout, job.objective.blocks) for job in jobs]
    for number, found in cluster.run(scheduler, _on_worker, shared, tasks):
        jobs[tasks[number][0]].add(found)


def fit(studies: Sequence[Study], scheduler: Any, out: Path | None, progress: Progress) -> Fits:
    """Fit every group under every model. What an earlier run finished in `out` is not redone."""
    runs_users_code = any(study.model.runs_users_code for study in studies)
    with devices.float64(runs_users_code=runs_users_code), workers() as threads:
        layouts = [Layout(study, studies) for study in studies]
        jobs = []
        for layout in layouts:
            jobs.append(job := _Job(Objective(layout, threads), out, progress))
            if scheduler is None and job.left.size:
                search(job.objective)  # so that later kernels compile while earlier ones run
        if scheduler is not None:
            _on_cluster(jobs, scheduler)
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
