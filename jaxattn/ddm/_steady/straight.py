"""The exact zero-drift density for a constant or linear boundary.

On the clock s = t/(b(0)*b(t)) a linear boundary is the constant boundary 1, whose density is
a series of images at early times and a series of modes later. Those are the small-time and
large-time series of the Wiener first-passage density (Navarro and Fuss 2009,
doi:10.1016/j.jmp.2009.02.003), and the change of clock is Anderson's (1960).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn.ddm._steady import variability

# At this clock both series are good to 1e-13 with the terms kept.
_SWITCH = 1.0


def _quarter_sine(x: Array) -> Array:
    """Return sin(pi*x/2) for x from -1 to 1, to 1e-13. XLA's sine would dominate the run time."""
    square, total = x * x, jnp.zeros_like(x)
    for power in range(17, 0, -2):
        total = (np.pi / 2) ** power / math.factorial(power) - square * total
    return x * total


@jax.custom_jvp
def _sine_and_cosine(distance: Array) -> tuple[Array, Array]:
    return _quarter_sine(jnp.minimum(distance, 2 - distance)), _quarter_sine(1 - distance)


@_sine_and_cosine.defjvp
def _turning(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    (sine, cosine), change = _sine_and_cosine(*primals), np.pi / 2 * tangents[0]
    return (sine, cosine), (cosine * change, -sine * change)


def _series(clock: Array, distance: Array) -> Array:
    """Return the density of stopping at the side of [-1, 1] that is `distance` away.

    It lacks the leading factor, and so is of order one.
    """
    is_early = clock < _SWITCH
    early, late = jnp.where(is_early, clock, _SWITCH), jnp.where(is_early, _SWITCH, clock)

    rate = -4 / early
    nearer, further = (jnp.exp(rate * (2 + sign * distance)) for sign in (-1, 1))
    outer = (distance - 8) * nearer**2 + (distance + 8) * further**2
    images = distance + (distance - 4) * nearer + (distance + 4) * further
    images += outer * jnp.exp(4 * rate)

    (sine, cosine), fade = _sine_and_cosine(distance), jnp.exp(-(np.pi**2) / 8 * late)
    modes = (
        1
        + 4 * cosine * fade**3
        + 3 * (4 * cosine**2 - 1) * fade**8
        + 16 * cosine * (2 * cosine**2 - 1) * fade**15
    )
    return jnp.where(is_early, images, sine * modes)


def _log_unit_density(clock: Array, distance: Array, series: Array) -> Array:
    is_early = clock < _SWITCH
    early = jnp.where(is_early, clock, _SWITCH)
    factor = jnp.where(is_early, 1 / (early * jnp.sqrt(2 * np.pi * early)), np.pi / 4)
    exponent = jnp.where(is_early, distance**2 / (2 * early), np.pi**2 / 8 * clock)
    return jnp.log(factor * series) - exponent


def _on_the_clock(unit: Array, height: Array, slope: Array, first: Array, start: Array) -> Array:
    tilt = slope * (height - start**2 / first)
    return unit - (jnp.log(first) + 3 * jnp.log(height) + tilt) / 2


def log_density(t: Array, height: Array, slope: Array, first_height: Array, start: Array) -> Array:
    """Return the log density of stopping on the upper side at t, where b(t) = height."""
    clock, distance = t / (first_height * height), 1 - start / first_height
    unit = _log_unit_density(clock, distance, _series(clock, distance))
    return _on_the_clock(unit, height, slope, first_height, start)


class Starts(NamedTuple):
    """An interval of starts. A place u in it runs from -1/2 to 1/2.

    The normal curve of `StartRange` is exp(lean*u + bend*u^2) times its height in the middle.
    """

    middle: Array
    length: Array  # negative if the starts fall as u rises
    lean: Array
    bend: Array


def _at_nodes(count: int, arguments: tuple[Array, ...]) -> tuple[np.ndarray, Array, Array]:
    """Return Gauss nodes on a first axis, their distances, and their weights with the curve's."""
    _, distance, length, lean, bend = arguments
    u, weights = (variability.by_node(each, distance) for each in variability.rule(count))
    return u, distance + length * u, weights * jnp.exp((lean + bend * u) * u)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean_series(count: int, arguments: tuple[Array, ...]) -> tuple[Array, Array]:
    """Return the series' weighted mean, and the greater of its two outer terms."""
    _, distances, weights = _at_nodes(count, arguments)
    terms = weights * _series(arguments[0], distances)
    return terms.sum(0), jnp.maximum(terms[0], terms[-1])


@_mean_series.defjvp
def _mean_series_jvp(count: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # The slopes are summed with the values, since a gradient would store every node's terms.
    clock, (u, distances, weights) = primals[0][0], _at_nodes(count, primals[0])
    terms, by_clock = jax.jvp(lambda c: _series(c, distances), (clock,), (jnp.ones_like(clock),))
    by_distance = jax.jvp(lambda d: _series(clock, d), (distances,), (jnp.ones_like(distances),))[1]
    terms, by_clock, by_distance = (weights * each for each in (terms, by_clock, by_distance))
    slopes = by_clock, by_distance, by_distance * u, terms * u, terms * u * u
    change = sum(slope.sum(0) * each for slope, each in zip(slopes, tangents[0], strict=True))
    return (terms.sum(0), jnp.maximum(terms[0], terms[-1])), (change, jnp.zeros_like(clock))


def log_mean_density(
    t: Array, height: Array, slope: Array, first_height: Array, starts: Starts, count: int
) -> tuple[Array, Array]:
    """Like `log_density` at the middle start, but with the mean over them all by `count` nodes.

    Also return the greater of the shares of the two outer nodes.
    """
    clock, distance = t / (first_height * height), 1 - starts.middle / first_height
    length = -starts.length / first_height
    # The modes lack the images' own normal curve.
    undone = jnp.where(clock < _SWITCH, 0, length / jnp.maximum(clock, _SWITCH))
    lean, bend = starts.lean + undone * distance, starts.bend + undone * length / 2
    arguments = jnp.broadcast_arrays(clock, distance, length, lean, bend)
    mean, outer = _mean_series(count, tuple(arguments))
    unit = _log_unit_density(clock, distance, mean)
    share = lax.stop_gradient(outer / mean)
    return _on_the_clock(unit, height, slope, first_height, starts.middle), share
