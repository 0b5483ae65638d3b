"""Means and standard errors over replications, a chunk at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics import batching
from jaxattn._numerics.checks import whole_number
from jaxattn._numerics.estimate import Estimate

_MOST_AVERAGES = 10**8


def replication_count(value: int) -> int:
    return whole_number("replications", value, 10**7, least=2)


def replicate(
    run: Callable[[Array], Array], key: Array, count: int, entries: int, kept: slice = slice(0)
) -> tuple[Estimate, Array]:
    """Average the rows of `run(keys)`, which has a column for each key. Return some rows whole.

    A replication's key depends on its number alone, whatever the count or the device.
    """
    chunks = -(-count // batching.at_once(batching.BELIEF_ENTRY, entries))
    numbers = jnp.arange(chunks * -(-count // chunks)).reshape(chunks, -1)

    def chunk(some: Array) -> tuple[Array, Array, Array]:
        draws, real = run(jax.vmap(jax.random.fold_in, (None, 0))(key, some)), some < count
        mean = jnp.where(real, draws, 0).sum(-1) / real.sum().astype(draws.dtype)
        return mean, jnp.where(real, (draws - mean[:, None]) ** 2, 0).sum(-1), draws[kept]

    means, squares, rows = lax.map(chunk, numbers)
    if means.size > _MOST_AVERAGES:
        raise ValueError(f"{count:,} replications of a problem this large need too much memory")
    sizes = (numbers < count).sum(1, keepdims=True).astype(means.dtype)
    mean = (sizes * means).sum(0) / count
    spread = lax.stop_gradient(squares + sizes * (means - mean) ** 2).sum(0)
    rows = jnp.moveaxis(rows, 0, 1).reshape(-1, numbers.size)[:, :count]
    return Estimate(mean, jnp.sqrt(spread / (count - 1) / count)), rows
