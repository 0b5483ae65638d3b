"""The tables of fits and of intervals."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxattn._numerics.gauss import normal_quantile
from jaxattn.fitting import columns
from jaxattn.fitting.inference import uncertainty
from jaxattn.fitting.inference.analysis import Analysis
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.optima import Optima, Status
from jaxattn.models.timing import ALLOW_LAPSES
from jaxattn.tables.table import listing


def _held_out_problem(value: float) -> list[str]:
    if value == -np.inf:
        return [f"A held-out trial is impossible under the fit to the others. {ALLOW_LAPSES}"]
    return ["A fold had too few trials, or did not converge."] if np.isnan(value) else []


def _messages(layout: Layout, analysis: Analysis) -> Iterator[str]:
    study, optima = layout.study, analysis.optima
    labels = np.array(
        [label for name in layout.places.of for label in study.terms[name].labels] or [""]
    )
    for group, (status, usable) in enumerate(zip(optima.status, optima.has_numbers, strict=True)):
        parts, lost = [Status(status).advice], labels[~layout.estimable[group]].tolist()
        if lost:
            parts.append(
                f"Left out, as this group's trials cannot determine them: {listing(lost)}."
            )
        choices = study.trials.choice[study.members[group]]
        if np.unique(choices[choices >= 0]).size == 1 and not study.options.go_no_go:
            parts.append("Every choice is the same, so the estimates rest on the times alone.")
        parts += study.model.stray_trials(study.trials, study.scales, study.members[group])
        if study.options.folds and usable:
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


def _rows(layout: Layout, analysis: Analysis, key: str) -> pd.DataFrame:
    study, optima = layout.study, analysis.optima
    count, penalty = _complexity(layout, optima)
    with np.errstate(all="ignore"):
        estimates = layout.estimates(np.arange(len(optima.x)), optima.x)
        derived = study.model.derived(estimates)
    delta = uncertainty.delta_method(layout, optima)
    errors = dict(
        zip(study.fitted, np.where(analysis.is_quadratic, delta.errors, np.nan).T, strict=True)
    )
    numbers = {
        "log_likelihood": optima.log_likelihood,
        "aic": 2 * count - 2 * optima.log_likelihood,
        "bic": penalty - 2 * optima.log_likelihood,
        **{label: estimates[label] for label in study.shown},
        **derived,
        **{f"se_{label}": values for label, values in errors.items()},
    }
    if layout.roughness.any():
        numbers["smoothness"] = optima.smoothness
    if study.options.folds:
        numbers[columns.HELD_OUT] = analysis.held_out
    if study.model.simulates:
        numbers |= zip(columns.SIMULATION, (optima.standard_error, optima.shift), strict=True)
    return pd.DataFrame(
        {
            **study.trials.groups,
            key: layout.model.name,
            "n_trials": study.sizes,
            "status": [str(status) for status in optima.status],
            **{
                name: np.where(optima.has_numbers, values, np.nan)
                for name, values in numbers.items()
            },
            **study.model.lapse_columns(study.scales),
            "n_parameters": count,
            "at_limit": uncertainty.at_limit(layout, optima),
            "weakly_identified": uncertainty.weakly_identified(layout, optima, delta),
            "numerical_error": optima.error,
            "message": list(_messages(layout, analysis)),
        }
    ).astype({name: "boolean" for name, values in derived.items() if values.dtype == bool})


def _estimate_order(layouts: Sequence[Layout], table: pd.DataFrame) -> list[str]:
    """List the estimates that the models put first, then the others."""
    leading = [name for layout in layouts for name in layout.model.leading_columns]
    labels = [label for layout in layouts for label in layout.study.shown]
    first = [n for name in leading for n in (name, *labels) if re.split(r"[.\[]", n)[0] == name]
    derived = [name for name in table if not name.startswith("se_")]
    return list(dict.fromkeys([*first, *labels, *derived]))


def fits(layouts: Sequence[Layout], analyses: Sequence[Analysis]) -> pd.DataFrame:
    """Return a row for each group and model."""
    key = columns.of_names([layout.model for layout in layouts])
    table = pd.concat([_rows(*pair, key) for pair in zip(layouts, analyses, strict=True)])
    first = [*layouts[0].study.trials.groups, key, *columns.LEADING]
    rest = table.drop(columns=[*first, *columns.TRAILING], errors="ignore")
    estimates = [name for name in _estimate_order(layouts, rest) if name in rest]
    order = [*first, *estimates, *(f"se_{label}" for label in estimates), *columns.TRAILING]
    table = table.sort_index(kind="stable").reset_index(drop=True)
    return table[[name for name in order if name in table]]


def _interval_rows(
    layout: Layout, analysis: Analysis, table: pd.DataFrame, key: str
) -> pd.DataFrame:
    options, labels = layout.study.options, layout.study.fitted
    own = table[table[key] == layout.model.name]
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
    keys = keys.rename(columns={name: f"{name} (group)" for name in columns.INTERVALS})
    cells = (np.tile(labels, len(own)), estimate, lower, upper, methods)
    rows = keys.assign(
        **{key: layout.model.name},
        **dict(zip(columns.INTERVALS, map(np.ravel, cells), strict=True)),
        message=messages.max(-1).ravel().astype(str),
    )
    return rows[shown.ravel()]


def intervals(
    layouts: Sequence[Layout], analyses: Sequence[Analysis], table: pd.DataFrame
) -> pd.DataFrame | None:
    """Return a row for each fitted estimate or, by default, for any that has no standard error."""
    key = columns.of_names([layout.model for layout in layouts])
    rows = pd.concat(
        [_interval_rows(*pair, table, key) for pair in zip(layouts, analyses, strict=True)]
    )
    if rows.empty and layouts[0].study.options.intervals is None:
        return None
    return rows.sort_index(kind="stable").reset_index(drop=True)
