"""Expressions over a table's columns: formulas for parameters, and conditions on rows."""

import keyword
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxattn.tables import cells
from jaxattn.tables.table import InputError, Table, no_such_column

_STRING = re.compile(r"""(`[^`]*`)|"[^"]*"|'[^']*'""")
_NAME = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*(?:\.\w+)*)(?![\w.]|\s*\(|\s*=(?!=))")
_RECEIVER = re.compile(r"(?<![\w.])(?!np\.|contr\.)([^\W\d]\w*)(?:\.\w+)+\s*\(")
_FACTOR = re.compile(r"\bC\(\s*(?:`([^`]+)`|([\w.]+))\s*[,)]")


@dataclass(frozen=True)
class Design:
    """A parameter's value on each trial is `matrix @ coefficients`."""

    matrix: np.ndarray
    terms: tuple[str, ...]


def names_in(expression: str) -> list[str]:
    """Return the words of an expression that may be columns, such as x in `x.mean()`."""
    found = _NAME.findall(_STRING.sub(lambda match: match[1] or " ", expression))
    found += [("", name) for name in _RECEIVER.findall(_STRING.sub(" ", expression))]
    names = [quoted or bare for quoted, bare in found if not keyword.iskeyword(bare)]
    return list(dict.fromkeys(names))


def _columns_for(
    table: Table, expression: str, *, in_formula: bool, fitted: pd.DataFrame | None = None
) -> pd.DataFrame:
    factors = {quoted or bare for quoted, bare in _FACTOR.findall(expression)}
    labelled = {} if fitted is None else fitted.select_dtypes("category")
    names = [name for name in names_in(expression) if name in table.frame]
    columns = {
        name: _with_levels_of(labelled[name], table, name)
        if name in labelled
        else cells.values(table, name, as_factor=name in factors, in_formula=in_formula)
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


def evaluate(table: Table, expression: str, option: str) -> Any:
    """Evaluate an expression as pandas does, on the columns that it names."""
    columns = _columns_for(table, expression, in_formula=False)
    try:
        return columns.eval(expression, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # the user's expression may raise anything
        raise _failure(table, expression, option, error) from None


def condition(table: Table, expression: str, option: str) -> np.ndarray:
    """Return the rows where a condition such as `block != 1` holds."""
    holds = evaluate(table, expression, option)
    if not isinstance(holds, pd.Series) or not pd.api.types.is_bool_dtype(holds):
        raise InputError(f'{option} {expression!r} is not a condition on rows, such as "rt < 5".')
    return holds.fillna(False).to_numpy(bool)


def _with_levels_of(fitted: pd.Series, table: Table, name: str) -> pd.Categorical:
    """Return new trials' labels with the fitted levels, even if these few look like numbers."""
    is_text = not pd.api.types.is_numeric_dtype(fitted.cat.categories)
    labels = table.frame[name].astype(str) if is_text else cells.labels(table, name)
    unfitted = [label for label in labels.unique() if label not in fitted.cat.categories]
    return pd.Categorical(labels.to_numpy(), dtype=fitted.cat.add_categories(unfitted).dtype)


def design(table: Table, formula: str, option: str, fitted_to: Table | None = None) -> Design:
    """Build a formula's design matrix, with the levels and statistics of `fitted_to` if given."""
    # formulaic is slow to import, and many fits have no formula.
    from formulaic.errors import DataMismatchWarning

    from jaxattn.tables import formula_matrix
    from jaxattn.tables.formula_terms import FormulaError

    fitted = _columns_for(fitted_to or table, formula, in_formula=True)
    new = (
        None if fitted_to is None else _columns_for(table, formula, in_formula=True, fitted=fitted)
    )
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # Left as a warning, a level outside those listed would be read as the baseline.
            warnings.simplefilter("error", DataMismatchWarning)
            sparse, names = formula_matrix.build(formula, fitted, new)
    except FormulaError as error:
        raise InputError(f"{option} {formula!r} {error}") from None
    except Exception as error:  # the user's formula may raise anything
        raise _failure(table, formula, option, error) from None
    matrix = sparse.toarray().astype(float)
    if (bad := ~np.isfinite(matrix).all(axis=1)).any():
        raise InputError(f"{table.place(bad)}: {option} {formula!r} is infinite or undefined here.")
    return Design(matrix, tuple(names))
