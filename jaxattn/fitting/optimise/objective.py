"""A study's penalised log-likelihood at many points at once, on all cores."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxattn._numerics import devices, optimiser
from jaxattn.fitting.data import blocks as packing
from jaxattn.fitting.likelihood import Packed, Structure
from jaxattn.fitting.optimise import kernels, smoothing
from jaxattn.fitting.optimise.kernels import Device, Kernel, Program
from jaxattn.fitting.optimise.layout import Layout, Points

_CORES = devices.cores()
# In plain trials: the work that is worth another thread, and that of a call that Ctrl-C waits for.
_LEAST_WORK, _MOST_WORK = 1024, 1 << 18


class Totals(NamedTuple):
    """Log-likelihoods and their gradients. The last three fields are for simulated ones."""

    value: Float[np.ndarray, " point"]
    gradient: Points
    variance: Float[np.ndarray, " point"]
    peak: Float[np.ndarray, " point"]  # the highest log density of any one trial
    worst_error: Float[np.ndarray, " point"]  # the highest standard error of one


class Workers:
    """The threads that compile and run a study's programs."""

    def __init__(self) -> None:
        # XLA compiles on several cores itself; a second thread fills the gaps while one traces.
        self.compilers = ThreadPoolExecutor(min(_CORES, 2))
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


class Objective:
    """One model's log-likelihood, less any penalty. Each point x belongs to a group."""

    def __init__(
        self, layout: Layout, workers: Workers, like: packing.Blocks | None = None
    ) -> None:
        study, model = self.study, self.model = layout.study, layout.model
        self.layout, self.workers, self.blocks = layout, workers, packing.pack(study, like)
        self.smoothness = np.full(study.sizes.size, model.smoothness or smoothing.FIRST)
        # Enough trials a call to spread its overhead, or to fill an accelerator.
        trials = (
            4096 if jax.default_backend() == "cpu" or model.marches or model.simulates else 65536
        )
        self._lanes = max(trials // self.blocks.width, 1)
        packed = Packed.of(study, model, self.blocks)
        packed = packed._replace(group=study.origin.numbers[packed.group])
        device = Device(_rounded_up(layout.weights, 64), _rounded_up(packed, 4 * self._lanes))
        self._leaves = jax.device_put(jax.tree.leaves(device))
        structure = Structure.of(study, model, bounded=True)
        self._forward, self._backward, self._shapes = kernels.maps(
            structure, layout.places, device, self._lanes
        )

    def regrouped(
        self, members: Sequence[np.ndarray], parents: np.ndarray, pools: np.ndarray
    ) -> "Objective":
        """Return the objective of new groups, which runs in the same kernels."""
        return Objective(self.layout.regrouped(members, parents, pools), self.workers, self.blocks)

    @property
    def is_exact(self) -> bool:
        """Whether nothing is solved, summed or simulated, so that no finer look differs."""
        return self.model.is_exact and not self.blocks.observation

    @property
    def hessians(self) -> optimiser.Hessians:
        """How to difference the gradient. The steps of a solver that marches move in jumps."""
        return optimiser.wide_hessians if self.model.marches else optimiser.difference_hessians

    def kernel(self, resolution: int, *, gradient: bool) -> Kernel:
        """Name one of this likelihood's kernels, and start compiling it in the background."""
        resolution = 1 if self.is_exact else resolution
        found = kernels.kernel(
            self.model, self.blocks.observation, self._shapes, self._lanes, resolution, gradient
        )
        self.workers.compile(found.program)
        if not gradient or self.model.simulates:
            # They are quick, and so wait behind the first two kernels.
            self.workers.compile(self._forward)
            self.workers.compile(self._backward)
        return found

    def wait_for(self, kernel: Kernel) -> list[Callable[..., Any]]:
        """Return the three programs once they are compiled."""
        programs = (self._forward, kernel.program, self._backward)[: 2 + kernel.gradient]
        return [self.workers.compile(program).result() for program in programs]

    def penalty_matrices(self, groups: np.ndarray) -> np.ndarray:
        """Return the penalty's Hessians."""
        layout = self.layout
        return self.smoothness[groups, None, None] * layout.roughness + np.diag(layout.decay)

    def penalty(self, groups: np.ndarray, x: Points) -> tuple[np.ndarray, Points]:
        """Return the penalty on a curve's bends and a network's weights, and its gradient."""
        gradient = (
            self.smoothness[groups, None] * (x @ self.layout.roughness) + self.layout.decay * x
        )
        return (x * gradient).sum(1) / 2, gradient

    def _filled(self, *arrays: np.ndarray) -> list[np.ndarray]:
        lanes = np.minimum(np.arange(self._lanes), len(arrays[0]) - 1)
        return [array[lanes] for array in arrays]

    def totals(self, kernel: Kernel, groups: np.ndarray, x: Points) -> Totals:
        """Run every block of every point. The gradient is 0 unless the kernel gives one."""
        forward, run, *backward = self.wait_for(kernel)
        owner, blocks = self.blocks.of_groups(groups)

        def call(part: slice) -> np.ndarray:
            count = len(blocks[part])
            arguments = self._leaves, *self._filled(x[owner[part]], blocks[part])
            with jax.enable_x64(True):
                totals, slopes = run(*forward(*arguments), np.int64(count))
                gradient = backward[0](*arguments, slopes) if backward else 0 * arguments[1]
            return np.hstack([np.asarray(totals)[:count], np.asarray(gradient)[:count]])

        work = (
            max(self.blocks.width, 128 // self.model.trial_cost)
            * self.model.trial_cost
            * kernel.resolution**2
        )
        most = min(max(_MOST_WORK // work, 1), self._lanes)
        calls = _CORES * math.ceil(blocks.size / (most * _CORES))
        size = min(max(math.ceil(blocks.size / calls), _LEAST_WORK // work), most)
        parts = [slice(first, first + size) for first in range(0, blocks.size, size)]
        found = np.concatenate(
            [*(self.workers.runners.map if len(parts) > 1 else map)(call, parts)]
        )
        firsts = np.searchsorted(owner, np.arange(groups.size))
        with np.errstate(invalid="ignore", over="ignore"):
            sums, (peak, worst) = (
                np.add.reduceat(found, firsts),
                np.maximum.reduceat(found[:, 2:4], firsts).T,
            )
            penalty, pull = self.penalty(groups, x)
            return Totals(
                sums[:, 0] - penalty, sums[:, kernels.TOTALS :] - pull, sums[:, 1], peak, worst
            )

    def value_and_peak(
        self, kernel: Kernel, groups: np.ndarray, x: Points
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return log-likelihoods, and the highest log density of any one trial."""
        totals = self.totals(kernel, groups, x)
        return totals.value, totals.peak

    def bare_densities(
        self, block: int, x: np.ndarray, t: np.ndarray
    ) -> Float[np.ndarray, "choice time"]:
        """Return a block's log densities at these times, with 0 for all that needs no solve."""
        forward, run = self.wait_for(self.kernel(2, gradient=False))
        inputs = forward(self._leaves, *self._filled(x[None], np.array([block])))
        moving, record = (
            kernels.unflattened(s, np.array(a)) for s, a in zip(self._shapes, inputs, strict=True)
        )
        moving = {name: value * (value.shape[1] == 1) for name, value in moving.items()}
        if self.blocks.observation:
            record["rt_min"][:], record["rt_max"][:] = 0, np.inf
        points = np.arange(len(self.study.trials.labels) * t.size)
        lanes = math.ceil(points.size / self.blocks.width)
        record["choice"], time = np.divmod(np.resize(points, record["rt"].shape), t.size)
        record["rt"] = t[time]
        found = run(kernels.flattened(moving), kernels.flattened(record), np.int64(lanes))[1]
        return np.asarray(found).ravel()[: points.size].reshape(-1, t.size)
