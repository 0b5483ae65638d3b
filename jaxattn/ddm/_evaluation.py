"""Running a query on a model: broadcasting, compiling, and guarding its accuracy.

Solving is compiled apart from the queries, so a new method or a new number of trials does
not compile the solver again.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics import batching, eager
from jaxattn._numerics.arrays import (
    Tree,
    cast,
    chunked_map,
    common_dtype,
    common_shape,
    is_floating,
    map_elements,
    map_scalars,
)
from jaxattn._numerics.boundary import Boundary, BoundaryFunction
from jaxattn._numerics.checks import (
    all_hold,
    is_concrete,
    is_zero,
    not_negative,
    positive,
    probability,
    shield,
)
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.functions import PlainFunction, refreshed
from jaxattn._numerics.lapses import LapseTimes, Overlay
from jaxattn.ddm import _responses
from jaxattn.ddm._parameters import MOST_DRAWS, Parameters, Same
from jaxattn.ddm._process import is_valid
from jaxattn.ddm._steady import curved, variability
from jaxattn.ddm._steady.distribution import DecisionTimes, shared_edges
from jaxattn.ddm._steady.passage import Passage
from jaxattn.ddm._steady.variability import GirsanovFactor
from jaxattn.ddm._user_boundary import UserBoundary

_HIGHEST_AUTOMATIC_RESOLUTION = 4


class _Geometry(NamedTuple):
    """The parameters of which each element needs a solve of its own."""

    boundary: BoundaryFunction
    start: Array
    noise: Array
    start_range: Array | None

    @classmethod
    def of(cls, model: Parameters) -> "_Geometry":
        return cls(model.boundary, model.start, model.noise, model.start_range)

    def batched(self) -> Tree:
        """Return the parts that broadcast against the trials, as a user's boundary does not."""
        return (
            self.boundary if isinstance(self.boundary, Boundary) else None,
            self.start,
            self.noise,
            self.start_range,
        )

    def harmless(self) -> "_Geometry":
        """Put valid parameters in place of any that are not, and keep derivatives from those."""
        boundary, start, noise, width = self
        if isinstance(boundary, Boundary):
            valid = all_hold(boundary.requirements()) & (boundary.first_height() > 0)
            boundary = replaced(boundary, valid, 1)
            height = boundary.first_height()
        else:
            height = UserBoundary(boundary)(jnp.zeros((), start.dtype))
            boundary = shield(boundary, ~(height > 0))
        reach = abs(start) if width is None else abs(start) + abs(width) / 2
        start, width = replaced((start, width), reach < height, 0)
        return _Geometry(boundary, start, replaced(noise, positive("", noise).holds, 1), width)

    def passage(self, batched: Tree, solution: curved.Solution | None, resolution: int) -> Passage:
        """Return the problem at unit noise, for some elements of `batched`."""
        boundary, start, noise, width = batched
        boundary = UserBoundary(self.boundary) if boundary is None else boundary
        width = None if width is None else width / noise
        return Passage(boundary.scaled(1 / noise), start / noise, width, solution, resolution)


def replaced(tree: Tree, valid: Array, stand_in: float) -> Tree:
    """Put a number in place of the floating leaves, where they are not valid."""
    return jax.tree.map(
        lambda leaf: jnp.where(valid, leaf, stand_in) if is_floating(leaf) else leaf, tree
    )


def _size(value: Array | None) -> Array | None:
    return None if value is None else replaced(value, not_negative("", value).holds, 0)


@jax.jit
def harmless_overlay(overlay: Overlay) -> Overlay:
    delay, lapse, (latest, tail), width = overlay
    times = LapseTimes(
        replaced(latest, positive("", latest).holds, 1),
        None if tail is None else replaced(tail, (tail >= 0) & (tail < 1), 0),
    )
    lapse = replaced(lapse, probability("", lapse).holds, 0)
    return Overlay(replaced(delay, jnp.isfinite(delay), 0), lapse, times, _size(width))


def harmless(model: Same) -> Same:
    """Replace invalid parameters, each at its own shape, so that no solve is added.

    Their results are NaN in the end. A NaN on the way there would reach, through any mask, the
    gradient of every parameter that they share with valid ones.
    """
    new = _Geometry.of(model).harmless()._asdict()
    new |= {name: _size(getattr(model, name)) for name in ("non_decision", "drift_sd")}
    _, new["lapse"], times, new["non_decision_range"] = harmless_overlay(Overlay.of(model))
    new["lapse_max"], new["lapse_tail"] = times
    if not callable(model.drift):
        new["drift"] = replaced(model.drift, jnp.isfinite(model.drift), 0)
    new = {name: value for name, value in new.items() if value is not None}
    return eqx.tree_at(lambda m: [getattr(m, name) for name in new], model, list(new.values()))


class _Solved(NamedTuple):
    """A model with its solutions, one for each element of its geometry."""

    model: Parameters
    solutions: curved.Solution | None
    resolution: int
    lapses: bool

    @property
    def geometry(self) -> _Geometry:
        return _Geometry.of(self.model)

    @property
    def overlay(self) -> Overlay:
        return Overlay.of(self.model)

    @property
    def girsanov(self) -> GirsanovFactor:
        return jax.tree.map(
            lambda leaf: leaf / self.model.noise,
            GirsanovFactor(self.model.drift, self.model.drift_sd),
        )

    def only_passage(self) -> Passage:
        """Return the solved problem of a model that has just one."""
        solution = jax.tree.map(lambda leaf: leaf[0], self.solutions)
        return self.geometry.passage(self.geometry.batched(), solution, self.resolution)

    @property
    def start_nodes(self) -> int:
        has_range = self.model.start_range is not None
        return variability.START_NODES * self.resolution if has_range else 1

    @property
    def nodes(self) -> int:
        """About how many densities are averaged for one response."""
        has_range = self.model.non_decision_range is not None
        return self.start_nodes * (variability.DELAY_NODES * self.resolution if has_range else 1)

    def per_solve(self, tree: Tree) -> int:
        """Return how many elements of these arrays go with one solution."""
        batched = self.geometry.batched()
        return math.prod(common_shape((batched, tree))) // max(math.prod(common_shape(batched)), 1)

    def for_each(self, function: Callable[[Passage, Tree], Tree], rest: Tree, most: int) -> Tree:
        """Apply `function` to each solution and the elements of `rest` that go with it.

        `most` is how many solutions the function's own work allows at once.
        """
        batched = self.geometry.batched()
        shape = common_shape(batched)

        def one(scalars: Tree, rest: Tree) -> Tree:
            element, index = scalars
            solution = jax.tree.map(lambda leaf: leaf[index if shape else 0], self.solutions)
            return function(self.geometry.passage(element, solution, self.resolution), rest)

        indices = jnp.arange(np.prod(shape, dtype=int)).reshape(shape)
        return map_scalars(
            one, (batched, indices), rest, min(most, batching.at_once(batching.SOLVE))
        )


class Outcome(NamedTuple):
    """A query's result, and its estimated error in units of the stated accuracy."""

    result: Any
    strain: Array


def tolerance(dtype: np.dtype, size: Array | float) -> Array | float:
    """Return the stated accuracy of a log density of this size."""
    return 1e-4 + 2e-5 * size if dtype == jnp.float64 else 2e-3 + 1e-3 * size


def log_density(solved: _Solved, rt: Array, choice: Array, coarse: bool = False) -> Outcome:
    """Query the log density. `coarse` is as in `Passage`."""
    geometry = solved.geometry
    # A missing trial is replaced outright, or its NaN would reach the gradient through a mask.
    missing = _responses.is_missing(rt, choice)
    rt = jnp.where(missing, -1, rt)
    trials = (
        solved.girsanov,
        solved.overlay,
        jnp.broadcast_to(rt, common_shape((rt, solved.overlay))),
        choice,
    )

    # A fit's block is a batch already, and in parts its gradient would compute each twice.
    most = MOST_DRAWS if coarse else batching.at_once(batching.DENSITY, solved.nodes)

    def evaluate(passage: Passage, trials: Tree) -> Estimate:
        drift, overlay, rt, choice = trials
        passage = passage._replace(coarse=coarse)
        return _responses.log_density(passage, drift, overlay, rt, choice, solved.lapses)

    def straight(arrays: Tree) -> Estimate:
        return evaluate(geometry.passage(arrays[0], None, solved.resolution), arrays[1])

    def for_solve(passage: Passage, trials: Tree) -> Estimate:
        return map_elements(lambda some: evaluate(passage, some), trials, most)

    if solved.solutions is None:
        value, error = map_elements(straight, (geometry.batched(), trials), most)
    else:
        solves = max(most // max(solved.per_solve(trials), 1), 1)
        value, error = solved.for_each(for_solve, trials, solves)
    strain = error / tolerance(rt.dtype, jnp.abs(jnp.nan_to_num(value)))
    return Outcome(jnp.where(missing, jnp.nan, value), strain)


def integrated(
    solved: _Solved, function: Callable[..., Tree], settings: tuple[int, ...], *arrays: Array
) -> Outcome:
    """Query `function(decision_times, overlay, *arrays, *settings)`, which may add an error."""
    drift, rest = solved.girsanov, (solved.overlay, *arrays)
    shape = common_shape((solved.geometry.batched(), drift, rest))

    def aligned(tree: Tree) -> tuple[int, ...]:
        return jnp.broadcast_shapes((1,) * len(shape), common_shape(tree))

    own_solve = aligned(solved.geometry.batched())
    shape_per_solve = [size if own == 1 else 1 for size, own in zip(shape, own_solve, strict=True)]

    drifts_at_once = batching.at_once(batching.DISTRIBUTION, solved.start_nodes * solved.resolution)

    def for_solve(passage: Passage, flat: Tree) -> Outcome:
        # Restore the axes that flattening merged, so that each drift is integrated only once.
        drifts, rest = jax.tree.map(lambda leaf: leaf.reshape(shape_per_solve), flat)
        own = tuple(slice(0, size) for size in aligned(drift))
        drifts = jax.tree.map(lambda leaf: leaf[own], drifts)
        edges = shared_edges(passage, drifts, solved.resolution)

        def for_drift(drift: GirsanovFactor, rest: Tree) -> Outcome:
            times = DecisionTimes(passage, edges, drift)
            found = function(times, *rest, *settings)
            result, error = found if isinstance(found, Estimate) else (found, 0)
            strain = (times.error + error) / tolerance(drift.mean.dtype, 0.0)
            return Outcome(result, jnp.broadcast_to(strain, common_shape(rest)))

        return jax.tree.map(jnp.ravel, map_scalars(for_drift, drifts, rest, drifts_at_once))

    solves = max(drifts_at_once // max(solved.per_solve(drift), 1), 1)
    return solved.for_each(for_solve, (drift, rest), solves)


def _is_one_solve(geometry: _Geometry, dtype: np.dtype, symmetric: bool, resolution: int) -> bool:
    is_alone = geometry.start_range is None and not common_shape(geometry.batched())
    return is_alone and resolution == 1


@eager.jit(_is_one_solve)
def _solve(
    geometry: _Geometry, dtype: np.dtype, symmetric: bool, resolution: int
) -> curved.Solution:
    geometry = cast(geometry, dtype).harmless()
    batched = geometry.batched()
    flat = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, common_shape(batched)).ravel(), batched)
    cost = resolution**2 * (1 if isinstance(geometry.boundary, Boundary) else 8)

    def solve(element: Tree) -> curved.Solution:
        passage = geometry.passage(element, None, resolution)
        if passage.start_range is None:
            return curved.solve(passage.boundary, passage.start, symmetric, resolution)
        from_one = jax.checkpoint(lambda z: curved.solve(passage.boundary, z, False, resolution))
        return jax.lax.map(from_one, passage.starts())

    return chunked_map(solve, (flat,), batching.at_once(batching.SOLVE, cost))


def _is_brief(
    query: Callable[..., Outcome], solved: _Solved, dtype: np.dtype, arguments: Tree
) -> bool:
    # Any other query integrates a whole distribution for each drift.
    is_direct = query is log_density or not solved.model.shape()
    trials = common_shape([each for each in arguments if eqx.is_array(each)])
    size = math.prod(np.broadcast_shapes(solved.model.shape(), trials))
    return is_direct and max(size, 128) * solved.nodes * solved.resolution <= batching.BRIEF


@eager.jit(_is_brief)
def _answer(
    query: Callable[..., Outcome], solved: _Solved, dtype: np.dtype, arguments: Tree
) -> Outcome:
    solved, arguments = cast((solved, arguments), dtype)
    model = solved.model
    parameters = (model.drift, model.drift_sd, solved.geometry.batched(), solved.overlay)
    return guarded(query(solved._replace(model=harmless(model)), *arguments), model, parameters)


def guarded(outcome: Outcome, model: Parameters, parameters: Tree) -> Outcome:
    """Make what is inaccurate or invalid NaN, and return the worst strain with it."""
    result, strain = outcome
    result = _responses.marked(result, ~(strain <= 1) | ~is_valid(model), parameters)
    return Outcome(result, jnp.nan_to_num(strain, nan=jnp.inf).max(initial=0))


def refined(attempt: Callable[[int], Outcome], resolution: int) -> Any:
    """Try this resolution and, for concrete inputs, finer ones while any result fails."""
    while True:
        result, strain = attempt(resolution)
        final = resolution >= _HIGHEST_AUTOMATIC_RESOLUTION or not is_concrete((result, strain))
        if final or float(strain) <= 1:
            return result
        resolution = min(2 * resolution, _HIGHEST_AUTOMATIC_RESOLUTION)


def run(query: Callable[..., Outcome], model: Parameters, *arguments: Any) -> Any:
    """Answer a query. What stays inaccurate is NaN, as is what a traced parameter makes invalid."""
    if isinstance(model.boundary, PlainFunction):
        model = eqx.tree_at(lambda m: m.boundary, model, refreshed(model.boundary))
    dtype, geometry = common_dtype((model, arguments)), _Geometry.of(model)
    exact = isinstance(model.boundary, Boundary) and model.boundary.is_straight

    def attempt(resolution: int) -> Outcome:
        solutions = None if exact else _solve(geometry, dtype, is_zero(model.start), resolution)
        solved = _Solved(model, solutions, resolution, not is_zero(model.lapse))
        return _answer(query, solved, dtype, arguments)

    return refined(attempt, model.resolution)
