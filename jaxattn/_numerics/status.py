"""How each element of a batch fared, in the same form for every solver."""

import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn._numerics.checks import is_concrete

_FIRST_BAD_INPUT = 10


class StatusCode(enum.IntEnum):
    """0 is success, 1 to 9 are a solver's failures, and 10 and up are bad input."""

    message: str  # what went wrong, and the remedy

    def __new__(cls, value: int, message: str = "") -> Self:
        member = int.__new__(cls, value)
        member._value_, member.message = value, message
        return member

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Accept one element of a result's `status`, which is an array."""
        return cls(value.item()) if isinstance(value, jax.Array | np.ndarray) else None


Code = TypeVar("Code", bound=StatusCode)


class Solved(eqx.Module):
    """A solver's result, which has a `status` for each element."""

    if TYPE_CHECKING:

        @property
        def status(self) -> Array: ...

    @property
    def converged(self) -> Array:
        """Whether the status is OK."""
        return self.status == 0


def first_fault(status: Array | int, faults: Mapping[Code, Array]) -> Array:
    """Keep a status that is already bad; otherwise take the first of these that applies."""
    for fault, applies in faults.items():
        status = jnp.where((status == 0) & applies, np.int8(fault), status)
    return jnp.asarray(status, jnp.int8)


def raise_bad_input(codes: type[StatusCode], status: Array) -> None:
    """Raise ValueError for the first element whose input is bad, unless under a trace."""
    if is_concrete(status) and (bad := np.asarray(status) >= _FIRST_BAD_INPUT).any():
        place = f" (at index {np.argwhere(bad)[0].tolist()} of the batch)" if bad.ndim else ""
        raise ValueError(codes(np.asarray(status)[bad][0]).message + place)
