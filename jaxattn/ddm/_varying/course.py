"""The course of trials under a varying drift: where their paths can be, and how fast things change.

All is at unit noise, and mirrored so that the response is at the upper boundary. Trials are on the
last axis. The plan needs no gradient, since an exact solution would not depend on it. The weights
of the demand for panels were tuned on random boundaries and drifts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary
from jaxattn.ddm import _parts
from jaxattn.ddm._process import Process
from jaxattn.ddm._series import transform
from jaxattn.ddm._varying.heat import Window

# Standard deviations that a window spans, and beyond which a boundary is out of reach.
_WINDOW, _REACH = 4.6, 5.5
_ANGLES = np.linspace(0, np.pi / 2, 25)[:, None]
_SHARES = np.sin(_ANGLES) ** 2
# A user's function is also looked at this many times between each two of those.
_LOOKS = 48
_FINE_SHARES = np.interp(np.arange(24 * _LOOKS + 1) / _LOOKS, np.arange(25), _SHARES[:, 0])[:, None]


def with_rate(function: Callable[[Array], Any], t: Array) -> tuple[Any, Any]:
    """Return a function of each time, and its derivative."""
    return jax.jvp(function, (t,), (jnp.ones_like(t),))


class Trials(NamedTuple):
    """Some trials, each followed to its own time."""

    process: Process
    side: Array
    end: Array

    @property
    def origin(self) -> Array:
        return self.side * self.process.origin

    def shape(self, t: Array) -> tuple[Array, Array, Array]:
        """Return the boundary's height, slope and curvature."""
        (height, slope), (_, bend) = with_rate(lambda t: with_rate(self.process.exact_height, t), t)
        return height, slope, bend

    def velocity(self, drift: Any, t: Array, x: Array) -> Array:
        """Evaluate this stand-in for the process's drift."""
        t, x = jnp.broadcast_arrays(t, x)
        found = self.process._replace(drift=drift).velocity(t, self.side * x)
        return self.side * jnp.broadcast_to(found, x.shape)


class Paths(NamedTuple):
    """Where the paths that matter would be, if no boundary killed any."""

    centre: Array
    margin: Array  # how far that may be off
    spread: Array  # their standard deviation

    def gap(self, height: Array, side: Array | np.ndarray) -> Array:
        """Return how many standard deviations they keep from a boundary."""
        room = jnp.maximum(height - side * self.centre - self.margin / 2, 0)
        return jnp.minimum(room / (self.spread + 1e-15), 30)


class Plan(NamedTuple):
    """What a survey found at each of `_SHARES` of each trial."""

    centre: Array  # of the paths that matter
    margin: Array  # how far that may be off
    narrowing: Array | None  # their variance over that of Brownian paths, unless that is 1
    demand: Array  # the panels wanted so far; at `_FINE_SHARES` for a user's function
    opening: Array  # the share of the trial before a boundary comes within reach
    clearance: Array  # back from there, a line with this slope or less stays out of reach
    hurried: Array  # a user's function wants far more panels than there are

    def knot(self, share: Array) -> Array:
        """Return the share of the trial at which a panel from this one should end, or over 1."""
        fine = len(self.demand) > len(_SHARES)
        shares = (_FINE_SHARES if fine else _SHARES).astype(share.dtype)
        interpolate = _look_up if fine else _interpolate
        wanted = interpolate(share, shares, self.demand) + 1
        return interpolate(wanted, self.demand, shares) + (wanted > self.demand[-1])

    def paths(self, t: Array, left: Array, hits: bool) -> Paths:
        """Say where paths are at time t, with `left` to go.

        `hits` says that they end on the boundary. Otherwise they end anywhere.
        """
        share, shares = t / (t + left), _SHARES.astype(t.dtype)
        centre, margin = (_interpolate(share, shares, part) for part in (self.centre, self.margin))
        variance = share * left if hits else t
        if self.narrowing is not None:
            variance *= _interpolate(share, shares, self.narrowing)
        return frozen(Paths(centre, margin, jnp.sqrt(jnp.maximum(variance, 0))))


class _Line(NamedTuple):
    """The drift between neighbouring `_SHARES`, as level - leak*x."""

    level: Array
    leak: Array | None
    bulge: Array | float  # how far the drift is from that line
    excursion: Array | float  # how far its changes between those times move a path


def _across(count: int, dtype: np.dtype) -> np.ndarray:
    return np.linspace(-1, 1, count, dtype=dtype)[:, None, None]


def _interpolate(x: Array, known_x: Any, known_y: Any) -> Array:
    """Interpolate along the first axis of the known values."""
    gaps = jnp.maximum(known_x[1:] - known_x[:-1], 1e-20)
    passed = jnp.clip((x[..., None, :] - known_x[:-1]) * (1 / gaps), 0, 1)
    return known_y[0] + (passed * (known_y[1:] - known_y[:-1])).sum(-2)


def _look_up(x: Array, known_x: Any, known_y: Any) -> Array:
    """Like `_interpolate`, for one x in each trial and many known values."""
    return jax.vmap(jnp.interp, (0, 1, 1))(x, *jnp.broadcast_arrays(known_x, known_y))


def _running(increments: Array) -> Array:
    count = len(increments)
    if count >= len(_SHARES):
        return jnp.cumsum(jnp.pad(increments, [(1, 0), (0, 0)]), axis=0)
    return transform(np.tri(count + 1, count, -1), increments)


def _at_ends(cells: Array) -> Array:
    """Give each of `_SHARES` the larger value of the two intervals beside it."""
    return jnp.maximum(jnp.pad(cells, [(1, 0), (0, 0)]), jnp.pad(cells, [(0, 1), (0, 0)]))


def window(paths: Paths, left: Array, height: Array, hits: bool) -> Window:
    """Return the depths at which these paths may be, with `left` to go."""
    centre = jnp.clip(1 - paths.centre / height, 0, 2)
    reach = (_WINDOW * paths.spread + paths.margin) / height
    if hits:
        centre, reach = jnp.where(left > 0, centre, 0), jnp.where(left > 0, reach, 1e-10)
    top, bottom = jnp.maximum(centre - reach, 0), jnp.minimum(centre + reach, 2)
    return frozen(Window((top + bottom) / 2, (bottom - top) / 2))


def _brownian(trials: Trials, level: Array, height: Array, hits: bool) -> tuple[Array, Array]:
    """Return the paths' mean, and how it responds at each time to a push at each other."""
    shares = _SHARES.astype(height.dtype)
    centre = trials.origin + _running(level * np.diff(shares, axis=0) * trials.end)
    if hits:
        centre += shares * (height[-1] - centre[-1])
    early, late = np.minimum(_SHARES, _SHARES.T), np.maximum(_SHARES, _SHARES.T)
    covariance = early * (1 - late) if hits else early
    response = covariance / np.maximum(np.diag(covariance), 1e-9)
    return centre, jnp.asarray(response[..., None], height.dtype)


def _leaking(
    trials: Trials, level: Array, leak: Array, height: Array, hits: bool
) -> tuple[Array, Array, Array]:
    """Like `_brownian`, and with the variance, by a Rauch-Tung-Striebel smoother."""
    lengths = np.diff(_SHARES, axis=0).astype(height.dtype) * trials.end
    fall = jnp.clip(leak * lengths, -6, 1e6)
    fall = jnp.where(jnp.abs(fall) < 1e-4, 1e-4, fall)
    kept, spell = jnp.exp(-fall), -jnp.expm1(-fall) / fall * lengths
    # Each time is observed to be near 0, so vaguely that this only holds back a negative leak.
    vagueness = 1e4 * (height[1:] ** 2 + trials.end)
    if not hits:
        vagueness = vagueness.at[-1].set(jnp.where(fall.sum(0) < 0, 1e-3, 1) * vagueness[-1])

    def forward(state: Any, cell: Any) -> Any:
        (mean, variance), (kept, shift, added, vagueness) = state, cell
        ahead, wider = kept * mean + shift, kept**2 * variance + added
        trust = vagueness / (vagueness + wider)
        gain = kept * variance / wider
        return (ahead * trust, wider * trust), (mean - gain * ahead, gain, variance * added / wider)

    def backward(state: Any, cell: Any) -> Any:
        offset, gain, rest = cell
        return (offset + gain * state[0], rest + gain**2 * state[1]), state

    zero = jnp.zeros_like(trials.end)
    cells = kept, level * spell, spell * (1 + kept) / 2, vagueness
    last, cells = lax.scan(forward, (trials.origin + zero, zero), cells)
    first, later = lax.scan(backward, (height[-1], zero) if hits else last, cells, reverse=True)
    centre, variance = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    reach = _running(jnp.log(jnp.clip(cells[1], 1e-8, 1e3)))
    back = jnp.exp(jnp.minimum(reach - reach[:, None], 10))
    onward = back.swapaxes(0, 1) * variance[:, None] / (variance + 1e-20)
    is_later = np.tri(len(centre), k=-1, dtype=bool)[..., None]
    return centre, jnp.minimum(jnp.where(is_later, onward, back), 1), variance


def _course(trials: Trials, line: _Line, height: Array, hits: bool) -> tuple[Plan, Paths]:
    """Return a plan that asks for no panels, and the paths at `_SHARES`."""
    shares, angles = _SHARES.astype(height.dtype), _ANGLES.astype(height.dtype)
    variance = free = trials.end * shares * (1 - shares if hits else 1)
    margin, narrowing = line.bulge * free + line.excursion, None
    if line.leak is None:
        centre, response = _brownian(trials, line.level, height, hits)
    else:
        centre, response, variance = _leaking(trials, line.level, line.leak, height, hits)
        narrowing = jnp.where(free > 0, variance / free, 1)
        # Where paths settle within an interval, they do not cross it in a straight line.
        settling = jnp.minimum(jnp.abs(line.leak) * np.diff(shares, axis=0) * trials.end / 8, 0.7)
        margin += _at_ends(settling * jnp.abs(jnp.diff(centre, axis=0))) * (free > 0)

    def push(excess: Array) -> Array:
        """Return how far a boundary moves a path that would otherwise pass it by `excess`."""
        return (response * jnp.maximum(excess, 0)).max(1)

    down = push(centre - height)
    up = push(down - centre - height)
    paths = Paths(centre + up - down, margin + 0.3 * (up + down), jnp.sqrt(variance))

    # Near both ends this ratio goes as the angle or its reciprocal, so it interpolates well.
    reach = _REACH * paths.spread + paths.margin
    nearness = reach / jnp.maximum(height - jnp.abs(paths.centre), 1e-3 * reach + 1e-20)
    nearness = jnp.where(np.tri(len(shares), dtype=bool)[..., None], nearness, 0).max(1)
    opening = jnp.sin(_interpolate(jnp.ones_like(trials.end), nearness, angles)) ** 2
    opening = jnp.clip(opening, 1e-9, 0.95)
    rise = trials.process.height(opening * trials.end) - jnp.abs(paths.centre) - reach
    slopes = jnp.where(shares < 0.7 * opening, rise / ((opening - shares) * trials.end), 0)
    clearance, none = jnp.minimum(slopes.min(0), 0), jnp.zeros_like(centre)
    return Plan(*paths[:2], narrowing, none, opening, clearance, opening < 0), paths


def _unsteadiness(force: Array, t: Array) -> Array:
    """Return the changes in the log of a force, where it is strong enough to matter."""
    size = jnp.abs(force) + 3e-3 * lax.rsqrt(t) / t
    change = jnp.abs(force[..., 1:, :] - force[..., :-1, :]) / (
        size[..., 1:, :] + size[..., :-1, :]
    )
    return jnp.pad(2 * change, [(0, 0)] * (force.ndim - 2) + [(1, 0), (0, 0)])


def _pace(values: Array, step: Array, power: float) -> Array:
    """Return the panels per unit of time that a user's function needs, by its fourth differences.

    Its even samples in each interval are on the last axis but two. Their unit is time**power.
    """

    def pace(difference: Array, step: Array) -> Array:
        return 1.15 * (jnp.maximum(difference, 0) * step**-power) ** (1 / (4 - power)) / step

    slope = jnp.abs(jnp.diff(values, axis=-3)).max(-3, keepdims=True)
    size = jnp.abs(values).max(-3, keepdims=True) + 1 + slope * step.sum(-2) * _LOOKS / step
    rounding = 16 * jnp.finfo(values.dtype).eps * size
    brief = pace(jnp.abs(jnp.diff(values, 4, axis=-3)) - rounding, step)
    brief = jnp.pad(brief, [(0, 0)] * (brief.ndim - 3) + [(1, 2), (0, 0), (0, 0)], mode="edge")
    # Rounding hides slower changes from neighbouring samples.
    stride = _LOOKS // 4
    slow = jnp.abs(jnp.diff(values[..., ::stride, :, :], 4, axis=-3))
    return jnp.maximum(brief, jnp.minimum(pace(slow, stride * step), pace(rounding, step)))


def _in_order(looks: Array) -> Array:
    """Join an axis of looks within each interval to the axis of the intervals after it."""
    return looks.swapaxes(0, 1).reshape(-1, looks.shape[-1])


def _graded(pace: Array, t: Array) -> Array:
    """Raise a pace so that panels lengthen only geometrically away from a brief event."""
    length = 1 / jnp.maximum(pace, 1e-3 / t[-1])
    after = lax.cummin(length - t, axis=0) + t
    before = lax.cummin(length + t, axis=0, reverse=True) - t
    return 1 / jnp.maximum(jnp.minimum(before, after), 1e-6 * t[-1])


def _look_closely(trials: Trials, drift: Any, edges: Array, far: Array) -> tuple[_Line, Array]:
    """Sample a user's drift densely in time. Return its line, and the pace of its changes."""
    step = jnp.diff(edges, axis=0) / _LOOKS
    t = edges[:-1] + step * np.arange(_LOOKS + 1, dtype=step.dtype)[:, None, None]
    # Not quite at time 0, where a drift may be infinite.
    t = jnp.maximum(t, step[0] / 8)
    speed = trials.velocity(drift, t, far * _across(2, step.dtype)[..., None])
    level, leak = (speed[0] + speed[1]) / 2, (speed[0] - speed[1]) / (2 * far)
    level, leak = ((part[1:] + part[:-1]) / 2 for part in (level, leak))
    excursion = jnp.abs(jnp.cumsum(level - level.mean(0), axis=0)).max(0) * step
    force = jnp.abs(jnp.diff(speed, axis=1)) / step
    pace = jnp.maximum(1.5 * force ** (2 / 3), _pace(speed, step, -0.5)).max(0)
    return _Line(level.mean(0), leak.mean(0), 0.0, _at_ends(excursion)), pace


def _demand(trials: Trials, opening: Array, paths: Paths, line: _Line, stiffness: Array) -> Array:
    """Return the panels that the boundary's bend and the drift's slope want in each interval."""
    end, shares = trials.end, _SHARES.astype(stiffness.dtype)
    t = end * (shares[1:] + shares[:-1]) / 2
    heights, (height, slope, bend) = trials.process.height(end * shares), trials.shape(t)
    met = jnp.clip((shares[1:] - opening) / np.diff(shares, axis=0), 0, 1)
    rate = met * (0.4 * jnp.abs(slope) / height + 1.4 * jnp.sqrt(jnp.abs(bend) / height))
    rate += 0.2 * met * jnp.abs(bend) ** (2 / 3)
    if line.leak is not None:
        # A leak's force is greatest at the boundaries, where it counts only if paths come near.
        sides = _across(2, end.dtype)
        nearness = jnp.exp(-(paths.gap(heights, sides) ** 2) / 9)
        nearness = jnp.maximum(nearness[:, 1:], nearness[:, :-1])
        at_wall = stiffness * jnp.abs(line.level - line.leak * sides * height)
        pull = jnp.abs(line.level - line.leak * (paths.centre[1:] + paths.centre[:-1]) / 2)
        # Errors add up over a long trial, so it takes shorter panels.
        bulk = 0.75 * stiffness * (1 + stiffness * end / 12) ** 0.25
        bulk += 0.5 * (stiffness**3 * pull**2) ** 0.25
        rate += bulk + 1.4 * (met * nearness * at_wall ** (2 / 3)).max(0)
        rate += (stiffness * line.bulge) ** (2 / 3)
    # Paths that start near a boundary feel it at once, and their density changes as a power of t.
    near = met * jnp.exp(-((heights[0] - jnp.abs(trials.origin)) ** 2) / (4 * t))
    near *= (trials.origin / heights[0]) ** 2
    force = jnp.abs(bend) + (0 if line.leak is None else at_wall.max(0))
    rate += 1.2 * near * jnp.minimum(force * t**1.5, 1) ** 0.25 / t
    return rate * end * np.diff(shares, axis=0) + 0.25 * met * _unsteadiness(bend, t)


def survey(trials: Trials, hits: bool, fineness: float, most: Any) -> Plan:
    """Look along each trial, and ask for at most `most` panels in it, unless that is None."""
    trials = frozen(trials)
    end, process = trials.end, trials.process
    shares = _SHARES.astype(end.dtype)
    edges, t = end * shares, end * (shares[1:] + shares[:-1]) / 2
    lengths = jnp.diff(edges, axis=0)
    heights, height = process.height(edges), process.exact_height(t)

    drift = _parts.averaged(process.drift, edges[:-1], edges[1:])
    far = jnp.minimum(height, jnp.abs(trials.origin) + heights[-1] + 4 * jnp.sqrt(t))
    count = 1 if not callable(drift) else 2 if _parts.is_linear(process.drift) else 7
    x = far * _across(count, end.dtype)
    speed = trials.velocity(drift, t, x)
    stiffness = jnp.abs(jnp.diff(speed, axis=0)).max(0, initial=0) * (count - 1) / (2 * far)
    leak = (speed[0] - speed[-1]) / (2 * far) if count > 1 else None
    line, paces = _Line(speed.mean(0), leak, 0.0, 0.0), []
    if count > 2:
        line, pace = _look_closely(trials, drift, edges, far * 2 / 3)
        straight = (speed[1] + speed[-2]) / 2 + (speed[-2] - speed[1]) * 0.75 * x / far
        line, paces = line._replace(bulge=jnp.ptp(speed - straight, axis=0).max(0)), [pace]
    plan, paths = _course(trials, line, heights, hits)
    if most is None:
        return frozen(plan)

    wanted = _demand(trials, plan.opening, paths, line, stiffness)
    if not isinstance(process.boundary, Boundary):
        looks = np.arange(_LOOKS + 1, dtype=end.dtype)[:, None, None]
        step = lengths / _LOOKS
        paces.append(_pace(process.height(edges[:-1] + step * looks), step, 0.5))
    wanted = fineness * wanted + 1e-4
    if paces:
        fine = end * _FINE_SHARES.astype(end.dtype)
        pace = _graded(_in_order(functools.reduce(jnp.maximum, paces)), fine[1:])
        brief = fineness * pace * jnp.diff(fine, axis=0)
        wanted = jnp.repeat(wanted, _LOOKS, axis=0) / _LOOKS + brief
        plan = plan._replace(hurried=(wanted.sum(0) > 2 * most) & (brief.sum(0) > most / 8))
    demand = _running(wanted)
    return frozen(plan._replace(demand=demand * jnp.minimum(most / demand[-1], 1)))
