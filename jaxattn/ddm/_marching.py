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
from numpy.polynomial import legendre

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary, GentleBoundary
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.gauss import unit_quadrature
from jaxattn.ddm import _chain, _course, _heat, _parts, _series
from jaxattn.ddm._course import Plan, Trials, with_rate
from jaxattn.ddm._heat import Window
from jaxattn.ddm._process import Process
from jaxattn.ddm._series import transform
from jaxattn.ddm.drifts import Piecewise


class _Sizes(NamedTuple):
    nodes: int  # of the density
    points: int  # of each node's quadrature
    profile: int  # nodes of A and V
    steps: int  # in a panel
    knots: int  # spare panels; a trial with few switches may have thrice as many
    smooth: bool  # the drift and the boundary are known to be, between switches


def _sizes(process: Process, resolution: int) -> _Sizes:
    straight = isinstance(process.boundary, Boundary) and process.boundary.is_straight
    piecewise, linear = type(process.drift) is Piecewise, _parts.is_linear(process.drift)
    return _Sizes(
        nodes=8 + 8 * resolution,
        points=6 + 4 * resolution,
        profile=3 if linear else 12 + 12 * resolution,
        steps=1 if straight and piecewise else min(3 + resolution, 6),
        knots=0 if straight and piecewise else (7 if piecewise else 18) * resolution,
        smooth=linear and (straight or isinstance(process.boundary, GentleBoundary)),
    )


class _Panel(NamedTuple):
    """Some steps, and a kick before each and after the last."""

    windows: Window
    clocks: Array
    kicks: Array
    error: Array


@functools.cache
def _lobatto(steps: int) -> tuple[np.ndarray, np.ndarray]:
    polynomial = legendre.Legendre.basis(steps)
    nodes = np.r_[-1, polynomial.deriv().roots(), 1]
    return (nodes + 1) / 2, 1 / (steps * (steps + 1) * polynomial(nodes) ** 2)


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

    def begin(self) -> tuple[Array, Array, Window]:
        """Take a first step from the start, as long as its closed form holds."""
        trials, drift = self.trials, self.trials.process.drift
        zero = jnp.zeros_like(trials.end)
        t = self.opening
        if self.sizes.steps == 1:
            t = jnp.where(self._edge(zero) > t, self._edge(zero), t)
        elif type(drift) is not Piecewise:
            t *= lax.stop_gradient(jnp.minimum(3e-4 * jnp.minimum(trials.end, 1) / t, 1))
        first, height = (self.line[0] + self.line[1] * (time - self.opening) for time in (0, t))
        window = _course.window(self.plan, t, trials.end - t, height, self.hits)
        depth = window.at(_series.nodes(self.sizes.nodes))
        speed = trials.velocity(_parts.averaged(drift, zero, t), t / 2, trials.origin)
        miss = height * (1 - depth) - trials.origin - speed * t
        values = jnp.log(height) - (miss**2 / t + jnp.log(2 * np.pi * t)) / 2
        values += _heat.from_point(1 - trials.origin / first, depth, t / (first * height))
        return t, values, window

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
        self,
        drift: Any,
        t: Array,
        shape: Any,
        weights: Array,
        spacing: Array,
        passed: Array,
        length: Array,
    ) -> tuple[Array, Array]:
        """Return what each node adds to the log density across the interval, and the error."""
        (height, slope, bend), count = shape, self.sizes.profile
        y = _series.nodes(count).astype(t.dtype)[:, None, None]
        speed, change = with_rate(lambda t: self.trials.velocity(drift, t, height * y), t)
        across, integral = _series.derivative(count), _series.antiderivative(count)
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
        kicks -= corrector
        error = 3 * (corrector * jnp.minimum(weights / height**2, 0.5)).sum(1).max(0)
        if self.sizes.smooth:
            return kicks, lax.stop_gradient(error)

        # At a kink or a steep start the rule misses part of the velocity's change. The end nodes
        # make that up, and its first moment in time too.
        velocity, turning = speed - slope * y, change + (gradient * slope - bend) * y
        mean = ((weights * speed).sum(1) - (height[-1] - height[0]) * y[:, 0]) / length
        last = velocity[:, -1] - mean - (weights * passed * turning).sum(1)
        first = mean - velocity[:, 0] - (weights * (1 - passed) * turning).sum(1)
        missed = jnp.where(ends < 0, first[:, None], ends * last[:, None])
        room = jnp.minimum(height[0], 2 * jnp.sqrt(length))
        error += 0.01 * room * (jnp.abs(first) + jnp.abs(last)).max(0)
        error += 0 if count == 3 else 0.3 * _series.tail(kicks).sum(0)
        return kicks - height * transform(integral, missed), lax.stop_gradient(error)

    def panel(self, now: Array) -> tuple[Array, _Panel]:
        """Lay the next panel of each trial, and return when it ends. After the last, all is 0."""
        trials, sizes, dtype = self.trials, self.sizes, now.dtype
        running = now < trials.end
        begin = jnp.where(running, now, self.opening)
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
        kicks, error = self._kicks(
            drift, t, shape, length * weights, length**3 * spacing, 1 - rest, length
        )

        windows = _course.window(
            self.plan, t[1:], left + length * rest[1:], shape[0][1:], self.hits
        )
        kicks = transform(_series.to_series(sizes.profile), kicks).swapaxes(0, 1)
        panel = _Panel(windows, clocks, kicks, error)
        return jnp.where(running, end, now), jax.tree.map(lambda a: jnp.where(running, a, 0), panel)


def solve(trials: Trials, idle: Array, hits: bool, resolution: int) -> Estimate:
    """Return the log density of a response at each trial's end, or if not `hits`, of none by then.

    `idle` trials cost nothing, and their results mean nothing.
    """
    sizes, end = _sizes(trials.process, resolution), trials.end
    switches = _parts.switches(trials.process.drift)
    count = max(sum(times.shape[-1] for times in switches) + sizes.knots, 3 * sizes.knots, 1)
    spare = count - 2 - sum((times < end[:, None]).sum(-1) for times in switches)
    plan = _course.survey(trials, hits, resolution, spare if sizes.knots else None)
    opening = end * plan.opening
    height, slope, _ = trials.shape(opening)
    slope = slope if sizes.steps == 1 else jnp.minimum(slope, 0)
    march = _March(trials, plan, opening, (height, slope), sizes, hits)
    t, values, window = march.begin()

    lay = jax.checkpoint(jax.jit(march.panel), prevent_cse=False)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lay, t)[1])

    # Checkpointed again, or every constant of a panel would be stored for each.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(t: Array, _: None) -> tuple[Array, _Panel]:
        return lax.cond(_heat.largest(t < end), lay, lambda t: (t, blank), t)

    t, panels = lax.scan(advance, jnp.where(idle, end, t), length=count)
    # A panel's first kick joins the last of the panel before it.
    joined = panels.kicks[:, 1:].at[:-1, -1].add(panels.kicks[1:, 0])
    values += _chain.kick(panels.kicks[0, 0], window.at(_series.nodes(sizes.nodes)))
    steps = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:]),
        _chain.Steps(panels.windows, panels.clocks, joined),
    )
    value, error = _chain.follow(values, window, steps, sizes.points, hits)
    if hits:
        value -= 2 * jnp.log(trials.process.exact_height(end))
    return Estimate(value, frozen(jnp.where(t < end, jnp.inf, error + panels.error.sum(0))))
