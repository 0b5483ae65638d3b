"""What a fit needs to know of a kind of boundary.

A family is searched in coordinates that suit an optimiser, in each group's own scales. If the user
fixes, bounds or shares one of its parameters, or gives it a formula, it is searched directly.

The command's help reads the families, so their modules reach JAX only when a function is called.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxattn.models._numpy import np
from jaxattn.models.parameters import REAL, Parameter, Scales

Values = Mapping[str, Any]
LEVEL = (-8.0, 8.0)
COLLAPSE = (0.0, math.inf)


def typical_height(s: Scales) -> Any:
    """Return the height that priors are scaled by, in the reported units."""
    return np.maximum(s.noise * np.sqrt(s.median), 2 * s.reach) / s.slope


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    """A kind of boundary."""

    name: str
    formula: str
    curve: Callable[..., Any]  # the formula in NumPy, for drawing with nothing to compile
    boundary: Callable[..., Any]  # the solver's class, which takes the parameters in order
    parameters: tuple[Parameter, ...]
    limits: tuple[tuple[float, float], ...]  # of the coordinates
    # From coordinates and scales to the parameters, with NumPy or with jax.numpy.
    arguments: Callable[[Sequence[Any], Scales, Any], tuple[Any, ...]]
    # From a height, a share of the strongest likely collapse and the span, to starting coordinates.
    guesses: Callable[[float, float, float], list[tuple[float, ...]]]
    is_straight: bool = False
    twin: str = ""  # another power of the clock, which can share its kernel

    # Whether evidence is reported in the units of the drift's covariate.
    sets_unit: ClassVar[bool] = False
    noise_ratio: ClassVar[float] = 1.0  # of the evidence's noise to the noise that is reported
    summaries: ClassVar[Values] = {}  # other estimates that the table shows, with their supports

    def __repr__(self) -> str:
        return self.name

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    @property
    def coordinates(self) -> tuple[Parameter, ...]:
        """Each is named after the parameter that rests on it most."""
        return tuple(
            replace(each, support=REAL, usual=None, scale=1.0, limits=lambda _, ends=ends: ends)  # type: ignore[misc]
            for each, ends in zip(self.parameters, self.limits, strict=True)
        )

    def listed(self, values: Values) -> list[Any]:
        return [values[name] for name in self.names]

    def named(self, elements: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, elements, strict=True))

    def constants(self, scales: Scales) -> dict[str, Any]:
        """Return what `build` needs of each group besides the parameters."""
        return {}

    def idle(self, coordinates: Values) -> dict[str, Any]:
        """Mark where some coordinate does nothing."""
        return {}

    def report(self, coordinates: Values, scales: Scales, unit: Any) -> dict[str, Any]:
        """Return its estimates. `unit` is a reported unit of evidence in fitted ones."""
        return self.named(self.arguments(self.listed(coordinates), scales, np))

    def derived(self, estimates: Values) -> dict[str, Any]:
        """Return what else the table shows."""
        return {}

    def build(self, values: Values) -> Any:
        """Return the boundary. The values may be arrays, with an element for each trial."""
        return self.boundary(*self.listed(values))

    def heights(self, values: Values, t: Any) -> Any:
        """Return b(t), where the values broadcast against the times."""
        with np.errstate(over="ignore", divide="ignore"):
            return self.curve(t, *self.listed(values)) + np.zeros_like(t)

    # A search's kernel takes the same values whether or not the family is searched directly.

    @property
    def kernel_name(self) -> str:
        return repr(self)

    def kernel_values(self, values: Values, unit: Any) -> dict[str, Any]:
        """Return those values, given the parameters."""
        return self.named(self.listed(values))

    def kernel_values_at(self, coordinates: Values, scales: Scales, xp: Any) -> dict[str, Any]:
        """Return them given the coordinates."""
        return self.kernel_values(
            self.named(self.arguments(self.listed(coordinates), scales, xp)), 1
        )

    def kernel_boundary(self, values: Values) -> Any:
        return self.build(values)
