"""The design in a sweep's TOML file: parameters that are fixed, on a grid, or random."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxattn.tables.table import InputError
from jaxattn.tables.toml_files import Settings

DESIGN_KEYS = ("kind", "grid", "random", "draws", "seed")
MOST_VALUES = 10**7


class Range(NamedTuple):
    """The values that a parameter may take."""

    wording: str
    holds: Callable[[np.ndarray], Any]


ANY = Range("finite", np.isfinite)
POSITIVE = Range("positive", lambda values: values > 0)
NOT_NEGATIVE = Range("0 or more", lambda values: values >= 0)
PROBABILITY = Range("from 0 to 1", lambda values: (values >= 0) & (values <= 1))
CORRELATION = Range("from -1 to 1", lambda values: abs(values) <= 1)

# A range of numbers, or a reader of names such as states.
Parameter = Range | Callable[[Settings, str], dict[str, int]]


class Random(NamedTuple):
    """A distribution: "linear" or "log" between two ends, or "normal" with a mean and an sd."""

    shape: str
    first: float
    second: float


@dataclass(frozen=True)
class FileDesign:
    """Each parameter that the file gives is in one of `fixed`, `grid` and `random`."""

    fixed: dict[str, float]
    grid: dict[str, Any]
    random: dict[str, Random]
    draws: int | None
    seed: int

    def __contains__(self, name: str) -> bool:
        return name in self.fixed or name in self.grid or name in self.random


def section(settings: Settings, name: str) -> Settings:
    """Return [grid] or [random], which may be absent."""
    return settings.table(name) if name in settings else Settings(settings.source, {}, f"{name}.")


def _checked(settings: Settings, key: str, values: Any, allowed: Range) -> np.ndarray:
    values = np.asarray(values, float)
    if not np.all(holds := allowed.holds(values)):
        raise settings.error(key, f"must be {allowed.wording}, but has {values[~holds][0]:g}")
    return values


def _ends(settings: Settings, key: str, allowed: Range) -> tuple[str, float, float]:
    span = settings.table(key)
    spacing = span.choice("spacing", ("linear", "log"), "linear")
    first, last = (float(_checked(span, end, span.number(end), allowed)) for end in ("from", "to"))
    if spacing == "log" and min(first, last) <= 0:
        raise settings.error(key, 'must be positive at both ends, since its spacing is "log"')
    if not 0 < abs(last - first) < math.inf:
        raise settings.error(key, "needs two different ends. Fix one value above [grid]")
    return spacing, first, last


def _axis(grid: Settings, key: str, allowed: Parameter) -> Any:
    if not isinstance(allowed, Range):
        return allowed(grid, key)
    if isinstance(grid.value(key), dict):
        grid.table(key).allow_only(("from", "to", "count", "spacing"))
        spacing, first, last = _ends(grid, key, allowed)
        spaced = np.geomspace if spacing == "log" else np.linspace
        values = spaced(first, last, grid.table(key).whole("count", 2, MOST_VALUES))
        return _tidied(values)
    values = grid.vector(key) if isinstance(grid.value(key), list) else np.array([grid.number(key)])
    if not values.size:
        raise grid.error(key, "needs at least one value")
    if np.unique(values).size < values.size:
        raise grid.error(
            key, "has a value twice. Put commas between numbers, and decimal points within them"
        )
    return _checked(grid, key, values, allowed)


def _tidied(values: np.ndarray) -> np.ndarray:
    """Make 0.30000000000000004 the 0.3 that was meant, and the same on every machine."""
    gaps = np.abs(np.gradient(values))
    with np.errstate(all="ignore"):
        largest = np.maximum(np.abs(values), gaps)
        scale = 10.0 ** (11 - np.floor(np.log10(largest)))
        rounded = np.round(values * scale) / scale + 0.0
        return np.where(np.abs(rounded - values) <= 1e-4 * gaps, rounded, values)


def _distribution(random: Settings, key: str, allowed: Parameter) -> Random:
    if not isinstance(allowed, Range):
        raise random.error(key, "cannot be random. Move it under [grid]")
    if not isinstance(random.value(key), dict):
        raise random.error(key, "must be like { from = 0, to = 1 } or { mean = 0, sd = 1 }")
    span = random.table(key)
    if "mean" in span or "sd" in span:
        span.allow_only(("mean", "sd"))
        sd = _checked(span, "sd", span.number("sd"), POSITIVE)
        return Random(
            "normal", float(_checked(span, "mean", span.number("mean"), allowed)), float(sd)
        )
    span.allow_only(("from", "to", "spacing"))
    spacing, *ends = _ends(random, key, allowed)
    return Random(spacing, *sorted(ends))


def read(
    settings: Settings, parameters: Mapping[str, Parameter], others: tuple[str, ...]
) -> FileDesign:
    """Read the design. `others` are the file's keys that are not parameters."""
    grid, random = section(settings, "grid"), section(settings, "random")
    settings.allow_only([*DESIGN_KEYS, *others, *parameters])
    for table in (grid, random):
        for key in set(table) & {*DESIGN_KEYS, *others}:
            raise table.error(key, "cannot vary. Move it above the first heading in brackets")
        table.allow_only(list(parameters))
    for key in parameters:
        if sum(key in table for table in (settings, grid, random)) > 1:
            raise settings.error(key, "is given twice. Keep it fixed, in [grid] or in [random]")
    if not [*grid, *random]:
        raise InputError(f"{settings.source} varies nothing. Add a [grid] or a [random] section.")
    if "draws" in settings and not list(random):
        raise settings.error("draws", "needs a [random] section. Add one, or remove it")

    def fixed(key: str) -> float:
        if isinstance(settings.value(key), list | dict):
            raise settings.error(key, "has several values. Move it under [grid]")
        if isinstance(allowed := parameters[key], Range):
            return float(_checked(settings, key, settings.number(key), allowed))
        return next(iter(allowed(settings, key).values()))

    return FileDesign(
        {key: fixed(key) for key in parameters if key in settings},
        {key: _axis(grid, key, parameters[key]) for key in grid},
        {key: _distribution(random, key, parameters[key]) for key in random},
        settings.whole("draws", 1, 2**31 - 1) if list(random) else None,
        settings.whole("seed", 0, 2**32 - 1, 0),
    )
