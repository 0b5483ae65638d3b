"""A table with a row for each fixation, checked and gathered by trial."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn.tables import cells, reading
from jaxattn.tables.cells import canonical
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError, Table, counted, listing
from jaxattn.tables.time_scale import UNITS

MOST_FIXATIONS = 500
# Typical fixations last between these, in seconds, so a median outside shows a wrong unit.
_SHORTEST_MEDIAN, _LONGEST_MEDIAN = 0.01, 20.0
# Columns that eye trackers' exports and common scripts use for a fixation's place in its trial.
_ORDER_NAMES = (
    *("fix_num", "fix_index", "fixnum", "fixation_number", "fixation_index", "fixation_num"),
    *("current_fix_index", "current_fix_start", "fix_start", "fix_onset", "onset"),
)
_GAP_WORDS = {"", "na", "n/a", "nan"}


def _keys(table: Table, names: Sequence[str]) -> pd.MultiIndex:
    """Return each row's trial, in one spelling."""
    columns = []
    for name in names:
        codes, labels = cells.coded(_filled(table, name))
        columns.append(np.array(labels, object)[codes])
    return pd.MultiIndex.from_arrays(columns)


def _filled(table: Table, name: str) -> pd.Series:
    if (gaps := table.frame[name].isna().to_numpy()).any():
        raise InputError(
            f"{table.place(gaps)}: column {name!r} has no value in "
            f"{counted(int(gaps.sum()), 'row')}. Fill it in, or remove such rows."
        )
    return table.frame[name]


def _named(table: Table, names: Sequence[str], rows: np.ndarray) -> str:
    """Name the trial of the first row in a mask, as in "subject 3, trial 12"."""
    return listing(f"{name} {table.frame[name].iloc[rows.argmax()]}" for name in names)


@dataclass(frozen=True)
class Fixations:
    """Each trial's fixations in order: a row for each trial, padded with 0."""

    keys: pd.DataFrame
    looks: np.ndarray  # 1 at the upper choice's option, -1 at the lower's, and 0 at neither
    durations: np.ndarray  # in seconds
    source: str
    notes: tuple[str, ...]
    _index: pd.MultiIndex

    def _rows(self, trials: Table) -> np.ndarray:
        names = list(self.keys)
        for name in names:
            if name not in trials.frame:
                raise trials.no_column(name, "--trial")
        keys = _keys(trials, names)
        if (again := keys.duplicated()).any():
            same = keys.isin([keys[again.argmax()]])
            raise InputError(
                f"{trials.place(same)}: {_named(trials, names, same)} names more than one trial. "
                "Repeat --trial for each column that tells them apart, such as subject or block."
            )
        return self._index.get_indexer(keys)

    def lacking(self, trials: Table) -> np.ndarray:
        """Say which rows of a table of trials have no fixations."""
        return self._rows(trials) < 0

    def of(self, trials: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the looks and durations for each row of a table of trials."""
        rows = self._rows(trials)
        if (lacking := rows < 0).any():
            raise InputError(
                f"{trials.place(lacking)}: {self.source} has no fixations for "
                f"{counted(int(lacking.sum()), 'trial')}, such as "
                f"{_named(trials, list(self.keys), lacking)}. Check that the --trial columns are "
                "spelled alike in both tables, or leave these trials out with --where."
            )
        most = (self.durations[rows] > 0).sum(1).max()
        return self.looks[rows, :most], self.durations[rows, :most]


def _meanings(
    table: Table,
    name: str,
    upper: object,
    lower: object,
    neither: Sequence[object],
    choices: tuple[str, str] | None,
) -> dict[str, int]:
    """Return the look that each label stands for."""
    present = {canonical(label): label for label in table.frame[name].dropna().unique()}
    if upper is None and lower is None and choices is not None:
        # A code such as 1 need not mean in one column what it means in another, but a word does.
        words = [canonical(label) for label in choices]
        if all(word in present and word[:1].isalpha() for word in words):
            upper, lower = (None, None) if {"true", "false"} & set(words) else choices
    if upper is None or lower is None:
        raise InputError(
            f"Say which label in column {name!r} ({listing(present.values())}) is a look at the "
            "option of the upper choice, and which at the lower, with --look-upper and "
            "--look-lower." + (f" The upper choice is {choices[0]}." if choices else "")
        )
    meanings = {canonical(upper): 1, canonical(lower): -1}
    others = {canonical(label) for label in neither}
    if len(meanings) < 2 or others & set(meanings):
        raise InputError("--look-upper, --look-lower and --look-neither must be different labels.")
    for option, label in (("--look-upper", upper), ("--look-lower", lower)):
        if canonical(label) not in present and set(present) - set(meanings):
            raise InputError(
                f"{option} {label} is not a label in column {name!r} of {table.sources[0].name}: "
                f"{listing(present.values())}."
            )
    return meanings | dict.fromkeys(others, 0)


def _looks(table: Table, name: str, meanings: dict[str, int]) -> np.ndarray:
    codes, spellings = pd.factorize(table.frame[name])
    gap = 0 if any(meanings.get(word) == 0 for word in _GAP_WORDS) else np.nan
    looks = np.array([*(meanings.get(canonical(s), np.nan) for s in spellings), gap])[codes]
    if (unknown := np.isnan(looks)).any():
        labels = [str(spellings[code]) if code >= 0 else "NA" for code in np.unique(codes[unknown])]
        raise InputError(
            f"{table.place(unknown)}: column {name!r} has {listing(map(repr, labels))}, which is "
            "not --look-upper or --look-lower. Mend it or, for a look at neither option, add "
            f"--look-neither {listing(labels[:1])}."
        )
    return looks.astype(float)


def _seconds(table: Table, name: str, unit: str | None) -> np.ndarray:
    _filled(table, name)
    given = cells.numbers(table, name)
    if (bad := ~((given > 0) & np.isfinite(given))).any():
        raise InputError(
            f"{table.place(bad)}: the duration {given[bad][0]:g} in column {name!r} (--duration) "
            "is not a positive number. Mend or remove the row."
        )
    per_second = UNITS[unit or "s"]
    median = pd.Series(given).groupby(table.source_of_row).transform("median").to_numpy()
    for wrong, looks_like in (
        (median > _LONGEST_MEDIAN * per_second, "milliseconds" if per_second == 1 else "too much"),
        (median < _SHORTEST_MEDIAN * per_second, "seconds" if per_second > 1 else "too little"),
    ):
        if wrong.any():
            raise InputError(
                f"{table.place(wrong)}: column {name!r} (--duration) has a median of "
                f"{median[wrong][0]:g}, which looks like {looks_like}. Durations and response "
                f"times must both be in --rt-unit, which is {unit or 's'}."
            )
    return given / per_second


def _in_order(
    table: Table, names: Sequence[str], trial: np.ndarray, order: str | None, used: Sequence[str]
) -> np.ndarray:
    """Return the rows by trial, and within each trial in the order of its fixations."""
    apart = "repeat --trial for each column that tells trials apart, such as subject or block"
    if order is not None:
        _filled(table, order)
        place = cells.numbers(table, order)
        if (again := pd.MultiIndex.from_arrays([trial, place]).duplicated()).any():
            raise InputError(
                f"{table.place(again)}: {_named(table, names, again)} has {order} "
                f"{place[again][0]:g} more than once. Remove repeated rows, or {apart}."
            )
        return np.lexsort((place, trial))
    # Trials are numbered as they first appear, so a lower number is a return to an earlier one.
    if (back := np.diff(trial, prepend=0) < 0).any():
        raise InputError(
            f"{table.place(back)}: the fixations of {_named(table, names, back)} are not together. "
            f"If they are different trials, {apart}. If not, name the column that orders them "
            "with --fixation-order."
        )
    for name in _ORDER_NAMES:
        if name in table.frame and name not in used:
            place = pd.to_numeric(table.frame[name], errors="coerce").astype(float).to_numpy()
            steps = np.diff(place, prepend=np.nan)
            back = (np.diff(trial, prepend=-1) == 0) & (steps <= 0)
            # A column that never changes within a trial is the trial's own onset.
            if back.any() and (np.abs(steps[1:][np.diff(trial) == 0]) > 0).any():
                raise InputError(
                    f"{table.place(back)}: by column {name!r}, the fixations of "
                    f"{_named(table, names, back)} are repeated or out of order. Name the column "
                    f"that orders them with --fixation-order, or {apart}."
                )
    return np.arange(trial.size)


def read(
    data: reading.Data,
    *,
    trial: tuple[str, ...],
    look: str,
    duration: str,
    unit: str | None,
    upper: object = None,
    lower: object = None,
    neither: Sequence[object] = (),
    order: str | None = None,
    choices: tuple[str, str] | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    sheet: str | None = None,
) -> Fixations:
    """Read fixations from a DataFrame, a file or some files.

    Args:
        data: The table.
        trial: The columns that together name a trial, here and in the table of trials.
        look: The column that says what was looked at.
        duration: The column that says for how long.
        unit: "s" or "ms". None is seconds.
        upper: The label in `look` for the option of the upper choice.
        lower: The label for the option of the lower choice.
        neither: The labels for anything else. "NA" stands for an empty cell.
        order: A column of numbers, such as an index or an onset, by which each trial's fixations
            are sorted. Without it, a trial's rows must be together and in order.
        choices: The labels of the upper and the lower choice. If they are words that `look` has
            too, they stand for `upper` and `lower`.
        encoding: The encoding of a text file.
        decimal: Its decimal mark, if that cannot be told.
        sheet: The sheet of a workbook.
    """
    if not trial:
        raise InputError("--fixations needs --trial: the columns that name a trial in both tables.")
    if unit is not None and unit not in UNITS:
        raise InputError(f"--rt-unit must be {' or '.join(UNITS)}, but is {unit!r}.")
    trial = tuple(dict.fromkeys([trial] if isinstance(trial, str) else trial))
    neither = [neither] if isinstance(neither, str | int | float) else neither
    required = dict.fromkeys(trial, "--trial") | {look: "--look", duration: "--duration"}
    required |= {} if order is None else {order: "--fixation-order"}
    if len(required) < len(trial) + 2 + (order is not None):
        raise InputError(
            "--trial, --look, --duration and --fixation-order must name different columns."
        )
    wanted = tuple(dict.fromkeys([*required, *(_ORDER_NAMES if order is None else ())]))
    request = Request(required, wanted, encoding=encoding, decimal=decimal, sheet=sheet)
    table = reading.read(data, request)

    number, index = _keys(table, trial).factorize()
    looks = _looks(table, look, _meanings(table, look, upper, lower, neither, choices))
    seconds = _seconds(table, duration, unit)
    rows, counts = _in_order(table, trial, number, order, list(required)), np.bincount(number)
    if (many := counts[number] > MOST_FIXATIONS).any():
        raise InputError(
            f"{table.place(many)}: {_named(table, trial, many)} has over {MOST_FIXATIONS} "
            "fixations, the limit. Give a row to each fixation rather than to each sample of gaze, "
            "and check that the --trial columns tell all trials apart."
        )
    firsts = np.cumsum(counts) - counts
    padded = np.zeros((2, counts.size, counts.max()))
    padded[:, number[rows], np.arange(rows.size) - firsts[number[rows]]] = (
        looks[rows],
        seconds[rows],
    )
    keys = pd.DataFrame({name: cells.labels(table, name).iloc[rows[firsts]] for name in trial})
    source = "the table of fixations" if isinstance(data, pd.DataFrame) else table.sources[0].name
    return Fixations(keys.reset_index(drop=True), padded[0], padded[1], source, table.notes, index)
