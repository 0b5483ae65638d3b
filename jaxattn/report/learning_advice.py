"""What to measure next, in plain words, as a table and as a figure."""

import math
from collections.abc import Iterator

import equinox as eqx
import numpy as np
import pandas as pd

from jaxattn import learning
from jaxattn.learning.paying import paying_run
from jaxattn.plot import learning as plots
from jaxattn.plot.common import png_bytes
from jaxattn.tables.alternatives import Alternatives
from jaxattn.tables.table import counted, listing, printable
from jaxattn.tables.writing import csv_bytes

OUTPUT_FILES = ("next.png", "next.txt", "next.csv")
_MOST_SHOWN = 15


def upside_down(belief: learning.Belief) -> learning.Belief:
    """Return the belief about minus the values or, for chances, about 1 less them."""
    if isinstance(belief, learning.Beta):
        return belief.holding(belief.b, belief.a)
    return eqx.tree_at(lambda old: old.mean, belief, -belief.mean)


def situation(alternatives: Alternatives, minimize: bool) -> list[str]:
    """Say what was read."""
    first = (
        f"{counted(len(alternatives.names), 'alternative')} with {alternatives.description}, and "
        f"{counted(int(alternatives.counts.sum()), 'measurement')} so far. "
        f"{'Lower' if minimize else 'Higher'} is better."
    )
    return [first, *alternatives.notes]


def rounded(value: float) -> str:
    """Write a number to four digits, or to the unit if it has more."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _from_log(log: float) -> str:
    """Write a number that may be too small for a float."""
    if not -1e15 < log < -700:
        return rounded(math.exp(log)) if log > -1e15 or log == -math.inf else "nearly 0"
    return f"1e{log / math.log(10):.0f}"


def _leaders(scores: np.ndarray, scale: float) -> np.ndarray:
    return np.flatnonzero(scores >= scores.max() - 1e-12 * scale)


class Advice:
    """The knowledge gradients of some alternatives, and what follows from them."""

    def __init__(
        self,
        alternatives: Alternatives,
        minimize: bool,
        cost: float | None,
        remaining: float | None,
        discount: float,
    ) -> None:
        self.alternatives, self.minimize, self.cost = alternatives, minimize, cost
        belief, self.noise = alternatives.belief, alternatives.noise_variance
        self.means, self.spreads = np.asarray(belief.mean), np.sqrt(belief.variance)
        self.belief = upside_down(belief) if minimize else belief
        self.logs = np.asarray(learning.log_knowledge_gradient(self.belief, self.noise))
        self.online = None
        if remaining is not None:
            self.online = np.asarray(
                learning.online_knowledge_gradient(
                    self.belief, self.noise, remaining=remaining, discount=discount
                )
            )

    def _named(self, tied: np.ndarray) -> str:
        first, *rest = (self.alternatives.names[i] for i in tied)
        return f"{first} (tied with {listing(rest)})" if rest else first

    def _offline(self) -> Iterator[str]:
        best, cost = self.logs.max(), self.cost or 0
        if best > -math.inf:
            yield (
                f"Measure next: {self._named(_leaders(self.logs, max(1, -best)))}. That is "
                f"expected to improve the final choice by {_from_log(best)}."
            )
            if best > (math.log(cost) if cost else -math.inf):
                if self.cost is not None:
                    yield f"It is worth its cost of {rounded(cost)}."
                return
            yield f"It is not worth its cost of {rounded(cost)}."
        else:
            yield "No single measurement can change the choice."
        run = paying_run(self.belief, self.noise, cost)
        if run is None:
            yield (
                "Nor does it pay to measure any one of them many times, alone or along with the "
                "best now."
            )
            return
        names = [self.alternatives.names[i] for i in run.alternatives]
        pair = len(names) > 1
        price = f", for a cost of {rounded(len(names) * run.repeats * cost)}" if cost else ""
        yield (
            f"But go on: measuring {' and '.join(names)} {counted(run.repeats, 'time')}"
            f"{' each' * pair} is expected to improve the final choice by {'at least ' * pair}"
            f"{rounded(run.value)}{price}."
        )

    def words(self) -> str:
        """Say what to do."""
        best = _leaders(np.asarray(self.belief.mean), np.abs(self.means).max())
        lines = [
            *situation(self.alternatives, self.minimize),
            f"Best now: {self._named(best)}, with mean {rounded(self.means[best[0]])} and "
            f"standard deviation {rounded(self.spreads[best[0]])}.",
        ]
        if self.online is None:
            return "\n".join([*lines, *self._offline()])
        chosen = self._named(_leaders(self.online, np.abs(self.online).max()))
        return "\n".join([*lines, f"Use next: {chosen}, counting its reward and what it teaches."])

    def table(self) -> pd.DataFrame:
        """Return a row for each alternative, in the order given."""
        columns = {
            "alternative": self.alternatives.names,
            "measurements": self.alternatives.counts,
            "mean": self.means,
            "sd": self.spreads,
            "knowledge_gradient": np.exp(self.logs),
            "log_knowledge_gradient": self.logs,
        }
        if self.online is not None:
            bonus = self.online - np.asarray(self.belief.mean)
            columns["online_index"] = self.means + (-bonus if self.minimize else bonus)
        return pd.DataFrame(columns)

    def summary(self) -> tuple[str, list[str], list[list[str]]]:
        """Return a title, a header and the rows most worth measuring."""
        order = np.argsort(-(self.logs if self.online is None else self.online), kind="stable")
        online = self.online is not None
        rows = [
            [row.alternative, f"{row.measurements:,}", rounded(row.mean), rounded(row.sd)]
            + [_from_log(row.log_knowledge_gradient)]
            + ([rounded(row.online_index)] if online else [])
            for row in self.table().iloc[order[:_MOST_SHOWN]].itertuples()
        ]
        header = [printable(self.alternatives.name_column), "measured", "mean", "sd"]
        some = f" ({len(rows)} of {order.size:,}; --out has all)" * (len(rows) < order.size)
        header += ["knowledge gradient"] + ["online index"] * online
        return f"Most worth measuring first{some}", header, rows

    def files(self) -> dict[str, bytes]:
        """Return the contents of the output files, by name."""
        drawn = plots.beliefs(self.alternatives.names, self.means, self.spreads, np.exp(self.logs))
        contents = png_bytes(drawn), f"{self.words()}\n".encode(), csv_bytes(self.table())
        return dict(zip(OUTPUT_FILES, contents, strict=True))
