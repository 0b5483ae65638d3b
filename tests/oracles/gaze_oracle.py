"""A second solver for piecewise drifts, fast enough for a whole study.

The density is held at Chebyshev points across the whole interval, where the heat equation is
diagonalised once. The boundary is replaced by polygons, and their error is extrapolated away. Its
errors are absolute, so it cannot follow the far leading edge.
"""

import itertools

import numpy as np

_NODES = 80
_Y = np.cos(np.pi * np.arange(_NODES + 1) / _NODES)
_WEIGHT = np.r_[2, np.ones(_NODES - 1), 2] * (-1) ** np.arange(_NODES + 1)
_FIRST = np.outer(_WEIGHT, 1 / _WEIGHT) / (_Y[:, None] - _Y + np.eye(_NODES + 1))
_FIRST -= np.diag(_FIRST.sum(1))
_RATES, _MODES = (part.real for part in np.linalg.eig((_FIRST @ _FIRST)[1:-1, 1:-1] / 2))
_TO_MODES = np.linalg.inv(_MODES)


def _under_polygon(boundary, drifts, edges, sides):
    y, first = _Y[1:-1], edges[:, :1]
    heights = boundary(first)
    state = np.exp(-((heights * y - drifts[:, :1] * first) ** 2) / (2 * first))
    scale = -np.log(2 * np.pi * first[:, 0]) / 2
    corners = 1 - np.linspace(1, 0, sides + 1) ** 2
    for k in range(1, drifts.shape[1]):
        rows = np.flatnonzero(edges[:, k] > edges[:, k - 1])
        begin, length = edges[rows, k - 1, None], np.diff(edges[rows, k - 1 : k + 1])
        drift, density = drifts[rows, k, None], state[rows]
        for a, b in itertools.pairwise(corners):
            now, then = boundary(begin + a * length), boundary(begin + b * length)
            dt = (b - a) * length
            tilt = drift * y - (then - now) / dt * y**2 / 2
            clock, slowest = dt / (now * then), _RATES.max()
            modes = (density * np.exp(-now * tilt)) @ _TO_MODES.T
            density = (modes * np.exp((_RATES - slowest) * clock)) @ _MODES.T * np.exp(then * tilt)
            scale[rows] += (slowest * clock - drift**2 * dt / 2 + np.log(now / then) / 2)[:, 0]
        state[rows] = density / density.max(1, keepdims=True)
        scale[rows] += np.log(density.max(1))
    return scale + np.log(-state @ _FIRST[0, 1:-1] / (2 * boundary(edges[:, -1])))


def log_density(boundary, drifts, switches, times, choices, *, straight=False):
    """Return each trial's log density from an unbiased start. `boundary` takes NumPy arrays."""
    drifts = np.asarray(drifts) * np.where(choices == 1, 1, -1)[:, None]
    edges = np.minimum(np.c_[0 * times, switches, times], times[:, None])
    # Start from the free Gaussian, while the boundary is still far away.
    early = times[:, None] * np.geomspace(1e-4, 0.5, 200)
    reach = np.abs(drifts).max(1, keepdims=True) * early + 7 * np.sqrt(early)
    first = np.where(reach < boundary(early), early, 0).max(1, keepdims=True)
    mean = (np.diff(np.minimum(edges, first)) * drifts).sum(1, keepdims=True) / first
    arguments = boundary, np.c_[mean, drifts], np.maximum(edges, first)
    if straight:
        return _under_polygon(*arguments, 1)
    coarse, fine = (_under_polygon(*arguments, sides) for sides in (24, 48))
    return fine + (fine - coarse) / 3
