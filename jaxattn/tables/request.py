"""What a command asks of a table."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from jaxattn.tables.expressions import names_in
from jaxattn.tables.table import MOST_ROWS, InputError, pick_columns


@dataclass(frozen=True)
class Request:
    """The columns to read, and the user's hints about the file."""

    required: dict[str, str]  # from a column's name to the option that named it
    wanted: tuple[str, ...] | None  # None is all of them
    columns: tuple[str, ...] | None = None  # None if the command has no --columns
    encoding: str = "utf-8-sig"
    decimal: str | None = None
    sheet: str | None = None
    header: int | None = None  # its line, counting from 1
    expressions: tuple[str, ...] = ()  # formulas and conditions, whose columns are wanted too
    file_pattern: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16."
            ) from None
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , but is {self.decimal!r}.")
        line = self.header
        if line is not None and not (isinstance(line, Integral) and 1 <= line <= MOST_ROWS):
            raise InputError(f"--header must be a line's number, from 1, but is {line!r}.")

    def names(self, header: Sequence[object]) -> list[str] | None:
        """List the columns that are wanted of a source with this header."""
        if self.wanted is None:
            return None
        mentioned = (name for text in self.expressions for name in names_in(text, header))
        return list(dict.fromkeys([*self.wanted, *mentioned]))

    def pick(self, source: str, header: Sequence[object]) -> dict[str, int]:
        """Find the position of each wanted column that the header has."""
        return pick_columns(source, header, self.names(header))
