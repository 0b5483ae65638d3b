"""Standard errors from the curvature of the log-likelihood, and flags on the estimates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxattn._numerics.optimiser import Box
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.optima import Optima, Status
from jaxattn.models.parameters import POSITIVE

_STEP = 1e-6
# A variable's natural size is 1, and one whose standard error is over this is weakly identified.
_WEAK = 0.5


def are_positive(layout: Layout) -> np.ndarray:
    """Mark the fitted estimates of which only the ratio to the truth is of interest."""
    return np.array([layout.study.shown[label] == POSITIVE for label in layout.study.fitted], bool)


def active_limits(layout: Layout, optima: Optima) -> np.ndarray:
    """Mark the variables that ended on a limit."""
    lower, upper = layout.box
    return ((optima.x <= lower) | (optima.x >= upper)) & (lower < upper)


def _names(flags: dict[str, Any], shown: np.ndarray) -> list[str]:
    return [
        " ".join(name for name, rows in flags.items() if rows[group] and usable)
        for group, usable in enumerate(shown)
    ]


def at_limit(layout: Layout, optima: Optima) -> list[str]:
    """Name each group's parameters that ended on a limit."""
    on_limit = active_limits(layout, optima)
    flags = {name: on_limit[:, own].any(1) for name, own in layout.variables.items()}
    return _names(flags, optima.has_numbers)


def covariances(layout: Layout, optima: Optima) -> np.ndarray:
    """Return the variables' covariances in the converged fits, with those on a limit held."""
    (lower, upper), converged = layout.box, optima.status == Status.CONVERGED
    free = (
        (lower < optima.x)
        & (optima.x < upper)
        & converged[:, None]
        & ~layout.idle(np.arange(len(lower)), optima.x)
    )
    both = free[:, :, None] & free[:, None, :]
    return np.linalg.inv(np.where(both, optima.information, np.eye(layout.size))) * both


def slopes(
    function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, box: Box, wanted: np.ndarray
) -> np.ndarray:
    """Difference a function of each row of x within the box. The last axis is the variable's."""
    found = np.zeros((*function(x).shape, x.shape[1]))
    for i in np.flatnonzero(wanted.any(0)):
        above, below = x.copy(), x.copy()
        above[:, i] = np.minimum(x[:, i] + _STEP, box.upper[:, i])
        below[:, i] = np.maximum(x[:, i] - _STEP, box.lower[:, i])
        with np.errstate(all="ignore"):
            change = (function(above) - function(below)).T / (above - below)[:, i]
        found[..., i] = np.where(wanted[:, i], change, 0).T
    return found


class DeltaMethod(NamedTuple):
    """The fitted estimates to first order in the variables, as groups by `study.fitted`."""

    values: np.ndarray
    errors: np.ndarray
    slopes: np.ndarray
    covariance: np.ndarray  # of the variables


def delta_method(layout: Layout, optima: Optima) -> DeltaMethod:
    """Find the standard errors that the curvature implies, whether or not they hold.

    An estimate on a limit has none, and the others' are for that one held where it is.
    """
    covariance, groups = covariances(layout, optima), np.arange(len(optima.x))
    free = np.diagonal(covariance, axis1=1, axis2=2) != 0
    change = slopes(lambda x: layout.fitted_values(groups, x), optima.x, layout.box, free)
    values, on_limit = layout.fitted_values(groups, optima.x), active_limits(layout, optima)
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(((change @ covariance) * change).sum(-1))
    # A column that no free variable moves is fixed, or on a limit.
    errors = np.where(errors > 1e-7 * np.abs(values), errors, np.nan)
    for column, label in enumerate(layout.study.fitted):
        if len(own := layout.variables.get(label, ())):
            errors[on_limit[:, own].all(1), column] = np.nan
    return DeltaMethod(values, errors, change, covariance)


def weakly_identified(layout: Layout, optima: Optima, delta: DeltaMethod) -> list[str]:
    """Name each group's parameters that the data say little about."""
    spread = np.sqrt(np.abs(np.diagonal(delta.covariance, axis1=1, axis2=2)))
    # A network's weights and a smooth curve's far ends are held by the penalty, and are hidden.
    spread *= (layout.decay == 0) & ~layout.roughness.any(0)
    weak = {name: (spread[:, own] > _WEAK).any(1) for name, own in layout.variables.items()}
    for column in np.flatnonzero(are_positive(layout)):
        label = layout.study.fitted[column]
        weak[label] = weak.get(label, False) | (delta.errors > delta.values)[:, column]
    return _names(weak, optima.status == Status.CONVERGED)
