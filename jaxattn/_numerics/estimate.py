"""A number that carries its own error."""

from typing import NamedTuple

from jax import Array, lax


class Estimate(NamedTuple):
    """A value, and the likely size of its error: for a simulation, the standard error."""

    value: Array
    error: Array


def mean_of(draws: Array) -> Estimate:
    """Return the mean over the last axis, with its standard error."""
    error = lax.stop_gradient(draws).std(-1, ddof=1) / draws.shape[-1] ** 0.5
    return Estimate(draws.mean(-1), error)
