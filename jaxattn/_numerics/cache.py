"""The folder of compiled code, and its upkeep.

JAX writes an entry in place and never replaces it, so one that was cut short would be compiled
again, with a warning, on every later run. Its own limit on size leaves out our kernels, and fails
in a folder that was filled without that limit.
"""

import contextlib
import functools
import os
import re
import time
import zlib
from pathlib import Path

import jax

MOST_BYTES = 500_000_000
_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_KERNEL = re.compile(r"jaxattn-[0-9a-f]{64}\.\w+")
_LAST_CHECK = ".jaxattn-checked"
_COARSEST_CLOCK = 2.0  # of a file system, in seconds
_ZSTANDARD = b"\x28\xb5\x2f\xfd"


def _is_whole(entry: bytes) -> bool:
    """Say whether an entry unpacks. JAX packs with Zstandard where it has that, or else zlib."""
    try:
        if entry.startswith(_ZSTANDARD):
            import pyarrow as pa

            pa.input_stream(pa.py_buffer(entry), "zstd").read()
        else:
            zlib.decompress(entry)
    except (OSError, zlib.error):
        return False
    return True


def _files(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.iterdir():
        # Another process may be tidying too.
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                found[path] = path.stat()
    return found


def drop_damaged(folder: Path) -> None:
    """Delete JAX's entries that do not unpack. Only those changed since the last call are read."""
    began = time.time()
    checked = 0.0
    with contextlib.suppress(OSError, ValueError):
        checked = float((folder / _LAST_CHECK).read_text())
    for path, status in _files(folder).items():
        changed = max(status.st_mtime, status.st_ctime)
        if _ENTRY.fullmatch(path.name) and not changed < checked <= began:
            with contextlib.suppress(FileNotFoundError):
                if not _is_whole(path.read_bytes()):
                    path.unlink()
    (folder / _LAST_CHECK).write_text(str(began - _COARSEST_CLOCK))


def shrink(folder: Path, is_ours: bool) -> None:
    """Keep the files last used that fit in `MOST_BYTES`. In another's folder, only ours count."""
    files = {
        path: status
        for path, status in _files(folder).items()
        if is_ours or _KERNEL.fullmatch(path.name)
    }
    total = sum(status.st_size for status in files.values())
    for path in sorted(files, key=lambda path: max(files[path].st_atime, files[path].st_mtime)):
        if total <= MOST_BYTES:
            break
        path.unlink(missing_ok=True)
        total -= files[path].st_size


@functools.cache
def tidy(folder: Path, is_ours: bool = False) -> None:
    """Bound and mend a cache, once in a process. One that cannot be changed is used as it is."""
    with contextlib.suppress(OSError):
        shrink(folder, is_ours)
        drop_damaged(folder)


def _private_folder() -> Path | None:
    """Return a folder that only this user can write. Compiled code from it will be run."""
    import platformdirs

    own = platformdirs.user_cache_path("jaxattn") / "compiled"
    try:
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name == "posix":
            if own.stat().st_uid != os.getuid():
                return None
            own.chmod(0o700)
    except OSError:
        return None
    return own


def folder() -> Path | None:
    """Return where compiled code is kept, tidied, or None if it may not be kept."""
    is_refused = os.environ.get("JAXATTN_NO_CACHE", "").lower() not in ("", "0", "false", "no")
    if is_refused or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if given := jax.config.values["jax_compilation_cache_dir"]:
        tidy(Path(given))
        return Path(given)
    if own := _private_folder():
        tidy(own, is_ours=True)
    return own
