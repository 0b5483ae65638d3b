"""From parameter values to `ddm.DDM` objects."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import ddm
from jaxattn.ddm.model import SPREADS
from jaxattn.fitting import observation
from jaxattn.fitting.design import VALUES, Design
from jaxattn.fitting.family import Family, Values
from jaxattn.fitting.options import Options
from jaxattn.fitting.terms import without_dust

_PASSED_ON = ("noise", "start", "non_decision", "lapse", "lapse_max", "lapse_tail", *SPREADS)


def _gazing(values: Values, looks: Any, durations: Any) -> ddm.Piecewise:
    drift, bonus = (jnp.asarray(values.get(name, 0.0))[..., None] for name in ("drift", "gaze"))
    if "discount" not in values:
        switches = ddm.attentional(1.0, 1.0, 1.0, 0.0, looks, durations).switches
        return ddm.Piecewise(drift + bonus * looks, switches)
    upper, lower = (values[name] for name in VALUES)
    weighted = ddm.attentional(values["drift"], values["discount"], upper, lower, looks, durations)
    return ddm.Piecewise(weighted.drifts + bonus * looks, weighted.switches)


def assemble(values: Values, boundary: Any, gaze: Any, resolution: int = 1) -> ddm.DDM:
    """Put a model together. `gaze` is None, or has looks and durations on its last axis but one."""
    drift = values["drift"] if gaze is None else _gazing(values, gaze[..., 0, :], gaze[..., 1, :])
    drift = ddm.Leaky(drift, values["leak"]) if "leak" in values else drift
    rest = {name: values[name] for name in _PASSED_ON if name in values}
    return ddm.DDM(drift, boundary, resolution=resolution, **rest)


def on_trials(
    design: Design, options: Options, family: Family, estimates: Values, *, scalars: bool = False
) -> dict[str, Any]:
    """Return each parameter's value on each trial, given each group's estimates.

    With `scalars`, the trials are of one group, and what never varies is one number.
    """
    groups = int(design.group_of_trial[0]) if scalars else design.group_of_trial
    terms = {name: design.terms[name] for name in options.terms_of(family)}
    coefficients = {label for term in terms.values() for label in term.labels}
    values = {
        name: column[groups] for name, column in estimates.items() if name not in coefficients
    }
    for name, term in terms.items():
        if term.matrix is None:
            values[name] = estimates[name][groups]
            continue
        # A coefficient that a group cannot determine was held at 0.
        weights = [np.nan_to_num(estimates[label][groups]) for label in term.labels] or [1.0]
        values[name] = without_dust(sum(map(np.multiply, term.matrix.T, weights)))
    return values | design.covariates


def model(
    design: Design, options: Options, family: Family, estimates: Values, *, scalars: bool = False
) -> ddm.DDM:
    """Return the model of these trials."""
    values = on_trials(design, options, family, estimates, scalars=scalars)
    for name in ("start", "noise", "lapse"):
        # One number for all trials spares solves, and a known 0 spares whole terms.
        values[name] = (
            np.ravel(values[name])[0] if np.ptp(values[name]) == 0 and not scalars else values[name]
        )
    boundary, values["noise"] = family.build(values), family.noise(values)
    if own := options.drift:
        values["drift"] = own.build([values[label] for label in own.labels], values)
    return assemble(values, boundary, design.gaze)


def typical_drift(
    design: Design, options: Options, family: Family, estimates: Values
) -> np.ndarray:
    """Return a drift for each trial by which to sort them: with gaze, that of divided attention."""
    values = on_trials(design, options, family, estimates)
    if own := options.drift:
        numbers = [values[label] for label in own.labels]
        columns = [values[key] for key in own.keys]
        return np.asarray(
            own.on_arrays(numbers, np.full(len(design.group_of_trial), 0.5), 0.0, *columns)
        )
    if "discount" in values:
        upper, lower = (values[name] for name in VALUES)
        return values["drift"] * (1 + values["discount"]) / 2 * (upper - lower)
    return values["drift"]


def simulate(
    model: ddm.DDM, seed: int, shape: tuple[int, ...], horizon: float, attempt: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return times and choices. With no response before the horizon, they are inf and -1."""
    key = jax.random.fold_in(jax.random.key(seed), attempt) if attempt else jax.random.key(seed)
    paths = ddm.simulate_paths(key, model, shape, horizon=horizon)
    late = np.asarray(paths.rt) >= horizon
    return np.where(late, np.inf, paths.rt), np.where(late, -1, paths.choice)


def simulate_recorded(
    design: Design,
    options: Options,
    family: Family,
    estimates: Values,
    seed: int,
    repeats: int,
    horizon: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return repeats by trials of times and choices, as the study would have recorded them."""
    shape = (repeats, design.group_of_trial.size)
    draw = functools.partial(
        simulate, model(design, options, family, estimates), seed, shape, horizon
    )
    return observation.recorded(draw, design, options.go_no_go)
