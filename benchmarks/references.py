"""Each subject's answers against tests/reference/, on the present device and in JAX's precision.

A check returns its worst error as a share of the stated tolerance. That is NaN if any answer is.
"""

import functools
import json
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn import attention, ddm, deadline, learning, stopping
from jaxattn._numerics.devices import has_float64


def _read(name: str) -> Any:
    return json.loads((Path(__file__).parents[1] / f"tests/reference/{name}.json").read_text())


def _columns(rows: list[dict[str, Any]], *names: str) -> list[np.ndarray]:
    return [np.array([row[name] for row in rows]) for name in names]


def _share(found: Any, expected: np.ndarray, absolute: float, relative: float) -> float:
    return np.max(np.abs(np.asarray(found) - expected) / (absolute + relative * np.abs(expected)))


def _densities(boundary: Any, varying: bool = False) -> float:
    """With `varying`, the steady drift is cut into pieces, and so takes the other solver."""
    absolute, relative = (1e-4, 2e-5) if has_float64() else (2e-3, 1e-3)
    absolute, relative = (5e-4, 1e-4) if varying and has_float64() else (absolute, relative)
    shares = []
    for case in _read("first_passage")["cases"]:
        if case["boundary"] == boundary.__name__.lower():
            # Cycled to one length, so that the cases share their compilations.
            points = [case["points"][index % len(case["points"])] for index in range(14)]
            t, choice, expected = _columns(points, "t", "choice", "log_density")
            drift = ddm.Piecewise([case["drift"]] * 3, [0.3, 0.9]) if varying else case["drift"]
            model = ddm.DDM(drift, boundary(*case["parameters"]), start=case["start"])
            shares.append(_share(model.log_prob(t, choice), expected, absolute, relative))
    return np.max(shares)


def _optimal_boundary() -> float:
    shares = []
    for case in _read("optimal_boundary")["examples"]:
        t, expected = _columns(case["points"], "t", "belief_boundary")
        rule = stopping.UncertainDifference(case["cost"], case["prior_sd"], case["noise"])
        shares.append(_share(rule.belief(t), expected, 0, 1e-6 if has_float64() else 1e-4))
    return np.max(shares)


def _attention() -> float:
    shares, budget = [], 3.0
    for case in _read("attention_paths")["cases"]:
        if len(case["weights"]) == 3:
            starts = np.array([float(Fraction(stage["start"])) for stage in case["stages"]])
            rates = [[float(Fraction(rate)) for rate in each["rates"]] for each in case["stages"]]
            expected = np.diff(np.minimum(np.r_[starts, np.inf], budget)) @ np.array(rates)
            prior = np.array(case["covariance"], float), np.array(case["weights"], float)
            found = attention.solve(*prior, budget).attention, attention.path(*prior).at(budget)
            shares.append(_share(found, expected, 1e-6 if has_float64() else 1e-3, 0))
    return np.max(shares)


def _knowledge_gradient() -> float:
    shares = []
    for case in _read("learning")["knowledge_gradient_correlated"]["cases"][:3]:
        belief = learning.Correlated(case["mean"], case["covariance"])
        found = learning.log_knowledge_gradient(belief, np.array(case["noise_variance"], float))
        expected = np.array([-np.inf if each is None else each for each in case["log_kg"]])
        shares.append(
            _share(np.exp(found), np.exp(expected), 1e-30, 1e-9 if has_float64() else 1e-3)
        )
    return np.max(shares)


def _deadline() -> float:
    case = _read("deadline")["instances"][0]
    names = "false_alarm_cost", "miss_cost", "delay_cost", "event_cost", "sample_cost"
    costs = dict(zip(names, map(case.get, ("C0", "C1", "Cd", "Cr", "Cs")), strict=True))
    model = map(case.get, ("kernel_0", "kernel_1", "hazard", "horizon"))
    policy = deadline.solve(deadline.Problem(*model, delay_waived_on_event=True, **costs))
    rows = case["results"]["delay_cost_waived_on_event"]
    prior, expected = _columns(rows, "prior", "optimal_risk")
    return _share(policy.risk(prior, 0), expected, 1e-12 if has_float64() else 1e-4, 0)


CHECKS: dict[str, Callable[[], float]] = {
    **{
        f"Densities, {boundary.__name__}": functools.partial(_densities, boundary)
        for boundary in (ddm.Constant, ddm.Linear, ddm.Exponential, ddm.Hyperbolic, ddm.Weibull)
    },
    "Densities by the solver for a varying drift": functools.partial(_densities, ddm.Linear, True),
    "The optimal boundary": _optimal_boundary,
    "Optimal attention": _attention,
    "The knowledge gradient": _knowledge_gradient,
    "The risk under a deadline": _deadline,
}
