"""The Gittins index of a normal belief worth n measurements, by backward induction.

Let y be the mean above the retirement reward, in units of the deviation of its next change, and
H = 1/(1 - discount). The gain from going on is H y + W(y) above a boundary, and 0 below it. W is
the value of being able to retire later. With rho = sqrt(n/(n + 2)), and primes for the next stage,

    W(y) = discount * rho * E W'((y + Z)/rho),   where W'(y) = -H y below the boundary.

W is smooth above the boundary, so it is held there as a Chebyshev series. The boundary is minus the
index, so one pass gives the indices for n, n + 1, n + 2 and so on.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from jaxattn._numerics.arrays import longest
from jaxattn._numerics.gauss import normal_density, normal_tail, unit_quadrature
from jaxattn._numerics.linear import matmul

_DEPTH_IN_HORIZONS = 12
_TERMS, _POINTS, _NORMAL_REACH = 40, 34, 7.4
_MOST_NEWTON_STEPS = 60

_NODES = chebyshev.chebpts1(_TERMS)
_TO_VALUES = chebyshev.chebvander(_NODES, _TERMS - 1)
_TO_SERIES = np.linalg.inv(_TO_VALUES)
_PLACES, _WEIGHTS = unit_quadrature(_POINTS)


class _Stage(NamedTuple):
    boundary: Array
    length: Array  # of the range above the boundary, past which W is 0
    series: Array

    @property
    def bend(self) -> Array:
        """How much the nodes crowd toward the boundary."""
        return jnp.sqrt(self.length) / 1.5

    def heights(self, nodes: Array) -> Array:
        return self.length * (1 + nodes) / (2 + self.bend * (1 - nodes))

    def at(self, heights: Array) -> Array:
        """Return W at these heights above the boundary."""
        node = ((2 + self.bend) * heights - self.length) / (self.length + self.bend * heights)
        last = before = jnp.zeros_like(node)
        for term in range(_TERMS - 1, 0, -1):
            last, before = self.series[term] + 2 * node * last - before, last
        return self.series[0] + node * last - before


def _earlier(later: _Stage, count: Array, discount: Array) -> _Stage:
    dtype, horizon, rho = count.dtype, 1 / (1 - discount), jnp.sqrt(count / (count + 2))
    places, weights = _PLACES.astype(dtype), _WEIGHTS.astype(dtype)
    edge, span = rho * later.boundary, rho * later.length

    # Both integrals run over the height of y + Z above the edge.
    near = jnp.minimum(span, _NORMAL_REACH + 1)
    masses = rho * near * weights * later.at(near * places / rho)

    def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        y, _, steps = state
        short, z = edge - y, edge - y + near * places
        kept, parts = horizon * normal_tail(short), masses * normal_density(z)
        gain = y + discount * (horizon * normal_density(short) + y * kept + parts.sum())
        slope = 1 + discount * (kept + horizon * edge * normal_density(short) + (z * parts).sum())
        return y - gain / slope, gain / slope, steps + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        tolerance = 1e-7 if dtype == jnp.float64 else 1e-3
        large = jnp.abs(lax.stop_gradient(state[1])) > tolerance
        return longest(large) & (state[2] < _MOST_NEWTON_STEPS)

    start = later.boundary, jnp.ones_like(count), jnp.int32(0)
    boundary, _, _ = lax.while_loop(unfinished, newton, start)

    # W ends where the mean can no longer fall to the boundary, or only after too long to matter.
    reach = 1 / (1 / (7 * jnp.sqrt(count + 1)) + 1 / (20 * jnp.sqrt(horizon)))
    stage = _Stage(boundary, lax.stop_gradient(reach + 4 - boundary), later.series)
    y = boundary + stage.heights(jnp.asarray(_NODES, dtype))
    short = edge - y
    first = jnp.maximum(short, -_NORMAL_REACH)
    width = jnp.maximum(jnp.minimum(span - (first - short), _NORMAL_REACH - first), 0)
    steps = places[:, None] * width
    heights = jnp.minimum((first - short + steps) / rho, later.length)
    going_on = width * matmul(weights, later.at(heights) * normal_density(first + steps))
    retiring = horizon * (normal_density(short) - y * normal_tail(-short))
    values = discount * (rho * going_on + retiring)
    # The transform would round the same way at every stage. Applied to a change, it hardly can.
    change = values - matmul(_TO_VALUES.astype(dtype), later.series)
    return stage._replace(series=later.series + matmul(_TO_SERIES.astype(dtype), change))


def boundaries(arguments: Array, stages: int) -> Array:
    """For (n, discount), return the index at each stage over the deviation of the next change."""
    count, discount = arguments
    depth = 2 - _DEPTH_IN_HORIZONS / jnp.log(lax.stop_gradient(discount))
    last = longest(depth.astype(jnp.int32)) + stages - 1

    def step(done: Array, state: tuple[_Stage, Array]) -> tuple[_Stage, Array]:
        number = last - done
        stage = _earlier(state[0], count + number.astype(count.dtype), discount)
        place = jnp.minimum(number, stages - 1)
        return stage, lax.dynamic_update_index_in_dim(state[1], -stage.boundary, place, 0)

    zero = jnp.zeros_like(count)
    no_learning = _Stage(zero, zero + 1, jnp.zeros(_TERMS, count.dtype))
    return lax.fori_loop(0, last + 1, step, (no_learning, jnp.zeros(stages, count.dtype)))[1]
