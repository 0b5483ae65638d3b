"""Standard errors from the curvature of the log-likelihood, and flags on the estimates."""

from typing import Any

import numpy as np

from jaxattn.fitting import estimates
from jaxattn.fitting.families import Family
from jaxattn.fitting.optima import Optima, Status
from jaxattn.fitting.study import Study

_STEP = 1e-6
# A variable's natural size is 1, so a standard error of this leaves even its rough size open.
_WEAK = 0.5
_SCALES = ("height", "scale", "shape", "cost", "prior_sd", "noise")


def _variables(study: Study, family: Family) -> dict[str, slice]:
    """Return the variables that each parameter rests on most."""
    return {name: slice(i, i + 1) for i, name in enumerate(family.names)} | study.slices


def _pressed(optima: Optima) -> np.ndarray:
    lower, upper = optima.box
    return ((optima.x <= lower) | (optima.x >= upper)) & (lower < upper)


def _names(flags: dict[str, Any], shown: np.ndarray) -> list[str]:
    return [
        " ".join(name for name, rows in flags.items() if rows[group] and usable)
        for group, usable in enumerate(shown)
    ]


def at_limit(study: Study, family: Family, optima: Optima) -> list[str]:
    """Name each group's parameters that ended on a limit."""
    pressed = _pressed(optima)
    flags = {name: pressed[:, part].any(1) for name, part in _variables(study, family).items()}
    return _names(flags, optima.has_numbers)


def standard_errors(
    study: Study, family: Family, optima: Optima
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the standard error of each fitted column, and each group's weak parameters.

    An estimate on a limit has none, and the others' are for that one held where it is.
    """
    converged, (lower, upper) = optima.status == Status.CONVERGED, optima.box
    free = (lower < optima.x) & (optima.x < upper) & converged[:, None] & ~family.idle(optima.x)
    both, identity = free[:, :, None] & free[:, None, :], np.eye(optima.x.shape[1])
    covariance = np.linalg.inv(np.where(both, optima.information, identity)) * both

    values = estimates.columns(study, family, optima.x)
    fitted = [*family.names, *(["noise"] if family.name == "optimal" else [])]
    fitted += [
        label for term in study.terms.values() if term.fixed is None for label in term.labels
    ]
    slopes = np.zeros((len(fitted), *optima.x.shape))
    with np.errstate(all="ignore"):
        for i, unit in enumerate(identity):
            step = np.minimum(_STEP, np.minimum(optima.x - lower, upper - optima.x)[:, i] / 2)
            step = np.where(free[:, i], step, 0)
            above, below = (
                estimates.columns(study, family, optima.x + sign * step[:, None] * unit)
                for sign in (1, -1)
            )
            slopes[..., i] = [
                np.where(free[:, i], (above[n] - below[n]) / (2 * step), 0) for n in fitted
            ]
        errors = np.sqrt(np.einsum("npi,pij,npj->np", slopes, covariance, slopes))
        # A column that no free variable moves is fixed, or on a limit.
        sizes = np.abs([values[name] for name in fitted])
        found = dict(zip(fitted, np.where(errors > 1e-7 * sizes, errors, np.nan), strict=True))
    for i, name in enumerate(family.names):
        found[name][_pressed(optima)[:, i]] = np.nan

    spread = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2)))
    weak = {
        name: (spread[:, part] > _WEAK).any(1) for name, part in _variables(study, family).items()
    }
    for name in set(_SCALES) & set(found):
        weak[name] = weak[name] | (found[name] > values[name])
    return found, _names(weak, converged)
