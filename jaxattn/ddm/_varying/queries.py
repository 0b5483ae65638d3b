"""Running a query on a model whose drift varies within a trial. Each trial has its own solve."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics import batching, eager
from jaxattn._numerics.arrays import Tree, cast, common_dtype, frozen, in_chunks
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.lapses import Overlay, with_lapses
from jaxattn.ddm import _parts, _responses
from jaxattn.ddm._evaluation import Outcome, guarded, harmless, refined, tolerance
from jaxattn.ddm._parameters import Parameters
from jaxattn.ddm._process import Process, with_fresh_functions
from jaxattn.ddm._steady import variability
from jaxattn.ddm._varying import marching
from jaxattn.ddm._varying.course import Trials

_DELAY_NODES = 8


def _strain(error: Array, value: Array) -> Array:
    """Return the error of a log in units of the stated accuracy."""
    allowance = 5 if error.dtype == jnp.float64 else 1
    return frozen(error / (allowance * tolerance(error.dtype, jnp.abs(jnp.nan_to_num(value)))))


def _decisions(process: Process, t: Array, side: Array, hits: bool, resolution: int) -> Estimate:
    """Return the log density of a decision at each t, or if not `hits`, of none by then."""
    shape = jnp.broadcast_shapes(t.shape, side.shape, _parts.trial_shape(process))
    work = batching.SHORT_MARCH if marching.has_exact_steps(process) else batching.MARCH
    count, most = math.prod(shape), batching.at_once(work, resolution)
    if not count:
        return Estimate(*jnp.zeros((2, *shape), t.dtype))
    chunks = -(-count // most)
    size = -(-count // chunks)

    def solve(some: Tree) -> Estimate:
        parameters, t, side = some
        own = process.with_trials(parameters)
        t, early, late = own.possible_times(t)
        value, error = marching.solve(Trials(own, side, t), early | late, hits, resolution)
        value = jnp.where(late | (early & hits), -jnp.inf, jnp.where(early, 0, value))
        return Estimate(value, jnp.where(early | late, 0, error))

    flat = _parts.flattened((process.by_trial(), t, side), shape)
    split = functools.partial(in_chunks, size=size)
    found = solve(flat) if chunks == 1 else lax.map(solve, jax.tree.map(split, flat))
    return jax.tree.map(lambda leaf: leaf.ravel()[:count].reshape(shape), found)


def _delays(
    model: Parameters, process: Process, t: Array, resolution: int
) -> tuple[Array, Array, int]:
    """Return the decision times in each trial's range, their shares, and the size of a rule."""
    shape, switches = model.shape(t=t), _parts.switches(process.drift)
    t, width = (
        jnp.broadcast_to(each, shape) for each in (t, jnp.asarray(model.non_decision_range))
    )
    cusps = jnp.concatenate(
        [
            jnp.zeros((*shape, 0), t.dtype),
            *(jnp.broadcast_to(s, (*shape, s.shape[-1])) for s in switches),
        ],
        -1,
    )
    latest = jnp.clip(t + width / 2, 1e-9, 1e9)
    height = jnp.minimum(
        process.height(0 * t), jnp.maximum(process.height(latest), jnp.sqrt(latest))
    )
    gap, count = (
        height - jnp.abs(process.origin),
        _DELAY_NODES * resolution * (1 if switches else 2),
    )
    return *variability.delays_between(
        jnp.minimum(t, 1e13), width, frozen(44 / gap**2), cusps, count
    ), count


def log_density(
    model: Parameters, resolution: int, rt: Array, choice: Array
) -> tuple[Outcome, Array]:
    """Query the log density, and say which trials are missing."""
    missing = _responses.is_missing(rt, choice) | ~_parts.is_valid(model.drift)
    rt = jnp.where(missing, -1, rt)
    side = jnp.where(choice == 1, 1, -1).astype(rt.dtype)
    process, t = Process.of(model).without(missing), rt - model.non_decision
    if model.non_decision_range is None:
        decided = _decisions(process, t, side, True, resolution)
    else:
        times, shares, count = _delays(model, process, t, resolution)
        decided = variability.average(
            shares, _decisions(process, times, side, True, resolution), count
        )
    overlay = Overlay.of(model)
    value, error = with_lapses(decided, overlay, rt)
    return Outcome(value, _strain(error, value)), missing


def survival(model: Parameters, resolution: int, rt: Array) -> tuple[Outcome, Array]:
    """Query the probability of no response, and say which trials are missing."""
    missing = jnp.isnan(rt) | ~_parts.is_valid(model.drift)
    rt = jnp.where(missing, -1, rt)
    process, t = Process.of(model).without(missing), rt - model.non_decision
    if (width := model.non_decision_range) is None:
        value, error = _decisions(process, t, jnp.ones((), rt.dtype), False, resolution)
    else:
        t = jnp.broadcast_to(t, model.shape(t=t))
        nodes, shares = (
            variability.by_node(part, t) for part in variability.rule(_DELAY_NODES * resolution)
        )
        each = _decisions(process, t + width * nodes, jnp.ones((), rt.dtype), False, resolution)
        value, error = variability.average(jnp.asarray(shares), each, len(nodes))
    value -= lax.stop_gradient(jnp.maximum(value, 0))
    waiting = (1 - model.lapse) * jnp.exp(value)
    total = waiting + model.lapse * Overlay.of(model).lapse_times.around(rt)[1]
    error *= jnp.where(waiting > 0, waiting / total, 0)
    return Outcome(total, _strain(error, jnp.log(total))), missing


@eager.jit()
def _answer(
    query: Callable[..., Any], model: Parameters, resolution: int, dtype: np.dtype, arguments: Tree
) -> Outcome:
    model, arguments = cast((model, arguments), dtype)
    (result, strain), missing = query(harmless(model), resolution, *arguments)
    outcome = Outcome(jnp.where(missing, jnp.nan, result), jnp.where(missing, 0, strain))
    return guarded(outcome, model, (model.start, model.noise, model.non_decision, model.lapse))


def run(query: Callable[..., Any], model: Parameters, *arguments: Any) -> Array:
    """Answer a query, as `_evaluation.run` does for a steady drift."""
    model, dtype = with_fresh_functions(model), common_dtype((model, arguments))
    return refined(
        lambda fineness: _answer(query, model, fineness, dtype, arguments), model.resolution
    )
