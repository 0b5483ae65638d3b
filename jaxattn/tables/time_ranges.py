"""The range of response times that a fit keeps, from `--rt-min`, `--rt-max` and `--where`.

The likelihood is conditioned on that range. So a condition on the times must be one that can be
read as a range.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxattn.tables import cells, conditions, time_scale
from jaxattn.tables.expressions import names_in
from jaxattn.tables.spelling import GAP_WORDS
from jaxattn.tables.table import InputError, Table

Limit = float | str | None  # seconds, or a column of them

_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.NotEq: "!=", ast.Eq: "=="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_BETWEEN = {"both": (">=", "<="), "neither": (">", "<"), "left": (">=", "<"), "right": (">", "<=")}
_PRESENCE = {"notna": True, "notnull": True, "isna": False, "isnull": False}
_TESTS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_TESTS |= {"!=": np.not_equal}
_FAR = 3  # times the slowest response


class Comparison(NamedTuple):
    """`rt sign limit`, in the unit of the file. The limit is an expression."""

    sign: str
    limit: str


_HAS_A_TIME = Comparison(">", "-inf")


class Where(NamedTuple):
    """A condition, split into what it says of the times and the rest."""

    typed: str | None
    times: list[Comparison]
    rest: str | None


def _not_a_range(where: str, rt: str) -> InputError:
    return InputError(
        f"--where {where!r} selects on the response times, but not as a range, so the likelihood "
        f'cannot allow for it. Write it as in "{rt} > 0.2 and {rt} < 5", or give the range in '
        "seconds with --rt-min and --rt-max, which take a number or a column."
    )


def mentions(table: Table, expression: str, names: list[str]) -> bool:
    """Say whether an expression reads one of these columns, or calls a method of it."""
    return not set(names).isdisjoint(names_in(expression, table.frame))


def names_of(table: Table, column: str) -> list[str]:
    """List a column, and then any other name under which it was read."""
    frame = table.frame
    return [column, *(n for n in frame if n != column and frame[n].equals(frame[column]))]


def _clauses(node: ast.expr, holds: bool = True) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the parts that must all be true, or all be false where `holds` is."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.Invert):
        yield from _clauses(node.operand, not holds)
    elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) == holds:
        for value in node.values:
            yield from _clauses(value, holds)
    elif isinstance(node, ast.Compare) and holds:
        yield from ((pair, True) for pair in conditions.pairs(node))
    else:
        yield node, holds


def _comparisons(node: ast.expr, holds: bool, names: list[str]) -> list[Comparison] | None:
    """Read one clause that mentions the times, if it is a range."""
    match node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _SIGNS:
            sign = _SIGNS[type(operator)]
            sign = sign if holds else _NEGATED[sign]
            if conditions.name_of(right) in names:
                left, sign, right = right, _MIRRORED.get(sign, sign), left
            if conditions.name_of(left) in names and sign != "==":
                is_gap = isinstance(right, ast.Constant) and str(right.value) in GAP_WORDS
                return [
                    _HAS_A_TIME if is_gap and sign == "!=" else Comparison(sign, ast.unparse(right))
                ]
        case ast.Call(ast.Attribute(column, "between"), [*ends], keywords) if holds:
            given = [*ends[2:], *(keyword.value for keyword in keywords)]
            signs = _BETWEEN.get(ast.unparse(given[0]).strip("'") if given else "both")
            if conditions.name_of(column) in names and signs and len(ends) >= 2:
                return [*map(Comparison, signs, map(ast.unparse, ends))]
        case ast.Call(ast.Attribute(column, method), [], []) if _PRESENCE.get(method) == holds:
            if conditions.name_of(column) in names:
                return [_HAS_A_TIME]
    return None


def split(table: Table, where: str | None, rt: str) -> Where:
    """Take the conditions on the column `rt` out of `where`."""
    if where is None or not mentions(table, where, names := names_of(table, rt)):
        return Where(where, [], where)
    times, rest = [], []
    for node, holds in _clauses(conditions.parse(table, where)):
        if not mentions(table, text := ast.unparse(node), names):
            rest.append(f"({text})" if holds else f"(not ({text}))")
        elif found := _comparisons(node, holds, names):
            times += found
        else:
            raise _not_a_range(where, rt)
    return Where(where, times, " and ".join(rest) or None)


class Kept(NamedTuple):
    """Each row's range in seconds, and whether its own time is inside."""

    rt_min: np.ndarray
    rt_max: np.ndarray
    inside: np.ndarray
    needs_a_time: bool  # some condition is there only to drop the rows that have no time

    @classmethod
    def everything(cls, count: int) -> "Kept":
        return cls(np.zeros(count), np.full(count, np.inf), np.ones(count, bool), False)

    def on(self, rows: np.ndarray) -> "Kept":
        return Kept(self.rt_min[rows], self.rt_max[rows], self.inside[rows], self.needs_a_time)


def _column_of_seconds(table: Table, name: str, option: str) -> np.ndarray:
    if name not in table.frame:
        raise table.no_column(name, option)
    values = cells.numbers(table, name)
    if (gaps := np.isnan(values)).any():
        raise InputError(
            f"{table.place(gaps)}: column {name!r} ({option}) has no value. Fill it in."
        )
    return values


def _check_unit(limit: np.ndarray, given: np.ndarray, per_second: float, where: Where) -> None:
    """Refuse a limit that is so far from every time that it must be in the other unit."""
    typical, value = time_scale.typical(given), np.median(limit)
    if per_second == 1:
        is_wrong = max(time_scale.FAR * typical, np.nanmax(given, initial=0)) < value < np.inf
    else:
        is_wrong = 0 < value < typical / time_scale.FAR and value != 1
    if is_wrong:
        raise InputError(
            f"--where {where.typed!r} compares the times with {value:g}, but their median is "
            f"{typical:.3g}. Write it in the unit of the file, {'s' if per_second == 1 else 'ms'}."
        )


def kept(
    table: Table, rt: str, per_second: float, where: Where, rt_min: Limit, rt_max: Limit
) -> Kept | None:
    """Work out the range that each row had to be in, if there is any."""
    if not where.times and rt_min is None and rt_max is None:
        return None
    given = cells.numbers(table, rt)
    # Each test is a sign, the times, the limit, and the unit of those two in seconds.
    tests: list[tuple[str, np.ndarray, Any, float]] = []
    for sign, text in where.times:
        limit = np.asarray(conditions.evaluate(table, text))
        varies_with_time = limit.ndim and mentions(table, text, names_of(table, rt))
        if limit.dtype.kind not in "iuf" or varies_with_time:
            raise _not_a_range(str(where.typed), rt)
        if sign != "!=":
            _check_unit(limit, given, per_second, where)
        if sign == "!=" and (limit > 0).any():
            # A code for a miss is no time at all, or else lies past all the real ones.
            if (given > limit).any():
                raise _not_a_range(str(where.typed), rt)
            # Close past them it is a deadline, and far past them it says nothing of the rest.
            sign = "<" if (_FAR * given[given < limit] > limit.min()).any() else sign
        tests.append((sign, given, limit, per_second))
    seconds = given / per_second
    for sign, option, asked in ((">=", "--rt-min", rt_min), ("<=", "--rt-max", rt_max)):
        if asked is None:
            continue
        is_column = isinstance(asked, str)
        limit = _column_of_seconds(table, str(asked), option) if is_column else np.array(asked)
        medians = time_scale.LONG if sign == ">=" else time_scale.FAR
        time_scale.check(option, np.median(limit), time_scale.typical(seconds), medians)
        tests.append((sign, seconds, limit, 1.0))

    least, most, inside, needs_a_time = Kept.everything(given.size)
    for sign, times, limit, unit in tests:
        # A missing time may be a time-out. The options leave it to be refused or declared.
        inside &= _TESTS[sign](times, limit) | (np.isnan(times) & (times is seconds))
        if sign.startswith("<"):
            most = np.minimum(most, limit / unit)
        elif sign.startswith(">"):
            least = np.maximum(least, limit / unit)
        needs_a_time |= times is given and (sign == "!=" or bool(np.all(limit <= 0)))
    return Kept(least, most, inside, needs_a_time)
