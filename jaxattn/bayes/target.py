"""The likelihood in a hierarchical fit's variables, which are a row of effects for each group."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxattn._numerics.arrays import namespace
from jaxattn.bayes import effects
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.likelihood import Likelihood, Packed, by_parameter
from jaxattn.models.design import Regression
from jaxattn.tables.table import InputError

Rows = Float[Any, "group effect"]
_MOST_SOLVES = 5000


def _first_coefficients(study: Study, group: int) -> dict[str, float]:
    """Return the model's first starting point, with the formulas on their links' scales."""
    summary = study.summary(group)
    found: dict[str, float] = {}
    guess = next(study.model.starts(summary, 1))
    for parameter in study.model.parameters:
        name, (_, labels, matrix) = parameter.name, summary.design.terms[parameter.name]
        target, matrix = guess[name], np.ones((1, 1)) if matrix is None else matrix
        if isinstance(target, Regression):
            signed = summary.design.signed(name) if parameter.signed else None
            target = matrix @ target.solve(matrix if signed is None else signed)
        if link := (study.links or {}).get(name):
            target = link.to_link(
                effects.inside(link, target, 0.05 * parameter.natural_size(summary))
            )
            target = np.linalg.lstsq(matrix, np.broadcast_to(target, len(matrix)))[0]
        found |= zip(labels, np.resize(target, len(labels)), strict=True)
    return found


class Target:
    """A study's log-likelihood as a function of each group's effects.

    Its functions take the trials as the argument `packed`, so that they are not compiled in. With
    `like`, it keeps that target's priors and held coefficients, as a fold of cross-validation must.
    """

    def __init__(
        self, study: Study, priors: Mapping[str, Any], resolution: int, like: "Target | None" = None
    ) -> None:
        if (
            solves := study.design.distinct(study.model.per_solve)[0].size
        ) > _MOST_SOLVES and not study.model.marches:
            raise InputError(
                f"Each step of this fit would need {solves:,} solves, one for each group and value "
                f"of what shapes a solve. The limit is {_MOST_SOLVES:,}: round their covariates, "
                "or fit fewer groups."
            )
        self.study, self.likelihood = study, Likelihood(study, resolution)
        self.packed = jax.device_put(self.likelihood.packed)
        self._first = [_first_coefficients(study, group) for group in range(study.sizes.size)]
        self.held: dict[str, float] = like.held if like else self._held()
        self.effects: list[effects.Effect] = (
            like.effects if like else effects.effects(study, self.held, priors)
        )
        # Jitted, so that the sampler reuses the trace that the search made.
        self.totals = jax.jit(self._totals)

    def _held(self) -> dict[str, float]:
        study, held = self.study, self.study.model.held(self.study.terms)
        # A coefficient that is held only to set a unit takes the sign that the trials suggest.
        for label in set(held).intersection(study.coefficients):
            held[label] = float(
                np.copysign(held[label], np.median([each[label] for each in self._first]))
            )
        return held | {n: v for n, v in study.pinned.items() if n in study.coefficients}

    def first_rows(self) -> Rows:
        """Return where the search for the groups' modes starts."""
        parts = []
        for effect in self.effects:
            values = np.array([[each[label] for label in effect.labels] for each in self._first])
            usual = effect.link.from_link(effect.centre)
            margin = np.minimum(usual - effect.link.lower, effect.link.upper - usual)
            own = effect.link.to_link(effects.inside(effect.link, values, margin / 4))
            parts.append(own if effect.mixing is None else own @ effect.mixing.T)
        return np.hstack(parts)

    def coefficients(self, rows: Any) -> dict[str, Any]:
        """Return every coefficient by its label, for rows on any leading axes."""
        xp = namespace(rows)
        found = {label: xp.full(rows.shape[:-1], value) for label, value in self.held.items()}
        return found | {
            n: v for effect in self.effects for n, v in effect.coefficients(rows, xp).items()
        }

    def reported(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the coefficients, with each plain range capped as the likelihood caps it."""
        found = self.coefficients(rows)
        for each in self.study.model.parameters:
            if each.range_of and {each.name, each.range_of.centre} <= set(found):
                found[each.name] = np.minimum(found[each.name], 2 * found[each.range_of.centre])
        return found

    def _totals(self, rows: Rows, packed: Packed) -> tuple[Float[Array, " group"], Rows]:
        """Return each group's log-likelihood, and its gradient."""

        def total(row: Array, block: Array) -> Array:
            coefficients = by_parameter(self.study, self.coefficients(row[None]), jnp)
            return (
                packed.record["count"][block]
                * self.likelihood.of_block(coefficients, packed, block)
            ).sum()

        found = self.likelihood.each_block(
            lambda block: jax.value_and_grad(total)(rows[packed.group[block]], block)
        )
        value, gradient = (jax.ops.segment_sum(part, packed.group, len(rows)) for part in found)
        return value, gradient
