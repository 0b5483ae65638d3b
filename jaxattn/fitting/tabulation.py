"""The tables of fits and of intervals."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxattn.fitting import description, uncertainty
from jaxattn.fitting.analysis import Analysis
from jaxattn.fitting.bands import normal_quantile
from jaxattn.fitting.families import BOUNDARY_PARAMETERS, NAMED
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.optima import Optima, Status
from jaxattn.fitting.options import Options
from jaxattn.fitting.study import Study
from jaxattn.tables.table import listing

LEADING = ("boundary", "n_trials", "log_likelihood", "aic", "bic", "status")
TRAILING = (
    "lapse_max",
    "lapse_tail",
    "n_parameters",
    "at_limit",
    "weakly_identified",
    "numerical_error",
    "message",
)
_BOUNDARY_COLUMNS = (*BOUNDARY_PARAMETERS, "monotone", *NAMED["spline"].names, "smoothness")
_SIMULATION_COLUMNS = ("log_likelihood_se", "estimate_shift")
_HELD_OUT = "cv_log_likelihood"
_INTERVAL_COLUMNS = ("parameter", "estimate", "lower", "upper", "method")


def reserved_columns(options: Options) -> set[str]:
    """Return the names that a column of groups cannot have."""
    fitted = {*_BOUNDARY_COLUMNS, *options.settings}
    others = {*LEADING, *TRAILING, *_SIMULATION_COLUMNS, _HELD_OUT}
    others |= set(_INTERVAL_COLUMNS if options.intervals else ())
    return others | fitted | {f"se_{name}" for name in fitted}


def _capping_trial(study: Study, group: int) -> list[str]:
    """Name a stray fast response, which with no lapses holds the non-decision time below it."""
    if study.has_lapses or study.terms["non_decision"].fixed is not None:
        return []
    rows = study.members[group]
    rt = study.trials.rt[rows]
    if rt.min() > np.quantile(rt, 0.2) / 3:
        return []
    place = study.trials.table.place(np.arange(study.trials.rt.size) == rows[rt.argmin()])
    return [f"{place}: a response at {rt.min():g} s caps the non-decision time. Consider --lapse."]


def _held_out_problem(value: float) -> list[str]:
    if value == -np.inf:
        return ["A held-out trial is impossible under the fit to the others. Consider --lapse."]
    return ["A fold had too few trials, or did not converge."] if np.isnan(value) else []


def _messages(layout: Layout, analysis: Analysis) -> Iterator[str]:
    study, optima, very_slow = layout.study, analysis.optima, layout.study.very_slow
    for group, (status, usable) in enumerate(zip(optima.status, optima.has_numbers, strict=True)):
        parts = [Status(status).advice]
        lost = [
            study.terms[name].labels[i]
            for name, part in layout.parts.items()
            for i in np.flatnonzero(~part.estimable[group])
        ]
        if lost:
            parts.append(
                f"Left out, as this group's trials cannot determine them: {listing(lost)}."
            )
        choices = study.trials.choice[study.members[group]]
        if np.unique(choices[choices >= 0]).size == 1 and not study.options.go_no_go:
            parts.append("Every choice is the same, so the estimates rest on the times alone.")
        parts += _capping_trial(study, group)
        if very_slow[study.members[group]].any():
            own = study.trials.group_of_trial == group
            parts += description.very_slow(study, very_slow & own)
        if analysis.held_out is not None and usable:
            parts += _held_out_problem(analysis.held_out[group])
        yield " ".join(parts).strip()


def _complexity(layout: Layout, optima: Optima) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's number of parameters, and its BIC penalty.

    Each group bears an equal part of a shared parameter, so that sums over the groups are right.
    """
    free, sizes = layout.box.lower < layout.box.upper, layout.study.sizes
    own, shared = ((free & mask).sum(1) for mask in (~layout.shared, layout.shared))
    if not (shared.any() or optima.absorbed.any()):
        return own, own * np.log(sizes)
    sharing = optima.status != Status.TOO_FEW_TRIALS
    shared = shared / max(sharing.sum(), 1)
    if (layout.shared & (layout.decay > 0)).any():
        shared = shared - optima.absorbed
    else:
        own = own - optima.absorbed
    return own + shared, own * np.log(sizes) + shared * np.log(max(sizes[sharing].sum(), 1))


def _rows(layout: Layout, analysis: Analysis) -> pd.DataFrame:
    study, optima = layout.study, analysis.optima
    count, penalty = _complexity(layout, optima)
    with np.errstate(all="ignore"):
        estimates = layout.estimates(np.arange(len(optima.x)), optima.x)
        derived = layout.family.derived(estimates)
    delta = uncertainty.delta_method(layout, optima)
    errors = dict(
        zip(layout.fitted, np.where(analysis.is_quadratic, delta.errors, np.nan).T, strict=True)
    )
    numbers = {
        "log_likelihood": optima.log_likelihood,
        "aic": 2 * count - 2 * optima.log_likelihood,
        "bic": penalty - 2 * optima.log_likelihood,
        **{label: estimates[label] for label in layout.shown},
        **derived,
        **{f"se_{label}": values for label, values in errors.items()},
    }
    if layout.roughness().any():
        numbers["smoothness"] = optima.smoothness
    if analysis.held_out is not None:
        numbers[_HELD_OUT] = analysis.held_out
    if study.options.by_paths:
        numbers |= zip(_SIMULATION_COLUMNS, (optima.standard_error, optima.shift), strict=True)
    return pd.DataFrame(
        {
            **study.trials.groups,
            "boundary": layout.family.name,
            "n_trials": study.sizes,
            "status": [str(status) for status in optima.status],
            **{
                name: np.where(optima.has_numbers, values, np.nan)
                for name, values in numbers.items()
            },
            "lapse_max": study.lapse_max if study.has_lapses else np.nan,
            "lapse_tail": study.options.lapse_tail if study.has_lapses else np.nan,
            "n_parameters": count,
            "at_limit": uncertainty.at_limit(layout, optima),
            "weakly_identified": uncertainty.weakly_identified(layout, optima, delta),
            "numerical_error": optima.error,
            "message": list(_messages(layout, analysis)),
        }
    )


def _estimate_order(layouts: Sequence[Layout]) -> list[str]:
    """List the boundaries' estimates, then the others."""
    labels = dict.fromkeys(label for layout in layouts for label in layout.shown)
    shapes = [
        label
        for name in _BOUNDARY_COLUMNS
        for label in (name, *labels)
        if label.partition("[")[0] == name
    ]
    own = [label for label in labels if label.startswith("boundary")]
    return list(dict.fromkeys([*shapes, *own, *labels]))


def fits(layouts: Sequence[Layout], analyses: Sequence[Analysis]) -> pd.DataFrame:
    """Return a row for each group and boundary."""
    table = pd.concat([_rows(*pair) for pair in zip(layouts, analyses, strict=True)])
    if "monotone" in table:
        table["monotone"] = table["monotone"].astype("boolean")
    estimates = _estimate_order(layouts)
    columns = [
        *layouts[0].study.trials.groups,
        *LEADING,
        *estimates,
        *(f"se_{label}" for label in estimates),
        _HELD_OUT,
        *TRAILING[:-1],
        *_SIMULATION_COLUMNS,
        TRAILING[-1],
    ]
    table = table.sort_index(kind="stable").reset_index(drop=True)
    return table[[name for name in columns if name in table]]


def _interval_rows(layout: Layout, analysis: Analysis, table: pd.DataFrame) -> pd.DataFrame:
    options, labels = layout.study.options, layout.fitted
    own = table[table["boundary"] == layout.family.name]
    estimate = own[labels].to_numpy(float)
    (lower, upper), messages = np.moveaxis(analysis.ends.values, -1, 0), analysis.ends.messages
    methods = np.full(estimate.shape, options.intervals or "profile", object)
    reach = normal_quantile(options.level) * own[[f"se_{n}" for n in labels]].to_numpy(float)
    shown = ~np.isnan(estimate)
    if options.intervals in (None, "wald"):
        has_error = ~np.isnan(reach)
        lower, upper = np.where(has_error, [estimate - reach, estimate + reach], [lower, upper])
        methods, messages = (
            np.where(has_error, "wald", "profile"),
            np.where(has_error[..., None], "", messages),
        )
        was_profiled = ~(np.isnan(lower) & np.isnan(upper)) | (messages != "").any(-1)
        shown &= options.intervals == "wald" or ~has_error & was_profiled
    keys = own.loc[own.index.repeat(len(labels)), [*layout.study.trials.groups]]
    keys = keys.rename(columns={name: f"{name} (group)" for name in _INTERVAL_COLUMNS})
    columns = (np.tile(labels, len(own)), estimate, lower, upper, methods)
    rows = keys.assign(
        boundary=layout.family.name,
        **dict(zip(_INTERVAL_COLUMNS, map(np.ravel, columns), strict=True)),
        message=messages.max(-1).ravel().astype(str),
    )
    return rows[shown.ravel()]


def intervals(
    layouts: Sequence[Layout], analyses: Sequence[Analysis], table: pd.DataFrame
) -> pd.DataFrame | None:
    """Return a row for each fitted estimate or, by default, for any that has no standard error."""
    rows = pd.concat([_interval_rows(*pair, table) for pair in zip(layouts, analyses, strict=True)])
    if rows.empty and layouts[0].study.options.intervals is None:
        return None
    return rows.sort_index(kind="stable").reset_index(drop=True)
