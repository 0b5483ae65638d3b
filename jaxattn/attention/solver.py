"""The best split of one budget, by projected gradient.

Each projected-gradient step picks a face of the feasible set, and on a face the optimum has a
closed form. The solver tries that point first. Where it is no better, it falls back on plain
gradient steps with Barzilai-Borwein lengths, and on steps to the face's nearest edge.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import batching, eager
from jaxattn._numerics.batch_last import chunk_size, over_batch, project, total
from jaxattn._numerics.checks import spoil, whole_number
from jaxattn._numerics.status import Solved, first_fault, raise_bad_input
from jaxattn._numerics.threads import on_every_core
from jaxattn.attention._face import differentiable, face_optimum
from jaxattn.attention._prior import (
    PRIOR_RANKS,
    Prior,
    arguments,
    check_prior,
    duality_gap,
    gap_tolerance,
    rounding,
)
from jaxattn.attention.status import Status

_JUMP, _GRADIENT, _EDGE = range(3)
_MOST_ITERATIONS = 500
_RANKS = (*PRIOR_RANKS, 1, 1, 0)  # with the two limits and the budget


class Solution(Solved):
    """The best attention for a budget.

    Attributes:
        attention: The amount for each source, with any lower limit included.
        variance: The state's posterior variance.
        gap: No feasible attention has a variance lower by more than this.
        status: Values of `Status`. Unless it is OK, attention and variance are NaN.
        iterations: How many steps the solver took.
    """

    attention: Array
    variance: Array
    gap: Array
    status: Array
    iterations: Array


class _Point(NamedTuple):
    attention: Array
    variance: Array
    gain: Array
    gap: Array


class _State(NamedTuple):
    point: _Point
    step: Array
    move: Array
    running: Array
    iterations: Array


class _Problem(NamedTuple):
    prior: Prior
    budget: Array
    lower: Array
    upper: Array | None

    def project(self, attention: Array) -> Array:
        return project(attention, self.lower, self.upper, self.budget)

    def evaluate(self, attention: Array) -> _Point:
        variance, gain = self.prior.posterior(attention)
        value, spent = gain**2, attention - self.lower
        if self.upper is None:
            return _Point(attention, variance, gain, duality_gap(spent, gain))
        # Each source's value is tried as the price of attention; any price gives a bound.
        excess, room = value[:, None] - value, (self.upper - attention)[:, None]
        bounds = total(jnp.where(excess > 0, room * excess, -spent[:, None] * excess))
        return _Point(attention, variance, gain, bounds.min(0))

    def propose(self, state: _State) -> tuple[Array, Array]:
        """Return the next point to try, and whether it stops short at an edge."""
        (here, _, gain, _), move = state.point, state.move
        upper = jnp.inf if self.upper is None else self.upper
        value = gain**2
        value -= total(here * value) / self.budget
        stepped = self.project(here + state.step * value)
        base = jnp.where(move == _EDGE, here, stepped)
        free = (base > self.lower) & (base < upper)
        signs = jnp.where(gain < 0, -1, 1).astype(gain.dtype)
        scaled, price = face_optimum(self.prior, free, signs, base, self.budget)

        # Scaled by the price, the way to the optimum is right even where the price is negative.
        way = jnp.where(free, scaled - price * base, 0)
        edge = jnp.where(way < 0, self.lower, upper)
        reach = jnp.where(way != 0, (edge - base) / way, jnp.inf)
        full, nearest = jnp.where(price > 0, 1 / price, jnp.inf), reach.min(0)
        length = jnp.where((move == _JUMP) & (price > 0), full, jnp.minimum(full, nearest))
        target = base + jnp.where(jnp.isfinite(length), length, 0) * way
        stops = (move == _EDGE) & (nearest < full)
        target = jnp.where(
            stops, jnp.where(reach <= nearest, edge, jnp.clip(target, self.lower, upper)), target
        )
        feasible = ((target >= self.lower) & (target <= upper)).all(0)
        feasible &= jnp.abs(total(target) - self.budget) <= rounding(here) * self.budget
        target = jnp.where(
            feasible, target, self.project(jnp.clip(target, -1e3 * self.budget, 1e3 * self.budget))
        )
        return jnp.where(move == _GRADIENT, stepped, target), stops


class _Delicate(_Problem):
    """A problem with no limits, whose gains are refined and whose gap counts what error is left."""

    def evaluate(self, attention: Array) -> _Point:
        variance, gain, error = self.prior.refined_posterior(attention)
        most, least = (jnp.maximum(jnp.abs(gain) + side * jnp.abs(error), 0) for side in (1, -1))
        return _Point(attention, variance, gain, total(attention * (most.max(0) ** 2 - least**2)))


def _first_guess(prior: Prior, budget: Array) -> Array:
    """Start between the best use of a tiny budget, and of a huge one."""
    size = jnp.abs(prior.weights) * prior.gain**2 / (1 + budget * prior.spread**2) ** 2
    size = jnp.sqrt(size) + jnp.finfo(size.dtype).tiny
    return budget * size / total(size)


def _descend(
    problem: _Problem, start: Array, valid: Array, tolerance: float, max_iterations: int
) -> _State:
    prior, budget = problem.prior, problem.budget
    known = prior.is_known()

    def solved(point: _Point) -> Array:
        # The search leaves half of the tolerance for rounding.
        return known | (point.gap <= tolerance / 2 * point.variance)

    def iterate(state: _State) -> _State:
        old, (attention, stops) = state.point, problem.propose(state)
        new = problem.evaluate(attention)
        moved, rise = attention - old.attention, old.gain**2 - new.gain**2
        # V(old) - V(new), in a form that does not cancel.
        level = total(attention * new.gain**2) / budget
        fall = total(moved * (old.gain * new.gain - level))
        accepted = state.running & ((fall > 0) | solved(new) | stops & (fall >= 0))
        point = jax.tree.map(functools.partial(jnp.where, accepted), new, old)

        secant = total(moved**2) / total(moved * rise)
        longest = 10 * budget / (point.gain**2).max(0)
        step = jnp.where(
            accepted & (secant > 0), secant, state.step / jnp.where(state.move == _GRADIENT, 4, 1)
        )
        after_success = jnp.where((state.move == _GRADIENT) | stops, _EDGE, _JUMP)
        move = jnp.where(accepted, after_success, _GRADIENT).astype(state.move.dtype)
        iterations = state.iterations + state.running
        running = (
            state.running
            & ~solved(point)
            & (iterations < max_iterations)
            & (step > 1e-30 * longest)
        )
        return _State(point, jnp.minimum(step, longest), move, running, iterations)

    first = problem.evaluate(problem.project(start))
    zero = jnp.zeros(budget.shape, jnp.int32)
    state = _State(
        first, budget / (first.gain**2).max(0), zero + _JUMP, valid & ~solved(first), zero
    )
    return lax.while_loop(lambda state: state.running.any(), iterate, state)


def polish(prior: Prior, budget: Array, start: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """Descend with extra digits from `start` and, where that fails or is NaN, as `solve` starts.

    Return the attention, its variance, and whether it meets the default tolerance.
    """
    problem = _Delicate(prior, budget, jnp.zeros_like(start), None)
    tolerance = gap_tolerance(start.dtype)

    def attempt(best: tuple[Array, Array, Array], start: Array) -> tuple[tuple, None]:
        solved = best[2]
        point = _descend(problem, start, wanted & ~solved, tolerance, _MOST_ITERATIONS).point
        close = (point.gap <= tolerance * point.variance) | prior.is_known() & ~jnp.isnan(point.gap)
        found = (point.attention, point.variance, close)
        return jax.tree.map(functools.partial(jnp.where, solved), best, found), None

    starts = jnp.stack([start, _first_guess(prior, budget)])
    return lax.scan(attempt, (start, budget, jnp.zeros_like(wanted)), starts)[0]


def _chunk(covariance: Array) -> int:
    return chunk_size(covariance.shape[-1], batching.DESCENT_ENTRY)


@eager.jit()
def _solve(capped: bool, tolerance: float, max_iterations: int, *arrays: Array) -> Solution:
    def kernel(
        covariance: Array, weights: Array, noise: Array, lower: Array, upper: Array, budget: Array
    ) -> Solution:
        slack = 1 + rounding(lower)
        fits = (total(lower) <= budget * slack) & (budget <= total(upper) * slack)
        faults = {
            Status.BAD_BUDGET: ~((budget >= 0) & (budget < jnp.inf)),
            Status.BAD_LIMITS: ~(((lower >= 0) & (lower <= upper)).all(0) & fits),
        }
        status = first_fault(check_prior(covariance, weights, noise), faults)
        prior = Prior.of(covariance, weights, noise)
        caps = jnp.minimum(upper, 2 * budget) if capped else None
        problem = lax.stop_gradient(_Problem(prior, budget, lower, caps))
        prior, start = problem.prior, _first_guess(problem.prior, problem.budget)
        state = _descend(problem, start, status == Status.OK, tolerance, max_iterations)

        attention, variance, gain, gap = state.point
        has_room = True if problem.upper is None else attention < problem.upper
        gap += prior.gap_rounding(attention, gain, attention - problem.lower, has_room)
        solved = prior.is_known() | (gap <= tolerance * variance)
        gap = spoil(gap, status != Status.OK)
        status = first_fault(status, {Status.NOT_CONVERGED: ~solved})
        given = (covariance, weights, noise, budget, lower, upper)
        optimum = differentiable(attention, variance, status != Status.OK, *given)
        return Solution(*optimum, gap, status, state.iterations)

    return over_batch(kernel, arrays, _RANKS, _chunk(arrays[0]))


def solve(
    covariance: ArrayLike,
    weights: ArrayLike,
    budget: ArrayLike,
    noise: ArrayLike = 1.0,
    *,
    lower: ArrayLike = 0.0,
    upper: ArrayLike | None = None,
    tolerance: float | None = None,
    max_iterations: int = _MOST_ITERATIONS,
) -> Solution:
    """Split a budget of attention so as to minimise the posterior variance of the state.

    Arguments may have leading batch axes, which broadcast. Attention and variance are
    differentiable in all of them, through the conditions for an optimum.

    Args:
        covariance: The prior covariance of the attributes. It may be singular.
        weights: The state is weights @ attributes.
        budget: The total attention, with `lower` included.
        noise: Each source's standard deviation after one unit of attention.
        lower: The least for each source, such as what is already spent.
        upper: The most for each source.
        tolerance: The largest gap/variance accepted: 1e-8 in float64, and 1e-4 in float32.
        max_iterations: After this many, an element's status is NOT_CONVERGED.
    """
    limits = {"lower": lower, "upper": jnp.inf if upper is None else upper}
    arrays = arguments(
        covariance, {"weights": weights, "noise": noise, **limits}, {"budget": budget}
    )
    if tolerance is None:
        tolerance = gap_tolerance(arrays[0].dtype)
    max_iterations = whole_number("max_iterations", max_iterations, 2**31 - 1, least=0)
    compiled = functools.partial(_solve, upper is not None, tolerance, max_iterations)
    solution = on_every_core(compiled, arrays, _RANKS, _chunk(arrays[0]))
    raise_bad_input(Status, solution.status)
    return solution
