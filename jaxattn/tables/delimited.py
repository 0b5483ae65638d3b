"""Reading text files whose fields are split by tabs, semicolons, commas, bars or spaces."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from jaxattn.tables import layout
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError, Source, Table

WHITESPACE = " "
# jsPsych keeps whole images and eye traces in a cell.
csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))


def _split_on_whitespace(line: str) -> list[str]:
    fields = line.split()
    if '"' in line and line.count('"') % 2 == 0:
        fields = [field.replace('"', "") for field in re.findall(r'(?:"[^"]*"|[^\s"])+', line)]
    return ["#" + fields[1], *fields[2:]] if len(fields) > 1 and fields[0] == "#" else fields


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        return _split_on_whitespace(line)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _records(
    name: str, lines: Iterable[str], delimiter: str, skipped: int
) -> Iterator[layout.Record]:
    if delimiter == WHITESPACE:
        yield from enumerate(map(_split_on_whitespace, lines), skipped + 1)
        return
    # Strict, or one stray quote would swallow the rows after it. Spaces after a closing quote
    # are harmless, though, and strictness would refuse them.
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    trimmed = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for fields in reader:
            if skipped + reader.line_num > number:
                _check_not_swallowing(name, number, fields, delimiter)
            yield number, fields
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {number} has a quote that is not closed ({error})."
        ) from None


def _check_not_swallowing(name: str, number: int, fields: Sequence[str], delimiter: str) -> None:
    """Tell a note of several lines from two stray quotes with trials between them."""
    for field in fields:
        later_lines = field.split("\n")[1:]
        if any(
            line.count(delimiter) >= len(fields) - 1 and re.search(r"\d", line)
            for line in later_lines
        ):
            raise InputError(f"{name}, line {number} has a quote that runs on over other trials.")


def read(name: str, file: IO[str], request: Request) -> tuple[Table, str]:
    """Read a delimited file. Return its table, and the delimiter."""
    above = (request.header or 1) - 1
    top = list(itertools.islice(file, above, above + layout.HEADER_SEARCH_ROWS))
    splits = {mark: [_split_line(line, mark) for line in top] for mark in f"\t;,|{WHITESPACE}"}
    if request.columns:
        width, index = len(request.columns), 0 if request.header else -1
        delimiter = max(splits, key=lambda mark: sum(len(row) == width for row in splits[mark]))
        source = Source(name, request.columns, "line")
    else:
        found = {m: at for m, rows in splits.items() if (at := layout.find_header(rows, request))}
        if not found:
            spaced = splits.pop(WHITESPACE)
            ends = (row[-1] for rows in splits.values() for row in rows if len(row) > 1)
            is_spaced = all(map(layout.STARTS_AS_NUMBER.match, ends))
            raise layout.missing_header(name, [spaced] if is_spaced else splits.values(), request)
        delimiter = max(found, key=lambda mark: found[mark][1])
        index = found[delimiter][0]
        # fast-dm's files mix tabs and spaces, and begin rows with either.
        if top[index].startswith("#") and found.get(WHITESPACE) == (index, True):
            delimiter = WHITESPACE
        source = layout.header_at(name, "line", splits[delimiter], index, request)
        # R's write.table begins each row with its name, in quotes, and has no heading for that.
        rows = zip(top[index + 1 : index + 4], splits[delimiter][index + 1 :], strict=False)
        if all(
            line[0] == '"' and row[len(source.header) :] == row[-1:] != [""] for line, row in rows
        ):
            source = Source(name, ["", *source.header], "line")

    lines = itertools.chain(top[index + 1 :], file)
    records = _records(name, lines, delimiter, above + index + 1)
    exact = delimiter == WHITESPACE or bool(request.columns)
    return layout.collect(source, records, request, exact), delimiter
