"""Time-outs are told from other rows and from lost responses, or the file is refused."""

import numpy as np
import pandas as pd
import pytest
import reading
from comparisons import assert_allclose, assert_array_equal
from preparing import prepare
from reading import assert_same_trials, following_advice

DEADLINE = ["--deadline", "1.5"]


def trials(seed=0, count=200):
    """Trials of which a sixth pass 1.5 s. Their choice is their accuracy."""
    random = np.random.default_rng(seed)
    columns = {
        "trial": np.arange(count),
        "side": random.choice(["left", "right"], count),
        "rt": np.round(0.3 + random.gamma(2, 0.37, count), 3),
        "choice": (random.random(count) < 0.8).astype(int),
    }
    return pd.DataFrame(columns)


def with_misses(frame, **cells):
    """Write the time-outs with these cells."""
    late, frame = frame.rt >= 1.5, frame.astype(object)
    for name, cell in cells.items():
        frame.loc[late, name] = cell
    return frame


def saved(frame, folder):
    frame.to_csv(folder / "trials.csv", index=False)
    return [str(folder / "trials.csv")]


MISSES = {
    "empty": {"rt": None, "choice": None},
    "None": {"rt": None, "choice": "None"},
    "a word": {"rt": None, "choice": "timeout"},
    "a word for the time": {"rt": "timeout", "choice": None},
    "a wrong answer": {"rt": None, "choice": 0},
    "a right answer": {"rt": None, "choice": 1},
    "zeros": {"rt": 0, "choice": 0},
    "-1": {"rt": -1, "choice": -1},
    "-999 and a choice": {"rt": -999, "choice": 1},
    "9999": {"rt": 9999, "choice": 0},
    "the limit": {"rt": 1.5, "choice": 0},
    "the limit and a third label": {"rt": 1.5, "choice": 3},
    "just short and empty": {"rt": 1.498, "choice": None},
    "just short and a third label": {"rt": 1.498, "choice": 3},
    "with notes of the miss": {"rt": None, "choice": None, "msg": "Too slow", "timed_out": 1},
}
OTHER_ROWS = {
    "none": None,
    "empty": {"trial": None, "screen": "welcome"},
    "labelled": {"trial": 0, "side": "+"},
    "slow key press": {"rt": 7.2, "screen": "welcome"},
}


@pytest.mark.parametrize("others", OTHER_ROWS)
@pytest.mark.parametrize("miss", MISSES)
@pytest.mark.parametrize("options", [[], [*DEADLINE, "--drop-missing"]], ids=["bare", "dropping"])
def test_advice_leads_to_the_trials_and_their_time_outs(miss, others, options, tmp_path):
    clean = trials(seed=len(miss))
    frame = with_misses(clean, **MISSES[miss])
    if OTHER_ROWS[others]:
        extra = pd.DataFrame(OTHER_ROWS[others], index=[-0.5, 49.5, 99.5], dtype=object)
        frame = pd.concat([frame, extra]).sort_index()
    arguments = [*saved(frame, tmp_path), *options]
    assert_same_trials(following_advice(arguments), prepare(clean, deadline=1.5))


@pytest.mark.parametrize(
    ("cell", "code"), [(None, "1"), (None, "None"), (None, "null"), (-1, "-1")]
)
def test_rows_that_are_no_trials_never_become_time_outs(cell, code, tmp_path):
    clean = trials().query("rt < 1.5 and rt != 1").assign(choice=lambda d: d.choice + 2)
    others = pd.DataFrame({"trial": [7, 8], "side": "+", "rt": cell, "choice": cell}, dtype=object)
    arguments = [*saved(pd.concat([clean, others]), tmp_path), *DEADLINE, "--no-response", code]
    assert "side is '+'" in reading.refusal(arguments)
    assert_same_trials(following_advice(arguments), prepare(clean, deadline=1.5))


def test_an_intermission_is_no_miss():
    rest = pd.DataFrame({"trial": [7], "side": "intermission"})
    with pytest.raises(ValueError, match="side is 'intermission'"):
        prepare(pd.concat([with_misses(trials(), rt=None, choice=None), rest]), deadline=1.5)


def test_misses_with_a_label_of_their_own_are_declared(tmp_path):
    clean = trials().assign(zone="keys")
    arguments = [
        *saved(with_misses(clean, rt=None, choice=None, zone="clock"), tmp_path),
        *DEADLINE,
    ]
    assert "If they are time-outs, add --no-response zone=clock." in reading.refusal(arguments)
    found = reading.read([*arguments, "--no-response", "zone=clock"])[0]
    assert_same_trials(found, prepare(clean, deadline=1.5))


def test_columns_that_follow_from_the_response_are_no_sign_of_other_rows():
    clean = trials().assign(correct=lambda d: d.choice, confidence=3, feedback="ok")
    frame = with_misses(clean, rt=None, choice=None, correct=None, confidence=None, feedback="slow")
    assert_same_trials(prepare(frame, deadline=1.5), prepare(clean, deadline=1.5))


def test_a_group_or_a_no_go_stimulus_may_have_no_responses(tmp_path):
    frame = trials().assign(subject=lambda d: d.trial // 50, image=lambda d: d.side + ".png")
    absent = frame.assign(
        rt=frame.rt.mask(frame.subject == 3), choice=frame.choice.mask(frame.subject == 3)
    )
    assert prepare(absent, deadline=1.5, by="subject").responded[3] == 0
    go = frame.assign(rt=frame.rt.where((frame.side == "left") & (frame.rt < 1.5)))
    found = prepare(
        saved(go.drop(columns="choice"), tmp_path), go_no_go=True, deadline=1.5, drift="0 + side"
    )
    assert_array_equal(found.trials.timed_out, go.rt.isna())


def test_another_column_may_mark_the_misses():
    clean = trials()
    frame = with_misses(clean.assign(flag="ok"), rt=1.2, flag="slow")
    found = prepare(frame, deadline=1.5, no_response="flag=slow")
    assert_same_trials(found, prepare(clean, deadline=1.5))


def test_a_code_marks_no_real_response():
    clean = trials()
    zeros = prepare(with_misses(clean, rt=0, choice=0), deadline=1.5, no_response=0)
    assert_same_trials(zeros, prepare(clean, deadline=1.5))
    clean.loc[0, "rt"] = 1.0
    frame = with_misses(clean.assign(choice=clean.choice + 2), choice=1)
    assert_same_trials(prepare(frame, deadline=1.5, no_response=[1]), prepare(clean, deadline=1.5))
    with pytest.raises(ValueError, match="--no-response needs --deadline"):
        prepare(frame, no_response=1)


def test_a_lost_time_is_neither_guessed_nor_dropped_unasked():
    frame = with_misses(trials(), rt=None, choice=None)
    lost = frame.index[frame.choice == 1][0]
    frame.loc[lost, "rt"] = None
    with pytest.raises(ValueError, match=f"row {lost}: .*--no-response NA.*--drop-missing"):
        prepare(frame, deadline=1.5)
    found = prepare(frame, deadline=1.5, drop_missing=True)
    assert_same_trials(found, prepare(trials().drop(lost), deadline=1.5))


def test_time_outs_are_not_dropped_for_a_value_that_none_has(tmp_path):
    frame = with_misses(
        trials().assign(rating=lambda d: d.trial % 5), rt=None, choice=None, rating=None
    )
    arguments = [*saved(frame, tmp_path), *DEADLINE, "--drift", "rating", "--drop-missing"]
    found = following_advice(arguments).trials
    assert_allclose(found.rt, frame.rt.dropna().astype(float))
    assert_allclose(found.kept_times["rt_max"], 1.5)


@pytest.mark.parametrize("where", ["choice != 'miss'", "timed_out == 0"])
def test_a_condition_that_drops_the_misses_is_allowed_for(where):
    frame = with_misses(trials().assign(timed_out=0), rt=None, choice="miss", timed_out=1)
    found = prepare(frame, deadline=1.5, where=where).trials
    assert not found.timed_out.any()
    assert_allclose(found.kept_times["rt_max"], 1.5)


def test_a_range_of_times_works_whatever_the_index():
    frame = trials()
    frame.loc[3, "side"] = None
    options = {"rt_min": "trial", "drift": "side", "drop_missing": True}
    frame["trial"] /= 400
    expected = prepare(frame, **options).trials
    for index in (frame.index.astype(str), frame.index % 7):
        found = prepare(frame.set_axis(index), **options).trials
        assert_array_equal(found.kept_times["rt_min"], expected.kept_times["rt_min"])


def test_an_infinite_time_is_a_time_out_or_is_refused():
    frame = with_misses(trials(), rt=np.inf).infer_objects()
    assert_same_trials(prepare(frame, deadline=1.5), prepare(trials(), deadline=1.5))
    with pytest.raises(ValueError, match=r"is infinite.*--deadline"):
        prepare(frame)


def test_a_gap_in_an_index_is_no_blank_row():
    frame = trials().query("side == 'left'")
    assert_same_trials(prepare(frame[["rt", "choice"]], deadline=1.5), prepare(frame, deadline=1.5))


def test_signs_are_choices_only_where_that_is_plain(tmp_path):
    clean = trials()
    signed = clean.assign(rt=clean.rt * (2 * clean.choice - 1))
    for frame in (signed, signed.drop(columns="choice"), signed.assign(rt=-signed.rt)):
        assert_same_trials(prepare(frame), prepare(clean))
    timed = with_misses(signed.assign(rt=clean.rt), rt=None).assign(
        rt=lambda d: d.rt * (2 * d.choice - 1)
    )
    assert_same_trials(prepare(timed[["trial", "rt"]], deadline=1.5), prepare(clean, deadline=1.5))
    by_side = saved(signed.assign(choice=clean.side), tmp_path)
    assert_same_trials(following_advice(by_side), prepare(clean))


def test_anticipations_are_left_out_by_a_range(tmp_path):
    frame = trials()
    frame.loc[:3, "rt"] = [-0.02, -0.11, -0.05, -0.07]
    for options in ([], DEADLINE):
        coded = with_misses(frame, rt=-999, choice=0)
        found = following_advice([*saved(coded, tmp_path), *options]).trials
        assert (found.rt.size, found.timed_out.sum()) == (196, (frame.rt >= 1.5).sum())
        assert_allclose(found.kept_times["rt_min"], 0.1)


@pytest.mark.parametrize("step", [0.001, 1 / 60, 0.1])
def test_rounded_times_are_no_pile(step):
    for seed in range(20):
        frame = trials(seed, 40 + 30 * seed)
        assert prepare(frame.assign(rt=step * np.round(frame.rt / step))).trials.rt.size == len(
            frame
        )


@pytest.mark.parametrize(
    "options",
    [
        {"deadline": 1500},
        {"rt_min": 200},
        {"rt_max": 3000},
        {"lapse_max": 5000},
        {"non_decision": 300},
        {"non_decision_range": 50},
        {"boundary": "weibull", "scale": 800},
        {"bound": {"non_decision": (None, 500)}},
        {"bound": {"non_decision_range": (20, None)}},
        {"non_decision": "0 + side", "bound": {"non_decision[side[left]]": (100, 500)}},
    ],
    ids=str,
)
def test_milliseconds_never_pass_for_seconds(options):
    frame = trials()
    for table, unit in ((frame, None), (frame.assign(rt=1000 * frame.rt), "ms")):
        with pytest.raises(ValueError, match=r"Give it in seconds.* ms is "):
            prepare(table, rt_unit=unit, **options)


def test_a_limit_in_a_condition_is_in_the_file_s_unit():
    frame = trials()
    with pytest.raises(ValueError, match="unit of the file, s"):
        prepare(frame, where="rt < 3000")
    with pytest.raises(ValueError, match="unit of the file, ms"):
        prepare(frame.assign(rt=1000 * frame.rt), rt_unit="ms", where="rt > 0.2")


def test_the_output_says_when_the_upper_boundary_is_an_error(tmp_path):
    clean = trials()
    for name, cells, text in (
        ("Error", 1 - clean.choice, "is an error"),
        ("status", 2 - clean.choice, "is the rarer choice"),
    ):
        arguments = [*saved(clean.assign(**{name: cells}), tmp_path), "--choice", name]
        output = reading.read(arguments)[1]
        assert f"The upper boundary {text}" in output
        turned, output = reading.read(
            [*arguments, "--upper", *reading.advice_in(output, 0)["--upper"]]
        )
        assert_same_trials(turned, prepare(clean))
        assert "The upper boundary is" not in output
