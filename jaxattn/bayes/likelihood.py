"""A study's likelihood, given a row of coefficients for each group.

Trials that share a group, a boundary, a start and a noise level share one solve, whatever their
drifts and non-decision times.
"""

import functools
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
from jaxattn.ddm import _observed
from jaxattn.fitting import observation
from jaxattn.fitting.observation import Observation
from jaxattn.fitting.study import Study
from jaxattn.tables.table import InputError

_NEEDING_A_SOLVE = ("start", "noise", "start_range")
_SOLVE_COST_IN_TRIALS = 1000
_MOST_SOLVES = 5000
_BLOCKS_AT_ONCE = 16


class Blocks(NamedTuple):
    """The trials, with a block on each row."""

    group: Any
    lapse_max: Any
    rt: Any  # NaN in the padding
    choice: Any
    observed: Any  # from `observation.pack`
    designs: dict[str, Any]  # padded with a real trial's, so that the parameters are valid


def _pack(cell: np.ndarray, timed_out: np.ndarray) -> np.ndarray:
    """Return each block's row numbers, with as little padding of -1 as may be."""
    sizes = np.bincount(cell)
    widths = np.unique(-(-np.unique(sizes)[:, None] // np.arange(1, 9)))
    width = min(widths, key=lambda w: (-(-sizes // w)).sum() * (_SOLVE_COST_IN_TRIALS + w))
    cells = np.split(np.lexsort((~timed_out, cell)), np.cumsum(sizes)[:-1])
    counts = -(-sizes // width)
    blocks = [
        rows[i::count] for rows, count in zip(cells, counts, strict=True) for i in range(count)
    ]
    return np.array([np.r_[rows, np.full(width - rows.size, -1)] for rows in blocks])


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
        self._rows = rows = _pack(cell, trials.timed_out)
        filled, group = np.where(rows < 0, rows[:, :1], rows), trials.group_of_trial[rows[:, 0]]
        designs = {
            name: matrix[rows[:, 0] if name in self._per_block else filled]
            for name, matrix in matrices.items()
        }
        rt = np.where(rows < 0, np.nan, trials.rt[rows])
        choice = np.where(rows < 0, 0, trials.choice[rows])
        observed, conditions = observation.pack(study.design, rows, trials.timed_out)
        self._observation = Observation.of(study, self.family, conditions)
        blocks = Blocks(group, study.lapse_max[group], rt, choice, observed, designs)
        self.blocks = jax.device_put(blocks)
        # Jitted, so that the sampler reuses the trace that the search made.
        self.totals = jax.jit(self._totals)

    def _values(self, row: Array, block: Blocks) -> dict[str, Any]:
        """Return every parameter's value in a block."""
        values: dict[str, Any] = {"lapse_max": block.lapse_max}
        values["lapse_tail"] = self.study.options.lapse_tail * self.study.has_lapses
        for name, term in self.study.terms.items():
            if term.fixed is not None:
                signs = block.designs[name][..., 0] if name in block.designs else 1
                values[name] = term.fixed * signs
        for parameter in self.parameters:
            own, design = row[parameter.place], block.designs.get(parameter.name)
            linear = own[0] if design is None else (design * own).sum(-1)
            values[parameter.name] = LINKS[parameter.link](linear)
        if "non_decision_range" in values:
            # A wall there would make the sampler diverge.
            widest = 2 * values["non_decision"]
            values["non_decision_range"] = jnp.minimum(values["non_decision_range"], widest)
        return values

    def _model(self, values: dict[str, Any], resolution: int) -> ddm.DDM:
        boundary = self.family.boundary(*(values[name] for name in self.family.names))
        rest = {name: value for name, value in values.items() if name not in self.family.names}
        return ddm.DDM(boundary=boundary, resolution=resolution, **rest)

    def _log_densities(self, row: Array, block: Blocks, resolution: int) -> Array:
        values, observed = self._values(row, block), self._observation
        model = self._model(values, resolution)
        if observed is None:
            return jnp.where(
                jnp.isnan(block.rt), 0, _observed.log_prob(model, block.rt, block.choice)
            )
        conditions = observed.conditions(
            lambda picked: self._model(values | picked, resolution),
            {name: value for name, value in values.items() if np.ndim(value)},
            block.observed,
            self.study.trials.deadline or np.inf,
        )
        trials = block.rt, block.choice, observed.recording, conditions
        return jnp.where(jnp.isnan(block.rt), 0, _observed.log_likelihood(model, *trials).value)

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
        return self._each_block(
            functools.partial(self._log_densities, resolution=resolution), rows, blocks
        )

    def simulate(self, rows: Array, blocks: Blocks, seed: Array) -> Array:
        """Draw a time and a choice for each slot."""

        def draw(row: Array, block: Blocks, number: Array) -> Array:
            model = self._model(self._values(row, block), self.resolution)
            responses = Responses(model, self.study.trials.deadline)
            key = jax.random.fold_in(jax.random.key(seed), number)
            return responses.expand(self._rows.shape[1:]).sample(key)

        return self._each_block(draw, rows, blocks, jnp.arange(len(blocks.group)))

    def by_trial(self, by_slot: Array) -> np.ndarray:
        """Put the slots' values in the order of the trials."""
        real = self._rows >= 0
        return np.asarray(by_slot)[real][np.argsort(self._rows[real])]
