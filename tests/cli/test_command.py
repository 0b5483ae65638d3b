"""The command, run as a user runs it, and the files that it writes."""

import errno
import os
import subprocess
import sys

import matplotlib.image
import pandas as pd
import pytest
from comparisons import assert_allclose

import jaxattn

QUICK = [
    "--by",
    "subject",
    "--drift",
    "0 + value",
    "--boundary",
    "constant",
    "--boundary",
    "linear",
    "--non-decision",
    "0.3",
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run(tmp_path, cache, study, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # so that the command chooses its own
    study.to_csv(tmp_path / "trials.csv", index=False)

    def command(*arguments, cache=cache):
        return subprocess.run(
            [sys.executable, "-W", "error", "-m", "jaxattn", *arguments],
            cwd=tmp_path,
            env=os.environ | {"XDG_CACHE_HOME": str(cache)},
            capture_output=True,
            encoding="utf-8",
        )

    return command


def test_fit_reports_writes_and_does_not_overwrite(run, tmp_path, study, cache):
    done = run("fit", "trials.csv", *QUICK)
    assert done.returncode == 0, done.stderr
    for stated in (
        "non-decision = 0.3",
        "start = 0",
        "noise = 1",
        "lapse = 0.02",
        "1 is the upper",
        "6 of 6 fits",
    ):
        assert stated in done.stdout
    assert done.stderr.splitlines()[:2] == ["constant: compiling", "constant: fitting"]
    results = tmp_path / "results"
    assert sorted(path.name for path in results.iterdir()) == [
        "boundaries.csv",
        "fit.json",
        "fit.tables.zip",
        "fits.csv",
        "fits.png",
        "intervals.csv",
        "report.html",
        "summary.txt",
    ]
    assert matplotlib.image.imread(results / "fits.png").std() > 0.05
    expected = jaxattn.fit(
        study, by="subject", drift="0 + value", boundary=["constant", "linear"], non_decision=0.3
    ).table
    assert_allclose(
        pd.read_csv(results / "fits.csv").log_likelihood, expected.log_likelihood, rtol=1e-10
    )

    first = (results / "fits.csv").read_text()
    (results / "fits.csv").write_text("precious")
    refused = run("fit", "trials.csv", *QUICK)
    assert (refused.returncode, (results / "fits.csv").read_text()) == (2, "precious")
    assert "--overwrite" in refused.stderr

    # The repeat runs from the cache, part of which is damaged.
    for trace in list(cache.rglob("*.kernel"))[:1]:
        trace.write_bytes(trace.read_bytes()[:999])
    assert run("fit", "trials.csv", *QUICK, "--overwrite").returncode == 0
    assert (results / "fits.csv").read_text() == first


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is redirected only on Linux")
@pytest.mark.slow
def test_the_cache_is_private_and_optional(run, tmp_path):
    own = tmp_path / "cache"
    assert run("fit", "trials.csv", *QUICK, "--no-cache", cache=own).returncode == 0
    assert not (own / "jaxattn").exists()
    assert run("fit", "trials.csv", *QUICK, "--overwrite", cache=own).returncode == 0
    assert (own / "jaxattn/compiled").stat().st_mode & 0o777 == 0o700
    # Two kernels, and each of two boundaries' maps to them and back, and the optimiser's step.
    assert len(list(own.rglob("*.kernel"))) == 2 + 4 + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv"], "absent.csv cannot be read"),
        (["fit", "trials.csv", "--rt", "time"], "no column 'time' (--rt)"),
        (["fit", "trials.csv", "--boundry", "linear"], "--boundry"),
        (
            ["fit", "trials.csv", "--out", "trials.csv/results"],
            "Cannot write in trials.csv/results",
        ),
        (["data", "nothing"], "no data set 'nothing'"),
    ],
)
def test_bad_input_exits_with_2_before_any_work(run, tmp_path, arguments, message):
    done = run(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "compiling" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["trials.csv"]


@pytest.mark.slow
def test_labels_stay_text(run, tmp_path, study):
    names = {1: "=1+1", 2: "[/bold]\x1b[2J", 3: "@日本"}
    hostile = study.assign(
        subject=study.subject.map(names), choice=study.choice.map({0: "$\\a$", 1: "[red]右"})
    )
    hostile.to_csv(tmp_path / "hostile.csv", index=False)
    done = run("fit", "hostile.csv", *QUICK)
    assert done.returncode == 0, done.stderr
    assert "[red]右 is the upper" in done.stdout
    assert "\x1b" not in done.stdout
    assert {"'=1+1", "'@日本"} < set(pd.read_csv(tmp_path / "results/fits.csv").subject)


def test_a_full_disk_leaves_the_old_results_whole(study, tmp_path, monkeypatch):
    fits = jaxattn.fit(study, boundary="constant", out=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    calls = []

    def fills_up(_):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    other = jaxattn.fit(study.head(99), boundary="constant")
    assert other.table.log_likelihood[0] > fits.table.log_likelihood[0]
    monkeypatch.setattr(os, "fsync", fills_up)
    with pytest.raises(ValueError, match="No space left"):
        jaxattn.save(other, tmp_path, overwrite=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
