"""The figure of a fit: the boundaries, and data against model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jaxattn.fitting.predictions import Predictions
from jaxattn.fitting.results import Fits
from jaxattn.plot.common import label, remove_frames

_COLOURS = {
    "constant": "#7f7f7f",
    "linear": "#009E73",
    "exponential": "#E69F00",
    "hyperbolic": "#0072B2",
    "weibull": "#CC79A7",
    "optimal": "#D55E00",
}
_MOST_CURVES = 60
_MOST_LEVELS = 11
_QUANTILES = (0.1, 0.5, 0.9)


def _boundaries(axes: Axes, fits: Fits, end: float) -> None:
    study, t = fits.study, np.linspace(0, end, 201)[1:]
    tops = []
    for family in study.options.families:
        optima, colour = fits.optima[family.name], _COLOURS[family.name]
        if not optima.has_numbers.any():
            continue
        curves = family.heights(optima.x[optima.has_numbers], study.units_of(optima.has_numbers), t)
        if len(curves) > 1:
            some = curves[:: -(-len(curves) // _MOST_CURVES)]
            lines = [np.column_stack([t, curve]) for curve in some]
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.6, alpha=0.22))
        axes.plot(t, np.median(curves, axis=0), color=colour, linewidth=2.4, label=family.name)
        tops.append(np.quantile(curves[:, t.size // 12], 0.85))
    title = "Boundaries: each group's, and the median" if study.sizes.size > 1 else "Boundaries"
    axes.set(
        title=title,
        xlabel="Decision time (s)",
        ylabel="b(t)",
        xlim=(0, end),
        ylim=(0, 1.3 * max(tops)),
    )
    axes.legend(frameon=False, loc="upper right")


def _response_times(axes: Axes, fits: Fits, rows: np.ndarray, times: np.ndarray) -> None:
    trials = fits.study.trials
    edges = times[:: 3 if rows.size > 1000 else 6]
    for choice, sign, name in ((1, 1, trials.upper), (0, -1, trials.lower)):
        counts = np.histogram(trials.rt[rows][trials.choice[rows] == choice], edges)[0]
        density = sign * counts / (rows.size * np.diff(edges))
        axes.stairs(density, edges, fill=True, color="#d9d9d9", label="data" if choice else None)
        for family, predicted in fits.predictions.items():
            density = sign * np.diff(predicted.cdf[:, choice].mean(0)) / np.diff(times)
            axes.plot((times[1:] + times[:-1]) / 2, density, color=_COLOURS[family])
        place = (0.98, 0.94 if choice else 0.03)
        axes.text(*place, f"choice {label(name)}", transform=axes.transAxes, ha="right")
    low, high = axes.get_ylim()
    axes.axhline(0, color="black", linewidth=0.6)
    axes.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    axes.set(
        title="Response times: data (grey) and models",
        xlabel="Response time (s)",
        ylabel="Density (per s)",
    )
    axes.set(xlim=(0, times[-1]), ylim=(min(low, -0.15 * high), max(high, -0.15 * low)))


def _levels(drift: np.ndarray) -> list[np.ndarray]:
    """Split trials by their drift: each value if there are few, and otherwise equal shares."""
    values = np.unique(drift)
    if values.size > _MOST_LEVELS:
        shares = int(np.clip(drift.size // 30, 3, _MOST_LEVELS))
        values = np.unique(np.quantile(drift, np.linspace(0, 1, shares + 1)[:-1]))
    level = np.searchsorted(values, drift, side="right")
    return [level == number for number in np.unique(level)]


def _predicted_quantiles(predicted: Predictions, level: np.ndarray) -> np.ndarray:
    cdf = predicted.cdf[level].sum(1).mean(0)
    return np.interp(_QUANTILES, cdf, predicted.times, right=np.nan)


def _by_drift(choices: Axes, speeds: Axes, fits: Fits, reference: str) -> None:
    trials, (rows, drift, *_) = fits.study.trials, fits.predictions[reference]
    levels = _levels(drift)
    x, sizes = (
        [drift[level].mean() for level in levels],
        np.array([level.sum() for level in levels]),
    )
    for family, predicted in fits.predictions.items():
        style: dict[str, Any] = {
            "color": _COLOURS[family],
            "marker": "_" if len(x) == 1 else "",
            "markersize": 40,
        }
        choices.plot(x, [predicted.upper_share[level].mean() for level in levels], **style)
        speeds.plot(x, [_predicted_quantiles(predicted, level) for level in levels], **style)

    share = np.array([(trials.choice[rows[level]] == 1).mean() for level in levels])
    error = np.sqrt(share * (1 - share) / sizes)
    choices.errorbar(x, share, error, fmt="o", color="black", markersize=4)
    observed = [np.quantile(trials.rt[rows[level]], _QUANTILES) for level in levels]
    observed = [np.where(times < (trials.deadline or np.inf), times, np.nan) for times in observed]
    speeds.plot(x, observed, "o", color="black", markersize=4)
    xlabel = f"Fitted drift ({reference})"
    choices.set(title="Choices: data (± 1 s.e.) and models", xlabel=xlabel, ylim=(-0.03, 1.03))
    choices.set(ylabel=f"Share of choice {label(trials.upper)}")
    speeds.set(title="10%, 50% and 90% response times", xlabel=xlabel, ylabel="Response time (s)")


def figure(fits: Fits, title: str | None = None) -> Figure:
    """Draw the fitted boundaries, and the data against the models, pooled over groups."""
    result = Figure(figsize=(10, 7.2))
    result.subplots_adjust(0.075, 0.075, 0.985, 0.91 if title else 0.95, wspace=0.2, hspace=0.32)
    if title:
        result.suptitle(title, parse_math=False)
    if not fits.predictions:
        result.text(0.5, 0.5, "No group has a fit to draw: see the statuses.", ha="center")
        return result

    (boundaries, times), (choices, speeds) = result.subplots(2, 2)
    reference = str(fits.comparison()["aic"][list(fits.predictions)].fillna(0).idxmin())
    predicted = fits.predictions[reference]
    _boundaries(boundaries, fits, float(np.quantile(fits.study.trials.rt, 0.95)))
    _response_times(times, fits, predicted.rows, predicted.times)
    _by_drift(choices, speeds, fits, reference)
    return remove_frames(result)
