"""Fitted models, as a table and as `ddm.DDM` objects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn import ddm
from jaxattn._numerics import devices
from jaxattn._numerics.checks import whole_number
from jaxattn.fitting import bands, forecasts, models
from jaxattn.fitting.family import Family
from jaxattn.fitting.optima import Estimates, Status
from jaxattn.fitting.predictions import Predictions
from jaxattn.fitting.study import Study
from jaxattn.tables.reading import Data
from jaxattn.tables.table import listing


@dataclass(frozen=True, repr=False)
class Fits:
    """The result of `jaxattn.fit`.

    Attributes:
        table: A row for each group and boundary, as in fits.csv.
        intervals: As in intervals.csv. If `intervals` was given, it has a row for each fitted
            estimate. Otherwise it has those with no standard error, and is None if there are none.
    """

    table: pd.DataFrame
    intervals: pd.DataFrame | None
    study: Study
    optima: dict[str, Estimates]
    predictions: dict[str, Predictions]
    curves: pd.DataFrame
    lines: tuple[str, ...]
    trusts_formulas: bool = True

    def description(self) -> list[str]:
        """Say what was fitted to what, with every default in force and every row left out."""
        return list(self.lines)

    def comparison(self) -> pd.DataFrame:
        """Compare the boundaries over the groups in which all of them converged.

        The `best_by` columns count the groups in which a boundary beats the others.
        """
        names = list(self.optima)
        summed = [
            n for n in ("log_likelihood", "aic", "bic", "cv_log_likelihood") if n in self.table
        ]
        wide = {column: self.table[column].to_numpy().reshape(-1, len(names)) for column in summed}
        shared = np.isfinite(wide["aic"]).all(1)
        comparison = pd.DataFrame({"groups": shared.sum()}, index=pd.Index(names, name="boundary"))
        for column in summed:
            comparison[column] = wide[column][shared].sum(0) if shared.any() else np.nan
        for column in ("aic", "bic"):
            scores = wide[column][shared]
            # Two families that both end as the constant one are level, and neither wins.
            leads = scores < scores.min(1, keepdims=True) + 1e-3
            comparison[f"best_by_{column}"] = leads[leads.sum(1) == 1].sum(0)
        return comparison

    def boundaries(self, level: float = 0.95) -> pd.DataFrame:
        """Return each fitted boundary on a grid of decision times, with a pointwise band.

        `group` is the group's place in `table`'s order, from 0. A boundary that has a formula
        has a curve for each `condition`, or for six across their range.
        """
        return bands.with_band(self.curves, level)

    def _family(self, boundary: str | None) -> Family:
        families = {family.name: family for family in self.study.options.families}
        if boundary is None and len(families) == 1:
            (boundary,) = families
        if boundary not in families:
            raise ValueError(f"boundary must be one of {listing(families)}, but is {boundary!r}")
        return families[boundary]

    def trials(self, group: object = None) -> tuple[np.ndarray, np.ndarray]:
        """Return a group's response times in seconds, and its choices as 0 and 1.

        A time-out has the deadline as its time, and -1 as its choice.
        """
        rows = self.study.members[self.study.trials.group_number(group)]
        return self.study.trials.rt[rows], self.study.trials.choice[rows]

    def model(self, boundary: str | None = None, group: object = None) -> ddm.DDM:
        """Return a fitted model. A parameter with a formula has a value for each of `trials`."""
        family, number = self._family(boundary), self.study.trials.group_number(group)
        study, optima = self.study, self.optima[family.name]
        if not optima.has_numbers[number]:
            status = Status(optima.status[number])
            raise ValueError(f"this fit has no estimates: it is {status}. {status.advice}")
        design = study.design.on(study.members[number])
        return models.model(design, study.options, family, optima.values, scalars=True)

    def _occasions(self, trials: Data | None) -> forecasts.Occasions:
        if trials is None:
            return forecasts.fitted(self.study)
        if self.study.options.formulas and not self.trusts_formulas:
            raise ValueError(
                f"new trials need the saved formulas, {self.study.options.formulas}, which are "
                "Python code. If you trust them, use jaxattn.load(folder, trust_formulas=True)"
            )
        return forecasts.new(self.study, trials)

    def predict(self, boundary: str | None = None, trials: Data | None = None) -> pd.DataFrame:
        """Return each trial's probability of the upper choice, and its mean response time.

        Both are as if there were no deadline and no trimming. With a deadline, the probability of
        no response before it is added.
        A drift that changes within a trial is simulated, and standard errors are added.
        `trials` is a table of new trials of the fitted groups, and defaults to the fitted ones.
        """
        family = self._family(boundary)
        with devices.float64(runs_users_code=bool(self.study.options.modules)):
            return forecasts.predict(
                self.study, family, self.optima[family.name], self._occasions(trials)
            )

    def simulate(
        self,
        boundary: str | None = None,
        trials: Data | None = None,
        *,
        seed: int = 0,
        repeats: int = 1,
    ) -> pd.DataFrame:
        """Return the trials with simulated responses: times in seconds, and gaps for time-outs.

        They are recorded as the fitted trials were: within any range of times, and in a go/no-go
        task with no lower responses. Groups that have no estimates are left out.
        `trials` is as in `predict`.
        """
        family, occasions = self._family(boundary), self._occasions(trials)
        repeats = whole_number("repeats", repeats)
        with devices.float64(runs_users_code=bool(self.study.options.modules)):
            return forecasts.simulate(
                self.study, family, self.optima[family.name], occasions, seed, repeats
            )

    def __repr__(self) -> str:
        statuses = self.table["status"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
        comparison = self.comparison().to_string(float_format="{:.2f}".format)
        return "\n".join([*self.description(), f"Fits: {tally}.", "", comparison])

    def _repr_html_(self) -> str:
        from jaxattn import report

        return report.summary_html(self)
