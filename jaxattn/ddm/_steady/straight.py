"""The exact zero-drift density for a constant or linear boundary.

On the clock s = t/(b(0)*b(t)) a linear boundary is the constant boundary 1, whose density is
a series of images at early times and a series of modes later. Those are the small-time and
large-time series of the Wiener first-passage density (Navarro and Fuss 2009,
doi:10.1016/j.jmp.2009.02.003), and the change of clock is Anderson's (1960).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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


def _log_unit_density(clock: Array, distance: Array) -> Array:
    """Return the log density of stopping at the side of [-1, 1] that is `distance` away."""
    is_early = clock < _SWITCH
    early, late = jnp.where(is_early, clock, _SWITCH), jnp.where(is_early, _SWITCH, clock)

    nearer, further = (jnp.exp(-4 * (2 + sign * distance) / early) for sign in (-1, 1))
    outer = (distance - 8) * nearer**2 + (distance + 8) * further**2
    images = distance + (distance - 4) * nearer + (distance + 4) * further
    images += outer * jnp.exp(-16 / early)

    (sine, cosine), fade = _sine_and_cosine(distance), jnp.exp(-(np.pi**2) / 8 * late)
    modes = (
        1
        + 4 * cosine * fade**3
        + 3 * (4 * cosine**2 - 1) * fade**8
        + 16 * cosine * (2 * cosine**2 - 1) * fade**15
    )
    factor = jnp.where(
        is_early,
        images / (early * jnp.sqrt(2 * np.pi * early)),
        np.pi / 4 * sine * modes,
    )
    return jnp.log(factor) - jnp.where(is_early, distance**2 / (2 * early), np.pi**2 / 8 * late)


def log_density(t: Array, height: Array, slope: Array, first_height: Array, start: Array) -> Array:
    """Return the log density of stopping on the upper side at t, where b(t) = height."""
    unit = _log_unit_density(t / (first_height * height), 1 - start / first_height)
    tilt = slope * (height - start**2 / first_height)
    return unit - (jnp.log(first_height) + 3 * jnp.log(height) + tilt) / 2
