"""Argument checks that raise on concrete values, and the marking of failures under a trace."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import is_floating

T = TypeVar("T")


class Requirement(NamedTuple):
    """What an argument must be, and where it is so."""

    name: str
    value: Any
    holds: Any
    wording: str


def is_concrete(tree: object) -> bool:
    """Say whether no leaf is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_zero(value: Array) -> bool:
    """Say whether a value is known to be 0 throughout, so that work on it can be left out."""
    return is_concrete(value) and not np.any(np.asarray(value))


def on_host(tree: T) -> T:
    """Move concrete leaves to NumPy, where checking them is neither compiled nor traced."""

    def move(leaf: object) -> object:
        return np.asarray(leaf) if isinstance(leaf, jax.Array) and is_concrete(leaf) else leaf

    return jax.tree.map(move, tree)


def finite(name: str, value: Array) -> Requirement:
    """Require a value that is neither infinite nor NaN."""
    return Requirement(name, value, abs(value) < np.inf, "finite")


def positive(name: str, value: Array) -> Requirement:
    """Require a finite value above zero."""
    return Requirement(name, value, (value > 0) & (value < np.inf), "positive and finite")


def not_negative(name: str, value: Array) -> Requirement:
    """Require a finite value from zero up."""
    return Requirement(name, value, (value >= 0) & (value < np.inf), "finite and not negative")


def probability(name: str, value: Array) -> Requirement:
    """Require a value from 0 to 1."""
    return Requirement(name, value, (value >= 0) & (value <= 1), "from 0 to 1")


def whole_up_to(name: str, value: Any, most: int) -> Requirement:
    """Require whole numbers from 0 to `most`, such as indices."""
    holds = (value >= 0) & (value <= most) & (value.round() == value)
    return Requirement(name, value, holds, f"a whole number from 0 to {most:,}")


def whole_number(name: str, value: Any, most: float = np.inf, *, least: int = 1) -> int:
    """Return a count that sets the size of arrays, and so cannot be traced. 1e6 counts as whole."""
    try:
        number = operator.index(
            int(value) if isinstance(value, float) and value % 1 == 0 else value
        )
    except TypeError:
        number = least - 1
    if not least <= number <= most or isinstance(value, bool):
        limit = "up" if most == np.inf else f"to {most:,}"
        given = repr(value) if is_concrete(value) else "traced; make it static"
        raise ValueError(f"{name} must be a whole number from {least} {limit}, but is {given}")
    return number


def enforce(requirements: list[Requirement]) -> None:
    """Raise ValueError for the first requirement that concrete values break."""
    for name, value, holds, wording in requirements:
        if is_concrete((value, holds)) and not np.all(holds):
            values, met = np.broadcast_arrays(value, holds)
            where = f" at index {np.argwhere(~met)[0].tolist()}" if met.ndim else ""
            raise ValueError(f"{name} must be {wording}, but is {values[~met][0]}{where}")


def all_hold(requirements: list[Requirement]) -> Array:
    """Return where every requirement is met."""
    met = jnp.asarray(True)
    for requirement in requirements:
        met = met & requirement.holds
    return met


def spoil(value: Array, failed: ArrayLike, causes: Any = ()) -> Array:
    """Make failed elements NaN, and their derivatives too, unless `jnp.where` masks them out.

    A failed element may no longer depend on an input, whose gradient would then read as 0. So
    list the inputs in `causes`, a tree of arrays that each broadcast to the result, apart from
    any leading axes that `failed` lacks.
    """
    for cause in filter(is_floating, jax.tree.leaves(causes)):
        whole = jnp.sum(cause, tuple(range(cause.ndim - jnp.ndim(failed))), value.dtype)
        value = value + jnp.where(failed, _link(whole), 0)
    return _not_a_number(*jnp.broadcast_arrays(value, failed))


def as_cause(tree: Any) -> Array:
    """Return one number that depends on every float in a tree, to stand for it in `spoil`."""
    return jnp.stack([jnp.sum(leaf) for leaf in jax.tree.leaves(tree) if is_floating(leaf)]).sum()


def shield(tree: T, failed: ArrayLike) -> T:
    """Keep the derivatives of failed elements from reaching these inputs, broadcast to `failed`.

    A masked element's cotangent is 0, but 0 times a NaN met on the way back is NaN. Compute from
    shielded inputs, and give the unshielded ones to `spoil` as its causes.
    """

    def one(leaf: Any) -> Any:
        if not is_floating(leaf) or (is_concrete(leaf) and not jnp.ndim(failed)):
            return leaf
        return jnp.where(failed, lax.stop_gradient(leaf), leaf)

    return jax.tree.map(one, tree)


def guard(function: Callable[..., T], failed: ArrayLike, *inputs: Any) -> T:
    """Call a function on shielded inputs, and spoil the floats that it returns where failed."""

    def mark(leaf: Any) -> Any:
        return spoil(leaf, failed, inputs) if is_floating(leaf) else leaf

    return jax.tree.map(mark, function(*shield(inputs, failed)))


@jax.custom_jvp
def _link(cause: Array) -> Array:
    """Return 0 whatever the cause is, with derivatives of every order equal to 1."""
    # Unlike zeros_like, this has every axis of vmap that the derivative has.
    return (jnp.isnan(cause) & False).astype(cause.dtype)


_link.defjvps(lambda tangent, zero, _: (1 + zero) * tangent)


@jax.custom_jvp
def _not_a_number(value: Array, failed: Array) -> Array:
    return jnp.where(failed, jnp.asarray(jnp.nan, value.dtype), value)


@_not_a_number.defjvp
@functools.partial(jax.jit, inline=True)
def _not_a_number_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    value, failed = primals
    # Going back, 0 must stay 0 and all else become NaN, which no product does. A linear solve is
    # JAX's way to give a map its own transpose that still works under vmap and forward mode.
    tangent = lax.custom_linear_solve(
        lambda change: change,
        tangents[0],
        solve=lambda _, change: jnp.where(failed, jnp.nan, change),
        transpose_solve=lambda _, weight: jnp.where(failed & (weight != 0), jnp.nan, weight),
    )
    return _not_a_number(value, failed), tangent
