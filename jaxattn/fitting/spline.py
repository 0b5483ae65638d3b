"""The spline boundary in a fit, and the choice of its smoothness.

The coordinates are the logs of the control heights, and the penalty is half the smoothness
times the sum of their squared second differences. Constant and power-law boundaries cost nothing.
"""

from types import ModuleType
from typing import Any

import numpy as np

from jaxattn import ddm
from jaxattn.ddm.spline import curve
from jaxattn.fitting.family import LEVEL, Family, Units, Values

_POINTS = 8
_CONTROLS = tuple(f"control[{point}]" for point in range(_POINTS))
_BENDS = np.diff(np.eye(_POINTS), 2, axis=0)
# The most is that of an ordinary collapse's bends. More would narrow the band to a power law's.
SMOOTHNESSES = np.geomspace(1, 400, 27)
FIRST_SMOOTHNESS = SMOOTHNESSES[18]


def _arguments(x: Any, units: Units, xp: ModuleType) -> tuple[Any, ...]:
    heights = [units.height * xp.exp(x[point]) for point in range(_POINTS)]
    return heights, units.time / 2, units.time * units.span


def _fields(values: Values) -> tuple[Any, ...]:
    return [values[name] for name in _CONTROLS], values["typical_time"] / 2, values["last_time"]


class _SplineFamily(Family):
    @property
    def names(self) -> tuple[str, ...]:
        return "typical_time", "typical_height", "fall"

    @property
    def coordinates(self) -> tuple[str, ...]:
        return ("spline",) * _POINTS

    def roughness(self) -> np.ndarray:
        return _BENDS.T @ _BENDS

    def report(self, x: np.ndarray, units: Units, unit: Any) -> dict[str, np.ndarray]:
        heights, time, last = _arguments(x.T, units, np)
        early, typical, late = curve(np.outer([0.5, 1, 2], units.time), heights, time, last, np)
        shown = dict(zip(self.names, (units.time, typical, 1 - late / early), strict=True))
        return shown | dict(zip(_CONTROLS, heights, strict=True)) | {"last_time": last}

    def build(self, values: Values) -> ddm.Spline:
        return ddm.Spline(*_fields(values))

    def heights(self, values: Values, t: np.ndarray) -> np.ndarray:
        return self.curve(t, *_fields(values))


SPLINE = _SplineFamily(
    name="spline",
    formula="no assumed shape",
    curve=lambda t, heights, time, last: curve(t, heights, time, last, np),
    boundary=ddm.Spline,
    solver="spline",
    parameters=(),
    limits=(LEVEL,) * _POINTS,
    arguments=_arguments,
    guesses=lambda height, collapse, span: [
        tuple(np.log(height) - collapse * np.linspace(-0.6, 0.8, _POINTS))
    ],
)


def likeliest_smoothness(
    x: np.ndarray, information: np.ndarray, roughness: np.ndarray, smoothness: np.ndarray
) -> np.ndarray:
    """Maximise each fit's marginal likelihood, in Laplace's approximation about its optimum.

    `information` includes the penalty at `smoothness`.
    """
    change = (SMOOTHNESSES - smoothness[:, None])[..., None, None] * roughness
    curvatures, axes = np.linalg.eigh(information[:, None] + change)
    along = np.einsum("psij,pik,pk->psj", axes, information, x)
    usable, curvatures = curvatures[..., 0] > 0, np.where(curvatures > 0, curvatures, 1)
    evidence = (along**2 / curvatures - np.log(curvatures)).sum(-1)
    evidence += len(_BENDS) * np.log(SMOOTHNESSES)
    # With no maximum at all, more smoothing is the cure.
    return SMOOTHNESSES[::-1][np.where(usable, evidence, -np.inf)[:, ::-1].argmax(1)]
