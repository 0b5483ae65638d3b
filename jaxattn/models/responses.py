"""Any model's responses: its decisions, with a non-decision time and lapses added.

All that is not the model's own density is a Gauss-Legendre quadrature of it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from jaxattn._numerics import windows
from jaxattn._numerics.checks import enforce, spoil, whole_up_to
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.gauss import unit_quadrature
from jaxattn._numerics.lapses import Overlay, with_lapses
from jaxattn.models.protocol import Distribution, Values

_DELAY_NODES = 24
_SHORTEST, _TOLERANCE = 1e-9, 1e-4
# A mean is taken to be infinite if the decisions after this time, in seconds, add a share to it.
_FAR, _FAR_SHARE = 1e5, 1e-6


class Responses(eqx.Module):
    """The responses of some trials under your own model, as `Fits.model` gives them.

    Arguments broadcast against the trials, which are on the last axis. A probability or a mean is
    NaN if twice the resolution changes it by over 1e-4.
    """

    _values: Values  # the model's own, each with an element for each trial, or a scalar
    _overlay: Overlay
    _distribution: Callable[[Values, int], Distribution] = eqx.field(static=True)
    _choices: int = eqx.field(static=True)
    _resolution: int = eqx.field(static=True)

    def shape(self, **arguments: ArrayLike) -> tuple[int, ...]:
        """Return the shape that the trials and these arguments broadcast to."""
        own = (jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((self._values, self._overlay)))
        return jnp.broadcast_shapes(*own, *map(np.shape, arguments.values()))

    def _each(self, method: str, *arguments: Array) -> Any:
        """Call a method of each trial's distribution on every element of the arguments."""
        count = max([1, *(len(value) for value in self._values.values() if jnp.ndim(value))])
        shape = jnp.broadcast_shapes((count,), *map(jnp.shape, arguments))
        flat = [jnp.broadcast_to(each, shape).reshape(-1, count) for each in arguments]

        def trial(values: Values, *own: Array) -> Any:
            distribution = self._distribution(values, self._resolution)
            return jax.vmap(getattr(distribution, method))(*own)

        values = {n: v[0] if jnp.shape(v) == (1,) else v for n, v in self._values.items()}
        axes = {name: 0 if jnp.ndim(value) else None for name, value in values.items()}
        found = jax.vmap(trial, (axes, *[1] * len(flat)), 1)(values, *flat)
        chex.assert_tree_shape(
            found,
            flat[0].shape,
            custom_message=f"your distribution's {method} must give scalars",
            exception_type=ValueError,
        )
        return jax.tree.map(lambda leaf: leaf.reshape(shape), found)

    def _decisions(self, t: Array, choice: Array) -> Array:
        possible = (t > _SHORTEST) & (t < jnp.inf)
        found = self._each("log_prob", jnp.where(possible, t, 1.0), choice)
        return jnp.where(possible, found, -jnp.inf)

    def _over_delays(self, t: Array, width: Array, choice: Array) -> Array:
        """Average the density over the decision times within width/2 of t."""
        width = jnp.maximum(width, _SHORTEST)
        first, last = (jnp.maximum(t + side * width / 2, _SHORTEST) for side in (-1, 1))
        nodes, weights = (
            part.reshape(-1, *[1] * t.ndim)
            for part in unit_quadrature(_DELAY_NODES * self._resolution)
        )
        # The nodes are even in the root of time, since a density changes fastest at its start.
        start, span = jnp.sqrt(first), (last - first) / (jnp.sqrt(last) + jnp.sqrt(first))
        roots = start + span * nodes
        terms = self._decisions(roots**2, choice)
        highest = jax.lax.stop_gradient(terms.max(0))
        possible = (span > 0) & ~jnp.isneginf(highest)
        shift = jnp.where(possible, highest, 0)
        mean = (2 * roots * weights * jnp.exp(terms - shift)).sum(0) * span / width
        return jnp.where(possible, shift + jnp.log(jnp.where(possible, mean, 1)), -jnp.inf)

    def _codes(self, choice: ArrayLike) -> Array:
        codes = choice if isinstance(choice, jax.core.Tracer) else np.asarray(choice, float)
        enforce([whole_up_to("choice", codes, self._choices - 1)])
        return jnp.asarray(codes, int)

    @eqx.filter_jit
    def _log_prob(self, rt: Array, choice: Array) -> Array:
        shape = self.shape(rt=rt, choice=choice)
        known = jnp.broadcast_to(jnp.where(jnp.isnan(rt), -1, rt), shape or (1,))
        t, width = known - self._overlay.non_decision, self._overlay.non_decision_range
        decided = (
            self._decisions(t, choice) if width is None else self._over_delays(t, width, choice)
        )
        estimate = Estimate(decided, jnp.zeros_like(decided))
        value = with_lapses(estimate, self._overlay, known, self._choices).value.reshape(shape)
        return jnp.where(jnp.isnan(rt) | (choice < 0) | (choice >= self._choices), jnp.nan, value)

    def log_prob(self, rt: ArrayLike, choice: ArrayLike) -> Array:
        """Return the log of the joint density of response time and choice."""
        return self._log_prob(jnp.asarray(rt, float), self._codes(choice))

    def chances(
        self, opens: Array, closes: Array, power: int = 0
    ) -> Float[Array, "choice window trial"]:
        log_density = Partial(functools.partial(_every_choice, power), self)
        return windows.chances(log_density, self._overlay, opens, closes, self._resolution).value

    @eqx.filter_jit
    def _checked(self, quantity: Callable[..., Array], *arguments: Array) -> Array:
        """Return a quantity at twice the resolution, or NaN where that changes it."""
        finer = Responses(
            self._values, self._overlay, self._distribution, self._choices, 2 * self._resolution
        )
        rough, found = quantity(self, *arguments), quantity(finer, *arguments)
        return spoil(found, ~jnp.isclose(rough, found, _TOLERANCE, _TOLERANCE))

    def _by_choice(self, rt: Array) -> Array:
        shape = self.shape(rt=rt)
        closes = jnp.broadcast_to(jnp.maximum(rt, 0), shape).reshape(-1, math.prod(self.shape()))
        found = self.chances(jnp.zeros_like(closes), closes).reshape(self._choices, *shape)
        return spoil(found, jnp.isnan(rt))

    def cdf(self, rt: ArrayLike, choice: ArrayLike | None = None) -> Array:
        """Return the probability of a response by rt: this choice, or any if it is None."""
        found = self._checked(Responses._by_choice, jnp.asarray(rt, float))
        if choice is None:
            return found.sum(0)
        return jnp.choose(self._codes(choice), list(found), mode="clip")

    def survival(self, rt: ArrayLike) -> Array:
        """Return the probability of no response by rt, trials that never end included."""
        return jnp.maximum(1 - self.cdf(rt), 0)

    def choice_probability(self, choice: ArrayLike = 1) -> Array:
        """Return the probability that a trial ends in this choice."""
        return self.cdf(np.inf, choice)

    def mean(self) -> Array:
        """Return the mean time of the responses. It is inf if their tail is too heavy for one."""
        return self._checked(Responses._mean)

    def _mean(self) -> Array:
        delay, lapse, lapse_times, _ = self._overlay
        none = jnp.zeros(())
        bare = eqx.tree_at(lambda r: r._overlay, self, Overlay(none, none, lapse_times, None))
        opens, closes = jnp.array([[0.0], [_FAR]]), jnp.full((2, 1), jnp.inf)
        decided = bare.chances(opens[:1], closes[:1]).sum(0)[0]
        total, far = bare.chances(opens, closes, 1).sum(0)
        total = jnp.where(far > _FAR_SHARE * total, jnp.inf, total)
        guessed = lapse_times.moment(1, none)[0]
        mean = (1 - lapse) * (total + decided * delay) + lapse * guessed
        return (mean / ((1 - lapse) * decided + lapse)).reshape(self.shape())

    @eqx.filter_jit
    def sample(
        self, key: PRNGKeyArray, shape: tuple[int, ...] | None = None
    ) -> tuple[Array, Array]:
        """Draw response times and choices. A trial that never ends has time inf and choice -1."""
        shape = self.shape() if shape is None else shape
        own, other = jax.random.split(key)
        t, choice = (
            part.reshape(shape) for part in self._each("sample", jax.random.split(own, shape))
        )
        delay, lapse, lapse_times, width = self._overlay
        shift, guessing, when, which = jax.random.uniform(other, (4, *shape))
        rt = t + delay + (0 if width is None else width * (shift - 0.5))
        rt = jnp.where(guessing < lapse, lapse_times.quantile(when), rt)
        choice = jnp.where(guessing < lapse, (which * self._choices).astype(int), choice)
        return rt, jnp.where(rt < jnp.inf, choice, -1)


def _every_choice(power: int, responses: Responses, t: Array) -> Estimate:
    """Return each choice's log density of a decision, times a power of its time."""
    choices = jnp.arange(responses._choices).reshape(-1, 1, 1, 1)
    value = responses._decisions(t, choices) + power * jnp.log(t)
    return Estimate(value, jnp.zeros_like(value))
