"""Expressions over a table's columns: formulas for parameters, and conditions on rows."""

import keyword
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn.tables import cells
from jaxattn.tables.table import MOST_BYTES, InputError, Table, no_such_column

MOST_COEFFICIENTS = 200
_STRING = re.compile(r"""(`[^`]*`)|"[^"]*"|'[^']*'""")
_NAME = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*(?:\.\w+)*)(?![\w.]|\s*\(|\s*=(?!=))")
_FACTOR = re.compile(r"\bC\(\s*(?:`([^`]+)`|([\w.]+))\s*[,)]")


@dataclass(frozen=True)
class Design:
    """A parameter's value on each trial is `matrix @ coefficients`."""

    matrix: np.ndarray
    terms: tuple[str, ...]


def names_in(expression: str) -> list[str]:
    """Return the words of an expression that may be columns."""
    found = _NAME.findall(_STRING.sub(lambda match: match[1] or " ", expression))
    names = [quoted or bare for quoted, bare in found if not keyword.iskeyword(bare)]
    return list(dict.fromkeys(names))


def _columns_for(table: Table, expression: str, *, in_formula: bool) -> pd.DataFrame:
    factors = {quoted or bare for quoted, bare in _FACTOR.findall(expression)}
    names = [name for name in names_in(expression) if name in table.frame]
    columns = {
        name: cells.values(table, name, as_factor=name in factors, in_formula=in_formula)
        for name in names
    }
    return pd.DataFrame(columns, index=table.frame.index)


def _failure(table: Table, expression: str, option: str, error: Exception) -> InputError:
    source = table.sources[0]
    for name in names_in(expression):
        if name not in table.frame and re.search(rf"['`]{re.escape(name)}['`]", str(error)):
            return no_such_column(source.name, source.header, name, option)
    reason = str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else repr(error)
    return InputError(f"{option} {expression!r} cannot be evaluated: {reason}.")


def condition(table: Table, expression: str, option: str) -> np.ndarray:
    """Return the rows where a condition such as `rt < 5 and block != 1` holds."""
    columns = _columns_for(table, expression, in_formula=False)
    try:
        holds = columns.eval(expression, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # the user's expression may raise anything
        raise _failure(table, expression, option, error) from None
    if not isinstance(holds, pd.Series) or not pd.api.types.is_bool_dtype(holds):
        raise InputError(f'{option} {expression!r} is not a condition on rows, such as "rt < 5".')
    return holds.fillna(False).to_numpy(bool)


def design(table: Table, formula: str, option: str, fitted_to: Table | None = None) -> Design:
    """Build a formula's design matrix, with the levels and centring of `fitted_to` if given."""
    import formulaic

    columns = _columns_for(table, formula, in_formula=True)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # Left as a warning, a level outside those listed would be read as the baseline.
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            first = (
                columns if fitted_to is None else _columns_for(fitted_to, formula, in_formula=True)
            )
            sparse = formulaic.model_matrix(
                formula, first, context={}, na_action="ignore", output="sparse"
            )
            if fitted_to is not None:
                sparse = sparse.model_spec.get_model_matrix(columns, context={})
    except Exception as error:  # the user's formula may raise anything
        raise _failure(table, formula, option, error) from None
    if not isinstance(sparse, formulaic.ModelMatrix):
        raise InputError(
            f'{option} takes only the right side of a formula, such as "0 + coherence".'
        )

    rows, count = sparse.shape
    if not 0 < count <= MOST_COEFFICIENTS or 8 * rows * count > MOST_BYTES:
        raise InputError(
            f"{option} {formula!r} has {count:,} coefficients for {rows:,} trials. The limits are "
            f"1 to {MOST_COEFFICIENTS} coefficients and 2 GB of values. Use --by for separate fits."
        )
    matrix = sparse.toarray().astype(float)
    if (bad := ~np.isfinite(matrix).all(axis=1)).any():
        raise InputError(f"{table.place(bad)}: {option} {formula!r} is infinite or undefined here.")
    return Design(matrix, tuple(sparse.model_spec.column_names))
