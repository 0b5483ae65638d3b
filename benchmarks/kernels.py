"""Each subject's main kernels, at sizes that fill an accelerator.

A kernel is a function of arrays that have a row for each item. Its first result has such rows too,
and does not depend on how many there are, so a short run checks the start of a long one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn import attention, ddm, deadline, learning, stopping

_TRUTH = np.array([0.5, 0.5, 0.3])  # drift, g and h


class Kernel(NamedTuple):
    title: str
    count: int
    on_cpu: int  # the items that a CPU is timed on
    function: Callable[..., tuple[Any, ...]]  # of the count, and then the arrays
    arrays: Callable[[int], tuple[np.ndarray, ...]]
    # How far two devices may differ: in each item, or for random items, the share that differ.
    tolerance: float = 1e-6
    is_random: bool = False
    is_sequential: bool = False  # its method is a long chain of steps, so launches have no target

    @property
    def name(self) -> str:
        return self.title.format(self.count)


def _uniform(seed: int, low: Any, high: Any, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(low, high, shape)


def _priors(count: int) -> tuple[np.ndarray, ...]:
    roots = np.random.default_rng(0).normal(size=(min(count, 4096), 10, 12))
    covariances = np.resize(roots @ roots.swapaxes(1, 2) / 12, (count, 10, 10))
    return covariances, _uniform(1, 0.2, 2, count, 10)


def _paths_of_attention(_: int, covariance: Array, weights: Array) -> tuple[Array, Array]:
    path = attention.path(covariance, weights)
    return path.rates[:, 1], path.monotone


def _subjects(count: int, trials: int = 100) -> tuple[np.ndarray, ...]:
    parameters = _uniform(0, [0.2, 0.35, 0.05, 0.1], [0.8, 0.8, 0.5, 0.3], count, 4)
    return parameters, _uniform(1, 0.5, 3, count, trials), _uniform(2, -2, 2, count, trials)


def _subject(p: Array, value: Array) -> ddm.DDM:
    return ddm.DDM(p[:, :1] * value, ddm.Hyperbolic(p[:, 1:2], p[:, 2:3]), non_decision=p[:, 3:])


def _boundaries(_: int, parameters: Array, rt: Array, value: Array) -> tuple[Array]:
    return (jax.grad(lambda p: _subject(p, value).log_prob(rt, value > 0).sum())(parameters),)


def _by_paths(_: int, parameters: Array, rt: Array, value: Array) -> tuple[Array]:
    def total(p: Array) -> Array:
        model = _subject(p, value)
        return ddm.path_log_prob(jax.random.key(0), model, rt, value > 0, paths=10_000).value.sum()

    return (jax.grad(total)(parameters),)


def _with_gradient(log_densities: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    values, pull_back = jax.vjp(log_densities, x)
    return values, *pull_back(jnp.ones_like(values))


def _full(_: int, x: Array, rt: Array) -> tuple[Array, Array]:
    def log_densities(p: Array) -> Array:
        spreads = {"drift_sd": p[3], "start_range": p[4], "non_decision_range": p[5]}
        return ddm.DDM(p[0], ddm.Constant(p[1]), non_decision=p[2], **spreads).log_prob(rt, rt > 1)

    return _with_gradient(log_densities, x)


def _gaze(_: int, x: Array, rt: Array, drifts: Array, switches: Array) -> tuple[Array, Array]:
    def log_densities(p: Array) -> Array:
        model = ddm.DDM(ddm.Piecewise(p[0] * drifts, switches), ddm.Linear(p[1], p[2]))
        return model.log_prob(rt, rt > 1)

    return _with_gradient(log_densities, x)


def _fixations(count: int) -> tuple[np.ndarray, ...]:
    drifts, durations = _uniform(1, -3, 3, count, 6), _uniform(2, 0.2, 0.7, count, 5)
    return np.array([0.3, 1.9, 0.07]), _uniform(0, 0.5, 3, count), drifts, durations.cumsum(1)


def _hyperbolic(p: Array) -> ddm.DDM:
    return ddm.DDM(p[0], ddm.Hyperbolic(p[1], p[2]))


def _smooth_prior(size: int) -> tuple[np.ndarray, ...]:
    """Concave means keep the most lines on the envelope, which is the hardest case."""
    place = np.linspace(0, 1, size)
    return -((place - 0.4) ** 2), np.exp(-((place[:, None] - place) ** 2) / 0.02)


def _gradients(_: int, mean: Array, covariance: Array) -> tuple[Array]:
    return (learning.log_knowledge_gradient(learning.Correlated(mean, covariance), 1.0),)


def _experiments(count: int, variance: Array) -> tuple[Array]:
    problem = learning.Problem(learning.Independent(0 * variance, variance), 100, noise_variance=1)
    found = learning.simulate(jax.random.key(0), problem, learning.KnowledgeGradient(), count)
    return (found.opportunity_cost.value,)


def _stopping(_: int, costs: Array) -> tuple[Array]:
    def belief(cost: Array) -> Array:
        return stopping.solve(cost, lambda t: 2 / (1 + t), 10.0).belief(jnp.arange(5.0))

    return (jax.vmap(belief)(costs),)


def _screening(_: int, sample_costs: Array) -> tuple[Array]:
    moves = [a * np.eye(10, k=1) + b * np.eye(10, k=-1) for a, b in ((0.1, 0.2), (0.2, 0.1))]
    kernels = [each + np.diag(1 - each.sum(1)) for each in moves]
    costs = {"false_alarm_cost": 40, "miss_cost": 100, "delay_cost": 0.05, "event_cost": 150}
    hazard = 0.03 * np.linspace(0, 1, 10) ** 2

    def risk(cost: Array) -> Array:
        problem = deadline.Problem(*kernels, hazard, 100, sample_cost=cost, **costs)
        return deadline.solve(problem).risk(0.3, 2)

    return (jax.vmap(risk)(sample_costs),)


KERNELS = {
    "solve": Kernel(
        "`attention.solve`, {:,} priors of 10 attributes",
        10**6,
        20_000,
        lambda _, covariance, weights: (attention.solve(covariance, weights, 3.0).variance,),
        _priors,
    ),
    "path": Kernel(
        "`attention.path`, {:,} priors",
        10**6,
        20_000,
        _paths_of_attention,
        _priors,
    ),
    "boundaries": Kernel(
        "The gradient over {:,} hyperbolas, with 100 trials each",
        10**4,
        500,
        _boundaries,
        _subjects,
    ),
    "full": Kernel(
        "The full DDM's gradient, {:,} trials",
        10**6,
        10_000,
        _full,
        lambda count: (np.array([1, 1, 0.3, 0.8, 0.4, 0.2]), _uniform(0, 0.3, 3, count)),
    ),
    "gaze": Kernel("The gaze gradient, {:,} trials", 10**5, 5000, _gaze, _fixations),
    "sample": Kernel(
        "`sample`, {:,} draws",
        10**8,
        4 * 10**6,
        lambda count, p: _hyperbolic(p).sample(jax.random.key(0), (count,)),
        lambda _: (_TRUTH,),
        1e-4,
        is_random=True,
    ),
    "paths": Kernel(
        "`simulate_paths`, {:,} paths",
        10**8,
        10**6,
        lambda count, p: ddm.simulate_paths(jax.random.key(0), _hyperbolic(p), count)[:2],
        lambda _: (_TRUTH,),
        1e-3,
        is_random=True,
    ),
    "knowledge": Kernel(
        "The knowledge gradient, {:,} alternatives", 3000, 3000, _gradients, _smooth_prior
    ),
    "simulated": Kernel(
        "A million paths and their gradient, for {:,} subjects",
        39,
        1,
        _by_paths,
        _subjects,
        1e-4,
        is_sequential=True,
    ),
    "stopping": Kernel(
        "`stopping.solve`, {:,} costs",
        1000,
        16,
        _stopping,
        lambda count: (_uniform(0, 0.02, 0.2, count),),
        1e-5,
        is_sequential=True,
    ),
    "gittins": Kernel(
        "{:,} Bernoulli Gittins indices",
        10**6,
        10**4,
        lambda _, a, b: (learning.gittins_bernoulli(a, b, 0.9),),
        lambda count: (_uniform(0, 1, 40, count), _uniform(1, 1, 40, count)),
        is_sequential=True,
    ),
    "experiments": Kernel(
        "`learning.simulate`, {:,} runs of 100 measurements",
        10**5,
        10**5,
        _experiments,
        lambda _: (np.linspace(1, 2, 10),),
        1e-3,
        is_sequential=True,
    ),
    "deadline": Kernel(
        "`deadline.solve`, {:,} problems of 10 states and 100 steps",
        100,
        4,
        _screening,
        lambda count: (_uniform(0, 0.3, 2, count),),
        is_sequential=True,
    ),
}
