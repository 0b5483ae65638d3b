"""The normal improvement f(z) = E max(z + Z, 0), in logs and far into its tail.

With K(x) = E[Z - x | Z > x], f(-x) = phi(x) K/(x + K), in which nothing cancels.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.polynomial import chebyshev

from jaxattn._numerics.arrays import as_parameter

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MIDDLE = 4.0


def _slow_mean_excess(x: float) -> float:
    if x < 1:
        return math.sqrt(2 / math.pi) * math.exp(-x * x / 2) / math.erfc(x / math.sqrt(2)) - x
    fraction = 0.0
    for level in range(600, 0, -1):
        fraction = level / (x + fraction)
    return fraction


@functools.cache
def _powers(degree: int) -> list[float]:
    """Fit (x + 4) K(x) by a polynomial in (x - 4)/(x + 4), which covers every x >= 0."""

    def scaled(places: np.ndarray) -> list[float]:
        return [(x + _MIDDLE) * _slow_mean_excess(x) for x in _MIDDLE * (1 + places) / (1 - places)]

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, degree)).tolist()


def _mean_excess(x: Array) -> Array:
    inverse = 1 / (x + _MIDDLE)
    place, total = 1 - 2 * _MIDDLE * inverse, jnp.zeros_like(x)
    for power in reversed(_powers(28 if x.dtype == jnp.float64 else 13)):
        total = total * place + power
    return total * inverse


def density(z: Array) -> Array:
    return jnp.exp(-z * z / 2 - LOG_ROOT_TWO_PI)


def upper_tail(z: Array) -> Array:
    return jax.lax.erfc(z * math.sqrt(0.5)) / 2


def distance(first: Array, second: Array) -> Array:
    """Return |first - second|. At a tie its derivative is 0, so that neither side is favoured."""
    return (first - second) * jnp.sign(first - second)


def _standardised(gap: Array, spread: Array) -> tuple[Array, Array]:
    """Return gap/spread, and where the log of the improvement is in range."""
    x = gap / jnp.where(spread > 0, spread, 1)
    counts = (spread >= jnp.finfo(x.dtype).tiny) & (x < jnp.finfo(x.dtype).max ** 0.5 / 2)
    return jnp.where(counts, x, 0), counts


@jax.custom_jvp
def log_gain(gap: Array, spread: Array) -> Array:
    """Return log E max(spread*Z - gap, 0) for gap >= 0. Where it is -inf, derivatives are 0."""
    x, counts = _standardised(gap, spread)
    excess = _mean_excess(x)
    logs = jnp.log(jnp.where(counts, spread, 1)) + jnp.log(excess / (x + excess))
    return jnp.where(counts, logs - x * x / 2 - LOG_ROOT_TWO_PI, -jnp.inf)


@log_gain.defjvp
def _log_gain_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, ...]:
    x, counts = _standardised(*primals)
    excess, spread = _mean_excess(x), jnp.where(counts, primals[1], 1)
    # Finite slopes let a term of weight 0 drop out of a sum, where inf would make it NaN.
    by_gap, by_spread = (
        jnp.where(counts, jnp.minimum(slope / spread, jnp.finfo(x.dtype).max ** 0.99), 0)
        for slope in (1 / excess, 1 + x / excess)
    )
    return log_gain(*primals), by_spread * tangents[1] - by_gap * tangents[0]


def log_total(logs: Array) -> Array:
    """Sum over the last axis in logs. A sum of nothing but -inf has zero derivatives."""
    largest = jax.lax.stop_gradient(logs.max(-1, initial=-jnp.inf))
    empty = largest == -jnp.inf
    total = jnp.exp(logs - jnp.where(empty, 0, largest)[..., None]).sum(-1)
    return largest + jnp.log(jnp.where(empty, 1, total))


@jax.jit
def _log_improvement(z: Array) -> Array:
    below = log_gain(jnp.where(z > 0, z, -z), jnp.ones_like(z))
    above = jnp.log(jnp.where(z > 0, z, 1) + jnp.exp(below))
    return jnp.where(z > 0, above, jnp.where(jnp.isnan(z), z, below))


def log_normal_improvement(z: ArrayLike) -> Array:
    """Return the log of z Phi(z) + phi(z) = E max(z + Z, 0), for a standard normal Z."""
    return _log_improvement(as_parameter(z))
