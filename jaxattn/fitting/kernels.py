"""The compiled likelihood of a few blocks of trials.

A kernel sees each trial's parameter values, not the formulas, so it is shared by every study
with the same boundary and block width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn.ddm import monte_carlo
from jaxattn.fitting.compiling import compile_kernel
from jaxattn.fitting.families import MOST_COORDINATES, Units
from jaxattn.fitting.timeouts import Tail
from jaxattn.fitting.traced import traced_boundary

_PATHS, _STEPS = (
    16,
    16,
)  # at resolution 1; steps grow with the resolution, and paths with its square


class Lanes(NamedTuple):
    """A kernel's input, with a block in each lane. Few arrays make for cheap calls."""

    shared: Any  # the boundary's coordinates, then the kind's `per_block`
    varying: Any  # the kind's `per_trial`, by trial
    units: Any  # the fields of Units, the latest lapse, the family's index, and a seed's two words
    responses: Any  # times, which are NaN in the padding, and choices, which are -1 for time-outs


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    families: tuple[str, ...]  # those that share the kernel
    width: int
    symmetric: bool
    lapses: bool
    resolution: int
    gradient: bool  # `totals` and their gradients if true, and otherwise each trial's log density
    by_paths: bool
    per_block: tuple[str, ...]
    per_trial: tuple[str, ...]
    late_slots: int

    @property
    def lanes(self) -> int:
        """Enough blocks a call to spread its overhead, or to fill an accelerator."""
        on_cpu = jax.default_backend() == "cpu"
        if self.by_paths:
            return max((8192 if on_cpu else 1 << 19) // (self.width * self.paths), 1)
        return max((1024 if on_cpu else 65536) // (max(self.width, 128) * self.resolution**2), 1)

    @property
    def paths(self) -> int:
        return _PATHS * self.resolution**2


def _log_densities(
    kind: Kind, shared: Array, varying: Array, units: Array, responses: Array
) -> tuple[Array, Array]:
    """Return each trial's log density, and its standard error if it is simulated."""
    *scales, lapse_max, which = units[:-2]
    boundary = traced_boundary(kind.families, which, shared[:MOST_COORDINATES], Units(*scales))
    geometry: dict[str, Any] = dict(zip(kind.per_block, shared[MOST_COORDINATES:], strict=True))
    geometry |= {"start": 0.0} if kind.symmetric else {}
    trials = dict(zip((*kind.per_trial, "rt", "choice"), (*varying, *responses), strict=True))
    rt, slots = trials["rt"], kind.late_slots

    def evaluate(rt: Array, choice: Array, **values: Any) -> tuple[Array, Array]:
        if "leak" in values:
            values["drift"] = ddm.Leaky(values["drift"], values.pop("leak"))
        model = ddm.DDM(boundary=boundary, resolution=kind.resolution, **geometry, **values)
        if not kind.by_paths:
            return model.log_prob(rt, choice), jnp.zeros_like(rt)
        # Each resolution has random numbers of its own, so that a finer one is a fair check.
        seed = units[-2:].astype(jnp.uint32) + np.uint32(kind.resolution << 24)
        steps = _STEPS * kind.resolution
        return monte_carlo.estimate(seed, model, *model.responses(rt, choice), kind.paths, steps)

    if slots:
        trials["lapse_max"] = jnp.full_like(rt, lapse_max)
        tail = Tail(trials["choice"][:slots] < 0, rt[:slots], kind.resolution)
        value, error = tail.fold(trials, *evaluate(**tail.extend(trials)))
    else:
        overrides: dict[str, Any] = {"lapse_max": lapse_max} | (
            {} if kind.lapses else {"lapse": 0.0}
        )
        value, error = evaluate(**trials | overrides)
    return jnp.where(jnp.isnan(rt), 0, value), jnp.where(jnp.isnan(rt), 0, error)


def _totals(kind: Kind, *block: Array) -> tuple[Array, Array]:
    """Return the log-likelihood, then with it its variance, and the highest density and error."""
    value, error = _log_densities(kind, *block)
    total = value.sum()
    if not kind.by_paths:
        return total, total[None]
    rt, choice = block[-1]
    peak = jnp.where(jnp.isnan(rt) | (choice < 0), -jnp.inf, value).max()
    return total, jnp.stack([total, (error**2).sum(), peak, error.max()])


@functools.cache
def compiled(kind: Kind) -> Callable[..., Any]:
    """Compile a kernel, which takes the fields of `Lanes`."""

    def one_block(*block: Array) -> Any:
        if not kind.gradient:
            return _log_densities(kind, *block)[0]
        return jax.grad(functools.partial(_totals, kind), (0, 1), has_aux=True)(*block)

    def every_block(*lanes: Array) -> Any:
        # On a CPU a loop runs nearly as fast as a batch, and is ready much sooner.
        if jax.default_backend() == "cpu":
            return jax.lax.map(lambda block: one_block(*block), lanes)
        return jax.vmap(one_block)(*lanes)

    shapes = [
        (MOST_COORDINATES + len(kind.per_block),),
        (len(kind.per_trial), kind.width),
        (len(Units._fields) + 4,),
        (2, kind.width),
    ]
    with jax.enable_x64(True):
        inputs = [jax.ShapeDtypeStruct((kind.lanes, *shape), np.float64) for shape in shapes]
        return compile_kernel(repr(kind), every_block, inputs)


def run(kind: Kind, kernel: Callable[..., Any], lanes: Lanes) -> Any:
    """Run a kernel on any number of lanes."""
    count, size = len(lanes.shared), kind.lanes
    if count % size:
        filled = np.minimum(np.arange(count + -count % size), count - 1)
        lanes = Lanes(*(part[filled] for part in lanes))
    with jax.enable_x64(True):
        results = [
            jax.tree.map(np.asarray, kernel(*(part[first : first + size] for part in lanes)))
            for first in range(0, count, size)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
