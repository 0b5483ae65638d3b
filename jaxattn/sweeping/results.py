"""Turning what a function returns into named arrays and one status."""

import enum
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn.sweeping.columns import FIRST_STATUSES, NAN, STATUS, Column

MOST_COLUMNS = 10_000
_UNNAMED = "value"


class Field(NamedTuple):
    """An array of a result. `failures` maps the codes that mean a failure to their labels."""

    name: str
    value: Array
    failures: dict[int | None, str] | None = None
    is_shown: bool = True


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's public members, each with its name or position."""
    if isinstance(node, Mapping):
        return [(str(name), child) for name, child in node.items()]
    if jax.tree_util.all_leaves([node]):
        return None
    members, _ = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    named = ((getattr(path[0], "name", i), child) for i, (path, child) in enumerate(members))
    return [(name, child) for name, child in named if not str(name).startswith("_")]


def _codes(owner: object) -> dict[int | None, str] | None:
    """Return the meanings of the status of one of this package's results."""
    module = type(owner).__module__
    codes = getattr(sys.modules[module], "Status", None) if module.startswith("jaxattn.") else None
    if isinstance(codes, type) and issubclass(codes, enum.IntEnum):
        return {int(code): code.name.lower() for code in codes if code}
    return None


def _array(name: str, leaf: Any) -> Array:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        array = jnp.asarray(leaf)
        if jnp.issubdtype(array.dtype, jnp.floating):
            return array.astype(jnp.promote_types(array.dtype, jnp.float32))
        if jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool:
            return array
    kind = getattr(leaf, "dtype", type(leaf).__name__)
    raise ValueError(f"a sweep's results must be real numbers, but {name!r} is {kind}")


def fields(node: Any, name: str = "", is_shown: bool = True) -> Iterator[Field]:
    """Yield a result's arrays in the order written."""
    if (children := _children(node)) is None:
        yield Field(name or _UNNAMED, _array(name or _UNNAMED, node), None, is_shown)
        return
    for key, child in children:
        if isinstance(key, str):
            own = f"{name}.{key}" if name else key
        else:
            own = f"{name or _UNNAMED}_{key}"
        if key not in (STATUS, "converged") or child is None:
            yield from fields(child, own, is_shown)
        elif _children(child) is not None:
            # Whole results given as the status count for their verdicts alone.
            yield from fields(child, own, is_shown and key != STATUS)
        elif key == STATUS and (codes := _codes(node)):
            yield Field(own, _array(own, child), codes, False)
        else:
            value = _array(own, child)
            failures: dict[int | None, str] = (
                {None: "failed"} if key == STATUS else {0: "not_converged"}
            )
            if key == STATUS and value.dtype == bool:
                raise ValueError(f"{own!r} is true or false; name it converged, or use 0 for ok")
            yield Field(own, value, failures, is_shown)


def status(found: list[Field]) -> tuple[Array, tuple[str, ...]]:
    """Judge fields whose first axis is the points. Return positions among the labels, and those.

    The first failure that a result reports comes before a NaN, since it is the NaN's cause.
    """
    named = (label for field in found for label in (field.failures or {}).values())
    labels = tuple(dict.fromkeys([*FIRST_STATUSES, *named]))
    verdict = jnp.zeros((), jnp.int8)

    def marked(where: Array, label: str) -> Array:
        anywhere = where.any(tuple(range(1, where.ndim)))
        return jnp.where(anywhere, jnp.int8(labels.index(label)), verdict)

    for field in found:
        if field.is_shown and jnp.issubdtype(field.value.dtype, jnp.floating):
            verdict = marked(jnp.isnan(field.value), NAN)
    for field in reversed(found):
        for code, label in (field.failures or {}).items():
            verdict = marked(field.value != 0 if code is None else field.value == code, label)
    return verdict, labels


def columns(found: list[Field], taken: list[str]) -> list[Column]:
    """Name a column for each element. A name that a parameter has gets `result.` before it."""
    sizes = {field.name: math.prod(field.value.shape[1:]) for field in found}
    if sum(sizes.values()) > MOST_COLUMNS:
        widest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"each point gives {sum(sizes.values()):,} numbers, {sizes[widest]:,} of them in "
            f"{widest!r}; the limit is {MOST_COLUMNS:,}. Return only those that you need"
        )
    made, used = [], set(taken)
    for name, value, *_ in found:
        suffixes = ["".join(f"_{i}" for i in place) for place in np.ndindex(value.shape[1:])]
        while any(name + suffix in used for suffix in suffixes):
            name = f"result.{name}"
        used.update(name + suffix for suffix in suffixes)
        made += [Column(name + suffix, value.dtype.name) for suffix in suffixes]
    return made
