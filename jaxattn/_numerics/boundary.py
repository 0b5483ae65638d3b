"""What the first-passage solver asks of a boundary. `ddm` and `stopping` both supply them."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxattn._numerics.checks import Requirement, enforce, on_host

BoundaryFunction = Callable[[Array], Array]


class Boundary(eqx.Module):
    """A boundary that acts on arrays of times, element by element."""

    is_straight: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, t: Array) -> Array:
        """Return the height b(t)."""

    @abc.abstractmethod
    def scaled(self, factor: Array) -> Self:
        """Return the boundary factor * b(t)."""

    def requirements(self) -> list[Requirement]:
        """List what the parameters must satisfy."""
        return []

    def first_height(self) -> Array:
        """Return b(0)."""
        return self(jnp.zeros(()))

    def with_slope(self, t: Array) -> tuple[Array, Array]:
        """Return b(t) and b'(t)."""
        return jax.jvp(self.__call__, (t,), (jnp.ones_like(t),))

    def __check_init__(self) -> None:
        enforce(on_host(self).requirements())


class Bend(NamedTuple):
    """A boundary on its clock s(t), the integral of b^-2, where its curvature is W = b^3 b''/2."""

    clock: Array
    integral: Array  # of W over the clock, up to a constant
    curvature: Array
    rate: Array  # dW/ds
    acceleration: Array


class GentleBoundary(Boundary):
    """A boundary whose W becomes small and slow, so that its late density has a closed form."""

    @abc.abstractmethod
    def bend(self, t: Array, height: Array, slope: Array) -> Bend:
        """Describe the boundary at t, where it has this height and slope."""
