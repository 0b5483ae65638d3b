"""A square root of a covariance: rows whose outer products add up to it.

Subtracting from a covariance leaves rounding errors on the prior's scale, which turn it indefinite
once the posterior is small. A product of roots cannot be indefinite.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import longest
from jaxattn._numerics.checks import spoil
from jaxattn._numerics.linear import matmul

_PANEL, _MOST_CHECKED_IN_FULL = 64, 100
# By now a covariance may have been promoted from float32, so it is forgiven as much.
_COARSEST = float(np.finfo(np.float32).eps)


def allowance(variance: Any, eps: float = _COARSEST) -> Any:
    """Return what may be added to each variance to forgive the rounding in a covariance."""
    dust = 4 * (variance.shape[-1] + 4) * eps * variance.max(-1, keepdims=True)
    return eps**0.5 * variance + dust + np.finfo(variance.dtype).tiny


def is_plausible(covariance: Array) -> Array:
    """Check a small covariance in full, and a large one only pair by pair, in M^2 steps."""
    covariance = lax.stop_gradient(covariance)
    size, variance = len(covariance), jnp.diagonal(covariance)
    spread, dust = jnp.sqrt(variance + allowance(variance)), allowance(variance).min()
    scale = spread * spread[:, None]
    symmetric = jnp.abs(covariance - covariance.T) <= _COARSEST**0.5 * scale + dust
    plausible = (symmetric & (jnp.abs(covariance) <= scale)).all() & (variance >= 0).all()
    if size > _MOST_CHECKED_IN_FULL:
        return plausible

    def eliminate(k: Array, rest: Array) -> Array:
        return rest - rest[k] * rest[k][:, None] / jnp.where(rest[k, k] > 0, rest[k, k], jnp.nan)

    correlation = jnp.where(np.eye(size, dtype=bool), 1, covariance / scale)
    return plausible & ~jnp.isnan(lax.fori_loop(0, size, eliminate, correlation)[0, 0])


def refreshed(covariance: Array, root: Array) -> Array:
    """Return `root` if it belongs to the covariance, and otherwise factorise. NaN if indefinite."""
    size, eps = len(covariance), jnp.finfo(covariance.dtype).eps
    variance = jnp.diagonal(covariance)
    spread, rounding = jnp.sqrt(variance), 4 * (size + 4) * eps
    probe = np.cos(np.arange(size)).astype(root.dtype) / jnp.where(spread > 0, spread, jnp.inf)
    misfit = matmul(covariance, probe) - matmul(matmul(root, probe), root)
    fits = (jnp.abs((root**2).sum(0) - variance) <= rounding * variance) & (
        jnp.abs(misfit) <= rounding * size**0.5 * spread
    )
    # With a trip count of 0 or 1, this skips the work under `vmap` too, where `cond` would not.
    return lax.fori_loop(
        0,
        longest(~fits.all() & ~jnp.isnan(variance).any()).astype(jnp.int32),
        lambda _, old: jnp.where(fits.all(), old, _factorise(covariance)),
        root,
    )


def _factorise(covariance: Array) -> Array:
    """Cholesky's method with pivoting, a panel of rows at a time, as far as the numerical rank."""
    size, variance = len(covariance), jnp.diagonal(covariance)
    panels = -(-size // _PANEL)
    width, floor = -(-size // panels), 4 * jnp.finfo(covariance.dtype).eps * size**0.5 * variance

    def panel(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, rest, root = state

        def row(number: Array, inner: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, left = inner
            # The largest first, so that an alternative whose variance is dust is never a pivot.
            pivot = jnp.argmax(jnp.where(left > floor, left, -1))
            is_real = left[pivot] > floor[pivot]
            new = rest[pivot] - matmul(rows[:, pivot], rows)
            new = jnp.where(is_real, new * lax.rsqrt(left[pivot]), 0)
            bound = jnp.sqrt(jnp.maximum(left, 0) + floor)
            new = jnp.clip(new, -bound, bound)
            return rows.at[number].set(new), (left - new**2).at[pivot].set(0)

        start = jnp.zeros((width, size), rest.dtype), jnp.diagonal(rest)
        rows, _ = lax.fori_loop(0, width, row, start)
        root = lax.dynamic_update_slice_in_dim(root, rows, done * width, 0)
        return done + 1, rest - matmul(rows.T, rows), root

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < panels) & longest(jnp.diagonal(state[1]) > floor)

    start = jnp.int32(0), covariance, jnp.zeros((panels * width, size), covariance.dtype)
    _, rest, root = lax.while_loop(unfinished, panel, start)
    slack = jnp.sqrt(size * allowance(variance))
    return spoil(root[:size], ~(jnp.abs(rest) <= 4 * slack * slack[:, None]).all())


def measured(
    mean: Array, root: Array, alternative: Array, value: Array, noise: Array
) -> tuple[Array, Array]:
    """Update a mean and a root by Potter's rank-one formula."""
    own = root[:, alternative]
    shared, total = matmul(own, root), (own**2).sum() + noise
    total = jnp.where(total == 0, 1, total)
    kept = jnp.sqrt(noise / total)
    later = root - own[:, None] * (shared / (total * (1 + kept)))
    later = jnp.where(jnp.arange(mean.size) == alternative, own[:, None] * kept, later)
    # What a noiseless measurement settles must be exactly known, or rounding would pass for news.
    settled = (later**2).sum(0) < jnp.finfo(root.dtype).eps * (root**2).sum(0)
    later = jnp.where(settled & (noise == 0), 0, later)
    return mean + shared / total * (value - mean[alternative]), later
