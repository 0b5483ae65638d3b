"""The result of a fit by maximum likelihood."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxattn._numerics import devices
from jaxattn._numerics.checks import whole_number
from jaxattn._numerics.gauss import normal_quantile
from jaxattn.fitting import columns
from jaxattn.fitting.results import account, prediction
from jaxattn.fitting.results.results import Results
from jaxattn.models.specification import HEIGHT
from jaxattn.tables.markup import Account, Grid
from jaxattn.tables.reading import Data


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fits(Results):
    """The result of `jaxattn.fit`. Where a method takes `boundary`, that is any model's name.

    Attributes:
        table: A row for each group and model, as in fits.csv.
        intervals: As in intervals.csv. If `intervals` was given, it has a row for each fitted
            estimate. Otherwise it has those with no standard error, and is None if there are none.
    """

    table: pd.DataFrame
    intervals: pd.DataFrame | None
    curves: pd.DataFrame

    def comparison(self) -> pd.DataFrame:
        """Compare the models over the groups in which all of them converged.

        The `best_by` columns count the groups in which a model beats the others.
        """
        names = list(self.optima)
        summed = [n for n in ("log_likelihood", "aic", "bic", columns.HELD_OUT) if n in self.table]
        wide = {column: self.table[column].to_numpy().reshape(-1, len(names)) for column in summed}
        shared = np.isfinite(wide["aic"]).all(1)
        comparison = pd.DataFrame({"groups": shared.sum()}, index=pd.Index(names, name=self.key))
        for column in summed:
            comparison[column] = wide[column][shared].sum(0) if shared.any() else np.nan
        for column in ("aic", "bic"):
            scores = wide[column][shared]
            # Two models that both end as a simpler one are level, and neither wins.
            leads = scores < scores.min(1, keepdims=True) + 1e-3
            comparison[f"best_by_{column}"] = leads[leads.sum(1) == 1].sum(0)
        return comparison

    def scores(self, group: int | None) -> pd.Series:
        if group is None:
            return self.comparison()["aic"]
        return self.table[group * len(self.optima) :][: len(self.optima)].set_index(self.key)["aic"]

    def boundaries(self, level: float = 0.95) -> pd.DataFrame:
        height, reach = self.curves[HEIGHT], normal_quantile(level) * self.curves["se"]
        # The band is even in log height, unless the curve can reach 0.
        straight = self.curves["boundary"].isin(
            [n for n, s in self.studies.items() if s.model.curve_reaches_zero]
        )
        with np.errstate(over="ignore"):
            factor = np.exp(reach / height)
        return self.curves.drop(columns="se").assign(
            lower=(height / factor).mask(straight, (height - reach).clip(lower=0)),
            upper=(height * factor).mask(straight, height + reach),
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
        study = self.studies[name := self._name(boundary)]
        occasions, repeats = self._occasions(study, trials), whole_number("repeats", repeats)
        with devices.float64(runs_users_code=study.model.runs_users_code):
            return prediction.simulate(study, self.optima[name], occasions, seed, repeats)

    @property
    def _tables(self) -> account.Tables:
        return account.Tables(self.table, self.intervals, self.study, self.key)

    def account(self) -> Account:
        own, formulas = self._tables, {n: study.model.formula for n, study in self.studies.items()}
        ranked = account.comparison(own, self.comparison(), formulas)
        return Account(
            self.lines,
            account.tally(own),
            account.problems(own),
            [ranked],
            [*account.estimates(own)],
        )

    def by_group(self, name: str, most: int) -> Iterator[Grid]:
        return account.by_group(self._tables, name, most)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"fits.csv": self.table} | (
            {} if self.intervals is None else {"intervals.csv": self.intervals}
        )

    def stored(self) -> tuple[dict[str, Any], dict[str, pd.DataFrame | None]]:
        return {}, {"fits": self.table, "intervals": self.intervals, "boundaries": self.curves}

    @classmethod
    def restored(
        cls, index: Mapping[str, Any], frames: Mapping[str, pd.DataFrame], **common: Any
    ) -> "Fits":
        return cls(
            table=frames["fits"],
            intervals=frames.get("intervals"),
            curves=frames["boundaries"],
            **common,
        )

    def __repr__(self) -> str:
        statuses = self.table["status"].value_counts()
        tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
        comparison = self.comparison().to_string(float_format="{:.2f}".format)
        return "\n".join([*self.description(), f"Fits: {tally}.", "", comparison])
