"""The figure of a simulation."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxattn.plot.common import remove_frames

_COLOURS = {1: "#0072B2", 0: "#E69F00", -1: "#7f7f7f"}


def figure(
    trials: pd.DataFrame, t: np.ndarray, heights: np.ndarray, examples: list[tuple[np.ndarray, int]]
) -> Figure:
    """Draw example paths, each with its choice, then the response times, then the choices."""
    result = Figure(figsize=(11, 3.7), layout="constrained")
    result.suptitle("Simulated data")
    paths, times, choices = result.subplots(1, 3)
    top = 1.1 * min(heights.max(), 2.5 * heights[heights.size // 2] or np.inf)
    for path, choice in examples:
        paths.plot(t, path, color=_COLOURS[choice], linewidth=0.7, alpha=0.8)
    paths.plot(t, heights, t, -heights, color="black")
    paths.set(title="Example paths", xlabel="Decision time (s)", ylabel="Evidence")
    paths.set(xlim=(0, t[-1]), ylim=(-top, top))

    decided = trials.dropna()
    edges = np.linspace(0, decided["rt"].quantile(0.99) if len(decided) else t[-1], 41)
    for choice, sign in ((1, 1), (0, -1)):
        counts = np.histogram(decided["rt"][decided["choice"] == choice], edges)[0]
        density = sign * counts / (len(trials) * np.diff(edges))
        times.stairs(density, edges, fill=True, color=_COLOURS[choice], label=f"choice {choice}")
    times.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    times.set(title="Response times", xlabel="Response time (s)", ylabel="Density (per s)")
    times.legend(frameon=False)

    values = decided["value"]
    levels = values if values.nunique() <= 12 else pd.qcut(values, 10, duplicates="drop")
    means = (
        decided[["value", "choice"]]
        .astype(float)
        .groupby(levels.rename("level"), observed=True)
        .mean()
    )
    choices.plot(means["value"], means["choice"], "o-", color="black")
    choices.set(title="Choices", xlabel="Drift", ylabel="Share of choice 1", ylim=(-0.03, 1.03))
    return remove_frames(result)
