"""A boundary of no assumed shape."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.checks import Requirement, positive


def _rounded_ramp(z: Any, xp: ModuleType) -> Any:
    """Return max(z, 0) with its corner rounded: the cubic B-spline, integrated twice."""
    size = xp.where(z > 0, z, -z)
    corner = xp.maximum(2 - size, 0) ** 5 - 4 * xp.maximum(1 - size, 0) ** 5
    return xp.where(z > 0, z, 0) + corner / 120


def curve(t: Any, heights: Sequence[Any], time: Any, last: Any, xp: ModuleType) -> Any:
    """Return `Spline`'s heights, with NumPy or with jax.numpy."""
    count, logs = len(heights), [xp.log(height) for height in heights]
    u = xp.minimum((count - 1) * xp.log1p(t / time) / xp.log1p(last / time), count + 3)
    slopes = [logs[j + 1] - logs[j] for j in range(count - 1)]
    value = logs[0] + slopes[0] * u - slopes[-1] * _rounded_ramp(u - count - 1, xp)
    for j in range(1, count - 1):
        value = value + (slopes[j] - slopes[j - 1]) * _rounded_ramp(u - j, xp)
    return xp.exp(value)


def _parameters(values: Iterable[Any]) -> tuple[Array, ...]:
    return tuple(as_parameter(value) for value in values)


class Spline(Boundary):
    """log b(t) is a quintic B-spline in log(1 + t/time), which levels off soon after `last`.

    Attributes:
        heights: Two or more control points, evenly spaced on that scale from t = 0 to `last`.
            The curve passes near them.
        time: Control points are about evenly spaced before this time, and spread out after it.
        last: The time of the last one.
    """

    heights: tuple[Array, ...] = eqx.field(converter=_parameters)
    time: Array = eqx.field(converter=as_parameter)
    last: Array = eqx.field(converter=as_parameter)

    def __call__(self, t: Array) -> Array:
        return curve(t, self.heights, self.time, self.last, jnp)

    def scaled(self, factor: Array) -> Self:
        return type(self)(tuple(factor * height for height in self.heights), self.time, self.last)

    def requirements(self) -> list[Requirement]:
        if len(self.heights) < 2:
            raise ValueError(f"heights must be two or more, but are {len(self.heights)}")
        own = [positive("heights", height) for height in self.heights]
        return [*own, positive("time", self.time), positive("last", self.last)]
