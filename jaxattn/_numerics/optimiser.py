"""Many small minimisations in a box, advanced together.

Optax's L-BFGS gives the directions. The loop runs on the host and asks for one batch of
evaluations a round, so the objective is compiled once and a finished problem costs nothing.
Steps are projected onto the box, so a limit is reached exactly. Variables should be scaled
to curvatures of order one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._numerics import batching
from jaxattn._numerics.compiling import compile_kernel
from jaxattn._numerics.devices import Placement

# Given problem numbers and a point for each, return values and gradients. NaN is infeasible.
Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
Hessians = Callable[..., np.ndarray]  # with the arguments of `difference_hessians`

_LONGEST_STEP, _SHORTEST_STEP = 1.5, 1e-11
_SAME_BASIN = 0.02
_PACE_ROUNDS, _HOPELESS_ROUNDS = 10, 500
_DIFFERENCE_STEP, _WIDE_STEP = 1e-5, 2e-3


class Box(NamedTuple):
    """Limits, with a row for each problem. A variable whose limits are equal is fixed."""

    lower: np.ndarray
    upper: np.ndarray

    def clip(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.lower[rows], self.upper[rows])

    def movable(self, rows: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Say which variables have no active constraint."""
        lower, upper = self.lower[rows], self.upper[rows]
        return ~((x <= lower) & (gradient >= 0) | (x >= upper) & (gradient <= 0))


class Minimum(NamedTuple):
    """Where Newton's method ended."""

    x: np.ndarray
    value: np.ndarray
    converged: np.ndarray
    least_curvature: np.ndarray  # among the directions that are free to move
    hessian: np.ndarray


def _evaluate(
    objective: Objective, rows: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    value, gradient = objective(rows, x)
    feasible = np.isfinite(value) & np.isfinite(gradient).all(1)
    return np.where(feasible, value, np.inf), np.where(feasible[:, None], gradient, 0)


@functools.cache
def _lbfgs_update(batch: int, size: int, placement: Placement) -> Any:
    """Compile a step of some problems, which takes their state and a request for each.

    A request has a point, its gradient, whether to move, and whether to forget the past first.
    """

    def build() -> tuple[Callable[..., Any], Any]:
        import optax  # which a kernel that was kept does not need

        lbfgs = optax.scale_by_lbfgs(memory_size=10)
        shapes, tree = jax.tree.flatten(jax.eval_shape(lbfgs.init, np.zeros(size)))

        def one(state: list[Any], request: Any) -> Any:
            x, gradient = jnp.split(request[:-2], 2)
            state = [jnp.where(request[-1] > 0, 0, leaf) for leaf in state]
            step, after = lbfgs.update(gradient, jax.tree.unflatten(tree, state), x)
            pairs = zip(jax.tree.leaves(after), state, strict=True)
            return step, [jnp.where(request[-2] > 0, *pair) for pair in pairs]

        states = [jax.ShapeDtypeStruct((batch, *leaf.shape), leaf.dtype) for leaf in shapes]
        return jax.vmap(one), (states, np.zeros((batch, 2 * size + 2)))

    return compile_kernel(f"L-BFGS {batch} {size}", build)


def ready_for(count: int, size: int) -> Any:
    """Return the compiled step for this many problems of this size, which are padded."""
    return _lbfgs_update(batching.problems_at_once(count), -(-size // 8) * 8, Placement.current())


class _Memory:
    """The L-BFGS state of every problem. It stays on the device, in batches of few shapes."""

    def __init__(self, count: int, size: int) -> None:
        self.size, self.forgets, self.update = size, np.zeros(count, bool), ready_for(count, size)
        self.batch, self.padded = self.update.out_info[0].shape
        blank = [np.zeros(leaf.shape, leaf.dtype) for leaf in self.update.out_info[1]]
        self.states = [blank] * -(-count // self.batch)

    def forget(self, rows: np.ndarray) -> None:
        self.forgets[rows] = True

    def direction(self, rows: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the next directions of some problems, which are in order."""
        result = np.empty_like(x)
        batches, firsts = np.unique(rows // self.batch, return_index=True)
        for batch, first, last in zip(batches, firsts, [*firsts[1:], rows.size], strict=False):
            own, lanes = slice(first, last), rows[first:last] % self.batch
            request = np.zeros((self.batch, 2 * self.padded + 2))
            request[lanes, : self.size] = x[own]
            request[lanes, self.padded : self.padded + self.size] = gradient[own]
            request[lanes, -2], request[lanes, -1] = 1, self.forgets[rows[own]]
            step, self.states[batch] = self.update(self.states[batch], request)
            result[own] = -np.asarray(step)[lanes, : self.size]
        self.forgets[rows] = False
        return result


def _capped(step: np.ndarray) -> np.ndarray:
    return step / np.maximum(np.abs(step).max(1, keepdims=True) / _LONGEST_STEP, 1)


def _merge(
    x: np.ndarray, value: np.ndarray, running: np.ndarray, leader: np.ndarray, siblings: int
) -> None:
    """Stop each running problem that is close to a better sibling, and make that its leader."""
    rows = np.flatnonzero(running)
    others = rows[:, None] // siblings * siblings + np.arange(siblings)
    close = np.abs(x[others] - x[rows, None]).max(-1) < _SAME_BASIN
    leads = close & (value[others] < value[rows, None]) & (leader[others] == others)
    follows = leads.any(1)
    leader[rows[follows]], running[rows[follows]] = others[follows, leads[follows].argmax(1)], False


def descend(
    objective: Objective,
    start: np.ndarray,
    box: Box,
    tolerance: np.ndarray,
    on_round: Callable[[np.ndarray], None],
    most_rounds: int = 400,
    siblings: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Run L-BFGS until the gain that it expects is below `tolerance`; return points and values.

    `on_round` is told which problems are still running. Stopping proves nothing: `polish` does.
    Each run of `siblings` problems has one objective. One that comes close to a better sibling is
    bound for the same minimum, so it stops, and ends where that one does. One that crawls too
    slowly ever to catch the best sibling stops where it is.
    """
    rows = np.arange(len(start))
    x = box.clip(rows, start)
    value, gradient = _evaluate(objective, rows, x)
    memory, step = _Memory(*x.shape), np.zeros_like(x)
    movable, boldness = np.zeros(x.shape, bool), np.ones(len(x))
    running, quiet_rounds = np.isfinite(value), np.zeros(len(x), int)
    moved, leader, earlier = rows[running], rows.copy(), np.full(len(x), np.inf)

    for number in range(1, most_rounds + 1):
        now_movable = box.movable(moved, x[moved], gradient[moved])
        memory.forget(moved[(now_movable != movable[moved]).any(1)])
        movable[moved] = now_movable
        reduced = gradient[moved] * now_movable
        direction = memory.direction(moved, x[moved], reduced) * now_movable
        step[moved] = _capped(direction * boldness[moved, None])
        is_quiet = -(reduced * direction).sum(1) / 2 < tolerance[moved]
        quiet_rounds[moved] = (quiet_rounds[moved] + 1) * is_quiet
        running &= (quiet_rounds < 2) & (np.abs(step).max(1) > _SHORTEST_STEP)
        if siblings > 1:
            _merge(x, value, running, leader, siblings)
        if siblings > 1 and number % _PACE_ROUNDS == 0:
            best = value.reshape(-1, siblings).min(1).repeat(siblings)[running]
            pace = (earlier[running] - value[running]) / _PACE_ROUNDS
            running[running] = value[running] - best <= _HOPELESS_ROUNDS * pace
            earlier = value.copy()
        on_round(running)
        if not running.any():
            break

        tried = rows[running]
        trial = box.clip(tried, x[tried] + step[tried])
        new_value, new_gradient = _evaluate(objective, tried, trial)
        change, rise = trial - x[tried], new_value - value[tried]
        slope = (gradient[tried] * change).sum(1)
        accepted = (slope < 0) & (rise <= 1e-4 * slope)
        with np.errstate(all="ignore"):
            parabola = np.nan_to_num(-slope / (2 * (rise - slope)))
        step[tried] *= np.clip(parabola, 0.2, 0.5)[:, None]

        # L-BFGS cannot use a step with no positive curvature: start afresh, and go further.
        curving = ((new_gradient - gradient[tried]) * change).sum(1) > -1e-6 * slope
        moved, concave = tried[accepted], tried[accepted & ~curving]
        memory.forget(concave)
        boldness[moved] = np.where(curving[accepted], 1, 4 * boldness[moved])
        x[moved], value[moved], gradient[moved] = (
            trial[accepted],
            new_value[accepted],
            new_gradient[accepted],
        )
    while (leader != leader[leader]).any():
        leader = leader[leader]
    return x[leader], value[leader]


def restricted(matrices: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Keep the rows and columns of some variables, with the identity for the rest."""
    both = variables[:, :, None] & variables[:, None, :]
    return np.where(both, matrices, np.eye(variables.shape[1]))


def difference_hessians(
    objective: Objective,
    rows: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    box: Box,
    movable: np.ndarray,
) -> np.ndarray:
    """Difference the exact gradient. A variable that cannot move gets unit curvature."""
    problem, variable = np.nonzero(movable)
    has_room = x[problem, variable] + _DIFFERENCE_STEP <= box.upper[rows[problem], variable]
    step = np.where(has_room, _DIFFERENCE_STEP, -_DIFFERENCE_STEP)[:, None]
    hessians = np.zeros((*x.shape, x.shape[1]))
    if problem.size:
        nearby = objective(rows[problem], x[problem] + step * np.eye(x.shape[1])[variable])[1]
        hessians[problem, variable] = (nearby - gradient[problem]) / step
    return restricted((hessians + hessians.transpose(0, 2, 1)) / 2, movable)


def wide_hessians(
    objective: Objective,
    rows: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    box: Box,
    movable: np.ndarray,
) -> np.ndarray:
    """Difference the gradient by long central steps, for when its small errors jump about."""
    problem, variable = np.nonzero(movable)
    hessians = np.zeros((*x.shape, x.shape[1]))
    if problem.size:
        step = _WIDE_STEP * np.eye(x.shape[1])[variable]
        above, below = (box.clip(rows[problem], x[problem] + sign * step) for sign in (1, -1))
        high, low = np.split(objective(np.tile(rows[problem], 2), np.vstack([above, below]))[1], 2)
        hessians[problem, variable] = (high - low) / (above - below).sum(1, keepdims=True)
    return restricted((hessians + hessians.transpose(0, 2, 1)) / 2, movable)


def polish(
    objective: Objective,
    start: np.ndarray,
    box: Box,
    tolerance: np.ndarray,
    hessians_at: Hessians = difference_hessians,
    most_rounds: int = 25,
) -> Minimum:
    """Take Newton steps until the curvature itself shows that under `tolerance` is left to gain."""
    rows, x = np.arange(len(start)), start.copy()
    value, gradient = _evaluate(objective, rows, x)
    converged, least_curvature = np.zeros(len(x), bool), np.full(len(x), np.nan)
    rows, hessian = rows[np.isfinite(value)], np.full((*x.shape, x.shape[1]), np.nan)

    for _ in range(most_rounds):
        if not rows.size:
            break
        movable = box.movable(rows, x[rows], gradient[rows])
        hessians = hessians_at(objective, rows, x[rows], gradient[rows], box, movable)
        usable = np.isfinite(hessians).all((1, 2))
        rows, movable = rows[usable], movable[usable]
        hessian[rows] = hessians[usable]
        curvatures, axes = np.linalg.eigh(hessian[rows])
        along = np.einsum("pij,pi->pj", axes, gradient[rows] * movable)
        newton = -along / np.maximum(np.abs(curvatures), tolerance[rows, None])
        at_saddle = curvatures[:, 0] < -1e3 * tolerance[rows]
        least_curvature[rows] = curvatures[:, 0]
        converged[rows] = (-(along * newton).sum(1) / 2 < tolerance[rows]) & ~at_saddle
        newton[:, 0] += np.where(at_saddle, np.copysign(0.3, newton[:, 0]), 0)
        step = _capped(np.einsum("pij,pj->pi", axes, newton) * movable)[~converged[rows]]
        rows = trying = rows[~converged[rows]]

        while trying.size:
            trial = box.clip(trying, x[trying] + step)
            new_value, new_gradient = _evaluate(objective, trying, trial)
            better = new_value < value[trying]
            moved = trying[better]
            x[moved], value[moved], gradient[moved] = (
                trial[better],
                new_value[better],
                new_gradient[better],
            )
            stuck = ~better & (np.abs(step).max(1) < 1e-8)
            rows = np.setdiff1d(rows, trying[stuck])
            trying, step = trying[~better & ~stuck], step[~better & ~stuck] / 4
    return Minimum(x, value, converged, least_curvature, hessian)
