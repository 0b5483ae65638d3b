"""The course of trials under a varying drift: where their paths can be, and how fast things change.

All is at unit noise, and mirrored so that the response is at the upper boundary. Trials are on the
last axis. The plan needs no gradient, since an exact solution would not depend on it.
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

# Standard deviations that a window spans, and beyond which a boundary is out of reach.
_WINDOW, _REACH = 4.6, 5.5
_PROBES = 24
_RATES = [1.0, 1.0, 1.0, 1.0]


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
    """What a survey of each trial found.

    Paths keep near the line from the start that has slope `pace`.
    """

    pace: Array
    wander: Array  # how far their speed may be from that pace
    opening: Array  # the share of the trial before a boundary comes within reach
    shares: Array  # of the trial, at the probes
    demand: Array  # the panels wanted up to each probe

    def knot(self, share: Array) -> Array:
        """Return the share of the trial at which a panel from this one should end, or over 1."""
        wanted = _interpolate(share, self.shares, self.demand) + 1
        return _interpolate(wanted, self.demand, self.shares) + (wanted > self.demand[-1])


def _interpolate(x: Array, known_x: Array, known_y: Array) -> Array:
    passed = jnp.clip((x - known_x[:-1]) / jnp.maximum(jnp.diff(known_x, axis=0), 1e-20), 0, 1)
    return (passed * jnp.diff(known_y, axis=0)).sum(0)


def _variance(t: Array, left: Array, hits: bool) -> Array:
    return t * left / (t + left) if hits else t


def window(trials: Trials, plan: Plan, t: Array, left: Array, height: Array, hits: bool) -> Window:
    """Return the depths at which paths may be at time t, with `left` to go.

    `hits` says that they end on the boundary. Otherwise they end anywhere.
    """
    variance = _variance(t, left, hits)
    centre = jnp.clip(1 - (trials.origin + plan.pace * t) / height, 0, 2)
    if hits:
        centre = jnp.where(left > 0, centre, 0)
    reach = jnp.maximum((_WINDOW * jnp.sqrt(variance) + plan.wander * variance) / height, 1e-10)
    top, bottom = jnp.maximum(centre - reach, 0), jnp.minimum(centre + reach, 2)
    return frozen(Window((top + bottom) / 2, (bottom - top) / 2))


def survey(trials: Trials, hits: bool, fineness: int, most: int) -> Plan:
    """Look along each trial, and ask for at most `most` panels."""
    trials = frozen(trials)
    end, origin, dtype = trials.end, trials.origin, trials.end.dtype
    angles = np.linspace(0, np.pi / 2, _PROBES + 1)[:, None]
    shares, middles = (
        np.sin(a).astype(dtype) ** 2 for a in (angles, (angles[1:] + angles[:-1]) / 2)
    )
    t, last = end * middles, trials.process.height(end)
    height, slope, bend = trials.shape(t)
    pace = (last - origin) / end if hits else jnp.zeros_like(end)
    centre, variance = origin + pace * t, _variance(t, end * (1 - middles), hits)

    drift = _parts.averaged(trials.process.drift, end * shares[:-1], end * shares[1:])
    far = jnp.minimum(height, jnp.abs(centre) + 4 * jnp.sqrt(t))
    across = np.linspace(-1, 1, 2 if _parts.is_linear(trials.process.drift) else 7, dtype=dtype)
    x = far * across[:, None, None]
    speed, change = with_rate(lambda t: trials.velocity(drift, t, x), t)
    wander = speed.max((0, 1)) - speed.min((0, 1)) if hits else jnp.abs(speed).max((0, 1))
    wander += (jnp.maximum(jnp.abs(centre) - height, 0) / variance).max(0)

    # In deviations, which near both ends go as the angle or its reciprocal.
    reach = _REACH * jnp.sqrt(variance) + wander * variance
    nearness = reach / jnp.maximum(height - jnp.abs(centre), 1e-3 * reach)
    nearness = lax.cummax(jnp.pad(nearness, [(1, 0), (0, 0)]))
    probes = np.pad((angles[1:] + angles[:-1]) / 2, [(1, 0), (0, 0)]).astype(dtype)
    opening = jnp.clip(jnp.sin(_interpolate(jnp.ones_like(end), nearness, probes)) ** 2, 1e-9, 0.95)

    met = jnp.clip((shares[1:] - opening) / np.diff(shares, axis=0), 0, 1)
    slope, bend = (jnp.where(met > 0, met * jnp.abs(part), 0) for part in (slope, bend))
    stiffness = jnp.abs(jnp.diff(speed, axis=0)).max(0) * (len(x) - 1) / (2 * far)
    force = bend + jnp.abs(change).max(0) + stiffness * jnp.abs(speed).max(0)
    rate = (
        _RATES[0] * slope / height
        + _RATES[1] * jnp.sqrt(bend / height)
        + _RATES[2] * stiffness
        + _RATES[3] * jnp.cbrt(force) ** 2
    )
    wanted = fineness * rate * end * np.diff(shares, axis=0) + 1e-4
    demand = jnp.cumsum(jnp.pad(wanted, [(1, 0), (0, 0)]), 0)
    demand *= jnp.minimum(most / demand[-1], 1)
    return frozen(Plan(pace, wander, opening, jnp.asarray(shares), demand))
