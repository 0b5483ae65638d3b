"""Checking what the functions of this package are given."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.arrays import as_parameter, broadcast_shape, is_floating
from jaxattn._numerics.checks import (
    Requirement,
    enforce,
    guard,
    is_concrete,
    on_host,
    spoil,
    whole_up_to,
)

Rule = Callable[[str, Array], Requirement]


def a_discount(name: str, value: Array) -> Requirement:
    return Requirement(name, value, (value > 0) & (value <= 1), "above 0, and at most 1")


def checked(rule: Rule, name: str, value: Any) -> Array:
    """Convert to floats. What breaks the rule raises or, under a trace, becomes NaN."""
    array = as_parameter(value)
    requirement = rule(name, on_host(array))
    enforce([requirement])
    return array if is_concrete(array) else spoil(array, ~requirement.holds)


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a function of each element, so that one that has failed already can still be masked."""
    if is_concrete(arrays):
        return function(*arrays)
    return guard(function, functools.reduce(jnp.logical_or, map(jnp.isnan, arrays)), *arrays)


def has_nan(tree: Any) -> Array:
    """Say whether any argument has failed its check."""
    floats = filter(is_floating, jax.tree.leaves(tree))
    return jnp.stack([jnp.isnan(leaf).any() for leaf in floats]).any()


def alike(**arrays: Array) -> list[Array]:
    """Broadcast arrays to one shape and dtype. Concrete ones stay concrete."""
    shape = broadcast_shape({name: array.shape for name, array in arrays.items()})
    dtype = jnp.result_type(*arrays.values())
    with jax.ensure_compile_time_eval():
        return [jnp.broadcast_to(jnp.asarray(array, dtype), shape) for array in arrays.values()]


def by_alternative(rule: Rule, name: str, value: Any, size: int) -> Array:
    """Check a number that serves every alternative, or an array with one for each."""
    array = checked(rule, name, value)
    if array.shape[-1:] not in ((), (1,), (size,)):
        raise ValueError(
            f"{name} must be a number or end in an axis of {size}, but has shape {array.shape}"
        )
    return array if array.ndim else array[None]


def alternatives_of(value: Any, size: int) -> Array:
    """Return numbers of alternatives as integers. Under a trace, unknown ones become -1."""
    given = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    if given.dtype.kind not in "iuf":
        raise ValueError(
            f"alternative must be a whole number from 0 to {size - 1:,}, but is {value!r}"
        )
    known = whole_up_to("alternative", given, size - 1)
    enforce([known])
    return jnp.where(known.holds, jnp.asarray(given).astype(jnp.int32), -1)
