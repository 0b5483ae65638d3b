"""A test under a deadline, from a TOML file whose keys are the arguments of `deadline.Problem`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.deadline.problem import COSTS, LONGEST_HORIZON, Problem
from jaxattn.tables import toml_files
from jaxattn.tables.table import InputError, fold, listing
from jaxattn.tables.toml_files import Settings

MOST_STATES = 1000
_COMMON = (
    *("horizon", "prior", "initial_state", *COSTS, "delay_waived_on_event"),
    *("hypotheses", "step_name"),
)
_MODELS = {
    "kernel_0": ("kernel_0", "kernel_1", "hazard", "event_states", "states"),
    "rates_0": ("rates_0", "rates_1", "hazard_rate", "event_states", "step", "states"),
    "drift_0": ("drift_0", "drift_1", "volatility", "threshold", "levels", "step", "event_side"),
}


@dataclass(frozen=True)
class States:
    """The states' names. A diffusion also has their levels, and its event's threshold and side."""

    names: tuple[str, ...]
    levels: np.ndarray | None = None
    threshold: float = 0
    sign: int = 1

    def find(self, value: object) -> int | None:
        """Return the state that a name or a measurement means, if any."""
        number = _as_number(value)
        if self.levels is None:
            alike = (i for i, name in enumerate(self.names) if fold(name) == fold(value))
            equal = (i for i, name in enumerate(self.names) if _as_number(name) == number)
            return next(alike, next(equal, None))
        # Rounding must not carry a measurement across the threshold, which would prove too much.
        gaps = np.diff(self.levels)
        past = self.sign * (np.append(self.levels, number) - self.threshold) >= -1e-4 * gaps.min()
        distance = np.where(past[:-1] == past[-1], abs(self.levels - number), np.inf)
        within = self.levels[0] - gaps[0] / 2 <= number <= self.levels[-1] + gaps[-1] / 2
        if not past.any():  # between the last level and a threshold beyond it
            within |= self.sign * (number - self.levels[:: self.sign][-1]) > 0
        return int(distance.argmin()) if within and distance.min() < np.inf else None

    def choices(self) -> str:
        """Say which values are states."""
        if self.levels is None:
            return f"The states are {listing(self.names, 12)}"
        return f"It must be a number within the levels, {self.names[0]} to {self.names[-1]}"


def _as_number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return np.nan


@dataclass(frozen=True)
class NamedProblem:
    """A problem, where it starts, and the words for its parts."""

    problem: Problem
    prior: float
    initial_state: int
    states: States
    hypotheses: tuple[str, ...]
    step_name: str


def _state(settings: Settings, key: str, value: object, states: States) -> int:
    if (found := states.find(value)) is None:
        shown = listing([repr(value)])
        raise settings.error(key, f"is {shown}, which is not a state. {states.choices()}")
    return found


def _check_size(settings: Settings, key: str, count: int) -> None:
    if count > MOST_STATES:
        raise settings.error(key, f"has over {MOST_STATES:,} states, the limit")


def _chain(settings: Settings, kind: str, hazard: str) -> tuple[States, dict[str, Any]]:
    """Read kernels or rates, and the event's hazard or states."""
    given: dict[str, Any] = {key: settings.square(key) for key in (f"{kind}_0", f"{kind}_1")}
    count = len(given[f"{kind}_0"])
    _check_size(settings, f"{kind}_0", count)
    states = States(tuple(settings.names("states", [str(i) for i in range(count)])))
    if len(states.names) != count:
        raise settings.error("states", f"needs {count} names, one for each row of {kind}_0")
    if "event_states" not in settings and hazard not in settings:
        raise settings.error(hazard, "is missing. Give it, or event_states")
    if "event_states" in settings:
        names = settings.names("event_states")
        given["event_states"] = [_state(settings, "event_states", name, states) for name in names]
    if kind == "rates" or "event_states" not in settings:
        given[hazard] = settings.number_or_vector(hazard, count, 0)
    elif hazard in settings:
        raise settings.error(hazard, "and event_states both define the event. Remove one")
    return states, given


def _diffusion(settings: Settings) -> tuple[States, dict[str, Any]]:
    if isinstance(settings.value("levels"), dict):
        span = settings.table("levels")
        span.allow_only(("from", "to", "count"))
        levels = np.linspace(
            span.number("from"), span.number("to"), span.whole("count", 2, MOST_STATES)
        )
    else:
        levels = settings.vector("levels")
    _check_size(settings, "levels", levels.size)
    threshold, side = settings.number("threshold"), settings.text("event_side", "above").lower()
    coefficients = ("drift_0", "drift_1", "volatility")
    given = {key: settings.number_or_vector(key, levels.size) for key in coefficients}
    names = tuple(f"{level:.10g}" for level in levels.round(12) + 0.0)
    states = States(names, levels, threshold, 1 if side == "above" else -1)
    return states, {**given, "threshold": threshold, "levels": levels, "event_side": side}


def _in_users_terms(message: str, states: States) -> str:
    """Name rows and columns as the file has them, in place of indices from 0."""

    def numbered(word: str, index: str) -> str:
        return f"{word} {int(index) + 1} ({listing([states.names[int(index)]])})"

    def place(found: re.Match[str]) -> str:
        if found["row"]:
            return numbered("row", found["row"])
        if found["second"]:
            return f"in {numbered('row', found['first'])}, {numbered('column', found['second'])}"
        return f"in {numbered('entry', found['first'])}"

    pattern = r"row (?P<row>\d+)|at index \[(?P<first>\d+)(, (?P<second>\d+))?\]"
    return re.sub(pattern, place, message)


def read(path: Path) -> NamedProblem:
    """Read a problem given by kernels, by rates or as a diffusion."""
    settings = toml_files.read(path)
    kinds = [key for key in _MODELS if key in settings]
    settings.allow_only([*_COMMON, *dict.fromkeys(k for m in kinds or _MODELS for k in _MODELS[m])])
    if len(kinds) != 1:
        raise InputError(f"{path} must have exactly one of {listing(_MODELS)}, to state the model.")

    build: Any = Problem
    if kinds == ["kernel_0"]:
        states, model = _chain(settings, "kernel", "hazard")
        build = Problem.from_absorbing_set if "event_states" in model else Problem
    else:
        is_chain = kinds == ["rates_0"]
        states, model = (
            _chain(settings, "rates", "hazard_rate") if is_chain else _diffusion(settings)
        )
        build = Problem.from_rates if is_chain else Problem.from_diffusion
        model["step"] = settings.number("step", 1)
    model |= {name: settings.number(name) for name in COSTS}
    model["horizon"] = settings.whole("horizon", 1, LONGEST_HORIZON)
    model["delay_waived_on_event"] = settings.flag("delay_waived_on_event", False)
    if not 0 <= (prior := settings.number("prior")) <= 1:
        raise settings.error("prior", f"must be a probability from 0 to 1, but is {prior:g}")
    if len(hypotheses := settings.names("hypotheses", ["H0", "H1"])) != 2:
        raise settings.error("hypotheses", "needs 2 names; the event comes only under the second")
    try:
        problem = build(**model)
    except ValueError as error:
        raise InputError(f"{path}: {_in_users_terms(str(error), states)}.") from None
    start = _state(settings, "initial_state", settings.value("initial_state"), states)
    step_name = settings.text("step_name", "step")
    return NamedProblem(problem, prior, start, states, tuple(hypotheses), step_name)
