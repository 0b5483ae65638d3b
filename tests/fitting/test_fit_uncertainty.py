"""Intervals, cross-validation and recovery studies."""

import jax
import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_frame_equal
from lapses import default_lapses
from scipy import optimize, stats

import jaxattn
from jaxattn import ddm
from jaxattn._numerics import batching

PLAIN = {"drift": "0 + value", "boundary": "constant", "non_decision_range": 0}


def drops_at_the_ends(fits, model_of, limits):
    """Hold each estimate at each end of its interval, and let SciPy fit the rest."""
    (rt, choice), rows = fits.trials(), fits.intervals
    loss = jax.jit(jax.value_and_grad(lambda x: -model_of(x).log_prob(rt, choice).sum()))
    drops = np.empty((len(rows), 2))
    for (i, side), end in np.ndenumerate(rows[["lower", "upper"]].to_numpy()):
        bounds = [(end, end) if j == i else limit for j, limit in enumerate(limits)]
        start = np.clip(rows.estimate, *np.transpose(bounds))
        best = optimize.minimize(loss, start, jac=True, bounds=bounds, method="SLSQP", tol=1e-10)
        drops[i, side] = best.fun + fits.table.log_likelihood[0]
    return drops


@pytest.mark.parametrize(("subject", "level"), [(1, 0.95), (2, 0.8), (3, 0.95)])
def test_profile_ends_are_where_the_likelihood_has_dropped(study, subject, level):
    trials = study[study.subject == subject]
    options = PLAIN | {"drift": "value", "boundary": "linear"}
    fits = jaxattn.fit(trials, **options, intervals="profile", level=level)
    value, lapses, rows = trials.value.to_numpy(), default_lapses(trials.rt), fits.intervals
    assert rows.parameter.tolist() == [
        "height",
        "rate",
        "drift[Intercept]",
        "drift[value]",
        "non_decision",
    ]
    drops = drops_at_the_ends(
        fits,
        lambda x: ddm.DDM(x[2] + x[3] * value, ddm.Linear(x[0], x[1]), 1, 0, x[4], **lapses),
        [(0.5, 3), (0, 0.6), (-1, 1), (0, 2), (0, 0.5)],
    )
    on_limit, allowed = rows[["lower", "upper"]].to_numpy() == 0, stats.chi2.ppf(level, 1) / 2
    assert_allclose(drops[~on_limit], allowed, atol=0.01)
    assert (drops[on_limit] < allowed).all()
    assert on_limit.sum() <= 1


@pytest.mark.slow
def test_profiles_of_a_curved_boundary_in_a_small_sample():
    truth = ddm.DDM(0.7, ddm.Exponential(1.8, 0.5), non_decision=0.3)
    rt, choice = truth.sample(jax.random.key(0), (128,))
    trials = pd.DataFrame({"rt": rt, "choice": choice})
    fits = jaxattn.fit(
        trials, boundary="exponential", lapse=0, non_decision_range=0, intervals="profile"
    )
    drops = drops_at_the_ends(
        fits,
        lambda x: ddm.DDM(x[2], ddm.Exponential(x[0], x[1]), non_decision=x[3]),
        [(0.7, 5), (0, 1.2), (0, 2), (0, float(rt.min()) - 0.02)],
    )
    inside = fits.intervals[["lower", "upper"]].to_numpy() > 0
    assert_allclose(drops[inside], 1.92073, atol=0.01)
    assert (drops[~inside] < 1.92073).all()


@pytest.mark.slow
def test_an_interval_with_no_end_is_infinite():
    # With only fast upper choices, the lower boundary may be any distance away.
    rt, choice = ddm.DDM(6.0, ddm.Constant(2.0)).sample(jax.random.key(0), (100,))
    options = {"boundary": "constant", "start": "free", "non_decision": 0, "lapse": 0}
    fits = jaxattn.fit(pd.DataFrame({"rt": rt, "choice": choice}), **options, intervals="profile")
    rows = fits.intervals.set_index("parameter")
    assert rows.upper["height"] == rows.upper["start"] == np.inf
    assert 4 < rows.lower["drift"] < 6 < rows.upper["drift"] < 8


def test_the_three_intervals_agree_in_a_regular_problem(study):
    options = PLAIN | {"non_decision": 0.3, "lapse": 0, "resamples": 400}
    wald, profile, bootstrap = (
        jaxattn.fit(study, **options, intervals=method).intervals
        for method in ("wald", "profile", "bootstrap")
    )
    reach, ends = (wald.upper - wald.lower).to_numpy()[:, None] / 2, ["lower", "upper"]
    assert (np.abs((profile[ends] - wald[ends]) / reach) < 0.06).all(axis=None)
    assert (np.abs((bootstrap[ends] - wald[ends]) / reach) < 0.25).all(axis=None)


def test_resamples_depend_on_the_seed_alone(study, monkeypatch):
    options = PLAIN | {
        "by": "subject",
        "intervals": "bootstrap",
        "resamples": 50,
        "shared": "non_decision",
    }
    first = jaxattn.fit(study, **options).intervals
    assert (first.lower < first.estimate).all()
    assert (first.estimate < first.upper).all()
    assert first[first.parameter == "non_decision"].lower.nunique() == 1
    assert not np.allclose(jaxattn.fit(study, **options, seed=1).intervals.lower, first.lower)
    monkeypatch.setattr(batching, "RESAMPLED_TRIAL", batching.Work(360 * 20, 10**6))
    assert_frame_equal(jaxattn.fit(study, **options).intervals, first)


def test_leaving_one_out_matches_separate_fits(study):
    trials, options = study.head(24), PLAIN | {"non_decision": 0.25, "lapse_max": 5}
    row = jaxattn.fit(trials, **options, folds=24).table.iloc[0]
    others = pd.concat({i: trials.drop(i) for i in range(24)}, names=["left_out", None])
    apart = jaxattn.fit(others, **options, by="left_out").table
    model = ddm.DDM(
        apart["drift[value]"] * trials.value, ddm.Constant(apart.height), 1, 0, 0.25, 0.02, 5
    )
    assert_allclose(
        row.cv_log_likelihood, model.log_prob(trials.rt, trials.choice).sum(), atol=2e-3
    )
    assert row.cv_log_likelihood < row.log_likelihood


def test_cross_validation_says_why_it_has_no_number(study):
    table = jaxattn.fit(study, **PLAIN, by="subject", folds=200).table
    assert table.cv_log_likelihood.isna().all()
    assert table.message.str.contains("too few trials").all()
    stray = study.assign(rt=study.rt.mask(study.index == 5, 0.05))
    row = jaxattn.fit(stray, **PLAIN, lapse=0, folds=3).table.iloc[0]
    assert row.cv_log_likelihood == -np.inf
    assert "held-out trial is impossible" in row.message


@pytest.mark.slow
def test_a_recovery_study():
    design = pd.DataFrame({"value": np.tile([-1.5, -0.5, 0.5, 1.5], 30)})
    truth = {"drift[value]": np.linspace(0.3, 1.5, 100), "height": 1.1, "non_decision": 0.3}
    found = jaxattn.recover(design, truth, **PLAIN, subjects=100, starts=1)
    summary = found.summary()
    assert list(summary.index) == list(truth)
    assert (summary.fitted == 1).all()
    assert summary.coverage.between(0.88, 1).all()
    assert (summary.bias.abs() < summary.rmse / 2).all()
    assert summary.correlation.isna().tolist() == [False, True, True]
    assert summary.correlation.iloc[0] > 0.9
    with pytest.raises(ValueError, match=r"must give height, drift\[value\], non_decision"):
        jaxattn.recover(design, {"height": 1}, **PLAIN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervals": "bca"}, "--intervals must be wald or profile or bootstrap"),
        ({"level": 95}, "such as 0.95"),
        ({"resamples": 5}, "--resamples must be a whole number from 50"),
        ({"folds": 1}, "--folds must be a whole number from 2"),
        ({"folds": 5, "method": "paths"}, "--method paths has no"),
    ],
)
def test_bad_options(study, options, message):
    with pytest.raises(ValueError, match=message):
        jaxattn.fit(study, **options)
