"""The best move at any belief: one exact step, and the stored plans after it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxattn.deadline import _grid, _plans, _waiting
from jaxattn.deadline._plans import Belief, Model, Plans
from jaxattn.deadline.status import Action


class Situation(NamedTuple):
    """What is known just after a sample, or at the start."""

    belief: Array
    state: Array
    time: Array

    def on(self, grid: _grid.Grid) -> Belief:
        fixed = lax.stop_gradient(self.belief)
        return Belief((1 - fixed, fixed), grid.position_of(fixed))


def _with_direct(model: Model, where: Situation, onward: Array, interval: Array) -> Array:
    problem = model.problem
    under_0, under_1 = _waiting.direct_risks(problem, model.waiting, where.time)
    risks = (1 - where.belief) * under_0[..., where.state] + where.belief * under_1[
        ..., where.state
    ]
    risks = risks.at[:, Action.SAMPLE].add(onward) + problem.delay_cost * where.time
    return jnp.where(_waiting.allowed_moves(problem.horizon, where.time, interval), risks, jnp.inf)


def _delays(model: Model, where: Situation) -> Array:
    horizon = model.problem.horizon
    return jnp.minimum(jnp.arange(horizon + 1, dtype=jnp.int32), horizon - where.time)


def upper_by_move(model: Model, risks: Array, interval: Array, where: Situation) -> Array:
    """Return the risk of each move, by delay and action, if the plans are followed after it."""
    belief, delays = where.on(model.grid), _delays(model, where)
    onward = _plans.after_sample(model, risks, belief, where.time, where.state, delays)
    return _with_direct(
        model, where, (1 - where.belief) * onward[:, 0] + where.belief * onward[:, 1], interval
    )


def lower_by_move(model: Model, plans: Plans, interval: Array, where: Situation) -> Array:
    """Return a bound on the least risk after each move, by delay and action."""
    grid, delays = model.grid, _delays(model, where)
    _, weights, plan = _plans.observe(model, where.on(grid), where.time, where.state, delays)
    below, above = _plans.take(plans.lower, plan), _plans.take(plans.lower, plan + 1)
    onward = _grid.chord(grid, plan % (grid.points + 2), weights, below, above)
    return _with_direct(model, where, onward.sum(-1), interval)


def choose(by_move: Array, earliest: Array | int = 0) -> Array:
    """Return the best move. Of moves that differ only by rounding, that is the soonest."""
    late_enough = jnp.arange(len(by_move))[:, None] >= earliest
    risks = jnp.where(late_enough, lax.stop_gradient(by_move), jnp.inf).ravel()
    least = risks.min()
    return lax.argmax(risks <= least + 8 * jnp.finfo(least.dtype).eps * abs(least), 0, jnp.int32)
