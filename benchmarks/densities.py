"""Is the stated tolerance a bound? Log densities under `jit`, against a finer solve.

The finer solve could share a fault, so the worst points are also given to an independent method.
Errors are in units of the tolerance.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from scipy.special import logsumexp

from benchmarks import density_cases
from benchmarks.density_cases import STEADY, VARYING, Parameters, Points
from benchmarks.harness import Row, verdict
from jaxattn import ddm
from tests.oracles import forward_equation

KINDS = {
    "constant": ("biased", "delays", "all spreads", *VARYING),
    "linear": ("biased", "delays", "all spreads", "leak"),
    "widening line": ("all spreads",),
    "exponential": ("biased", "steep", "switches"),
    "widening curve": ("biased",),
    "hyperbolic": (*STEADY, "leak"),
    "weibull": (*STEADY, "switches"),
    "spline": ("biased",),
    "optimal": ("centred",),
}
_LOWEST = -1e4  # below this, a log density is promised only as an order of magnitude
# The forward equation's errors are absolute, and its nodes cannot resolve a start by a boundary.
_LOWEST_FOR_ORACLE, _FURTHEST_FOR_ORACLE = -8.0, 0.85


class Survey(NamedTuple):
    """Log densities of one kind of model: in float64, in float32, and finer."""

    boundary: str
    variant: str
    points: Points
    found: np.ndarray
    finer: np.ndarray

    def errors(self, exact: np.ndarray | float) -> np.ndarray:
        """Return each precision's errors. They are 0 where it is NaN, and NaN where `exact` is."""
        allowance, size = 5 if self.variant in VARYING else 1, np.abs(exact) + 0 * self.points.rt
        tolerance = np.stack([allowance * (1e-4 + 2e-5 * size), 2e-3 + 1e-3 * size])
        with np.errstate(invalid="ignore"):
            errors = np.abs(self.found - exact) / tolerance
        return np.where(np.isnan(self.found) | (np.fmax(self.found, exact) < _LOWEST), 0, errors)

    @property
    def own_failures(self) -> np.ndarray:
        """The number of the models' own draws that are NaN, in each precision."""
        return (np.isnan(self.found) & self.points.own).sum((1, 2))


@eqx.filter_jit
def _log_prob(model: ddm.DDM, rt: np.ndarray, choice: np.ndarray, centred: bool) -> jax.Array:
    # Only a start that is known to be 0 takes the symmetric solver.
    zero = np.zeros((), model.start.dtype)
    return (eqx.tree_at(lambda m: m.start, model, zero) if centred else model).log_prob(rt, choice)


def log_densities(boundary: str, variant: str, points: Points, resolution: int) -> np.ndarray:
    model = density_cases.build(boundary, variant, points.parameters, resolution)
    return np.asarray(_log_prob(model, points.rt, points.choice, variant == "centred"), float)


def survey(boundary: str, variant: str, models: int) -> Survey:
    with jax.enable_x64(True):
        points = density_cases.at_random(boundary, variant, models)
        # Only resolution 4 does without the closed form of a gentle boundary's late density.
        finer = log_densities(boundary, variant, points, 4 if variant == "centred" else 2)
        double = log_densities(boundary, variant, points, 1)
    with jax.enable_x64(False):
        single = log_densities(boundary, variant, points, 1)
    return Survey(boundary, variant, points, np.stack([double, single]), finer)


@jax.jit
def _with_slope(boundary: Any, t: np.ndarray) -> tuple[jax.Array, jax.Array]:
    return boundary.with_slope(t)


def _by_forward_equation(model: ddm.DDM, p: Parameters, variant: str, t: float) -> np.ndarray:
    shape = functools.partial(_with_slope, model.boundary)
    drifts, switches, pulse = p.drifts, p.switches, [float(part) for part in p.pulse]
    leak, kinks = p.leak * (variant == "leak"), switches if variant in VARYING else []

    def drift(t: float, x: np.ndarray) -> np.ndarray:
        if variant == "pulse":
            area, time, width = pulse
            bell = np.exp(-(((t - time) / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))
            return p.drift + area * bell + 0 * x
        return drifts[np.searchsorted(switches, t)] - leak * x

    if variant == "pulse":
        kinks = pulse[1] + pulse[2] * np.arange(-6, 7, 2)
    return forward_equation.log_density(
        lambda t: np.asarray(shape(np.asarray(t, float))[0]),
        lambda t: float(shape(np.asarray(t, float))[1]),
        drift if variant in VARYING else float(p.drift),
        float(model.start),
        [t],
        kinks=[kink for kink in kinks if kink < t],
        nodes=160,
    )[0]


def _composite(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(8)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def _by_plain_sums(model: ddm.DDM, p: Parameters, rt: float) -> np.ndarray:
    """Average over the ranges on fixed, dense grids, of densities from one start and time."""
    width = float(p.non_decision_range)
    t, by_time = _composite(np.geomspace(max(rt - width, 1e-7 * rt), rt, 300))
    places, by_start = _composite(np.sin(np.linspace(-1, 1, 9) * np.pi / 2) / 2)
    starts = p.start + p.start_range * places[:, None, None]
    single = ddm.DDM(model.drift, model.boundary, start=starts, drift_sd=model.drift_sd)
    values = np.asarray(_log_prob(single, t[:, None], np.arange(2), False))
    weights = (by_start[:, None] * by_time / width)[..., None]
    return logsumexp(np.where(np.isnan(values), -np.inf, values), axis=(0, 1), b=weights)


def confirm(result: Survey) -> float:
    """Return the largest error, by an independent method, at each precision's worst point."""
    errors = np.nan_to_num(result.errors(result.finer), nan=np.inf)
    suits = result.points.own | (result.finer > _LOWEST_FOR_ORACLE)
    if result.variant not in STEADY[-2:]:
        p = result.points.parameters
        with jax.enable_x64(True):
            first = density_cases.BOUNDARIES[result.boundary][0](*p.boundary).first_height()
        suits &= np.abs(p.start) < _FURTHEST_FOR_ORACLE * np.asarray(first)
    errors = np.where(suits & (errors < np.inf), errors, -1)
    worst = 0.0
    for place in {np.unravel_index(np.argmax(each), each.shape) for each in errors}:
        p = jax.tree.map(lambda leaf, i=place[0]: leaf[i, 0], result.points.parameters)
        rt, choice = result.points.rt[place], result.points.choice[place]
        with jax.enable_x64(True):
            model = density_cases.build(result.boundary, result.variant, p)
            if result.variant in STEADY[-2:]:
                exact = _by_plain_sums(model, p, rt)[choice]
            else:
                exact = _by_forward_equation(model, p, result.variant, rt)[choice]
        worst = np.maximum(worst, result.errors(exact)[:, *place].max())
    return float(worst)


def _models(boundary: str, variant: str) -> int:
    curved = boundary not in ("constant", "linear", "widening line")
    return 60 if variant in VARYING else 40 if curved and variant == "all spreads" else 200


def _summary(work: str, results: list[Survey], confirmed: float) -> Row:
    errors = np.concatenate([each.errors(each.finer).reshape(2, -1) for each in results], axis=1)
    past, unchecked = (errors > 1).sum(), np.isnan(errors).any(0).sum()
    own = sum(each.points.own.sum() for each in results)
    failed = sum(each.own_failures for each in results) / own
    everywhere = sum(np.isnan(each.found).sum((1, 2)) for each in results) / errors.shape[1]
    text = (
        f"{past} past the tolerance, {unchecked} unchecked; independent {confirmed:.2f}; NaN in "
        f"float64, float32: own {failed[0]:.2%}, {failed[1]:.2%}; "
        f"all {everywhere[0]:.2%}, {everywhere[1]:.2%}"
    )
    met = not past and confirmed <= 1 and failed.max() < 1e-3
    return Row(
        f"{work}, {errors.shape[1]:,} points",
        None,
        None,
        None,
        np.nanmax(errors),
        verdict(text, met),
    )


def rows(quick: bool) -> Iterator[Row]:
    results, confirmed = [], []
    for boundary, variants in ({"linear": ("all spreads",)} if quick else KINDS).items():
        for variant in variants:
            results.append(survey(boundary, variant, _models(boundary, variant)))
            confirmed.append(confirm(results[-1]))
            yield _summary(f"Densities: {boundary}, {variant}", results[-1:], confirmed[-1])
    yield _summary("Densities: all", results, np.max(confirmed))
