"""A table's columns, and how their values become a DataFrame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

STATUS, DRAW = "status", "draw"
FIRST_STATUSES = OK, NAN, ERROR = "ok", "nan", "error"


class Column(NamedTuple):
    """A column of numbers or, if it has labels, of positions among them."""

    name: str
    dtype: str
    labels: tuple[str, ...] | None = None


def row_bytes(columns: Sequence[Column]) -> int:
    return sum(np.dtype(column.dtype).itemsize for column in columns)


def allocate(columns: Sequence[Column], rows: int) -> list[np.ndarray]:
    return [np.empty(rows, column.dtype) for column in columns]


def frame(columns: Sequence[Column], values: Sequence[np.ndarray], index: pd.Index) -> pd.DataFrame:
    """Label the values. The index numbers the points."""
    data = {
        name: array if labels is None else pd.Categorical.from_codes(array, labels)
        for (name, _, labels), array in zip(columns, values, strict=True)
    }
    # pandas warns of a table in over 100 pieces, and copying joins them.
    return pd.DataFrame(data, index.rename("point"), copy=len(data) > 64)
