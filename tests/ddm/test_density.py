"""The log density, against stored references, a second method, and its own symmetries."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shapes
from comparisons import assert_allclose
from oracles import forward_equation

from jaxattn import ddm

CASES = json.loads((Path(__file__).parents[1] / "reference/first_passage.json").read_text())[
    "cases"
]
STATED = {"atol": 1e-4, "rtol": 2e-5}
STATED_FLOAT32 = {"atol": 2e-3, "rtol": 1e-3}
BOTH = np.array([0, 1])


def densities(name, parameters, start, drift, times, **options):
    model = ddm.DDM(drift, shapes.build(name, parameters), start=start, **options)
    return model.log_prob(np.asarray(times)[:, None], BOTH)


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case["boundary"] in ("hump", "weibull")))
        for case in CASES
    ],
    ids=lambda case: f"{case['boundary']}{case['parameters']}",
)
def test_reference_points(case, float64):
    # Cycled to one length, so that the cases share their compilations.
    t, choice, expected = (
        np.resize([point[key] for point in case["points"]], 14)
        for key in ("t", "choice", "log_density")
    )
    with jax.enable_x64(float64):
        boundary = shapes.build(case["boundary"], case["parameters"])
        found = ddm.DDM(case["drift"], boundary, start=case["start"]).log_prob(t, choice)
    assert found.dtype == (np.float64 if float64 else np.float32)
    assert_allclose(found, expected, **(STATED if float64 else STATED_FLOAT32))


@pytest.mark.parametrize("name", shapes.NAMES)
@pytest.mark.slow
def test_random_boundaries_match_the_forward_equation(name):
    for parameters, start, drift, times in shapes.at_random(name, 2):
        expected = forward_equation.log_density(
            lambda t, p=parameters: shapes.BY_HAND[name](t, *p)[0],
            lambda t, p=parameters: shapes.BY_HAND[name](t, *p)[1],
            drift,
            start,
            times,
        )
        assert_allclose(densities(name, parameters, start, drift, times), expected, **STATED)


@pytest.mark.parametrize("name", ["exponential", "hyperbolic", "weibull"])
@pytest.mark.slow
def test_default_resolution_under_jit_matches_a_finer_solve(name):
    def columns(cases):
        return [np.array(column) for column in zip(*cases, strict=True)]

    def solve(resolution, parameters, start, drift, times):
        boundary = shapes.build(name, parameters.T[:, :, None, None])
        start, drift = start[:, None, None], drift[:, None, None]
        model = ddm.DDM(drift, boundary, start=start, resolution=resolution)
        return model.log_prob(times[:, :, None] * np.array([0.1, 1]), BOTH)

    cases = columns(shapes.at_random(name, 40, seed=1))
    expected = solve(3, *cases)
    assert_allclose(jax.jit(solve, static_argnums=0)(1, *cases), expected, **STATED)
    with jax.enable_x64(False):
        assert_allclose(jax.jit(solve, static_argnums=0)(1, *cases), expected, **STATED_FLOAT32)


@pytest.mark.parametrize("name", shapes.NAMES)
def test_mirror_symmetry(name):
    for parameters, start, drift, times in shapes.at_random(name, 10, seed=2):
        mirrored = densities(name, parameters, -start, -drift, times)[:, ::-1]
        assert_allclose(
            densities(name, parameters, start, drift, times), mirrored, atol=1e-9, rtol=1e-9
        )


def test_scaling_of_space_and_time():
    for (g, h), start, drift, times in shapes.at_random("exponential", 10, seed=3):
        expected = densities("exponential", (g, h), start, drift, times)
        wider = densities("exponential", (g / 10, h), start / 10, drift / 10, times, noise=0.1)
        assert_allclose(wider, expected, atol=1e-9, rtol=1e-9)
        in_ms = densities(
            "exponential", (g, h / 1e3), start, drift / 1e3, times * 1e3, noise=1e-3**0.5
        )
        assert_allclose(in_ms + np.log(1e3), expected, **STATED)


@pytest.mark.parametrize("start", [0.0, 0.3, 0.995])
@pytest.mark.parametrize("flat", [ddm.Exponential, ddm.Hyperbolic])
def test_no_collapse_is_the_exact_series(flat, start):
    times = np.geomspace(1e-4, 50, 8)[:, None]
    expected = ddm.DDM(-3.0, ddm.Constant(1.0), start=start).log_prob(times, BOTH)
    assert_allclose(
        ddm.DDM(-3.0, flat(1.0, 0.0), start=start).log_prob(times, BOTH), expected, **STATED
    )


def test_density_is_zero_once_the_boundary_closes():
    found = ddm.DDM(3.0, ddm.Linear(1.0, 5.0)).log_prob(np.array([0.19, 0.2, 0.5, -1, np.inf]), 1)
    assert np.isfinite(found[0])
    assert np.isneginf(found[1:]).all()


def test_lapses_and_non_decision_time():
    rt = np.array([0.005, 0.5, 0.6, 4.5])
    decided = np.exp(ddm.DDM(1.0, ddm.Constant(1.0)).log_prob(rt - 0.3, 1))
    model = ddm.DDM(1.0, ddm.Constant(1.0), non_decision=0.3, lapse=0.1, lapse_max=4.0)
    assert_allclose(np.exp(model.log_prob(rt, 1)), 0.9 * decided + 0.1 / 8 * (rt < 4), rtol=1e-12)


def test_likelihood_is_smooth_in_non_decision_time():
    delays = np.linspace(0.5505, 0.554, 8)[:, None]
    model = ddm.DDM(0.8, ddm.Hyperbolic(0.6, 0.15), non_decision=delays)
    steps = np.diff(model.log_prob(np.array([0.8, 1.1, 2.0]), 1).sum(1))
    assert (steps < 0).all()
    assert np.abs(np.diff(steps)).max() < 0.01 * np.abs(steps).min()


def test_arrays_of_parameters_match_one_at_a_time():
    g, start, drift = np.array([0.5, 0.9]), np.array([[-0.2], [0.1], [0.4]]), np.array([0.3, -0.7])
    times = np.geomspace(0.1, 9, 8)
    together = ddm.DDM(drift, ddm.Hyperbolic(g, 0.2), start=start).log_prob(times[:, None, None], 1)
    for i, j in np.ndindex(3, 2):
        alone = densities("hyperbolic", (g[j], 0.2), start[i, 0], drift[j], times)[:, 1]
        assert_allclose(together[:, i, j], alone, rtol=1e-10)


def test_float32_inputs_stay_float32_when_float64_is_on():
    rt = jnp.array([0.5, 9.0], jnp.float32)
    found = ddm.DDM(0.5, ddm.Hyperbolic(0.6, 0.15)).log_prob(rt, np.array([1.0, 0.0]))
    assert found.dtype == np.float32
    assert_allclose(found[0], -0.8959145, **STATED_FLOAT32)
