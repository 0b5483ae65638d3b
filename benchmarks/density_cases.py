"""Random models of every built-in kind, far past what fits visit, and points to try them at."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import ddm, stopping

DRAWS = 12  # of each model's own; as many other points lie around them

# Each parameter is log-uniform between its limits.
BOUNDARIES: dict[str, tuple[Callable[..., Any], list[tuple[float, float]]]] = {
    "constant": (ddm.Constant, [(0.2, 6)]),
    "linear": (ddm.Linear, [(0.3, 6), (0.02, 15)]),
    "exponential": (ddm.Exponential, [(0.3, 10), (0.02, 10)]),
    "widening line": (lambda a, r: ddm.Linear(a, -r), [(0.3, 3), (0.02, 2)]),
    "widening curve": (lambda g, h: ddm.Exponential(g, -h), [(0.3, 3), (0.02, 1)]),
    "hyperbolic": (ddm.Hyperbolic, [(0.003, 3), (0.02, 10)]),
    "weibull": (ddm.Weibull, [(0.4, 5), (0.2, 6), (0.25, 8)]),
    "spline": (lambda *x: ddm.Spline(x[:4], *x[4:]), [*[(0.4, 3)] * 4, (0.1, 1), (1, 6)]),
    "optimal": (stopping.UncertainDifference, [(0.003, 1), (0.2, 5)]),
}
STEADY = ("centred", "biased", "steep", "delays", "all spreads")
VARYING = ("switches", "leak", "pulse")


class Pulse(ddm.Drift):
    """A user's drift: a level, and a normal pulse with this area."""

    level: jax.Array
    area: jax.Array
    time: jax.Array
    width: jax.Array

    def __call__(self, t: jax.Array, x: jax.Array) -> jax.Array:
        return self.level + self.area * jax.scipy.stats.norm.pdf(t, self.time, self.width) + 0 * x


class Parameters(NamedTuple):
    """Models on the first axis, then one of length 1 for their points, then any segments."""

    boundary: Any
    drift: Any
    start: Any
    drift_sd: Any
    start_range: Any
    non_decision_range: Any
    drifts: Any
    switches: Any
    leak: Any
    pulse: Any


def build(boundary: str, variant: str, p: Parameters, resolution: int = 1) -> ddm.DDM:
    """Return the models. Any range of non-decision times begins at 0."""
    drift, spreads = p.drift, {}
    if variant == "pulse":
        drift = Pulse(p.drift, *p.pulse)
    elif variant in VARYING:
        drift = ddm.Piecewise(p.drifts, p.switches)
        drift = ddm.Leaky(drift, p.leak) if variant == "leak" else drift
    elif variant in ("delays", "all spreads"):
        spreads = {"drift_sd": p.drift_sd, "non_decision_range": p.non_decision_range}
        spreads["non_decision"] = p.non_decision_range / 2
        spreads |= {"start_range": p.start_range} if variant == "all spreads" else {}
    start = 0.0 if variant == "centred" else p.start
    shape = BOUNDARIES[boundary][0](*p.boundary)
    return ddm.DDM(drift, shape, start=start, resolution=resolution, **spreads)


def _in_both_precisions(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32).astype(np.float64), tree)


def _parameters(random: np.random.Generator, boundary: str, variant: str, count: int) -> Parameters:
    def uniform(low: float, high: float, *segments: int) -> np.ndarray:
        return random.uniform(low, high, (count, 1, *segments))

    def log_uniform(low: float, high: float, *segments: int) -> np.ndarray:
        return np.exp(uniform(np.log(low), np.log(high), *segments))

    kind, limits = BOUNDARIES[boundary]
    shape = [log_uniform(*pair) for pair in limits]
    room = 0.97 * np.minimum(kind(*shape)(jnp.zeros((count, 1))), 4)
    start = room * uniform(-1, 1) * (variant != "centred")
    start *= uniform(0, 1) if variant == "all spreads" else 1
    spreads = [
        uniform(0, 2) * (uniform(0, 1) < 0.5) * (variant in STEADY[-2:]),
        2 * (room - np.abs(start)) * uniform(0, 1) ** 0.5 * (variant == STEADY[-1]),
        uniform(0.01, 0.6) * (variant in STEADY[-2:]),
    ]
    switches = np.sort(log_uniform(0.01, 3, 3))
    pulse = [uniform(-1.5, 1.5), log_uniform(0.03, 1.5), log_uniform(0.003, 0.1)]
    drift = uniform(-5, 5) * uniform(0.2, 1)
    varying = uniform(-4, 4, 4), switches, uniform(-2, 6), pulse
    return _in_both_precisions(Parameters(shape, drift, start, *spreads, *varying))


def _steep(random: np.random.Generator, boundary: str, count: int) -> Parameters:
    """Return models whose boundary sweeps past the start, faster than all but a few paths."""
    pool = _parameters(random, boundary, "biased", 200 * count)
    t = np.geomspace(1e-7, 10, 60)
    passed = np.maximum(np.abs(pool.start) - BOUNDARIES[boundary][0](*pool.boundary)(t), 0)
    rarity = np.max(passed**2 / (2 * t), axis=1)
    chosen = np.flatnonzero((rarity > 1) & (rarity < 40))[:count]
    return jax.tree.map(lambda leaf: leaf[chosen], pool)


class Points(NamedTuple):
    """Models, and times and choices for each: first `DRAWS` of its own, then as many others."""

    parameters: Parameters
    rt: np.ndarray
    choice: np.ndarray
    own: np.ndarray  # leaves out a draw that had not ended by the horizon


def at_random(boundary: str, variant: str, count: int, seed: int = 0) -> Points:
    """Draw models and points. The draws are simulated paths, which owe nothing to the solver."""
    random = np.random.default_rng([seed, zlib.crc32(f"{boundary} {variant}".encode())])
    steep = variant == "steep"
    p = _steep(random, boundary, count) if steep else _parameters(random, boundary, variant, count)
    key, horizon = jax.random.key(random.integers(2**31)), 10.0 if variant in VARYING else 60.0
    # The steady variants are drawn as one with spreads of 0, and so share a compilation.
    model = build(boundary, variant if variant in VARYING else STEADY[-1], p)
    rt, choice, _ = jax.device_get(ddm.simulate_paths(key, model, (count, DRAWS), horizon=horizon))
    own = np.hstack([np.isfinite(rt), np.zeros(rt.shape, bool)])
    rt, choice = np.minimum(rt, horizon), np.maximum(choice, 0)
    limits = np.log(rt.min(1, keepdims=True) / 4), np.log(rt.max(1, keepdims=True) * 2)
    others = np.exp(random.uniform(*limits, rt.shape))
    choices = np.hstack([choice, random.integers(0, 2, rt.shape)])
    return Points(p, _in_both_precisions(np.hstack([rt, others])), choices, own)
