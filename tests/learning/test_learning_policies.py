"""Policies, the simulator, Bellman's optimum, the secretary problem and learning shortest paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from oracles import learning_oracles as oracles
from oracles.learning_oracles import REFERENCE
from scipy import special, stats

from jaxattn import learning
from jaxattn.learning import Beta, Correlated, Independent, Problem, Running, simulate
from jaxattn.learning._draws import one_of
from jaxattn.learning.policies import winners

KEY = jax.random.key(0)
A, B = (1.0, 2.0, 1.5), (1.0, 3.0, 1.0)


def assert_near(estimate, wanted, at=-1):
    value, error = (np.ravel(part)[at] for part in estimate)
    assert 0 < error < 0.02 * max(abs(wanted), 1)
    assert abs(value - wanted) < 4 * error


class Scaled(learning.Policy):
    """A user's policy, with a plain number as its parameter."""

    z: float

    def scores(self, key, state):
        return state.belief.mean + self.z * jnp.sqrt(state.belief.variance)


@pytest.mark.parametrize(
    ("policy", "chances"),
    [
        (learning.Exploration(), [1 / 3] * 3),
        (learning.Exploitation(), [1, 0, 0]),
        (learning.Mixed(0.3), [0.8, 0.1, 0.1]),
        (learning.EpsilonGreedy(6), [0.6, 0.2, 0.2]),
        (learning.Boltzmann(0.5), special.softmax([2, 0, -2])),
        (learning.IntervalEstimation(0.4), [1, 0, 0]),
        (learning.IntervalEstimation(0.6), [0, 1, 0]),
        (learning.UCB1(0.1), [1, 0, 0]),
        (learning.UCB1(), [0, 0, 1]),
        (learning.Thompson(), [stats.norm.cdf(0.5), stats.norm.sf(0.5), 0]),
        (learning.KnowledgeGradient(), [0, 1, 0]),
        (learning.Gittins(0.1), [1, 0, 0]),
        (learning.Gittins(0.9), [0, 1, 0]),
        (learning.FixedAllocation([8, 1, 1]), [1, 0, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_policy_chooses_as_defined(policy, chances):
    belief = Independent([1, 0, -1], [0, 4, 0])
    state = Problem(belief, 20, 1).state(belief, Running([5, 3, 1], [1, 0, 0], 0), 9)
    marks = np.array(
        jax.jit(jax.vmap(lambda key: winners(policy, key, state)))(jax.random.split(KEY, 4000))
    )
    assert_allclose((marks / marks.sum(1, keepdims=True)).mean(0), chances, atol=0.025)


@pytest.mark.parametrize(
    "kind",
    [Independent, pytest.param(lambda m, v: Correlated(m, v * np.eye(2)), marks=pytest.mark.slow)],
)
def test_every_measure_against_closed_forms(kind):
    """Two N(0, 1) alternatives, each measured three times with unit noise."""
    problem = Problem(kind([0, 0], 1), 6, 1, indifference=0.5, discount=0.9)
    found = simulate(KEY, problem, learning.FixedAllocation(), 20_001, points=3)
    assert_array_equal(found.steps, [0, 2, 4, 6])
    assert_array_equal(found.counts.value, 3)
    assert_near(found.value, np.sqrt(0.75 / np.pi))
    assert_near(found.opportunity_cost, (1 - np.sqrt(0.75)) / np.sqrt(np.pi))
    assert_near(found.correct_selection, 1 - np.arccos(np.sqrt(0.75)) / np.pi)
    wrong = stats.multivariate_normal(cov=[[2, -1.5], [-1.5, 1.5]]).cdf([-0.5, 0])
    assert_near(found.indifference_success, 1 - 2 * wrong)
    assert_near(found.squared_error, 0.25)
    assert_near(found.regret, (1 - 0.9**6) / 0.1 / np.sqrt(np.pi))
    assert found.correct_selection.value[0] == 0.5
    assert_allclose(found.entropy.value, np.log(2 * np.pi * np.e / np.arange(1, 5)))
    final = found.final["value"]
    assert_allclose([part[-1] for part in found.value], [final.mean(), stats.sem(final)])


@pytest.mark.slow
def test_one_knowledge_gradient_step_gains_the_knowledge_gradient():
    place = np.arange(4.0)
    belief = Correlated([0, 0.2, 0.1, 0], np.exp(-((place[:, None] - place) ** 2) / 8))
    gains = oracles.knowledge_gradient(
        np.array(belief.mean), np.array(belief.covariance), [0.1] * 4
    )
    found = simulate(KEY, Problem(belief, 1, 0.1), learning.KnowledgeGradient(), 20_000)
    assert_near(found.value, 0.2 + gains.max())
    assert found.counts.value[gains.argmax()] == 1


@pytest.mark.slow
def test_policies_meet_the_same_noise_in_whatever_order_they_measure():
    class Backwards(learning.Policy):
        def scores(self, key, state):
            return jnp.where(state.measured.count < jnp.array([5, 0, 2]), jnp.arange(3), -1)

    problem = Problem(Running.empty(3), 7, 1, truth=np.float32([0.2, 9, 0]))
    one, other = (
        simulate(KEY, problem, policy, count)
        for policy, count in ((learning.FixedAllocation([5, 0, 2]), 5000), (Backwards(), 70))
    )
    assert_array_equal(one.counts.value, [5, 0, 2])
    assert_allclose(one.final["squared_error"][:70], other.final["squared_error"], rtol=1e-6)
    assert_near(one.value, 0.2 * stats.norm.cdf(0.2 / np.sqrt(0.7)))
    assert np.isnan(one.entropy.value).all()


def test_ties_are_broken_evenly():
    words = jax.random.bits(KEY, (200_000,), jnp.uint32)
    picks = jax.jit(jax.vmap(one_of, (None, 0)))(np.arange(12) % 4 > 0, words)
    counts = np.bincount(picks).reshape(3, 4)
    assert_array_equal(counts[:, 0], 0)
    assert stats.chisquare(counts[:, 1:].ravel()).pvalue > 1e-3


@pytest.mark.slow
def test_tuning_is_simulating_each_value():
    problem = Problem(Independent([0, 0, 0.5], [1, 4, 0.1]), 20, 1, online=True)
    tuned = learning.tune(KEY, problem, Scaled, [0.0, 1.5, 30.0, np.nan], 500)
    alone = simulate(KEY, problem, learning.IntervalEstimation(1.5), 500)
    assert_allclose(tuned.simulation.final["regret"][1], alone.final["regret"])
    assert np.isnan([tuned.best, tuned.objective.value[3]]).all()
    tuned = learning.tune(KEY, problem, Scaled, [0.0, 1.5, 30.0, 9.0], 500)
    assert tuned.best == 1.5
    assert_allclose(
        tuned.shortfall.value, tuned.objective.value - tuned.objective.value[1], atol=1e-12
    )
    assert alone.minus(alone, "regret") == (0, 0)


def greedy(a, b, exploring=0.0):
    best = a / (a + b) == (a / (a + b)).max()
    return (1 - exploring) * best / best.sum() + exploring / a.size


@pytest.mark.parametrize(("online", "discount"), [(False, 1.0), (True, 0.9)])
def test_bellman_against_recursion(online, discount):
    problem = Problem(Beta(A, B), 5, online=online, discount=discount)
    best = oracles.bellman(A, B, 5, online, discount)
    found = learning.optimum(problem)
    assert_allclose([found.value, found.by_first_choice.max()], best, rtol=1e-13)
    gap = learning.shortfall(KEY, problem, learning.Exploitation())
    assert_allclose(gap, [best - oracles.bellman(A, B, 5, online, discount, greedy), 0], atol=1e-14)


@pytest.mark.slow
def test_a_random_policy_in_the_exact_solver_and_the_simulator():
    problem, policy = Problem(Beta(A, B), 5, online=True), learning.Mixed(0.4)
    reward = oracles.bellman(A, B, 5, True, policy=lambda a, b: greedy(a, b, 0.4))
    assert_near(learning.shortfall(KEY, problem, policy), oracles.bellman(A, B, 5, True) - reward)
    found = simulate(KEY, problem, policy, 8000)
    assert_near(found.reward, reward)
    assert_allclose(found.entropy.value[0], stats.beta(A, B).entropy().sum())


@pytest.mark.slow
def test_gittins_is_optimal_when_the_horizon_hardly_matters():
    problem = Problem(Beta([1, 11], [1, 10]), 40, online=True, discount=0.6)
    assert abs(learning.shortfall(KEY, problem, learning.Gittins(0.6)).value) < 1e-9
    assert learning.shortfall(KEY, problem, learning.Exploitation()).value > 0.01


@pytest.mark.slow
def test_the_normal_gittins_table_matches_the_indices():
    problem = Problem(Independent([0, 1, 2], [1, 4, 1]), 5, [1, 2, 1])
    series = [0, 1, 1, 1], [0.3, 1, 2, 0]
    belief = problem.prior.update_all(*series, problem.noise_variance)
    state, policy = (
        problem.state(belief, Running.empty(3).update_all(*series), 4),
        learning.Gittins(),
    )
    assert_allclose(
        policy.prepare(problem).scores(KEY, state), policy.scores(KEY, state), atol=1e-8
    )


def test_secretary():
    for row in REFERENCE["secretary"]["values"]:
        found = learning.secretary(row["candidates"])
        assert found.skip == row["optimal_numbers_to_skip"][0]
        assert_allclose(found.win_probability, row["win_probability"], rtol=1e-14)
    assert_allclose(learning.secretary(6).by_skip, [oracles.secretary(6, m) for m in range(6)])


# Two roads to a bridge and two from it, a direct road, and a dead end.
ARCS = [("a", "b"), ("a", "b"), ("b", "c"), ("b", "c"), ("a", "c"), ("b", "nowhere")]
MEANS = np.array([1, 1.5, 2, 2, 3.4, -9])


def least_of_two(first, second, variance):
    gap = (first - second) / np.sqrt(variance)
    return first - np.sqrt(variance) * (gap * stats.norm.cdf(gap) + stats.norm.pdf(gap))


def test_trip_costs_against_closed_forms():
    network = learning.Network(ARCS[:4], "a", "c")
    variance = np.array([1, 1e-4, 0, 9])
    wanted = least_of_two(1, 1.5, 1.0001) + least_of_two(2, 2, 9)

    def cost(mean, reveal):
        return learning.trip_cost(KEY, network, mean, variance, reveal, 40_000)

    assert cost(MEANS[:4], "after") == (3, 0)
    assert_near(cost(MEANS[:4], "before"), wanted)
    value, slopes = jax.value_and_grad(lambda mean: cost(mean, "junction").value)(MEANS[:4])
    assert_allclose(value, wanted, atol=1e-10)
    first = stats.norm.cdf(0.5 / np.sqrt(1.0001))
    assert_allclose(slopes, [first, 1 - first, 0.5, 0.5], atol=1e-8)


@pytest.mark.slow
def test_trips_begin_at_the_cost_of_one_and_learn_from_what_is_revealed():
    network, prior = learning.Network(ARCS, "a", "c"), Independent(MEANS, 1)
    costs, errors = [], []
    for reveal in ("after", "junction", "before"):
        trips = learning.simulate_trips(KEY, network, prior, 0.5, reveal, 4, 3000)
        costs.append(learning.trip_cost(KEY, network, MEANS, 1.5, reveal, 40_000).value)
        assert_near(trips.cost, costs[-1], at=0)
        assert_allclose(trips.total_cost.value, np.cumsum(trips.cost.value))
        assert (np.diff(trips.opportunity_cost.value) < 0).all()
        errors.append(trips.squared_error)
    assert all(more > less + 0.05 for more, less in itertools.pairwise(costs))
    assert_near(errors[0], (4 + 2 / 3) / 6, at=0)
    assert errors[0].value[0] > errors[1].value[0] > errors[2].value[0]
    assert_near(errors[2], 1 / 9)


@pytest.mark.slow
def test_optimism_finds_a_road_that_greed_never_tries():
    network, prior = learning.Network([(0, 1), (0, 1)], 0, 1), Independent([1, 1.1], [0, 1])
    greed, hope = (
        learning.simulate_trips(KEY, network, prior, 0, "after", 3, 4000, optimism=z)
        for z in (0, 1)
    )
    assert_allclose(greed.cost.value, 1)
    assert_near(hope.cost, least_of_two(1, 1.1, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Problem(Beta(A, B), 0), "budget must be a whole number from 1"),
        (lambda: Problem(Beta(A, B), 5, discount=1.1), "discount must be"),
        (lambda: Problem(Beta(A, B), 5, truth=[0, 1, 2]), "truth must be from 0 to 1"),
        (lambda: Problem(Beta(A, B), 5, truth=[0, 1]), "truth must have shape"),
        (lambda: Problem(Running.empty(2), 5, 1), "give truth"),
        (lambda: Problem(Independent(A, B), 5), "needs noise_variance"),
        (lambda: learning.Mixed(2), "exploring must be from 0 to 1"),
        (lambda: learning.Boltzmann([1, 2]), "use tune"),
        (lambda: learning.Gittins(1), "discount must be"),
        (lambda: learning.FixedAllocation([0, 0]), "not all 0"),
        (lambda: simulate(KEY, Problem(Beta(A, B), 5), learning.UCB1), "instance"),
        (lambda: simulate(KEY, Problem(Beta(A, B), 5), learning.UCB1(), 1), "replications"),
        (lambda: simulate(KEY, Problem(Beta(A, B), 10**5), learning.Gittins()), "lower the"),
        (lambda: learning.Gittins().prepare(Problem(Correlated(0, np.eye(2)), 5, 1)), "Beta prior"),
        (lambda: learning.optimum(Problem(Beta(A, B), 500)), "too many states"),
        (lambda: learning.optimum(Problem(Independent(A, B), 2, 1)), "needs a Beta prior"),
        (lambda: learning.secretary(0), "candidates must be"),
        (lambda: learning.Network(ARCS, "c", "a"), "no route"),
        (lambda: learning.Network([*ARCS, ("b", "a")], "a", "c"), "no cycle"),
        (lambda: learning.trip_cost(KEY, learning.Network(ARCS, "a", "c"), 1, 1, "x"), "reveal"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_tuning_too_large_for_any_memory_is_refused_at_once():
    problem = learning.Problem(learning.Beta([1, 1], [1, 1]), budget=2)
    with pytest.raises(ValueError, match="do not fit in the device's memory"):
        learning.tune(jax.random.key(0), problem, learning.Mixed, np.linspace(0, 1, 10**4), 10**7)
