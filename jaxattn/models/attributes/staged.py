"""What the two models share: attributes as data, and one solve for all of a group's trials."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxattn._numerics import batching, eager, windows
from jaxattn._numerics.arrays import Tree, chunked_map
from jaxattn._numerics.checks import spoil
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.recording import Conditions
from jaxattn.choosing.decisions import TOLERANCE
from jaxattn.ddm import _responses
from jaxattn.ddm._forward import stages
from jaxattn.ddm._forward.responses import Shared
from jaxattn.models import timing
from jaxattn.models.attributes import parameters as declared
from jaxattn.models.design import Design
from jaxattn.models.parameters import NON_DECISION_RANGE, Parameter, Scales
from jaxattn.models.protocol import Values
from jaxattn.models.specification import Specification
from jaxattn.tables.table import InputError, listing
from jaxattn.tables.trials import Trials

_DELAY_NODES = 8
# Just after a switch the density changes as the root of the time since, which would give the
# likelihood a cusp for each trial. So times are blurred over this share of their median.
_BLUR = 0.03
_FOR_PREDICTIONS = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Staged(Specification):
    """A model whose drift, on each trial, is a sum of attributes that changes at shared times.

    Its `trial_values` are the timing, the trials' "attributes", and the rest, which need a solve.
    """

    attributes: tuple[str, ...]

    title: ClassVar[str] = "Fits of choices between attributes"
    is_stepped = True
    solve_cost = 6000
    may_not_end = False
    strength_name = "sum of attributes"

    @abc.abstractmethod
    def own_parameters(self) -> list[Parameter]:
        """Return those other than the timing."""

    @staticmethod
    @abc.abstractmethod
    def solve(values: Values, resolution: int) -> tuple[stages.Solution, Tree, Array]:
        """Return the solution, what `potential` needs of it, and whether there is none."""

    @staticmethod
    @abc.abstractmethod
    def potential(shared: Tree, attributes: Array) -> stages.Potential:
        """Return how one trial weighs the paths."""

    @property
    def parameters(self) -> list[Parameter]:  # type: ignore[override]
        every = (*self.own_parameters(), *timing.PARAMETERS)
        return [each for each in every if each.name in self.settings]

    @property
    def keys(self) -> list[str]:
        return [f"attribute {name}" for name in self.attributes]

    @property
    def reads(self) -> dict[str, tuple[str, str]]:
        return {key: (n, "--attributes") for key, n in zip(self.keys, self.attributes, strict=True)}

    @property
    def kernel_name(self) -> str:
        return repr((self.kind, self.tail_in_use))

    @property
    def trial_cost(self) -> int:
        return 24

    def scales(self, trials: Trials, design: Design) -> Scales:
        found = super().scales(trials, design)
        columns, sizes = [design.data[key] for key in self.keys], np.bincount(design.group_of_trial)
        for first, second in itertools.combinations_with_replacement(range(len(columns)), 2):
            total = np.bincount(design.group_of_trial, columns[first] * columns[second])
            setattr(found, declared.moment(first, second), total / sizes)
        found.attribute_size = np.mean([declared.size(found, i) for i in range(len(columns))], 0)
        return found

    def constants(self, scales: Scales) -> dict[str, np.ndarray]:
        return super().constants(scales) | {"blur": _BLUR * scales.median}

    def timing_values(self, values: Values, data: Values) -> dict[str, Any]:
        found = super().timing_values(values, data)
        width = found.get(NON_DECISION_RANGE.name, 0)
        return found | {NON_DECISION_RANGE.name: (width**2 + data["blur"] ** 2) ** 0.5}

    def describe(self, trials: Trials, design: Design, scales: Scales) -> Iterator[str]:
        yield from super().describe(trials, design, scales)
        yield (
            f"Under the models of attributes, the non-decision time has a range of at least "
            f"{_BLUR:.0%} of the group's median response time, which smooths the likelihood."
        )

    def check(self, trials: Trials, design: Design, scales: Scales) -> None:
        super().check(trials, design, scales)
        every = np.column_stack([design.data[key] for key in self.keys])
        for key, rows in zip(trials.keys, trials.members, strict=True):
            own, where = every[rows], f" in group {listing(key)}" if key else ""
            for name, column in zip(self.attributes, own.T, strict=True):
                if not np.ptp(column) and (rows.size > len(self.settings) or not column.any()):
                    raise InputError(
                        f"--attributes: column {name!r} is constant{where}. Leave it out, or leave "
                        "that group out with --where."
                    )
            _, sizes, axes = np.linalg.svd(own / np.linalg.norm(own, axis=0), full_matrices=False)
            if sizes[-1] < 1e-6 and rows.size > len(self.settings):
                names = np.array(self.attributes)[abs(axes[-1]) > 1e-6]
                raise InputError(
                    f"--attributes: columns {listing(map(repr, names.tolist()))} duplicate each "
                    f"other{where}: one is a multiple of the rest. Leave one out."
                )

    def stacked(self, values: Values, names: Sequence[str]) -> Array:
        """Put some values on a last axis."""
        xp = jnp if any(isinstance(values[name], Array) for name in names) else np
        return xp.stack(xp.broadcast_arrays(*(values[name] for name in names)), -1)

    def slopes(self, summary: Any) -> tuple[np.ndarray, float]:
        """Return a plain DDM's drift for a unit of each attribute, and its boundary, roughly."""
        decision = np.maximum(
            np.minimum(summary.rt, summary.slowest) - summary.delay, 0.05 * summary.time
        )
        height, root = 1.15 * np.sqrt(decision.mean()), np.sqrt(decision)
        matrix = self.stacked(summary.data, self.keys) * root[:, None]
        matrix *= 1 if summary.design.sign is None else summary.design.sign[:, None]
        return np.linalg.lstsq(matrix, summary.side * height / root)[0], height

    def distribution(self, values: Values, resolution: int) -> Any:
        raise NotImplementedError("its trials share a solve: see `responses`")

    def log_likelihood(
        self,
        values: Values,
        rt: Array,
        choice: Array,
        conditions: Conditions | None,
        resolution: int,
    ) -> Estimate:
        solution, shared, failed = self.solve(values, resolution)
        passage = stages.Passage(solution, _DELAY_NODES * resolution)

        def weighed(attributes: Array, sides: Any) -> stages.Trial:
            return stages.weigh(solution, self.potential(shared, attributes), sides)

        answered = ~jnp.isnan(rt) & (choice >= 0)
        trials = jax.vmap(weighed, out_axes=-1)(
            values["attributes"], 2.0 * (choice[:, None] == 1) - 1
        )
        coded = jnp.where(answered, rt, -1), choice
        found = _responses.log_density(
            passage, trials, self.overlay(values), *coded, self.has_lapses
        )
        value = jnp.where(answered, found.value, 0)
        if conditions is not None:
            each = conditions.values
            trials = jax.vmap(weighed, (0, None), -1)(each["attributes"], stages.SIDES)
            density, cusps = Partial(_both_choices, solution, trials), solution.mesh.starts[1:]
            opens, closes = conditions.windows()
            chances = windows.chances(
                density, self.overlay(each), opens, closes, resolution, [*cusps]
            )
            value += conditions.term(chances.value)
        return Estimate(spoil(value, failed), jnp.zeros_like(value))

    def responses(self, values: Values) -> Shared:
        solved = {
            n: np.asarray(v) for n, v in values.items() if n not in {"attributes", *timing.NAMES}
        }
        count = max(map(len, solved.values()))
        solved = {n: np.broadcast_to(v, (count, *v.shape[1:])) for n, v in solved.items()}
        rows = np.column_stack([each.reshape(count, -1) for each in solved.values()])
        _, firsts, solve = np.unique(rows, True, True, axis=0)
        solutions = _solve_all(type(self), {name: each[firsts] for name, each in solved.items()})
        own = jnp.unstack(jnp.asarray(values["attributes"]), axis=-1)
        overlay = self.overlay({n: jnp.asarray(values[n]) for n in timing.NAMES if n in values})
        return Shared(solutions, jnp.asarray(solve.ravel()), own, overlay, self._read, TOLERANCE)

    @classmethod
    def _read(cls, solved: Tree, attributes: tuple[Array, ...]) -> tuple[Any, Any]:
        solution, shared, failed = solved
        trial = stages.weigh(solution, cls.potential(shared, jnp.stack(attributes)))
        # A fit has checked its likelihood at the estimates, by solving more finely.
        trial = trial._replace(errors=jnp.where(failed, jnp.inf, 0 * trial.errors))
        return stages.Passage(solution, _DELAY_NODES * _FOR_PREDICTIONS), trial

    def stored(self) -> dict[str, Any]:
        return {"attributes": self.attributes}


def _both_choices(solution: stages.Solution, trials: stages.Trial, t: Array) -> Estimate:
    t = jnp.broadcast_to(t, (*t.shape[:-1], trials.series.shape[-1]))
    sides = stages.SIDES.astype(t.dtype).reshape(2, 1, 1, 1)
    return stages.Passage(solution, 0).log_density(t, jnp.asarray(sides), trials)


@eager.jit()
def _solve_all(model: type[Staged], values: Values) -> Tree:
    most = batching.at_once(batching.SOLVE, 4)
    return chunked_map(lambda own: model.solve(own, _FOR_PREDICTIONS), (values,), most)
