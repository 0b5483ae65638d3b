"""Reading a sweep from its folder, whole or a chunk at a time."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from jaxattn._numerics import devices
from jaxattn.sweeping import files
from jaxattn.sweeping.columns import STATUS, Column, allocate, frame, row_bytes
from jaxattn.sweeping.files import MANIFEST, DamagedError, Part
from jaxattn.tables.table import InputError, listing

_RESUME = "Run the sweep again, which computes only what is missing"


def fits_in_memory(columns: Sequence[Column], rows: int) -> bool:
    return 2 * rows * row_bytes(columns) <= devices.host_bytes()


class Stored:
    """A sweep in a folder. No rows are held until they are asked for.

    `len` gives the number of points in the whole sweep.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        try:
            self._manifest = files.read_manifest(self.folder)
        except DamagedError:
            raise InputError(
                f"{folder} holds no sweep, or its {MANIFEST} is damaged. {_RESUME}."
            ) from None

    def __len__(self) -> int:
        return self._manifest.points

    def __repr__(self) -> str:
        return f"<{len(self):,} points in {self.folder}: {listing(self.columns, 12)}>"

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {column.name: column for column in self._manifest.columns}

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    def _chosen(self, names: Sequence[str] | None) -> list[Column]:
        names = self.columns if names is None else [names] if isinstance(names, str) else names
        if absent := [name for name in names if name not in self._columns]:
            raise ValueError(
                f"the sweep has no column {absent[0]!r}; it has {listing(self.columns, 20)}"
            )
        return [self._columns[name] for name in dict.fromkeys(names)]

    def _parts(self, partial: bool) -> list[Part]:
        parts = files.sound_parts(self.folder, self._manifest, ())
        missing = len(self) - sum(part.stop - part.start for part in parts)
        if missing and not partial:
            raise InputError(
                f"{self.folder} lacks {missing:,} of its {len(self):,} points. {_RESUME}, "
                "or read the rest with partial=True."
            )
        return parts

    def _read(self, part: Part, columns: Sequence[Column]) -> list[np.ndarray]:
        try:
            return part.read(self.folder, self._manifest, columns)
        except DamagedError:
            raise InputError(f"{self.folder / part.name} is damaged. {_RESUME}.") from None

    def chunks(
        self, columns: Sequence[str] | None = None, *, partial: bool = False
    ) -> Iterator[pd.DataFrame]:
        """Yield the table in order, a few megabytes at a time. The arguments are as in `read`."""
        chosen = self._chosen(columns)
        for part in self._parts(partial):
            values = [np.require(each, requirements="W") for each in self._read(part, chosen)]
            yield frame(chosen, values, pd.RangeIndex(*part))

    def read(self, columns: Sequence[str] | None = None, *, partial: bool = False) -> pd.DataFrame:
        """Return the table, or some of its columns.

        An unfinished sweep is refused unless `partial` is true, since its rows are no fair sample.
        """
        chosen, parts = self._chosen(columns), self._parts(partial)
        rows = sum(part.stop - part.start for part in parts)
        if not fits_in_memory(chosen, rows):
            raise ValueError("the table does not fit in memory; read fewer columns, or use chunks")
        values, filled = allocate(chosen, rows), 0
        for part in parts:
            place = slice(filled, filled := filled + part.stop - part.start)
            for array, found in zip(values, self._read(part, chosen), strict=True):
                array[place] = found
        if rows == len(self):
            return frame(chosen, values, pd.RangeIndex(rows))
        points = np.concatenate([np.arange(0), *(np.arange(*part) for part in parts)])
        return frame(chosen, values, pd.Index(points))

    def status_counts(self, *, partial: bool = False) -> dict[str, int]:
        """Count the points of each status that occurs."""
        column = self._columns[STATUS]
        labels = column.labels or ()
        counts = np.zeros(len(labels), int)
        for part in self._parts(partial):
            counts += np.bincount(self._read(part, [column])[0], minlength=len(labels))
        return {label: int(count) for label, count in zip(labels, counts, strict=True) if count}
