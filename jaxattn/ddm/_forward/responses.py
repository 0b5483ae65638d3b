"""The responses of trials that share a few solves, each of which serves all times."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics import batching, eager
from jaxattn._numerics.arrays import (
    Tree,
    as_parameter,
    broadcast_shape,
    cast,
    common_dtype,
    common_shape,
    map_elements,
    map_scalars,
)
from jaxattn._numerics.checks import spoil
from jaxattn._numerics.draws import stream
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.lapses import Overlay
from jaxattn.ddm import _responses
from jaxattn.ddm._parameters import sample_shape
from jaxattn.ddm._steady.distribution import DecisionTimes

# Given one solution and a trial's own values, return a `Density` that also has `edges`, and the
# `drift` that its methods take.
Reader = Callable[[Tree, Tree], tuple[Any, Any]]
# Given a `Reader`'s two results, an overlay and vectors of arguments, return the answers, their
# errors, and the sizes with which their tolerances grow.
Query = Callable[..., tuple[Tree, Array, Array]]


def log_density(passage: Any, drift: Any, overlay: Overlay, rt: Array, choice: Array) -> Any:
    def some(arrays: Tree) -> Estimate:
        overlay, rt, choice = arrays
        return _responses.log_density(passage, drift, overlay, rt, choice, lapses=True)

    missing, most = _responses.is_missing(rt, choice), batching.at_once(batching.DENSITY, 64)
    value, error = map_elements(some, (overlay, jnp.where(missing, -1, rt), choice), most)
    return spoil(value, missing), error, jnp.abs(jnp.nan_to_num(value))


@functools.cache
def integral(function: Callable[..., Tree], *settings: Any) -> Query:
    """Make a query of `function(decision_times, overlay, *arrays, *settings)`."""

    def query(passage: Any, drift: Any, overlay: Overlay, *arrays: Array) -> Any:
        times = DecisionTimes(passage, passage.edges(), drift)
        found = function(times, overlay, *arrays, *settings)
        result, error = found if isinstance(found, Estimate) else (found, 0)
        zero = jnp.zeros(common_shape((overlay, arrays)), times.error.dtype)
        return result, times.error + error + zero, zero

    return query


def _sample(times: DecisionTimes, overlay: Overlay, trial: Array, *seed: Array) -> Any:
    return _responses.sample(jnp.stack([word[0] for word in seed]), times, overlay, trial)


class Shared(eqx.Module):
    """The responses of some trials. A result that may be inaccurate is NaN.

    Arguments broadcast against the trials.
    """

    _solutions: Tree  # on a first axis
    _solve: Array  # each trial's, by its number
    _own: Tree
    _overlay: Overlay
    _read: Reader = eqx.field(static=True)
    _tolerance: tuple[float, float] = eqx.field(static=True)  # absolute, and for each unit of size

    def shape(self, **arguments: ArrayLike) -> tuple[int, ...]:
        """Return the shape that the trials and these arguments broadcast to."""
        own = {"the trials": common_shape((self._solve, self._own, self._overlay))}
        return broadcast_shape(own | {name: np.shape(value) for name, value in arguments.items()})

    @eager.jit()
    def ask(self, query: Query, *arrays: Array) -> tuple[Tree, Array]:
        """Return a query's results, and their errors in units of the tolerance."""
        dtype = common_dtype(self._solutions)
        own, rest = cast(((self._solve, self._own), (self._overlay, *arrays)), dtype)

        def one(trial: Tree, rest: Tree) -> tuple[Tree, Array]:
            solution = jax.tree.map(
                lambda leaf: leaf[trial[0] if len(leaf) > 1 else 0] if eqx.is_array(leaf) else leaf,
                self._solutions,
            )
            result, error, size = query(*self._read(solution, trial[1]), *rest)
            return result, error / (self._tolerance[0] + self._tolerance[1] * size)

        return map_scalars(one, own, rest, batching.at_once(batching.DISTRIBUTION))

    def _answer(self, query: Query, **arrays: ArrayLike) -> Any:
        self.shape(**arrays)
        return accurate(*self.ask(query, *map(jnp.asarray, arrays.values())))

    def log_prob(self, rt: ArrayLike, choice: ArrayLike) -> Array:
        """Return the log of the joint density of response time and choice."""
        return self._answer(log_density, rt=as_parameter(rt), choice=_responses.codes(choice))

    def cdf(self, rt: ArrayLike, choice: ArrayLike | None = None) -> Array:
        """Return the probability of a response by rt: this choice, or either if it is None."""
        codes = _responses.optional_codes(choice)
        return self._answer(integral(_responses.cdf), rt=as_parameter(rt), choice=codes)

    def survival(self, rt: ArrayLike) -> Array:
        """Return the probability of no response by rt."""
        return self._answer(integral(_responses.survival), rt=as_parameter(rt))

    def choice_probability(self, choice: ArrayLike = 1) -> Array:
        """Return the probability that a trial ends in this choice."""
        codes = _responses.optional_codes(choice)
        return self._answer(integral(_responses.choice_probability), choice=codes)

    def mean(self, choice: ArrayLike | None = None) -> Array:
        """Return the mean response time, given this choice or, if None, given any."""
        codes = _responses.optional_codes(choice)
        return self._answer(integral(_responses.moment, 1, False), choice=codes)

    def sample(self, key: Array, shape: int | Sequence[int] | None = None) -> tuple[Array, Array]:
        """Draw response times and choices."""
        return accurate(*self.ask(*draws(key, sample_shape(self.shape(), shape))))


def draws(key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return the query and the arguments that draw a sample of this shape."""
    trial = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return integral(_sample), trial, *stream(key)


@jax.jit
def accurate(result: Tree, strain: Array) -> Tree:
    """Mark results whose error over its tolerance, `strain`, is above 1: NaN, or choice -1."""
    return _responses.marked(result, ~(strain <= 1))
