"""Compile the kernels for an NVIDIA H100 with XLA's own GPU compiler, on a machine with no GPU.

This shows each one's launches and memory, but never its speed. It needs `jax[cuda12]`, Python 3.12
or later, and a private name of JAX. Run `python -m benchmarks.survey [KERNEL...]`.
"""

import collections
import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax import lax
from jax._src import xla_bridge

from benchmarks.harness import show_table, verdict
from benchmarks.kernels import KERNELS, Kernel
from jaxattn._numerics import devices

_CARD = """\
gpu_device_info { threads_per_block_limit: 1024 threads_per_warp: 32
shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
device_memory_size: 84942979072 registers_per_core_limit: 65536 registers_per_block_limit: 65536
cuda_compute_capability { major: 9 } runtime_version: "12.8.0" driver_version: "13.0.0" }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
_CARD_BYTES = 0.75 * 84_942_979_072  # JAX takes three quarters
_MOST_LAUNCHES, _MOST_BYTES = 2000, 8e9
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency"}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\(")


@contextlib.contextmanager
def _as_on_the_card(counts: collections.Counter[tuple[str, str]] | None = None) -> Iterator[None]:
    """Take an accelerator's branches, and name each loop. Count any entries and passes."""

    def tally(*key: str) -> None:
        if counts is not None:
            jax.debug.callback(lambda: counts.update([key]))

    def named(loop: Callable[..., Any], place_of_body: int) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            caller, body = sys._getframe(1), arguments[place_of_body]
            name = f"loop_{Path(caller.f_code.co_filename).stem}_{caller.f_lineno}"

            def counted(*state: Any) -> Any:
                tally(name, "passes")
                return body(*state)

            tally(name, "entries")
            with jax.named_scope(name):
                return loop(*arguments[:place_of_body], counted, arguments[-1], **options)

        return run

    jax.clear_caches()
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        mock.patch.object(devices, "device_bytes", return_value=_CARD_BYTES),
        mock.patch.object(lax, "while_loop", named(lax.while_loop, 1)),
        mock.patch.object(lax, "fori_loop", named(lax.fori_loop, 2)),
    ):
        yield


def _passes(function: Callable[..., Any], arrays: tuple[np.ndarray, ...]) -> dict[str, float]:
    """Run a kernel on the CPU at its full size, and return each loop's mean number of passes."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    with _as_on_the_card(counts):
        jax.block_until_ready(jax.jit(function)(*arrays))
        jax.effects_barrier()
    return {name: counts[name, "passes"] / counts[name, "entries"] for name, _ in counts}


def _compiled(function: Callable[..., Any], arrays: tuple[np.ndarray, ...]) -> Any:
    jax.devices()
    topology = xla_bridge._topology_factories["cuda"]("h100", target_config=_CARD, topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(topology._make_compile_only_devices()), "card")
    on_card = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=on_card) for each in arrays]
    with _as_on_the_card():
        return jax.jit(function).lower(*shapes).compile()


def _bytes(shapes: str) -> float:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) / 8 * math.prod(int(n) for n in size.split(",") if n)
        for bits, size in arrays
    )


def launches_and_bytes(program: str, passes: Mapping[str, float]) -> np.ndarray:
    """Count a compiled program's launches, and the bytes that they write.

    A pass of a loop of unknown length counts as one launch more, since it waits for the host. Of
    several branches the longest is counted, whether or not it is taken. Updates in place are not.
    """
    computations: dict[str, list[str]] = {}
    for line in program.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*{$", line):
            lines = computations["entry" if header[1] else header[2]] = []
        elif computations:
            lines.append(line)

    def of_line(line: str) -> np.ndarray:
        if not (found := _INSTRUCTION.match(line)) or found[2] in _FREE:
            return np.zeros(2)
        if found[2] == "while":
            body = of_computation(re.findall(r"body=%([^,\s]+)", line)[0])
            if known := re.search(r'known_trip_count":{"n":"(\d+)', line):
                return int(known[1]) * body
            # A loop that the CPU never entered lies in a branch that is not taken.
            return passes.get(re.findall(r"loop_\w+", line)[-1], 0) * (body + np.array([1, 0]))
        if found[2] in ("call", "conditional"):
            called = computations.keys() & re.findall(r"%([\w.-]+)", line[found.end() :])
            return max(map(of_computation, called), key=lambda count: count[0])
        inner = [n for name in re.findall(r"calls=%([^,\s]+)", line) for n in computations[name]]
        parts = filter(None, map(_INSTRUCTION.match, [line, *inner]))
        in_place = sum(_bytes(part[1]) for part in parts if part[2] == "dynamic-update-slice")
        return np.array([1, max(_bytes(found[1]) - in_place, 0)])

    def of_computation(name: str) -> np.ndarray:
        return sum(map(of_line, computations[name]), np.zeros(2))

    return of_computation("entry")


def survey(kernel: Kernel) -> list[str]:
    function, arrays = functools.partial(kernel.function, kernel.count), kernel.arrays(kernel.count)
    compiled = _compiled(function, arrays)
    text, memory = compiled.as_text(), compiled.memory_analysis()
    has_open_loops = any(" while(" in n and "known_trip_count" not in n for n in text.splitlines())
    launches, written = launches_and_bytes(
        text, _passes(function, arrays) if has_open_loops else {}
    )
    least = memory.argument_size_in_bytes + memory.output_size_in_bytes
    held = least + memory.temp_size_in_bytes
    met = launches <= _MOST_LAUNCHES and held <= _MOST_BYTES
    sizes = (f"{size / 1e9:,.3g}" for size in (held, written, least))
    target = "" if kernel.is_sequential else verdict("2,000 launches and 8 GB", met)
    return [kernel.name, f"{launches:,.0f}", *sizes, target]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rows = [survey(KERNELS[name]) for name in sys.argv[1:] or KERNELS]
    columns = "Kernel", "Launches", "GB held", "GB written", "GB of arguments and results", "Target"
    show_table(f"Compiled for an H100 by jax {jax.__version__}, in float64", columns, rows)
