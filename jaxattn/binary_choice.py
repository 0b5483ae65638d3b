"""Choosing between two options, with attention and stopping both optimal.

The best attention minimises the posterior variance V(t) of the difference in value at every
time, whatever the stopping rule, and the best rule stops when the difference in posterior means
reaches +-k(t). Given the true difference, that mean over V is a drift-diffusion process on the
clock of precision gained, 1/V(t) - 1/V(0). Averaged over the prior, the mean itself is one with
no drift, on the clock of variance resolved.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn import attention, ddm, stopping
from jaxattn._numerics.arrays import as_parameter, is_floating
from jaxattn._numerics.checks import (
    Requirement,
    all_hold,
    as_cause,
    enforce,
    finite,
    guard,
    on_host,
    positive,
    shield,
    spoil,
)
from jaxattn._numerics.functions import as_tree, refreshed

_WEIGHTS = np.array([1, -1])
_RESOLUTION = 3  # the boundary's curvature is rough just before attention switches
_LOG_STEP = 0.05
_LOG_TIMES = np.arange(-16, 12, _LOG_STEP)


class _Learning(NamedTuple):
    """Precision gained against time: from one option alone until `switch`, then from both."""

    variance: Array  # of the difference, at first
    first_rate: Array
    slowing: Array
    switch: Array
    later_rate: Array

    def precision(self, t: Array) -> Array:
        alone = jnp.minimum(t, self.switch)
        return self.first_rate * alone / (1 + self.slowing * alone) + self.later_rate * (t - alone)

    def time(self, precision: Array) -> Array:
        alone = jnp.minimum(precision, self.precision(self.switch))
        first = alone / (self.first_rate - self.slowing * alone)
        return first + (precision - alone) / self.later_rate

    def variance_at(self, precision: Array) -> Array:
        return self.variance / (1 + self.variance * precision)


def _learning(covariance: Array, noise: Array, stages: attention.TwoStages) -> _Learning:
    gain = covariance[:, 0] - covariance[:, 1]
    variance, own_noise = gain[0] - gain[1], noise[stages.first]
    determinant = covariance[0, 0] * covariance[1, 1] - covariance[0, 1] * covariance[1, 0]
    return _Learning(
        variance,
        (gain[stages.first] / (variance * own_noise)) ** 2,
        jnp.maximum(determinant, 0) / (variance * own_noise**2),
        jnp.minimum(stages.switch_time, 1e15),
        1 / noise.sum() ** 2,
    )


def _cost_of_precision(
    learning: _Learning, cost: Array | Callable[..., Array], gained: Array
) -> Array:
    t, pace = jax.jvp(learning.time, (gained,), (jnp.ones_like(gained),))
    return pace * (cost(t) if callable(cost) else cost)


def _signal_boundary(learning: _Learning, rule: stopping.Solution, gained: Array) -> Array:
    return rule.belief(gained) / learning.variance_at(gained)


def _belief_boundary(learning: _Learning, rule: stopping.Solution, resolved: Array) -> Array:
    left = learning.variance - resolved
    gained = resolved / (learning.variance * jnp.where(left > 0, left, 1))
    return jnp.where(left > 0, rule.belief(gained), 0)


class BinaryChoice(eqx.Module):
    """The choices and times of someone who attends and stops optimally.

    Attention q to an option adds q/noise^2 to the precision of its value, and the shares of
    attention sum to 1. Choice 1 is the first option. Methods that take `difference`, the first
    option's true value less the second's, are conditional on it. Left out, they average over the
    prior. All are differentiable in the mean, the covariance, the cost and the noise.

    Attributes:
        stages: The attention plan: option `first` alone until `switch_time`, then `shares`.
        lead: The first option's prior mean less the second's.
    """

    stages: attention.TwoStages
    lead: Array
    _level: Array
    _learning: _Learning
    _rule: stopping.Solution  # on the clock of precision
    _failed: Array
    _cause: Array  # depends on every input, to carry a failure's derivative

    def __init__(
        self,
        mean: ArrayLike,
        covariance: ArrayLike,
        cost: ArrayLike | Callable[[Array], Array],
        noise: ArrayLike = 1.0,
    ) -> None:
        """Solve for one prior. `cost` is that of a unit of time: a number or a function of time."""
        mean, covariance, noise = map(as_parameter, (mean, covariance, noise))
        if mean.shape != (2,) or covariance.shape != (2, 2) or noise.shape not in ((), (2,)):
            raise ValueError(
                "mean, covariance and noise must be for two options, but have shapes "
                f"{mean.shape}, {covariance.shape} and {noise.shape}; use jax.vmap for several"
            )
        price = refreshed(as_tree(cost)) if callable(cost) else as_parameter(cost)
        enforce([finite("mean", on_host(mean))])
        enforce([] if callable(price) else [positive("cost", on_host(price))])
        noise = jnp.broadcast_to(noise, (2,))
        self.stages = attention.two_sources(covariance, _WEIGHTS.astype(covariance.dtype), noise)
        spread = _learning(covariance, noise, self.stages).variance
        checks = [positive("the variance of the difference", on_host(spread))]
        enforce(checks)
        checks += [] if callable(price) else [positive("cost", price)]
        failed = ~(all_hold(checks) & jnp.isfinite(mean).all()) | jnp.isnan(self.stages.switch_time)
        self.lead, self._level = mean[0] - mean[1], mean.mean()
        self._learning = _learning(*shield((covariance, noise, self.stages), failed))
        self._rule = stopping.solve(
            jax.tree_util.Partial(_cost_of_precision, self._learning, price),
            jax.tree_util.Partial(_Learning.variance_at, self._learning),
        )
        self._failed = failed | (self._rule.status == stopping.Status.BAD_PROBLEM)
        self._cause = as_cause((mean, covariance, noise, self._rule._cause))

    def _answer(self, quantity: Callable[..., Any], *arguments: Any, waits: bool = True) -> Any:
        """Return a quantity in such a way that a failed prior can be masked out of a derivative."""
        failed = self._failed
        if waits:
            failed |= ~(jnp.abs(self.lead) < self._rule.belief(0.0))

        def mark(leaf: Array) -> Array:
            if is_floating(leaf):
                return spoil(leaf, failed, (self._cause, arguments))
            return jnp.where(failed, -1, leaf)

        return jax.tree.map(mark, quantity(*shield((self, *arguments), failed)))

    def variance(self, t: ArrayLike) -> Array:
        """Return the posterior variance of the difference in value."""
        return self._answer(BinaryChoice._variance, as_parameter(t), waits=False)

    def _variance(self, t: Array) -> Array:
        return guard(
            lambda own, t: own.variance_at(own.precision(t)), jnp.isnan(t), self._learning, t
        )

    def belief(self, t: ArrayLike) -> Array:
        """Return k(t), the boundary on the difference of the posterior means."""
        return self._answer(BinaryChoice._belief, as_parameter(t), waits=False)

    def _belief(self, t: Array) -> Array:
        return self._rule.belief(guard(_Learning.precision, jnp.isnan(t), self._learning, t))

    def value(self) -> Array:
        """Return the expected value of the chosen option, less the cost of time."""
        return self._answer(lambda own: own._level + own._rule.value(own.lead), waits=False)

    def _model(self, difference: ArrayLike | None) -> ddm.DDM:
        lead, first = on_host((self.lead, self._rule.belief(0.0)))
        wording = "inside the boundary (or else it is best to choose at once)"
        enforce(
            [Requirement("the difference in prior means", lead, ~(abs(lead) >= first), wording)]
        )
        boundary = jax.tree_util.Partial(
            _belief_boundary if difference is None else _signal_boundary, self._learning, self._rule
        )
        if difference is None:
            return ddm.DDM(0.0, boundary, start=self.lead, resolution=_RESOLUTION)
        return ddm.DDM(
            difference, boundary, start=self.lead / self._learning.variance, resolution=_RESOLUTION
        )

    def _clock(self, t: Array, difference: ArrayLike | None) -> Array:
        def read(learning: _Learning, t: Array) -> Array:
            gained = learning.precision(jnp.clip(t, 0, 1e15))
            if difference is None:
                return gained * learning.variance * learning.variance_at(gained)
            return gained

        return guard(read, jnp.isnan(t), self._learning, t)

    def log_prob(
        self, rt: ArrayLike, choice: ArrayLike, difference: ArrayLike | None = None
    ) -> Array:
        """Return the log of the joint density of decision time and choice."""
        return self._answer(BinaryChoice._log_prob, as_parameter(rt), choice, difference)

    def _log_prob(self, rt: Array, choice: ArrayLike, difference: ArrayLike | None) -> Array:
        clock, pace = jax.jvp(lambda t: self._clock(t, difference), (rt,), (jnp.ones_like(rt),))
        return self._model(difference).log_prob(clock, choice) + jnp.log(
            jnp.where(pace > 0, pace, 1)
        )

    def cdf(
        self, rt: ArrayLike, choice: ArrayLike | None = None, difference: ArrayLike | None = None
    ) -> Array:
        """Return the probability of a decision by rt: this choice, or either if it is None."""
        return self._answer(BinaryChoice._cdf, as_parameter(rt), choice, difference)

    def _cdf(self, rt: Array, choice: ArrayLike | None, difference: ArrayLike | None) -> Array:
        return self._model(difference).cdf(self._clock(rt, difference), choice)

    def choice_probability(
        self, choice: ArrayLike = 1, difference: ArrayLike | None = None
    ) -> Array:
        """Return the probability of this choice."""
        return self._answer(lambda own, d: own._model(d).choice_probability(choice), difference)

    def mean_time(self, difference: ArrayLike | None = None) -> Array:
        """Return the mean decision time."""
        return self._answer(BinaryChoice._mean_time, difference)

    def _mean_time(self, difference: ArrayLike | None) -> Array:
        learning, first = self._learning, self._rule.belief(0.0)
        typical = jax.lax.stop_gradient(learning.time(first**2 / learning.variance**2))
        t = typical * np.exp(_LOG_TIMES).astype(first.dtype).reshape(
            -1, *[1] * np.ndim(0 if difference is None else difference)
        )
        return _LOG_STEP * (t * self._model(difference).survival(self._clock(t, difference))).sum(0)

    def sample(
        self,
        key: Array,
        shape: int | Sequence[int] | None = None,
        difference: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Draw decision times and choices."""
        return self._answer(lambda own, d: own._sample(key, shape, d), difference)

    def _sample(
        self, key: Array, shape: int | Sequence[int] | None, difference: ArrayLike | None
    ) -> tuple[Array, Array]:
        clock, choice = self._model(difference).sample(key, shape)
        if difference is None:
            clock /= self._learning.variance * (self._learning.variance - clock)
        return self._learning.time(clock), choice
