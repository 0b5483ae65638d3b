"""The solver, against the reference, an enumeration, and finite differences."""

import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from oracles.deadline_enumeration import COSTS, least_risk, random_problem

from jaxattn import deadline
from jaxattn.deadline import Action, Status

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/deadline.json").read_text())[
    "instances"
]
CONVENTIONS = {"delay_cost_accrues_until_event": False, "delay_cost_waived_on_event": True}
PRIORS = np.array([0, 0.03, 0.3, 0.5, 0.8, 0.999, 1])
slow = pytest.mark.slow


def stated(instance, waived=False):
    costs = dict(zip(COSTS, (instance[c] for c in ("C0", "C1", "Cd", "Cr", "Cs")), strict=True))
    model = (instance[key] for key in ("kernel_0", "kernel_1", "hazard", "horizon"))
    return deadline.Problem(*model, delay_waived_on_event=waived, **costs)


def changed(problem, **values):
    fields = lambda p: [getattr(p, name) for name in values]  # noqa: E731
    return eqx.tree_at(fields, problem, [jnp.asarray(v, float) for v in values.values()])


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("instance", REFERENCE, ids=lambda instance: instance["name"])
def test_reference(instance, convention):
    rows = instance["results"][convention]
    column = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    policy = deadline.solve(stated(instance, CONVENTIONS[convention]))
    action, delay, risk = policy.decide(column["prior"], 0)
    lower = policy.bounds(column["prior"], 0).lower
    assert_allclose(risk, column["optimal_risk"], rtol=0, atol=1e-12)
    assert [Action(a).name.lower() for a in action.tolist()] == list(column["first_action"])
    assert_array_equal(delay, column["first_delay"])
    assert_allclose(lower, risk, rtol=2e-4)
    assert (np.asarray(lower) <= column["optimal_risk"] + 1e-12).all()


@slow
def test_the_risk_of_each_first_move():
    rows = REFERENCE[0]["results"]["delay_cost_accrues_until_event"]
    policy = deadline.solve(stated(REFERENCE[0]))
    by_move = np.asarray(policy.risk_by_move([row["prior"] for row in rows], 0))
    for row, risks in zip(rows, by_move, strict=True):
        assert risks[0, Action.SAMPLE] == np.inf
        expected = row["risk_if_first_sample_at_delay_1_to_horizon"]
        assert_allclose(risks[1:, Action.SAMPLE], expected, atol=1e-12)
        assert_allclose(np.diff(np.sort(risks.ravel())[:2]), row["margin_over_next_best"])


@pytest.mark.parametrize("waived", [False, True])
@pytest.mark.slow
def test_random_problems_agree_with_enumeration(waived):
    samples = 0
    for seed in range(24):
        problem = random_problem(seed, waived=waived)
        interval = 2 if seed % 5 == 4 else None
        policy = deadline.solve(problem, interval=interval, tolerance=0.01)
        exact = np.array([least_risk(problem, prior, seed % 3, interval) for prior in PRIORS])
        lower, upper = policy.bounds(PRIORS, seed % 3)
        assert_allclose(upper, exact, atol=1e-9)
        assert (lower <= exact + 1e-12).all()
        assert_allclose(lower, exact, rtol=1e-3)
        samples += (policy.decide(PRIORS, seed % 3).action == Action.SAMPLE).sum()
    assert samples > 25


@pytest.mark.parametrize("waived", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        *({name: 0} for name in COSTS),
        dict.fromkeys(COSTS, 0),
        {"delay_cost": 0, "sample_cost": 0},
        {"delay_cost": 1, "event_cost": 0.2},
        {"sample_cost": 1e3},
        {"miss_cost": 1e7, "event_cost": 1e7},
        {"hazard": [1, 1, 1]},
        {"hazard": [0, 0, 0]},
        {"kernel_0": np.eye(3), "kernel_1": np.roll(np.eye(3), 1, 1)},
        {"kernel_0": np.eye(3) + 1e-30, "kernel_1": np.full((3, 3), 1 / 3)},
        {"kernel_1": np.eye(3) + 1e-30},
    ],
    ids=lambda values: "-".join(values),
)
def test_extreme_problems(values, waived):
    problem = changed(random_problem(2, waived=waived), **values)
    policy = deadline.solve(problem, tolerance=0.01)
    exact = np.array([least_risk(problem, prior, 0) for prior in PRIORS])
    assert_allclose(policy.risk(PRIORS, 0), exact, rtol=1e-6, atol=1e-12)
    assert (policy.bounds(PRIORS, 0).lower <= exact * (1 + 1e-12) + 1e-14).all()


def test_a_later_time_is_a_shorter_problem_with_its_delay_already_paid():
    problem, priors = random_problem(4), PRIORS
    shorter = random_problem(4, horizon=2)
    exact = [least_risk(shorter, prior, 1) + 2 * problem.delay_cost for prior in priors]
    policy = deadline.solve(problem)
    assert_allclose(policy.risk(priors, 1, 2), exact, atol=1e-12)
    assert (policy.decide(priors, 1, 4).delay == 0).all()
    assert (policy.decide(priors, 1, 1, earliest=2).delay >= 2).all()


@slow
def test_a_coarse_grid_is_refined_or_owned_up_to():
    problem = changed(random_problem(2), sample_cost=1e-3, delay_cost=1e-4)
    coarse = jax.jit(lambda problem: deadline.solve(problem, points=128, tolerance=2e-3))(problem)
    assert coarse.status == Status.NOT_CONVERGED
    priors = np.linspace(0.001, 0.999, 500)
    (lower, upper), found = coarse.bounds(priors, 0), coarse.decide(priors, 0)
    wide = np.asarray(1 - lower / upper)
    assert np.isnan(found.risk[wide > 2.01e-3]).all()
    assert_array_equal(np.isnan(found.risk), found.action == -1)
    assert 0 < np.isnan(found.risk).sum() < (wide > 1.99e-3).sum() + 1
    for index in (wide.argmax(), 250):
        assert lower[index] <= least_risk(problem, priors[index], 0) <= upper[index] + 1e-12
    refined = deadline.solve(problem, points=128, tolerance=2e-3)
    assert (refined.status, refined.points > 128, refined.gap <= 2e-3) == (Status.OK, True, True)


@pytest.mark.slow
def test_derivatives_are_those_of_the_enumerated_risk():
    problem, prior = random_problem(2, waived=True), 0.45
    risk = lambda problem, prior: deadline.solve(problem).risk(prior, 0)  # noqa: E731
    gradient = jax.grad(risk, (0, 1))(problem, prior)
    parts, outcomes = (
        f(prior, 0) for f in (deadline.solve(problem).risk_parts, deadline.solve(problem).outcomes)
    )
    assert outcomes.sample > 1
    assert_allclose(sum(parts), risk(problem, prior))
    assert_allclose(outcomes, [getattr(gradient[0], name) for name in COSTS])

    random = np.random.default_rng(0)
    for name in ("kernel_0", "kernel_1", "hazard", *COSTS):
        value = np.asarray(getattr(problem, name))
        step = 1e-6 * random.normal(size=value.shape)
        step = step - step.mean(1, keepdims=True) if value.ndim == 2 else step
        up, down = (
            least_risk(changed(problem, **{name: value + s}), prior, 0) for s in (step, -step)
        )
        assert_allclose((getattr(gradient[0], name) * step).sum(), (up - down) / 2, 1e-6, 1e-14)
    up, down = (least_risk(problem, prior + step, 0) for step in (1e-6, -1e-6))
    assert_allclose(gradient[1], (up - down) / 2e-6, 1e-6)


@slow
def test_second_derivatives_and_batches_of_gradients():
    problem = random_problem(2)

    def risk(scale):
        return deadline.solve(changed(problem, hazard=scale * problem.hazard)).risk(0.45, 0)

    def exact(scale):
        return least_risk(changed(problem, hazard=scale * problem.hazard), 0.45, 0)

    scales, h = np.array([0.5, 1.0]), 1e-4
    found = jax.jit(jax.vmap(jax.jacfwd(jax.value_and_grad(risk))))(scales)
    for scale, first, second in zip(scales, *found, strict=True):
        assert_allclose(first, (exact(scale + h) - exact(scale - h)) / (2 * h), 1e-6)
        assert_allclose(
            second, (exact(scale + h) - 2 * exact(scale) + exact(scale - h)) / h**2, 1e-4
        )


@slow
def test_vmap_keeps_each_setting_apart():
    problem, costs = random_problem(2), np.array([0.05, -1, 0.4])
    exact = [[least_risk(changed(problem, sample_cost=c), m, 0) for m in (0.3, 0.6)] for c in costs]
    policies = jax.vmap(lambda cost: deadline.solve(changed(problem, sample_cost=cost)))(costs)
    assert_array_equal(policies.status, [Status.OK, Status.BAD_PROBLEM, Status.OK])
    assert_allclose(
        policies.risk([0.3, 0.6], 0), np.where(costs[:, None] < 0, np.nan, exact), nan_expected=True
    )


@slow
def test_a_sweep_refines_what_needs_it():
    problem, costs = changed(random_problem(2), delay_cost=1e-4), np.array([[1e-3], [100]])
    found = deadline.sweep(problem, [0.4, 0.9], 0, sample_cost=costs, points=128)
    exact = [
        [least_risk(changed(problem, sample_cost=c[0]), m, 0) for m in (0.4, 0.9)] for c in costs
    ]
    assert_allclose(found.risk, exact, rtol=1e-4)
    assert_allclose(found.lower, exact, rtol=1e-3)
    assert_array_equal(found.action[:, 0] == Action.SAMPLE, [True, False])
    assert (found.status == Status.OK).all()


def test_bad_traced_situations_spoil_only_themselves():
    policy = deadline.solve(random_problem(2))
    priors, states, times = [0.4, 1.1, 0.4, 0.4, np.nan], [0, 0, 3, 0, 0], [0, 0, 0, 5, 0]
    found = jax.jit(lambda *s: policy.decide(*s))(*map(np.array, (priors, states, times)))
    assert_allclose(
        found.risk, [least_risk(policy.problem, 0.4, 0), *[np.nan] * 4], nan_expected=True
    )
    assert_array_equal(found.action[1:], -1)


@pytest.mark.parametrize("waived", [pytest.param(False, marks=slow), True])
def test_the_continuation_set_and_the_table_agree_with_decisions(waived):
    problem = changed(
        random_problem(2, waived=waived), delay_cost=0.3, event_cost=0.1, hazard=[0.3, 0.5, 0.8]
    )
    policy, beliefs = deadline.solve(problem), np.linspace(0.001, 0.999, 136)[:, None, None]
    found = policy.decide(beliefs, np.arange(3), np.arange(5)[:, None])
    lower, upper, resumes = policy.continuation()
    assert_array_equal(found.delay > 0, (lower < beliefs) & (beliefs < upper) | (beliefs > resumes))
    assert (resumes < 1).any() == waived
    # Waiving the delay cost makes the set grow for a while; otherwise it only shrinks.
    assert (np.diff(upper - lower + 1 - resumes, axis=0) > 1e-9).any() == waived
    # At the horizon, 1 is declared from C0/(C0 + C1) up.
    even = problem.false_alarm_cost / (problem.false_alarm_cost + problem.miss_cost)
    assert_allclose([lower[-1], upper[-1]], even)

    table = deadline.regions(policy)
    assert_allclose((table.belief_to - table.belief_from).sum(), 5 * 3)
    for time, state, start, end, action, delay in zip(*table, strict=True):
        inside = (start < beliefs.ravel()) & (beliefs.ravel() < end)
        assert (np.asarray(found.action)[inside, time, state] == action).all()
        assert (np.asarray(found.delay)[inside, time, state] == delay).all()


@slow
@pytest.mark.parametrize(("states", "horizon"), [(10, 100), (27, 9)])
@pytest.mark.computes_much
def test_large_problems_agree_with_a_solver_that_skips_no_delay(states, horizon, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.deadline import walk
    from benchmarks.deadline_numpy import ported, textbook

    problem = walk(states, horizon)
    policy = deadline.solve(problem)
    odds = np.asarray(policy.plans.grid.odds)
    expected = textbook(problem, odds)
    found = np.array(policy.bounds(odds / (1 + odds), np.arange(states)[:, None])) * (1 + odds)
    assert_allclose(found[0], expected[0], rtol=1e-11)
    assert_allclose(found[1], expected[1], rtol=2e-4)
    assert_allclose(ported(problem, odds), expected, rtol=1e-11)
    assert_allclose(found[0], found[1], rtol=1e-3)
    if horizon == 100:
        with jax.enable_x64(False):
            single = deadline.solve(walk(states, horizon))
            assert single.gap.dtype == np.float32
            assert_allclose(single.bounds(odds / (1 + odds), 2), found[:, 2] / (1 + odds), 2e-5)


@slow
def test_with_no_time_left_one_declares():
    policy = deadline.solve(random_problem(0, states=1, horizon=0))
    costs = policy.problem.miss_cost * PRIORS, policy.problem.false_alarm_cost * (1 - PRIORS)
    assert_allclose(policy.risk(PRIORS, 0), np.minimum(*costs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: deadline.solve(p).risk(1.5, 0), "prior must be from 0 to 1, but is 1.5"),
        (lambda p: deadline.solve(p).risk(0.5, [0, -1]), r"state .* 0 to 2, .* index \[1\]"),
        (lambda p: deadline.solve(p).risk(0.5, 0.5), "state must be a whole number"),
        (lambda p: deadline.solve(p).risk(0.5, 0, 5), "time must be a whole number from 0 to 4"),
        (lambda p: deadline.solve(p).risk([0.5] * 2, [0] * 3), r"broadcast together: prior \(2,\)"),
        (lambda p: deadline.solve(p).decide(0.5, 0, 3, earliest=2), "earliest must be at most"),
        (lambda p: deadline.solve(p, points=0), "points must be"),
        (lambda p: deadline.solve(p, tolerance=0), "tolerance must be positive"),
        (lambda p: deadline.solve(p, interval=5), "interval must be .* 1 to 4"),
        (lambda p: deadline.solve(changed(p, miss_cost=-1)), "miss_cost must be"),
        (lambda p: deadline.solve(random_problem(0, 200, 10_000)), "do not fit"),
        (lambda p: deadline.sweep(p, 0.5, 0, hazard=[0.1]), "hazard is not a cost"),
        (lambda p: deadline.sweep(p, 0.5, 0, miss_cost=[1, -1]), r"miss_cost .* index \[1\]"),
        (
            lambda p: jax.vmap(lambda c: deadline.solve(changed(p, miss_cost=c)))(np.ones(10**7)),
            "use deadline.sweep",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_problem(2))


@pytest.mark.slow
def test_a_long_horizon_is_solved_only_until_it_settles():
    def stated(sample_cost):
        kernels = [[0.9, 0.1], [0.3, 0.7]], [[0.7, 0.3], [0.1, 0.9]]
        costs = {"false_alarm_cost": 10, "miss_cost": 12, "delay_cost": 0.05, "event_cost": 14}
        return deadline.Problem(*kernels, 0.01, 1100, sample_cost=sample_cost, **costs)

    def solved(sample_cost):
        return deadline.solve(stated(sample_cost), points=128, tolerance=0.1)

    short, whole = solved(0.1), jax.jit(solved)(0.1)  # a trace cannot stop early
    assert (len(short.plans.moves), len(whole.plans.moves)) == (513, 1101)
    where = (0.4, 0, np.array([0, 300, 586, 588, 590, 1000, 1095, 1100]))
    (lower, upper), expected = short.bounds(*where), whole.bounds(*where)
    assert_allclose(lower, expected.lower, rtol=1e-7)
    assert_allclose(upper, expected.upper, rtol=1e-4)
    assert_allclose(short.continuation(), whole.continuation(), rtol=1e-3)
    found, expected = deadline.regions(short), deadline.regions(whole)
    for name in ("time", "state", "action", "delay"):
        assert_array_equal(getattr(found, name), getattr(expected, name))
    assert_allclose(deadline.sweep(stated(0.1), 0.4, 0, points=128, tolerance=0.1).risk, upper[0])
    runs = deadline.simulate(jax.random.key(0), short, 0.4, 0, 4000)
    assert abs(runs.risk.value - upper[0]) < 3 * runs.risk.error
    samples = jax.grad(lambda cost: solved(cost).risk(0.4, 0))(0.1)
    assert abs(runs.samples.mean() - samples) < 3 * runs.samples.std() / 4000**0.5
