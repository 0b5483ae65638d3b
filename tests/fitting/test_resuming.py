"""A fit that is stopped keeps its finished groups, and the same call goes on from them."""

import errno
import os
import subprocess
import sys

import equinox as eqx
import pandas as pd
import pytest
from comparisons import assert_frame_equal, assert_same_fits

import jaxattn
from jaxattn._numerics import batching
from jaxattn.fitting import resuming, running

OPTIONS = {"by": "subject", "drift": "0 + value", "boundary": "constant", "non_decision_range": 0}


@pytest.fixture
def turns(monkeypatch):
    """Make each group a turn of its own, and list the groups that are fitted."""
    fitted, analyse = [], running.analyse

    def counting(objective, progress):
        fitted.extend(objective.study.origin.numbers.tolist())
        return analyse(objective, progress)

    monkeypatch.setattr(running, "analyse", counting)
    monkeypatch.setattr(batching, "TURN_TRIAL", batching.Work(1, 10**12))
    monkeypatch.setattr(running, "_TURN_SECONDS", 1e-9)
    return fitted


def stop_after_two(study, out, **options):
    def progress(name, stage, finished, total):
        if (stage, finished) == (resuming.KEPT, 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxattn.fit(study, **OPTIONS | options, out=out, progress=progress)


def test_only_the_unfinished_groups_are_fitted_and_the_result_is_the_same(study, tmp_path, turns):
    options = {"intervals": "profile", "folds": 2}
    stop_after_two(study, tmp_path, **options)
    assert [path.name for path in tmp_path.iterdir()] == [resuming.FOLDER]
    resumed = jaxattn.fit(study, **OPTIONS, **options, out=tmp_path)
    assert turns == [0, 1, 2]
    assert not (tmp_path / resuming.FOLDER).exists()
    whole = jaxattn.fit(study, **OPTIONS, **options)
    assert_same_fits(resumed.table, whole.table)
    assert_frame_equal(resumed.intervals, whole.intervals)


@pytest.mark.parametrize("change", ["a time", "a covariate", "a setting", "a limit", "a cut file"])
def test_what_another_fit_left_is_not_used(study, tmp_path, turns, change):
    stop_after_two(study, tmp_path)
    trials, options = study.copy(), dict(OPTIONS)
    if change in ("a time", "a covariate"):
        trials.loc[0, "rt" if change == "a time" else "value"] += 0.001
    options |= {"a setting": {"lapse": 0.03}, "a limit": {"bound": {"height": (0, 9)}}}.get(
        change, {}
    )
    for file in (tmp_path / resuming.FOLDER).iterdir() if change == "a cut file" else ():
        file.write_bytes(file.read_bytes()[:-50])
    jaxattn.fit(trials, **options, out=tmp_path)
    assert turns == [0, 1, 0, 1, 2]


@pytest.mark.slow
def test_the_user_s_code_is_known_by_what_it_computes(study, tmp_path, turns):
    power = [1]

    class Drift(eqx.Module):
        slope: float

        def __call__(self, t, x, value):
            return self.slope * value ** power[0]

    stop_after_two(study, tmp_path, drift=Drift(0.5))
    power[0] = 3
    stop_after_two(study, tmp_path, drift=Drift(0.5))
    jaxattn.fit(study, **OPTIONS | {"drift": Drift(0.5)}, out=tmp_path)
    assert turns == [0, 1, 0, 1, 2]


def test_a_full_disk_costs_only_what_came_after_it(study, tmp_path, turns, monkeypatch):
    stages, fsync = [], os.fsync

    def fills_up(descriptor):
        if resuming.KEPT in stages:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fills_up)
    with pytest.raises(ValueError, match="No space left"):
        jaxattn.fit(study, **OPTIONS, out=tmp_path, progress=lambda *told: stages.append(told[1]))
    assert stages.count(resuming.NOT_KEPT) == 2
    monkeypatch.setattr(os, "fsync", fsync)
    jaxattn.fit(study, **OPTIONS, out=tmp_path)
    assert turns == [0, 1, 2, 1, 2]


@pytest.mark.slow
def test_a_killed_command_resumes_and_shows_progress_in_a_pipe(study, tmp_path):
    many = pd.concat(study.assign(subject=study.subject + 3 * copy) for copy in range(50))
    many.to_csv(tmp_path / "trials.csv", index=False)
    command = [sys.executable, "-m", "jaxattn", "fit", "trials.csv", "--by", "subject"]
    command += ["--boundary", "constant", "--non-decision-range", "0", "--drift", "0 + value"]
    pipes = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        said = next(line for line in process.stderr if "finished" in line)
        process.kill()
    assert said == "constant: finished (99 of 150)\n"
    assert not (tmp_path / "results/fits.csv").exists()
    done = subprocess.run(command, **pipes, check=True)
    assert done.stderr.startswith("constant: resumed (")
    table = pd.read_csv(tmp_path / "results/fits.csv")
    assert table.subject.tolist() == list(range(1, 151))
    assert (table.log_likelihood.diff(3)[3:].abs() < 1e-9).all()
