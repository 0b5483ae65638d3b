"""Files as labs save them give the clean file's trials, or a message that leads to them.

The invented files in lab_files/ hold the trials of clean.csv, or its first 30.
"""

import re
from pathlib import Path

import jax
import pandas as pd
import pytest
import reading
from comparisons import assert_allclose
from reading import assert_same_trials, following_advice

import jaxattn

FILES, ROOT = Path(__file__).parents[1] / "lab_files", Path(__file__).parents[2]
CLEAN, TIMED = "clean.csv", "clean_timeouts.csv --deadline 1.5"
PSYCHOPY = "psychopy.csv --rt key_resp.rt --choice key_resp.corr"
KEYS = "psychopy.csv --rt key_resp.rt --choice key_resp.keys --stimulus side"
EPRIME = "eprime_unicode.txt --rt Target.RT --choice Target.ACC"
BIDS = "bids/*.tsv --rt response_time --choice response"


def read(line):
    return reading.read(reading.words(line, FILES))


def study(line):
    return read(line)[0]


def test_the_references_have_their_known_fits():
    earlier = {"boundary": "constant", "non_decision_range": 0}
    clean = jaxattn.fit(FILES / "clean.csv", lapse_max=3.23, **earlier).table
    assert_allclose(clean[["drift", "height"]].iloc[0], [1.022, 0.9525], atol=5e-4)
    timed = jaxattn.fit(
        FILES / "clean_timeouts.csv", deadline=1.5, lapse_max=1.473, **earlier
    ).table
    assert_allclose(timed[["drift", "height"]].iloc[0], [1.004, 0.9576], atol=5e-4)
    assert study(TIMED).trials.timed_out.sum() == 19


@pytest.mark.parametrize(
    ("line", "reference", "count"),
    [
        (f"{KEYS} --deadline 1.5 --drop-missing", TIMED, None),
        (f"{PSYCHOPY} --deadline 1.5 --where '`trials.thisN` >= 0'", TIMED, None),
        (f"{PSYCHOPY} --deadline 1.5 --where 'side.notna()'", TIMED, None),
        (f"{PSYCHOPY} --deadline 1.5 --where 'key_resp.keys.notna()'", TIMED, None),
        (f"{EPRIME} --encoding utf-16 --rt-unit ms --deadline 1.5", TIMED, None),
        (f"{EPRIME} --encoding utf-16 --rt-unit ms --deadline 1.5 --no-response 0", TIMED, None),
        ("sentinel_minus999.csv --deadline 1.5", TIMED, None),
        ("sentinel_minus999.csv --deadline 1.5 --no-response -999", TIMED, None),
        ("sentinel_999.csv --deadline 1.5", TIMED, None),
        ("timeouts_ms_recorded.csv --rt-unit ms --deadline 1.5", TIMED, None),
        ("signed_rt.csv --choice response", CLEAN, None),
        ("signed_rt.csv --choice response --where 'rt > 0'", CLEAN, None),
        ("signed_rt_only.csv", CLEAN, 30),
        ("trials.csv.gz", CLEAN, None),
        ("r_write_table.txt", CLEAN, 30),
        ("psychopy_lists.csv --rt key_resp.rt --choice key_resp.keys", CLEAN, 30),
        (
            "eprime_four_headers.txt --rt Target.RT --choice Target.RESP --rt-unit ms "
            "--deadline 1.5",
            TIMED,
            30,
        ),
        (f"{BIDS} --by subject", CLEAN, None),
    ],
)
def test_these_are_read_as_the_clean_file(line, reference, count):
    assert_same_trials(study(line), study(reference), count)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        (PSYCHOPY, None),
        (KEYS, None),
        (f"{PSYCHOPY} --deadline 1.5 --drop-missing", None),
        (f"{PSYCHOPY} --deadline 1.5 --no-response NA", None),
        (f"{PSYCHOPY} --drift 'scale(trials.thisN)'", None),
        ("jspsych.csv --choice correct", 30),
        ("jspsych.csv --choice correct --rt-unit ms --deadline 1.5 --drop-missing", 30),
        ("jspsych.csv --choice response --rt-unit ms --deadline 1.5 --no-response null", 30),
        ("jspsych.json --choice correct --rt-unit ms", 30),
        (f"{EPRIME} --encoding utf-16", None),
        ("clean_timeouts.csv", None),
        ("sentinel_minus999.csv", None),
        ("sentinel_999.csv", None),
        ("timeouts_ms.csv", None),
        ("timeouts_ms_recorded.csv", None),
    ],
)
def test_the_advice_leads_to_the_clean_file(line, count):
    arguments = reading.words(line, FILES)
    reading.refusal(arguments)
    assert_same_trials(following_advice(arguments), study(TIMED), count)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{PSYCHOPY} --deadline 1.5", "25 rows.*side is empty; trials.thisN is empty"),
        ("jspsych.csv --choice correct --rt-unit ms --deadline 1.5", "31 rows.*task is 'cross'"),
        ("sentinel_999.csv", "19 rows have a time of exactly 999.*--deadline"),
        ("timeouts_ms_recorded.csv --rt-unit ms --deadline 1500", "in seconds.*1500 ms is 1.5"),
        ("timeouts_ms.csv --rt-unit ms --deadline 1500", "in seconds.*1500 ms is 1.5"),
        ("timeouts_ms.csv --rt-unit ms --drop-missing --bound non_decision=100:500", "in seconds"),
        ("clean.csv --drift 'v ~ trial'", "only the right side: --drift trial"),
        ("clean.csv --drift '1 + (1|trial)'", "--by, or use jaxattn.bayes"),
        ("trials.mat", r"is a MATLAB file\. Export it as CSV, with writetable\.\n"),
        ("wide_header.csv", r"Did you mean 'key_resp.rt'\?"),
        ("wide_header.csv --rt key_resp.rt", r"Did you mean 'key_resp.keys'\?"),
    ],
)
def test_these_are_refused_with_their_cause(line, message):
    assert re.search(message, reading.refusal(reading.words(line, FILES)))


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("""where.csv --where "practice != 'true'" """, 108),
        ("""where.csv --where "phase != 'practice'" """, 108),
        ("""where.csv --where "block != 'practice'" """, 108),
        ("where.csv --where 'practice == false'", 108),
        ("float32.dta --where 'level <= 0.128'", 80),
        ("float32.dta --where 'level == 0.128'", 40),
        (f"{EPRIME} --encoding utf-16 --rt-unit ms --where 'Target.RT > 0'", 101),
        (f"{PSYCHOPY} --where 'key_resp.rt > 0.2'", 101),
    ],
)
def test_conditions_keep_what_they_say(line, count):
    assert study(line).trials.rt.size == count


def test_codes_of_subjects_are_compared_as_they_look():
    for condition, left in (("!= '007'", ["012", "015"]), ("not in ['007','012']", ["015"])):
        found = study(f'where.csv --by subject --where "subject {condition}"')
        assert found.trials.groups["subject"].tolist() == left


def test_a_formula_takes_a_name_with_a_dot():
    found, output = read(f"{PSYCHOPY} --drop-missing --drift 'scale(trials.thisN)'")
    number = pd.read_csv(FILES / "psychopy.csv").dropna(subset="key_resp.rt")["trials.thisN"]
    assert found.terms["drift"].labels[1] == "drift[scale(trials.thisN)]"
    assert_allclose(found.terms["drift"].matrix[:, 1], (number - number.mean()) / number.std())
    assert "19 had no response. If any were time-outs, that biases the fit" in output


def test_runs_are_pooled_by_the_subject_in_their_names():
    assert "add --by subject" in read(BIDS)[1]
    pooled = study(f"{BIDS} --by subject")
    assert (pooled.trials.groups["subject"].tolist(), [*pooled.sizes]) == (["01", "02"], [60, 60])
    assert [*study(f"{BIDS} --by sub --where 'run == 2'").sizes] == [30, 30]
    by_pattern = study(f"{BIDS} --file-pattern 'sub-{{person}}_*'").trials.groups
    assert by_pattern.to_dict("list") == {"person": ["01", "02"]}


def test_a_dry_run_counts_by_group_and_compiles_nothing(tmp_path, caplog):
    options = {"by": "subject", "where": "block != 'practice'", "deadline": 1.5}
    with jax.log_compiles():
        found = jaxattn.dry_run(
            FILES / "where.csv", boundary=["optimal", "spline"], out=tmp_path / "out", **options
        )
    assert not caplog.records
    assert not list(tmp_path.iterdir())
    rows = pd.read_csv(FILES / "where.csv").query("block != 'practice'")
    times = rows[rows.rt < 1.5].groupby("subject").rt
    expected = {"trials": 36, "misses": 36 - times.size(), "left_out": 4, "median": times.median()}
    expected |= {"fastest": times.min(), "slowest": times.max()}
    assert_allclose(found.table[list(expected)], pd.DataFrame(expected))
    assert "Left out 12 rows by --where" in repr(found)


PAGE = (ROOT / "docs" / "lab-files.md").read_text("utf-8")
COMMANDS = dict(re.findall(r"^#+ (.*)\n(?s:.*?)```sh\njaxattn fit ((?s:.*?))```", PAGE, re.M))


@pytest.mark.parametrize(
    "program", ["PsychoPy", "jsPsych", "E-Prime", "Gorilla", "Inquisit", "PsyToolkit", "BIDS"]
)
def test_the_manual_s_commands_give_the_clean_table(program):
    clean, own = (
        reading.read(reading.words(COMMANDS[name], ROOT))[0]
        for name in ("Files from lab software", program)
    )
    assert_same_trials(own, clean)
    assert own.trials.rt.size == 48
    assert own.trials.timed_out.any()
