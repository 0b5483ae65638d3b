"""What `marching`'s A and V add to the log density at the Lobatto nodes of a panel.

To first order in V the kicks are a Gaussian quadrature, and a corrector removes the error of second
order, as in Laskar and Robutel's SBAB schemes. The nodes are spaced in the square root of the time
left in the trial, in which the effect of a kick is smooth.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _series
from jaxattn.ddm._series import transform
from jaxattn.ddm._varying.course import Paths, with_rate


class Rule(NamedTuple):
    """A panel's nodes, on the first axis."""

    length: Array
    t: Array
    ahead: Array  # the share of the panel after each node
    shares: Array  # the weights, which sum to 1

    @property
    def steps(self) -> Array:
        return -self.length * jnp.diff(self.ahead, axis=0)


@functools.cache
def _lobatto(steps: int) -> tuple[np.ndarray, np.ndarray]:
    polynomial = legendre.Legendre.basis(steps)
    nodes = np.r_[-1, polynomial.deriv().roots().real, 1]
    return (nodes + 1) / 2, 1 / (steps * (steps + 1) * polynomial(nodes) ** 2)


def rule(begin: Array, length: Array, left: Array, steps: int) -> Rule:
    """Place the nodes of a panel after which a trial has `left` to go."""
    nodes, weights = (a.astype(length.dtype)[:, None] for a in _lobatto(steps))
    root = lax.stop_gradient(jnp.sqrt(left / (left + length))) if steps > 1 else 1
    ahead = (1 - nodes) * (1 + root - nodes * (1 - root)) / (1 + root)
    shares = weights * 2 * (1 - nodes * (1 - root)) / (1 + root)
    return Rule(length, begin + length * (1 - ahead), jnp.asarray(ahead), jnp.asarray(shares))


def _left_over(force: Array, size: Array, rule: Rule, height: Array, paths: Paths) -> Array:
    """Return the error that remains after the corrector, which is size*force^2.

    The force is V's slope. Each term has the order that theory gives it, and a measured weight.
    """
    sides, spells = np.array([-1, 1], height.dtype)[:, None, None], rule.length * rule.shares
    middle = jnp.clip(paths.centre / height, -1, 1)
    series = transform(_series.to_series(len(force)), force)
    found = _series.polynomial(series, jnp.concatenate([sides + 0 * middle, middle[None]]))
    at_walls, inside = found[:2], found[2]
    # One over the variance of the paths, and the share of them within a step of each boundary.
    crowding = 1 / (paths.spread**2 + rule.length / 30) + 2 / height**2
    crowding += jnp.maximum(sides * at_walls, 0) ** (2 / 3)
    share, gap = jnp.minimum(crowding * spells, 1), paths.gap(height, sides)
    near = jnp.sqrt(share) * jnp.minimum(share * (1 + gap**2), 1) * jnp.exp(-(gap**2) / 2)
    curvature = jnp.abs(at_walls[1] - at_walls[0]) / (2 * height)

    bulk = size * (inside**2 + curvature**2 / crowding.min(0)) * curvature * spells**2
    swing = jnp.diff(inside, axis=0) ** 2 * (size[1:] + size[:-1])
    walls = size * at_walls**2 * near
    # A start near a boundary makes the first panels singular, even to first order.
    singular = spells * jnp.sqrt(spells) * jnp.abs(at_walls) * near * share
    singular *= (rule.length / rule.t[-1]) ** 3
    return 0.04 * bulk.sum(0) + 0.1 * swing.sum(0) + (0.08 * walls + 0.004 * singular).sum((0, 1))


def kicks(
    drift: Callable[[Array, Array], Array],
    rule: Rule,
    shape: tuple[Array, Array, Array],
    paths: Paths,
    count: int,
    smooth: bool,
) -> Estimate:
    """Return each node's kick, as `count` terms of a series in y. The error's weights are measured.

    `shape` is the boundary's height, slope and curvature. `smooth` rules out kinks.
    """
    (length, t, ahead, shares), (height, slope, bend) = rule, shape
    y, weights = _series.nodes(count).astype(t.dtype)[:, None, None], length * shares
    across, integral = _series.derivative(count), _series.antiderivative(count)
    speed, change = with_rate(lambda t: drift(t, height * y), t)
    gradient = transform(across, speed) / height
    # V's term b'/(2b) is integrated exactly, and joins A.
    gauge = height * (transform(integral, speed) - slope * y**2 / 2) + jnp.log(height) / 2
    growth = height * (bend * y**2 / 2 - transform(integral, change)) - (speed**2 + gradient) / 2
    ends = np.r_[-1, np.zeros(len(t) - 2), 1].astype(t.dtype)[:, None]
    values, error = weights * growth + ends * gauge, jnp.zeros_like(length)

    if len(t) > 2:
        lag, clocks = jnp.cumsum(shares, 0) - (1 - ahead), weights / height**2
        # Over steps so long that paths forget their past, the corrector's cube becomes a square.
        size = length**3 * (lag**3 + (shares - lag) ** 3) / 6 * lax.rsqrt(1 + (0.62 * clocks) ** 2)
        force = transform(across, growth) / height
        values -= size * force**2
        error += _left_over(*frozen((force, size, rule, height, paths)))
    if not smooth:
        # At a kink or a steep start the rule misses part of the velocity's change. The end nodes
        # make that up, and its first moment in time too.
        velocity, turning = speed - slope * y, weights * (change + (gradient * slope - bend) * y)
        mean = (shares * speed).sum(1) - (height[-1] - height[0]) * y[:, 0] / length
        first = mean - velocity[:, 0] - (ahead * turning).sum(1)
        last = velocity[:, -1] - mean - ((1 - ahead) * turning).sum(1)
        missed = jnp.where(ends < 0, first[:, None], ends * last[:, None])
        room = jnp.minimum(height[0], 2 * jnp.sqrt(length))
        error += 0.01 * room * (jnp.abs(first) + jnp.abs(last)).max(0)
        error += 0 if count == 3 else 0.03 * _series.tail(values).sum(0)
        values -= height * transform(integral, missed)
    return Estimate(transform(_series.to_series(count), values).swapaxes(0, 1), error)
