"""A reader for each format, chosen by the file's extension."""

import bz2
import csv
import datetime
import functools
import gzip
import importlib
import json
import lzma
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from jaxattn.tables import delimited, layout
from jaxattn.tables.request import Request
from jaxattn.tables.spelling import Typed
from jaxattn.tables.table import (
    MOST_BYTES,
    InputError,
    NoRows,
    Source,
    Table,
    check_row_count,
    fold,
    listing,
)

_TEXT = ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".iqdat", ".log", ".asc")
_JSON = {".json": False, ".jsonl": True, ".ndjson": True}  # whether each line is a record
_EXPORTS = {
    ".mat": "is a MATLAB file. Export it as CSV, with writetable",
    ".psydat": "is PsychoPy's own file. Name the .csv that it saved beside it",
    **dict.fromkeys(
        (".edat", ".edat2", ".edat3", ".emrg", ".emrg2", ".emrg3"),
        "is E-Prime's own file. Export it from E-DataAid, as text split by tabs",
    ),
    **dict.fromkeys((".pkl", ".pickle"), "is a pickle, which could run code. Export it as CSV"),
}


@contextmanager
def _reading(path: Path, *faults: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError):
        raise
    except faults as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".") or "it is damaged"
        raise InputError(f"{path} cannot be read: {reason}.") from None


def _extra(module: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"To read {path}, install the extra for SPSS and R files, which has {module}: "
            'pip install "jaxattn[formats]"'
        ) from None


def _table(source: Source, frame: pd.DataFrame, positions: np.ndarray | None = None) -> Table:
    if not len(frame):
        raise NoRows(f"{source.name} has no rows.")
    positions = np.arange(len(frame)) + 1 if positions is None else positions
    table = Table(
        frame.reset_index(drop=True), (source,), np.zeros(len(frame), np.int32), positions
    )
    empty = frame.isna().all(axis=1).to_numpy() & (len(frame.columns) == len(source.header))
    return table.without(empty, "with nothing in them")


def of_frame(
    name: str, frame: pd.DataFrame, request: Request, positions: np.ndarray | None = None
) -> Table:
    """Take the wanted columns of a DataFrame."""
    check_row_count(name, len(frame))
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(level=levels)
    table = _table(Source(name, list(frame.columns)), frame, positions)
    chosen = request.pick(name, list(frame.columns))
    return replace(
        table, frame=table.frame.iloc[:, list(chosen.values())].set_axis(list(chosen), axis=1)
    )


def _parquet(path: Path, request: Request) -> Table:
    from pyarrow import ArrowException, parquet

    with _reading(path, ArrowException), parquet.ParquetFile(path) as file:
        check_row_count(str(path), file.metadata.num_rows)
        header, rows = file.schema_arrow.names, range(file.metadata.num_rows)
        chosen = request.pick(str(path), header)
        columns = file.read(columns=list({header[i] for i in chosen.values()}))
    frame = pd.DataFrame({name: columns[header[i]].to_pandas() for name, i in chosen.items()}, rows)
    return _table(Source(str(path), header), frame)


def _stata(path: Path, request: Request) -> Table:
    with _reading(path, ValueError, struct.error, StopIteration), warnings.catch_warnings():
        warnings.simplefilter("ignore", UnicodeWarning)
        with pd.read_stata(path, iterator=True) as file:
            frame = file.read(convert_categoricals=False)
            has_labels = bool(file.value_labels())
        header = list(frame.columns)
        for i in request.pick(str(path), header).values() if has_labels else ():
            # Where two codes share a label, the column keeps its codes.
            with suppress(ValueError):
                frame[header[i]] = pd.read_stata(path, columns=[header[i]])[header[i]]
    return of_frame(str(path), frame, request)


def _spss(path: Path, request: Request) -> Table:
    _extra("pyreadstat", path)
    with _reading(path, Exception):
        return of_frame(str(path), pd.read_spss(path), request)


def _only(path: Path, parts: Collection[str], word: str) -> str:
    if len(parts) > 1:
        raise InputError(
            f"{path} has such a table on {word}s {listing(parts)}. Choose one with --sheet."
        )
    return next(iter(parts))


def _asked_for(path: Path, parts: Collection[str], word: str, request: Request) -> list[str]:
    if request.sheet is not None and request.sheet not in parts:
        raise InputError(
            f"{path} has no {word} {request.sheet!r} (--sheet), only {listing(parts)}."
        )
    return list(parts) if request.sheet is None else [request.sheet]


def _r(path: Path, request: Request) -> Table:
    rdata = _extra("rdata", path)
    # It warns of each class that it does not know, such as a tibble's, and reads it all the same.
    with _reading(path, Exception), warnings.catch_warnings(action="ignore"):
        saved = rdata.read_rda(path, default_encoding="utf-8")
    objects: Mapping[str, Any] = {"": saved} if path.suffix.lower() == ".rds" else saved
    frames = {str(name): each for name, each in objects.items() if isinstance(each, pd.DataFrame)}
    if not frames:
        raise InputError(f"{path} holds no data frame. Save one, made with as.data.frame.")
    names, required = _asked_for(path, frames, "object", request), set(map(fold, request.required))
    fitting = [name for name in names if required <= set(map(fold, frames[name].columns))]
    name = _only(path, fitting or names[:1], "object")
    frame = frames[name].rename(columns=str)
    if frame.index.dtype.kind != "i" and request.wanted is None:
        frame = frame.reset_index(names="")
    return of_frame(str(path) if len(frames) == 1 else f"{path} ({name})", frame, request)


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return Typed(int(cell) if cell.is_integer() else cell)
    return str(cell)


def _as_objects(cells: list[str]) -> np.ndarray:
    return np.array(cells, object)


def _workbook(path: Path, request: Request) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    above = (request.header or 1) - 1
    with _reading(path, CalamineError), CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        sheets = {
            name: [
                list(map(_cell_text, row))
                for row in workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )[above:]
            ]
            for name in _asked_for(path, names, "sheet", request)
        }
    tops = {name: rows[: layout.HEADER_SEARCH_ROWS] for name, rows in sheets.items()}
    if request.columns:
        found = {name: 0 if request.header else -1 for name, rows in tops.items() if rows}
    else:
        found = {
            name: at[0] for name, rows in tops.items() if (at := layout.find_header(rows, request))
        }
    if not found:
        raise layout.missing_header(str(path), tops.values(), request)
    sheet = _only(path, found, "sheet")
    name, index = str(path) if len(names) == 1 else f"{path} (sheet {sheet})", found[sheet]
    source = (
        Source(name, request.columns)
        if request.columns
        else layout.header_at(name, "row", tops[sheet], index, request)
    )
    records = enumerate(sheets[sheet][index + 1 :], above + index + 2)
    # As objects, the cells that are true numbers keep their type.
    return layout.collect(source, records, request, False, _as_objects)


_BINARY = {
    **dict.fromkeys([".parquet", ".pq"], _parquet),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _workbook),
    **dict.fromkeys([".sav", ".zsav"], _spss),
    **dict.fromkeys([".rds", ".rda", ".rdata"], _r),
    ".dta": _stata,
}


@contextmanager
def _open_zipped(path: Path, mode: str, encoding: str) -> Iterator[IO[str]]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1 or Path(names[0]).suffix.lower() not in (*_TEXT, *_JSON):
            raise InputError(f"{path} is an archive of {listing(names) or 'nothing'}. Unpack it.")
        with zipfile.Path(archive, names[0]).open(encoding=encoding) as file:
            yield file


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}


def unpacked(path: Path) -> Path:
    """Return a file's name without the extension of its compression."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} is over 2 GB, the limit. Split it by subject.")


def _text(path: Path, kind: str, request: Request) -> tuple[Table, str | None]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding=request.encoding) as file:
        size, lines = 0, 0
        for block in iter(functools.partial(file.read, 1 << 22), ""):
            if not size and "\0" in block[: 1 << 16]:
                raise UnicodeError("it has NUL bytes")
            size += len(block)
            lines += block.count("\n") * (kind != ".json")
            _check_size(path, size)
            check_row_count(str(path), lines - layout.HEADER_SEARCH_ROWS)
        if not size:
            raise InputError(f"{path} is empty.")
        file.seek(0)
        if kind not in _JSON:
            return delimited.read(str(path), file, request)
        with _reading(path, ValueError, TypeError, RecursionError):
            records = (
                [*map(json.loads, filter(str.strip, file))] if _JSON[kind] else json.load(file)
            )
            frame = pd.DataFrame(records, dtype=object)
    return of_frame(str(path), frame, request), None


def read(path: Path, request: Request) -> tuple[Table, str | None]:
    """Return a file's wanted columns as they are written, and its delimiter if it has one."""
    kind = unpacked(path).suffix.lower()
    damage = (OSError, EOFError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    with _reading(path, *damage):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the files in it: {path / '*.csv'}")
        _check_size(path, path.stat().st_size)
        if kind in _EXPORTS:
            raise InputError(f"{path} {_EXPORTS[kind]}.")
        if kind in _BINARY and path != unpacked(path):
            raise InputError(f"{path} is a compressed {kind} file. Unpack it.")
        try:
            return (
                (_BINARY[kind](path, request), None)
                if kind in _BINARY
                else _text(path, kind, request)
            )
        except UnicodeError as error:
            if kind not in (*_TEXT, *_JSON):
                raise InputError(
                    f"{path} cannot be read as a {kind} file. Export it as CSV or, if it is text, "
                    "rename it to end in .txt."
                ) from None
            name = request.encoding.removesuffix("-sig").upper()
            raise InputError(
                f"{path} is not {name} text ({getattr(error, 'reason', error)}). Save it as "
                '"CSV UTF-8", or name its encoding: --encoding cp1252 for Excel\'s plain CSV, '
                '--encoding utf-16 for "Unicode Text", as from E-Prime, or utf-16-le if that fails.'
            ) from None
