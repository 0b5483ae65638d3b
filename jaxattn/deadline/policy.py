"""A solved problem: what to do at any belief, last state and time, and at what risk."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import chunked_map
from jaxattn._numerics.checks import Requirement, enforce, is_concrete, on_host, spoil
from jaxattn.deadline import _arguments, _induction, _lookahead, _plans
from jaxattn.deadline._lookahead import Situation
from jaxattn.deadline._plans import Model, Plans
from jaxattn.deadline.problem import Problem, costs_of, prepared, with_costs
from jaxattn.deadline.simulation import Following, Parts
from jaxattn.deadline.status import Action, Status

_ENTRIES_AT_ONCE = 1 << 16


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


class Policy(eqx.Module):
    """The result of `solve`.

    Its methods take the belief in hypothesis 1 just after a sample (or the prior), the state seen,
    and the time. These broadcast. A risk includes the delay cost since time 0, but no sample
    already taken.

    Attributes:
        problem: What was solved.
        interval: The only delay allowed before a sample, or 0 if any is.
        gap: How far apart the bounds are at time 0, relative to the risk, at the worst node.
        tolerance: The gap that was asked for.
        status: A value of `Status`. If it is NOT_CONVERGED, answers are NaN wherever their own
            bounds are further apart than the tolerance.
    """

    problem: Problem
    interval: Array
    gap: Array
    tolerance: Array
    status: Array
    plans: Plans

    @property
    def points(self) -> int:
        """The number of beliefs in the grid."""
        return self.plans.grid.points

    def risk(self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0) -> Array:
        """Return the expected loss of following this policy."""
        return self.decide(prior, state, time).risk

    def decide(
        self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0, *, earliest: ArrayLike = 0
    ) -> Decision:
        """Return the best next action and its delay, which is at least `earliest`."""
        return ask(self, best_move, prior, state, time, earliest)[0]

    def bounds(self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0) -> Bounds:
        """Return bounds on the least possible risk, however far apart they are."""
        return ask(self, best_move, prior, state, time)[1]

    def risk_by_move(self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0) -> Array:
        """Return the risk of each next move, on last axes for its delay and its action.

        The policy is followed after it. A move that is not allowed has risk inf.
        """
        return ask(self, _by_move, prior, state, time)

    def outcomes(self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0) -> Parts:
        """Return the chance of each error and the event, and the mean steps and samples charged."""
        return ask(self, _outcomes, prior, state, time)[0]

    def risk_parts(self, prior: ArrayLike, state: ArrayLike, time: ArrayLike = 0) -> Parts:
        """Return the risk split by cost: each of `outcomes` times its price."""
        return ask(self, _outcomes, prior, state, time)[1]

    def continuation(self) -> Continuation:
        """Return the beliefs at which it pays to wait or to sample."""
        return _over_policies(self, _continuation)(self)

    def follow(self, prior: Array, state: Array) -> Following:
        """Begin a simulated run. The policy remembers the belief of the node whose plan it is on."""
        problem, plans = prepared(self.problem)[0], self.plans
        model, where = Model.of(problem, plans.grid), Situation(prior, state, jnp.int32(0))
        by_move, _, trusted = _judged(self, problem)(self.status != Status.BAD_PROBLEM, where)

        def advance(belief: _plans.Belief, *sample: Array) -> tuple[Array, _plans.Belief]:
            _, weights, plan = _plans.observe(model, belief, *sample)
            plan = _plans.better(plans.risks, plan, weights)[0]
            node = _plans.at_node(plans.grid, plan % (self.points + 2))
            return _plans.take(plans.moves, plan).astype(jnp.int32), node

        return Following(trusted, _lookahead.choose(by_move), where.on(plans.grid), advance)


def _over_policies(policy: Policy, function: Callable[..., Any]) -> Callable[..., Any]:
    """A policy that came out of `vmap` answers with its batch axes first."""
    for _ in policy.status.shape:
        function = jax.vmap(function)
    return function


def _limits(problem: Problem) -> dict[str, int | None]:
    horizon = problem.horizon
    return {"prior": None, "state": problem.states - 1, "time": horizon, "earliest": horizon}


def ask(policy: Policy, question: Callable[..., Any], *situation: ArrayLike) -> Any:
    """Check a prior, state, time and perhaps earliest delay, and put a question about them."""
    arrays = _arguments.situation(_limits(policy.problem), *(*situation, 0)[:4])
    if is_concrete(arrays[2:]):
        time, earliest = on_host(arrays[2:])
        in_time = time + earliest <= policy.problem.horizon
        enforce([Requirement("earliest", earliest, in_time, "at most the horizon minus the time")])
    return _over_policies(policy, lambda one: _answer(question, one, *arrays))(policy)


@functools.partial(jax.jit, static_argnums=0)
def _answer(question: Callable[..., Any], policy: Policy, *arrays: Array) -> Any:
    problem = prepared(policy.problem)[0]
    valid, *safe = _arguments.made_safe(_limits(problem), arrays, problem.hazard.dtype)
    valid &= (policy.status != Status.BAD_PROBLEM) & (safe[2] + safe[3] <= problem.horizon)
    flat = [array.ravel() for array in (valid, *safe)]
    answers = question(policy, problem, flat[0], Situation(*flat[1:4]), flat[4])
    return jax.tree.map(lambda leaf: leaf.reshape(valid.shape + leaf.shape[1:]), answers)


def each(problem: Problem, function: Callable[..., Any], *arguments: Any) -> Any:
    """Map over situations in bounded memory."""
    chunk = max(_ENTRIES_AT_ONCE // ((problem.horizon + 1) * problem.states), 1)
    return chunked_map(function, arguments, chunk)


def _judged(policy: Policy, problem: Problem) -> Callable[..., tuple[Array, Array, Array]]:
    """Return a function giving each move's risk, the lower bound, and whether they are to be trusted."""
    model = Model.of(problem, policy.plans.grid)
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
    policy: Policy, problem: Problem, valid: Array, where: Situation, earliest: Array
) -> tuple[Decision, Bounds]:
    judge = _judged(policy, problem)

    def one(valid: Array, where: Situation, earliest: Array) -> tuple[Decision, Bounds]:
        by_move, lower, trusted = judge(valid, where)
        move = _lookahead.choose(by_move, earliest)
        risk, (delay, action) = by_move.ravel()[move], jnp.divmod(move, len(Action))
        action, delay = jnp.where(trusted, action, -1), jnp.where(trusted, delay, -1)
        bounds = Bounds(spoil(lower, ~valid), spoil(risk, ~valid))
        return Decision(action, delay, spoil(risk, ~trusted)), bounds

    return each(problem, one, valid, where, earliest)


def _by_move(policy: Policy, problem: Problem, valid: Array, where: Situation, _: Array) -> Array:
    by_move, _, trusted = each(problem, _judged(policy, problem), valid, where)
    return spoil(by_move, ~trusted[:, None, None])


def _outcomes(policy: Policy, problem: Problem, *situations: Any) -> tuple[Parts, Parts]:
    # For fixed plans the risk is linear in the costs, and its slopes are the outcomes.
    def risk(costs: Array) -> Array:
        return best_move(policy, with_costs(problem, costs), *situations)[0].risk

    costs = jnp.stack(costs_of(problem))
    outcomes = jax.jacfwd(risk)(costs)
    return Parts(*outcomes.T), Parts(*(outcomes * costs).T)


@jax.jit
def _continuation(policy: Policy) -> Continuation:
    problem, plans = lax.stop_gradient((prepared(policy.problem)[0], policy.plans))
    false_alarm, miss = problem.false_alarm_cost, problem.miss_cost
    under_0, under_1 = plans.risks[..., 0], plans.risks[..., 1]
    waits = plans.moves >= len(Action)

    def crossings(loss: Array, gain: Array, otherwise: float) -> Array:
        """Return where plans break even that lose under one hypothesis and gain under the other."""
        loss = jnp.maximum(loss, 0)
        return jnp.where(waits & (gain > 0), loss / (loss + gain), otherwise).min(-1)

    even = jnp.where(false_alarm + miss > 0, false_alarm / (false_alarm + miss), 1)
    lower = jnp.minimum(crossings(under_0, miss - under_1, 1), even)
    upper = jnp.maximum(1 - crossings(under_1, false_alarm - under_0, 1), even)
    resumes = crossings(under_0 - false_alarm, -under_1, 1)
    upper, resumes = jnp.where(upper < resumes, upper, 1), jnp.where(upper < resumes, resumes, 1)
    return Continuation(
        *(spoil(end, policy.status != Status.OK) for end in (lower, upper, resumes))
    )
