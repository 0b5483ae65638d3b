"""An independent solver for tests: the forward equation, by Chebyshev collocation and SciPy.

It shares no method with the package. It steps the density of y = x/b(t) with the drift in
place, so it does not use the change of measure either.
"""

import itertools

import numpy as np
from scipy.integrate import quad, solve_ivp


def log_density(boundary, slope, drift, start, times, *, kinks=(), nodes=140):
    """Return log densities at sorted `times`, with a column for choice 0 and one for choice 1.

    `drift` is a number, or a function of time and position that is linear in position.
    """
    velocity = drift if callable(drift) else lambda t, x: drift + 0 * x
    lasting = 0.0 if callable(drift) else drift
    drift = velocity(0.0, start)
    y = np.cos(np.pi * np.arange(nodes + 1) / nodes)
    weight = np.r_[2, np.ones(nodes - 1), 2] * (-1) ** np.arange(nodes + 1)
    first = np.outer(weight, 1 / weight) / (y[:, None] - y + np.eye(nodes + 1))
    first -= np.diag(first.sum(1))
    inner = slice(1, -1)
    diffusion, advection = (first @ first)[inner, inner] / 2, first[inner, inner]

    # Start from the free Gaussian, while the boundary is still seven deviations away.
    early = np.geomspace(1e-8, times[0], 4000)
    t0 = early[np.argmin(boundary(early) - np.abs(start + drift * early) > 7 * np.sqrt(early)) - 1]
    x = boundary(t0) * y[inner]

    def moments(t, state):
        mean, variance = state
        return [velocity(t, mean), 1 + 2 * variance * (velocity(t, mean + 1) - velocity(t, mean))]

    mean, variance = solve_ivp(moments, (0, t0), [start, 0], rtol=1e-11, atol=1e-13).y[:, -1]
    state = np.exp(-((x - mean) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)

    def decay(t):
        """Roughly the density's rate of decay, taken out to keep the state of order one."""
        return np.pi**2 / (8 * boundary(t) ** 2) + lasting**2 / 2

    def operator(t, _=None):
        b = boundary(t)
        carried = (
            slope(t) * y[inner, None] * advection - advection * velocity(t, b * y[inner])
        ) / b
        return diffusion / b**2 + carried + decay(t) * np.eye(nodes - 1)

    found, log_scale = {}, 0.0
    for begin, end in itertools.pairwise(sorted({t0, *times, *(k for k in kinks if k > t0)})):
        state = solve_ivp(
            lambda t, u: operator(t) @ u,
            (begin, end),
            state,
            method="Radau",
            jac=operator,
            rtol=1e-8,
            atol=1e-13,
        ).y[:, -1]
        log_scale += np.log(state.max()) - quad(decay, begin, end)[0]
        state = state / state.max()
        flux = np.array([first[-1, inner], -first[0, inner]]) @ state / (2 * boundary(end))
        # Errors are absolute, so a side that is far less likely than the other may be NaN.
        found[end] = log_scale + np.log(np.where(flux > 0, flux, np.nan))
    return np.array([found[t] for t in times])
