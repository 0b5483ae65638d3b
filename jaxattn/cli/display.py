"""Progress and reports in the terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxattn.cli.common import printable
from jaxattn.fitting.families import FAMILIES
from jaxattn.fitting.optima import Status
from jaxattn.fitting.results import Fits
from jaxattn.fitting.search import Progress
from jaxattn.tables.table import counted, listing


def say(text: str = "", style: str = "") -> None:
    """Print a line, and leave its wrapping to the terminal."""
    Console().print(Text(printable(text), style), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is names, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(f"\n{title}", "bold")
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show a bar for each boundary on a terminal, and a line for each step in a log."""
    console = Console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<12}{task.fields[stage]:<10}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    bars = progress.Progress(*columns, console=console, transient=True)
    tasks: dict[str, progress.TaskID] = {}
    logged: set[tuple[str, str]] = set()

    def update(boundary: str, stage: str, finished: int, total: int) -> None:
        if console.is_terminal:
            bars.start()
            if boundary not in tasks:
                tasks[boundary] = bars.add_task(boundary, total=total, stage=stage)
            bars.update(tasks[boundary], completed=finished, stage=stage)
        elif stage != "done" and (boundary, stage) not in logged:
            logged.add((boundary, stage))
            console.print(f"{boundary}: {stage}", highlight=False)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


def _number(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)


def _comparison(fits: Fits) -> None:
    comparison, groups = fits.comparison(), len(fits.study.sizes)
    shared = int(comparison["groups"].iloc[0])
    title = "Boundaries, best first"
    if groups > 1:
        title += (
            f", summed over {shared} of {groups} groups"
            if shared < groups
            else f", summed over {groups} groups"
        )
    header = ["boundary", "log-likelihood", "AIC", "BIC"] + ["best AIC", "best BIC"] * (groups > 1)
    rows = [
        [f"{name}: {FAMILIES[str(name)].formula}"]
        + [_number(row[column], ",.2f") for column in ("log_likelihood", "aic", "bic")]
        + [f"{row['best_by_aic']:.0f}", f"{row['best_by_bic']:.0f}"] * (groups > 1)
        for name, row in comparison.sort_values("aic").iterrows()
    ]
    show_table(title, header, rows)


def _estimates(fits: Fits) -> None:
    table, study = fits.table, fits.study
    free = [label for term in study.terms.values() if term.fixed is None for label in term.labels]
    shapes = dict.fromkeys(name for family in study.options.families for name in family.names)
    free += ["noise"] * ("optimal" in fits.optima)
    medians = table.groupby("boundary", sort=False).median(numeric_only=True)

    def cell(boundary: object, name: str) -> str:
        value, error = (medians.loc[boundary, column] for column in (name, f"se_{name}"))
        return _number(value, ".4g") + ("" if np.isnan(error) else f" ({error:.2g})")

    rows = [[name, *(cell(each, name) for each in medians.index)] for name in (*shapes, *free)]
    title = "Estimates (standard errors)" + (", median over groups" if len(study.sizes) > 1 else "")
    show_table(title, ["", *medians.index], rows)


def _which(fits: Fits, rows: pd.DataFrame) -> str:
    keys = rows[list(fits.study.trials.groups)].astype(str)
    return f" ({listing('/'.join(key) for key in keys.to_numpy())})" if keys.columns.size else ""


def _diagnostics(fits: Fits) -> None:
    table = fits.table
    good = table[table["status"] == Status.CONVERGED]
    error = f" Largest numerical error: {good['numerical_error'].max():.0e}." if len(good) else ""
    if len(good) and fits.study.options.by_paths:
        error = (
            f" Largest standard error of a log-likelihood: {good['log_likelihood_se'].max():.2g}."
            f" Finer paths moved no estimate over {good['estimate_shift'].max():.2f}"
            " of its standard error."
        )
    say(f"\n{len(good)} of {counted(len(table), 'fit')} converged.{error}")
    for column, state in (("at_limit", "on a limit"), ("weakly_identified", "weakly identified")):
        flagged = table.assign(name=table[column].str.split()).explode("name").dropna(subset="name")
        for (boundary, name), rows in flagged.groupby(["boundary", "name"], sort=False):
            say(
                f"{boundary}: {name} is {state} in {counted(len(rows), 'fit')}{_which(fits, rows)}."
            )
    noted = table[table["message"] != ""]
    for (boundary, status, message), rows in noted.groupby(
        ["boundary", "status", "message"], sort=False
    ):
        style = "" if status == Status.CONVERGED else "bold yellow"
        say(
            f"{boundary}: {counted(len(rows), 'fit')} {status}{_which(fits, rows)}. {message}",
            style,
        )


def report(fits: Fits) -> None:
    """Print what was fitted, the comparison of boundaries, the estimates, and any trouble."""
    for line in fits.description():
        say(line)
    _comparison(fits)
    _estimates(fits)
    _diagnostics(fits)


def say_written(folder: Path, names: Sequence[str]) -> None:
    """Say where the results are."""
    say(f"\nWrote {listing(reversed(names))} in {folder}")
