"""A model's boundary on a grid of times, for each group and condition."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxattn.fitting import evaluation
from jaxattn.fitting.data.blocks import rank_within
from jaxattn.fitting.data.study import Study
from jaxattn.tables.expressions import names_in

_TIMES = np.linspace(0, 1, 51)[1:]
_MOST_CONDITIONS = 6


class Curves(NamedTuple):
    """A trial for each curve that a group has, or for a few across their range."""

    study: Study
    rows: Int[np.ndarray, " curve"]

    @classmethod
    def of(cls, study: Study, has_estimates: np.ndarray) -> "Curves":
        rows = study.design.distinct(study.model.curve_names)[0]
        counts = np.bincount(study.trials.group_of_trial[rows])
        marks = np.round(
            np.repeat(counts - 1, counts)[:, None] * np.linspace(0, 1, _MOST_CONDITIONS)
        )
        rows = rows[(marks == rank_within(counts)[:, None]).any(1)]
        return cls(
            study,
            rows[has_estimates[study.trials.group_of_trial[rows]] & bool(study.model.curve_names)],
        )

    @property
    def groups(self) -> Int[np.ndarray, " curve"]:
        return self.study.trials.group_of_trial[self.rows]

    @property
    def times(self) -> Float[np.ndarray, "curve time"]:
        return (self.study.scales.time * self.study.scales.span)[self.groups, None] * _TIMES

    def heights(self, estimates: evaluation.Estimated) -> Float[np.ndarray, "curve time"]:
        """Evaluate them, given estimates with an element for each curve."""
        if not self.rows.size:
            return self.times
        design = self.study.design.on(self.rows, np.arange(self.rows.size))
        values, data = evaluation.parameter_values(self.study, design, estimates)
        return self.study.model.curve(
            {n: v[:, None] for n, v in {**data, **values}.items()}, self.times
        )

    def _conditions(self) -> list[str]:
        model, frame = self.study.model, self.study.trials.table.frame
        names = [c for n in model.curve_names for c in names_in(model.formulas.get(n, ""), frame)]
        names += [column for key, (column, _) in model.reads.items() if key in model.curve_names]
        shown = frame[[name for name in dict.fromkeys(names) if name in frame]].iloc[self.rows]
        return [
            ", ".join(
                f"{n} = {c:.4g}" if isinstance(c, float) else f"{n} = {c}" for n, c in row.items()
            )
            for row in shown.to_dict("records") or [{}] * self.rows.size
        ]

    def table(self, **columns: np.ndarray) -> pd.DataFrame:
        """Return a row for each curve and time."""
        return pd.DataFrame(
            {
                "boundary": self.study.model.name,
                "group": np.repeat(self.groups, _TIMES.size),
                "condition": np.repeat(np.array(self._conditions(), str), _TIMES.size),
                "t": self.times.ravel(),
                **{name: each.ravel() for name, each in columns.items()},
            }
        )
