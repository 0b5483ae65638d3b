"""A number that carries its own error."""

from typing import NamedTuple

from jax import Array


class Estimate(NamedTuple):
    """A value, and the likely size of its error."""

    value: Array
    error: Array
