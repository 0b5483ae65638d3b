"""The simulator's loop."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import highest, take
from jaxattn._numerics.checks import spoil
from jaxattn._numerics.estimate import Estimate
from jaxattn.learning import _draws
from jaxattn.learning._replications import replicate
from jaxattn.learning.beliefs import Belief, Beta, Running
from jaxattn.learning.policies import Policy, winners
from jaxattn.learning.problem import Problem

MEASURES = (
    "value",
    "opportunity_cost",
    "correct_selection",
    "indifference_success",
    "squared_error",
    "information",
    "reward",
    "regret",
)


class _World(NamedTuple):
    """What one replication deals to every policy alike."""

    truth: Array
    noise_words: Array
    policy_words: Array


class _Run(NamedTuple):
    belief: Belief
    measured: Running
    information: Array
    reward: Array
    regret: Array
    tie_word: Array


def ready(problem: Problem) -> Problem:
    def is_belief(node: object) -> bool:
        return isinstance(node, Belief)

    return jax.tree.map(
        lambda node: node.for_simulating() if is_belief(node) else node, problem, is_leaf=is_belief
    )


def _begin(problem: Problem, key: Array) -> tuple[_World, _Run]:
    words = jax.random.bits(key, (4, 2), jnp.uint32)
    source = problem.prior if problem.truth is None else problem.truth
    truth = source.sample(_draws.as_key(words[0])) if isinstance(source, Belief) else source
    zero, measured = jnp.zeros((), truth.dtype), Running(jnp.zeros_like(truth), 0, 0)
    return _World(truth, *words[1:3]), _Run(problem.prior, measured, zero, zero, zero, words[3, 0])


def _step(problem: Problem, policy: Policy, step: Array, world: _World, run: _Run) -> _Run:
    truth, noise, dtype = world.truth, problem.noise_variance, world.truth.dtype
    key = _draws.as_key(_draws.stream(world.policy_words, step))
    marked = winners(policy, key, problem.state(run.belief, run.measured, step))
    x = _draws.one_of(marked, run.tie_word)

    def own(array: Array) -> Array:
        return take(array, x)

    place = x * problem.budget + own(run.measured.count).astype(jnp.int32)
    word, tie_word = _draws.stream(world.noise_words, place)
    variance, information = jnp.zeros((), dtype) if noise is None else own(noise), run.information
    if noise is None:
        value = (_draws.uniform(word, dtype) < own(truth)).astype(dtype)
    else:
        value = own(truth) + jnp.sqrt(variance) * _draws.normal(word, dtype)
    if run.belief.is_normal:
        doubt = own(run.belief.variance)
        information += jnp.where(doubt > 0, jnp.log1p(doubt / variance) / 2, 0)
    weight = spoil(problem.discount ** step.astype(dtype), ~own(marked))
    return _Run(
        run.belief.after(x, value, variance),
        run.measured.after(x, value, variance),
        information,
        run.reward + weight * own(truth),
        run.regret + weight * (truth.max() - own(truth)),
        tie_word,
    )


def _measures(problem: Problem, truth: Array, run: _Run) -> Array:
    belief, information = run.belief, run.information
    means = belief.mean
    if isinstance(belief, Running):
        means, information = jnp.where(belief.count > 0, means, -jnp.inf), information * jnp.nan
    elif isinstance(belief, Beta):
        information = problem.prior.entropy() - belief.entropy()
    loss, chosen = jnp.where(highest(truth), 0 * truth, truth.max() - truth), highest(means)
    outcomes = jnp.stack([truth, loss, loss == 0, loss <= problem.indifference])
    shared = (chosen * outcomes).sum(1) / chosen.sum(dtype=truth.dtype)
    rest = jnp.stack([((belief.mean - truth) ** 2).mean(), information, run.reward, run.regret])
    failed = jnp.isnan(run.regret + problem.indifference + shared[1])
    return spoil(jnp.concatenate([shared, rest]), failed)


@eqx.filter_jit
def run(
    key: Array, problem: Problem, policy: Policy, steps: Array, replications: int, stacked: bool
) -> tuple[Estimate, Array]:
    """Average the measures at each of the steps, then the counts. Keep the last measures whole."""

    def chunk(policy: Policy, keys: Array) -> Array:
        world, start = jax.vmap(functools.partial(_begin, problem))(keys)

        def step(number: Array, runs: _Run) -> _Run:
            return jax.vmap(functools.partial(_step, problem, policy, number))(world, runs)

        def stretch(runs: _Run, ends: tuple[Array, Array]) -> tuple[_Run, Array]:
            runs = lax.fori_loop(*ends, step, runs)
            return runs, jax.vmap(functools.partial(_measures, problem))(world.truth, runs).T

        runs, curves = lax.scan(stretch, start, (jnp.append(steps[:1], steps[:-1]), steps))
        counts = spoil(runs.measured.count.T, jnp.isnan(runs.regret))
        return jnp.concatenate([curves.reshape(-1, len(keys)), counts])

    def whole(policy: Policy) -> tuple[Estimate, Array]:
        entries = problem.prior.size ** problem.prior.ranks[-1]
        last = slice((len(steps) - 1) * len(MEASURES), len(steps) * len(MEASURES))
        return replicate(functools.partial(chunk, policy), key, replications, entries, last)

    if not stacked:
        return whole(policy)
    arrays, rest = eqx.partition(policy, eqx.is_array)
    return lax.map(lambda one: whole(eqx.combine(one, rest)), arrays)
