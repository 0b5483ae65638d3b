"""The boundaries that can be fitted, in coordinates that suit an optimiser.

Coordinates are in a group's own `Units`. Where it can, the first is the log height at the
typical decision time, which the data pin down whatever the shape. The second is the
collapse, and at 0 every family is the constant one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxattn import ddm
from jaxattn._numerics.boundary import Boundary
from jaxattn.fitting import optimal
from jaxattn.stopping.uncertain import OptimalShape

MOST_COORDINATES = 3
_LEVEL = (-8.0, 8.0)
_COLLAPSE = (0.0, np.inf)
_LOG_SHAPE = (float(np.log(0.25)), float(np.log(12)))


class Units(NamedTuple):
    """A group's natural scales."""

    time: Any  # a typical decision time
    height: Any  # the noise over that time
    span: Any  # a very slow decision's time, as a multiple of the typical one


@dataclass(frozen=True)
class Family:
    """A kind of boundary."""

    name: str
    formula: str
    curve: Callable[..., Any]  # the formula in NumPy, for drawing with nothing to compile
    boundary: Callable[..., Boundary]
    solver: str
    names: tuple[str, ...]
    limits: tuple[tuple[float, float], ...]
    # From coordinates to the arguments of `boundary`, with NumPy or with jax.numpy.
    parameters: Callable[[Any, Units, ModuleType], tuple[Any, ...]]
    # From a height, a share of the strongest likely collapse and the span, to starting points.
    guesses: Callable[[float, float, float], list[tuple[float, ...]]]

    @property
    def is_exact(self) -> bool:
        return self.solver == "exact"

    def idle(self, x: np.ndarray) -> np.ndarray:
        """Mark the variables that do nothing, as a Weibull's shape does with no collapse."""
        return (np.arange(x.shape[1]) == 2) & (x[:, 1:2] == 0) & (self.name == "weibull")

    def heights(self, x: np.ndarray, units: Units, t: np.ndarray) -> np.ndarray:
        """Return b(t), with a row for each row of coordinates and element of the units."""
        values = self.parameters(x.T, units, np)
        with np.errstate(over="ignore"):
            return self.curve(t, *(value[:, None] for value in values)) + np.zeros_like(t)


def weibull_exponent(x: Any, units: Units, xp: ModuleType) -> tuple[Any, Any]:
    """Return (time unit/scale)**shape and the shape, given the fall in log b over the span."""
    shape = xp.exp(x[2])
    return x[1] / (units.span**shape - 1), shape


def _weibull(x: Any, units: Units, xp: ModuleType) -> tuple[Any, ...]:
    exponent, shape = weibull_exponent(x, units, xp)
    with np.errstate(divide="ignore", over="ignore"):
        return units.height * xp.exp(x[0] + exponent), units.time * exponent ** (-1 / shape), shape


def _hyperbolic_guess(height: float, collapse: float, span: float) -> list[tuple[float, ...]]:
    collapse *= min(1, 5 / span)
    return [((1 - collapse) / height, collapse / height)]


FAMILIES = {
    family.name: family
    for family in (
        Family(
            name="constant",
            formula="height",
            curve=lambda t, height: height,
            boundary=ddm.Constant,
            solver="exact",
            names=("height",),
            limits=(_LEVEL,),
            parameters=lambda x, units, xp: (units.height * xp.exp(x[0]),),
            guesses=lambda height, collapse, span: [(np.log(height),)],
        ),
        Family(
            name="linear",
            formula="height - rate*t",
            curve=lambda t, height, rate: np.maximum(height - rate * t, 0),
            boundary=ddm.Linear,
            solver="exact",
            names=("height", "rate"),
            limits=(_LEVEL, _COLLAPSE),
            parameters=lambda x, units, xp: (
                units.height * (xp.exp(x[0]) + x[1] / units.span),
                units.height * x[1] / (units.span * units.time),
            ),
            guesses=lambda height, collapse, span: [(np.log(height), 0.8 * collapse * height)],
        ),
        Family(
            name="exponential",
            formula="g*exp(-h*t)",
            curve=lambda t, g, h: g * np.exp(-h * t),
            boundary=ddm.Exponential,
            solver="power of clock",
            names=("g", "h"),
            limits=(_LEVEL, _COLLAPSE),
            parameters=lambda x, units, xp: (units.height * xp.exp(x[0] + x[1]), x[1] / units.time),
            guesses=lambda height, collapse, span: [(np.log(height), 1.5 * collapse / span)],
        ),
        Family(
            name="hyperbolic",
            formula="1/(g + h*t)",
            curve=lambda t, g, h: 1 / (g + h * t),
            boundary=ddm.Hyperbolic,
            solver="power of clock",
            names=("g", "h"),
            limits=(_COLLAPSE, _COLLAPSE),
            parameters=lambda x, units, xp: (
                x[0] / units.height,
                x[1] / (units.height * units.time),
            ),
            guesses=_hyperbolic_guess,
        ),
        Family(
            name="weibull",
            formula="height*exp(-(t/scale)**shape)",
            curve=lambda t, height, scale, shape: height * np.exp(-((t / scale) ** shape)),
            boundary=ddm.Weibull,
            solver="general",
            names=("height", "scale", "shape"),
            limits=(_LEVEL, _COLLAPSE, _LOG_SHAPE),
            parameters=_weibull,
            # An early fall and a late cliff are often separate optima.
            guesses=lambda height, collapse, span: [
                (np.log(height), collapse, np.log(0.7)),
                (np.log(height), collapse / 2, np.log(3 + 6 * collapse)),
            ],
        ),
        Family(
            name="optimal",
            formula="b*(t)",
            curve=optimal.curve,
            boundary=OptimalShape,
            solver="optimal",
            names=("cost", "prior_sd"),
            limits=(_LEVEL, (0.0, optimal.WIDEST)),
            parameters=lambda x, units, xp: optimal.shape(
                units.height * xp.exp(x[0]), x[1], units.height / units.time**0.5, xp
            ),
            guesses=lambda height, collapse, span: [(np.log(height), collapse)],
        ),
    )
}
