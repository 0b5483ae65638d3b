"""The zero-drift density in a boundary's shadow, where the Volterra equation cancels.

Once a convex boundary has swept past the start, no straight path from the start reaches it. The
paths that are left hug the boundary, and the ratio R of `volterra` falls exponentially while its
equation's terms stay of order one. So from there the density between the boundaries is stepped
instead, as the function phi of `modes`, whose errors shrink with it.

In y it is held at Lobatto nodes that are drawn toward the boundaries. In log time it takes even
steps of Gear's backward differences, which keep their order however stiff the equation is. A second
solve, with fewer nodes and a lower order, gives the error.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from jaxattn._numerics import panels
from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.linear import invert, matmul
from jaxattn.ddm._steady.volterra import bridge_survival

_ORDER = 6
_CROWDING = 2.0


class _Grid(NamedTuple):
    """The modes of the interval on some nodes. Those even in y come first, then the odd."""

    y: np.ndarray
    to_modes: np.ndarray  # from values at y
    rates: np.ndarray
    square: np.ndarray  # the matrix of y^2
    flux: np.ndarray  # through y = 1
    differences: np.ndarray  # the weights of the steps, from the earliest


def _grid(modes: int, order: int, room: int) -> _Grid:
    """Return a grid with this many modes of each parity, padded with idle ones to `room`."""
    degree = 2 * modes + 1
    polynomial = legendre.Legendre.basis(degree)
    place = np.r_[-1, np.sort(polynomial.deriv().roots().real), 1]
    y = np.tanh(_CROWDING * place) / np.tanh(_CROWDING)
    stretch = _CROWDING / np.tanh(_CROWDING) / np.cosh(_CROWDING * place) ** 2
    level = polynomial(place)
    slope = np.outer(level, 1 / level) / (place[:, None] - place + np.eye(degree + 1))
    slope = (slope - np.diag(slope.sum(1))) / stretch[:, None]
    mass = 2 * stretch / (degree * (degree + 1) * level**2)

    parts, spare = [], room - modes
    upper = np.eye(degree + 1)[:, modes + 1 : -1]
    for parity in (1, -1):
        basis = (upper + parity * upper[::-1]) / np.sqrt(2 * mass[:, None])
        rates, vectors = np.linalg.eigh((slope @ basis).T * mass @ (slope @ basis) / 2)
        shapes = np.pad(basis @ vectors, [(0, 0), (0, spare)])
        to_modes = shapes.T * mass
        parts.append(
            (
                np.pad(to_modes[:, 1:-1], [(0, 0), (0, 2 * spare)]),
                np.pad(rates, (0, spare), "edge"),
                to_modes * y**2 @ shapes,
                -slope[-1] @ shapes / 2,
            )
        )
    back = [(-1) ** j * math.comb(order, j) / j for j in range(_ORDER, 0, -1)]
    to_modes, rates, square, flux = map(np.stack, zip(*parts, strict=True))
    inner = np.pad(y[1:-1], (0, 2 * spare))
    return _Grid(inner, to_modes, rates, square, flux, np.r_[back, -sum(back)])


@functools.cache
def _both_grids(modes: int) -> _Grid:
    fine, coarse = _grid(modes, _ORDER, modes), _grid(modes - 3, _ORDER - 1, modes)
    return _Grid(*map(np.stack, zip(fine, coarse, strict=True)))


def _rough_growth(clock: Array, push: Array) -> Array:
    """Return the sum of the lowest mode's growth, given ds and W ds. It need only be smooth."""
    hugging = 1 - 0.87 * (1 + (jnp.maximum(push / clock, 0) / 40) ** 2) ** (-1 / 6)
    return panels.running_sum(hugging * push - np.pi**2 / 8 * clock)


def _resampled(values: Array, place: Array) -> Array:
    """Interpolate even steps on the last axis, by a polynomial through the nearest six."""
    stencil = np.arange(6)
    first = jnp.clip(place.astype(jnp.int32) - 2, 0, values.shape[-1] - 6)
    apart = stencil[:, None] - stencil
    factors = ((place - first)[:, None, None] - stencil) / (apart + (apart == 0))
    weights = jnp.where(apart == 0, 1, factors).prod(-1).astype(values.dtype)
    return (values[..., first[:, None] + stencil] * weights).sum(-1)


def log_ratio(
    boundary: Boundary, start: Array, edges: Array, ratio: Array, begin: Array, resolution: int
) -> Estimate:
    """Return log R by side at the nodes of `edges`, given a `ratio` that holds up to `begin`.

    Results before that log time mean nothing.
    """
    dtype, steps = ratio.dtype, 64 + 64 * resolution
    grid = _Grid(*(part.astype(dtype) for part in _both_grids(24 + 4 * resolution)))
    step = (edges[-1] - begin) / (steps - 1)
    x = begin + step * np.arange(-_ORDER, steps, dtype=dtype)
    t = jnp.exp(x)
    height, slope = boundary.with_slope(t)
    tilt, clock, action = height * slope / 2, step * t / height**2, step * t * slope**2 / 2
    growth = frozen(_rough_growth(clock[1:], jnp.diff(tilt) - (action[1:] + action[:-1]) / 2))

    first = (part[:_ORDER, None, None] for part in (t, height, tilt, growth))
    now, wall, lean, grown = first
    level = (
        lean * grid.y**2 - grown - ((wall * grid.y - start) ** 2 / now + jnp.log(now / wall)) / 2
    )
    top = lax.stop_gradient(level.max())
    phi = jnp.exp(level - top) * bridge_survival(boundary, start, edges, ratio, now, wall * grid.y)
    history = (grid.to_modes * phi[:, :, None, None]).sum(-1)

    # W ds comes from differences too, since autodiff would miss a kink.
    recent = np.arange(steps)[:, None] + np.arange(_ORDER + 1)
    push, gain = (matmul(part[recent], grid.differences.T) for part in (tilt, growth))
    push -= action[_ORDER:, None]
    diagonal = (grid.differences[:, -1] + gain)[..., None, None]
    diagonal += clock[_ORDER:, None, None, None] * grid.rates
    matrices = diagonal[..., None] * np.eye(grid.rates.shape[-1], dtype=dtype)
    inverses = invert(matrices - push[..., None, None, None] * grid.square)

    def advance(history: Array, inverse: Array) -> tuple[Array, Array]:
        source = -(grid.differences.T[:-1, :, None, None] * history).sum(0)
        modes = (inverse * source[..., None, :]).sum(-1)
        return jnp.concatenate([history[1:], modes[None]]), (grid.flux * modes).sum(-1)

    even, odd = lax.scan(advance, history, inverses)[1].T
    sides = np.array([1, -1], dtype)[:, None, None]
    noise = lax.stop_gradient(jnp.abs(even)) * jnp.finfo(dtype).eps + jnp.finfo(dtype).tiny ** 0.4
    flux = jnp.maximum(even + sides * odd, noise)
    x, t, height, tilt, growth = (part[_ORDER:] for part in (x, t, height, tilt, growth))
    gaussian = (height - sides * start) ** 2 / (2 * t)
    found = jnp.log(flux) + top + growth - tilt + gaussian + 1.5 * x - 2.5 * jnp.log(height)
    doubt = lax.stop_gradient(jnp.abs(found[:, 0] - found[:, 1]) + 30 * (noise / flux)[:, 0])

    place = jnp.maximum(panels.nodes(edges) - begin, 0) / step
    worst = lax.reduce_window(doubt, -np.inf, lax.max, (1, 7), (1, 1), "SAME")
    nearest = jnp.minimum(place.astype(jnp.int32), steps - 1)
    return Estimate(_resampled(found[:, 0], place), worst[:, nearest])
