"""The exact optimum on one face of the feasible set, and the derivatives that it implies.

At an optimum the free sources share one marginal value, lambda^2. So their covariances with
the state are +-lambda, which is a linear system in w = attention * covariance with the state.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.batch_last import apply, diagonal, eliminate, plus_diagonal, total
from jaxattn.attention._prior import Prior, rounding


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


@jax.custom_jvp
def as_optimum(attention: Array, prior: Prior, budget: Array, lower: Array, upper: Array) -> Array:
    """Return `attention`, which is optimal, with the derivatives of the optimum."""
    return attention


@as_optimum.defjvp
def _as_optimum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    attention, prior, _, lower, upper = lax.stop_gradient(primals)
    gain = prior.posterior(attention)[1]
    has_room, is_low = attention < upper, attention <= lower
    # With every source on a limit, as at a zero budget, more budget goes to the best with room.
    best = jnp.argmax(jnp.where(has_room, jnp.abs(gain), -1), axis=0)
    free = has_room & ~is_low
    free |= ~free.any(0) & (jnp.arange(len(gain))[:, None] == best)
    signs = jnp.where(gain < 0, -1, 1).astype(gain.dtype)

    def optimum(prior: Prior, budget: Array, lower: Array, upper: Array) -> Array:
        held = jnp.where(free, 0, jnp.where(is_low, lower, upper))
        scaled, price = face_optimum(prior, free, signs, held, budget)
        # If no free source is worth anything, any split is optimal; take an even one.
        even = (budget - total(held)) / free.sum(0)
        return jnp.where(
            free, jnp.where(price > 0, scaled / jnp.where(price > 0, price, 1), even), held
        )

    return as_optimum(*primals), jax.jvp(optimum, primals[1:], tangents[1:])[1]


@jax.custom_jvp
def as_variance(variance: Array, prior: Prior, attention: Array) -> Array:
    """Return a variance already computed, with its derivatives."""
    return variance


@as_variance.defjvp
def _as_variance_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return as_variance(*primals), jax.jvp(Prior.posterior, primals[1:], tangents[1:])[1][0]
