"""The files of a fit."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from jaxattn.fitting import resuming
from jaxattn.fitting.results import storage
from jaxattn.fitting.results.results import Results
from jaxattn.tables import writing
from jaxattn.tables.reading import PathLike

Found = TypeVar("Found", bound=Results)
OUTPUT_FILES = (
    *("report.html", "fits.png", "summary.txt", "boundaries.csv", "intervals.csv"),
    *(storage.TABLES, storage.INDEX, "fits.csv"),
)


def _labelled(fits: Results, curves: pd.DataFrame) -> pd.DataFrame:
    keys = fits.study.trials.groups.iloc[curves.pop("group")].reset_index(drop=True)
    clashing = {name: f"{name} (group)" for name in keys if name in curves}
    return pd.concat([keys.rename(columns=clashing), curves], axis=1)


def render(fits: Results, title: str | None = None) -> dict[str, bytes]:
    """Return the contents of the output files, by name. `title` heads the figure and summary."""
    # matplotlib is slow to import, and a fit that is not saved draws nothing.
    from jaxattn.plot import fits as plots
    from jaxattn.plot.common import png_bytes
    from jaxattn.report import page

    contents = {
        "report.html": page.html(fits, title).encode(),
        "fits.png": png_bytes(plots.figure(fits, title)),
        "summary.txt": (f"{title}\n{fits!r}\n" if title else f"{fits!r}\n").encode(),
    }
    if any(study.model.curve_names for study in fits.studies.values()):
        curves = fits.boundaries(fits.study.options.level)
        contents["boundaries.csv"] = writing.csv_bytes(_labelled(fits, curves))
    tables = {name: writing.csv_bytes(table) for name, table in fits.tables().items()}
    return contents | storage.render(fits) | tables


def save(fits: Results, out: PathLike, *, overwrite: bool = False) -> list[str]:
    """Write the tables, the report, and the files that `load` reads, in a folder. List them."""
    writing.check_destination(Path(out), OUTPUT_FILES, overwrite)
    contents = render(fits)
    # The intervals of a fit that is replaced would pass for this one's.
    writing.write_files(Path(out), contents, overwrite, outdated=OUTPUT_FILES)
    resuming.discard(Path(out))
    return list(contents)


def saved(run: Callable[[], Found], options: Mapping[str, Any]) -> Found:
    """Run a fit, and save it if its keywords name a folder. That is checked before the work."""
    out, overwrite = options.get("out"), bool(options.get("overwrite"))
    if out is not None:
        writing.check_destination(Path(out), OUTPUT_FILES, overwrite)
    found = run()
    if out is not None:
        save(found, out, overwrite=overwrite)
    return found
