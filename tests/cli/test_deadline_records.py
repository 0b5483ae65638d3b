"""`jaxattn deadline --records`, the files that it reads, and its page of the manual."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_array_equal
from typer.testing import CliRunner

from jaxattn import deadline
from jaxattn.cli import deadline as command
from jaxattn.cli.main import app
from jaxattn.tables import problems, visits
from jaxattn.tables.request import Request

DOCS = Path(__file__).parents[2] / "docs"
OUTLINE = (DOCS / "clinic.toml").read_text(encoding="utf-8")
TABLE = pd.read_csv(DOCS / "clinic_visits.csv")
CODES = {"low": 0, "raised": 1, "high": 2, "spread": 3, "censored": -1}
NEIGHBOURS = np.array([[0, 1, 0, 1], [1, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The options that the command sets are for a whole process.
    monkeypatch.setattr(command, "configure_jax", lambda _: None)


@pytest.fixture(scope="module")
def expected():
    known = TABLE.hypothesis.map({"benign": 0, "progressive": 1})
    columns = TABLE.subject, TABLE.time, TABLE.state.map(CODES)
    return deadline.fit_rates(*columns, event_state=3, allowed=NEIGHBOURS, hypothesis=known)


def outline(text=OUTLINE):
    Path("problem.toml").write_bytes(text.encode())
    return problems.read_outline(Path("problem.toml"))


def fitted(table, text=OUTLINE):
    content = table if isinstance(table, str) else table.to_csv(index=False)
    Path("visits.csv").write_bytes(content.encode())
    columns = visits.Columns("subject", "time", "state", None)
    return visits.fit("visits.csv", columns, Request({}, ()), outline(text))


def run(*arguments):
    return CliRunner().invoke(app, ["deadline", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeffClinic\r\n\r\n" + TABLE.rename(columns=str.title).to_csv(sep=";", decimal=","),
        TABLE.sample(frac=1, random_state=0).assign(state=lambda t: t.state.str.upper() + " "),
        TABLE.assign(hypothesis=TABLE.hypothesis.map({"benign": 0, "progressive": 1})),
        TABLE.assign(hypothesis=TABLE.hypothesis.map({"benign": False, "progressive": True})),
        TABLE.fillna("Unknown").assign(subject="P" + TABLE.subject.astype(str)),
    ],
    ids=["clean", "semicolons", "shuffled", "numbered", "true", "named"],
)
def test_spellings_of_the_records(table, expected):
    found = fitted(table)
    assert_allclose(found.fit.rates, expected.rates, atol=1e-9)
    assert "120 subjects: 51 benign, 35 progressive, 34 unknown." in found.notes[-1]


def test_numbered_states_and_hypotheses(expected):
    text = OUTLINE.replace('["low", "raised", "high"]', "[1, 2, 3, 4]\ncensored = 99")
    text = text.replace('"spread"', "4").replace('"low"', "1")
    text = text.replace('["benign", "progressive"]', "[1, 2]")
    table = TABLE.assign(
        state=(TABLE.state.map(CODES) + 1.0).replace(0, 99),
        hypothesis=TABLE.hypothesis.map({"benign": 1, "progressive": 2}),
    )
    assert_allclose(fitted(table, text).fit.rates, expected.rates, atol=1e-9)


def test_dates_count_as_days(expected):
    days = pd.to_timedelta((TABLE.time * 30).round() + TABLE.subject, "D")
    table = TABLE.assign(time=pd.Timestamp("2019-05-01") + days)
    with pytest.raises(ValueError, match="has dates, so the problem needs the key step"):
        fitted(table)
    found = fitted(table, OUTLINE + "step = 30\n")
    assert_allclose(found.fit.rates * 30, expected.rates, atol=1e-9)
    assert_allclose(found.named(0).problem.hazard, fitted(TABLE).named(0).problem.hazard, 1e-7)


def test_notes_on_what_the_records_lack():
    table = TABLE.query("state != 'censored'").drop(columns="hypothesis")
    table.loc[-1] = 999, 0, "low"
    notes = " ".join(fitted(table, OUTLINE + 'allowed_0 = { low = ["raised"] }\n').notes)
    for words in (
        "is a mixture",
        "too narrow",
        "1 subject with only one row",
        "hazard will be too high",
    ):
        assert words in notes


def test_ways_to_state_the_moves():
    assert_array_equal(outline().allowed, [NEIGHBOURS * [1, 1, 1, 0], NEIGHBOURS])
    assert outline(OUTLINE.replace('allowed = "neighbours"', "")).allowed.sum() == 6 + 9
    listed = outline(OUTLINE + '[allowed_1]\nLow = ["high"]\nhigh = ["Spread", "low"]\n').allowed
    assert np.argwhere(listed[1]).tolist() == [[0, 2], [2, 0], [2, 3]]
    no_event = outline(OUTLINE.replace('event_state = "spread"', "")).allowed
    assert_array_equal(no_event, [NEIGHBOURS[:3, :3]] * 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"neighbours"', '"near"', 'allowed must be "any", "neighbours", or a table'),
        ('"neighbours"', '{ low = ["top"] }', "allowed.low is 'top', which is not a state"),
        ('"neighbours"', '{ spread = ["low"] }', "a move from spread, but the event ends"),
        ('"neighbours"', '{ low = "high" }', "allowed.low must be a list of names"),
        ('"neighbours"', "{}", "allowed must allow at least one move"),
        ('allowed = "neighbours"', 'allowed_0 = { low = ["spread"] }', "only under hypothesis 1"),
        ("horizon", 'censored = "Low"\nhorizon', "censored is 'Low', which is also a state"),
        ("horizon", "step = 0\nhorizon", "step must be positive"),
        ("horizon", "rates_0 = [[0]]\nhorizon", "rates_0 states the model"),
        ("event_state", "event_states", "event_states is not a key here. Rename it event_state"),
        ('= "low"', '= "spread"', "initial_state is 'spread', which is not a state"),
        ("= 0.3", "= -0.3", "sample_cost must be finite and not negative"),
    ],
)
def test_faults_in_the_problem_name_their_key(old, new, message):
    with pytest.raises(ValueError, match=rf"^problem\.toml.*{message}"):
        outline(OUTLINE.replace(old, new))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            "A,2,high,\nB,0,low,\nA,5.5,low,",
            "line 5: subject A goes from state high at time 2 in line 3 to state low at time 5.5, "
            "which the model forbids. Mend",
        ),
        (
            "A,7,low,\nA,3,spread,",
            "line 3: subject A has a row at time 7, after the event at time 3 in line 4",
        ),
        ("A,0,high,", "line 3: subject A is in state high at time 0, but in state low"),
        ("A,1,low,benign\nA,2,spread,", "line 4: .* forbids under hypothesis benign"),
        (
            "A,1,low,benign\nA,2,low,progressive",
            "line 4: subject A has hypothesis progressive, but benign in line 3",
        ),
        ("A,1,low,maybe", "line 3: 'maybe' in column 'hypothesis' is not a hypothesis"),
        ("A,1,medium,", "line 3: 'medium' in column 'state' is not a state. The states are low"),
        ("A,1,,", "line 3: column 'state' has no value. Write the state, or 'censored'"),
        ("A,,low,", "line 3: column 'time' has no value"),
        (",1,low,", "line 3: column 'subject' has no value"),
        ("a,1,low,\nA,2,low,", "line 3: column 'subject' has 'a' here and 'A' elsewhere"),
        ("A,01/02/2024,low,", "line 3: '01/02/2024' in column 'time' is not a number. Give"),
    ],
)
def test_faults_in_the_records_name_their_line(rows, message):
    forward = '{ low = ["raised"], raised = ["high"], high = ["spread"] }'
    with pytest.raises(ValueError, match=rf"^visits\.csv, {message}"):
        fitted(
            f"subject,time,state,hypothesis\nA,0,low,\n{rows}\n",
            OUTLINE.replace('"neighbours"', forward),
        )


RECORDS = ["problem.toml", "--records", "visits.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["problem.toml"], "has no rates. Add --records"),
        (["problem.toml", "--subject", "id"], "--subject needs --records"),
        ([*RECORDS, "--draws", "3"], "--draws must be from 20"),
        ([*RECORDS, "--hypothesis", "truth"], "no column 'truth' (--hypothesis)"),
        ([*RECORDS, "--subject", "Time"], "must name different columns"),
        (["yearly.toml", *RECORDS[1:], "--observations", "seen.csv"], "with the fitted.toml"),
        (["high.toml", *RECORDS[1:]], "no prior for state high"),
        (
            ["problem.toml", "--records", "few.csv"],
            "does not determine the rates of low to raised (progressive)",
        ),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, message):
    outline()
    TABLE.to_csv("visits.csv", index=False)
    TABLE.query("state != 'spread'").assign(hypothesis="benign").to_csv("few.csv", index=False)
    Path("yearly.toml").write_text(OUTLINE + "step = 12\n")
    Path("high.toml").write_text(OUTLINE.replace('= "low"', '= "high"'))
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.computes_much
def test_the_manual_shows_what_its_command_prints(expected):
    shutil.copytree(DOCS, "docs")
    page = (DOCS / "deadline-records.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    printed = run(*shlex.split(line)[2:]).stdout
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert [block in printed for block in shown] == [True, True]
    rates, draws = (pd.read_csv(f"results/{name}.csv") for name in ("rates", "draws"))
    assert_allclose(rates.rate, expected.rates[outline().allowed], atol=1e-9)
    assert draws.shape == (200, 5 + len(rates))
    assert Path("results/uncertainty.png").stat().st_size > 20_000
    policy = run("results/fitted.toml", "--out", "again").stdout.partition("\nWrote")[0]
    assert "The risk is" in policy
    assert policy in printed


@pytest.mark.slow
@pytest.mark.computes_much
def test_a_subjects_own_start_sets_the_prior_and_names_stay_text(expected):
    name = '=$\\"[b]^$'
    Path("problem.toml").write_text(OUTLINE.replace('"benign"', f"'{name}'"))
    TABLE.replace("benign", name).to_csv("visits.csv", index=False)
    Path("seen.csv").write_text("time,state\n0,raised\n3,high\n")
    done = run(*RECORDS, "--observations", "seen.csv", "--draws", "20")
    assert f"time 0, raised: {100 * expected.prior[1]:.3g}%" in done.stdout
    assert pd.read_csv("results/rates.csv").hypothesis[0] == f"'{name}"
    again = problems.read(Path("results/fitted.toml"))
    assert (again.hypotheses[0], again.initial_state) == (name, 1)
    assert_allclose(again.prior, expected.prior[1])


@pytest.mark.parametrize(
    ("problem", "stays"), [("other.toml", False), ("results/fitted.toml", True)]
)
def test_old_rates_stay_only_beside_a_policy_that_is_made_from_them(problem, stays):
    Path("results").mkdir()
    for name in ("uncertainty.png", "fitted.toml", "draws.csv", "rates.csv"):
        Path("results", name).write_text("old")
    shutil.copy(DOCS / "screening.toml", problem)
    assert run(problem, "--overwrite", "--tolerance", "0.05").exit_code == 0
    assert Path("results/rates.csv").exists() == stays
    assert Path(problem).exists()
