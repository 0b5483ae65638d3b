"""Reading settings from a TOML file, with errors that name the file and the key."""

import difflib
import re
import sys
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.tables.table import InputError, fold, listing

MOST_BYTES = 50 * 10**6
_SYNTAX = (
    "Write name = value, with decimal points (0.5), straight quotes round text, "
    "and true or false in lower case."
)


def _is_number(value: object) -> bool:
    return (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and abs(value) <= sys.float_info.max
    )


def as_key(written: str) -> str:
    """Return the one spelling of a key: in lower case, with _ between words."""
    return fold(written.replace("-", " ")).replace(" ", "_")


class Settings:
    """A table of a TOML file. Keys match whatever their case, and with - for _."""

    def __init__(self, source: str, table: dict[str, Any], prefix: str = "") -> None:
        self.source, self.prefix = source, prefix
        self._values: dict[str, Any] = {}
        for written, value in table.items():
            key = as_key(written)
            if key in self._values:
                raise self.error(key, "is given twice. Remove one")
            self._values[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def error(self, key: str, complaint: str) -> InputError:
        """Return the error for a key."""
        return InputError(f"{self.source}: {self.prefix}{key} {complaint}.")

    def _wrong(self, key: str, wanted: str, value: object) -> InputError:
        return self.error(key, f"must be {wanted}, but is {listing([repr(value)])}")

    def allow_only(self, keys: Collection[str]) -> None:
        """Refuse any other key, since a misspelt one would leave a default in force."""
        for key in (key for key in self._values if key not in keys):
            close = difflib.get_close_matches(key, keys, 1, 0.7)
            advice = f"Rename it {close[0]}" if close else f"The keys are {listing(keys, 30)}"
            raise self.error(listing([key]), f"is not a key here. {advice}")

    def value(self, key: str, default: Any = None) -> Any:
        """Return a value of any type. With no default, the key is required."""
        if default is None and key not in self:
            raise self.error(key, f"is missing. Add a line {key} = ...")
        return self._values.get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_number(value := self.value(key, default)):
            raise self._wrong(key, "a finite number, with no quotes", value)
        return float(value)

    def whole(self, key: str, least: int, most: int, default: int | None = None) -> int:
        if not (_is_number(value := self.value(key, default)) and value % 1 == 0) or not (
            least <= value <= most
        ):
            raise self._wrong(key, f"a whole number from {least:,} to {most:,}", value)
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            raise self._wrong(key, "true or false, with no quotes", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.value(key, default), str) or not value.strip():
            raise self._wrong(key, "text in quotes", value)
        return value.strip()

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        if default is None and key not in self:
            raise self.error(key, f"is missing. Set it to one of {listing(choices)}")
        if (chosen := as_key(self.text(key, default))) not in choices:
            raise self._wrong(key, f"one of {listing(choices)}", self.value(key))
        return chosen

    def names(self, key: str, default: list[str] | None = None) -> list[str]:
        """Return a list of names that differ by more than case."""
        value = self.value(key, default)
        if not isinstance(value, list) or not all(
            _is_number(name) or (isinstance(name, str) and name.strip()) for name in value
        ):
            raise self._wrong(key, 'a list of names, as in ["low", "high"]', value)
        names = [str(name).strip() for name in value]
        if len(set(map(fold, names))) < len(names):
            raise self._wrong(key, "names that all differ", value)
        return names

    def _row(self, key: str, value: object, length: int | None) -> list[float]:
        if not isinstance(value, list):
            raise self._wrong(key, "a list of numbers in square brackets", value)
        for place, entry in enumerate(value, 1):
            if not _is_number(entry):
                raise self._wrong(
                    f"{key}, entry {place},", "a finite number, with no quotes", entry
                )
        if length is not None and len(value) != length:
            raise self.error(
                key,
                f"needs {length} numbers, but has {len(value)}. "
                "Put commas between numbers, and decimal points within them",
            )
        return value

    def vector(self, key: str, length: int | None = None) -> np.ndarray:
        return np.array(self._row(key, self.value(key), length), float)

    def number_or_vector(self, key: str, length: int, default: float | None = None) -> np.ndarray:
        if isinstance(self.value(key, default), list):
            return self.vector(key, length)
        return np.array(self.number(key, default))

    def square(self, key: str) -> np.ndarray:
        """Return a square matrix, written as a list of rows."""
        rows = self.value(key)
        if not (isinstance(rows, list) and rows and all(isinstance(row, list) for row in rows)):
            raise self._wrong(key, "a list of rows, as in [[0.9, 0.1], [0.2, 0.8]]", rows)
        return np.array(
            [self._row(f"{key}, row {i},", row, len(rows)) for i, row in enumerate(rows, 1)], float
        )

    def table(self, key: str) -> "Settings":
        if not isinstance(value := self.value(key), dict):
            raise self._wrong(key, "a table", value)
        return Settings(self.source, value, f"{self.prefix}{key}.")


def read(path: Path) -> Settings:
    """Read a file, which TOML requires to be UTF-8."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES // 10**6} MB, the limit.")
    try:
        text = content.decode("utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        shown = f": {listing([text.split(chr(10))[int(line[1]) - 1].strip()])}" if line else ""
        raise InputError(f"{path} is not valid TOML. {error}{shown}\n{_SYNTAX}") from None
    return Settings(str(path), table)
