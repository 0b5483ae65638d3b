"""The exact optimum on one face of the feasible set, and the derivatives that it implies.

At an optimum the free sources share one marginal value, lambda^2. So their covariances with
the state are +-lambda, which is a linear system in w = attention * covariance with the state.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.batch_last import apply, diagonal, eliminate, plus_diagonal, total
from jaxattn._numerics.checks import guard
from jaxattn.attention._prior import Prior, rounding

Pair = tuple[Array, Array]


def face_optimum(
    prior: Prior, free: Array, signs: Array, held: Array, budget: Array
) -> tuple[Array, Array]:
    """Return lambda times the free sources' attention, and lambda. The others stay at `held`."""
    signs, covariance = jnp.where(free, signs, 0), prior.covariance
    matrix = plus_diagonal(covariance * jnp.where(free, 1, held), jnp.where(free, 0, 1))
    right = jnp.stack([apply(covariance, jnp.where(free, 0, prior.weights)), signs], axis=1)
    least = jnp.where(free, rounding(held) * diagonal(covariance), 0.5) + jnp.finfo(held.dtype).tiny
    solved = eliminate(matrix, right, lax.stop_gradient(least))[0]
    level, slope = signs * (prior.weights + solved[:, 0]), signs * solved[:, 1]
    span = budget - total(jnp.where(free, 0, held)) + total(slope)
    price = total(level) / jnp.where(span == 0, 1, span)
    return level - price * slope, price


def differentiable(attention: Array, variance: Array, failed: Array, *problem: Array) -> Pair:
    """Give an optimum its derivatives in the covariance, weights, noise, budget and two limits."""

    def attach(covariance: Array, weights: Array, noise: Array, *limits: Array) -> Pair:
        prior = Prior.of(covariance, weights, noise)
        optimum = _as_optimum(attention, prior, *limits)
        return optimum, _as_variance(jnp.maximum(variance, 0), optimum, prior, *limits)

    return guard(attach, failed, *problem)


def _face(attention: Array, prior: Prior, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Say which sources are free, which are at their lower limits, and the signs of their gains."""
    gain = prior.posterior(attention)[1]
    has_room, is_low = attention < upper, attention <= lower
    # With every source on a limit, as at a zero budget, more budget goes to the best with room.
    best = jnp.argmax(jnp.where(has_room, jnp.abs(gain), -1), axis=0)
    free = has_room & ~is_low
    free |= ~free.any(0) & (jnp.arange(len(gain))[:, None] == best)
    return free, is_low, jnp.where(gain < 0, -1, 1).astype(gain.dtype)


@jax.custom_jvp
def _as_optimum(attention: Array, prior: Prior, budget: Array, lower: Array, upper: Array) -> Array:
    """Return `attention`, which is optimal, with the derivatives of the optimum."""
    return attention


@_as_optimum.defjvp
def _as_optimum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    attention, prior, _, lower, upper = lax.stop_gradient(primals)
    free, is_low, signs = _face(attention, prior, lower, upper)

    def optimum(prior: Prior, budget: Array, lower: Array, upper: Array) -> Array:
        held = jnp.where(free, 0, jnp.where(is_low, lower, upper))
        scaled, price = face_optimum(prior, free, signs, held, budget)
        # If no free source is worth anything, any split is optimal; take an even one.
        even = (budget - total(held)) / free.sum(0)
        return jnp.where(
            free, jnp.where(price > 0, scaled / jnp.where(price > 0, price, 1), even), held
        )

    return _as_optimum(*primals), jax.jvp(optimum, primals[1:], tangents[1:])[1]


@jax.custom_jvp
def _as_variance(variance: Array, attention: Array, prior: Prior, *limits: Array) -> Array:
    """Return the variance at an optimum, with its derivatives."""
    return variance


@_as_variance.defjvp
def _as_variance_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By the envelope theorem it does not matter how the free sources share a change. Their true
    # shares may be huge, and would only magnify rounding.
    _, attention, prior, _, lower, upper = primals
    _, _, prior_change, budget_change, lower_change, upper_change = tangents
    free, is_low, _ = _face(*lax.stop_gradient((attention, prior, lower, upper)))
    held = jnp.where(free, 0, jnp.where(is_low, lower_change, upper_change))
    moved = jnp.where(free, (budget_change - total(held)) / free.sum(0, dtype=held.dtype), held)
    change = jax.jvp(Prior.posterior, (prior, attention), (prior_change, moved))[1][0]
    return _as_variance(*primals), change
