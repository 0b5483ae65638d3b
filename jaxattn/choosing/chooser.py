"""What `AttributeChoice` and `BinaryChoice` share: solving, checking, and answering."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn import attention, stopping
from jaxattn._numerics import batching, eager, padding
from jaxattn._numerics.arrays import as_parameter, broadcast_shape, cast, common_shape
from jaxattn._numerics.checks import (
    Requirement,
    as_cause,
    enforce,
    finite,
    is_concrete,
    on_host,
    positive,
    shield,
    whole_number,
)
from jaxattn._numerics.functions import as_tree, refreshed
from jaxattn._numerics.lapses import LapseTimes, Overlay
from jaxattn.attention._prior import one_prior
from jaxattn.choosing import any_cost, boundary, decisions, learning
from jaxattn.choosing.learning import Learning, Plan
from jaxattn.ddm import _responses
from jaxattn.ddm._evaluation import Outcome, refined
from jaxattn.ddm._forward import responses, stages
from jaxattn.ddm._parameters import HIGHEST_RESOLUTION, sample_shape

Cost = ArrayLike | Callable[[Array], Array]
# How paths are weighed, and arrays of what is known of the trials.
Given = tuple[Callable[[Learning, Array], stages.Potential], tuple[Array, ...]]
NOTHING: Given = decisions.given_nothing, (0.0,)  # type: ignore[assignment]
MOST_ATTRIBUTES = 12
_BOUNDARY_TOLERANCE = 1e-4
_NOT_MONOTONE = (
    "no plan of attention is best for every stopping time: for a larger budget, the best split "
    "takes attention back from an attribute. So the theory gives no model. See attention.path"
)


class _Planned(NamedTuple):
    """A plan that is safe to solve: a harmless one stands in for any that failed."""

    plan: Plan
    learning: Learning
    lead: Array
    cost: Array
    is_monotone: Array
    failed: Array
    cause: Array


@eager.jit(lambda *_: True)
def _planned(arrays: list[Array], cost: ArrayLike, holds: list[Array]) -> _Planned:
    failed = ~jnp.stack([each.all() for each in holds]).all()
    covariance, weights, noise, mean = shield(arrays, failed)
    covariance = (covariance + covariance.T) / (2 * noise * noise[:, None])
    found = learning.plan(covariance, weights * noise)
    found = found._replace(folded=found.folded / noise)
    failed |= ~found.is_monotone
    stand_in = learning.plan(jnp.eye(weights.size, dtype=weights.dtype), jnp.ones_like(weights))
    plan = jax.tree.map(lambda a, b: jnp.where(failed, b, a), shield(found, failed), stand_in)
    lead = jnp.where(failed, 0, (shield(weights, failed) * shield(mean, failed)).sum())
    usable = jnp.where(failed, 1, cost).astype(weights.dtype)
    cause = as_cause((arrays, cost))
    return _Planned(plan, plan.learning.stretched(), lead, usable, found.is_monotone, failed, cause)


@functools.cache
def _reader(weighing: Callable[[Learning, Array], stages.Potential]) -> responses.Reader:
    def read(solved: Any, known: tuple[Array, ...]) -> tuple[Any, Any]:
        if isinstance(solved, any_cost.Decisions):
            return solved.read(known, weighing is decisions.given_value)
        trial = stages.weigh(solved.solution, weighing(solved.learning, jnp.stack(known)))
        return stages.Passage(solved.solution, 0), trial

    return read


def _is_brief(
    chooser: Any, solved: Any, failed: Array, query: Any, given: Given, *rest: Array
) -> bool:
    # A trial's weights cost about as much as 16 densities.
    trials = math.prod(common_shape((given[1], rest)))
    return query is responses.log_density and 16 * trials <= batching.BRIEF


class Chooser(eqx.Module):
    """One prior's plan of attention, and its rule for stopping."""

    lead: Array
    resolution: int = eqx.field(static=True)
    _plan: Plan  # with its folded weights on the attributes as they were given
    _learning: Learning
    _rule: boundary.Boundary | any_cost.Rule
    _failed: Array
    _cause: Array  # depends on every input, to carry a failure's derivative

    def _solve(
        self, arrays: list[Array], cost: Cost, resolution: int, checks: list[Requirement]
    ) -> None:
        """Set the fields, given the covariance, weights, noise and mean, and further checks."""
        _, weights, _, mean = arrays
        self.resolution = whole_number("resolution", resolution, HIGHEST_RESOLUTION)
        price: Any = refreshed(as_tree(cost)) if callable(cost) else as_parameter(cost)
        if not callable(price) and price.ndim:
            raise ValueError("cost must be one number; use jax.vmap for several")
        fixed = lax.stop_gradient(arrays) if not is_concrete(arrays) else arrays
        prior = attention.posterior_variance(
            fixed[0], fixed[1], np.zeros(weights.shape, weights.dtype), fixed[2]
        )
        checks = [
            finite("mean", on_host(mean)),
            *([] if callable(price) else [positive("cost", on_host(price))]),
            *checks,
            positive("the variance of the difference", on_host(prior)),
        ]
        enforce(checks)
        number = np.ones((), weights.dtype) if callable(price) else price
        found = _planned(arrays, number, [each.holds for each in checks])
        if is_concrete(found.is_monotone) and not found.is_monotone:
            raise ValueError(_NOT_MONOTONE)
        self._plan, self._learning, self.lead, *_, failed, self._cause = found
        if callable(price):
            self._rule = any_cost.rule(self._learning, price)
            self._failed = failed | (self._rule.solution.status == stopping.Status.BAD_PROBLEM)
            self._cause = found.cause + self._rule.solution._cause
            return
        allowed = _BOUNDARY_TOLERANCE if weights.dtype == jnp.float64 else 2e-3

        def attempt(fineness: int) -> Outcome:
            rule = boundary.solve(self._learning, found.cost, fineness + 1)
            return Outcome(rule, on_host(rule.error) / allowed)

        self._rule = rule = refined(attempt, self.resolution)
        self._failed = failed | ~(on_host(rule.error) <= allowed)

    @staticmethod
    def _checked(covariance: ArrayLike, **by_attribute: ArrayLike) -> list[Array]:
        arrays = one_prior("a chooser", covariance, **by_attribute)
        if len(arrays[0]) > MOST_ATTRIBUTES:
            raise ValueError(
                f"there are {len(arrays[0])} attributes; the limit is {MOST_ATTRIBUTES}"
            )
        return arrays

    @eager.jit()
    def _at_times(self, quantity: Callable[[Any, Array], Array], t: Array) -> Array:
        t = t.astype(self.lead.dtype)
        failed = self._failed | ~((t >= 0) & (t < jnp.inf))
        found = quantity(shield(self, self._failed), jnp.where(failed, 0, t))
        failed = failed.reshape(*failed.shape, *[1] * (found.ndim - t.ndim))
        return _responses.marked(found, failed, (self._cause, t.reshape(failed.shape)))

    def variance(self, t: ArrayLike) -> Array:
        """Return the posterior variance of the difference in value."""
        return self._at_times(_variance, attention.exact.check_times(t))

    def belief(self, t: ArrayLike) -> Array:
        """Return k(t), the boundary on the posterior mean of the difference in value."""
        return self._at_times(_belief, attention.exact.check_times(t))

    def _premium(self) -> Array:
        return self._at_times(_value, jnp.zeros(()))

    @eager.jit(lambda self, resolution: len(self._learning.starts) * resolution <= 3)
    def _solved(self, resolution: int) -> tuple[Any, Array]:
        """Return the solution on a first axis, and whether there is none."""
        own = shield(self, self._failed)
        failed = self._failed | ~(
            jnp.abs(self.lead) < lax.stop_gradient(own._rule.belief(0 * own.lead))
        )
        lead = jnp.where(failed, 0, own.lead)
        solved = (
            any_cost.solve(own._rule, lead, resolution + 2)
            if isinstance(own._rule, any_cost.Rule)
            else decisions.solve(own._rule, lead, resolution + 1)
        )
        return jax.tree.map(lambda leaf: leaf[None] if eqx.is_array(leaf) else leaf, solved), failed

    def _known(self, given: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return what weighs the paths, from what is given of the trials."""
        return given

    @eager.jit(_is_brief)
    def _answered(
        self, solved: Any, failed: Array, query: responses.Query, given: Given, *arguments: Array
    ) -> Outcome:
        weighing, zero = given[0], jnp.zeros((), self.lead.dtype)
        overlay = Overlay(zero, zero, LapseTimes(zero + 1, None), None)
        known = given[1] if weighing is decisions.given_nothing else self._known(given[1])
        unknown = ~jnp.isfinite(jnp.asarray(sum(known)))
        safe = tuple(jnp.where(unknown, 0, each) for each in cast(known, zero.dtype))
        read, failed = _reader(weighing), failed | unknown
        shared = responses.Shared(solved, jnp.array(0), safe, overlay, read, decisions.TOLERANCE)
        result, strain = shared.ask(query, *arguments)
        worst = jnp.where(failed, 0, jnp.nan_to_num(strain, nan=jnp.inf)).max(initial=0)
        causes = self._cause, known
        return Outcome(_responses.marked(result, failed | ~(strain <= 1), causes), worst)

    def _ask(self, query: responses.Query, given: Given, **arrays: Array) -> Any:
        """Answer a query, at finer resolutions if concrete inputs need them."""
        shapes = {name: np.shape(each) for name, each in arrays.items()}
        shape = broadcast_shape({"the trials": np.shape(given[1][0]), **shapes})

        def answer(pad: padding.Pad) -> Any:
            own, arguments = jax.tree.map(
                lambda leaf: pad(leaf, np.ndim(leaf)), (given[1], [*arrays.values()])
            )

            def attempt(resolution: int) -> Outcome:
                solved, failed = self._solved(resolution)
                if is_concrete(failed) and failed and not self._failed:
                    raise ValueError(
                        "the difference in prior means must be inside the boundary (or else it is "
                        f"best to choose at once), but is {self.lead}"
                    )
                return self._answered(solved, failed, query, (given[0], own), *arguments)

            return refined(attempt, self.resolution)

        return padding.in_few_lengths(answer, shape)

    def _log_prob(self, rt: ArrayLike, choice: ArrayLike, given: Given) -> Array:
        codes = _responses.codes(choice)
        return self._ask(responses.log_density, given, rt=as_parameter(rt), choice=codes)

    def _cdf(self, rt: ArrayLike, choice: ArrayLike | None, given: Given) -> Array:
        query, codes = responses.integral(_responses.cdf), _responses.optional_codes(choice)
        return self._ask(query, given, rt=as_parameter(rt), choice=codes)

    def _choice_probability(self, choice: ArrayLike, given: Given) -> Array:
        query = responses.integral(_responses.choice_probability)
        return self._ask(query, given, choice=_responses.codes(choice))

    def _mean_time(self, choice: ArrayLike | None, given: Given) -> Array:
        query = responses.integral(_responses.moment, 1, False)
        return self._ask(query, given, choice=_responses.optional_codes(choice))

    def _sample(self, key: Array, shape: Any, given: Given) -> tuple[Array, Array]:
        shape = sample_shape(jnp.shape(given[1][0]), shape)
        query, trial, first, second = responses.draws(key, shape)
        return self._ask(query, given, shape=trial, first=first, second=second)


def _variance(chooser: Chooser, t: Array) -> Array:
    own, inside = chooser._plan.learning.in_each_stage(t)
    return jnp.where(inside, chooser._plan.learning.variance(own), 0).sum(0)


def _belief(chooser: Chooser, t: Array) -> Array:
    return chooser._rule.belief(t)


def _value(chooser: Chooser, t: Array) -> Array:
    return chooser._rule.value(chooser.lead)
