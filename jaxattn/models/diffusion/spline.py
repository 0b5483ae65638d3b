"""The spline boundary in a fit (Eilers and Marx 1996, doi:10.1214/ss/1038425655).

The coordinates are the logs of the control heights, and the penalty is half the smoothness
times the sum of their squared second differences. Constant and power-law boundaries cost nothing.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jaxattn
from jaxattn.models._numpy import np
from jaxattn.models.diffusion.family import LEVEL, Family, Values, typical_height
from jaxattn.models.parameters import POSITIVE, REAL, Parameter, Scales, Vector

_POINTS = 8
_CONTROLS = tuple(f"control[{point}]" for point in range(_POINTS))
_BENDS = [dict(enumerate((1, -2, 1), first)) for first in range(_POINTS - 2)]
_ROUGHNESS = [
    [sum(bend.get(i, 0) * bend.get(j, 0) for bend in _BENDS) for j in range(_POINTS)]
    for i in range(_POINTS)
]
_VECTOR = Vector(_CONTROLS, hidden=True, roughness=_ROUGHNESS)


def _fields(values: Values) -> tuple[Any, ...]:
    heights = [values["spline"][..., point] for point in range(_POINTS)]
    return heights, values["typical_time"] / 2, values["last_time"]


class _SplineFamily(Family):
    summaries: ClassVar[Values] = {"typical_time": REAL, "typical_height": POSITIVE, "fall": REAL}

    def named(self, elements: Sequence[Any]) -> dict[str, Any]:
        return {"spline": elements[0] if len(elements) == 1 else np.array(elements)}

    def constants(self, scales: Scales) -> dict[str, Any]:
        return {"typical_time": scales.time, "last_time": scales.time * scales.span}

    def report(self, coordinates: Values, scales: Scales, unit: Any) -> dict[str, Any]:
        logs = (
            coordinates["spline"]
            if "spline" in coordinates
            else [coordinates[c] for c in _CONTROLS]
        )
        controls = scales.height * np.exp(logs)
        found = {"spline": controls.T} | self.constants(scales)
        early, typical, late = self.heights(found, np.multiply.outer([0.5, 1, 2], scales.time))
        shown = {"typical_height": typical, "fall": 1 - late / early}
        return shown | dict(zip(_CONTROLS, controls, strict=True))

    def build(self, values: Values) -> Any:
        return self.boundary(*_fields(values))

    def heights(self, values: Values, t: Any) -> Any:
        return self.curve(t, *_fields(values))


SPLINE = _SplineFamily(
    name="spline",
    formula="no assumed shape",
    curve=lambda t, heights, time, last: jaxattn.ddm.spline.curve(t, heights, time, last, np),
    boundary=lambda *fields: jaxattn.ddm.Spline(*fields),
    parameters=(Parameter("spline", POSITIVE, typical_height, vector=_VECTOR),),
    limits=(LEVEL,),
    arguments=lambda x, s, xp: (s.height[..., None] * xp.exp(x[0]),),
    guesses=lambda height, collapse, span: [
        tuple(np.log(height) - collapse * np.linspace(-0.6, 0.8, _POINTS))
    ],
)
