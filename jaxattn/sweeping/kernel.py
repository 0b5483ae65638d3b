"""A compiled program on all of this process's devices, run over a span of points."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxattn._numerics import devices
from jaxattn.sweeping.columns import ERROR, FIRST_STATUSES
from jaxattn.sweeping.program import points_like


class Chunk(NamedTuple):
    """The computed columns of the points from `start` to just before `stop`."""

    start: int
    stop: int
    blocks: list[np.ndarray]
    seconds: float


def _mesh() -> Mesh:
    return Mesh(np.array(devices.local()), ("points",))


def sharded(program: Callable[..., Any], mesh: Mesh) -> Any:
    """Return the jitted program, with an equal part of the points on each device."""
    if mesh.size == 1:
        return jax.jit(program)
    inputs, outputs = (PartitionSpec(), PartitionSpec("points")), PartitionSpec(None, "points")
    return jax.jit(
        jax.shard_map(program, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    )


def _placed(operands: list[np.ndarray]) -> list[jax.Array]:
    mesh = _mesh()
    everywhere = NamedSharding(mesh, PartitionSpec()) if mesh.size > 1 else mesh.devices[0]
    return jax.device_put(operands, everywhere)


def compiled(program: Callable[..., Any], operands: list[np.ndarray], batch: int) -> Any:
    """Compile a program to give each device `batch` points."""
    mesh = _mesh()
    return sharded(program, mesh).lower(_placed(operands), points_like(batch * mesh.size)).compile()


class Kernel:
    """Runs a compiled program. Threads may share it.

    Attributes:
        step: The points in one call, over all devices.
        memory: The bytes that a call takes on each device.
    """

    def __init__(
        self, executable: Any, operands: list[np.ndarray], batch: int, may_raise: bool = False
    ) -> None:
        self._executable, self._may_raise = executable, may_raise
        self._is_float64 = devices.has_float64()
        self.step = batch * len(devices.local())
        use = executable.memory_analysis()
        self.memory = use.temp_size_in_bytes + use.output_size_in_bytes if use else 0
        if self.memory > devices.device_bytes():
            raise ValueError(
                f"{batch:,} of the sweep's points at once need {self.memory / 1e9:,.1f} GB, which "
                "is more than the device has. Give a smaller chunk, or make each point smaller"
            )
        self._operands = _placed(operands)

    def _fill(self, blocks: list[np.ndarray], origin: int, start: int, stop: int) -> None:
        # A short batch repeats its last point, since a new shape would be compiled anew.
        points = np.minimum(np.arange(start, start + self.step), stop - 1).astype(np.int32)
        place = slice(start - origin, stop - origin)
        try:
            for block, found in zip(blocks, self._executable(self._operands, points), strict=True):
                block[:, place] = np.asarray(found)[:, : stop - start]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not (self._may_raise and "callback" in str(error).lower()):
                raise
            if stop - start > 1:
                self._fill(blocks, origin, start, (start + stop) // 2)
                self._fill(blocks, origin, (start + stop) // 2, stop)
                return
            for block in blocks:
                block[:, place] = np.nan if block.dtype.kind == "f" else 0
            blocks[-1][:, place] = FIRST_STATUSES.index(ERROR)

    def run(self, start: int, stop: int, halt: threading.Event | None = None) -> Chunk:
        """Compute a span of points or, once `halt` is set, as much of it as has been begun."""
        began, reached = time.perf_counter(), start
        blocks = [
            np.empty((each.shape[0], stop - start), each.dtype)
            for each in self._executable.out_info
        ]
        with jax.enable_x64(self._is_float64):
            while reached < stop and not (reached > start and halt and halt.is_set()):
                first, reached = reached, min(reached + self.step, stop)
                self._fill(blocks, start, first, reached)
        blocks = [block[:, : reached - start] for block in blocks]
        return Chunk(start, reached, blocks, time.perf_counter() - began)
