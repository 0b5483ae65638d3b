"""An independent solver of stopping problems: backward induction on a trinomial lattice."""

import numpy as np

CHANCES = np.array([1, 4, 1]) / 6


def solve(total_cost, time_at, resolved, times, *, spacing=0.01, reach=6.0):
    """Return the belief boundary at `times`, then the lattice and the value on it at time 0.

    `time_at` maps the variance resolved so far to time, and the deadline is at `resolved`.
    """
    steps = int(np.ceil(3 * resolved / spacing**2))
    spacing = np.sqrt(3 * resolved / steps)
    clock = time_at(np.linspace(0, resolved, steps + 1))
    x = np.arange(0, reach, spacing)
    premium, boundary = np.zeros(x.size + 2), np.zeros(steps + 1)
    for step, cost in reversed(list(enumerate(np.diff(total_cost(clock))))):
        premium[0] = premium[2] + spacing
        premium[1:-1] = np.maximum(np.correlate(premium, CHANCES) - cost, 0)
        # The premium touches 0 like a parabola, so its slope falls linearly to the boundary.
        last = np.count_nonzero(premium[1:])
        if last > 4:
            far, near = premium[last - 3] - premium[last - 2], premium[last - 2] - premium[last - 1]
            boundary[step] = spacing * (last - 2.5 + near / (far - near)) if far > near else np.nan
    return np.interp(times, clock, boundary), x, premium[1:-1] + x / 2
