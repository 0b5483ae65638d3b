"""The density of first passage at unit noise: one solve, which serves every drift.

With f0 the zero-drift density and x the distance travelled to the boundary,

    log f(t; drift) = log f0(t) + drift*x - drift^2*t/2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _curved, _spreads, _straight
from jaxattn.ddm._spreads import Tilt


class Passage(NamedTuple):
    """A solved first-passage problem. A straight boundary needs no solution.

    With a range of starts, the solution has a first axis over `starts`.
    """

    boundary: Boundary
    start: Array
    start_range: Array | None
    solution: _curved.Solution | None
    resolution: int

    def starts(self) -> Array:
        """Return the starts over which a range is averaged, on a first axis."""
        assert self.start_range is not None
        start, width = jnp.broadcast_arrays(self.start, self.start_range)
        nodes = _spreads.rule(_spreads.START_NODES * self.resolution)[0].astype(start.dtype)
        return start + width * nodes.reshape(-1, *[1] * start.ndim)

    def edge_rate(self, t: Array, drift: Tilt) -> Array:
        """Return a growth in 1/t, back from t, by which the density has died away."""
        reach = jnp.abs(self.start) + (0 if self.start_range is None else self.start_range / 2)
        t = jnp.where(t > 0, t, 1)
        gap = jnp.maximum(self.boundary(t) - reach, jnp.sqrt(t) / 10)
        gap = jnp.minimum(gap, self.boundary.first_height() - reach)
        speed = jnp.abs(drift.mean) + (0 if drift.sd is None else 2 * drift.sd)
        return lax.stop_gradient((40 + 2 * gap * speed) / gap**2)

    def _harmless_time(self) -> Array:
        """Return a time at which everything is finite, to stand in for those where it is not."""
        if self.solution is not None:
            return jnp.exp(self.solution.early.edges[-2])
        height, slope = lax.stop_gradient(self.boundary.with_slope(jnp.zeros_like(self.start)))
        return 1 / (2 / height**2 + 2 * jnp.abs(slope) / height)

    def log_density(self, t: Array, side: Array, drift: Tilt) -> Estimate:
        """Return the log density of stopping at time t on side +1 or -1."""
        boundary, start, start_range, solution, _ = self
        if start_range is not None:

            def from_one(start: Array, solution: _curved.Solution | None) -> Estimate:
                return Passage(boundary, start, None, solution, 1).log_density(t, side, drift)

            return _spreads.average(
                Estimate(*jnp.broadcast_arrays(*jax.vmap(from_one)(self.starts(), solution)))
            )
        # Inside these limits, neither the density's terms nor their derivatives overflow.
        tiny = float(jnp.finfo(t.dtype).tiny)
        possible = (t > tiny ** (1 / 4)) & (t < tiny ** (-1 / 3))
        height = lax.stop_gradient(boundary(jnp.where(possible, t, self._harmless_time())))
        possible &= ~((height < tiny ** (1 / 6)) | (height > tiny ** (-1 / 6)))
        t = jnp.where(possible, t, self._harmless_time())

        height, slope = boundary.with_slope(t)
        if solution is None:
            value = _straight.log_density(t, height, slope, boundary.first_height(), side * start)
            error = jnp.zeros_like(value)
        else:
            value, error = _curved.log_density(solution, boundary, start, t, side, height, slope)
        value += drift.log_factor(t, side * height - start)
        error = lax.stop_gradient(error)
        return Estimate(jnp.where(possible, value, -jnp.inf), jnp.where(possible, error, 0))
