"""The knowledge gradient: the expected rise in the best mean from measuring an alternative.

It underflows long before its ranking stops mattering, so it is computed in logs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import cast, common_dtype
from jaxattn._numerics.checks import Requirement, enforce, guard, on_host, whole_number
from jaxattn.learning import _envelope, _root
from jaxattn.learning._arguments import a_discount, checked, elementwise
from jaxattn.learning._loops import for_each
from jaxattn.learning._normal import distance, log_gain
from jaxattn.learning.beliefs import Belief, Beta, Independent
from jaxattn.learning.correlated import Correlated

_MOST_REPEATS = 10_000


def _best_other(mean: Array) -> Array:
    """For each alternative, return the largest mean among the rest, of which there must be some."""
    leads = jnp.arange(mean.size) == jnp.argmax(mean)
    return jnp.where(leads, jnp.where(leads, -jnp.inf, mean).max(), mean.max())


def _deviations(variance: Array, noise: Array) -> tuple[Array, Array]:
    """Return the deviation of each measurement, or 1 where it can teach nothing; and where not."""
    teaches = variance >= jnp.finfo(variance.dtype).tiny
    return jnp.sqrt(jnp.where(teaches, variance + noise, 1)), teaches


def _independent(noise: Array, mean: Array, variance: Array) -> Array:
    deviation, _ = _deviations(variance, noise)
    gap = distance(mean, _best_other(mean)) * deviation
    return log_gain(gap[None], variance[None]) - jnp.log(deviation)


def _correlated(noise: Array, mean: Array, covariance: Array) -> Array:
    size, order = mean.size, jnp.argsort(-mean)
    gaps = mean[order[0]] - mean[order]
    deviation, teaches = _deviations(jnp.diagonal(covariance), noise)
    blocks = -(-size // batching.envelopes_at_once(size))
    width = -(-size // blocks)

    def block(first: Array) -> Array:
        slopes = lax.dynamic_slice_in_dim(covariance, first, width, 1)[order]
        return _envelope.log_rise(gaps, slopes, lax.dynamic_slice_in_dim(deviation, first, width))

    if blocks == 1:
        logs = _envelope.log_rise(gaps, covariance[order], deviation)
    else:
        # The last block is slid back to fit, and so repeats a few of the one before.
        parts = lax.map(block, jnp.minimum(jnp.arange(blocks) * width, size - width))
        logs = jnp.concatenate([parts[:-1].ravel(), parts[-1, blocks * width - size :]])
    return jnp.where(teaches, logs, -jnp.inf)


def _beta(repeats: int, _: Array, a: Array, b: Array) -> Array:
    mean, wins = a / (a + b), jnp.arange(repeats + 1, dtype=a.dtype)
    other, a, b, k = _best_other(mean)[:, None], a[:, None], b[:, None], wins[:-1]
    # The beta-binomial chances, from the ratios of neighbours.
    ratios = jnp.log((repeats - k) / (k + 1) * (a + k) / (b + (repeats - k - 1)))
    chances = jax.nn.log_softmax(jnp.cumsum(jnp.pad(ratios, ((0, 0), (1, 0))), 1))
    later = (a + wins) / (a + b + repeats)
    gain = jnp.where(mean[:, None] > other, other - later, later - other)
    # Fractions that are equal may round apart.
    counts = gain > 2 * jnp.finfo(a.dtype).eps * other
    terms = jnp.where(counts, chances + jnp.log(jnp.where(counts, gain, 1)), -jnp.inf)
    some = counts.any(1)
    return jnp.where(some, jax.nn.logsumexp(jnp.where(some[:, None], terms, 0), 1), -jnp.inf)


def _no_rival(_: Array, first: Array, second: Array) -> Array:
    return jnp.full_like(first, -jnp.inf)


def _is_valid(belief: Belief, noise: Array, first: Array, second: Array) -> Array:
    valid = jnp.isfinite(first).all() & ~jnp.isnan(noise).any()
    if isinstance(belief, Correlated):
        return valid & (belief.is_trusted or _root.is_plausible(second))
    return valid & ((first > 0) & (second > 0) if isinstance(belief, Beta) else second >= 0).all()


@functools.partial(jax.jit, static_argnums=2)
def _log_gradient(belief: Belief, noise: Array, repeats: int) -> Array:
    belief, noise = cast((belief, noise), common_dtype((belief, noise)))
    kernel: Callable[..., Array] = _independent
    if belief.size == 1:
        kernel = _no_rival
    elif isinstance(belief, Correlated):
        kernel = _correlated
    elif isinstance(belief, Beta):
        kernel = functools.partial(_beta, repeats)

    def one(*arrays: Array) -> Array:
        return guard(kernel, ~_is_valid(belief, *arrays), *arrays)

    fields = jax.tree.leaves(belief)[:2]
    noise = noise / repeats if belief.is_normal else noise
    return for_each(one, (noise, *fields), (1, *belief.ranks[:2]), belief.size ** belief.ranks[1])


def log_knowledge_gradient(
    belief: Belief, noise_variance: ArrayLike | None = None, *, repeats: int = 1
) -> Array:
    """Return the log of each alternative's knowledge gradient: -inf where it is exactly 0.

    Args:
        belief: `Independent`, `Correlated` or `Beta`, with any batch axes.
        noise_variance: For normal beliefs: one number, or one for each alternative.
        repeats: Value this many measurements of the alternative together.
    """
    if not isinstance(belief, Independent | Correlated | Beta):
        raise ValueError(
            f"belief must be Independent, Correlated or Beta, but is {type(belief).__name__}"
        )
    repeats = whole_number("repeats", repeats, _MOST_REPEATS)
    return _log_gradient(belief, belief.noise(noise_variance), repeats)


def knowledge_gradient(
    belief: Belief, noise_variance: ArrayLike | None = None, *, repeats: int = 1
) -> Array:
    """Return each alternative's knowledge gradient. To rank them, use the logs."""
    return elementwise(jnp.exp, log_knowledge_gradient(belief, noise_variance, repeats=repeats))


def discounted_count(remaining: Array, discount: Array) -> Array:
    """Return discount + discount^2 + ..., to `remaining` terms."""
    endless = remaining == jnp.inf
    count, rate = jnp.where(endless, 0, remaining), -jnp.log(discount)

    def mean_weight(x: Array) -> Array:
        small = x < 1e-5
        return jnp.where(small, 1 - x / 2 + x * x / 6, -jnp.expm1(-x) / jnp.where(small, 1, x))

    limited = count * mean_weight(count * rate) / mean_weight(rate)
    return discount * jnp.where(endless, 1 / jnp.where(endless, 1 - discount, 1), limited)


def online_knowledge_gradient(
    belief: Belief,
    noise_variance: ArrayLike | None = None,
    *,
    remaining: ArrayLike,
    discount: ArrayLike = 1.0,
) -> Array:
    """Return each mean plus the value of what it would teach, when measurements are rewards too.

    `remaining` counts the rewards after this one. It may be inf if `discount` is below 1.
    """

    def a_horizon(name: str, value: Array) -> Requirement:
        return Requirement(name, value, value >= 0, "at least 0")

    remaining = checked(a_horizon, "remaining", remaining)
    discount = checked(a_discount, "discount", discount)
    count, factor = on_host((remaining, discount))
    ends = (count < float("inf")) | (factor < 1)
    enforce([Requirement("remaining", count, ends, "finite when discount is 1")])
    failed = ~jnp.asarray(ends) | jnp.isnan(remaining + discount)
    future = guard(discounted_count, failed, remaining, discount)
    gradient = knowledge_gradient(belief, noise_variance)
    parts = (belief.mean, future[..., None].astype(gradient.dtype), gradient)
    return elementwise(lambda mean, count, gain: mean + count * gain, *parts)
