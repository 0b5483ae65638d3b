"""Means and standard errors over replications, a chunk at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.estimate import Estimate
from jaxattn.learning._arguments import whole
from jaxattn.learning._loops import how_many_fit


def replication_count(value: int, name: str = "replications") -> int:
    return whole(name, value, 2, 10**7)


def estimate(draws: Array) -> Estimate:
    """Return the mean over the last axis, with its standard error."""
    error = lax.stop_gradient(draws).std(-1, ddof=1) / draws.shape[-1] ** 0.5
    return Estimate(draws.mean(-1), error)


def replicate(
    one: Callable[[Array], tuple[dict[str, Array], Tree]], key: Array, count: int, entries: int
) -> tuple[dict[str, Estimate], Tree]:
    """Average the first result of `one(key)`, and keep the second for every replication.

    A replication's key depends on its number alone, whatever the count or the device.
    """
    chunks = -(-count // how_many_fit(entries))
    size = -(-count // chunks)
    numbers = jnp.arange(chunks * size).reshape(chunks, size)

    def run(some: Array) -> tuple[dict[str, Array], Tree]:
        return jax.vmap(lambda number: one(jax.random.fold_in(key, number)), out_axes=-1)(some)

    # Each chunk's mean and squared deviations are merged into the running ones.
    def merge(so_far: dict[str, Array], some: Array) -> tuple[dict[str, Array], Tree]:
        (draws, kept), real = run(some), some < count

        def merged(old: Array, new: Array) -> Array:
            before, added = some[0].astype(old.dtype), real.sum().astype(old.dtype)
            mean = jnp.where(real, new, 0).sum(-1) / added
            squares = jnp.where(real, (new - mean[..., None]) ** 2, 0).sum(-1)
            share = added / (before + added)
            between = (mean - old[0]) ** 2 * before * share
            return jnp.stack([old[0] * (1 - share) + mean * share, old[1] + squares + between])

        return jax.tree.map(merged, so_far, draws), kept

    run = jax.jit(run)  # traced once, for its shapes and for the loop
    shapes = jax.eval_shape(run, numbers[0])[0]
    start = jax.tree.map(lambda like: jnp.zeros((2, *like.shape[:-1]), like.dtype), shapes)
    moments, kept = lax.scan(merge, start, numbers)
    estimates = {
        name: Estimate(mean, jnp.sqrt(lax.stop_gradient(squares) / (count - 1) / count))
        for name, (mean, squares) in moments.items()
    }

    def in_order(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)[..., :count]

    return estimates, jax.tree.map(in_order, kept)
