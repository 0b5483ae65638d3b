"""The result of a hierarchical fit."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxattn._numerics.checks import whole_number
from jaxattn._numerics.gauss import normal_quantile
from jaxattn.bayes import effects, predictive
from jaxattn.bayes.diagnostics import Diagnostics
from jaxattn.bayes.run import Run, as_columns, group_axis
from jaxattn.fitting import columns
from jaxattn.fitting.curves import Curves
from jaxattn.fitting.results.account import number
from jaxattn.fitting.results.results import Results
from jaxattn.models.specification import HEIGHT
from jaxattn.tables.markup import Account, Grid, Problem
from jaxattn.tables.table import counted, listing

_DRAWS_OF_CURVES = 400
_SCORES = {
    "elpd_loo": "LOO",
    "se_elpd_loo": "its s.e.",
    "influential": "influential trials",
    columns.HELD_OUT: "held-out",
}


def _tails(level: float) -> list[float]:
    normal_quantile(level)  # which refuses a level outside 0 to 1
    return [(1 - level) / 2, (1 + level) / 2]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Posterior(Results):
    """The result of `jaxattn.bayes.fit`. A run that fails its checks gives no estimates.

    If several models were fitted, `posterior["constant"]` is that of one. `model`, `predict` and
    `parameters` are at each coefficient's posterior median.
    """

    runs: dict[str, Run]
    resolution: int
    _given_priors: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> "Posterior":
        name = self._name(name)
        parts: dict[str, Any] = {
            part: {n: each for n, each in getattr(self, part).items() if n == name}
            for part in ("studies", "optima", "predictions", "runs")
        }
        return replace(self, **parts)

    @property
    def _run(self) -> Run:
        if len(self.runs) > 1:
            raise ValueError(
                f"this has {listing(self.runs)}: choose one, "
                f"as in posterior[{next(iter(self.runs))!r}]"
            )
        return next(iter(self.runs.values()))

    @property
    def status(self) -> str:
        """One of converged, not_converged, divergent and inaccurate: the first that is bad."""
        return next(
            (run.status for run in self.runs.values() if run.status != "converged"), "converged"
        )

    @property
    def diagnostics(self) -> Diagnostics:
        """The worst R-hat and effective sample sizes, the divergences, and the solver's error."""
        return self._run.diagnostics

    @property
    def seconds(self) -> dict[str, float]:
        """The time taken to prepare, to warm up, to sample and to check."""
        return self._run.seconds

    @property
    def priors(self) -> dict[str, Any]:
        """The priors in force, by variable. After loading, an unusual one is only described."""
        return {
            n: self._given_priors.get(n) or effects.rebuilt(each)
            for n, each in self._run.priors.items()
        }

    def _require_converged(self, remedy: str = "") -> None:
        if problems := self.diagnostics.problems():
            raise ValueError(f"this run is {self.status}. {' '.join(problems.values())}{remedy}")

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """Return each parameter's mean, s.d., central interval and diagnostics.

        The estimates are NaN unless the status is converged. `level` defaults to the fit's, which
        is usually 0.95. Several models are told apart by a first level of the index.
        """
        if len(self.runs) > 1:
            return pd.concat(
                {name: self[name].summary(level) for name in self.runs}, names=[self.key]
            )
        draws = as_columns(self._run.draws)
        lower, upper = np.quantile(
            draws, _tails(self.study.options.level if level is None else level), axis=0
        )
        estimates = pd.DataFrame(
            {"mean": draws.mean().array, "sd": draws.std().array, "lower": lower, "upper": upper},
            dtype=float,
        )
        estimates *= 1 if self.status == "converged" else np.nan
        return estimates.join(self._run.mixing).set_axis(draws.columns.rename("parameter"))

    def comparison(self) -> pd.DataFrame:
        """Return each model's status and, if there are several, its leave-one-out log-likelihood.

        `influential` counts the trials whose Pareto k is over 0.7, for which that is unreliable.
        With `folds` it has the cross-validated log-likelihood too.
        """
        rows = [{"status": run.status} | run.scores for run in self.runs.values()]
        return pd.DataFrame(rows, pd.Index(self.runs, name=self.key))

    def scores(self, group: int | None) -> pd.Series:
        return (
            -self.comparison()
            .reindex(columns=["elpd_loo"])["elpd_loo"]
            .fillna(-np.inf if len(self.runs) > 1 else 0)
        )

    def boundaries(self, level: float = 0.95) -> pd.DataFrame:
        parts = []
        for name, study in self.studies.items():
            curves = Curves.of(study, self.optima[name].has_numbers & study.model.has_code)
            count = self.runs[name].statistics["diverging"].size
            some = predictive.chosen(
                self.runs[name], np.linspace(0, count - 1, _DRAWS_OF_CURVES).astype(int)
            )
            heights = [
                curves.heights({n: v[draw, curves.groups] for n, v in some.items()})
                for draw in range(_DRAWS_OF_CURVES)
            ]
            median, lower, upper = np.quantile(heights, [0.5, *_tails(level)], axis=0)
            parts.append(curves.table(**{HEIGHT: median}, lower=lower, upper=upper))
        return pd.concat(parts, ignore_index=True)

    def _check_size(self, draws: int, remedy: str) -> None:
        if (size := draws * self.study.trials.rt.size) > predictive.MOST_VALUES:
            raise ValueError(
                f"{size:,} values are over the limit of {predictive.MOST_VALUES:,}. {remedy}"
            )

    @functools.cached_property
    def _pointwise(self) -> np.ndarray:
        self._check_size(self._run.statistics["diverging"].size, "Pass log_likelihood=False.")
        return predictive.pointwise(self.study, self._run.coefficients, self.resolution)

    def to_arviz(
        self,
        *,
        log_likelihood: bool = True,
        posterior_predictive: bool = True,
        unconverged: bool = False,
    ) -> Any:
        """Return the draws in ArviZ's own form: a DataTree, or before its version 1 InferenceData.

        `constant_data` has the columns that the fit read.

        Args:
            log_likelihood: Compute that of each trial at each draw, which `arviz.loo` needs.
            posterior_predictive: Repeat the study at each draw of a run that converged. Past five
                million trials in all, that is done at evenly spaced draws.
            unconverged: Return a run that failed its checks too, to look for the cause.
        """
        if not unconverged:
            self._require_converged(" To look at its draws, pass unconverged=True.")
        predicts = posterior_predictive and self.status == "converged"
        return predictive.for_arviz(
            self.study, self._run, self._pointwise if log_likelihood else None, predicts
        )

    def simulate(self, draws: int = 100, seed: int = 0) -> pd.DataFrame:
        """Repeat the study at evenly spaced posterior draws: a row for each repeat and trial."""
        self._require_converged()
        trials, count = self.study.trials, self._run.statistics["diverging"].size
        draws = whole_number("draws", draws, count)
        self._check_size(10 * draws, "Ask for fewer draws.")
        rt, choice = predictive.replicated(
            self.study, self._run, np.arange(draws) * count // draws, seed
        )
        repeats, trial = np.divmod(np.arange(rt.size), trials.rt.size)
        groups = {
            n: trials.groups[n].to_numpy()[trials.group_of_trial[trial]] for n in trials.groups
        }
        return pd.DataFrame(
            groups | {"repeat": repeats, "trial": trial, "rt": rt.ravel(), "choice": choice.ravel()}
        )

    def _checks(self, name: str) -> str:
        found, (chains, draws) = (
            self.runs[name].diagnostics,
            self.runs[name].statistics["diverging"].shape,
        )
        return (
            f"{name}: {chains} chains of {draws:,} draws by NUTS. "
            f"R-hat up to {found.r_hat:.3f}; at least "
            f"{min(found.ess_bulk, found.ess_tail):,.0f} effective draws; "
            f"{counted(found.divergences, 'divergence')}; {counted(found.restarts, 'restart')}; "
            f"numerical error {found.numerical_error:.0e}."
        )

    def _priors(self) -> list[str]:
        return [
            f"Prior{f' under {name}' * (len(self.runs) > 1)}: "
            f"{variable} ~ {effects.describe(outline)}"
            for name, run in self.runs.items()
            for variable, outline in run.priors.items()
        ]

    def description(self) -> list[str]:
        """Say how the runs ended, what was fitted to what, and with which priors."""
        problems = (problem.text for problem in self._problems())
        return [
            f"Status: {self.status}.",
            *problems,
            *map(self._checks, self.runs),
            *self.lines,
            *self._priors(),
        ]

    def _problems(self) -> Iterator[Problem]:
        for name, run in self.runs.items():
            for status, remedy in run.diagnostics.problems().items():
                yield Problem(f"{name} is {status}. {remedy}", True)

    def _population(self, name: str) -> pd.DataFrame:
        run = self.runs[name]
        return self[name].summary()[
            : sum(run.draws[variable][0, 0].size for variable in run.priors)
        ]

    def account(self) -> Account:
        interval, estimates = f"{100 * self.study.options.level:g}% interval", []
        for name in (name for name, run in self.runs.items() if run.status == "converged"):
            rows = [
                [
                    n,
                    f"{mean:.4g}",
                    f"{sd:.2g}",
                    f"{low:.4g} to {high:.4g}",
                    f"{min(bulk, tail):,.0f}",
                    f"{r_hat:.3f}",
                ]
                for n, mean, sd, low, high, bulk, tail, r_hat in self._population(name).itertuples()
            ]
            estimates.append(
                Grid(
                    f"Posterior: {name}",
                    ["", "mean", "s.d.", interval, "effective draws", "R-hat"],
                    rows,
                )
            )
        scores = self.comparison().drop(columns="status").loc[self.scores(None).sort_values().index]
        rows = [
            [n, *(number(v, ",.0f" if c == "influential" else ",.1f") for c, v in row.items())]
            for n, row in scores.iterrows()
        ]
        ranked = Grid(
            f"{columns.plural(self.key)}, best first",
            [self.key, *map(_SCORES.__getitem__, scores)],
            rows,
        )
        tally = " ".join(
            [
                f"{len(estimates)} of {counted(len(self.runs), 'run')} converged.",
                *map(self._checks, self.runs),
            ]
        )
        return Account(
            [*self.lines, *self._priors()],
            tally,
            [*self._problems()],
            [ranked] * bool(scores.size),
            estimates,
        )

    def by_group(self, name: str, most: int) -> Iterator[Grid]:
        run, (dimension, labels) = self.runs[name], group_axis(self.studies[name])
        own = run.draws[[n for n, each in run.draws.items() if dimension in each.dims]]
        if run.status == "converged" and own.data_vars:
            tables = [
                as_columns(own.isel({dimension: group})) for group in range(min(most, labels.size))
            ]
            rows = [
                [str(key), *(f"{c.mean():.4g} ({c.std():.2g})" for _, c in t.items())]
                for key, t in zip(labels, tables, strict=False)
            ]
            yield Grid("Posterior means (s.d.)", [dimension, *tables[0]], rows)

    def tables(self) -> dict[str, pd.DataFrame]:
        parts = {
            name: self[name].summary().assign(status=run.status) for name, run in self.runs.items()
        }
        return {"fits.csv": pd.concat(parts, names=[self.key]).reset_index()}

    def stored(self) -> tuple[dict[str, Any], dict[str, pd.DataFrame | None]]:
        parts = [run.stored() for run in self.runs.values()]
        tables = {
            f"{name}-{i}": table for i, (_, own) in enumerate(parts) for name, table in own.items()
        }
        return {"runs": [index for index, _ in parts], "resolution": self.resolution}, {**tables}

    @classmethod
    def restored(
        cls, index: Mapping[str, Any], frames: Mapping[str, pd.DataFrame], **common: Any
    ) -> "Posterior":
        runs = {
            name: Run.restored(
                entry, {n.removesuffix(f"-{i}"): table for n, table in frames.items()}
            )
            for i, (name, entry) in enumerate(zip(common["studies"], index["runs"], strict=True))
        }
        return cls(runs=runs, resolution=index["resolution"], **common)

    def __repr__(self) -> str:
        formats = dict.fromkeys(("ess_bulk", "ess_tail"), "{:.0f}".format)
        tables = [
            f"{name}\n" * (len(self.runs) > 1)
            + self._population(name).to_string(formatters=formats, float_format="{:.3f}".format)
            for name in self.runs
        ]
        if self.comparison().columns.size > 1:
            tables.append(self.comparison().to_string(float_format="{:.1f}".format))
        return "\n\n".join(["\n".join(self.description()), *tables])
