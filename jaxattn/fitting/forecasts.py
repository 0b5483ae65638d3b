"""What a fitted model says of the fitted trials, or of new ones."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxattn import ddm
from jaxattn.fitting import design as designs
from jaxattn.fitting import models
from jaxattn.fitting.design import Design
from jaxattn.fitting.family import Family
from jaxattn.fitting.optima import Estimates
from jaxattn.fitting.study import Study
from jaxattn.tables import cells, choices, reading, selection
from jaxattn.tables.expressions import names_in
from jaxattn.tables.reading import Data
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError, Table, listing

# With no deadline, a simulated trial is given up at this multiple of the slowest real one.
_PATIENCE = 100
_DRAWS = 2_000_000


class Occasions(NamedTuple):
    """Trials without their responses."""

    columns: pd.DataFrame
    design: Design


def fitted(study: Study) -> Occasions:
    """Return the trials that were fitted."""
    frame, groups = study.trials.table.frame, study.trials.groups
    keys = groups.iloc[study.trials.group_of_trial].reset_index(drop=True)
    others = frame.drop(columns=[*groups, study.options.rt, study.options.choice])
    return Occasions(pd.concat([keys, others], axis=1), study.design)


def _groups_of(table: Table, groups: pd.DataFrame) -> np.ndarray:
    if not groups.columns.size:
        return np.zeros(len(table.frame), int)
    keys = pd.DataFrame({name: cells.labels(table, name) for name in groups})
    known, given = (pd.MultiIndex.from_frame(each.astype(str)) for each in (groups, keys))
    numbers = known.get_indexer(given)
    if (unknown := numbers < 0).any():
        raise InputError(f"{table.place(unknown)}: {listing(given[unknown][0])} was not fitted.")
    return numbers


def _widest_ranges(study: Study, design: Design) -> dict[str, np.ndarray]:
    """Give each new trial the widest range of times that was kept in its group."""
    if not study.design.is_truncated:
        return {}
    rt_min, rt_max = study.design.kept_times
    widest = np.array([(rt_min[rows].min(), rt_max[rows].max()) for rows in study.members])
    return dict(zip(("rt_min", "rt_max"), widest[design.group_of_trial].T, strict=True))


def new(study: Study, data: Data) -> Occasions:
    """Read new trials of the fitted groups, and evaluate the fit's formulas on them."""
    options, old = study.options, study.trials
    if study.design.gaze is not None:
        raise InputError("New trials need fixations of their own: see ddm.attentional.")
    mentioned = [
        name for text in options.formulas.values() for name in names_in(text, old.table.frame)
    ]
    names = [*old.groups, *mentioned, *options.covariates, options.stimulus]
    required = {name: "trials" for name in names if name and name in old.table.frame}
    table = reading.read(data, Request(required, tuple(required) or None))
    selection.gaps_in(table, list(required), drop=False)
    sign = (
        choices.signs(table, options.stimulus, old.upper, old.lower) if options.stimulus else None
    )
    design = designs.build(table, options, _groups_of(table, old.groups), sign, old.table)
    return Occasions(table.frame, design.with_covariates(_widest_ranges(study, design)))


def _usable(study: Study, estimates: Estimates, occasions: Occasions) -> np.ndarray:
    """Return the trials of groups that have estimates, unless one needs a missing coefficient."""
    design = occasions.design
    usable = estimates.has_numbers[design.group_of_trial]
    for term in design.terms.values() if design is not study.design else ():
        for label, column in zip(
            term.labels, () if term.matrix is None else term.matrix.T, strict=False
        ):
            missing = np.isnan(estimates.values.get(label, np.zeros(len(estimates.status))))
            if (needs := usable & missing[design.group_of_trial] & (column != 0)).any():
                raise InputError(
                    f"Row {needs.argmax()} needs {label}, which its group has no estimate of."
                )
    if not usable.any():
        raise InputError("None of these trials' groups has estimates. See the fits' statuses.")
    return np.flatnonzero(usable)


def _by_simulation(model: ddm.DDM, count: int, horizon: float) -> dict[str, Any]:
    repeats = int(np.clip(_DRAWS // count, 200, 100_000))
    rt, choice = models.simulate(model, 0, (repeats, count), horizon)
    found: dict[str, Any] = {}
    for name, draws in (
        ("upper_probability", choice == 1),
        ("mean_rt", np.where(choice < 0, np.nan, rt)),
    ):
        found |= {name: draws.mean(0), f"se_{name}": draws.std(0, ddof=1) / np.sqrt(repeats)}
    return found


def predict(
    study: Study, family: Family, estimates: Estimates, occasions: Occasions
) -> pd.DataFrame:
    """Return each trial's columns, with what the model expects of it."""
    rows, deadline = _usable(study, estimates, occasions), study.trials.deadline
    firsts, cell = occasions.design.on(rows).distinct()
    model = models.model(occasions.design.on(rows[firsts]), study.options, family, estimates.values)
    if callable(model.drift):
        found = _by_simulation(model, firsts.size, _PATIENCE * study.trials.rt.max())
    else:
        found = {"upper_probability": model.choice_probability(1), "mean_rt": model.mean()}
    if deadline:
        go_no_go = study.options.go_no_go
        silent = 1 - model.cdf(deadline, 1) if go_no_go else model.survival(deadline)
        found["time_out_probability"] = silent
    by_trial = {name: np.broadcast_to(v, firsts.shape)[cell] for name, v in found.items()}
    return occasions.columns.assign(**pd.DataFrame(by_trial, index=rows))


def responses(study: Study, rt: np.ndarray, choice: np.ndarray) -> dict[str, object]:
    """Return simulated responses as columns: seconds, the user's labels, and gaps for time-outs."""
    labels = pd.Series([study.trials.lower, study.trials.upper])
    numbers = pd.to_numeric(labels, errors="coerce")
    labels = (labels if numbers.hasnans else numbers).convert_dtypes()
    return {
        study.options.rt: np.where(choice < 0, np.nan, rt).ravel(),
        study.options.choice: labels.reindex(choice.ravel()).array,
    }


def simulate(
    study: Study,
    family: Family,
    estimates: Estimates,
    occasions: Occasions,
    seed: int,
    repeats: int,
) -> pd.DataFrame:
    """Return the trials, `repeats` times over, with simulated responses."""
    rows = _usable(study, estimates, occasions)
    parts = (occasions.design.on(rows), study.options, family, estimates.values)
    horizon = study.trials.deadline or _PATIENCE * study.trials.rt.max()
    rt, choice = models.simulate_recorded(*parts, seed, repeats, horizon)
    if np.isnan(rt).any():
        raise InputError(
            f"Under this fit, row {rows[np.isnan(rt).any(0)][0]} almost never has a time in the "
            "range that was kept, so it cannot be simulated."
        )
    drawn = responses(study, rt, choice)
    return occasions.columns.iloc[np.tile(rows, repeats)].reset_index(drop=True).assign(**drawn)
