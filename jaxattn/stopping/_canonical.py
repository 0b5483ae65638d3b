"""The one curve y(u) that gives the optimal boundary for every cost, prior and noise.

It is held as F = 2y/u^2, a function of the cube w = u^3 that is 1 - w/3 + ... near 0. With
level = log(1 + 10w) and place = level/(level + 8), the stored Chebyshev series is that of
(log F + level/2)/place. Kernels read short polynomials made from it, which cost one lookup.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, polynomial

SERIES_FILE = Path(__file__).with_name("canonical.json")
LAST_PLACE = 0.95
_PIECES, _DEGREE = 256, 5
_WIDTH = LAST_PLACE / _PIECES
_NODES = (1 - np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1))) / 2
_PLACES = (_NODES[:, None] + np.arange(_PIECES)) * _WIDTH


def largest_u(dtype: np.dtype) -> float:
    """Return the end of the curve, or the last u whose cube is safe in this precision."""
    return 1e20 if dtype == jnp.float64 else 1e9


def place_of(cube: Any, xp: ModuleType) -> tuple[Any, Any]:
    """Return the place and the level."""
    level = xp.log1p(10 * cube)
    return level / (level + 8), level


def cube_at(place: np.ndarray) -> np.ndarray:
    """Invert `place_of`."""
    return np.expm1(8 * place / (1 - place)) / 10


@functools.cache
def _series() -> Chebyshev:
    domain = [0, LAST_PLACE]
    return Chebyshev(json.loads(SERIES_FILE.read_text()), domain) * Chebyshev.identity(domain)


def host_log_ratio(cube: Any) -> Any:
    """Return log F with NumPy, where there is nothing to compile."""
    place, level = place_of(cube, np)
    return _series()(place) - level / 2


def _fitted(values: np.ndarray) -> np.ndarray:
    """Return each piece's polynomial, given values at `_PLACES`."""
    return polynomial.polyfit(_NODES, values, _DEGREE)


@functools.cache
def _ratio_table() -> np.ndarray:
    return _fitted(_series()(_PLACES))


@functools.cache
def _bend_table() -> np.ndarray:
    """Tabulate what `bend_terms` returns."""
    w, level = cube_at(_PLACES), 8 * _PLACES / (1 - _PLACES)
    stretch = (1 + 10 * w) / 10 * 8 / (1 - _PLACES) ** 2 * _WIDTH  # dw for a piece's length

    def by_log(values: np.ndarray) -> np.ndarray:
        return w / stretch * polynomial.polyval(_NODES, polynomial.polyder(_fitted(values))).T

    def integral(values: np.ndarray) -> np.ndarray:
        within = polynomial.polyint(_fitted(values * stretch))
        return polynomial.polyval(_NODES, within).T + np.cumsum(within.sum(0)) - within.sum(0)

    log_f = _series()(_PLACES) - level / 2
    square, elasticity = np.exp(2 * log_f), by_log(log_f)
    bending = square * (2 + 9 * (elasticity + elasticity**2 + by_log(elasticity)))
    curvature = w * w * square * bending / 2
    rate = -3 * w * square * by_log(curvature)
    lag = 2 * level / 3 - integral((np.expm1(-2 * log_f) / w - 2 / (3 + 30 * w)) / w)
    columns = (lag, -integral(bending) / 6, curvature, rate, -3 * w * square * by_log(rate))
    return np.stack([_fitted(column) for column in columns], axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _lookup(table: Callable[[], np.ndarray], order: int, place: Array) -> Array:
    """Evaluate a derivative of a table's functions. Several are returned on a last axis."""
    coefficients = polynomial.polyder(table(), order, 1 / _WIDTH).astype(place.dtype)
    piece = jnp.clip((place / _WIDTH).astype(jnp.int32), 0, _PIECES - 1)
    within = (place / _WIDTH - piece).reshape(*place.shape, *[1] * (coefficients.ndim - 2))
    rows = jnp.asarray(coefficients.swapaxes(0, 1)).at[piece].get(mode="promise_in_bounds")
    *lower, value = jnp.unstack(rows, axis=place.ndim)
    for coefficient in reversed(lower):
        value = value * within + coefficient
    return value


@_lookup.defjvp
def _lookup_jvp(
    table: Callable[[], np.ndarray], order: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slope = _lookup(table, order + 1, *primals)
    change = tangents[0] if slope.ndim == tangents[0].ndim else tangents[0][..., None]
    return _lookup(table, order, *primals), slope * change


@jax.jit
def log_ratio(cube: Array) -> Array:
    """Return log F."""
    place, level = place_of(cube, jnp)
    return _lookup(_ratio_table, 0, place) - level / 2


@jax.jit
def bend_terms(cube: Array) -> tuple[Array, ...]:
    """Return the parts of a `Bend` that depend on the cube alone: see `OptimalShape.bend`."""
    return jnp.unstack(_lookup(_bend_table, 0, place_of(cube, jnp)[0]), axis=-1)
