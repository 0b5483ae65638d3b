"""How a parameter's value on each trial follows from the optimiser's variables.

The variables are the parameter's values on a few extreme trials, the anchors, rather than
the formula's coefficients. A limit such as "not negative" is then a box for the optimiser,
and a covariate's units and offset do not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxattn.fitting.options import FREE, Setting, flag
from jaxattn.tables import formulas
from jaxattn.tables.table import Table


@dataclass(frozen=True)
class Term:
    """A parameter other than the boundary. Arrays with a group axis have it first."""

    name: str
    fixed: float | None
    labels: tuple[str, ...]
    matrix: np.ndarray | None  # trials by coefficients; None if the value never varies
    estimable: np.ndarray  # false for a coefficient that a group's trials cannot tell apart
    to_coefficients: np.ndarray  # from the values on the anchors
    reach: np.ndarray  # the root mean square of each anchor's weight over the trials

    @property
    def size(self) -> int:
        """The number of variables."""
        return self.estimable.shape[1]


def without_dust(values: np.ndarray) -> np.ndarray:
    """Zero what is only rounding error, so that an anchor on the limit 0 does not fall below it."""
    return np.where(np.abs(values) < 1e-13, 0, values)


def _independent_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep each column that adds to those before it. Also return an orthonormal basis."""
    keep, basis = np.zeros(matrix.shape[1], bool), np.empty((len(matrix), 0))
    for index, column in enumerate(matrix.T):
        rest = column - basis @ (column @ basis)
        rest -= basis @ (rest @ basis)
        keep[index] = np.linalg.norm(rest) > 1e-9 * np.linalg.norm(column)
        if keep[index]:
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return keep, basis


def _extreme_rows(basis: np.ndarray) -> list[int]:
    rest, rows = basis.copy(), []
    for _ in range(basis.shape[1]):
        rows.append(int(np.argmax(np.einsum("ij,ij->i", rest, rest))))
        pivot = rest[rows[-1]] / np.linalg.norm(rest[rows[-1]])
        rest -= np.outer(rest @ pivot, pivot)
    return rows


def build(
    name: str,
    setting: Setting,
    table: Table,
    members: Sequence[np.ndarray],
    sign: np.ndarray | None,
) -> Term:
    """Turn a parameter's setting into a term, given each group's rows. `sign` multiplies it."""
    groups = len(members)
    if not isinstance(setting, str) or setting == FREE:
        fixed, size = (None, 1) if isinstance(setting, str) else (setting, 0)
        ones = np.ones((groups, size))
        return Term(
            name,
            fixed,
            (name,),
            None if sign is None else sign[:, None],
            ones > 0,
            ones[:, None, :],
            ones,
        )

    design = formulas.design(table, setting, flag(name))
    size = len(design.terms)
    estimable, reach = np.zeros((groups, size), bool), np.ones((groups, size))
    to_coefficients = np.zeros((groups, size, size))
    for group, rows in enumerate(members):
        matrix = design.matrix[rows]
        keep, basis = _independent_columns(matrix)
        inverse = np.linalg.inv(matrix[_extreme_rows(basis)][:, keep])
        estimable[group], to_coefficients[group][np.ix_(keep, keep)] = keep, inverse
        reach[group, keep] = np.sqrt(np.mean((matrix[:, keep] @ inverse) ** 2, axis=0))
    labels = tuple(f"{name}[{term}]" for term in design.terms)
    signed = design.matrix if sign is None else design.matrix * sign[:, None]
    return Term(name, None, labels, signed, estimable, to_coefficients, reach)
