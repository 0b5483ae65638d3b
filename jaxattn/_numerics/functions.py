"""Letting a user's function pass through `jax.jit` as part of a model."""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.checks import is_concrete

_PROBE_TIMES = np.geomspace(1e-3, 1e2, 256)
_PROBE_POSITIONS = np.sin(np.arange(256.0))


class PlainFunction(eqx.Module):
    """Keeps a function out of a model's leaves."""

    function: Callable[..., Array] = eqx.field(static=True)
    fingerprint: Hashable = eqx.field(static=True, default=None)

    def __call__(self, *arguments: Array) -> Array:
        return self.function(*arguments)


def as_tree(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make a function a pytree of arrays, unless it is a pytree already."""
    return PlainFunction(function) if jax.tree_util.all_leaves([function]) else function


def refreshed(function: Any, arguments: int = 1) -> Any:
    """Tie compiled code to the present values of a function of time, or of time and position.

    Otherwise a function that reads a variable would keep the value it had when first used.
    """
    if not isinstance(function, PlainFunction):
        return function
    probes = map(jnp.asarray, (_PROBE_TIMES, _PROBE_POSITIONS)[:arguments])
    values = jax.vmap(function.function)(*probes)
    fingerprint = np.asarray(values).tobytes() if is_concrete(values) else object()
    return PlainFunction(function.function, fingerprint)
