"""Compiling a kernel quickly, and remembering its trace.

JAX's persistent cache saves compiling but not tracing, which is then half of a small fit's
time. So where that cache is on, the traced program is kept beside it.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import equinox
import jax

from jaxattn._numerics import devices
from jaxattn.fitting import cache
from jaxattn.tables import staging


def compiler_options() -> dict[str, Any]:
    """Return options that halve the time to compile on a CPU, and do not slow the result."""
    if devices.on_accelerator():
        return {}
    old_emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    level = 0 if jax.config.values["jax_disable_most_optimizations"] else 1
    return {"xla_backend_optimization_level": level, **old_emitters}


@functools.cache
def code_digest() -> str:
    digest = hashlib.sha256(f"{jax.__version__} {equinox.__version__}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _cache_folder() -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not (folder and jax.config.values["jax_enable_compilation_cache"] and Path(folder).is_dir()):
        return None
    return Path(folder)


def _trace_file(folder: Path, name: str) -> Path:
    key = hashlib.sha256(f"{name} {devices.platform()} {code_digest()}".encode())
    return folder / f"jaxattn-{key.hexdigest()}.trace"


def _remembered(function: Any, inputs: Sequence[Any], file: Path) -> Any:
    """Return the function as read from `file`, which is written anew if absent or damaged."""
    with contextlib.suppress(OSError):
        checksum, _, program = file.read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(program).hexdigest().encode():
            return jax.jit(jax.export.deserialize(bytearray(program)).call)
    platforms = None if devices.on_accelerator() else ["cpu"]
    program = bytes(jax.export.export(function, platforms=platforms)(*inputs).serialize())
    content = hashlib.sha256(program).hexdigest().encode() + b"\n" + program
    with contextlib.suppress(OSError):
        staging.change(file.parent, {file.name: lambda staged: staged.write(content)})
    return jax.jit(jax.export.deserialize(bytearray(program)).call)


def compile_kernel(
    name: str | None, function: Callable[..., Any], inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Compile a function. `name` must tell it from every other kernel, or be None."""
    jitted = jax.jit(function)
    if folder := _cache_folder():
        cache.tidy(folder)
        if name is not None:
            jitted = _remembered(jitted, inputs, _trace_file(folder, name))
    return jitted.lower(*inputs).compile(compiler_options())
