"""Small linear algebra in plain `jnp`: batched LAPACK calls can deadlock on jax 0.10."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_MOST_SWEEPS = 200


def matmul(left: ArrayLike, right: ArrayLike) -> Array:
    """Multiply at full precision; by default a GPU rounds float32 products to TF32."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _sweep_to_fixed_point(kernel: Array, source: Array) -> Array:
    negligible = jnp.abs(source).max() * (1e-13 if source.dtype == jnp.float64 else 1e-8)

    def unfinished(state: tuple[Array, Array, int]) -> Array:
        _, term, sweeps = state
        size = jnp.abs(term).max()
        return (size > negligible) & (size < 1e22 * negligible) & (sweeps < _MOST_SWEEPS)

    def sweep(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        total, term, sweeps = state
        term = matmul(kernel, term)
        return total + term, term, sweeps + 1

    return lax.while_loop(unfinished, sweep, (source, source, 0))[0]


def solve_volterra(
    operator: Callable[[Array], Array], matrix: Array, source: Array
) -> tuple[Array, Array]:
    """Solve x = source + operator(x) by its Neumann series, and give the size of the next term.

    `matrix` is the same operator written out. It is nearly triangular, so the series ends within
    a few dozen terms. Derivatives of every order come from `operator`, not from the loop.
    """
    solution = lax.custom_linear_solve(
        lambda x: x - operator(x),
        source,
        solve=lambda _, rhs: _sweep_to_fixed_point(matrix, rhs),
        transpose_solve=lambda _, rhs: _sweep_to_fixed_point(matrix.T, rhs),
    )
    # As an auxiliary output of the solve, that term would be batched under `jacfwd`.
    kernel, given, x = lax.stop_gradient((matrix, source, solution))
    rounding = 16 * jnp.finfo(x.dtype).eps * (jnp.abs(given) + matmul(jnp.abs(kernel), jnp.abs(x)))
    return solution, jnp.maximum(jnp.abs(given + matmul(kernel, x) - x) - rounding, 0)


@jax.custom_jvp
def invert(matrices: Array) -> Array:
    """Invert a stack of matrices that need no pivoting, by Gauss-Jordan elimination."""
    index = jnp.arange(matrices.shape[-1])

    def eliminate(k: Array, work: Array) -> Array:
        column = work[..., :, k, None]
        row = jnp.where(index == k, 1, work[..., k, None, :]) / column[..., k, None, :]
        others = jnp.where(index == k, 0, work) - column * row
        return jnp.where(index[:, None] == k, row, others)

    return lax.fori_loop(0, index.size, eliminate, matrices)


@invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)
