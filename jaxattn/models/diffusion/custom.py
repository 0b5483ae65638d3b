"""A user's own boundary or drift in a fit.

Every floating-point number in the module is fitted, from the value that it has. Arguments of the
call after the time (and, for a drift, the evidence) name columns of the table.
"""

import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn._numerics.boundary import Boundary
from jaxattn.models.diffusion.family import Family, Values
from jaxattn.models.parameters import Parameter, Scales, Vector
from jaxattn.tables.table import InputError, listing

MOST_NUMBERS = 500
_STORED = ("labels", "in_network", "covariates")
_ARGUMENTS = {"boundary": ("t",), "drift": ("t", "x")}


def _is_layer(node: object) -> bool:
    return isinstance(node, eqx.nn.Linear)


def _numbers(role: str, module: Any) -> list[tuple[str, float, bool]]:
    """List each number's label and value, and whether it is a network's weight."""
    found = []
    for path, node in jax.tree.leaves_with_path(module, is_leaf=_is_layer):
        for inner, leaf in jax.tree.leaves_with_path(node):
            if eqx.is_inexact_array_like(leaf):
                name = role + jax.tree_util.keystr((*path, *inner))
                found += [
                    (name + (str(list(index)) if index else ""), float(value), _is_layer(node))
                    for index, value in np.ndenumerate(np.asarray(leaf))
                ]
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Component:
    """A user's module. That of a loaded fit is None until the user gives it again."""

    role: str
    module: Any
    labels: tuple[str, ...]
    in_network: tuple[bool, ...]
    covariates: tuple[str, ...]
    # Code may read variables that change, so nothing compiled for one fit serves another.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, role: str, module: Callable[..., Any]) -> Self:
        numbers, leading = _numbers(role, module), _ARGUMENTS[role]
        if len(numbers) > MOST_NUMBERS:
            raise InputError(
                f"The {role} has {len(numbers):,} numbers to fit, and the limit is {MOST_NUMBERS}. "
                "Use a smaller network, or train it with jax.grad of ddm.DDM.log_prob."
            )
        call = module.__call__ if isinstance(module, eqx.Module) else module
        required = [
            name
            for name, argument in inspect.signature(call).parameters.items()
            if argument.default is argument.empty
            and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        ]
        if len(required) < len(leading):
            raise InputError(f"The {role} must take ({', '.join(leading)}), then any columns.")
        labels, in_network = (tuple(number[i] for number in numbers) for i in (0, 2))
        component = cls(role, module, labels, in_network, tuple(required[len(leading) :]))  # type: ignore[arg-type]
        if (shape := component._trace().out_avals[0].shape) != ():
            raise InputError(f"The {role} must return one number, but returns shape {shape}.")
        if (
            role == "boundary"
            and not component.covariates
            and not component.call(component.initial, 0.0) > 0
        ):
            raise InputError("The boundary must be positive at time 0, as it is given.")
        return component

    @classmethod
    def restored(cls, role: str, stored: Mapping[str, Any], module: Any) -> Self:
        saved = cls(role, None, **{name: tuple(stored[name]) for name in _STORED})  # type: ignore[arg-type]
        if module is None:
            return saved
        given = cls.of(role, module)
        if (given.labels, given.covariates) != (saved.labels, saved.covariates):
            has = listing([*saved.labels, *saved.covariates]) or "no numbers"
            raise InputError(f"This {role} is not the one that was fitted, which has {has}.")
        return given

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def __repr__(self) -> str:
        return self.token

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of its covariates among a trial's values, apart from any parameter's."""
        return tuple(f"{self.role} column {name}" for name in self.covariates)

    @cached_property
    def initial(self) -> np.ndarray:
        if self.module is None:
            return np.zeros(len(self.labels))
        return np.array([number[1] for number in _numbers(self.role, self.module)])

    def parameter(self, weight_decay: float) -> Parameter:
        """Declare its numbers. Their values as given are their natural sizes."""
        in_network = np.array(self.in_network, bool)
        sizes = np.where(in_network | (np.abs(self.initial) < 1e-6), 1, np.abs(self.initial))
        vector = Vector(self.labels, sizes, self.initial, in_network, weight_decay * in_network)
        return Parameter(self.role, scale=1.0, vector=vector)

    def numbers(self, values: Values) -> list[Any]:
        return [values[self.role][..., index] for index in range(len(self.labels))]

    def _trace(self) -> Any:
        arguments = np.ones(len(_ARGUMENTS[self.role]) + len(self.covariates))
        return jax.make_jaxpr(lambda *a: self.call(self.initial.copy(), *a))(*arguments)

    @cached_property
    def is_steady(self) -> bool:
        """Whether a drift reads neither the time nor the evidence, so that one solve serves all."""
        if self.module is None:
            return False
        program = self._trace().jaxpr
        read = [*program.outvars, *(value for step in program.eqns for value in step.invars)]
        return not any(value is argument for value in read for argument in program.invars[:2])

    def holding(self, numbers: Any) -> Any:
        """Return the module with these numbers in it."""
        if self.module is None:
            raise ValueError(
                f"this fit used your own {self.role}, and a saved fit holds no code: "
                f"give it again, as in jaxattn.load(folder, {self.role}=...)"
            )
        leaves, structure = jax.tree.flatten(self.module)
        numbers, used = jnp.asarray(numbers, float), 0
        for i, leaf in enumerate(leaves):
            if eqx.is_inexact_array_like(leaf):
                leaves[i] = numbers[used : used + np.size(leaf)].reshape(np.shape(leaf))
                used += np.size(leaf)
        return jax.tree.unflatten(structure, leaves)

    def call(self, numbers: Any, *arguments: Any) -> Array:
        """Call it on one time, for a drift one position, and one value of each covariate."""
        leading = len(_ARGUMENTS[self.role])
        named = dict(zip(self.covariates, arguments[leading:], strict=True))
        return jnp.asarray(self.holding(numbers)(*arguments[:leading], **named), float)

    def on_arrays(self, numbers: Sequence[Any], *arguments: Any) -> Array:
        """Call it element by element."""
        count = len(numbers)
        return jnp.vectorize(lambda *a: self.call(a[:count], *a[count:]))(*numbers, *arguments)

    def build(self, values: Values) -> Any:
        """Return it as a part of `ddm.DDM`. Numbers and covariates may have a value a trial."""
        numbers = self.numbers(values)
        covariates = tuple(jnp.asarray(values[key]) for key in self.keys)
        if self.role == "drift" and self.is_steady:
            return self.on_arrays(numbers, 0.0, 0.0, *covariates)
        if self.module is None or not (covariates or any(map(jnp.ndim, numbers))):
            return self.holding(values[self.role])
        arrays = tuple(map(jnp.asarray, numbers))
        if self.role == "drift":
            return _DriftByTrial(self, arrays, covariates)
        return _BoundaryByTrial(self, arrays, covariates, jnp.ones(()))


class _DriftByTrial(ddm.Drift):
    component: Component = eqx.field(static=True)
    numbers: tuple[Array, ...]
    covariates: tuple[Array, ...]

    def __call__(self, t: Array, x: Array) -> Array:
        return self.component.on_arrays(self.numbers, t, x, *self.covariates)


class _BoundaryByTrial(Boundary):
    component: Component = eqx.field(static=True)
    numbers: tuple[Array, ...]
    covariates: tuple[Array, ...]
    factor: Array

    def __call__(self, t: Array) -> Array:
        return self.factor * self.component.on_arrays(self.numbers, t, *self.covariates)

    def scaled(self, factor: Array) -> Self:
        return type(self)(self.component, self.numbers, self.covariates, factor * self.factor)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CustomFamily(Family):
    """A user's boundary, whose coordinates are its own numbers."""

    component: Component

    @classmethod
    def of(cls, name: str, component: Component, weight_decay: float) -> Self:
        return cls(
            name=name,
            formula="your own",
            curve=component.on_arrays,
            boundary=component.holding,
            parameters=(component.parameter(weight_decay),),
            limits=(),
            arguments=lambda x, s, xp: tuple(x),
            guesses=lambda height, collapse, span: [(component.initial,)],  # type: ignore[list-item]
            component=component,
        )

    def __repr__(self) -> str:
        return self.component.token

    @property
    def coordinates(self) -> tuple[Parameter, ...]:
        return self.parameters

    def report(self, coordinates: Values, scales: Scales, unit: Any) -> dict[str, np.ndarray]:
        return {}

    def build(self, values: Values) -> Any:
        return self.component.build(values)

    def heights(self, values: Values, t: np.ndarray) -> np.ndarray:
        covariates = [values[key] for key in self.component.keys]
        return np.asarray(_heights(self.component, self.component.numbers(values), t, *covariates))

    def kernel_boundary(self, values: Values) -> Any:
        component = self.component
        named = dict(zip(component.covariates, map(values.get, component.keys), strict=True))
        module = component.holding(values[component.role])
        return eqx.Partial(module, **named) if named else module


_heights = jax.jit(Component.on_arrays, static_argnums=0)
