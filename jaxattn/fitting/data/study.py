"""One model, and the trials that it is to be fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxattn.fitting.data.options import Options
from jaxattn.models.design import Design, Term
from jaxattn.models.parameters import Scales, Support
from jaxattn.models.specification import Specification
from jaxattn.tables.trials import Trials

_MOST_SUMMARISED = 20_000


class Origin(NamedTuple):
    """Where some resampled or chosen groups come from."""

    study: "Study"
    numbers: Int[np.ndarray, " group"]  # each one's parent in that study
    pools: Int[np.ndarray, " group"]  # each one's set of groups that share parameters


@dataclass(frozen=True, eq=False)
class Study:
    """What is to be fitted, and to what."""

    model: Specification
    trials: Trials
    options: Options
    design: Design
    # In a hierarchical fit, these formulas act through links, and a range is capped by its centre.
    links: Mapping[str, Support] | None = None
    drawn_from: Origin | None = None

    @property
    def terms(self) -> dict[str, Term]:
        return self.design.terms

    @property
    def members(self) -> list[np.ndarray]:
        """The rows of each group."""
        return self.trials.members

    @cached_property
    def sizes(self) -> Int[np.ndarray, " group"]:
        return np.bincount(self.trials.group_of_trial)

    @property
    def responded(self) -> np.ndarray:
        return np.bincount(self.trials.group_of_trial, ~self.trials.timed_out)

    @cached_property
    def origin(self) -> Origin:
        count = self.sizes.size
        return self.drawn_from or Origin(self, np.arange(count), np.zeros(count, int))

    @cached_property
    def scales(self) -> Scales:
        if self.drawn_from:
            return self.drawn_from.study.scales.of(self.drawn_from.numbers)
        return self.model.scales(self.trials, self.design)

    @cached_property
    def shown(self) -> dict[str, Support | None]:
        """The estimates in the table, and the usual values of those that have no formula."""
        return self.model.shown(self.terms)

    @property
    def pinned(self) -> dict[str, float]:
        """The coefficients whose bounds have equal ends."""
        bounds = self.options.bounds.items()
        return {label: low for label, (low, high) in bounds if low is not None and low == high}

    @cached_property
    def fitted(self) -> list[str]:
        """The estimates in the table that are not known beforehand."""
        known = {*self.model.held(self.terms), *self.model.constants(self.scales), *self.pinned}
        return [label for label in self.shown if label not in known]

    @property
    def coefficients(self) -> tuple[str, ...]:
        """What the likelihood is a function of, hidden or not."""
        held = self.model.held(self.terms)
        return tuple(
            n for term in self.terms.values() for n in term.labels if term.size or n not in held
        )

    def summary(self, group: int) -> Scales:
        """Return what starting points rest on: a group's scales, and some of its trials."""
        rows, trials = self.members[group], self.trials
        rows = rows[:: 1 + rows.size // _MOST_SUMMARISED]
        found = self.scales.of(group)
        found.rt, found.choice, found.design = (
            trials.rt[rows],
            trials.choice[rows],
            self.design.on(rows),
        )
        found.data = found.design.data
        # 1 for the upper choice and -1 for the lower, which in a go/no-go task is no response.
        found.side = np.where(
            found.choice < 0, -1.0 * self.options.go_no_go, 2.0 * found.choice - 1
        )
        return found

    def regrouped(
        self, members: Sequence[np.ndarray], parents: np.ndarray, pools: np.ndarray
    ) -> "Study":
        """Return a study of new groups, each drawn from one of these and keeping its scales."""
        rows, old = np.concatenate(members), self.trials
        group_of_trial = np.repeat(np.arange(len(members)), [len(own) for own in members])
        design = self.design.on(rows, group_of_trial)
        trials = replace(
            old,
            rt=old.rt[rows],
            choice=old.choice[rows],
            groups=old.groups.iloc[parents],
            group_of_trial=group_of_trial,
            sign=design.sign,
        )
        origin = Origin(self.origin.study, self.origin.numbers[parents], pools)
        return replace(self, trials=trials, design=design, drawn_from=origin)
