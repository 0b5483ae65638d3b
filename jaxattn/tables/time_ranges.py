"""The range of response times that a fit keeps, from `--rt-min`, `--rt-max` and `--where`.

The likelihood is conditioned on that range. So a condition on the times must be one that can be
read as a range.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxattn.tables import cells, formulas
from jaxattn.tables.table import InputError, Table, no_such_column

Limit = float | str | None  # seconds, or a column of them

_QUOTED_OR_LOGICAL = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[&|~]""")
# pandas gives these signs the precedence of the words.
_WORDS = {"&": " and ", "|": " or ", "~": " not "}
_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.NotEq: "!=", ast.Eq: "=="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_BETWEEN = {"both": (">=", "<="), "neither": (">", "<"), "left": (">=", "<"), "right": (">", "<=")}
_PRESENCE = {"notna": True, "notnull": True, "isna": False, "isnull": False}
_TESTS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_TESTS |= {"!=": np.not_equal}
_FAR = 3  # times the slowest response
_MOST_MEDIANS = 1000  # a limit past this many median times is in milliseconds


class Comparison(NamedTuple):
    """`rt sign limit`, in the unit of the file. The limit is an expression."""

    sign: str
    limit: str


class Where(NamedTuple):
    """A condition, split into what it says of the times and the rest."""

    times: list[Comparison]
    rest: str | None


def _not_a_range(where: str, rt: str) -> InputError:
    return InputError(
        f"--where {where!r} selects on the response times, but not as a range, so the likelihood "
        f'cannot allow for it. Write it as in "{rt} > 0.2 and {rt} < 5", or give the range in '
        "seconds with --rt-min and --rt-max, which take a number or a column."
    )


def _mentions(expression: str, names: list[str]) -> bool:
    """Say whether an expression reads one of these columns, or calls a method of it."""
    return not set(names).isdisjoint(formulas.names_in(expression))


def _names_of(table: Table, rt: str) -> list[str]:
    """List `rt`, and then any other name under which the same times were read."""
    frame = table.frame
    return [rt, *(name for name in frame if name != rt and frame[name].equals(frame[rt]))]


class _Splitter:
    """Reads a condition as Python, with plain names in place of those in backticks."""

    def __init__(self, where: str, names: list[str]) -> None:
        self.where, self.names = where, names
        self.quoted: dict[str, str] = {}

        def plain(match: re.Match[str]) -> str:
            if not match[0].startswith("`"):
                return _WORDS.get(match[0], match[0])
            self.quoted[name := f"_quoted_{len(self.quoted)}_"] = match[0]
            return name

        try:
            self.tree = ast.parse(_QUOTED_OR_LOGICAL.sub(plain, where).strip(), mode="eval").body
        except SyntaxError:
            raise _not_a_range(where, names[0]) from None

    def text(self, node: ast.expr) -> str:
        return re.sub(r"_quoted_\d+_", lambda match: self.quoted[match[0]], ast.unparse(node))

    def _is_time(self, node: ast.expr) -> bool:
        return self.text(node).strip("`") in self.names

    def clauses(self, node: ast.expr, holds: bool = True) -> Iterator[tuple[ast.expr, bool]]:
        """Yield the parts that must all be true, or all be false where `holds` is."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            yield from self.clauses(node.operand, not holds)
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) == holds:
            for value in node.values:
                yield from self.clauses(value, holds)
        elif isinstance(node, ast.Compare) and len(node.ops) > 1 and holds:
            sides = [node.left, *node.comparators]
            for left, sign, right in zip(sides, node.ops, sides[1:], strict=False):
                yield ast.Compare(left, [sign], [right]), True
        else:
            yield node, holds

    def comparisons(self, node: ast.expr, holds: bool) -> list[Comparison]:
        """Read one clause that mentions the times."""
        match node:
            case ast.Compare(left, [operator], [right]) if type(operator) in _SIGNS:
                sign = _SIGNS[type(operator)]
                sign = sign if holds else _NEGATED[sign]
                if self._is_time(right):
                    left, sign, right = right, _MIRRORED.get(sign, sign), left
                if self._is_time(left) and sign != "==":
                    return [Comparison(sign, self.text(right))]
            case ast.Call(ast.Attribute(column, "between"), [*ends], keywords) if holds:
                given = [*ends[2:], *(keyword.value for keyword in keywords)]
                signs = _BETWEEN.get(self.text(given[0]).strip("'") if given else "both")
                if self._is_time(column) and signs and len(ends) >= 2:
                    return [*map(Comparison, signs, map(self.text, ends))]
            case ast.Call(ast.Attribute(column, method), [], []) if _PRESENCE.get(method) == holds:
                if self._is_time(column):
                    return [Comparison(">", "-inf")]
        raise _not_a_range(self.where, self.names[0])


def split(table: Table, where: str | None, rt: str) -> Where:
    """Take the conditions on the column `rt` out of `where`."""
    if where is None or not _mentions(where, names := _names_of(table, rt)):
        return Where([], where)
    splitter, times, rest = _Splitter(where, names), [], []
    for node, holds in splitter.clauses(splitter.tree):
        if _mentions(text := splitter.text(node), names):
            times += splitter.comparisons(node, holds)
        else:
            rest.append(f"({text})" if holds else f"(not ({text}))")
    return Where(times, " and ".join(rest) or None)


class Kept(NamedTuple):
    """Each row's range in seconds, and whether its own time is inside."""

    rt_min: np.ndarray
    rt_max: np.ndarray
    inside: np.ndarray
    needs_a_time: bool  # some condition is there only to drop the rows that have no time

    def on(self, rows: np.ndarray) -> "Kept":
        return Kept(self.rt_min[rows], self.rt_max[rows], self.inside[rows], self.needs_a_time)


def _column_of_seconds(table: Table, name: str, option: str) -> np.ndarray:
    if name not in table.frame:
        raise no_such_column(table.sources[0].name, table.sources[0].header, name, option)
    values = cells.numbers(table, name)
    if (gaps := np.isnan(values)).any():
        raise InputError(
            f"{table.place(gaps)}: column {name!r} ({option}) has no value. Fill it in."
        )
    return values


def kept(
    table: Table, rt: str, per_second: float, where: str | None, rt_min: Limit, rt_max: Limit
) -> Kept | None:
    """Work out the range that each row had to be in, if there is any."""
    comparisons = split(table, where, rt).times
    if not comparisons and rt_min is None and rt_max is None:
        return None
    given = cells.numbers(table, rt)
    # Each test is a sign, the times, the limit, and the unit of those two in seconds.
    tests: list[tuple[str, np.ndarray, Any, float]] = []
    for sign, text in comparisons:
        limit = np.asarray(formulas.evaluate(table, text, "--where"))
        varies_with_time = limit.ndim and _mentions(text, _names_of(table, rt))
        if limit.dtype.kind not in "iuf" or varies_with_time:
            raise _not_a_range(str(where), rt)
        if sign == "!=" and (limit > 0).any():
            # A code for a miss is no time at all, or else lies past all the real ones.
            if (given > limit).any():
                raise _not_a_range(str(where), rt)
            # Close past them it is a deadline, and far past them it says nothing of the rest.
            sign = "<" if (_FAR * given[given < limit] > limit.min()).any() else sign
        tests.append((sign, given, limit, per_second))
    seconds = given / per_second
    for sign, option, asked in ((">=", "--rt-min", rt_min), ("<=", "--rt-max", rt_max)):
        if asked is None:
            continue
        is_column = isinstance(asked, str)
        limit = _column_of_seconds(table, str(asked), option) if is_column else np.array(asked)
        typical = pd.Series(seconds[seconds > 0]).median()
        if _MOST_MEDIANS * typical / (10 if sign == ">=" else 1) < np.median(limit) < np.inf:
            raise InputError(
                f"{option} is {np.median(limit):g}, but the median response takes {typical:.3g} s. "
                "Give it in seconds, whatever --rt-unit is."
            )
        tests.append((sign, seconds, limit, 1.0))

    least, most = np.zeros(given.size), np.full(given.size, np.inf)
    inside, needs_a_time = np.ones(given.size, bool), False
    for sign, times, limit, unit in tests:
        # A missing time may be a time-out. The options leave it to be refused or declared.
        inside &= _TESTS[sign](times, limit) | (np.isnan(times) & (times is seconds))
        if sign.startswith("<"):
            most = np.minimum(most, limit / unit)
        elif sign.startswith(">"):
            least = np.maximum(least, limit / unit)
        needs_a_time |= times is given and (sign == "!=" or bool(np.all(limit <= 0)))
    return Kept(least, most, inside, needs_a_time)
