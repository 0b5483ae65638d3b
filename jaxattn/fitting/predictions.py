"""What the fitted models predict for the observed trials, to the accuracy of a figure.

The kernel that checked the fits gives the zero-drift density on a grid, and the change of
measure gives every drift's from that, so nothing more is compiled. A model with more features is
simulated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxattn import ddm
from jaxattn.fitting import estimates, kernels
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Optima
from jaxattn.fitting.options import OPTIONAL

_MOST_TRIALS, _MOST_BLOCKS = 12_000, 150
_GRID = np.geomspace(2e-3, 60, 256)  # decision times, in a group's time unit
_BINS = 120
_SIMULATED_TRIALS = 300_000


class Predictions(NamedTuple):
    """Predictions for `rows`, which are all the trials or a seeded sample of them."""

    rows: np.ndarray
    drift: np.ndarray
    times: np.ndarray
    cdf: np.ndarray  # rows by choices by times
    upper_share: np.ndarray


def _zero_drift_densities(likelihood: Likelihood, lanes: kernels.Lanes) -> np.ndarray:
    """Return log densities on the grid: blocks by choices by times."""
    kind = likelihood.kind(2, gradient=False)
    count, repeats = len(lanes.shared), -(-2 * _GRID.size // kind.width)
    pattern = np.resize(np.arange(2 * _GRID.size), repeats * kind.width)
    times = lanes.units[:, :1] * _GRID[pattern % _GRID.size]
    responses = np.stack(np.broadcast_arrays(times, pattern // _GRID.size), axis=-1)
    on_grid = kernels.Lanes(
        np.repeat(lanes.shared, repeats, axis=0),
        np.zeros((count * repeats, len(kind.per_trial), kind.width)),
        np.repeat(lanes.units, repeats, axis=0),
        responses.reshape(count * repeats, kind.width, 2).transpose(0, 2, 1),
    )
    densities = kernels.run(kind, likelihood.wait_for(kind), on_grid)
    return densities.reshape(count, -1)[:, : 2 * _GRID.size].reshape(count, 2, -1)


def _simulate(
    likelihood: Likelihood, optima: Optima, rows: np.ndarray, times: np.ndarray
) -> Predictions:
    study, repeats = likelihood.study, _SIMULATED_TRIALS // rows.size
    model = estimates.trial_model(study, likelihood.family, optima.x, rows)
    horizon = study.trials.deadline or 10 * study.trials.rt.max()
    paths = ddm.simulate_paths(jax.random.key(0), model, (repeats, rows.size), horizon=horizon)
    rt = np.where(paths.rt < horizon, paths.rt, np.inf)
    choice, counts = (
        np.where(np.isinf(rt), -1, paths.choice),
        np.zeros((rows.size, 2, times.size + 1)),
    )
    np.add.at(counts, (np.arange(rows.size), choice, np.searchsorted(times, rt)), 1)
    cdf, drift = (
        np.cumsum(counts[..., :-1], axis=-1) / repeats,
        study.on_trials("drift", optima.x, rows),
    )
    return Predictions(rows, drift, times, cdf, (choice == 1).mean(0))


def _predict(
    likelihood: Likelihood, optima: Optima, rows: np.ndarray, times: np.ndarray
) -> Predictions:
    """Predict the distribution of each of these trials."""
    study, family = likelihood.study, likelihood.family
    cdf, upper_share, drifts = (
        np.empty((rows.size, 2, times.size)),
        np.empty(rows.size),
        np.empty(rows.size),
    )
    blocks, slots = np.nonzero(np.isin(study.blocks.rows, rows))
    for block in np.unique(blocks):
        own = slots[blocks == block]
        group = study.trials.group_of_trial[study.blocks.rows[block, :1]]
        lanes = likelihood.lanes(group, optima.x[group], np.array([block]))
        drift, delay, lapse = lanes.varying[0][:, own, None, None]
        (start, noise), lapse_max = lanes.shared[0, -2:], study.lapse_max[group]

        t = study.units.time[group] * _GRID
        travelled = (
            np.outer([-1, 1], family.heights(optima.x[group], study.units_of(group), t)[0]) - start
        )
        tilt = drift * (travelled - drift * t / 2) / noise**2
        mass = np.nan_to_num(np.exp(_zero_drift_densities(likelihood, lanes) + tilt)) * t
        decided = (np.cumsum(mass, axis=-1) - mass / 2) * np.log(_GRID[1] / _GRID[0])

        place = np.interp(np.log(np.maximum(times - delay, t[0])), np.log(t), np.arange(t.size))
        left = np.minimum(place.astype(int), t.size - 2)
        low, high = (np.take_along_axis(decided, index, axis=-1) for index in (left, left + 1))
        out = np.searchsorted(rows, study.blocks.rows[block, own])
        cdf[out] = (1 - lapse) * (low + (high - low) * (place - left))
        cdf[out] += lapse / 2 * np.minimum(times / lapse_max, 1)
        upper_share[out] = ((1 - lapse) * decided[:, 1:, -1:] + lapse / 2).ravel()
        drifts[out] = drift.ravel()
    return Predictions(rows, drifts, times, cdf, upper_share)


def for_shared_groups(
    likelihoods: Sequence[Likelihood], optima: dict[str, Optima]
) -> dict[str, Predictions]:
    """Predict, under each boundary that has fits, the trials of the groups that they all fit."""
    study, random = likelihoods[0].study, np.random.default_rng(0)
    fitted = {
        each.family.name: each for each in likelihoods if optima[each.family.name].has_numbers.any()
    }
    shared = np.logical_and.reduce([optima[name].has_numbers for name in fitted])
    if not fitted or not shared.any():
        return {}
    blocks = random.permutation(study.blocks.of_groups(np.flatnonzero(shared))[1])[:_MOST_BLOCKS]
    rows = study.blocks.rows[blocks]
    rows = np.sort(random.permutation(rows[rows >= 0])[:_MOST_TRIALS])
    times = np.linspace(0, 1.1 * np.quantile(study.trials.rt, 0.98), _BINS + 1)
    plain = not (
        study.options.by_paths or study.trials.deadline or set(OPTIONAL) & set(study.terms)
    )
    predict = _predict if plain else _simulate
    return {name: predict(each, optima[name], rows, times) for name, each in fitted.items()}
