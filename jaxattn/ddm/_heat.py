"""One step of Brownian motion that is killed at the ends of an interval, in logs.

A place is its depth d below the upper boundary, from 0 to 2. A density is d*(2 - d)*exp(L), and L
is a polynomial on a window of depths. Each new value of L has a quadrature of its own, fitted to
its integrand, so a step may be of any length. Every term is positive, so errors are relative.

Trials are on the last axis throughout.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev, legendre

from jaxattn._numerics.gauss import unit_quadrature
from jaxattn._numerics.linear import matmul

# At this clock both series for the kernel are good to 2e-6 with the terms kept.
_SWITCH, _MODES = 0.3, 7
_LOWEST_RATE = np.pi**2 / 8
_DEVIATIONS = 1.42


class Window(NamedTuple):
    """The depths on which a density is held."""

    middle: Array
    half: Array

    def at(self, places: np.ndarray) -> Array:
        """Return the depths of places from -1 to 1, on a first axis."""
        return self.middle + self.half * places.astype(self.half.dtype)[:, None]


def nodes(count: int) -> np.ndarray:
    """Return Chebyshev's nodes, in order."""
    return chebyshev.chebpts1(count)


def basis(x: Array, count: int) -> Array:
    """Return the products of T1, T2, T4 and so on: about as well conditioned as Chebyshev's own."""
    number, product = np.arange(count).reshape(-1, *[1] * x.ndim), jnp.ones((), x.dtype)
    for bit in range((count - 1).bit_length()):
        product, x = product * jnp.where(number >> bit & 1, x, 1), 2 * x * x - 1
    return product


def _polynomial(series: Array, x: Array) -> Array:
    """Sum a series in `basis`, with one multiplication a term."""
    terms = list(series)
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms, x = [p[0] + x * p[1] if p[1:] else p[0] for p in pairs], 2 * x * x - 1
    return terms[0]


@functools.cache
def to_chebyshev(count: int) -> np.ndarray:
    """Return the matrix from values at `nodes` to Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(nodes(count), count - 1))


@functools.cache
def to_series(count: int) -> np.ndarray:
    """Return the matrix from values at `nodes` to the coefficients of `basis`."""
    bits = np.arange(count.bit_length())
    doubled = np.cos(np.arccos(nodes(count))[:, None, None] * 2**bits)
    return np.linalg.inv(np.where(np.arange(count)[:, None] >> bits & 1, doubled, 1).prod(-1))


@functools.cache
def derivative(count: int) -> np.ndarray:
    """Return the matrix that differentiates values at `nodes`."""
    return chebyshev.chebval(nodes(count), chebyshev.chebder(to_chebyshev(count))).T


def transform(matrix: np.ndarray, values: Array) -> Array:
    """Apply a constant matrix along the first axis."""
    flat = matmul(matrix.astype(values.dtype), values.reshape(len(values), -1))
    return flat.reshape(-1, *values.shape[1:])


@jax.custom_jvp
def _fades(x: Array) -> Array:
    """Return exp(-x) for x from 0 up, to 2e-8. In float64 this is thrice as fast as XLA's."""
    if x.dtype != jnp.float64:
        return jnp.exp(-x)
    x = jnp.minimum(x, 60) / 64
    return (1 - x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24))))) ** 64


_fades.defjvps(lambda change, value, _: -value * change)


@jax.custom_jvp
def _escapes(x: Array) -> Array:
    """Return 1 - exp(-x), several times faster than XLA's expm1."""
    if x.dtype == jnp.float64:
        return jnp.where(x < 3e-7, x, 1 - _fades(x))
    return jnp.where(x < 0.04, x * (1 - x * (1 / 2 - x * (1 / 6))), 1 - _fades(x))


_escapes.defjvps(lambda change, value, _: (1 - value) * change)


def _stays(source: Array, target: Array, rate: Array) -> Array:
    """Return the chance that a short bridge meets neither end, where rate is 2/its clock."""
    upper = target < 1
    source, near = jnp.where(upper, source, 2 - source), jnp.where(upper, target, 2 - target)
    far = _fades((2 - source) * (rate * (2 - near))) * _escapes((4 - source) * (rate * near))
    return _escapes(source * (rate * near)) - far


def _modes(depth: Array) -> Array:
    """Return sin(n*pi*depth/2) for each mode n, on a first axis. XLA's sine is far slower."""
    number = np.arange(1, _MODES + 1, dtype=depth.dtype).reshape(-1, *[1] * depth.ndim)
    turns = number * depth / 4
    turns -= jnp.floor(turns + 0.25)
    angle = 2 * np.pi * jnp.minimum(turns, 0.5 - turns)
    total = jnp.ones_like(angle)
    for power in range(13, 1, -2):
        total = 1 - total * angle**2 * (1 / (power * (power - 1)))
    return total * angle


def _from_modes(amplitudes: Array, target: Array, clock: Array) -> Array:
    """Return L after a long step."""
    gaps = _LOWEST_RATE * (np.arange(1, _MODES + 1, dtype=clock.dtype)[:, None] ** 2 - 1)
    total = sum((amplitudes * jnp.exp(-gaps * clock))[:, None] * _modes(target))
    return jnp.log(total / (target * (2 - target))) - _LOWEST_RATE * clock


def from_point(source: Array, target: Array, clock: Array) -> Array:
    """Return L for a start at one depth, less the log density of a motion that is not killed."""
    short, long = jnp.minimum(clock, _SWITCH), jnp.maximum(clock, _SWITCH)
    source, early = jnp.where(clock < _SWITCH, 1, source), source
    free = -((source - target) ** 2 / long + jnp.log(2 * np.pi * long)) / 2
    stays = jnp.maximum(_stays(early, target, 2 / short), jnp.finfo(clock.dtype).tiny ** 0.4)
    return jnp.where(
        clock < _SWITCH,
        jnp.log(stays / (target * (2 - target))),
        _from_modes(_modes(source), target, long) - free,
    )


def masses(values: Array, window: Window) -> tuple[Array, Array, Array]:
    """Return depths across a window, the density's mass at each, and the log of the unit."""
    count = len(values)
    places, weights = legendre.leggauss(2 * count)
    depth = window.at(places)
    level = transform(chebyshev.chebvander(places, count - 1) @ to_chebyshev(count), values)
    top = lax.stop_gradient(level.max(0))
    weights = weights.astype(depth.dtype)[:, None] * window.half * depth * (2 - depth)
    return depth, weights * jnp.exp(level - top), top


def _long_step(values: Array, window: Window, target: Array, clock: Array) -> Array:
    depth, mass, top = masses(values, window)
    return top + _from_modes((_modes(depth) * mass).sum(1), target, clock)


def _span(
    parabola: Array, window: Window, target: Array, clock: Array, points: int
) -> tuple[Array, Array, Array]:
    """Return where each integrand starts and ends, from its target, and the log of its peak."""
    scale, (linear, square) = 1 / window.half, parabola
    origin = (target - window.middle) * scale
    variance = clock / jnp.maximum(1 - 4 * square * scale**2 * clock, 0.5)
    centre, spread = (linear + 4 * square * origin) * (scale * variance), jnp.sqrt(variance)
    deviations = _DEVIATIONS * points**0.5

    def extent(room: Array) -> Array:
        # A boundary pushes the integrand's weight away from itself.
        width = deviations * spread + jnp.clip(spread - room / deviations, 0, spread)
        return jnp.sqrt(jnp.minimum(room, 0) ** 2 + width**2)

    first = jnp.maximum(centre - extent(2 - target - centre), -target)
    last = jnp.minimum(centre + extent(target + centre), 2 - target)
    peak = jnp.clip(centre, -target, 2 - target)
    top = origin + peak * scale
    return first, last, linear * top + square * (2 * top**2 - 1) - peak**2 / (2 * clock)


def _short_step(series: Array, window: Window, target: Array, clock: Array, points: int) -> Array:
    return _quadrature(series, window, target, clock, points, False)[0]


def _quadrature(
    series: Array, window: Window, target: Array, clock: Array, points: int, rates: bool
) -> Any:
    """Return L at the targets and, if asked, its derivatives in the series and the clock."""
    count = (len(series) - 2) // 2
    values, slopes, (linear, square) = series[:count], series[count:-2], series[-2:]
    first, last, top = _span(series[-2:], window, target, clock, points)
    rule, weights = unit_quadrature(points)
    rule, scale = rule.astype(clock.dtype)[:, None, None], 1 / window.half
    distance = first + (last - first) * rule
    place = (target + distance - window.middle) * scale
    # Off the window, L goes on as its nearest parabola does.
    inside = jnp.clip(place, -1, 1)
    level = _polynomial(values, inside)
    level += (place - inside) * (linear + 2 * square * (place + inside))
    bell = jnp.exp(level - distance**2 * (0.5 / clock) - top)

    def walls(distance: Array, clock: Array) -> Array:
        source = target + distance
        return source * (2 - source) * _stays(source, target, 2 / clock)

    terms = bell * walls(distance, clock)
    total = transform(weights[None], terms)[0]
    unit = (last - first) * lax.rsqrt(2 * np.pi * clock) / (target * (2 - target))
    value = top + jnp.log(total * unit)
    if not rates:
        return value, None, None

    # The points spread with the clock, or a short step would magnify the quadrature's error.
    early, late = jnp.where(first > -target, first, 0), jnp.where(last < 2 - target, last, 0)
    speed = (early + (late - early) * rule) / 2
    wall, wall_rate = jax.jvp(walls, (distance, clock), (speed, clock))
    slope = jnp.where(place == inside, _polynomial(slopes, inside), linear + 4 * square * place)
    rate = slope * scale * speed + distance * (distance / 2 - speed) * (1 / clock)
    rate = transform(weights[None], bell * (wall * rate + wall_rate))[0] / total
    rate += ((late - early) / (last - first) - 1) / 2
    return value, (terms, place, total), rate / clock


_short_step = jax.custom_jvp(_short_step, nondiff_argnums=(4,))


@_short_step.defjvp
def _short_step_jvp(points: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Written out, because autodiff would compile to a kernel for every coefficient.
    value, (terms, place, total), rate = _quadrature(*primals, points, True)
    series_change, clock_change = tangents[0], tangents[3]
    count, inside = (len(series_change) - 2) // 2, jnp.clip(place, -1, 1)
    terms = terms * unit_quadrature(points)[1].astype(terms.dtype)[:, None, None]
    moments = sum(t * basis(x, count) for t, x in zip(terms, inside))
    change = (moments * series_change[:count, None]).sum(0)
    beyond = terms * (place - inside)
    change += (
        sum(beyond) * series_change[-2] + sum(2 * beyond * (place + inside)) * series_change[-1]
    )
    return value, change / total + rate * clock_change


def step(values: Array, window: Window, target: Array, clock: Array, points: int) -> Array:
    """Return L at the depths `target`, a time `clock` after it had `values` at a window's nodes.

    Neither the window nor the targets may carry a gradient.
    """
    count, level = len(values), lax.stop_gradient(values.mean(0))
    values, early = values - level, clock < _SWITCH
    series = to_series(count)
    matrix = np.concatenate([series, series @ derivative(count), to_chebyshev(count)[1:3]])
    short = _short_step(
        transform(matrix, values), window, target, jnp.minimum(clock, _SWITCH), points
    )
    long = _long_step(values, window, target, jnp.maximum(clock, _SWITCH))
    return level + jnp.where(early, short, long)
