"""Figures of beliefs with their knowledge gradients, and of policies' curves."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxattn.plot.common import label, remove_frames

_MOST_NAMED = 25
_TITLES = {
    "opportunity_cost": "Opportunity cost of the choice",
    "correct_selection": "Probability of choosing the best",
    "indifference_success": "Probability of choosing near the best",
    "regret": "Regret while measuring",
}


def beliefs(
    names: Sequence[str], means: np.ndarray, spreads: np.ndarray, gradients: np.ndarray
) -> Figure:
    """Draw each alternative's mean and spread above its knowledge gradient."""
    result = Figure(figsize=(9, 6), layout="constrained")
    above, below = result.subplots(2, 1, sharex=True)
    places, width = np.arange(len(names)), float(np.clip(200 / len(names), 0.5, 10))
    above.vlines(places, means - 2 * spreads, means + 2 * spreads, color="#9ECAE1", lw=width / 3)
    above.plot(places, means, "o", color="#0072B2", markersize=max(width / 2, 1.5))
    above.set(title="Belief: mean and two standard deviations", ylabel="Value")
    colours = np.where(gradients == gradients.max(), "#D55E00", "#999999")
    below.vlines(places, 0, gradients, colors=colours.tolist(), lw=width)
    below.set(title="Knowledge gradient", ylabel="Expected improvement", ylim=(0, None))
    named = places[:: -(-len(names) // _MOST_NAMED)]
    below.set_xticks(named, [label(names[i]) for i in named], rotation=45, ha="right")
    return remove_frames(result)


def curves(table: pd.DataFrame, measures: Sequence[str]) -> Figure:
    """Draw a panel for each measure and a line for each policy, in a band of 2 standard errors."""
    result = Figure(figsize=(13, 4.2))
    result.subplots_adjust(0.055, 0.13, 0.985, 0.91, wspace=0.2)
    for axes, measure in zip(result.subplots(1, len(measures)), measures, strict=True):
        for number, (policy, rows) in enumerate(table.groupby("policy", sort=False)):
            steps, value, error = rows.measurements, rows[measure], 2 * rows[f"{measure}_se"]
            colour, style = f"C{number}", ("-", "--", ":")[number // 10 % 3]
            axes.plot(steps, value, style, color=colour, linewidth=2, label=policy)
            axes.fill_between(steps, value - error, value + error, color=colour, alpha=0.15, lw=0)
        axes.set(title=_TITLES[measure], xlabel="Measurements", xlim=(0, steps.max()))
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    result.axes[-1].legend(frameon=False, loc="upper left")
    return remove_frames(result)
