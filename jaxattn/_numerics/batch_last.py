"""Many small problems at once, with the batch on the last axis.

There every operation is a vector operation across problems, however small each one is.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import Tree, in_chunks

_MOST_UNROLLED, _BLOCK = 12, 64


def chunk_size(matrix_size: int, work: batching.Work = batching.PRIOR_ENTRY) -> int:
    """Return how many problems with matrices of this size run at once."""
    most = batching.at_once(work, matrix_size**2 + 16)
    return max(most, 8 if matrix_size <= _BLOCK else 1)


def batch_shapes(arrays: Sequence[Array], ranks: Sequence[int]) -> list[tuple[int, ...]]:
    """Return each array's shape without the trailing axes that belong to one problem."""
    return [array.shape[: array.ndim - rank] for array, rank in zip(arrays, ranks, strict=True)]


def over_batch(
    kernel: Callable[..., Tree], arrays: Sequence[Array], ranks: Sequence[int], chunk: int
) -> Tree:
    """Run a batch-last kernel over the broadcast leading axes of arrays, a chunk at a time.

    `ranks` says how many trailing axes of each array belong to one problem.
    """
    batches = batch_shapes(arrays, ranks)
    shape = jnp.broadcast_shapes(*batches)
    count = math.prod(shape)
    # A chunk that divides the batch spares a padded copy of the inputs and results.
    most = max(min(chunk, count), 1)
    size = next((n for n in range(most, most // 2, -1) if count % n == 0), most)

    flat = [
        array.reshape(math.prod(own), *array.shape[len(own) :])
        for array, own in zip(arrays, batches, strict=True)
    ]
    sliced = [
        in_chunks(
            array
            if len(array) == count
            else jnp.broadcast_to(jnp.arange(len(array)).reshape(own), shape).ravel(),
            size,
        )
        for array, own in zip(flat, batches, strict=True)
    ]

    def one_chunk(parts: Sequence[Array]) -> Tree:
        parts = [
            part if len(array) == count else array[part]
            for array, part in zip(flat, parts, strict=True)
        ]
        results = kernel(*(jnp.moveaxis(part, 0, -1) for part in parts))
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), results)

    if count == size:
        results = one_chunk([part[0] for part in sliced])
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)
    return jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count].reshape(shape + leaf.shape[2:]),
        lax.map(one_chunk, sliced),
    )


def total(array: Array) -> Array:
    """Sum over the first axis. Unrolled, a short sum fuses with what comes before and after."""
    return sum(array[1:], array[0]) if len(array) <= _MOST_UNROLLED else array.sum(0)


def apply(matrix: Array, vector: Array) -> Array:
    """Multiply vectors by the transposes of matrices."""
    if len(vector) > _BLOCK:
        return jnp.einsum("ijb,ib->jb", matrix, vector, precision=lax.Precision.HIGHEST)
    return total(matrix * vector[:, None])


def diagonal(matrix: Array) -> Array:
    return matrix.reshape(-1, matrix.shape[-1])[:: matrix.shape[1] + 1]


def plus_diagonal(matrix: Array, values: Array | float) -> Array:
    return matrix + jnp.where(jnp.eye(len(matrix), dtype=bool)[..., None], values, 0)


def eliminate(
    matrix: Array, right: Array, least_pivot: Array, *, unroll: bool = True
) -> tuple[Array, Array]:
    """Solve by Gauss-Jordan elimination without exchanges; return the solution and the pivots.

    That is stable for a positive definite matrix, however its rows or columns are scaled.
    A pivot below `least_pivot` is raised to it.
    """
    size = len(matrix)
    work, index = jnp.concatenate([matrix, right], axis=1), np.arange(size)[:, None, None]
    if size > _BLOCK:
        return _eliminate_blocks(work, least_pivot)

    def step(k: Array | int, column: Array, rest: Array) -> Array:
        row = rest[k] / jnp.maximum(column[k], least_pivot[k])
        return jnp.where(index == k, row, rest - column[:, None] * row)

    if unroll and size <= _MOST_UNROLLED:
        pivots = []
        for k in range(size):
            pivots.append(work[k, 0])
            work = step(k, work[:, 0], work[:, 1:])
        return work, jnp.stack(pivots)
    work, found = lax.scan(
        lambda work, k: (step(k, work[:, k], work), work[k, k]), work, jnp.arange(size)
    )
    return work[:, size:], found


def _eliminate_blocks(work: Array, least_pivot: Array) -> tuple[Array, Array]:
    """Eliminate a block of columns at a time, so that most of the work is matrix products."""
    size, pivots = len(work), []
    width = max(_BLOCK, -(-size // 8))
    for first in range(0, size, width):
        own = slice(first, min(first + width, size))
        count = own.stop - first
        identity = jnp.broadcast_to(
            jnp.eye(count, dtype=work.dtype)[..., None], work[own, :count].shape
        )
        inverse, found = _eliminate_block(work[own, :count], identity, least_pivot[own])
        rows = jnp.einsum(
            "ijb,jkb->ikb", inverse, work[own, count:], precision=lax.Precision.HIGHEST
        )
        change = jnp.einsum("ijb,jkb->ikb", work[:, :count], rows, precision=lax.Precision.HIGHEST)
        work = (work[:, count:] - change).at[own].set(rows)
        pivots.append(found)
    return work, jnp.concatenate(pivots)


_eliminate_block = jax.jit(eliminate)


def project(points: Array, lower: Array, upper: Array | None, budget: Array) -> Array:
    """Return the nearest points between the limits whose coordinates sum to the budget."""
    shifts = points - lower if upper is None else jnp.concatenate([points - lower, points - upper])
    sums = total(
        jnp.clip(
            points[:, None] - shifts, lower[:, None], None if upper is None else upper[:, None]
        )
    )
    # The sum is linear in the shift between these candidates; find the first within budget.
    bracket = jnp.where(sums <= budget, shifts, shifts.max(0)).min(0)
    free = points - lower >= bracket
    free = free if upper is None else free & (points - upper < bracket)
    clipped = jnp.clip(points - bracket, lower, upper)
    spare = (budget - total(clipped)) / jnp.maximum(total(free.astype(points.dtype)), 1)
    return jnp.clip(jnp.where(free, clipped + spare, clipped), lower, upper)
