"""Sums of products with half as many digits again, for residuals that cancel.

This is Dekker's splitting with Knuth's two-sum. Only exact products enter the leading sum, so a
compiler that fuses multiplications with additions cannot change it.
"""

import jax.numpy as jnp
from jax import Array, lax


def _split(value: Array) -> tuple[Array, Array]:
    limits = jnp.finfo(value.dtype)
    high = lax.reduce_precision(value, limits.nexp, (limits.nmant - 1) // 2)
    return high, value - high


def dot(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the sum of products over the first axis, as a leading part and a remainder."""

    def add(sums: tuple[Array, Array], pair: tuple[Array, Array]) -> tuple[tuple, None]:
        leading, rest = sums
        (left_high, left_low), (right_high, right_low) = map(_split, pair)
        term = left_high * right_high
        total = leading + term
        taken = total - leading
        lost = (leading - (total - taken)) + (term - taken)
        return (total, rest + lost + left_high * right_low + left_low * pair[1]), None

    zero = jnp.zeros(jnp.broadcast_shapes(left.shape, right.shape)[1:], left.dtype)
    return lax.scan(add, (zero, zero), (left, right))[0]
