"""Solving for the canonical boundary. `python -m jaxattn.stopping.collocation` stores it anew.

At the boundary, waiting gains nothing. Newton's method makes that so at Chebyshev nodes.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn.stopping import _canonical
from jaxattn.stopping._premium import gain_of_learning, waiting_loss


def solve(terms: int = 64) -> np.ndarray:
    """Return the Chebyshev series that `_canonical` describes."""
    angles = np.pi * (np.arange(terms) + 0.5) / terms
    cubes = _canonical.cube_at((1 - np.cos(angles)) / 2 * _canonical.LAST_PLACE)
    u, orders = np.cbrt(cubes), np.arange(terms)

    def residual(series: Array, u: Array) -> Array:
        def log_ratio(cube: Array) -> Array:
            place, level = _canonical.place_of(cube, jnp)
            angle = jnp.arccos(jnp.clip(2 * place / _canonical.LAST_PLACE - 1, -1, 1))
            return place * (jnp.cos(angle[..., None] * orders) @ series) - level / 2

        y = u * u / 2 * jnp.exp(log_ratio(u**3))
        return jnp.log(waiting_loss(y, u, log_ratio) / gain_of_learning(y, u))

    # The first guess joins the two limits: y = u^2/2, and y^2 = 3 u log u.
    place, level = _canonical.place_of(cubes, np)
    guess = (np.log(4 * np.log1p(cubes / 4) / cubes) + level) / (2 * place)
    series = np.linalg.solve(np.cos((np.pi - angles)[:, None] * orders), guess)
    with jax.enable_x64(True):
        linearised = jax.jit(jax.vmap(jax.value_and_grad(residual), (None, 0)))
        for _ in range(40):
            misfit, jacobian = linearised(series, u)
            step = np.linalg.solve(jacobian, misfit)
            series = series - step / max(1, 3 * np.abs(step).sum())
            if np.abs(misfit).max() < 1e-11:
                return series
    raise RuntimeError("the collocation did not converge")


if __name__ == "__main__":
    _canonical.SERIES_FILE.write_text(json.dumps(solve().tolist(), indent=0) + "\n")
