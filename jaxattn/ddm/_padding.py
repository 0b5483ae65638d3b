"""Padding a list of trials to one of few lengths, so that another list need not be compiled."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics import batching, devices
from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.checks import is_concrete
from jaxattn.ddm import _parts
from jaxattn.ddm._parameters import Same


def _rows(array: Any, index: np.ndarray | slice) -> Any:
    """Index the first axis, where possible in NumPy, which has nothing to compile."""
    if is_concrete(array) and not devices.on_accelerator():
        return jax.device_put(np.asarray(array)[index])
    return array[index]


def in_few_lengths(answer: Callable[..., Tree], model: Same, *arrays: Array) -> Tree:
    """Return `answer(model, *arrays)`, which goes trial by trial. The last trial is the padding."""
    shape = np.broadcast_shapes(model.shape(), *map(np.shape, arrays))
    count = shape[0] if len(shape) == 1 else 0
    size = batching.padded_length(count)
    # Under `jit` even a constant is traced. There the caller's own function is compiled anyway.
    if size == count or not is_concrete(jnp.zeros(()) + 0):
        return answer(model, *arrays)
    index = np.minimum(np.arange(size), count - 1)

    def pad(leaf: Array, axes: int) -> Array:
        return _rows(leaf, index) if axes and len(leaf) == count else leaf

    by_trial, rest = _parts.split(model)
    padded = eqx.combine(_parts.map_trials(pad, by_trial), rest)
    found = answer(padded, *(pad(each, each.ndim) for each in arrays))
    return jax.tree.map(lambda leaf: _rows(leaf, slice(count)), found)
