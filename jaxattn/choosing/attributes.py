"""Choosing between two options that differ in several correlated attributes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.checks import Requirement, is_concrete, on_host, spoil
from jaxattn._numerics.lapses import Overlay
from jaxattn.attention.exact import check_times
from jaxattn.choosing import any_cost, decisions
from jaxattn.choosing.chooser import NOTHING, Chooser, Cost, Given
from jaxattn.choosing.learning import Plan
from jaxattn.ddm._forward import responses
from jaxattn.ddm._steady.distribution import DecisionTimes


class Stages(NamedTuple):
    """A plan of attention, with as many stages as attributes. Some may have no length.

    Attributes:
        starts: The time at which each stage begins.
        shares: Each attribute's share of attention, with a row for each stage.
        entries: The time at which each attribute first gets attention, or inf if it never does.
    """

    starts: Float[Array, " stage"]
    shares: Float[Array, "stage attribute"]
    entries: Float[Array, " attribute"]


def _distinct(covariance: Any) -> list[Requirement]:
    variances = covariance.diagonal()
    overlap = covariance**2 * (1 - np.eye(len(covariance)))
    limit = variances * variances[:, None] * (1 - 100 * np.finfo(covariance.dtype).eps)
    return [
        Requirement(
            "each attribute's variance", variances, variances > 0, "positive: none is constant"
        ),
        Requirement("covariance", covariance, overlap < limit, "free of duplicated attributes"),
    ]


class AttributeChoice(Chooser):
    """The choices and times of someone who attends to attributes, and stops, optimally.

    The first option's value less the second's is `weights @ values`, where `values` are the
    differences in their attributes. Choice 1 is the first option. Attention q to an attribute adds
    q/noise^2 to its precision, and the shares of attention sum to 1.

    Methods that take `values` are conditional on them. They are on a last axis, and the other axes
    broadcast against the arguments. Left out, a method averages over the prior. All are
    differentiable in the prior, the weights, the cost and the noise.

    It raises `ValueError` if `attention.path` is not monotone, since no plan is then best for every
    stopping time. Under `jit`, `vmap` or `grad` the results are NaN instead. A log density is also
    NaN if it may be off by over 3e-3 + 2e-4*|value|. Outside those transformations, the model is
    first solved again at a higher resolution.

    Attributes:
        lead: The prior mean of the difference in value.
    """

    _mean: Array
    _noise: Array

    def __init__(
        self,
        covariance: ArrayLike,
        weights: ArrayLike,
        cost: Cost,
        noise: ArrayLike = 1.0,
        mean: ArrayLike = 0.0,
        *,
        resolution: int = 1,
    ) -> None:
        """Solve for one prior. Use `jax.vmap` for several.

        Args:
            covariance: The normal prior's covariance of the differences in up to 12 attributes.
            weights: Each attribute's weight in the value, of either sign.
            cost: The cost of a unit of time, as a number or a function of time. With a function, no
                method takes `values`.
            noise: The volatility of each attribute's signal, or one number for all.
            mean: The prior mean of each difference, or one number for all.
            resolution: Raises every size of the solvers.
        """
        arrays = self._checked(covariance, weights=weights, noise=noise, mean=mean)
        matrix = on_host(arrays[0]) if is_concrete(arrays[0]) else lax.stop_gradient(arrays[0])
        self._solve(arrays, cost, resolution, _distinct(matrix))
        self._noise, self._mean = (jnp.where(self._failed, 1, each) for each in arrays[2:])

    @property
    def _at_unit_noise(self) -> Plan:
        return self._plan._replace(folded=self._plan.folded * self._noise)

    @property
    def stages(self) -> Stages:
        """The plan of attention."""
        plan = self._at_unit_noise
        parts = plan.learning.starts, plan.shares, plan.entries
        return Stages(*(spoil(part, self._failed, self._cause) for part in parts))

    def attention(self, t: ArrayLike) -> Array:
        """Return the attention that each attribute has had by time t, on a last axis."""
        return self._at_times(_attention, check_times(t))

    def value(self) -> Array:
        """Return the expected value chosen, less the options' mean and the cost of time."""
        return self._premium()

    def _given(self, values: ArrayLike | None) -> Given:
        if values is None:
            return NOTHING
        if isinstance(self._rule, any_cost.Rule):
            raise ValueError("to condition on the attributes' values, cost must be a number")
        values = as_parameter(values)
        if values.shape[-1:] != self._mean.shape:
            raise ValueError(
                f"values must end in an axis of {self._mean.size} attributes, "
                f"but has shape {values.shape}"
            )
        columns = on_host(values)
        return decisions.given_attributes, tuple(columns[..., k] for k in range(self._mean.size))

    def _known(self, given: tuple[Array, ...]) -> tuple[Array, ...]:
        values = jnp.stack(given, axis=-1)
        # Otherwise a missing value would reach the other trials' gradient through a mask.
        missing = ~jnp.isfinite(values).all(-1, keepdims=True)
        surprise = jnp.where(missing, 0, values) - self._mean
        known = self.lead + (surprise[..., None, :] * self._plan.folded).sum(-1)
        return jnp.unstack(jnp.where(missing, jnp.nan, known), axis=-1)

    def log_prob(self, rt: ArrayLike, choice: ArrayLike, values: ArrayLike | None = None) -> Array:
        """Return the log of the joint density of decision time and choice."""
        return self._log_prob(rt, choice, self._given(values))

    def cdf(
        self, rt: ArrayLike, choice: ArrayLike | None = None, values: ArrayLike | None = None
    ) -> Array:
        """Return the probability of a decision by rt: this choice, or either if it is None."""
        return self._cdf(rt, choice, self._given(values))

    def choice_probability(self, choice: ArrayLike = 1, values: ArrayLike | None = None) -> Array:
        """Return the probability of this choice."""
        return self._choice_probability(choice, self._given(values))

    def mean_time(
        self, values: ArrayLike | None = None, *, choice: ArrayLike | None = None
    ) -> Array:
        """Return the mean decision time, given this choice or, if None, given either."""
        return self._mean_time(choice, self._given(values))

    def sample(
        self, key: Array, shape: int | Sequence[int] | None = None, values: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Draw decision times and choices. By default there is one for each row of `values`."""
        return self._sample(key, shape, self._given(values))

    def attention_shares(self, values: ArrayLike | None = None) -> Array:
        """Return each attribute's share of the mean time to a decision, on a last axis."""
        plan, given = self._at_unit_noise, self._given(values)
        starts = plan.learning.starts.reshape(-1, *[1] * jnp.ndim(given[1][0]))
        beyond = jnp.moveaxis(self._ask(responses.integral(_time_after), given, t=starts), 0, -1)
        in_stages = -jnp.diff(beyond, append=0) / beyond[..., :1]
        return (in_stages[..., None] * plan.shares).sum(-2)


def _attention(chooser: AttributeChoice, t: Array) -> Array:
    plan = chooser._at_unit_noise
    begun = jnp.minimum(plan.learning.starts, t[..., None])
    return (jnp.diff(begun, append=t[..., None])[..., None] * plan.shares).sum(-2)


def _time_after(times: DecisionTimes, overlay: Overlay, switches: Array) -> Array:
    """Return the mean time that is spent after each switch, at which the panels have edges."""
    return times.integral(lambda t: jnp.maximum(t - switches, 0)).sum(0)
