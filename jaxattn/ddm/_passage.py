"""The density of first passage at unit noise: one solve, which serves every drift.

With f0 the zero-drift density and x the distance travelled to the boundary,

    log f(t; drift) = log f0(t) + drift*x - drift^2*t/2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _curved, _straight


class Passage(NamedTuple):
    """A solved first-passage problem. A straight boundary needs no solution."""

    boundary: Boundary
    start: Array
    solution: _curved.Solution | None

    def _harmless_time(self) -> Array:
        """Return a time at which everything is finite, to stand in for those where it is not."""
        if self.solution is not None:
            return jnp.exp(self.solution.early.edges[-2])
        height, slope = lax.stop_gradient(self.boundary.with_slope(jnp.zeros_like(self.start)))
        return 1 / (2 / height**2 + 2 * jnp.abs(slope) / height)

    def log_density(self, t: Array, side: Array, drift: Array) -> Estimate:
        """Return the log density of stopping at time t on side +1 or -1."""
        boundary, start, solution = self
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
        value += drift * (side * height - start - drift * t / 2)
        error = lax.stop_gradient(error)
        return Estimate(jnp.where(possible, value, -jnp.inf), jnp.where(possible, error, 0))
