"""The zero-drift density at late times, from the modes of the interval.

Let s(t) be the integral of b^-2, and y = x/b(t). Up to a constant, the density is
b^(-3/2) exp(-b b'/2) times the flux through y = 1 of a function phi with

    phi_s = phi_yy/2 + W y^2 phi,   W = b^3 b''/2,   phi(+-1) = 0.

Late on, phi is the lowest mode cos(pi y/2) with a small admixture of the higher even modes
cos(n pi y/2), which W drives. Their ratios to the lowest stay small, so nothing cancels.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import panels
from jaxattn._numerics.boundary import Bend, Boundary, GentleBoundary
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm._steady.mesh import WARM_UP_CLOCK, EarlyMesh, late_edges

_LOWEST_RATE = np.pi**2 / 8
ODD_MODE_GAP = 3 * _LOWEST_RATE
_SWEEPS = 4
# Past the mesh a density this far down is kept as an order of magnitude; others are flagged.
_NEGLIGIBLE_CLOCK = 1e4


def _mode_constants(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrix of y^2, each higher mode's extra decay rate, and its flux."""
    n = np.arange(1, 2 * count + 2, 2.0)
    apart = n[:, None] ** 2 - n**2 + np.eye(n.size)
    coupling = 32 * np.outer(n, n) / (np.pi * apart) ** 2
    np.fill_diagonal(coupling, 1 / 3 - 2 / (np.pi * n) ** 2)
    return coupling, _LOWEST_RATE * (n[1:] ** 2 - 1), n[1:]


def _flux_response(order: int) -> float:
    """Return the flux that the derivative of W of this order adds, per unit, up to sign."""
    coupling, gaps, flux = _mode_constants(200)
    return float((flux * coupling[0, 1:] / gaps ** (order + 1)).sum())


_MEAN_SQUARE = 1 / 3 - 2 / np.pi**2
_RESPONSE = [_flux_response(order) for order in range(3)]


def _slow_modes(bend: Bend) -> tuple[Array, Array, Array]:
    """Where W is small and slow, the modes follow it closely."""
    lag = (
        _RESPONSE[0] * bend.curvature - _RESPONSE[1] * bend.rate + _RESPONSE[2] * bend.acceleration
    )
    return bend.clock, lag + _MEAN_SQUARE * bend.integral, 1e-2 * bend.curvature**2


class SteppedModes(NamedTuple):
    """For any boundary: the modes' equations, solved by collocation on panels in log time."""

    edges: Array
    memory: Array  # coefficients of s*b^2/t, which stays smooth while s explodes
    log_flux: Array
    flux_error: Array
    memory_error: Array
    last_clock: Array

    def __call__(self, t: Array, height: Array) -> tuple[Array, Array, Array]:
        """Return the clock, the log flux less the lowest mode's free decay, and its error."""
        x = jnp.log(t)
        panel, place = panels.locate(self.edges, x)
        clock = panels.evaluate(self.memory, panel, place) * t / height**2
        beyond = x > self.edges[-1]
        clock = jnp.where(beyond, jnp.maximum(clock, self.last_clock), clock)
        error = self.flux_error[panel] + self.memory_error[panel] * t / height**2
        unfollowed = beyond & (self.last_clock < _NEGLIGIBLE_CLOCK)
        error += jnp.where(unfollowed, 1 + clock - self.last_clock, 0)
        return clock, panels.evaluate(self.log_flux, panel, place), error


def even_modes(
    boundary: Boundary, stepped: SteppedModes | None, t: Array, height: Array, slope: Array
) -> tuple[Array, Estimate]:
    """Return the clock, and the log density of the even modes up to a constant."""
    if stepped is None:
        assert isinstance(boundary, GentleBoundary)
        clock, log_flux, error = _slow_modes(boundary.bend(t, height, slope))
    else:
        clock, log_flux, error = stepped(t, height)
    value = log_flux - _LOWEST_RATE * clock - 1.5 * jnp.log(height) - height * slope / 2
    return clock, Estimate(value, error)


def step_modes(
    boundary: Boundary, early: EarlyMesh, panel_count: int, passes: int, mode_count: int
) -> SteppedModes:
    """Solve for the clock and the even modes from the warm-up on."""
    edges = late_edges(boundary, early, panel_count, passes)
    t = jnp.exp(panels.by_panel(panels.nodes(edges)))
    dt = t * jnp.maximum(jnp.diff(edges), jnp.finfo(t.dtype).eps)[:, None] / 2
    height, slope = boundary.with_slope(jnp.where(early.hands_over, t, t[0, 0]))
    height = jnp.maximum(height, 1e-9)
    slope = jnp.where(early.hands_over, slope, 0)
    ds = dt / height**2
    # W ds, differentiated on the panels rather than by autodiff, which would miss a kink.
    push = (panels.differentiate(height * slope) - slope**2 * dt) / 2

    coupling, gaps, flux = _mode_constants(mode_count)
    # The modes left out follow W at once, much as the last one does, so it carries their flux.
    flux[-1] += (_RESPONSE[0] - (flux * coupling[0, 1:] / gaps).sum()) * gaps[-1] / coupling[0, -1]
    coupling, gaps, flux = (a.astype(t.dtype) for a in (coupling, gaps, flux))
    rates = jnp.concatenate([(-2 * slope / height * dt)[None], gaps[:, None, None] * ds])
    operators = panels.relaxation_operator(rates)
    memory = panels.relax(operators[:1], dt[None], WARM_UP_CLOCK * height[:1, 0] ** 2)[0] / t

    def pull(ratios: Array) -> Array:
        return coupling[:, :1, None] + (coupling[:, 1:, None, None] * ratios).sum(1)

    def sweep(_: int, latest: tuple[Array, Array]) -> tuple[Array, Array]:
        ratios = latest[0]
        pulls = pull(ratios)
        settled = coupling[1:, 0] / gaps * push[0, 0] / ds[0, 0]
        return panels.relax(operators[1:], push * (pulls[1:] - ratios * pulls[0]), settled), ratios

    zero = jnp.zeros((mode_count, *t.shape), t.dtype)
    ratios, previous = lax.fori_loop(0, _SWEEPS, sweep, (zero, zero))
    admixture = jnp.maximum(1 + (flux[:, None, None] * ratios).sum(0), 1e-3)
    log_flux = panels.integrate(push * pull(ratios)[0]) + jnp.log(admixture)

    unsettled = 3 * jnp.abs(ratios - previous).max((0, 2))
    return SteppedModes(
        edges,
        panels.coefficients(memory),
        panels.coefficients(log_flux),
        panels.carried_error(edges, panels.roughness(log_flux) + unsettled),
        panels.roughness(memory),
        memory[-1, -1] * t[-1, -1] / height[-1, -1] ** 2,
    )
