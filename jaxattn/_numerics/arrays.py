"""Turning arguments into arrays, and mapping over their axes in bounded memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import batching

Tree = Any


def as_parameter(value: Any) -> Array:
    """Convert to a floating array. A Python number stays weakly typed, and concrete."""
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value * 1.0
    with jax.ensure_compile_time_eval():
        if isinstance(value, int | float):
            return jnp.asarray(float(value))
        array = jnp.asarray(value if isinstance(value, list | tuple) else np.asarray(value))
        return as_parameter(array)


def is_floating(leaf: object) -> bool:
    """Say whether a pytree leaf is an array of floats."""
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def namespace(tree: Tree) -> Any:
    """Return jax.numpy if any leaf is JAX's, and otherwise NumPy, which has nothing to compile."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)) else np


def without_dust(values: Any) -> Any:
    """Zero what is only rounding error, and keep its derivative."""
    xp = namespace(values)
    dust = xp.where(xp.abs(values) < 1e-13, values, 0)
    return values - (dust if xp is np else lax.stop_gradient(dust))


def common_dtype(tree: Tree) -> np.dtype:
    """Return the dtype that the floating leaves promote to."""
    return jnp.result_type(float, *filter(is_floating, jax.tree.leaves(tree)))


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """Cast the floating leaves."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_floating(leaf) else leaf, tree)


def frozen(tree: Tree) -> Tree:
    """Stop gradients in a tree that may hold functions, as a user's module may.

    What such a function closes over stays live, so freeze results as well as inputs.
    """
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_floating(leaf) else leaf, tree)


def common_shape(tree: Tree) -> tuple[int, ...]:
    """Return the shape that the leaves broadcast to."""
    return jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(tree)))


def broadcast_shape(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the common shape, or say whose shapes clash."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"these shapes do not broadcast together: {listed}") from None


def take(array: Array, index: Array) -> Array:
    """Index with no check of range or sign, which would cost more than the lookup."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_batching.custom_vmap
def longest(counts: Array) -> Array:
    """Return the largest count, over every enclosing `vmap` too.

    A loop whose length differs within a batch copies its whole state at every step.
    """
    return counts.max(initial=0)


@longest.def_vmap
def _longest_of_batch(size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return longest(counts), False


def in_chunks(array: Array, size: int) -> Array:
    """Split the first axis into chunks of this size. Copies of the last row fill the last one."""
    if spare := -len(array) % size:
        array = jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1), mode="edge")
    return array.reshape(len(array) // size, size, *array.shape[1:])


def chunked_map(function: Callable[..., Tree], arguments: tuple[Tree, ...], chunk: int) -> Tree:
    """Like `vmap`, but `chunk` elements at a time, in gradients too."""
    count = jax.tree.leaves(arguments)[0].shape[0]
    if count == 1:
        result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: leaf[None], result)
    if count <= chunk:
        return jax.vmap(function)(*arguments)
    if chunk == 1:
        return lax.map(jax.checkpoint(lambda one: function(*one)), arguments)
    chunks = -(-count // chunk)
    size = -(-count // chunks)
    one_chunk = jax.checkpoint(lambda some: jax.vmap(function)(*some))
    results = lax.map(one_chunk, jax.tree.map(lambda leaf: in_chunks(leaf, size), arguments))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)


def map_elements(function: Callable[[Tree], Tree], arrays: Tree, chunk: int) -> Tree:
    """Apply an elementwise function to arrays that broadcast, `chunk` elements at a time."""
    shape = common_shape(arrays)
    if (count := math.prod(shape)) <= chunk:
        return function(arrays)
    size = batching.evenly(count, chunk)
    leaves, tree = jax.tree.flatten(arrays)

    def split(leaf: Array) -> Array:
        return in_chunks(jnp.broadcast_to(leaf, shape).ravel(), size)

    def one_chunk(parts: list[Array | None]) -> Tree:
        pairs = zip(leaves, parts, strict=True)
        own = [jnp.reshape(leaf, ()) if part is None else part for leaf, part in pairs]
        return function(jax.tree.unflatten(tree, own))

    # What all the elements share stays one number.
    parts = [split(leaf) if jnp.size(leaf) > 1 else None for leaf in leaves]
    results = lax.map(jax.checkpoint(one_chunk), parts)
    return jax.tree.map(lambda leaf: leaf.ravel()[:count].reshape(shape), results)


def map_scalars(
    function: Callable[[Tree, Tree], Tree], scalars: Tree, rest: Tree, chunk: int
) -> Tree:
    """Broadcast `function(scalars, rest)`, which is costly in its scalars and cheap in the rest.

    It is called once for each element of `scalars`, with all the elements of `rest` that go
    with it, as vectors. It returns vectors of that length.
    """
    outer, shape = common_shape(scalars), common_shape((scalars, rest))
    aligned = (1,) * (len(shape) - len(outer)) + outer
    order = sorted(range(len(shape)), key=lambda axis: aligned[axis] == 1)
    calls = math.prod(outer)
    each = math.prod(size for size, own in zip(shape, aligned, strict=True) if own == 1)

    scalars = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, outer).ravel(), scalars)
    rest = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, shape).transpose(order).reshape(calls, each), rest
    )
    results = chunked_map(function, (scalars, rest), chunk)
    permuted, inverse = [shape[axis] for axis in order], np.argsort(order).tolist()
    return jax.tree.map(lambda leaf: leaf.reshape(permuted).transpose(inverse), results)


def highest(values: Array) -> Array:
    """Mark the highest of some values, or none if any is NaN."""
    # XLA may compute a value twice and round it differently, so that none equals the maximum.
    first = jnp.arange(values.size) == values.argmax()
    return (first | (values >= values.max())) & ~jnp.isnan(values).any()
