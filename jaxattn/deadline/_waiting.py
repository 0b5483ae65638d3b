"""What happens during a delay with no sample, and what it costs.

Q = diag(1 - hazard) @ kernel_1 moves the state under hypothesis 1 and drops the paths that end.
Risks come in pairs, one under each hypothesis. They are net of the delay cost already run up, so
an event that waives that cost is a refund.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.linear import matmul
from jaxattn.deadline.problem import Problem
from jaxattn.deadline.status import Action

Pair = tuple[Array, Array]


class Waiting(NamedTuple):
    """Tables by delay d, from 0 to the horizon, and by the state at its start."""

    moves_0: Array  # kernel_0^d
    moves_1: Array  # Q^d
    survival: Array  # under hypothesis 1
    event: Array  # 1 - survival, with all its digits when it is small
    event_step: Array  # the sum of k*P(event in step k), for k up to d


def tabulate(problem: Problem) -> Waiting:
    """Tabulate a prepared problem."""
    surviving = (1 - problem.hazard)[:, None] * problem.kernel_1
    identity = jnp.eye(problem.states, dtype=surviving.dtype)

    def step(last: Waiting, delay: Array) -> tuple[Waiting, Waiting]:
        moves_1, ending = matmul(last.moves_1, surviving), matmul(last.moves_1, problem.hazard)
        moves_0 = matmul(last.moves_0, problem.kernel_0)
        event, event_step = last.event + ending, last.event_step + delay * ending
        return Waiting(moves_0, moves_1, moves_1.sum(1), event, event_step), last

    zero = jnp.zeros_like(problem.hazard)
    delays = jnp.arange(1, problem.horizon + 2, dtype=surviving.dtype)
    return lax.scan(step, Waiting(identity, identity, zero + 1, zero, zero), delays)[1]


def event_cost(problem: Problem, time: Array, event: Array | float, event_step: Array) -> Array:
    """Return the expected cost of events after `time`, given their chance and their steps."""
    if problem.delay_waived_on_event:
        return (problem.event_cost - problem.delay_cost * time) * event
    return problem.event_cost * event + problem.delay_cost * event_step


def waiting_risks(problem: Problem, waiting: Waiting) -> Pair:
    """Return what each delay from time 0 costs, by state, whatever follows it."""
    under_0 = problem.delay_cost * jnp.arange(problem.horizon + 1, dtype=jnp.int32)[:, None]
    events = event_cost(problem, jnp.int32(0), waiting.event, waiting.event_step)
    return under_0, events + waiting.survival * under_0 * (not problem.delay_waived_on_event)


def direct_risks(problem: Problem, waiting: Waiting, time: Array) -> Pair:
    """Return the risks of each move, by delay, action and state, without what follows a sample."""
    delays = jnp.arange(problem.horizon + 1, dtype=jnp.int32)[:, None, None]
    action = jnp.arange(len(Action))[:, None]
    ending = problem.delay_cost * delays + (action == Action.SAMPLE) * problem.sample_cost
    under_0 = ending + (action == Action.DECLARE_1) * problem.false_alarm_cost
    under_1 = ending + (action == Action.DECLARE_0) * problem.miss_cost
    events = event_cost(problem, time, waiting.event, waiting.event_step)
    under_1 = events[:, None] + waiting.survival[:, None] * under_1
    return jnp.broadcast_to(under_0, under_1.shape), under_1


def move_of(delay: Array, action: Array | int) -> Array:
    """Number a move, so that the numbers index `direct_risks` and sooner moves come first."""
    return delay * len(Action) + jnp.int32(action)


def allowed_moves(horizon: int, time: Array, interval: Array) -> Array:
    """Return which moves may be made, by delay and action. An interval of 0 is no limit."""
    delays = jnp.arange(horizon + 1)[:, None]
    may_sample = jnp.where(interval > 0, delays == interval, delays > 0)
    return (time + delays <= horizon) & (may_sample | (jnp.arange(len(Action)) != Action.SAMPLE))
