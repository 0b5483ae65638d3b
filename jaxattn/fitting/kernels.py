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
from jaxattn._numerics.estimate import Estimate
from jaxattn.ddm import _observed, monte_carlo
from jaxattn.fitting import models, observation
from jaxattn.fitting.compiling import compile_kernel
from jaxattn.fitting.families import either
from jaxattn.fitting.family import Family, Units
from jaxattn.fitting.modules import Own, OwnFamily
from jaxattn.fitting.observation import Observation

# At resolution 1. Steps grow with the resolution, and paths with its square.
_PATHS, _STEPS = 16, 16


class Lanes(NamedTuple):
    """A kernel's input, with a block in each lane. Few arrays make for cheap calls."""

    shared: Any  # the coordinates of the boundary and of a user's drift, then the `per_block`
    varying: Any  # the kind's `per_trial`, by trial
    units: Any  # Units, then lapse_max, the deadline, the family's index, and a seed's two words
    responses: Any  # as in Blocks, then any looks and their durations


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    families: tuple[Family, ...]  # those that share the kernel
    direct: bool
    drift: Own | None
    width: int
    symmetric: bool
    lapses: bool
    lapse_tail: float
    resolution: int
    gradient: bool  # `totals` and their gradients if true, and otherwise each trial's log density
    by_paths: bool
    solves_each: bool
    per_block: tuple[str, ...]
    per_trial: tuple[str, ...]
    observation: Observation | None
    fixations: int

    @property
    def lanes(self) -> int:
        """Enough blocks a call to spread its overhead, or to fill an accelerator."""
        on_cpu = jax.default_backend() == "cpu"
        if self.by_paths:
            return max((8192 if on_cpu else 1 << 19) // (self.width * self.paths), 1)
        if self.solves_each:
            return max((32 if on_cpu else 4096) // self.width, 1)
        trials = (256 if "non_decision_range" in self.per_trial else 1024) if on_cpu else 65536
        return max(trials // (max(self.width, 128) * self.resolution**2), 1)

    @property
    def paths(self) -> int:
        return _PATHS * self.resolution**2

    @property
    def response_rows(self) -> int:
        return 2 + (observation.ROWS if self.observation else 0)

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
    *scales, lapse_max, deadline, which = units[:-2]
    shape, numbers, per_block = jnp.split(shared, [kind.shape_size, kind.coordinate_count])
    geometry: dict[str, Any] = dict(zip(kind.per_block, per_block, strict=True))
    boundary = _boundary(kind, shape, which, Units(*scales), geometry)
    geometry |= {"start": 0.0} if kind.symmetric else {}
    geometry |= {"lapse_max": lapse_max, "lapse_tail": kind.lapse_tail}
    trials, (rt, choice) = dict(zip(kind.per_trial, varying, strict=True)), responses[:2]
    if kind.fixations:
        trials["fixations"] = responses[kind.response_rows :].T.reshape(kind.width, 2, -1)

    def model_of(values: dict[str, Any]) -> ddm.DDM:
        values = geometry | values | ({} if kind.lapses else {"lapse": 0.0})
        if kind.drift:
            values["drift"] = kind.drift.build(list(numbers * kind.drift.scales), values)
        return models.assemble(values, boundary, values.get("fixations"), kind.resolution)

    model, simulated = model_of(trials), None
    if kind.by_paths:
        # Each resolution has random numbers of its own, so that a finer one is a fair check.
        seed = units[-2:].astype(jnp.uint32) + np.uint32(kind.resolution << 24)
        coded, steps = model.responses(rt, choice), _STEPS * kind.resolution
        simulated = Estimate(*monte_carlo.estimate(seed, model, *coded, kind.paths, steps))
    if observed := kind.observation:
        conditions = observed.conditions(
            model_of, trials, responses[2:][: observation.ROWS], deadline
        )
        found = _observed.log_likelihood(
            model, rt, choice, observed.recording, conditions, simulated
        )
        value, error = found.value * jnp.maximum(-choice, 1), found.error
    else:
        value, error = simulated or (_observed.log_prob(model, rt, choice), jnp.zeros_like(rt))
    return jnp.where(jnp.isnan(rt), 0, value), jnp.where(jnp.isnan(rt), 0, error)


def _totals(kind: Kind, *block: Array) -> tuple[Array, Array]:
    """Return the log-likelihood, then with it its variance, and the highest density and error."""
    value, error = _log_densities(kind, *block)
    total = value.sum()
    if not kind.by_paths:
        return total, total[None]
    rt, choice = block[-1][:2]
    peak = jnp.where(jnp.isnan(rt) | (choice < 0), -jnp.inf, value).max()
    return total, jnp.stack([total, (error**2).sum(), peak, error.max()])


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
        (len(Units._fields) + 5,),
        (kind.response_rows + 2 * kind.fixations, kind.width),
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
