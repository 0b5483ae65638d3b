"""The finished parts of a fit, kept beside its results until those are written."""

import contextlib
import hashlib
import io
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from jaxattn._numerics.compiling import code_digest
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.likelihood import Covariates
from jaxattn.tables import staging

FOLDER = ".jaxattn-resume"
# Stages of progress.
RESUMED, KEPT, NOT_KEPT = "resumed", "finished", "finished, but could not be kept for resuming"


def fingerprint(study: Study, *more: object) -> str:
    """Tell a study from any with other trials, settings or code. A user's own code needs `more`."""
    model, trials = study.model, study.trials
    digest = hashlib.sha256(code_digest().encode())
    parts = model.name, model.stored(), model.common(), study.options, trials.deadline
    arrays = (
        trials.rt,
        trials.choice,
        trials.group_of_trial,
        Covariates.of(study.design),
        study.design.limits,
    )
    for part in (repr(parts), *jax.tree.leaves((arrays, more))):
        digest.update(np.ascontiguousarray(part).tobytes())
    return digest.hexdigest()[:32]


class Finished:
    """The parts that one study has finished, each a few arrays."""

    def __init__(self, out: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = out / FOLDER, fingerprint

    def parts(self) -> Iterator[dict[str, np.ndarray]]:
        for file in sorted(self._folder.glob(f"{self._fingerprint}-*.npz")):
            # What is damaged is fitted again.
            with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
                with np.load(io.BytesIO(file.read_bytes())) as archive:
                    arrays = dict(archive)
                yield arrays

    def keep(self, number: int, arrays: Mapping[str, np.ndarray]) -> str:
        """Write a part, and return the stage reached. On a full disk the fit goes on regardless."""
        name = f"{self._fingerprint}-{number}.npz"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            staging.change(self._folder, {name: lambda file: np.savez_compressed(file, **arrays)})  # type: ignore[arg-type]
        except OSError:
            with contextlib.suppress(OSError):
                self._folder.rmdir()
            return NOT_KEPT
        return KEPT


def discard(out: Path) -> None:
    shutil.rmtree(out / FOLDER, ignore_errors=True)
