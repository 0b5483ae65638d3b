"""Splines, and users' own boundaries and drifts, in a fit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_frame_equal, assert_same_fits
from scipy import interpolate, stats

import jaxattn
from jaxattn import ddm
from jaxattn._numerics import devices

CONSTANT = {"boundary": "constant", "non_decision_range": 0}


class Saturating(eqx.Module):
    most: float
    half: jax.Array

    def __call__(self, t, x, value):
        return self.most * value / (self.half + jnp.abs(value))


class Proportional(eqx.Module):
    slope: float

    def __call__(self, t, x, value):
        return self.slope * value


class Cautious(eqx.Module):
    first: float
    extra: float
    pace: float

    def __call__(self, t, careful):
        return (self.first + self.extra * careful) * jnp.exp(-self.pace * t)


class Network(eqx.Module):
    layers: eqx.nn.MLP

    def __init__(self, width):
        self.layers = eqx.nn.MLP("scalar", "scalar", width, 1, jnp.tanh, key=jax.random.key(0))

    def __call__(self, t, x, value):
        return self.layers(value)


class NetworkBoundary(Network):
    def __call__(self, t):
        return jnp.exp(self.layers(t))


def simulated(drift, boundary, **columns):
    rt, choice = ddm.DDM(drift, boundary, non_decision=0.3).sample(jax.random.key(0))
    return pd.DataFrame({"rt": rt, "choice": choice, **columns})


def test_a_spline_is_a_quintic_b_spline_that_levels_off():
    heights = np.array([1.5, 1.9, 1.2, 1.0, 0.4])
    t, spline = np.linspace(0, 3, 50), ddm.Spline(heights, 0.5, 3.0)
    logs = np.pad(np.log(heights), 3, "reflect", reflect_type="odd")
    line = np.arange(1, 4)
    logs[:3] = np.log(heights[0]) - np.diff(np.log(heights))[0] * line[::-1]
    logs[-3:] = np.log(heights[-1]) + np.diff(np.log(heights))[-1] * np.minimum(line, 2)
    expected = interpolate.BSpline(np.arange(-6, 11), logs, 5)(4 * np.log1p(2 * t) / np.log(7))
    assert_allclose(np.log(spline(t)), expected, atol=1e-12)
    assert spline(1e3) == spline(1e6)
    with pytest.raises(ValueError, match="heights must be positive"):
        ddm.Spline([1, -1], 1, 2)


@pytest.mark.slow
def test_an_own_drift_gives_what_its_formula_gives(study):
    factors = np.array([0.1, 0.9])

    class Weighted(Proportional):
        def __call__(self, t, x, value):
            return (self.slope * value * factors).sum()

    # JAX keeps a NumPy array in the precision of its first use, which must not reach the other.
    with jax.enable_x64(False):
        before = jax.jit(lambda value: Weighted(1.0)(0, 0, value))
        assert before(1.0) == 1
        own = jaxattn.fit(study, by="subject", drift=Weighted(1.0), **CONSTANT)
        assert jax.jit(lambda value: Weighted(2.0)(0, 0, value))(1.0) == 2
    usual = jaxattn.fit(study, by="subject", drift="0 + value", **CONSTANT).table
    names = {"drift.slope": "drift[value]", "se_drift.slope": "se_drift[value]", "aic": "aic"}
    assert_allclose(own.table[list(names)], usual[list(names.values())], rtol=2e-3)
    devices.forget_other_precision()
    total = own.model(group=2).log_prob(*own.trials(2)).sum()
    assert_allclose(total, usual.log_likelihood[1], atol=1e-4)


@pytest.mark.slow
def test_an_own_drift_is_bounded_shared_saved_and_loaded(tmp_path):
    value = np.tile([-3, -1, -0.3, 0.3, 1, 3], 500)
    trials = simulated(
        2 * value / (0.8 + abs(value)),
        ddm.Constant(1.0),
        value=value,
        subject=np.arange(3000) // 1000,
    )
    module = Saturating(1.0, jnp.array(2.0))
    options = {"by": "subject", "shared": "drift.half", "bound": {"drift.half": (0.01, 10)}}
    options |= {"intervals": "wald", "level": 0.997}
    fits = jaxattn.fit(trials, drift=module, **CONSTANT | options, out=tmp_path)
    for name, true in {"drift.most": 2, "drift.half": 0.8}.items():
        ends = fits.intervals[fits.intervals.parameter == name]
        assert ((ends.lower < true) & (true < ends.upper)).tolist() == [True] * 3
    assert fits.table["drift.half"].nunique() == 1

    bare = jaxattn.load(tmp_path)
    assert_same_fits(bare.table, fits.table)
    with pytest.raises(ValueError, match=r"jaxattn\.load\(folder, drift=\.\.\.\)"):
        bare.model(group=1)
    with pytest.raises(ValueError, match=r"not the one that was fitted, which has drift\.most"):
        jaxattn.load(tmp_path, drift=Proportional(1.0))
    assert_frame_equal(jaxattn.load(tmp_path, drift=module).simulate(), fits.simulate())


@pytest.mark.slow
def test_a_network_learns_a_drift_that_no_line_fits():
    value = np.random.default_rng(0).uniform(-2, 2, 2000)
    trials = simulated(value**2 - 1, ddm.Constant(1.0), value=value)
    fits = jaxattn.fit(trials, drift=Network(4), **CONSTANT, lapse=0, starts=1)
    row = fits.table.iloc[0]
    assert row.status == "converged"
    # A trial's information on its drift is its decision time, so this sum is at most chi-squared.
    misfit = ((fits.model().drift - (value**2 - 1)) ** 2 * (trials.rt.to_numpy() - 0.3)).sum()
    assert misfit < stats.chi2.ppf(0.999, 13)
    assert 2 + 3 < row.n_parameters < 2 + 13
    assert not fits.table.columns.str.contains("weight").any()


@pytest.mark.slow
def test_an_own_boundary_gives_what_its_formula_gives():
    careful = np.tile([0, 1], 256)
    trials = simulated(0.8, ddm.Exponential(1.2 + 0.6 * careful, 0.4), careful=careful)
    boundaries = [Cautious(1.0, 0.1, 0.2), "exponential"]
    fits = jaxattn.fit(trials, boundary=boundaries, g="careful", non_decision=0.3, starts=1)
    own, usual = fits.table.iloc[0], fits.table.iloc[1]
    assert own.boundary == "Cautious"
    names = {"boundary.first": "g[Intercept]", "boundary.extra": "g[careful]", "boundary.pace": "h"}
    names |= {f"se_{mine}": f"se_{theirs}" for mine, theirs in names.items()}
    assert_allclose(
        own[list(names)].astype(float), usual[list(names.values())].astype(float), rtol=2e-3
    )
    assert_allclose(own.log_likelihood, usual.log_likelihood, atol=1e-3)
    curves = fits.boundaries().set_index("boundary")[["height", "lower", "upper"]]
    assert_allclose(curves.loc["Cautious"], curves.loc["exponential"], rtol=5e-3)
    assert_allclose(
        fits.predictions["Cautious"].cdf, fits.predictions["exponential"].cdf, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("boundary", "numbers"), [("spline", 8), (NetworkBoundary(3), 10)], ids=["spline", "network"]
)
def test_a_boundary_of_no_assumed_shape_finds_a_hump(boundary, numbers):
    def hump(t):
        return (0.8 + 2 * t) * jnp.exp(-0.9 * t)

    trials = simulated(np.full(2048, 0.8), hump)
    fits = jaxattn.fit(trials, boundary=boundary, non_decision=0.3, lapse=0, starts=1)
    row, band = fits.table.iloc[0], fits.boundaries(0.999).query("0.2 < t < 2")
    assert row.status == "converged"
    assert ((band.lower < hump(band.t.to_numpy())) & (hump(band.t.to_numpy()) < band.upper)).all()
    assert (band.upper / band.lower < 1.4).all()
    assert 3.5 < row.n_parameters < numbers + 1
    assert_allclose(fits.model().log_prob(*fits.trials()).sum(), row.log_likelihood, atol=2e-3)


@pytest.mark.slow
def test_smoothness_trades_fit_for_simplicity():
    trials = simulated(np.full(2048, 0.8), ddm.Weibull(1.3, 2.0, 3.0))
    options = {"boundary": "spline", "non_decision": 0.3, "lapse": 0, "starts": 1}
    rough, chosen, stiff = (
        jaxattn.fit(trials, **options, smoothness=s).table.iloc[0] for s in (0.3, None, 1e6)
    )
    assert rough.log_likelihood > chosen.log_likelihood > stiff.log_likelihood + 20
    assert rough.n_parameters > chosen.n_parameters > stiff.n_parameters
    assert_allclose(stiff.n_parameters, 3, atol=0.02)
    early, late = ddm.Weibull(1.3, 2.0, 3.0)(chosen.typical_time * np.array([0.5, 2]))
    assert abs(chosen.fall - (1 - late / early)) < 3 * chosen.se_fall < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drift": lambda t: t}, r"must take \(t, x\), then any columns"),
        ({"boundary": lambda t: jnp.ones(2)}, "must return one number"),
        ({"boundary": lambda t: 0.0 * t}, "must be positive at time 0"),
        ({"boundary": Cautious(1.0, 0.1, 0.2)}, "no column 'careful'"),
        ({"boundary": {"linear": Cautious(1.0, 0.1, 0.2)}}, "Two boundaries would be called"),
        ({"drift": Network(200)}, "601 numbers to fit, and the limit is 500"),
        ({"drift": Proportional(1.0), "leak": "free"}, "Build them into it"),
    ],
)
def test_bad_modules_are_named(study, options, message):
    with pytest.raises(ValueError, match=message):
        jaxattn.fit(study, **options)
