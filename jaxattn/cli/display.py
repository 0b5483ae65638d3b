"""Progress and reports in the terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxattn.cli.common import printable
from jaxattn.fitting.dry_run import DryRun
from jaxattn.fitting.results import Fits
from jaxattn.fitting.search import Progress
from jaxattn.report import content
from jaxattn.tables.table import listing

_MOST_ROWS, _MOST_PROBLEMS = 40, 25


def say(text: str = "", style: str = "") -> None:
    """Print a line, and leave its wrapping to the terminal."""
    Console().print(Text(printable(text), style), soft_wrap=True)


def _table_console() -> Console:
    console = Console()
    console.width = console.width if console.is_terminal else 200
    return console


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is names, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(
            Text(printable(name)), justify="right" if index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(f"\n{title}", "bold")
    _table_console().print(table)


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


def _show_in_parts(grid: content.Grid) -> None:
    """Print a table in as many parts as it takes for no number to be folded."""
    widths = [
        max(map(cell_len, column)) + 3 for column in zip(grid.header, *grid.rows, strict=True)
    ]
    # The names may wrap at their spaces, and fold if they would take half the line.
    width, words = _table_console().width, (word for row in grid.rows for word in row[0].split())
    names = min(widths[0], max([17, *map(cell_len, words)]) + 3, width // 2)
    room, parts = width + 3 - names, [[1]]
    for index in range(2, len(widths)):
        if sum(widths[i] for i in parts[-1]) + widths[index] > room:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        title, header, rows = grid.columns(part)
        show_table(title + ", continued" * (part is not parts[0]), header, rows[:_MOST_ROWS])
        if rest := rows[_MOST_ROWS:]:
            say(f"and {len(rest):,} more, in report.html")


def report(fits: Fits) -> None:
    """Print what was fitted, the comparison of boundaries, the estimates, and any trouble."""
    for line in fits.description():
        say(line)
    for grid in (content.comparison(fits), *content.estimates(fits)):
        _show_in_parts(grid)
    say(f"\n{content.tally(fits)}")
    for text, grave in content.problems(fits, _MOST_PROBLEMS):
        say(text, "bold yellow" if grave else "")


def show_dry_run(found: DryRun) -> None:
    """Print what would be fitted, with every group."""
    for line in found.lines:
        say(line)
    header, *rows = found.cells()
    show_table("Trials, with times in seconds", header, rows)
    say("\nThis was a dry run. Nothing was fitted or written.")


def say_written(folder: Path, names: Sequence[str]) -> None:
    """Say where the results are."""
    say(f"\nWrote {listing(reversed(names), len(names))} in {folder}")
