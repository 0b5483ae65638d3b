"""Following a density through steps of `_heat`, with a kick after each.

The loops run only as far as the longest trial needs. Reverse-mode autodiff cannot follow such a
loop, so the derivative is written out: one sweep keeps each step's rates, and one sweeps back.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _heat, _series
from jaxattn.ddm._heat import Window

# Measured: interpolation errors mostly cancel in the next step's integral.
_ERROR_PER_TAIL = 0.03


class Steps(NamedTuple):
    """Steps on the first axis. A trial's last are padding, with clocks of 0."""

    windows: Window  # after the step; they take no gradient
    clocks: Array
    kicks: Array  # series in y = 1 - depth


def kick(series: Array, depth: Array) -> Array:
    """Return what a kick adds to the log density at these depths."""
    return sum(series[:, None] * _series.basis(1 - depth, len(series)))


def _at(tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), tree)


def _sweep(values: Array, window: Window, steps: Steps, points: int, rates: bool) -> Any:
    """Return the number of steps taken, the last values and window, the error, and any rates."""
    nodes, clocks = _series.nodes(len(values)), jnp.pad(steps.clocks, [(0, 1), (0, 0)])

    @jax.jit
    def take(values: Array, window: Window, step: Steps) -> Any:
        depth = step.windows.at(nodes)
        after, kept = _heat.step(values, window, depth, step.clocks, points, rates)
        return after + kick(step.kicks, depth), kept

    def advance(state: Any) -> Any:
        index, values, window, error, record = state
        step = _at(steps, index)
        after, kept = take(values, window, step)
        moved = after, step.windows, error + _ERROR_PER_TAIL * _series.tail(values)
        moved = jax.tree.map(lambda a, b: jnp.where(step.clocks > 0, a, b), moved, state[1:4])
        record = jax.tree.map(
            lambda whole, one: lax.dynamic_update_index_in_dim(whole, one, index, 0), record, kept
        )
        return index + 1, *moved, record

    record = jax.tree.map(
        lambda one: jnp.zeros((len(steps.clocks), *one.shape), one.dtype),
        jax.eval_shape(take, values, window, _at(steps, jnp.uint32(0)))[1],
    )
    first = (jnp.uint32(0), values, window, jnp.zeros_like(window.half), record)
    return lax.while_loop(lambda state: _heat.anywhere(_at(clocks, state[0]) > 0), advance, first)


def _outcome(values: Array, window: Window, hits: bool) -> Array:
    if hits:
        return values[0]
    _, mass, unit = _heat.masses(values, window)
    return jnp.log(mass.sum(0)) + unit


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def follow(values: Array, window: Window, steps: Steps, points: int, hits: bool) -> Estimate:
    """Return L at the upper boundary in the end, or if not `hits`, the log of the mass left."""
    _, values, window, error, _ = _sweep(values, window, steps, points, False)
    return Estimate(_outcome(values, window, hits), error)


@follow.defjvp
def _follow_jvp(points: int, hits: bool, primals: Any, tangents: Any) -> tuple[Estimate, Estimate]:
    (_, first, steps), (values_change, _, steps_change) = primals, tangents
    count, values, last, error, record = _sweep(*primals, points, True)
    value, weigh = jax.vjp(lambda values: _outcome(values, last, hits), values)
    nodes = _series.nodes(len(values))
    starts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, steps.windows)

    def retreat(done: Array, state: Any) -> Any:
        (weights, *sums), index = state, count - 1 - done
        step, rates, window = _at((steps, record, starts), index)
        depth, taken = step.windows.at(nodes), step.clocks > 0
        by_kick = (weights * _series.basis(1 - depth, len(step.kicks))).sum(1)
        earlier, by_clock = _heat.pull_back(rates, window, depth, step.clocks, weights)
        return jnp.where(taken, earlier, weights), *(
            lax.dynamic_update_index_in_dim(whole, jnp.where(taken, one, 0), index, 0)
            for whole, one in zip(sums, (by_clock, by_kick), strict=True)
        )

    state = *weigh(jnp.ones_like(value)), jnp.zeros_like(steps.clocks), jnp.zeros_like(steps.kicks)
    by_values, by_clocks, by_kicks = lax.fori_loop(jnp.uint32(0), count, retreat, state)
    change = (by_values * values_change).sum(0) + (by_clocks * steps_change.clocks).sum(0)
    change += (by_kicks * steps_change.kicks).sum((0, 1))
    return Estimate(value, error), Estimate(change, jnp.zeros_like(error))
