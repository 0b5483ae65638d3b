"""JAX's device: its answers against the references, then its times beside this machine's CPU.

Everything compiles first, side by side. Nothing else runs while anything is timed.
"""

import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import duration, hardware, once, show_table, verdict
from benchmarks.kernels import KERNELS, Kernel
from benchmarks.references import CHECKS
from jaxattn import ddm
from jaxattn._numerics import devices
from jaxattn._numerics.devices import Placement
from jaxattn.fitting.optimise import lanes

_SUBJECTS, _TRIALS = 10_000, 120
_FIT = {"by": "subject", "drift": "0 + value", "boundary": "hyperbolic", "non_decision_range": 0}
_SAME_LIKELIHOOD = 0.01
_MOST_CALLS, _LEAST_FILLED = 300, 0.7


def _at(placement: Placement, work: Callable[[], Any]) -> Any:
    with placement.active():
        return work()


class _Compiled(NamedTuple):
    program: Any
    arrays: Any

    @classmethod
    def of(cls, kernel: Kernel, count: int) -> "_Compiled":
        arrays = jax.device_put(kernel.arrays(count))
        program = jax.jit(functools.partial(kernel.function, count)).lower(*arrays).compile()
        return cls(program, arrays)

    def __call__(self) -> Any:
        return jax.block_until_ready(self.program(*self.arrays))

    def timed(self, copies: int = 1) -> tuple[Any, float]:
        """Return the results, and the median time of some copies that run side by side."""
        times: list[float] = []
        with ThreadPoolExecutor(copies) as pool:
            # A first run is slower by some milliseconds, which matters only if it is short.
            while len(times) < 5 and sum(times) < 2:
                began, placement = time.perf_counter(), Placement.current()
                results = [*pool.map(functools.partial(_at, placement), [self] * copies)].pop()
                times.append(time.perf_counter() - began)
        return results, float(np.median(times[1:] or times))


def _launches(work: Callable[[], Any]) -> str:
    """Count what a GPU runs, copies included."""
    if devices.platform() != "gpu":
        return ""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for each in profile.planes if "GPU" in each.name for line in each.lines]
    return f"{sum(1 for line in lines if 'Stream' in line.name for _ in line.events):,}"


def _difference(kernel: Kernel, found: np.ndarray, expected: np.ndarray) -> float:
    apart = np.abs(found - expected) / (1 + np.abs(expected))
    # Rounding can turn one of a path's steps, and then it goes its own way.
    return np.mean(~(apart < 1e-4)) if kernel.is_random else apart.max()


def _kernel_row(kernel: Kernel, on_device: _Compiled, on_cpu: _Compiled) -> list[str]:
    results, seconds = on_device.timed()
    # XLA spreads one call poorly over the cores, so each gets a call of its own.
    (expected, *_), cpu_seconds = on_cpu.timed(devices.cores())
    cpu_count = kernel.on_cpu * devices.cores()
    expected = np.atleast_1d(expected)
    difference = _difference(
        kernel, np.asarray(results[0].ravel()[: expected.size]), expected.ravel()
    )
    failed = max(np.isnan(np.asarray(each)).mean() for each in results)
    allowed = kernel.tolerance if devices.has_float64() else 0.01
    use = on_device.program.memory_analysis()
    held = use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes
    return [
        kernel.name,
        duration(seconds),
        f"{duration(cpu_seconds)} for {cpu_count:,}",
        f"{cpu_seconds / cpu_count / (seconds / kernel.count):,.1f}",
        _launches(on_device),
        f"{held / 1e9:.1f}",
        verdict(
            f"{difference:.0e} apart, {failed:.0e} NaN", difference <= allowed and failed < 1e-3
        ),
    ]


def _study(subjects: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    drift, delay = random.uniform([0.3, 0.2], [0.9, 0.4], (subjects, 2)).T[..., None]
    value = random.normal(size=(subjects, _TRIALS))
    model = ddm.DDM(drift * value, ddm.Hyperbolic(0.5, 0.3), 1.0, 0.0, delay, 0.02, 5.0)
    rt, choice, _ = ddm.simulate_paths(jax.random.key(0), model)
    columns = {"subject": np.indices(value.shape)[0], "value": value, "rt": rt, "choice": choice}
    return pd.DataFrame({name: np.ravel(each) for name, each in columns.items()})


@dataclass
class _Use:
    """What a fit asked of its kernels."""

    calls: int = 0
    real: int = 0  # the lanes that held trials
    run: int = 0
    compiling: float = 0
    running: float = 0


class _Fitted(NamedTuple):
    table: pd.DataFrame
    seconds: float
    use: _Use

    @classmethod
    def of(cls, study: pd.DataFrame, **options: Any) -> "_Fitted":
        use, run, compiled = _Use(), lanes.Lanes.run, lanes.Kernel.compiled

        def wait(kernel: lanes.Kernel) -> Any:
            use.compiling += once(lambda: compiled(kernel))
            return compiled(kernel)

        def watch(own: lanes.Lanes, kernel: lanes.Kernel, x: Any, blocks: np.ndarray) -> Any:
            wait(kernel)
            began, found = time.perf_counter(), run(own, kernel, x, blocks)
            use.running += time.perf_counter() - began
            batch = _at(own.placement, lambda: own.batch(kernel.resolution))
            use.calls += math.ceil(blocks.size / own.count)
            use.real += blocks.size
            use.run += math.ceil(blocks.size / batch) * batch
            return found

        with (
            mock.patch.object(lanes.Lanes, "run", watch),
            mock.patch.object(lanes.Kernel, "compiled", wait),
        ):
            began, table = time.perf_counter(), jaxattn.fit(study, **_FIT, **options).table
        found = cls(table, time.perf_counter() - began, use)
        print(f"{len(table):,} fits took {found.seconds:.1f} s: {use}", file=sys.stderr)
        return found

    def row(self, title: str, on_cpu: "_Fitted") -> list[str]:
        expected = on_cpu.table["log_likelihood"][: len(self.table)]
        apart = (expected - self.table["log_likelihood"])[expected.notna()].abs()
        differ = int((~(apart < _SAME_LIKELIHOOD)).sum())
        return [
            f"{len(self.table):,} {title}",
            *map(duration, (self.seconds, self.use.compiling, self.use.running)),
            f"{(self.table['status'] == 'converged').sum():,}",
            verdict(f"{differ} are {_SAME_LIKELIHOOD} apart", differ <= 1e-3 * len(apart)),
        ]


def _fit_rows(study: pd.DataFrame, cpu: Placement) -> tuple[list[list[str]], str]:
    """Return the table's rows, and how well the device was filled."""
    found = _Fitted.of(study)
    # This one ends on the CPU, whose time for all the subjects the next fit shows.
    rough = _Fitted.of(study.head(len(study) // 10), float32=True)
    on_cpu = _at(cpu, lambda: _Fitted.of(study))
    titled = {"on the device": found, "on the CPU": on_cpu, "searched in float32": rough}
    calls, filled = found.use.calls, found.use.real / found.use.run
    filling = (
        verdict(f"{calls:,} calls; at most {_MOST_CALLS}", calls <= _MOST_CALLS),
        verdict(
            f"{filled:.0%} of lanes real; at least {_LEAST_FILLED:.0%}", filled >= _LEAST_FILLED
        ),
    )
    return [each.row(title, on_cpu) for title, each in titled.items()], ". ".join(filling)


def main(quick: bool) -> int:
    """Print three tables. Return 1 if an answer is wrong."""
    began, cpu = time.perf_counter(), Placement(devices.cpu(), True)
    device = Placement(None, not devices.lacks_float64())
    kernels = [*KERNELS.values()]
    if quick or not devices.on_accelerator():
        kernels = [kernel._replace(count=kernel.on_cpu) for kernel in kernels]
    precisions = {"float64": device} if device.is_float64 else {}
    precisions["float32"] = Placement(None, False)
    with ThreadPoolExecutor(devices.cores()) as pool:

        def start(placement: Placement, work: Callable[..., Any], *arguments: Any) -> Any:
            return pool.submit(_at, placement, functools.partial(work, *arguments))

        compiled = [[start(device, _Compiled.of, kernel, kernel.count)] for kernel in kernels]
        checked = {
            n: [start(each, check) for each in precisions.values()] for n, check in CHECKS.items()
        }
        for kernel, pair in zip(kernels, compiled, strict=True):
            pair.append(start(cpu, _Compiled.of, kernel, kernel.on_cpu))
        study = start(cpu, _study, _SUBJECTS // (50 if quick else 1))

    shares = {name: [each.result() for each in found] for name, found in checked.items()}
    rows = [[name, *(verdict(f"{s:.1g}", s <= 1) for s in found)] for name, found in shares.items()]
    print(hardware())
    show_table("The worst error, as a share of the tolerance", ["Reference", *precisions], rows)
    with device.active():
        timed = [
            _kernel_row(kernel, *(each.result() for each in pair))
            for kernel, pair in zip(kernels, compiled, strict=True)
        ]
    columns = "Kernel", "Device", "CPU", "Ratio", "Launches", "GB held", "Answers"
    show_table("Kernels. The ratio is that of the times for one item", columns, timed)
    del compiled
    fits, filling = _fit_rows(study.result(), cpu)
    columns = "Fits", "Time", "Compiling", "In kernels", "Converged", "Against the CPU"
    show_table(f"Hyperbolic fits of {_TRIALS} trials each", columns, fits)
    print(filling)
    print(f"In all {time.perf_counter() - began:.0f} s")
    answers = [*(cell for row in rows for cell in row), *(row[-1] for row in timed + fits)]
    return int(any("MISSED" in cell for cell in answers))
