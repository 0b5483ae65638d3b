"""The optimal attention for every budget, as a lasso path.

V(q) is the minimum over w of (a - w)'S(a - w) + sum(w^2/q). So the best q is |w|/lambda, where
w minimises (a - w)'S(a - w) + 2*lambda*|w|_1. As lambda falls, w is linear until a source joins
or leaves. Each such step is one sweep of a tableau that starts as S.

Tied sources step one at a time, lowest index first, in steps of no duration. That is Murty's
rule, which ends at the right set; admitting them all at once does not.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import longest
from jaxattn._numerics.batch_last import apply, diagonal, total
from jaxattn.attention._prior import Prior, rounding


class Steps(NamedTuple):
    """From each start, attention grows at its rates. Steps among ties are not `lasting`."""

    starts: Array
    rates: Array
    lasting: Array

    @property
    def takes_back(self) -> Array:
        """Whether some source loses attention, so that nobody can follow the path."""
        return ((self.rates.min(1) < 0) & self.lasting).any(0)


class _State(NamedTuple):
    tableau: Array
    signs: Array  # of w; 0 for a source that is not in use
    limit: Array  # as lambda goes to 0: w for a source in use, and otherwise its gain
    slope: Array  # minus the derivative of those in lambda
    price: Array  # lambda
    time: Array
    running: Array


def _sweep(tableau: Array, chosen: Array, active: Array, spread: Array) -> Array:
    """Bring the chosen source into use, or out of use if it is active. None need be chosen."""
    pivots, least = diagonal(tableau), jnp.finfo(spread.dtype).eps * spread**2
    pivots = jnp.where(active, pivots, jnp.maximum(pivots, least))
    pivot = jnp.where(chosen.any(0), total(jnp.where(chosen, pivots, 0)), 1)
    row = jnp.where(chosen, jnp.where(active, 1, -1), apply(tableau, chosen.astype(spread.dtype)))
    keep = 1 - chosen.astype(spread.dtype)
    return tableau * keep * keep[:, None] - row[:, None] * (row / pivot)


@jax.checkpoint
def _tableau(covariance: Array, active: Array, spread: Array) -> Array:
    """Make the tableau of the active sources afresh."""

    def admit(k: Array, tableau: Array) -> Array:
        chosen = active & (jnp.arange(len(active))[:, None] == k)
        return _sweep(tableau, chosen, jnp.array(False), spread)

    first = jnp.broadcast_to(covariance, (len(active), *active.shape))
    return lax.fori_loop(0, len(active), admit, first)


def _step(prior: Prior, spread: Array, state: _State) -> tuple[_State, Steps]:
    tableau, signs, limit, slope, price, time, running = state
    size, active, noise = len(signs), signs != 0, rounding(signs)
    pivots = diagonal(tableau)
    unresolved = noise * total(jnp.where(active, 0, spread * jnp.abs(prior.weights)))
    heading = jnp.sign(limit)
    joins = ~active & (jnp.abs(limit) > unresolved * spread) & (pivots > noise * spread**2)
    leaves = (signs * limit < 0) & (limit**2 > unresolved**2 * -pivots)
    pace = jnp.where(active, 0, 1) + heading * slope
    event = jnp.abs(limit) / jnp.where(pace > 0, pace, 1)
    due = jnp.where(joins | leaves, jnp.where(pace > 0, jnp.minimum(event, price), price), 0)

    tie = 1 - (1e-12 if signs.dtype == jnp.float64 else 4e-6)
    soonest, index = lax.stop_gradient(due).max(0), jnp.arange(size)[:, None]
    chosen = index == jnp.where(due >= tie * soonest, index, size).min(0)
    continues, lasting = running & (soonest > 0), running & (soonest < tie * price)
    next_price = jnp.where(continues, total(jnp.where(chosen, event, 0)), 1)

    shares = signs * jnp.where(active & (limit**2 > unresolved**2 * -pivots), limit, 0)
    weight = total(signs * limit)
    lasting &= active.any(0)
    duration = jnp.where(continues, weight * (1 / next_price - 1 / price), 0)
    # A step of no duration keeps its derivative: after a small change it would last.
    duration -= lax.stop_gradient(jnp.where(lasting, 0, duration))
    next_price += lax.stop_gradient(jnp.where(continues, soonest, 1) - next_price)
    rates = shares / jnp.where(weight == 0, 1, weight)

    chosen &= continues
    swept = _sweep(tableau, chosen, active, spread)
    signs = jnp.where(chosen, jnp.where(active, 0, heading), signs)
    # When a source leaves that others nearly repeat, its huge entries cancel to rounding error.
    stale = (chosen & (-pivots * spread**2 > jnp.finfo(signs.dtype).eps ** -0.4)).any(0)
    swept = lax.cond(
        longest(stale),
        lambda: jnp.where(stale, _tableau(prior.covariance, signs != 0, spread), swept),
        lambda: swept,
    )
    after = _State(
        swept, signs, *_lines(prior, swept, signs), next_price, time + duration, continues
    )
    return after, Steps(jnp.where(running, time, jnp.inf), jnp.where(running, rates, 0), lasting)


def _lines(prior: Prior, tableau: Array, signs: Array) -> tuple[Array, Array]:
    own = jnp.where(signs != 0, prior.weights, 0)
    return own + apply(tableau, prior.weights - own), -apply(tableau, signs)


def _begin(prior: Prior, valid: Array) -> tuple[functools.partial, _State]:
    zero = jnp.zeros_like(prior.weights)
    spread = lax.stop_gradient(prior).spread
    price = lax.stop_gradient(jnp.abs(prior.gain).max(0)) + jnp.finfo(zero.dtype).tiny ** 0.25
    state = _State(prior.covariance, zero, prior.gain, zero, price, zero[0], valid)
    return functools.partial(_step, prior, spread), state


def _verdict(prior: Prior, state: _State) -> tuple[Array, Array]:
    """Say whether steps ran out, and how far rounding has taken the tableau from the prior."""
    prior, state = lax.stop_gradient((prior, state))
    direction = jnp.where(state.signs != 0, state.slope, 0)
    residual = jnp.where(state.signs != 0, apply(prior.covariance, direction) - state.signs, 0)
    # A backward error: the path need only be exact for a prior within rounding of this one.
    sizes = jnp.abs(state.signs) * apply(jnp.abs(state.tableau), jnp.abs(state.signs))
    terms = prior.spread * total(prior.spread * sizes)
    return state.running, jnp.where(residual != 0, jnp.abs(residual) / terms, 0).max(0)


def scanned(prior: Prior, valid: Array, count: int) -> tuple[Steps, Array, Array]:
    """Take `count` steps, in a form that autodiff can follow. Return them, and their verdict."""
    step, state = _begin(prior, valid)
    state, steps = lax.scan(lambda state, _: step(state), state, length=count)
    return steps, *_verdict(prior, state)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def follow(prior: Prior, valid: Array, count: int) -> tuple[Steps, Array, Array]:
    """Like `scanned`, but stop as soon as every path has ended."""
    step, state = _begin(prior, valid)

    def advance(carry: tuple[_State, Steps, int]) -> tuple[_State, Steps, int]:
        state, steps, number = carry
        state, latest = step(state)
        steps = jax.tree.map(
            lambda old, new: lax.dynamic_update_index_in_dim(old, new, number, 0), steps, latest
        )
        return state, steps, number + 1

    shape, dtype = (count, *valid.shape), prior.gain.dtype
    blank = Steps(
        jnp.full(shape, jnp.inf, dtype),
        jnp.zeros((count, *prior.gain.shape), dtype),
        jnp.zeros(shape, bool),
    )
    state, steps, _ = lax.while_loop(
        lambda carry: carry[0].running.any() & (carry[2] < count), advance, (state, blank, 0)
    )
    return steps, *_verdict(prior, state)


@follow.defjvp
def _follow_jvp(count: int, primals: tuple, tangents: tuple) -> tuple:
    changes = jax.jvp(lambda prior: scanned(prior, primals[1], count), primals[:1], tangents[:1])[1]
    # Under vmap, the scan's own values would have their batch axis in another place.
    return follow(*primals, count), changes
