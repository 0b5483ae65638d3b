"""A time-out's likelihood: the density, summed over the times after the deadline.

The sum is right in ratio however rare the time-out, as one less the distribution function is
not. Its times are extra trials of the same model, so nothing else is compiled.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Far into the tail the solver may be unsure of a density. A lapse this rare makes that moot.
_FLOOR, _FLOOR_SPAN = 1e-30, 1e9


class Tail(NamedTuple):
    """The extra trials for the first slots of a block, among which are all its time-outs."""

    timed_out: Array
    deadline: Array
    resolution: int

    def _rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a double-exponential rule for times past the deadline, as multiples of it."""
        step = 0.25 / self.resolution
        x = np.arange(-3, 5, step)
        beyond = np.exp(x - np.exp(-x)) / 2
        return np.tile(1 + beyond, 2), np.tile(step * beyond * (1 + np.exp(-x)), 2)

    def extend(self, trials: dict[str, Array]) -> dict[str, Array]:
        """Add the extra trials to a block's times, choices and parameters."""
        multiples, slots = self._rule()[0][:, None], self.timed_out.size
        extra: dict[str, Any] = {name: values[:slots] for name, values in trials.items()} | {
            "rt": jnp.where(self.timed_out, multiples * self.deadline, jnp.nan),
            "choice": (2 * np.arange(len(multiples))[:, None] >= len(multiples)) * 1.0,
            "lapse": _FLOOR,
            "lapse_max": _FLOOR_SPAN,
        }

        def repeated(values: Any, each: tuple[int, ...]) -> Array:
            return jnp.broadcast_to(values, (len(multiples), slots, *each)).reshape(-1, *each)

        return {
            name: jnp.concatenate([values, repeated(extra[name], values.shape[1:])])
            for name, values in trials.items()
        }

    def fold(self, trials: dict[str, Array], value: Array, error: Array) -> tuple[Array, Array]:
        """Sum the extra trials' densities into the time-outs, and drop them."""
        width, slots, late = trials["rt"].size, self.timed_out.size, self.timed_out
        parts, errors = (jnp.where(late, a[width:].reshape(-1, slots), 0) for a in (value, error))
        parts += np.log(self._rule()[1])[:, None]
        decided = jnp.exp(jax.nn.logsumexp(parts, axis=0)) * jnp.where(late, self.deadline, 1)
        lapse, latest = trials["lapse"][:slots], trials["lapse_max"][:slots]
        guessed = jnp.maximum(1 - jnp.where(late, self.deadline, 0) / latest, 0)
        total = jnp.log((1 - lapse) * decided + lapse * guessed)
        spread = jnp.sqrt(((jax.nn.softmax(parts, axis=0) * errors) ** 2).sum(0))
        return (
            value[:width].at[:slots].set(jnp.where(late, total, value[:slots])),
            error[:width]
            .at[:slots]
            .set(jnp.where(late, jax.lax.stop_gradient(spread), error[:slots])),
        )
