"""Reading the wanted columns from DataFrames and from files of every supported kind."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from jaxattn.tables import file_names, formats
from jaxattn.tables.request import Request
from jaxattn.tables.spelling import tidy
from jaxattn.tables.table import FRAME, InputError, Table, check_row_count, fold

PathLike = str | os.PathLike[str]
Data: TypeAlias = pd.DataFrame | PathLike | Sequence[PathLike]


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


def _read_file(path: Path, named: dict[str, str], request: Request) -> Table:
    """Read one file. A wanted column that it lacks may be among those `named` by its name."""
    table, delimiter = formats.read(path, request)
    table, header = tidy(table, request.decimal, delimiter), table.sources[0].header
    asked = file_names.fields(request.file_pattern) if request.file_pattern else []
    if clashes := [name for name in asked if fold(name) in map(fold, header)]:
        raise InputError(
            f"{path} already has a column {clashes[0]!r}. Use another name in --file-pattern."
        )
    wanted = [name for name in request.names(header) or () if name not in table.frame]
    parts = {fold(name): part for name, part in named.items()}
    found = {name: parts[fold(name)] for name in wanted if fold(name) in parts}
    return table.with_columns(
        {name: pd.Series(part, table.frame.index, "string") for name, part in found.items()}
    )


def read(data: Data, request: Request) -> Table:
    """Read the wanted columns."""
    if isinstance(data, pd.DataFrame):
        if request.file_pattern:
            raise InputError("--file-pattern needs files, but the data is a DataFrame.")
        table = formats.of_frame(FRAME, data, request, data.index.to_numpy())
        tables = [tidy(table, request.decimal, None)]
    else:
        paths = paths_of(data)
        named = file_names.columns(paths, request.file_pattern)
        tables = [_read_file(*pair, request) for pair in zip(paths, named, strict=True)]
    for table in tables:
        for name, option in request.required.items():
            if fold(name) not in map(fold, table.frame):
                raise table.no_column(name, option)
    return _concatenate(tables)


def every_column(data: Data, request: Request, table: Table) -> pd.DataFrame:
    """Return the columns of a table that was just read, and beside them the unread, as written."""
    parts, known = [], set(map(fold, table.frame))
    paths = paths_of(data)
    for number, source in enumerate(table.sources):
        counts = Counter(map(fold, source.header))
        unread = [
            str(n).strip() for n in source.header if fold(n) not in known and counts[fold(n)] == 1
        ]
        rest = replace(request, wanted=tuple(filter(None, unread)), expressions=())
        positions = table.position_of_row[table.source_of_row == number]
        if not rest.wanted:
            parts.append(pd.DataFrame(index=positions))
        elif not paths:
            parts.append(formats.of_frame(FRAME, data, rest).frame)
        else:
            found = formats.read(paths[number], rest)[0]
            parts.append(found.frame.set_axis(found.position_of_row).reindex(positions))
    return pd.concat([table.frame, pd.concat(parts, ignore_index=True)], axis=1)
