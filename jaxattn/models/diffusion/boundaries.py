"""The boundaries that can be fitted by name.

Where it can, a family's first coordinate is the log height at the typical decision time, which
the data pin down whatever the shape. The second is the collapse, and at 0 every family is the
constant one.
"""

import math
from collections.abc import Sequence
from typing import Any

import jaxattn
from jaxattn.models._numpy import np
from jaxattn.models.diffusion.family import COLLAPSE, LEVEL, Family, Values, typical_height
from jaxattn.models.diffusion.optimal import OPTIMAL
from jaxattn.models.diffusion.spline import SPLINE
from jaxattn.models.parameters import NOT_NEGATIVE, POSITIVE, REAL, Parameter, Scales

_HEIGHT = Parameter("height", POSITIVE, typical_height, lambda s: s.height)
_SHAPES = (0.25, 12)


class _ConstantFamily(Family):
    """It runs in the kernel of a line."""

    kernel_name = "linear"

    def kernel_values(self, values: Values, unit: Any) -> dict[str, Any]:
        return {"height": values["height"], "rate": 0 * values["height"]}

    def kernel_boundary(self, values: Values) -> Any:
        return jaxattn.ddm.Linear(values["height"], values["rate"])


def _weibull_exponent(x: Sequence[Any], s: Scales, xp: Any) -> tuple[Any, Any]:
    """Return (time unit/scale)**shape and the shape, given the fall in log b over the span."""
    shape = xp.exp(x[2])
    return x[1] / (s.span**shape - 1), shape


def _weibull(x: Sequence[Any], s: Scales, xp: Any) -> tuple[Any, ...]:
    exponent, shape = _weibull_exponent(x, s, xp)
    with np.errstate(divide="ignore", over="ignore"):
        return s.height * xp.exp(x[0] + exponent), s.time * exponent ** (-1 / shape), shape


class _WeibullFamily(Family):
    """Its kernel takes the level at one time, which has a gradient where the scale is infinite."""

    _FIELDS = ("level", "time", "exponent", "shape")

    def idle(self, coordinates: Values) -> dict[str, Any]:
        return {"shape": coordinates["scale"] == 0}

    def kernel_values(self, values: Values, unit: Any) -> dict[str, Any]:
        height, scale, shape = self.listed(values)
        return dict(zip(self._FIELDS, (height / np.e, scale, 1 + 0 * scale, shape), strict=True))

    def kernel_values_at(self, coordinates: Values, scales: Scales, xp: Any) -> dict[str, Any]:
        x = self.listed(coordinates)
        fields = scales.height * xp.exp(x[0]), scales.time, *_weibull_exponent(x, scales, xp)
        return dict(zip(self._FIELDS, fields, strict=True))

    def kernel_boundary(self, values: Values) -> Any:
        from jaxattn.ddm._searched import AnchoredWeibull

        return AnchoredWeibull(*(values[name] for name in self._FIELDS))


def _collapse(name: str, typical: Any, scale: Any) -> Parameter:
    """Declare a rate of collapse. One that the user fixes may be negative."""
    return Parameter(name, REAL, typical, scale, usual=NOT_NEGATIVE)


def _hyperbolic_guess(height: float, collapse: float, span: float) -> list[tuple[float, ...]]:
    collapse *= min(1, 5 / span)
    return [((1 - collapse) / height, collapse / height)]


_FAMILIES = (
    _ConstantFamily(
        name="constant",
        formula="height",
        curve=lambda t, height: height,
        boundary=lambda height: jaxattn.ddm.Constant(height),
        parameters=(_HEIGHT,),
        limits=(LEVEL,),
        arguments=lambda x, s, xp: (s.height * xp.exp(x[0]),),
        guesses=lambda height, collapse, span: [(np.log(height),)],
        is_straight=True,
    ),
    Family(
        name="linear",
        formula="height - rate*t",
        curve=lambda t, height, rate: np.maximum(height - rate * t, 0),
        boundary=lambda height, rate: jaxattn.ddm.Linear(height, rate),
        parameters=(
            _HEIGHT,
            _collapse(
                "rate", lambda s: 0.2 * typical_height(s) / s.median, lambda s: s.height / s.time
            ),
        ),
        limits=(LEVEL, COLLAPSE),
        arguments=lambda x, s, xp: (
            s.height * (xp.exp(x[0]) + x[1] / s.span),
            s.height * x[1] / (s.span * s.time),
        ),
        guesses=lambda height, collapse, span: [(np.log(height), 0.8 * collapse * height)],
        is_straight=True,
    ),
    Family(
        name="exponential",
        formula="g*exp(-h*t)",
        curve=lambda t, g, h: g * np.exp(-h * t),
        boundary=lambda g, h: jaxattn.ddm.Exponential(g, h),
        parameters=(
            Parameter("g", POSITIVE, typical_height, lambda s: s.height),
            _collapse("h", lambda s: 0.3 / s.median, lambda s: 1 / s.time),
        ),
        limits=(LEVEL, COLLAPSE),
        arguments=lambda x, s, xp: (s.height * xp.exp(x[0] + x[1]), x[1] / s.time),
        guesses=lambda height, collapse, span: [(np.log(height), 1.5 * collapse / span)],
        twin="hyperbolic",
    ),
    Family(
        name="hyperbolic",
        formula="1/(g + h*t)",
        curve=lambda t, g, h: 1 / (g + h * t),
        boundary=lambda g, h: jaxattn.ddm.Hyperbolic(g, h),
        parameters=(
            Parameter("g", NOT_NEGATIVE, lambda s: 1 / typical_height(s), lambda s: 1 / s.height),
            _collapse(
                "h",
                lambda s: 0.3 / (s.median * typical_height(s)),
                lambda s: 1 / (s.height * s.time),
            ),
        ),
        limits=(COLLAPSE, COLLAPSE),
        arguments=lambda x, s, xp: (x[0] / s.height, x[1] / (s.height * s.time)),
        guesses=_hyperbolic_guess,
        twin="exponential",
    ),
    _WeibullFamily(
        name="weibull",
        formula="height*exp(-(t/scale)**shape)",
        curve=lambda t, height, scale, shape: height * np.exp(-((t / scale) ** shape)),
        boundary=lambda height, scale, shape: jaxattn.ddm.Weibull(height, scale, shape),
        parameters=(
            _HEIGHT,
            Parameter(
                "scale",
                POSITIVE,
                typical=lambda s: 3 * s.median,
                scale=lambda s: s.time,
                limits=lambda s: (1e-3 * s.time, 1e3 * s.time),
                longest=100,
            ),
            Parameter("shape", POSITIVE, 1.5, 1.0, limits=lambda _: _SHAPES, prior_width=0.5),
        ),
        limits=(LEVEL, COLLAPSE, (math.log(_SHAPES[0]), math.log(_SHAPES[1]))),
        arguments=_weibull,
        # An early fall and a late cliff are often separate optima.
        guesses=lambda height, collapse, span: [
            (np.log(height), collapse, np.log(0.7)),
            (np.log(height), collapse / 2, np.log(3 + 6 * collapse)),
        ],
    ),
    OPTIMAL,
)
# Those with a formula and a few parameters, which can also be simulated by name.
FAMILIES = {family.name: family for family in _FAMILIES}
NAMED = FAMILIES | {SPLINE.name: SPLINE}
DEFAULT_BOUNDARIES = ("constant", "exponential", "hyperbolic")
BOUNDARY_PARAMETERS = tuple(dict.fromkeys(name for family in _FAMILIES for name in family.names))
