"""The optimiser's variables for a formula.

The variables are the parameter's values on a few extreme trials, the anchors, rather than
the formula's coefficients. A limit such as "not negative" is then a box for the optimiser,
and a covariate's units and offset do not matter. Only where the user bounds or shares a single
coefficient are the coefficients themselves the variables.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Basis(NamedTuple):
    """A term's variables, with a row for each group."""

    estimable: np.ndarray  # false for a coefficient that a group's trials cannot tell apart
    to_coefficients: np.ndarray
    reach: np.ndarray  # the root mean square of each variable's weight over the trials
    are_values: bool  # whether each variable is the parameter's value on some trial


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


def _anchored(matrix: np.ndarray, members: Sequence[np.ndarray]) -> Basis:
    shape = (len(members), matrix.shape[1])
    basis = Basis(np.zeros(shape, bool), np.zeros((*shape, shape[1])), np.ones(shape), True)
    for group, rows in enumerate(members):
        own = matrix[rows]
        keep, orthonormal = _independent_columns(own)
        inverse = np.linalg.inv(own[_extreme_rows(orthonormal)][:, keep])
        basis.estimable[group], basis.to_coefficients[group][np.ix_(keep, keep)] = keep, inverse
        basis.reach[group, keep] = np.sqrt(np.mean((own[:, keep] @ inverse) ** 2, axis=0))
    return basis


def _plain(matrix: np.ndarray, members: Sequence[np.ndarray], shared: np.ndarray) -> Basis:
    estimable = np.tile(shared, (len(members), 1))
    for group, rows in enumerate(members):
        estimable[group, ~shared] = _independent_columns(matrix[rows][:, ~shared])[0]
    reach = np.sqrt(np.mean(matrix**2, axis=0))
    is_indicator = np.isin(matrix, (0, 1)).all() and (matrix.sum(1) <= 1).all()
    return Basis(
        estimable,
        estimable[:, :, None] * np.eye(shared.size),
        np.tile(np.where(reach > 0, reach, 1), (len(members), 1)),
        bool(is_indicator),
    )


def basis(
    matrix: np.ndarray, members: Sequence[np.ndarray], shared: np.ndarray, singly: bool
) -> Basis:
    """Choose a formula's variables. `singly` says that the user names one of its coefficients."""
    if singly:
        return _plain(matrix, members, shared)
    if not shared.all():
        return _anchored(matrix, members)
    *common, _ = _anchored(matrix, [np.arange(len(matrix))])
    estimable, to_coefficients, reach = (np.repeat(part, len(members), 0) for part in common)
    return Basis(estimable, to_coefficients, reach, True)
