"""A table that remembers where each row came from, so that errors can point there."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

MOST_ROWS = 20_000_000
MOST_BYTES = 2 * 10**9
UNNAMED = "unnamed column"


class InputError(ValueError):
    """Bad input. The message names the place and the remedy."""


class NoRows(InputError):
    """A table has a header, and nothing below it."""


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items for a message, and count those that do not fit."""
    texts = [str(item) for item in items]
    shown = ", ".join(text if len(text) <= 60 else text[:57] + "..." for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def check_row_count(source: str, rows: int) -> None:
    """Refuse a table past the stated limit."""
    if rows > MOST_ROWS:
        raise InputError(f"{source} has over {MOST_ROWS:,} rows, the limit. Split it by subject.")


def fold(name: object) -> str:
    """Return a name without the differences of case and spacing that typing introduces."""
    return " ".join(str(name).replace("\ufeff", "").replace("_", " ").split()).casefold()


def pick_columns(
    source: str, header: Sequence[object], wanted: Sequence[str] | None
) -> dict[str, int]:
    """Find the position of each wanted column that the header has. None wants them all."""
    if wanted is None:
        labels = [str(label).strip() for label in header]
        found = {label or f"{UNNAMED} {i + 1}": i for i, label in enumerate(labels)}
        repeated = [label for i, label in enumerate(labels) if label and found[label] != i]
        return found | pick_columns(source, header, repeated)
    positions = {}
    for name in wanted:
        exact = [i for i, label in enumerate(header) if str(label).strip() == name]
        places = exact or [i for i, label in enumerate(header) if fold(label) == fold(name)]
        if len(places) > 1:
            raise InputError(
                f"{source} has {len(places)} columns named {name!r} "
                f"(numbers {listing(i + 1 for i in places)}). Rename all but one."
            )
        if places:
            positions[name] = places[0]
    return positions


def no_such_column(source: str, header: Sequence[object], name: str, option: str) -> InputError:
    """Return the error for a column that is not there."""
    labels = [str(label).strip() for label in header if str(label).strip()]
    close = difflib.get_close_matches(name, labels, 1, 0.7)
    advice = f"Did you mean {close[0]!r}?" if close else f"Name the right one with {option}."
    return InputError(
        f"{source} has no column {name!r} ({option}). "
        f"Its columns are {listing(labels, 20)}. {advice}"
    )


@dataclass(frozen=True)
class Source:
    """A file, or a DataFrame."""

    name: str
    header: Sequence[object]
    row_word: str = "row"


@dataclass(frozen=True)
class Table:
    """Some columns of one or more sources, under the names that the user gave them."""

    frame: pd.DataFrame
    sources: tuple[Source, ...]
    source_of_row: np.ndarray
    position_of_row: np.ndarray
    notes: tuple[str, ...] = ()

    def place(self, rows: np.ndarray) -> str:
        """Say where the rows in a mask are, as in "data.csv, lines 4, 9"."""
        source_number = self.source_of_row[rows][0]
        source = self.sources[source_number]
        positions = self.position_of_row[rows & (self.source_of_row == source_number)]
        word = source.row_word + ("s" if positions.size > 1 else "")
        more = f" and {positions.size - 6:,} more" if positions.size > 6 else ""
        elsewhere = int(rows.sum()) - positions.size
        others = f" (and {elsewhere:,} in other files)" if elsewhere else ""
        return f"{source.name}, {word} {listing(positions[:6])}{more}{others}"

    def has_rows_of(self, part: "Table") -> np.ndarray:
        """Mark the rows that are still in a table that came from this one."""
        own, kept = (t.position_of_row * len(t.sources) + t.source_of_row for t in (self, part))
        return np.isin(own, kept)

    def without(self, rows: np.ndarray, reason: str) -> "Table":
        """Leave out the rows in a mask, and note that."""
        if not rows.any():
            return self
        note = f"Left out {counted(int(rows.sum()), 'row')} {reason}: {self.place(rows)}."
        if rows.all():
            raise InputError(f"No trials remain. {note}")
        return replace(
            self,
            frame=self.frame[~rows].reset_index(drop=True),
            source_of_row=self.source_of_row[~rows],
            position_of_row=self.position_of_row[~rows],
            notes=(*self.notes, note),
        )
