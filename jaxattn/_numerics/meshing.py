"""Grids that put their points where a function changes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import in_chunks
from jaxattn._numerics.panels import locate, running_sum

T = TypeVar("T")
_SPOTS = 32


def arcsinh(values: Array) -> Array:
    """Return arcsinh to absolute precision, several times faster than XLA's own."""
    return jnp.copysign(jnp.log(jnp.abs(values) + jnp.sqrt(1 + values**2)), values)


def crossing(x: Array, values: Array, level: Array | float) -> Array:
    """Return where the broken line through (x, values) first reaches `level`, or x's end."""
    left, right = values[:-1], values[1:]
    fraction = jnp.where(left >= level, 0, (level - left) / (right - left))
    reached = jnp.maximum(left, right) >= level
    first = jnp.argmax(reached)
    return jnp.where(reached.any(), (x[:-1] + fraction * jnp.diff(x))[first], x[-1])


def _interpolate(x: Array, known_x: Array, known_y: Array) -> Array:
    """Interpolate linearly. On short grids this compiles and runs faster than `jnp.interp`."""
    interval, place = locate(known_x, x)
    left, right = (
        y.at[interval].get(mode="promise_in_bounds") for y in (known_y[:-1], known_y[1:])
    )
    return left + (right - left) * (place + 1) / 2


def equidistribute(x: Array, demand: Array, points: int) -> Array:
    """Span x with `points` points, so that equal shares of `demand` lie between them.

    `demand` has a value for each interval of x, and none is negative.
    """
    total = running_sum(demand)
    return _interpolate(jnp.linspace(0, 1, points, dtype=x.dtype), total / total[-1], x)


def graded(x: Array, demand: Array, per_e_fold: float) -> Array:
    """Raise `demand` so that a mesh widens only geometrically away from a tight spot."""
    width = jnp.maximum(jnp.diff(x), jnp.finfo(x.dtype).eps)
    centre, core = x[:-1] + width / 2, per_e_fold * width / jnp.maximum(demand, 1e-9)
    core = jnp.maximum(core, 8 * float(jnp.finfo(x.dtype).eps) ** 0.375)

    def widen(most: Array, spots: list[Array]) -> tuple[Array, None]:
        near = jnp.maximum(jnp.abs(centre[:, None] - spots[0]) - width[:, None] / 2, 0)
        return jnp.maximum(most, (width[:, None] / (near + spots[1])).max(1)), None

    # In parts, since XLA takes minutes to compile a batch of all the pairs for a GPU.
    spots = [in_chunks(each, _SPOTS) for each in (centre, core)]
    ratio = lax.scan(widen, jnp.zeros_like(width), spots)[0]
    return jnp.maximum(demand, per_e_fold * jnp.log1p(ratio))


def adapt(
    look: Callable[[Array], tuple[Array, T]], x: Array, passes: int
) -> tuple[Array, Array, T]:
    """Move the points of x toward equal demand between neighbours, keeping its ends.

    `look(x)` returns the demand and anything else. Return the last x, and what `look` saw there.
    """
    look = jax.jit(look)

    def move(_: int, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        x = carry[0]
        wanted, seen = look(x)
        # A small even share lets a later pass find what an earlier one stepped over.
        spare = (0.1 * wanted.sum() / (x[-1] - x[0]) + 1e-6) * jnp.diff(x)
        return equidistribute(x, wanted + spare, x.size), (x, wanted, seen)

    # The last look happens in the loop too, so that it is compiled only once.
    unseen = jax.tree.map(jnp.zeros_like, (x, *jax.eval_shape(look, x)))
    return lax.fori_loop(0, passes + 1, move, (x, unseen))[1]
