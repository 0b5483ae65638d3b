"""One step of backward induction on the grid. Its values are lower bounds on the least risk.

A sample shifts the ladder, so its value is a weighted sum of windows on later values. Each strip
of the ladder tries longer delays only until none can be better.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics import devices
from jaxattn._numerics.linear import matmul
from jaxattn.deadline import _waiting
from jaxattn.deadline._grid import Grid
from jaxattn.deadline._waiting import Pair, Waiting, move_of
from jaxattn.deadline._windows import add_windows
from jaxattn.deadline.problem import Problem
from jaxattn.deadline.status import Action

NARROWEST_STRIP = 128
_DELAYS_AT_ONCE = 4


class Stencil(NamedTuple):
    """What each sample does to the ladder, by delay, last state and new state."""

    starts: Array  # where the window of the whole shift below the true one begins, at time 0
    lower: Array  # the weight of that window
    upper: Array  # and of the next
    spare: Array  # the weight that a shift too long for the padding leaves to belief 1


class Values(NamedTuple):
    """The bounds at all later times. Rows past the horizon let any slice fit."""

    padded: Array  # along the ladder, and its own length beyond either end
    certain: Array  # at belief 1


def _part(table: Array, first: Array, count: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(table, first, count, axis, allow_negative_indices=False)


def _past_horizon(table: Array, fill: float = 0) -> Array:
    return jnp.pad(table, ((0, _DELAYS_AT_ONCE), (0, 0), (0, 0)), constant_values=fill)


def stencil(waiting: Waiting, grid: Grid) -> Stencil:
    shifts, points = grid.shifts(waiting), grid.points
    moves_0, moves_1 = waiting.moves_0, waiting.moves_1
    whole = jnp.clip(jnp.floor(shifts), -points, points - 1)
    factor = jnp.exp(grid.spacing * whole)
    share = jnp.expm1(grid.spacing * jnp.clip(shifts - whole, 0, 1)) / jnp.expm1(grid.spacing)
    kept = jnp.where(shifts < -points, moves_1 / factor, moves_0)
    spare = jnp.where(shifts >= points, moves_1 - moves_0 * factor * jnp.exp(grid.spacing), 0)
    times, states, _ = shifts.shape
    rows = jnp.arange(times * states, dtype=jnp.int32).reshape(times, 1, states)
    starts = (3 * rows + 1) * points + whole.astype(jnp.int32)
    lower, upper = _past_horizon(kept * (1 - share)), _past_horizon(kept * share)
    return Stencil(_past_horizon(starts), lower, upper, spare)


def empty_values(problem: Problem, grid: Grid) -> Values:
    times, dtype = problem.horizon + 1, grid.spacing.dtype
    return Values(
        jnp.zeros((times + _DELAYS_AT_ONCE, problem.states, 3 * grid.points), dtype),
        jnp.zeros((2 * times, problem.states), dtype),
    )


def store(values: Values, grid: Grid, time: Array, ladder: Array, certain: Array) -> Values:
    """Record one time's bounds. Beyond the ladder they follow the chords to certainty."""
    rungs = jnp.arange(1, grid.points + 1, dtype=ladder.dtype)
    below = ladder[:, :1] * jnp.exp(-grid.spacing * rungs[::-1])
    above = ladder[:, -1:] + certain[:, None] * (grid.odds[-1] * jnp.expm1(grid.spacing * rungs))
    row = jnp.concatenate([below, ladder, above], axis=1)
    return Values(
        lax.dynamic_update_index_in_dim(values.padded, row, time, 0),
        lax.dynamic_update_index_in_dim(values.certain, certain, time, 0),
    )


def _improved(best: Pair, values: list[Array], moves: list[Array]) -> Pair:
    """Keep the least value and its move. In a tie, the earlier stays."""
    least, chosen = best
    for value, move in zip(values, moves, strict=True):
        least, chosen = jnp.minimum(value, least), jnp.where(value < least, move, chosen)
    return least, chosen


def no_move(problem: Problem, grid: Grid) -> Pair:
    shape = (problem.states, grid.points)
    return jnp.full(shape, jnp.inf, grid.odds.dtype), jnp.zeros(shape, jnp.int32)


def declaring(problem: Problem, waiting: Waiting, grid: Grid, later: Pair, time: Array) -> Pair:
    """Return the best of declaring now or after a wait, given the same a step later."""
    steps_left = problem.horizon - time
    under_0, under_1 = (
        risks[:, : Action.SAMPLE] for risks in _waiting.direct_risks(problem, waiting, time)
    )

    def consider(best: Pair, delays: list[Array]) -> Pair:
        moves = [(delay, action) for delay in delays for action in (0, 1)]
        values = [under_0[move][:, None] + under_1[move][:, None] * grid.odds for move in moves]
        return _improved(best, values, [move_of(*move) for move in moves])

    if not problem.delay_waived_on_event:
        # Net risks are the same at all times, so only the longest wait is new.
        return consider(later, [steps_left])

    # Waiting longer costs more under hypothesis 0, so it must cost less under hypothesis 1.
    delays = jnp.arange(len(under_1), dtype=jnp.int32)
    gains = (under_1 < jnp.minimum(under_1[:1], jnp.roll(under_1, 1, 0))).any((1, 2))
    longest = jnp.where(gains & (delays <= steps_left), delays, 0).max()

    def some(chunk: Array, best: Pair) -> Pair:
        first = chunk * _DELAYS_AT_ONCE
        return consider(best, [jnp.minimum(first + k, longest) for k in range(_DELAYS_AT_ONCE)])

    return lax.fori_loop(jnp.int32(0), longest // _DELAYS_AT_ONCE + 1, some, no_move(problem, grid))


def _onward_when_certain(weights: Array, values: Values, time: Array) -> Array:
    return matmul(weights, _part(values.certain, time, len(weights))[..., None])[..., 0]


def _sample_lines(
    problem: Problem, waiting: Waiting, paid: Pair, time: Array, last: Array
) -> Array:
    """Return by delay the risks of a sample, then the least for a later one, then the survival."""
    delays = jnp.arange(problem.horizon + 1, dtype=jnp.int32)[:, None]
    later = paid[0] + problem.delay_cost
    ending = jnp.minimum(later, _waiting.event_cost(problem, time, 1.0, delays + 1))
    events = _waiting.event_cost(problem, time, waiting.event, waiting.event_step)
    allowed = jnp.where(delays <= last, paid[0], jnp.inf)
    lines = (allowed, paid[1], later, events + waiting.survival * ending, waiting.survival)
    return _past_horizon(jnp.stack(lines, 1), jnp.inf)


def _strip_width(states: int, points: int) -> int:
    """Return enough rungs for a pass over them to outweigh its overhead, and no more."""
    if devices.on_accelerator():
        return points
    widths = [factor * NARROWEST_STRIP for factor in (2, 4, 8) if factor * states <= 16]
    return max((width for width in widths if points % width == 0), default=NARROWEST_STRIP)


def on_ladder(
    problem: Problem,
    waiting: Waiting,
    grid: Grid,
    weights: Stencil,
    values: Values,
    declarations: Pair,
    time: Array,
    interval: Array,
) -> Pair:
    """Return the bound and the best move at each state and rung, given later times' bounds."""
    states, steps_left = problem.states, problem.horizon - time
    width = _strip_width(states, grid.points)
    last = jnp.where(interval > 0, jnp.minimum(interval, steps_left), steps_left)
    direct = _waiting.direct_risks(problem, waiting, time)
    paid_0, paid_1 = (risks[:, Action.SAMPLE] for risks in direct)
    if problem.delay_waived_on_event:
        paid_1 += _onward_when_certain(weights.spare, values, time)
    lines = _sample_lines(problem, waiting, (paid_0, paid_1), time, last)

    def strip(number: Array, whole: Pair) -> Pair:
        rung = number * width
        odds = _part(grid.odds, rung, width)

        def sample(first: Array) -> Array:
            starts, lower, upper = (
                _part(table, first, _DELAYS_AT_ONCE).reshape(-1, states) for table in weights[:3]
            )
            paid = _part(lines, first, _DELAYS_AT_ONCE)
            direct = paid[:, 0].reshape(-1, 1) + paid[:, 1].reshape(-1, 1) * odds
            starts += time * states * 3 * grid.points + rung
            return add_windows(direct, values.padded.ravel(), starts, (lower, upper))

        def never(first: Array) -> Array:
            return jnp.full((_DELAYS_AT_ONCE * states, width), first, odds.dtype)

        def consider(state: tuple[Array, Pair, Array]) -> tuple[Array, Pair, Array]:
            first, best, _ = state
            # Without a branch round the sum, XLA copies every window, at several times the cost.
            risks = lax.cond(first <= last, sample, never, first).reshape(-1, states, width)
            moves = [move_of(first + k, Action.SAMPLE) for k in range(_DELAYS_AT_ONCE)]
            best = _improved(best, list(risks), moves)
            # No later sample beats a free one now, nor one that reveals the truth a step from now.
            line = _part(lines, first + _DELAYS_AT_ONCE - 1, 1)[0, ..., None]
            free = risks[-1] - problem.sample_cost * (1 + line[4] * odds)
            hopeful = jnp.maximum(free, line[2] + line[3] * odds) < best[0]
            return first + _DELAYS_AT_ONCE, best, hopeful.sum(dtype=jnp.int32) > 0

        own = _part(whole[0], rung, width, 1), _part(whole[1], rung, width, 1)
        start = jnp.maximum(interval, 1), own, jnp.array(True)
        own = lax.while_loop(lambda state: state[2] & (state[0] <= last), consider, start)[1]
        return (
            lax.dynamic_update_slice_in_dim(whole[0], own[0], rung, 1),
            lax.dynamic_update_slice_in_dim(whole[1], own[1], rung, 1),
        )

    return lax.fori_loop(jnp.int32(0), jnp.int32(grid.points // width), strip, declarations)


def when_certain(
    problem: Problem, waiting: Waiting, values: Values, time: Array, interval: Array
) -> Pair:
    """Return the exact risk and the best move at belief 1."""
    if not problem.delay_waived_on_event:
        return jnp.zeros_like(problem.hazard), jnp.full(problem.states, Action.DECLARE_1, jnp.int32)
    risks = _waiting.direct_risks(problem, waiting, time)[1]
    risks = risks.at[:, Action.SAMPLE].add(_onward_when_certain(waiting.moves_1, values, time))
    allowed = _waiting.allowed_moves(problem.horizon, time, interval)[..., None]
    risks = jnp.where(allowed, risks, jnp.inf).reshape(-1, problem.states)
    return risks.min(0), lax.argmin(risks, 0, jnp.int32)
