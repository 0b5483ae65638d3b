"""Backward induction: both bounds and the plans, for one problem."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics import batching
from jaxattn._numerics.arrays import chunked_map, common_dtype
from jaxattn._numerics.devices import device_bytes
from jaxattn.deadline import _grid, _lower, _plans, _waiting
from jaxattn.deadline._plans import Model, Plans
from jaxattn.deadline._waiting import Pair
from jaxattn.deadline.problem import Problem, costs_of, prepared, with_costs
from jaxattn.deadline.status import Action

_MOST_ENTRIES = 2**31 - 1


def fits(problem: Problem, points: int, policies: int = 1) -> bool:
    """Say whether the device can solve for this many policies and keep them."""
    rows = (problem.horizon + 5) * problem.states
    numbers = rows * (points * (5 + 3.25 * policies) + 10 * problem.states)
    return (
        numbers * common_dtype(problem).itemsize <= device_bytes()
        and rows * max(3 * points, problem.states) <= _MOST_ENTRIES
    )


def at_once(problem: Problem, points: int) -> int:
    """Return how many problems of this size are solved together."""
    return batching.at_once(batching.POLICY_ENTRY, (problem.horizon + 5) * problem.states * points)


def relative_gap(problem: Problem, lower: Array, upper: Array, weight: Array | float = 1) -> Array:
    """Return how far apart two bounds are, beyond what is negligible beside the error costs."""
    negligible = _grid.NEGLIGIBLE * jnp.minimum(problem.false_alarm_cost, problem.miss_cost)
    excess = upper - lower - negligible * weight
    return jnp.where((excess <= 0) | (upper <= 0), 0, excess / upper)


def _induce(points: int, problem: Problem, interval: Array) -> tuple[Plans, Array]:
    # In units of the largest cost, nothing overflows at the ladder's far ends.
    costs = jnp.stack(costs_of(problem))
    unit = jnp.where(costs.max() > 0, 2 ** jnp.round(jnp.log2(costs.max())), 1)
    problem = with_costs(problem, costs / unit)
    model = Model.of(problem, _grid.span(problem, points))
    waiting, grid = model.waiting, model.grid
    weights = _lower.stencil(waiting, grid)

    def step(later: tuple[_lower.Values, Pair, Array], time: Array) -> tuple[Any, Array]:
        values, declarations, risks = later
        declarations = _lower.declaring(problem, waiting, grid, declarations, time)
        ladder, moves = _lower.on_ladder(
            problem, waiting, grid, weights, values, declarations, time, interval
        )
        certain, last_move = _lower.when_certain(problem, waiting, values, time, interval)
        # At belief 0, declaring it at once costs nothing.
        moves = jnp.column_stack([jnp.zeros_like(last_move), moves, last_move])
        now = _plans.backup(model, risks, moves, time)
        risks = lax.dynamic_update_index_in_dim(risks, now, time, 0)
        values = _lower.store(values, grid, time, ladder, certain)
        return (values, declarations, risks), moves.astype(jnp.int16)

    times = jnp.arange(problem.horizon + 1, dtype=jnp.int32)
    empty = jnp.zeros((times.size, problem.states, points + 2, 2), unit.dtype)
    start = _lower.empty_values(problem, grid), _lower.no_move(problem, grid), empty
    (values, _, risks), moves = lax.scan(step, start, times, reverse=True)
    certain = values.certain[: times.size, :, None]
    ladder = values.padded[: times.size, :, points : 2 * points]
    lower = jnp.concatenate([jnp.zeros_like(certain), ladder, certain], axis=-1)
    upper = risks[0, ..., 0] * grid.weights[0] + risks[0, ..., 1] * grid.weights[1]
    gap = relative_gap(problem, lower[0], upper, grid.weights[0] + grid.weights[1]).max()
    return Plans(grid, moves, unit * risks, unit * lower), gap


def _in_batches(points: int, policies: int = 1) -> Any:
    """Under `vmap`, a CPU solves in turn, since problems differ in how soon their loops end."""

    @jax.custom_batching.custom_vmap
    def induce(problem: Problem, interval: Array) -> tuple[Plans, Array]:
        return _induce(points, problem, interval)

    @induce.def_vmap
    def in_turn(count: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        if not fits(arguments[0], points, policies * count):
            raise ValueError(
                f"{policies * count:,} policies of this size do not fit in the device's memory; "
                "use deadline.sweep, which keeps one at a time, or fewer points"
            )

        def one(index: Array) -> tuple[Plans, Array]:
            own = jax.tree.map(lambda a, b: a[index] if b else a, list(arguments), list(batched))
            if most > 1:
                return _induce(points, *own)
            return _in_batches(points, policies * count)(*own)

        most = at_once(arguments[0], points * policies)
        results = chunked_map(one, (jnp.arange(count),), most)
        return results, jax.tree.map(lambda _: True, results)

    return induce


@functools.partial(jax.jit, static_argnums=0)
def induce(points: int, problem: Problem, interval: Array) -> tuple[Plans, Array]:
    """Return the plans, and the widest relative gap at time 0: NaN if the problem is invalid."""
    problem, valid = prepared(problem)
    plans, gap = _in_batches(points)(problem, interval)
    return plans, jnp.where(valid, gap, jnp.nan)


@jax.jit
def has_settled(problem: Problem, plans: Plans) -> Array:
    """Say whether the first row's lower bounds hold for any longer horizon.

    They do if the first quarter of the rows are alike, and no move can reach past them. Delay must
    not be waived, or risks would depend on the time.
    """
    problem, reach = prepared(problem)[0], problem.horizon // 4
    share = max(_grid.NEGLIGIBLE, 8 * float(jnp.finfo(plans.risks.dtype).eps))
    floor = jnp.minimum(problem.false_alarm_cost, problem.miss_cost) / 100
    alike = jnp.abs(plans.lower[: reach + 1] - plans.lower[0]) <= share * (plans.lower[0] + floor)
    waits = _waiting.waiting_risks(problem, _waiting.tabulate(problem))
    under_0, under_1 = (risks[reach, :, None] for risks in waits)
    weights = plans.grid.weights
    soon = plans.lower[0] <= weights[0] * under_0 + weights[1] * under_1
    return alike.all() & (soon & (plans.moves[0] // len(Action) <= reach)).all()
