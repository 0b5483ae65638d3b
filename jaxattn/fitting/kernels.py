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
from jaxattn.fitting import models
from jaxattn.fitting.compiling import compile_kernel
from jaxattn.fitting.families import either
from jaxattn.fitting.family import Family, Units
from jaxattn.fitting.modules import Own, OwnFamily
from jaxattn.fitting.timeouts import Tail

# At resolution 1. Steps grow with the resolution, and paths with its square.
_PATHS, _STEPS = 16, 16


class Lanes(NamedTuple):
    """A kernel's input, with a block in each lane. Few arrays make for cheap calls."""

    shared: Any  # the coordinates of the boundary and of a user's drift, then the `per_block`
    varying: Any  # the kind's `per_trial`, by trial
    units: Any  # the fields of Units, the latest lapse, the family's index, and a seed's two words
    responses: Any  # as in Blocks, then any looks and their durations


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    families: tuple[Family, ...]  # those that share the kernel
    direct: bool
    drift: Own | None
    width: int
    symmetric: bool
    lapses: bool
    resolution: int
    gradient: bool  # `totals` and their gradients if true, and otherwise each trial's log density
    by_paths: bool
    solves_each: bool
    per_block: tuple[str, ...]
    per_trial: tuple[str, ...]
    late_slots: int
    fixations: int

    @property
    def lanes(self) -> int:
        """Enough blocks a call to spread its overhead, or to fill an accelerator."""
        on_cpu = jax.default_backend() == "cpu"
        if self.by_paths:
            return max((8192 if on_cpu else 1 << 19) // (self.width * self.paths), 1)
        if self.solves_each:
            return max((32 if on_cpu else 4096) // self.width, 1)
        return max((1024 if on_cpu else 65536) // (max(self.width, 128) * self.resolution**2), 1)

    @property
    def paths(self) -> int:
        return _PATHS * self.resolution**2

    @property
    def shape_size(self) -> int:
        return 0 if self.direct else self.families[0].width

    @property
    def coordinate_count(self) -> int:
        return self.shape_size + (len(self.drift.labels) if self.drift else 0)


def _boundary(kind: Kind, x: Array, which: Array, units: Units, geometry: dict[str, Any]) -> Any:
    if kind.direct:
        return kind.families[0].traced_directly(geometry)
    if len(kind.families) == 2:
        return either(kind.families, which, x, units)
    return kind.families[0].traced(x, units, geometry)


def _log_densities(
    kind: Kind, shared: Array, varying: Array, units: Array, responses: Array
) -> tuple[Array, Array]:
    """Return each trial's log density, and its standard error if it is simulated."""
    *scales, lapse_max, which = units[:-2]
    shape, numbers, per_block = jnp.split(shared, [kind.shape_size, kind.coordinate_count])
    geometry: dict[str, Any] = dict(zip(kind.per_block, per_block, strict=True))
    boundary = _boundary(kind, shape, which, Units(*scales), geometry)
    geometry |= {"start": 0.0} if kind.symmetric else {}
    trials = dict(zip((*kind.per_trial, "rt", "choice"), (*varying, *responses[:2]), strict=True))
    if kind.fixations:
        trials["fixations"] = responses[2:].T.reshape(kind.width, 2, kind.fixations)
    rt, late, slots = trials["rt"], trials["choice"] < 0, kind.late_slots

    def model_of(values: dict[str, Any]) -> ddm.DDM:
        values = geometry | values
        if kind.drift:
            values["drift"] = kind.drift.build(list(numbers * kind.drift.scales), values)
        return models.assemble(values, boundary, values.get("fixations"), kind.resolution)

    def evaluate(values: dict[str, Any]) -> tuple[Array, Array]:
        model, rt, choice = model_of(values), values["rt"], values["choice"]
        if not kind.by_paths:
            return model.log_prob(rt, choice), jnp.zeros_like(rt)
        # Each resolution has random numbers of its own, so that a finer one is a fair check.
        seed = units[-2:].astype(jnp.uint32) + np.uint32(kind.resolution << 24)
        steps = _STEPS * kind.resolution
        return monte_carlo.estimate(seed, model, *model.responses(rt, choice), kind.paths, steps)

    overrides = {"lapse_max": lapse_max} | ({} if kind.lapses else {"lapse": 0.0})
    if not slots:
        value, error = evaluate(trials | overrides)
    elif kind.solves_each and not kind.by_paths:
        value, error = evaluate(trials | overrides)
        first = {name: values[:slots] for name, values in trials.items()}
        survival = model_of(first | overrides).survival(jnp.where(late[:slots], rt[:slots], 1e-3))
        value = value.at[:slots].set(jnp.where(late[:slots], jnp.log(survival), value[:slots]))
    else:
        trials["lapse_max"] = jnp.full_like(rt, lapse_max)
        tail = Tail(late[:slots], rt[:slots], kind.resolution)
        value, error = tail.fold(trials, *evaluate(tail.extend(trials)))
    if slots:
        value, error = (each * jnp.where(late, -trials["choice"], 1) for each in (value, error))
    return jnp.where(jnp.isnan(rt), 0, value), jnp.where(jnp.isnan(rt), 0, error)


def _totals(kind: Kind, *block: Array) -> tuple[Array, Array]:
    """Return the log-likelihood, then with it its variance, and the highest density and error."""
    value, error = _log_densities(kind, *block)
    total = value.sum()
    if not kind.by_paths:
        return total, total[None]
    rt, choice = block[-1][:2]
    peak = jnp.where(jnp.isnan(rt) | (choice < 0), -jnp.inf, value).max()
    worst = (error / jnp.maximum(-choice, 1)).max()
    return total, jnp.stack([total, (error**2).sum(), peak, worst])


def program(kind: Kind) -> tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]:
    """Return a kernel as a function of the fields of `Lanes`, and their shapes."""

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
        (kind.coordinate_count + len(kind.per_block),),
        (len(kind.per_trial), kind.width),
        (len(Units._fields) + 4,),
        (2 + 2 * kind.fixations, kind.width),
    ]
    return every_block, [jax.ShapeDtypeStruct((kind.lanes, *shape), np.float64) for shape in shapes]


@functools.lru_cache(maxsize=128)
def compiled(kind: Kind) -> Callable[..., Any]:
    """Compile a kernel."""
    has_users_code = kind.drift or isinstance(kind.families[0], OwnFamily)
    with jax.enable_x64(True):
        return compile_kernel(None if has_users_code else repr(kind), *program(kind))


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
