"""Simpler rules to compare the policy with. Each is tuned for the true risk, prior and state."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import common_dtype
from jaxattn._numerics.checks import is_concrete, on_host
from jaxattn.deadline import _waiting, wald
from jaxattn.deadline.policy import Policy
from jaxattn.deadline.problem import Problem, prepared
from jaxattn.deadline.simulation import Following, checked_start
from jaxattn.deadline.solver import solve
from jaxattn.deadline.status import Action

# The distances between Wald's thresholds that are tried first, in log likelihood ratio.
_WIDTHS = 0.1 * 1.6 ** np.arange(13)
_ROUGH, _FINE = (64, 3), (256, 9)  # levels between the thresholds, and cutoffs
_INTERVALS_REFINED = 3


class Declaration(eqx.Module):
    """Declaring this hypothesis at time 0."""

    problem: Problem
    hypothesis: Array

    def follow(self, prior: Array, state: Array) -> Following:
        """Begin a simulated run."""
        move = jnp.asarray(self.hypothesis, jnp.int32)
        return Following(prepared(self.problem)[1], move, (), lambda *_: (move, ()))


class Baseline(NamedTuple):
    """A rule that `simulate` can follow, and its exact risk."""

    rule: Policy | wald.WaldTest | Declaration
    risk: Array


def _start(problem: Problem, prior: ArrayLike, state: ArrayLike) -> tuple[float, int]:
    start = checked_start(problem, prior, state)
    if not is_concrete((problem, start)):
        raise ValueError(
            "tuning a baseline needs concrete values; call it outside jit, vmap or grad"
        )
    return float(start[0]), int(start[1])


def declare_at_once(problem: Problem, prior: ArrayLike, state: ArrayLike = 0) -> Baseline:
    """Declare whichever hypothesis risks less, with no sample and no wait."""
    belief, costs = _start(problem, prior, state)[0], on_host(problem)
    risks = np.array([belief * costs.miss_cost, (1 - belief) * costs.false_alarm_cost])
    rule = Declaration(problem, jnp.asarray(risks.argmin(), jnp.int32))
    return Baseline(rule, jnp.asarray(risks.min(), common_dtype(problem)))


def best_fixed_interval(
    problem: Problem, prior: ArrayLike, state: ArrayLike, *, points: int | None = None
) -> Baseline:
    """Sample at the best fixed interval, which is the rule's `interval`, and stop optimally.

    The rule knows all that the optimal policy knows, and may wait before declaring. So what it
    loses is the worth of timing each sample.
    """
    start = _start(problem, prior, state)
    free = solve(problem, points=points, tolerance=math.inf)
    if not problem.horizon:
        return Baseline(free, free.risk(*start))
    # No interval does better than a first sample after it, and then a free choice of times.
    floors = np.asarray(free.risk_by_move(*start))[1:, Action.SAMPLE] * (1 - 2 * float(free.gap))
    best = None
    for index in np.argsort(floors, kind="stable"):
        if best and floors[index] >= best.risk:
            break
        policy = solve(problem, points=free.points, tolerance=math.inf, interval=int(index) + 1)
        found = Baseline(policy, policy.risk(*start))
        best = found if best is None or found.risk < best.risk else best
    assert best is not None
    return best


def best_sprt(problem: Problem, prior: ArrayLike, state: ArrayLike) -> Baseline:
    """Tune a `WaldTest`: its interval, its thresholds, and its cutoff at the horizon.

    If no such test beats declaring at once, that is the rule.
    """
    start, at_once = _start(problem, prior, state), declare_at_once(problem, prior)
    if not problem.horizon:
        return at_once
    dtype = common_dtype(problem)

    def tried(
        sizes: tuple[int, int], intervals: np.ndarray, widths: np.ndarray
    ) -> list[np.ndarray]:
        intervals, units = np.broadcast_arrays(intervals[:, None], widths / sizes[0])
        tests = intervals.ravel().astype(np.int32), units.ravel().astype(dtype)
        found = wald.least_risks(*sizes, problem, *start, tests)
        return [np.reshape(part, units.shape) for part in (*on_host(found), *tests)]

    # No interval is worth trying whose first wait costs more than declaring at once.
    sound = prepared(problem)[0]
    under_0, under_1 = on_host(_waiting.waiting_risks(sound, _waiting.tabulate(sound)))
    floors = (1 - start[0]) * under_0[:, 0] + start[0] * under_1[:, start[1]]
    longest = max(np.flatnonzero(floors <= float(at_once.risk))[-1], 1)
    rough = tried(_ROUGH, np.arange(1, longest + 1), _WIDTHS)[0]
    leaders = np.argsort(rough.min(1), kind="stable")[:_INTERVALS_REFINED]
    widths = _WIDTHS[rough[leaders].argmin(1), None] * 1.6 ** np.linspace(-1, 1, 9)
    fine = tried(_FINE, leaders + 1, widths)
    risk, level, cutoff, interval, unit = (part.ravel()[fine[0].argmin()] for part in fine)
    if risk >= at_once.risk:
        return at_once
    ends = (jnp.asarray(unit * (end - level), dtype) for end in (0, _FINE[0], cutoff))
    test = wald.WaldTest(problem, jnp.asarray(interval), jnp.asarray(unit), *ends)
    return Baseline(test, jnp.asarray(risk))
