"""`jaxattn.sweep`."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.typing import DTypeLike

from jaxattn import cluster
from jaxattn._numerics.checks import whole_number
from jaxattn._numerics.devices import Placement
from jaxattn.sweeping import files, folder, running
from jaxattn.sweeping.columns import allocate, frame, row_bytes
from jaxattn.sweeping.design import MOST_POINTS, SweepDesign
from jaxattn.sweeping.files import Manifest, Part
from jaxattn.sweeping.kernel import Chunk
from jaxattn.sweeping.program import Program
from jaxattn.sweeping.progress import Report, counting
from jaxattn.sweeping.stored import Stored, fits_in_memory


def _is_float64(dtype: DTypeLike) -> bool:
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (np.float32, np.float64):
            return bool(np.dtype(dtype) == np.float64)
    raise ValueError(f"dtype must be float64 or float32, but is {dtype!r}")


def _copy_into(table: list[np.ndarray], part: Part, values: Sequence[np.ndarray]) -> None:
    for array, found in zip(table, values, strict=True):
        array[part.start : part.stop] = found


def sweep(
    function: Callable[..., Any],
    grid: Mapping[str, Any] | pd.DataFrame | None = None,
    *,
    random: Mapping[str, Any] | None = None,
    draws: int | None = None,
    seed: int = 0,
    batched: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    chunk: int | None = None,
    dtype: DTypeLike = "float64",
    progress: bool | Report = True,
) -> Any:
    """Run a JAX function at many points, on every core and device.

    Args:
        function: Takes one point's parameters by name, and a random `key` if it has that
            argument. It returns numbers or arrays: bare, or in a dict, a NamedTuple or a module.
        grid: The values of each parameter, of which every combination is run. They are numbers,
            or arrays or modules of one shape, in a list or in a dict by label. The rows of a
            DataFrame are points as they stand.
        random: For each parameter, `(low, high)` or a function of a key, such as `LogUniform`.
        draws: How many times to run each point of the grid. Every point gets the same draws of
            `random`, and every run has its own `key`.
        seed: Random values depend on this and on the point alone.
        batched: Whether the function takes many points on a first axis, in place of `jax.vmap`.
        out: A folder for the results. The same call resumes a sweep that was stopped.
        overwrite: Whether to delete a different sweep in that folder, which is otherwise refused.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`.
        chunk: The points in each chunk. By default they are sized to memory and speed.
        dtype: The precision, float64 or float32.
        progress: Whether to show it; or a function of the points done and the total.

    Returns:
        A DataFrame with a row for each point: its parameters, its results and a `status`.
        With `out`, a `Stored`, which reads that table when asked.
    """
    chunk = None if chunk is None else whole_number("chunk", chunk, MOST_POINTS)
    is_float64 = _is_float64(dtype)
    placed = Placement.for_float64().active() if is_float64 else jax.enable_x64(False)
    with placed, contextlib.ExitStack() as stack:
        design = SweepDesign(grid, random, draws, seed)
        client = None if scheduler is None else stack.enter_context(cluster.connected(scheduler))
        program = Program(function, design, batched)
        columns = (*design.columns, *program.columns)
        store: Callable[[Part, Sequence[np.ndarray]], None]
        if out is not None:
            inputs = design.description() | {"precision": 64 if is_float64 else 32}
            inputs[folder.FUNCTION] = program.summary.digest
            manifest = Manifest(design.count, columns, inputs, files.versions())
            place = Path(out).expanduser()
            stack.enter_context(folder.locked(place))
            gaps = folder.prepare(place, manifest, not program.summary.is_opaque, overwrite)
            store = functools.partial(folder.write_part, place, manifest)
        elif fits_in_memory(columns, design.count):
            table, gaps = allocate(columns, design.count), [(0, design.count)]
            store = functools.partial(_copy_into, table)
        else:
            raise ValueError(f"{design.count:,} rows do not fit in memory; give a folder as out")

        done = design.count - sum(stop - start for start, stop in gaps)
        advance = stack.enter_context(counting(progress, done, design.count))

        def keep(finished: Chunk) -> None:
            part = Part(finished.start, finished.stop)
            store(part, [*design.shown(*part), *(row for rows in finished.blocks for row in rows)])
            advance(part.stop - part.start)

        work = running.Work(program, gaps, row_bytes(columns), chunk, keep)
        if gaps and client:
            running.on_cluster(work, client)
        elif gaps:
            running.here(work)
    return frame(columns, table, pd.RangeIndex(design.count)) if out is None else Stored(out)
