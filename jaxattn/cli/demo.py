"""`jaxattn demo`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxattn.cli.common import NoCache, Overwrite, Seed, configure_jax, reporting_bad_input

if TYPE_CHECKING:
    import pandas as pd

_SUBJECTS, _TRIALS, _LAPSE, _LAPSE_MAX = 6, 3000, 0.02, 5.0
_RANGES = {
    "drift[value]": (0.15, 0.5),
    "g": (0.3, 0.7),
    "h": (0.2, 0.6),
    "non_decision": (0.25, 0.45),
}
_DATA_FILE = "simulated_trials.csv"
_TITLE = "Simulated data: no real subjects"


def _simulate(seed: int) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Return each subject's true parameters, and their trials."""
    import jax
    import numpy as np
    import pandas as pd

    from jaxattn import ddm

    random = np.random.default_rng(seed)
    subjects = pd.RangeIndex(1, _SUBJECTS + 1, name="subject")
    truth = pd.DataFrame(
        {name: random.uniform(*ends, _SUBJECTS) for name, ends in _RANGES.items()}, subjects
    )
    slope, g, h, delay = truth.to_numpy().T[:, :, None, None]
    values = np.arange(-4.5, 5)[:, None]
    model = ddm.DDM(slope * values, ddm.Hyperbolic(g, h), 1, 0, delay, _LAPSE, _LAPSE_MAX)
    shape = (_SUBJECTS, values.size, _TRIALS // values.size)
    rt, choice = model.sample(jax.random.key(seed), shape)
    columns = {
        "subject": subjects.to_numpy()[:, None, None],
        "value": values,
        "rt": rt,
        "choice": choice,
    }
    return truth, pd.DataFrame(
        {name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()}
    )


def _unused_folder() -> Path:
    names = itertools.chain(["jaxattn-demo"], (f"jaxattn-demo-{n}" for n in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def command(
    seed: Seed = 0,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Where to write the results. [default: a new jaxattn-demo]", metavar="FOLDER"
        ),
    ] = None,
    overwrite: Overwrite = False,
    no_cache: NoCache = False,
) -> None:
    """Fit a simulated study, and compare the estimates with the truth."""
    from jaxattn import workflow
    from jaxattn.cli import display
    from jaxattn.report.files import OUTPUT_FILES, render
    from jaxattn.tables import writing

    out, names = out or _unused_folder(), (_DATA_FILE, *OUTPUT_FILES)
    with reporting_bad_input():
        writing.check_destination(out, names, overwrite)
        configure_jax(no_cache)
        display.say(
            f"{_TITLE}. Simulating {_SUBJECTS} with hyperbolic boundaries, seed {seed}.", "bold"
        )
        truth, trials = _simulate(seed)
        with display.showing_progress() as progress:
            fits = workflow.fit(
                trials,
                by="subject",
                drift="0 + value",
                boundary=("constant", "hyperbolic"),
                non_decision_range=0,
                lapse=_LAPSE,
                lapse_max=_LAPSE_MAX,
                progress=progress,
            )
        display.report(fits)
        found = fits.table[fits.table["boundary"] == "hyperbolic"].set_index("subject")
        rows = [
            [
                str(subject),
                *(f"{found.loc[subject, name]:.3f} ({true[name]:.3f})" for name in truth),
            ]
            for subject, true in truth.iterrows()
        ]
        display.show_table("Recovered (true) values", ["subject", *truth], rows)
        files = {_DATA_FILE: writing.csv_bytes(trials), **render(fits, _TITLE)}
        writing.write_files(out, files, overwrite, outdated=names)
        display.say_written(out, list(files))
