"""A sweep beside its bare kernel, on one core and on two, and its memory as it grows."""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Row, in_new_process, missing, once, verdict

_SOURCES = 5
# The formula costs less than writing its row does, so it shows what a sweep adds.
_SOLVER, _FORMULA = "attention.solve", "the optimal boundary"


def _split(correlation: Any, noise: Any, budget: Any) -> Any:
    from jaxattn import attention

    lags = np.abs(np.subtract.outer(np.arange(_SOURCES), np.arange(_SOURCES)))
    covariance = sum((lags == lag) * correlation[:, None, None] ** lag for lag in range(_SOURCES))
    levels = 1 + noise[:, None] * np.linspace(0, 1, _SOURCES)
    return attention.solve(covariance, np.arange(1.0, _SOURCES + 1), budget, levels)


def _boundary(cost: Any, prior_sd: Any, t: Any) -> dict[str, Any]:
    from jaxattn import stopping

    rule = stopping.UncertainDifference(cost, prior_sd)
    return {"height": rule(t), "belief": rule.belief(t)}


# Each with the ends of its parameters, and the result to compare.
_KERNELS: dict[str, tuple[Callable[..., Any], dict[str, tuple[float, float]], str]] = {
    _SOLVER: (
        _split,
        {"correlation": (-0.9, 0.9), "noise": (0, 2), "budget": (0.1, 20)},
        "variance",
    ),
    _FORMULA: (
        _boundary,
        {"cost": (0.01, 1), "prior_sd": (0.2, 5), "t": (0, 10)},
        "height",
    ),
}


def _grid(name: str, points: int) -> dict[str, np.ndarray]:
    counts = zip(_KERNELS[name][1].items(), (points // 10_000, 100, 100), strict=True)
    return {parameter: np.linspace(*ends, count) for (parameter, ends), count in counts}


def _times(name: str, points: int, repeats: int) -> dict[str, Any]:
    """Time the kernel and the sweeps by turns: each one's first run, and its median after that."""
    import jax

    import jaxattn

    function, _, compared = _KERNELS[name]
    grid, kernel, found = _grid(name, points), jax.jit(function), {}
    sweep = jaxattn.sweep

    def stored() -> None:
        with tempfile.TemporaryDirectory() as folder:
            sweep(function, grid, batched=True, out=folder, progress=False)

    with jax.enable_x64(True):
        inputs = jax.device_put(
            [axis.ravel() for axis in np.meshgrid(*grid.values(), indexing="ij")]
        )
        works = {
            "bare": lambda: found.update(bare=jax.device_get(kernel(*inputs))),
            "table": lambda: found.update(
                table=sweep(function, grid, batched=True, progress=False)
            ),
            "folder": stored,
        }
        runs = [[once(work) for work in works.values()] for _ in range(1 + repeats)]
    bare = found["bare"][compared] if isinstance(found["bare"], dict) else found["bare"].variance
    return {
        "first": dict(zip(works, runs[0], strict=True)),
        "later": dict(zip(works, map(statistics.median, zip(*runs[1:], strict=True)), strict=True)),
        "error": float(np.abs(found["table"][compared].to_numpy() / bare - 1).max()),
    }


def _in_child(call: str, cores: int | None = None) -> tuple[int, str]:
    """Return the peak memory and the output of a call, kept to some cores before JAX starts."""
    program = f"from benchmarks import sweep; sweep.{call}"
    if cores:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        program = f"import os; os.sched_setaffinity(0, {allowed}); {program}"
    return in_new_process(["-c", program], {})[1:]


def _rows(name: str, points: int, where: str, times: dict[str, Any]) -> Iterator[Row]:
    first, later = times["first"], times["later"]
    title = f"{points:,} points of {name}{where}"
    yield Row(f"{title}: the bare kernel", later["bare"], first["bare"] - later["bare"])
    for way in ("table", "folder"):
        ratio = later[way] / later["bare"]
        compiling = first[way] - later[way] if way == "table" else None
        note = verdict(f"{ratio:.2f}x the kernel; at most 1.2x", ratio <= 1.2)
        if name == _FORMULA:
            extra = 1e9 * (later[way] - later["bare"]) / points
            note = (
                f"{ratio:.2f}x the kernel, which is too cheap for 1.2x: {extra:.0f} ns a point more"
            )
        error = times["error"] if way == "table" else None
        yield Row(f"{title}: sweep to a {way}", later[way], compiling, error=error, verdict=note)


def print_times(name: str, points: int) -> None:
    print(json.dumps(_times(name, points, 3)))


def store(points: int) -> None:
    import jaxattn

    with tempfile.TemporaryDirectory() as folder:
        grid = _grid(_SOLVER, points)
        print(once(lambda: jaxattn.sweep(_split, grid, batched=True, out=folder, progress=False)))


def _by_cores(name: str, points: int) -> Iterator[Row]:
    import jax

    call = f"print_times({name!r}, {points})"
    if (
        jax.default_backend() != "cpu"
        or sys.platform != "linux"
        or len(os.sched_getaffinity(0)) < 2
    ):
        yield from _rows(name, points, "", json.loads(_in_child(call)[1]))
        return
    one, two = (json.loads(_in_child(call, cores)[1]) for cores in (1, 2))
    yield from _rows(name, points, ", one core", one)
    yield from _rows(name, points, ", two cores", two)
    gain = one["later"]["table"] / two["later"]["table"]
    note = verdict(f"{gain:.2f}x; at least 1.6x", gain >= 1.6)
    yield Row(f"A sweep of {name}: two cores against one", verdict=note)


def _memory() -> Iterator[Row]:
    (small, first), (large, second) = (_in_child(f"store({10**power})") for power in (6, 7))
    yield Row("1,000,000 points to a folder, with compiling", float(first), peak_bytes=small)
    note = verdict(f"{large / small:.2f}x the memory; at most 1.1x", large <= 1.1 * small)
    yield Row("10,000,000 points likewise", float(second), peak_bytes=large, verdict=note)


def rows(quick: bool) -> Iterator[Row]:
    if note := missing("pyarrow"):
        yield Row("Sweeps", verdict=note)
    elif quick:
        yield from _rows(_FORMULA, 1_000_000, "", _times(_FORMULA, 1_000_000, 1))
    else:
        yield from _by_cores(_SOLVER, 1_000_000)
        yield from _rows(_FORMULA, 1_000_000, "", _times(_FORMULA, 1_000_000, 5))
        yield from _memory()
