"""Checks that keep milliseconds from passing for seconds."""

import numpy as np
import pandas as pd

from jaxattn.tables.table import InputError, Table

UNITS = {"s": 1, "ms": 1000}
# In median responses: more than any part of a response lasts, and more than anyone waits for one.
LONG, FAR = 10, 300
NEARLY = 0.95  # of a time limit, since a clock may stop a frame or two short of it
# Typical response times lie between these, in seconds, so a median outside shows a wrong unit.
_FASTEST_MEDIAN, _SLOWEST_MEDIAN = 0.02, 60.0


def typical(times: np.ndarray) -> float:
    """Return the median of the real times, or NaN if there are none."""
    real = times[times > 0]
    return float(np.median(real)) if real.size else np.nan


def check(option: str, seconds: float, median: float, most: float) -> None:
    """Refuse an option that is over `most` times the median response."""
    if most * median < abs(seconds) < np.inf:
        raise InputError(
            f"{option} is {seconds:g}, but the median response takes {median:.3g} s. Give it in "
            f"seconds, whatever --rt-unit is: {seconds:g} ms is {seconds / 1000:g}."
        )


def check_unit(
    table: Table, name: str, unit: str | None, seconds: np.ndarray, part: np.ndarray, fewest: int
) -> None:
    """Refuse times that seem to be in another unit, in any part that has `fewest` of them."""
    by_part = pd.Series(np.where(seconds > 0, seconds, np.nan)).groupby(part)
    median = by_part.median().where(by_part.count() >= fewest).reindex(range(part.max() + 1))
    median = median.to_numpy()[part]
    if unit is None and (slow := median > _SLOWEST_MEDIAN).any():
        raise InputError(
            f"{table.place(slow)}: column {name!r} has a median of {median[slow][0]:g}, which "
            "looks like milliseconds. Add --rt-unit ms, or --rt-unit s if they are seconds."
        )
    if unit == "ms" and (fast := median < _FASTEST_MEDIAN).any():
        raise InputError(
            f"{table.place(fast)}: column {name!r} has a median of {1000 * median[fast][0]:g}, "
            "which looks like seconds. Use --rt-unit s, and one unit throughout."
        )
