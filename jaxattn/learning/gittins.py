"""Gittins indices, as rewards per step.

An arm's index is the constant reward at which retiring for ever is as good as pulling it once more
and then acting optimally. Among independent arms, always pulling the highest index earns the most
discounted reward.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import broadcast_shape, cast
from jaxattn._numerics.checks import (
    Requirement,
    finite,
    is_concrete,
    not_negative,
    positive,
    shield,
    spoil,
    whole_number,
)
from jaxattn.learning import _bernoulli_index, _normal_index
from jaxattn.learning._arguments import alike, checked, elementwise
from jaxattn.learning._loops import for_each, forward_derivatives

MOST_DISCOUNT = 0.9999
_ROUNDING = 1e-7  # float32 may round a discount up
_CEILINGS = tuple(d + _ROUNDING for d in (0.9, 0.96, 0.99, 0.996, 0.999, MOST_DISCOUNT))
_MOST = 1e15  # measurements that a normal belief may be worth


def gittins_discount(name: str, value: Array) -> Requirement:
    holds = (value > 0) & (value <= _CEILINGS[-1])
    return Requirement(name, value, holds, f"above 0 and below 1 (at most {MOST_DISCOUNT})")


def _stand_ins(*arguments: Array) -> tuple[Array, Array]:
    """Stack the arguments. Bad ones, which are NaN by now, get values that cost little."""
    stacked = jnp.stack(arguments, -1)
    failed = jnp.isnan(stacked).any(-1)
    return jnp.where(failed[..., None], 0.5, stacked), failed


@functools.partial(jax.jit, static_argnums=0)
def _bernoulli(ceilings: tuple[float, ...], a: Array, b: Array, discount: Array) -> Array:
    arguments, failed = _stand_ins(a, b, discount)
    kernel = forward_derivatives(
        lambda three: _bernoulli_index.index(three, ceilings, smooth=False),
        lambda three: _bernoulli_index.index(three, ceilings, smooth=True),
    )
    entries = 16 * _bernoulli_index.band(ceilings[0])[1]
    found = for_each(kernel, [arguments], [1], entries, batching.INDEX_ENTRY)
    return spoil(found, failed, (a, b, discount))


def gittins_bernoulli(a: ArrayLike, b: ArrayLike, discount: ArrayLike) -> Array:
    """Return the index of an arm that pays 0 or 1, under a Beta(a, b) belief. Arguments broadcast.

    From a uniform prior, a is 1 plus the successes and b is 1 plus the failures.
    """
    discount = checked(gittins_discount, "discount", discount)
    ceilings = _CEILINGS[3::2]
    if is_concrete(discount):
        largest = np.asarray(discount).max(initial=0)
        ceilings = (next(ceiling for ceiling in _CEILINGS if largest <= ceiling),)
    arrays = alike(a=checked(positive, "a", a), b=checked(positive, "b", b), discount=discount)
    return _bernoulli(ceilings, *arrays)


def gittins_bernoulli_table(
    size: int, discount: ArrayLike, a: ArrayLike = 1.0, b: ArrayLike = 1.0
) -> Array:
    """Return the indices by [successes, failures], each below `size`, from a Beta(a, b) prior."""
    counts = np.arange(whole_number("size", size, 2000))
    a, b = checked(positive, "a", a), checked(positive, "b", b)
    discount = checked(gittins_discount, "discount", discount)
    with jax.ensure_compile_time_eval():
        arrays = a[..., None, None] + counts[:, None], b[..., None, None] + counts
        discount = discount[..., None, None]
    return gittins_bernoulli(*arrays, discount)


@functools.partial(jax.jit, static_argnums=0)
def _bonuses(size: int, variance: Array, noise: Array, discount: Array) -> Array:
    cause = (variance + noise + discount)[..., None]
    variance, noise = shield((variance, noise), jnp.isnan(cause[..., 0]))
    is_known, fewest = variance * _MOST <= noise, 1e-12 if noise.dtype == jnp.float64 else 1e-7
    count = jnp.where(is_known, _MOST, noise / jnp.where(is_known, 1, variance) + fewest)
    arguments, failed = _stand_ins(count, discount)
    kernel = forward_derivatives(lambda two: _normal_index.boundaries(two, size))
    scaled = for_each(kernel, [arguments], [1], 4096)

    count, variance, noise = arguments[..., :1], variance[..., None], noise[..., None]
    later = variance / (1 + jnp.arange(size, dtype=count.dtype) / count)
    varies = later >= jnp.finfo(later.dtype).tiny
    # Noiseless measurements leave nothing to learn, which the floor on the count would blur.
    varies = varies & ((noise > 0) | (jnp.arange(size) == 0))
    change = jnp.where(varies, later * lax.rsqrt(jnp.where(varies, later + noise, 1)), 0)
    return spoil(scaled * change, failed[..., None], cause)


def _checked_normal(variance: ArrayLike, noise: ArrayLike, discount: ArrayLike) -> dict[str, Array]:
    return {
        "variance": checked(not_negative, "variance", variance),
        "noise_variance": checked(not_negative, "noise_variance", noise),
        "discount": checked(gittins_discount, "discount", discount),
    }


def gittins_normal_table(
    size: int, discount: ArrayLike, variance: ArrayLike = 1.0, noise_variance: ArrayLike = 1.0
) -> Array:
    """Return the index less the mean, after 0 to `size` - 1 more measurements, on the last axis.

    The defaults give the usual table: unit noise, and a belief worth n = 1, 2, ... measurements.
    """
    arrays = alike(**_checked_normal(variance, noise_variance, discount))
    return _bonuses(whole_number("size", size, 10**7), *arrays)


def gittins_normal(
    mean: ArrayLike, variance: ArrayLike, noise_variance: ArrayLike, discount: ArrayLike
) -> Array:
    """Return the index of an arm with normal rewards, under a normal belief about their mean.

    Arguments broadcast.
    """
    mean = checked(finite, "mean", mean)
    rest = _checked_normal(variance, noise_variance, discount)
    broadcast_shape({name: array.shape for name, array in ({"mean": mean} | rest).items()})
    # Many means may share one bonus, which is the costly part.
    dtype = jnp.result_type(mean, *rest.values())
    return elementwise(jnp.add, mean, _bonuses(1, *cast(alike(**rest), dtype))[..., 0])
