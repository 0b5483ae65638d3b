"""Refitting on other samples of each group's trials: the bootstrap, and cross-validation."""

import functools
from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np

from jaxattn._numerics import batching
from jaxattn._numerics.gauss import normal_quantile
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.inference.profile import Ends
from jaxattn.fitting.keywords import Progress
from jaxattn.fitting.optimise.objective import Objective
from jaxattn.fitting.optimise.optima import Optima, Status
from jaxattn.fitting.optimise.search import search

_MOST_FAILURES = 0.1
_BOOTSTRAP, _FOLDS = 1, 2


def _random(study: Study, group: int, *purpose: int) -> np.random.Generator:
    """Return numbers that rest on the group's own number, however the work is shared out."""
    return np.random.default_rng([study.options.seed, study.origin.numbers[group], *purpose])


def _resampled(study: Study, group: int, sample: int) -> np.ndarray:
    """Draw a group's trials with replacement or, if their order matters, runs of them.

    That is the circular block bootstrap of Politis and Romano (1992), with runs of n^(1/3).
    """
    own, random = study.members[group], _random(study, group, _BOOTSTRAP, sample)
    if study.model.exchangeable:
        return random.choice(own, own.size)
    run = round(own.size ** (1 / 3))
    firsts = random.integers(own.size, size=-(-own.size // run))
    return own[np.add.outer(firsts, np.arange(run)).ravel()[: own.size] % own.size]


def folds(study: Study, group: int) -> np.ndarray:
    """Return the fold of each of a group's trials. If their order matters, a fold is a run."""
    size, count = study.sizes[group], study.options.folds or 1
    if study.model.exchangeable:
        return _random(study, group, _FOLDS).permutation(size) % count
    return np.arange(size) * count // size


def _batches(objective: Objective, groups: np.ndarray, count: int) -> Iterator[np.ndarray]:
    size = batching.at_once(batching.RESAMPLED_TRIAL, objective.study.sizes[groups].sum())
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _samples(
    objective: Objective,
    groups: np.ndarray,
    batch: np.ndarray,
    rows: Callable[[int, int], np.ndarray],
) -> Objective:
    """Return the likelihood of some samples of these groups, sample after sample."""
    parents, pools = np.tile(groups, batch.size), np.repeat(batch, groups.size)
    members = [rows(group, sample) for group, sample in zip(parents, pools, strict=True)]
    return objective.regrouped(members, parents, pools)


def _bias_corrected(draws: np.ndarray, estimate: float, level: float) -> np.ndarray:
    """Return Efron's interval: percentiles, shifted by how far the draws' median is off."""
    below = (np.sum(draws < estimate) + np.sum(draws == estimate) / 2 + 0.5) / (draws.size + 1)
    normal, reach = NormalDist(), normal_quantile(level)
    shares = [normal.cdf(2 * normal.inv_cdf(below) + sign * reach) for sign in (-1, 1)]
    return np.quantile(draws, shares, method="closest_observation")


def bootstrap(objective: Objective, optima: Optima, progress: Progress) -> Ends:
    """Resample each group's trials with replacement, and refit from its estimates."""
    layout, study, groups = objective.layout, objective.study, np.flatnonzero(optima.has_numbers)
    count, labels = study.options.resamples, layout.study.fitted
    ends = Ends.blank(len(optima.x), len(labels))
    if not groups.size:
        return ends

    draws = np.full((count, groups.size, len(labels)), np.nan)
    for batch in _batches(objective, groups, count):
        progress(layout.model.name, "resampling", int(batch[0]), count)
        samples = _samples(objective, groups, batch, functools.partial(_resampled, study))
        found = search(samples).run(np.tile(optima.x[groups], (batch.size, 1))[:, None])
        estimates = samples.layout.estimates(np.arange(len(found.x)), found.x)
        for column, label in enumerate(labels):
            # Where other estimates fit as well, a refit stays at its start, and shows no spread.
            usable = np.where(found.status == Status.CONVERGED, estimates[label], np.nan)
            draws[batch, :, column] = usable.reshape(batch.size, -1)

    estimates = layout.estimates(groups, optima.x[groups])
    for i, column in np.ndindex(draws.shape[1:]):
        own, estimate = draws[:, i, column], estimates[labels[column]][i]
        if np.isnan(estimate):
            continue
        if (failed := np.isnan(own).mean()) > _MOST_FAILURES:
            ends.messages[groups[i], column] = f"{failed:.0%} of the resamples did not converge."
        else:
            own = own[~np.isnan(own)]
            ends.values[groups[i], column] = _bias_corrected(own, estimate, study.options.level)
    return ends


def cross_validate(objective: Objective, optima: Optima, progress: Progress) -> np.ndarray:
    """Return each group's log-likelihood with every trial judged by a fit that did not see it."""
    study, name = objective.study, objective.model.name
    count, totals = study.options.folds or 0, np.full(len(optima.x), np.nan)
    groups = np.flatnonzero(optima.has_numbers & (study.sizes >= count))
    if not (count and groups.size):
        return totals
    fold_of = {group: folds(study, group) for group in groups.tolist()}
    totals[groups] = 0
    for batch in _batches(objective, groups, count):
        progress(name, "cross-validating", int(batch[0]), count)
        seen = _samples(
            objective, groups, batch, lambda g, fold: study.members[g][fold_of[g] != fold]
        )
        unseen = _samples(
            objective, groups, batch, lambda g, fold: study.members[g][fold_of[g] == fold]
        )
        # From the usual starts, since the whole fit's estimates have seen every trial.
        found = search(seen).run()
        every, x = np.arange(len(found.x)), np.clip(found.x, *seen.layout.box)
        finest = int(found.resolution[found.has_numbers].max(initial=1))
        value = unseen.value_and_peak(unseen.kernel(2 * finest, gradient=False), every, x)[0]
        value = np.where(found.has_numbers, value + unseen.penalty(every, x)[0], np.nan)
        totals[groups] += value.reshape(batch.size, -1).sum(0)
    return totals
