"""The simulator and the baselines."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from oracles.deadline_enumeration import COSTS, least_risk, outcomes, random_problem

from jaxattn import deadline

RUNS, START = 100_000, (0.45, 0)


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    assert (abs(draws.mean(0) - expected) <= 4 * draws.std(0) / len(draws) ** 0.5 + 1e-11).all()


@pytest.mark.parametrize(("seed", "waived"), [(2, True), (10, True), (5, True)])
@pytest.mark.slow
def test_simulation_matches_the_risk_and_the_belief_is_a_martingale(seed, waived):
    problem = random_problem(seed, waived=waived)
    policy = deadline.solve(problem)
    runs = deadline.simulate(jax.random.key(seed), policy, *START, RUNS, paths=True)
    assert abs(runs.risk.value - policy.risk(*START)) < 4 * runs.risk.error < 0.03 * runs.risk.value
    for draws, part in zip(runs.parts, policy.risk_parts(*START), strict=True):
        assert_mean(draws, part)

    states, sampled, beliefs = map(np.asarray, runs.paths)
    assert_mean(beliefs, START[0])
    assert_mean(beliefs[:, -1] * (np.asarray(runs.hypothesis) - beliefs[:, -1]), 0)
    survived = np.asarray(runs.declared) >= 0
    assert beliefs[survived, -1].mean() < START[0] - 4 * beliefs[:, -1].std() / RUNS**0.5
    assert_array_equal(sampled.sum(1), runs.samples)
    run = np.argmax(np.asarray(runs.samples) * survived)
    times = np.append(0, np.flatnonzero(sampled[run]))
    filtered = deadline.filter_beliefs(problem, START[0], times, states[run, times])
    assert_allclose(beliefs[run, times], filtered)


@pytest.mark.slow
def test_keys_and_another_truth():
    problem = random_problem(2, waived=True)
    policy = deadline.solve(problem)

    def simulated(seed, truth=None):
        return deadline.simulate(
            jax.random.key(seed), policy, *START, RUNS, paths=True, truth=truth
        )

    assert_array_equal(simulated(1).loss, simulated(1).loss)
    assert np.abs(simulated(1).loss - simulated(2).loss).max() > 0
    assert (
        simulated(1, eqx.tree_at(lambda p: p.hazard, problem, 0 * problem.hazard)).declared >= 0
    ).all()
    with pytest.raises(ValueError, match="truth must have"):
        simulated(1, random_problem(0, horizon=5))
    with pytest.raises(ValueError, match="do not fit"):
        deadline.simulate(jax.random.key(0), policy, *START, 10**9, paths=True)


def wald_risk(problem, interval, lower, upper, cutoff, unit=None):
    """Follow the test along every outcome."""
    chance, truth, paths, event = outcomes(problem, *START)
    false_alarm, miss, delay, event_cost, sample = (float(getattr(problem, c)) for c in COSTS)
    kernels = np.linalg.matrix_power(np.array([problem.kernel_0, problem.kernel_1]), interval)
    scores = np.log(kernels[1] / kernels[0])
    scores = scores if unit is None else unit * np.round(scores / unit)
    total, loss, going = np.zeros_like(chance), np.zeros_like(chance), np.ones(chance.size, bool)
    for time in range(interval, problem.horizon + 1, interval):
        ended = going & (event <= time)
        loss[ended] += event_cost + delay * event[ended] * (not problem.delay_waived_on_event)
        going &= ~ended
        loss[going] += sample
        total += scores[paths[:, time - interval], paths[:, time]]
        decided = (total <= lower + 1e-9) | (total >= upper - 1e-9)
        stops = going & (decided | (time + interval > problem.horizon))
        declared = total >= cutoff - 1e-9
        loss[stops] += (delay * time + (declared != truth) * np.where(truth, miss, false_alarm))[
            stops
        ]
        going &= ~stops
    return chance @ loss


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 4, 10])
def test_baselines_are_exact_well_tuned_and_no_better_than_the_policy(seed):
    problem = random_problem(seed, waived=True)
    fixed, sprt, at_once = baselines = [
        tune(problem, *START)
        for tune in (deadline.best_fixed_interval, deadline.best_sprt, deadline.declare_at_once)
    ]
    risks = [least_risk(problem, *START), *(found.risk for found in baselines)]
    assert (np.diff(risks) > -1e-12).all()
    assert_allclose(fixed.risk, min(least_risk(problem, *START, k) for k in range(1, 5)))
    assert_allclose(at_once.risk, min(0.45 * problem.miss_cost, 0.55 * problem.false_alarm_cost))

    test = sprt.rule
    settings = map(float, (test.lower, test.upper, test.cutoff, test.unit))
    assert_allclose(sprt.risk, wald_risk(problem, int(test.interval), *settings))
    ends = np.geomspace(0.1, 4, 7)
    searched = min(
        wald_risk(problem, interval, -down, up, share * (up + down) - down)
        for interval, down, up, share in itertools.product((1, 2), ends, ends, (0.3, 0.5, 0.7))
    )
    assert sprt.risk < 1.002 * searched
    for rule, risk in baselines:
        runs = deadline.simulate(jax.random.key(seed), rule, *START, RUNS, paths=True)
        assert_mean(runs.loss, risk)


def test_a_ratio_test_that_cannot_pay_declares_at_once():
    rule, risk = deadline.best_sprt(random_problem(2, waived=True), 1e-4, 0)
    assert isinstance(rule, deadline.Declaration)
    assert_allclose(risk, 1e-4 * rule.problem.miss_cost)
    with pytest.raises(ValueError, match="needs concrete values"):
        jax.jit(deadline.best_sprt)(rule.problem, 0.5, 0)
