"""Competing providers: each source chooses its noise level, to win a reader's attention.

Provider i's payoff is the integral of exp(-r_i t) times its share of attention, under the
reader's uniformly optimal strategy. Where the reader has none, payoffs are NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.batch_last import chunk_size, diagonal, over_batch
from jaxattn._numerics.checks import as_cause, guard, shield, spoil
from jaxattn._numerics.status import Solved, first_fault, raise_bad_input
from jaxattn.attention import _homotopy
from jaxattn.attention._prior import PRIOR_RANKS, Prior, arguments, check_prior, one_prior
from jaxattn.attention.exact import path_status
from jaxattn.attention.status import Status

__all__ = ["Equilibrium", "best_response", "equilibrium", "payoffs"]

MOST_PROVIDERS = 24
# Deviations are sought on a grid of log noise about a provider's natural scale, then refined.
_DEVIATIONS = np.linspace(-7, 7, 113)
_MOST_ROUNDS, _DAMPING = 150, 0.6


class Equilibrium(Solved):
    """Noise levels from which no provider gains by deviating.

    Attributes:
        noise, payoffs: Each provider's noise level, and its discounted attention.
        deviation_gain: The most that each gains by a deviation, as a share of 1/discount_rate.
        status: A value of `Status`. Unless it is OK, noise and payoffs are NaN.
    """

    noise: Array
    payoffs: Array
    deviation_gain: Array
    status: Array


def _check(covariance: Array, weights: Array, noise: Array, rates: Array) -> Array:
    bad = ~((rates > 0) & (rates < jnp.inf)).all(0)
    return first_fault(check_prior(covariance, weights, noise), {Status.BAD_DISCOUNT_RATE: bad})


def _payoffs(covariance: Array, weights: Array, noise: Array, rates: Array) -> Array:
    """Return payoffs, with the batch last. Steps of no length count, for their derivatives."""
    prior, valid = Prior.of(covariance, weights, noise), jnp.isfinite(noise).all(0)
    steps, unfinished, drift = _homotopy.scanned(prior, valid, 2 * len(weights) + 4)
    begun = jnp.isfinite(steps.starts)[:, None]
    discount = jnp.where(begun, jnp.exp(-rates * jnp.where(begun, steps.starts[:, None], 0)), 0)
    payoffs = -(steps.rates * jnp.diff(discount, axis=0, append=0)).sum(0) / rates
    failed = path_status(jnp.int8(0), unfinished, drift) != Status.OK
    return spoil(payoffs, steps.takes_back | failed, (covariance, weights, noise, rates))


@jax.jit
def _checked_payoffs(*arrays: Array) -> tuple[Array, Array]:
    def kernel(*game: Array) -> tuple[Array, Array]:
        status = _check(*game)
        return guard(_payoffs, status != Status.OK, *game), status

    return over_batch(kernel, arrays, (*PRIOR_RANKS, 1), chunk_size(arrays[0].shape[-1]))


def payoffs(
    covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike, discount_rate: ArrayLike
) -> Array:
    """Return each provider's discounted attention. Arguments may have leading batch axes."""
    by_source = {"weights": weights, "noise": noise, "discount_rate": discount_rate}
    result, status = _checked_payoffs(*arguments(covariance, by_source))
    raise_bad_input(Status, status)
    return result


class _Game(NamedTuple):
    """One game, with a batch axis of length 1. Strategies are log noise levels."""

    covariance: Array
    weights: Array
    rates: Array

    @property
    def natural(self) -> Array:
        return jnp.log(diagonal(self.covariance) / self.rates)[:, 0] / 2

    def deviating(self, others: Array, own: Array) -> Array:
        """Return provider i's payoff, as a share of 1/r, if it alone moves to own[i, j]."""
        size, count = own.shape
        mover = jnp.eye(size, dtype=bool)[..., None]
        noise = jnp.exp(jnp.where(mover, own, others[:, None, None])).reshape(size, -1)
        shares = (_payoffs(self.covariance, self.weights, noise, self.rates) * self.rates).reshape(
            size, size, count
        )
        return jnp.where(mover, shares, 0).sum(0)

    def incentives(self, others: Array, own: Array) -> Array:
        """Return the slope of each provider's payoff in its own strategy."""
        return jax.jvp(
            lambda own: self.deviating(others, own[:, None])[:, 0], (own,), (jnp.ones_like(own),)
        )[1]

    def respond(self, others: Array) -> tuple[Array, Array, Array]:
        """Return best responses, whether each is inside the grid, and whether all are defined."""
        grid = self.natural[:, None] + _DEVIATIONS.astype(others.dtype)
        values = self.deviating(others, grid)
        best = jnp.argmax(jnp.nan_to_num(values, nan=-1), axis=1)
        centre, width = grid[jnp.arange(best.size), best], float(_DEVIATIONS[1] - _DEVIATIONS[0])

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            rising = self.incentives(others, middle) > 0
            return jnp.where(rising, middle, bracket[0]), jnp.where(rising, bracket[1], middle)

        low, _ = lax.fori_loop(
            0, jnp.finfo(grid.dtype).nmant - 6, halve, (centre - width, centre + width)
        )
        return low, (best > 0) & (best < _DEVIATIONS.size - 1), jnp.isfinite(values).all(1)


def _game(covariance: Array, weights: Array, noise: Array, rates: Array) -> tuple[_Game, Array]:
    game = _Game(covariance[..., None], weights[:, None], rates[:, None])
    return game, _check(game.covariance, game.weights, noise[:, None], game.rates)[0]


def _one_game(covariance: ArrayLike, function: str, **by_source: ArrayLike) -> list[Array]:
    arrays = one_prior(function, covariance, **by_source)
    if not 2 <= arrays[1].size <= MOST_PROVIDERS:
        raise ValueError(
            f"covariance must have 2 to {MOST_PROVIDERS} providers, but has {arrays[1].size}"
        )
    return arrays


def _as_root(incentives: Callable[[Array], Array], strategies: Array) -> Array:
    """Give strategies the derivatives of the point where all incentives vanish."""

    def solve(linear: Callable[[Array], Array], change: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(strategies), change)

    return lax.custom_root(incentives, strategies, lambda _, root: root, solve)


@jax.jit
def _best_response(
    covariance: Array, weights: Array, noise: Array, rates: Array
) -> tuple[Array, Array]:
    game, status = _game(covariance, weights, noise, rates)
    own, inside, defined = lax.stop_gradient(game).respond(lax.stop_gradient(jnp.log(noise)))
    failed = ~(inside & defined) | (status != Status.OK)
    resting = lax.stop_gradient(game).natural
    safe_game, safe_noise = shield((game, noise), failed.all())

    def incentives(own: Array) -> Array:
        # Leave out a provider with no best response, so that the others keep their derivatives.
        slopes = safe_game.incentives(jnp.log(safe_noise), jnp.where(failed, resting, own))
        return jnp.where(failed, own, slopes)

    own = jnp.exp(_as_root(incentives, own))
    return spoil(own, failed, as_cause((game, noise))), status


def best_response(
    covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike, discount_rate: ArrayLike
) -> Array:
    """Return each provider's best noise level if the others keep theirs; NaN if it has none."""
    arrays = _one_game(
        covariance, "best_response", weights=weights, noise=noise, discount_rate=discount_rate
    )
    result, status = _best_response(*arrays)
    raise_bad_input(Status, status)
    return result


@jax.jit
def _equilibrium(covariance: Array, weights: Array, rates: Array) -> Equilibrium:
    game, status = _game(covariance, weights, jnp.ones_like(rates), rates)
    fixed, eps = lax.stop_gradient(game), float(jnp.finfo(rates.dtype).eps)

    def play(state: tuple) -> tuple:
        strategies, responses, *_, rounds = state
        strategies += _DAMPING * (responses - strategies)
        return strategies, *fixed.respond(strategies), rounds + 1

    def unsettled(state: tuple) -> Array:
        strategies, responses, *_, rounds = state
        return (rounds == 0) | (jnp.abs(responses - strategies).max() > eps**0.7) & (
            rounds < _MOST_ROUNDS
        )

    unknown = jnp.zeros(rates.shape, bool)
    state = (fixed.natural, fixed.natural, unknown, unknown, 0)
    strategies, responses, inside, defined, _ = lax.while_loop(unsettled, play, state)
    staying, leaving = fixed.deviating(strategies, jnp.stack([strategies, responses], axis=1)).T
    gain = jnp.maximum(leaving - staying, 0)
    settled = inside & (jnp.abs(responses - strategies) < eps**0.5) & (gain < eps**0.6)
    status = first_fault(
        status, {Status.UNFOLLOWABLE: ~defined.all(), Status.NO_EQUILIBRIUM: ~settled.all()}
    )

    def outcome(game: _Game) -> tuple[Array, Array]:
        noise = jnp.exp(_as_root(lambda x: game.incentives(x, x), strategies))
        return noise, _payoffs(game.covariance, game.weights, noise[:, None], game.rates)[:, 0]

    return Equilibrium(*guard(outcome, status != Status.OK, game), gain, status)


def equilibrium(covariance: ArrayLike, weights: ArrayLike, discount_rate: ArrayLike) -> Equilibrium:
    """Seek a pure equilibrium by damped best responses, and check it against every deviation.

    The discount rate is one number, or one for each provider. The noise levels are differentiable.
    """
    result = _equilibrium(
        *_one_game(covariance, "equilibrium", weights=weights, discount_rate=discount_rate)
    )
    raise_bad_input(Status, result.status)
    return result
