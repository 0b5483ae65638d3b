"""Running the sweep in a file, and what `jaxattn sweep` then says and writes."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxattn import attention, sweeping
from jaxattn.cli import interrupts
from jaxattn.cli.sweep_kinds import Job
from jaxattn.sweeping import Stored
from jaxattn.sweeping.files import MANIFEST
from jaxattn.tables import staging, writing
from jaxattn.tables.table import InputError, counted

CHUNKS, TABLE = "sweep", "sweep.csv"
# A spreadsheet's limit, and what takes a few seconds to write.
_MOST_ROWS, _MOST_CELLS = 1_048_575, 10_000_000
_DISTRIBUTIONS = {"linear": sweeping.Uniform, "log": sweeping.LogUniform, "normal": sweeping.Normal}
_MEANINGS = {status.name.lower(): status.message for status in attention.Status} | {
    "nan": "a parameter is out of range, or no accurate answer was found",
    "not_converged": "no accurate answer was found",
    "bad_problem": "a parameter is out of range",
}


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse a table that is in the way. One beside a sweep may be that sweep's own."""
    with contextlib.suppress(InputError):
        overwrite = overwrite or bool(Stored(out / CHUNKS))
    writing.check_destination(out, [TABLE], overwrite)


@contextlib.contextmanager
def _table_withdrawn(out: Path) -> Iterator[None]:
    """Keep an old table from passing for a new sweep's. It returns if none was begun."""

    def described() -> bytes | None:
        manifest = out / CHUNKS / MANIFEST
        return manifest.read_bytes() if manifest.is_file() else None

    def settle() -> None:
        if held.exists() and described() == before:
            held.replace(out / TABLE)
        held.unlink(missing_ok=True)

    before = described()
    held = staging.hidden_name(out)
    with interrupts.followed_by(settle):
        try:
            (out / TABLE).replace(held)
        except OSError as error:
            raise writing.unwritable(out, error) from None
        yield


def run(
    job: Job, file: Path, out: Path, overwrite: bool, client: Any, chunk: int | None, float32: bool
) -> Stored:
    """Compute what the folder lacks."""
    design = job.design
    random = {name: _DISTRIBUTIONS[shape](a, b) for name, (shape, a, b) in design.random.items()}
    replaces = overwrite and (out / TABLE).exists()
    try:
        with _table_withdrawn(out) if replaces else contextlib.nullcontext():
            return sweeping.sweep(
                functools.partial(job.function, **design.fixed),
                design.grid,
                random=random,
                draws=design.draws,
                seed=design.seed,
                batched=job.batched,
                out=out / CHUNKS,
                overwrite=overwrite,
                scheduler=client,
                chunk=chunk,
                dtype="float32" if float32 else "float64",
            )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{file}: {error}.") from None


def finish(stored: Stored, out: Path, overwrite: bool) -> Iterator[str]:
    """Say how the points fared, and write the table if it is small enough."""
    counts = stored.status_counts()
    yield f"{counts.pop('ok', 0):,} of {counted(len(stored), 'point')} solved."
    for status, count in counts.items():
        yield f"{count:,} with status {status}: {_MEANINGS.get(status, 'no answer was found')}."
    yield f"\nThe rows are in {out / CHUNKS}, as Parquet."
    if len(stored) > _MOST_ROWS or len(stored) * len(stored.columns) > _MOST_CELLS:
        yield "They are too many for a CSV file. Read them with jaxattn.sweeping.Stored."
        return
    content = writing.csv_bytes(stored.read())
    if not ((out / TABLE).is_file() and (out / TABLE).read_bytes() == content):
        writing.write_files(out, {TABLE: content}, overwrite)
    yield f"They are also in {out / TABLE}"
