"""The stated tolerance is a bound under `jit`, where nothing is solved again."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shapes
from comparisons import assert_allclose
from oracles import forward_equation
from scipy import integrate, stats

from jaxattn import ddm

STATED = {"atol": 1e-4, "rtol": 2e-5}
STATED_VARYING = {"atol": 5e-4, "rtol": 1e-4}
STATED_FLOAT32 = {"atol": 2e-3, "rtol": 1e-3}
BOTH = np.array([0, 1])


@eqx.filter_jit
def traced(model, rt, choice):
    return model.log_prob(rt, choice)


def forward(name, parameters, drift, start, t, **options):
    def part(which):
        return lambda t: shapes.BY_HAND[name](t, *parameters)[which]

    return forward_equation.log_density(part(0), part(1), drift, start, [t], **options)[0]


@pytest.mark.parametrize(
    ("name", "parameters", "drift", "start", "t", "expected"),
    [
        ("hyperbolic", (0.0066935, 3.74221), -1.35226, 2.46347, 0.56179, -6.37344),
        ("weibull", (3.044, 1.068, 0.276), 0.26, 2.59, 0.4285, -15.47434),
    ],
)
@pytest.mark.slow
def test_a_steep_boundary_passes_a_biased_start(name, parameters, drift, start, t, expected):
    exact = forward(name, parameters, drift, start, t, nodes=160)[1]
    assert_allclose(exact, expected, **STATED)
    model = ddm.DDM(drift, shapes.build(name, parameters), start=start)
    assert_allclose(traced(model, t, 1), exact, **STATED)


@pytest.mark.slow
def test_the_gradient_in_a_shadow():
    @jax.jit
    @jax.value_and_grad
    def density(x):
        return ddm.DDM(-1.0, ddm.Hyperbolic(x[0], x[1]), start=x[2]).log_prob(0.5, BOTH).sum()

    x, steps = np.array([0.05, 6.0, 3.0]), 1e-4 * np.eye(3)
    differences = [(density(x + step)[0] - density(x - step)[0]) / 2e-4 for step in steps]
    assert_allclose(density(x)[1], differences, rtol=1e-3)


def over_starts(single, start, width, count=4000):
    """Return the log of a density's mean over a range of starts, by Simpson's rule."""
    starts = start + width * np.linspace(-0.5, 0.5, count + 1)
    return np.log(integrate.simpson(np.exp(single(starts[:, None])), x=starts, axis=0) / width)


@pytest.mark.parametrize("float64", [True, False])
def test_a_wide_range_of_starts_on_its_own_data(float64):
    model = ddm.DDM(1.0, ddm.Constant(1.0), start_range=1.8)
    rt, choice, _ = jax.device_get(ddm.simulate_paths(jax.random.key(0), model, 2000))
    early = np.argsort(rt)[:400:4]
    expected = over_starts(
        lambda z: ddm.DDM(1.0, ddm.Constant(1.0), start=z).log_prob(rt[early], choice[early]),
        0,
        1.8,
    )
    with jax.enable_x64(float64):
        found = np.asarray(traced(ddm.DDM(1.0, ddm.Constant(1.0), start_range=1.8), rt, choice))
    assert np.isfinite(found).all()
    assert_allclose(found[early], expected, **(STATED if float64 else STATED_FLOAT32))


def test_a_range_of_starts_that_nearly_fills_the_interval():
    drift, boundary, t = 2.9027246, ddm.Linear(2.4055101, 1.446134), 0.0061072
    expected = over_starts(
        lambda z: ddm.DDM(drift, boundary, start=z).log_prob(t, 1), 0.6247479, 3.4992421
    )
    assert_allclose(expected, 0.7172, atol=1e-4)
    model = ddm.DDM(drift, boundary, start=0.6247479, start_range=3.4992421)
    assert_allclose(traced(model, t, 1), expected[0], **STATED)


def test_a_boundary_shuts_within_the_range_of_non_decision_times():
    boundary, rt = ddm.Linear(1.5, 10.0), np.array([0.05, 0.14, 0.3, 0.44])
    t = np.linspace(0, 0.15, 30_001)
    density = np.exp(ddm.DDM(1.2, boundary, start=-1.0).log_prob(t[:, None, None], BOTH))
    mass = integrate.cumulative_simpson(density, x=t, axis=0, initial=0)[:, 0]
    moment = integrate.cumulative_simpson(mass, x=t, axis=0, initial=0)

    def at(table, times):
        return np.stack([np.interp(times, t, column) for column in table.T], -1)

    model = ddm.DDM(1.2, boundary, start=-1.0, non_decision=0.15, non_decision_range=0.3)
    expected = (at(mass, rt) - at(mass, rt - 0.3)) / 0.3
    assert_allclose(traced(model, rt[:, None], BOTH), np.log(expected), **STATED)
    after = np.maximum(rt - 0.15, 0)[:, None] * mass[-1]
    expected = (at(moment, rt) + after - at(moment, rt - 0.3)) / 0.3
    assert_allclose(model.cdf(rt[:, None], BOTH), expected, rtol=1e-4)


class Pulse(ddm.Drift):
    width: jax.Array

    def __call__(self, t, x):
        return 0.5 + 0.5 * jax.scipy.stats.norm.pdf(t, 0.83, self.width) + 0 * x


def pulsed(width, t):
    def drift(t, x):
        return 0.5 + 0.5 * stats.norm.pdf(t, 0.83, width) + 0 * x

    kinks = 0.83 + width * np.arange(-6, 7, 3)
    return forward("constant", [1.5], drift, 0.0, t, kinks=kinks, nodes=70)


@pytest.mark.slow
def test_a_brief_pulse_in_a_users_drift():
    widths = np.array([0.005, 0.015, 0.04])
    expected = np.array([pulsed(width, 2.0) for width in widths])
    model = ddm.DDM(Pulse(jnp.asarray(widths[:, None])), ddm.Constant(1.5))
    assert_allclose(traced(model, 2.0, BOTH), expected, **STATED_VARYING)
    value, error = ddm.path_log_prob(jax.random.key(0), model, 2.0, BOTH, paths=16384)
    assert (np.abs(value - expected) < 3 * error).all()
    # The briefest pulse gives a few paths most of the weight, so more paths hardly help it.
    assert (error < np.array([[0.1], [0.05], [0.02]])).all()


@pytest.mark.slow
def test_paths_do_not_step_over_a_pulse():
    def kicked(t, x):
        return 200 * jax.scipy.stats.norm.pdf(t, 0.83, 0.002)

    rt = ddm.simulate_paths(jax.random.key(0), ddm.DDM(kicked, ddm.Constant(6.0)), 100).rt
    assert_allclose(rt, 0.83 + 0.002 * stats.norm.ppf(0.03), atol=1e-3)


def test_paths_end_under_a_boundary_that_shuts_before_a_switch():
    model = ddm.DDM(ddm.Piecewise([1.0, -1.0], [0.6]), ddm.Linear(4.0, 8.0))
    assert (ddm.simulate_paths(jax.random.key(0), model, 100).rt < 0.5).all()


@pytest.mark.slow
def test_a_leak_with_switches_under_a_high_boundary():
    drifts, switches = [2.659039, -2.269333, -3.098934, -0.85202], [0.018082, 0.087026, 1.167454]
    drift = ddm.Leaky(ddm.Piecewise(drifts, switches), 2.16051)
    model = ddm.DDM(drift, ddm.Hyperbolic(0.123737, 0.226082), start=-0.276746)
    assert_allclose(traced(model, 1.711839, 1), -13.2956, **STATED_VARYING)


@pytest.mark.slow
def test_a_small_survey(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import densities

    result = densities.survey("linear", "all spreads", 40)
    assert (result.errors(result.finer) <= 1).all()
    assert not result.own_failures.any()
    assert densities.confirm(result) <= 1


QUERIES = {
    "log_prob": lambda model, x: model.log_prob(x, 1),
    "cdf": lambda model, x: model.cdf(x, 0),
    "quantile": lambda model, x: model.quantile(x),
    "given_time": lambda model, x: ddm.given_time(model, x).accuracy,
    "path_log_prob": lambda model, x: (
        ddm.path_log_prob(jax.random.key(0), model, x, 1, paths=64).value
    ),
}


@pytest.mark.parametrize(
    ("query", "kind"),
    [
        ("log_prob", "straight"),
        ("given_time", "straight"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                ("log_prob", "curved"),
                ("log_prob", "switching"),
                ("cdf", "straight"),
                ("quantile", "straight"),
                ("path_log_prob", "straight"),
            ]
        ),
    ],
)
def test_a_failed_element_can_be_masked_out_of_a_gradient(query, kind):
    @jax.jit
    def masked(shared, own, mask):
        def total(shared):
            drift, height, noise, delay, lapse, x = shared[:, None] + own
            drift = (
                ddm.Piecewise(drift[:, None] * np.r_[1, -1], [0.2])
                if kind == "switching"
                else drift
            )
            boundary = ddm.Hyperbolic(height, 0.3) if kind == "curved" else ddm.Constant(height)
            values = QUERIES[query](ddm.DDM(drift, boundary, noise, 0.0, delay, lapse), x)
            return jnp.where(mask, values, 0).sum(), values

        return jax.grad(total, has_aux=True)(shared)

    shared, good = np.array([0.7, 1.1, 0.9, 0.1, 0.02, 0.6]), np.zeros((6, 7))
    # Each element but the first has one bad input.
    own = np.where(np.eye(6, 7, 1), [0, np.nan, -2, -0.9, np.inf, 2, np.nan], 0)
    first = np.arange(7) == 0
    gradient, values = masked(shared, own, first)
    assert np.isnan(values[1:]).all()
    assert np.abs(gradient).max() > 0.01
    assert_allclose(gradient, masked(shared, good, first)[0], rtol=1e-9)
    assert np.isnan(masked(shared, own, np.ones(7, bool))[0]).any()
