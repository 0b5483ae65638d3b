"""Trials and options, with each group's rough figures and natural scales."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxattn.fitting.design import Design
from jaxattn.fitting.family import Units
from jaxattn.fitting.options import Options
from jaxattn.fitting.terms import Term
from jaxattn.tables.table import InputError
from jaxattn.tables.trials import Trials


class Summary(NamedTuple):
    """Rough figures for each group, which set the scales and the starts."""

    fastest: np.ndarray  # the quickest response that is not taken for a lapse
    median: np.ndarray
    slowest: np.ndarray  # likewise
    spread: np.ndarray
    last: np.ndarray
    plateau: np.ndarray  # the end of the usual times, which no one slow trial moves
    unseen: np.ndarray  # the median non-decision time, if it is not fitted


def lapse_plateau(rt: np.ndarray) -> float:
    """Return the end of the default lapses' plateau: twice the 90th percentile of these times."""
    return 2 * float(np.quantile(rt, 0.9, method="lower"))


class Study:
    """What is to be fitted, and to what."""

    def __init__(self, trials: Trials, options: Options, design: Design) -> None:
        self.trials, self.options, self.design = trials, options, design
        self.has_lapses = self.terms["lapse"].fixed != 0
        # Each group's number in the user's table, and the set with which it shares parameters.
        self.numbers, self.pools = np.arange(self.sizes.size), np.zeros(self.sizes.size, int)
        self.summary = Summary(*np.transpose([self._summarise(rows) for rows in self.members]))
        self.lapse_max = self.summary.plateau
        if options.lapse_max is not None:
            self.lapse_max = np.full(self.sizes.size, options.lapse_max)
        self.noise_unit, self.units = self._units()

    @property
    def terms(self) -> dict[str, Term]:
        return self.design.terms

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.trials.group_of_trial)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The rows of each group."""
        order = np.argsort(self.trials.group_of_trial, kind="stable")
        return np.split(order, np.cumsum(self.sizes)[:-1])

    @property
    def responded(self) -> np.ndarray:
        return np.bincount(self.trials.group_of_trial, ~self.trials.timed_out)

    @cached_property
    def solves_each(self) -> bool:
        """Whether every trial needs a solve or a simulation of its own."""
        own = self.options.drift
        varies = self.design.gaze is not None or "leak" in self.terms
        return self.options.by_paths or varies or not (own is None or own.is_steady)

    @property
    def has_rough_delay(self) -> bool:
        """Whether a non-decision time is fitted under fixations, where the likelihood has cusps."""
        return self.design.gaze is not None and self.terms["non_decision"].size > 0

    def fixed(self, name: str) -> float | None:
        """Return an optional term's value if it is fixed, which is 0 if it is left out."""
        return self.terms[name].fixed if name in self.terms else 0

    def known_delays(self, rows: np.ndarray | slice) -> np.ndarray | None:
        """Return these trials' non-decision times, unless they are fitted."""
        term = self.terms["non_decision"]
        if term.fixed is None:
            return None
        ones = np.ones(self.trials.rt[rows].size)
        return term.fixed * (ones if term.matrix is None else term.matrix[rows, 0])

    def _summarise(self, rows: np.ndarray) -> tuple[float, ...]:
        if not self.trials.timed_out[rows].all():
            rows = rows[~self.trials.timed_out[rows]]
        trim = 0.03 if self.has_lapses else 0
        rt = self.trials.rt[rows]
        fastest, low, median, high, last = np.quantile(rt, [trim, 0.25, 0.5, 0.75, 1])
        # Interpolating would give one very slow trial a weight.
        slowest = np.quantile(rt, 1 - trim / 3, method="lower")
        delays = self.known_delays(rows)
        unseen = np.nan if delays is None else np.median(delays)
        return fastest, median, slowest, high - low, last, lapse_plateau(rt), unseen

    def check_possible(self) -> None:
        """Refuse responses that no estimates could explain."""
        delays, rt, table = self.known_delays(slice(None)), self.trials.rt, self.trials.table
        if delays is None or (width := self.fixed("non_decision_range")) is None:
            return
        delays = delays - width / 2
        if (rt <= delays).mean() > 0.5:
            raise InputError(
                f"--non-decision {delays[0]:g} is longer than most responses. Give it in seconds."
            )
        latest = np.inf if self.options.lapse_tail else self.lapse_max[self.trials.group_of_trial]
        lapse_explains = self.has_lapses & (rt <= latest)
        if (early := (rt <= delays) & ~lapse_explains).any():
            raise InputError(
                f"{table.place(early)}: a response at {rt[early][0]:g} s is not after the "
                f"non-decision time of {delays[early][0]:g} s. Allow for it with --lapse, or leave "
                "it out with --rt-min."
            )

    @property
    def very_slow(self) -> np.ndarray:
        """Mark the responses that took over ten times their group's 90th percentile."""
        trials = self.trials
        return ~trials.timed_out & (trials.rt > 5 * self.summary.plateau[trials.group_of_trial])

    def lapse_times(self, groups: np.ndarray) -> dict[str, np.ndarray]:
        """Return what sets the time of a lapse, for `ddm.DDM`."""
        latest, tail = self.lapse_max[groups], self.options.lapse_tail * self.has_lapses
        return {"lapse_max": latest} | ({"lapse_tail": np.full(latest.shape, tail)} if tail else {})

    def delay(self, share: float) -> np.ndarray:
        """Guess each group's non-decision time, as this share of its fastest responses."""
        if self.terms["non_decision"].fixed is not None:
            return self.summary.unseen
        return share * self.summary.fastest + (self.fixed("non_decision_range") or 0) / 2

    def _noise(self, time: np.ndarray) -> np.ndarray:
        if noise := self.terms["noise"].fixed:
            return np.full(self.sizes.size, noise)
        if height := self.fixed("height") or self.fixed("g"):
            is_inverse = not self.fixed("height") and "hyperbolic" in self.options.direct
            return (1 / height if is_inverse else height) / np.sqrt(time)
        if not (drift := self.fixed("drift")):
            return np.ones(self.sizes.size)
        # With the drift fixed, the share of upper choices shows the size of the noise.
        side = self.trials.side * (1 if self.trials.sign is None else self.trials.sign)
        lean = np.bincount(self.trials.group_of_trial, side) / self.sizes
        return abs(drift) * np.sqrt(time) / np.arctanh(np.clip(np.abs(lean), 0.1, 0.95))

    def _units(self) -> tuple[np.ndarray, Units]:
        delay = self.delay(0.6)
        time = np.maximum(self.summary.median - delay, 0.05 * self.summary.median)
        noise, span = self._noise(time), np.maximum((self.summary.slowest - delay) / time, 2)
        return noise, Units(time, noise * np.sqrt(time), span)

    def units_of(self, groups: np.ndarray) -> Units:
        """Return the units of some groups."""
        return Units(*(unit[groups] for unit in self.units))

    def regrouped(
        self, members: list[np.ndarray], parents: np.ndarray, pools: np.ndarray
    ) -> "Study":
        """Return a study of new groups, each drawn from one of these and keeping its scales."""
        rows, trials = np.concatenate(members), self.trials
        group_of_trial = np.repeat(np.arange(len(members)), [len(own) for own in members])
        new = copy.copy(self)
        del new.sizes, new.members
        new.trials = replace(
            trials,
            rt=trials.rt[rows],
            choice=trials.choice[rows],
            groups=trials.groups.iloc[parents],
            group_of_trial=group_of_trial,
            sign=None if trials.sign is None else trials.sign[rows],
        )
        new.design, new.pools = self.design.on(rows, group_of_trial), pools
        new.numbers, new.lapse_max = self.numbers[parents], self.lapse_max[parents]
        new.summary = Summary(*(figure[parents] for figure in self.summary))
        new.noise_unit, new.units = self.noise_unit[parents], self.units_of(parents)
        return new
