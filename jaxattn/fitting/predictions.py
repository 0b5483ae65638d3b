"""What the fitted models predict for the observed trials, to the accuracy of a figure.

The kernel that checked the fits gives the zero-drift density on a grid, and the change of
measure gives every drift's from that, so nothing more is compiled. A model with more features is
simulated.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxattn.fitting import kernels, models, observation
from jaxattn.fitting.family import Values
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.optima import Estimates, Optima
from jaxattn.fitting.options import OPTIONAL

_MOST_TRIALS, _MOST_SOLVES = 12_000, 150
_GRID = np.geomspace(2e-3, 60, 256)  # decision times, in a group's time unit
_BINS = 120
_SIMULATED_TRIALS = 150_000
_BY_TRIAL = ("drift", "non_decision", "lapse", "non_decision_range")


class Predictions(NamedTuple):
    """Predictions for `rows`, which are all the trials or a seeded sample of them."""

    rows: np.ndarray
    drift: np.ndarray
    times: np.ndarray
    cdf: np.ndarray  # rows by choices by times
    shares: np.ndarray  # rows by choices: the chance of that response before any deadline


def _zero_drift_densities(likelihood: Likelihood, lanes: kernels.Lanes) -> np.ndarray:
    """Return log densities on the grid: blocks by choices by times."""
    kind = likelihood.kind(2, gradient=False)
    count, repeats = len(lanes.shared), -(-2 * _GRID.size // kind.width)
    pattern = np.resize(np.arange(2 * _GRID.size), repeats * kind.width)
    times = lanes.units[:, :1] * _GRID[pattern % _GRID.size]
    responses = np.stack(np.broadcast_arrays(times, pattern // _GRID.size), axis=-1)
    responses = responses.reshape(count * repeats, kind.width, 2).transpose(0, 2, 1)
    responses = np.pad(responses, [(0, 0), (0, kind.response_rows - 2), (0, 0)])
    if kind.observation:
        responses[:, -1] = np.inf  # every time is kept
    on_grid = kernels.Lanes(
        np.repeat(lanes.shared, repeats, axis=0),
        np.zeros((count * repeats, len(kind.per_trial), kind.width)),
        np.repeat(lanes.units, repeats, axis=0),
        responses,
    )
    densities = kernels.run(kind, likelihood.wait_for(kind), on_grid)
    return densities.reshape(count, -1)[:, : 2 * _GRID.size].reshape(count, 2, -1)


def _simulate(
    likelihood: Likelihood,
    optima: Optima,
    estimates: Estimates,
    rows: np.ndarray,
    times: np.ndarray,
) -> Predictions:
    study, repeats = likelihood.study, _SIMULATED_TRIALS // rows.size
    parts = (study.design.on(rows), study.options, likelihood.family, estimates.values)
    horizon = study.trials.deadline or 10 * study.trials.rt.max()
    rt, choice = models.simulate_recorded(*parts, 0, repeats, horizon)
    counts = np.zeros((rows.size, 2, times.size + 1))
    np.add.at(counts, (np.arange(rows.size), choice, np.searchsorted(times, rt)), 1)
    cdf = np.cumsum(counts[..., :-1], axis=-1) / repeats
    shares = np.column_stack([(choice == each).mean(0) for each in (0, 1)])
    return Predictions(rows, models.typical_drift(*parts), times, cdf, shares)


def _mean_cdf(
    decided: np.ndarray, t: np.ndarray, middle: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Average a distribution function, which is linear between the times t, over intervals."""
    decided, t = np.pad(decided, [(0, 0), (0, 0), (1, 0)]), np.r_[0, t]
    areas = np.cumsum((decided[..., 1:] + decided[..., :-1]) / 2 * np.diff(t), axis=-1)
    areas, slopes = np.pad(areas, [(0, 0), (0, 0), (1, 0)]), np.diff(decided) / np.diff(t)
    slopes, width = np.pad(slopes, [(0, 0), (0, 0), (0, 1)]), np.maximum(width, 1e-4 * t[1])

    def area_until(end: np.ndarray) -> np.ndarray:
        left = np.searchsorted(t, np.maximum(end, 0), side="right") - 1
        area, value, slope = (np.take_along_axis(a, left, -1) for a in (areas, decided, slopes))
        past = np.maximum(end, 0) - t[left]
        return area + past * (value + past * slope / 2)

    return (area_until(middle + width / 2) - area_until(middle - width / 2)) / width


def _response_cdf(decided: np.ndarray, t: np.ndarray, values: Values, rt: np.ndarray) -> np.ndarray:
    """Add the non-decision time and the lapses to the decisions' distribution on the times t."""
    latest, tail, width = values["lapse_max"], values.get("lapse_tail", 0), values[_BY_TRIAL[-1]]
    # As `LapseTimes.around`, with nothing to compile.
    in_tail = tail and tail * (1 - np.maximum(rt / latest, 1) ** (1 - 1 / tail))
    guessed = (1 - tail) * np.minimum(rt / latest, 1) + in_tail
    delayed = _mean_cdf(decided, t, np.minimum(rt - values["non_decision"], t[-1] + width), width)
    return (1 - values["lapse"]) * delayed + values["lapse"] / 2 * guessed


def _cells(likelihood: Likelihood) -> np.ndarray:
    """Number the trials by the solve that they share. Blocks hold only one of like time-outs."""
    return likelihood.study.design.distinct(likelihood.layout.per_block)[1]


def _predict(
    likelihood: Likelihood,
    optima: Optima,
    estimates: Estimates,
    rows: np.ndarray,
    times: np.ndarray,
) -> Predictions:
    """Predict the distribution of each of these trials."""
    study, family = likelihood.study, likelihood.family
    cdf, shares = np.empty((rows.size, 2, times.size)), np.empty((rows.size, 2))
    values = models.on_trials(study.design.on(rows), study.options, family, estimates.values)
    columns = [values.get(name, np.zeros(rows.size)) for name in _BY_TRIAL]
    by_trial = np.column_stack([*columns, *(limit[rows] for limit in study.design.kept_times)])
    cell, firsts = _cells(likelihood), likelihood.layout.blocks.rows[:, 0]
    blocks = np.unique(cell[firsts], return_index=True)[1]
    for block in blocks[np.unique(cell[rows])]:
        out = np.flatnonzero(cell[rows] == cell[firsts[block]])
        group = study.trials.group_of_trial[firsts[[block]]]
        lanes = likelihood.lanes(group, optima.x[group], np.array([block]))
        distinct, twin = np.unique(by_trial[out], axis=0, return_inverse=True)
        each = dict(zip(_BY_TRIAL, distinct.T[..., None, None], strict=False))
        drift = each["drift"]
        common = {name: value[out[0]] for name, value in values.items()}
        noise, t = family.noise(common), study.units.time[group] * _GRID
        travelled = np.outer([-1, 1], family.heights(common, t)) - common["start"]
        tilt = drift * (travelled - drift * t / 2) / noise**2
        mass = np.nan_to_num(np.exp(_zero_drift_densities(likelihood, lanes) + tilt)) * t
        decided = (np.cumsum(mass, axis=-1) - mass / 2) * np.log(_GRID[1] / _GRID[0])

        cdf_at = functools.partial(_response_cdf, decided, t, common | each)
        found = observation.recorded_cdf(cdf_at, times, tuple(distinct.T[-2:]), study)
        cdf[out], shares[out] = (part[twin.ravel()] for part in found)
    return Predictions(rows, values["drift"], times, cdf, shares)


def for_shared_groups(
    likelihoods: Sequence[Likelihood], optima: Sequence[Optima], estimates: dict[str, Estimates]
) -> dict[str, Predictions]:
    """Predict, under each boundary that has fits, the trials of the groups that they all fit."""
    study, random = likelihoods[0].study, np.random.default_rng(0)
    fitted = [pair for pair in zip(likelihoods, optima, strict=True) if pair[1].has_numbers.any()]
    groups = np.flatnonzero(np.logical_and.reduce([found.has_numbers for _, found in fitted]))
    if not fitted or not groups.size:
        return {}
    extras = study.options.drift or set(OPTIONAL).difference(_BY_TRIAL).intersection(study.terms)
    predict, rows = _simulate, np.flatnonzero(np.isin(study.trials.group_of_trial, groups))
    if not (extras or study.solves_each):
        cell = max((_cells(own)[rows] for own, _ in fitted), key=np.max)
        chosen = random.permutation(np.unique(cell))[:_MOST_SOLVES]
        predict, rows = _predict, rows[np.isin(cell, chosen)]
    rows = np.sort(random.permutation(rows)[:_MOST_TRIALS])
    times = np.linspace(0, 1.1 * np.quantile(study.trials.rt, 0.98), _BINS + 1)
    return {
        own.family.name: predict(own, found, estimates[own.family.name], rows, times)
        for own, found in fitted
    }
