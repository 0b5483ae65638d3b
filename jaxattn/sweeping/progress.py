"""Showing how far a sweep has come."""

import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich import progress as bars
from rich.console import Console

Report = Callable[[int, int], None]

_FIRST_LINE, _LONGEST_SILENCE = 10.0, 600.0


def _lines() -> Report:
    """Report to a log or a notebook, less and less often."""
    began, done, due = 0.0, 0, _FIRST_LINE

    def report(reached: int, total: int) -> None:
        nonlocal began, done, due
        if not done:  # The first chunk waited for the compiler, so speed is measured from it.
            began, done = time.monotonic(), reached
        elif (elapsed := time.monotonic() - began) > due and reached < total:
            due = elapsed + min(elapsed, _LONGEST_SILENCE)
            left = datetime.timedelta(seconds=round(elapsed * (total - reached) / (reached - done)))
            print(f"{reached:,} of {total:,} points; about {left} to go", file=sys.stderr)

    return report


def _bar(stack: ExitStack, console: Console, done: int, total: int) -> Report:
    counts = bars.TextColumn("{task.completed:,.0f} of {task.total:,.0f} points")
    columns = bars.SpinnerColumn(), bars.BarColumn(), counts, bars.TimeRemainingColumn()
    bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task("", total=total, completed=done)
    stack.enter_context(bar)
    return lambda reached, _: bar.update(task, completed=reached)


@contextmanager
def counting(progress: bool | Report, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread calls with the number of points that it has finished."""
    console, lock = Console(stderr=True, force_jupyter=False), threading.Lock()
    with ExitStack() as stack:
        if callable(progress) or not progress:
            report = progress
        elif console.is_terminal and "ipykernel" not in sys.modules:
            report = _bar(stack, console, done, total)
        else:
            report = _lines()

        def advance(points: int) -> None:
            nonlocal done
            with lock:
                done += points
                if callable(report):
                    report(done, total)

        yield advance
