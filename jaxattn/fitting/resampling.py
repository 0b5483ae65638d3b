"""Refitting on other samples of each group's trials: the bootstrap, and cross-validation."""

from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np

from jaxattn.fitting.bands import normal_quantile
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima, Status
from jaxattn.fitting.profile import Ends
from jaxattn.fitting.search import Progress, search

_TRIALS_AT_ONCE = 250_000
_MOST_FAILURES = 0.1
_BOOTSTRAP, _FOLDS = 1, 2


def _random(likelihood: Likelihood, group: int, *purpose: int) -> np.random.Generator:
    """Return numbers that rest on the group's own number, however the work is shared out."""
    study = likelihood.study
    return np.random.default_rng([study.options.seed, study.numbers[group], *purpose])


def _batches(likelihood: Likelihood, groups: np.ndarray, count: int) -> Iterator[np.ndarray]:
    size = max(_TRIALS_AT_ONCE // likelihood.study.sizes[groups].sum(), 1)
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _samples(
    likelihood: Likelihood,
    groups: np.ndarray,
    batch: np.ndarray,
    rows: Callable[[int, int], np.ndarray],
) -> Likelihood:
    """Return the likelihood of some samples of these groups, sample after sample."""
    parents, pools = np.tile(groups, batch.size), np.repeat(batch, groups.size)
    members = [rows(group, sample) for group, sample in zip(parents, pools, strict=True)]
    return Likelihood(likelihood.layout.regrouped(members, parents, pools), likelihood.workers)


def _bias_corrected(draws: np.ndarray, estimate: float, level: float) -> np.ndarray:
    """Return Efron's interval: percentiles, shifted by how far the draws' median is off."""
    below = (np.sum(draws < estimate) + np.sum(draws == estimate) / 2 + 0.5) / (draws.size + 1)
    normal, reach = NormalDist(), normal_quantile(level)
    shares = [normal.cdf(2 * normal.inv_cdf(below) + sign * reach) for sign in (-1, 1)]
    return np.quantile(draws, shares, method="closest_observation")


def bootstrap(likelihood: Likelihood, optima: Optima, progress: Progress) -> Ends:
    """Resample each group's trials with replacement, and refit from its estimates."""
    layout, study, groups = likelihood.layout, likelihood.study, np.flatnonzero(optima.has_numbers)
    count, labels = study.options.resamples, layout.fitted
    ends = Ends.blank(len(optima.x), len(labels))
    if not groups.size:
        return ends

    def resampled(group: int, sample: int) -> np.ndarray:
        own = study.members[group]
        return _random(likelihood, group, _BOOTSTRAP, sample).choice(own, own.size)

    draws = np.full((count, groups.size, len(labels)), np.nan)
    for batch in _batches(likelihood, groups, count):
        progress(layout.family.name, "resampling", int(batch[0]), count)
        samples = _samples(likelihood, groups, batch, resampled)
        found = search(samples).run(np.tile(optima.x[groups], (batch.size, 1))[:, None])
        estimates = samples.layout.estimates(np.arange(len(found.x)), found.x)
        for column, label in enumerate(labels):
            # Where other estimates fit as well, a refit stays at its start, and shows no spread.
            usable = np.where(found.status == Status.CONVERGED, estimates[label], np.nan)
            draws[batch, :, column] = usable.reshape(batch.size, -1)
    progress(layout.family.name, "done", count, count)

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


def cross_validate(likelihood: Likelihood, optima: Optima, progress: Progress) -> np.ndarray:
    """Return each group's log-likelihood with every trial judged by a fit that did not see it."""
    study, name = likelihood.study, likelihood.family.name
    count, totals = study.options.folds or 0, np.full(len(optima.x), np.nan)
    groups = np.flatnonzero(optima.has_numbers & (study.sizes >= count))
    if not groups.size:
        return totals
    folds = {
        g: _random(likelihood, g, _FOLDS).permutation(study.sizes[g]) % count
        for g in groups.tolist()
    }
    totals[groups] = 0
    for batch in _batches(likelihood, groups, count):
        progress(name, "cross-validating", int(batch[0]), count)
        seen = _samples(
            likelihood, groups, batch, lambda g, fold: study.members[g][folds[g] != fold]
        )
        unseen = _samples(
            likelihood, groups, batch, lambda g, fold: study.members[g][folds[g] == fold]
        )
        # From the usual starts, since the whole fit's estimates have seen every trial.
        found = search(seen).run()
        every, x = np.arange(len(found.x)), np.clip(found.x, *seen.layout.box)
        finest = int(found.resolution[found.has_numbers].max(initial=1))
        value = unseen.value_and_peak(unseen.kind(2 * finest, gradient=False), every, x)[0]
        value = np.where(found.has_numbers, value + unseen.penalty(every, x)[0], np.nan)
        totals[groups] += value.reshape(batch.size, -1).sum(0)
    progress(name, "done", count, count)
    return totals
