"""`jaxattn fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxattn.cli.common import (
    Decimal,
    Encoding,
    Header,
    NoCache,
    Out,
    Overwrite,
    Seed,
    Sheet,
    configure_jax,
    option,
    reporting_bad_input,
)

_NOT_OF_THE_FIT = ("files", "out", "overwrite", "no_cache", "dry_run")


def _of_boundary(names: str) -> Any:
    return option(f"Of {names}. [default: free]", "VALUE")


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Tables with a row for each trial: text, JSON, Excel, Parquet, Stata, SPSS or R.",
            metavar="FILE...",
            readable=False,
        ),
    ],
    rt: Annotated[str, option("The response times.", "COLUMN")] = "rt",
    rt_unit: Annotated[str | None, option("Their unit. [default: s]", "s|ms")] = None,
    choice: Annotated[str, option("The choices, with two labels.", "COLUMN")] = "choice",
    upper: Annotated[str | None, option("The choice at the upper boundary.", "LABEL")] = None,
    by: Annotated[
        list[str] | None,
        option("Fit each group apart. Repeats. [default with several files: file]", "COLUMN"),
    ] = None,
    where: Annotated[
        str | None, option('Keep only these rows, as in "block > 1".', "CONDITION")
    ] = None,
    rt_min: Annotated[
        str | None, option("Keep times from this on, and condition on that.", "SECONDS|COLUMN")
    ] = None,
    rt_max: Annotated[
        str | None, option("Keep times up to this, and condition on that.", "SECONDS|COLUMN")
    ] = None,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Leave out rows with a missing value.")
    ] = False,
    deadline: Annotated[
        float | None, option("Trials with no response before it are time-outs.", "SECONDS")
    ] = None,
    no_response: Annotated[
        list[str] | None,
        option(
            "A choice or a time that marks a miss, or NA for an empty cell. COLUMN=CODE makes "
            "misses of all the rows that have that code in another column. Repeats.",
            "CODE",
        ),
    ] = None,
    go_no_go: Annotated[
        bool,
        typer.Option("--go-no-go", help="No response means the lower boundary, or too slow."),
    ] = False,
    signed_rt: Annotated[
        bool, typer.Option("--signed-rt", help="The sign of each time is the choice.")
    ] = False,
    stimulus: Annotated[str | None, option("Each trial's right choice.", "COLUMN")] = None,
    coding: Annotated[
        str, option("With --stimulus: sign the drift, or recode the choices.", "stimulus|accuracy")
    ] = "stimulus",
    boundary: Annotated[
        list[str] | None,
        option(
            "constant, linear, exponential, hyperbolic, weibull, optimal or spline. Repeats. "
            "[default: constant, exponential, hyperbolic]",
            "NAME",
        ),
    ] = None,
    drift: Annotated[str, option("Evidence per second.", "VALUE")] = "free",
    non_decision: Annotated[
        str | None, option("In seconds. [default: free; with --fixations, observed]", "VALUE")
    ] = None,
    start: Annotated[str, option("Starting evidence, in the boundary's units.", "VALUE")] = "0",
    noise: Annotated[str, option("Standard deviation after one second.", "VALUE")] = "1",
    lapse: Annotated[str, option("Share of responses that are guesses.", "VALUE")] = "0.02",
    lapse_max: Annotated[
        float | None,
        option("Guesses are uniform up to this. [default: a plateau and a heavy tail]", "SECONDS"),
    ] = None,
    drift_sd: Annotated[str, option("Normal spread of the drift over trials.", "VALUE")] = "0",
    start_range: Annotated[str, option("Width of a uniform spread of the start.", "VALUE")] = "0",
    non_decision_range: Annotated[
        str | None,
        option(
            "Width of a uniform spread of non-decision time. [default: free if that is fitted]",
            "VALUE",
        ),
    ] = None,
    leak: Annotated[str, option("Decay of evidence per second.", "VALUE")] = "0",
    height: Annotated[str | None, _of_boundary("constant, linear and weibull")] = None,
    rate: Annotated[str | None, _of_boundary("linear")] = None,
    g: Annotated[str | None, _of_boundary("exponential and hyperbolic")] = None,
    h: Annotated[str | None, _of_boundary("exponential and hyperbolic")] = None,
    scale: Annotated[str | None, _of_boundary("weibull")] = None,
    shape: Annotated[str | None, _of_boundary("weibull")] = None,
    cost: Annotated[str | None, _of_boundary("optimal")] = None,
    prior_sd: Annotated[str | None, _of_boundary("optimal")] = None,
    bound: Annotated[
        list[str] | None, option("Limits on a parameter or coefficient. Repeats.", "NAME=LOW:HIGH")
    ] = None,
    shared: Annotated[
        list[str] | None,
        option("A parameter or coefficient that all groups share. Repeats.", "NAME"),
    ] = None,
    smoothness: Annotated[
        float | None, option("A spline's penalty. [default: chosen from the data]", "NUMBER")
    ] = None,
    fixations: Annotated[
        Path | None, option("A table with a row for each fixation.", "FILE")
    ] = None,
    trial: Annotated[
        list[str] | None, option("Names a trial in both tables. Repeats.", "COLUMN")
    ] = None,
    look: Annotated[str | None, option("What a fixation is on.", "COLUMN")] = None,
    look_upper: Annotated[
        str | None, option("Its label for the upper choice's option.", "LABEL")
    ] = None,
    look_lower: Annotated[str | None, option("Its label for the lower choice's.", "LABEL")] = None,
    look_neither: Annotated[
        list[str] | None, option("Its label for anything else. Repeats.", "LABEL")
    ] = None,
    duration: Annotated[str | None, option("A fixation's length, in --rt-unit.", "COLUMN")] = None,
    fixation_order: Annotated[
        str | None, option("Orders a trial's fixations. [default: the rows]", "COLUMN")
    ] = None,
    values: Annotated[
        str | None,
        option("The columns of the options' values, for the attentional DDM.", "UPPER,LOWER"),
    ] = None,
    discount: Annotated[
        str | None, option("Its weight on the unseen value. [default: free]", "VALUE")
    ] = None,
    gaze: Annotated[
        str | None, option("Drift toward what is seen. [default: free; with --values, 0]", "VALUE")
    ] = None,
    intervals: Annotated[
        str | None, option("Give every estimate an interval.", "profile|bootstrap|wald")
    ] = None,
    level: Annotated[float, option("That of intervals and bands.", "SHARE")] = 0.95,
    resamples: Annotated[int, option("How many the bootstrap takes.", "N")] = 1000,
    folds: Annotated[int | None, option("Cross-validate with this many folds.", "N")] = None,
    method: Annotated[
        str, option("Solve the likelihood, or simulate it.", "exact|paths")
    ] = "exact",
    seed: Seed = 0,
    starts: Annotated[
        int | None, option("Starting points for each fit. [default: as many as it needs]", "N")
    ] = None,
    scheduler: Annotated[
        str | None, option("Share the groups among Dask workers.", "ADDRESS")
    ] = None,
    file_pattern: Annotated[
        str | None, option('Columns in the files\' names, as in "{subject}_*.csv".', "PATTERN")
    ] = None,
    columns: Annotated[
        str | None, option('Column names for a file with no header, as in "choice,rt".', "NAMES")
    ] = None,
    header: Header = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Read and check, and show what would be fitted.")
    ] = False,
    out: Out = Path("results"),
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Fit drift-diffusion models to choices and response times.

    A VALUE is a number (fixed), "free", or a formula such as "0 + coherence".
    """
    asked = {name: value for name, value in locals().items() if name not in _NOT_OF_THE_FIT}
    from jaxattn import workflow
    from jaxattn.cli import display
    from jaxattn.tables.writing import check_destination

    with reporting_bad_input():
        asked["boundary"] = boundary or workflow.DEFAULT_BOUNDARIES
        if dry_run:
            display.show_dry_run(workflow.dry_run(files, **asked))
            return
        check_destination(out, workflow.OUTPUT_FILES, overwrite)
        configure_jax(no_cache)
        with display.showing_progress() as progress:
            fits = workflow.fit(files, **asked, progress=progress)
        # The report comes even if saving fails, and saving even if nobody reads the report.
        try:
            display.report(fits)
        finally:
            written = workflow.save(fits, out, overwrite=overwrite)
        display.say_written(out, written)
