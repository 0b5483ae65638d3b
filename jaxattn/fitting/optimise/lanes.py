"""A study's trials on some devices, and the calls that run its blocks there, one in each lane."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxattn._numerics import batching, devices
from jaxattn._numerics.devices import Placement
from jaxattn.fitting.data.blocks import Blocks
from jaxattn.fitting.likelihood import Packed, Structure
from jaxattn.fitting.optimise import kernels
from jaxattn.fitting.optimise.kernels import Program, Resident
from jaxattn.fitting.optimise.layout import Layout

_CORES = devices.cores()


class Workers:
    """The threads that compile and run a study's programs."""

    def __init__(self) -> None:
        # On a CPU, XLA compiles on several cores itself, and a second thread only fills its gaps.
        self.compilers = ThreadPoolExecutor(_CORES if devices.on_accelerator() else min(_CORES, 2))
        self.runners = ThreadPoolExecutor(_CORES)
        self._programs: dict[Program, Future[Callable[..., Any]]] = {}

    def compile(self, program: Program) -> Future[Callable[..., Any]]:
        """Start compiling a program, unless that has begun already."""
        if program not in self._programs:
            self._programs[program] = self.compilers.submit(kernels.compiled, program)
        return self._programs[program]


@contextmanager
def workers() -> Iterator[Workers]:
    """Start the threads. An interruption drops what they have not begun, and waits for none."""
    started = Workers()
    wait = True
    try:
        yield started
    except KeyboardInterrupt:
        wait = False
        raise
    finally:
        for pool in (started.compilers, started.runners):
            pool.shutdown(wait, cancel_futures=True)


def _rounded_up(tree: Any, least: int) -> Any:
    """Pad the first axis to one of few lengths, so that programs are compiled for few shapes."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        length = least * 4 ** max(math.ceil(math.log(len(leaf) / least, 4) - 1e-9), 0)
        return np.pad(leaf, [(0, length - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))

    return jax.tree.map(pad, tree)


class Kernel(NamedTuple):
    """A kernel, and the lanes in which it runs."""

    lanes: "Lanes"
    program: Program
    resolution: int
    gradient: bool

    def compiled(self) -> list[Callable[..., Any]]:
        """Return the three programs once they are compiled, or two if there is no gradient."""
        programs = (self.lanes.forward, self.program, self.lanes.backward)[: 2 + self.gradient]
        return [self.lanes.workers.compile(program).result() for program in programs]


class Lanes:
    """Each device has `count` lanes. `load` is how many blocks the whole fit has, with refits."""

    def __init__(
        self, layout: Layout, blocks: Blocks, workers: Workers, placement: Placement, load: float
    ) -> None:
        study, self._model, self._blocks = layout.study, layout.model, blocks
        self.workers, self.placement = workers, placement
        packed = Packed.of(study, layout.model, blocks)
        packed = packed._replace(group=study.origin.numbers[packed.group])
        least = 4 * max(batching.FITTED_TRIAL.on_cpu // blocks.width, 1)
        resident = Resident(_rounded_up(layout.weights, 64), _rounded_up(packed, least))
        structure = Structure.of(study, layout.model, bounded=True)
        with placement.active():
            self._on_accelerator, mesh = devices.on_accelerator(), kernels.mesh()
            self._devices, self._load = mesh.size, load / mesh.size
            self.count = batching.lanes_in_call(blocks.width, self.batch(1), self._load)
            resident = jax.device_put(resident, kernels.everywhere(mesh))
            self._leaves = jax.tree.leaves(resident)
            *maps, self._shapes = kernels.maps(structure, layout.places, resident, self.count)
        self.forward, self.backward = (self._optimised_if_it_pays(each, 1, True) for each in maps)

    def _optimised_if_it_pays(self, program: Program, resolution: int, searches: bool) -> Program:
        runs = 200 if searches else 4  # for each block, in a typical fit
        work = runs * self._load * self._blocks.work(self._model, resolution)
        return replace(program, is_brief=work <= batching.BRIEF_FIT)

    def batch(self, resolution: int) -> int:
        """Return how many lanes a kernel runs together. The placement must be active."""
        return batching.lanes_in_pass(self._blocks.work(self._model, resolution), self._load)

    def kernel(self, resolution: int, gradient: bool) -> Kernel:
        """Name a kernel, and start compiling it in the background."""
        with self.placement.active():
            program = kernels.kernel(
                self._model,
                self._blocks.observation,
                self._shapes,
                (self.count, self.batch(resolution)),
                resolution,
                gradient,
            )
        program = self._optimised_if_it_pays(program, resolution, gradient)
        self.workers.compile(program)
        if not gradient or self._model.simulates or self._on_accelerator:
            # They are quick, and so on a CPU they wait behind the first two kernels.
            self.workers.compile(self.forward)
            self.workers.compile(self.backward)
        return Kernel(self, program, resolution, gradient)

    def _dealt(self, size: int) -> tuple[np.ndarray, np.int32]:
        """Return the item in each lane, and how many lanes of each device are in use."""
        each = -(-size // self._devices)
        items = each * np.arange(self._devices)[:, None] + np.arange(self.count)
        return np.minimum(items, size - 1).ravel(), np.int32(each)

    def _gathered(self, found: Any, size: int) -> np.ndarray:
        """Undo `_dealt`, for an array with a row for each lane."""
        by_device = np.asarray(found).reshape(self._devices, self.count, -1)
        return by_device[:, : -(-size // self._devices)].reshape(-1, found.shape[1])[:size]

    def _call(self, programs: list[Any], x: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        (forward, run, *backward), (items, used) = programs, self._dealt(len(x))
        arguments = self._leaves, x.take(items, 0), blocks[items].astype(np.int32)
        with self.placement.active():
            totals, slopes = run(*forward(*arguments), used)
            gradient = backward[0](*arguments, slopes) if backward else 0 * arguments[1]
        return np.hstack([self._gathered(each, len(x)) for each in (totals, gradient)], dtype=float)

    def run(
        self,
        kernel: Kernel,
        x: Float[np.ndarray, "lane variable"],
        blocks: Int[np.ndarray, " lane"],
    ) -> Float[np.ndarray, "lane _"]:
        """Return each block's `kernels.TOTALS` at its point, and then its gradient or zeros."""
        programs, size = kernel.compiled(), self.count * self._devices
        if not self._on_accelerator:
            cost = self._model.trial_cost
            work = max(self._blocks.width, 128 // cost) * cost * kernel.resolution**2
            size = batching.lanes_for_a_core(work, blocks.size, self.count, _CORES)
        parts = [slice(first, first + size) for first in range(0, blocks.size, size)]
        # An accelerator has one caller, since each call holds a whole budget of its memory.
        in_turn = len(parts) == 1 or self._on_accelerator
        each: Any = map if in_turn else self.workers.runners.map
        return np.concatenate([*each(lambda own: self._call(programs, x[own], blocks[own]), parts)])

    def bare_densities(
        self, kernel: Kernel, block: int, x: np.ndarray, t: np.ndarray, choices: int
    ) -> Float[np.ndarray, "choice time"]:
        """Return a block's log densities at these times, with 0 for all that needs no solve."""
        forward, run = kernel.compiled()
        points, every = np.arange(choices * t.size), np.zeros(self.count * self._devices, np.int32)
        used = math.ceil(points.size / self._blocks.width)
        inputs = forward(self._leaves, x[None].take(every, 0), every + np.int32(block))
        # An accelerator has so many lanes that only those in use may cross to the host.
        rows = used if self._on_accelerator else self.count

        def fetched(array: Any) -> np.ndarray:
            return np.array(array[:rows] if rows < len(array) else array)

        def sent(arrays: dict[str, np.ndarray], like: Any) -> Any:
            flat, spare = kernels.flattened(arrays), [(0, len(like) - rows), (0, 0)]
            if rows == len(like):
                return flat
            return jax.device_put(jnp.pad(flat, spare, "edge"), like.sharding)

        moving, record = map(kernels.unflattened, self._shapes, map(fetched, inputs))
        moving = {name: value * (value.shape[1] == 1) for name, value in moving.items()}
        if self._blocks.observation:
            record["rt_min"][:], record["rt_max"][:] = 0, np.inf
        record["choice"], time = np.divmod(np.resize(points, record["rt"].shape), t.size)
        record["rt"] = t[time]
        found = run(*map(sent, (moving, record), inputs), np.int32(used))[1]
        return fetched(found).ravel()[: points.size].reshape(-1, t.size)
