"""Writing a sweep into a folder, so that it can be stopped in any way and resumed."""

import contextlib
import errno
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxattn.sweeping import files
from jaxattn.sweeping.files import MANIFEST, DamagedError, Manifest, Part
from jaxattn.tables import staging, writing
from jaxattn.tables.table import InputError, listing

# Readers of Parquet folders pass over names that begin with _ or a dot.
SET_ASIDE, _LOCK = "_set_aside", ".jaxattn-lock"
FUNCTION = "function, or the values that it uses"
_ELSEWHERE = "Choose another place with --out"


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise writing.unwritable(folder, error) from None
        raise InputError(
            f"Cannot write in {folder}: {error.strerror}. The finished chunks are safe. "
            "Make room, and run the sweep again to resume it."
        ) from None


def _lock(file: BinaryIO) -> None:
    """Take a lock that the system lifts when the file is closed or the process dies."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other sweeps out of it."""
    with contextlib.ExitStack() as stack:
        with _reporting(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / _LOCK).open("ab"))
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                raise InputError(
                    f"Another sweep is writing in {folder}. Wait for it to end. "
                    "Or choose another place with --out."
                ) from None
        yield


def publish(folder: Path, name: str, write: Callable[[BinaryIO], None]) -> None:
    """Write a file in full, to the disk, before it takes its name."""
    with _reporting(folder):
        staging.change(folder, {name: write})


def write_part(folder: Path, manifest: Manifest, part: Part, values: Sequence[np.ndarray]) -> None:
    publish(folder, part.name, lambda file: part.write(file, manifest, values))


def _refusal(folder: Path, stored: Manifest, wanted: Manifest) -> InputError:
    names = {**stored.inputs, **wanted.inputs}
    changed = [name for name in names if stored.inputs.get(name) != wanted.inputs.get(name)]
    # Most other changes alter what is traced as well.
    changed = [name for name in changed if name != FUNCTION] or changed or ["columns"]
    note = ""
    if changed == [FUNCTION] and stored.made_with != wanted.made_with:
        note = f" It was begun with {stored.made_with}, and this is {wanted.made_with}."
    return InputError(
        f"{folder} holds a different sweep. What differs: the {listing(changed)}.{note} "
        f"{_ELSEWHERE}, or add --overwrite to replace it."
    )


def _set_aside(folder: Path, name: str) -> None:
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    (folder / name).rename(folder / SET_ASIDE / f"{name}.{uuid.uuid4().hex[:8]}")


def _stored(folder: Path) -> Manifest | None:
    try:
        return files.read_manifest(folder)
    except DamagedError:
        return None


def _delete(folder: Path, stored: Manifest) -> None:
    """Delete all of a sweep or none. Its manifest goes last, so a kill leaves the rest readable."""
    own = files.sound_parts(folder, stored, ())
    for part in set(files.parts_in(folder)) - set(own):
        _set_aside(folder, part.name)
    staging.change(folder, {}, [*(part.name for part in own), MANIFEST])


def prepare(
    folder: Path, manifest: Manifest, can_resume: bool, overwrite: bool
) -> list[tuple[int, int]]:
    """Begin or resume a sweep in a locked folder. Return the spans of points still to do.

    A part that is damaged or another sweep's is moved aside, and its points are done again.
    """
    with _reporting(folder):
        stored = _stored(folder)
        if stored and overwrite and not (stored.identity == manifest.identity and can_resume):
            _delete(folder, stored)
            stored = None
        if stored and stored.identity != manifest.identity:
            raise _refusal(folder, stored, manifest)
        named, sound = files.parts_in(folder), files.sound_parts(folder, manifest, manifest.columns)
        if named and not (stored or sound):
            raise InputError(
                f"{folder} holds parts of a different sweep, whose {MANIFEST} is missing or "
                f"damaged. {_ELSEWHERE}."
            )
        if sound and not can_resume:
            raise InputError(
                f"The sweep in {folder} cannot be resumed: the function calls back to Python, "
                f"so a change in it could not be seen. {_ELSEWHERE}, or add --overwrite."
            )
        for path in folder.glob(f"{staging.UNFINISHED}*"):
            path.unlink()
        for part in set(named) - set(sound):
            _set_aside(folder, part.name)
        if not stored:
            if os.path.lexists(folder / MANIFEST):
                _set_aside(folder, MANIFEST)
            publish(folder, MANIFEST, manifest.write)
    return files.gaps(sound, manifest.points)
