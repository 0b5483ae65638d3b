"""The standard normal distribution, and Gauss-Legendre quadrature."""

import math
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def normal_density(z: Array) -> Array:
    """Return the density. Far out, its derivatives are 0 rather than NaN."""
    z = jnp.clip(z, -40, 40)
    return jnp.exp(-z * z / 2 - LOG_ROOT_TWO_PI)


def normal_tail(z: Array) -> Array:
    """Return P(Z > z)."""
    return lax.erfc(z * math.sqrt(0.5)) / 2


def normal_quantile(level: float) -> float:
    """Return how many standard errors a two-sided interval reaches."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def unit_quadrature(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights for the interval from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2
