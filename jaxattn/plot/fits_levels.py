"""Splitting trials into levels of the stimulus, for the points of a curve."""

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxattn.plot.common import label
from jaxattn.plot.fits_data import Comparison
from jaxattn.plot.fits_selection import long_label
from jaxattn.tables.table import listing

if TYPE_CHECKING:
    from jaxattn.fitting.results import Fits

_MOST_LEVELS, _MOST_STRENGTHS, _MOST_CATEGORIES = 13, 6, 12
_TRIALS_PER_LEVEL = 30
_LEVEL_OF_FACTOR = re.compile(r"(?:C\()?([^:()\[\]]*)\)?\[(?:T\.)?(.*?)\]")


class Levels(NamedTuple):
    """Sets of trials, with their places on an axis."""

    trials: list[np.ndarray]  # masks
    places: np.ndarray
    title: str
    names: list[str] | None = None  # of categories, which have no order


def _of_numbers(values: np.ndarray, title: str, most: int) -> Levels:
    """Give each value a level if there are few, and otherwise make levels of equal size."""
    # Differences of ratings that are equal on paper may differ in their last bits.
    values = np.round(values, 9 - int(np.log10(np.abs(values).max() or 1)))
    cuts = np.unique(values)
    if cuts.size > most:
        count = int(np.clip(values.size // _TRIALS_PER_LEVEL, 3, most))
        cuts = np.unique(np.quantile(values, np.arange(count) / count))
    level = np.searchsorted(cuts, values, side="right")
    masks = [level == number for number in np.unique(level)]
    return Levels(masks, np.array([values[mask].mean() for mask in masks]), title)


def _of_categories(fits: "Fits", matrix: np.ndarray, terms: list[str]) -> Levels | None:
    """Give each row of a design a level, if the design holds only a few categories."""
    categorical = all(term.endswith("]") or term in ("Intercept", "") for term in terms)
    if not categorical or not np.isin(matrix, (-1, 0, 1)).all():
        return None
    designs, level = np.unique(matrix, axis=0, return_inverse=True)
    if len(designs) > _MOST_CATEGORIES:
        return None
    trials, names = fits.study.trials, []
    for design in designs:
        active = ":".join(term for term, weight in zip(terms, design, strict=True) if weight)
        # A level that is a number means nothing without its column's name.
        parts = [
            f"{column} {value}" if value[:1].isdigit() or value in ("True", "False") else value
            for column, value in dict.fromkeys(_LEVEL_OF_FACTOR.findall(active))
        ]
        parts = parts or ["baseline"] * (len(terms) > 1)
        if (matrix < 0).any():
            parts.append(f"toward {trials.lower if design.min() < 0 else trials.upper}")
        names.append(label(", ".join(parts) or "all trials"))
    order = np.lexsort((names, [not name.startswith("baseline") for name in names]))
    masks = [level.ravel() == number for number in order]
    return Levels(masks, np.arange(len(masks)), "Condition", [names[i] for i in order])


def levels(
    fits: "Fits", compared: Comparison, against: str | None = None, *, folded: bool = False
) -> Levels:
    """Split trials by a coefficient's covariate, or by "drift". `folded` drops the sign.

    The default is the drift's one covariate, or its categories, or else the fitted drift.
    """
    most, fold = (_MOST_STRENGTHS, np.abs) if folded else (_MOST_LEVELS, np.asarray)
    columns = {
        name: (term.matrix, index, name[len(parameter) + 1 : -1])
        for parameter, term in fits.study.terms.items()
        for index, name in enumerate(term.labels)
        if term.matrix is not None and name != parameter
    }
    drift = fits.study.terms.get("drift")
    if against is None and drift is not None:
        terms = [name[len("drift[") : -1] for name in drift.labels]
        matrix = np.ones((compared.rows.size, 1))
        matrix = matrix if drift.matrix is None else fold(drift.matrix[compared.rows])
        # With no covariate at all, the groups' own drifts say more than one point would.
        plain = drift.matrix is None and np.ptp(compared.drift) > 0
        if not plain and (found := _of_categories(fits, matrix, terms)):
            return found
        slopes = [name for name in drift.labels if name in columns and name != "drift[Intercept]"]
        against = slopes[0] if len(slopes) == 1 else "drift"
    if against is None or against == "drift":
        return _of_numbers(
            fold(compared.drift), f"Fitted drift ({label(compared.reference)})", most
        )
    if against not in columns:
        known = listing(map(repr, ["drift", *columns]), 20)
        raise ValueError(f"against must be one of {known}, but is {against!r}")
    matrix, index, term = columns[against]
    title = long_label(re.sub(r"^I\((.*)\)$", r"\1", term), 44)
    if fits.study.trials.sign is not None and against.startswith("drift["):
        title += ", signed by the stimulus"
    return _of_numbers(fold(matrix[compared.rows, index]), title, most)


def right_sides(fits: "Fits", compared: Comparison) -> tuple[np.ndarray, str]:
    """Return each trial's right side as 1 or -1, or 0 if it has none, and what its choices are.

    With no stimulus to say which it is, it is the side toward which the fitted drift points.
    """
    trials, everywhere = fits.study.trials, np.ones(compared.rows.size)
    if trials.sign is not None:
        return trials.sign[compared.rows], "correct"
    if trials.upper.casefold() == "correct":
        return everywhere, "correct"
    if not compared.drift.any():
        return everywhere, "toward the upper choice"
    return np.sign(compared.drift), "toward the fitted drift"
