"""The time of a lapse: a plateau from 0 to `latest`, and then an optional power-law tail.

With a share s of lapses in the tail, the density is (1 - s)/latest on the plateau, and that
times (latest/t)^(1/s) after it. So one very slow response is possible, and need not thin the
plateau that absorbs fast guesses.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class LapseTimes(NamedTuple):
    """The distribution of a lapse's time. A `tail` of None is a share of 0."""

    latest: Array
    tail: Array | None

    def _beyond(self, t: Array) -> tuple[Array, Array, Array]:
        """Say which times are in the tail, with its share and log(t/latest), safe elsewhere."""
        assert self.tail is not None
        late = (t > self.latest) & (t < jnp.inf) & (self.tail > 0)
        overshoot = jnp.log(jnp.where(late, t, self.latest) / self.latest)
        return late, jnp.where(late, self.tail, 0.5), overshoot

    def log_density(self, t: Array) -> Array:
        on_plateau = (t >= 0) & (t <= self.latest)
        level = -jnp.log(self.latest)
        if self.tail is None:
            return jnp.where(on_plateau, level, -jnp.inf)
        late, share, overshoot = self._beyond(t)
        value = level + jnp.log1p(-self.tail) - overshoot / share
        return jnp.where(on_plateau | late, value, -jnp.inf)

    def around(self, t: Array) -> tuple[Array, Array]:
        """Return the probabilities of a time up to t, and of one after it."""
        before = jnp.clip(t, 0, self.latest) / self.latest
        if self.tail is None:
            return before, 1 - before
        late, share, overshoot = self._beyond(t)
        left = jnp.where(t < jnp.inf, self.tail, 0)
        left *= jnp.where(late, jnp.exp(overshoot * (1 - 1 / share)), 1)
        return (1 - self.tail) * before + (self.tail - left), (1 - self.tail) * (1 - before) + left

    def quantile(self, p: Array) -> Array:
        if self.tail is None:
            return p * self.latest
        late = p > 1 - self.tail
        left = jnp.where(late, 1 - p, 1) / jnp.where(late, self.tail, 1)
        return self.latest * jnp.where(late, left ** (1 - 1 / (1 - self.tail)), p / (1 - self.tail))

    def moment(self, order: int, centre: Array) -> tuple[Array, Array | bool]:
        """Return a moment about `centre` where it is finite, and say where it diverges."""
        ends = (self.latest - centre) ** (order + 1) - (-centre) ** (order + 1)
        plateau = ends / ((order + 1) * self.latest)
        if self.tail is None:
            return plateau, False
        diverges = self.tail * (order + 1) >= 1
        share = jnp.where(diverges, 0, self.tail)
        pareto = sum(
            math.comb(order, power)
            * (-centre) ** (order - power)
            * self.latest**power
            * (1 - share)
            / (1 - share * (power + 1))
            for power in range(order + 1)
        )
        return (1 - share) * plateau + share * pareto, diverges
