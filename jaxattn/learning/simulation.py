"""How well policies do, by simulation.

With one key, every policy meets the same true values, and the same noise on the kth measurement of
each alternative. So differences between policies are far more precise than their own figures.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.checks import spoil
from jaxattn._numerics.estimate import Estimate
from jaxattn.learning._arguments import whole
from jaxattn.learning._replications import estimate, replicate, replication_count
from jaxattn.learning.beliefs import Belief, Beta, Running
from jaxattn.learning.correlated import Correlated
from jaxattn.learning.policies import Policy, prepared, winners
from jaxattn.learning.problem import MOST_BUDGET, Problem

# The measures of a simulation, and whether more is better.
MEASURES = {
    "value": True,
    "opportunity_cost": False,
    "correct_selection": True,
    "indifference_success": True,
    "squared_error": False,
    "entropy": False,
    "information": True,
    "reward": True,
    "regret": False,
}


def _known_measure(measure: str) -> str:
    if measure not in MEASURES:
        raise ValueError(f"measure must be one of {', '.join(MEASURES)}, but is {measure!r}")
    return measure


class Results(eqx.Module):
    """A policy's record. Each measure has a `.value` and a standard `.error` at each of `steps`.

    The choice at a step is the alternative with the best mean, with ties shared evenly.

    Attributes:
        steps: The numbers of measurements at which the measures were taken.
        value: The true value of the choice.
        opportunity_cost: How far that is below the best true value.
        correct_selection: The probability that the choice is a best one.
        indifference_success: The probability that it is within `indifference` of the best.
        squared_error: Of the means, averaged over alternatives.
        entropy: The belief's, in nats: -inf if the prior is singular, and NaN with no prior.
        information: How far the entropy has fallen, which is finite for a singular prior too.
        reward: The discounted sum of the true values of what was measured.
        regret: How far that is below always measuring the best.
        counts: How often each alternative was measured in all.
        final: Each measure at the end, by name, for every replication.
    """

    steps: Array
    value: Estimate
    opportunity_cost: Estimate
    correct_selection: Estimate
    indifference_success: Estimate
    squared_error: Estimate
    entropy: Estimate
    information: Estimate
    reward: Estimate
    regret: Estimate
    counts: Estimate
    final: dict[str, Array]

    def minus(self, other: "Results", measure: str) -> Estimate:
        """Return the paired difference at the end from another run with the same key."""
        return estimate(self.final[_known_measure(measure)] - other.final[measure])


class _Run(NamedTuple):
    belief: Belief
    measured: Running
    information: Array
    reward: Array
    regret: Array


def _measures(problem: Problem, truth: Array, run: _Run) -> dict[str, Array]:
    belief, information = run.belief, run.information
    means = belief.mean
    if isinstance(belief, Running):
        means, information = jnp.where(belief.count > 0, means, -jnp.inf), information * jnp.nan
    elif isinstance(belief, Beta):
        information = problem.prior.entropy() - belief.entropy()
    chosen = (means == means.max()).astype(truth.dtype)
    chosen, loss = chosen / chosen.sum(), truth.max() - truth
    measures = {
        "value": (chosen * truth).sum(),
        "opportunity_cost": (chosen * loss).sum(),
        "correct_selection": (chosen * (loss == 0)).sum(),
        "indifference_success": (chosen * (loss <= problem.indifference)).sum(),
        "squared_error": ((belief.mean - truth) ** 2).mean(),
        "information": information,
        "reward": run.reward,
        "regret": run.regret,
    }
    failed = jnp.isnan(run.regret + problem.indifference + loss.sum())
    return {name: spoil(value, failed) for name, value in measures.items()}


def _replication(
    key: Array, problem: Problem, policy: Policy, steps: np.ndarray
) -> tuple[dict[str, Array], dict[str, Array]]:
    truth_key, noise_key, choice_key = jax.random.split(key, 3)
    source = problem.prior if problem.truth is None else problem.truth
    truth = source.sample(truth_key) if isinstance(source, Belief) else source
    noise, dtype, best = problem.noise_variance, truth.dtype, truth.max()

    def choose(step: Array, run: _Run) -> tuple[Array, Array]:
        key = jax.random.fold_in(choice_key, step)
        state = problem.state(run.belief, run.measured, step)
        so_far = jnp.cumsum(winners(policy, jax.random.fold_in(key, 1), state), dtype=jnp.int32)
        place = (jax.random.uniform(key, dtype=jnp.float32) * so_far[-1]).astype(jnp.int32)
        return (so_far <= jnp.minimum(place, so_far[-1] - 1)).sum(dtype=jnp.int32), so_far[-1] == 0

    def measure(step: Array, run: _Run) -> _Run:
        x, failed = choose(step, run)
        place = x * problem.budget + run.measured.count[x].astype(jnp.int32)
        key, information = jax.random.fold_in(noise_key, place), run.information
        variance = jnp.zeros((), dtype) if noise is None else noise[x]
        if noise is None:
            value = (jax.random.uniform(key, dtype=dtype) < truth[x]).astype(dtype)
        else:
            value = truth[x] + jnp.sqrt(variance) * jax.random.normal(key, dtype=dtype)
        if run.belief.is_normal:
            doubt = run.belief.variance[x]
            information += jnp.where(doubt > 0, jnp.log1p(doubt / variance) / 2, 0)
        weight = spoil(problem.discount ** step.astype(dtype), failed)
        return _Run(
            run.belief.after(x, value, variance),
            run.measured.after(x, value, variance),
            information,
            run.reward + weight * truth[x],
            run.regret + weight * (best - truth[x]),
        )

    def stretch(run: _Run, ends: Array) -> tuple[_Run, dict[str, Array]]:
        run = lax.fori_loop(ends[0], ends[1], measure, run)
        return run, _measures(problem, truth, run)

    zero = jnp.zeros((), dtype)
    start = _Run(problem.prior, Running(jnp.zeros_like(truth), zero, zero), zero, zero, zero)
    ends = np.stack([np.append(0, steps[:-1]), steps], 1).astype(np.int32)
    run, curves = lax.scan(stretch, start, ends)
    counts = spoil(run.measured.count, jnp.isnan(run.regret))
    return curves | {"counts": counts}, {name: curve[-1] for name, curve in curves.items()}


@eqx.filter_jit
def _simulate(
    key: Array, problem: Problem, policy: Policy, replications: int, points: int, stacked: bool
) -> Results:
    def is_correlated(node: object) -> bool:
        return isinstance(node, Correlated)

    problem = jax.tree.map(
        lambda node: node.factorised() if is_correlated(node) else node,
        problem,
        is_leaf=is_correlated,
    )
    steps = np.unique(np.linspace(0, problem.budget, points + 1).round().astype(int))
    entries = problem.prior.size ** problem.prior.ranks[-1]

    def run(policy: Policy) -> Results:
        curves, final = replicate(
            lambda key: _replication(key, problem, policy, steps), key, replications, entries
        )
        start, (fall, error) = problem.prior.entropy(), curves["information"]
        final["entropy"], curves["entropy"] = (
            start - final["information"],
            Estimate(start - fall, error),
        )
        return Results(jnp.asarray(steps), **curves, final=final)

    if not stacked:
        return run(policy)
    arrays, rest = eqx.partition(policy, eqx.is_array)
    return lax.map(lambda one: run(eqx.combine(one, rest)), arrays)


def simulate(
    key: Array, problem: Problem, policy: Policy, replications: int = 1000, *, points: int = 50
) -> Results:
    """Run a policy many times. Measures are taken at the start and after up to `points` steps."""
    sizes = (
        replication_count(replications),
        min(whole("points", points, 1, MOST_BUDGET), problem.budget),
    )
    return _simulate(key, problem, prepared(policy, problem), *sizes, stacked=False)


class Tuning(NamedTuple):
    """The outcome for each value of a parameter.

    Attributes:
        best: The value that did best. Its own figure flatters it: simulate it with a new key.
        objective: The measure at the end, for each value.
        shortfall: The paired difference from the best, which is never negative.
        results: All of `simulate`'s results, with the values on a first axis.
    """

    best: Array
    objective: Estimate
    shortfall: Estimate
    results: Results


def tune(
    key: Array,
    problem: Problem,
    policy: Callable[[Any], Policy],
    values: Iterable[Any],
    replications: int = 1000,
    *,
    measure: str | None = None,
) -> Tuning:
    """Try `policy(value)` for every value in one compiled call, with common random numbers.

    The measure is by default the regret of an online problem, and otherwise the opportunity cost.
    """
    measure = _known_measure(measure or ("regret" if problem.online else "opportunity_cost"))
    values, replications = list(values), replication_count(replications)
    if not values:
        raise ValueError("values must not be empty")

    def stack(*leaves: Any) -> Any:
        if eqx.is_array_like(leaves[0]):
            return jnp.stack([jnp.asarray(leaf) for leaf in leaves])
        if any(leaf != leaves[0] for leaf in leaves):
            raise ValueError("the policies may differ only in their numbers")
        return leaves[0]

    policies = jax.tree.map(stack, *(prepared(policy(value), problem) for value in values))
    results = _simulate(key, problem, policies, replications, 1, stacked=True)
    # The entropy may be -inf throughout, but its fall still ranks.
    ranked = "information" if measure == "entropy" else measure
    gains = results.final[ranked] * (1 if MEASURES[ranked] else -1)
    best = jnp.argmax(gains.mean(-1))
    return Tuning(
        spoil(jnp.asarray(values) * 1.0, jnp.isnan(gains).any())[best],
        Estimate(*(curve[:, -1] for curve in getattr(results, measure))),
        estimate(gains[best] - gains),
        results,
    )
