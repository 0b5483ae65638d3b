"""The optimal boundary in a fit.

At a given noise its shape has two parameters. So it is fitted like any other boundary, with a
free scale on the drift, and that scale is then read as the noise in the units of the ratings.
"""

from types import ModuleType
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxattn import ddm
from jaxattn.fitting.family import LEVEL, Family, Parameter, Units, Values
from jaxattn.stopping import _canonical
from jaxattn.stopping.uncertain import PEAK_U, OptimalShape, UncertainDifference

# The second coordinate is 0 for a constant boundary, and 1 for a prior with no bound.
_WIDEST = 1 - 1e-4


def _shape(x: Any, units: Units, xp: ModuleType) -> tuple[Any, Any, Any]:
    """Return the fields of `OptimalShape`. x[0] gives roughly its height at a typical decision."""
    level, width, noise = units.height * xp.exp(x[0]), x[1], units.height / units.time**0.5
    log_ratio = _canonical.host_log_ratio if xp is np else _canonical.log_ratio
    anchor = 1 - 0.7 * width
    scale = level * anchor / (1 - width) * xp.exp(-log_ratio(width / anchor**3))
    return scale, (noise / (2 * scale)) ** 2, width / (1 - width) ** 3


def _curve(t: np.ndarray, scale: np.ndarray, pace: np.ndarray, cube: np.ndarray) -> np.ndarray:
    fall = 1 / (1 + pace * cube * t)
    return scale * fall * np.exp(_canonical.host_log_ratio(cube * fall**3))


def _shape_of(values: Values) -> tuple[Any, Any, Any]:
    prior_sd, noise = values["prior_sd"], values["noise"]
    # At the constant limit, cost and prior_sd are both 0, and only this ratio is left.
    scale = values["ratio"] if "ratio" in values else prior_sd**2 / (2 * values["cost"])
    pace = (noise / scale) ** 2 / 2
    return scale, pace, (prior_sd / noise) ** 2 / pace


class _OptimalFamily(Family):
    sets_unit: ClassVar[bool] = True

    def report(self, x: np.ndarray, units: Units, unit: Any) -> dict[str, np.ndarray]:
        scale, pace, cube = _shape(x.T, units, np)
        ratio = scale / unit
        prior_sd = ratio * pace * np.sqrt(2 * cube)
        return {"cost": prior_sd**2 / (2 * ratio), "prior_sd": prior_sd, "ratio": ratio}

    def derived(self, values: Values) -> dict[str, np.ndarray]:
        if not {"cost", "prior_sd"} <= set(values):
            return {}
        return {"monotone": _shape_of(values)[2] <= PEAK_U**3}

    def noise(self, values: Values) -> Any:
        return np.sqrt(2) * values["noise"]

    def build(self, values: Values) -> Any:
        if np.all(values["cost"] > 0):
            return UncertainDifference(values["cost"], values["prior_sd"], values["noise"])
        if np.all(values["cost"] == 0):
            return ddm.Constant(values["ratio"])
        return OptimalShape(*map(jnp.asarray, _shape_of(values)))

    def heights(self, values: Values, t: np.ndarray) -> np.ndarray:
        return _curve(t, *_shape_of(values))

    def traced_directly(self, values: Values) -> Any:
        fitted = {name: values[name] * abs(values["unit"]) for name in self.names}
        return OptimalShape(*_shape_of(fitted | {"noise": values["noise"] / np.sqrt(2)}))


OPTIMAL = _OptimalFamily(
    name="optimal",
    formula="b*(t)",
    curve=_curve,
    boundary=OptimalShape,
    solver="optimal",
    parameters=(Parameter("cost", 1, -2, 1e-6), Parameter("prior_sd", 1, -1, upper=1e3)),
    limits=(LEVEL, (0.0, _WIDEST)),
    arguments=_shape,
    # Under a very wide prior the boundary starts near 0, which often makes a separate maximum.
    guesses=lambda height, collapse, span: [(np.log(height), collapse), (np.log(height), 0.995)],
)


def unit_term(labels: tuple[str, ...]) -> int | None:
    """Return the drift's coefficient that sets the unit of value, if one does so alone."""
    slopes = [i for i, label in enumerate(labels) if label != "drift[Intercept]"]
    return 0 if len(labels) == 1 else slopes[0] if len(slopes) == 1 else None
