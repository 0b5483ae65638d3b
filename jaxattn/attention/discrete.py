"""The discrete-time analogue: each period buys one whole observation of one source.

An observation is attribute + noise*N(0, 1), which is one unit of attention.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.checks import guard, whole_number
from jaxattn._numerics.linear import matmul
from jaxattn.attention._prior import one_prior
from jaxattn.attention.posterior import posterior_variance

MOST_OBSERVATIONS = 10**7
# Allocations times the square of the number of sources.
_MOST_SEARCH = 10**8


class Observations(NamedTuple):
    """The source observed in each period, and the state's variance after it."""

    sources: Array
    variances: Array


class Allocation(NamedTuple):
    """The number of observations of each source, and the state's variance after all of them."""

    counts: Array
    variance: Array


@functools.partial(jax.jit, static_argnums=0)
def _greedy(observations: int, covariance: Array, weights: Array, noise: Array) -> Observations:
    def observe(covariance: Array, _: None) -> tuple[Array, Observations]:
        total = jnp.diag(covariance) + noise**2
        fall = matmul(covariance, weights) ** 2 / total
        source = jnp.argmax(fall >= fall.max() * (1 - 64 * jnp.finfo(fall.dtype).eps))
        covariance -= jnp.outer(covariance[source], covariance[source]) / total[source]
        return covariance, Observations(source, matmul(weights, matmul(covariance, weights)))

    return lax.scan(observe, covariance, length=observations)[1]


def myopic_sequence(
    covariance: ArrayLike, weights: ArrayLike, observations: int, noise: ArrayLike = 1.0
) -> Observations:
    """In each period, observe the source that lowers the variance most; the first, in a tie."""
    observations = whole_number("observations", observations, MOST_OBSERVATIONS, least=0)
    matrix, vector, scale = one_prior("myopic_sequence", covariance, weights=weights, noise=noise)
    failed = jnp.isnan(posterior_variance(matrix, vector, jnp.zeros_like(vector), scale))
    greedy = functools.partial(_greedy, observations)
    sources, variances = guard(greedy, failed, matrix, vector, scale)
    return Observations(jnp.where(failed, -1, sources), variances)


def best_allocation(
    covariance: ArrayLike, weights: ArrayLike, observations: int, noise: ArrayLike = 1.0
) -> Allocation:
    """Find the best split of whole observations, by trying every one."""
    observations = whole_number("observations", observations, MOST_OBSERVATIONS, least=0)
    matrix, vector, scale = one_prior("best_allocation", covariance, weights=weights, noise=noise)
    size = vector.size
    count = math.comb(observations + size - 1, size - 1)
    if count * size**2 > _MOST_SEARCH:
        raise ValueError(
            f"{observations} observations of {size} sources can be split in too many ways; the "
            f"limit is {_MOST_SEARCH // size**2:,}. Use myopic_sequence, or solve for a bound."
        )
    dividers = itertools.combinations(range(observations + size - 1), size - 1)
    places = np.fromiter(itertools.chain.from_iterable(dividers), np.int32).reshape(count, size - 1)
    counts = np.diff(places, axis=1, prepend=-1, append=observations + size - 1) - 1
    variances = posterior_variance(matrix, vector, counts, scale)
    best = jnp.argmin(variances)
    return Allocation(
        jnp.where(jnp.isnan(variances[best]), -1, jnp.asarray(counts)[best]), variances[best]
    )
