"""`AttributeChoice` in a fit. The prior is the spread of the attributes that were shown."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxattn._numerics import eager
from jaxattn._numerics.arrays import Tree
from jaxattn.choosing import boundary, decisions, learning
from jaxattn.ddm._forward import stages
from jaxattn.models.attributes import parameters as declared
from jaxattn.models.attributes.staged import Staged
from jaxattn.models.design import Design, Term
from jaxattn.models.parameters import Parameter, Scales, Support
from jaxattn.models.protocol import Values
from jaxattn.stopping import _canonical
from jaxattn.tables.table import counted
from jaxattn.tables.trials import Trials


def _plan(values: Values) -> learning.Plan:
    """Return the plan, with its folded weights on the attributes as they were given."""
    noise = values["noise"][..., None]
    found = learning.plan(values["covariance"] / noise[..., None] ** 2, values["weights"] * noise)
    return found._replace(folded=found.folded / noise[..., None])


@eager.jit()
def _heights(values: Values, t: Array) -> Array:
    def one(own: Values, t: Array) -> Array:
        learnt = _plan(own).learning.stretched()
        times, inside = learnt.in_each_stage(t)
        heights = boundary.solve(learnt, own["cost"], 1).in_stages(times) / learnt.volatility(times)
        return jnp.where(inside, heights, 0).sum(0)

    return jax.vmap(one)(values, t)


@dataclass(frozen=True, eq=False, kw_only=True)
class Optimal(Staged):
    """Scaling the weights and the cost together changes nothing, so one of them is held."""

    normalises: bool  # the cost is held at 1 in the search, and the weights' squares then sum to 1

    kind: ClassVar[str] = "attributes"
    formula = "optimal attention and stopping"

    @property
    def weights(self) -> list[str]:
        return declared.named("weight", self.attributes)

    @property
    def curve_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(each.name for each in self.own_parameters())

    def own_parameters(self) -> list[Parameter]:
        weights = declared.weights(self.attributes, self.fixed("cost") is not None)
        return [*weights, declared.COST, declared.NOISE, declared.PRIOR_SCALE]

    @property
    def stated(self) -> dict[str, str]:
        return super().stated | ({"cost": "cost free"} if self.normalises else {})

    def _moments(self) -> list[str]:
        pairs = itertools.product(range(len(self.attributes)), repeat=2)
        return [declared.moment(*pair) for pair in pairs]

    def constants(self, scales: Scales) -> dict[str, np.ndarray]:
        return super().constants(scales) | {n: getattr(scales, n) for n in self._moments()}

    def _solved_values(self, values: Values, data: Values) -> dict[str, Any]:
        moments = self.stacked(data, self._moments()) * values["prior_scale"][..., None] ** 2
        return {
            "weights": self.stacked(values, self.weights),
            "covariance": moments.reshape(*moments.shape[:-1], *[len(self.attributes)] * 2),
            "cost": values["cost"],
            "noise": values["noise"],
        }

    def trial_values(self, values: Values, data: Values) -> Values:
        attributes = {"attributes": self.stacked(data, self.keys)}
        return self._solved_values(values, data) | attributes | self.timing_values(values, data)

    @staticmethod
    def solve(values: Values, resolution: int) -> tuple[stages.Solution, Tree, Array]:
        plan = _plan(values)
        learnt = plan.learning.stretched()
        rule = boundary.solve(learnt, values["cost"], resolution)
        solved = decisions.solve(rule, jnp.zeros_like(values["cost"]), resolution)
        return solved.solution, (learnt, plan.folded), ~(plan.is_monotone & (rule.error < 1e-2))

    @staticmethod
    def potential(shared: Tree, attributes: Array) -> stages.Potential:
        return decisions.given_attributes(shared[0], (shared[1] * attributes).sum(-1))

    def strength(self, values: Values, data: Values) -> np.ndarray:
        weights = self.stacked(values, self.weights)
        return np.asarray((weights * self.stacked(data, self.keys)).sum(-1) / abs(weights).sum(-1))

    def curve(self, values: Values, t: np.ndarray) -> np.ndarray:
        """This is the boundary of the equivalent DDM, at unit noise."""
        flat = {name: np.broadcast_to(each[:, 0], len(t)) for name, each in values.items()}
        return np.asarray(_heights(self._solved_values(flat, flat), jnp.asarray(t)))

    def initial(self, summary: Any) -> Sequence[Values]:
        slopes, height = self.slopes(summary)
        sizes = np.array([declared.size(summary, i) for i in range(slopes.size)])
        # Whether a weak attribute ever enters, and with which sign, makes separate maxima.
        random = np.random.default_rng(summary.attempt)
        slopes += (
            summary.boldness
            * 0.4
            * abs(slopes * sizes).max()
            * random.normal(size=sizes.size)
            / sizes
        )
        noise = self.fixed("noise") or np.clip(
            1 / (abs(slopes).sum() + 1e-300), *declared.NOISE.search_limits(summary)
        )
        weights = slopes / (abs(slopes).sum() or 1) + 1e-3 * (slopes == 0)
        moments = np.reshape([getattr(summary, n) for n in self._moments()], (sizes.size, -1))
        prior = moments * (self.fixed("prior_scale") or 1) ** 2 / noise**2
        while not learning.plan(prior, weights).is_monotone and np.count_nonzero(weights) > 1:
            weights[np.where(weights == 0, np.inf, abs(weights * sizes)).argmin()] = 0
        # The cost is that at which the boundary has a plain DDM's height at a typical time.
        variance = weights @ prior @ weights * noise**2
        volatility = 1 / (1 / abs(prior @ weights * noise).max() + 0.7 * summary.time / noise)
        costs = volatility / (4 * height) * np.geomspace(1e-6, 1, 200)
        ratios = _canonical.host_log_ratio(volatility**4 / (4 * costs**2 * variance))
        cost = costs[abs(np.log(volatility / (4 * costs * height)) + ratios).argmin()]
        known = [
            (self.fixed(n), x)
            for n, x in zip([*self.weights, "cost"], [*weights, cost], strict=True)
        ]
        unit = next((abs(value / guess) for value, guess in known[::-1] if value and guess), 1)
        found = dict(zip(self.weights, unit * weights, strict=True))
        return [found | {"cost": unit * cost, "noise": noise}]

    def report(self, coefficients: Values, scales: Scales) -> dict[str, np.ndarray]:
        found = super().report(coefficients, scales)
        if self.normalises:
            # A sum of sizes would have a kink at a weight of 0, on which profiles end and are lost.
            total = np.linalg.norm(self.stacked(found, self.weights), axis=-1)
            found |= {name: found[name] / total for name in (*self.weights, "cost")}
        return found

    def shown(self, terms: Mapping[str, Term]) -> dict[str, Support | None]:
        bounded = dict.fromkeys(self.weights * self.normalises, Support(-1, 1))
        return {**super().shown(terms), **bounded}

    def held(self, terms: Mapping[str, Term]) -> dict[str, float]:
        return {n: v for n, v in super().held(terms).items() if n != "cost" or not self.normalises}

    def derived(self, estimates: Values) -> dict[str, Any]:
        if not set(self.curve_names) <= set(estimates):
            return {}
        entries = _plan(self._solved_values(estimates, estimates)).entries
        return dict(zip(declared.named("entry", self.attributes), entries.T, strict=True))

    def describe(self, trials: Trials, design: Design, scales: Scales) -> Iterator[str]:
        yield from super().describe(trials, design, scales)
        yield (
            "Optimal attention: a group's prior has the mean products of the attributes that it "
            "was shown, since choices cannot identify it. All signals have one noise, in the "
            "attributes' own units, so those should be comparable."
        )

    def stray_trials(self, trials: Trials, scales: Scales, rows: np.ndarray) -> Iterator[str]:
        yield from super().stray_trials(trials, scales, rows)
        own = scales.of(trials.group_of_trial[rows[0]])
        for first, second in itertools.permutations(range(len(self.attributes)), 2):
            if abs(getattr(own, declared.moment(first, second))) > declared.size(own, first) ** 2:
                yield (
                    f"{self.attributes[first]} and {self.attributes[second]} are so correlated "
                    "that some weights have no monotone path of attention, and so no model."
                )

    def findings(self, terms: Mapping[str, Term], table: pd.DataFrame | None) -> Iterator[str]:
        unit = (
            "the weights' squares sum to 1"
            if self.normalises
            else "the one that is held sets the unit"
        )
        yield f"Optimal attention: only the weights' ratios to the cost are identified, so {unit}."
        names = declared.named("entry", self.attributes)
        if table is None or names[0] not in table or (entries := table[names].dropna()).empty:
            return
        for attribute, name in zip(self.attributes, names, strict=True):
            later = entries[name][entries[name] > 0]
            when = f", and otherwise after a median of {later.median():.3g} s" if len(later) else ""
            first = f"{len(entries) - len(later)} of {counted(len(entries), 'fit')}"
            yield f"{attribute} gets attention first in {first}{when} (column {name})."
        yield "The weight of an attribute that enters after nearly all decisions is not identified."

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"normalises": self.normalises}
