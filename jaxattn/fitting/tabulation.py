"""The table of fits."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxattn.fitting import estimates, uncertainty
from jaxattn.fitting.families import Family
from jaxattn.fitting.optima import Optima, Status
from jaxattn.fitting.study import Study
from jaxattn.tables.table import listing

LEADING = ("boundary", "n_trials", "log_likelihood", "aic", "bic", "status")
TRAILING = (
    "lapse_max",
    "n_parameters",
    "at_limit",
    "weakly_identified",
    "numerical_error",
    "message",
)
_BOUNDARY_COLUMNS = ("height", "rate", "g", "h", "scale", "shape", "cost", "prior_sd", "monotone")
_SIMULATION_COLUMNS = ("log_likelihood_se", "estimate_shift")


def reserved_columns(parameters: Sequence[str]) -> set[str]:
    """Return the names that a column of groups cannot have."""
    fitted = {*_BOUNDARY_COLUMNS, *parameters}
    return {*LEADING, *TRAILING, *_SIMULATION_COLUMNS, *fitted, *(f"se_{name}" for name in fitted)}


def _capping_trial(study: Study, group: int) -> list[str]:
    """Name a stray fast response, which with no lapses holds the non-decision time below it."""
    if study.has_lapses or study.terms["non_decision"].fixed is not None:
        return []
    rows = study.members[group]
    rt = study.trials.rt[rows]
    if rt.min() > np.quantile(rt, 0.2) / 3:
        return []
    place = study.trials.table.place(np.arange(study.trials.rt.size) == rows[rt.argmin()])
    return [f"{place}: a response at {rt.min():g} s caps the non-decision time. Consider --lapse."]


def _messages(study: Study, optima: Optima) -> Iterator[str]:
    for group, status in enumerate(optima.status):
        parts = [Status(status).advice]
        lost = [
            term.labels[i]
            for term in study.terms.values()
            for i in np.flatnonzero(~term.estimable[group])
        ]
        if lost:
            parts.append(
                f"Left out, as this group's trials cannot determine them: {listing(lost)}."
            )
        choices = study.trials.choice[study.members[group]]
        if np.unique(choices[choices >= 0]).size == 1:
            parts.append("Every choice is the same, so the estimates rest on the times alone.")
        parts += _capping_trial(study, group)
        yield " ".join(parts).strip()


def _rows(study: Study, family: Family, optima: Optima) -> pd.DataFrame:
    numbers = {
        "log_likelihood": optima.log_likelihood,
        "aic": 2 * optima.parameter_counts - 2 * optima.log_likelihood,
        "bic": optima.parameter_counts * np.log(study.sizes) - 2 * optima.log_likelihood,
        **estimates.columns(study, family, optima.x),
    }
    errors, weak = uncertainty.standard_errors(study, family, optima)
    numbers |= {f"se_{name}": values for name, values in errors.items()}
    if study.options.by_paths:
        numbers |= zip(_SIMULATION_COLUMNS, (optima.standard_error, optima.shift), strict=True)
    return pd.DataFrame(
        {
            **study.trials.groups,
            "boundary": family.name,
            "n_trials": study.sizes,
            "status": [str(status) for status in optima.status],
            **{
                name: np.where(optima.has_numbers, values, np.nan)
                for name, values in numbers.items()
            },
            "lapse_max": study.lapse_max if study.has_lapses else np.nan,
            "n_parameters": optima.parameter_counts,
            "at_limit": uncertainty.at_limit(study, family, optima),
            "weakly_identified": weak,
            "numerical_error": optima.error,
            "message": list(_messages(study, optima)),
        }
    )


def tabulate(study: Study, optima: dict[str, Optima]) -> pd.DataFrame:
    """Return a row for each group and boundary."""
    families = study.options.families
    table = pd.concat([_rows(study, family, optima[family.name]) for family in families])
    if "monotone" in table:
        table["monotone"] = table["monotone"].astype("boolean")
    terms = [label for term in study.terms.values() for label in term.labels]
    shapes, simulated = (
        [name for name in names if name in table]
        for names in (_BOUNDARY_COLUMNS, _SIMULATION_COLUMNS)
    )
    columns = [
        *study.trials.groups,
        *LEADING,
        *shapes,
        *terms,
        *(f"se_{name}" for name in (*shapes, *terms) if f"se_{name}" in table),
        *TRAILING[:-1],
        *simulated,
        TRAILING[-1],
    ]
    return table.sort_index(kind="stable").reset_index(drop=True)[columns]
