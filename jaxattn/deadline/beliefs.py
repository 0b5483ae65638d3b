"""Beliefs in hypothesis 1, from samples and from the event's not having come.

A sample of state y, d steps after one of state x, multiplies the odds by Q^d(x, y)/P0^d(x, y),
where Q = diag(1 - hazard) P1. Surviving d steps with no sample multiplies them by Q^d's row sum.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.checks import Requirement, as_cause, enforce, is_concrete, on_host, spoil
from jaxattn.deadline import _arguments, _waiting
from jaxattn.deadline.problem import Problem, prepared

# The log of zero, but finite so that derivatives are.
_NEVER = -1e30


class ImpossibleObservation(ValueError):
    """Observation number `index` has probability 0, given the prior and those before it."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class Forecast(NamedTuple):
    """What a sample may bring. The last axis has each state, and then the event."""

    probabilities: Array
    beliefs: Array


class _Scaled(NamedTuple):
    """Chances as digits*2^exponent, so that an unlikely path never looks impossible."""

    digits: Array
    exponent: Array

    @classmethod
    def of(cls, chances: Array, exponent: Array | float = 0) -> "_Scaled":
        shift = jnp.floor(jnp.log2(lax.stop_gradient(jnp.where(chances > 0, chances, 1))))
        return cls(chances / 2**shift, jnp.where(chances > 0, exponent + shift, _NEVER))

    def times(self, kernel: "_Scaled") -> "_Scaled":
        exponents = self.exponent[..., None] + kernel.exponent
        largest = exponents.max(-2)
        terms = self.digits[..., None] * kernel.digits * 2 ** (exponents - largest[..., None, :])
        return _Scaled.of(terms.sum(-2), largest)

    def log(self, over_exponent: Array | float = 0) -> Array:
        possible = self.digits > 0
        size = (self.exponent - over_exponent) * math.log(2)
        return jnp.where(possible, jnp.log(jnp.where(possible, self.digits, 1)) + size, _NEVER)


def _posterior(prior: Array, log_0: Array, log_1: Array) -> Array:
    """Apply Bayes' rule to log likelihoods. A certain prior stays as it is."""
    largest = lax.stop_gradient(jnp.maximum(log_0, log_1))
    for_0, for_1 = (1 - prior) * jnp.exp(log_0 - largest), prior * jnp.exp(log_1 - largest)
    total = for_0 + for_1
    return jnp.where(total > 0, for_1 / jnp.where(total > 0, total, 1), prior)


def _kernels(problem: Problem) -> Array:
    return jnp.stack([problem.kernel_0, (1 - problem.hazard)[:, None] * problem.kernel_1])


def _record_limits(problem: Problem) -> dict[str, int | None]:
    return {"prior": None, "times": problem.horizon, "states": problem.states - 1}


@jax.jit
def _filter(problem: Problem, *arrays: Array) -> Array:
    causes = as_cause(problem), arrays[0]
    problem, sound = prepared(problem)
    dtype, kernels = problem.hazard.dtype, _Scaled.of(_kernels(problem))
    valid, priors, times, states = _arguments.made_safe(_record_limits(problem), arrays, dtype)
    valid = sound & valid.all() & (jnp.diff(times) > 0).all()

    def step(chances: _Scaled, seen: Array) -> tuple[_Scaled, Array]:
        chances = chances.times(kernels)
        restart = _Scaled.of((jnp.arange(problem.states) == seen).astype(dtype))
        found = _Scaled(chances.digits[:, seen], chances.exponent[:, seen])
        # Only the ratio matters, and logs that stay small keep more digits.
        logs = found.log(found.exponent.max())
        return jax.tree.map(functools.partial(jnp.where, seen >= 0), restart, chances), logs

    by_time = jnp.full(problem.horizon + 1, -1, jnp.int32).at[times].set(states)
    nothing = _Scaled.of(jnp.zeros((2, problem.states), dtype))
    logs = jnp.cumsum(lax.scan(jax.checkpoint(step), nothing, by_time)[1][times].at[0].set(0), 0)
    prior = priors[0]
    possible = ((logs[:, 0] > _NEVER / 2) & (prior < 1)) | ((logs[:, 1] > _NEVER / 2) & (prior > 0))
    return spoil(_posterior(prior, *logs.T), ~(valid & possible), causes)


def filter_beliefs(
    problem: Problem, prior: ArrayLike, times: ArrayLike, states: ArrayLike
) -> Array:
    """Return the belief after each observation, given that the event has not come by then.

    The first observation is the known starting state, at which the prior holds. Under a trace,
    beliefs are NaN from an impossible observation on.
    """
    times, states = _arguments.numbers("times", times), _arguments.numbers("states", states)
    if times.ndim != 1 or times.shape != states.shape or not times.size:
        raise ValueError(
            "times and states must be lists of one length, beginning with the starting state, "
            f"but have shapes {times.shape} and {states.shape}"
        )
    arrays = _arguments.situation(
        _record_limits(problem), _arguments.scalar("prior", prior), times, states
    )
    if is_concrete(times):
        given = np.asarray(times).astype(int)
        for index in np.flatnonzero(np.diff(given) <= 0)[:1] + 1:
            raise ValueError(
                f"times must rise, but time {given[index]} at index {index} "
                f"follows time {given[index - 1]}"
            )
    beliefs = _filter(problem, *arrays)
    if is_concrete(fixed := lax.stop_gradient(beliefs)):
        for index in np.flatnonzero(np.isnan(fixed))[:1]:
            when, seen = (np.asarray(part).astype(int) for part in (times, states))
            raise ImpossibleObservation(
                f"the observation at index {index} is impossible under both hypotheses, given the "
                f"prior and those before it: state {seen[index]} at time {when[index]}, "
                f"after state {seen[index - 1]} at time {when[index - 1]}",
                int(index),
            )
    return beliefs


def _delay_limits(problem: Problem) -> dict[str, int | None]:
    return {"belief": None, "state": problem.states - 1, "delay": problem.horizon}


def _checked(problem: Problem, *values: ArrayLike) -> tuple[Array, ...]:
    return _arguments.situation(_delay_limits(problem), *values)


def _safe(problem: Problem, arrays: tuple[Array, ...]) -> tuple[Problem, Array, list[Array]]:
    problem, sound = prepared(problem)
    valid, *safe = _arguments.made_safe(_delay_limits(problem), arrays, problem.hazard.dtype)
    return problem, ~(sound & valid), safe


@jax.jit
def _after_survival(problem: Problem, *arrays: Array) -> Array:
    cause = as_cause(problem) + arrays[0]
    problem, failed, (belief, state, delay) = _safe(problem, arrays)
    kernel, start = _Scaled.of(_kernels(problem)[1].T), _Scaled.of(jnp.ones_like(problem.hazard))
    logs = lax.scan(
        lambda now, _: (now.times(kernel), now.log()), start, length=problem.horizon + 1
    )
    survival = logs[1][delay, state]
    impossible = (belief == 1) & (survival < _NEVER / 2)
    return spoil(_posterior(belief, jnp.zeros_like(survival), survival), failed | impossible, cause)


def belief_given_survival(
    problem: Problem, belief: ArrayLike, state: ArrayLike, delay: ArrayLike
) -> Array:
    """Return the belief `delay` steps after a sample, with no other sample and no event."""
    arrays = _checked(problem, belief, state, delay)
    later = _after_survival(problem, *arrays)
    found, given = on_host((lax.stop_gradient(later), arrays[2]))
    enforce([Requirement("delay", given, found == found, "one that can be survived at belief 1")])
    return later


@jax.jit
def _forecast(problem: Problem, *arrays: Array) -> tuple[Forecast, Array, Array]:
    cause = as_cause(problem) + arrays[0]
    problem, failed, (belief, state, delay) = _safe(problem, arrays)
    waiting = _waiting.tabulate(problem)
    moves_0, moves_1, survival, event = (table[delay, state] for table in waiting[:4])
    under_0 = jnp.concatenate([moves_0, jnp.zeros_like(event)[..., None]], -1)
    under_1 = jnp.concatenate([moves_1, event[..., None]], -1)
    prior = belief[..., None]
    chances = (1 - prior) * under_0 + prior * under_1
    beliefs = jnp.where(chances > 0, prior * under_1 / jnp.where(chances > 0, chances, 1), prior)
    change = belief * (1 - belief) * abs(under_1 - under_0).sum(-1)
    by_outcome = (spoil(part, failed[..., None], cause[..., None]) for part in (chances, beliefs))
    return Forecast(*by_outcome), spoil(change, failed, cause), spoil(survival, failed, cause)


def forecast(problem: Problem, belief: ArrayLike, state: ArrayLike, delay: ArrayLike) -> Forecast:
    """Return the distribution of the belief after a sample planned `delay` steps ahead."""
    return _forecast(problem, *_checked(problem, belief, state, delay))[0]


def surprise(problem: Problem, belief: ArrayLike, state: ArrayLike, delay: ArrayLike) -> Array:
    """Return the mean absolute change of belief from a sample, or the event that pre-empts it."""
    return _forecast(problem, *_checked(problem, belief, state, delay))[1]


def suspense(problem: Problem, state: ArrayLike, delay: ArrayLike) -> Array:
    """Return the chance, under hypothesis 1, of no event within `delay` steps from a state."""
    return _forecast(problem, *_checked(problem, 1.0, state, delay))[2]
