"""The zero-drift density for any boundary: the Volterra equation at first, then the modes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import panels
from jaxattn._numerics.boundary import Boundary, GentleBoundary
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm._mesh import EarlyMesh, early_mesh
from jaxattn.ddm._modes import ODD_MODE_GAP, SteppedModes, even_modes, step_modes
from jaxattn.ddm._user_boundary import UserBoundary
from jaxattn.ddm._volterra import solve_ratio, tangent_ratio

_SMALLEST_RATIO = 1e-13
_LOST = 30.0  # the error given to a log density that cancellation has destroyed


class _Early(NamedTuple):
    """The Volterra solution."""

    edges: Array
    log_ratio: Array  # coefficients: the upper side's panels, then the lower side's if it differs
    error: Array
    end_tangents: Array  # the tangent's ratio by side, at the first and last node

    def __call__(
        self, start: Array, t: Array, side: Array, height: Array, slope: Array
    ) -> Estimate:
        x = jnp.log(t)
        panel, place = panels.locate(self.edges, x)
        row = (side < 0).astype(panel.dtype) if len(self.end_tangents) > 1 else 0
        log_ratio = panels.evaluate(self.log_ratio, row * (self.edges.size - 1) + panel, place)

        # Off the mesh the density is tiny, and the boundary's tangent extends it.
        after = x > self.edges[-1]
        outside = (x < self.edges[0]) | after
        tangent = tangent_ratio(t, height, slope, side * start)
        upper, lower = self.end_tangents[0], self.end_tangents[-1]
        first, last = (jnp.where(side < 0, lower[end], upper[end]) for end in (0, 1))
        end_tangent = jnp.where(after, last, first)
        extends = outside & (tangent > 0) & (end_tangent > 0)
        extension = jnp.where(extends, tangent, 1) / jnp.where(extends, end_tangent, 1)

        gaussian = (height - side * start) ** 2 / (2 * t) + float(np.log(2 * np.pi)) / 2
        value = log_ratio + jnp.log(height * extension) - 1.5 * x - gaussian
        return Estimate(value, self.error[panel] + jnp.where(outside & ~extends, _LOST, 0))


class _Handover(NamedTuple):
    """What the modes take over from the Volterra solution."""

    happens: Array
    level: Array
    clock: Array
    imbalance: Array  # the slowest odd mode's share of the upper side's density


class Solution(NamedTuple):
    """Everything that the density needs besides the boundary and the start."""

    early: _Early
    handover: _Handover
    modes: SteppedModes | None


class _Sizes(NamedTuple):
    panels: int
    points: int | None  # of the trapezoid rule; None integrates panel by panel
    meshing_passes: int


def _sizes(boundary: Boundary, symmetric: bool, resolution: int) -> _Sizes:
    """Return sizes that meet the stated accuracy with room to spare."""
    if isinstance(boundary, UserBoundary):
        return _Sizes(24 * resolution, None, 8)
    if isinstance(boundary, GentleBoundary):
        panels, points, passes = (5, 20, 2) if symmetric else (8, 32, 2)
    else:
        panels, points, passes = (10, 32, 3) if symmetric else (12, 40, 3)
    return _Sizes(panels * resolution, points * resolution if resolution < 4 else None, passes)


def _solve_early(
    boundary: Boundary, start: Array, mesh: EarlyMesh, points: int | None, symmetric: bool
) -> _Early:
    ratio, tangent = solve_ratio(boundary, start, mesh.edges, points, symmetric)
    ratio = panels.by_panel(ratio)
    log_ratio = jnp.log(jnp.maximum(ratio, _SMALLEST_RATIO))
    lost = jnp.where((ratio > _SMALLEST_RATIO).all(-1), 0, _LOST)
    error = panels.carried_error(mesh.edges, (panels.roughness(log_ratio) + lost).max(0))
    table = panels.coefficients(log_ratio).reshape(-1, panels.DEGREE + 1)
    return _Early(mesh.edges, table, error, tangent[:, :: tangent.shape[1] - 1])


def solve(boundary: Boundary, start: Array, symmetric: bool, resolution: int) -> Solution:
    """Solve at unit noise. `symmetric` promises that the start is 0, which halves the unknowns."""
    panel_count, points, passes = _sizes(boundary, symmetric, resolution)
    mesh = early_mesh(boundary, start, panel_count, passes)
    early = _solve_early(boundary, start, mesh, points, symmetric)
    # The modes' closed form has an error of its own, which a high resolution should remove too.
    closed_form = isinstance(boundary, GentleBoundary) and resolution < 4
    modes = (
        None if closed_form else step_modes(boundary, mesh, panel_count, passes + 1, 7 + resolution)
    )

    # The methods are matched at the handover. Halfway back to the warm-up both still hold,
    # and their difference there measures the error of both.
    t = jnp.exp(jnp.stack([mesh.edges[-1], (mesh.warm_up + mesh.edges[-1]) / 2]))
    height, slope = boundary.with_slope(t)
    upper, lower = early(start, t, jnp.array([[1], [-1]], t.dtype), height, slope).value
    clock, (late, _) = even_modes(boundary, modes, t, height, slope)
    level = (upper + lower) / 2 - late
    mismatch = jnp.where(mesh.hands_over, jnp.abs(level[0] - level[1]), 0)
    return Solution(
        early._replace(error=early.error.at[-1].add(lax.stop_gradient(mismatch))),
        _Handover(mesh.hands_over, level[0], clock[0], (upper[0] - lower[0]) / 2),
        modes,
    )


def log_density(
    solution: Solution,
    boundary: Boundary,
    start: Array,
    t: Array,
    side: Array,
    height: Array,
    slope: Array,
) -> Estimate:
    """Return the log density of stopping on a side at t, where b(t) = height."""
    handover = solution.handover
    early = solution.early(start, t, side, height, slope)
    clock, late = even_modes(boundary, solution.modes, t, height, slope)
    elapsed = jnp.maximum(clock - handover.clock, 0)
    odd_mode = side * handover.imbalance * jnp.exp(-ODD_MODE_GAP * elapsed)
    is_late = handover.happens & (jnp.log(t) > solution.early.edges[-1])
    return Estimate(
        jnp.where(is_late, handover.level + late.value + odd_mode, early.value),
        jnp.where(is_late, solution.early.error[-1] + late.error, early.error),
    )
