"""How a policy answers: checking and batching the situations, and the answers themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import chunked_map, common_dtype, is_floating
from jaxattn._numerics.checks import (
    Requirement,
    as_cause,
    enforce,
    guard,
    is_concrete,
    on_host,
    spoil,
)
from jaxattn._numerics.status import Solved
from jaxattn.deadline import _arguments, _induction, _lookahead, _plans
from jaxattn.deadline._lookahead import Situation
from jaxattn.deadline._plans import Model, Plans
from jaxattn.deadline.problem import Problem, costs_of, prepared, with_costs
from jaxattn.deadline.simulation import Parts
from jaxattn.deadline.status import Action, Status

_FEWEST_SITUATIONS = 8


class Solution(Solved):
    """The fields of `Policy`, which describes them."""

    problem: Problem
    interval: Array
    gap: Array
    tolerance: Array
    status: Array
    plans: Plans


class Decision(NamedTuple):
    """Wait `delay` steps and then, unless the event has come, take `action`.

    Where there is no answer, the risk is NaN and the action and delay are -1.
    """

    action: Array
    delay: Array
    risk: Array


class Bounds(NamedTuple):
    """The least possible risk lies between these. The upper is the policy's own risk."""

    lower: Array
    upper: Array


class Continuation(NamedTuple):
    """By time and state: going on beats declaring at once at beliefs between lower and upper.

    It does so again above `resumes`, which is 1 unless an event would refund the delay cost.
    """

    lower: Array
    upper: Array
    resumes: Array


def over_policies(policy: Solution, function: Callable[..., Any]) -> Callable[..., Any]:
    """A policy that came out of `vmap` answers with its batch axes first."""
    for _ in policy.status.shape:
        function = jax.vmap(function)
    return function


def _limits(problem: Problem) -> dict[str, int | None]:
    horizon = problem.horizon
    return {"prior": None, "state": problem.states - 1, "time": horizon, "earliest": horizon}


def ask(policy: Solution, question: Callable[..., Any], *situation: ArrayLike) -> Any:
    """Check a prior, state, time and perhaps earliest delay, and put a question about them."""
    arrays = _arguments.situation(_limits(policy.problem), *(*situation, 0)[:4])
    if is_concrete(arrays[2:]):
        time, earliest = on_host(arrays[2:])
        in_time = time + earliest <= policy.problem.horizon
        enforce([Requirement("earliest", earliest, in_time, "at most the horizon minus the time")])
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    size = math.prod(shape)
    if size and is_concrete((policy, arrays)):
        # Padded to a few sizes, questions of many shapes share a compilation.
        size = max(1 << (size - 1).bit_length(), _FEWEST_SITUATIONS)
    flat = _flattened(shape, size, common_dtype(policy.problem), arrays)
    return over_policies(policy, lambda one: _shaped(shape, _answer(question, one, *flat)))(policy)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _flattened(shape: tuple[int, ...], size: int, dtype: np.dtype, arrays: Any) -> list[Array]:
    flat = [jnp.broadcast_to(array, shape).ravel().astype(dtype) for array in arrays]
    return [jnp.pad(array, (0, size - array.size)) for array in flat]


@functools.partial(jax.jit, static_argnums=0)
def _shaped(shape: tuple[int, ...], answers: Any) -> Any:
    size = math.prod(shape)
    return jax.tree.map(lambda leaf: leaf[:size].reshape(shape + leaf.shape[1:]), answers)


@functools.partial(jax.jit, static_argnums=0)
def _answer(question: Callable[..., Any], policy: Solution, *arrays: Array) -> Any:
    problem = prepared(policy.problem)[0]
    valid, belief, state, time, earliest = _arguments.made_safe(
        _limits(problem), arrays, problem.hazard.dtype
    )
    valid &= (policy.status != Status.BAD_PROBLEM) & (time + earliest <= problem.horizon)
    answers = question(policy, problem, valid, Situation(belief, state, time), earliest)

    def mark(leaf: Array) -> Array:
        failed, prior = (jnp.expand_dims(a, range(1, leaf.ndim)) for a in (~valid, arrays[0]))
        return spoil(leaf, failed, (as_cause(policy.problem), prior)) if is_floating(leaf) else leaf

    return jax.tree.map(mark, answers)


def _each(problem: Problem, function: Callable[..., Any], *arguments: Any) -> Any:
    """Map over situations in bounded memory."""
    chunk = batching.at_once(batching.SITUATION_ENTRY, (problem.horizon + 1) * problem.states)
    return chunked_map(function, arguments, chunk)


def judged(policy: Solution, problem: Problem) -> Callable[..., tuple[Array, Array, Array]]:
    """Return a function giving each move's risk, the lower bound, and whether to trust them."""
    model = Model.of(problem, policy.plans.grid, policy.plans.skipped(problem))
    risks, fixed = _plans.differentiable_risks(problem, policy.plans), lax.stop_gradient(model)

    def judge(valid: Array, where: Situation) -> tuple[Array, Array, Array]:
        by_move = _lookahead.upper_by_move(model, risks, policy.interval, where)
        where, upper = lax.stop_gradient((where, by_move.min()))
        lower = _lookahead.lower_by_move(fixed, policy.plans, policy.interval, where).min()
        lower = jnp.clip(lower, 0, upper)
        close = _induction.relative_gap(fixed.problem, lower, upper) <= policy.tolerance
        return by_move, lower, valid & (close | (policy.status == Status.OK))

    return judge


def best_move(
    policy: Solution, problem: Problem, valid: Array, where: Situation, earliest: Array
) -> tuple[Decision, Bounds]:
    judge = judged(policy, problem)

    def one(valid: Array, where: Situation, earliest: Array) -> tuple[Decision, Bounds]:
        by_move, lower, trusted = judge(valid, where)
        move = _lookahead.choose(by_move, earliest)
        risk, (delay, action) = by_move.ravel()[move], jnp.divmod(move, len(Action))
        action, delay = jnp.where(trusted, action, -1), jnp.where(trusted, delay, -1)
        lower += risk - lax.stop_gradient(risk)  # both bounds stand for the least risk
        return Decision(action, delay, spoil(risk, ~trusted)), Bounds(lower, risk)

    return _each(problem, one, valid, where, earliest)


def every_move(
    policy: Solution, problem: Problem, valid: Array, where: Situation, _: Array
) -> Array:
    by_move, _, trusted = _each(problem, judged(policy, problem), valid, where)
    return spoil(by_move, ~trusted[:, None, None])


def outcomes(policy: Solution, problem: Problem, *situations: Any) -> tuple[Parts, Parts]:
    # For fixed plans the risk is linear in the costs, and its slopes are the outcomes.
    def risk(costs: Array) -> Array:
        return best_move(policy, with_costs(problem, costs), *situations)[0].risk

    costs = jnp.stack(costs_of(problem))
    # Each slope takes a table as large as the policy's, so they are found in turn.
    units = jnp.eye(costs.size, dtype=costs.dtype)
    slopes = lax.map(lambda unit: jax.jvp(risk, (costs,), (unit,))[1], units).T
    return Parts(*slopes.T), Parts(*guard(jnp.multiply, jnp.isnan(slopes), slopes, costs).T)


@jax.jit
def continuation(policy: Solution) -> Continuation:
    problem, plans = prepared(policy.problem)[0], policy.plans
    false_alarm, miss = problem.false_alarm_cost, problem.miss_cost
    under_0, under_1 = jnp.moveaxis(_plans.differentiable_risks(problem, plans), -1, 0)
    waits = plans.moves >= len(Action)

    def break_even(loss: Array, gain: Array) -> Array:
        """Return the chance of a gain that makes up for a loss otherwise."""
        total = jnp.where(gain > 0, jnp.maximum(loss, 0) + gain, 1)
        return jnp.where(gain > 0, jnp.maximum(loss, 0) / total, 1)

    def soonest(loss: Array, gain: Array) -> Array:
        return jnp.where(waits, break_even(loss, gain), 1).min(-1)

    even = break_even(false_alarm, miss)
    lower = jnp.minimum(soonest(under_0, miss - under_1), even)
    upper = jnp.maximum(1 - soonest(under_1, false_alarm - under_0), even)
    resumes = soonest(under_0 - false_alarm, -under_1)
    upper, resumes = jnp.where(upper < resumes, upper, 1), jnp.where(upper < resumes, resumes, 1)
    failed = policy.status != Status.OK
    rows = jnp.maximum(jnp.arange(problem.horizon + 1) - plans.skipped(problem), 0)
    ends = (lower, upper, resumes)
    return Continuation(*(spoil(end[rows], failed, policy.problem) for end in ends))
