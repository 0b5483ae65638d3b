"""Reading the wanted columns from DataFrames and from files of every supported kind."""

import codecs
import csv
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from jaxattn.tables import delimited, layout
from jaxattn.tables.cells import tidy
from jaxattn.tables.layout import Request
from jaxattn.tables.table import (
    MOST_BYTES,
    InputError,
    NoRows,
    Source,
    Table,
    check_row_count,
    fold,
    listing,
    no_such_column,
    pick_columns,
)

FILE_COLUMN = "file"
PathLike = str | os.PathLike[str]
Data: TypeAlias = pd.DataFrame | PathLike | Sequence[PathLike]


@contextmanager
def _reading(path: Path, *faults: type[Exception]) -> Iterator[None]:
    try:
        yield
    except faults as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"{path} cannot be read: {reason}.") from None


def _from_frame(source: Source, frame: pd.DataFrame, positions: np.ndarray) -> Table:
    if not len(frame):
        raise NoRows(f"{source.name} has no rows.")
    table = Table(
        frame.reset_index(drop=True), (source,), np.zeros(len(frame), np.int32), positions
    )
    empty = frame.isna().all(axis=1).to_numpy() & (len(frame.columns) == len(source.header))
    return table.without(empty, "with nothing in them")


def _read_frame(name: str, frame: pd.DataFrame, request: Request, positions: np.ndarray) -> Table:
    check_row_count(name, len(frame))
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(level=levels)
    table = _from_frame(Source(name, list(frame.columns)), frame, positions)
    chosen = pick_columns(name, list(frame.columns), request.wanted)
    return replace(
        table, frame=table.frame.iloc[:, list(chosen.values())].set_axis(list(chosen), axis=1)
    )


def _read_parquet(path: Path, request: Request) -> Table:
    from pyarrow import ArrowException, parquet

    with _reading(path, ArrowException), parquet.ParquetFile(path) as file:
        check_row_count(str(path), file.metadata.num_rows)
        header = file.schema_arrow.names
        chosen = pick_columns(str(path), header, request.wanted)
        columns = file.read(columns=list({header[i] for i in chosen.values()}))
        positions = np.arange(file.metadata.num_rows) + 1
    frame = pd.DataFrame(
        {name: columns[header[i]].to_pandas() for name, i in chosen.items()}, index=positions - 1
    )
    return _from_frame(Source(str(path), header), frame, positions)


def _read_stata(path: Path, request: Request) -> Table:
    with _reading(path, ValueError, struct.error, StopIteration):
        frame = pd.read_stata(path)
    return _read_frame(str(path), frame, request, np.arange(len(frame)) + 1)


def _cell_text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _read_workbook(path: Path, request: Request) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    with _reading(path, CalamineError), CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        if request.sheet is not None and request.sheet not in names:
            raise InputError(
                f"{path} has no sheet {request.sheet!r} (--sheet), only {listing(names)}."
            )
        sheets = {
            name: [
                list(map(_cell_text, row))
                for row in workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
            ]
            for name in (names if request.sheet is None else [request.sheet])
        }
    tops = {name: rows[: layout.HEADER_SEARCH_ROWS] for name, rows in sheets.items()}
    if request.columns:
        found = {name: -1 for name, rows in tops.items() if rows}
    else:
        found = {
            name: at[0] for name, rows in tops.items() if (at := layout.find_header(rows, request))
        }
    if not found:
        raise layout.missing_header(
            str(path), (row for rows in tops.values() for row in rows), request
        )
    if len(found) > 1:
        raise InputError(
            f"{path} has such a table on sheets {listing(found)}. Choose one with --sheet."
        )
    ((sheet, index),) = found.items()
    name = str(path) if len(names) == 1 else f"{path} (sheet {sheet})"
    source = (
        Source(name, request.columns)
        if request.columns
        else layout.split_header(name, "row", tops[sheet], index, request)
    )
    return layout.collect(
        source, enumerate(sheets[sheet][index + 1 :], index + 2), request, exact=False
    )


_READERS = {
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _read_workbook),
    ".dta": _read_stata,
}


def _read_file(path: Path, request: Request) -> Table:
    with _reading(path, OSError, csv.Error):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the files in it: {path / '*.csv'}")
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over 2 GB, the limit. Split it by subject.")
        if reader := _READERS.get(path.suffix.lower()):
            return tidy(reader(path, request), request.decimal, None)
        try:
            table, delimiter = delimited.read_text(path, request)
        except UnicodeError:
            raise InputError(
                f"{path} is not {request.encoding.removesuffix('-sig').upper()} text. Save it as "
                '"CSV UTF-8", or name its encoding: --encoding cp1252 for Excel\'s plain CSV, '
                '--encoding utf-16 for its "Unicode Text".'
            ) from None
        return tidy(table, request.decimal, delimiter)


def _file_labels(paths: Sequence[Path]) -> list[str]:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, which would count its trials twice.")
        seen.add(path.resolve())
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(stems) else [str(path) for path in paths]


def _concatenate(tables: Sequence[Table]) -> Table:
    check_row_count("The data", sum(len(table.frame) for table in tables))
    for name in {name for table in tables for name in table.frame}:
        for table in tables:
            if name not in table.frame:
                source = table.sources[0]
                raise InputError(f"{source.name} has no column {name!r}, but other files have.")
    frame = pd.concat([table.frame for table in tables], ignore_index=True)
    mixed = [name for name in frame if frame[name].dtype == object]
    return Table(
        frame.astype(dict.fromkeys(mixed, "string")),
        tuple(table.sources[0] for table in tables),
        np.repeat(np.arange(len(tables)), [len(table.frame) for table in tables]),
        np.concatenate([table.position_of_row for table in tables]),
        tuple(note for table in tables for note in table.notes),
    )


def paths_of(data: Data) -> list[Path]:
    """Return the files that `data` names: none if it is a DataFrame."""
    if isinstance(data, pd.DataFrame):
        return []
    paths = [data] if isinstance(data, str | os.PathLike) else data
    is_list = isinstance(paths, Sequence) and len(paths) > 0
    if not is_list or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("The data must be a pandas DataFrame, a path, or a list of paths.")
    return [Path(path).expanduser() for path in paths]


def read(data: Data, request: Request) -> Table:
    """Read the wanted columns. Files gain the column "file", their name, if it is wanted."""
    try:
        codecs.lookup(request.encoding)
    except LookupError:
        raise InputError(
            f"--encoding {request.encoding} is unknown. Try cp1252 or utf-16."
        ) from None
    if request.decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , but is {request.decimal!r}.")

    if isinstance(data, pd.DataFrame):
        table = _read_frame("The table", data, request, data.index.to_numpy())
        tables = [tidy(table, request.decimal, None)]
    else:
        paths, tables = paths_of(data), []
        for path, label in zip(paths, _file_labels(paths), strict=True):
            table = _read_file(path, request)
            if FILE_COLUMN in (request.wanted or ()) and FILE_COLUMN not in table.frame:
                table.frame[FILE_COLUMN] = pd.Series(label, table.frame.index, "string")
            tables.append(table)
    for table in tables:
        for name, option in request.required.items():
            if fold(name) not in map(fold, table.frame):
                raise no_such_column(table.sources[0].name, table.sources[0].header, name, option)
    return _concatenate(tables)
