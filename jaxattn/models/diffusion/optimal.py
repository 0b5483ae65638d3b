"""The optimal boundary in a fit (Fudenberg, Strack and Strzalecki 2018, doi:10.1257/aer.20150742).

At a given noise its shape has two parameters. So it is fitted like any other boundary, with a
free scale on the drift, and that scale is then read as the noise in the units of the ratings.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jaxattn
from jaxattn.models._numpy import np
from jaxattn.models.diffusion.family import LEVEL, Family, Values, typical_height
from jaxattn.models.parameters import POSITIVE, Parameter, Scales

# The second coordinate is 0 for a constant boundary, and 1 for a prior with no bound.
_WIDEST = 1 - 1e-4
_FIELDS = ("scale", "pace", "cube")  # of the solver's `OptimalShape`


def _log_ratio(cube: Any, xp: Any) -> Any:
    canonical = jaxattn.stopping._canonical
    return canonical.host_log_ratio(cube) if xp is np else canonical.log_ratio(cube)


def _fields_at(x: Sequence[Any], s: Scales, xp: Any) -> tuple[Any, Any, Any]:
    """Return the fields at some coordinates. x[0] is roughly the log height at a typical time."""
    level, width, noise = s.height * xp.exp(x[0]), x[1], s.height / s.time**0.5
    anchor = 1 - 0.7 * width
    scale = level * anchor / (1 - width) * xp.exp(-_log_ratio(width / anchor**3, xp))
    return scale, (noise / (2 * scale)) ** 2, width / (1 - width) ** 3


def _fields(values: Values) -> tuple[Any, Any, Any]:
    prior_sd, noise = values["prior_sd"], values["noise"]
    # At the constant limit, cost and prior_sd are both 0, and only this ratio is left.
    scale = values["ratio"] if "ratio" in values else prior_sd**2 / (2 * values["cost"])
    pace = (noise / scale) ** 2 / 2
    return scale, pace, (prior_sd / noise) ** 2 / pace


def _curve(t: Any, scale: Any, pace: Any, cube: Any) -> Any:
    fall = 1 / (1 + pace * cube * t)
    return scale * fall * np.exp(_log_ratio(cube * fall**3, np))


class _OptimalFamily(Family):
    sets_unit: ClassVar[bool] = True
    noise_ratio = math.sqrt(2)  # the rule's noise is that of each of two signals

    def report(self, coordinates: Values, scales: Scales, unit: Any) -> dict[str, Any]:
        scale, pace, cube = _fields_at(self.listed(coordinates), scales, np)
        ratio = scale / unit
        prior_sd = ratio * pace * np.sqrt(2 * cube)
        return {"cost": prior_sd**2 / (2 * ratio), "prior_sd": prior_sd, "ratio": ratio}

    def derived(self, estimates: Values) -> dict[str, Any]:
        if not set(self.names) <= set(estimates):
            return {}
        return {"monotone": _fields(estimates)[2] <= jaxattn.stopping.uncertain.PEAK_U**3}

    def build(self, values: Values) -> Any:
        from jaxattn._numerics.arrays import as_parameter
        from jaxattn._numerics.checks import is_concrete

        if is_concrete(values) and np.all(values["cost"] > 0):
            return jaxattn.stopping.UncertainDifference(
                values["cost"], values["prior_sd"], values["noise"]
            )
        if is_concrete(values) and np.all(values["cost"] == 0) and "ratio" in values:
            return jaxattn.ddm.Constant(values["ratio"])
        return self.boundary(*map(as_parameter, _fields(values)))

    def heights(self, values: Values, t: Any) -> Any:
        return _curve(t, *_fields(values))

    def kernel_values(self, values: Values, unit: Any) -> dict[str, Any]:
        fitted = {name: values[name] * unit for name in self.names}
        fields = _fields(fitted | {"noise": values["noise"] / self.noise_ratio})
        return dict(zip(_FIELDS, fields, strict=True))

    def kernel_values_at(self, coordinates: Values, scales: Scales, xp: Any) -> dict[str, Any]:
        return dict(zip(_FIELDS, _fields_at(self.listed(coordinates), scales, xp), strict=True))

    def kernel_boundary(self, values: Values) -> Any:
        return self.boundary(*(values[name] for name in _FIELDS))


def _rate(s: Scales) -> Any:
    """Return a typical drift, in the units of the ratings."""
    return s.height / (s.time * s.slope)


OPTIMAL = _OptimalFamily(
    name="optimal",
    formula="b*(t)",
    curve=_curve,
    boundary=lambda *fields: jaxattn.stopping.uncertain.OptimalShape(*fields),
    parameters=(
        Parameter(
            "cost",
            POSITIVE,
            typical=lambda s: typical_height(s) / (4 * s.median**2),
            scale=lambda s: _rate(s) / s.time,
            limits=lambda s: (1e-6 * _rate(s) / s.time, math.inf),
            prior_width=2.0,
        ),
        Parameter(
            "prior_sd",
            POSITIVE,
            typical=lambda s: typical_height(s) / (np.sqrt(2) * s.median),
            scale=_rate,
            limits=lambda s: (1e-3 * _rate(s), 1e3 * _rate(s)),
        ),
    ),
    limits=(LEVEL, (0.0, _WIDEST)),
    arguments=_fields_at,
    # Under a very wide prior the boundary starts near 0, which often makes a separate maximum.
    guesses=lambda height, collapse, span: [(np.log(height), collapse), (np.log(height), 0.995)],
)
