"""From the keywords of `jaxattn.fit` to a checked study."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxattn.fitting import design, layout, options, tabulation
from jaxattn.fitting.settings import as_names, flag
from jaxattn.fitting.study import Study
from jaxattn.tables import fixations, formulas, reading, trials
from jaxattn.tables.layout import Request
from jaxattn.tables.table import InputError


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


def study(asked: Mapping[str, Any]) -> Study:
    """Check the options, then read and check the tables."""
    model, table, stimulus = options.check(asked), asked["table"], asked["stimulus"]
    is_many = asked["by"] is None and len(reading.paths_of(table)) > 1
    by, keys = as_names(reading.FILE_COLUMN if is_many else asked["by"]), as_names(asked["trial"])
    if clashes := tabulation.reserved_columns(model).intersection(by):
        raise InputError(
            f"--by {clashes.pop()} has the name of a column of the results. Rename it."
        )

    texts = (*model.formulas.values(), asked["where"] or "")
    mentioned = [name for text in texts for name in formulas.names_in(text)]
    columns = asked["columns"]
    header = columns.replace(",", " ").split() if isinstance(columns, str) else columns or ()
    required = {model.rt: "--rt", model.choice: "--choice"} | dict.fromkeys(keys, "--trial")
    limits = {name: options.time_limit(asked, name) for name in ("rt_min", "rt_max")}
    required |= {column: flag(n) for n, column in limits.items() if isinstance(column, str)}
    required |= {stimulus: "--stimulus"} if stimulus else {}
    wanted = tuple(dict.fromkeys([*required, *by, *mentioned, *model.covariates]))
    if model.go_no_go and model.choice == "choice":
        # With one response, the times alone say what happened.
        del required[model.choice]
    hints = (asked["encoding"], asked["decimal"], asked["sheet"])
    passed = (
        "rt",
        "rt_unit",
        "choice",
        "upper",
        "where",
        "drop_missing",
        "deadline",
        "stimulus",
        "coding",
        "go_no_go",
    )
    checked = trials.check(
        reading.read(table, Request(required, wanted, tuple(header), *hints)),
        by=by,
        formula_of=model.formulas,
        needed=(*model.covariates, *keys),
        rt_min=limits["rt_min"],
        rt_max=limits["rt_max"],
        **{name: asked[name] for name in passed},
    )
    laid_out = design.build(checked.table, model, checked.group_of_trial, checked.sign)
    laid_out = laid_out.with_covariates(checked.kept_times)
    if asked["fixations"] is not None:
        checked, laid_out = _with_fixations(laid_out, checked, asked)
    found = Study(checked, model, laid_out)
    found.check_possible()
    layout.check_constraints(found)
    return found
