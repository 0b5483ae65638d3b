"""What the user asked for, checked before any file is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from jaxattn.ddm.model import SPREADS
from jaxattn.fitting import settings as given
from jaxattn.fitting.families import BOUNDARY_PARAMETERS, NAMED
from jaxattn.fitting.family import Family
from jaxattn.fitting.modules import Own, OwnFamily
from jaxattn.fitting.settings import FREE, OBSERVED, Setting, as_names, flag
from jaxattn.tables.recording import DEADLINE
from jaxattn.tables.table import InputError, listing
from jaxattn.tables.time_ranges import Limit
from jaxattn.tables.time_scale import UNITS
from jaxattn.tables.trials import CODINGS

METHODS = ("exact", "paths")
INTERVALS = ("wald", "profile", "bootstrap")
OPTIONAL = ("leak", "gaze", *SPREADS)
# The default lapses' share past their plateau. The density there falls as 1/t^4, so their time
# has a mean and a variance.
LAPSE_TAIL = 0.25
_ALWAYS = ("drift", "non_decision", "start", "noise", "lapse")
_GAZE_OPTIONS = ("trial", "look", "duration", "look_upper", "look_lower")


@dataclass(frozen=True)
class Options:
    """The models to fit, and what to work out about them."""

    families: tuple[Family, ...]
    settings: dict[str, Setting]
    rt: str  # the columns of the responses
    choice: str
    stimulus: str | None  # the column that signs the drift
    direct: frozenset[str] = frozenset()  # the families whose parameters have settings
    drift: Own | None = None
    values: tuple[str, ...] = ()  # the attentional DDM's columns: the upper option's, the lower's
    bounds: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    shared: tuple[str, ...] = ()
    lapse_max: float | None = None
    lapse_tail: float = 0.0
    go_no_go: bool = False
    starts: int | None = None
    by_paths: bool = False
    seed: int = 0
    smoothness: float | None = None
    weight_decay: float = 0.0
    intervals: str | None = None
    level: float = 0.95
    resamples: int = 0
    folds: int | None = None

    @property
    def formulas(self) -> dict[str, str]:
        """The parameters that have a formula."""
        return {
            name: setting
            for name, setting in self.settings.items()
            if isinstance(setting, str) and setting != FREE and not self.is_observed(name)
        }

    def is_observed(self, name: str) -> bool:
        has_gaze = bool({"gaze", "discount"} & set(self.settings))
        return has_gaze and (name, self.settings[name]) == ("non_decision", OBSERVED)

    @property
    def covariates(self) -> tuple[str, ...]:
        """The columns of numbers that the user's modules and the attentional DDM read."""
        own = [name for module in self.modules for name in module.covariates]
        return tuple(dict.fromkeys([*own, *self.values]))

    @property
    def modules(self) -> list[Own]:
        """The user's own boundaries and drift."""
        boundaries = [family.own for family in self.families if isinstance(family, OwnFamily)]
        return boundaries + ([self.drift] if self.drift else [])

    def terms_of(self, family: Family) -> list[str]:
        """Name the settings that apply under a boundary."""
        own = family.names if family.name in self.direct else ()
        return [*own, *(name for name in self.settings if name not in BOUNDARY_PARAMETERS)]


def _one_of(asked: Mapping[str, Any], name: str, allowed: Any, *, optional: bool = False) -> Any:
    if asked[name] not in (*allowed, *([None] if optional else [])):
        raise InputError(f"{flag(name)} must be {' or '.join(allowed)}, but is {asked[name]!r}.")
    return asked[name]


def _whole(asked: Mapping[str, Any], name: str, least: int, most: int) -> int:
    value = asked[name]
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(
            f"{flag(name)} must be a whole number from {least} to {most}, but is {value!r}."
        )
    return int(value)


def _positive(asked: Mapping[str, Any], name: str, kind: str, below: float = math.inf) -> Any:
    value = asked[name]
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < below):
        raise InputError(f"{flag(name)} must be {kind}, but is {value!r}.")
    return None if value is None else float(value)


def time_limit(asked: Mapping[str, Any], name: str) -> Limit:
    """Check `rt_min` or `rt_max`, which is a number of seconds or a column's name."""
    limit = asked[name]
    if limit is None:
        return None
    try:
        seconds = float(limit)
    except (TypeError, ValueError):
        if isinstance(limit, str) and not limit.replace(",", "", 1).strip().isdigit():
            return limit.strip()
        seconds = math.nan
    if isinstance(limit, bool) or not seconds >= 0:
        raise InputError(
            f"{flag(name)} must be a column, or a number of seconds such as 0.2, but is {limit!r}."
        )
    return seconds


def miss_codes(asked: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `no_response`, which is one code or several, as text."""
    codes = asked["no_response"]
    return as_names(str(codes) if isinstance(codes, Real) else codes)


def _check_responses(asked: Mapping[str, Any]) -> None:
    least, most = (time_limit(asked, name) for name in ("rt_min", "rt_max"))
    if isinstance(least, float) and isinstance(most, float) and least >= most:
        raise InputError(f"--rt-min {least:g} must be below --rt-max {most:g}.")
    if asked["go_no_go"] and asked["deadline"] is None:
        raise InputError(f"--go-no-go needs {DEADLINE}.")
    if miss_codes(asked) and asked["deadline"] is None:
        raise InputError(f"--no-response needs {DEADLINE}.")
    if asked["go_no_go"] and asked["signed_rt"]:
        raise InputError("With --go-no-go only one response has a time. Leave --signed-rt out.")
    if asked["go_no_go"] and asked["coding"] == "accuracy":
        raise InputError("With --go-no-go the boundaries are go and no-go. Leave --coding out.")
    _positive(asked, "deadline", "a positive number of seconds")
    _one_of(asked, "rt_unit", UNITS, optional=True)
    if _one_of(asked, "coding", CODINGS) == "accuracy" and asked["stimulus"] is None:
        raise InputError("--coding accuracy needs --stimulus, the column of right answers.")
    if asked["rt"] == asked["choice"]:
        raise InputError(f"--rt and --choice both name the column {asked['rt']!r}.")


def _families(boundary: Any) -> tuple[Family, ...]:
    if isinstance(boundary, Mapping):
        entries = [(str(name), each) for name, each in boundary.items()]
    else:
        several = [boundary] if isinstance(boundary, str) or callable(boundary) else boundary
        entries = [(getattr(each, "__name__", type(each).__name__), each) for each in several]
    found: dict[str, Family] = {}
    for name, each in entries or [("", "")]:
        if callable(each):
            if name in NAMED or name in found:
                raise InputError(
                    f"Two boundaries would be called {name!r}. "
                    "Name yours, as in boundary={'mine': ...}."
                )
            found[name] = OwnFamily.of(name, Own.of("boundary", each))
        elif (name := str(each).strip().casefold()) in NAMED:
            found[name] = NAMED[name]
        else:
            raise InputError(f"--boundary {name!r} is not one of {listing(NAMED, 9)}.")
    return tuple(found.values())


def _gaze_defaults(asked: Mapping[str, Any], values: tuple[str, ...]) -> dict[str, Setting]:
    """Check the options that go with fixations, and return the defaults that they bring."""
    if asked["fixations"] is None:
        for name in (*_GAZE_OPTIONS, "values", "gaze", "discount"):
            if asked[name] is not None:
                raise InputError(f"{flag(name)} needs --fixations, a table of them.")
        return {"non_decision": FREE}
    if absent := [flag(name) for name in _GAZE_OPTIONS[:3] if not asked[name]]:
        raise InputError(f"--fixations needs {listing(absent)}, to name its columns.")
    if len(values) not in (0, 2):
        raise InputError("--values takes two columns: the upper option's value, and the lower's.")
    if not values and asked["discount"] is not None:
        raise InputError("--discount needs --values, the two options' values.")
    if asked["coding"] == "accuracy" or (values and asked["stimulus"]):
        raise InputError("With --fixations the boundaries are the options. Leave --stimulus out.")
    return {"non_decision": OBSERVED, "discount" if values else "gaze": FREE}


def _drift_varies(asked: Mapping[str, Any], own: Own | None) -> bool:
    """Say whether the drift changes within a trial."""
    leaks = asked["leak"] is not None and given.setting("leak", asked["leak"]) != 0
    return leaks or asked["fixations"] is not None or not (own is None or own.is_steady)


def _settings(
    asked: Mapping[str, Any], values: tuple[str, ...], own_drift: Own | None
) -> dict[str, Setting]:
    defaults = _gaze_defaults(asked, values)
    names = [n for n in (*_ALWAYS, "discount", *OPTIONAL) if n != "drift" or not callable(asked[n])]
    chosen = {name: defaults.get(name) if asked[name] is None else asked[name] for name in names}
    found = {
        name: given.setting(name, value)
        for name, value in chosen.items()
        if value is not None or name in _ALWAYS
    }
    # With no range, a collapse would be found wherever the non-decision time varies.
    takes_range = asked["method"] != "paths" and not _drift_varies(asked, own_drift)
    if isinstance(found["non_decision"], str) and takes_range:
        found.setdefault("non_decision_range", FREE)
    # A feature that is not used is left out of the model, so that it costs nothing.
    return {n: s for n, s in found.items() if n not in OPTIONAL or s != 0 or n in defaults}


def _boundary_settings(
    asked: Mapping[str, Any], families: tuple[Family, ...], constrained: set[str]
) -> tuple[dict[str, Setting], frozenset[str]]:
    named = {
        name: given.setting(name, asked[name])
        for name in BOUNDARY_PARAMETERS
        if asked[name] is not None
    }
    for name in named:
        if not any(name in family.names for family in families):
            raise InputError(
                f"{flag(name)} is not a parameter of {listing(f.name for f in families)}. "
                "Choose the --boundary that has it."
            )
    touched = {name for name, setting in named.items() if setting != FREE} | constrained
    direct = [family for family in families if touched & {p.name for p in family.parameters}]
    settings = {name: named.get(name, FREE) for family in direct for name in family.names}
    return settings, frozenset(family.name for family in direct)


def _check_together(options: Options, asked: Mapping[str, Any]) -> None:
    settings, fitted = (
        options.settings,
        {n for n, s in options.settings.items() if isinstance(s, str)},
    )
    varies = _drift_varies(asked, options.drift)
    if varies and options.go_no_go:
        raise InputError("--go-no-go cannot fit a drift that changes within a trial.")
    spreads = [flag(name) for name in SPREADS if name in settings]
    if spreads and options.by_paths:
        raise InputError(f"--method paths cannot fit {listing(spreads)}.")
    if spreads and varies:
        raise InputError(f"A drift that changes within a trial cannot have {listing(spreads)}.")
    if options.drift and ("leak" in settings or asked["fixations"] is not None):
        raise InputError("Your own drift takes neither --leak nor --fixations. Build them into it.")
    if options.drift and options.stimulus:
        raise InputError("Stimulus coding cannot sign your own drift. Give it a signed covariate.")
    delay, width = settings["non_decision"], settings.get("non_decision_range", 0)
    if not isinstance(delay, str) and (delay == 0 if isinstance(width, str) else width > 2 * delay):
        raise InputError("--non-decision-range can be at most twice --non-decision, its centre.")
    is_rough = asked["fixations"] is not None and isinstance(delay, str) and delay != OBSERVED
    if is_rough and (delay != FREE or options.shared or options.intervals == "profile"):
        raise InputError(
            "With --fixations the likelihood is rough in the non-decision time. So a fitted one "
            "takes no formula, --shared or --intervals profile. Give --non-decision a number."
        )
    if "noise" in fitted and any(family.sets_unit for family in options.families):
        raise InputError(
            "--boundary optimal fits its own noise, in the units of the --drift formula. "
            "Leave --noise out."
        )
    has_scale = any(settings.get(name) and name not in fitted for name in ("drift", "height", "g"))
    if "noise" in fitted and not (has_scale or options.bounds or options.drift):
        raise InputError(
            "--noise can be fitted only if --drift or the boundary's height is a number other than "
            "0: scaling noise, drift and boundary together leaves every prediction the same."
        )
    if options.by_paths and (
        options.shared or options.folds or asked["intervals"] in INTERVALS[1:]
    ):
        raise InputError(
            "--method paths has no --shared, --folds, or --intervals other than wald. Leave it out."
        )
    if options.intervals == "profile" and options.shared:
        raise InputError(
            "--intervals profile takes each group apart. With --shared, use bootstrap."
        )
    if options.shared and asked["scheduler"] is not None:
        raise InputError("--shared ties the groups together, so --scheduler cannot spread them.")


def check(asked: Mapping[str, Any]) -> Options:
    """Check the keywords of `jaxattn.fit`, alone and against each other."""
    _check_responses(asked)
    families, bounds = _families(asked["boundary"]), given.bounds(asked["bound"])
    shared = tuple(map(given.as_label, as_names(asked["shared"])))
    values = asked["values"]
    values = as_names(values.split(",") if isinstance(values, str) else values)
    constrained = {label.partition("[")[0] for label in (*bounds, *shared)}
    of_boundaries, direct = _boundary_settings(asked, families, constrained)
    if asked["smoothness"] is not None and NAMED["spline"] not in families:
        raise InputError("--smoothness needs --boundary spline.")
    own_drift = Own.of("drift", asked["drift"]) if callable(asked["drift"]) else None
    options = Options(
        families=families,
        settings=of_boundaries | _settings(asked, values, own_drift),
        rt=asked["rt"],
        choice=asked["choice"],
        stimulus=asked["stimulus"] if asked["coding"] == "stimulus" else None,
        direct=direct,
        drift=own_drift,
        values=values,
        bounds=bounds,
        shared=shared,
        lapse_max=_positive(asked, "lapse_max", "a positive number of seconds"),
        lapse_tail=LAPSE_TAIL if asked["lapse_max"] is None else 0.0,
        go_no_go=bool(asked["go_no_go"]),
        starts=None if asked["starts"] is None else _whole(asked, "starts", 1, 100),
        by_paths=_one_of(asked, "method", METHODS) == "paths",
        seed=_whole(asked, "seed", 0, 2**32 - 1),
        smoothness=_positive(asked, "smoothness", "positive"),
        weight_decay=_positive(asked, "weight_decay", "positive") if asked["weight_decay"] else 0.0,
        intervals=_one_of(asked, "intervals", INTERVALS, optional=True),
        level=_positive(asked, "level", "between 0 and 1, such as 0.95", below=1),
        resamples=_whole(asked, "resamples", 50, 100_000),
        folds=None if asked["folds"] is None else _whole(asked, "folds", 2, 1000),
    )
    _check_together(options, asked)
    return options
