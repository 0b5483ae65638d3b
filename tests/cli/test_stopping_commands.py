"""`jaxattn boundary` and `jaxattn simulate`, and fits of what the second writes."""

import shlex

import jax
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose
from typer.testing import CliRunner

import jaxattn
from jaxattn import ddm, stopping
from jaxattn.cli import boundary, fit, simulate
from jaxattn.cli.main import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (boundary, fit, simulate):
        monkeypatch.setattr(command, "configure_jax", lambda _: None)
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def suggested_fit(run, line):
    command = run(line).stdout.partition("To fit them: jaxattn ")[2].splitlines()[0]
    assert run(command).exit_code == 0
    return pd.read_csv("results/fits.csv")


def test_boundary_writes_the_optimal_rule(run):
    done = run("boundary --cost 0.05 --prior-sd 1 --until 20")
    assert "rises until t = 0.19" in done.stdout
    assert "is falling" in done.stdout
    table = pd.read_csv("results/boundary.csv", index_col="t")
    assert_allclose(table.loc[[0, 20], "signal_boundary"], [2.2196631, 0.47286127], rtol=1e-6)
    assert matplotlib.image.imread("results/boundary.png").std() > 0.05
    assert "--overwrite" in run("boundary --cost 0.05 --difference 1").stderr

    assert "is constant" in run("boundary --cost 0.05 --difference 1 --overwrite").stdout
    height = pd.read_csv("results/boundary.csv").signal_boundary[0]
    assert_allclose(height + np.sinh(height), 10)


@pytest.mark.slow
def test_boundary_with_a_deadline_and_a_lead(run):
    done = run("boundary --cost 0.05 --prior-sd 1 --deadline 2 --lead 3")
    assert "choose at once" in done.stdout
    table = pd.read_csv("results/boundary.csv", index_col="t")
    assert_allclose(table.loc[[0, 2], "belief_boundary"], [2.1692, 0], atol=5e-4)


@pytest.mark.slow
def test_fit_recovers_the_optimal_boundary_that_simulate_wrote(run):
    line = "simulate --boundary optimal --cost 0.1 --prior-sd 3 --noise 1.5 --trials 20000"
    found = suggested_fit(run, f"{line} --non-decision 0.3 --method paths").iloc[0]
    assert (found.status, found.monotone, found["drift[value]"]) == ("converged", False, 1)
    truth = {"cost": 0.1, "prior_sd": 3, "noise": 1.5, "non_decision": 0.3}
    assert_allclose(found[list(truth)].astype(float), list(truth.values()), rtol=0.15)


@pytest.mark.slow
def test_simulate_repeats_by_seed_and_fit_reads_it(run):
    line = "simulate --height 1.2 --drift 0.5 --drift -1 --subjects 2 --trials 3001 --noise 0.8"
    found = suggested_fit(run, line)
    assert_allclose(found[["height", "drift[value]"]], [[1.2, 1]] * 2, rtol=0.06)
    first = pd.read_csv("simulated/trials.csv")
    assert not np.isin(first.rt[:3001], first.rt[3001:]).any()
    run(f"{line} --overwrite --deadline 2")
    again = pd.read_csv("simulated/trials.csv")
    assert_allclose(again.rt, first.rt.where(first.rt < 2), nan_expected=True)
    assert (again.choice.isna() == again.rt.isna()).all()
    assert matplotlib.image.imread("simulated/trials.png").std() > 0.05


@pytest.mark.slow
@pytest.mark.computes_much
def test_a_leak_is_fitted_by_paths():
    value = np.tile([-1.0, -0.3, 0.3, 1.0], 60)
    truth = ddm.DDM(ddm.Leaky(1.5 * value, 2.0), ddm.Constant(0.9))
    rt, choice, _ = ddm.simulate_paths(jax.random.key(1), truth)
    trials = pd.DataFrame({"value": value, "rt": rt, "choice": choice})
    settings = {"boundary": "constant", "non_decision": 0, "lapse": 0, "starts": 1}
    fits = jaxattn.fit(trials, drift="0 + value", leak="free", method="paths", **settings)
    found = fits.table.iloc[0]
    assert found.status == "converged"
    for name, true in {"height": 0.9, "drift[value]": 1.5, "leak": 2}.items():
        assert abs(found[name] - true) < 2.5 * found[f"se_{name}"] < true
    assert_allclose(fits.model().drift.leak, found.leak)
    assert_allclose(fits.predictions["constant"].shares[:, 1] @ value, choice @ value, rtol=0.05)


@pytest.mark.slow
def test_an_optimal_fit_is_in_the_units_of_the_ratings(study):
    settings = {
        "drift": "0 + value",
        "boundary": "optimal",
        "by": "subject",
        "non_decision_range": 0,
    }
    fits = jaxattn.fit(study, **settings)
    scaled = jaxattn.fit(study.assign(value=-10 * study.value), **settings).table
    names = ["cost", "prior_sd", "noise"]
    assert_allclose(scaled[names], 10 * fits.table[names], rtol=1e-3)
    assert (scaled["drift[value]"] == -1).all()
    # The data came from a constant boundary, which is the limit of no cost.
    constant = fits.table.cost == 0
    assert 0 < constant.sum() < 3
    assert fits.table.at_limit[constant].str.contains("prior_sd").all()
    for subject, row in fits.table.set_index("subject").iterrows():
        model = fits.model(group=subject)
        assert isinstance(
            model.boundary, stopping.UncertainDifference if row.cost else ddm.Constant
        )
        assert_allclose(model.log_prob(*fits.trials(subject)).sum(), row.log_likelihood, atol=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("boundary --cost 0 --prior-sd 1", "--cost must be positive"),
        ("boundary --cost 1 --prior-sd -1", "--prior-sd must be positive"),
        ("boundary --cost 1 --prior-sd 1e15", "--prior-sd must be at most"),
        ("boundary --cost 1 --prior-sd 1 --noise nan", "--noise must be positive"),
        ("boundary --cost 1", "Give --prior-sd"),
        ("boundary --cost 1 --difference 1 --deadline 2", "need --prior-sd"),
        ("simulate --start 1", "--start must be inside the boundary"),
        ("simulate --boundary optimal --cost -1 --prior-sd 1", "--cost must be positive"),
        ("simulate --boundary hyperbolic --g 1", "takes --g, --h"),
        ("simulate --boundary cubic", "is not one of"),
        ("simulate --trials 30000000", "The limit is 20,000,000"),
        ("simulate --drift inf", "--drift must be finite"),
        ("fit absent.csv --method guess", "--method must be"),
        ("fit absent.csv --boundary optimal --noise free", "fits its own noise"),
    ],
)
def test_bad_input_exits_with_2(run, tmp_path, line, message):
    done = run(line)
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr
