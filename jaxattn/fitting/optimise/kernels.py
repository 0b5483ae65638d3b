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
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from jaxattn._numerics import batching, devices
from jaxattn._numerics.arrays import chunked_map, namespace
from jaxattn._numerics.compiling import compile_kernel
from jaxattn._numerics.devices import Placement
from jaxattn.fitting import likelihood
from jaxattn.fitting.data.blocks import Observation
from jaxattn.fitting.likelihood import Packed, Structure
from jaxattn.fitting.optimise import variables
from jaxattn.fitting.optimise.variables import Places, Weights
from jaxattn.models.specification import Specification

Shapes = tuple[tuple[str, tuple[int, ...], str], ...]  # with names and dtypes
# The kernel's totals: the log-likelihood, its variance, and any trial's highest density and error.
TOTALS = 4


_LANES = PartitionSpec("lanes")


@dataclass(frozen=True)
class Program:
    """A function and the shapes of its arguments on one device. Its name tells it from others.

    Arrays have lanes on their first axis. A list or a number is the same for every device.
    """

    name: str
    function: Callable[..., Any] = field(compare=False)
    inputs: tuple[Any, ...] = field(compare=False)
    runs_users_code: bool = field(compare=False)
    placement: Placement = field(default_factory=Placement.current)
    # The same in smaller batches, for when it proves too large for the device.
    halved: Callable[[], "Program"] | None = field(default=None, compare=False)
    is_brief: bool = False  # as `compiling.compiler_options` takes it


def mesh() -> Mesh:
    """Return the devices that share a fit. One CPU device has all the cores already."""
    return Mesh(np.array(devices.local()[: None if devices.on_accelerator() else 1]), ("lanes",))


def everywhere(mesh: Mesh) -> Any:
    return NamedSharding(mesh, PartitionSpec()) if mesh.size > 1 else None


def _shared_out(program: Program, mesh: Mesh) -> tuple[Callable[..., Any], Any]:
    """Return the function and its arguments' shapes, with the lanes of every device."""
    if mesh.size == 1:
        return program.function, program.inputs
    specs = tuple(
        _LANES if getattr(each, "ndim", 0) else PartitionSpec() for each in program.inputs
    )

    def whole(spec: PartitionSpec, leaf: Any) -> jax.ShapeDtypeStruct:
        shape = (mesh.size * leaf.shape[0], *leaf.shape[1:]) if spec == _LANES else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    function = jax.shard_map(
        program.function, mesh=mesh, in_specs=specs, out_specs=_LANES, check_vma=False
    )
    pairs = zip(specs, program.inputs, strict=True)
    return function, [jax.tree.map(functools.partial(whole, spec), each) for spec, each in pairs]


@functools.lru_cache(maxsize=256)
def compiled(program: Program) -> Callable[..., Any]:
    with program.placement.active():
        own = mesh()
        name = None if program.runs_users_code else program.name
        build = functools.partial(_shared_out, program, own)
        found = compile_kernel(name, build, [*own.devices], program.is_brief)
        if program.halved and batching.is_too_large(found.memory_analysis()):
            return compiled(program.halved())
        return found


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


class Resident(NamedTuple):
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


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


def _flat_inputs(shapes: tuple[Shapes, Shapes], lanes: int) -> list[jax.ShapeDtypeStruct]:
    sizes = (sum(math.prod(shape) for _, shape, _ in part) for part in shapes)
    return [_floats(lanes, size) for size in sizes]


def maps(
    structure: Structure, places: Places, resident: Resident, lanes: int
) -> tuple[Program, Program, tuple[Shapes, Shapes]]:
    """Return the first program and the last, and the shapes of what the kernel takes."""
    leaves, tree = jax.tree.flatten(resident)
    leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    x = _floats(lanes, resident.weights.sizes.shape[1])
    inputs = leaves, x, jax.ShapeDtypeStruct((lanes,), np.int32)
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
    sizes: tuple[int, int],
    resolution: int,
    gradient: bool,
) -> Program:
    """Return a kernel, which gives each lane's `TOTALS`, and its gradient or its slots' values.

    `sizes` are its lanes, and how many of them make a batch. It stops after the lanes in use.
    """
    lanes, batch = sizes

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
        def step(index: Array, found: Any) -> Any:
            first = index * batch
            some = [lax.dynamic_slice_in_dim(each, first, batch) for each in (moving, constant)]
            pairs = zip(found, chunked_map(lane, tuple(some), batch), strict=True)
            return tuple(lax.dynamic_update_slice_in_dim(*pair, first, 0) for pair in pairs)

        (width,) = next(shape for name, shape, _ in shapes[1] if name == "rt")
        blank = jnp.zeros((lanes, TOTALS)), jnp.zeros(moving.shape if gradient else (lanes, width))
        return lax.fori_loop(np.int32(0), -(-count // batch), step, blank)

    def halved() -> Program:
        return kernel(model, observation, shapes, (lanes, batch // 2), resolution, gradient)

    name = repr((model.kernel_name, observation, shapes, sizes, resolution, gradient))
    inputs = *_flat_inputs(shapes, lanes), jax.ShapeDtypeStruct((), np.int32)
    return Program(
        name, every_lane, inputs, model.runs_users_code, halved=halved if batch > 1 else None
    )
