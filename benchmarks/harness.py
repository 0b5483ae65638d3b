"""Timing, peak memory, and the table of results."""

import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

_IMPORTS: list[float] = []


@dataclass
class Row:
    """One measurement. docs/benchmarks.md says what `error` is for each subject."""

    work: str
    seconds: float | None = None
    compiling: float | None = None
    peak_bytes: float | None = None
    error: float | None = None
    verdict: str = ""


def missing(*modules: str) -> str:
    """Return a note if any of these is not installed, and otherwise nothing."""
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"skipped: no {', '.join(absent)}" if absent else ""


def verdict(text: str, met: bool) -> str:
    return f"{text}: {'met' if met else 'MISSED'}"


def once(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_time(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(once(work) for _ in range(repeats))


def in_new_process(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[float, int, str]:
    """Run Python; return its seconds, peak resident bytes and output."""
    # Started from a small launcher, since a child inherits its parent's peak on Linux.
    launcher = (
        "import resource, subprocess, sys, time; began = time.perf_counter();"
        "subprocess.run([sys.executable, *sys.argv[2:]], check=True);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "open(sys.argv[1], 'w').write(f'{time.perf_counter() - began} {usage.ru_maxrss}')"
    )
    # Parent and child may share one GPU.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "usage")
        command = [sys.executable, "-c", launcher, str(report), *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        seconds, peak = report.read_text().split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), done.stdout


def unit() -> float:
    """Return the seconds that a new process takes to import JAX and pandas.

    It is the median of the last three, of which one is new, since a shared machine's speed drifts.
    """
    for _ in range(1 if _IMPORTS else 3):
        _IMPORTS.append(in_new_process(["-c", "import jax, pandas"], {})[0])
    return statistics.median(_IMPORTS[-3:])


def in_units(work: str, seconds: float, most: float) -> Row:
    units = seconds / unit()
    return Row(work, seconds, verdict=verdict(f"{units:.1f} units; at most {most}", units <= most))


def data_file(name: str) -> Path | None:
    path = Path(os.environ.get("JAXATTN_DATA", ""), name)
    return path if path.is_file() else None


def cold_fit(*arguments: str | Path) -> tuple[float, int, pd.DataFrame]:
    """Run `jaxattn fit` with nothing compiled; return its seconds, peak bytes and table."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "jaxattn", "fit", *map(str, arguments), "--out", f"{folder}/results"]
        empty = {"XDG_CACHE_HOME": folder, "JAXATTN_NO_CACHE": "0"}
        seconds, peak, _ = in_new_process(command, empty)
        return seconds, peak, pd.read_csv(f"{folder}/results/fits.csv")


def cold_study(work: str, *arguments: str | Path) -> Row:
    """Hold a whole command to 25 units and 2 GB."""
    seconds, peak, table = cold_fit(*arguments)
    row = in_units(f"{work}: {table['log_likelihood'].count()} of {len(table)} fitted", seconds, 25)
    row.peak_bytes = peak
    row.verdict += verdict("; under 2 GB", peak < 2e9)
    return row


def hardware() -> str:
    import jax

    processor, description = platform.processor(), Path("/proc/cpuinfo")
    if description.exists():
        names = [line for line in description.read_text().splitlines() if "model name" in line]
        processor = names[0].partition(":")[2].strip() if names else processor
    return (
        f"{processor}, {os.cpu_count()} cores; device {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, jax {jax.__version__}, float64"
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-4:
        return f"{1e6 * seconds:.3g} us"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=230, markup=False).print(title, table)


def show(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[str]:
        memory = "" if row.peak_bytes is None else f"{row.peak_bytes / 1e9:.2f} GB"
        error = "" if row.error is None else f"{row.error:.0e}"
        times = duration(row.seconds), duration(row.compiling)
        return [row.work, *times, memory, error, row.verdict]

    columns = "Work", "Time", "Compiling", "Peak memory", "Error", "Target"
    show_table(hardware(), columns, map(cells, rows))
