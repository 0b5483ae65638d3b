"""Compiling a kernel quickly, and keeping it for later processes.

JAX's own cache must be turned on for the whole process, and saves compiling but not tracing. So a
kernel that has a name is kept whole, and is loaded with neither.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import threading
import uuid
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from jaxattn._numerics import cache, devices

# The settings of JAX that can change a kernel.
_SETTINGS = (
    *("jax_enable_x64", "jax_disable_most_optimizations", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)
# Threads that trace together both finish late. In turn, the first compiles while the next traces.
_TRACING = threading.RLock()


def compiler_options(is_brief: bool = False) -> dict[str, Any]:
    """Return options that halve the time to compile on a CPU.

    They do not slow a fit's kernels, but have made a scanned loop three times as slow. Brief work
    is not optimised at all: it then compiles in a third of that time, and runs five times as long.
    """
    if devices.on_accelerator():
        return {}
    old_emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    level = 0 if is_brief or jax.config.values["jax_disable_most_optimizations"] else 1
    # Unless told, XLA uses half of a wide processor's vectors.
    wide = {"xla_cpu_prefer_vector_width": 512}
    return {"xla_backend_optimization_level": level, **old_emitters, **wide}


@functools.cache
def code_digest() -> str:
    versions = [metadata.version(name) for name in ("jax", "jaxlib", "equinox", "optax")]
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


@functools.cache
def _processor() -> str:
    """Tell this CPU from any that lacks some of its instructions, as in a shared home folder."""
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line for line in lines if line.startswith(("flags", "Features")))
    return platform.node()


def _file(folder: Path, name: str, used: Sequence[Any]) -> Path:
    hardware = [(each.id, each.device_kind, each.client.platform_version) for each in used]
    settings = [jax.config.values[each] for each in _SETTINGS], os.environ.get("XLA_FLAGS")
    key = name, code_digest(), platform.python_version(), _processor(), devices.platform()
    digest = hashlib.sha256(repr((key, hardware, settings)).encode())
    return folder / f"jaxattn-{digest.hexdigest()}.kernel"


def _loaded(file: Path, used: Sequence[Any]) -> Any:
    """Return the kernel in a file, or None if that is absent, damaged or refused."""
    with contextlib.suppress(OSError, jax.errors.JaxRuntimeError):
        checksum, _, content = file.read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(content).hexdigest().encode():
            code, inputs, outputs = pickle.loads(content)
            load = serialize_executable.deserialize_and_load
            return load(code, inputs, outputs, used[0].client, used)
    return None


def _keep(kernel: Any, file: Path) -> None:
    # Not every backend can save a kernel.
    with contextlib.suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        content = pickle.dumps(serialize_executable.serialize(kernel))
        file.write_bytes(hashlib.sha256(content).hexdigest().encode() + b"\n" + content)


def compile_kernel(
    name: str | None,
    build: Callable[[], tuple[Callable[..., Any], Sequence[Any]]],
    used: Sequence[Any] | None = None,
    is_brief: bool = False,
) -> Any:
    """Load a kernel, or else compile the function and arguments that `build` returns.

    `name` must tell it from every other kernel, or be None. `used` are its devices.
    """
    used = used or devices.local()[:1]
    folder = cache.folder() if name else None
    file = _file(folder, f"{name} {is_brief}", used) if folder and name else None
    if file and (kernel := _loaded(file, used)):
        return kernel
    function, inputs = build()
    if file:
        # A kernel that came from JAX's own cache cannot be saved again, so it must not be there.
        function = functools.partial(function)
        function.__name__ = f"kernel_{uuid.uuid4().hex}"  # type: ignore[attr-defined]
    with _TRACING:
        lowered = jax.jit(function).lower(*inputs)
    kernel = lowered.compile(compiler_options(is_brief))
    if file:
        _keep(kernel, file)
    return kernel
