"""Writing results: checked before the work starts, and never left half written."""

import operator
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from jaxattn.tables import staging
from jaxattn.tables.table import InputError

_READ_AS_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_PLAIN_NUMBER = re.compile(r"[-+][0-9]+\.?[0-9]*")


def check_destination(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    """Refuse a folder that cannot take these files, without creating anything."""
    try:
        for name in names:
            if (folder / name).is_dir():
                raise InputError(f"{folder / name} is a folder. Choose another place with --out.")
            if os.path.lexists(folder / name) and not overwrite:
                raise InputError(
                    f"{folder / name} already exists. Choose another place with --out, "
                    "or add --overwrite to replace it."
                )
            # On Windows this fails if another program has the file open.
            if (folder / name).is_file() and os.access(folder / name, os.W_OK):
                (folder / name).open("r+b").close()
        nearest = next(
            path for path in (folder, *folder.absolute().parents) if os.path.lexists(path)
        )
        probe = staging.hidden_name(nearest)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise unwritable(folder, error) from None


def unwritable(folder: Path, error: OSError) -> InputError:
    """Word a failure to write in a folder, naming the file if one is locked."""
    named = [Path(name) for name in (error.filename, error.filename2) if name]
    files = [path for path in named if not path.name.startswith(staging.UNFINISHED)]
    if isinstance(error, PermissionError) and files and os.path.isfile(files[0]):  # noqa: PTH113
        return InputError(
            f"Cannot replace {files[0]}: {error.strerror}. No file was changed. Close it if "
            "another program has it open, or choose another place with --out."
        )
    return InputError(
        f"Cannot write in {folder}: {error.strerror}. Choose another place with --out."
    )


def write_files(
    folder: Path, contents: Mapping[str, bytes], overwrite: bool, outdated: Iterable[str] = ()
) -> None:
    """Write all these files, or none. Old ones named in `outdated` go in the same step."""
    names = [*contents, *outdated]
    check_destination(folder, names, overwrite)
    writers = {name: operator.methodcaller("write", content) for name, content in contents.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging.change(folder, writers, names)
    except OSError as error:
        raise unwritable(folder, error) from None


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and _READ_AS_FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Render a table as CSV in which no text is a formula to a spreadsheet."""
    texts = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    safe = frame.copy(deep=False)
    for name in texts:
        safe[name] = frame[name].astype(object).map(_as_text)
    return safe.rename(columns=_as_text).to_csv(index=False, lineterminator="\n").encode()
