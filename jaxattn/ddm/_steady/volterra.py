"""The zero-drift density at early and middle times, from a Volterra equation.

With G(x, t) the density of N(0, t), the density f of stopping at x = +-b(t) solves the
equation of Buonocore, Nobile and Ricciardi (1987). On the upper side,

    f(t) = G(b - z, t) * ((b - z)/t - b')
           + the sum over y = +-b(s) of the integral over s < t of
             f_y(s) * G(b - y, t - s) * (b' - (b - y)/(t - s)).

The unknown here is the ratio R = f*t / (b*G(b - z, t)), which is of order one however small
f is, so errors are relative. In its equation the Gaussian factors join into the density of
a Brownian bridge. In w = sqrt((t - s)/s) the integrand is even, smooth and dies away fast,
so for a smooth boundary the trapezoid rule converges exponentially.
R is a piecewise polynomial in log time.

The solution must also satisfy Fortet's equation, which says that every bridge to the boundary has
met it. That checks the quadrature, which a start near a steep boundary strains.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import panels
from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.linear import solve_volterra
from jaxattn._numerics.meshing import arcsinh

_REACH = 5.5  # standard deviations of the bridge, beyond which the integrand is dropped
_PROBES = 10
_GAUSS = np.polynomial.legendre.leggauss(12)
_SURVIVAL_POINTS, _SHORTEST_LOG_W = 384, -15.0


class Ratio(NamedTuple):
    """R at the nodes. The upper side is the first row, and the lower the second if it differs."""

    value: Array
    tangent: Array  # `tangent_ratio`
    error: Array  # absolute; what the polynomials' roughness does not show


def tangent_ratio(t: Array, height: Array, slope: Array, start: Array) -> Array:
    """Return R for a lone straight boundary that touches b at t: R's limit at early times."""
    return (height - start - t * slope) / height


def _bridge_distance(t: Array, w: Array, source: Array, target: Array) -> Array:
    """Return how many standard deviations `source` lies from the bridge to `target` at t."""
    return (source * (1 + w * w) - target) / (w * jnp.sqrt(t))


def _bell(distance: Array) -> Array:
    return jnp.exp(-(jnp.clip(distance, -40, 40) ** 2) / 2)


def _extent(boundary: Boundary, start: Array, t: Array, sides: np.ndarray) -> tuple[Array, Array]:
    """Return the width in w of the integrand's narrowest feature, and the w where it ends.

    There is one of each for each side where a path may have stopped, and each t.
    """
    height, slope = boundary.with_slope(t)
    side = sides[:, None, None]
    pull = jnp.abs((height - sides[:, None] * start) / t - slope)
    unit = lax.rsqrt(1 + t * (pull**2 + 2 / height**2))[..., None]

    widest = jnp.log(4 * t / t[0])[:, None] / 2
    fraction = np.linspace(1, 0, _PROBES, dtype=t.dtype)
    log_w = jnp.log(unit) * (1 - fraction) + widest * fraction
    w, now = jnp.exp(log_w), t[:, None]
    source = side * boundary(now / (1 + w * w)) - start
    miss = [_bridge_distance(now, w, source, to * height[:, None] - start) for to in (1, -1)]
    closeness = -jnp.log(jnp.clip(jnp.minimum(*map(jnp.abs, miss)) / _REACH, 1e-3, 1e3))
    outer, inner = closeness[..., :-1], closeness[..., 1:]
    part = jnp.where(outer >= 0, 0, outer / (outer - inner))
    ends = jnp.where(inner >= 0, log_w[..., :-1] + part * jnp.diff(log_w), log_w[..., -1:])
    return unit, jnp.exp(ends.max(-1, keepdims=True))


def _points(
    unit: Array, end: Array, t: Array, edges: Array, count: int | None
) -> tuple[Array, Array]:
    """Return points w, even up to `unit` and geometric from there, and their weights dw.

    They are `count` points of the trapezoid rule or, given None, Gauss points in each panel.
    """
    reach = arcsinh(end / unit)
    if count is None:
        cuts = jnp.sqrt(jnp.maximum(jnp.expm1(panels.nodes(edges)[:, None] - edges), 0))
        cuts = jnp.minimum(arcsinh(cuts / unit), reach).at[..., :1].set(reach)
        half = -jnp.diff(cuts)[..., None] / 2
        nodes, weights = (a.astype(t.dtype) for a in _GAUSS)
        # A panel in the future has no weight; its points only need to be harmless.
        place = jnp.where(half > 0, cuts[..., 1:, None] + half * (nodes + 1), reach[..., None])
        place, step = (a.reshape(*unit.shape[:-1], -1) for a in (place, half * weights))
    else:
        step = reach / count
        place = step * np.arange(1, count + 1, dtype=t.dtype)
    growth = jnp.exp(place)
    return unit * jnp.maximum(growth - 1 / growth, jnp.finfo(t.dtype).eps) / 2, unit * step * (
        growth + 1 / growth
    ) / 2


def solve_ratio(
    boundary: Boundary, start: Array, edges: Array, points: int | None, symmetric: bool
) -> Ratio:
    """Solve at the nodes of `edges`.

    With `points=None` each panel is integrated apart, which costs more but copes with kinks.
    """
    t = jnp.exp(panels.nodes(edges))
    sides = np.array([1] if symmetric else [1, -1], t.dtype)
    unit, end = frozen(_extent(frozen(boundary), frozen(start), t, sides))
    w, dw = _points(unit, end, t, edges, points)
    # Rounding leaves slivers of panels next to t, whose derivatives are all rounding error. The
    # kernel is nearly 0 there, but Fortet's integrand is not, so that keeps them.
    sliver = (w * w < 100 * jnp.finfo(t.dtype).eps) & (points is None)
    height, slope = boundary.with_slope(t)

    now, stretch = t[:, None], 1 + w * w
    then = now / stretch
    past_height = boundary(then)
    common = dw * jnp.sqrt(2 * now / np.pi) * past_height / height[:, None]
    elapsed = jnp.maximum(now * w * w / stretch, jnp.finfo(t.dtype).tiny ** 0.5)
    rounding = 2 * jnp.finfo(t.dtype).eps * height[:, None]

    def kernel(target_side: int) -> tuple[Array, Array]:
        # Mirrored so that the target is the upper side.
        source = target_side * sides[:, None, None] * past_height
        origin = target_side * start
        miss = _bridge_distance(now, w, source - origin, height[:, None] - origin)
        off_tangent = source - height[:, None] + slope[:, None] * elapsed
        # Over a very short time this is all rounding error, which the division would magnify.
        off_tangent -= lax.stop_gradient(jnp.where(jnp.abs(off_tangent) < rounding, off_tangent, 0))
        meeting = common * _bell(miss)
        return jnp.where(sliver, 0, meeting) * off_tangent / elapsed, lax.stop_gradient(meeting)

    upper, lower = kernel(1), kernel(-1)
    weights = (upper[0] + lower[0])[None] if symmetric else jnp.stack([upper[0], lower[0]])
    assemble = panels.quadrature_matrix if points else panels.panel_quadrature_matrix
    log_then = jnp.log(then)
    blocks = assemble(edges, log_then, lax.stop_gradient(weights))
    matrix = blocks.transpose(0, 2, 1, 3).reshape(sides.size * t.size, -1)
    source = tangent_ratio(t, height, slope, sides[:, None] * start)

    def integrals(weights: Array, ratio: Array) -> Array:
        by_side = ratio.reshape(source.shape)
        past = jax.vmap(panels.interpolate, (None, 0, 0))(edges, by_side, log_then)
        return (weights * past).sum((1, 3))

    flat, error = solve_volterra(lambda r: integrals(weights, r).ravel(), matrix, source.ravel())
    ratio, error = flat.reshape(source.shape), error.reshape(source.shape)
    if symmetric:
        return Ratio(ratio, source, error)

    # Each side of Fortet's equation is multiplied by t/b. Its integrand is not 0 at w = 0.
    fixed, meeting = lax.stop_gradient(ratio), jnp.stack([upper[1], lower[1]])
    at_zero = (unit * arcsinh(end / unit))[..., 0] / points if points else 0
    at_zero *= jnp.sqrt(t / (2 * np.pi))
    residual = integrals(meeting, fixed) + at_zero * fixed - t / height
    # The first node has no past of its own to be checked against.
    error += jnp.abs(residual) * (np.arange(t.size) > 0) / (unit[..., 0] * jnp.sqrt(t))
    return Ratio(ratio, source, frozen(error))


def bridge_survival(
    boundary: Boundary, start: Array, edges: Array, ratio: Array, t: Array, x: Array
) -> Array:
    """Return the chance that a bridge from the start to x at t meets neither boundary."""
    t, x = t[..., None], x[..., None]
    longest = jnp.maximum(jnp.log(t) - edges[0], 0) / 2 + 0.5
    step = (longest - _SHORTEST_LOG_W) / _SURVIVAL_POINTS
    w = jnp.exp(longest - step * np.arange(_SURVIVAL_POINTS, dtype=t.dtype))
    then = t / (1 + w * w)
    height = boundary(then)
    past = jax.vmap(panels.interpolate, (None, 0, None))(edges, ratio, jnp.log(then))
    sides = np.array([1, -1], t.dtype).reshape(2, *[1] * t.ndim)
    bell = _bell(_bridge_distance(t, w, sides * height - start, x - start))
    return 1 - (step * w * height * jnp.sqrt(2 / (np.pi * t)) * past * bell).sum((0, -1))
