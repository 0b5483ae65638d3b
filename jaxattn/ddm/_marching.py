"""The density under a drift m(t, x), by marching each trial's undecided paths through time.

In y = x/b(t), on the clock s = the integral of b^-2, write their density as exp(A) times phi, with

    A = (the integral of m over x) - b b' y^2/2.

Then phi is Brownian motion, killed at y = +-1, that grows at the rate

    V = b'/(2b) + b b'' y^2/2 - (m^2 + m_x)/2 - (the integral of m_t over x).

A switch of drift changes A alone, so with a straight boundary each segment is one exact step.
Otherwise V acts in kicks at the Lobatto nodes of a panel. To first order in V that is a Gaussian
quadrature, and a corrector removes the second-order error (Laskar and Robutel's SBAB schemes). The
nodes are spaced in the square root of the time left, in which the effect of a kick is smooth.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev, legendre

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.gauss import unit_quadrature
from jaxattn.ddm import _course, _heat, _parts
from jaxattn.ddm._course import Plan, Trials, with_rate
from jaxattn.ddm._heat import Window, transform
from jaxattn.ddm._process import Process
from jaxattn.ddm.drifts import Piecewise

_T = dict(nodes=16, points=12, steps=4)


class _Sizes(NamedTuple):
    nodes: int  # of the density
    points: int  # of each node's quadrature
    profile: int  # nodes of A and V
    steps: int  # in a panel
    knots: int  # the most panels beyond one for each segment


def _sizes(process: Process, resolution: int) -> _Sizes:
    straight = isinstance(process.boundary, Boundary) and process.boundary.is_straight
    exact = straight and type(process.drift) is Piecewise
    return _Sizes(
        _T["nodes"] + 8 * (resolution - 1),
        _T["points"] + 4 * (resolution - 1),
        3 if _parts.is_linear(process.drift) else 12 + 12 * resolution,
        1 if exact else min(_T["steps"] + resolution - 1, 6),
        0 if exact else (16 if type(process.drift) is Piecewise else 64) * resolution,
    )


class _State(NamedTuple):
    """The log density of y at a time, as `_heat` holds it."""

    t: Array
    values: Array
    window: Window
    error: Array


@functools.cache
def _lobatto(steps: int) -> tuple[np.ndarray, np.ndarray]:
    polynomial = legendre.Legendre.basis(steps)
    nodes = np.r_[-1, polynomial.deriv().roots(), 1]
    return (nodes + 1) / 2, 1 / (steps * (steps + 1) * polynomial(nodes) ** 2)


@functools.cache
def _antiderivative(count: int) -> np.ndarray:
    return chebyshev.chebval(_heat.nodes(count), chebyshev.chebint(_heat.to_chebyshev(count))).T


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    """Like `any`, but over a `vmap`'s axis too, so that a `cond` on it stays a `cond`."""
    return flags.any()


_anywhere.def_vmap(lambda _, __, flags: (_anywhere(flags), False))


def _tail(values: Array) -> Array:
    """Return the size of the last Chebyshev coefficients."""
    values = lax.stop_gradient(values)
    return jnp.abs(transform(_heat.to_chebyshev(len(values))[-2:], values - values[0])).sum(0)


class _March(NamedTuple):
    trials: Trials
    plan: Plan
    opening: Array  # until this time, a straight line that is out of reach stands for the boundary
    line: tuple[Array, Array]  # its height then, and its slope
    sizes: _Sizes
    hits: bool

    @property
    def moment(self) -> Array:
        """A spell too short to count."""
        end = lax.stop_gradient(self.trials.end)
        return end * (1e-11 if end.dtype == jnp.float64 else 5e-7)

    def _edge(self, t: Array) -> Array:
        """Return the next switch, or the end."""
        switch = _parts.next_switch(self.trials.process.drift, t + self.moment)
        return jnp.where(switch < self.trials.end - self.moment, switch, self.trials.end)

    def begin(self) -> _State:
        """Take a first step from the start, as long as its closed form holds."""
        trials, drift = self.trials, self.trials.process.drift
        zero = jnp.zeros_like(trials.end)
        t = self.opening
        if self.sizes.steps == 1:
            t = jnp.where(self._edge(zero) > t, self._edge(zero), t)
        elif type(drift) is not Piecewise:
            t *= lax.stop_gradient(jnp.minimum(3e-4 * jnp.minimum(trials.end, 1) / t, 1))
        first, height = (self.line[0] + self.line[1] * (time - self.opening) for time in (0, t))
        window = _course.window(trials, self.plan, t, trials.end - t, height, self.hits)
        depth = window.at(_heat.nodes(self.sizes.nodes))
        speed = trials.velocity(_parts.averaged(drift, zero, t), t / 2, trials.origin)
        miss = height * (1 - depth) - trials.origin - speed * t
        values = jnp.log(height) - (miss**2 / t + jnp.log(2 * np.pi * t)) / 2
        values += _heat.from_point(1 - trials.origin / first, depth, t / (first * height))
        return _State(t, values, window, zero)

    def _panel_end(self, t: Array) -> Array:
        edge, end = self._edge(t), self.trials.end
        if not self.sizes.knots:
            return edge
        knot = end * self.plan.knot(t / end)
        knot = jnp.where(t + self.moment < self.opening, jnp.minimum(knot, self.opening), knot)
        # A knot keeps its share of the way, so that no sliver takes a whole derivative.
        inner = t + (edge - t) * lax.stop_gradient((knot - t) / (edge - t))
        inner = jnp.where(knot == self.opening, self.opening, inner)
        return jnp.where(knot < edge - self.moment, inner, edge)

    def _shape(self, t: Array, unopened: Array) -> tuple[Array, Array, Array]:
        height, slope, bend = self.trials.shape(jnp.where(unopened, self.opening, t))
        return (
            jnp.where(unopened, self.line[0] + self.line[1] * (t - self.opening), height),
            jnp.where(unopened, self.line[1], slope),
            jnp.where(unopened, 0, bend),
        )

    def _clocks(self, t: Array, lengths: Array, height: Array, unopened: Array) -> Array:
        chords = lengths / (height[1:] * height[:-1])
        if self.sizes.steps == 1:
            return chords
        nodes, weights = (a.astype(t.dtype)[:, None, None] for a in unit_quadrature(3))
        inner = self.trials.process.exact_height(
            jnp.where(unopened, self.opening, t[:-1] + lengths * nodes)
        )
        return jnp.where(unopened, chords, lengths * sum(weights / inner**2))

    def _kicks(
        self, drift: Any, t: Array, shape: Any, weights: Array, spacing: Array
    ) -> tuple[Array, Array]:
        """Return what each node adds to the log density across the interval, and the error."""
        (height, slope, bend), count = shape, self.sizes.profile
        y = _heat.nodes(count).astype(t.dtype)[:, None, None]
        speed, change = with_rate(lambda t: self.trials.velocity(drift, t, height * y), t)
        across, integral = _heat.derivative(count), _antiderivative(count)
        gradient = transform(across, speed) / height
        gauge = height * (transform(integral, speed) - slope * y**2 / 2)
        growth = height * (bend * y**2 / 2 - transform(integral, change))
        growth -= (speed**2 + gradient) / 2
        ends = np.r_[-1, np.zeros(self.sizes.steps - 1), 1].astype(t.dtype)[:, None]
        kicks = weights * growth + ends * (gauge + jnp.log(height) / 2)
        if self.sizes.steps == 1:
            return kicks, jnp.zeros_like(t[0])
        # Over steps so long that paths forget their past, the corrector's cube becomes a square.
        memory = lax.rsqrt(1 + (0.62 * weights / height**2) ** 2)
        corrector = spacing * memory * (transform(across, growth) / height) ** 2
        # The rule should integrate the derivatives that it was given. At a kink it does not.
        turning = change + gradient * slope * y - bend * y
        missed = (weights * turning).sum(1) - (ends * (speed - slope * y)).sum(1)
        error = jnp.stack(
            [
                jnp.abs(missed).max(0) * jnp.minimum(height.max(0), 3 * jnp.sqrt(t[-1])),
                corrector.sum(1).max(0),
                _tail(kicks).sum(0) * (count > 3),
            ]
        )
        return kicks - corrector, lax.stop_gradient(error)

    def panel(self, state: _State) -> _State:
        """Advance each trial that has not ended by one panel."""
        trials, sizes, dtype = self.trials, self.sizes, state.t.dtype
        running = state.t < trials.end
        begin = jnp.where(running, state.t, self.opening)
        end = self._panel_end(begin)
        length, left = end - begin, trials.end - end
        unopened = begin + self.moment < self.opening

        nodes, weights = (a.astype(dtype)[:, None] for a in _lobatto(sizes.steps))
        root = lax.stop_gradient(jnp.sqrt(left / (left + length))) if sizes.steps > 1 else 1
        rest = (1 - nodes) * (1 + root - nodes * (1 - root)) / (1 + root)
        weights = weights * 2 * (1 - nodes * (1 - root)) / (1 + root)
        lag = jnp.cumsum(weights, 0) - (1 - rest)
        spacing = (lag**3 + (weights - lag) ** 3) / 6
        t = begin + length * (1 - rest)
        shape = self._shape(t, unopened)
        clocks = self._clocks(t, -length * jnp.diff(rest, axis=0), shape[0], unopened)
        drift = _parts.held(trials.process.drift, begin + self.moment)
        kicks, error = self._kicks(drift, t, shape, length * weights, length**3 * spacing)

        windows = _course.window(
            trials, self.plan, t[1:], left + length * rest[1:], shape[0][1:], self.hits
        )
        series = transform(_heat.to_series(sizes.profile), kicks)

        def kick(series: Array, depth: Array) -> Array:
            return (series[:, None] * _heat.basis(1 - depth, sizes.profile)).sum(0)

        def step(carry: Any, inputs: Any) -> tuple[Any, Array]:
            window, clock, series = inputs
            depth = window.at(_heat.nodes(sizes.nodes))
            values = _heat.step(*carry, depth, clock, sizes.points) + kick(series, depth)
            return (values, window), _tail(carry[0])

        # A trial that has ended goes through harmless motions, to keep NaN out of the gradient.
        window = Window(*(jnp.where(running, part, 1) for part in state.window))
        values = jnp.where(running, state.values, 0)
        values += kick(series[:, 0], window.at(_heat.nodes(sizes.nodes)))
        (values, window), tails = lax.scan(
            step, (values, window), (windows, clocks, series[:, 1:].swapaxes(0, 1))
        )
        error = jnp.concatenate([jnp.broadcast_to(error, (3, len(end))), tails.sum(0)[None]])
        moved = _State(end, values, window, state.error + error)
        return jax.tree.map(lambda new, old: jnp.where(running, new, old), moved, state)


def solve(trials: Trials, idle: Array, hits: bool, resolution: int) -> Estimate:
    """Return the log density of a response at each trial's end, or if not `hits`, of none by then.

    `idle` trials cost nothing, and their results mean nothing.
    """
    sizes, end = _sizes(trials.process, resolution), trials.end
    plan = _course.survey(trials, hits, resolution, max(sizes.knots, 1))
    opening = end * plan.opening
    height, slope, _ = trials.shape(opening)
    slope = slope if sizes.steps == 1 else jnp.minimum(slope, 0)
    march = _March(trials, plan, opening, (height, slope), sizes, hits)
    state = march.begin()
    state = state._replace(
        t=jnp.where(idle, end, state.t), error=jnp.zeros((4, len(end)), end.dtype)
    )

    @jax.checkpoint
    def advance(state: _State, _: None) -> tuple[_State, None]:
        return lax.cond(_anywhere(state.t < end), march.panel, lambda same: same, state), None

    panels = sum(times.shape[-1] for times in _parts.switches(trials.process.drift))
    panels += sizes.knots + 3 if sizes.knots else 0
    state = lax.scan(advance, state, length=panels)[0]
    if hits:
        value = state.values.mean(0) - 2 * jnp.log(trials.process.exact_height(end))
    else:
        _, mass, unit = _heat.masses(state.values, state.window)
        value = jnp.log(mass.sum(0)) + unit
    return Estimate(value, frozen(jnp.where(state.t < end, jnp.inf, state.error)))
