"""What was fitted to what, with every default in force and every row left out."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxattn.fitting.layout import Layout
from jaxattn.fitting.options import Options
from jaxattn.fitting.settings import FREE, Setting
from jaxattn.fitting.study import Study
from jaxattn.tables.table import counted, listing


def _setting(options: Options, name: str, value: Setting) -> str:
    if not isinstance(value, str):
        return f"{name.replace('_', '-')} = {value:g}"
    is_word = value == FREE or options.is_observed(name)
    return f"{name.replace('_', '-')} {'' if is_word else '~ '}{value}"


def lapses(study: Study) -> Iterator[str]:
    """Say when lapses come, and name any very slow responses."""
    if study.has_lapses and study.options.lapse_max:
        yield f"Lapses are guesses at a time uniform from 0 to {study.options.lapse_max:g} s."
    elif study.has_lapses:
        yield (
            "Lapses are guesses at a time uniform up to twice the group's 90th percentile, with a "
            "heavy tail after that."
        )
    yield from very_slow(study, study.very_slow)


def very_slow(study: Study, rows: np.ndarray) -> list[str]:
    """Name the very slow responses in a mask, and say what the fit makes of them."""
    if not rows.any():
        return []
    rt, options = study.trials.rt[rows], study.options
    took = (
        f"a response took {rt[0]:g} s" if rt.size == 1 else f"responses took up to {rt.max():g} s"
    )
    is_lapse = study.has_lapses and rt.max() <= (options.lapse_max or np.inf)
    verdict = "Lapses allow for that." if is_lapse else "No lapse is so slow. Consider --rt-max."
    return [f"{study.trials.table.place(rows)}: {took}, far longer than the rest. {verdict}"]


def _model(study: Study) -> Iterator[str]:
    options = study.options
    settings = [_setting(options, *pair) for pair in options.settings.items()]
    yield f"Model: {'; '.join(['your own drift'] * bool(options.drift) + settings)}."
    yield from lapses(study)
    for label, ends in options.bounds.items():
        lower, upper = ("its usual limit" if end is None else f"{end:g}" for end in ends)
        yield f"Bound: {label} is from {lower} to {upper}."
    if options.shared:
        yield f"Shared by all groups: {', '.join(options.shared)}."
    if any(any(own.in_network) for own in options.modules):
        yield f"Networks' weights have a decay of {options.weight_decay:g}."
    if options.by_paths:
        yield f"The likelihood is simulated, with seed {options.seed}."


def _gaze(study: Study) -> Iterator[str]:
    if (gaze := study.design.gaze) is None:
        return
    yield (
        f"Fixations: {(gaze[:, 1] > 0).sum():,}. The decision starts with a trial's first, and its "
        "last runs on until the decision."
    )
    if study.options.is_observed("non_decision"):
        yield "Each trial's non-decision time is its response time less its fixations."
    if values := study.options.values:
        yield (
            f"The drift multiplies {values[0]} - {values[1]}, where the value that is not being "
            "looked at is multiplied by the discount."
        )


def _boundary(layout: Layout, table: pd.DataFrame) -> Iterator[str]:
    options = layout.study.options
    if layout.roughness().any():
        how = f"is {options.smoothness:g}" if options.smoothness else "is chosen for each group"
        yield f"Spline: its smoothness {how}. AIC and BIC count its effective parameters."
    if not layout.family.sets_unit:
        return
    units = "the drift's units"
    if layout.unit_term is not None:
        units = f"units that make {layout.study.terms['drift'].labels[layout.unit_term]} 1 in size"
    text = (
        f"Optimal boundary: cost, prior_sd and noise are in {units}, and noise is that of each "
        "option's signal."
    )
    if "monotone" in table:
        monotone = table["monotone"].dropna()
        text += f" It is monotone in {monotone.sum()} of {counted(len(monotone), 'fit')}."
    yield text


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


def of_study(study: Study) -> tuple[str, ...]:
    """Return the lines that are known before any fit."""
    trials = study.trials
    groups = f" in {counted(len(trials.groups), 'group')} by {listing(trials.groups)}"
    return (
        f"Data: {counted(trials.rt.size, 'trial')}{groups if trials.groups.columns.size else ''}; "
        f"median response time {np.median(trials.rt[~trials.timed_out]):.3g} s.",
        *trials.table.notes,
        *trials.notes,
        f"Choices: {trials.upper} is the upper boundary, {trials.lower} the lower (--upper).",
        *_model(study),
        *_gaze(study),
    )


def describe(
    layouts: Sequence[Layout], table: pd.DataFrame, intervals: pd.DataFrame | None
) -> tuple[str, ...]:
    """Return the lines."""
    study = layouts[0].study
    return (
        *of_study(study),
        *(line for layout in layouts for line in _boundary(layout, table)),
        *_uncertainty(study.options, intervals),
    )
