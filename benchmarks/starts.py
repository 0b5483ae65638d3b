"""Whether the default starts reach the maximum that 32 starts reach, on real data.

Only the searches are run. A whole fit also restarts from any better point that a profile finds.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Row, missing, once, verdict
from jaxattn.fitting.data import preparation
from jaxattn.fitting.optimise import lanes, objective
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.search import search
from jaxattn.models.diffusion.boundaries import DEFAULT_BOUNDARIES

_KRAJBICH = {"rt_unit": "ms", "by": "subject", "drift": "0 + I(leftrating - rightrating)"}
_SEVERAL_MAXIMA = ("weibull", "optimal")
STUDIES: list[tuple[str, dict[str, Any]]] = [
    ("krajbich2010_trials.csv", _KRAJBICH),
    (
        "krajbich2010_trials.csv",
        _KRAJBICH | {"boundary": _SEVERAL_MAXIMA, "lapse": 0, "non_decision_range": 0},
    ),
    ("taste_health.csv", {"by": "subject", "drift": "0 + td + hd"}),
    ("cavanagh_theta_nn.csv", {"choice": "response", "by": "subj_idx", "drift": "0 + stim"}),
    ("roitman_rts.csv", {"choice": "correct", "by": "monkey", "drift": "0 + coh"}),
    (
        "opensesame_subject_101.csv",
        {"rt": "response_time", "rt_unit": "ms", "choice": "correct", "drift": "0 + congruity"},
    ),
    ("fastdm_example.dat", {"rt": "time", "choice": "response"}),
    ("ulrich_flanker.csv", {"rt": "RT", "choice": "Error", "by": "ID", "drift": "0 + Cond"}),
    ("fontanesi2019.csv", {"choice": "accuracy", "by": "participant"}),
    (
        "speed_acc.csv",
        {"choice": "response", "by": ["id", "condition"], "drift": "0 + stim_cat"}
        | {"where": "response != 'error'"},
    ),
]


def _maxima(file: Path, options: dict[str, Any]) -> np.ndarray:
    studies = preparation.studies(file, options)
    with lanes.workers() as workers:
        layouts = [Layout(study, studies) for study in studies]
        found = [search(objective.Objective(layout, workers)).run() for layout in layouts]
    return np.concatenate(
        [np.where(each.has_numbers, each.log_likelihood, np.nan) for each in found]
    )


def _row(file: Path, options: dict[str, Any]) -> Row:
    found = []
    seconds = once(lambda: found.append(_maxima(file, options)))
    usual = found[0]
    shortfall = _maxima(file, options | {"starts": 32}) - usual
    # A fit with no estimates falls short, too.
    short = int((~(shortfall < 0.01)).sum())
    text = (
        f"{short} of {len(usual)} fits fall short by 0.01; the worst by {np.nanmax(shortfall):.1e}"
    )
    model = ", ".join(options.get("boundary", DEFAULT_BOUNDARIES))
    model += "; no lapses or range" * ("lapse" in options)
    return Row(f"{file.name}: {model}", seconds, verdict=verdict(text, not short))


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    folder = os.environ.get("JAXATTN_DATA")
    if note := missing("formulaic") or ("" if folder else "skipped: JAXATTN_DATA is unset"):
        yield Row("Default starts against 32", verdict=note)
        return
    for name, options in STUDIES:
        if (file := Path(folder or "", name)).exists():
            yield _row(file, options)
        else:
            yield Row(name, verdict="skipped: not in JAXATTN_DATA")
