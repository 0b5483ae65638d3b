"""The likelihood of what an experiment records, when that is less than every response.

With f the density of a response and F its distribution, lapses included, a trial adds the log of

    f(t)                      for a response,
    1 - F(T)                  for a time-out at the deadline T (censoring),
    1 - F_upper(T)            for no response in a go/no-go task (Gomez, Ratcliff and Perea 2007),

less, if times were kept only within a range, the log of the chance of being kept (truncation).
Trials with the same parameters and range are one condition, for which those chances are found once.

A fit checks its result again at twice the resolution. So here a range of non-decision times has
half the usual nodes. And a density may be some way past its tolerance before it is NaN, which a
search would meet as a wall.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _evaluation, _windows
from jaxattn.ddm._evaluation import Outcome
from jaxattn.ddm._responses import Overlay
from jaxattn.ddm._spreads import Tilt
from jaxattn.ddm.model import DDM

_LENIENCY = 10.0
_LEAST_UNDECIDED = 1e-5  # less may be the solver's own error


class Recording(NamedTuple):
    """What kind of record an experiment keeps. A kernel is compiled for one."""

    censored: bool = False
    go_no_go: bool = False
    drops_fast: bool = False
    drops_slow: bool = False
    may_not_end: bool = False  # the boundary may grow, so that some trials never end

    @property
    def truncated(self) -> bool:
        return self.drops_fast or self.drops_slow


class Conditions(NamedTuple):
    """The conditions of trials that share a boundary, a start and a noise level."""

    model: Any  # with an element for each condition
    of_trial: Array
    deadline: Array
    rt_min: Array
    rt_max: Array  # inf if time-outs are kept


def _term(
    recording: Recording, conditions: Conditions, silent: Array, no_response: Array, inside: Array
) -> Array:
    """Return what each trial adds besides its density, given those chances by condition."""
    term = jnp.zeros(silent.shape)
    if recording.censored:
        term += jnp.log(jnp.where(silent, no_response[conditions.of_trial], 1))
    if not recording.truncated:
        return term
    if recording.censored:
        inside += no_response * (recording.go_no_go | (conditions.rt_max > conditions.deadline))
    return term - jnp.log(inside[conditions.of_trial])


def _responses(solved: Any, rt: Array, choice: Array) -> Outcome:
    value, strain = _evaluation.log_density(solved, rt, choice, coarse=True)
    return Outcome(value, strain / _LENIENCY)


def log_prob(model: DDM, rt: Array, choice: Array) -> Array:
    """Return the log densities of responses that were all recorded."""
    if callable(model.drift):
        return model.log_prob(rt, choice)
    return _evaluation.run(_responses, model, *model.responses(rt, choice))


def _steady(
    solved: Any,
    recording: Recording,
    rt: Array,
    choice: Array,
    silent: Array,
    conditions: Conditions,
) -> Outcome:
    """Query the densities and the chances from one solve. `conditions.model` is their parts."""
    deadline = conditions.deadline
    windows: dict[str, tuple[Any, Any]] = {}
    if recording.truncated:
        windows["kept"] = conditions.rt_min, jnp.minimum(conditions.rt_max, deadline)
    if recording.censored:
        windows["late"] = deadline, jnp.inf
        if recording.go_no_go or recording.may_not_end:
            windows["early"] = 0.0, deadline
    opens, closes = (
        jnp.stack(jnp.broadcast_arrays(conditions.rt_min, conditions.rt_max, *ends)[2:])
        for ends in zip(*windows.values(), strict=True)
    )
    drift, overlay = conditions.model
    found = _windows.chances(solved.only_passage(), drift, overlay, opens, closes)

    def term(chances: Array) -> Array:
        by_window = dict(zip(windows, chances.swapaxes(0, 1), strict=True))
        late, early, kept = (by_window.get(n, 0 * chances[:, 0]) for n in ("late", "early", "kept"))
        no_response = late.sum(0) + early[0] * recording.go_no_go
        if recording.may_not_end:
            undecided = 1 - (early + late).sum(0)
            no_response += jnp.where(undecided > _LEAST_UNDECIDED, undecided, 0)
        inside = kept[1] if recording.go_no_go else kept.sum(0)
        return _term(recording, conditions, silent, no_response, inside)

    value = term(found.value)
    error = jnp.abs(term(found.value + found.error) - value)
    strain = jnp.nan_to_num(error) / _evaluation.tolerance(rt.dtype, jnp.abs(value))
    density = _responses(solved, rt, choice)
    answered = ~jnp.isnan(rt)
    return Outcome(
        value + jnp.where(answered, density.result, 0),
        jnp.nan_to_num(strain) / _LENIENCY + jnp.where(answered, density.strain, 0),
    )


def _varying_term(recording: Recording, conditions: Conditions, silent: Array) -> Array:
    assert not recording.go_no_go, "a varying drift has no distribution by choice"
    ends = {"deadline": conditions.deadline} if recording.censored else {}
    if recording.drops_fast:
        ends["rt_min"] = conditions.rt_min
    if recording.drops_slow:
        ends["rt_max"] = jnp.where(conditions.rt_max < jnp.inf, conditions.rt_max, 0)
    times = jnp.stack(jnp.broadcast_arrays(conditions.rt_min, *ends.values())[1:])
    survival = dict(zip(ends, conditions.model.survival(times), strict=True))
    no_response = survival.get("deadline", jnp.zeros(()))
    too_slow = jnp.where(conditions.rt_max < jnp.inf, survival.get("rt_max", 0), no_response)
    return _term(recording, conditions, silent, no_response, survival.get("rt_min", 1) - too_slow)


def log_likelihood(
    model: DDM,
    rt: Array,
    choice: Array,
    recording: Recording,
    conditions: Conditions,
    densities: Estimate | None = None,
) -> Estimate:
    """Return each trial's log-likelihood. No response is a negative choice.

    `densities` are the responses' simulated log densities, to use in place of the solver's. Their
    standard errors are passed on.
    """
    silent = choice < 0
    own = jnp.where(silent | (densities is not None), jnp.nan, rt), jnp.maximum(choice, 0)
    if callable(model.drift):
        value = _varying_term(recording, conditions, silent)
        if densities is None:
            value += jnp.where(jnp.isnan(own[0]), 0, model.log_prob(*own))
    else:
        each = conditions.model
        drift_sd = None if each.drift_sd is None else each.drift_sd / each.noise
        parts = Tilt(each.drift / each.noise, drift_sd), Overlay.of(each)
        arguments = recording, *model.responses(*own), silent, conditions._replace(model=parts)
        value = _evaluation.run(_steady, model, *arguments)
    if densities is None:
        return Estimate(value, jnp.zeros_like(value))
    simulated, error = (jnp.where(silent, 0, each) for each in densities)
    return Estimate(value + simulated, error)
