"""Boundaries in the forms that a fit's compiled kernels take."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxattn._numerics.boundary import Boundary
from jaxattn.ddm.boundaries import PowerOfClock


class AnchoredWeibull(Boundary):
    """The Weibull boundary, given its level at one time. It has a gradient where it is constant."""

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


class EitherPower(PowerOfClock):
    """Either of two boundaries, chosen when the kernel runs, so that they share a compilation."""

    first: PowerOfClock
    second: PowerOfClock
    is_second: Array

    @classmethod
    def of(cls, first: Any, second: Any, is_second: Array, g: Array, h: Array) -> Self:
        """Choose between two classes that take g and h."""
        # The boundary not chosen is made constant, so that no overflow in it can spoil a gradient.
        return cls(
            first(jnp.where(is_second, 1.0, g), jnp.where(is_second, 0.0, h)),
            second(jnp.where(is_second, g, 1.0), jnp.where(is_second, h, 0.0)),
            is_second,
        )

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
