"""The cost of time that makes a given boundary optimal, for stopping in continuous time.

These are the backward steps of `_marching`, solved for the cost in place of the boundary. In Wald's
problem the premium is weighted by the likelihood cosh(tilt*x), and one step becomes

    U - U_xx/r^2 = (r0/r)^2 * (P - q*cosh(tilt*x)),    r^2 = r0^2 + tilt^2,  r0^2 = 2/(h*rho).

Normal priors have a tilt of 0. Integrating against cosh(r*x) gives q with no iteration.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.checks import shield
from jaxattn._numerics.meshing import adapt, crossing, equidistribute, graded
from jaxattn.stopping import _profile
from jaxattn.stopping._marching import Later, backward_weights, next_profile
from jaxattn.stopping._schedule import floored

Height = Callable[[Array], Array]
_SURVEY_POINTS, _LATER_INTERVALS = 256, 96
# On the clock of signal variance over height^2, under one path in a million lasts this long.
_FORGOTTEN = 12.0
_TOLERANCE = 1e-3


class Evidence(NamedTuple):
    """The signals' noise, and the prior's standard deviation or else the known difference."""

    noise: Array
    prior_sd: Array | None
    difference: Array | None

    def scales(self, t: Array) -> tuple[Array, Array, Array]:
        """Return x for a unit of signal, the x beyond which nothing is at stake, and the tilt."""
        if self.difference is not None:
            difference = self.difference + jnp.zeros_like(t)
            return (difference / self.noise) ** 2 / 2, 18 * difference, 1 / difference
        assert self.prior_sd is not None
        weight = 1 / (t + (self.noise / self.prior_sd) ** 2)
        return weight, 7 * self.noise * jnp.sqrt(2 * weight), jnp.zeros_like(t)


def _slopes(x: Array, y: Array) -> Array:
    """Return the slope of the parabola through each point and its two nearest."""
    widths = floored(jnp.diff(x))
    chords = jnp.diff(y) / widths
    if len(chords) == 1:
        return jnp.tile(chords, 2)
    bends = jnp.diff(chords) / (widths[1:] + widths[:-1])
    left = chords - widths * jnp.append(bends[0], bends)
    return jnp.append(left, chords[-1] + widths[-1] * bends[-1])


def _cubic(x: Array, y: Array, slopes: Array, at: Array) -> Array:
    i = jnp.searchsorted(x[1:-1], at, method="scan_unrolled")
    width, rise = x[i + 1] - x[i], y[i + 1] - y[i]
    u = jnp.clip((at - x[i]) / floored(width), 0, 1)
    bulge = (slopes[i] * width - rise) * (1 - u) - (slopes[i + 1] * width - rise) * u
    return y[i] + u * (rise + (1 - u) * bulge)


def through(times: Array, heights: Array, t: Array) -> Array:
    """Join heights smoothly, and go on as a hyperbola if they end falling, or else as a line."""
    squares, widths = heights**2, jnp.diff(times)
    # Squares follow a boundary into a deadline, and these limits keep them positive.
    least, most = -3 * squares[:-1] / widths, 3 * squares[1:] / widths
    slopes = _slopes(times, squares).at[:-1].max(least).at[1:].min(most)
    within = jnp.sqrt(floored(_cubic(times, squares, slopes, t)))
    growth = slopes[-1] / floored(2 * squares[-1]) * jnp.maximum(t - times[-1], 0)
    return within * (1 + jnp.maximum(growth, 0)) / (1 - jnp.minimum(growth, 0))


def _mesh(height: Height, evidence: Evidence, first: Array, last: Array, count: int) -> Array:
    """Return `count` intervals up to `last`, then those that still bear on them, in spans."""
    span, variance = last - first, 2 * evidence.noise**2

    def heights(share: Array) -> Array:
        b = height(first + span * share)
        return jnp.where(b > 0, jnp.minimum(b, 1e15), 0) + 1e-9 * jnp.sqrt(variance * span)

    def changes(share: Array, b: Array) -> Array:
        weight = evidence.scales(first + span * share)[0]
        return jnp.minimum(jnp.abs(jnp.diff(jnp.log(b))), 1) - jnp.diff(jnp.log(weight))

    # Shares of the span are placed by their logs, from the time that paths take to leave.
    leaving = heights(jnp.array([0, 1], span.dtype)) ** 2 / (variance * span)
    early = jnp.clip(leaving[0], 1e-4, 1)
    late = jnp.clip(leaving[1], 1e-3, 1) / 4

    def up_to_last(x: Array) -> tuple[Array, tuple]:
        share = early * jnp.expm1(x)
        return graded(x, changes(share, heights(share)) + 3 * jnp.diff(share), 0.3), ()

    def after_last(x: Array) -> tuple[Array, Array]:
        share = 1 + late * jnp.expm1(x)
        b = heights(share)
        ticks = variance * span * late * jnp.diff(jnp.expm1(x)) / (b[1:] * b[:-1])
        clock = jnp.pad(jnp.cumsum(jnp.minimum(ticks, 2 * _FORGOTTEN)), (1, 0))
        demand = (changes(share, b) + jnp.diff(x)) * jnp.exp(-clock[:-1] / 3)
        return demand - 3 * jnp.diff(jnp.exp(-clock / 3)), crossing(x, clock, _FORGOTTEN)

    survey = jnp.linspace(0, 1, _SURVEY_POINTS, dtype=span.dtype)
    x, demand, _ = adapt(up_to_last, survey * jnp.log1p(1 / early), passes=3)
    shares = (early * jnp.expm1(equidistribute(x, demand, count + 1))).at[0].set(0).at[-1].set(1)
    x, demand, end = adapt(after_last, survey * 20, passes=3)
    later = equidistribute(jnp.minimum(x, end), demand * (x[:-1] < end), 2 * _LATER_INTERVALS + 1)
    return jnp.concatenate([shares, 1 + late * jnp.expm1(later[1:])])


def _costs(evidence: Evidence, t: Array, heights: Array, count: int, later: int) -> Array:
    """Return the cost of each interval. The last `later` of them lie past the user's times."""
    weight, reach, tilt = evidence.scales(t[:-1])
    lengths = jnp.maximum(jnp.diff(t), jnp.finfo(t.dtype).eps ** 2 * t[-later - 1])
    stretches = jnp.append(lengths[:-1] / lengths[1:], jnp.inf)
    # The boundary may close at the last of the user's times, and then later costs are infinite.
    stretches = stretches.at[-later - 1].set(jnp.inf)
    variances = 2 * (evidence.noise * weight) ** 2 * lengths
    boundaries = jnp.clip(weight * heights[:-1], 1e-9 * reach, reach)
    points = _profile.points(count).astype(t.dtype)

    @jax.checkpoint
    def advance(state: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[tuple, Array]:
        (boundary, profile, paid), (k, variance, tilt, stretch) = state, step
        memory, length = backward_weights(stretch)
        after = Later(boundary, profile, jnp.stack([1 + memory, -memory]))
        plain = 2 / (length * variance)
        r = jnp.sqrt(plain + tilt**2)
        anchor, integral = after.integral(k, r)
        worth = integral * jnp.exp(r * (anchor - k)) + 2 * r / plain * jnp.exp(-r * k)
        rates = jnp.stack([r + tilt, plain / (r + tilt)])
        ends = jnp.exp(jnp.stack([tilt, -tilt]) * k)
        q = 2 * worth / (r * (ends * -jnp.expm1(-2 * rates * k) / rates).sum())
        x = k * points[1:-1]
        source = after.at(jnp.stack([x, x])).sum(0) - q * jnp.cosh(tilt * x)
        latest = next_profile(plain / r**2 * source, k, r)
        # Summed by the steps' own formula, a cost that falls due at one instant is counted once.
        paid = memory * paid + q / 2
        return (jnp.stack([k, boundary[0]]), jnp.stack([latest, profile[0]]), paid), paid

    first = (jnp.full(2, boundaries[-1]), jnp.zeros((2, count), t.dtype), jnp.zeros((), t.dtype))
    return lax.scan(advance, first, (boundaries, variances, tilt, stretches), reverse=True)[1]


@eqx.filter_jit
def total_costs(
    boundary: Height, evidence: Evidence, times: Array, failed: Array, intervals: int
) -> tuple[Array, Array]:
    """Return the cost up to each time, and where two meshes disagree about it."""
    height = jax.vmap(shield(boundary, failed))
    fixed: tuple[Evidence, Array, Array] = frozen((evidence, times[0], times[-1]))
    shares = _mesh(lambda t: lax.stop_gradient(height(t)).astype(t.dtype), *fixed, 2 * intervals)
    t = times[0] + (times[-1] - times[0]) * lax.stop_gradient(shares)
    # After it has closed, a boundary need not be defined.
    is_open = (height(lax.stop_gradient(t)) > 0) & ~failed
    asked = jnp.where(is_open, t, jnp.where(failed, 0, times[0]))
    heights = jnp.where(is_open, height(asked), 0).astype(t.dtype)
    count = 40 if t.dtype == jnp.float64 else 24

    def totals(every: int) -> Array:
        later = 2 * _LATER_INTERVALS // every
        costs = _costs(evidence, t[::every], heights[::every], count, later)[:-later]
        return jnp.pad(jnp.cumsum(costs), (1, 0))

    fine, coarse, nodes = totals(1)[::2], totals(2), t[: 2 * intervals + 1 : 2]
    # The steps are of second order, so extrapolating removes most of this difference.
    change = (fine - coarse) / 3
    total = _cubic(nodes, fine + change, _slopes(nodes, fine + change), times)
    weight, reach, _ = evidence.scales(times[0])
    rounding = jnp.finfo(t.dtype).eps ** 0.5 / 30 * jnp.minimum(weight * heights[0], reach)
    allowed = _TOLERANCE * (total + fine[intervals // 2] / 10) + rounding
    error = jnp.abs(jnp.interp(times, nodes, change))
    return lax.cummax(jnp.maximum(total, 0)), ~(error <= allowed)
