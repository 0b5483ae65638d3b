"""Changing the files of a folder all together, or not at all.

A file is written beside its destination under a hidden name, so that it has the rights of any
new file there. On Windows, one that is made in a temporary folder stays private to its owner.
"""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".jaxattn-unfinished-"
_changing = threading.Condition()
_changers: set[int] = set()


def hidden_name(folder: Path) -> Path:
    """Return an unused path in a folder."""
    return folder / f"{UNFINISHED}{uuid.uuid4().hex}"


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    try:
        with _changing:
            _changers.add(threading.get_ident())
        yield
    finally:
        with _changing:
            _changers.discard(threading.get_ident())
            _changing.notify_all()


@contextlib.contextmanager
def paused(patience: float) -> Iterator[None]:
    """Wait up to `patience` seconds for the changes under way, and let no other begin."""
    with _changing:
        _changing.wait_for(lambda: not _changers, patience)
        yield


def _swap(staged: Mapping[Path, Path], old: Iterable[Path]) -> None:
    """Move every old file aside first: one that is open on Windows fails before any is lost."""
    held = {path: hidden_name(path.parent) for path in old if os.path.lexists(path)}
    try:
        for path, aside in held.items():
            path.replace(aside)
        for path, new in staged.items():
            new.replace(path)
    except BaseException:
        for path, new in staged.items():
            if path not in held and not new.exists():
                path.unlink(missing_ok=True)
        for path, aside in held.items():
            if os.path.lexists(aside):
                aside.replace(path)
        raise
    # A stack goes on to the rest after Ctrl-C, where a loop would not.
    with contextlib.ExitStack() as each:
        for aside in held.values():
            each.callback(_discard, aside)


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def change(
    folder: Path, writers: Mapping[str, Callable[[BinaryIO], object]], remove: Iterable[str] = ()
) -> None:
    """Write these files and remove those. After an error or an interruption, none has changed."""
    staged = {folder / name: hidden_name(folder) for name in writers}
    old = dict.fromkeys(folder / name for name in (*writers, *remove))
    with _announced(), contextlib.ExitStack() as leftovers:
        for name, write in writers.items():
            leftovers.callback(_discard, staged[folder / name])
            with staged[folder / name].open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        if len(old) == len(staged) == 1:
            # This is a single step, so a reader never finds the file absent.
            ((path, new),) = staged.items()
            new.replace(path)
        else:
            _swap(staged, old)
