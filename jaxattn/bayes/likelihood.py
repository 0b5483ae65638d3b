"""A study's likelihood, given a row of coefficients for each group.

Trials that share a group, a boundary, a start and a noise level share one solve, whatever their
drifts and non-decision times.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn._numerics.arrays import chunked_map
from jaxattn.bayes.distribution import Responses
from jaxattn.bayes.parameters import LINKS, Parameter
from jaxattn.fitting.study import Study
from jaxattn.tables.table import InputError

_NEEDING_A_SOLVE = ("start", "noise", "start_range")
_SOLVE_COST_IN_TRIALS = 1000
_MOST_SOLVES = 5000
_BLOCKS_AT_ONCE = 16


class _Slots(NamedTuple):
    """Trials by block. Padding repeats a real trial, so that its parameters are valid."""

    real: Any
    rt: Any
    choice: Any
    designs: dict[str, Any]


class Blocks(NamedTuple):
    """The trials, laid out with a block on each row."""

    group: Any
    lapse_max: Any
    answered: _Slots
    timed_out: _Slots


def _pack(cell: np.ndarray, timed_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's responses and time-outs as row numbers, with -1 as padding."""
    sizes = np.bincount(cell)
    widths = np.unique(-(-np.unique(sizes)[:, None] // np.arange(1, 9)))
    width = min(widths, key=lambda w: (-(-sizes // w)).sum() * (_SOLVE_COST_IN_TRIALS + w))
    cells = np.split(np.lexsort((timed_out, cell)), np.cumsum(sizes)[:-1])
    blocks = [
        rows[i :: -(-rows.size // width)] for rows in cells for i in range(-(-rows.size // width))
    ]

    def padded(parts: list[np.ndarray]) -> np.ndarray:
        most = max(part.size for part in parts)
        return np.array([np.r_[part, np.full(most - part.size, -1)] for part in parts])

    answered, late = (padded([b[timed_out[b] == kind] for b in blocks]) for kind in (False, True))
    return answered, late


class Likelihood:
    """Functions of the coefficients and `blocks`, which is an argument so as not to be compiled."""

    def __init__(self, study: Study, parameters: Sequence[Parameter], resolution: int) -> None:
        self.study, self.parameters, self.resolution = study, parameters, resolution
        (self.family,), trials = study.options.families, study.trials
        self._per_block = (*self.family.names, *_NEEDING_A_SOLVE)
        matrices = {name: t.matrix for name, t in study.terms.items() if t.matrix is not None}
        geometry = [matrix for name, matrix in matrices.items() if name in self._per_block]
        keys = np.column_stack([trials.group_of_trial, *geometry])
        cell = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        if cell.max() >= _MOST_SOLVES:
            raise InputError(
                f"Each step of this fit would need {cell.max() + 1:,} solves, one for each group "
                f"and value of the boundary, start and noise. The limit is {_MOST_SOLVES:,}: "
                "round their covariates, or fit fewer groups."
            )
        packed = _pack(cell, trials.timed_out)
        self._rows = np.hstack(packed)
        any_row = self._rows.max(1)

        def slots(rows: np.ndarray) -> _Slots:
            filled = np.where(rows < 0, any_row[:, None], rows)
            designs = {
                name: matrix[any_row if name in self._per_block else filled]
                for name, matrix in matrices.items()
            }
            rt = np.where(rows < 0, np.nan, trials.rt[filled])
            return _Slots(rows >= 0, rt, np.maximum(trials.choice[filled], 0), designs)

        group = trials.group_of_trial[any_row]
        self.blocks = jax.device_put(Blocks(group, study.lapse_max[group], *map(slots, packed)))
        # Jitted, so that the sampler reuses the trace that the search made.
        self.totals = jax.jit(self._totals)

    def _model(self, row: Array, block: Blocks, slots: _Slots, resolution: int) -> ddm.DDM:
        values: dict[str, Any] = {}
        for name, term in self.study.terms.items():
            if term.fixed is not None:
                values[name] = term.fixed * (
                    slots.designs[name][..., 0] if name in slots.designs else 1
                )
        for parameter in self.parameters:
            own, design = row[parameter.place], slots.designs.get(parameter.name)
            linear = own[0] if design is None else (design * own).sum(-1)
            values[parameter.name] = LINKS[parameter.link](linear)
        boundary = self.family.boundary(*(values.pop(name) for name in self.family.names))
        return ddm.DDM(
            boundary=boundary, lapse_max=block.lapse_max, resolution=resolution, **values
        )

    def _log_densities(self, row: Array, block: Blocks, resolution: int) -> Array:
        answered, late = block.answered, block.timed_out
        model = self._model(row, block, answered, resolution)
        values = jnp.where(answered.real, model.log_prob(answered.rt, answered.choice), 0)
        if not late.real.size:
            return values
        waiting = self._model(row, block, late, resolution).survival(self.study.trials.deadline)
        return jnp.append(values, jnp.log(jnp.where(late.real, waiting, 1)))

    def _each_block(
        self, function: Callable[..., Any], rows: Array, blocks: Blocks, *more: Array
    ) -> Any:
        return chunked_map(function, (rows[blocks.group], blocks, *more), _BLOCKS_AT_ONCE)

    def _totals(self, rows: Array, blocks: Blocks) -> tuple[Array, Array]:
        """Return each group's log-likelihood, and its gradient."""

        def total(row: Array, block: Blocks) -> Array:
            return self._log_densities(row, block, self.resolution).sum()

        value, gradient = (
            jax.ops.segment_sum(part, blocks.group, len(rows))
            for part in self._each_block(jax.value_and_grad(total), rows, blocks)
        )
        return value, gradient

    def log_densities(self, rows: Array, blocks: Blocks, resolution: int) -> Array:
        """Return the log-likelihood of each slot."""
        return self._each_block(lambda *own: self._log_densities(*own, resolution), rows, blocks)

    def simulate(self, rows: Array, blocks: Blocks, seed: Array) -> Array:
        """Draw a time and a choice for each slot."""

        def draw(row: Array, block: Blocks, number: Array) -> Array:
            designs = {
                name: design
                if name in self._per_block
                else jnp.concatenate([design, block.timed_out.designs[name]])
                for name, design in block.answered.designs.items()
            }
            model = self._model(
                row, block, block.answered._replace(designs=designs), self.resolution
            )
            responses = Responses(model, self.study.trials.deadline)
            key = jax.random.fold_in(jax.random.key(seed), number)
            return responses.expand(self._rows.shape[1:]).sample(key)

        return self._each_block(draw, rows, blocks, jnp.arange(len(blocks.group)))

    def by_trial(self, by_slot: Array) -> np.ndarray:
        """Put the slots' values in the order of the trials."""
        real = self._rows >= 0
        return np.asarray(by_slot)[real][np.argsort(self._rows[real])]
