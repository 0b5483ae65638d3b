"""From the keywords of `jaxattn.fit` to a checked study."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxattn.fitting import design, layout, options, tabulation
from jaxattn.fitting.settings import as_names, flag
from jaxattn.fitting.study import Study
from jaxattn.tables import file_names, fixations, reading, time_scale, trials
from jaxattn.tables.recording import Recording
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError

# The parameters that are times, and how many median responses each can plausibly last.
_TIMES = {
    "non_decision": time_scale.LONG,
    "non_decision_range": time_scale.LONG,
    "scale": 10 * time_scale.LONG,
}


def _with_fixations(
    plain: design.Design, checked: trials.Trials, asked: Mapping[str, Any]
) -> tuple[trials.Trials, design.Design]:
    neither = asked["look_neither"]
    read = fixations.read(
        asked["fixations"],
        trial=as_names(asked["trial"]),
        look=asked["look"],
        duration=asked["duration"],
        unit=asked["rt_unit"],
        upper=asked["look_upper"],
        lower=asked["look_lower"],
        neither=() if neither is None else neither,
        order=asked["fixation_order"],
        choices=(checked.upper, checked.lower),
        encoding=asked["encoding"],
        decimal=asked["decimal"],
    )
    laid_out = design.with_fixations(plain, checked.table, checked.rt, *read.of(checked.table))
    return replace(checked, notes=(*checked.notes, *read.notes)), laid_out


def _recording(asked: Mapping[str, Any]) -> Recording:
    as_given = (
        "rt",
        "choice",
        "rt_unit",
        "deadline",
        "signed_rt",
        "go_no_go",
        "where",
        "drop_missing",
    )
    return Recording(
        no_response=options.miss_codes(asked),
        rt_min=options.time_limit(asked, "rt_min"),
        rt_max=options.time_limit(asked, "rt_max"),
        **{name: asked[name] for name in as_given},
    )


def _group_columns(asked: Mapping[str, Any]) -> tuple[tuple[str, ...], list[str]]:
    """Return the columns that name a group, and any note on that default."""
    paths = reading.paths_of(asked["table"])
    if asked["by"] is None and asked["file_pattern"]:
        return tuple(file_names.fields(asked["file_pattern"])), []
    if asked["by"] is not None or len(paths) < 2:
        return as_names(asked["by"]), []
    subjects = [file_names.bids_entities(path).get("sub") for path in paths]
    can_pool = all(subjects) and len(set(subjects)) < len(paths)
    note = "Each file is fitted apart. To pool each subject's files, add --by subject."
    return (file_names.FILE_COLUMN,), [note] * can_pool


def _request(
    asked: Mapping[str, Any], model: options.Options, recording: Recording, by: tuple[str, ...]
) -> Request:
    required = {model.rt: "--rt", model.choice: "--choice"}
    required |= dict.fromkeys(as_names(asked["trial"]), "--trial")
    required |= {name: "--no-response" for name, _ in recording.marks}
    named = {"rt_min": recording.rt_min, "rt_max": recording.rt_max, "stimulus": asked["stimulus"]}
    required |= {column: flag(name) for name, column in named.items() if isinstance(column, str)}
    wanted = tuple(dict.fromkeys([*required, *by, *model.covariates]))
    # A column that a file's name gives is not in its header.
    for name in file_names.fields(asked["file_pattern"]) if asked["file_pattern"] else ():
        required.pop(name, None)
    columns = asked["columns"] or ()
    if isinstance(columns, str):
        columns = columns.replace(",", " ").split()
    return Request(
        required,
        wanted,
        tuple(columns),
        expressions=(*model.formulas.values(), str(recording.where or "")),
        **{
            name: asked[name] for name in ("encoding", "decimal", "sheet", "header", "file_pattern")
        },
    )


def _check_times(model: options.Options, checked: trials.Trials) -> None:
    """Refuse any option that is a time, and seems to be in milliseconds."""
    rt = checked.rt[~checked.timed_out]
    median = time_scale.typical(rt)
    if model.lapse_max and model.lapse_max > 2 * rt.max():
        time_scale.check("--lapse-max", model.lapse_max, median, time_scale.FAR)
    for name, most in _TIMES.items():
        if isinstance(value := model.settings.get(name), float):
            time_scale.check(flag(name), value, median, most)
        for label, ends in model.bounds.items():
            # A slope is in seconds for each unit of its covariate, which may be tiny.
            if label in (name, f"{name}[Intercept]") or re.fullmatch(rf"{name}\[.*\[.*\]\]", label):
                # An upper end may be generous, to stand for no limit.
                for end, allowed in zip(ends, (most, 10 * most), strict=True):
                    time_scale.check(f"An end of --bound {label}", end or 0, median, allowed)


def study(asked: Mapping[str, Any]) -> Study:
    """Check the options, then read and check the tables."""
    model, recording = options.check(asked), _recording(asked)
    by, notes = _group_columns(asked)
    if clashes := tabulation.reserved_columns(model).intersection(by):
        raise InputError(
            f"--by {clashes.pop()} has the name of a column of the results. Rename it."
        )
    checked = trials.read(
        asked["table"],
        _request(asked, model, recording, by),
        recording,
        by=by,
        formulas=list(model.formulas.values()),
        needed=(*model.covariates, *as_names(asked["trial"])),
        **{name: asked[name] for name in ("upper", "stimulus", "coding")},
    )
    checked = replace(checked, notes=(*notes, *checked.notes))
    _check_times(model, checked)
    laid_out = design.build(checked.table, model, checked.group_of_trial, checked.sign)
    laid_out = laid_out.with_covariates(checked.kept_times)
    if asked["fixations"] is not None:
        checked, laid_out = _with_fixations(laid_out, checked, asked)
    found = Study(checked, model, laid_out)
    found.check_possible()
    layout.check_constraints(found)
    return found
