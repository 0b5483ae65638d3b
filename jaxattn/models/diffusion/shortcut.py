"""Distributions for the figures, from the kernel that checked the fit, with nothing to compile.

That kernel gives the zero-drift density on a grid, and Girsanov's factor gives every drift's.
"""

from collections.abc import Callable

import numpy as np

from jaxattn._numerics.lapses import LapseTimes
from jaxattn.models.protocol import Values


def _mean_cdf(
    decided: np.ndarray, t: np.ndarray, middle: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Average a distribution function, which is linear between the times t, over intervals."""
    decided, t = np.pad(decided, [(0, 0), (0, 0), (1, 0)]), np.r_[0, t]
    if not np.any(width):
        place = np.interp(middle, t, np.arange(t.size))
        left = np.minimum(place.astype(int), t.size - 2)
        before, after = (np.take_along_axis(decided, left + step, -1) for step in (0, 1))
        return before + (place - left) * (after - before)
    areas = np.cumsum((decided[..., 1:] + decided[..., :-1]) / 2 * np.diff(t), axis=-1)
    areas = np.pad(areas, [(0, 0), (0, 0), (1, 0)])
    slopes = np.pad(np.diff(decided) / np.diff(t), [(0, 0), (0, 0), (0, 1)])
    width = np.maximum(width, 1e-4 * t[1])

    def area_until(end: np.ndarray) -> np.ndarray:
        left = np.searchsorted(t, np.maximum(end, 0), side="right") - 1
        area, value, slope = (np.take_along_axis(a, left, -1) for a in (areas, decided, slopes))
        past = np.maximum(end, 0) - t[left]
        return area + past * (value + past * slope / 2)

    return (area_until(middle + width / 2) - area_until(middle - width / 2)) / width


def response_cdf(
    values: Values, t: np.ndarray, zero_drift: np.ndarray, travelled: np.ndarray, tail: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the distributions by choice. Values are trials by 1 by 1, and t is even in logs."""
    drift, width = values["drift"], values.get("non_decision_range", 0.0)
    girsanov = drift * (travelled - drift * t / 2) / values["noise"] ** 2
    mass = np.nan_to_num(np.exp(zero_drift + girsanov)) * t
    decided = (np.cumsum(mass, axis=-1) - mass / 2) * np.log(t[1] / t[0])
    lapse_times = LapseTimes(values["lapse_max"], tail or None)  # type: ignore[arg-type]

    def cdf(rt: np.ndarray) -> np.ndarray:
        middle = np.minimum(rt - values["non_decision"], t[-1] + width)
        guessed = lapse_times.around(rt)[0]  # type: ignore[arg-type]
        return (1 - values["lapse"]) * _mean_cdf(decided, t, middle, width) + values[
            "lapse"
        ] / 2 * guessed

    return cdf
