"""A table of alternatives, with their priors."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxattn.learning import Belief, Beta, Correlated, Independent
from jaxattn.learning.correlated import MOST_ALTERNATIVES
from jaxattn.tables import cells, reading
from jaxattn.tables.priors import check_covariance, distinct_names, filled, one_of
from jaxattn.tables.request import Request
from jaxattn.tables.table import UNNAMED, InputError, Table, fold, listing

_SPREADS = ("sd", "variance", "noise_sd", "noise_variance")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_MOST_DIGITS = 15


@dataclass(frozen=True)
class Columns:
    """The user's options about what the tables hold."""

    name: str | None = None
    mean: str = "mean"
    value: str = "value"
    beta: tuple[str, str] | None = None
    position: str | None = None
    length_scale: float | None = None
    noise_sd: float | None = None
    truth: str | None = None


@dataclass(frozen=True)
class Alternatives:
    """Named alternatives and the belief about them. `noise_variance` is None for a Beta belief."""

    names: tuple[str, ...]
    name_column: str
    belief: Belief
    noise_variance: np.ndarray | None
    truth: np.ndarray | None
    counts: np.ndarray
    description: str
    notes: tuple[str, ...]


def _number(text: str) -> float | None:
    """Read a name as a number, unless it is a code too long for a float to tell from others."""
    try:
        return (
            float(unicodedata.normalize("NFKC", text).replace(",", "."))
            if len(text) <= _MOST_DIGITS
            else None
        )
    except ValueError:
        return None


def match(texts: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Find each text among the names, or give -1. Spreadsheets respell 9.50, so 9.5 finds it."""
    by_text = {fold(name): i for i, name in enumerate(names)}
    by_number: dict[float | None, int] = {None: -1}
    for i, number in enumerate(map(_number, names)):
        by_number[number] = -1 if number in by_number else i
    return np.array([by_text.get(fold(t), by_number.get(_number(t), -1)) for t in texts], int)


def _name_column(table: Table, columns: Columns, others: list[str]) -> str:
    if columns.name:
        return str(one_of(table, columns.name))
    if not others:
        raise InputError(f"{table.sources[0].name} needs a column of names. Add one, or --name.")
    first = others[0]
    # A first column with no heading holds the names of a square table, or else row numbers.
    if first.startswith(UNNAMED) and len(others) > 1 and not cells.is_text(table, first):
        is_square = (match(table.frame[first].astype(str).tolist(), others) >= 0).all()
        first = first if is_square else others[1]
    return next((c for c in others if fold(c) in ("alternative", "name")), first)


def _at_least_zero(table: Table, column: str) -> np.ndarray:
    values = filled(table, column)
    if (bad := (values < 0) | (values > 1e150)).any():
        fault = "negative" if values[bad][0] < 0 else "too large"
        raise InputError(f"{table.place(bad)}: {column} is {fault} ({values[bad][0]:g}). Mend it.")
    return values


def _variances(table: Table, prefix: str) -> np.ndarray | None:
    """Read a spread that may be given as a standard deviation or as a variance."""
    sd, variance = one_of(table, f"{prefix}sd"), one_of(table, f"{prefix}variance")
    if sd and variance:
        raise InputError(f"{table.sources[0].name} has both {sd!r} and {variance!r}. Keep one.")
    if sd:
        return _at_least_zero(table, sd) ** 2
    return _at_least_zero(table, variance) if variance else None


def _noise(table: Table, noise_sd: float | None) -> np.ndarray:
    file, noise = table.sources[0].name, _variances(table, "noise_")
    if noise is not None and noise_sd is not None:
        raise InputError(f"{file} gives the noise of measurements already. Leave out --noise-sd.")
    if noise is not None:
        return noise
    if noise_sd is None:
        raise InputError(
            f"{file} does not say how noisy a measurement is. Add a column noise_sd or "
            "noise_variance, or give --noise-sd."
        )
    return np.full(len(table.frame), noise_sd**2)


def _covariance(table: Table, names: list[str], others: list[str]) -> np.ndarray | None:
    """Read the columns that are named after alternatives, if there are any."""
    owners = match(others, names)
    if (owners < 0).all():
        return None
    counts = np.bincount(owners[owners >= 0], minlength=len(names))
    if wrong := [repr(name) for name, count in zip(names, counts, strict=True) if count != 1]:
        raise InputError(
            f"{table.sources[0].name} has columns of covariances, but not exactly one for "
            f"{listing(wrong)}. Each alternative needs a column of the same name."
        )
    by_owner = dict(zip(owners, others, strict=True))
    covariance = np.column_stack([filled(table, by_owner[i]) for i in range(len(names))])
    check_covariance(table, names, covariance)
    return covariance


def _normal(
    table: Table, names: list[str], others: list[str], columns: Columns
) -> tuple[Belief, str]:
    file, mean = table.sources[0].name, filled(table, str(one_of(table, columns.mean)))
    variance, covariance = _variances(table, ""), _covariance(table, names, others)
    if (variance is None) == (covariance is None):
        raise InputError(
            f"{file} must give the prior's spread in just one way: a column sd, a column variance, "
            "or a column of covariances named after each alternative."
        )
    description = "correlated normal beliefs"
    if columns.position and columns.length_scale:
        if variance is None:
            raise InputError(f"{file} has covariances already. Leave out --position.")
        if len(names) > MOST_ALTERNATIVES:
            raise InputError(
                f"{file} has {len(names):,} alternatives. The limit for correlated ones is "
                f"{MOST_ALTERNATIVES:,}."
            )
        place = filled(table, str(one_of(table, columns.position)))
        apart = np.minimum(np.abs(place[:, None] - place), 40 * columns.length_scale)
        covariance = np.exp(-((apart / columns.length_scale) ** 2) / 2)
        covariance *= np.outer(np.sqrt(variance), np.sqrt(variance))
        description = (
            f"normal beliefs, correlated over {columns.length_scale:g} in {columns.position}"
        )
    if covariance is None:
        return Independent(mean, np.asarray(variance)), "independent normal beliefs"
    try:
        return Correlated(mean, covariance), description
    except ValueError as error:
        raise InputError(
            f"{file}: {error}. If its entries were rounded, give more digits, or use --position."
        ) from None


def _beta(table: Table, pair: tuple[str, str]) -> Beta:
    a, b = (_at_least_zero(table, str(one_of(table, name))) for name in pair)
    if (bad := np.minimum(a, b) < 1e-150).any():
        raise InputError(
            f"{table.place(bad)}: {pair[0]} and {pair[1]} must be positive. For a uniform prior, "
            "they are 1 plus the successes and 1 plus the failures."
        )
    return Beta(a, b)


def chances(table: Table, column: str, *, whole: bool) -> np.ndarray:
    """Return a column of numbers from 0 to 1 or, if `whole`, of just those two."""
    values = filled(table, column)
    if (bad := (values != 0) & (values != 1) if whole else (values < 0) | (values > 1)).any():
        raise InputError(
            f"{table.place(bad)}: with --beta, {column} must be "
            f"{'0 or 1' if whole else 'from 0 to 1'}, but is {values[bad][0]:g}."
        )
    return values


def _check_no_total(table: Table, names: list[str], column: str) -> None:
    """Refuse a spreadsheet's closing sum, which would pass for the best alternative."""
    *above, last = filled(table, str(one_of(table, column)))
    is_summary = np.isclose(last, [np.sum(above), np.mean(above)], rtol=1e-2).any()
    if is_summary and fold(names[-1]).strip(":") in _SUMMARIES:
        raise InputError(
            f"{table.place(np.arange(len(names)) == len(above))}: {names[-1]!r} sums up the rows "
            "above it. Remove it or, if it is an alternative, rename it."
        )


def read(path: Path, columns: Columns, hints: Request) -> Alternatives:
    """Read the alternatives. `hints` holds the encoding, decimal mark and sheet."""
    numbers = dict.fromkeys(columns.beta, "--beta") if columns.beta else {columns.mean: "--mean"}
    numbers |= {columns.truth: "--truth"} if columns.truth else {}
    named = ((columns.position, "--position"), (columns.name, "--name"))
    required = numbers | {column: option for column, option in named if column}
    table = reading.read(path, replace(hints, required=required, wanted=None))

    taken = {fold(column) for column in (*numbers, *_SPREADS)}
    others = [c for c in table.frame if fold(c) not in taken and table.frame[c].notna().any()]
    name_column = _name_column(table, columns, others)
    names = distinct_names(table, name_column, "alternative")
    if len(names) < 2:
        raise InputError(f"{path} has one alternative, so there is nothing to choose. Add more.")
    _check_no_total(table, names, next(iter(numbers)))
    belief: Belief
    if columns.beta:
        belief, description, noise = _beta(table, columns.beta), "Beta beliefs", None
    else:
        others = [column for column in others if column != name_column]
        belief, description = _normal(table, names, others, columns)
        noise = _noise(table, columns.noise_sd)
    truth = None
    if columns.truth:
        column = str(one_of(table, columns.truth))
        truth = chances(table, column, whole=False) if columns.beta else filled(table, column)
    name_column = "alternative" if name_column.startswith(UNNAMED) else name_column
    counts = np.zeros(len(names), int)
    return Alternatives(
        tuple(names), name_column, belief, noise, truth, counts, description, table.notes
    )
