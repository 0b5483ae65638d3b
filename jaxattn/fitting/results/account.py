"""What a report says of fits by maximum likelihood, as plain text."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxattn.fitting import columns
from jaxattn.fitting.data.study import Study
from jaxattn.tables.markup import Grid, Problem
from jaxattn.tables.table import counted, listing

_SCORES = {
    "log_likelihood": "log-likelihood",
    "aic": "AIC",
    "bic": "BIC",
    "cv_log_likelihood": "held-out",
}
_WINS = {"best_by_aic": "best AIC", "best_by_bic": "best BIC"}
_FLAGS = {"at_limit": "on a limit", "weakly_identified": "weakly identified"}


class Tables(NamedTuple):
    """The results that the text rests on."""

    table: pd.DataFrame
    intervals: pd.DataFrame | None
    study: Study
    key: str  # the column that names the models


def number(value: float, form: str) -> str:
    return "-" if pd.isna(value) else format(value, form)


def _with_error(value: float, error: float) -> str:
    return number(value, ".4g") + ("" if np.isnan(error) else f" ({error:.2g})")


def _group_labels(fits: Tables, rows: pd.DataFrame) -> list[str]:
    keys = rows[list(fits.study.trials.groups)].to_numpy(object)
    return ["/".join(map(str, key)) for key in keys]


def _fitted(table: pd.DataFrame) -> list[str]:
    """Name the columns of estimates, which are those that have one of standard errors."""
    numbers = table.select_dtypes("number")
    return [name for name in numbers if f"se_{name}" in numbers and table[name].notna().any()]


def comparison(fits: Tables, scores: pd.DataFrame, formulas: dict[str, str]) -> Grid:
    """Rank the models."""
    groups = len(fits.study.sizes)
    shared, title = int(scores["groups"].iloc[0]), f"{columns.plural(fits.key)}, best first"
    if groups > 1:
        title += f", summed over {f'{shared} of ' if shared < groups else ''}{groups} groups"
    headers = _SCORES | (_WINS if groups > 1 else {})
    headers = {column: header for column, header in headers.items() if column in scores}
    rows = [
        [f"{name}: {formulas[name]}".removesuffix(": ")]
        + [number(row[column], ",.0f" if column in _WINS else ",.2f") for column in headers]
        for name, row in scores.sort_values("aic", kind="stable").iterrows()
    ]
    return Grid(title, [fits.key, *headers.values()], rows)


def _with_range(values: pd.Series) -> str:
    if values.isna().all() or values.min() == values.max():
        return number(values.min(), ".4g")
    return f"{values.median():.3g} ({values.min():.3g} to {values.max():.3g})"


def estimates(fits: Tables) -> Iterator[Grid]:
    """Yield the estimates and then any intervals, by method.

    One group's come with their standard errors. Several groups' come with their spread, which a
    typical standard error could be taken for.
    """
    groups = len(fits.study.sizes)
    by_model = dict(list(fits.table.groupby(fits.key, sort=False)))
    title, intervals, over = "Estimates (standard errors)", fits.intervals, ""
    if groups > 1:
        title = f"Estimates over {groups:,} groups: median (lowest to highest)"
        over = " within one group: the median of each end"
        intervals = intervals if fits.study.options.intervals else None

    def cell(own: pd.DataFrame, name: str) -> str:
        if groups > 1:
            return _with_range(own[name])
        return _with_error(own[name].iloc[0], own[f"se_{name}"].iloc[0])

    rows = [[name, *(cell(own, name) for own in by_model.values())] for name in _fitted(fits.table)]
    if rows:
        yield Grid(title, ["", *by_model], rows)
    for method, own in () if intervals is None else intervals.groupby("method", sort=False):
        ends = own.groupby(["parameter", fits.key], sort=False)[["lower", "upper"]].median()
        cells, names = dict(zip(ends.index, _spans(ends), strict=True)), own[fits.key].unique()
        rows = [
            [parameter, *(cells.get((parameter, name), "-") for name in names)]
            for parameter in own["parameter"].unique()
        ]
        yield Grid(f"Intervals ({method}){over}", ["", *names], rows)


def _spans(intervals: pd.DataFrame) -> list[str]:
    ends = intervals[["lower", "upper"]].to_numpy(float)
    return [
        "-" if np.isnan(pair).all() else " to ".join(number(end, ".4g") for end in pair)
        for pair in ends
    ]


def by_group(fits: Tables, model: str, most: int) -> Iterator[Grid]:
    """Yield one model's estimates in each of the first groups, and then any intervals."""
    table = fits.table[fits.table[fits.key] == model][:most]
    names, keys = _fitted(table), "/".join(map(str, fits.study.trials.groups))
    cells_of_row = [
        _group_labels(fits, table),
        table["status"],
        table["n_trials"].map("{:,}".format),
        [number(value, ",.2f") for value in table["log_likelihood"]],
        *(map(_with_error, table[name], table[f"se_{name}"]) for name in names),
    ]
    header = [keys, "status", "trials", "log-likelihood", *names]
    yield Grid("Estimates (standard errors)", header, [*map(list, zip(*cells_of_row, strict=True))])
    if (intervals := fits.intervals) is None:
        return
    for method, own in intervals[intervals[fits.key] == model].groupby("method", sort=False):
        places = zip(_group_labels(fits, own), own["parameter"], strict=True)
        cells, names = dict(zip(places, _spans(own), strict=True)), list(own["parameter"].unique())
        rows = [[key, *(cells.get((key, name), "-") for name in names)] for key in cells_of_row[0]]
        yield Grid(f"Intervals ({method})", [keys, *names], rows)


def tally(fits: Tables) -> str:
    """Say how many fits converged, and how accurate they are."""
    good = fits.table[fits.table["status"] == "converged"]
    largest = f"{good['numerical_error'].max():.0e}".replace("0e+00", "0")
    error = f" Largest numerical error: {largest}." if len(good) else ""
    if len(good) and "log_likelihood_se" in good:
        error = (
            f" Largest standard error of a log-likelihood: {good['log_likelihood_se'].max():.2g}."
            f" Finer paths moved no estimate over {good['estimate_shift'].max():.2f}"
            " of its standard error."
        )
    return f"{len(good):,} of {counted(len(fits.table), 'fit')} converged.{error}"


def problems(fits: Tables) -> list[Problem]:
    """List failed fits, then estimates on a limit or weakly identified, then other messages."""
    table, flags, notes = fits.table, [], []

    def which(rows: pd.DataFrame) -> str:
        return f" ({listing(_group_labels(fits, rows))})" if fits.study.trials.groups.size else ""

    for column, state in _FLAGS.items():
        flagged = table.assign(**{column: table[column].fillna("").str.split()}).explode(column)
        for (model, name), rows in flagged.groupby([fits.key, column], sort=False):
            text = f"{model}: {name} is {state} in {counted(len(rows), 'fit')}{which(rows)}."
            flags.append(Problem(text, False))
    table = table.fillna({"message": ""})
    noted = table[(table["message"] != "") | (table["status"] != "converged")]
    for key, rows in noted.groupby([fits.key, "status", "message"], sort=False):
        model, status, message = key
        text = f"{model}: {counted(len(rows), 'fit')} {status}{which(rows)}. {message}"
        notes.append(Problem(text, status != "converged"))
    if fits.intervals is not None:
        unfinished = fits.intervals[fits.intervals["message"].fillna("") != ""]
        for key, rows in unfinished.groupby([fits.key, "parameter", "message"], sort=False):
            model, name, message = key
            text = f"{model}: {name} lacks an end of its interval in {counted(len(rows), 'fit')}"
            notes.append(Problem(f"{text}{which(rows)}. {message}", False))
    return sorted([*flags, *notes], key=lambda problem: not problem.grave)
