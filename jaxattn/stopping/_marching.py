"""Solving the free-boundary problem backward in time.

The posterior mean x of the difference gains variance at a rate rho(t), and time costs c(t).
Twice the premium of continuing, U, solves U_t + rho*U_xx/2 = 2c for 0 < x < k(t), with U_x = -1
at 0, and U = U_x = 0 at k. One implicit step of length h turns that into

    U - U_xx/r^2 = P - q,    r^2 = 2/(h*rho),  q = 2*c*h,

where P combines the two later profiles. Integrating against cosh(r*x) leaves an equation in k
alone. No grid in x limits how small the boundary may be beside a step's spread.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.gauss import unit_quadrature
from jaxattn._numerics.linear import matmul
from jaxattn.stopping import _profile

_QUADRATURE = unit_quadrature(24)
_DEPTH = 36.0  # of the weight exp(-r*(k - x)), past which the integral is cut
_MOST_ITERATIONS = 60


class Steps(NamedTuple):
    """Steps back in time. One with a `stretch` of inf starts afresh, from U = 0."""

    variance: Array  # the step's length times rho
    cost: Array  # the step's length times 2c
    stretch: Array  # its length over that of the step before


class Marched(NamedTuple):
    """The solution after each step."""

    boundary: Array
    profile: Array
    doubt: Array  # the boundary's relative error from a cost too small for this precision


class Later(NamedTuple):
    """The last two boundaries and profiles, and their weights in P."""

    boundary: Array
    profile: Array
    weight: Array

    def at(self, x: Array) -> Array:
        """Return each profile's part of P, at its row of x."""
        share = x / self.boundary[:, None]
        return self.weight[:, None] * _profile.evaluate(self.profile[:, None], share)

    def integral(self, k: Array, r: Array) -> tuple[Array, Array]:
        """Return an anchor, and 2r/exp(r*anchor) times the integral of cosh(r*x)*P up to k."""
        nodes, weights = (a.astype(k.dtype) for a in _QUADRATURE)
        anchor = jnp.minimum(k, self.boundary.max())
        top = jnp.minimum(k, self.boundary)[:, None]
        width = jnp.minimum(top, _DEPTH / r)
        x, depth = top - width * nodes, anchor - top + width * nodes
        kernel = jnp.exp(-r * depth) + jnp.exp(-r * (anchor + x))
        return anchor, r * (width * weights * kernel * self.at(x)).sum()


@functools.cache
def _modes(count: int) -> tuple[np.ndarray, ...]:
    """Diagonalise -d^2/dx^2 on the inner points, for functions flat at 0 that vanish at 1."""
    first = _profile.derivative(count)
    extend = np.eye(count)[:, 1:-1]
    extend[0] = -first[0, 1:-1] / first[0, 0]
    rates, shapes = np.linalg.eig(-(first @ first @ extend)[1:-1])
    inverse = np.linalg.inv(shapes.real)
    return rates.real, extend @ shapes.real, inverse, inverse @ (1 - _profile.points(count)[1:-1])


def backward_weights(stretch: Array) -> tuple[Array, Array]:
    """Return the weight of the step before, and the share of its own length that a step takes."""
    # Two-step backward differences are stable only if steps grow slowly.
    stretch = jnp.where(stretch < 2.2, stretch, 0)
    return stretch**2 / (1 + 2 * stretch), (1 + stretch) / (1 + 2 * stretch)


def next_profile(source: Array, k: Array, r: Array) -> Array:
    """Solve U - U_xx/r^2 = source, given at the inner points, with U_x(0) = -1 and U(k) = 0."""
    count = len(source) + 2
    rates, shapes, inverse, ramp = (a.astype(k.dtype) for a in _modes(count))
    damping = 1 / (1 + rates / (r * k) ** 2)
    points = _profile.points(count).astype(k.dtype)
    return matmul(shapes, (matmul(inverse, source) - k * ramp) * damping) + k * (1 - points)


def _improved(k: Array, later: Later, r: Array, q: Array) -> Array:
    """Take a Newton step on sinh(r*k) = (1/r + r * the integral of cosh(r*x)*P)/q."""
    anchor, integral = later.integral(k, r)
    any_left = integral > jnp.finfo(k.dtype).tiny
    level = jnp.where(any_left, r * anchor + jnp.log(jnp.where(any_left, integral, 2) / 2), -1e30)
    level = jnp.logaddexp(level, -jnp.log(r)) - jnp.log(q)
    target = jnp.where(
        level > 20, level + np.log(2).item(), jnp.arcsinh(jnp.exp(jnp.minimum(level, 20)))
    )
    # The map's slope, which is 1 at a turning point that lies below the root.
    share = later.at(jnp.full((2, 1), k)).sum() / q
    gap = r * k - target
    slope = share * jnp.exp(jnp.minimum(gap, 30)) * (1 + jnp.exp(-2 * r * k))
    slope /= 1 + jnp.exp(-2 * target)
    fall = gap / (1 - jnp.clip(slope, 0, 0.98))
    # Where P is all rounding error, nothing says how far the boundary should fall.
    return k - jnp.where(later.weight[0] > 0, jnp.minimum(fall, 2), fall) / r


def _boundary(later: Later, r: Array, q: Array) -> Array:
    fixed = lax.stop_gradient((later, r, q))
    tolerance = float(jnp.finfo(r.dtype).eps) ** 0.5

    def unsettled(state: tuple[Array, Array, int]) -> Array:
        k, change, count = state
        return (change * (fixed[1] + 1 / k) > tolerance + 8 * tolerance**2 * k * fixed[1]) & (
            count < _MOST_ITERATIONS
        )

    def iterate(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        k = jnp.maximum(_improved(state[0], *fixed), state[0] * 1e-3)
        return k, jnp.abs(k - state[0]), state[2] + 1

    start = fixed[0].boundary[0]
    k = lax.while_loop(unsettled, iterate, (start, jnp.full_like(start, jnp.inf), 0))[0]
    # One more step from the root has the root's derivatives.
    return _improved(k, later, r, q)


class _State(NamedTuple):
    boundary: Array  # the last two
    profile: Array
    paid_boundary: Array  # the last one found while time had a cost
    free_variance: Array  # what has been resolved for free since


def march(steps: Steps, count: int) -> Marched:
    """Take the steps, with profiles held at `count` points."""
    dtype = steps.cost.dtype
    points = _profile.points(count).astype(dtype)
    least_cost, free_reach = (1e-10, 6.0) if dtype == jnp.float64 else (1e-4, 4.5)

    @jax.checkpoint
    def advance(state: _State, step: Steps) -> tuple[_State, Marched]:
        memory, length = backward_weights(step.stretch)
        goes_on = step.stretch < jnp.inf
        weight = jnp.where(goes_on, jnp.stack([1 + memory, -memory]), 0)
        later = Later(state.boundary, state.profile, weight)
        r, q = jnp.sqrt(2 / (length * step.variance)), length * step.cost

        # While time is as good as free, the boundary only has to stay out of reach.
        curvature = jnp.where(goes_on, state.profile[0, 0] / state.boundary[0] ** 2, r)
        least = lax.stop_gradient(least_cost * jnp.abs(curvature) * step.variance)
        free = step.cost <= least
        free_variance = jnp.where(free, goes_on * state.free_variance + step.variance, 0)
        paid = _boundary(later, r, jnp.where(free, state.profile[0, 0] + 1 / r, q))
        paid = jnp.where(free, goes_on * state.paid_boundary, paid)
        k = paid + free * free_reach * jnp.sqrt(jnp.where(free, free_variance, 1))

        source = later.at(jnp.stack([k * points[1:-1]] * 2)).sum(0) - q
        profile = next_profile(source, k, r)
        doubt = jnp.where(free, 1, least / (10 * jnp.where(free, 1, step.cost)))
        latest = jnp.where(goes_on, state.boundary[0], k), goes_on * state.profile[0]
        pairs = jnp.stack([k, latest[0]]), jnp.stack([profile, latest[1]])
        return _State(*pairs, paid, free_variance), Marched(k, profile, doubt)

    zero = jnp.zeros((), dtype)
    first = _State(jnp.ones(2, dtype), jnp.zeros((2, count), dtype), zero, zero)
    return lax.scan(advance, first, steps)[1]
