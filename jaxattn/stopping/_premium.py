"""The canonical problem's value, as what learning everything would gain less the cost of waiting.

The problem is to maximise E[|Y| - 1/u], where Y is a Brownian motion with variance u still to
come. It continues while |Y| < y(u), and at Y = x its value exceeds |x| by

    E|x + sqrt(u) Z| - |x| - the integral over v < u of P(|x + sqrt(u - v) Z| < y(v)) / v^2.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.gauss import normal_density, normal_tail


def _rule() -> tuple[np.ndarray, np.ndarray]:
    """Return the trapezoid rule in log((u - v)/v), where the integrand dies away at both ends."""
    step = 0.2
    odds = np.exp(np.arange(-44, 44, step))
    return odds, step * odds


_ODDS, _WEIGHTS = _rule()


def gain_of_learning(x: Array, variance: Array) -> Array:
    """Return E|x + sqrt(variance) Z| - x, for x >= 0."""
    spread = jnp.sqrt(variance)
    return 2 * (spread * normal_density(x / spread) - x * normal_tail(x / spread))


def _mean_density(centre: Array, half_width: Array) -> Array:
    """Average the normal density over an interval, however narrow."""
    narrow = half_width * (1 + centre) < 3 * jnp.finfo(centre.dtype).eps ** (1 / 7)
    h, m = jnp.where(narrow, half_width, 0) ** 2, jnp.minimum(centre, 40) ** 2
    series = normal_density(centre) * (1 + h * (m - 1) / 6 + h * h * (m * (m - 6) + 3) / 120)
    wide = jnp.where(narrow, 1, half_width)
    return jnp.where(
        narrow, series, (normal_tail(centre - wide) - normal_tail(centre + wide)) / (2 * wide)
    )


def waiting_loss(x: Array, u: Array, log_ratio: Callable[[Array], Array]) -> Array:
    """Return the integral, for x >= 0, given log(2 y(u)/u^2) as a function of u^3."""
    odds, weights = (a.astype(u.dtype) for a in (_ODDS, _WEIGHTS))
    share = 1 / (1 + odds)
    x, u = x[..., None], u[..., None]
    v, spread = u * share, jnp.sqrt(u) * jnp.sqrt(odds * share)
    ratio = jnp.exp(log_ratio(v**3))
    density = _mean_density(x / spread, ratio * v * v / (2 * spread))
    return (weights * share * v / spread * ratio * density).sum(-1)
