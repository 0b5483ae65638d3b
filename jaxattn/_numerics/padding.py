"""Padding a list of trials to one of few lengths, so that another list need not be compiled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattn._numerics import batching, devices
from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.checks import is_concrete
from jaxattn._numerics.eager import is_eager

# Pads an array, given how many of its leading axes are trials.
Pad = Callable[[Any, int], Array]


def _rows(array: Any, index: np.ndarray | slice) -> Any:
    """Index the first axis, where possible in NumPy, which has nothing to compile."""
    if is_concrete(array) and not devices.on_accelerator():
        return jax.device_put(np.asarray(array)[index])
    return array[index]


def in_few_lengths(answer: Callable[[Pad], Tree], shape: tuple[int, ...]) -> Tree:
    """Return `answer(pad)`, which goes by trials of this shape. The last trial is the padding."""
    count = shape[0] if len(shape) == 1 else 0
    size = batching.padded_length(count)
    # Under `jit` the caller's own function is compiled anyway.
    if size == count or not is_eager():
        return answer(lambda leaf, axes: leaf)
    index = np.minimum(np.arange(size), count - 1)
    found = answer(lambda leaf, axes: _rows(leaf, index) if axes and len(leaf) == count else leaf)
    return jax.tree.map(lambda leaf: _rows(leaf, slice(count)), found)
