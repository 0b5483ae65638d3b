"""The zero-drift density at early and middle times, from a Volterra equation.

With G(x, t) the density of N(0, t), the density f of stopping at x = +-b(t) solves the
equation of Buonocore, Nobile and Ricciardi. On the upper side,

    f(t) = G(b - z, t) * ((b - z)/t - b')
           + the sum over y = +-b(s) of the integral over s < t of
             f_y(s) * G(b - y, t - s) * (b' - (b - y)/(t - s)).

The unknown here is the ratio R = f*t / (b*G(b - z, t)), which is of order one however small
f is, so errors are relative. In its equation the Gaussian factors join into the density of
a Brownian bridge. In w = sqrt((t - s)/s) the integrand is even, smooth and dies away fast,
so for a smooth boundary the trapezoid rule converges exponentially.
R is a piecewise polynomial in log time.
"""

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


def tangent_ratio(t: Array, height: Array, slope: Array, start: Array) -> Array:
    """Return R for a lone straight boundary that touches b at t: R's limit at early times."""
    return (height - start - t * slope) / height


def _bridge_distance(t: Array, w: Array, source: Array, target: Array) -> Array:
    """Return how many standard deviations `source` lies from the bridge to `target` at t."""
    return (source * (1 + w * w) - target) / (w * jnp.sqrt(t))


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
) -> tuple[Array, Array]:
    """Return R and `tangent_ratio` at the nodes of `edges`.

    Each has a row for the upper side, then one for the lower unless the problem is symmetric.
    With `points=None` each panel is integrated apart, which costs more but copes with kinks.
    """
    t = jnp.exp(panels.nodes(edges))
    sides = np.array([1] if symmetric else [1, -1], t.dtype)
    unit, end = frozen(_extent(frozen(boundary), frozen(start), t, sides))
    w, dw = _points(unit, end, t, edges, points)
    if points is None:
        # Rounding leaves slivers of panels next to t, whose derivatives are all rounding error.
        dw = jnp.where(w * w < 100 * jnp.finfo(t.dtype).eps, 0, dw)
    height, slope = boundary.with_slope(t)

    now, stretch = t[:, None], 1 + w * w
    then = now / stretch
    past_height = boundary(then)
    common = dw * jnp.sqrt(2 * now / np.pi) * past_height / height[:, None]
    elapsed = jnp.maximum(now * w * w / stretch, jnp.finfo(t.dtype).tiny ** 0.5)
    rounding = 2 * jnp.finfo(t.dtype).eps * height[:, None]

    def kernel(target_side: int) -> Array:
        # Mirrored so that the target is the upper side.
        source = target_side * sides[:, None, None] * past_height
        origin = target_side * start
        miss = _bridge_distance(now, w, source - origin, height[:, None] - origin)
        off_tangent = source - height[:, None] + slope[:, None] * elapsed
        # Over a very short time this is all rounding error, which the division would magnify.
        off_tangent -= lax.stop_gradient(jnp.where(jnp.abs(off_tangent) < rounding, off_tangent, 0))
        return common * jnp.exp(-(jnp.clip(miss, -40, 40) ** 2) / 2) * off_tangent / elapsed

    weights = (kernel(1) + kernel(-1))[None] if symmetric else jnp.stack([kernel(1), kernel(-1)])
    assemble = panels.quadrature_matrix if points else panels.panel_quadrature_matrix
    log_then = jnp.log(then)
    blocks = assemble(edges, log_then, lax.stop_gradient(weights))
    matrix = blocks.transpose(0, 2, 1, 3).reshape(sides.size * t.size, -1)
    source = tangent_ratio(t, height, slope, sides[:, None] * start)

    def integrals(ratio: Array) -> Array:
        by_side = ratio.reshape(source.shape)
        past = jax.vmap(panels.interpolate, (None, 0, 0))(edges, by_side, log_then)
        return (weights * past).sum((1, 3)).ravel()

    return solve_volterra(integrals, matrix, source.ravel()).reshape(source.shape), source
