"""Where each fit ended, and how."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxattn.models.timing import INSTANT_DECISIONS


class Status(enum.StrEnum):
    """How a fit ended. Only the first two come with numbers."""

    CONVERGED = "converged"
    NOT_IDENTIFIED = "not_identified"
    NOT_CONVERGED = "not_converged"
    INACCURATE = "inaccurate"
    DEGENERATE = "degenerate"
    TOO_FEW_TRIALS = "too_few_trials"
    PARTNER_FAILED = "partner_failed"

    @property
    def advice(self) -> str:
        """What it means, and what to do."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "",
    Status.NOT_IDENTIFIED: "Other estimates fit as well. Fix a parameter, or simplify the model.",
    Status.NOT_CONVERGED: "No maximum was confirmed. Fix a parameter, or simplify the model.",
    Status.INACCURATE: "The likelihood is too inaccurate. Fix a parameter, or change the model.",
    Status.DEGENERATE: INSTANT_DECISIONS,
    Status.TOO_FEW_TRIALS: "There are too few trials for the parameters. Pool groups, or fix some.",
    Status.PARTNER_FAILED: "A group with which it shares parameters failed. Leave that one out.",
}


def has_numbers(status: np.ndarray) -> np.ndarray:
    """Mark the statuses that come with estimates."""
    return (status == Status.CONVERGED) | (status == Status.NOT_IDENTIFIED)


@dataclass
class Optima:
    """One model's fits, with a row for each group."""

    x: np.ndarray
    status: np.ndarray
    # Minus the Hessian of the penalised log-likelihood, with what other groups say of the shared.
    information: np.ndarray
    log_likelihood: np.ndarray
    error: np.ndarray
    standard_error: np.ndarray  # of a simulated log-likelihood
    shift: np.ndarray  # of simulated estimates under finer paths, in standard errors
    smoothness: np.ndarray
    resolution: np.ndarray
    absorbed: np.ndarray  # the degrees of freedom that the penalty takes away

    @classmethod
    def blank(cls, groups: int, variables: int) -> "Optima":
        optima = cls(
            np.zeros((groups, variables)),
            np.full(groups, Status.TOO_FEW_TRIALS, object),
            np.zeros((groups, variables, variables)),
            *np.full((7, groups), np.nan),
        )
        optima.absorbed[:] = 0
        return optima

    @property
    def has_numbers(self) -> np.ndarray:
        return has_numbers(self.status)


@dataclass(frozen=True)
class Estimates:
    """One model's fits as they are kept, with an element for each group."""

    status: np.ndarray
    values: dict[str, np.ndarray]  # all that a model needs, in the reported units

    @property
    def has_numbers(self) -> np.ndarray:
        return has_numbers(self.status)


class Rivals(NamedTuple):
    """Lesser maxima that are likely enough to lie within their groups' intervals."""

    groups: np.ndarray
    x: np.ndarray
