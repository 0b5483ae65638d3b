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
    time: Annotated[str, option("Each sample's time, in steps.", "COLUMN")] = "time",
    state: Annotated[str, option("The state that each sample showed.", "COLUMN")] = "state",
    now: Annotated[
        int | None, option("The time now, with no event yet. [default: the last sample's]", "T")
    ] = None,
    prior: Annotated[float | None, option("Replaces the file's prior.", "P")] = None,
    tolerance: Annotated[float, option("The widest relative gap between the bounds.", "R")] = 1e-3,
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
    from jaxattn.tables import observations as records
    from jaxattn.tables import problems, writing
    from jaxattn.tables.request import Request
    from jaxattn.tables.table import InputError, fold

    with reporting_bad_input():
        if prior is not None and not 0 <= prior <= 1:
            raise InputError(f"--prior must be from 0 to 1, but is {prior:g}.")
        if not 1e-5 <= tolerance < 1:
            raise InputError(f"--tolerance must be from 1e-5 to below 1, but is {tolerance:g}.")
        if fold(time) == fold(state):
            raise InputError("--time and --state must name different columns.")
        writing.check_destination(out, reports.OUTPUT_FILES, overwrite)

        configure_jax(no_cache)
        named = problems.read(file)
        named = named if prior is None else dataclasses.replace(named, prior=prior)
        record = records.at_start(named)
        if observations is not None:
            required = {time: "--time", state: "--state"}
            request = Request(required, (time, state), None, encoding, decimal, sheet, header)
            record = records.read(observations, time, state, request, named)
        if now is not None and not record.times[-1] <= now <= named.problem.horizon:
            raise InputError(
                f"--now must be from {record.times[-1]}, when the state was last seen, to the "
                f"horizon of {named.problem.horizon}, but is {now}."
            )
        if now is None and observations is not None:
            now = int(record.times[-1])
        try:
            report = reports.Report(named, record, now, tolerance)
        except ValueError as error:
            raise InputError(f"{file}: {error}.") from None
        try:
            display.say(report.words())
        finally:
            writing.write_files(out, report.files(seed), overwrite)
        display.say_written(out, reports.OUTPUT_FILES)
