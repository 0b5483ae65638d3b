"""The likelihood as three compiled programs, between which nothing leaves the device.

The first takes variables to each block's values. The kernel takes those to log-likelihoods and
their gradients, and the last carries the gradients back. Only the kernel is slow to compile, and
it is shared by every study with the same model and width of block. Each lane holds one block.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxattn._numerics.arrays import namespace
from jaxattn.fitting import likelihood
from jaxattn.fitting.compiling import compile_kernel
from jaxattn.fitting.data.blocks import Observation
from jaxattn.fitting.likelihood import Packed, Structure
from jaxattn.fitting.optimise import variables
from jaxattn.fitting.optimise.variables import Places, Weights
from jaxattn.models.specification import Specification

Shapes = tuple[tuple[str, tuple[int, ...], str], ...]  # with names and dtypes
# The kernel's totals: the log-likelihood, its variance, and any trial's highest density and error.
TOTALS = 4


@dataclass(frozen=True)
class Program:
    """A function and the shapes of its arguments. Its name must tell it from every other."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    inputs: tuple[Any, ...] = field(compare=False)
    runs_users_code: bool = field(compare=False)


class Kernel(NamedTuple):
    program: Program
    resolution: int
    gradient: bool


@functools.lru_cache(maxsize=256)
def compiled(program: Program) -> Callable[..., Any]:
    name = None if program.runs_users_code else program.name
    with jax.enable_x64(True):
        return compile_kernel(name, program.function, program.inputs)


def flattened(arrays: Mapping[str, Any]) -> Any:
    """Join arrays that have lanes on their first axis. Few arrays make for cheap calls."""
    xp = namespace(arrays)
    parts = [arrays[n].reshape(len(arrays[n]), -1).astype(float) for n in sorted(arrays)]
    return xp.concatenate(parts, axis=1)


def unflattened(shapes: Shapes, flat: Any) -> dict[str, Any]:
    ends = np.cumsum([math.prod(shape) for _, shape, _ in shapes])[:-1]
    parts = zip(shapes, namespace(flat).split(flat, ends, axis=-1), strict=True)
    return {
        name: part.reshape(*flat.shape[:-1], *shape).astype(kind)
        for (name, shape, kind), part in parts
    }


class Device(NamedTuple):
    """What stays on the device. Its `packed.group` numbers the rows of `weights`."""

    weights: Weights
    packed: Packed


def _inputs(
    structure: Structure, places: Places, leaves: Any, tree: Any, x: Array, blocks: Array
) -> Any:
    """Return the lanes' values that rest on x, and the rest, which includes the record."""
    weights, packed = jax.tree.unflatten(tree, leaves)

    def lane(coefficients: Any, block: Array) -> Any:
        moving, constant, record = likelihood.solver_inputs(structure, coefficients, packed, block)
        return moving, {f"data {name}": value for name, value in constant.items()} | dict(record)

    found = variables.coefficients(places, weights, packed.group[blocks], x)
    return jax.vmap(lane)({name: each[:, None] for name, each in found.items()}, blocks)


@functools.lru_cache(maxsize=256)
def _shapes(program: Program) -> tuple[Shapes, Shapes]:
    moving, constant = jax.eval_shape(program.function, *program.inputs)
    return tuple(
        tuple((n, part[n].shape[1:], part[n].dtype.name) for n in sorted(part))
        for part in (moving, constant)
    )  # type: ignore[return-value]


def _flat_inputs(shapes: tuple[Shapes, Shapes], lanes: int) -> list[jax.ShapeDtypeStruct]:
    sizes = (sum(math.prod(shape) for _, shape, _ in part) for part in shapes)
    return [jax.ShapeDtypeStruct((lanes, size), np.float64) for size in sizes]


def maps(
    structure: Structure, places: Places, device: Device, lanes: int
) -> tuple[Program, Program, tuple[Shapes, Shapes]]:
    """Return the first program and the last, and the shapes of what the kernel takes."""
    leaves, tree = jax.tree.flatten(device)
    leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    x = jax.ShapeDtypeStruct((lanes, device.weights.sizes.shape[1]), np.float64)
    inputs = leaves, x, jax.ShapeDtypeStruct((lanes,), np.int64)
    name, is_users = repr((structure, places, tree, inputs)), structure.model.runs_users_code

    def by_name(leaves: Any, x: Array, blocks: Array) -> Any:
        return _inputs(structure, places, leaves, tree, x, blocks)

    def forward(*arguments: Any) -> Any:
        return [flattened(part) for part in by_name(*arguments)]

    def backward(leaves: Any, x: Array, blocks: Array, slopes: Array) -> Array:
        return jax.vjp(lambda x: forward(leaves, x, blocks)[0], x)[1](slopes)[0]

    shapes = _shapes(Program(name, by_name, inputs, is_users))
    return (
        Program(f"forward {name}", forward, inputs, is_users),
        Program(f"backward {name}", backward, (*inputs, _flat_inputs(shapes, lanes)[0]), is_users),
        shapes,
    )


def kernel(
    model: Specification,
    observation: Observation | None,
    shapes: tuple[Shapes, Shapes],
    lanes: int,
    resolution: int,
    gradient: bool,
) -> Kernel:
    """Return a kernel, which gives each lane's `TOTALS`, and its gradient or its slots' values."""

    def total(moving: Array, constant: Array) -> tuple[Array, tuple[Array, Array]]:
        record = unflattened(shapes[1], constant)
        data = {n.removeprefix("data "): v for n, v in record.items() if n.startswith("data ")}
        values = unflattened(shapes[0], moving) | data
        value, error = likelihood.log_likelihoods(model, observation, resolution, values, record)
        whole, variance, peak, worst = (record["count"] * value).sum(), 0.0, 0.0, 0.0
        if model.simulates or not gradient:
            peak = jnp.where(
                jnp.isnan(record["rt"]) | (record["choice"] < 0), -jnp.inf, value
            ).max()  # type: ignore[assignment]
        if model.simulates:
            variance, worst = (error**2).sum(), error.max()  # type: ignore[assignment]
        return whole, (jnp.array([whole, variance, peak, worst]), value)

    def lane(moving: Array, constant: Array) -> tuple[Array, Array]:
        if not gradient:
            return total(moving, constant)[1]
        slopes, (totals, _) = jax.grad(total, has_aux=True)(moving, constant)
        return totals, slopes

    def every_lane(
        moving: Float[Array, "lane _"], constant: Float[Array, "lane _"], count: Array
    ) -> Any:
        if jax.default_backend() != "cpu":
            return jax.vmap(lane)(moving, constant)

        # On a CPU a loop runs nearly as fast as a batch, is ready much sooner, and can stop early.
        def step(index: Array, found: Any) -> Any:
            own = lane(
                *(jax.lax.dynamic_index_in_dim(a, index, 0, False) for a in (moving, constant))
            )
            return tuple(
                jax.lax.dynamic_update_index_in_dim(*p, index, 0)
                for p in zip(found, own, strict=True)
            )

        (width,) = next(shape for name, shape, _ in shapes[1] if name == "rt")
        blank = jnp.zeros((lanes, TOTALS)), jnp.zeros(moving.shape if gradient else (lanes, width))
        return jax.lax.fori_loop(0, count, step, blank)

    name = repr((model.kernel_name, observation, shapes, lanes, resolution, gradient))
    inputs = *_flat_inputs(shapes, lanes), jax.ShapeDtypeStruct((), np.int64)
    return Kernel(Program(name, every_lane, inputs, model.runs_users_code), resolution, gradient)
