"""The density under a drift m(t, x), by marching each trial's undecided paths through time.

In y = x/b(t), on the clock s = the integral of b^-2, write their density as exp(A) times phi, with

    A = (the integral of m over x) - b b' y^2/2.

Then phi is Brownian motion, killed at y = +-1, that grows at the rate

    V = b'/(2b) + b b'' y^2/2 - (m^2 + m_x)/2 - (the integral of m_t over x).

A switch of drift changes A alone, so with a straight boundary each segment is one exact step.
Otherwise each trial is cut into panels, in which V acts by kicks between the steps.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import frozen, longest
from jaxattn._numerics.boundary import Boundary, GentleBoundary
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.gauss import unit_quadrature
from jaxattn.ddm import _parts, _series
from jaxattn.ddm._process import Process
from jaxattn.ddm._varying import chain, course, heat, kicks
from jaxattn.ddm._varying.course import Plan, Trials
from jaxattn.ddm._varying.heat import Window
from jaxattn.ddm._varying.kicks import Rule
from jaxattn.ddm.drifts import Piecewise

_BIAS_PER_STEP = 3e-7  # of the quadrature, as measured


class _Sizes(NamedTuple):
    nodes: int  # of the density
    points: int  # of each node's quadrature
    profile: int  # nodes of A and V
    steps: int  # in a panel
    knots: int  # spare panels; a trial with few switches may have thrice as many
    fineness: float  # of the panels; a boundary that may be singular at time 0 needs more
    straight: bool
    smooth: bool  # the drift and the boundary are known to be, between switches


def _sizes(process: Process, resolution: int) -> _Sizes:
    straight = isinstance(process.boundary, Boundary) and process.boundary.is_straight
    piecewise, linear = type(process.drift) is Piecewise, _parts.is_linear(process.drift)
    gentle = straight or isinstance(process.boundary, GentleBoundary)
    knots = 40 if not piecewise else 0 if straight else 9 if gentle else 20
    return _Sizes(
        nodes=8 + 8 * resolution,
        points=6 + 4 * resolution,
        profile=3 if linear else 12 + 12 * resolution,
        steps=1 if straight and piecewise else min(3 + resolution, 6),
        knots=knots * resolution,
        fineness=resolution * (1 if gentle else 1.8),
        straight=straight,
        smooth=linear and gentle,
    )


def has_exact_steps(process: Process) -> bool:
    """Say whether each spell between two switches is one step."""
    return _sizes(process, 1).steps == 1


class _Panel(NamedTuple):
    """Some steps, and a kick before each and after the last."""

    windows: Window
    clocks: Array
    kicks: Array
    error: Array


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
        left = trials.end - t
        window = course.window(self.plan.paths(t, left, self.hits), left, height, self.hits)
        depth = window.at(_series.nodes(self.sizes.nodes))
        speed = trials.velocity(_parts.averaged(drift, zero, t), t / 2, trials.origin)
        miss = height * (1 - depth) - trials.origin - speed * t
        values = jnp.log(height) - (miss**2 / t + jnp.log(2 * np.pi * t)) / 2
        values += heat.from_point(1 - trials.origin / first, depth, t / (first * height))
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

    def _clocks(self, rule: Rule, height: Array, unopened: Array) -> Estimate:
        """Return each step's clock, as its chord's times a mean over that chord's clock."""
        lengths, before, after = rule.steps, height[:-1], height[1:]
        chords = lengths / (before * after)
        if self.sizes.straight:
            return Estimate(chords, jnp.zeros_like(rule.length))
        nodes, weights = (a.astype(chords.dtype)[:, None, None] for a in unit_quadrature(3))
        blend = 1 / (nodes * before + (1 - nodes) * after)
        t = jnp.where(unopened, self.opening, rule.t[:-1] + lengths * nodes * before * blend)
        ratio = sum(weights * (before * after * blend / self.trials.process.exact_height(t)) ** 2)
        ratio = jnp.where(unopened, 1, ratio)
        return Estimate(chords * ratio, 0.1 * (chords * jnp.abs(ratio - 1) ** 3).sum(0))

    def panel(self, now: Array) -> tuple[Array, _Panel]:
        """Lay the next panel of each trial, and return when it ends. After the last, all is 0."""
        trials, sizes = self.trials, self.sizes
        running = now < trials.end
        begin = jnp.where(running, now, self.opening)
        end = self._panel_end(begin)
        length, left = end - begin, trials.end - end
        unopened = begin + self.moment < self.opening
        rule = kicks.rule(begin, length, left, sizes.steps)
        shape = self._shape(rule.t, unopened)
        clocks = self._clocks(rule, shape[0], unopened)
        drift = _parts.held(trials.process.drift, begin + self.moment)
        velocity = functools.partial(trials.velocity, drift)
        remaining = left + length * rule.ahead
        paths = self.plan.paths(rule.t, remaining, self.hits)
        growth = kicks.kicks(velocity, rule, shape, paths, sizes.profile, sizes.smooth)
        windows = course.window(paths, remaining, shape[0], self.hits)
        windows = jax.tree.map(lambda leaf: leaf[1:], windows)
        panel = _Panel(windows, clocks.value, growth.value, frozen(clocks.error + growth.error))
        return jnp.where(running, end, now), jax.tree.map(lambda a: jnp.where(running, a, 0), panel)


def solve(trials: Trials, idle: Array, hits: bool, resolution: int) -> Estimate:
    """Return the log density of a response at each trial's end, or if not `hits`, of none by then.

    `idle` trials cost nothing, and their results mean nothing.
    """
    sizes, end = _sizes(trials.process, resolution), trials.end
    switches = _parts.switches(trials.process.drift)
    count = max(sum(times.shape[-1] for times in switches) + sizes.knots, 3 * sizes.knots, 1)
    spare = count - 2 - sum((times < end[:, None]).sum(-1) for times in switches)
    plan = course.survey(trials, hits, sizes.fineness, spare if sizes.knots else None)
    opening = end * plan.opening
    height, slope, _ = trials.shape(opening)
    slope = slope if sizes.steps == 1 else jnp.minimum(slope, plan.clearance)
    march = _March(trials, plan, opening, (height, slope), sizes, hits)
    t, values, window = march.begin()

    lay = jax.checkpoint(jax.jit(march.panel), prevent_cse=False)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lay, t)[1])

    # Checkpointed again, or every constant of a panel would be stored for each.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(t: Array, _: None) -> tuple[Array, _Panel]:
        return lax.cond(longest(t < end), lay, lambda t: (t, blank), t)

    t, panels = lax.scan(advance, jnp.where(idle, end, t), length=count)
    # A panel's first kick joins the last of the panel before it.
    joined = panels.kicks[:, 1:].at[:-1, -1].add(panels.kicks[1:, 0])
    values += chain.kick(panels.kicks[0, 0], window.at(_series.nodes(sizes.nodes)))
    steps = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:]),
        chain.Steps(panels.windows, panels.clocks, joined),
    )
    value, error = chain.follow(values, window, steps, sizes.points, hits)
    if hits:
        value -= 2 * jnp.log(trials.process.exact_height(end))
    bias = _BIAS_PER_STEP * (steps.clocks > 0).sum(0).astype(end.dtype) / resolution**4
    failed = (t < end) | plan.hurried | ~jnp.isfinite(value)
    error = jnp.where(failed, jnp.inf, error + bias + panels.error.sum(0))
    return Estimate(jnp.where(failed, 0, value), frozen(error))
