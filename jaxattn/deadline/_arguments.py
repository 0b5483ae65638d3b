"""Checks of the arguments that the functions of this package share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.arrays import as_parameter, broadcast_shape
from jaxattn._numerics.checks import (
    Requirement,
    all_hold,
    enforce,
    is_concrete,
    not_negative,
    on_host,
    probability,
    whole_up_to,
)

# Rows typed to six decimals pass, and so do float32 rows. They are then scaled to sum to 1.
ROW_TOLERANCE = 5e-6


def numbers(name: str, value: Any) -> Array:
    """Convert an argument to floats, or say which argument is not numbers."""
    try:
        return as_parameter(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, in rows of equal length") from None


def scalar(name: str, value: Any, advice: str = "") -> Array:
    number = numbers(name, value)
    if number.ndim:
        raise ValueError(f"{name} must be one number, but has shape {number.shape}{advice}")
    return number


def square(name: str, value: Any, like: Array | None = None) -> Array:
    """Return a square matrix, of the same size as `like`."""
    matrix = numbers(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(
            f"{name} must be a square matrix with a row for each state, "
            f"but has shape {matrix.shape}"
        )
    if like is not None and matrix.shape != like.shape:
        raise ValueError(
            f"{name} has {len(matrix)} states, but the matrix for hypothesis 0 has {len(like)}"
        )
    return matrix


def per_state(name: str, value: Any, states: int) -> Array:
    """Return a value for each state, given those or one for all."""
    vector = numbers(name, value)
    if vector.shape not in ((), (states,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {states} states, "
            f"but has shape {vector.shape}"
        )
    return vector


def row_sums(name: str, sums: Array, holds: Array, wording: str) -> Requirement:
    """Require something of each row's sum. The message names the first row that breaks it."""
    row = int(np.argmin(holds)) if is_concrete(holds) else slice(None)
    shown = np.round(np.float64(sums[row]), 7) if is_concrete(sums) else sums
    return Requirement(f"the sum of row {row} of {name}", shown, holds[row], wording)


def stochastic(name: str, kernel: Array) -> list[Requirement]:
    """Require that each row is a distribution."""
    sums = kernel.sum(1)
    return [not_negative(name, kernel), row_sums(name, sums, abs(sums - 1) <= ROW_TOLERANCE, "1")]


def enforced(requirements: list[Requirement]) -> Array:
    """Raise if concrete values break a requirement; otherwise return whether all are met."""
    enforce(requirements)
    return everywhere(requirements)


def everywhere(requirements: list[Requirement]) -> Array:
    """Return whether every element meets every requirement."""
    met: Any = True
    for requirement in requirements:
        met = met & requirement.holds.all()
    return met


def situation(limits: dict[str, int | None], *values: Any) -> tuple[Array, ...]:
    """Check named arguments: probabilities where the limit is None, and otherwise indices."""
    arrays = tuple(numbers(name, value) for name, value in zip(limits, values, strict=True))
    enforce(_requirements(limits, on_host(arrays)))
    broadcast_shape({name: array.shape for name, array in zip(limits, arrays, strict=True)})
    return arrays


def _requirements(limits: dict[str, int | None], arrays: tuple[Array, ...]) -> list[Requirement]:
    return [
        probability(name, array) if most is None else whole_up_to(name, array, most)
        for (name, most), array in zip(limits.items(), arrays, strict=True)
    ]


def made_safe(
    limits: dict[str, int | None], arrays: tuple[Array, ...], dtype: np.dtype
) -> tuple[Array, ...]:
    """Return where traced arguments are valid, and then the arguments with 0 elsewhere."""
    valid = all_hold(_requirements(limits, arrays))
    return valid, *(
        jnp.where(valid, array, 0).astype(dtype if most is None else jnp.int32)
        for most, array in zip(limits.values(), arrays, strict=True)
    )
