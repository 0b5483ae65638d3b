"""Each format gives the trials that were put in it, and any other is refused by its name."""

import datetime
import json
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import rdata
import reading
from comparisons import assert_allclose
from preparing import prepare
from reading import assert_same_trials, following_advice
from typer.testing import CliRunner

from jaxattn.cli.main import app

WRITERS = {
    **dict.fromkeys(["a.csv.gz", "a.csv.bz2", "a.tsv.xz", "a.csv.zip"], pd.DataFrame.to_csv),
    **dict.fromkeys(["a.json", "a.json.gz"], lambda d, path: d.to_json(path, orient="records")),
    "by_column.json": pd.DataFrame.to_json,
    "a.jsonl": lambda d, path: d.to_json(path, orient="records", lines=True),
    "a.sav": lambda d, path: pyreadstat.write_sav(d, str(path)),
    "a.rds": lambda d, path: rdata.write_rds(path, d),
    "a.RData": lambda d, path: rdata.write_rda(path, {"notes": d[["value"]], "trials": d}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(name, study, tmp_path):
    coded = study.assign(subject=study.subject.map({1: "007", 2: "012", 3: "7"}).astype(object))
    gaps = coded.assign(rt=coded.rt.where(coded.rt < 2), choice=coded.choice.where(coded.rt < 2))
    WRITERS[name](gaps, tmp_path / name)
    found = prepare(tmp_path / name, by="subject", deadline=2)
    assert_same_trials(found, prepare(study, deadline=2))
    assert found.trials.groups["subject"].tolist() == ["007", "012", "7"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_named(name, study, tmp_path):
    WRITERS[name](study, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 20])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        prepare(path)


def test_a_real_file_from_r(data_folder):
    found, expected = (prepare(data_folder / f"taste_health.{kind}") for kind in ("Rda", "csv"))
    assert_allclose(found.trials.rt, expected.trials.rt, atol=5e-5)  # the CSV has four decimals
    assert_allclose(found.trials.choice, expected.trials.choice)


def test_two_data_frames_of_trials_need_a_choice(study, tmp_path):
    rdata.write_rda(tmp_path / "a.rda", {"pilot": study.head(9), "main": study})
    with pytest.raises(ValueError, match=r"objects pilot, main\. Choose one with --sheet"):
        prepare(tmp_path / "a.rda")
    assert_same_trials(prepare(tmp_path / "a.rda", sheet="main"), prepare(study))


@pytest.mark.parametrize(("name", "module"), [("a.sav", "pyreadstat"), ("a.rds", "rdata")])
def test_a_missing_reader_names_its_extra(name, module, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(b"x")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=r'pip install "jaxattn\[formats\]"'):
        prepare(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["a.mat", "a.edat3", "a.pkl", "a.npy", "a.h5", "a.dta.gz", "a.xyz"]
)
@pytest.mark.parametrize("content", [b"\x93\xff\x01", b"MATLAB\x00\x01"])
def test_other_binary_files_are_refused_by_name(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"Export it|Unpack it") as caught:
        prepare(tmp_path / name)
    assert "--encoding" not in str(caught.value)


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("decimal", [",", None])
def test_a_numeric_cell_is_its_number(decimal, tmp_path):
    rows = [("rt", "choice"), ("0,512", 1), (1.125, 0), (2.375, 1), (3, 0), ("0,75", 1)]
    found = prepare(workbook(tmp_path / "a.xlsx", rows), decimal=decimal)
    assert_allclose(found.trials.rt, [0.512, 1.125, 2.375, 3, 0.75])


def test_times_and_durations_are_seconds(tmp_path):
    seconds, choice = [0.512, 1.125, 0.75], [1, 0, 1]
    lengths = [datetime.timedelta(seconds=each) for each in seconds]
    clock = [(datetime.datetime.min + each).time() for each in lengths]
    frame = pd.DataFrame({"rt": lengths, "choice": choice})
    frame.to_parquet(tmp_path / "a.parquet")
    books = [
        workbook(tmp_path / f"{i}.xlsx", [("rt", "choice"), *zip(cells, choice, strict=True)])
        for i, cells in enumerate([lengths, clock])
    ]
    for data in (frame, tmp_path / "a.parquet", *books):
        assert_allclose(prepare(data).trials.rt, seconds)


def test_stata_labels_that_repeat_spoil_nothing(study, tmp_path):
    frame = study.assign(mood=np.int8(study.index % 3), choice=np.int8(study.choice))
    labels = {"mood": {0: "low", 1: "low", 2: "high"}, "choice": {0: "left", 1: "right"}}
    frame.to_stata(tmp_path / "a.dta", value_labels=labels)
    found = prepare(tmp_path / "a.dta")
    assert_same_trials(found, prepare(study))
    assert found.trials.upper == "right"
    assert prepare(tmp_path / "a.dta", by="mood").trials.groups["mood"].tolist() == [0, 1, 2]


def test_the_advice_on_a_header_works(study, tmp_path):
    path, text = tmp_path / "a.txt", study.to_csv(index=False, sep=" ")
    unquoted_names = study.to_csv(sep=" ", index_label=False)
    for content in ("1 1 2 2\n" + text, unquoted_names):
        path.write_text(content)
        assert_same_trials(following_advice([str(path)]), prepare(study))
    path.write_text("rt choice\n1 2\n" + "a title\n" * 300 + text)
    assert_same_trials(prepare(path, header=303), prepare(study))
    assert "no column 'rt'" in reading.refusal([str(path), "--header", "3"])


def test_a_decimal_comma_is_never_taken_for_a_row_name(study, tmp_path):
    (tmp_path / "a.csv").write_text("choice,rt\n" + "1,0,512\n0,0,731\n" * 5)
    with pytest.raises(ValueError, match="line 2 has 3 fields"):
        prepare(tmp_path / "a.csv")


def test_a_huge_cell_is_no_unclosed_quote(study, tmp_path):
    study.assign(image=np.where(study.index == 3, "x," * 100_000, "")).to_csv(tmp_path / "a.csv")
    assert_same_trials(prepare(tmp_path / "a.csv"), prepare(study))


def test_names_of_files_and_folders_give_columns(study, tmp_path):
    paths = []
    for (subject, half), rows in study.groupby(["subject", study.index % 120 // 60]):
        paths.append(tmp_path / f"p{subject}" / f"day{half}_raw.csv.gz")
        paths[-1].parent.mkdir(exist_ok=True)
        rows.drop(columns="subject").to_csv(paths[-1])
    found = prepare(paths, file_pattern="p{subject}/day{day}_*", by="subject", drift="day")
    assert_same_trials(found, prepare(study))
    assert [*found.sizes] == [120] * 3
    for pattern, message in (
        ("s{x}", "does not match"),
        ("*", "name each"),
        ("{value}", "already"),
    ):
        with pytest.raises(ValueError, match=message):
            prepare(paths, file_pattern=pattern)


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("attention", [{"source": "a", "a": -1, "weight": 1}]),
        (
            "learn next",
            [{"alternative": n, "mean": 0, "sd": sd, "noise_sd": 1} for n, sd in ("ax", "b1")],
        ),
    ],
)
def test_the_other_commands_read_the_same_formats(command, rows, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(rows))
    text = pd.DataFrame(rows).to_csv(index=False)
    (tmp_path / "a.csv").write_text("".join(text.splitlines(keepends=True)[:2]) + text)
    messages = [
        CliRunner().invoke(app, [*command.split(), str(tmp_path / name), *more]).output
        for name, more in (("a.json", []), ("a.csv", ["--header", "3"]))
    ]
    assert messages[0].replace("a.json", "a.csv").replace("row 1", "line 4") == messages[1]
    assert "a.json, row 1: " in messages[0]
