"""A family's boundary inside a kernel, as a differentiable function of its coordinates."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn._numerics.boundary import Boundary
from jaxattn.ddm.boundaries import PowerOfClock
from jaxattn.fitting.families import FAMILIES, Units, weibull_exponent

_IDLE = np.array([1.0, 0.0, 0.0])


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


def traced_boundary(names: tuple[str, ...], which: Array, x: Array, units: Units) -> Boundary:
    """Return the boundary `names[which]` as a function of its coordinates. They share a solver."""
    families = [FAMILIES[name] for name in names]
    if families[0].is_exact:
        return ddm.Linear(*FAMILIES["linear"].parameters(x, units, jnp))
    if names == ("weibull",):
        return _AnchoredWeibull(
            units.height * jnp.exp(x[0]), units.time, *weibull_exponent(x, units, jnp)
        )
    if len(families) == 1:
        return families[0].boundary(*families[0].parameters(x, units, jnp))
    # The boundary not chosen is made constant, so that no overflow in it can spoil a gradient.
    boundaries: list[Any] = [
        family.boundary(*family.parameters(jnp.where(which == index, x, _IDLE), units, jnp))
        for index, family in enumerate(families)
    ]
    return _OneOf(boundaries[0], boundaries[1], which == 1)
