"""Whether `attention.path` answers wherever `solve` does, and survives training in float32."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Row, verdict
from jaxattn import attention

SOURCES, RANK = 5, 4
RIDGES = {np.float64: 1e-14, np.float32: 1e-6}


def deficient(count: int, dtype: type, seed: int = 0) -> list[np.ndarray]:
    """Return covariances a rounding error away from rank 4, weights, and budgets of 0.1 to 10."""
    random = np.random.default_rng(seed)
    root = random.normal(size=(count, SOURCES, RANK))
    covariances = root @ root.swapaxes(1, 2) + RIDGES[dtype] * np.eye(SOURCES)
    weights, budgets = random.normal(size=(count, SOURCES)), 10 ** random.uniform(-1, 1, count)
    return [array.astype(dtype) for array in (covariances, weights, budgets)]


@jax.jit
def variances(covariances: jax.Array, weights: jax.Array, budgets: jax.Array) -> tuple:
    """Return the least variance by `path` and by `solve`, under `jit`."""
    by_path = attention.path(covariances, weights).variance(budgets)
    return by_path, attention.solve(covariances, weights, budgets).variance


def training_losses(steps: int, batch: int, seed: int = 0) -> np.ndarray:
    """Teach a network that gives priors of rank 4 to imitate another one's attention."""
    keys, budget = jax.random.split(jax.random.key(seed), 3), 2.0
    student, teacher = (eqx.nn.MLP(3, SOURCES * RANK, 32, 1, key=key) for key in keys[:2])
    parameters, structure = eqx.partition(student, eqx.is_array)
    optimiser = optax.adam(1e-2)

    def loss(parameters: eqx.nn.MLP, features: jax.Array) -> jax.Array:
        networks = (eqx.combine(parameters, structure), teacher)
        root = 4 * jnp.stack([jax.vmap(network)(features) for network in networks])
        root = root.reshape(2, batch, SOURCES, RANK)
        covariances = root @ root.mT + RIDGES[np.float32] * jnp.eye(SOURCES)
        paid = attention.path(covariances, jnp.ones(SOURCES)).at(budget)
        return ((paid[0] - jax.lax.stop_gradient(paid[1])) ** 2).mean()

    def step(state: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        parameters, moments = state
        value, slopes = jax.value_and_grad(loss)(parameters, jax.random.normal(key, (batch, 3)))
        changes, moments = optimiser.update(slopes, moments)
        return (optax.apply_updates(parameters, changes), moments), value

    start = parameters, optimiser.init(parameters)
    return np.asarray(jax.lax.scan(step, start, jax.random.split(keys[2], steps))[1])


def rows(quick: bool) -> Iterator[Row]:
    count = 10_000 if quick else 100_000
    for dtype in RIDGES:
        with jax.enable_x64(dtype == np.float64):
            by_path, by_solve = np.isnan(variances(*deficient(count, dtype)))
        alone = (by_path & ~by_solve).sum()
        text = f"NaN: path {by_path.sum()}, solve {by_solve.sum()}; none from path alone"
        work = f"{count:,} priors of rank 4 plus {RIDGES[dtype]:g}, {dtype.__name__}"
        yield Row(work, verdict=verdict(text, not alone))
    with jax.enable_x64(False):
        losses = training_losses(2000, 32)
    text = f"loss {losses[:50].mean():.3f} to {losses[-50:].mean():.3f}; no NaN"
    work = "2,000 Adam steps through path, float32"
    yield Row(work, verdict=verdict(text, bool(np.isfinite(losses).all())))
