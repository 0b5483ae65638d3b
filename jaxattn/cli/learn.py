"""`jaxattn learn next` and `jaxattn learn compare`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxattn.cli.common import (
    Command,
    Decimal,
    Encoding,
    NoCache,
    Out,
    Overwrite,
    Seed,
    configure_jax,
    option,
    reporting_bad_input,
)

if TYPE_CHECKING:
    from jaxattn.tables.alternatives import Alternatives, Columns

app = typer.Typer(help="Choose what to measure next.", no_args_is_help=True, rich_markup_mode=None)

POLICY_NAMES = (
    "exploration, exploitation, equal, mixed, epsilon-greedy, boltzmann, interval, ucb1, thompson, "
    "gittins or knowledge-gradient"
)
AlternativesFile = Annotated[
    Path,
    typer.Argument(
        help="A row for each alternative: its name, mean, sd and noise_sd.",
        metavar="ALTERNATIVES",
        readable=False,
    ),
]
MeasurementsFile = Annotated[
    Path | None,
    typer.Argument(
        help="A row for each measurement so far: the alternative's name, and its value.",
        metavar="[MEASUREMENTS]",
        readable=False,
    ),
]
Name = Annotated[
    str | None, option("The names, in both tables. [default: alternative, or the first]", "COLUMN")
]
Mean = Annotated[str, option("The prior means.", "COLUMN")]
Value = Annotated[str, option("The measured values.", "COLUMN")]
BetaColumns = Annotated[
    tuple[str, str] | None, option("Values are 0 or 1, and these columns are a Beta prior.", "A B")
]
NoiseSd = Annotated[float | None, option("A measurement's noise, if no column has it.", "SD")]
Position = Annotated[str | None, option("Alternatives close in this are alike.", "COLUMN")]
LengthScale = Annotated[float | None, option("The distance at which correlation is 0.61.", "L")]
Minimize = Annotated[bool, typer.Option("--minimize", help="Lower values are better.")]
Discount = Annotated[float, option("The weight of each reward beside the one before.", "D")]
Sheet = Annotated[str | None, option("The workbook's sheet of alternatives.", "NAME")]
MeasurementsSheet = Annotated[str | None, option("That of measurements.", "NAME")]
Header = Annotated[int | None, option("The line of the alternatives' header.", "LINE")]
MeasurementsHeader = Annotated[int | None, option("That of the measurements'.", "LINE")]


def _check_ranges(ranges: dict[str, tuple[float | None, float, float]]) -> None:
    from jaxattn.tables.table import InputError

    for name, (value, least, most) in ranges.items():
        if value is not None and not least <= value <= most:
            low = "above 0" if 0 < least < 1e-9 else f"at least {least:g}"
            high = "finite" if most >= 1e150 else f"at most {most:,}"
            raise InputError(f"{name} must be {low} and {high}, but is {value:g}.")


def _read(
    files: tuple[Path, Path | None],
    places: list[tuple[str | None, int | None]],
    columns: "Columns",
    encoding: str,
    decimal: str | None,
) -> "Alternatives":
    from jaxattn.tables import alternatives, measurements
    from jaxattn.tables.request import Request
    from jaxattn.tables.table import InputError

    _check_ranges(
        {
            "--noise-sd": (columns.noise_sd, 0, 1e150),
            "--length-scale": (columns.length_scale, 1e-150, 1e150),
        }
    )
    if (columns.position is None) != (columns.length_scale is None):
        raise InputError("Give --position and --length-scale together.")
    if columns.beta and (columns.position or columns.noise_sd is not None):
        raise InputError("Beliefs under --beta are independent, and take no --position or noise.")
    first, second = (Request({}, None, None, encoding, decimal, *place) for place in places)
    prior = alternatives.read(files[0], columns, first)
    return measurements.update(prior, files[1], columns, second) if files[1] else prior


@app.command("next", cls=Command)
def next_measurement(
    alternatives: AlternativesFile,
    measurements: MeasurementsFile = None,
    cost: Annotated[
        float | None, option("That of a measurement, in the values' unit.", "C")
    ] = None,
    remaining: Annotated[
        float | None, option("Measurements are rewards, and this many follow the next.", "N")
    ] = None,
    discount: Discount = 1.0,
    minimize: Minimize = False,
    name: Name = None,
    mean: Mean = "mean",
    value: Value = "value",
    beta: BetaColumns = None,
    noise_sd: NoiseSd = None,
    position: Position = None,
    length_scale: LengthScale = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    measurements_sheet: MeasurementsSheet = None,
    header: Header = None,
    measurements_header: MeasurementsHeader = None,
    out: Annotated[Path | None, option("Also write a table and a figure here.", "FOLDER")] = None,
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Say what is best now, what to measure next, and whether that is worth its cost."""
    from jaxattn.cli import display
    from jaxattn.report import learning_advice as reports
    from jaxattn.tables import writing
    from jaxattn.tables.alternatives import Columns
    from jaxattn.tables.table import InputError

    with reporting_bad_input():
        _check_ranges(
            {
                "--cost": (cost, 0, 1e150),
                "--discount": (discount, 1e-150, 1),
                "--remaining": (remaining, 0, math.inf if discount < 1 else 1e150),
            }
        )
        if remaining is None and discount < 1:
            raise InputError("--discount weighs later rewards. Count them with --remaining.")
        if remaining is not None and cost is not None:
            raise InputError("With --remaining, a measurement is the reward. Leave out --cost.")
        if out:
            writing.check_destination(out, reports.OUTPUT_FILES, overwrite)
        configure_jax(no_cache)
        columns = Columns(name, mean, value, beta, position, length_scale, noise_sd)
        files = (alternatives, measurements)
        places = [(sheet, header), (measurements_sheet, measurements_header)]
        advice = reports.Advice(
            _read(files, places, columns, encoding, decimal), minimize, cost, remaining, discount
        )
        try:
            display.say(advice.words())
            display.show_table(*advice.summary())
        finally:
            if out:
                writing.write_files(out, advice.files(), overwrite)
        if out:
            display.say_written(out, reports.OUTPUT_FILES)


@app.command(cls=Command)
def compare(
    alternatives: AlternativesFile,
    measurements: MeasurementsFile = None,
    budget: Annotated[int, option("How many more measurements to make.", "N")] = 20,
    policy: Annotated[
        list[str] | None,
        option(f"{POLICY_NAMES}, with any parameter as in interval=1.5. Repeats.", "NAME"),
    ] = None,
    online: Annotated[bool, typer.Option("--online", help="Measurements are rewards.")] = False,
    discount: Discount = 1.0,
    indifference: Annotated[float, option("A choice this near the best will do.", "D")] = 0.0,
    truth: Annotated[str | None, option("True values. [default: draw them]", "COLUMN")] = None,
    replications: Annotated[int, option("How many times to run each policy.", "N")] = 2000,
    seed: Seed = 0,
    minimize: Minimize = False,
    name: Name = None,
    mean: Mean = "mean",
    value: Value = "value",
    beta: BetaColumns = None,
    noise_sd: NoiseSd = None,
    position: Position = None,
    length_scale: LengthScale = None,
    encoding: Encoding = "utf-8-sig",
    decimal: Decimal = None,
    sheet: Sheet = None,
    measurements_sheet: MeasurementsSheet = None,
    header: Header = None,
    measurements_header: MeasurementsHeader = None,
    out: Out = Path("results"),
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Simulate measurement policies on these alternatives, and draw their curves."""
    from jaxattn.cli import display
    from jaxattn.report import learning_comparison as reports
    from jaxattn.tables import writing
    from jaxattn.tables.alternatives import Columns
    from jaxattn.tables.table import InputError

    with reporting_bad_input():
        _check_ranges(
            {
                "--budget": (budget, 1, 10**7),
                "--discount": (discount, 1e-150, 1),
                "--indifference": (indifference, 0, 1e150),
                "--replications": (replications, 2, 10**7),
            }
        )
        if discount < 1 and not online:
            raise InputError("--discount weighs rewards, which count only with --online.")
        writing.check_destination(out, reports.OUTPUT_FILES, overwrite)
        configure_jax(no_cache)
        columns = Columns(name, mean, value, beta, position, length_scale, noise_sd, truth)
        files = (alternatives, measurements)
        places = [(sheet, header), (measurements_sheet, measurements_header)]
        comparison = reports.Comparison(
            _read(files, places, columns, encoding, decimal),
            reports.Trial(budget, online, discount, indifference, replications, seed),
            policy or reports.USUAL_POLICIES,
            minimize,
        )
        try:
            display.say(comparison.words())
            display.show_table(*comparison.summary())
        finally:
            writing.write_files(out, comparison.files(), overwrite)
        display.say_written(out, reports.OUTPUT_FILES)
