"""The columns of the tables of results, besides the estimates."""

from collections.abc import Sequence

from jaxattn.models.specification import Specification
from jaxattn.models.timing import LAPSE_COLUMNS

LEADING = ("n_trials", "log_likelihood", "aic", "bic", "status")
HELD_OUT = "cv_log_likelihood"
SIMULATION = ("log_likelihood_se", "estimate_shift")
_CHECKS = ("n_parameters", "at_limit", "weakly_identified", "numerical_error")
TRAILING = (HELD_OUT, *LAPSE_COLUMNS, *_CHECKS, *SIMULATION, "message")
INTERVALS = ("parameter", "estimate", "lower", "upper", "method")


def of_names(models: Sequence[Specification]) -> str:
    """Return the column that names the models, such as "boundary" if only that differs."""
    found = {model.column for model in models}
    return found.pop() if len(found) == 1 else Specification.column


def plural(column: str) -> str:
    """Return the heading for a list of what that column names."""
    return column.title().replace("y", "ie") + "s"


def reserved(models: Sequence[Specification], has_intervals: bool) -> set[str]:
    """Return the names that a column of groups cannot have."""
    fitted = {name for model in models for name in (*model.leading_columns, *model.settings)}
    others = {of_names(models), *LEADING, *TRAILING, *(INTERVALS if has_intervals else ())}
    return others | fitted | {f"se_{name}" for name in fitted}
