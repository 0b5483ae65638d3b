"""Where the solvers put their panels, in log time.

Meshes follow the boundary and the start alone, never the data, so a trial's density does
not depend on the other trials. They need no gradient: an exact solution would not depend
on them. The weights of a panel's demands were tuned on random boundaries of every kind.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.meshing import adapt, arcsinh, crossing, equidistribute, graded
from jaxattn._numerics.panels import running_sum
from jaxattn.ddm._user_boundary import UserBoundary

EARLIEST, LATEST = -32.0, 23.0
# On the clock s(t): the modes start early enough to forget their start by the handover.
WARM_UP_CLOCK, HANDOVER_CLOCK = 1.7, 3.0
# Where the Gaussian factor is below exp(-400), the boundary may be taken as straight.
_DEEPEST = 400.0
_SURVEY_POINTS_PER_PANEL = 12


class EarlyMesh(NamedTuple):
    """Panels from the density's far leading edge to the handover."""

    edges: Array
    warm_up: Array
    hands_over: Array  # false if the boundary grows so fast that its clock never gets there


class _Survey(NamedTuple):
    """A rough look at a boundary on a grid of log times."""

    clock: Array
    depth: Array  # minus the log of the Gaussian factor on the side nearer the start
    lead: Array  # how far beyond the start the tangent began, in standard deviations
    bending: Array  # for each interval, the resolution that the boundary's shape asks for


def _change(values: Array) -> Array:
    return jnp.minimum(jnp.abs(jnp.diff(values)), 4)


def _kinks(step: Array, turn: Array) -> Array:
    """Return about 1 for an interval that turns far faster than both its neighbours."""
    rate = jnp.pad(turn / jnp.maximum(step, 1e-9), 1, mode="edge")
    return jnp.clip(100 * (turn - 2 * step * jnp.maximum(rate[2:], rate[:-2])), 0, 1)


def _survey(boundary: Boundary, start: Array, x: Array) -> _Survey:
    t = jnp.exp(x)
    height, slope = boundary.with_slope(t)
    is_open = height > 1e-12
    elasticity = jnp.where(is_open, jnp.nan_to_num(t * slope / height), -1e6)
    height = jnp.where(is_open, jnp.minimum(height, 1e12), 1e-12)
    step, turn = jnp.abs(jnp.diff(x)), _change(arcsinh(jnp.clip(elasticity, -1e6, 1e6)))
    bending = (
        step + jnp.sqrt(jnp.sqrt(turn * step) * step) + 0.7 * turn + 0.3 * _change(jnp.log(height))
    )
    if isinstance(boundary, UserBoundary):
        bending += _kinks(step, turn)
    clock = running_sum(jnp.minimum(jnp.diff(t) / (height[1:] * height[:-1]), 1e12))
    depth = jnp.minimum(jnp.maximum(height - jnp.abs(start), 0) ** 2 / (2 * t), 1e30)
    lead = (height * (1 - elasticity) - jnp.abs(start)) * lax.rsqrt(t)
    return _Survey(clock, depth, jnp.clip(lead, -1e3, 1e3), bending)


def _fade(value: Array, level: Array | float) -> Array:
    """Fall from 1 to 0 as value goes from level to four times level."""
    return jnp.clip((4 - value / level) / 3, 0, 1)


def _allowing_for_kinks(boundary: Boundary, x: Array, demand: Array) -> Array:
    """After a kink the density has a square-root singularity, which needs graded panels."""
    return graded(x, demand, per_e_fold=0.6) if isinstance(boundary, UserBoundary) else demand


def _time_at_clock(x: Array, survey: _Survey, clock: float) -> Array:
    return crossing(x, jnp.log(survey.clock + 1e-3), np.log(clock).item())


def _cut(x: Array, demand: Array, first: Array, last: Array, panels: int) -> Array:
    inside = jnp.clip(x, first, last)
    share = jnp.diff(inside) / jnp.maximum(jnp.diff(x), jnp.finfo(x.dtype).eps)
    return equidistribute(inside, demand * share, panels + 1).at[0].set(first).at[-1].set(last)


def _shade(survey: _Survey, inside: Array) -> Array:
    """Return the further demand of a boundary that casts a shadow, as `shadow` describes."""
    deepest = jnp.clip(-survey.lead[1:] * inside, 0, 2).max()
    return deepest * 0.5 * _change(jnp.clip(arcsinh(survey.lead / 1.5), -3, 2))


def early_mesh(
    boundary: Boundary, start: Array, symmetric: bool, panels: int, passes: int
) -> EarlyMesh:
    """Place the panels of the Volterra equation."""
    boundary, start = frozen((boundary, start))

    def look(x: Array) -> tuple[Array, _Survey]:
        survey = _survey(boundary, start, x)
        depth = jnp.minimum(survey.depth[1:], survey.depth[:-1])
        inside = _fade(survey.clock[:-1], HANDOVER_CLOCK) * _fade(depth, depth.min() + _DEEPEST)
        wanted = survey.bending + 2 * _change(jnp.sqrt(survey.clock))
        wanted *= lax.rsqrt(jnp.sqrt(1 + depth / 6))
        wanted += 0 if symmetric else _shade(survey, inside)
        return _allowing_for_kinks(boundary, x, wanted * inside), survey

    x = jnp.asarray(np.linspace(EARLIEST, LATEST, _SURVEY_POINTS_PER_PANEL * panels), start.dtype)
    x, demand, survey = adapt(look, x, passes)
    headroom = jnp.log((survey.depth.min() + _DEEPEST) / (survey.depth + 1))
    first, out_of_reach = crossing(x, headroom, 0.0), crossing(x[::-1], headroom[::-1], 0.0)
    handover = _time_at_clock(x, survey, HANDOVER_CLOCK)
    edges = _cut(x, demand, first, jnp.minimum(handover, out_of_reach), panels)
    hands_over = handover < out_of_reach
    warm_up = jnp.where(hands_over, _time_at_clock(x, survey, WARM_UP_CLOCK), edges[-2])
    return frozen(EarlyMesh(edges, warm_up, hands_over))


def late_edges(boundary: Boundary, early: EarlyMesh, panels: int, passes: int) -> Array:
    """Place the panels of the modes, from their warm-up as far on as they can follow b."""
    moving, boundary = boundary, frozen(boundary)
    dtype = early.edges.dtype
    last_clock = 1e7 if dtype == jnp.float64 else 1e5
    # A boundary that never settles is followed only so far: further, and finer, with more panels.
    budget = 6 * panels**0.7

    def look(x: Array) -> tuple[Array, _Survey]:
        survey = _survey(boundary, jnp.zeros((), dtype), x)
        clock = WARM_UP_CLOCK + survey.clock
        wanted = survey.bending + 6 * _change(lax.rsqrt(clock))
        wanted = wanted * _fade(clock[:-1], last_clock) * (0.3 + 1 / (1 + clock[:-1] / 30))
        wanted = _allowing_for_kinks(boundary, x, wanted)
        return wanted * _fade(running_sum(wanted)[:-1], budget), survey

    # A steep boundary closes within moments of the warm-up, so the first look is densest there.
    spread = np.linspace(0, 1, _SURVEY_POINTS_PER_PANEL * panels, dtype=dtype) ** 3
    x = early.warm_up + (LATEST + 1 - early.warm_up) * spread
    x, demand, survey = adapt(look, x, passes)
    last = jnp.minimum(
        _time_at_clock(x, survey, last_clock), crossing(x, running_sum(demand), budget)
    )
    edges = frozen(_cut(x, demand, x[0], jnp.maximum(last, early.edges[-1]), panels))
    return _following_kinks(moving, edges) if isinstance(boundary, UserBoundary) else edges


def _following_kinks(boundary: Boundary, edges: Array) -> Array:
    """Leave the edges where they are, but let them move with any kink in derivatives.

    The modes feel the jump in b' at a kink, and fixed nodes cannot see a jump move.
    """
    t, width = jnp.exp(edges), jnp.diff(edges)
    height, slope = boundary.with_slope(t)
    jump = jnp.diff(slope)
    kinked = (width < 0.02) & (jnp.abs(jump) * t[1:] > 300 * width * height[1:])
    tangents_meet = (slope[1:] * jnp.diff(t) - jnp.diff(height)) / jnp.where(kinked, jump, 1)
    shift = jnp.where(kinked, (tangents_meet - lax.stop_gradient(tangents_meet)) / t[1:], 0)
    distance = jnp.abs(edges[:, None] - edges[1:] + width / 2) + 1e-7
    pull = jnp.where(kinked, distance**-2, 0)
    return edges + (pull * shift).sum(1) / (pull.sum(1) + 1)
