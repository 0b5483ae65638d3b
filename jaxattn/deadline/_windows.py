"""Weighted sums of shifted rows: the inner loop of the solver and of tuning Wald's test."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

_MOST_UNROLLED = 12
_WINDOWS = lax.GatherDimensionNumbers((1,), collapsed_slice_dims=(), start_index_map=(0,))


def add_windows(total: Array, flat: Array, starts: Array, weights: Sequence[Array]) -> Array:
    """Return total[i, g] + the sum over y and k of weights[k][i, y] * flat[starts[i, y] + k + g].

    Each unrolled block of y compiles to one vectorised loop, which reads the windows in place.
    """
    blocks = -(-starts.shape[1] // _MOST_UNROLLED)
    size = -(-starts.shape[1] // blocks)
    padding = ((0, 0), (0, blocks * size - starts.shape[1]))
    starts, *weights = (
        jnp.pad(table, padding).reshape(-1, blocks, size) for table in (starts, *weights)
    )

    def add_block(block: Array | int, total: Array) -> Array:
        first, own = starts[:, block], [weight[:, block] for weight in weights]
        for y in range(size):
            for k, weight in enumerate(own):
                index = first[:, y, None] + k
                window = lax.gather(
                    flat, index, _WINDOWS, total.shape[1:], mode="promise_in_bounds"
                )
                total += weight[:, y, None] * window
        return total

    return lax.fori_loop(0, blocks, add_block, total) if blocks > 1 else add_block(0, total)
