"""`jaxattn.fit`: from a table to fitted models, and back from their files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxattn._numerics.checks import whole_number
from jaxattn.fitting import keywords, running
from jaxattn.fitting.data import preparation
from jaxattn.fitting.likelihood import Likelihood
from jaxattn.fitting.results import storage
from jaxattn.fitting.results.dry_run import DryRun
from jaxattn.fitting.results.fits import Fits
from jaxattn.fitting.results.results import Results
from jaxattn.models import catalogue
from jaxattn.report import files
from jaxattn.tables.reading import Data, PathLike
from jaxattn.tables.table import InputError


def _bayes() -> Any:
    try:
        from jaxattn import bayes
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    return bayes


def run(table: Data, options: Mapping[str, Any]) -> Results:
    """Fit as `fit` does, and use `out` only for what a stopped fit resumes from."""
    asked = keywords.split(options)[0]
    out, progress = asked["out"] and Path(asked["out"]), asked["progress"] or (lambda *_: None)
    if asked["method"] == "bayes":
        return _bayes().hierarchical.run(table, options, out, progress)
    studies = preparation.studies(table, options)
    return running.fit(studies, asked["scheduler"], out, progress, bool(asked["float32"]))


@keywords.documented
def fit(table: Data, **options: Any) -> Any:
    """Fit models to choices and response times, and return `Fits` or a `bayes.Posterior`.

    The keywords are the options of `jaxattn fit`. Each parameter, including those of your own
    model, takes a number (fixed), "free" or a formula. Bad input raises `ValueError`.

    Args:
        table: A DataFrame, a file, or several files, with a row for each trial.
    """
    return files.saved(lambda: run(table, options), options)


def dry_run(table: Data, **options: Any) -> DryRun:
    """Read and check a table as `fit` does, with its keywords, and say what would be fitted."""
    return DryRun.of(preparation.studies(table, options))


def likelihood(table: Data, *, resolution: int = 2, **options: Any) -> Likelihood:
    """Return the log-likelihood that `fit` maximises, with its keywords, as a pure function.

    It is that of one model, whose boundary is by default the hyperbola. Bounds and penalties are
    no part of it. A fit searches at a `resolution` of 1, and reports its likelihood at 2.
    """
    study, *others = preparation.studies(table, catalogue.with_one_boundary(options))
    if others:
        raise InputError("A likelihood is that of one model, with one boundary.")
    return Likelihood(study, whole_number("resolution", resolution, 8))


def load(
    folder: PathLike,
    *,
    model: Any = None,
    boundary: Any = None,
    drift: Any = None,
    trust_formulas: bool = False,
) -> Any:
    """Open the `Fits` or the `bayes.Posterior` in a folder. No code or formula in the files is run.

    Args:
        folder: The folder that `save` or `jaxattn fit` wrote, or its fit.json.
        model: Your own model, for the predictions of a fit that has one; by name, if several.
        boundary: Your own boundary, in the same way. The fitted numbers replace its own.
        drift: Your own drift, whose numbers are replaced too.
        trust_formulas: Allow `predict` and `simulate` to evaluate the formulas on new trials.
    """
    index, frames = storage.read(Path(folder))
    common = storage.common_fields(
        index, frames, {"model": model, "boundary": boundary, "drift": drift}
    )
    kind = _bayes().Posterior if "runs" in index else Fits
    return kind.restored(index, frames, **common, trusts_formulas=trust_formulas)
