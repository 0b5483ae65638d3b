"""What `jaxattn boundary` says and writes."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.scipy.special import ndtr

from jaxattn import stopping
from jaxattn.ddm.accuracy import trend
from jaxattn.tables import writing
from jaxattn.tables.table import InputError

OUTPUT_FILES = ("boundary.png", "boundary.txt", "boundary.csv")
_ROWS = 201


class Report(NamedTuple):
    lines: list[str]
    table: pd.DataFrame

    def files(self) -> dict[str, bytes]:
        from jaxattn.plot import stopping as plots
        from jaxattn.plot.common import png_bytes

        words = "\n".join([*self.lines, ""]).encode()
        contents = png_bytes(plots.figure(self.table)), words, writing.csv_bytes(self.table)
        return dict(zip(OUTPUT_FILES, contents, strict=True))


def _report(lines: list[str], columns: dict[str, Any], value: Array, regret: Array) -> Report:
    table = pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})
    if not np.isfinite([*table.to_numpy().ravel(), value, regret]).all():
        raise InputError(
            "This boundary cannot be found accurately: --cost, --noise and the spread of values "
            "are too far apart in size. Check their units."
        )
    return Report(
        [
            *lines,
            f"Accuracy given the time of the decision is {trend(table['accuracy'])}.",
            f"Expected payoff: {value:.6g} above the average of the prior means, net of time.",
            f"Expected regret: {regret:.6g} below choosing the better option at once.",
        ],
        table,
    )


def certain(cost: Any, difference: Any, noise: Any, until: float | None) -> Report:
    """Report on Wald's problem."""
    rule = stopping.CertainDifference(cost, difference, noise)
    height, edge = float(rule(0.0)), np.tanh(float(rule.log_odds) / 2)
    mean_time = height * edge / difference
    t = np.linspace(0, until or 4 * mean_time, _ROWS)
    lines = [
        f"The better option leads by {difference:g}; cost {cost:g}, noise {noise:g}.",
        f"Stop when the signals differ by {height:.6g}, whatever the time.",
        f"The choice is right with probability {(1 + edge) / 2:.6g}, "
        f"and takes {mean_time:.6g} on average.",
    ]
    levels = {
        "signal_boundary": height,
        "belief_boundary": difference * edge,
        "accuracy": (1 + edge) / 2,
    }
    columns = {"t": t} | {name: np.full(t.size, level) for name, level in levels.items()}
    return _report(lines, columns, rule.value(), rule.regret())


class Uncertain(NamedTuple):
    """The uncertain-difference problem, as the options give it."""

    cost: Any
    prior_sd: Any
    noise: Any
    lead: float
    cost_growth: float
    deadline: float | None

    def _cost_at(self, t: Array) -> Array:
        return self.cost + self.cost_growth * t

    def report(self, until: float | None) -> Report:
        plain = stopping.UncertainDifference(self.cost, self.prior_sd, self.noise)
        rule: Any = plain
        if self.cost_growth or self.deadline:
            cost = jax.tree_util.Partial(Uncertain._cost_at, self)
            rule = stopping.solve(cost, plain.variance, self.deadline or np.inf)
        prior_time = float(plain.prior_time)

        # By default, until about one trial in a thousand is still undecided.
        survey = np.r_[0, np.geomspace(1e-12, 1e6, 2000) * prior_time]
        heights = np.asarray(rule.belief(survey)) * (prior_time + survey)
        ticks = 2 * self.noise**2 * np.diff(survey) / np.fmax(heights[1:], 1e-150) ** 2
        end = until or survey[1 + min(np.searchsorted(np.cumsum(ticks), 6), ticks.size - 1)]
        if self.deadline and self.deadline < (until or 1.5 * end):
            end = self.deadline
        t = np.linspace(0, end, _ROWS)

        belief, spread = np.asarray(rule.belief(t)), np.sqrt(plain.variance(t))
        columns = {"t": t, "signal_boundary": belief * (prior_time + t), "belief_boundary": belief}
        columns["accuracy"] = np.asarray(ndtr(belief / spread))
        growth = f" + {self.cost_growth:g}*t" if self.cost_growth else ""
        deadline = f", deadline {self.deadline:g}" if self.deadline else ""
        lines = [
            f"Each value has prior sd {self.prior_sd:g}, and the first leads by {self.lead:g}; "
            f"cost {self.cost:g}{growth}, noise {self.noise:g}{deadline}.",
            f"Stop when the posterior means differ by k(t): {belief[0]:.6g} at first, "
            f"and {belief[-1]:.6g} at t = {t[-1]:.4g}.",
            f"On the signals, that is b(t): {heights[0]:.6g} at first, with a start of "
            f"{float(plain.start(self.lead)):.6g} and noise {self.noise * 2**0.5:.6g}.",
        ]
        if rule is plain:
            g, h = map(float, plain.hyperbolic())
            columns["hyperbola"] = 1 / (g + h * t)
            shape = (
                "falls throughout" if plain.monotone else f"rises until t = {plain.peak_time:.4g}"
            )
            lines.append(f"It {shape}, and tends to the hyperbola 1/({g:.6g} + {h:.6g}*t).")
        if abs(self.lead) >= belief[0]:
            lines.append("The lead is outside the boundary, so it is best to choose at once.")
        value = rule.value(self.lead)
        return _report(
            lines, columns, value, plain.value(self.lead) + plain.regret(self.lead) - value
        )
