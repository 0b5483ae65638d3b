"""A plan for each node: its move, and after a sample the better plan of the two nearest nodes.

Each plan can be followed, so its pair of risks (an alpha vector) bounds the least risk from above
at every belief.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn.deadline import _waiting
from jaxattn.deadline._grid import Grid
from jaxattn.deadline._waiting import Pair, Waiting
from jaxattn.deadline.problem import Problem
from jaxattn.deadline.status import Action

_NODES_AT_ONCE = 256


class Plans(NamedTuple):
    """Tables by time, state and node."""

    grid: Grid
    moves: Array
    risks: Array  # with a last axis for the hypothesis
    lower: Array  # the bound on the least risk at the node's weights


class Belief(NamedTuple):
    """A pair of weights, and its position on the grid."""

    weights: Pair
    position: Array


class Model(NamedTuple):
    """A prepared problem, with what its samples do."""

    problem: Problem
    waiting: Waiting
    grid: Grid
    shifts: Array

    @classmethod
    def of(cls, problem: Problem, grid: Grid) -> "Model":
        waiting = _waiting.tabulate(problem)
        return cls(problem, waiting, grid, grid.shifts(lax.stop_gradient(waiting)))


def take(table: Array, index: Array) -> Array:
    """Look up entries of a flattened table, with no check of the index."""
    return table.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def risks_of(risks: Array, plan: Array) -> Pair:
    return take(risks, 2 * plan), take(risks, 2 * plan + 1)


def at_node(grid: Grid, node: Array) -> Belief:
    weights = take(grid.weights[0], node), take(grid.weights[1], node)
    return Belief(weights, take(grid.positions(), node))


def observe(
    model: Model, belief: Belief, time: Array, state: Array, delay: Array, seen: Array
) -> tuple[Pair, Pair, Array]:
    """Return a sample's chances, the weights after it, and the plan of the node below those."""
    states, grid = model.problem.states, model.grid
    entry = (delay * states + state) * states + seen
    chances = take(model.waiting.moves_0, entry), take(model.waiting.moves_1, entry)
    node = grid.node_below(belief.position + take(model.shifts, entry))
    plan = ((time + delay) * states + seen) * (grid.points + 2) + node
    return chances, (belief.weights[0] * chances[0], belief.weights[1] * chances[1]), plan


def better(risks: Array, plan: Array, weights: Pair) -> tuple[Array, Pair]:
    """Return this plan or the next node's, whichever has less risk at the weights, and its risks."""
    own, other = risks_of(risks, plan), risks_of(risks, plan + 1)
    switch = weights[0] * (other[0] - own[0]) < weights[1] * (own[1] - other[1])
    return plan + switch, (jnp.where(switch, other[0], own[0]), jnp.where(switch, other[1], own[1]))


def after_sample(
    model: Model, risks: Array, belief: Belief, time: Array, state: Array, delay: Array
) -> Array:
    """Return the expected risks after a sample, on a first axis for the hypothesis."""
    shape = jnp.broadcast_shapes(belief.position.shape, state.shape, delay.shape)
    seen = jnp.arange(model.problem.states, dtype=jnp.int32).reshape(-1, *[1] * len(shape))
    chances, weights, plan = observe(model, belief, time, state, delay, seen)
    later = better(risks, plan, weights)[1]
    return jnp.stack([(chances[0] * later[0]).sum(0), (chances[1] * later[1]).sum(0)])


def _direct(model: Model, moves: Array, time: Array) -> Array:
    states = model.problem.states
    entry = moves * states + jnp.arange(states, dtype=jnp.int32)[:, None]
    direct = _waiting.direct_risks(model.problem, model.waiting, time)
    return jnp.stack([take(direct[0], entry), take(direct[1], entry)], axis=-1)


def backup(model: Model, risks: Array, moves: Array, time: Array) -> Array:
    """Return the risks of one time's plans, given later ones. Most plans take no sample."""
    nodes, size = moves.shape[1], moves.size
    sampling = (moves % len(Action) == Action.SAMPLE).ravel()
    place = lax.cumsum(sampling.astype(jnp.int32))
    queue = jnp.full(size + _NODES_AT_ONCE, size, jnp.int32)
    queue = queue.at[jnp.where(sampling, place - 1, queue.size)].set(
        jnp.arange(size, dtype=jnp.int32), mode="drop"
    )

    def some(chunk: Array, onward: Array) -> Array:
        chosen = lax.dynamic_slice_in_dim(queue, chunk * _NODES_AT_ONCE, _NODES_AT_ONCE)
        entry = jnp.minimum(chosen, size - 1)
        belief = at_node(model.grid, lax.rem(entry, jnp.int32(nodes)))
        delay = lax.div(take(moves, entry), jnp.int32(len(Action)))
        found = after_sample(model, risks, belief, time, lax.div(entry, jnp.int32(nodes)), delay)
        return onward.at[chosen].add(found.T, mode="drop")

    chunks = -(-place[-1] // _NODES_AT_ONCE)
    direct = _direct(model, moves, time).reshape(size, 2)
    return lax.fori_loop(jnp.int32(0), chunks, some, direct).reshape(*moves.shape, 2)


@jax.custom_jvp
def differentiable_risks(problem: Problem, plans: Plans) -> Array:
    """Return the plans' risks as a function of the prepared problem, with the plans held fixed.

    The plans are optimal, so by the envelope theorem their derivative is the least risk's.
    """
    return plans.risks


@differentiable_risks.defjvp
def _tangents(primals: tuple[Problem, Plans], tangents: tuple[Problem, Plans]) -> Pair:
    (problem, plans), grid = primals, primals[1].grid
    risks = differentiable_risks(problem, plans)
    shifts = Model.of(problem, grid).shifts
    tables, table_tangents = jax.jvp(lambda p: (p, _waiting.tabulate(p)), primals[:1], tangents[:1])
    belief = at_node(grid, jnp.arange(grid.points + 2, dtype=jnp.int32))
    state = jnp.arange(problem.states, dtype=jnp.int32)[:, None]

    # In reverse mode each step finds its successors again, which is cheaper than keeping them.
    @jax.checkpoint
    def step(later: Array, time: Array) -> tuple[Array, None]:
        moves = plans.moves[time].astype(jnp.int32)
        delay, action = jnp.divmod(moves, len(Action))

        def now(tables: tuple[Problem, Waiting], risks: Array) -> Array:
            model = Model(*tables, grid, shifts)
            chances, weights, plan = observe(model, belief, time, state, delay, state[..., None])
            onward = risks_of(risks, better(plans.risks, plan, weights)[0])
            sums = jnp.stack([(chances[0] * onward[0]).sum(0), (chances[1] * onward[1]).sum(0)], -1)
            return _direct(model, moves, time) + (action == Action.SAMPLE)[..., None] * sums

        change = jax.jvp(now, (tables, risks), (table_tangents, later))[1]
        return lax.dynamic_update_index_in_dim(later, change, time, 0), None

    times = jnp.arange(problem.horizon + 1, dtype=jnp.int32)
    return risks, lax.scan(step, jnp.zeros_like(risks), times, reverse=True)[0]
