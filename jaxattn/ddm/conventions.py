"""A model's parameters as other tools name and scale them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxattn._numerics.checks import on_host
from jaxattn.ddm.boundaries import Constant
from jaxattn.ddm.model import DDM, SPREADS


class _Convention(NamedTuple):
    """One tool's names, in the order: drift, boundary, start, non-decision time, `SPREADS`."""

    names: tuple[str, ...]
    heights: int  # in its boundary parameter
    start_is_relative: bool
    half_ranges: bool = False  # whose start range is then in units of evidence
    delay_is_earliest: bool = False
    noise: str | None = None

    def units(self, height: Any) -> tuple[Any, Any, int]:
        """Return our size of 1 in its start, its start range and its non-decision range."""
        span = 2 * height if self.start_is_relative else 1
        return (span, 2, 2) if self.half_ranges else (span, span, 1)


_CONVENTIONS = {
    "hddm": _Convention(("v", "a", "z", "t", "sv", "sz", "st"), 2, True),
    "hssm": _Convention(("v", "a", "z", "t", "sv", "sz", "st"), 1, True, half_ranges=True),
    "fast-dm": _Convention(("v", "a", "zr", "t0", "sv", "szr", "st0"), 2, True),
    "rtdists": _Convention(("v", "a", "z", "t0", "sv", "sz", "st0"), 2, False, False, True, "s"),
}
_PYDDM: dict[str, Any] = {
    "drift": 0,
    "noise": 1,
    "bound": 1,
    "starting_position": 0,
    "nondecision": 0,
}
_PYDDM |= {"mixture_coef": 0.02, "T_dur": 10.0}


def _convention(tool: str) -> _Convention | None:
    """Return a tool's convention. PyDDM's is of another kind, and is None."""
    if tool.casefold() not in ("pyddm", *_CONVENTIONS):
        raise ValueError(f"tool must be one of pyddm, {', '.join(_CONVENTIONS)}, but is {tool!r}")
    return _CONVENTIONS.get(tool.casefold())


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: v if callable(v) or np.ndim(v) else float(v) for name, v in values.items()}


def _to_pyddm(model: DDM) -> dict[str, Any]:
    if spreads := [name for name in SPREADS if getattr(model, name) is not None]:
        raise ValueError(f"pyddm.gddm has no parameter for {spreads[0]}")
    boundary: Any = model.boundary

    @functools.cache
    def height(t: float) -> float:
        return float(boundary(np.asarray(float(t))))

    if not np.isfinite(height(0)):
        raise ValueError("PyDDM needs a boundary that is finite at time 0")
    bound = height(0) if isinstance(model.boundary, Constant) else lambda t: height(t)
    values = (model.drift, model.noise, bound, model.start / height(0), model.non_decision)
    return _plain(dict(zip(_PYDDM, (*values, model.lapse, model.lapse_max), strict=True)))


def to_parameters(model: DDM, tool: str) -> dict[str, Any]:
    """Return a model's parameters for "pyddm" (its `gddm`), "hddm", "hssm", "fast-dm" or "rtdists".

    A feature that the tool's parameters cannot express raises `ValueError`.
    """
    convention, model = _convention(tool), on_host(model)
    if callable(model.drift):
        raise ValueError("only a drift that is constant within a trial can be converted")
    if convention is None:
        return _to_pyddm(model)
    if not isinstance(model.boundary, Constant) or np.any(model.lapse):
        raise ValueError(f"{tool}'s parameters describe a constant boundary with no lapses")
    sd, starts, delays = (0 if getattr(model, n) is None else getattr(model, n) for n in SPREADS)
    height, unit = model.boundary.height, 1 if convention.noise else model.noise
    span, start_unit, delay_unit = convention.units(height)
    values = (
        model.drift / unit,
        convention.heights * height / unit,
        (model.start + height) / span,
        model.non_decision - convention.delay_is_earliest * delays / 2,
        sd / unit,
        starts / start_unit / (unit if convention.half_ranges else 1),
        delays / delay_unit,
    )
    named = dict(zip(convention.names, values, strict=True))
    used = {n: v for n, v in named.items() if n in convention.names[:4] or np.any(v)}
    return _plain(used | ({convention.noise: model.noise} if convention.noise else {}))


def from_parameters(tool: str, **parameters: Any) -> DDM:
    """Return the model that these parameters describe in another tool: see `to_parameters`."""
    convention = _convention(tool)
    known = [*_PYDDM] if convention is None else [*convention.names, convention.noise or "v"]
    if unknown := [name for name in parameters if name not in known]:
        raise ValueError(f"{unknown[0]} is not one of {', '.join(dict.fromkeys(known))}")
    given: dict[str, Any] = {
        name: v if callable(v) else np.asarray(v, float) for name, v in parameters.items()
    }
    if convention is None:
        drift, noise, bound, lean, *rest = (_PYDDM | given).values()
        if callable(drift):
            raise ValueError("drift must be a number: evaluate it for each condition")
        boundary: Any = bound if callable(bound) else Constant(bound)
        return DDM(drift, boundary, noise, lean * boundary(np.zeros(())), *rest)

    if absent := [name for name in convention.names[:2] if name not in given]:
        raise ValueError(f"{absent[0]} must be given")
    drift, size, _, delay, sd, starts, delays = (given.get(name, 0) for name in convention.names)
    height: Any = size / convention.heights
    span, start_unit, delay_unit = convention.units(height)
    return DDM(
        drift,
        Constant(height),
        given.get(convention.noise or "", 1.0),
        given.get(convention.names[2], height / span) * span - height,
        delay + convention.delay_is_earliest * delays / 2,
        drift_sd=sd,
        start_range=starts * start_unit,
        non_decision_range=delays * delay_unit,
    )
