"""Sharing an eager batch among a CPU's cores. XLA runs a loop over chunks on only one of them."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from jaxattn._numerics import batching, devices
from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.batch_last import batch_shapes
from jaxattn._numerics.checks import is_concrete
from jaxattn._numerics.eager import is_eager

_ALIGNMENT = 64  # in bytes, at which JAX takes over an array without copying it


def _blank(count: int, like: Array) -> np.ndarray:
    shape = (count, *like.shape[1:])
    size = math.prod(shape) * like.dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(shape)


def on_every_core(
    compiled: Callable[..., Tree], arrays: Sequence[Array], ranks: Sequence[int], chunk: int
) -> Tree:
    """Return `compiled(*arrays)`, which is `batch_last.over_batch` with these ranks and chunk."""
    batches = batch_shapes(arrays, ranks)
    shape = np.broadcast_shapes(*batches)
    count = shape[0] if shape else 1
    size = batching.rows_for_a_core(count, math.prod(shape) / chunk)
    if size >= count or devices.on_accelerator() or not (is_concrete(arrays) and is_eager()):
        return compiled(*arrays)
    placement = devices.Placement.current()
    is_split = [len(own) == len(shape) and own[0] > 1 for own in batches]

    def part(first: int) -> tuple[slice, Tree]:
        # The last part overlaps the one before, so that all have one shape to compile.
        rows = slice(min(first, count - size), min(first + size, count))
        pairs = zip(arrays, is_split, strict=True)
        with placement.active():
            found = compiled(*(np.asarray(each)[rows] if split else each for each, split in pairs))
        return rows, jax.tree.map(np.asarray, found)

    whole, threads = None, ThreadPoolExecutor(devices.cores())
    try:
        for rows, found in threads.map(part, range(0, count, size)):
            whole = whole or jax.tree.map(lambda leaf: _blank(count, leaf), found)
            for target, leaf in zip(*map(jax.tree.leaves, (whole, found)), strict=True):
                target[rows] = leaf
    finally:
        threads.shutdown(cancel_futures=True)
    return jax.device_put(whole)
