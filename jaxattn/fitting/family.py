"""What a fit needs to know of a kind of boundary.

A family is searched in coordinates that suit an optimiser, in each group's own `Units`. If the
user fixes, bounds or shares one of its parameters, or gives it a formula, the family is
`direct`: its parameters are then terms like any other, and it has no coordinates.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

Values = Mapping[str, Any]  # by parameter, in the reported units
LEVEL = (-8.0, 8.0)
COLLAPSE = (0.0, np.inf)


class Units(NamedTuple):
    """A group's natural scales."""

    time: Any  # a typical decision time
    height: Any  # the noise over that time
    span: Any  # a very slow decision's time, as a multiple of the typical one


class Parameter(NamedTuple):
    """A boundary's parameter, with its natural size as powers of the units, and its limits."""

    name: str
    height_power: int
    time_power: int
    lower: float = 1e-3  # in that natural size
    upper: float = np.inf

    def size(self, units: Units) -> np.ndarray:
        return units.height**self.height_power * units.time**self.time_power


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    """A kind of boundary."""

    name: str
    formula: str
    curve: Callable[..., Any]  # the formula in NumPy, for drawing with nothing to compile
    boundary: Callable[..., Any]
    solver: str  # families with the same solver share a compiled kernel
    parameters: tuple[Parameter, ...]
    limits: tuple[tuple[float, float], ...]
    # From coordinates to the arguments of `boundary`, with NumPy or with jax.numpy.
    arguments: Callable[[Any, Units, ModuleType], tuple[Any, ...]]
    # From a height, a share of the strongest likely collapse and the span, to starting points.
    guesses: Callable[[float, float, float], list[tuple[float, ...]]]

    # Whether evidence is reported in the units of the drift's covariate.
    sets_unit: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def names(self) -> tuple[str, ...]:
        """The estimates that the table shows."""
        return tuple(parameter.name for parameter in self.parameters)

    @property
    def coordinates(self) -> tuple[str, ...]:
        """For each coordinate, the parameter that rests on it most."""
        return self.names

    @property
    def width(self) -> int:
        """How many coordinates its kernel takes, used or not."""
        return max(len(self.limits), 2)

    @property
    def is_exact(self) -> bool:
        return self.solver == "exact"

    def idle(self, x: np.ndarray) -> np.ndarray:
        """Mark the coordinates that do nothing at these points."""
        return np.zeros(x.shape, bool)

    def roughness(self) -> np.ndarray:
        """Return the matrix of the smoothness penalty on the coordinates."""
        return np.zeros((self.width, self.width))

    def report(self, x: np.ndarray, units: Units, unit: Any) -> dict[str, np.ndarray]:
        """Return all that `build` needs. `unit` is a reported unit of evidence in fitted ones."""
        return dict(zip(self.names, self.arguments(x.T, units, np), strict=True))

    def derived(self, values: Values) -> dict[str, np.ndarray]:
        """Return what else the table shows."""
        return {}

    def noise(self, values: Values) -> Any:
        """Return the noise of the evidence."""
        return values["noise"]

    def build(self, values: Values) -> Any:
        """Return the boundary. The values may be arrays, with an element for each trial."""
        return self.boundary(*(values[name] for name in self.names))

    def heights(self, values: Values, t: np.ndarray) -> np.ndarray:
        """Return b(t), where the values broadcast against the times."""
        with np.errstate(over="ignore", divide="ignore"):
            return self.curve(t, *(values[name] for name in self.names)) + np.zeros_like(t)

    def traced(self, x: Any, units: Units, values: Values) -> Any:
        """Return the boundary as a differentiable function of its coordinates."""
        return self.boundary(*self.arguments(x, units, jnp))

    def traced_directly(self, values: Values) -> Any:
        """Return it as a function of its parameters."""
        return self.build(values)
