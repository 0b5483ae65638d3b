"""The evidence process as the path methods see it: at unit noise, a lane for each trial."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxattn._numerics.arrays import Tree
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.checks import all_hold
from jaxattn._numerics.functions import refreshed
from jaxattn.ddm._user_boundary import UserBoundary
from jaxattn.ddm.drifts import Drift
from jaxattn.ddm.model import DDM

# A height that no path reaches. It stands for infinity, which would spoil products.
_OUT_OF_REACH = 1e12


class Process(NamedTuple):
    """The parameters that shape a path. A user's function has arrays for its own ends."""

    drift: Any
    boundary: Any
    noise: Any
    start: Any
    offset: Any  # what a spread adds to the drift, or None

    @classmethod
    def of(cls, model: DDM) -> "Process":
        return cls(model.drift, model.boundary, model.noise, model.start, None)

    def by_trial(self) -> Tree:
        """Return the parts whose arrays broadcast against the trials, and None for the others."""
        return Process(
            *(
                None if callable(part) and not isinstance(part, Boundary | Drift) else part
                for part in self
            )
        )

    def with_trials(self, by_trial: Tree) -> "Process":
        """Put some elements of `by_trial` in place of the whole."""
        return Process(
            *(old if new is None else new for old, new in zip(self, by_trial, strict=True))
        )

    @property
    def is_steady(self) -> bool:
        return not callable(self.drift)

    @property
    def origin(self) -> Array:
        return self.start / self.noise

    def height(self, t: Array) -> Array:
        own = self.boundary if isinstance(self.boundary, Boundary) else UserBoundary(self.boundary)
        return jnp.clip(own(t) / self.noise, 0, _OUT_OF_REACH)

    def velocity(self, t: Array, x: Array) -> Array:
        own = self._own_velocity(t, x)
        return own if self.offset is None else own + self.offset / self.noise

    def _own_velocity(self, t: Array, x: Array) -> Array:
        if self.is_steady:
            return self.drift / self.noise
        t, x = jnp.broadcast_arrays(t, x * self.noise)
        if isinstance(self.drift, Drift):
            return self.drift(t, x) / self.noise
        drifts = jnp.asarray(jax.vmap(self.drift)(t.ravel(), x.ravel()), x.dtype)
        if drifts.size != t.size:
            raise ValueError(
                f"drift must return one number for one time and position, not shape "
                f"{drifts.shape[1:]}. For a value in each trial, subclass ddm.Drift"
            )
        return drifts.reshape(t.shape) / self.noise


def with_fresh_functions(model: DDM) -> DDM:
    """Make sure that compiled code is not reused after a user's function has changed."""
    parts = refreshed(model.drift, arguments=2), refreshed(model.boundary)
    return eqx.tree_at(lambda m: (m.drift, m.boundary), model, parts)


def is_valid(model: DDM) -> Array:
    """Say where the parameters meet their requirements."""
    valid = all_hold(model.requirements())
    for leaf in jax.tree.leaves(Process.of(model).by_trial().drift):
        valid &= jnp.isfinite(leaf)
    return valid
