"""Finding the table in a text file or a sheet: its header and its rows.

The header is the first row that has the required columns and a number below one of them.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn.tables.table import (
    InputError,
    NoRows,
    Source,
    Table,
    counted,
    fold,
    listing,
    no_such_column,
    pick_columns,
)

HEADER_SEARCH_ROWS = 200
_ROWS_AT_ONCE = 200_000
STARTS_AS_NUMBER = re.compile(r"\s*[-+\u2212]?[.,]?\d")

Record = tuple[int, Sequence[str]]


@dataclass(frozen=True)
class Request:
    """The columns to read, and the user's hints about the file."""

    required: dict[str, str]  # from a column's name to the option that named it
    wanted: tuple[str, ...] | None  # None is all of them
    columns: tuple[str, ...] | None = None  # None if the command has no --columns
    encoding: str = "utf-8-sig"
    decimal: str | None = None
    sheet: str | None = None


def _is_blank(fields: Sequence[str]) -> bool:
    return not "".join(fields).strip()


def _uncommented(fields: Sequence[str]) -> list[str]:
    """Take the # off a header such as fast-dm's."""
    return [fields[0].lstrip("\ufeff#"), *fields[1:]] if fields else []


def find_header(rows: Sequence[Sequence[str]], request: Request) -> tuple[int, bool] | None:
    """Return the header's index, and whether a number below it confirms it."""
    required = {fold(name) for name in request.required}
    unconfirmed = None
    for index, row in enumerate(rows):
        names = [fold(name) for name in _uncommented(row)]
        if required <= set(names):
            places = [names.index(name) for name in required]
            below = next((later for later in rows[index + 1 :] if not _is_blank(later)), ())
            if any(STARTS_AS_NUMBER.match(below[i]) for i in places if i < len(below)):
                return index, True
            unconfirmed = index, False
    return unconfirmed


def missing_header(source: str, rows: Iterable[Sequence[str]], request: Request) -> InputError:
    """Explain why no header was found, from the row that is most like one."""
    filled = [[cell for cell in _uncommented(row) if cell.strip()] for row in rows]
    if not any(filled):
        return InputError(f"{source} is empty.")
    wanted = {fold(name) for name in request.wanted or request.required}
    header = max(filled, key=lambda row: (len(wanted & set(map(fold, row))), len(row)))
    if sum(bool(STARTS_AS_NUMBER.match(cell)) for cell in header) * 2 > len(header):
        advice = 'Name its columns in order, as in --columns "choice,rt".'
        return InputError(
            f"{source} has no header row with {listing(map(repr, request.required))}. "
            + ("Add one." if request.columns is None else advice)
        )
    name = next(name for name in request.required if fold(name) not in map(fold, header))
    return no_such_column(source, header, name, request.required[name])


class _Rows:
    """Sorts the records below a header into trials, lines to skip, and faults."""

    def __init__(self, source: Source, exact: bool) -> None:
        self.source, self.exact = source, exact
        self.names = [fold(name) for name in source.header]
        self.skipped: dict[str, list[int]] = {"comment": [], "repeated header": []}

    def _misfit(self, number: int, count: int) -> InputError:
        return InputError(
            f"{self.source.name}, {self.source.row_word} {number} has {counted(count, 'field')}, "
            f"but the header has {len(self.names)}. Name every column, fill every gap, and put "
            "quotes round any value that contains the delimiter."
        )

    def trials(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield each trial's fields, as many as the header has."""
        width, last_name = len(self.names), self.names[-1]
        first_short, short, full, ends_blank = (0, 0), 0, 0, not last_name
        for number, fields in records:
            # Most rows are settled by this quick test.
            if len(fields) == width and fields[0][:1].isdigit() and fields[-1].strip():
                full += 1
                yield number, fields
                continue
            if _is_blank(fields):
                continue
            is_comment = fields[0].lstrip().startswith("#")
            if (
                fold(fields[-1]) == last_name
                and list(map(fold, _uncommented(fields))) == self.names
            ):
                self.skipped["repeated header"].append(number)
            elif is_comment and (self.exact or len(fields) != width or _is_blank(fields[1:])):
                self.skipped["comment"].append(number)
            elif len(fields) >= width and _is_blank(fields[width:]):
                full, ends_blank = full + 1, ends_blank or not fields[width - 1].strip()
                yield number, fields
            elif len(fields) > width or self.exact:
                raise self._misfit(number, len(fields))
            else:
                first_short, short = first_short if short else (number, len(fields)), short + 1
                yield number, [*fields, *[""] * (width - len(fields))]
        # Some programs leave off empty last cells. A rare short row is cut, or has lost a field.
        if 0 < short <= max(full // 10, 1) and full and not ends_blank:
            raise self._misfit(*first_short)

    def notes(self) -> tuple[str, ...]:
        place = f"in {self.source.name}, at {self.source.row_word}"
        return tuple(
            f"Skipped {counted(len(found), kind)} {place} {listing(found)}."
            for kind, found in self.skipped.items()
            if found
        )


def collect(source: Source, records: Iterable[Record], request: Request, *, exact: bool) -> Table:
    """Gather the wanted columns as text. `exact` refuses any row with too few fields."""
    positions = pick_columns(source.name, source.header, request.wanted)
    rows = _Rows(source, exact)
    frames, numbers, trials = [], [], rows.trials(records)
    while chunk := list(itertools.islice(trials, _ROWS_AT_ONCE)):
        columns = {name: [fields[i] for _, fields in chunk] for name, i in positions.items()}
        frames.append(pd.DataFrame(columns, dtype="string"))
        numbers.append(np.array([number for number, _ in chunk]))
    if not frames:
        raise NoRows(f"{source.name} has a header but no rows.")
    places, frame = np.concatenate(numbers), pd.concat(frames, ignore_index=True)
    return Table(frame, (source,), np.zeros(places.size, np.int32), places, rows.notes())


def split_header(
    name: str, word: str, rows: Sequence[Sequence[str]], index: int, request: Request
) -> Source:
    """Return the source whose header is `rows[index]`, unless trials lie above that."""
    header = _uncommented(rows[index])
    places = pick_columns(name, header, tuple(request.required)).values()
    for number, row in enumerate(rows[:index], 1):
        if len(row) == len(header) and all(STARTS_AS_NUMBER.match(row[i]) for i in places):
            raise InputError(
                f"{name}, {word} {number} looks like data, but is above the header "
                f"({word} {index + 1}). Move the header to the top."
            )
    return Source(name, header, word)
