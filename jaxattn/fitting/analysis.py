"""All the work on a study: the fits, then any intervals and cross-validation, here or on Dask."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn import cluster
from jaxattn.fitting import likelihood, profile, resampling
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima
from jaxattn.fitting.profile import Ends
from jaxattn.fitting.search import Progress, search

_MOST_TASKS = 256


class Analysis(NamedTuple):
    """What was found for one boundary. Arrays have a row for each group."""

    optima: Optima
    ends: Ends | None
    held_out: np.ndarray | None


def _complete(own: Likelihood, optima: Optima, progress: Progress) -> Analysis:
    options, ends = own.study.options, None
    if options.intervals == "profile":
        progress(own.family.name, "profiling", 0, len(optima.x))
        ends = profile.intervals(own, optima)
        progress(own.family.name, "done", len(optima.x), len(optima.x))
    elif options.intervals == "bootstrap":
        ends = resampling.bootstrap(own, optima, progress)
    held_out = resampling.cross_validate(own, optima, progress) if options.folds else None
    return Analysis(optima, ends, held_out)


def here(likelihoods: Sequence[Likelihood], progress: Progress) -> list[Analysis]:
    """Analyse every boundary in this process. Later kernels compile while earlier ones run."""
    searches = [search(own, progress) for own in likelihoods]
    return [_complete(each.likelihood, each.run(), progress) for each in searches]


def _some_groups(layouts: Sequence[Layout], groups: np.ndarray) -> list[Analysis]:
    members = [layouts[0].study.members[group] for group in groups]
    with jax.enable_x64(True), likelihood.workers() as workers:
        parts = (layout.regrouped(members, groups, groups) for layout in layouts)
        return here([Likelihood(part, workers) for part in parts], lambda *_: None)


def _joined(parts: Sequence[Analysis]) -> Analysis:
    def join(arrays: Any) -> np.ndarray:
        return np.concatenate(list(arrays))

    optima = Optima(*(join(getattr(p.optima, f.name) for p in parts) for f in fields(Optima)))
    ends, held_out = ([part[i] for part in parts if part[i] is not None] for i in (1, 2))
    return Analysis(
        optima,
        Ends(*map(join, zip(*ends, strict=True))) if ends else None,
        join(held_out) if held_out else None,
    )


def on_cluster(layouts: Sequence[Layout], scheduler: Any, progress: Progress) -> list[Analysis]:
    """Share the groups out among a Dask scheduler's workers."""
    count = layouts[0].study.sizes.size
    tasks, found = np.array_split(np.arange(count), min(count, _MOST_TASKS)), {}
    for index, result in cluster.run(scheduler, _some_groups, layouts, tasks):
        found[index] = result
        finished = sum(tasks[each].size for each in found)
        for layout in layouts:
            progress(
                layout.family.name, "done" if finished == count else "fitting", finished, count
            )
    return [_joined(parts) for parts in zip(*(found[i] for i in sorted(found)), strict=True)]
