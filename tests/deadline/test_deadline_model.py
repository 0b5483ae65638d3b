"""Stating a problem, and the beliefs that it implies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from oracles.deadline_enumeration import COSTS, outcomes, random_problem
from scipy.linalg import expm
from scipy.stats import norm

from jaxattn import deadline
from jaxattn.deadline import Problem

PRICES = dict.fromkeys(COSTS, 1)
STAY, FLIP = [[1, 0], [0, 1]], [[0.5, 0.5], [0.5, 0.5]]
RATES = np.array([[-0.3, 0.3, 0], [2, -2.001, 0.001], [0, 0, 0]])


def surviving(problem):
    return (1 - np.asarray(problem.hazard))[:, None] * problem.kernel_1


def test_an_absorbing_set_ends_only_hypothesis_1():
    kernel = np.array([[0.7, 0.2, 0.1], [0, 0, 1], [0.5, 0, 0.5]])
    problem = Problem.from_absorbing_set(kernel, kernel, [2], 3, **PRICES)
    assert_allclose(problem.hazard, [0.1, 1, 1])
    assert_allclose(surviving(problem)[0], [0.7, 0.2, 0])
    assert_array_equal(problem.kernel_0, kernel)


@pytest.mark.parametrize("step", [1e-6, 0.7, 300.0])
def test_rates_give_the_matrix_exponential(step):
    hazard = np.array([0, 0.01, 0.002])
    no_diagonal = RATES - np.diag(np.diag(RATES))
    problem = Problem.from_rates(RATES, 2 * no_diagonal, hazard, 3, step=step, **PRICES)
    assert_allclose(problem.kernel_0, expm(step * RATES), rtol=1e-9, atol=1e-25)
    killed = expm(step * (2 * RATES - np.diag(hazard)))
    assert_allclose(surviving(problem), killed, rtol=1e-9, atol=1e-25)
    assert_array_equal(problem.kernel_0[2], [0, 0, 1])
    ending = Problem.from_rates(RATES, RATES, 0, 3, step=step, event_states=[2], **PRICES)
    assert_allclose(ending.hazard, expm(step * RATES)[:, 2], rtol=1e-9)
    with jax.enable_x64(False):
        single = Problem.from_rates(RATES, 2 * no_diagonal, hazard, 3, step=step, **PRICES)
    assert_allclose(single.hazard, problem.hazard, rtol=1e-5)
    assert_allclose(single.kernel_0, problem.kernel_0, rtol=1e-5)


def hitting(drift, volatility, distance, time):
    spread, reflected = volatility * np.sqrt(time), np.exp(2 * drift * distance / volatility**2)
    return norm.sf((distance - drift * time) / spread) + reflected * norm.sf(
        (distance + drift * time) / spread
    )


def diffusion(count, threshold=1.5, sign=1):
    return Problem.from_diffusion(
        lambda level: -0.5 * level,
        sign * 0.4,
        0.8,
        sign * threshold,
        4,
        levels=np.linspace(-5, 5, count),
        step=0.5,
        event_side="above" if sign > 0 else "below",
        **PRICES,
    )


def test_a_diffusion_converges_to_its_closed_forms_at_second_order():
    errors = []
    for count in (41, 81):
        problem, levels = diffusion(count), np.linspace(-5, 5, count)
        hit = 1 - np.linalg.matrix_power(surviving(problem), 4)[count // 2].sum()
        variance = np.asarray(problem.kernel_0)[count // 2] @ levels**2
        errors.append([hit - hitting(0.4, 0.8, 1.5, 2), variance - 0.64 * (1 - np.exp(-0.5))])
    assert np.abs(errors[1]).max() < 1e-3
    assert_allclose(np.divide(*errors), 4, rtol=0.1)
    mirror = diffusion(81, sign=-1)
    assert_allclose(mirror.kernel_1[::-1, ::-1], problem.kernel_1, rtol=1e-9)
    assert_allclose(mirror.hazard[::-1], problem.hazard, rtol=1e-9)


@pytest.mark.slow
def test_a_threshold_between_levels_is_exact_to_the_same_order_and_differentiable():
    hit = lambda threshold: 1 - deadline.suspense(diffusion(81, threshold), 40, 4)  # noqa: E731
    value, slope = jax.value_and_grad(hit)(1.43)
    assert_allclose(value, hitting(0.4, 0.8, 1.43, 2), atol=1e-3)
    assert_allclose(slope, np.diff(hitting(0.4, 0.8, np.array([1.42, 1.44]), 2)) / 0.02, rtol=0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: Problem(STAY, [[1, 0], [0.6, 0.3]], 0, 2, **PRICES),
            "the sum of row 1 of kernel_1 must be 1, but is 0.9$",
        ),
        (lambda: Problem([[1.5, -0.5], [0, 1]], STAY, 0, 2, **PRICES), r"kernel_0 .* \[0, 1\]"),
        (lambda: Problem([[1, 0], [1]], STAY, 0, 2, **PRICES), "kernel_0 must be numbers, in rows"),
        (lambda: Problem([[1, 0]], STAY, 0, 2, **PRICES), "kernel_0 must be a square"),
        (lambda: Problem(STAY, np.eye(3), 0, 2, **PRICES), "kernel_1 has 3 states"),
        (lambda: Problem(STAY, STAY, [0, np.nan], 2, **PRICES), r"hazard .* nan at index \[1\]"),
        (lambda: Problem(STAY, STAY, [0] * 3, 2, **PRICES), "hazard must be one number, or one"),
        (lambda: Problem(STAY, STAY, 0, 2.5, **PRICES), "horizon must be"),
        (lambda: Problem(STAY, STAY, 0, 10**9, **PRICES), "horizon must be"),
        (lambda: Problem(STAY, STAY, 0, 2, **PRICES | {"event_cost": -1}), "event_cost .* -1"),
        (lambda: Problem(STAY, STAY, 0, 2, **PRICES | {"miss_cost": np.inf}), "miss_cost .* inf"),
        (lambda: Problem(STAY, STAY, 0, 2, **PRICES | {"miss_cost": [1]}), "deadline.sweep"),
        (lambda: Problem(STAY, STAY, 0, 2, delay_waived_on_event="no", **PRICES), "True or False"),
        (lambda: Problem.from_absorbing_set(STAY, STAY, [2], 2, **PRICES), "event_states"),
        (lambda: Problem.from_absorbing_set(STAY, [[1, 1], [0, 1]], [1], 2, **PRICES), "row 0"),
        (lambda: Problem.from_rates(FLIP, FLIP, 0, 2, **PRICES), "row 0 of rates_0 must be 0"),
        (lambda: Problem.from_rates(RATES, -RATES, 0, 2, **PRICES), "rates_1, off its diagonal"),
        (lambda: Problem.from_rates(RATES, RATES, -1, 2, **PRICES), "hazard_rate"),
        (lambda: Problem.from_rates(RATES, RATES, 0, 2, step=0, **PRICES), "step must be"),
        (lambda: Problem.from_rates(RATES, RATES, 0, 2, step=1e30, **PRICES), "step is too long"),
        (lambda: Problem.from_diffusion(0, 1, 1, 1, 2, levels=[0, 2, 1], **PRICES), "the rise"),
        (lambda: Problem.from_diffusion(0, 1, 0, 1, 2, levels=[0, 2], **PRICES), "volatility"),
        (lambda: Problem.from_diffusion(0, 1, 1, -1, 2, levels=[0, 2], **PRICES), "threshold"),
    ],
)
def test_bad_problems_name_the_place(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_bad_traced_rates_spoil_only_themselves():
    def survival(rate):
        return deadline.suspense(Problem.from_rates(RATES, RATES, rate, 3, **PRICES), 0, 2)

    assert_allclose(
        jax.vmap(survival)(jnp.array([0.1, -0.1])), [np.exp(-0.2), np.nan], nan_expected=True
    )


def enumerated_belief(problem, prior, times, states, now):
    chance, truth, paths, event = outcomes(problem, prior, states[0])
    possible = (paths[:, times] == states).all(1) & (event > now)
    return chance[possible & (truth == 1)].sum() / chance[possible].sum()


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_beliefs_agree_with_enumeration(seed):
    problem, times, states = random_problem(seed), [0, 1, 4], [0, 1, 1]
    exact = [
        enumerated_belief(problem, 0.4, times[:n], states[:n], times[n - 1]) for n in (1, 2, 3)
    ]
    assert_allclose(deadline.filter_beliefs(problem, 0.4, times, states), exact)
    waiting = [enumerated_belief(problem, 0.4, [0], [0], delay) for delay in range(5)]
    assert_allclose(deadline.belief_given_survival(problem, 0.4, 0, np.arange(5)), waiting)
    assert (np.diff(waiting) <= 0).all()
    assert waiting[-1] < 0.4

    chance, _, _, event = outcomes(problem, 1, 0)
    survival = [chance[event > delay].sum() for delay in range(5)]
    assert_allclose(deadline.suspense(problem, 0, np.arange(5)), survival)
    chances, beliefs = map(np.asarray, deadline.forecast(problem, 0.4, 0, np.arange(5)))
    assert_allclose(beliefs[1, 1], exact[1])
    assert_allclose([chances.sum(1), (chances * beliefs).sum(1)], [[1] * 5, [0.4] * 5])
    change = (chances * abs(beliefs - 0.4)).sum(1)
    assert_allclose(deadline.surprise(problem, 0.4, 0, np.arange(5)), change, atol=1e-15)


def test_the_filter_has_derivatives_and_keeps_unlikely_paths_in_float32():
    def belief(hazard, prior=0.5, steps=400):
        kernel = [[0.5, 0.5], [0, 1]]
        problem = Problem(kernel, kernel, hazard, steps, **PRICES)
        return deadline.filter_beliefs(problem, prior, [0, steps], [0, 0])[1]

    survival = 0.999**400
    with jax.enable_x64(False):
        value, slope = jax.value_and_grad(belief)(0.001)
    assert_allclose(value, survival / (1 + survival), rtol=2e-5)
    assert_allclose(slope, -400 / 0.999 * survival / (1 + survival) ** 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("prior", "times", "states", "message"),
    [
        (0.5, [0, 2, 3], [0, 1, 0], "index 2 is impossible .* state 0 at time 3, after state 1"),
        (0, [0, 2, 3], [0, 1, 1], "index 1 is impossible"),
        (0.5, [0, 3, 2], [0, 0, 0], "time 2 at index 2 follows time 3"),
        (0.5, [0, 2, 2], [0, 0, 0], "times must rise"),
        (0.5, [0, 1.5], [0, 0], r"times must be a whole number .* index \[1\]"),
        (0.5, [0, 1], [0, 2], "states must be a whole number from 0 to 1"),
        (0.5, [0, 1], [0], "lists of one length"),
    ],
)
def test_bad_observations_name_the_place(prior, times, states, message):
    problem = Problem(STAY, [[0.5, 0.5], [0, 1]], 0.1, 4, **PRICES)
    with pytest.raises(ValueError, match=message):
        deadline.filter_beliefs(problem, prior, times, states)


def test_bad_traced_observations_spoil_only_themselves():
    problem = Problem(STAY, [[0.5, 0.5], [0, 1]], 0.0, 4, **PRICES)
    times, states = (
        np.array([[0, 1, 2], [0, 1, 2], [0, 2, 1]]),
        np.array([[0, 0, 1], [0, 1, 0], [0] * 3]),
    )
    found = jax.vmap(lambda *seen: deadline.filter_beliefs(problem, 0.5, *seen))(times, states)
    assert_allclose(found, [[0.5, 1 / 3, 1], [0.5, 1, np.nan], [np.nan] * 3], nan_expected=True)
