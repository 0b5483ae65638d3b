"""Which rows of a table are the trials to fit, and which of those are time-outs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxattn.tables import cells, choices, conditions, misses, other_rows, time_ranges, time_scale
from jaxattn.tables import recording as recordings
from jaxattn.tables.expressions import as_typed, names_in
from jaxattn.tables.misses import Kind
from jaxattn.tables.recording import Recording
from jaxattn.tables.table import InputError, Table, as_argument, counted
from jaxattn.tables.time_ranges import Kept, Where


@dataclass(frozen=True)
class Selection:
    """The rows that remain."""

    table: Table
    rows: np.ndarray  # their places in the table that was read
    kinds: np.ndarray
    kept: Kept | None
    notes: tuple[str, ...] = ()
    lacking: int = 0  # how many rows with no response were left out, with no deadline

    @property
    def silent(self) -> np.ndarray:
        return self.kinds >= Kind.UNCLEAR

    def without(self, rows: np.ndarray, reason: str) -> "Selection":
        if not rows.any():
            return self
        kept = self.kept and self.kept.on(~rows)
        table = self.table.without(rows, reason)
        return replace(self, table=table, rows=self.rows[~rows], kinds=self.kinds[~rows], kept=kept)


def gaps_in(table: Table, names: Sequence[str], drop: bool) -> np.ndarray:
    """Mark the rows that lack a value in these columns, and refuse any unless `drop`."""
    gaps = table.frame[[name for name in dict.fromkeys(names) if name in table.frame]].isna()
    for name in () if drop else gaps:
        if (rows := gaps[name].to_numpy()).any():
            raise InputError(
                f"{table.place(rows)}: column {name!r} has no value in "
                f"{counted(int(rows.sum()), 'row')}. "
                "Fill it in, or add --drop-missing to leave such rows out."
            )
    return gaps.any(axis=1).to_numpy()


def _drops_misses(table: Table, recording: Recording, where: Where, fails: np.ndarray) -> bool:
    """Say whether a condition on the responses, such as `timed_out == 0`, leaves out misses."""
    if not (recording.deadline and where.rest) or recording.go_no_go:
        return False
    names = [name for name in names_in(where.rest, table.frame) if name in table.frame]
    seconds = np.abs(cells.numbers_or_nan(table.frame[recording.rt])) / recording.per_second
    unanswered = fails & ~((seconds > 0) & (seconds < time_scale.NEARLY * recording.deadline))
    on_response = recording.choice in names or any(map(choices.follows_response, names))
    return on_response and bool(unanswered.any())


def _by_where(table: Table, recording: Recording, where: Where) -> Selection:
    """Apply all of `where` but what it says of the times, and work out their range."""
    fails = np.zeros(len(table.frame), bool)
    if where.rest is not None:
        fails = ~conditions.holds(table, where.rest)
    rows, rt = np.flatnonzero(~fails), recording.rt
    lost_misses = _drops_misses(table, recording, where, fails)
    # As in pandas, a limit such as rt.mean() is of all the rows.
    if not where.times:
        table, fails = table.without(fails, "by --where"), fails[rows]
    table, by_code, by_column, notes = recordings.read(table, recording)
    limits = (recording.rt_min, recording.rt_max)
    if recording.rt_unit == "ms" and limits != (None, None):
        seconds = cells.numbers(table, rt) / recording.per_second
        time_scale.check_unit(table, rt, "ms", seconds, table.source_of_row, 1)
    kept = time_ranges.kept(table, rt, recording.per_second, where, *limits)
    table, kept = table.without(fails, "by --where"), kept and kept.on(~fails)
    kinds = misses.sort(table, recording, by_code[~fails], by_column[~fails])
    if lost_misses and (kinds < Kind.UNCLEAR).all():
        # The condition has left out all the time-outs, so the range ends at the deadline.
        kept = kept or Kept.everything(rows.size)
        kept = kept._replace(rt_max=np.minimum(kept.rt_max, recording.deadline or np.inf))
    return Selection(table, rows, kinds, kept, tuple(notes))


def _by_time(found: Selection, recording: Recording, where: Where) -> Selection:
    """Apply the range. In the one returned, an `rt_max` of inf means that time-outs stay."""
    if (kept := found.kept) is None:
        return found
    end, rt_max = recording.deadline or np.inf, kept.rt_max
    late = found.silent & bool(recording.deadline)
    if kept.needs_a_time and not recording.go_no_go and (late & ~kept.inside).any():
        # To drop only some of the time-outs would bias their share.
        rt_max = np.minimum(rt_max, end)
    rt_max = np.where(rt_max > end, np.inf, rt_max)
    silent_stay = (recording.go_no_go | (rt_max == np.inf)) & (kept.rt_min < rt_max)
    stays = np.where(late, silent_stay, kept.inside)
    if not stays.any():
        # A wrong unit is the likeliest cause, and has a message of its own.
        seconds = cells.numbers(found.table, recording.rt) / recording.per_second
        time_scale.check_unit(
            found.table, recording.rt, recording.rt_unit, seconds, 0 * found.rows, 1
        )
    options = {
        "--where": where.times or None,
        "--rt-min": recording.rt_min,
        "--rt-max": recording.rt_max,
    }
    reason = " and ".join(option for option, given in options.items() if given is not None)
    lacking = int((found.silent & ~late & ~stays).sum())
    found = replace(found, kept=kept._replace(rt_max=rt_max), lacking=lacking)
    return found.without(~stays, f"by {reason}, for their times")


def _with_values(found: Selection, recording: Recording, used: Sequence[str]) -> Selection:
    """Leave out or refuse the rows that lack a value that the model needs."""
    table, silent = found.table, found.silent
    for name in used if recording.deadline and silent.any() else ():
        gaps = table.frame[name].isna().to_numpy()
        if gaps[silent].all() and not gaps[~silent].all():
            condition = (
                f"({recording.where}) and " * bool(recording.where) + f"{as_typed(name)}.notna()"
            )
            raise InputError(
                f"{table.place(silent)}: column {name!r} has no value in any row with no response, "
                "and to leave out the time-outs would bias the fit. Fill it in, or fit the "
                f"responses alone with --rt-max {recording.deadline:g}. If these rows are not "
                f"trials, use --where {as_argument(condition)}."
            )
    gaps = gaps_in(table, used, recording.drop_missing)
    return found.without(gaps, "with a missing value (--drop-missing)")


def select(
    table: Table,
    recording: Recording,
    by: Sequence[str],
    modelled: Sequence[str],
    every_column: Callable[[], pd.DataFrame],
) -> Selection:
    """Keep the trials: whole responses and, under a deadline, time-outs.

    `every_column` gives the whole table. It is called only if some rows have no response.
    """
    if recording.deadline:
        misses.refuse_blank_lines(table)
    where = time_ranges.split(table, recording.where, recording.rt)
    found = _by_time(_by_where(table, recording, where), recording, where)
    used, deadline = [*by, *modelled], bool(recording.deadline)
    # Without a deadline, the advice to drop rows that lack a value would drop any time-outs too.
    # So the rows with no response, which must then be refused, come first.
    if deadline or recording.drop_missing or not found.silent.any():
        found = _with_values(found, recording, used)
    table, kinds = found.table, found.kinds
    if (found.silent & (kinds != Kind.CERTAIN)).any() and (deadline or not recording.drop_missing):
        other_rows.refuse(table, every_column().iloc[found.rows], recording, kinds, by, modelled)

    partial = (kinds != Kind.RESPONSE) & ~((kinds > Kind.UNCLEAR) & deadline)
    has_gap = table.frame[[recording.rt, recording.choice]].isna().any(axis=1).to_numpy()
    droppable = has_gap & recording.drop_missing & ~(found.silent & deadline)
    misses.refuse(table, recording, kinds, partial & ~droppable)
    found = replace(found, lacking=found.lacking + int((partial & found.silent).sum()))
    return found.without(partial, "with a missing response (--drop-missing)")
