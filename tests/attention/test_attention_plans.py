"""Plans, whole observations, simulation, and the providers' game."""

import itertools

import attention_cases as cases
import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from scipy import integrate

from jaxattn import attention
from jaxattn.attention import Status, providers

COUNTEREXAMPLE = cases.prior("counterexample")


def test_a_path_that_takes_attention_back_is_no_strategy():
    with pytest.raises(ValueError, match="no uniformly optimal strategy exists"):
        attention.optimal_plan(*COUNTEREXAMPLE)
    with pytest.raises(ValueError, match="shares must be 0 or more"):
        attention.Plan(*cases.stages("counterexample"))
    with pytest.raises(ValueError, match="must be a Plan"):
        attention.simulate(
            jax.random.key(0), *COUNTEREXAMPLE, attention.path(*COUNTEREXAMPLE), 1.0, 5
        )


def test_where_the_path_is_monotone_every_plan_is_the_path():
    prior, (starts, rates) = cases.prior("correlated"), cases.stages("correlated")
    for plan in (
        attention.optimal_plan(*prior),
        attention.myopic_plan(*prior),
        attention.best_plan(*prior, discount_rate=1),
    ):
        assert_allclose(plan.starts, starts)
        assert_allclose(plan.shares, rates)
        assert attention.loss(*prior, plan, discount_rate=1).relative_loss < 1e-13


@pytest.mark.parametrize("name", ["counterexample", "5 attributes, not monotone"])
def test_myopic_plan_is_the_limit_of_small_greedy_observations(name):
    covariance, weights = cases.prior(name)
    count, step = 20_000, 3e-4
    sources = attention.myopic_sequence(covariance, weights, count, noise=step**-0.5).sources
    paid = step * np.cumsum(np.eye(weights.size)[sources], axis=0)
    assert_allclose(
        attention.myopic_plan(covariance, weights).at(step * np.arange(1, count + 1)),
        paid,
        atol=3e-3,
    )


@pytest.mark.parametrize("name", ["counterexample", "5 attributes, not monotone"])
@pytest.mark.slow
def test_best_plan_for_stopping_times_against_cvxpy(name):
    covariance, weights = prior = cases.prior(name)
    aim = {"stopping_times": [2.0, 0.25, 1.0], "probabilities": [0.2, 0.5, 0.3]}
    paid = {t: cvxpy.Variable(weights.size, nonneg=True) for t in (0.25, 1.0, 2.0)}
    expected = sum(
        p * cvxpy.matrix_frac(weights, np.linalg.inv(covariance) + cvxpy.diag(paid[t]))
        for t, p in zip(*aim.values(), strict=True)
    )
    rules = [cvxpy.sum(q) == t for t, q in paid.items()] + [
        a <= b for a, b in itertools.pairwise(paid.values())
    ]
    best = cvxpy.Problem(cvxpy.Minimize(expected), rules).solve(solver="CLARABEL")
    found = attention.loss(*prior, attention.best_plan(*prior, **aim), **aim)
    assert_allclose(found.expected_variance, best, rtol=1e-6)
    assert 0 < found.loss < attention.loss(*prior, attention.myopic_plan(*prior), **aim).loss


def test_discounted_losses_against_quadrature():
    times, losses = np.linspace(0, 6, 6001) ** 2, []
    for plan in (
        attention.best_plan(*COUNTEREXAMPLE, discount_rate=1.0),
        attention.myopic_plan(*COUNTEREXAMPLE),
    ):
        losses.append(attention.loss(*COUNTEREXAMPLE, plan, discount_rate=1.0))
        variance = cases.variance_and_gain(*COUNTEREXAMPLE, plan.at(times))[0]
        assert_allclose(
            losses[-1].expected_variance,
            integrate.simpson(np.exp(-times) * variance, x=times),
            rtol=1e-7,
        )
    assert 0 < losses[0].loss < 0.7 * losses[1].loss


@pytest.mark.parametrize(
    ("aim", "message"),
    [
        ({}, "give either"),
        ({"discount_rate": 0}, "discount_rate must be positive"),
        ({"stopping_times": [1, -1]}, "stopping_times must be positive"),
        ({"stopping_times": [1, 2], "probabilities": [0.5, 0.6]}, "sum of probabilities"),
    ],
)
def test_bad_aims_are_named(aim, message):
    with pytest.raises(ValueError, match=message):
        attention.best_plan(*COUNTEREXAMPLE, **aim)


@pytest.mark.slow
def test_whole_observations():
    covariance, weights = prior = cases.prior("three attributes")
    splits = np.array([split for split in itertools.product(range(8), repeat=3) if sum(split) == 7])
    variances = cases.variance_and_gain(covariance, weights, splits)[0]
    best, myopic = attention.best_allocation(*prior, 7), attention.myopic_sequence(*prior, 7)
    assert_array_equal(best.counts, splits[variances.argmin()])
    paid = np.cumsum(np.eye(3)[myopic.sources], axis=0)
    assert_allclose(myopic.variances, cases.variance_and_gain(*prior, paid)[0])
    assert attention.solve(*prior, 7).variance <= best.variance <= myopic.variances[-1] + 1e-12
    with pytest.raises(ValueError, match="too many ways"):
        attention.best_allocation(np.eye(20), np.ones(20), 50)


def test_simulation_confirms_the_variances():
    covariance, weights = cases.prior("three attributes")
    plan, noise = attention.Plan([0, 0.5], [[1, 0, 0], [0.2, 0.3, 0.5]]), np.array([1, 2, 0.5])
    run = attention.simulate(
        jax.random.key(0), covariance, weights, plan, [0, 0.3, 1, 9], 100_000, noise, mean=2.0
    )
    errors = np.asarray(run.estimate - run.state[:, None])
    assert_allclose(errors.var(0), run.variance, rtol=0.02)
    assert_allclose(run.estimate.mean(0), 6, atol=0.05)
    assert abs(np.corrcoef(errors[:, 2], run.estimate[:, 2])[0, 1]) < 0.015


def correlated(rho, size=2):
    return rho + (1 - rho) * jnp.eye(size)


@pytest.mark.parametrize(("rho", "rate"), [(0.3, 0.5), (-0.8, 2.0), (0.95, 0.01)])
def test_equilibrium_of_two_providers(rho, rate):
    found = providers.equilibrium(correlated(rho), [1, 1], rate)
    assert found.converged
    assert_allclose(found.noise, np.sqrt((1 - rho) / (2 * rate)), rtol=1e-9)
    assert_allclose(found.payoffs, 0.5 / rate)


@pytest.mark.slow
def test_comparative_statics_of_the_equilibrium():
    slopes = jax.grad(
        lambda rho, rate: providers.equilibrium(correlated(rho), [1, 1], rate).noise[0], (0, 1)
    )(0.3, 0.5)
    assert_allclose(slopes, [-0.5 / np.sqrt(0.7), -np.sqrt(0.7)], rtol=1e-7)


@pytest.mark.slow
def test_no_deviation_pays_among_three_unequal_providers():
    prior, rates = cases.prior("three attributes"), np.array([0.3, 0.5, 1.0])
    found = providers.equilibrium(*prior, rates)
    assert found.converged
    assert_allclose(providers.best_response(*prior, found.noise, rates), found.noise, rtol=1e-8)
    factors = np.exp(np.random.default_rng(0).normal(size=(300, 1, 1)) * np.eye(3))
    deviating = np.diagonal(
        providers.payoffs(*prior, found.noise * factors, rates), axis1=1, axis2=2
    )
    assert (deviating < np.asarray(found.payoffs)).all()

    times = np.linspace(0, 10, 4001) ** 2
    paid = np.asarray(attention.optimal_plan(*prior, found.noise).at(times))
    by_parts = integrate.simpson(rates * np.exp(-rates * times[:, None]) * paid, x=times, axis=0)
    assert_allclose(found.payoffs, by_parts, rtol=1e-6)


def test_where_there_is_no_equilibrium_it_says_so():
    useless = providers.equilibrium(np.eye(2), [1, 0], 0.5)
    unfollowable = providers.equilibrium(*COUNTEREXAMPLE, 0.5)
    assert (useless.status, unfollowable.status) == (Status.NO_EQUILIBRIUM, Status.UNFOLLOWABLE)
    assert np.isnan([useless.noise, unfollowable.noise]).all()
    with pytest.raises(ValueError, match="discount_rate must be positive"):
        providers.equilibrium(np.eye(2), [1, 1], -1.0)
