"""Parameters that vary from trial to trial, averaged out of the density.

A normal spread of drift has a closed form. Uniform spreads of the start and of the non-decision
time are integrated by Gauss-Legendre rules.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from jaxattn._numerics.estimate import Estimate

START_NODES, DELAY_NODES = 12, 24


class Tilt(NamedTuple):
    """The distribution of the drift, at unit noise. None stands for no spread."""

    mean: Array
    sd: Array | None = None

    def log_factor(self, t: Array, travelled: Array) -> Array:
        """Return the log of the density over that with no drift."""
        steady = self.mean * (travelled - self.mean * t / 2)
        if self.sd is None:
            return steady
        growth = self.sd**2 * t
        return (steady + (self.sd * travelled) ** 2 / 2) / (1 + growth) - jnp.log1p(growth) / 2


@functools.cache
def rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes on (-1/2, 1/2), and weights that sum to 1."""
    nodes, weights = legendre.leggauss(count)
    return nodes / 2, weights / 2


def average(terms: Estimate) -> Estimate:
    """Average densities over `rule`'s nodes, which are on the first axis. All are in logs."""
    values, errors = terms
    count, dtype = len(values), values.dtype
    (nodes, weights), column = rule(count), (-1, *[1] * (values.ndim - 1))
    top = lax.stop_gradient(values.max(0))
    possible = ~jnp.isneginf(top)
    parts = weights.astype(dtype).reshape(column) * jnp.exp(values - jnp.where(possible, top, 0))
    total = jnp.where(possible, parts.sum(0), 1)

    # The rule is exact to twice the degree that its nodes can show, so its error is about the
    # square of the last Legendre coefficients.
    last = legendre.legvander(2 * nodes, count - 1).T[-2:] * count
    rough = sum(jnp.abs((row.astype(dtype).reshape(column) * parts).sum(0)) for row in last) / total
    error = rough**2 / 20 + jnp.log1p((parts * jnp.expm1(jnp.minimum(errors, 30))).sum(0) / total)
    return Estimate(top + jnp.log(total), lax.stop_gradient(error))


def delay_nodes(t: Array, width: Array, edge_rate: Array, count: int) -> tuple[Array, Array, Array]:
    """Cover the decision times within width/2 of t, evenly in log time.

    Times are left out once 1/time has grown by `edge_rate`, where the density has died away.
    Return the times, factors on `rule`'s weights, and the share of the interval that is covered.
    """
    nodes, weights = (a.astype(t.dtype).reshape(-1, *[1] * t.ndim) for a in rule(count))
    reached = t + width / 2 > 0
    latest = jnp.where(reached, t + width / 2, 1)
    edge = lax.stop_gradient(latest / (1 + edge_rate * latest))
    whole = latest - width > edge
    span = jnp.where(
        whole, -jnp.log1p(-jnp.where(whole, width, 0) / latest), jnp.log(latest / edge)
    )
    covered = jnp.where(whole, 1, (latest - edge) / jnp.where(whole, 1, width))
    ratios = jnp.exp(span * (nodes - 0.5))
    times = jnp.where(reached, latest * ratios, -1)
    return times, ratios / (weights * ratios).sum(0), covered
