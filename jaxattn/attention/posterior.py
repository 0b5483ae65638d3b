"""The posterior after a given amount of attention to each source.

Attributes theta are normal with covariance S, and the state is weights @ theta. Attention q to
a source of noise sigma adds q/sigma^2 to its attribute's precision, so at unit noise

    V(q) = a' (S^-1 + diag q)^-1 a.

S is never inverted, so it may be singular. All of these take leading batch axes.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics import batching, eager
from jaxattn._numerics.batch_last import chunk_size, over_batch
from jaxattn._numerics.checks import guard
from jaxattn._numerics.status import first_fault, raise_bad_input
from jaxattn.attention._prior import PRIOR_RANKS, Prior, arguments, check_prior
from jaxattn.attention.status import Status

_Quantity = Callable[..., Array]


@eager.jit(lambda _, *arrays: math.prod(each.size for each in arrays) <= batching.BRIEF)
def _compiled(quantity: _Quantity, *arrays: Array) -> tuple[Array, Array]:
    def answer(covariance: Array, weights: Array, noise: Array, *rest: Array) -> Array:
        return quantity(Prior.of(covariance, weights, noise), noise, *rest)

    def kernel(
        covariance: Array, weights: Array, noise: Array, attention: Array, *rest: Array
    ) -> tuple[Array, Array]:
        bad = ~((attention >= 0) & (attention < jnp.inf)).all(0)
        status = first_fault(check_prior(covariance, weights, noise), {Status.BAD_ATTENTION: bad})
        return guard(
            answer, status != Status.OK, covariance, weights, noise, attention, *rest
        ), status

    ranks = (*PRIOR_RANKS, *[1] * (len(arrays) - len(PRIOR_RANKS)))
    return over_batch(kernel, arrays, ranks, chunk_size(arrays[0].shape[-1]))


def _evaluate(quantity: _Quantity, covariance: ArrayLike, **by_source: ArrayLike) -> Array:
    result, status = _compiled(quantity, *arguments(covariance, by_source))
    raise_bad_input(Status, status)
    return result


def _variance(prior: Prior, _: Array, attention: Array) -> Array:
    variance = prior.posterior(attention)[0]
    return jnp.where(variance < 0, 0, variance)


def _marginal_values(prior: Prior, _: Array, attention: Array) -> Array:
    return -jax.grad(lambda attention: prior.posterior(attention)[0].sum())(attention)


def _hessian(prior: Prior, noise: Array, attention: Array) -> Array:
    def column(unit: Array) -> Array:
        direction = jnp.broadcast_to(unit[:, None], attention.shape)
        return -jax.jvp(
            functools.partial(_marginal_values, prior, noise), (attention,), (direction,)
        )[1]

    return jax.lax.map(column, jnp.eye(len(attention), dtype=attention.dtype))


def _covariance(prior: Prior, noise: Array, attention: Array) -> Array:
    covariance = prior.update(attention, prior.covariance) * noise * noise[:, None]
    return (covariance + covariance.swapaxes(0, 1)) / 2


def _mean(prior: Prior, noise: Array, attention: Array, mean: Array, signals: Array) -> Array:
    surprise = (signals - attention * mean) / noise
    return mean + noise * prior._replace(weights=surprise).posterior(attention)[1]


def _unused_weights(covariance: ArrayLike) -> Array:
    return jnp.zeros(jnp.shape(covariance)[-1:], bool)


def posterior_variance(
    covariance: ArrayLike, weights: ArrayLike, attention: ArrayLike, noise: ArrayLike = 1.0
) -> Array:
    """Return the posterior variance of the state, weights @ attributes."""
    return _evaluate(_variance, covariance, weights=weights, noise=noise, attention=attention)


def marginal_values(
    covariance: ArrayLike, weights: ArrayLike, attention: ArrayLike, noise: ArrayLike = 1.0
) -> Array:
    """Return how fast more attention to each source lowers the state's variance."""
    return _evaluate(
        _marginal_values, covariance, weights=weights, noise=noise, attention=attention
    )


def hessian(
    covariance: ArrayLike, weights: ArrayLike, attention: ArrayLike, noise: ArrayLike = 1.0
) -> Array:
    """Return the variance's Hessian: positive for substitutes, negative for complements."""
    return _evaluate(_hessian, covariance, weights=weights, noise=noise, attention=attention)


def posterior_covariance(
    covariance: ArrayLike, attention: ArrayLike, noise: ArrayLike = 1.0
) -> Array:
    """Return the posterior covariance of the attributes."""
    weights = _unused_weights(covariance)
    return _evaluate(_covariance, covariance, weights=weights, noise=noise, attention=attention)


def posterior_mean(
    covariance: ArrayLike,
    mean: ArrayLike,
    attention: ArrayLike,
    signals: ArrayLike,
    noise: ArrayLike = 1.0,
) -> Array:
    """Return the posterior mean of the attributes.

    `signals` are each source's total so far: attention*attribute, plus noise of variance
    attention*noise^2.
    """
    by_source = {"noise": noise, "attention": attention, "mean": mean, "signals": signals}
    return _evaluate(_mean, covariance, weights=_unused_weights(covariance), **by_source)
