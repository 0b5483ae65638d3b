"""Declaring a parameter, once, for the command, the manual and every kind of fit."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from jaxattn.models._numpy import np

FREE = "free"
Setting = float | str  # a number is a fixed value, and text is FREE or a formula
INSIDE = 1 - 1e-12  # so that rounding does not carry a value past its limit


def flag(name: str) -> str:
    """Return a keyword's spelling on the command line."""
    return "--" + name.replace("_", "-")


class Keyword(NamedTuple):
    """A keyword of `jaxattn.fit`. With a `metavar`, or as a switch, it is an option too."""

    name: str
    doc: str
    metavar: str | None = None
    kind: type = str
    default: Any = None
    repeats: bool = False


class Scales(SimpleNamespace):
    """Rough figures of the trials, with an element for each group. Times are in seconds.

    Attributes:
        fastest, median, slowest: Of the responses that are not taken for lapses.
        time: A typical decision time.
        span: A very slow decision's time, as a multiple of the typical one.
    """

    def of(self, groups: Any) -> "Scales":
        return Scales(**{name: figure[groups] for name, figure in vars(self).items()})


Figure = float | Callable[[Scales], Any]


def evaluated(figure: Any, scales: Scales) -> Any:
    return figure(scales) if callable(figure) else figure


class Support(NamedTuple):
    """The values that a parameter can take, as in `Support(-1, 1)`.

    `REAL`, `POSITIVE`, `NOT_NEGATIVE` and `SHARE`, which is from 0 to 1, are ready made.
    """

    lower: float = -math.inf
    upper: float = math.inf
    excludes_lower: bool = False
    excludes_upper: bool = False
    wording: str = ""

    def allows(self, value: float) -> bool:
        """Say whether a number is one of them."""
        above = value > self.lower if self.excludes_lower else value >= self.lower
        below = value < self.upper if self.excludes_upper else value <= self.upper
        return above and below

    def __str__(self) -> str:
        return self.wording or f"from {self.lower:g} to {self.upper:g}"

    @property
    def link(self) -> str:
        """The name of the function that carries them to the real line: none, log or logit."""
        return ("", "log", "logit")[int(np.isfinite([self.lower, self.upper]).sum())]

    def from_link(self, x: Any, xp: Any = np) -> Any:
        """Invert the link, with NumPy or with jax.numpy."""
        if self.link == "logit":
            return self.lower + (self.upper - self.lower) * xp.exp(-xp.logaddexp(0, -x))
        if self.link == "log":
            return self.lower + xp.exp(x) if self.lower > -math.inf else self.upper - xp.exp(-x)
        return x

    def to_link(self, value: Any, xp: Any = np) -> Any:
        """Apply the link, with NumPy or with jax.numpy."""
        if not self.link:
            return value
        above = xp.log(value - self.lower) if self.lower > -math.inf else 0
        return above - (xp.log(self.upper - value) if self.upper < math.inf else 0)


REAL = Support(wording="finite")
POSITIVE = Support(0, excludes_lower=True, wording="positive")
NOT_NEGATIVE = Support(0, wording="0 or more")
SHARE = Support(0, 1)


class Vector(NamedTuple):
    """The elements of a parameter that is several numbers, and so takes no formula."""

    labels: tuple[str, ...]
    sizes: Any = 1.0  # multiply the parameter's scale
    initial: Any = None  # in place of its typical value
    hidden: Any = False  # left out of the table
    decay: Any = 0.0  # the penalty is half of this times the square
    roughness: Any = None  # a penalty's matrix, to be multiplied by a smoothness


class Range(NamedTuple):
    """Makes a parameter the width of a uniform variability about another, which stays positive."""

    centre: str
    typical_centre: Figure
    ceiling: Figure  # a fit in which the variability reaches past this is degenerate


@dataclass(frozen=True)
class Parameter:
    """All the facts about one parameter.

    `typical`, `scale` and `prior_width` may be functions of a group's rough figures, as in
    `lambda s: 1 / s.time`, where `s.time` is a typical decision time and `s.median` the median
    response time.

    Attributes:
        name: Its keyword in `jaxattn.fit`, and its column in the results.
        support: The values that it can take. A hierarchical fit takes its link from this.
        typical: Where searches start, and the median of its prior. By default it is 0, 1 or the
            middle of the support.
        scale: The size of a change that matters. By default it is that of `typical`, or 1.
        default: "free", a number or a formula, for a fit that says nothing of it.
        per_solve: Each value needs a costly solve, which trials that have that value then share.
        signed: A fit's `stimulus` turns it toward the right choice.
        doc: Its line in the help.
        usual: Where estimates are sought by default, if that is less than the support.
        limits: A function of the rough figures that narrows that further.
        prior_width: The s.d. of its prior on the link's scale. By default it is 1 under a log or a
            logit, and otherwise twice `scale`.
        prior: The name and arguments of a NumPyro distribution, in place of that prior.
        optional: It is left out of the model and the table if it is 0.
        is_variability: It is a variability across trials, so the likelihood is flat in it at 0.
        range_of: What it is the range of.
        has_cusps: The likelihood is not smooth in it, so it is scanned.
        longest: It is a time, and one of over this many median responses is in the wrong unit.
        vector: Its elements, if it has several.
    """

    name: str
    support: Support = REAL
    typical: Figure | None = None
    scale: Figure | None = None
    _: KW_ONLY
    default: Setting = FREE
    per_solve: bool = False
    signed: bool = False
    doc: str = ""
    usual: Support | None = None
    limits: Callable[[Scales], tuple[Any, Any]] | None = None
    prior_width: Figure | None = None
    prior: tuple[Any, ...] = ()
    optional: bool = False
    is_variability: bool = False
    range_of: Range | None = None
    has_cusps: bool = False
    longest: float | None = None
    vector: Vector | None = None

    @property
    def sought(self) -> Support:
        return self.usual or self.support

    def typical_value(self, scales: Scales) -> Any:
        if self.vector and self.vector.initial is not None:
            return self.vector.initial
        return (
            self.sought.from_link(0.0) if self.typical is None else evaluated(self.typical, scales)
        )

    def natural_size(self, scales: Scales) -> Any:
        if self.scale is not None:
            return evaluated(self.scale, scales)
        typical = np.abs(self.typical_value(scales))
        return np.where(typical > 0, typical, 1.0)

    def search_limits(self, scales: Scales) -> tuple[Any, Any]:
        if self.limits:
            return self.limits(scales)
        sought, margin = self.sought, 1e-3 * self.natural_size(scales)
        return (
            sought.lower + margin * sought.excludes_lower,
            sought.upper - margin * sought.excludes_upper,
        )

    def keyword(self) -> Keyword:
        default = self.default if isinstance(self.default, str) else f"{self.default:g}"
        stated = self.doc if "[default" in self.doc else f"{self.doc} [default: {default}]"
        return Keyword(self.name, stated, "VALUE")


def guessed_delay(scales: Scales, share: float) -> Any:
    """Guess the non-decision time as a share of the fastest responses, unless it is known."""
    guess = share * scales.fastest + scales.least_delay
    return np.where(np.isnan(scales.known_delay), guess, scales.known_delay)


_SECONDS = Support(0, wording="0 or more, in seconds")
# Every model has these three, which turn its decisions into responses.
NON_DECISION = Parameter(
    "non_decision",
    _SECONDS,
    typical=lambda s: 0.3 * s.median,
    scale=lambda s: 0.3 * s.time,
    limits=lambda s: (s.least_delay / INSIDE, s.last),
    longest=10,
    doc="The time added to each decision, in seconds. [default: free; with --fixations, observed]",
)
NON_DECISION_RANGE = Parameter(
    "non_decision_range",
    _SECONDS,
    typical=lambda s: 0.1 * s.median,
    scale=lambda s: s.time,
    limits=lambda s: (0, s.widest_range),
    prior_width=0.5,
    default=0,
    optional=True,
    is_variability=True,
    # In a small group, instant decisions and a range from the fastest response to the slowest can
    # beat every real maximum.
    range_of=Range(
        "non_decision",
        typical_centre=lambda s: np.maximum(guessed_delay(s, 0.75), s.median / 3),
        ceiling=lambda s: s.latest_delay,
    ),
    longest=10,
    doc="The width of its uniform variability over trials. [default: free if that time is fitted]",
)
LAPSE = Parameter(
    "lapse",
    Support(0, 1, excludes_upper=True, wording="a share, from 0 to below 1"),
    typical=0.02,
    scale=0.2,
    limits=lambda s: (0, 0.9),
    prior=("Beta", 1.5, 50.0),
    default=0.02,
    doc="The share of responses that are guesses.",
)
LAPSE_MAX = Keyword(
    "lapse_max",
    "Makes guesses uniform up to this. [default: a plateau and a heavy tail]",
    "SECONDS",
    float,
)
