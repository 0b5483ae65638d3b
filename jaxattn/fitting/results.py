"""Fitted models, as a table and as `ddm.DDM` objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn import ddm
from jaxattn.fitting import estimates, uncertainty
from jaxattn.fitting.families import Family
from jaxattn.fitting.options import FREE
from jaxattn.fitting.predictions import Predictions
from jaxattn.fitting.search import Optima, Status
from jaxattn.fitting.study import Study
from jaxattn.tables.table import counted, listing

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


@dataclass(frozen=True, repr=False)
class Fits:
    """The result of `jaxattn.fit`.

    Attributes:
        table: A row for each group and boundary, as in fits.csv.
    """

    table: pd.DataFrame
    study: Study
    optima: dict[str, Optima]
    predictions: dict[str, Predictions]

    def description(self) -> list[str]:
        """Say what was fitted to what, with every default in force and every row left out."""
        study, trials = self.study, self.study.trials
        groups = f" in {counted(len(trials.groups), 'group')} by {listing(trials.groups)}"
        groups = groups if trials.groups.columns.size else ""
        settings = [
            f"{name.replace('_', '-')} "
            + (
                f"= {value:g}"
                if not isinstance(value, str)
                else FREE
                if value == FREE
                else f"~ {value}"
            )
            for name, value in study.options.settings.items()
        ]
        latest = study.options.lapse_max
        lapses = f"{latest:g} s" if latest else "the group's slowest response"
        return [
            f"Data: {counted(trials.rt.size, 'trial')}{groups}; "
            f"median response time {np.median(trials.rt):.3g} s.",
            *trials.table.notes,
            *trials.notes,
            f"Choices: {trials.upper} is the upper boundary, {trials.lower} the lower (--upper).",
            f"Model: {'; '.join(settings)}.",
            *(
                [f"Lapses are guesses at a time uniform from 0 to {lapses}."]
                if study.has_lapses
                else []
            ),
            *self._optimal_lines(),
            *(
                [f"The likelihood is simulated, with seed {study.options.seed}."]
                if study.options.by_paths
                else []
            ),
        ]

    def _optimal_lines(self) -> list[str]:
        if "optimal" not in self.optima:
            return []
        unit, monotone = estimates.unit_of_value(self.study), self.table["monotone"].dropna()
        units = (
            "the drift's units"
            if unit is None
            else f"units that make {self.study.terms['drift'].labels[unit]} 1 in size"
        )
        return [
            f"Optimal boundary: cost, prior_sd and noise are in {units}, and noise is that of each "
            f"option's signal. It is monotone in {monotone.sum()} "
            f"of {counted(len(monotone), 'fit')}."
        ]

    def comparison(self) -> pd.DataFrame:
        """Compare the boundaries over the groups in which all of them converged.

        The `best_by` columns count the groups in which a boundary beats the others.
        """
        names = list(self.optima)
        wide = {
            column: self.table[column].to_numpy().reshape(-1, len(names))
            for column in ("log_likelihood", "aic", "bic", "status")
        }
        shared = np.isfinite(wide["aic"]).all(1)
        comparison = pd.DataFrame({"groups": shared.sum()}, index=pd.Index(names, name="boundary"))
        for column in ("log_likelihood", "aic", "bic"):
            comparison[column] = wide[column][shared].sum(0) if shared.any() else np.nan
        for column in ("aic", "bic"):
            scores = wide[column][shared]
            # Two families that both end as the constant one are level, and neither wins.
            leads = scores < scores.min(1, keepdims=True) + 1e-3
            comparison[f"best_by_{column}"] = leads[leads.sum(1) == 1].sum(0)
        return comparison

    def _locate(self, boundary: str | None, group: object) -> tuple[Family, int]:
        families = {family.name: family for family in self.study.options.families}
        if boundary is None and len(families) == 1:
            (boundary,) = families
        if boundary not in families:
            raise ValueError(f"boundary must be one of {listing(families)}, but is {boundary!r}")
        groups = self.study.trials.groups
        keys = list(groups.itertuples(index=False, name=None)) or [()]
        key = (
            keys[0]
            if group is None and len(keys) == 1
            else group
            if isinstance(group, tuple)
            else (group,)
        )
        if key not in keys:
            known = listing(repr(key[0] if len(key) == 1 else key) for key in keys)
            raise ValueError(f"group must be one of {known}, but is {group!r}")
        return families[boundary], keys.index(key)

    def trials(self, group: object = None) -> tuple[np.ndarray, np.ndarray]:
        """Return a group's response times in seconds, and its choices as 0 and 1.

        A time-out has the deadline as its time, and -1 as its choice.
        """
        rows = self.study.members[self._locate(next(iter(self.optima)), group)[1]]
        return self.study.trials.rt[rows], self.study.trials.choice[rows]

    def model(self, boundary: str | None = None, group: object = None) -> ddm.DDM:
        """Return a fitted model. A parameter with a formula has a value for each of `trials`."""
        family, number = self._locate(boundary, group)
        study, optima = self.study, self.optima[family.name]
        if not optima.has_numbers[number]:
            status = Status(optima.status[number])
            raise ValueError(f"this fit has no estimates: it is {status}. {status.advice}")
        return estimates.group_model(study, family, optima.x, number)

    def __repr__(self) -> str:
        statuses = self.table["status"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
        comparison = self.comparison().to_string(float_format="{:.2f}".format)
        return "\n".join([*self.description(), f"Fits: {tally}.", "", comparison])
