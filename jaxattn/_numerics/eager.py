"""A `jit` for calls made outside the user's own, where the wait is nearly all compiling.

JAX takes quick compiler options only for an outermost `jit`, and refuses them under `grad`. So an
eager first derivative is split here into two outermost calls: the value with its linear map, and
then that map or its transpose. Every other transformation gets an ordinary `jit`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._numerics import devices
from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.checks import is_concrete
from jaxattn._numerics.compiling import compiler_options
from jaxattn._numerics.functions import PlainFunction

Function = TypeVar("Function", bound=Callable[..., Any])


def is_eager() -> bool:
    """Say whether operations run at once. Under `jit` even a constant is traced."""
    return is_concrete(jax.device_put(np.zeros((), bool)))


def _is_users(node: Any) -> bool:
    own = getattr(node, "func", node)
    is_ours = (getattr(own, "__module__", None) or "").startswith("jaxattn.")
    return callable(node) and (isinstance(own, PlainFunction) or not is_ours)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """All of a tree but its arrays."""

    leaves: tuple[Any, ...]
    structure: Any

    def filled(self, arrays: Sequence[Array]) -> Tree:
        given = iter(arrays)
        return self.structure.unflatten(next(given) if x is None else x for x in self.leaves)


def _apart(tree: Tree) -> tuple[list[Array], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if eqx.is_array(leaf)], _Static(others, structure)


@functools.cache
def _jitted(function: Callable[..., Any], *options: tuple[str, Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=dict(options))


def _run(function: Callable[..., Any], is_brief: bool, *arguments: Tree) -> Any:
    options = compiler_options(is_brief) if is_concrete(arguments) and is_eager() else {}
    return _jitted(function, *options.items())(*arguments)


def _value(arrays: list[Array], call: _Static) -> tuple[list[Array], _Static]:
    function, arguments = call.filled(arrays)
    return _apart(function(*arguments))


def _closes_over_a_trace(arrays: list[Array], call: _Static) -> bool:
    """Say whether a user's function reads a traced value, which no outermost call can take."""
    return not is_concrete(jax.make_jaxpr(lambda own: _value(own, call))(arrays).consts)


def _linearised(moving: list[Array | None], fixed: list[Array | None], call: _Static) -> Any:
    """Return the linear map, and `_value`. The map gives None for a result that does not move."""

    def split(moving: list[Array | None]) -> Any:
        arrays, rest = _value(eqx.combine(moving, fixed), call)
        kind = type(jax.tree.leaves(moving)[0])
        return [each if type(each) is kind else None for each in arrays], (arrays, rest)

    return jax.linearize(split, moving, has_aux=True)


def _forward(linear: Callable[..., Any], changes: list[Array | None]) -> list[Array]:
    return jax.tree.leaves(linear(changes))


def _backward(linear: Callable[..., Any], like: Tree, weights: list[Array | None]) -> list[Array]:
    def used(changes: list[Array | None]) -> list[Array | None]:
        found = zip(_forward(linear, changes), weights, strict=True)
        return [None if weight is None else change for change, weight in found]

    return jax.tree.leaves(jax.linear_transpose(used, like)(weights))


@dataclasses.dataclass(frozen=True, eq=False)
class _Map:
    """A derivative at a concrete point."""

    linear: Callable[..., Any]
    point: list[Array | None]
    results: list[Array]
    is_brief: bool

    def __call__(self, *changes: Array) -> list[Array]:
        placed = jax.tree.unflatten(jax.tree.structure(self.point), changes)
        return _run(_forward, self.is_brief, self.linear, placed)


def _transposed(weights: list[Any], *changes: Any, at: _Map) -> list[Array | None]:
    given = [None if isinstance(each, ad.Zero) else each for each in weights]
    found = _run(_backward, at.is_brief, at.linear, at.point, given)
    return [
        x if ad.is_undefined_primal(own) else None for x, own in zip(found, changes, strict=True)
    ]


_apply = Primitive("linear_map")
_apply.multiple_results = True
_apply.def_impl(lambda *changes, at: at(*changes))
_apply.def_abstract_eval(lambda *_, at: [jax.typeof(x).to_tangent_aval() for x in at.results])
ad.primitive_transposes[_apply] = _transposed
ad.primitive_jvps[_apply] = lambda changes, second, at: (
    at(*changes),
    at(*[ad.instantiate_zeros(each) for each in second]),
)
batching.primitive_batchers[_apply] = lambda changes, axes, at: (
    jax.vmap(at, tuple(axes))(*changes),
    [0] * len(at.results),
)
mlir.register_lowering(_apply, mlir.lower_fun(lambda *changes, at: at(*changes)))


def _differentiated(arrays: list[Array], call: _Static, is_brief: bool) -> Any:
    moving, fixed = eqx.partition(arrays, lambda each: not is_concrete(each))

    def with_change(primals: Any, tangents: Any) -> Any:
        (point,) = primals
        moved, linear, (found, rest) = _run(_linearised, is_brief, point, fixed, call)
        own = _Map(linear, point, jax.tree.leaves(moved), is_brief)
        changes = [
            zero_from_primal(primal) if isinstance(tangent, SymbolicZero) else tangent
            for primal, tangent in zip(*map(jax.tree.leaves, (point, tangents)), strict=True)
        ]
        # Under two derivatives at once, the point is still traced by the outer one.
        each = iter(_apply.bind(*changes, at=own) if is_concrete(point) else own(*changes))
        changed = [
            zero_from_primal(value, symbolic_zeros=True) if moves is None else next(each)
            for value, moves in zip(found, moved, strict=True)
        ]
        return (found, rest), (changed, rest)

    value = jax.custom_jvp(lambda point: _run(_value, is_brief, eqx.combine(point, fixed), call))
    value.defjvp(with_change, symbolic_zeros=True)
    return value(moving)


def jit(is_brief: Callable[..., bool] = lambda *_: False) -> Callable[[Function], Function]:
    """Return a decorator that compiles as `eqx.filter_jit` does, but sooner for an eager call.

    `is_brief` says which arguments make so little work that optimising would save only a few
    milliseconds in a call.
    """

    def decorate(function: Any) -> Any:
        plain = eqx.filter_jit(function)

        def inner(*arguments: Tree) -> Any:
            return plain(*arguments)

        @functools.wraps(function)
        def called(*arguments: Tree) -> Any:
            if devices.on_accelerator() or not is_eager():
                return plain(*arguments)
            arrays, call = _apart((inner, arguments))
            point = [getattr(each, "primal", each) for each in arrays]
            has_users = any(map(_is_users, jax.tree.leaves(arguments, is_leaf=_is_users)))
            if not is_concrete(point) or (has_users and _closes_over_a_trace(point, call)):
                return plain(*arguments)
            brief = not has_users and is_brief(*arguments)
            if is_concrete(arrays):
                found, rest = _run(_value, brief, arrays, call)
            else:
                found, rest = _differentiated(arrays, call, brief)
            return rest.filled(found)

        return called

    return decorate
