"""A formula's design matrix, whose size is checked before it is built."""

import math
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser.types import Factor

from jaxattn.tables.formula_carrying import Names, carry, evaluate
from jaxattn.tables.formula_terms import FormulaError, parse
from jaxattn.tables.table import MOST_BYTES

MOST_COEFFICIENTS = 200


def _width(factor: Any, columns: pd.DataFrame) -> tuple[int, int]:
    """Return the number of a factor's columns, with and without a baseline."""
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        return 1, 1
    is_code = factor.eval_method is Factor.EvalMethod.PYTHON
    found = evaluate(factor.expr if is_code else f"`{factor.expr}`", dict(columns.items()), {})
    values = getattr(found, "__wrapped__", found)
    if np.ndim(values) == 2 or isinstance(values, dict):
        count = len(values) if isinstance(values, dict) else np.shape(values)[1]
        return count, count - 1
    is_marked = values is not found and found.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL
    if is_marked or not pd.api.types.is_numeric_dtype(pd.Series(values)):
        count = pd.Series(values).nunique()
        return count, count - 1
    return 1, 1


def _fewest_coefficients(terms: Any, columns: pd.DataFrame) -> int:
    """Return a lower bound on the width of the design matrix, without building any of it."""
    factors = {factor for term in terms for factor in term.factors}
    widths = {factor: _width(factor, columns) for factor in factors}
    full, reduced = (
        [math.prod(widths[factor][which] for factor in term.factors) for term in terms]
        for which in (0, 1)
    )
    return max([sum(reduced), *full])


def _check_size(rows: int, count: int, wording: str = "") -> None:
    if count > MOST_COEFFICIENTS or 8 * rows * count > MOST_BYTES:
        raise FormulaError(
            f"has {wording}{count:,} coefficients for {rows:,} trials. The limits are "
            f"{MOST_COEFFICIENTS} coefficients and 2 GB of values. Use --by for separate fits."
        )


def _sparse(terms: Any, columns: pd.DataFrame, names: Names) -> Any:
    return formulaic.model_matrix(
        terms, columns, context=names, na_action="ignore", output="sparse"
    )


def build(formula: str, fitted: pd.DataFrame, new: pd.DataFrame | None) -> tuple[Any, Any]:
    """Return the sparse matrix of the new trials, or else the fitted, and its columns' names."""
    # A saved formula is read as it was for its fit, even if `parse` would refuse it.
    terms = parse(formula) if new is None else formulaic.Formula(formula)
    _check_size(len(fitted), _fewest_coefficients(terms, fitted), "at least ")
    matrix = _sparse(terms, fitted, {})
    labels = matrix.model_spec.column_names
    if not labels:
        raise FormulaError("has no coefficients.")
    _check_size(len(fitted if new is None else new), len(labels))
    if new is not None and not new.equals(fitted):
        carried, on_fitted, on_new = carry(terms, fitted, new)
        spec = _sparse(carried, fitted, on_fitted).model_spec
        matrix = spec.get_model_matrix(new, context=on_new)
    return matrix, labels
