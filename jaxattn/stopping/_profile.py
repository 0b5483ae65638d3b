"""The premium of continuing over stopping, from a difference of 0 out to the boundary.

A profile is a polynomial in |difference|/boundary, held by its values at Chebyshev points.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.linear import matmul


@functools.cache
def points(count: int) -> np.ndarray:
    """Return the points, from 0 to 1."""
    return np.sin(np.linspace(0, np.pi / 2, count)) ** 2


def _weights(count: int) -> np.ndarray:
    return np.r_[0.5, np.ones(count - 2), 0.5] * (-1.0) ** np.arange(count)


@functools.cache
def derivative(count: int) -> np.ndarray:
    """Return the matrix that differentiates a profile."""
    x, weights = points(count), _weights(count)
    matrix = np.outer(1 / weights, weights) / (x[:, None] - x + np.eye(count))
    return matrix - np.diag(matrix.sum(1))


def _cardinal(count: int, share: Array) -> Array:
    """Return the weight of each point's value, by the barycentric formula."""
    apart = share[..., None] - points(count).astype(share.dtype)
    terms = _weights(count).astype(share.dtype) / jnp.where(apart == 0, 1e-20, apart)
    return terms / terms.sum(-1, keepdims=True)


_interpolation = jax.custom_jvp(_cardinal, nondiff_argnums=(0,))


@_interpolation.defjvp
def _interpolation_jvp(
    count: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # The formula's own derivative is 0/0 at a point.
    weights = _interpolation(count, *primals)
    slopes = matmul(weights, derivative(count).astype(weights.dtype))
    return weights, slopes * tangents[0][..., None]


def evaluate(values: Array, share: Array) -> Array:
    """Evaluate profiles, whose values are on the last axis. Beyond the boundary they are 0."""
    weights = _interpolation(values.shape[-1], jnp.where(share < 1, share, 1))
    return jnp.where(share < 1, (weights * values).sum(-1), 0)
