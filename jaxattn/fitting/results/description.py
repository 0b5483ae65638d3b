"""What was fitted to what, with every default in force and every row left out."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxattn.fitting.data.options import Options
from jaxattn.fitting.data.study import Study
from jaxattn.tables.table import counted, listing


def _models(studies: Sequence[Study]) -> Iterator[str]:
    options = studies[0].options
    kinds: dict[str, dict[str, str]] = {}
    for study in studies:
        model = study.model
        # Models that differ only in what their column names are described together.
        kinds.setdefault(model.name if model.column == "model" else "", {}).update(model.stated)
    for name, stated in kinds.items():
        yield f"Model{name and ' '}{name}: {'; '.join(stated.values())}."
    yield from dict.fromkeys(
        line
        for each in studies
        for line in each.model.describe(each.trials, each.design, each.scales)
    )
    for label, ends in options.bounds.items():
        lower, upper = ("its usual limit" if end is None else f"{end:g}" for end in ends)
        yield f"Bound: {label} is from {lower} to {upper}."
    if options.shared:
        yield f"Shared by all groups: {', '.join(options.shared)}."
    if studies[0].model.simulates:
        yield f"The likelihood is simulated, with seed {options.seed}."


def _uncertainty(options: Options, intervals: pd.DataFrame | None) -> Iterator[str]:
    methods = {
        "wald": "from the standard errors, or by profile where there is none",
        "profile": "by profile likelihood",
        "bootstrap": f"from {options.resamples:,} resamples with seed {options.seed}",
    }
    if options.intervals:
        yield f"Intervals: {100 * options.level:g}%, {methods[options.intervals]}."
    elif intervals is not None:
        yield (
            f"Intervals: {100 * options.level:g}%, by profile likelihood, for "
            f"{counted(len(intervals), 'estimate')} with no standard error. Those are on a limit, "
            "or their likelihood is too far from quadratic."
        )
    if options.folds:
        yield f"Cross-validation: {options.folds} folds, with seed {options.seed}."


def of_studies(studies: Sequence[Study]) -> tuple[str, ...]:
    """Return the lines that are known before any fit."""
    trials = studies[0].trials
    groups = f" in {counted(len(trials.groups), 'group')} by {listing(trials.groups)}"
    choices = f"{trials.upper} is the upper boundary, {trials.lower} the lower (--upper)"
    if studies[0].model.choices != 2:
        choices = f"{listing(trials.labels, 100)}, which the model counts from 0"
    return (
        f"Data: {counted(trials.rt.size, 'trial')}{groups if trials.groups.columns.size else ''}; "
        f"median response time {np.median(trials.rt[~trials.timed_out]):.3g} s.",
        *trials.table.notes,
        *trials.notes,
        f"Choices: {choices}.",
        *_models(studies),
    )


def of_fits(
    studies: Sequence[Study], table: pd.DataFrame, intervals: pd.DataFrame | None
) -> tuple[str, ...]:
    """Add how to read the estimates and their intervals."""
    findings = (line for study in studies for line in study.model.findings(study.terms, table))
    return (*of_studies(studies), *findings, *_uncertainty(studies[0].options, intervals))
