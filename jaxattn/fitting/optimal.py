"""The optimal boundary in a fit.

At a given noise its shape has two parameters. So it is fitted like any other boundary, with a
free scale on the drift, and that scale is then read as the noise in the units of the ratings.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxattn.stopping import _canonical
from jaxattn.stopping.uncertain import PEAK_U

# The second coordinate is 0 for a constant boundary, and 1 for a prior with no bound.
WIDEST = 1 - 1e-4


def shape(level: Any, width: Any, noise: Any, xp: ModuleType) -> tuple[Any, Any, Any]:
    """Return the fields of `OptimalShape`, given roughly its height at a typical decision."""
    log_ratio = _canonical.host_log_ratio if xp is np else _canonical.log_ratio
    anchor = 1 - 0.7 * width
    scale = level * anchor / (1 - width) * xp.exp(-log_ratio(width / anchor**3))
    return scale, (noise / (2 * scale)) ** 2, width / (1 - width) ** 3


def curve(t: np.ndarray, scale: np.ndarray, pace: np.ndarray, cube: np.ndarray) -> np.ndarray:
    """Return `OptimalShape`'s heights with NumPy."""
    fall = 1 / (1 + pace * cube * t)
    return scale * fall * np.exp(_canonical.host_log_ratio(cube * fall**3))


class Problem(NamedTuple):
    """The decision problem for which a fitted boundary is optimal."""

    cost: np.ndarray
    prior_sd: np.ndarray
    noise: np.ndarray
    monotone: np.ndarray

    @classmethod
    def of(cls, scale: np.ndarray, pace: np.ndarray, cube: np.ndarray) -> "Problem":
        noise = scale * np.sqrt(2 * pace)
        prior_sd = noise * np.sqrt(pace * cube)
        return cls(prior_sd**2 / (2 * scale), prior_sd, noise, cube <= PEAK_U**3)


def unit_term(labels: tuple[str, ...]) -> int | None:
    """Return the drift's coefficient that sets the unit of value, if one does so alone."""
    slopes = [i for i, label in enumerate(labels) if label != "drift[Intercept]"]
    return 0 if len(labels) == 1 else slopes[0] if len(slopes) == 1 else None
