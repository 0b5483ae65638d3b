"""`jaxattn.fit`: from a table to fitted models, and on to files."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxattn._numerics import devices
from jaxattn.fitting import (
    analysis,
    bands,
    description,
    likelihood,
    predictions,
    preparation,
    storage,
    tabulation,
)
from jaxattn.fitting.dry_run import DryRun
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.optima import Estimates
from jaxattn.fitting.results import Fits
from jaxattn.fitting.search import Progress
from jaxattn.fitting.settings import Bounds, Setting
from jaxattn.fitting.study import Study
from jaxattn.tables import writing
from jaxattn.tables.reading import Data, PathLike

DEFAULT_BOUNDARIES = ("constant", "exponential", "hyperbolic")
_INTERVALS = "intervals.csv"
OUTPUT_FILES = (
    *("report.html", "fits.png", "summary.txt", "boundaries.csv", _INTERVALS),
    *(storage.TABLES, storage.INDEX, "fits.csv"),
)
Names = str | Sequence[str]
Module = Callable[..., Any]


def fit(
    table: Data,
    *,
    rt: str = "rt",
    rt_unit: str | None = None,
    choice: str = "choice",
    upper: object = None,
    by: Names | None = None,
    where: str | None = None,
    rt_min: float | str | None = None,
    rt_max: float | str | None = None,
    drop_missing: bool = False,
    deadline: float | None = None,
    no_response: object = None,
    go_no_go: bool = False,
    signed_rt: bool = False,
    stimulus: str | None = None,
    coding: str = "stimulus",
    boundary: str
    | Module
    | Sequence[str | Module]
    | Mapping[str, str | Module] = DEFAULT_BOUNDARIES,
    drift: Setting | Module = "free",
    non_decision: Setting | None = None,
    start: Setting = 0,
    noise: Setting = 1,
    lapse: Setting = 0.02,
    lapse_max: float | None = None,
    drift_sd: Setting = 0,
    start_range: Setting = 0,
    non_decision_range: Setting | None = None,
    leak: Setting = 0,
    height: Setting | None = None,
    rate: Setting | None = None,
    g: Setting | None = None,
    h: Setting | None = None,
    scale: Setting | None = None,
    shape: Setting | None = None,
    cost: Setting | None = None,
    prior_sd: Setting | None = None,
    bound: Bounds | None = None,
    shared: Names | None = None,
    smoothness: float | None = None,
    weight_decay: float = 0.1,
    fixations: Data | None = None,
    trial: Names | None = None,
    look: str | None = None,
    look_upper: object = None,
    look_lower: object = None,
    look_neither: object = None,
    duration: str | None = None,
    fixation_order: str | None = None,
    values: Names | None = None,
    discount: Setting | None = None,
    gaze: Setting | None = None,
    intervals: str | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    folds: int | None = None,
    method: str = "exact",
    seed: int = 0,
    starts: int | None = None,
    scheduler: Any = None,
    file_pattern: str | None = None,
    columns: Names | None = None,
    header: int | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    sheet: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Fits:
    """Fit drift-diffusion models to choices and response times by maximum likelihood.

    The keywords are the options of `jaxattn fit`. Bad input raises `ValueError`.

    Args:
        table: A DataFrame, a file, or several files, with a row for each trial.
        rt: The column of response times.
        rt_unit: "s" or "ms". Left out, it is seconds, and times that look like ms are refused.
        choice: The column of choices, which has two labels.
        upper: The label of the upper boundary.
        by: Columns whose groups are fitted apart. With several files, the default is "file",
            or the columns of `file_pattern`.
        where: A condition that the rows to fit must meet. What it says of the response times must
            be a range, and the likelihood is conditioned on that.
        rt_min: Keep only times from this on, and condition on that. Seconds, or a column of them.
        rt_max: Keep only times up to this, and condition on that. Seconds, or a column of them.
        drop_missing: Leave out rows with a missing value, rather than refuse them.
        deadline: In seconds. A trial with no response before it is a time-out.
        no_response: A choice or a time that marks a miss, or a list of them. "NA" is an empty cell,
            and "status=3" is a code in another column.
        go_no_go: No response by the deadline means the lower boundary, or too slow.
        signed_rt: The sign of each time is the choice. This is seen unasked where there is no
            column of choices, or where the signs agree with it.
        stimulus: The column that names each trial's right choice.
        coding: With `stimulus`: "stimulus" signs the drift, and "accuracy" recodes the choices.
        boundary: One or more of constant, linear, exponential, hyperbolic, weibull, optimal and
            spline, or of your own Equinox modules. A dict names them.
        drift: A number (fixed), "free", or a formula, as all the parameters are; or your module.
        non_decision: In seconds. The default is "free", or with fixations "observed".
        start: In the boundary's units; 0 is unbiased.
        noise: The evidence's standard deviation after a second.
        lapse: The share of responses that are guesses.
        lapse_max: Makes guesses uniform up to this, in seconds. By default they are uniform up to
            twice each group's 90th percentile, with a heavy tail after that.
        drift_sd: The drift's standard deviation over trials. The next three take formulas too.
        start_range: The width of a uniform spread of the start.
        non_decision_range: The width of a uniform spread of the non-decision time. The default is
            "free" if that time is fitted, unless the drift changes within a trial or `method` is
            "paths". Otherwise it is 0.
        leak: The rate at which the evidence decays.
        height: Of a constant, linear or Weibull boundary. It and the next seven default to "free".
        rate: Of a linear boundary.
        g: Of an exponential or hyperbolic boundary.
        h: Likewise.
        scale: Of a Weibull boundary.
        shape: Likewise.
        cost: Of the optimal boundary.
        prior_sd: Likewise.
        bound: Limits on parameters or single coefficients, as in {"h": (0, 2)} or {"h": (None, 2)}.
        shared: Parameters or single coefficients that are the same in every group.
        smoothness: A spline's penalty. By default each group's is chosen from its data.
        weight_decay: The penalty on the weights of `equinox.nn.Linear` layers in your modules.
        fixations: A table with a row for each fixation.
        trial: The columns that name a trial, in both tables.
        look: The column that says what a fixation is on.
        look_upper: Its label for the upper choice's option.
        look_lower: Its label for the lower choice's.
        look_neither: Its labels for anything else.
        duration: The column of the fixations' lengths, in `rt_unit`.
        fixation_order: The column that orders a trial's fixations, if the rows do not.
        values: The columns of the upper and the lower option's value, for the attentional DDM.
        discount: Its weight on the value that is not being looked at. The default is "free".
        gaze: A drift toward what is being looked at. The default is "free", or with `values` 0.
        intervals: "profile", "bootstrap" or "wald", for every estimate. By default only those
            that have no standard error get one, by profile.
        level: That of the intervals and bands.
        resamples: How many the bootstrap takes.
        folds: Cross-validate with this many.
        method: "exact", or "paths" for a simulated likelihood.
        seed: That of simulated paths, resamples and folds.
        starts: How many starting points each fit tries. By default a few, and 32 where those find
            several maxima.
        scheduler: The address of a Dask scheduler, or a client, whose workers share the groups.
        file_pattern: Takes columns from the files' names, as in "{subject}_{session}_*.csv".
        columns: The names of the columns, in order, for files with no header.
        header: The line or row of the header, counting from 1. By default it is searched for.
        encoding: That of text files.
        decimal: "." or ",", for numbers that could be read either way.
        sheet: The sheet of a workbook.
        out: A folder for the files of `save`. By default nothing is written.
        overwrite: Replace those files if they exist.
        progress: Called with a boundary, a stage, and the finished and total groups.
    """
    asked = dict(locals())
    if out is not None:
        writing.check_destination(Path(out), OUTPUT_FILES, overwrite)
    is_named = isinstance(boundary, Sequence) and all(isinstance(each, str) for each in boundary)
    with devices.float64(runs_users_code=callable(drift) or not is_named):
        fits = _fit_study(preparation.study(asked), scheduler, progress or (lambda *_: None))
    if out is not None:
        save(fits, out, overwrite=overwrite)
    return fits


def prepare(table: Data, **options: Any) -> Study:
    """Read and check as `fit` does, and fit nothing."""
    asked = inspect.signature(fit).bind(table, **options)
    asked.apply_defaults()
    return preparation.study(asked.arguments)


def dry_run(table: Data, **options: Any) -> DryRun:
    """Read and check a table as `fit` does, with its keywords, and say what would be fitted."""
    return DryRun.of(prepare(table, **options))


def _fit_study(study: Study, scheduler: Any, progress: Progress) -> Fits:
    groups = np.arange(study.sizes.size)
    with likelihood.workers() as workers:
        layouts = [Layout(study, family) for family in study.options.families]
        likelihoods = [likelihood.Likelihood(layout, workers) for layout in layouts]
        if scheduler is None:
            analyses = analysis.here(likelihoods, progress)
        else:
            analyses = analysis.on_cluster(layouts, scheduler, progress)
        optima = [each.optima for each in analyses]
        with np.errstate(all="ignore"):
            estimates = {
                layout.family.name: Estimates(found.status, layout.estimates(groups, found.x))
                for layout, found in zip(layouts, optima, strict=True)
            }
        predicted = predictions.for_shared_groups(likelihoods, optima, estimates)
        is_quadratic = [each.is_quadratic for each in analyses]
        curves = pd.concat(map(bands.tabulate, layouts, optima, is_quadratic), ignore_index=True)
    table = tabulation.fits(layouts, analyses)
    intervals = tabulation.intervals(layouts, analyses, table)
    lines = description.describe(layouts, table, intervals)
    return Fits(table, intervals, study, estimates, predicted, curves, lines)


def _labelled_boundaries(fits: Fits) -> pd.DataFrame:
    curves = fits.boundaries(fits.study.options.level)
    keys = fits.study.trials.groups.iloc[curves.pop("group")].reset_index(drop=True)
    clashing = {name: f"{name} (group)" for name in keys if name in curves}
    return pd.concat([keys.rename(columns=clashing), curves], axis=1)


def render(fits: Fits, title: str | None = None) -> dict[str, bytes]:
    """Return the contents of the output files, by name. `title` heads the figure and summary."""
    from jaxattn import report
    from jaxattn.plot import fits as plots
    from jaxattn.plot.common import png_bytes

    contents = {
        "report.html": report.html(fits, title).encode(),
        "fits.png": png_bytes(plots.figure(fits, title)),
        "summary.txt": (f"{title}\n{fits!r}\n" if title else f"{fits!r}\n").encode(),
        "boundaries.csv": writing.csv_bytes(_labelled_boundaries(fits)),
        **storage.render(fits),
        "fits.csv": writing.csv_bytes(fits.table),
    }
    if fits.intervals is not None:
        contents[_INTERVALS] = writing.csv_bytes(fits.intervals)
    return contents


def save(fits: Fits, out: PathLike, *, overwrite: bool = False) -> list[str]:
    """Write the tables, the report, and the files that `load` reads, in a folder. List them."""
    writing.check_destination(Path(out), OUTPUT_FILES, overwrite)
    contents = render(fits)
    # The intervals of a fit that is replaced would pass for this one's.
    writing.write_files(Path(out), contents, overwrite, outdated=OUTPUT_FILES)
    return list(contents)


def load(
    folder: PathLike,
    *,
    boundary: Module | Mapping[str, Module] | None = None,
    drift: Module | None = None,
    trust_formulas: bool = False,
) -> Fits:
    """Open a fit that `save` or `jaxattn fit` wrote. No code or formula in the files is run.

    Args:
        folder: The folder, or its fit.json.
        boundary: Your own boundary, for the models of a fit that has one; by name, if several.
        drift: Likewise. The fitted numbers replace those in these modules.
        trust_formulas: Allow `predict` and `simulate` to evaluate the formulas on new trials.
    """
    return storage.read(Path(folder), boundary, drift, trust_formulas)
