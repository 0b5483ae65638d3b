"""From the optimiser's variables to the estimates that are reported, and to models."""

from typing import Any

import numpy as np

from jaxattn import ddm, stopping
from jaxattn.fitting import optimal
from jaxattn.fitting.families import Family
from jaxattn.fitting.study import Study

_IN_EVIDENCE_UNITS = ("drift", "start", "noise", "drift_sd", "start_range")


def unit_of_value(study: Study) -> int | None:
    """Return which of the drift's coefficients is 1 in an optimal fit, if any is."""
    drift = study.terms["drift"]
    return optimal.unit_term(drift.labels) if drift.fixed is None else None


def _reported_unit(study: Study, family: Family, x: np.ndarray) -> np.ndarray:
    """Return the size of a reported unit of evidence in fitted ones, for each group."""
    term = unit_of_value(study) if family.name == "optimal" else None
    if term is None:
        return np.ones(len(x))
    slope = np.abs(study.coefficients("drift", np.arange(len(x)), x)[:, term])
    return np.where(slope > 0, slope, np.nan)


def columns(study: Study, family: Family, x: np.ndarray) -> dict[str, np.ndarray]:
    """Return every parameter, fitted or fixed, given a row of x for each group."""
    groups, unit = np.arange(len(x)), _reported_unit(study, family, x)
    found: dict[str, np.ndarray] = {}
    for name, term in study.terms.items():
        values = np.full((len(x), 1), term.fixed)
        if term.fixed is None:
            values = np.where(term.estimable, study.coefficients(name, groups, x), np.nan)
        values = values.T / (unit if name in _IN_EVIDENCE_UNITS else 1)
        found |= dict(zip(term.labels, values, strict=True))
    shape = family.parameters(x.T, study.units, np)
    if family.name == "optimal":
        return found | optimal.Problem.of(shape[0] / unit, *shape[1:])._asdict()
    return found | dict(zip(family.names, shape, strict=True))


def _model(values: dict[str, Any], boundary: Any, lapse_max: Any) -> ddm.DDM:
    drift, leak = values.pop("drift"), values.pop("leak", None)
    drift = drift if leak is None else ddm.Leaky(drift, leak)
    return ddm.DDM(drift, boundary, lapse_max=lapse_max, **values)


def group_model(study: Study, family: Family, x: np.ndarray, group: int) -> ddm.DDM:
    """Return one group's model, in the reported units."""
    unit, values = float(_reported_unit(study, family, x)[group]), {}
    for name, term in study.terms.items():
        own = study.on_trials(name, x, study.members[group])
        own = own / (unit if name in _IN_EVIDENCE_UNITS else 1)
        values[name] = float(own[0]) if term.matrix is None else own
    found: dict[str, Any] = {
        name: float(column[group]) for name, column in columns(study, family, x).items()
    }
    shape = [found[name] for name in family.names]
    if family.name != "optimal":
        boundary = family.boundary(*shape)
    elif found["cost"] > 0:
        boundary = stopping.UncertainDifference(found["cost"], found["prior_sd"], found["noise"])
    else:
        boundary = ddm.Constant(family.parameters(x.T, study.units, np)[0][group] / unit)
    return _model(values, boundary, float(study.lapse_max[group]))


def trial_model(study: Study, family: Family, x: np.ndarray, rows: np.ndarray) -> ddm.DDM:
    """Return a model whose parameters all have a value for each of these trials."""
    groups = study.trials.group_of_trial[rows]
    boundary = family.boundary(*family.parameters(x[groups].T, study.units_of(groups), np))
    values = {name: study.on_trials(name, x, rows) for name in study.terms}
    return _model(values, boundary, study.lapse_max[groups])
