"""Results are replaced all together or not at all, and have the rights of any new file."""

import errno
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxattn
from jaxattn.cli import sweep
from jaxattn.cli.main import app
from jaxattn.tables import writing
from jaxattn.tables.table import InputError

STORED = Path(__file__).parents[1] / "stored"
OLD = {"a.csv": b"old a", "b.csv": b"old b", "stale.csv": b"old c"}
NEW = {"fresh.csv": b"new", "a.csv": b"new a", "b.csv": b"new b"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "lock" not in path.name)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def hold_open(monkeypatch, locked):
    """As on Windows, a file that another program has open cannot be moved, replaced or deleted."""

    def guarded(action):
        def act(*paths, **options):
            if locked in map(Path, paths):
                raise PermissionError(errno.EACCES, "In use by another process", str(locked))
            return action(*paths, **options)

        return act

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("name", OLD)
def test_a_locked_file_leaves_every_old_one(tmp_path, monkeypatch, name):
    writing.write_files(tmp_path, OLD, False)
    hold_open(monkeypatch, tmp_path / name)
    with pytest.raises(InputError, match=rf"Cannot replace .*{name}.* No file was changed"):
        writing.write_files(tmp_path, NEW, True, outdated=OLD)
    assert contents(tmp_path) == OLD
    monkeypatch.undo()
    writing.write_files(tmp_path, NEW, True, outdated=OLD)
    assert contents(tmp_path) == NEW


@pytest.mark.parametrize("new", [NEW, {"a.csv": b"alone"}], ids=["several", "one"])
def test_ctrl_c_after_any_step_leaves_all_old_files_or_all_new(tmp_path, monkeypatch, new):
    old = OLD if new is NEW else {"a.csv": b"old"}
    outcomes = []
    for last in range(14):
        folder = tmp_path / str(last)
        writing.write_files(folder, old, False)
        steps = itertools.count()

        def interrupted(action, steps=steps, last=last):
            def act(*arguments):
                action(*arguments)
                if next(steps) == last:
                    raise KeyboardInterrupt

            return act

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, interrupted(getattr(os, name)))
            try:
                writing.write_files(folder, new, True, outdated=old)
            except KeyboardInterrupt:
                outcomes.append(contents(folder))
    assert old in outcomes
    assert new in outcomes
    assert all(outcome in (old, new) for outcome in outcomes)


@pytest.mark.skipif(os.name != "posix", reason="it reads permission bits")
def test_files_are_made_in_their_own_folder_with_ordinary_rights(tmp_path, monkeypatch):
    # On Windows a file keeps the rights of the folder that it was made in.
    replace, origins = os.replace, []
    monkeypatch.setattr(os, "replace", lambda a, b: (origins.append(Path(a).parent), replace(a, b)))
    writing.write_files(tmp_path, NEW, False)
    assert origins == [tmp_path] * len(NEW)
    (tmp_path / "ordinary").touch()
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("name", ["fits.csv", "intervals.csv"])
def test_saving_over_a_locked_fit_keeps_it_whole(tmp_path, monkeypatch, name):
    folder = shutil.copytree(STORED / "fit-1", tmp_path / "results")
    (folder / "intervals.csv").write_text("of the old fit")
    before = contents(folder)
    monkeypatch.setattr("jaxattn.report.files.render", lambda _: {"fit.json": b"", "fits.csv": b""})
    hold_open(monkeypatch, folder / name)
    with pytest.raises(InputError, match=name):
        jaxattn.save(jaxattn.load(STORED / "fit-1-gaze"), folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["sweep.csv", "sweep/part-0000000020-0000000040.parquet"])
def test_a_sweep_with_a_locked_file_is_not_half_replaced(tmp_path, monkeypatch, name):
    out = tmp_path / "results"
    shutil.copytree(STORED / "sweep-1", out / "sweep")
    (out / "sweep.csv").write_text("of the old sweep")
    before = contents(out)
    file = tmp_path / "sweep.toml"
    file.write_text('kind = "boundary"\ndifference = 1\n[grid]\ncost = [0.1, 0.2]\n')
    monkeypatch.setattr(sweep, "configure_jax", lambda no_cache: None)
    hold_open(monkeypatch, out / name)
    done = CliRunner().invoke(app, ["sweep", str(file), "--out", str(out), "--overwrite"])
    assert done.exit_code == 2
    assert f"Cannot replace {out / name}" in done.output
    assert contents(out) == before
