"""`jaxattn attention`."""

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
    Sheet,
    configure_jax,
    option,
    reporting_bad_input,
)


def command(
    file: Annotated[
        Path,
        typer.Argument(
            help="A row for each source: its name, its covariances, and its weight.",
            metavar="FILE",
            readable=False,
        ),
    ],
    weight: Annotated[str, option("Each source's weight in the state.", "COLUMN")] = "weight",
    noise: Annotated[
        str | None, option("Each source's noise level. [default: noise, or else 1]", "COLUMN")
    ] = None,
    budget: Annotated[float | None, option("Also give the best split of this total.", "T")] = None,
    discount_rate: Annotated[float | None, option("Plan for this discount rate.", "R")] = None,
    stopping_time: Annotated[
        list[float] | None, option("Plan for stopping at this time. Repeats.", "T")
    ] = None,
    probability: Annotated[
        list[float] | None, option("That of each stopping time. Repeats. [default: equal]", "P")
    ] = None,
    until: Annotated[float | None, option("The last time in the table and figure.", "T")] = None,
    header: Header = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Out = Path("results"),
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Plan how to divide attention among correlated sources."""
    from jaxattn.attention.best import Aim
    from jaxattn.cli import display
    from jaxattn.report import attention as reports
    from jaxattn.tables import priors, writing
    from jaxattn.tables.request import Request
    from jaxattn.tables.table import InputError, require_positive

    with reporting_bad_input():
        require_positive(
            {"--budget": budget or None, "--discount-rate": discount_rate, "--until": until}
        )
        for time in stopping_time or []:
            require_positive({"--stopping-time": time})
        if stopping_time and discount_rate:
            raise InputError("Give either --stopping-time or --discount-rate, not both.")
        if probability and (
            len(probability) != len(stopping_time or [])
            or not (min(probability) >= 0 and abs(sum(probability) - 1) < 1e-6)
        ):
            raise InputError(
                "Give one --probability for each --stopping-time, so that they sum to 1."
            )
        writing.check_destination(out, reports.OUTPUT_FILES, overwrite)

        required = {weight: "--weight"} | ({noise: "--noise"} if noise else {})
        prior = priors.read(
            file, weight, noise, Request(required, None, None, encoding, decimal, sheet, header)
        )
        configure_jax(no_cache)
        aim = Aim(stopping_time or None, probability or None, discount_rate)
        try:
            report = reports.Report(prior, aim, budget, until)
        except ValueError as error:
            raise InputError(f"{file}: {error}.") from None
        try:
            display.say(report.words())
        finally:
            writing.write_files(out, report.files(), overwrite)
        display.say_written(out, reports.OUTPUT_FILES)
