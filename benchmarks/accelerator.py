"""JAX's device: its answers against the references, then its times beside this machine's CPU.

Everything compiles first, side by side. Nothing else runs while anything is timed.
"""

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from jaxattn.fitting.optimise.lanes import Lanes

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
    seconds: float

    @classmethod
    def of(cls, kernel: Kernel, count: int) -> "_Compiled":
        arrays = jax.device_put(kernel.arrays(count))
        began = time.perf_counter()
        program = jax.jit(functools.partial(kernel.function, count)).lower(*arrays).compile()
        return cls(program, arrays, time.perf_counter() - began)

    def __call__(self) -> Any:
        return jax.block_until_ready(self.program(*self.arrays))

    def timed(self) -> tuple[Any, float]:
        """Return the results, and the median time of up to five more runs."""
        results, times = self(), [once(self)]
        times += [once(self) for _ in range(min(4, int(1 / times[0])))]
        return results, float(np.median(times))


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
    (results, seconds), ((expected, *_), cpu_seconds) = on_device.timed(), on_cpu.timed()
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
        f"{duration(cpu_seconds)} for {kernel.on_cpu:,}",
        f"{cpu_seconds / kernel.on_cpu / (seconds / kernel.count):,.1f}",
        _launches(on_device),
        f"{held / 1e9:.1f}",
        f"{on_device.seconds:.0f} s",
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


class _Use(NamedTuple):
    """What one call of a fit's kernel did."""

    real: int
    run: int
    seconds: float


@contextlib.contextmanager
def watching_lanes() -> Iterator[list[_Use]]:
    """List the calls of a fit's kernels, with how many lanes were real and how many were run."""
    calls, run = [], Lanes.run

    def watched(lanes: Lanes, kernel: Any, x: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        began, found = time.perf_counter(), run(lanes, kernel, x, blocks)
        seconds, count = time.perf_counter() - began, math.ceil(blocks.size / lanes.count)
        with lanes.placement.active():
            batch = lanes.batch(kernel.resolution)
        calls.append(_Use(blocks.size, math.ceil(blocks.size / batch) * batch, seconds))
        calls.extend([_Use(0, 0, 0)] * (count - 1))
        return found

    with mock.patch.object(Lanes, "run", watched):
        yield calls


def _fit(study: pd.DataFrame, **options: Any) -> tuple[pd.DataFrame, float, list[_Use]]:
    with watching_lanes() as calls:
        began, table = time.perf_counter(), jaxattn.fit(study, **_FIT, **options).table
    return table, time.perf_counter() - began, calls


def _fit_rows(study: pd.DataFrame, cpu: Placement) -> Iterator[list[str]]:
    """Each fit is timed with its compiling. The device's is repeated, to show it without."""
    expected, cpu_seconds, _ = _at(cpu, lambda: _fit(study))
    yield ["The CPU", duration(cpu_seconds), "", "", "", ""]
    has_numbers = expected["log_likelihood"].notna()
    runs = {"The device": {}, "The device again": {}, "A search in float32": {"float32": True}}
    for title, options in runs.items():
        table, seconds, calls = _fit(study, **options)
        real, run, inside = np.sum(calls, 0)
        lost = (expected["log_likelihood"] - table["log_likelihood"])[has_numbers]
        short = np.mean(~(lost < _SAME_LIKELIHOOD))
        converged = (table["status"] == "converged").mean()
        is_full = len(calls) <= _MOST_CALLS and real / run >= _LEAST_FILLED
        filling = f"{len(calls):,} calls, {real / run:.0%} of lanes real"
        yield [
            title,
            duration(seconds),
            duration(inside),
            "" if options else verdict(filling, is_full),
            f"{converged:.2%}, against {(expected['status'] == 'converged').mean():.2%}",
            verdict(f"{short:.2%} are lower than the CPU's by {_SAME_LIKELIHOOD}", short <= 1e-3),
        ]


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
    columns = "Kernel", "Device", "CPU", "Ratio", "Launches", "GB held", "Compiling", "Answers"
    show_table("Kernels. The ratio is that of the times for one item", columns, timed)
    del compiled
    fits = [*_fit_rows(study.result(), cpu)]
    title = f"{len(study.result()) // _TRIALS:,} hyperbolic fits of {_TRIALS} trials"
    show_table(title, ["Where", "Time", "In kernels", "Filling", "Converged", "Answers"], fits)
    print(f"In all {time.perf_counter() - began:.0f} s")
    answers = [*(cell for row in rows for cell in row), *(row[-1] for row in timed + fits)]
    return int(any("MISSED" in cell for cell in answers))
