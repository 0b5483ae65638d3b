"""What turns a decision into a response: a non-decision time, and lapses.

The time of a lapse has a plateau from 0 to `latest`, and then an optional power-law tail.
With a share s of lapses in the tail, the density is (1 - s)/latest on the plateau, and that
times (latest/t)^(1/s) after it. So one very slow response is possible, and need not thin the
plateau that absorbs fast guesses.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import namespace
from jaxattn._numerics.estimate import Estimate


class LapseTimes(NamedTuple):
    """The distribution of a lapse's time. A `tail` of None is a share of 0."""

    latest: Array
    tail: Array | None

    def _beyond(self, t: Array) -> tuple[Array, Array, Array]:
        """Say which times are in the tail, with its share and log(t/latest), safe elsewhere."""
        assert self.tail is not None
        xp = namespace((self, t))
        late = (t > self.latest) & (t < xp.inf) & (self.tail > 0)
        overshoot = xp.log(xp.where(late, t, self.latest) / self.latest)
        return late, xp.where(late, self.tail, 0.5), overshoot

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
        xp = namespace((self, t))
        before = xp.clip(t, 0, self.latest) / self.latest
        if self.tail is None:
            return before, 1 - before
        late, share, overshoot = self._beyond(t)
        left = xp.where(t < xp.inf, self.tail, 0)
        left = left * xp.where(late, xp.exp(overshoot * (1 - 1 / share)), 1)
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


class Overlay(NamedTuple):
    """The parameters that turn a decision into a response."""

    non_decision: Array
    lapse: Array
    lapse_times: LapseTimes
    non_decision_range: Array | None

    @classmethod
    def of(cls, model: Any) -> "Overlay":
        """Take them from a model's attributes."""
        lapse_times = LapseTimes(model.lapse_max, model.lapse_tail)
        return cls(model.non_decision, model.lapse, lapse_times, model.non_decision_range)


def with_lapses(decisions: Estimate, overlay: Overlay, rt: Array, choices: int = 2) -> Estimate:
    """Mix the lapses into a log density. A lapse is any of the choices, with equal chances."""
    decided, error = decisions
    # The lapse rate enters as a factor, not through its log, to keep its gradient at 0 and 1.
    stray = overlay.lapse_times.log_density(rt) - math.log(choices)
    shift = lax.stop_gradient(
        jnp.maximum(decided + jnp.log1p(-overlay.lapse), stray + jnp.log(overlay.lapse))
    )
    possible = ~jnp.isneginf(shift)
    shift = jnp.where(possible, shift, 0)
    ceiling = 0.25 * jnp.log(jnp.finfo(rt.dtype).max)

    def mixture(decided: Array) -> Array:
        parts = [jnp.exp(jnp.minimum(part - shift, ceiling)) for part in (decided, stray)]
        total = (1 - overlay.lapse) * parts[0] + overlay.lapse * parts[1]
        return jnp.log(jnp.where(possible, total, 1))

    value = mixture(decided)
    error = lax.stop_gradient(mixture(decided + error) - value)
    return Estimate(jnp.where(possible, shift + value, -jnp.inf), error)
