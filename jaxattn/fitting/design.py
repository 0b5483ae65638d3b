"""All that a model needs to know of the trials, apart from the responses."""

from dataclasses import dataclass, replace

import numpy as np

from jaxattn.fitting import terms
from jaxattn.fitting.options import Options
from jaxattn.fitting.terms import Term
from jaxattn.tables import cells
from jaxattn.tables.table import InputError, Table

VALUES = ("upper_value", "lower_value")


@dataclass(frozen=True)
class Design:
    """Each array has a row for each trial."""

    group_of_trial: np.ndarray
    terms: dict[str, Term]
    covariates: dict[str, np.ndarray]
    gaze: np.ndarray | None  # trials by (looks, durations) by fixations

    @property
    def is_truncated(self) -> bool:
        return "rt_min" in self.covariates

    @property
    def kept_times(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest time at which each trial's response would have been kept."""
        if self.is_truncated:
            return self.covariates["rt_min"], self.covariates["rt_max"]
        return np.zeros(self.group_of_trial.size), np.full(self.group_of_trial.size, np.inf)

    def with_covariates(self, more: dict[str, np.ndarray]) -> "Design":
        return replace(self, covariates=self.covariates | more)

    def on(self, rows: np.ndarray, group_of_trial: np.ndarray | None = None) -> "Design":
        """Return the design of some trials, which may be regrouped."""
        return replace(
            self,
            group_of_trial=self.group_of_trial[rows] if group_of_trial is None else group_of_trial,
            terms={name: term.on(rows) for name, term in self.terms.items()},
            covariates={name: values[rows] for name, values in self.covariates.items()},
            gaze=None if self.gaze is None else self.gaze[rows],
        )

    def columns(self, names: list[str] | None = None) -> list[np.ndarray]:
        """Return the arrays behind these terms and covariates, or else all, groups first."""
        known = {name: term.matrix for name, term in self.terms.items()} | self.covariates
        found = [known[name] for name in (known if names is None else names)]
        if names is None and self.gaze is not None:
            found.append(self.gaze.reshape(len(self.gaze), -1))
        return [self.group_of_trial, *(array for array in found if array is not None)]

    def distinct(self, names: list[str] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Sort the trials into cells by `columns`. Return a trial of each cell, and each's cell."""
        columns = self.columns(names)
        if len(columns) == 1:
            return np.unique(columns[0], return_index=True, return_inverse=True)[1:]
        table = np.column_stack(columns)
        _, firsts, cell = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return firsts, cell.ravel()


def _covariate(table: Table, name: str, option: str) -> np.ndarray:
    if name not in table.frame:
        raise table.no_column(name, option)
    values = cells.numbers(table, name, "Code it as one.")
    if (bad := ~np.isfinite(values)).any():
        raise InputError(f"{table.place(bad)}: column {name!r} is not finite. Mend the row.")
    return values


def build(
    table: Table,
    options: Options,
    group_of_trial: np.ndarray,
    sign: np.ndarray | None,
    fitted_to: Table | None = None,
) -> Design:
    """Evaluate the formulas. Levels and centring are those of `fitted_to`, if it is given."""
    found = {
        name: terms.build(name, setting, table, fitted_to).signed(sign if name == "drift" else None)
        for name, setting in options.settings.items()
        if not options.is_observed(name)
    }
    covariates = {
        key: _covariate(table, name, "--values")
        for key, name in zip(VALUES, options.values, strict=False)
    }
    for own in options.modules:
        covariates |= {
            key: _covariate(table, name, f"an argument of your {own.role}")
            for key, name in zip(own.keys, own.covariates, strict=True)
        }
    return Design(group_of_trial, found, covariates, None)


def with_fixations(
    design: Design, table: Table, rt: np.ndarray, looks: np.ndarray, durations: np.ndarray
) -> Design:
    """Add each trial's fixations and, if it has none yet, the non-decision time that they imply."""
    looked, found = durations.sum(1), dict(design.terms)
    if not 0.2 < np.median(looked / rt) < 2:
        raise InputError(
            f"A trial's fixations typically add up to {np.median(looked / rt):.3g} times its "
            "response time. Give --duration in the unit of --rt, and check --trial."
        )
    if "non_decision" not in found:
        # The last fixation is often timed to its end, a moment after the response.
        if (outlast := looked > rt + 1).any():
            raise InputError(
                f"{table.place(outlast)}: the fixations last {looked[outlast][0]:g} s, but the "
                f"response came at {rt[outlast][0]:g} s. Mend them, or give --non-decision."
            )
        found["non_decision"] = terms.known(np.maximum(rt - looked, 0))
    return replace(design, terms=found, gaze=np.stack([looks, durations], axis=1).astype(float))
