"""`jaxattn deadline`, the files that it reads, and its page of the manual."""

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
from jaxattn.tables import observations, problems
from jaxattn.tables.request import Request

DOCS = Path(__file__).parents[2] / "docs"
COSTS = """false_alarm_cost = 10
miss_cost = 12
delay_cost = 0.05
event_cost = 14
sample_cost = 0.7
"""
CLEAN = f"""states = ["low", "high"]
kernel_0 = [[0.98, 0.02], [0.1, 0.9]]
kernel_1 = [[0.6, 0.4], [0.02, 0.98]]
hazard = 0.03
horizon = 7
prior = 0.4
initial_state = "low"
{COSTS}"""


def blocks(language):
    page = (DOCS / "deadline.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The options that the command sets are for a whole process.
    monkeypatch.setattr(command, "configure_jax", lambda _: None)


def read(text=CLEAN):
    Path("problem.toml").write_bytes(text.encode())
    return problems.read(Path("problem.toml"))


def observe(table, text=CLEAN):
    Path("seen.csv").write_bytes(table.encode())
    request = Request({"time": "--time", "state": "--state"}, ("time", "state"))
    return observations.read("seen.csv", "time", "state", request, read(text))


def run(*arguments):
    return CliRunner().invoke(app, ["deadline", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", " \r\n"),
        CLEAN.replace("miss_cost", "Miss-Cost")
        .replace('= "low"', '= " Low"')
        .replace("= 7", "= 7.0"),
        CLEAN.replace("0.03", "[0.03, 3e-2,]"),
    ],
)
def test_spellings(text):
    named = read(text)
    assert (named.prior, named.initial_state, named.problem.horizon) == (0.4, 0, 7)
    assert_array_equal(named.problem.kernel_1, [[0.6, 0.4], [0.02, 0.98]])
    assert_array_equal(named.problem.hazard, 0.03)
    assert named.problem.miss_cost == 12


def test_each_kind_of_model():
    absorbing = read(CLEAN.replace("hazard = 0.03", 'event_states = ["high"]'))
    assert_allclose(absorbing.problem.hazard, [0.4, 1])
    rates = (
        "rates_0 = [[0, 1], [0, 0]]\nrates_1 = [[-2, 2], [0, 0]]\nevent_states = [1]\nstep = 0.5\n"
    )
    chain = read(f"{rates}horizon = 3\nprior = 0.5\ninitial_state = 0\n{COSTS}").problem
    assert_allclose([chain.kernel_0[0, 0], 1 - chain.hazard[0]], np.exp([-0.5, -1]))

    diffusion = read(blocks("toml")[0])
    find, levels = diffusion.states.find, diffusion.states.levels
    assert levels[diffusion.initial_state] == 0
    assert [levels[find(value)] for value in (1.1, 2.99, 3.01)] == [1, 2.75, 3]
    assert [find(value) for value in (40, -3, "high")] == [None] * 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.02, 0.98", "0.02, 0.88", r"sum of row 2 \(high\) of kernel_1 must be 1, but is 0.9\."),
        ("0.98, 0.02", "1.02, -0.02", r"kernel_0 .* -0.02 in row 1 \(low\), column 2 \(high\)"),
        ("0.03", "[0.03, 3]", r"hazard must be from 0 to 1, but is 3.0 in entry 2 \(high\)"),
        ("= 0.7", "= -0.7", "sample_cost must be finite and not negative"),
        ("= 0.7", "= 0,7", r"not valid TOML.*line 12.*sample_cost = 0,7\n.*decimal points"),
        ("= 0.7", '= "0.7"', "sample_cost must be a finite number, with no quotes"),
        ("= 0.7", "= true", "sample_cost must be a finite number"),
        ("= 0.7", "= 1" + "0" * 400, "sample_cost must be a finite number"),
        ("0.6, 0.4", "0,6, 0,4", "kernel_1, row 1, needs 2 numbers, but has 4"),
        ("sample_cost", "sampel_cost", "sampel_cost is not a key here. Rename it sample_cost"),
        ("sample_cost = 0.7", "", "sample_cost is missing"),
        ("hazard = 0.03", "", "hazard is missing. Give it, or event_states"),
        ("hazard = 0.03", "hazard = 0.03\nevent_states = []", "both define the event"),
        ("hazard = 0.03", "hazard = 0.03\nHazard = 0.3", "hazard is given twice"),
        ("hazard = 0.03", "rates_0 = [[0]]", "exactly one of kernel_0, rates_0, drift_0"),
        ("prior = 0.4", "prior = 40", "prior must be a probability"),
        ("horizon = 7", "horizon = 70_000", "horizon must be a whole number from 1 to 10,000"),
        ('= "low"', "= 0", "initial_state is 0, which is not a state. The states are low, high"),
        ('"high"', '"LOW"', "states must be names that all differ"),
        (', "high"', "", "states needs 2 names"),
    ],
)
def test_faults_in_a_problem_name_their_place(old, new, message):
    with pytest.raises(ValueError, match=rf"^problem\.toml.*{message}"):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "table",
    [
        "time,state\n2,low\n5,high\n",
        "\ufeffMy notes\r\n\r\nNote;State ;TIME\r\n;low;0\r\nfasting; Low;2,0\r\n;HIGH;5,0\r\n",
    ],
)
def test_observations(table):
    record = observe(table)
    assert_array_equal([record.times, record.states], [[0, 2, 5], [0, 0, 1]])
    expected = deadline.filter_beliefs(read().problem, 0.4, [0, 2, 5], [0, 0, 1])
    assert_allclose(record.beliefs, expected)


def test_a_table_with_no_header_is_not_sent_to_an_option_that_the_command_lacks():
    with pytest.raises(ValueError, match=r"no header row .* Add one\.$"):
        observe("2,0\n3,1\n")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("5,low\n2,low", "line 3: time 2 follows time 5"),
        ("2,low\n2,high", "line 3: time 2 follows time 2"),
        ("2,low\n9,low", "line 3: 9 in column 'time' is not a whole number within the horizon"),
        ("2.5,low", "line 2: 2.5 in column 'time'"),
        ("2024-03-01,low", "line 2: '2024-03-01' in column 'time' is not a number. Count"),
        ("2,low\n3,medium", "line 3: 'medium' in column 'state' is not a state"),
        ("2,\n3,low", "line 2: column 'state' has no value"),
        ("2,high\n3,low", "line 3: state low at time 3 is impossible under both hypotheses"),
    ],
)
def test_faults_in_observations_name_their_place(rows, message):
    one_way = CLEAN.replace("0.1, 0.9", "0, 1").replace("0.02, 0.98", "0, 1")
    with pytest.raises(ValueError, match=rf"^seen\.csv, {message}"):
        observe(f"time,state\n{rows}\n", one_way)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "absent.toml cannot be read"),
        (["problem.toml", "--prior", "2"], "--prior must be"),
        (["problem.toml", "--tolerance", "nan"], "--tolerance must be"),
        (["problem.toml", "--now", "8"], "--now must be from 0"),
        (["problem.toml", "--observations", "problem.toml"], "no column 'time'"),
        (["problem.toml", "--out", "problem.toml"], "Cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, message):
    read()
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.computes_much
def test_an_overdue_sample_and_names_that_look_like_markup():
    text = (DOCS / "screening.toml").read_text(encoding="utf-8")
    text = text.replace('"high"', '"=$[b]\\u001b$"').replace('"benign"', '"_$x^$"')
    read(text)
    done = run("problem.toml", "--now", "8")
    assert "First, sample after 5 months.\nThe risk is 6.6676" in done.stdout
    assert "due at time 5, and has passed.\nNext, sample now." in done.stdout
    assert "\x1b" not in done.stdout
    assert pd.read_csv("results/policy.csv").state.iloc[-1].startswith("'=")
    assert run("problem.toml").exit_code == 2


@pytest.mark.slow
@pytest.mark.computes_much
def test_the_manual_shows_what_its_commands_print():
    shutil.copytree(DOCS, "docs")
    for line, shown in zip(blocks("sh"), blocks("text"), strict=True):
        assert shown in run(*shlex.split(line)[2:]).stdout
    comparison, policy = (pd.read_csv(f"results/{name}.csv") for name in ("baselines", "policy"))
    assert comparison.risk.is_monotonic_increasing
    first = policy.query("time == 0 and state == 'borderline' and belief_from < 0.15 < belief_to")
    assert first[["action", "delay"]].to_numpy().tolist() == [["sample", 5]]
    assert Path("subject/deadline.png").stat().st_size > 20_000
