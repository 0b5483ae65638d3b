"""The files of a stored sweep: format 1.

`_sweep.json` says what the sweep is. Each `part-START-STOP.parquet` has the rows of the points
from START to just before STOP. Its metadata names its sweep and its points, and has a checksum of
each column's values, since Parquet's own leave out the headers that say how to decode them.
"""

import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxattn
from jaxattn._numerics import devices
from jaxattn.sweeping.columns import Column
from jaxattn.tables.table import InputError

FORMAT = 1
MANIFEST = "_sweep.json"
_PART = re.compile(r"part-([0-9]{10})-([0-9]{10})\.parquet")
_STAMP, _CHECKSUMS = b"jaxattn.sweep", b"jaxattn.crc32"


class DamagedError(Exception):
    """A file is cut, altered, or not this sweep's."""


def versions() -> str:
    return f"jaxattn {jaxattn.__version__}, jax {jax.__version__}, {devices.platform()}"


@dataclass(frozen=True)
class Manifest:
    """What a sweep is. `inputs` holds all that its values depend on, or digests of that."""

    points: int
    columns: tuple[Column, ...]
    inputs: dict[str, Any]
    made_with: str

    def _content(self) -> dict[str, Any]:
        columns = [column._asdict() for column in self.columns]
        return {"points": self.points, "inputs": self.inputs, "columns": columns}

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps(self._content(), sort_keys=True).encode()).hexdigest()

    def write(self, file: BinaryIO) -> None:
        head = {"format": FORMAT, "made_with": self.made_with, "identity": self.identity}
        file.write(json.dumps(head | self._content(), indent=1).encode() + b"\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] > FORMAT:
            raise InputError(
                f"{folder} holds a sweep in format {content['format']}, and this version of "
                f"jaxattn reads up to format {FORMAT}. Upgrade jaxattn."
            )
        columns = tuple(
            Column(each["name"], each["dtype"], each["labels"] and tuple(each["labels"]))
            for each in content["columns"]
        )
        manifest = Manifest(content["points"], columns, content["inputs"], content["made_with"])
        if manifest.identity == content["identity"]:
            return manifest
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        pass
    except OSError as error:
        raise InputError(f"{folder / MANIFEST} cannot be read: {error.strerror}.") from None
    raise DamagedError


class Part(NamedTuple):
    """The file of the points from `start` to just before `stop`."""

    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"part-{self.start:010d}-{self.stop:010d}.parquet"

    def _stamp(self, manifest: Manifest) -> bytes:
        return f"{FORMAT} {manifest.identity} {self.start} {self.stop}".encode()

    def write(self, file: BinaryIO, manifest: Manifest, values: Sequence[np.ndarray]) -> None:
        arrays = {
            name: pa.array(array)
            if labels is None
            else pa.DictionaryArray.from_arrays(array, labels)
            for (name, _, labels), array in zip(manifest.columns, values, strict=True)
        }
        checksums = json.dumps(dict(zip(arrays, map(_checksum, values), strict=True)))
        pq.write_table(
            pa.table(arrays, metadata={_STAMP: self._stamp(manifest), _CHECKSUMS: checksums}),
            file,
            use_dictionary=[column.name for column in manifest.columns if column.labels],
            write_statistics=False,
        )

    def read(self, folder: Path, manifest: Manifest, columns: Sequence[Column]) -> list[np.ndarray]:
        """Return some columns, checked against their checksums."""
        try:
            with pq.ParquetFile(folder / self.name) as file:
                metadata = file.schema_arrow.metadata or {}
                if metadata[_STAMP] != self._stamp(manifest):
                    raise DamagedError
                table = file.read([column.name for column in columns], use_threads=False)
            values = [_values(table[column.name], column) for column in columns]
            checksums = json.loads(metadata[_CHECKSUMS])
            if list(map(_checksum, values)) != [checksums[column.name] for column in columns]:
                raise DamagedError
        except PermissionError as error:
            raise InputError(f"{folder / self.name} cannot be read: {error.strerror}.") from None
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException):
            raise DamagedError from None
        return values


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def _values(stored: Any, column: Column) -> np.ndarray:
    if column.labels is None:
        return stored.to_numpy().astype(column.dtype, casting="no", copy=False)
    stored = stored.combine_chunks().dictionary_encode()
    places = {label: place for place, label in enumerate(column.labels)}
    codes = np.array([places[label] for label in stored.dictionary.to_pylist()], column.dtype)
    return codes[stored.indices.to_numpy()]


def parts_in(folder: Path) -> list[Part]:
    """List the files named as parts, by their first point and then longest first."""
    named = filter(None, (_PART.fullmatch(path.name) for path in folder.iterdir()))
    parts = (Part(int(found[1]), int(found[2])) for found in named)
    return sorted(parts, key=lambda part: (part.start, -part.stop))


def sound_parts(folder: Path, manifest: Manifest, columns: Sequence[Column]) -> list[Part]:
    """List the parts that are this sweep's and do not overlap. `columns` are read to check them."""
    sound: list[Part] = []
    for part in parts_in(folder):
        if not sound or part.start >= sound[-1].stop:
            with contextlib.suppress(DamagedError):
                part.read(folder, manifest, columns)
                sound.append(part)
    return sound


def gaps(parts: Sequence[Part], points: int) -> list[tuple[int, int]]:
    """Return the spans that ordered parts leave uncovered."""
    starts, stops = [0, *(part.stop for part in parts)], [*(part.start for part in parts), points]
    return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
