"""What this process may use: cores, devices, their memory, and float64."""

import contextlib
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_WITHOUT_FLOAT64 = ("tpu", "metal")


def _container_limit(file: str) -> list[float]:
    """Return the numbers of a container's limit, which are inf if there is none."""
    try:
        return [float(word) for word in (_CONTROL_GROUP / file).read_text().split()]
    except (OSError, ValueError):
        return [math.inf, 1]


def cores() -> int:
    """Return the number of cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _container_limit("cpu.max")
    return math.ceil(min(allowed or 1, quota / period))


def host_bytes() -> float:
    """Return how much main memory this process may use, or inf where the system does not say."""
    if os.name != "posix":
        return math.inf
    import resource

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # Batch systems often limit a job by ulimit -v.
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(physical, _container_limit("memory.max")[0], allowed if allowed > 0 else math.inf)


def _chosen() -> Any:
    """Return the device of an enclosing `jax.default_device`, or None."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def local() -> list[Any]:
    """Return the devices that work may use."""
    return [chosen] if (chosen := _chosen()) else jax.local_devices()


def platform() -> str:
    """Return the kind of device for which work is now traced."""
    return chosen.platform if (chosen := _chosen()) else jax.default_backend()


def on_accelerator() -> bool:
    return platform() != "cpu"


def lacks_float64(kind: str | None = None) -> bool:
    """Say whether this kind of device, or else the present one, has no float64 of its own."""
    return (kind or platform()).lower() in _WITHOUT_FLOAT64


def cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def device_bytes() -> float:
    """Return the size of the device's memory, or inf where the system does not say."""
    if statistics := local()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    return host_bytes()


def has_float64() -> bool:
    """Say whether float64 is turned on in this thread."""
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8


class Placement(NamedTuple):
    """Where work runs, and in which precision. JAX keeps both for each thread."""

    device: Any  # None for JAX's own choice
    is_float64: bool

    @classmethod
    def current(cls) -> "Placement":
        return cls(_chosen(), has_float64())

    @classmethod
    def for_float64(cls) -> "Placement":
        """Return the present device or, if that has no float64, the CPU."""
        return cls(cpu() if lacks_float64() else _chosen(), True)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with jax.default_device(self.device), jax.enable_x64(self.is_float64):
            yield


def forget_other_precision() -> None:
    """Clear JAX's caches if they hold a NumPy array converted for the other precision.

    JAX reuses such a copy for as long as any trace holds it. After a float32 `jax.jit`, a float64
    trace of the same function would fail, or have constants of only seven digits.
    """
    kinds = [kind for kind in np.ndarray.__subclasses__() if kind.__module__.startswith("jax.")]
    other = np.float32 if has_float64() else np.float64
    if any(
        type(each) in kinds and each.dtype == other and each.ndim
        for each in gc.get_referrers(*kinds)
    ):
        jax.clear_caches()
        gc.collect()


@contextlib.contextmanager
def float64(*, runs_users_code: bool) -> Iterator[None]:
    """Compute in float64. A user's code may hold NumPy arrays that it uses in float32 as well."""
    switches = runs_users_code and not has_float64()
    try:
        with Placement.for_float64().active():
            if runs_users_code:
                forget_other_precision()
            yield
    finally:
        if switches:
            forget_other_precision()
