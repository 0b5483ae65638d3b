"""The fitted boundaries on a grid of times, with standard errors."""

import re
from statistics import NormalDist

import numpy as np
import pandas as pd

from jaxattn.fitting import models, uncertainty
from jaxattn.fitting.blocks import rank_within
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.modules import OwnFamily
from jaxattn.fitting.optima import Optima, Status
from jaxattn.tables.expressions import names_in

_TIMES = np.linspace(0, 1, 51)[1:]
_MOST_CONDITIONS = 6


def normal_quantile(level: float) -> float:
    """Return how many standard errors a two-sided interval reaches."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def _conditions(layout: Layout) -> tuple[np.ndarray, list[str]]:
    """Return a trial for each boundary that a group has, or for a few across their range."""
    study, family = layout.study, layout.family
    frame = study.trials.table.frame
    names = [name for name in layout.names if name in family.names]
    columns = [c for name in names for c in names_in(study.options.formulas.get(name, ""), frame)]
    if isinstance(family, OwnFamily):
        names, columns = list(family.own.keys), list(family.own.covariates)
    rows = study.design.distinct(names)[0]
    counts = np.bincount(study.trials.group_of_trial[rows])
    rank, last = rank_within(counts), np.repeat(counts - 1, counts)
    marks = np.round(last[:, None] * np.linspace(0, 1, _MOST_CONDITIONS))
    rows = rows[(marks == rank[:, None]).any(1)]
    shown = frame[[name for name in dict.fromkeys(columns) if name in frame]].iloc[rows]
    texts = [
        [
            f"{name} = {cell:.4g}" if isinstance(cell, float) else f"{name} = {cell}"
            for cell in shown[name]
        ]
        for name in shown
    ]
    return rows, [", ".join(text[i] for text in texts) for i in range(rows.size)]


def tabulate(layout: Layout, optima: Optima, is_quadratic: np.ndarray) -> pd.DataFrame:
    """Return the boundaries of the fits that have numbers, all at the fit's own noise."""
    study, family, (rows, conditions) = layout.study, layout.family, _conditions(layout)
    usable = optima.has_numbers[study.trials.group_of_trial[rows]]
    groups = study.trials.group_of_trial[rows[usable]]
    design = study.design.on(rows[usable], np.arange(groups.size))
    t = (study.units.time * study.units.span)[groups, None] * _TIMES

    def heights(x: np.ndarray) -> np.ndarray:
        values = models.on_trials(design, study.options, family, layout.estimates(groups, x))
        columns = {name: value[:, None] for name, value in values.items()}
        return family.heights(columns, t) * layout.unit(groups, x)[:, None]

    x, covariance = optima.x[groups], uncertainty.covariances(layout, optima)[groups]
    shaping = np.arange(layout.size) < layout.shape_size
    for name in layout.parts.keys() & set(family.names):
        shaping[layout.variables[name]] = True
    # With a collapse held on its limit, a band would claim to know that there is none.
    known = (optima.status == Status.CONVERGED) & ~uncertainty.pressed(layout, optima)[
        :, shaping
    ].any(1)
    of_boundary = [
        re.split(r"[.\[]", label)[0] in (*family.names, "boundary") for label in layout.fitted
    ]
    known &= is_quadratic[:, of_boundary].all(1)
    box = type(layout.box)(*(limit[groups] for limit in layout.box))
    moves = (np.diagonal(covariance, axis1=1, axis2=2) > 0) & (shaping | family.sets_unit)
    change = uncertainty.slopes(heights, x, box, moves)
    with np.errstate(invalid="ignore"):
        error = np.sqrt(((change @ covariance) * change).sum(-1))
    return pd.DataFrame(
        {
            "boundary": family.name,
            "group": np.repeat(groups, _TIMES.size),
            "condition": np.repeat(np.array(conditions, str)[usable], _TIMES.size),
            "t": t.ravel(),
            "height": heights(x).ravel(),
            "se": np.where(known[groups, None], error, np.nan).ravel(),
        }
    )


def with_band(curves: pd.DataFrame, level: float) -> pd.DataFrame:
    """Add a pointwise band. It is even in log height, except for a line, which reaches 0."""
    height, reach = curves["height"], normal_quantile(level) * curves["se"]
    with np.errstate(over="ignore"):
        factor, straight = np.exp(reach / height), curves["boundary"] == "linear"
    return curves.drop(columns="se").assign(
        lower=(height / factor).mask(straight, (height - reach).clip(lower=0)),
        upper=(height * factor).mask(straight, height + reach),
    )
