"""The prior as the kernels see it: checked, at unit noise, with the batch last.

A source with noise level sigma is a source of unit noise about attribute/sigma.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import compensated
from jaxattn._numerics.arrays import as_parameter, broadcast_shape, common_dtype
from jaxattn._numerics.batch_last import apply, diagonal, eliminate, plus_diagonal, total
from jaxattn._numerics.status import first_fault
from jaxattn.attention.status import Status

MOST_ATTRIBUTES = 4096
PRIOR_RANKS = (2, 1, 1)
_REFINEMENTS = 5


def arguments(
    covariance: ArrayLike,
    by_source: Mapping[str, ArrayLike],
    scalars: Mapping[str, ArrayLike] | None = None,
) -> list[Array]:
    """Check shapes, and return the arguments in order as arrays of one dtype.

    A number in `by_source` stands for every source, except as the weights or the attention.
    """
    shape = np.shape(covariance)
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1]:
        raise ValueError(f"covariance must end in a square of sources, but has shape {shape}")
    size = shape[-1]
    if size > MOST_ATTRIBUTES:
        raise ValueError(f"covariance has {size:,} attributes; the limit is {MOST_ATTRIBUTES:,}")
    given = {"covariance": covariance, **by_source, **(scalars or {})}
    dtype = common_dtype(
        [v if isinstance(v, np.ndarray) else as_parameter(v) for v in given.values()]
    )
    arrays, batches = [], {}
    for name, value in given.items():
        if name in by_source and np.shape(value)[-1:] != (size,):
            if np.ndim(value) or name in ("weights", "attention"):
                raise ValueError(
                    f"{name} must end in an axis of {size} sources, but has shape {np.shape(value)}"
                )
            value = (
                np.full(size, value) if isinstance(value, int | float) else jnp.full(size, value)
            )
        arrays.append(jnp.asarray(value, dtype))
        rank = 2 if name == "covariance" else int(name in by_source)
        batches[name] = arrays[-1].shape[: arrays[-1].ndim - rank]
    broadcast_shape({f"{name}'s batch": batch for name, batch in batches.items() if batch})
    return arrays


def one_prior(function: str, covariance: ArrayLike, **by_source: ArrayLike) -> list[Array]:
    """Like `arguments`, for a function that takes no batch axes."""
    arrays = arguments(covariance, by_source)
    if arrays[0].ndim > 2 or any(array.ndim > 1 for array in arrays[1:]):
        raise ValueError(f"{function} takes one prior, with no batch axes")
    return arrays


def rounding(array: Array) -> float:
    """Return the relative size below which a sum over this many sources is rounding error."""
    return 4 * (len(array) + 4) * float(jnp.finfo(array.dtype).eps)


class Prior(NamedTuple):
    """Covariance and weights at unit noise."""

    covariance: Array
    weights: Array

    @classmethod
    def of(cls, covariance: Array, weights: Array, noise: Array) -> "Prior":
        scale = 1 / noise
        covariance = (covariance + covariance.swapaxes(0, 1)) / 2 * scale * scale[:, None]
        return cls(covariance, weights * noise)

    @property
    def gain(self) -> Array:
        """Each attribute's covariance with the state."""
        return apply(self.covariance, self.weights)

    @property
    def spread(self) -> Array:
        """Each attribute's standard deviation."""
        return jnp.sqrt(diagonal(self.covariance))

    def update(self, attention: Array, right: Array) -> Array:
        """Apply (I + covariance @ diag(attention))^-1, which is smooth at zero attention."""
        matrix = plus_diagonal(self.covariance * attention, 1.0)
        right = jnp.broadcast_to(right, (*right.shape[:2], matrix.shape[-1]))
        return eliminate(matrix, right, jnp.full_like(attention, 0.5))[0]

    def posterior(self, attention: Array) -> tuple[Array, Array]:
        """Return the state's variance, and its covariance with each attribute."""
        guess, rest = self._split(attention)
        gain = guess + self.update(attention, (apply(self.covariance, rest) - guess)[:, None])[:, 0]
        return total(self.weights * gain), gain

    def _split(self, attention: Array) -> tuple[Array, Array]:
        """Return a guess at the gains, and the weights that it leaves unexplained.

        A source that is well known has a gain near weight/attention. Solving only for the
        difference keeps rounding in proportion to the gains, however large the budget.
        """
        known = attention * diagonal(self.covariance) > 1
        guess = jnp.where(known, self.weights / jnp.where(known, attention, 1), 0)
        guess = lax.stop_gradient(guess)
        return guess, self.weights - attention * guess

    def refined_posterior(self, attention: Array) -> tuple[Array, Array, Array]:
        """Like `posterior`, by iterative refinement. Also return the gains' last correction.

        Under a singular prior and a large budget, each gain is a small difference of large terms.
        """
        identity = plus_diagonal(jnp.zeros_like(self.covariance), 1.0)
        matrix, least = identity + self.covariance * attention, jnp.full_like(attention, 0.5)
        inverse = eliminate(matrix, identity, least, unroll=False)[0].swapaxes(0, 1)
        factors = jnp.stack([self.weights, -attention])

        def refine(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
            gain = state[1]
            unexplained, dust = compensated.dot(factors, jnp.stack([jnp.ones_like(gain), gain]))
            implied, rest = compensated.dot(self.covariance, unexplained[:, None])
            residual = (implied - gain) + (rest + apply(self.covariance, dust))
            # In this form the variance's error is of second order in that of the gains.
            variance = sum(compensated.dot(self.weights, gain)) + total(
                (unexplained + dust) * residual
            )
            change = apply(inverse, residual)
            return variance, gain + change, change

        zero = jnp.zeros_like(attention)
        variance, gain, change = lax.fori_loop(0, _REFINEMENTS, refine, (zero[0], zero, zero))
        # Rounding may have left the covariance just short of semi-definite.
        return jnp.maximum(variance, total(attention * gain**2)), gain, change

    def gap_rounding(
        self, attention: Array, gain: Array, movable: Array, has_room: Array | bool
    ) -> Array:
        """Estimate how much of a duality gap rounding may hide, by solving for such errors."""
        spread = self.spread
        unresolved = total((spread * (self.weights - attention * gain)) ** 2)
        in_variance = jnp.finfo(gain.dtype).eps / 4 * unresolved
        guess, rest = self._split(attention)
        terms = total(spread**2 * (rest**2 + (attention * (gain - guess)) ** 2))
        size = jnp.finfo(gain.dtype).eps / 2 * spread * jnp.sqrt(terms)
        signs = np.where(np.arange(len(gain))[:, None] & np.array([0, 1, 2, 4]), -1, 1)
        errors = self.update(attention, size[:, None] * signs[..., None].astype(size.dtype))
        error = jnp.sqrt(total(errors.swapaxes(0, 1) ** 2) / 4)
        error, gain = error + jnp.finfo(gain.dtype).eps * jnp.abs(guess), jnp.abs(gain)
        best, at_most = (jnp.where(has_room, g**2, 0).max(0) for g in (gain, gain + error))
        return total(movable * (at_most - best + 2 * gain * error)) + in_variance

    def is_known(self) -> Array:
        """Say whether the state is certain already, so that gains and gaps are rounding error."""
        spread = self.spread
        dust = rounding(spread) * spread * total(spread * jnp.abs(self.weights))
        return (jnp.abs(self.gain) <= dust).all(0)


def duality_gap(movable: Array, gain: Array) -> Array:
    """Bound how far the variance lies above its minimum.

    It is convex in attention, so no reallocation gains more than moving all that can move to
    the most valuable source would gain to first order.
    """
    return total(movable * ((gain**2).max(0) - gain**2))


def gap_tolerance(dtype: np.dtype) -> float:
    """Return the largest duality gap accepted, as a share of the variance."""
    return 1e-8 if dtype == jnp.float64 else 1e-4


def check_prior(covariance: Array, weights: Array, noise: Array) -> Array:
    """Return each element's status. Definiteness is read from the pivots, with no LAPACK call."""
    covariance, weights, noise = lax.stop_gradient((covariance, weights, noise))
    limits, variance = jnp.finfo(covariance.dtype), diagonal(covariance)
    scale = lax.rsqrt(jnp.where(variance > 0, variance, 1))
    correlation = covariance * scale * scale[:, None]
    skew = total(total(jnp.abs(correlation - correlation.swapaxes(0, 1))))
    shifted = plus_diagonal(correlation, rounding(weights))

    def positive(unroll: bool) -> Array:
        least = jnp.full_like(weights, limits.eps)
        return (eliminate(shifted, correlation[:, :0], least, unroll=unroll)[1] > 0).all(0)

    # Unrolled, a compiler may round one entry in two ways, which a tiny pivot magnifies. A loop
    # does not, so it has the last word on any refusal.
    quick = positive(True)
    definite = lax.cond(quick.all(), lambda: quick, lambda: quick | positive(False))
    return first_fault(
        0,
        {
            Status.COVARIANCE_NOT_FINITE: ~jnp.isfinite(skew + total(variance)),
            Status.ASYMMETRIC: skew > len(weights) * limits.eps**0.5,
            Status.INDEFINITE: ~(definite & (variance >= 0).all(0)),
            Status.BAD_WEIGHTS: ~jnp.isfinite(weights).all(0),
            Status.BAD_NOISE: ~((noise > 0) & (noise < jnp.inf)).all(0),
        },
    )
