"""All the work on a study: the fits, then any intervals and cross-validation, here or on Dask."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn import cluster
from jaxattn.fitting import likelihood, profile, quadratic, resampling
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima
from jaxattn.fitting.profile import Ends
from jaxattn.fitting.search import Progress, Search, search

_MOST_TASKS = 256
_MOST_RESTARTS = 3


class Analysis(NamedTuple):
    """What was found for one boundary. Arrays have a row for each group."""

    optima: Optima
    is_quadratic: np.ndarray  # groups by fitted estimates: whether a standard error holds
    ends: Ends  # of the intervals that were asked for, or else of the profiles that were needed
    held_out: np.ndarray | None


def _profiled(searching: Search, progress: Progress) -> tuple[Optima, np.ndarray, Ends]:
    """Fit, check the standard errors, and profile. Fit again where a profile finds better."""
    own, optima = searching.likelihood, searching.run()
    options, count = own.study.options, len(optima.x)
    ends = Ends.blank(count, len(own.layout.fitted))
    doubt, groups = np.zeros(ends.values.shape[:2], bool), np.arange(count)
    if options.by_paths or own.study.has_rough_delay or not doubt.size:
        return optima, ~doubt, ends
    for restarts_left in reversed(range(_MOST_RESTARTS + 1)):
        others, rivals = quadratic.OtherGroups.of(own, optima), searching.rivals()
        doubt[groups] = quadratic.in_doubt(own, optima, others, rivals, groups)[groups]
        ends.values[groups], ends.messages[groups] = np.nan, ""
        wanted = np.zeros_like(doubt)
        wanted[groups] = (doubt | (options.intervals == "profile"))[groups]
        wanted &= optima.has_numbers[:, None]
        if wanted.any():
            progress(own.family.name, "profiling", count - groups.size, count)
        higher = profile.find_ends(own, optima, others, rivals, wanted, ends)
        if not (higher and restarts_left and (groups := searching.restart(higher)).size):
            break
    progress(own.family.name, "done", count, count)
    return optima, ~doubt | quadratic.agrees_with_profile(own, optima, ends.values), ends


def _complete(searching: Search, progress: Progress) -> Analysis:
    own, (optima, is_quadratic, ends) = searching.likelihood, _profiled(searching, progress)
    options = own.study.options
    if options.intervals == "bootstrap":
        ends = resampling.bootstrap(own, optima, progress)
    held_out = resampling.cross_validate(own, optima, progress) if options.folds else None
    return Analysis(optima, is_quadratic, ends, held_out)


def here(likelihoods: Sequence[Likelihood], progress: Progress) -> list[Analysis]:
    """Analyse every boundary in this process. Later kernels compile while earlier ones run."""
    searches = [search(own, progress) for own in likelihoods]
    return [_complete(each, progress) for each in searches]


def _some_groups(layouts: Sequence[Layout], groups: np.ndarray) -> list[Analysis]:
    members = [layouts[0].study.members[group] for group in groups]
    with jax.enable_x64(True), likelihood.workers() as workers:
        parts = (layout.regrouped(members, groups, groups) for layout in layouts)
        return here([Likelihood(part, workers) for part in parts], lambda *_: None)


def _joined(parts: Sequence[Analysis]) -> Analysis:
    def join(arrays: Any) -> np.ndarray:
        return np.concatenate(list(arrays))

    optima = Optima(*(join(getattr(p.optima, f.name) for p in parts) for f in fields(Optima)))
    held_out = [part.held_out for part in parts if part.held_out is not None]
    return Analysis(
        optima,
        join(part.is_quadratic for part in parts),
        Ends(*map(join, zip(*(part.ends for part in parts), strict=True))),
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
