"""A parameter's formula, evaluated on a table's columns."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxattn.tables import cells
from jaxattn.tables.expressions import QUOTED, names_in, with_backticks
from jaxattn.tables.table import InputError, Table, as_argument

_FACTOR = re.compile(r"\bC\(\s*(?:`([^`]+)`|([\w.]+))\s*[,)]")


@dataclass(frozen=True)
class FormulaMatrix:
    """A parameter's value on each trial is `matrix @ coefficients`."""

    matrix: np.ndarray
    terms: tuple[str, ...]


def _columns_for(table: Table, formula: str, fitted: pd.DataFrame | None = None) -> pd.DataFrame:
    factors = {quoted or bare for quoted, bare in _FACTOR.findall(formula)}
    labelled = {} if fitted is None else fitted.select_dtypes("category")
    columns = {
        name: _with_levels_of(labelled[name], table, name)
        if name in labelled
        else cells.values(table, name, as_factor=name in factors, in_formula=True)
        for name in names_in(formula, table.frame)
        if name in table.frame
    }
    return pd.DataFrame(columns, index=table.frame.index)


def failure(table: Table, expression: str, option: str, error: Exception) -> InputError:
    """Explain why an expression could not be evaluated."""
    for name in names_in(expression, table.frame):
        # Of trials.n, Python misses only trials.
        missed = f"{re.escape(name)}|{re.escape(name.partition('.')[0])}"
        if name not in table.frame and re.search(rf"['`]({missed})['`]", str(error)):
            return table.no_column(name, option)
    reason = str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else repr(error)
    return InputError(f"{option} {expression!r} cannot be evaluated: {reason}.")


def _check_notation(formula: str, option: str) -> None:
    """Refuse what formulas have in brms and HDDM, and not here."""
    code = re.sub(QUOTED, lambda found: " " * len(found[0]), formula)
    if re.match(r"[\w\s.]*\w\s*~", code):
        right = formula[code.index("~") + 1 :].strip()
        raise InputError(
            f"{option} {formula!r} has a left side. Give only the right side: "
            f"{option} {as_argument(right)}"
        )
    if re.search(r"(^|\+)\s*\([^()]*\|[^()]*\)\s*(\+|$)", code):
        raise InputError(
            f"{option} {formula!r} has a random effect. Fit each group apart with --by, or use "
            "jaxattn.bayes.fit, where every coefficient varies over the groups of `by`."
        )


def _with_levels_of(fitted: pd.Series, table: Table, name: str) -> pd.Categorical:
    """Return new trials' labels with the fitted levels, even if these few look like numbers."""
    is_text = not pd.api.types.is_numeric_dtype(fitted.cat.categories)
    labels = table.frame[name].astype(str) if is_text else cells.labels(table, name)
    unfitted = [label for label in labels.unique() if label not in fitted.cat.categories]
    return pd.Categorical(labels.to_numpy(), dtype=fitted.cat.add_categories(unfitted).dtype)


def design(
    table: Table, formula: str, option: str, fitted_to: Table | None = None
) -> FormulaMatrix:
    """Build a formula's design matrix, with the levels and statistics of `fitted_to` if given."""
    # formulaic is slow to import, and many fits have no formula.
    from formulaic.errors import DataMismatchWarning

    from jaxattn.tables import formula_matrix
    from jaxattn.tables.formula_terms import FormulaError

    _check_notation(formula, option)
    code = with_backticks(formula, table.frame)
    fitted = _columns_for(fitted_to or table, code)
    new = None if fitted_to is None else _columns_for(table, code, fitted)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # Left as a warning, a level outside those listed would be read as the baseline.
            warnings.simplefilter("error", DataMismatchWarning)
            sparse, names = formula_matrix.build(code, fitted, new)
    except FormulaError as error:
        raise InputError(f"{option} {formula!r} {error}") from None
    except Exception as error:  # the user's formula may raise anything
        raise failure(table, formula, option, error) from None
    matrix = sparse.toarray().astype(float)
    if (bad := ~np.isfinite(matrix).all(axis=1)).any():
        raise InputError(f"{table.place(bad)}: {option} {formula!r} is infinite or undefined here.")
    return FormulaMatrix(
        matrix, tuple(name if "`" in formula else name.replace("`", "") for name in names)
    )
