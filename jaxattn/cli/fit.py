"""`jaxattn fit`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxattn.cli.common import (
    Decimal,
    Encoding,
    NoCache,
    Out,
    Overwrite,
    Seed,
    Sheet,
    configure_jax,
    option,
    reporting_bad_input,
)


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Tables with a row for each trial: CSV, TSV, whitespace, Excel, Parquet or Stata.",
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
        str | None, option('Keep only these rows, as in "rt < 5".', "CONDITION")
    ] = None,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Leave out rows with a missing value.")
    ] = False,
    deadline: Annotated[
        float | None, option("Trials with no response before it are time-outs.", "SECONDS")
    ] = None,
    stimulus: Annotated[str | None, option("Each trial's right choice.", "COLUMN")] = None,
    coding: Annotated[
        str, option("With --stimulus: sign the drift, or recode the choices.", "stimulus|accuracy")
    ] = "stimulus",
    boundary: Annotated[
        list[str] | None,
        option(
            "constant, linear, exponential, hyperbolic, weibull or optimal. Repeats. "
            "[default: constant, exponential, hyperbolic]",
            "NAME",
        ),
    ] = None,
    drift: Annotated[str, option("Evidence per second.", "VALUE")] = "free",
    non_decision: Annotated[str, option("Non-decision time, in seconds.", "VALUE")] = "free",
    start: Annotated[str, option("Starting evidence, in the boundary's units.", "VALUE")] = "0",
    noise: Annotated[str, option("Standard deviation after one second.", "VALUE")] = "1",
    lapse: Annotated[str, option("Share of responses that are guesses.", "VALUE")] = "0.02",
    lapse_max: Annotated[
        float | None,
        option("The latest guess. [default: each group's slowest response]", "SECONDS"),
    ] = None,
    drift_sd: Annotated[str, option("Normal spread of the drift over trials.", "VALUE")] = "0",
    start_range: Annotated[str, option("Width of a uniform spread of the start.", "VALUE")] = "0",
    non_decision_range: Annotated[str, option("Likewise, of non-decision time.", "VALUE")] = "0",
    leak: Annotated[
        str, option("Decay of evidence per second. Needs --method paths.", "VALUE")
    ] = "0",
    method: Annotated[
        str, option("Solve the likelihood, or simulate it.", "exact|paths")
    ] = "exact",
    seed: Seed = 0,
    starts: Annotated[int, option("Starting points for each fit.", "N")] = 4,
    columns: Annotated[
        str | None, option('Column names for a file with no header, as in "choice,rt".', "NAMES")
    ] = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Out = Path("results"),
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Fit drift-diffusion models to choices and response times.

    A VALUE is a number (fixed), "free", or a formula such as "0 + coherence".
    """
    from jaxattn import workflow
    from jaxattn.cli import display
    from jaxattn.tables.writing import check_destination

    with reporting_bad_input():
        check_destination(out, workflow.OUTPUT_FILES, overwrite)
        configure_jax(no_cache)
        with display.showing_progress() as progress:
            fits = workflow.fit(
                files,
                rt=rt,
                rt_unit=rt_unit,
                choice=choice,
                upper=upper,
                by=by or None,
                where=where,
                drop_missing=drop_missing,
                deadline=deadline,
                stimulus=stimulus,
                coding=coding,
                boundary=boundary or workflow.DEFAULT_BOUNDARIES,
                drift=drift,
                non_decision=non_decision,
                start=start,
                noise=noise,
                lapse=lapse,
                lapse_max=lapse_max,
                drift_sd=drift_sd,
                start_range=start_range,
                non_decision_range=non_decision_range,
                leak=leak,
                method=method,
                seed=seed,
                starts=starts,
                columns=columns,
                encoding=encoding,
                decimal=decimal,
                sheet=sheet,
                progress=progress,
            )
        # The report comes even if saving fails, and saving even if nobody reads the report.
        try:
            display.report(fits)
        finally:
            workflow.save(fits, out, overwrite=overwrite)
        display.say_written(out, workflow.OUTPUT_FILES)
