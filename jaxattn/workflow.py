"""`jaxattn.fit`: from a table to fitted models, and on to files."""

from collections.abc import Sequence
from pathlib import Path

import jax

from jaxattn.fitting import likelihood, options, predictions, search, tabulation
from jaxattn.fitting.options import Setting
from jaxattn.fitting.results import Fits
from jaxattn.fitting.search import Progress
from jaxattn.fitting.study import Study
from jaxattn.tables import formulas, reading, trials, writing
from jaxattn.tables.layout import Request
from jaxattn.tables.reading import Data, PathLike
from jaxattn.tables.table import InputError

DEFAULT_BOUNDARIES = ("constant", "exponential", "hyperbolic")
OUTPUT_FILES = ("fits.png", "summary.txt", "fits.csv")


def fit(
    table: Data,
    *,
    rt: str = "rt",
    rt_unit: str | None = None,
    choice: str = "choice",
    upper: object = None,
    by: str | Sequence[str] | None = None,
    where: str | None = None,
    drop_missing: bool = False,
    deadline: float | None = None,
    stimulus: str | None = None,
    coding: str = "stimulus",
    boundary: str | Sequence[str] = DEFAULT_BOUNDARIES,
    drift: Setting = "free",
    non_decision: Setting = "free",
    start: Setting = 0,
    noise: Setting = 1,
    lapse: Setting = 0.02,
    lapse_max: float | None = None,
    drift_sd: Setting = 0,
    start_range: Setting = 0,
    non_decision_range: Setting = 0,
    leak: Setting = 0,
    method: str = "exact",
    seed: int = 0,
    starts: int = 4,
    columns: str | Sequence[str] | None = None,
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
        by: Columns whose groups are fitted apart. With several files, the default is "file".
        where: A condition that the rows to fit must meet.
        drop_missing: Leave out rows with a missing value, rather than refuse them.
        deadline: In seconds. A trial with no response before it is a time-out.
        stimulus: The column that names each trial's right choice.
        coding: With `stimulus`: "stimulus" signs the drift, and "accuracy" recodes the choices.
        boundary: One or more of constant, linear, exponential, hyperbolic, weibull and optimal.
        drift: A number (fixed), "free", or a formula. So are the next four.
        non_decision: In seconds.
        start: In the boundary's units; 0 is unbiased.
        noise: The evidence's standard deviation after a second.
        lapse: The share of responses that are guesses.
        lapse_max: The latest guess, in seconds. The default is each group's slowest response.
        drift_sd: The drift's standard deviation over trials. The next three take formulas too.
        start_range: The width of a uniform spread of the start.
        non_decision_range: The width of a uniform spread of the non-decision time.
        leak: The rate at which the evidence decays. It needs method="paths".
        method: "exact", or "paths" for a simulated likelihood.
        seed: That of the simulated paths.
        starts: How many starting points each fit tries.
        columns: The names of the columns, in order, for files with no header.
        encoding: That of text files.
        decimal: "." or ",", for numbers that could be read either way.
        sheet: The sheet of a workbook.
        out: A folder for fits.csv, fits.png and summary.txt. By default nothing is written.
        overwrite: Replace those files if they exist.
        progress: Called with a boundary, a stage, and the finished and total groups.
    """
    given = {
        "drift": drift,
        "non_decision": non_decision,
        "start": start,
        "noise": noise,
        "lapse": lapse,
        "drift_sd": drift_sd,
        "start_range": start_range,
        "non_decision_range": non_decision_range,
        "leak": leak,
    }
    model = options.check(boundary, given, lapse_max, starts, method, seed)
    options.check_responses(rt_unit, deadline, stimulus, coding)
    if rt == choice:
        raise InputError(f"--rt and --choice both name the column {rt!r}.")
    by = options.as_names(
        reading.FILE_COLUMN if by is None and len(reading.paths_of(table)) > 1 else by
    )
    if clashes := tabulation.reserved_columns(list(given)).intersection(by):
        raise InputError(
            f"--by {clashes.pop()} has the name of a column of the results. Rename it."
        )
    if out is not None:
        writing.check_destination(Path(out), OUTPUT_FILES, overwrite)

    mentioned = [
        name for text in (*model.formulas.values(), where or "") for name in formulas.names_in(text)
    ]
    header = columns.replace(",", " ").split() if isinstance(columns, str) else columns or ()
    required = {rt: "--rt", choice: "--choice"} | ({stimulus: "--stimulus"} if stimulus else {})
    wanted = tuple(dict.fromkeys([*required, *by, *mentioned]))
    request = Request(required, wanted, tuple(header), encoding, decimal, sheet)
    checked = trials.check(
        reading.read(table, request),
        rt=rt,
        rt_unit=rt_unit,
        choice=choice,
        upper=upper,
        by=by,
        formula_of=model.formulas,
        where=where,
        drop_missing=drop_missing,
        deadline=deadline,
        stimulus=stimulus,
        coding=coding,
    )
    fits = _fit_study(Study(checked, model), progress or (lambda *_: None))
    if out is not None:
        save(fits, out, overwrite=overwrite)
    return fits


def _fit_study(study: Study, progress: Progress) -> Fits:
    with jax.enable_x64(True), likelihood.workers() as workers:
        likelihoods = [
            likelihood.Likelihood(study, family, workers) for family in study.options.families
        ]
        optima = search.search(likelihoods, progress)
        predicted = predictions.for_shared_groups(likelihoods, optima)
    return Fits(tabulation.tabulate(study, optima), study, optima, predicted)


def render(fits: Fits, title: str | None = None) -> dict[str, bytes]:
    """Return the contents of the output files, by name. `title` heads the figure and summary."""
    from jaxattn.plot import fits as plots
    from jaxattn.plot.common import png_bytes

    summary = f"{title}\n{fits!r}\n" if title else f"{fits!r}\n"
    contents = (
        png_bytes(plots.figure(fits, title)),
        summary.encode(),
        writing.csv_bytes(fits.table),
    )
    return dict(zip(OUTPUT_FILES, contents, strict=True))


def save(fits: Fits, out: PathLike, *, overwrite: bool = False) -> None:
    """Write fits.csv, fits.png and summary.txt in a folder."""
    writing.write_files(Path(out), render(fits), overwrite)
