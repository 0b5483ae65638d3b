"""A model as the arguments of PyDDM's `gddm`.

It takes a distribution as a function of its grid, and looks for the names `x` and `T` among the
function's arguments. Ours are partial functions, from which a model can be read back.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxattn.ddm.boundaries import Constant
from jaxattn.ddm.model import DDM

DEFAULTS: dict[str, Any] = {
    "drift": 0,
    "noise": 1,
    "bound": 1,
    "starting_position": 0,
    "nondecision": 0,
    "mixture_coef": 0.02,
    "mixture_distribution": None,
    "T_dur": 2.0,
}


def _uniform(centre: float, width: float, x: np.ndarray) -> np.ndarray:
    """Share a uniform distribution among the points of a grid, keeping its mean however narrow."""
    step = x[1] - x[0]
    width = max(width, 1e-3 * step)

    def below(edge: float) -> np.ndarray:
        reach = np.clip((edge - x) / step, -1, 1)
        return reach - reach * abs(reach) / 2

    weights = below(centre + width / 2) - below(centre - width / 2)
    return weights / weights.sum()


def _delays(centre: float, width: float, T: np.ndarray) -> np.ndarray:
    return _uniform(centre, width, T)


def _lapse_density(latest: float, tail: float, T: np.ndarray) -> np.ndarray:
    return (1 - tail) / latest * np.maximum(T / latest, 1) ** (-1 / tail)


def _on_grid(function: Callable[..., np.ndarray], name: str, *numbers: Any) -> Any:
    if any(np.ptp(number) for number in numbers):
        raise ValueError(f"PyDDM takes {name} for one condition at a time")
    return functools.partial(function, *(float(np.ravel(number)[0]) for number in numbers))


def parameters(model: DDM) -> dict[str, Any]:
    """Return the arguments of `gddm` for a model whose drift is a number."""
    if model.drift_sd is not None:
        raise ValueError("pyddm.gddm has no parameter for drift_sd")
    boundary: Any = model.boundary

    @functools.cache
    def height(t: float) -> float:
        return float(boundary(np.asarray(float(t))))

    if not np.isfinite(height(0)):
        raise ValueError("PyDDM needs a boundary that is finite at time 0")
    found = {
        "drift": model.drift,
        "noise": model.noise,
        "bound": height(0) if isinstance(boundary, Constant) else lambda t: height(t),
        "starting_position": model.start / height(0),
        "nondecision": model.non_decision,
        "mixture_coef": model.lapse,
        "T_dur": model.lapse_max,
    }
    if model.start_range is not None:
        starts = model.start, model.start_range
        found["starting_position"] = _on_grid(_uniform, "a range of starts", *starts)
    if model.non_decision_range is not None:
        delays = model.non_decision, model.non_decision_range
        found["nondecision"] = _on_grid(_delays, "a range of non-decision times", *delays)
    if model.lapse_tail is not None and np.any(model.lapse):
        lapses = model.lapse_max, model.lapse_tail
        found["mixture_distribution"] = _on_grid(_lapse_density, "the lapses' tail", *lapses)
    return found


def _numbers(given: dict[str, Any], name: str, function: Callable[..., Any]) -> Any:
    """Return the numbers in a function that `parameters` made, or None if it is no function."""
    if not callable(given[name]):
        return None
    if getattr(given[name], "func", None) is not function:
        raise ValueError(f"{name} cannot be converted from a function")
    return given[name].args


def model(given: dict[str, Any]) -> DDM:
    """Return the model for a full set of `gddm`'s arguments."""
    if callable(given["drift"]):
        raise ValueError("drift must be a number: evaluate it for each condition")
    boundary: Any = given["bound"] if callable(given["bound"]) else Constant(given["bound"])
    start, start_range = _numbers(given, "starting_position", _uniform) or (
        given["starting_position"] * boundary(np.zeros(())),
        None,
    )
    delay, delay_range = _numbers(given, "nondecision", _delays) or (given["nondecision"], None)
    latest, tail = _numbers(given, "mixture_distribution", _lapse_density) or (given["T_dur"], None)
    return DDM(
        given["drift"],
        boundary,
        given["noise"],
        start,
        delay,
        given["mixture_coef"],
        latest,
        start_range=start_range,
        non_decision_range=delay_range,
        lapse_tail=tail,
    )
