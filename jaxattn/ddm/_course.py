"""The course of trials under a varying drift: where their paths can be, and how fast things change.

All is at unit noise, and mirrored so that the response is at the upper boundary. Trials are on the
last axis. The plan needs no gradient, since an exact solution would not depend on it. The weights
of the demand for panels were tuned on random boundaries and drifts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import frozen
from jaxattn.ddm import _parts
from jaxattn.ddm._heat import Window
from jaxattn.ddm._process import Process
from jaxattn.ddm._series import transform

# Standard deviations that a window spans, and beyond which a boundary is out of reach.
_WINDOW, _REACH = 4.6, 5.5
_ANGLES = np.linspace(0, np.pi / 2, 25)[:, None]
_SHARES = np.sin(_ANGLES) ** 2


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


class Plan(NamedTuple):
    """What a survey found at each of `_SHARES` of each trial."""

    centre: Array  # of the paths that matter
    margin: Array  # how far that may be off
    demand: Array  # the panels wanted so far
    opening: Array  # the share of the trial before a boundary comes within reach

    def knot(self, share: Array) -> Array:
        """Return the share of the trial at which a panel from this one should end, or over 1."""
        shares = _SHARES.astype(share.dtype)
        wanted = _interpolate(share, shares, self.demand) + 1
        return _interpolate(wanted, self.demand, shares) + (wanted > self.demand[-1])


class _Probes(NamedTuple):
    """The drift and its rate of change by place and time, and its steepest slope by time."""

    speed: Array
    change: Array
    stiffness: Array


def _across(count: int, dtype: np.dtype) -> np.ndarray:
    return np.linspace(-1, 1, count, dtype=dtype)[:, None, None]


def _interpolate(x: Array, known_x: Any, known_y: Any) -> Array:
    """Interpolate along the first axis of the known values."""
    gaps = jnp.maximum(known_x[1:] - known_x[:-1], 1e-20)
    passed = jnp.clip((x[..., None, :] - known_x[:-1]) * (1 / gaps), 0, 1)
    return known_y[0] + (passed * (known_y[1:] - known_y[:-1])).sum(-2)


def _running(increments: Array) -> Array:
    count = len(increments)
    return transform(np.tri(count + 1, count, -1), increments)


def window(plan: Plan, t: Array, left: Array, height: Array, hits: bool) -> Window:
    """Return the depths at which paths may be at time t, with `left` to go.

    `hits` says that they end on the boundary. Otherwise they end anywhere.
    """
    share, shares = t / (t + left), _SHARES.astype(t.dtype)
    centre, margin = (_interpolate(share, shares, part) for part in (plan.centre, plan.margin))
    centre = jnp.clip(1 - centre / height, 0, 2)
    reach = (_WINDOW * jnp.sqrt(share * left if hits else t) + margin) / height
    if hits:
        centre, reach = jnp.where(left > 0, centre, 0), jnp.where(left > 0, reach, 1e-10)
    top, bottom = jnp.maximum(centre - reach, 0), jnp.minimum(centre + reach, 2)
    return frozen(Window((top + bottom) / 2, (bottom - top) / 2))


def _push(excess: Array, hits: bool) -> Array:
    """Return how far a boundary moves a path that would otherwise pass it by `excess`."""
    early, late = np.minimum(_SHARES, _SHARES.T), np.maximum(_SHARES, _SHARES.T)
    covariance = early * (1 - late) if hits else early
    response = covariance / np.maximum(np.diag(covariance), 1e-9)
    return (response.astype(excess.dtype)[..., None] * jnp.maximum(excess, 0)).max(1)


def _straying(probes: _Probes, extent: Array, variance: Array, end: Array, hits: bool) -> Array:
    """Return how far a drift that depends on the evidence may move paths within `extent` of 0."""
    speed, change, stiffness = probes
    if not hits:
        return jnp.ptp(speed, axis=0).max(0) * variance
    # Between fixed ends a leak acts at second order, and pulls no further than its fixed point.
    middle, leak = (speed[0] + speed[-1]) / 2, stiffness.max(0)
    force = leak * (jnp.abs(middle).max(0) + leak * extent) + jnp.ptp(change, axis=0).max(0) / 2
    line = middle + (speed[-1] - middle) * _across(len(speed), speed.dtype)
    give = end * variance / 2
    return force * give / (1 + leak**2 * give) + jnp.ptp(speed - line, axis=0).max(0) * variance


def _course(trials: Trials, probes: _Probes, height: Array, hits: bool) -> tuple[Array, ...]:
    """Return the centre and margin of a `Plan`, and its opening."""
    shares, angles = _SHARES.astype(height.dtype), _ANGLES.astype(height.dtype)
    slowest, fastest = probes.speed.min(0), probes.speed.max(0)
    centre = trials.origin + _running(
        (slowest + fastest) / 2 * np.diff(shares, axis=0) * trials.end
    )
    variance = trials.end * shares * (1 - shares if hits else 1)
    if hits:
        centre += shares * (height[-1] - centre[-1])
    down = _push(centre - height, hits)
    up = _push(down - centre - height, hits)
    centre += up - down
    margin = 0.3 * (up + down)
    if len(probes.speed) > 1:
        margin += _straying(probes, jnp.abs(centre).max(0), variance, trials.end, hits)

    # Near both ends this ratio goes as the angle or its reciprocal, so it interpolates well.
    reach = _REACH * jnp.sqrt(variance) + margin
    nearness = reach / jnp.maximum(height - jnp.abs(centre), 1e-3 * reach + 1e-20)
    nearness = jnp.where(np.tri(len(shares), dtype=bool)[..., None], nearness, 0).max(1)
    opening = jnp.sin(_interpolate(jnp.ones_like(trials.end), nearness, angles)) ** 2
    return centre, margin, jnp.clip(opening, 1e-9, 0.95)


def _unsteadiness(force: Array, t: Array) -> Array:
    """Return the changes in the log of a force, where it is strong enough to matter."""
    size = jnp.abs(force) + 3e-3 * lax.rsqrt(t) / t
    change = jnp.abs(force[..., 1:, :] - force[..., :-1, :]) / (
        size[..., 1:, :] + size[..., :-1, :]
    )
    return jnp.pad(2 * change, [(0, 0)] * (force.ndim - 2) + [(1, 0), (0, 0)])


def survey(trials: Trials, hits: bool, fineness: int, most: Any) -> Plan:
    """Look along each trial, and ask for at most `most` panels in it, unless that is None."""
    trials = frozen(trials)
    end, process = trials.end, trials.process
    shares = _SHARES.astype(end.dtype)
    edges, t = end * shares, end * (shares[1:] + shares[:-1]) / 2
    heights, (height, slope, bend) = process.height(edges), trials.shape(t)

    drift = _parts.averaged(process.drift, edges[:-1], edges[1:])
    far = jnp.minimum(height, jnp.abs(trials.origin) + heights[-1] + 4 * jnp.sqrt(t))
    count = 1 if not callable(drift) else 2 if _parts.is_linear(process.drift) else 7
    x = far * _across(count, end.dtype)
    speed, change = with_rate(lambda t: trials.velocity(drift, t, x), t)
    stiffness = jnp.abs(jnp.diff(speed, axis=0)).max(0, initial=0) * (count - 1) / (2 * far)
    centre, margin, opening = _course(trials, _Probes(speed, change, stiffness), heights, hits)
    if most is None:
        return frozen(Plan(centre, margin, edges, opening))

    met = jnp.clip((shares[1:] - opening) / np.diff(shares, axis=0), 0, 1)
    force = jnp.abs(change).max(0) + stiffness * jnp.abs(speed).max(0)
    rate = met * (0.4 * jnp.abs(slope) / height + 1.4 * jnp.sqrt(jnp.abs(bend) / height))
    rate += 0.2 * met * jnp.abs(bend) ** (2 / 3) + stiffness + 1.3 * force ** (2 / 3)
    wanted = rate * jnp.diff(edges, axis=0)
    wanted += 0.25 * (met * _unsteadiness(bend, t) + _unsteadiness(change, t).max(0))
    demand = _running(fineness * wanted + 1e-4)
    return frozen(Plan(centre, margin, demand * jnp.minimum(most / demand[-1], 1), opening))
