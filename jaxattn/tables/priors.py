"""A prior over named sources: a row for each, with its covariances, weight and noise."""

from dataclasses import dataclass

import numpy as np

from jaxattn.tables import cells, reading
from jaxattn.tables.request import Request
from jaxattn.tables.table import UNNAMED, InputError, Table, fold, listing


@dataclass(frozen=True)
class NamedPrior:
    """The arguments of the attention functions, with the sources' names."""

    names: tuple[str, ...]
    covariance: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    notes: tuple[str, ...]


def one_of(table: Table, name: str) -> str | None:
    """Find the column of this name, whatever its case, if there is one."""
    found = [column for column in table.frame if fold(column) == fold(name)]
    if len(found) > 1:
        raise InputError(
            f"{table.sources[0].name} has {len(found)} columns named {name!r}. Rename all but one."
        )
    return found[0] if found else None


def filled(table: Table, column: str) -> np.ndarray:
    """Return a column of numbers that has no gaps."""
    values = cells.numbers(table, column, "Mend it.")
    if (gaps := ~np.isfinite(values)).any():
        raise InputError(
            f"{table.place(gaps)}: column {column!r} has no value. Fill in every cell."
        )
    return values


def distinct_names(table: Table, column: str, noun: str) -> list[str]:
    """Return a column of names, none missing or repeated."""
    names = table.frame[column].astype("string")
    bad = names.isna().to_numpy() | names.map(fold).duplicated().to_numpy()
    if bad.any():
        raise InputError(
            f"{table.place(bad)}: each {noun} needs a name of its own in column {column!r}."
        )
    return list(names)


def check_covariance(table: Table, names: list[str], covariance: np.ndarray) -> None:
    """Refuse, with its place, any one entry that cannot be in a covariance."""
    spread = np.sqrt(np.abs(np.diag(covariance)))
    scale, rows = np.outer(spread, spread), np.arange(len(names))
    if (negative := np.diag(covariance) < 0).any():
        raise InputError(
            f"{table.place(negative)}: the variance of {names[negative.argmax()]!r} is negative."
        )
    for i, j in np.argwhere(np.abs(covariance - covariance.T) > 1e-9 * scale)[:1]:
        raise InputError(
            f"{table.place((rows == i) | (rows == j))}: the covariance of {names[i]!r} and "
            f"{names[j]!r} is given as both {covariance[i, j]:.12g} and {covariance[j, i]:.12g}. "
            "Make the table symmetric."
        )
    for i, j in np.argwhere(np.abs(covariance) > (1 + 1e-14) * scale)[:1]:
        raise InputError(
            f"{table.place(rows == i)}: the covariance of {names[i]!r} and {names[j]!r} implies a "
            "correlation beyond 1. The diagonal holds variances, not standard deviations."
        )


def read(data: reading.Data, weight: str, noise: str | None, request: Request) -> NamedPrior:
    """Read a prior. With `noise=None`, a column named noise is used if there is one."""
    table = reading.read(data, request)
    file = table.sources[0].name
    weight_column, noise_column = one_of(table, weight), one_of(table, noise or "noise")
    others = [
        c
        for c in table.frame
        if c not in (weight_column, noise_column) and table.frame[c].notna().any()
    ]
    if not others or weight_column is None:
        raise InputError(
            f"{file} needs a column of names, then a column for each source, and {weight!r}."
        )

    def matches(column: str) -> int:
        return len(set(table.frame[column].map(fold)) & set(map(fold, others)))

    texts = [column for column in others if cells.is_text(table, column)]
    name_column = max(texts or others[:1], key=matches)
    names = distinct_names(table, name_column, "source")
    columns = [one_of(table, name) for name in names]
    if absent := [
        name for name, column in zip(names, columns, strict=True) if column not in others
    ]:
        raise InputError(
            f"{file} has no column of covariances for {listing(map(repr, absent))}. Each source "
            f"named in column {name_column!r} needs a column of the same name."
        )
    # A spare column of numbers is a source whose row is lost, or a misspelt noise column.
    spare = [
        c for c in others if c not in (*columns, *texts, name_column) and not c.startswith(UNNAMED)
    ]
    if spare:
        raise InputError(
            f"{file} has a column {spare[0]!r}, but no row for that source. "
            "Add it, or remove the column."
        )

    covariance = np.column_stack([filled(table, str(column)) for column in columns])
    check_covariance(table, names, covariance)
    levels = np.ones(len(names)) if noise_column is None else filled(table, noise_column)
    if (bad := levels <= 0).any():
        raise InputError(f"{table.place(bad)}: noise must be positive.")
    return NamedPrior(tuple(names), covariance, filled(table, weight_column), levels, table.notes)
