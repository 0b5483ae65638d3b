"""The zero-drift density for any boundary: the Volterra equation at first, then the modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import panels
from jaxattn._numerics.arrays import frozen, longest
from jaxattn._numerics.boundary import Boundary, GentleBoundary
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm._steady import shadow
from jaxattn.ddm._steady.mesh import early_mesh
from jaxattn.ddm._steady.modes import ODD_MODE_GAP, SteppedModes, even_modes, step_modes
from jaxattn.ddm._steady.volterra import solve_ratio, tangent_ratio
from jaxattn.ddm._user_boundary import UserBoundary

_SMALLEST_RATIO = 1e-13
_LOST = 30.0  # the error given to a log density of which nothing is known


class _Early(NamedTuple):
    """The Volterra solution."""

    edges: Array
    log_ratio: Array  # coefficients: the upper side's panels, then the lower side's if it differs
    error: Array  # by side and panel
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
        return Estimate(value, self.error[row, panel] + jnp.where(outside & ~extends, _LOST, 0))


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


def _depth(boundary: Boundary, start: Array, x: Array) -> Array:
    """Return how far the log density has stayed below its bulk, up to each of these log times."""
    gap = jnp.maximum(boundary(jnp.exp(x)) - jnp.abs(start), 0)
    return lax.cummin(frozen(gap**2 * jnp.exp(-x) / 2))


def _through_shadow(
    boundary: Boundary, start: Array, edges: Array, ratio: Array, known: Estimate, resolution: int
) -> Estimate:
    """Replace log R where cancellation spoils it. Most boundaries skip this at run time."""
    good = 3e-6 / resolution**2 if ratio.dtype == jnp.float64 else 1e-4
    x, near = panels.nodes(edges), (start < 0).astype(jnp.int32)
    # Errors on the leading edge, where rounding is at its worst, are hardly passed on.
    so_far = lax.cummax(known.error / (1 + _depth(boundary, start, x)), axis=1)
    error = so_far[near]
    last = jnp.clip((error < good).sum() - 1, 1, x.size - 3)
    needed = error[-1] > 8 * good

    def replace(ratio: Array) -> Estimate:
        found = shadow.log_ratio(boundary, start, edges, ratio, x[last], resolution)
        found = found._replace(error=found.error + error[last])
        better = needed & (x > x[last]) & (found.error < so_far)
        return jax.tree.map(lambda new, old: jnp.where(better, new, old), found, known)

    # Without the checkpoint, a gradient would clear room for the branch even when it is skipped.
    return lax.cond(longest(needed), jax.checkpoint(replace), lambda _: known, ratio)


def _solve_early(
    boundary: Boundary,
    start: Array,
    edges: Array,
    points: int | None,
    symmetric: bool,
    resolution: int,
) -> _Early:
    ratio, tangent, doubt = solve_ratio(boundary, start, edges, points, symmetric)
    # Where R is lost, its error still bounds it, which is enough where lapses outweigh it.
    size = jnp.maximum(ratio, frozen(jnp.maximum(doubt, _SMALLEST_RATIO)))
    found = Estimate(jnp.log(size), frozen(jnp.where(ratio < size, 4, doubt / size)))
    if not symmetric:
        found = _through_shadow(boundary, start, edges, ratio, found, resolution)
    log_ratio = panels.by_panel(found.value)
    rough, at_nodes = frozen((panels.roughness(log_ratio), panels.by_panel(found.error).max(-1)))
    near = 0 if symmetric else (start < 0).astype(jnp.int32)
    if not symmetric:
        # On the far side one node can be off by more than its residual shows, and a quarter of its
        # error shows as roughness. On the near side, a smooth boundary's error is well under that.
        share = 1 if isinstance(boundary, UserBoundary) else 0.35
        far = rough + jnp.minimum(3 * rough, 100 * at_nodes)
        rough = jnp.where(np.arange(2)[:, None] == near, share * rough, far)
    error = rough + at_nodes
    # The side that is nearer the start passes its errors on to both.
    passed_on = error[near]
    if not symmetric and ratio.dtype != jnp.float64:
        # What float32 leaves in the residuals of the leading edge is rounding, and stays there.
        passed_on = rough[near] + at_nodes[near] / (1 + _depth(boundary, start, edges[1:]))
    error = jnp.maximum(error, panels.carried_error(edges, passed_on))
    table = panels.coefficients(log_ratio).reshape(-1, panels.DEGREE + 1)
    return _Early(edges, table, error, tangent[:, :: tangent.shape[1] - 1])


def solve(boundary: Boundary, start: Array, symmetric: bool, resolution: int) -> Solution:
    """Solve at unit noise. `symmetric` promises that the start is 0, which halves the unknowns."""
    panel_count, points, passes = _sizes(boundary, symmetric, resolution)
    mesh = early_mesh(boundary, start, symmetric, panel_count, passes)
    early = _solve_early(boundary, start, mesh.edges, points, symmetric, resolution)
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
        early._replace(error=early.error.at[:, -1].add(lax.stop_gradient(mismatch))),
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
        jnp.where(is_late, solution.early.error[:, -1].max() + late.error, early.error),
    )
