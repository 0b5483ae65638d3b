"""Wald's sequential probability ratio test, and its exact risk when there is a deadline."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn.deadline import _waiting
from jaxattn.deadline._windows import add_windows
from jaxattn.deadline.problem import Problem, prepared
from jaxattn.deadline.simulation import Following
from jaxattn.deadline.status import Action

_SAMPLES_AT_ONCE = 64


class WaldTest(eqx.Module):
    """A test that ignores the event: it sums log likelihood ratios at a fixed interval.

    Each ratio is of the two kernels' powers, with no hazard, rounded to a multiple of `unit`. The
    sum starts at 0. The test declares 0 once it is at or below `lower`, and 1 once it is at or
    above `upper`. When the horizon leaves no room for a sample, it declares 1 from `cutoff` up.
    """

    problem: Problem
    interval: Array
    unit: Array
    lower: Array
    upper: Array
    cutoff: Array

    def follow(self, prior: Array, state: Array) -> Following:
        """Begin a simulated run. The test remembers its sum, in units."""
        problem, valid = prepared(self.problem)
        lower, upper, cutoff = (
            jnp.round(end / self.unit) for end in (self.lower, self.upper, self.cutoff)
        )
        scores = jnp.round(log_ratios(problem)[self.interval] / self.unit)

        def move(total: Array, time: Array) -> Array:
            decided = (total <= lower) | (total >= upper)
            declared = jnp.where(decided, total >= upper, total >= cutoff).astype(jnp.int32)
            stops = decided | (time + self.interval > problem.horizon)
            return jnp.where(stops, declared, _waiting.move_of(self.interval, Action.SAMPLE))

        def advance(total: Array, time: Array, last: Array, delay: Array, seen: Array) -> tuple:
            total += scores[last, seen]
            return move(total, time + delay), total

        start = jnp.zeros_like(scores[0, 0])
        return Following(valid, move(start, jnp.int32(0)), start, advance)


def log_ratios(problem: Problem) -> Array:
    """Return what the test makes of each sample, by delay, last state and new state."""
    blind = _waiting.tabulate(eqx.tree_at(lambda p: p.hazard, problem, 0 * problem.hazard))
    ratios = jnp.log(blind.moves_1) - jnp.log(blind.moves_0)
    return jnp.where(jnp.isnan(ratios), 0, ratios)


def cutoffs(levels: int, count: int) -> np.ndarray:
    """Return levels spread evenly between the thresholds."""
    return np.round(levels * (np.arange(count) + 0.5) / count).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def least_risks(
    levels: int,
    count: int,
    problem: Problem,
    prior: Array,
    state: Array,
    tests: tuple[Array, Array],
) -> tuple[Array, Array, Array]:
    """For each interval and unit, return the least risk, with its starting level and its cutoff.

    The thresholds are at levels 0 and `levels`. One backward pass gives the risk from every
    starting level, so it tries every pair of thresholds that far apart.
    """
    problem = prepared(problem)[0]
    states, dtype = problem.states, problem.hazard.dtype
    waiting, ratios = _waiting.tabulate(problem), log_ratios(problem)
    # Risks are by hypothesis, state, level and cutoff, and net of the delay cost so far.
    errors = jnp.diag(jnp.stack([problem.false_alarm_cost, problem.miss_cost]))[:, ::-1]
    beyond = jnp.broadcast_to(errors.T[..., None, None, None], (2, 2, states, levels, count))
    declares_1 = np.arange(1, levels)[:, None] >= cutoffs(levels, count)
    at_last = jnp.where(declares_1, beyond[1, :, :, 1:], beyond[0, :, :, 1:])
    rows = jnp.arange(2 * states, dtype=jnp.int32).reshape(2, 1, states) * (3 * levels - 1)

    def tune(test: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        interval, unit = test
        scores = jnp.clip(jnp.round(ratios[interval] / unit), -levels, levels).astype(jnp.int32)
        starts = ((rows + levels + scores) * count).reshape(-1, states)
        chances = jnp.concatenate([waiting.moves_0[interval], waiting.moves_1[interval]])
        samples = problem.horizon // interval
        paid = problem.sample_cost + problem.delay_cost * interval

        def earlier(done: Array, later: Array) -> Array:
            time = (samples - 1 - done) * interval
            events = _waiting.event_cost(
                problem, time, waiting.event[interval], waiting.event_step[interval]
            )
            direct = jnp.stack([jnp.full(states, paid), events + waiting.survival[interval] * paid])
            direct = jnp.broadcast_to(direct.reshape(-1, 1), (2 * states, (levels - 1) * count))
            padded = jnp.concatenate([beyond[0], later, beyond[1]], axis=2)
            return add_windows(direct, padded.ravel(), starts, [chances]).reshape(later.shape)

        def some(so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            done, later = so_far
            until = jnp.minimum(done + _SAMPLES_AT_ONCE, samples)
            risks = lax.fori_loop(done, until, earlier, later)
            # Unless delay is waived, risks that have settled stay so at all earlier times.
            settled = (jnp.abs(risks - later) <= 8 * jnp.finfo(dtype).eps * risks).all()
            return jnp.where(settled & (not problem.delay_waived_on_event), samples, until), risks

        first = jnp.int32(0), at_last
        risks = lax.while_loop(lambda so_far: so_far[0] < samples, some, first)[1][:, state]
        risks = ((1 - prior) * risks[0] + prior * risks[1]).astype(dtype)
        start, cutoff = jnp.divmod(risks.argmin(), count)
        return risks.min(), start + 1, jnp.asarray(cutoffs(levels, count))[cutoff]

    return lax.map(tune, tests)
