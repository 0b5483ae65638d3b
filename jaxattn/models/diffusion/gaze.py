"""Fixations in a fit (Krajbich, Armel and Rangel 2010, doi:10.1038/nn.2635)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn import ddm
from jaxattn.models.design import Design, Term
from jaxattn.models.protocol import Values
from jaxattn.models.settings import as_names
from jaxattn.tables import fixations
from jaxattn.tables.table import InputError
from jaxattn.tables.trials import Trials

VALUES = ("upper_value", "lower_value")


class Fixations:
    """The user's table of fixations, which is read once for all the boundaries."""

    def __init__(self, asked: Mapping[str, Any]) -> None:
        self._asked, self.trial_columns = asked, as_names(asked["trial"])
        self._found: tuple[np.ndarray, np.ndarray, tuple[str, ...]] | None = None

    def _read(self, trials: Trials) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
        asked, self._asked = self._asked, {}
        read = fixations.read(
            asked["fixations"],
            trial=self.trial_columns,
            unit=asked["rt_unit"],
            upper=asked.get("look_upper"),
            lower=asked.get("look_lower"),
            neither=asked.get("look_neither", ()),
            order=asked.get("fixation_order"),
            choices=(trials.upper, trials.lower),
            **{name: asked[name] for name in ("look", "duration", "encoding", "decimal")},
        )
        looks, durations = read.of(trials.table)
        return looks.astype(float), durations.astype(float), tuple(read.notes)

    def added(self, trials: Trials, design: Design) -> tuple[Design, tuple[str, ...]]:
        """Add each trial's fixations and, if it has none yet, the non-decision time they imply."""
        looks, durations, notes = self._found = self._found or self._read(trials)
        looked, rt, terms = durations.sum(1), trials.rt, dict(design.terms)
        if not 0.2 < np.median(looked / rt) < 2:
            raise InputError(
                f"A trial's fixations typically add up to {np.median(looked / rt):.3g} times its "
                "response time. Give --duration in the unit of --rt, and check --trial."
            )
        if "non_decision" not in terms:
            # The last fixation is often timed to its end, a moment after the response.
            if (outlast := looked > rt + 1).any():
                raise InputError(
                    f"{trials.table.place(outlast)}: the fixations last {looked[outlast][0]:g} s, "
                    f"but the response came at {rt[outlast][0]:g} s. Mend them, or give "
                    "--non-decision."
                )
            terms["non_decision"] = Term.observed(np.maximum(rt - looked, 0))
        data = design.data | {"looks": looks, "durations": durations}
        return replace(design, terms=terms, data=data), notes


def drift(values: Values) -> ddm.Piecewise:
    """Return the drift during each fixation."""
    looks, durations = values["looks"], values["durations"]
    steady, bonus = (jnp.asarray(values.get(name, 0.0))[..., None] for name in ("drift", "gaze"))
    if "discount" not in values:
        switches = ddm.attentional(1.0, 1.0, 1.0, 0.0, looks, durations).switches
        return ddm.Piecewise(steady + bonus * looks, switches)
    upper, lower = (values[name] for name in VALUES)
    weighted = ddm.attentional(values["drift"], values["discount"], upper, lower, looks, durations)
    return ddm.Piecewise(weighted.drifts + bonus * looks, weighted.switches)


def describe(design: Design, is_observed: bool, columns: tuple[str, ...]) -> Iterator[str]:
    yield (
        f"Fixations: {(design.data['durations'] > 0).sum():,}. The decision starts with a trial's "
        "first, and its last runs on until the decision."
    )
    if is_observed:
        yield "Each trial's non-decision time is its response time less its fixations."
    if columns:
        yield (
            f"The drift multiplies {columns[0]} - {columns[1]}, where the value that is not being "
            "looked at is multiplied by the discount."
        )
