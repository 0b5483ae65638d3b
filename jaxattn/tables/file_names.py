"""Columns that come from the names of files: the name itself, and a subject or a session in it."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxattn.tables.formats import unpacked
from jaxattn.tables.table import InputError

FILE_COLUMN = "file"
_BIDS_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([a-zA-Z0-9+]+)(?=_|$)")
_LONG_NAMES = {"sub": ("subject", "participant"), "ses": ("session",)}
_FIELD = re.compile(r"\{([^\W\d]\w*)\}")


def fields(pattern: str) -> list[str]:
    """List the columns that a pattern such as "s{subject}_*" names."""
    names = _FIELD.findall(str(pattern))
    if not names or len(set(names)) < len(names):
        raise InputError(
            f'--file-pattern {pattern!r} must name each column once, as in "{{subject}}_*.csv".'
        )
    return names


def _by_pattern(path: Path, pattern: str) -> dict[str, str]:
    fields(pattern)
    parts = _FIELD.split(pattern.replace("\\", "/"))
    parts[::2] = ["[^/]*".join(map(re.escape, part.split("*"))) for part in parts[::2]]
    parts[1::2] = [f"(?P<{name}>[^/]+?)" for name in parts[1::2]]
    plain = unpacked(path.absolute())
    for name in (plain.with_suffix(""), plain, path.absolute()):
        if found := re.search(f"(?:^|/){''.join(parts)}$", name.as_posix()):
            return found.groupdict()
    raise InputError(f"{path} does not match --file-pattern {pattern!r}. Write * for any text.")


def bids_entities(path: Path) -> dict[str, str]:
    """Return the parts of a name such as sub-01_task-dots_run-2_events.tsv."""
    found = dict(_BIDS_ENTITY.findall(unpacked(path).stem))
    return found if "sub" in found else {}


def columns(paths: Sequence[Path], pattern: str | None) -> list[dict[str, str]]:
    """Return what each file's name says, by column."""
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, which would count its trials twice.")
        seen.add(path.resolve())
    stems = [unpacked(path).stem for path in paths]
    labels = stems if len(set(stems)) == len(stems) else [str(path) for path in paths]
    found = []
    for path, label in zip(paths, labels, strict=True):
        parts = bids_entities(path)
        parts |= {long: parts[key] for key in parts for long in _LONG_NAMES.get(key, ())}
        found.append({FILE_COLUMN: label} | parts | (_by_pattern(path, pattern) if pattern else {}))
    return found
