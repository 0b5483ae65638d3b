"""A study laid out for fitting: its groups, its variables, their limits and their starts.

A fit's variables are the boundary's coordinates, then each term's values on its anchors.
"""

from typing import NamedTuple

import numpy as np

from jaxattn._numerics.optimiser import Box
from jaxattn.ddm.model import SPREADS
from jaxattn.fitting import blocks, terms
from jaxattn.fitting.families import MOST_COORDINATES, Family, Units
from jaxattn.fitting.options import Options
from jaxattn.tables.table import InputError
from jaxattn.tables.trials import Trials

PER_BLOCK = ("start", "noise", "start_range")  # each value of these needs a solve of its own
_MOST_LAPSES = 0.9
# The likelihood is flat in a spread at 0, which would trap the search. It stops just short.
_LEAST_SPREAD = 1e-3
# Each start: the non-decision time as a share of the fastest responses, and the collapse.
_FIRST_STARTS = ((0.75, 0.0), (0.5, 0.5), (0.05, 0.9), (0.9, 0.2))


class _Summary(NamedTuple):
    """Rough figures for each group, which set the scales and the starts."""

    fastest: np.ndarray  # the quickest response that is not taken for a lapse
    median: np.ndarray
    slowest: np.ndarray  # likewise
    spread: np.ndarray
    last: np.ndarray


def _start_recipes(count: int) -> np.ndarray:
    """Extend the first starts with an evenly spread sequence."""
    later = np.arange(1, count + 1)[:, None] * [0.7548776662, 0.5698402910] % 1
    return np.concatenate([_FIRST_STARTS, 0.98 * later])[:count]


class Study:
    """Trials and options, in the form that the optimiser and the kernels need."""

    def __init__(self, trials: Trials, options: Options) -> None:
        self.trials, self.options = trials, options
        self.sizes = np.bincount(trials.group_of_trial)
        self.responded = np.bincount(trials.group_of_trial, ~trials.timed_out)
        order = np.argsort(trials.group_of_trial, kind="stable")
        self.members = np.split(order, np.cumsum(self.sizes)[:-1])
        self.terms = {
            name: terms.build(
                name, setting, trials.table, self.members, trials.sign if name == "drift" else None
            )
            for name, setting in options.settings.items()
        }
        ends = MOST_COORDINATES + np.cumsum([term.size for term in self.terms.values()])
        self.slices = {
            name: slice(end - term.size, end)
            for (name, term), end in zip(self.terms.items(), ends, strict=True)
        }
        designs = [self.terms[name].matrix for name in PER_BLOCK if name in self.terms]
        geometry = [matrix for matrix in designs if matrix is not None]
        self.blocks = blocks.pack(
            trials.group_of_trial, geometry, trials.timed_out, options.by_paths
        )
        times = np.where(self.blocks.rows < 0, np.nan, trials.rt[self.blocks.rows])
        self.responses = np.stack([times, trials.choice[self.blocks.rows]], axis=1)

        self.has_lapses = self.terms["lapse"].fixed != 0
        self.summary = _Summary(*np.transpose([self._summarise(rows) for rows in self.members]))
        self.lapse_max = self.summary.last
        if options.lapse_max is not None:
            self.lapse_max = np.full(self.sizes.size, float(options.lapse_max))
        self._check_possible()
        self._set_units()

    def _summarise(self, rows: np.ndarray) -> tuple[float, ...]:
        if not self.trials.timed_out[rows].all():
            rows = rows[~self.trials.timed_out[rows]]
        trim = 0.03 if self.has_lapses else 0
        fastest, low, median, high, slowest, last = np.quantile(
            self.trials.rt[rows], [trim, 0.25, 0.5, 0.75, 1 - trim / 3, 1]
        )
        return fastest, median, slowest, high - low, last

    def _fixed(self, name: str) -> float | None:
        """Return an optional term's value if it is fixed, which is 0 if it is left out."""
        return self.terms[name].fixed if name in self.terms else 0

    def _check_possible(self) -> None:
        delay, rt, table = self.terms["non_decision"].fixed, self.trials.rt, self.trials.table
        if not delay or (width := self._fixed("non_decision_range")) is None:
            return
        delay -= width / 2
        if (rt <= delay).mean() > 0.5:
            raise InputError(
                f"--non-decision {delay:g} is longer than most responses. Give it in seconds."
            )
        lapse_explains = self.has_lapses & (rt <= self.lapse_max[self.trials.group_of_trial])
        if (early := (rt <= delay) & ~lapse_explains).any():
            raise InputError(
                f"{table.place(early)}: a response at {rt[early][0]:g} s is not after the "
                f"non-decision time of {delay:g} s. Allow for it with --lapse, or leave it out "
                "with --where."
            )

    def _set_units(self) -> None:
        delay = self._delay(0.6)
        time = np.maximum(self.summary.median - delay, 0.05 * self.summary.median)
        noise = np.full(self.sizes.size, self.terms["noise"].fixed or np.nan)
        if self.terms["noise"].fixed is None:
            # With the drift fixed, the share of upper choices shows the size of the noise.
            side = self.trials.side * (1 if self.trials.sign is None else self.trials.sign)
            lean = np.bincount(self.trials.group_of_trial, side) / self.sizes
            strength = np.arctanh(np.clip(np.abs(lean), 0.1, 0.95))
            noise = abs(self.terms["drift"].fixed or 1) * np.sqrt(time) / strength
        height, span = noise * np.sqrt(time), np.maximum((self.summary.slowest - delay) / time, 2)
        self.noise_unit, self.units = noise, Units(time, height, span)
        units = {
            "drift": height / time,
            "non_decision": 0.3 * time,
            "start": 0.7 * height,
            "noise": 0.7 * noise,
            "lapse": np.full(self.sizes.size, 0.2),
            "leak": 2 / time,
            "drift_sd": 2 * height / time,
            "start_range": 2 * height,
            "non_decision_range": time,
        }
        self.scales = {name: units[name][:, None] / term.reach for name, term in self.terms.items()}
        self.bases = {
            name: term.to_coefficients * self.scales[name][:, None, :]
            for name, term in self.terms.items()
        }

    def _delay(self, share: float) -> np.ndarray:
        fixed = self.terms["non_decision"].fixed
        if fixed is not None:
            return np.full(self.sizes.size, fixed)
        return share * self.summary.fastest + (self._fixed("non_decision_range") or 0) / 2

    def units_of(self, groups: np.ndarray) -> Units:
        """Return the units of some groups."""
        return Units(*(unit[groups] for unit in self.units))

    def coefficients(self, name: str, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return a term's coefficients, with a row for each entry of `groups`."""
        return np.einsum("pij,pj->pi", self.bases[name][groups], x[:, self.slices[name]])

    def on_trials(self, name: str, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return a term's value on some trials, given a row of x for each group."""
        term = self.terms[name]
        if term.fixed is not None:
            return term.fixed * (
                np.ones(rows.size) if term.matrix is None else term.matrix[rows, 0]
            )
        own = self.coefficients(name, np.arange(len(x)), x)[self.trials.group_of_trial[rows]]
        return (
            own[:, 0]
            if term.matrix is None
            else terms.without_dust((own * term.matrix[rows]).sum(1))
        )

    def box(self, family: Family) -> Box:
        """Return each group's limits. Variables that a fit does not use are fixed at 0."""
        limits = {
            "non_decision": (0, self.summary.last[:, None]),
            "noise": (1e-4 * self.noise_unit[:, None], np.inf),
            "lapse": (0, _MOST_LAPSES),
        }
        shape = np.zeros((2, self.sizes.size, MOST_COORDINATES))
        shape[..., : len(family.limits)] = np.transpose(family.limits)[:, None]
        parts = [shape]
        for name, term in self.terms.items():
            ends = [end / self.scales[name] for end in limits.get(name, (-np.inf, np.inf))]
            if name in SPREADS:
                ends[0] = np.full_like(ends[0], _LEAST_SPREAD)
            parts.append(np.where(term.estimable, ends, 0))
        return Box(*np.concatenate(parts, axis=-1))

    def without_least_spreads(self, x: np.ndarray) -> np.ndarray:
        """Make 0 of any spread that ended on its least value."""
        x = x.copy()
        for part in (self.slices[name] for name in SPREADS if name in self.terms):
            x[:, part] *= x[:, part] > _LEAST_SPREAD
        return x

    def starts(self, family: Family) -> np.ndarray:
        """Return starting points from the data's moments: groups by starts by variables."""
        recipes = _start_recipes(self.options.starts)
        if len(family.names) == 1 and self.terms["non_decision"].fixed is not None:
            recipes = recipes[:1]
        delays = np.transpose([self._delay(share) for share in recipes[:, 0]])
        return np.array(
            [
                self._starts_for(family, group, delays[group], recipes[:, 1])
                for group in range(len(delays))
            ]
        )

    def _starts_for(
        self, family: Family, group: int, delays: np.ndarray, collapses: np.ndarray
    ) -> np.ndarray:
        rows = self.members[group]
        rows = rows[:: 1 + rows.size // 20_000]
        time, slowest = self.units.time[group], self.summary.slowest[group]
        side = self.trials.side[rows]
        weights = {
            name: np.ones((rows.size, term.size)) if term.matrix is None else term.matrix[rows]
            for name, term in self.terms.items()
        }
        weights = {
            name: matrix @ self.bases[name][group]
            for name, matrix in weights.items()
            if self.terms[name].size
        }
        start = self.terms["start"].fixed or 0
        reach = abs(start) + (self._fixed("start_range") or 0) / 2

        points = []
        for delay, collapse in zip(delays, collapses, strict=True):
            x = np.zeros(max(part.stop for part in self.slices.values()))
            decision = np.maximum(np.minimum(self.trials.rt[rows], slowest) - delay, 0.05 * time)
            height = max(1.1 * self.noise_unit[group] * np.sqrt(decision.mean()), 1.3 * reach)
            targets = {
                "non_decision": delay,
                "noise": self.noise_unit[group],
                "lapse": 0.02,
                "start": 0,
                "leak": 0,
                "drift_sd": 0.5 * height / time,
                "start_range": 0.3 * (height - reach),
                "non_decision_range": 0.5 * delay,
            }
            # Given the boundary, the likeliest drifts solve this weighted regression.
            targets["drift"] = (side * height - start) / decision
            for name, matrix in weights.items():
                root = np.sqrt(decision) if name == "drift" else np.ones(rows.size)
                x[self.slices[name]] = np.linalg.lstsq(
                    matrix * root[:, None], targets[name] * root
                )[0]
            level, span = height / self.units.height[group], self.units.span[group]
            points += [
                np.r_[guess, x[len(guess) :]] for guess in family.guesses(level, collapse, span)
            ]
        return np.array(points)
