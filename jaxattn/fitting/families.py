"""The boundaries that can be fitted by name.

Where it can, a family's first coordinate is the log height at the typical decision time, which
the data pin down whatever the shape. The second is the collapse, and at 0 every family is the
constant one.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn._numerics.boundary import Boundary
from jaxattn.ddm.boundaries import PowerOfClock
from jaxattn.fitting.family import COLLAPSE, LEVEL, Family, Parameter, Units, Values
from jaxattn.fitting.optimal import OPTIMAL
from jaxattn.fitting.spline import SPLINE

_HEIGHT = Parameter("height", 1, 0)
_SHAPE = Parameter("shape", 0, 0, 0.25, 12)


class _AnchoredWeibull(Boundary):
    """The Weibull boundary in a form that has a gradient where it is constant."""

    level: Array
    time: Array
    exponent: Array
    shape: Array

    def __call__(self, t: Array) -> Array:
        power = jnp.exp(self.shape * jnp.log(t / self.time))
        return self.level * jnp.exp(self.exponent * (1 - power))

    def first_height(self) -> Array:
        return self.level * jnp.exp(self.exponent)

    def scaled(self, factor: Array) -> Self:
        return type(self)(factor * self.level, self.time, self.exponent, self.shape)


def _weibull_exponent(x: Any, units: Units, xp: ModuleType) -> tuple[Any, Any]:
    """Return (time unit/scale)**shape and the shape, given the fall in log b over the span."""
    shape = xp.exp(x[2])
    return x[1] / (units.span**shape - 1), shape


def _weibull(x: Any, units: Units, xp: ModuleType) -> tuple[Any, ...]:
    exponent, shape = _weibull_exponent(x, units, xp)
    with np.errstate(divide="ignore", over="ignore"):
        return units.height * xp.exp(x[0] + exponent), units.time * exponent ** (-1 / shape), shape


class _WeibullFamily(Family):
    def idle(self, x: np.ndarray) -> np.ndarray:
        """With no collapse, the shape does nothing."""
        return (np.arange(x.shape[1]) == 2) & (x[:, 1:2] == 0)

    def traced(self, x: Any, units: Units, values: Values) -> Boundary:
        level = units.height * jnp.exp(x[0])
        return _AnchoredWeibull(level, units.time, *_weibull_exponent(x, units, jnp))


def _hyperbolic_guess(height: float, collapse: float, span: float) -> list[tuple[float, ...]]:
    collapse *= min(1, 5 / span)
    return [((1 - collapse) / height, collapse / height)]


# Those with a formula and a few parameters, which can also be simulated by name.
FAMILIES = {
    family.name: family
    for family in (
        Family(
            name="constant",
            formula="height",
            curve=lambda t, height: height,
            boundary=ddm.Constant,
            solver="exact",
            parameters=(_HEIGHT,),
            limits=(LEVEL,),
            arguments=lambda x, units, xp: (units.height * xp.exp(x[0]),),
            guesses=lambda height, collapse, span: [(np.log(height),)],
        ),
        Family(
            name="linear",
            formula="height - rate*t",
            curve=lambda t, height, rate: np.maximum(height - rate * t, 0),
            boundary=ddm.Linear,
            solver="exact",
            parameters=(_HEIGHT, Parameter("rate", 1, -1, 0)),
            limits=(LEVEL, COLLAPSE),
            arguments=lambda x, units, xp: (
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
            parameters=(Parameter("g", 1, 0), Parameter("h", 0, -1, 0)),
            limits=(LEVEL, COLLAPSE),
            arguments=lambda x, units, xp: (units.height * xp.exp(x[0] + x[1]), x[1] / units.time),
            guesses=lambda height, collapse, span: [(np.log(height), 1.5 * collapse / span)],
        ),
        Family(
            name="hyperbolic",
            formula="1/(g + h*t)",
            curve=lambda t, g, h: 1 / (g + h * t),
            boundary=ddm.Hyperbolic,
            solver="power of clock",
            parameters=(Parameter("g", -1, 0, 0), Parameter("h", -1, -1, 0)),
            limits=(COLLAPSE, COLLAPSE),
            arguments=lambda x, units, xp: (
                x[0] / units.height,
                x[1] / (units.height * units.time),
            ),
            guesses=_hyperbolic_guess,
        ),
        _WeibullFamily(
            name="weibull",
            formula="height*exp(-(t/scale)**shape)",
            curve=lambda t, height, scale, shape: height * np.exp(-((t / scale) ** shape)),
            boundary=ddm.Weibull,
            solver="weibull",
            parameters=(_HEIGHT, Parameter("scale", 0, 1, upper=1e3), _SHAPE),
            limits=(LEVEL, COLLAPSE, (np.log(_SHAPE.lower), np.log(_SHAPE.upper))),
            arguments=_weibull,
            # An early fall and a late cliff are often separate optima.
            guesses=lambda height, collapse, span: [
                (np.log(height), collapse, np.log(0.7)),
                (np.log(height), collapse / 2, np.log(3 + 6 * collapse)),
            ],
        ),
        OPTIMAL,
    )
}
NAMED = FAMILIES | {SPLINE.name: SPLINE}
BOUNDARY_PARAMETERS = tuple(dict.fromkeys(n for family in FAMILIES.values() for n in family.names))


class _OneOf(PowerOfClock):
    """Either of two boundaries, chosen when the kernel runs, so that they share a compilation."""

    first: PowerOfClock
    second: PowerOfClock
    is_second: Array

    def _pick(self, quantity: Callable[[PowerOfClock], Any]) -> Array:
        return jnp.where(self.is_second, quantity(self.second), quantity(self.first))

    def __call__(self, t: Array) -> Array:
        return self._pick(lambda boundary: boundary(t))

    def clock(self, t: Array) -> Array:
        return self._pick(lambda boundary: boundary.clock(t))

    def exponent(self) -> Array:
        return self._pick(lambda boundary: boundary.exponent())

    def first_height(self) -> Array:
        return self._pick(lambda boundary: boundary.first_height())

    def scaled(self, factor: Array) -> Self:
        return type(self)(self.first.scaled(factor), self.second.scaled(factor), self.is_second)


def either(families: tuple[Family, ...], which: Array, x: Array, units: Units) -> Boundary:
    """Return one of two boundaries that share a solver, as a function of its coordinates."""
    # The boundary not chosen is made constant, so that no overflow in it can spoil a gradient.
    first, second = (
        family.traced(jnp.where(which == index, x, np.array([1.0, 0.0])), units, {})
        for index, family in enumerate(families)
    )
    return _OneOf(first, second, which == 1)
