"""Fitted models, as a table and as `ddm.DDM` objects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn import ddm
from jaxattn.fitting import estimates
from jaxattn.fitting.families import Family
from jaxattn.fitting.optima import Optima, Status
from jaxattn.fitting.options import FREE
from jaxattn.fitting.predictions import Predictions
from jaxattn.fitting.study import Study
from jaxattn.tables.table import counted, listing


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
