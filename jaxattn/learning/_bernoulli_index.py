"""The Gittins index of a Beta(a, b) belief, by backward induction and Newton's method.

Against a retirement reward r, the gain from going on is piecewise linear in r, and its slope is
minus the discounted number of pulls. Only a band of states matters at each depth: those whose
successes are within a few sqrt(1/(1 - discount)) of what would make the mean r. Below the band one
retires, and above it one as good as never does.
"""

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import longest
from jaxattn._numerics.checks import spoil

_DEPTH_IN_HORIZONS = 11
_MOST_NEWTON_STEPS = 40


def band(discount: float) -> tuple[int, int]:
    """Return how many states the band has below its centre, and in all, up to this discount."""
    reach = 1 / math.sqrt(1 - discount)
    below = math.ceil(0.4 * reach) + 2
    return below, 4 * math.ceil((below + 3.2 * reach + 3) / 4)


def _newton_step(arguments: Array, bonus: Array, depth: Array, below: int, width: int) -> Array:
    """Return the gain from going on, per discounted pull, against a reward of mean + bonus."""
    a, b, discount = arguments
    stride = batching.steps_in_pass()
    depth += -depth % stride
    count, horizon = a + b, 1 / (1 - discount)
    reward, cells = a / count + bonus, jnp.arange(width, dtype=a.dtype)

    def centre(pulls: Array) -> Array:
        return reward * pulls + bonus * count

    def advantage(successes: Array, pulls: Array) -> Array:
        return (successes - centre(pulls)) / (count + pulls)

    def step(done: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        later_low, gain, time = state
        pulls = (depth - 1 - done).astype(a.dtype)
        moved = later_low > centre(pulls) - below
        low = later_low - moved
        now = advantage(low + cells, pulls)
        chance = jnp.clip(reward + now, 0, 1)

        def expected(later: Array, above: Array) -> Array:
            later = jnp.pad(jnp.where(gain > 0, later, 0), 1)
            later = jnp.where(jnp.arange(width + 2) > width, above, later)
            lost = jnp.where(moved, later[:-2], later[1:-1])
            return discount * (lost + chance * (jnp.where(moved, later[1:-1], later[2:]) - lost))

        beyond = horizon * advantage(later_low + width, pulls + 1)
        return low, now + expected(gain, beyond), 1 + expected(time, horizon)

    def some_steps(done: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        for offset in range(stride):
            state = step(done * stride + offset, state)
        return state

    last = depth.astype(a.dtype)
    low = jnp.floor(lax.stop_gradient(centre(last))) - below
    start = low, horizon * advantage(low + cells, last), jnp.full(width, horizon)
    low, gain, time = lax.fori_loop(0, depth // stride, some_steps, start)
    return jnp.where(low + cells == 0, gain / time, 0).sum()


def _index(arguments: Array, discounts: tuple[float, float], smooth: bool) -> Array:
    """Return the index, or 0 at no cost if the discount is outside this range."""
    fixed, (below, width) = lax.stop_gradient(arguments), band(discounts[1])
    wanted = (fixed[2] > discounts[0]) & (fixed[2] <= discounts[1])
    depth = jnp.where(wanted, 4 - _DEPTH_IN_HORIZONS / jnp.log(fixed[2]), 0)
    depth = longest(depth.astype(jnp.int32))
    tolerance = 1e-7 if fixed.dtype == jnp.float64 else 3e-6

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        _, change, steps = state
        return longest(wanted & (jnp.abs(change) > tolerance)) & (steps < _MOST_NEWTON_STEPS)

    # The first steps are rough anyway, so they look less deep.
    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bonus, _, steps = state
        is_rough = steps < 4
        change = _newton_step(fixed, bonus, jnp.where(is_rough, depth // 4, depth), below, width)
        return bonus + change, jnp.where(is_rough, 1, change), steps + 1

    zero = jnp.zeros_like(fixed[0])
    bonus, change, _ = lax.while_loop(unfinished, improve, (zero, zero + 1, jnp.int32(0)))
    if smooth:
        # With the policy settled, one more step is its exact ratio of reward to time.
        bonus = bonus + _newton_step(arguments, bonus, depth, below, width)
    found = spoil(arguments[0] / (arguments[0] + arguments[1]) + bonus, jnp.abs(change) > tolerance)
    return jnp.where(wanted, found, 0)


def index(arguments: Array, ceilings: tuple[float, ...], smooth: bool) -> Array:
    """Return the index for (a, b, discount), with the band of the lowest ceiling that serves."""
    ranges = itertools.pairwise((0.0, *ceilings))
    return jnp.stack([_index(arguments, discounts, smooth) for discounts in ranges]).sum()
