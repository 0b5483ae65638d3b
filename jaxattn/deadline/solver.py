"""The optimal policy, by backward induction over belief, last state and time.

With Q = diag(1 - hazard) P1, S_d the row sum of Q^d at state x, and E_d the expected cost of an
event within d steps, the least risk V(m, x, t) at belief m is the least of

    declare after d >= 0:  m*E_d + Cd*(t + d)*(1 - m + m*S_d) + min(C1*m*S_d, C0*(1 - m))
    sample after d >= 1:   m*E_d + sum over y of w_y*(Cs + V(m*Q^d(x, y)/w_y, y, t + d))

where w_y = (1 - m)*P0^d(x, y) + m*Q^d(x, y). V is concave in m, so interpolating it on a grid
bounds it from below, and the exact risk of the policy found there bounds it from above.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import cast, chunked_map, common_dtype
from jaxattn._numerics.checks import (
    Requirement,
    enforce,
    is_concrete,
    not_negative,
    on_host,
    whole_number,
)
from jaxattn._numerics.status import first_fault
from jaxattn.deadline import _arguments, _induction
from jaxattn.deadline._lower import NARROWEST_STRIP
from jaxattn.deadline._questions import ask, best_move
from jaxattn.deadline.policy import Policy
from jaxattn.deadline.problem import COSTS, Problem, costs_of, requirements, too_large, with_costs
from jaxattn.deadline.status import Status

T = TypeVar("T")
TOLERANCE = 1e-3
MOST_POINTS = 65_536
# Between the grid's beliefs, the gap can be wider than at any of them.
_MARGIN = 2
_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT, _NODES_BY_DEFAULT = 512, 4096, 1 << 18
_FEWEST_STEPS_TO_SETTLE = 512


class Sweep(NamedTuple):
    """For each setting: the risk, a bound on the least possible, the first move and a `Status`."""

    risk: Array
    lower: Array
    action: Array
    delay: Array
    status: Array

    @property
    def converged(self) -> Array:
        """Whether the status is OK."""
        return self.status == Status.OK


def _first_points(problem: Problem, points: int | None, tolerance: float) -> int:
    if not isinstance(problem, Problem) or problem.kernel_0.ndim != 2:
        raise ValueError("problem must be one deadline.Problem; for many, use jax.vmap")
    enforce(requirements(on_host(problem)))
    enforce([Requirement("tolerance", tolerance, on_host(tolerance) > 0, "positive")])
    if points is None:
        # A small problem gets a fine grid, since compiling takes longer than solving it.
        each = _NODES_BY_DEFAULT / ((problem.horizon + 1) * problem.states)
        points = min(max(2 ** math.floor(math.log2(each)), _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)
    points = whole_number("points", points, MOST_POINTS)
    points = -(-points // NARROWEST_STRIP) * NARROWEST_STRIP
    # Learning that the bounds never settle could take long, so a coarse grid must fit whole.
    if not _induction.fits(problem, min(points, _FEWEST_BY_DEFAULT)):
        raise _too_large(problem, points)
    return points


def _too_large(problem: Problem, points: int) -> ValueError:
    return ValueError(f"with {points:,} points, {too_large(problem)}")


def _with_horizon(problem: Problem, horizon: int) -> Problem:
    return problem if horizon == problem.horizon else dataclasses.replace(problem, horizon=horizon)


def _finer(problem: Problem, points: int, shortfall: float) -> int:
    """Return the next grid to try, or 0. The widest gap falls about as fast as the spacing."""
    wanted = points * (2 if shortfall < 1.8 else 4 if shortfall < 8 else 8)
    possible = (n for n in (wanted, wanted // 2, wanted // 4) if points < n <= MOST_POINTS)
    return next((n for n in possible if _induction.fits(problem, n, policies=4)), 0)


@jax.jit
def _status(gap: Array, tolerance: Array) -> Array:
    faults = {
        Status.BAD_PROBLEM: jnp.isnan(gap),
        Status.NOT_CONVERGED: ~(_MARGIN * gap <= tolerance),
    }
    return first_fault(0, faults)


def _solve(problem: Problem, points: int, tolerance: Array, interval: Array) -> Policy:
    # Without weak types, Python numbers and arrays share one compilation.
    problem = cast(problem, common_dtype(problem))
    plans, gap = _induction.induce(points, lax.stop_gradient(problem), interval)
    return Policy(problem, interval, gap, tolerance, _status(gap, tolerance), plans)


def _until_settled(
    attempt: Callable[[Problem], tuple[T, Array]], problem: Problem, steps: int, points: int
) -> T | None:
    """Go back from the horizon by `steps`, then twice as far, and so on, until the bounds settle.

    Return None if the tables outgrow the device first.
    """
    while 2 * steps <= problem.horizon and not problem.delay_waived_on_event:
        last = _with_horizon(problem, steps)
        if not _induction.fits(last, points):
            return None
        result, settled = attempt(last)
        if not is_concrete(settled):
            break
        if settled.all():
            return result
        del result
        steps *= 2
    return attempt(problem)[0] if _induction.fits(problem, points) else None


def _has_settled(policy: Policy, horizon: int) -> Array:
    if policy.problem.horizon == horizon:
        return jnp.array(True)
    return _induction.has_settled(lax.stop_gradient(policy.problem), policy.plans)


def solve(
    problem: Problem,
    *,
    tolerance: float = TOLERANCE,
    points: int | None = None,
    interval: int | None = None,
) -> Policy:
    """Find the policy of least risk, for every belief, last state and time.

    Args:
        problem: The model and the costs.
        tolerance: How far apart the bounds may be at time 0, relative to the risk. The grid is
            refined until its own beliefs meet half of that, but not under `jit` or `vmap`.
        points: The number of beliefs in the first grid, rounded up to a multiple of 128. The
            default is 512, and up to 4,096 for small problems.
        interval: If given, each sample must come exactly this many steps after the last.
    """
    size = _first_points(problem, points, tolerance)
    if interval is not None:
        interval = whole_number("interval", interval, max(problem.horizon, 1))
    limit = jnp.asarray(tolerance, common_dtype(problem))

    def attempt(last: Problem) -> tuple[Policy, Array]:
        policy = _solve(last, size, limit, jnp.int32(interval or 0))
        whole = dataclasses.replace(policy, problem=cast(problem, limit.dtype))
        return whole, _has_settled(policy, problem.horizon)

    policy = _until_settled(attempt, problem, _FEWEST_STEPS_TO_SETTLE, size)
    if policy is None:
        raise _too_large(problem, size)
    while is_concrete(policy.status) and int(policy.status) == Status.NOT_CONVERGED:
        steps = problem.horizon - policy.plans.skipped(problem)
        size = _finer(_with_horizon(problem, steps), size, _MARGIN * float(policy.gap) / tolerance)
        if not size or (finer := _until_settled(attempt, problem, max(steps, 1), size)) is None:
            break
        policy = finer
    return policy


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep(
    points: int, horizon: int, tolerance: Array, settings: tuple[Array, ...], problem: Problem
) -> tuple[Sweep, Array]:
    """Also say where `problem` is long enough to stand for this horizon."""

    def one(setting: tuple[Array, ...]) -> tuple[Sweep, Array]:
        prior, state, *costs = setting
        policy = _solve(with_costs(problem, costs), points, tolerance, jnp.int32(0))
        (action, delay, risk), (lower, _) = ask(policy, best_move, prior, state, 0)
        faults = {Status.BAD_PROBLEM: jnp.isnan(lower), Status.NOT_CONVERGED: jnp.isnan(risk)}
        found = Sweep(risk, lower, action, delay, first_fault(0, faults))
        return found, _has_settled(policy, horizon)

    return chunked_map(one, (settings,), _induction.at_once(problem, points))


def sweep(
    problem: Problem,
    prior: ArrayLike,
    state: ArrayLike,
    *,
    tolerance: float = TOLERANCE,
    points: int | None = None,
    **costs: ArrayLike,
) -> Sweep:
    """Solve for many settings of the costs, in bounded memory.

    Each keyword replaces one of the problem's costs by an array. These broadcast with each other,
    and with `prior` and `state`. Settings that miss the tolerance are solved again on a finer grid.
    """
    size = _first_points(problem, points, tolerance)
    if unknown := sorted(set(costs) - set(COSTS)):
        raise ValueError(f"{unknown[0]} is not a cost; the costs are {', '.join(COSTS)}")
    given = dict(zip(COSTS, costs_of(problem), strict=True))
    given |= {name: _arguments.numbers(name, value) for name, value in costs.items()}
    enforce([not_negative(name, on_host(value)) for name, value in given.items()])
    start = _arguments.situation({"prior": None, "state": problem.states - 1}, prior, state)
    arrays = jnp.broadcast_arrays(*start, *given.values())
    dtype = common_dtype((problem, given))
    settings = tuple(array.ravel().astype(dtype) for array in arrays)
    limit = jnp.asarray(tolerance, dtype)

    def solved(size: int, settings: tuple[Array, ...]) -> Sweep | None:
        attempt = functools.partial(_sweep, size, problem.horizon, limit, settings)
        return _until_settled(attempt, problem, _FEWEST_STEPS_TO_SETTLE, size)

    found = solved(size, settings)
    if found is None:
        raise _too_large(problem, size)
    shortest = _with_horizon(problem, min(problem.horizon, 2 * _FEWEST_STEPS_TO_SETTLE))
    while is_concrete(found.status):
        again = np.flatnonzero(np.asarray(found.status) == Status.NOT_CONVERGED)
        size = again.size and _finer(shortest, size, shortfall=2)
        if not size or (finer := solved(size, tuple(array[again] for array in settings))) is None:
            break
        found = Sweep(*(old.at[again].set(new) for old, new in zip(found, finer, strict=True)))
    return Sweep(*(array.reshape(arrays[0].shape) for array in found))
