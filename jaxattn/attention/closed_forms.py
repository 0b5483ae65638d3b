"""The sufficient conditions of Liang, Mu and Syrgkanis, and their solution for two sources.

`path(...).monotone` is the exact test. These take leading batch axes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics import eager
from jaxattn._numerics.checks import Requirement, enforce, shield, spoil
from jaxattn.attention._prior import arguments
from jaxattn.attention.posterior import posterior_variance


class TwoStages(NamedTuple):
    """All attention goes to source `first` until `switch_time`, and is then split as `shares`."""

    first: Array
    switch_time: Array
    shares: Array


def _at_unit_noise(
    covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike
) -> tuple[Array, Array, Array]:
    """Also return whether the prior is valid. A negative weight's attribute changes sign."""
    matrix, vector, scale = arguments(covariance, {"weights": weights, "noise": noise})
    valid = jnp.isfinite(posterior_variance(matrix, vector, jnp.zeros_like(vector), scale))
    scale = jnp.where(vector < 0, -scale, scale)
    return (
        matrix / (scale[..., None] * scale[..., None, :]),
        vector * scale,
        valid & (vector != 0).all(-1),
    )


def dominance_condition(covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike = 1.0) -> Array:
    """Check a sufficient condition for one plan to be best at every stopping time.

    With K sources whose covariance at unit noise is S, it is that |S_ij| <= S_ii/(2K - 3) for all
    i != j, and that no weight is zero.
    """
    matrix, _, valid = _at_unit_noise(covariance, weights, noise)
    size = matrix.shape[-1]
    small = (2 * size - 3) * jnp.abs(matrix) <= jnp.diagonal(matrix, axis1=-2, axis2=-1)[..., None]
    return valid & (small | jnp.eye(size, dtype=bool)).all((-2, -1))


def _two(
    covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    matrix, vector, valid = _at_unit_noise(covariance, weights, noise)
    if matrix.shape[-1] != 2:
        raise ValueError(f"covariance must have 2 sources here, but has {matrix.shape[-1]}")
    gain = (matrix * vector[..., None, :]).sum(-1)
    return matrix, vector, gain, valid & (gain.sum(-1) >= 0)


def two_source_condition(
    covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike = 1.0
) -> Array:
    """Check a sufficient condition for one plan for two sources to be best at every stopping time.

    At unit noise and with positive weights, it is that the attributes' covariances with the state
    sum to 0 or more. No weight may be zero.
    """
    return _two(covariance, weights, noise)[-1]


def two_sources(covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike = 1.0) -> TwoStages:
    """Return the optimal strategy for two sources, which must meet `two_source_condition`."""
    given = arguments(covariance, {"weights": weights, "noise": noise})
    matrix, vector, scale = given
    posterior_variance(matrix, vector, np.zeros(vector.shape, vector.dtype), scale)  # checks them
    stages, holds = _two_stages(given)
    enforce([Requirement("two_source_condition", holds, holds, "true (or use attention.path)")])
    return stages


@eager.jit()
def _two_stages(given: list[Array]) -> tuple[TwoStages, Array]:
    holds = two_source_condition(*given)
    failed = ~holds[..., None]
    matrix, vector, gain, _ = _two(shield(given[0], failed[..., None]), *shield(given[1:], failed))
    lead = gain[..., 0] - gain[..., 1]
    determinant = matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    divisor = jnp.where(lead >= 0, vector[..., 1], vector[..., 0]) * jnp.maximum(determinant, 0)
    switch_time = jnp.abs(lead) / jnp.where((lead == 0) & (divisor == 0), 1, divisor)
    shares = vector / vector.sum(-1, keepdims=True)
    cause = (given[0].sum(-1) + given[1] + given[2]).sum(-1)
    stages = TwoStages(
        (lead < 0).astype(jnp.int32),
        spoil(switch_time, ~holds, cause),
        spoil(shares, failed, cause[..., None]),
    )
    return stages, holds
