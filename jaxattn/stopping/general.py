"""Optimal stopping for any cost of time, any path of posterior variance, and a deadline.

However the information arrives, the posterior mean of the difference in value is a Brownian
motion on the clock of the variance resolved so far. It is best to stop when it reaches +-k(t).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import eager
from jaxattn._numerics.arrays import as_parameter, cast, common_dtype, frozen
from jaxattn._numerics.checks import (
    Requirement,
    all_hold,
    as_cause,
    enforce,
    finite,
    is_concrete,
    not_negative,
    on_host,
    positive,
    shield,
    spoil,
    whole_number,
)
from jaxattn._numerics.functions import as_tree, refreshed
from jaxattn._numerics.status import Solved, StatusCode, first_fault
from jaxattn.stopping import _profile
from jaxattn.stopping._marching import Marched, Steps, march
from jaxattn.stopping._schedule import Schedule, TimeFunction, floored

_INTERVALS = 384
HIGHEST_RESOLUTION = 16
_TOLERANCE = 1e-3


class Status(StatusCode):
    """The values of a solution's `status`."""

    OK = 0, "ok"
    NOT_CONVERGED = (
        1,
        "at some times the error is over 1e-3, and the boundary is NaN; raise resolution, "
        "or use float64",
    )
    BAD_PROBLEM = (
        10,
        "the cost, the variance or the deadline is invalid; solve outside the trace to see which",
    )


class Solution(Solved):
    """The optimal rule. Where it could not be found to about 1e-3, its numbers are NaN.

    Attributes:
        times: The times of the solver's mesh.
        error: The estimated relative error of the boundary at each, in height or in timing.
        status: A value of `Status`.
    """

    times: Array
    error: Array
    status: Array
    _premium_error: Array
    _schedule: Schedule
    _shift: Array
    _places: Array
    _table: Array  # log k, then the profile over k, at each time
    _cause: Array  # depends on all of the problem, to carry a failure's derivative

    def _row(self, t: Array, columns: slice, error: Array) -> tuple[Array, Array]:
        """Interpolate by cubics with continuous slopes. Also say where that is inaccurate."""
        places, table = self._places, self._table[:, columns]
        inside = jnp.clip(t, self.times[0], self.times[-1])
        left = 1 - inside / self._schedule.deadline
        place = jnp.log((inside + self._shift) / floored(left))
        i = jnp.searchsorted(places[1:-1], place, method="scan_unrolled")
        widths = jnp.maximum(jnp.diff(places), jnp.finfo(t.dtype).eps)[:, None]
        chords = jnp.diff(table, axis=0) / widths
        inner = (chords[1:] * widths[:-1] + chords[:-1] * widths[1:]) / (widths[1:] + widths[:-1])
        slopes = jnp.concatenate([chords[:1], inner, chords[-1:]])
        u = (place - places[i])[..., None] / widths[i]
        bulge = (1 - u) * ((slopes[i] - chords[i]) * (1 - u) - (slopes[i + 1] - chords[i]) * u)
        inaccurate = ~(jnp.maximum(error[i], error[i + 1]) <= _TOLERANCE)
        return table[i] + widths[i] * u * (chords[i] + bulge), inaccurate

    def belief(self, t: ArrayLike) -> Array:
        """Return k(t), the boundary on the difference of the posterior means.

        It is 0 from the deadline on, and infinite while time is free.
        """
        t = as_parameter(t)
        enforce([not_negative("t", on_host(t))])
        return _belief(self, t)

    def value(self, difference: ArrayLike = 0.0, t: ArrayLike = 0.0) -> Array:
        """Return the expected payoff from t on, above the average of the two posterior means.

        `difference` is that of the posterior means, so at t = 0 that of the prior means.
        """
        difference, t = as_parameter(difference), as_parameter(t)
        enforce([finite("difference", on_host(difference)), not_negative("t", on_host(t))])
        return _value(self, difference, t)


def _boundary(solution: Solution, t: Array) -> tuple[Array, Array, Array]:
    """Return the boundary as solved, whether it is inaccurate, and whether time is free."""
    schedule, last = solution._schedule, solution.times[-1]
    row, inaccurate = solution._row(t, slice(0, 1), solution.error)
    _, rho, cost = schedule.rates(jnp.maximum(t, solution.times[0]))
    steady = floored(rho) / (4 * floored(cost))
    has_end, after = schedule.deadline < jnp.inf, t > last
    end = jnp.where(has_end, schedule.deadline, 2 * last)
    left = jnp.where(after & (t < end), (end - t) / floored(end - last), 1)
    closing = jnp.where(t < schedule.deadline, jnp.exp(row[..., 0]) * jnp.sqrt(left), 0)
    boundary = jnp.where(after & ~has_end, steady, closing)
    return boundary, inaccurate, (cost == 0) & (rho > 0) & (t < schedule.deadline)


@eager.jit()
def _belief(solution: Solution, t: Array) -> Array:
    t, invalid = t.astype(solution.times.dtype), solution.status == Status.BAD_PROBLEM
    failed = invalid | ~(t >= 0)
    boundary, inaccurate, free = _boundary(shield(solution, invalid), jnp.where(failed, 0, t))
    boundary = jnp.where(free, jnp.inf, boundary)
    return spoil(boundary, failed | inaccurate & ~free, (solution._cause, t))


@eager.jit()
def _value(solution: Solution, difference: Array, t: Array) -> Array:
    size, t = jnp.broadcast_arrays(*cast((jnp.abs(difference), t), solution.times.dtype))
    causes, invalid = (solution._cause, size, t), solution.status == Status.BAD_PROBLEM
    failed = invalid | ~((t >= 0) & (size < jnp.inf))
    solution, size, t = (
        shield(solution, invalid),
        jnp.where(failed, 0, size),
        jnp.where(failed, 0, t),
    )
    boundary = _boundary(solution, t)[0]
    profile, inaccurate = solution._row(t, slice(1, None), solution._premium_error)
    premium = boundary * _profile.evaluate(profile, size / floored(boundary))
    return spoil((size + jnp.maximum(premium, 0)) / 2, failed | inaccurate, causes)


def steps_back(schedule: Schedule, x: Array) -> Steps:
    """Return the steps that end at each x, from the last to the first."""
    _, rho, cost = schedule.rates(schedule.time(x[::-1]))
    length = jnp.append(schedule.lengths(x), schedule.time_left(x[-1]))[::-1]
    stretch = jnp.append(jnp.inf, length[1:] / floored(length[:-1]))
    return Steps(floored(length * rho), 2 * length * cost, stretch)


def _both_meshes(schedule: Schedule, x: Array, points: int) -> tuple[Marched, Marched]:
    """Solve on x and on every other point of it, in one loop. Return both at the shared times."""
    runs = [steps_back(schedule, x[::every]) for every in (1, 2)]
    marched = march(jax.tree.map(lambda *parts: jnp.concatenate(parts), *runs), points)
    fine = jax.tree.map(lambda leaf: leaf[: x.size][::-2], marched)
    return fine, jax.tree.map(lambda leaf: leaf[x.size :][::-1], marched)


def requirements(schedule: Schedule, t: Array) -> list[Requirement]:
    """Return what the cost, the variance and the deadline must be, judged at the times t."""
    variance, rho, cost = schedule.rates(t)
    resolved = ((rho[1:] + rho[:-1]) / 2 * jnp.diff(t)).sum()
    fall = variance[0] - variance[-1]
    jumps = jnp.abs(resolved - fall) > 0.02 * fall + 8 * jnp.finfo(t.dtype).eps * variance[0]
    return [
        Requirement("cost", cost.min(), (cost >= 0).all(), "0 or more at all times"),
        Requirement("variance", variance.min(), (variance >= 0).all(), "0 or more at all times"),
        Requirement("the slope of variance", -rho.min(), (rho >= 0).all(), "0 or less"),
        Requirement("the fall in variance", fall, ~jumps, "continuous, with no jump"),
        Requirement("the deadline", schedule.deadline, schedule.deadline > 0, "positive"),
    ]


@eager.jit()
def _solve(given: Schedule, resolution: int) -> tuple[Solution, list[Requirement]]:
    dtype = given.deadline.dtype
    x = given.mesh(2 * _INTERVALS * resolution + 1)
    checks = frozen(requirements(given, lax.stop_gradient(given.time(x))))
    failed = ~all_hold(checks) | (not callable(given.cost) and ~(given.cost > 0))
    # The user's functions are asked only about real times, or their derivatives would be NaN.
    x = jnp.where(failed, jnp.linspace(-1, 1, x.size, dtype=dtype), x)
    functions = shield((given.cost, given.variance), failed)
    schedule = Schedule(*functions, jnp.where(failed, jnp.inf, given.deadline), failed)
    fine, coarse = _both_meshes(schedule, x, 36 + 4 * resolution if dtype == jnp.float64 else 24)
    tables = [
        jnp.column_stack([jnp.log(run.boundary), run.profile / run.boundary[:, None]])
        for run in (fine, coarse)
    ]
    # The steps are of second order, so extrapolating removes most of this difference.
    change = (tables[0] - tables[1]) / 3
    t = schedule.time(x[::2])
    _, rho, cost = schedule.rates(t)
    # Where the boundary is steep, an error in its height is a far smaller one in its timing.
    steepness = jnp.abs(jnp.diff(tables[0][:, 0])) / floored(jnp.diff(t))
    steepness = jnp.maximum(
        jnp.append(steepness, steepness[-1]), jnp.append(steepness[0], steepness)
    )
    time_scale = jnp.interp(0.7 * t, t, fine.boundary) ** 2 / (3 * floored(rho))
    leniency = 1 + steepness * time_scale
    doubt = lax.cummax(jnp.where(cost > 0, fine.doubt / leniency, 0), reverse=True)
    error = jnp.where(fine.doubt < 1, jnp.abs(change[:, 0]) / leniency + doubt, 1)
    premium_error = jnp.abs(fine.profile - coarse.profile)[:, 0] / (3 * fine.profile[0, 0])
    premium_error += doubt / 30
    unsteady = jnp.abs(4 * cost[-1] * fine.boundary[-1] / floored(rho[-1]) - 1) > _TOLERANCE
    error = error.at[-1].add((schedule.deadline == jnp.inf) & unsteady & (rho[-1] > 0))

    # Only a function's values lead to what it closes over.
    cause = as_cause((given, Schedule(*functions, given.deadline).rates(lax.stop_gradient(t))))
    shift = lax.stop_gradient(t[4])
    places = jnp.log(t + shift) + jnp.log1p(jnp.exp(x[::2]) / schedule.deadline)
    errors = lax.stop_gradient(spoil(jnp.stack([error * (cost > 0), premium_error]), failed))
    inaccurate = ~(errors[0] <= _TOLERANCE).all()
    status = first_fault(0, {Status.BAD_PROBLEM: failed, Status.NOT_CONVERGED: inaccurate})
    private = (errors[1], schedule, shift, places, tables[0] + change, cause)
    return Solution(t, errors[0], status, *private), checks


def checked_schedule(
    cost: ArrayLike | TimeFunction, variance: TimeFunction, deadline: ArrayLike, resolution: int
) -> tuple[Schedule, int]:
    """Check the arguments of a solver."""
    resolution = whole_number("resolution", resolution, HIGHEST_RESOLUTION)
    if not callable(variance):
        raise ValueError(f"variance must be a function of time, but is {variance!r}")
    deadline = as_parameter(deadline)
    cost = refreshed(as_tree(cost)) if callable(cost) else as_parameter(cost)
    numbers = {"deadline": deadline} | ({} if callable(cost) else {"cost": cost})
    for name, number in on_host(numbers).items():
        if number.ndim:
            raise ValueError(f"{name} must be one number; use jax.vmap for several")
        waived = name == "deadline" and is_concrete(number) and number == np.inf
        enforce([] if waived else [positive(name, number)])
    schedule = Schedule(cost, refreshed(as_tree(variance)), deadline)
    return cast(schedule, common_dtype(schedule)), resolution


def solve(
    cost: ArrayLike | TimeFunction,
    variance: Callable[[Array], Array],
    deadline: ArrayLike = np.inf,
    *,
    resolution: int = 1,
) -> Solution:
    """Find when to stop and take the option with the higher posterior mean.

    It is differentiable in the cost, the deadline, and whatever the functions depend on.

    Args:
        cost: The cost of a unit of time: a number, or a function of time.
        variance: The posterior variance of the difference in value, as a function of time. It
            is continuous and never rises.
        deadline: The time by which a choice must be made.
        resolution: Multiplies the steps. Concrete inputs are solved again, finer, if need be.
    """
    schedule, resolution = checked_schedule(cost, variance, deadline, resolution)
    solution, checks = _solve(schedule, resolution)
    enforce(checks)
    if is_concrete(solution) and int(solution.status) != Status.OK:
        finer = _solve(schedule, min(4 * resolution, HIGHEST_RESOLUTION))[0]
        return min(solution, finer, key=lambda each: np.mean(~(each.error <= _TOLERANCE)))
    return solution
