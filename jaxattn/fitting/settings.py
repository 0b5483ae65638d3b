"""One parameter's setting and bounds, as the user gives them."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

from jaxattn.tables.table import InputError

FREE = "free"
OBSERVED = "observed"  # a non-decision time that is the response time less the fixations
# A number is a fixed value; text is FREE, OBSERVED or a formula.
Setting = float | str
Bounds = Mapping[str, tuple[float | None, float | None]] | Sequence[str]

_Rule = tuple[Callable[[float], bool], str]
_POSITIVE: _Rule = (lambda value: value > 0, "positive")
_NOT_NEGATIVE: _Rule = (lambda value: value >= 0, "0 or more")
_SECONDS: _Rule = (lambda value: value >= 0, "0 or more, in seconds")
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("noise", "height", "scale", "shape", "cost", "prior_sd"), _POSITIVE),
    **dict.fromkeys(("drift_sd", "start_range", "g"), _NOT_NEGATIVE),
    **dict.fromkeys(("non_decision", "non_decision_range"), _SECONDS),
    "lapse": (lambda value: 0 <= value < 1, "a share, from 0 to below 1"),
}
_ANY: _Rule = (lambda value: True, "finite")


def flag(name: str) -> str:
    """Return a keyword's spelling on the command line."""
    return "--" + name.replace("_", "-")


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return one name or several as a tuple with no repeats."""
    names = [given] if isinstance(given, str) else given or []
    return tuple(dict.fromkeys(str(name).strip() for name in names))


def as_label(given: str) -> str:
    """Return a parameter's name as the table spells it, which --non-decision does not."""
    name, bracket, rest = given.strip().lstrip("-").partition("[")
    return name.replace("-", "_") + bracket + rest


def setting(name: str, given: object) -> Setting:
    """Check a number, "free" or a formula."""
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
    allows, wording = _RULES.get(name, _ANY)
    if not (math.isfinite(value) and allows(value)):
        raise InputError(f"{flag(name)} must be {wording}, but is {value:g}.")
    return value


def _bound(label: str, ends: object) -> tuple[float | None, float | None]:
    try:
        lower, upper = (None if end in (None, "") else float(end) for end in ends)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise InputError(
            f"--bound for {label!r} needs a lower and an upper end, as in h=0:2.5. "
            "An end that is left out keeps its default."
        ) from None
    if not (-math.inf if lower is None else lower) <= (math.inf if upper is None else upper):
        raise InputError(f"--bound for {label!r} must have its lower end first.")
    allows, wording = _RULES.get(label, _ANY)
    for end in (lower, upper):
        # The ends 0 and 1 are the usual way to say "no further limit".
        if end is not None and not (allows(end) or allows(end + 1e-12) or allows(end - 1e-12)):
            raise InputError(f"--bound: {label} must be {wording}, but an end is {end:g}.")
    return lower, upper


def bounds(given: Bounds | None) -> dict[str, tuple[float | None, float | None]]:
    """Check bounds, given as {"h": (0, 2)} or as ["h=0:2"]."""
    pairs: list[tuple[str, object]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = [text.rpartition("=") for text in as_names(given)]
        pairs = [
            (label or ends, [end.strip() for end in ends.split(":")] if label else ())
            for label, _, ends in texts
        ]
    found = {}
    for name, limits in pairs:
        label = as_label(name)
        if label in found:
            raise InputError(f"--bound names {label} twice. Give both ends at once, as in h=0:2.5.")
        found[label] = _bound(label, limits)
    return found
