"""Running a query on a DDM with one solve for each of its conditions."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics import batching, eager
from jaxattn._numerics.arrays import Tree, cast, chunked_map, common_dtype
from jaxattn._numerics.checks import is_concrete, shield
from jaxattn._numerics.lapses import Overlay
from jaxattn.ddm import _parts
from jaxattn.ddm._evaluation import Outcome, guarded, harmless_overlay, refined
from jaxattn.ddm._forward import conditions, responses, table
from jaxattn.ddm._forward.dynamics import Dynamics
from jaxattn.ddm._parameters import VARIABILITIES, Parameters
from jaxattn.ddm._process import is_valid, with_fresh_functions

# A condition's solve costs about as much as marching this many trials.
_COST_IN_TRIALS = 32
_DELAY_NODES = 24
_TOLERANCES = {8: (5e-4, 1e-4), 4: (2e-3, 1e-3)}  # by the bytes of a number


def _conditions(model: Parameters) -> tuple[Tree, np.ndarray]:
    """Return each condition's parameters on a first axis, and each trial's condition.

    Traced parameters can be told to be shared only by their shapes.
    """
    by_trial = _parts.split(Dynamics.of(model))[0]
    shape = _parts.trial_shape(by_trial)
    count, flat = math.prod(shape), _parts.flattened(by_trial, shape)
    if not is_concrete(flat) or count < 2:
        return flat, np.arange(count).reshape(shape)
    flat = jax.tree.map(np.asarray, flat)
    rows = np.column_stack([leaf.reshape(count, -1) for leaf in jax.tree.leaves(flat)])
    _, firsts, condition = np.unique(rows, True, True, axis=0)
    return jax.tree.map(lambda leaf: leaf[firsts], flat), condition.reshape(shape)


def is_needed(model: Parameters) -> bool:
    """Say whether a model has a feature that neither `_steady` nor `_varying` can solve."""
    varies = any(getattr(model, name) is not None for name in VARIABILITIES[:2])
    return bool(model.unusual) or (callable(model.drift) and varies)


def is_cheaper(model: Parameters, *arrays: Array) -> bool:
    """Say whether a varying drift's trials share so few conditions that marching would be slower.

    Marching is also the better method at switches. And under a trace a user's drift is marched,
    since a shared solve that failed on it could not be followed by a second attempt.
    """
    if _parts.switches(model.drift):
        return False
    if _parts.is_users(model.drift) and not (is_concrete((model, arrays)) and eager.is_eager()):
        return False
    trials = math.prod(np.broadcast_shapes(model.shape(), *map(np.shape, arrays)))
    trials *= 1 if model.non_decision_range is None else _DELAY_NODES
    count = _conditions(model)[1].max(initial=0) + 1
    return trials > _COST_IN_TRIALS * count or (_parts.is_conflict(model.drift) and count <= 8)


def overlay(model: Any) -> Overlay:
    """Return a model's overlay, less the time that `Table.blurred` has added to its tables."""
    own = Overlay.of(model)
    if model.non_decision_sd is None:
        return own
    sd = jnp.maximum(model.non_decision_sd, conditions.LEAST_BLUR)
    return own._replace(non_decision=own.non_decision - table.BLUR_REACH * sd)


def _read(solution: table.Table, _: tuple[()]) -> tuple[table.Passage, None]:
    return table.Passage(solution, _DELAY_NODES), None


@eager.jit()
def _solve(shared: Tree, each: Tree, valid: Array, dtype: np.dtype, resolution: int) -> table.Table:
    shared, each = cast((shared, each), dtype)

    def one(own: Tree, valid: Array) -> table.Table:
        dynamics = shield(eqx.combine(own, shared), ~valid)
        return conditions.solve_and_check(dynamics, resolution + 1)

    return chunked_map(one, (each, valid), batching.at_once(batching.SOLVE, 8 * resolution))


@eager.jit(lambda result, strain, model: strain.size <= batching.BRIEF)
def _judged(result: Tree, strain: Array, model: Parameters) -> Outcome:
    valid = is_valid(model)
    causes = model.start, model.noise, model.non_decision, model.lapse
    return guarded(Outcome(result, jnp.where(valid, strain, 0)), model, causes)


@eager.jit()
def _valid(model: Parameters, condition: ArrayLike, count: int) -> Array:
    """Say which conditions have a valid trial."""
    valid, condition = jnp.broadcast_arrays(is_valid(model), condition)
    return jnp.zeros(count, bool).at[condition.ravel()].max(valid.ravel())


def run(query: responses.Query, model: Parameters, *arrays: Array) -> Any:
    """Answer a query, as `_evaluation.run` does for a steady drift."""
    model, dtype = with_fresh_functions(model), common_dtype((model, arrays))
    each, condition = _conditions(model)
    shared = _parts.split(Dynamics.of(model))[1]
    valid = _valid(model, condition, len(jax.tree.leaves(each)[0]))

    def attempt(resolution: int) -> Outcome:
        tables = _solve(shared, each, valid, dtype, resolution)
        timing, tolerance = harmless_overlay(overlay(model)), _TOLERANCES[dtype.itemsize]
        solved = responses.Shared(tables, jnp.asarray(condition), (), timing, _read, tolerance)
        return _judged(*solved.ask(query, *map(jnp.asarray, arrays)), model)

    return refined(attempt, model.resolution)
