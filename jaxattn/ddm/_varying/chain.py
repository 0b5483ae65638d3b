"""Following a density through steps of `heat`, with a kick after each.

The loops run only as far as the longest trial needs. Reverse-mode autodiff cannot follow such a
loop, so the derivative is written out: one sweep keeps each step's rates, and one sweeps back.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import longest
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _series
from jaxattn.ddm._varying import heat
from jaxattn.ddm._varying.heat import Window

# Rates are kept for this many steps, since clearing room for more costs more than redoing a few.
_KEPT = 28


class Steps(NamedTuple):
    """Steps on the first axis. A trial's last are padding, with clocks of 0."""

    windows: Window  # after the step; they take no gradient
    clocks: Array
    kicks: Array  # series in y = 1 - depth


class _State(NamedTuple):
    values: Array
    window: Window
    error: Array


def kick(series: Array, depth: Array) -> Array:
    """Return what a kick adds to the log density at these depths."""
    return _series.total(series[:, None] * _series.basis(1 - depth, len(series)))


def _at(tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), tree)


def _put(tree: Any, index: Array, one: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, index, 0), tree, one)


def _count(steps: Steps) -> Array:
    return longest((steps.clocks > 0).sum(0, dtype=jnp.uint32))


def _lasting_error(values: Array, window: Window, clock: Array) -> Array:
    """Return how much of the interpolation's error outlasts a step. The weights are measured.

    That error is a ripple, which diffusion smooths away unless the quadrature steps over it.
    """
    tail, ripples = _series.tail(values), clock * (len(values) / window.half) ** 2
    return tail * (0.003 + 0.08 * jnp.minimum(ripples / 6, 1) ** 2 + 0.1 * tail)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take(state: _State, step: Steps, points: int, rates: bool) -> tuple[_State, Any]:
    values, window, error = state
    depth = step.windows.at(_series.nodes(len(values)))
    after, kept = heat.step(values, window, depth, step.clocks, points, rates)
    error = jnp.sqrt(error**2 + _lasting_error(values, window, step.clocks) ** 2)
    moved = _State(after + kick(step.kicks, depth), step.windows, error)
    return jax.tree.map(lambda new, old: jnp.where(step.clocks > 0, new, old), moved, state), kept


def _outcome(values: Array, window: Window, hits: bool) -> Array:
    if hits:
        return values[0]
    _, mass, unit = heat.masses(values, window)
    return jnp.log(mass.sum(0)) + unit


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def follow(values: Array, window: Window, steps: Steps, points: int, hits: bool) -> Estimate:
    """Return L at the upper boundary in the end, or if not `hits`, the log of the mass left."""
    values, window, error = lax.fori_loop(
        jnp.uint32(0),
        _count(steps),
        lambda index, state: _take(state, _at(steps, index), points, False)[0],
        _State(values, window, jnp.zeros_like(window.half)),
    )
    return Estimate(_outcome(values, window, hits), error)


@follow.defjvp
def _follow_jvp(points: int, hits: bool, primals: Any, tangents: Any) -> tuple[Estimate, Estimate]:
    (values, window, steps), (values_change, _, steps_change) = primals, tangents
    count, room, zero = _count(steps), min(_KEPT, len(steps.clocks)), jnp.zeros_like(window.half)
    windows = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), window, steps.windows)

    def advance(index: Array, carry: Any) -> Any:
        state, history, record = carry
        state, rates = _take(state, _at(steps, index), points, True)
        return state, _put(history, index + 1, state.values), _put(record, index % room, rates)

    def stretch(carry: Any) -> Any:
        """Sweep forward to `stop`, then back as far as rates are kept."""
        stop, found, weights, sums, history, record = carry
        is_first, reach = stop == count, jnp.minimum(stop, room)
        begin = jnp.where(is_first, 0, stop - reach)
        state = _State(_at(history, begin), _at(windows, begin), zero)
        state, history, record = lax.fori_loop(begin, stop, advance, (state, history, record))
        value, weigh = jax.vjp(lambda values: _outcome(values, state.window, hits), state.values)
        found, weights = jax.tree.map(
            lambda new, old: jnp.where(is_first, new, old),
            (Estimate(value, state.error), *weigh(zero + 1)),
            (found, weights),
        )

        def retreat(done: Array, carry: Any) -> Any:
            (weights, sums), index = carry, stop - 1 - done
            step, before, place = _at((steps, history, windows), index)
            depth, taken = step.windows.at(_series.nodes(len(values))), step.clocks > 0
            by_kick = (weights * _series.basis(1 - depth, len(step.kicks))).sum(1)
            rates = _at(record, index % room)
            earlier, by_clock = heat.pull_back(before, place, depth, step.clocks, rates, weights)
            own = jnp.where(taken, by_clock, 0), jnp.where(taken, by_kick, 0)
            return jnp.where(taken, earlier, weights), _put(sums, index, own)

        weights, sums = lax.fori_loop(jnp.uint32(0), reach, retreat, (weights, sums))
        return stop - reach, found, weights, sums, history, record

    rates = _take.eval_shape(_State(values, window, zero), _at(steps, count), points, True)[1]
    record = jax.tree.map(lambda one: jnp.zeros((room, *one.shape), one.dtype), rates)
    history = jnp.broadcast_to(values, (len(steps.clocks) + 1, *values.shape))
    sums = jnp.zeros_like(steps.clocks), jnp.zeros_like(steps.kicks)
    value, weigh = jax.vjp(lambda values: _outcome(values, window, hits), values)
    carry: Any = count, Estimate(value, zero), *weigh(zero + 1), sums, history, record
    _, found, by_values, (by_clocks, by_kicks), *_ = lax.while_loop(
        lambda carry: carry[0] > 0, stretch, carry
    )
    # Otherwise a trial that failed would spoil the gradient of the others, masked or not.
    by_values, by_clocks, by_kicks = (
        jnp.where(jnp.isfinite(found.value), each, 0) for each in (by_values, by_clocks, by_kicks)
    )
    change = (by_values * values_change).sum(0) + (by_clocks * steps_change.clocks).sum(0)
    return found, Estimate(change + (by_kicks * steps_change.kicks).sum((0, 1)), zero)
