"""Two vectorised NumPy solvers for testing under a deadline, with delay costs until the event.

`textbook` interpolates on a grid of beliefs, with indices and weights worked out once, and tries
every delay. `ported` is the package's own method: windows on a ladder, and its rule for skipping
delays. Both get the package's grid, and bound the risk from above by the same alpha vectors.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxattn import deadline

_DELAYS_AT_ONCE = 2  # as fast as any of 1, 2, 4, 8 and all


class Model:
    """A problem on nodes whose weights are (1, 0), then (1, odds), then (0, 1)."""

    def __init__(self, problem: deadline.Problem, odds: np.ndarray) -> None:
        self.horizon, self.states, self.odds = problem.horizon, problem.states, odds
        self.spacing = np.log(odds[1] / odds[0])
        self.weights = np.array([[1, *np.ones_like(odds), 0], [0, *odds, 1]])
        surviving = (1 - np.asarray(problem.hazard))[..., None] * np.asarray(problem.kernel_1)
        kernels = np.array([problem.kernel_0, surviving])
        powers = [np.array([np.eye(self.states)] * 2)]
        for _ in range(self.horizon):
            powers.append(powers[-1] @ kernels)
        self.moves = np.stack(powers, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.log(self.moves[1]) - np.log(self.moves[0])
        self.shifts = np.clip(np.nan_to_num(ratios), -1e3, 1e3) / self.spacing

        self.sample_cost, self.survival = float(problem.sample_cost), self.moves[1].sum(-1)
        delay = float(problem.delay_cost) * np.arange(self.horizon + 1)[:, None]
        ending = -np.diff(self.survival, axis=0, prepend=1)
        events = np.cumsum(ending * (float(problem.event_cost) + delay), 0)
        prices = [
            (0, float(problem.miss_cost)),
            (float(problem.false_alarm_cost), 0),
            (self.sample_cost, self.sample_cost),
        ]
        # By action, hypothesis, delay and state; net of the delay cost so far.
        self.direct = np.array(
            [[delay + a + 0 * events, events + self.survival * (delay + b)] for a, b in prices]
        )

    def paid(self, action: int, delays: slice | int) -> np.ndarray:
        under_0, under_1 = self.direct[action, :, delays, :, None]
        return under_0 + under_1 * self.odds


Sampler = Callable[[np.ndarray, int, slice], np.ndarray]


def _interpolating(model: Model) -> Sampler:
    odds, points = model.weights[1], model.odds.size
    node = np.clip(np.arange(1, points + 1) + model.shifts[..., None], 0, points).astype(np.intp)
    mass_0, mass_1 = model.moves[0, ..., None], model.moves[1, ..., None] * model.odds
    # Belief 1, above the last rung, has no risk and so needs no weight.
    upper = (mass_1 - mass_0 * odds[node]) / np.append(np.diff(odds[:-1]), np.inf)[node]
    lower = mass_0 - upper
    rows = np.arange(len(node) * model.states).reshape(-1, 1, model.states, 1)
    index = rows * (points + 2) + node

    def sample(values: np.ndarray, time: int, delays: slice) -> np.ndarray:
        later, own = values[time:].ravel(), index[delays]
        below = np.einsum("dxyg,dxyg->dxg", lower[delays], later.take(own, mode="clip"))
        return below + np.einsum("dxyg,dxyg->dxg", upper[delays], later[1:].take(own, mode="clip"))

    return sample


def _shifting(model: Model) -> Sampler:
    points, spacing = model.odds.size, model.spacing
    whole = np.clip(np.floor(model.shifts), -points, points - 1)
    share = np.expm1(spacing * np.clip(model.shifts - whole, 0, 1)) / np.expm1(spacing)
    far = model.moves[1] / np.exp(spacing * whole)
    kept = np.where(model.shifts < -points, far, model.moves[0])
    weights = np.stack([kept * (1 - share), kept * share], 2)
    rows = np.arange(len(whole) * model.states).reshape(-1, 1, model.states)
    starts = (3 * rows + 1) * points + whole.astype(np.intp)
    padded = np.zeros((model.horizon + 1, model.states, 3 * points))
    windows = sliding_window_view(padded.ravel(), points + 1)
    fading = np.exp(spacing * np.arange(-points, 0))

    def sample(values: np.ndarray, time: int, delays: slice) -> np.ndarray:
        if delays.start == 1:
            new = values[time + 1, :, 1:-1]
            padded[time + 1] = np.hstack([new[:, :1] * fading, new, new[:, -1:].repeat(points, 1)])
        both = weights[delays] @ windows[starts[delays] + time * padded[0].size]
        return both[..., 0, :-1] + both[..., 1, 1:]

    return sample


def _backup(
    model: Model, risks: np.ndarray, time: int, action: np.ndarray, delay: np.ndarray
) -> None:
    states, points = np.arange(model.states), model.odds.size
    now = np.moveaxis(model.direct[action, :, delay, states[:, None]], -1, 0)
    state, rung = np.nonzero(action == 2)
    wait = delay[state, rung]
    chances = model.moves[:, wait, state]
    node = np.clip(rung[:, None] + 1 + model.shifts[wait, state], 0, points).astype(np.intp)
    plan = ((time + wait[:, None]) * model.states + states) * (points + 2) + node
    own, other = (chances * risks.reshape(2, -1).take(plan + k, axis=1) for k in (0, 1))
    switch = other[0] - own[0] < model.odds[rung, None] * (own[1] - other[1])
    now[:, state, rung] += np.where(switch, other, own).sum(-1)
    risks[:, time, :, 1:-1] = now
    risks[:, time, :, 0], risks[:, time, :, -1] = model.direct[:2, :, 0]


def _solve(model: Model, sample: Sampler, skipping: bool) -> tuple[np.ndarray, np.ndarray]:
    shape = (model.states, model.odds.size)
    values = np.zeros((model.horizon + 1, model.states, shape[1] + 2))
    risks = np.zeros((2, *values.shape))
    declaring, declared, waited = np.full(shape, np.inf), *np.zeros((2, *shape), np.intp)
    for left in range(model.horizon + 1):
        time = model.horizon - left
        for hypothesis in (0, 1):
            value = model.paid(hypothesis, left)
            gains = value < declaring
            declaring[gains], declared[gains], waited[gains] = value[gains], hypothesis, left
        best, delay = declaring.copy(), waited.copy()
        for first in range(1, left + 1, _DELAYS_AT_ONCE):
            delays = slice(first, min(first + _DELAYS_AT_ONCE, left + 1))
            for wait, value in enumerate(
                model.paid(2, delays) + sample(values, time, delays), first
            ):
                np.putmask(delay, value < best, wait)
                np.minimum(best, value, out=best)
            if skipping:
                refund = model.sample_cost * (1 + model.survival[wait, :, None] * model.odds)
                if (
                    np.maximum(value - refund, model.paid(2, wait) - refund + model.sample_cost)
                    >= best
                ).all():
                    break
        values[time, :, 1:-1] = best
        _backup(model, risks, time, np.where(best < declaring, 2, declared), delay)
    return values[0, :, 1:-1], risks[0, 0, :, 1:-1] + risks[1, 0, :, 1:-1] * model.odds


def textbook(problem: deadline.Problem, odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both bounds at time 0, by state and odds, times (1 + odds)."""
    model = Model(problem, odds)
    return _solve(model, _interpolating(model), skipping=False)


def ported(problem: deadline.Problem, odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the same bounds as `textbook`, by the package's method."""
    model = Model(problem, odds)
    return _solve(model, _shifting(model), skipping=True)
