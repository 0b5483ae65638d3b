"""What the user asked for, checked before any file is read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from jaxattn.ddm.model import SPREADS
from jaxattn.fitting.families import FAMILIES, Family
from jaxattn.tables.table import InputError, listing
from jaxattn.tables.trials import CODINGS, UNITS

FREE = "free"
MOST_STARTS = 100
OPTIONAL = ("leak", *SPREADS)
METHODS = ("exact", "paths")
# A number is a fixed value; text is FREE or a formula.
Setting = float | str

_ALLOWED = {
    "drift": (lambda value: True, "finite"),
    "non_decision": (lambda value: value >= 0, "0 or more, in seconds"),
    "start": (lambda value: True, "finite"),
    "noise": (lambda value: value > 0, "positive"),
    "drift_sd": (lambda value: value >= 0, "0 or more"),
    "start_range": (lambda value: value >= 0, "0 or more"),
    "non_decision_range": (lambda value: value >= 0, "0 or more, in seconds"),
    "leak": (lambda value: True, "finite"),
    "lapse": (lambda value: 0 <= value < 1, "a share, from 0 to below 1"),
}


def flag(name: str) -> str:
    """Return a keyword's spelling on the command line."""
    return "--" + name.replace("_", "-")


def _setting(name: str, given: object) -> Setting:
    if isinstance(given, bool) or not isinstance(given, str | Real) or not str(given).strip():
        raise InputError(f"{flag(name)} takes a number, {FREE!r} or a formula, but is {given!r}.")
    try:
        value = float(given)
    except ValueError:
        text = str(given).strip()
        if text.replace(",", "", 1).lstrip("-").isdigit():
            raise InputError(
                f"{flag(name)} {text}: write numbers in options with a decimal point."
            ) from None
        return FREE if text.casefold() == FREE else text
    allows, wording = _ALLOWED[name]
    if not (math.isfinite(value) and allows(value)):
        raise InputError(f"{flag(name)} must be {wording}, but is {value:g}.")
    return value


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return one name or several as a tuple with no repeats."""
    names = [given] if isinstance(given, str) else given or []
    return tuple(dict.fromkeys(str(name).strip() for name in names))


@dataclass(frozen=True)
class Options:
    """The models to fit."""

    families: tuple[Family, ...]
    settings: dict[str, Setting]
    lapse_max: float | None
    starts: int
    by_paths: bool
    seed: int

    @property
    def formulas(self) -> dict[str, str]:
        """The parameters that have a formula."""
        return {name: s for name, s in self.settings.items() if isinstance(s, str) and s != FREE}


def check_responses(
    rt_unit: str | None, deadline: float | None, stimulus: str | None, coding: str
) -> None:
    """Check the options that say how to read the responses."""
    if deadline is not None and not (isinstance(deadline, Real) and 0 < deadline < math.inf):
        raise InputError(f"--deadline must be a positive number of seconds, but is {deadline!r}.")
    if coding not in CODINGS:
        raise InputError(f"--coding must be {' or '.join(CODINGS)}, but is {coding!r}.")
    if coding == "accuracy" and stimulus is None:
        raise InputError("--coding accuracy needs --stimulus, the column of right answers.")
    if rt_unit is not None and rt_unit not in UNITS:
        raise InputError(f"--rt-unit must be {' or '.join(UNITS)}, but is {rt_unit!r}.")


def check(
    boundary: str | Sequence[str],
    given: Mapping[str, object],
    lapse_max: float | None,
    starts: int,
    method: str,
    seed: int,
) -> Options:
    """Check the model's options, alone and against each other."""
    names = as_names([name.casefold() for name in as_names(boundary)])
    for name in names or ("",):
        if name not in FAMILIES:
            raise InputError(f"--boundary {name!r} is not one of {listing(FAMILIES)}.")
    settings = {name: _setting(name, value) for name, value in given.items()}
    if method not in METHODS:
        raise InputError(f"--method must be {' or '.join(METHODS)}, but is {method!r}.")
    # A feature that is not used is left out of the model, so that it costs nothing.
    settings = {name: s for name, s in settings.items() if name not in OPTIONAL or s != 0}
    if "leak" in settings and method != "paths":
        raise InputError("A model with --leak has no solved density. Add --method paths.")
    if method == "paths" and (spreads := [flag(name) for name in SPREADS if name in settings]):
        raise InputError(f"--method paths cannot fit {listing(spreads)}.")
    delay, width = settings["non_decision"], settings.get("non_decision_range", 0)
    if not isinstance(delay, str) and (delay == 0 if isinstance(width, str) else width > 2 * delay):
        raise InputError("--non-decision-range can be at most twice --non-decision, its centre.")
    if "optimal" in names and isinstance(settings["noise"], str):
        raise InputError(
            "--boundary optimal fits its own noise, in the units of the --drift formula. "
            "Leave --noise out."
        )
    if isinstance(settings["noise"], str) and (
        isinstance(settings["drift"], str) or not settings["drift"]
    ):
        raise InputError(
            "--noise can be fitted only if --drift is a number other than 0: scaling noise, drift "
            "and boundary together leaves every prediction the same."
        )
    if lapse_max is not None and not (isinstance(lapse_max, Real) and 0 < lapse_max < math.inf):
        raise InputError(f"--lapse-max must be a positive number of seconds, but is {lapse_max!r}.")
    if not isinstance(starts, int) or not 1 <= starts <= MOST_STARTS:
        raise InputError(
            f"--starts must be a whole number from 1 to {MOST_STARTS}, but is {starts!r}."
        )
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise InputError(f"--seed must be a whole number from 0 to {2**32 - 1}, but is {seed!r}.")
    families = tuple(FAMILIES[name] for name in names)
    return Options(families, settings, lapse_max, starts, method == "paths", seed)
