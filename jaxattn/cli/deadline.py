"""`jaxattn deadline`."""

import dataclasses
from pathlib import Path
from typing import Annotated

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

_DRAWS, _FEWEST_DRAWS, _MOST_DRAWS = 200, 20, 10_000


def command(
    file: Annotated[
        Path,
        typer.Argument(help="The model and the costs, in TOML.", metavar="FILE", readable=False),
    ],
    observations: Annotated[
        Path | None,
        typer.Option(
            help="A table of one subject's samples so far.", metavar="TABLE", readable=False
        ),
    ] = None,
    records: Annotated[
        Path | None,
        typer.Option(
            help="A table of many subjects' visits, from which to estimate the rates.",
            metavar="TABLE",
            readable=False,
        ),
    ] = None,
    time: Annotated[
        str, option("The column of times. In --observations they count steps.", "COLUMN")
    ] = "time",
    state: Annotated[str, option("The column of the states that were seen.", "COLUMN")] = "state",
    subject: Annotated[
        str | None, option("The column of subjects in --records. [default: subject]", "COLUMN")
    ] = None,
    hypothesis: Annotated[
        str | None,
        option("The column of known hypotheses in --records. [default: hypothesis]", "COLUMN"),
    ] = None,
    draws: Annotated[
        int | None,
        option(
            "With --records, how many plausible sets of rates to solve for. [default: 200]", "N"
        ),
    ] = None,
    now: Annotated[
        int | None,
        option("The present time, with no event yet. [default: the time of the last sample]", "T"),
    ] = None,
    prior: Annotated[
        float | None, option("The probability of hypothesis 1, in place of the file's prior.", "P")
    ] = None,
    tolerance: Annotated[
        float, option("How far above the least possible risk the policy's may be, as a share.", "R")
    ] = 1e-3,
    seed: Seed = 0,
    header: Header = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Out = Path("results"),
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Plan when to sample and when to stop, before an event that may come at any time."""
    from jaxattn.cli import display
    from jaxattn.report import deadline as reports
    from jaxattn.report import rates as rate_reports
    from jaxattn.tables import observations as samples
    from jaxattn.tables import problems, visits, writing
    from jaxattn.tables.request import Request
    from jaxattn.tables.table import InputError, fold

    with reporting_bad_input():
        if prior is not None and not 0 <= prior <= 1:
            raise InputError(f"--prior must be from 0 to 1, but is {prior:g}.")
        if not 1e-5 <= tolerance < 1:
            raise InputError(f"--tolerance must be from 1e-5 to below 1, but is {tolerance:g}.")
        if fold(time) == fold(state):
            raise InputError("--time and --state must name different columns.")
        for name, value in (("subject", subject), ("hypothesis", hypothesis), ("draws", draws)):
            if value is not None and records is None:
                raise InputError(f"--{name} needs --records.")
        if draws is not None and not _FEWEST_DRAWS <= draws <= _MOST_DRAWS:
            raise InputError(
                f"--draws must be from {_FEWEST_DRAWS} to {_MOST_DRAWS:,}, but is {draws}."
            )
        written = (*(rate_reports.OUTPUT_FILES if records else ()), *reports.OUTPUT_FILES)
        # Rates from an earlier run would pass for this policy's, unless it is made from them.
        old = {(out / name).resolve() for name in rate_reports.OUTPUT_FILES}
        is_stale = all(path.is_file() for path in old) and file.resolve() not in old
        outdated = rate_reports.OUTPUT_FILES if is_stale else ()
        writing.check_destination(out, (*written, *outdated), overwrite)

        configure_jax(no_cache)
        required = {time: "--time", state: "--state"}
        request = Request(required, (time, state), None, encoding, decimal, sheet, header)
        fitted = None
        if records is None:
            named = problems.read(file)
            named = named if prior is None else dataclasses.replace(named, prior=prior)
        else:
            outline = problems.read_outline(file)
            outline = outline if prior is None else dataclasses.replace(outline, prior=prior)
            if observations is not None and outline.step not in (None, 1):
                raise InputError(
                    f"--observations counts steps, but a step is {outline.step:g} in the records. "
                    "Run without it, and then give it with the fitted.toml that is written."
                )
            columns = visits.Columns(subject or "subject", time, state, hypothesis)
            fitted = visits.fit(records, columns, request, outline)
            named = fitted.named(outline.initial_state)
        record = samples.at_start(named)
        if observations is not None:
            record = samples.read(observations, time, state, request, named)
            if fitted is not None and record.states[0] != named.initial_state:
                # An estimated prior belongs to the state in which this subject starts.
                named = dataclasses.replace(named, prior=fitted.named(record.states[0]).prior)
                record = samples.read(observations, time, state, request, named)
        if now is not None and not record.times[-1] <= now <= named.problem.horizon:
            raise InputError(
                f"--now must be from {record.times[-1]}, when the state was last seen, to the "
                f"horizon of {named.problem.horizon}, but is {now}."
            )
        if now is None and observations is not None:
            now = int(record.times[-1])
        try:
            arguments = named, record, now, tolerance
            report = (
                reports.Report(*arguments)
                if fitted is None
                else rate_reports.Report(*arguments, fitted, draws or _DRAWS, seed)
            )
        except ValueError as error:
            raise InputError(f"{file}: {error}.") from None
        try:
            display.say(report.words())
        finally:
            writing.write_files(out, report.files(seed), overwrite, outdated)
        display.say_written(out, written)
