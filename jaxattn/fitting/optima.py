"""Where each fit ended, and how."""

import enum
from dataclasses import dataclass

import numpy as np

from jaxattn._numerics.optimiser import Box


class Status(enum.StrEnum):
    """How a fit ended. Only the first two come with numbers."""

    CONVERGED = "converged"
    NOT_IDENTIFIED = "not_identified"
    NOT_CONVERGED = "not_converged"
    INACCURATE = "inaccurate"
    DEGENERATE = "degenerate"
    TOO_FEW_TRIALS = "too_few_trials"

    @property
    def advice(self) -> str:
        """What it means, and what to do."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "",
    Status.NOT_IDENTIFIED: "Other estimates fit as well. Fix a parameter, or simplify the model.",
    Status.NOT_CONVERGED: "No maximum was confirmed. Try more --starts, or fix a parameter.",
    Status.INACCURATE: "The likelihood is too inaccurate. Fix a parameter, or change --boundary.",
    Status.DEGENERATE: "The likelihood spikes on a few trials. Fix --non-decision, or add trials.",
    Status.TOO_FEW_TRIALS: "There are too few trials for the parameters. Pool groups, or fix some.",
}


@dataclass
class Optima:
    """One boundary's fits, with a row for each group."""

    x: np.ndarray
    log_likelihood: np.ndarray
    error: np.ndarray
    standard_error: np.ndarray  # of a simulated log-likelihood
    shift: np.ndarray  # of simulated estimates under finer paths, in standard errors
    status: np.ndarray
    box: Box
    information: np.ndarray  # minus the Hessian of the log-likelihood

    @property
    def has_numbers(self) -> np.ndarray:
        return (self.status == Status.CONVERGED) | (self.status == Status.NOT_IDENTIFIED)

    @property
    def parameter_counts(self) -> np.ndarray:
        return (self.box.lower < self.box.upper).sum(1)
