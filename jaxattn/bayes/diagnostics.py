"""Whether a run can be trusted."""

from typing import Any, NamedTuple

import arviz
import numpy as np
import pandas as pd
import xarray as xr

from jaxattn.tables.table import counted

HIGHEST_R_HAT, LEAST_EFFECTIVE_DRAWS = 1.01, 400
# An error of this size in the log-likelihood changes the posterior density by 5%.
MOST_NUMERICAL_ERROR = 0.05


class Diagnostics(NamedTuple):
    """The worst figures over all the parameters."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    restarts: int  # with a shorter step, each after a divergence
    numerical_error: float  # the largest change in log-likelihood at twice the resolution

    @property
    def mixed(self) -> bool:
        enough = min(self.ess_bulk, self.ess_tail) >= LEAST_EFFECTIVE_DRAWS
        return self.r_hat < HIGHEST_R_HAT and enough

    def problems(self) -> dict[str, str]:
        """Return what is wrong and its remedy, by status, with the gravest first."""
        found = {}
        if not self.numerical_error <= MOST_NUMERICAL_ERROR:
            found["inaccurate"] = (
                f"A finer solve changes the log-likelihood by {self.numerical_error:.2g}, and "
                f"{MOST_NUMERICAL_ERROR} is the most allowed. Raise `resolution`."
            )
        if self.divergences:
            found["divergent"] = (
                f"{counted(self.divergences, 'transition')} diverged, so part of the posterior "
                "may be missing. Raise `target_accept`, tighten the priors, or simplify the model."
            )
        if not self.mixed:
            found["not_converged"] = (
                f"R-hat must be under {HIGHEST_R_HAT}, with {LEAST_EFFECTIVE_DRAWS} effective "
                "draws of each parameter. Raise `draws` and `warmup`, or simplify the model."
            )
        return found


def by_parameter(posterior: xr.Dataset) -> pd.DataFrame:
    """Return R-hat and the effective sample sizes, with a row for each element of each variable."""

    def flat(found: Any) -> np.ndarray:
        return np.concatenate([found[name].to_numpy().ravel() for name in posterior])

    # A chain that never moves has no variance to divide by. Its NaN fails every check.
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "ess_bulk": flat(arviz.ess(posterior, method="bulk")),
            "ess_tail": flat(arviz.ess(posterior, method="tail", prob=(0.05, 0.95))),
            "r_hat": flat(arviz.rhat(posterior)),
        }
    return pd.DataFrame(columns)


def worst(table: pd.DataFrame, diverging: np.ndarray, restarts: int) -> Diagnostics:
    """Sum up a table from `by_parameter`. The numerical error is left unknown."""
    ess_bulk, ess_tail = table[["ess_bulk", "ess_tail"]].min(skipna=False).fillna(0)
    r_hat = float(table["r_hat"].max(skipna=False))
    return Diagnostics(r_hat, ess_bulk, ess_tail, int(diverging.sum()), restarts, np.nan)
