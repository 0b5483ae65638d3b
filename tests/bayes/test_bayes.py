import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_array_equal
from numpyro import distributions, infer
from preparing import prepare
from scipy import stats

import jaxattn
from jaxattn import bayes, ddm
from jaxattn.bayes import approximation, diagnostics, effects, predictive
from jaxattn.bayes.hierarchy import Hierarchy, Point
from jaxattn.bayes.run import named
from jaxattn.bayes.target import Target

# ArviZ is imported by `bayes`, which silences its daily announcement.
arviz = sys.modules["arviz"]


def series(t, upper, drift, height):
    """The density under a constant boundary, from its sine series."""
    t, k = np.asarray(t, float)[..., None], np.arange(1, 160, 2)
    terms = k * np.sin(k * np.pi / 2) * np.exp(-((k * np.pi / (2 * height)) ** 2) * t / 2)
    tilt = np.exp(np.where(upper, 1, -1) * drift * height - drift**2 * t[..., 0] / 2)
    return np.pi / (2 * height) ** 2 * terms.sum(-1) * tilt


def series_survival(t, drift, height):
    k = np.arange(1, 160, 2)
    rates = (k * np.pi / (2 * height)) ** 2 / 2 + np.asarray(drift)[..., None] ** 2 / 2
    terms = k * np.sin(k * np.pi / 2) * np.exp(-rates * t) / rates
    return np.pi / (2 * height) ** 2 * terms.sum(-1) * 2 * np.cosh(drift * height)


def simulated(model, shape, seed=0, **columns):
    rt, choice = model.sample(jax.random.key(seed), shape)
    columns |= {"rt": rt, "choice": choice}
    return pd.DataFrame({name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()})


def test_the_distribution_scores_responses_and_time_outs():
    drift = np.array([-0.4, 0.3, 1.0])
    responses = bayes.Responses(ddm.DDM(drift, ddm.Constant(1.2), non_decision=0.2), deadline=2)
    assert (responses.batch_shape, responses.event_shape) == ((3,), (2,))
    # A time-out may have no time, and a response after the deadline is one too.
    value = np.array([[[0.9, 1]], [[1.4, 0]], [[2, -1]], [[np.nan, -1]], [[2.5, 1]]])
    late = series_survival(1.8, drift, 1.2)
    expected = np.log([series(0.7, True, drift, 1.2), series(1.2, False, drift, 1.2), *[late] * 3])
    assert_allclose(responses.log_prob(value), expected, atol=1e-6)
    assert_allclose(responses.log_prob(value[:2].tolist()), expected[:2], atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: bayes.Responses(model.boundary), "model must be a ddm.DDM"),
        (lambda model: bayes.Responses(model, 0), "deadline must be positive"),
        (lambda model: bayes.Responses(model, [1, 2, 3]), "do not broadcast"),
        (lambda model: bayes.Responses(model).log_prob([1.0, 1, 0]), "last axis of 2"),
        (lambda model: bayes.Responses(model).log_prob([1.0, -1]), "give Responses a deadline"),
        (lambda model: bayes.Responses(model, 3).log_prob([1.0, 2]), "choice must be 1"),
    ],
)
def test_the_distribution_refuses_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build(ddm.DDM([0.1, 0.2], ddm.Constant(1.0)))


@pytest.mark.slow
@pytest.mark.parametrize("double", [True, False])
def test_the_distribution_works_in_plates_and_under_a_trace(double):
    def model(observed=None):
        drift = numpyro.sample("drift", distributions.Delta(0.5))
        with numpyro.plate("subject", 2, dim=-2):
            heights = ddm.Constant(jnp.array([[0.8], [1.3]]))
            with numpyro.plate("trial", 500, dim=-1):
                numpyro.sample("y", bayes.Responses(ddm.DDM(drift, heights), 1.0), obs=observed)

    def log_density(drift, observed):
        sites = numpyro.handlers.trace(numpyro.handlers.substitute(model, {"drift": drift}))
        return (
            jax.tree.map(lambda leaf: leaf, sites.get_trace(observed)["y"]["fn"])
            .log_prob(observed)
            .sum()
        )

    with jax.enable_x64(double):
        drawn = np.asarray(infer.Predictive(model, num_samples=20)(jax.random.key(0))["y"])
        slope = jax.jit(jax.grad(log_density))(0.5, drawn[0, :, :, :])
    assert drawn.shape == (20, 2, 500, 2)
    assert drawn.dtype == (np.float64 if double else np.float32)
    late = drawn[..., 1] == -1
    assert (drawn[late][:, 0] == 1).all()
    expected = [series_survival(1.0, 0.5, height) for height in (0.8, 1.3)]
    assert_allclose(late.mean((0, 2)), expected, atol=0.015)

    def exact(drift):
        total = 0
        for (rt, choice), height in zip(drawn[0].astype(float).mT, (0.8, 1.3), strict=True):
            density = series(rt, choice == 1, drift, height)
            total += np.log(
                np.where(choice < 0, series_survival(1.0, drift, height), density)
            ).sum()
        return total

    assert slope == pytest.approx((exact(0.501) - exact(0.499)) / 0.002, abs=0.02)


@pytest.fixture(scope="module")
def alone(study):
    """One subject, with a free drift and height and a prior of our own."""
    trials = study[study["subject"] == 1][:40]
    priors = {"drift": distributions.Normal(0.2, 0.5), "height": distributions.Uniform(0.5, 3)}
    options = {"drift": "0 + value", "non_decision": 0.2, "lapse": 0, "boundary": "constant"}
    return trials, bayes.fit(trials, priors=priors, draws=1500, **options)


def test_a_posterior_matches_one_on_a_grid(alone):
    trials, posterior = alone
    slopes, heights = np.linspace(-0.6, 1.8, 61), np.linspace(0.7, 1.8, 56)
    t, upper, value = trials["rt"] - 0.2, trials["choice"] == 1, trials["value"].to_numpy()
    densities = [series(t, upper, slopes[:, None] * value, height) for height in heights]
    weights = np.prod(densities, axis=-1) * stats.norm(0.2, 0.5).pdf(slopes)
    weights /= weights.sum()

    assert posterior.status == "converged"
    summary = posterior.summary()
    for name, grid in (("drift[value]", slopes), ("height", heights[:, None])):
        mean = (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert summary.loc[name, "mean"] == pytest.approx(mean, abs=0.06 * sd)
        assert summary.loc[name, "sd"] == pytest.approx(sd, rel=0.05)
    assert "Prior: height ~ Uniform(low=0.5, high=3)" in repr(posterior)


def test_arviz_gets_each_trials_likelihood(alone):
    trials, posterior = alone
    data = posterior.to_arviz()
    draw = {name: data.posterior[name][2, 7].item() for name in ("drift", "height")}
    drift = draw["drift"] * trials["value"].to_numpy()
    expected = series(trials["rt"] - 0.2, trials["choice"] == 1, drift, draw["height"])
    assert_allclose(data.log_likelihood["response"][2, 7], np.log(expected), atol=1e-8)
    assert data.posterior["drift_term"].values.tolist() == ["value"]
    assert (arviz.loo(data, pointwise=True).pareto_k < 0.7).sum() == 40
    assert list(arviz.summary(data).index) == ["height", "drift[value]"]


def test_leave_one_out_agrees_with_plain_importance_sampling(alone):
    _, posterior = alone
    data = posterior.to_arviz(posterior_predictive=False)
    each = data.log_likelihood["response"].values.reshape(-1, 40)
    expected = -np.log(np.exp(-each).mean(0))
    (run,) = posterior.runs.values()
    found = predictive.leave_one_out(posterior.study, run, posterior.resolution)
    assert_allclose(found["elpd_loo"], expected.sum(), atol=0.05)
    assert found["influential"] == 0


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"r_hat": 1.011}, "not_converged"),
        ({"r_hat": np.nan}, "not_converged"),
        ({"ess_tail": 399}, "not_converged"),
        ({"divergences": 1}, "divergent"),
        ({"numerical_error": 0.06}, "inaccurate"),
        ({"numerical_error": np.nan}, "inaccurate"),
    ],
)
def test_a_run_that_fails_a_check_gives_no_estimates(alone, fault, status):
    good = alone[1]
    run = good.runs["constant"]._replace(diagnostics=good.diagnostics._replace(**fault))
    bad = dataclasses.replace(good, runs={"constant": run})
    assert repr(bad).startswith(f"Status: {status}.")
    assert bad.summary()[["mean", "sd", "lower", "upper"]].isna().all(axis=None)
    for method in (bad.to_arviz, bad.simulate):
        with pytest.raises(ValueError, match=f"this run is {status}"):
            method()
    assert bad.to_arviz(log_likelihood=False, unconverged=True).posterior.attrs["status"] == status


def test_a_stuck_or_stray_chain_fails_the_checks(alone):
    draws = alone[1].runs["constant"].draws[["height"]]
    assert diagnostics.worst(diagnostics.by_parameter(draws), np.zeros(1), 0).mixed
    for spoilt in (draws * 0 + 1, draws + 0.1 * (draws["chain"] == 0)):
        assert not diagnostics.worst(diagnostics.by_parameter(spoilt), np.zeros(1), 0).mixed


def target_of(trials, **options):
    prepared = prepare(trials, by="subject", boundary="constant", method="bayes", **options)
    return Target(dataclasses.replace(prepared, links=effects.links(prepared)), {}, 1)


@pytest.mark.parametrize("correlated", [False, True])
def test_the_change_of_coordinates_keeps_the_prior_whatever_the_approximation(study, correlated):
    shared = ["drift[Intercept]", "non_decision"]
    free = target_of(study, drift="value", non_decision_range=0, shared=shared).effects
    correlation = effects.correlation_prior(free, {}) if correlated else None
    hierarchy, random = Hierarchy(free, 3, correlation), np.random.default_rng(0)
    roots = random.normal(size=(3, 4, 4))
    guide = approximation.blank(hierarchy)._replace(
        slope=random.normal(size=(3, 4)), curvature=roots @ roots.mT
    )

    guide = guide._replace(bend=random.uniform(0.5, 2, guide.bend.shape))

    def natural(position):
        point = hierarchy.point(position, guide)
        values = [point.values[name] for parameter in free for name in parameter.priors]
        values += [point.values["correlation"][1, :1]] if correlated else []
        return jnp.concatenate([*values, point.rows[:, [0, 2]].ravel()]), point

    position = random.normal(size=hierarchy.size)
    jacobian, point = jax.jit(jax.jacfwd(natural, has_aux=True))(position)
    values, time = jax.tree.map(np.asarray, point.values), study["rt"].median()
    slope_scale = 2 / time**0.5 / study["value"].std(ddof=0)
    expected = [
        stats.lognorm(1, scale=time**0.5).logpdf(values["population_height"]),
        stats.halfnorm(scale=0.5).logpdf(values["spread_height"]),
        stats.norm(0, [2 / time**0.5, slope_scale]).logpdf(values["population_drift"]),
        stats.halfnorm(scale=slope_scale / 2).logpdf(values["spread_drift"]),
        stats.lognorm(1, scale=0.3 * time).logpdf(values["non_decision"]),
    ]
    rho = values["correlation"][1, 0] if correlated else 0
    # In two dimensions, LKJ(2) is a beta(2, 2) from -1 to 1.
    expected += [[stats.beta(2, 2, -1, 2).logpdf(rho)]] * correlated
    mean = [np.log(values["population_height"][0]), values["population_drift"][1]]
    spreads = np.r_[values["spread_height"], values["spread_drift"]]
    groups = stats.multivariate_normal(mean, np.outer(spreads, spreads) * [[1, rho], [rho, 1]])
    expected.append(groups.logpdf(point.rows[:, [0, 2]]))
    expected = np.concatenate(expected).sum() + np.linalg.slogdet(jacobian)[1]
    assert point.log_prior - 3 * np.log(2 * np.pi) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("subjects", "shared"),
    [(1, []), (3, []), (3, ["non_decision"])],
    ids=["alone", "own", "shared"],
)
def test_the_range_of_non_decision_time_is_reported_as_the_likelihood_caps_it(
    study, subjects, shared
):
    target = target_of(study[study["subject"] <= subjects], shared=shared)
    # One chain of two draws, of which the second has a range past twice the non-decision time.
    draws = dict.fromkeys(("height", "drift", "non_decision"), (0.1, 0.1))
    draws = {name: np.reshape(each, (1, 2, 1)) for name, each in draws.items()}
    draws["non_decision_range"] = np.reshape([0.15, 0.5], (1, 2, 1))
    values = {variable: draws[each.name] for each in target.effects for variable in each.priors}
    rows = np.stack([np.log(draws[each.name]).repeat(subjects, 2) for each in target.effects], -1)
    found = named(target, Point(None, values, rows, None))["non_decision_range"]
    assert_allclose(found.values.reshape(2, subjects), [[0.15] * subjects, [0.2] * subjects])
    kept = target.reported(rows[0])["non_decision_range"]
    assert_allclose(kept, [[0.15] * subjects, [0.2] * subjects])


def test_a_covariate_between_subjects_has_no_spread(study):
    trials = study.assign(patient=study["subject"] > 1)
    drift = target_of(trials, drift="value * patient").effects[1]
    assert [t for t, varies in zip(drift.terms, drift.varies, strict=True) if varies] == [
        "Intercept",
        "value",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervals": "bootstrap"}, "does not take --intervals"),
        ({"correlated": True, "shared": ["g", "h", "drift", "non_decision"]}, "needs two"),
        ({"method": "paths"}, "does not take method"),
        ({"rt": "time"}, "time"),
        ({"chains": 1}, "chains must be a whole number from 2"),
        ({"draws": 1.5}, "draws must be a whole number"),
        ({"target_accept": 1.0}, "target_accept must be"),
        ({"shared": "start"}, "--shared 'start' is not a fitted"),
        ({"priors": {"drift": None}}, "priors names 'drift'.*population_drift"),
        ({"priors": {"population_g": 1.0}}, "must be a continuous NumPyro distribution"),
        ({"priors": {"spread_g": distributions.Normal()}}, "allows values outside 0 to inf"),
        ({"priors": {"population_drift": distributions.Normal(np.zeros(3))}}, r"shape \(3,\)"),
        ({"drift": "C(rt)", "where": "subject == 1"}, "up to 40 coefficients"),
    ],
)
def test_what_cannot_be_fitted_is_refused(study, options, message):
    with pytest.raises(ValueError, match=message):
        bayes.fit(study, by="subject", **options)


@pytest.mark.slow
def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['arviz'] = None; import jaxattn; jaxattn.bayes"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "jaxattn[bayes]"' in done.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.computes_much
def test_a_hierarchy_with_time_outs_matches_nested_quadrature():
    truth = np.array([0.1, 0.5, 0.6, 0.9, 1.2])[:, None]
    sign, subject = np.tile([1, -1], 15), np.array(list("abcde"))[:, None]
    model = ddm.DDM(truth * sign, ddm.Constant(1.1), non_decision=0.3)
    trials = simulated(model, (5, 30), subject=subject, stimulus=(sign > 0) * 1)
    trials = trials.sample(frac=0.9, random_state=0)
    options = {"by": "subject", "stimulus": "stimulus", "deadline": 1.9, "lapse": 0}
    options |= {"boundary": "constant", "height": 1.1, "non_decision": 0.3}
    priors = {
        "population_drift": distributions.Normal(0, 1),
        "spread_drift": distributions.HalfNormal(0.5),
    }
    posterior = bayes.fit(trials, priors=priors, draws=1000, **options)

    drifts = np.linspace(-2, 3.5, 1101)

    def likelihoods(own):
        toward = own["choice"] == own["stimulus"]
        answered = series(own["rt"] - 0.3, toward, drifts[:, None], 1.1)
        return np.where(own["rt"] < 1.9, answered, series_survival(1.6, drifts[:, None], 1.1))

    by_subject = np.array([likelihoods(own).prod(1) for _, own in trials.groupby("subject")])
    means, spreads = np.linspace(-1, 2.2, 81), np.arange(0.01, 2, 0.02)
    population = stats.norm(means[:, None, None], spreads[:, None]).pdf(drifts)
    marginals = population @ by_subject.T
    weights = marginals.prod(-1) * stats.norm.pdf(means)[:, None] * stats.norm.pdf(spreads / 0.5)
    weights /= weights.sum()
    first = population @ (by_subject[0] * drifts) / marginals[..., 0]

    summary = posterior.summary()
    expected = {"population_drift": means[:, None], "spread_drift": spreads, "drift[a]": first}
    for name, grid in expected.items():
        row = summary.loc[name]
        assert row["mean"] == pytest.approx((weights * grid).sum(), abs=0.1 * row["sd"])
    # A funnel would hide the smallest spreads.
    data = posterior.to_arviz(posterior_predictive=False)
    small = (data.posterior["spread_drift"] < 0.1).mean().item()
    assert small == pytest.approx(weights[:, spreads < 0.1].sum(), abs=0.025)

    pointwise = data.log_likelihood["response"][0, 0].to_numpy()
    drift = data.posterior["drift"][0, 0].sel(subject=trials["subject"].to_numpy()).to_numpy()
    late = trials["rt"].to_numpy() >= 1.9
    assert late.sum() > 10
    assert_allclose(pointwise[late], np.log(series_survival(1.6, drift[late], 1.1)), atol=1e-5)
    repeats = posterior.simulate(200)
    assert (repeats["subject"][: len(trials)] == trials["subject"].to_numpy()).all()
    assert (repeats["choice"] == -1).mean() == pytest.approx(late.mean(), abs=0.06)
    right = repeats["choice"] == np.tile(trials["stimulus"], 200)
    assert right.mean() == pytest.approx(
        ((trials["choice"] == trials["stimulus"]) & ~late).mean(), abs=0.06
    )


@pytest.mark.slow
@pytest.mark.computes_much
def test_a_population_with_collapsing_boundaries_is_recovered():
    random, value = np.random.default_rng(0), np.tile([-1.5, -0.5, 0.5, 1.5], 50)
    truth = {"g": (0.6, 0.2), "h": (0.4, 0.3), "non_decision": (0.3, 0.15)}
    own = {name: m * np.exp(s * random.normal(size=(6, 1))) for name, (m, s) in truth.items()}
    drift = random.normal(0.7, 0.2, (6, 1))
    boundary = ddm.Hyperbolic(own["g"], own["h"])
    model = ddm.DDM(drift * value, boundary, 1, 0, own["non_decision"], 0.02, 5)
    trials = simulated(model, (6, 200), subject=np.arange(6)[:, None], value=value)
    options = {"by": "subject", "drift": "0 + value", "lapse_max": 5, "non_decision_range": 0}
    # Each step solves six curved boundaries, and two chains can meet the same checks as four.
    posterior = bayes.fit(trials, chains=2, **options)

    assert posterior.status == "converged"
    assert 0 < posterior.diagnostics.numerical_error < 1e-3
    summary = posterior.summary(0.99)
    for name, pair in (truth | {"drift[value]": (0.7, 0.2)}).items():
        for level, true in zip(("population", "spread"), pair, strict=True):
            assert (
                summary.loc[f"{level}_{name}", "lower"]
                < true
                < summary.loc[f"{level}_{name}", "upper"]
            )
    slopes = summary.loc[[f"drift[{subject}, value]" for subject in range(6)]]
    assert (abs(slopes["mean"] - drift.ravel()) < 3 * slopes["sd"]).all()
    assert (slopes["sd"] < 0.1).all()


@pytest.mark.slow
def test_a_short_run_is_not_converged_and_repeats_with_its_seed(study, tmp_path):
    options = {"by": "subject", "boundary": "linear", "warmup": 20, "draws": 20, "chains": 2}
    options |= {"non_decision": "C(value > 0)", "start": "0 + C(value > 0)", "lapse": "free"}
    first, second = (bayes.fit(study, shared="lapse", **options) for _ in range(2))
    assert first.status != "converged"
    jaxattn.save(first, tmp_path)
    assert pd.read_csv(tmp_path / "fits.csv")["mean"].isna().all()
    assert f"linear is {first.status}." in (tmp_path / "report.html").read_text("utf-8")
    assert jaxattn.load(tmp_path).status == first.status
    draws = [
        run.to_arviz(log_likelihood=False, unconverged=True).posterior for run in (first, second)
    ]
    assert draws[0]["log_non_decision"].dims == ("chain", "draw", "subject", "non_decision_term")
    assert draws[0]["lapse"].dims == ("chain", "draw")
    assert_array_equal(draws[0]["start"], draws[1]["start"])


@pytest.mark.parametrize("go_no_go", [False, True])
def test_the_likelihood_is_that_of_the_trials_as_they_were_recorded(study, go_no_go):
    silent = (study["choice"] == 0) & go_no_go
    trials = study.assign(rt=study["rt"].mask(silent)).query("subject < 3")
    options = {"drift": "0 + value", "deadline": 2.5, "rt_min": 0.6}
    target = target_of(trials, go_no_go=go_no_go, **options)
    prepared, free = target.study, target.effects
    assert [each.name for each in free] == ["height", "drift", "non_decision", "non_decision_range"]
    # The second subject's range is past its cap.
    values = np.array([[1.1, 0.6, 0.3, 0.2], [0.9, 0.4, 0.25, 0.8]])
    rows = np.where([True, False, True, True], np.log(values), values)
    densities = target.likelihood.by_trial(
        {n: target.coefficients(rows)[n] for n in prepared.coefficients}
    )

    kept, second = prepared.trials, prepared.trials.group_of_trial == 1
    drift = 0.4 * prepared.terms["drift"].matrix[second, 0]
    lapses = {"lapse": 0.02, "lapse_max": prepared.scales.lapse_max[1], "lapse_tail": 0.25}
    model = ddm.DDM(drift, ddm.Constant(0.9), 1, 0, 0.25, non_decision_range=0.5, **lapses)
    dropped, responded = model.cdf(np.array([[0.6], [2.5]]), 1 if go_no_go else None)
    answered = model.log_prob(kept.rt[second], kept.choice[second] == 1)
    expected = np.where(kept.timed_out[second], np.log(1 - responded), answered)
    assert_allclose(densities[second], expected - np.log(1 - dropped), atol=1e-5)
