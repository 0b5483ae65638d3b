"""The figure of an optimal stopping rule."""

import pandas as pd
from matplotlib.figure import Figure

from jaxattn.plot.common import remove_frames

_COLOUR = "#D55E00"


def figure(table: pd.DataFrame) -> Figure:
    """Draw the boundary on signals and on beliefs, and accuracy against time."""
    result, t = Figure(figsize=(11, 3.7), layout="constrained"), table["t"]
    signals, beliefs, accuracy = result.subplots(1, 3)
    for axes, column, title, ylabel in (
        (signals, "signal_boundary", "b(t): continue inside", "Difference of signals"),
        (beliefs, "belief_boundary", "k(t): continue inside", "Difference of posterior means"),
    ):
        axes.fill_between(t, -table[column], table[column], color=_COLOUR, alpha=0.12, linewidth=0)
        axes.plot(t, table[column], t, -table[column], color=_COLOUR)
        axes.set(title=title, ylabel=ylabel)
    if "hyperbola" in table:
        top = 1.5 * table["signal_boundary"].max()
        signals.plot(t, table["hyperbola"], "--", color="#0072B2", label="its limit, a hyperbola")
        signals.set(ylim=(-top, top))
        signals.legend(frameon=False, loc="lower right")
    accuracy.plot(t, table["accuracy"], color=_COLOUR)
    accuracy.set(title="Accuracy given the time", ylabel="P(better option)", ylim=(0.49, 1.01))
    for axes in result.axes:
        axes.set(xlabel="Time", xlim=(0, t.iloc[-1]))
    return remove_frames(result)
