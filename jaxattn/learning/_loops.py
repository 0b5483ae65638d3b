"""Running a kernel for one problem over a batch, and loops whose length depends on the data."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.batch_last import over_batch

Kernel = Callable[[Array], Array]


def for_each(
    kernel: Callable[..., Tree],
    arrays: Sequence[Array],
    ranks: Sequence[int],
    entries: int,
    work: batching.Work = batching.BELIEF_ENTRY,
) -> Tree:
    """Run a kernel over the broadcast leading axes. `ranks` counts each array's own axes."""
    if all(array.ndim == rank for array, rank in zip(arrays, ranks, strict=True)):
        return kernel(*arrays)
    most = batching.at_once(work, entries)
    return over_batch(jax.vmap(kernel, -1, -1), arrays, ranks, most)


def forward_derivatives(function: Kernel, smooth: Kernel | None = None) -> Kernel:
    """Let `grad` through a loop of unknown length, for a function of a vector of a few numbers.

    `smooth` stands in for the function where derivatives are wanted.
    """
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        along = functools.partial(jax.jvp, smooth or function, primals)
        basis = jnp.eye(primals[0].size, dtype=primals[0].dtype)
        value, slopes = jax.vmap(along, out_axes=(None, -1))((basis,))
        return value, (slopes * tangents[0]).sum(-1)

    return wrapped
