"""Drifts that depend on time and on the evidence so far.

Any JAX function or Equinox module that maps one time and one position to a drift will do.
"""

import abc
from collections.abc import Callable

import equinox as eqx
from jax import Array

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.checks import enforce, finite, on_host

DriftFunction = Callable[[Array, Array], Array]


class Drift(eqx.Module):
    """Subclass this for a drift whose array fields hold a value for each trial."""

    @abc.abstractmethod
    def __call__(self, t: Array, x: Array) -> Array:
        """Return the drift at time t and evidence x, element by element."""


class Leaky(Drift):
    """drift - leak*x. A negative leak makes the evidence feed on itself."""

    drift: Array = eqx.field(converter=as_parameter)
    leak: Array = eqx.field(converter=as_parameter)

    def __call__(self, t: Array, x: Array) -> Array:
        return self.drift - self.leak * x

    def __check_init__(self) -> None:
        enforce([finite(name, value) for name, value in vars(on_host(self)).items()])
