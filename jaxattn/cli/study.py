"""`jaxattn study` and `jaxattn compare`, which work on saved fits."""

from pathlib import Path
from typing import Annotated

import typer

from jaxattn.cli.common import Out, Overwrite, naming_options, option, reporting_bad_input


def study(
    folder: Annotated[
        Path, typer.Argument(help="The results of `jaxattn fit --by ...`.", readable=False)
    ],
    within: Annotated[
        list[str] | None,
        option(
            "Contrast this factor's levels within each subject. Repeats. "
            "[default: the factors in the formulas]",
            "COLUMN",
        ),
    ] = None,
    between: Annotated[
        str | None, option("Contrast the sets of subjects that this column labels.", "COLUMN")
    ] = None,
    subjects: Annotated[
        Path | None, option("A table of the subjects that has the --between column.", "FILE")
    ] = None,
    subject: Annotated[
        str | None,
        option("The column of --by that names subjects. [default: with most labels]", "COLUMN"),
    ] = None,
    model: Annotated[str | None, option("Use only this model of the fit.", "NAME")] = None,
    units: Annotated[
        str | None,
        option("Convert for hddm, hssm, fast-dm, rtdists, pyddm or dmcfun.", "TOOL"),
    ] = None,
    level: Annotated[float, option("The intervals' level of confidence.", "SHARE")] = 0.95,
    out: Out = Path("study"),
    overwrite: Overwrite = False,
) -> None:
    """Give a fit's means over subjects, and contrasts of conditions or of groups."""
    from jaxattn import workflow
    from jaxattn.cli import display
    from jaxattn.fitting.results.fits import Fits
    from jaxattn.report import study as report
    from jaxattn.tables import writing
    from jaxattn.tables.table import InputError

    with reporting_bad_input(), naming_options():
        writing.check_destination(out, report.OUTPUT_FILES, overwrite)
        if not isinstance(fits := workflow.load(folder), Fits):
            raise InputError(
                f"{folder} is a hierarchical fit, whose report has the population's estimates. Its "
                "subjects' estimates are not independent, so t tests on them would be wrong."
            )
        chosen = {"between": between, "subjects": subjects, "subject": subject, "units": units}
        found = report.of(fits, within or None, level, model=model, **chosen)
        writing.write_files(out, found.files, overwrite, outdated=report.OUTPUT_FILES)
        for line in found.lines:
            display.say(line)
        for grid in found.grids:
            display.show_grid(grid, "the CSV files")
        display.say_written(out, list(found.files))


def compare(
    folders: Annotated[
        list[Path],
        typer.Argument(help="Results of `jaxattn fit`.", metavar="FOLDER...", readable=False),
    ],
    csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
) -> None:
    """Rank the models of several fits of the same trials."""
    from jaxattn import workflow
    from jaxattn.cli import display
    from jaxattn.report.study import comparison_grid
    from jaxattn.tables import writing

    with reporting_bad_input():
        found = workflow.compare(folders)
    if csv:
        typer.echo(writing.csv_bytes(found.reset_index()), nl=False)
    else:
        display.show_grid(comparison_grid(found), "the output of --csv")
