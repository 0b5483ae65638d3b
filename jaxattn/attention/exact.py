"""The exact optimal attention n(t) for every budget t."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.batch_last import chunk_size, over_batch
from jaxattn._numerics.checks import (
    enforce,
    is_concrete,
    not_negative,
    on_host,
    spoil,
    whole_number,
)
from jaxattn._numerics.status import Solved, first_fault, raise_bad_input
from jaxattn.attention import _homotopy
from jaxattn.attention._face import as_optimum, as_variance
from jaxattn.attention._prior import (
    PRIOR_RANKS,
    Prior,
    arguments,
    check_prior,
    duality_gap,
    gap_tolerance,
)
from jaxattn.attention.status import Status


def check_times(t: ArrayLike) -> Array:
    """Return times as an array, refusing concrete ones that are negative or not finite."""
    t = as_parameter(t)
    enforce([not_negative("t", on_host(t))])
    return t


def accumulate(starts: Array, rates: Array, t: Array) -> Array:
    """Integrate piecewise-constant rates up to t. Stages are on the first axis."""
    begun = jnp.minimum(starts, t)
    lasted = jnp.diff(jnp.concatenate([begun, jnp.broadcast_to(t, begun[:1].shape)]), axis=0)
    return (rates * lasted[:, None]).sum(0)


class Path(Solved):
    """The attention n(t) that minimises the variance for each budget t. It is piecewise linear.

    It is a strategy only if it is `monotone`. Otherwise it takes back attention already paid,
    and is no more than a bound: see `best_plan`.

    Attributes:
        starts: The budget at which each stage begins. After the last stage they are inf.
        rates: How fast each source's attention grows in each stage. Rows sum to 1, and are the
            shares of attention if none is negative. After the last stage they are 0.
        stage_count: The number of stages.
        monotone: Whether no rate is negative, so that a uniformly optimal strategy exists.
        status: Values of `Status`. Unless it is OK, the numbers are NaN.
        covariance, weights, noise: What was solved.
    """

    starts: Array
    rates: Array
    stage_count: Array
    monotone: Array
    status: Array
    covariance: Array
    weights: Array
    noise: Array

    def at(self, t: ArrayLike) -> Array:
        """Return n(t). The shape of t broadcasts against the batch axes.

        It is NaN where its duality gap is above the tolerance of `solve`.
        """
        return _at(self, check_times(t).astype(self.starts.dtype))[0]

    def variance(self, t: ArrayLike) -> Array:
        """Return the least posterior variance that a budget t can buy."""
        return _at(self, check_times(t).astype(self.starts.dtype))[1]

    @property
    def sources(self) -> Array:
        """Which sources' attention changes in each stage."""
        return jnp.abs(self.rates) > 0


@jax.jit
def _at(path: Path, t: Array) -> tuple[Array, Array]:
    """Return the attention, and the variance that it leaves."""

    def kernel(
        covariance: Array, weights: Array, noise: Array, starts: Array, rates: Array, t: Array
    ) -> tuple[Array, Array]:
        starts, rates, fixed = lax.stop_gradient((starts, rates, t))
        attention = accumulate(starts, rates, fixed)
        # What a source that has left keeps is rounding error in what it gained and lost.
        dust = jnp.finfo(t.dtype).eps ** 0.75 * accumulate(starts, jnp.abs(rates), fixed)
        attention = jnp.where(attention < dust, 0, attention)
        prior, zero = Prior.of(covariance, weights, noise), jnp.zeros_like(attention)
        variance, gain = lax.stop_gradient(prior).posterior(attention)
        gap = duality_gap(attention, gain) + prior.gap_rounding(attention, gain, attention, True)
        certified = gap <= gap_tolerance(t.dtype) * variance
        good = (certified | prior.is_known()) & (t >= 0) & (t < jnp.inf)
        attention = as_optimum(attention, prior, t, zero, zero + jnp.inf)
        variance = as_variance(jnp.maximum(variance, 0), prior, attention)
        return spoil(attention, ~good), spoil(variance, ~good)

    arrays = (path.covariance, path.weights, path.noise, path.starts, path.rates, t)
    return over_batch(kernel, arrays, (*PRIOR_RANKS, 1, 2, 0), chunk_size(path.weights.shape[-1]))


def default_stages(sources: int) -> int:
    return 2 * sources + 4


def path_status(status: Array, unfinished: Array, drift: Array) -> Array:
    """Judge the homotopy's verdict."""
    inaccurate = ~(drift < (1e-3 if drift.dtype == jnp.float64 else 1e-2))
    return first_fault(status, {Status.TOO_MANY_STAGES: unfinished, Status.INACCURATE: inaccurate})


@functools.partial(jax.jit, static_argnums=0)
def _stages(max_stages: int, *arrays: Array) -> tuple[Array, ...]:
    size = arrays[0].shape[-1]

    def kernel(covariance: Array, weights: Array, noise: Array) -> tuple[Array, ...]:
        status = check_prior(covariance, weights, noise)
        prior = Prior.of(covariance, weights, noise)
        steps, unfinished, drift = _homotopy.follow(prior, status == Status.OK, max_stages + size)
        count = steps.lasting.sum(0, dtype=jnp.int32)
        status = path_status(status, unfinished | (count > max_stages), drift)

        stage, lane = jnp.arange(max_stages)[:, None], jnp.arange(count.size)
        place = jnp.where(steps.lasting, jnp.cumsum(steps.lasting, 0, jnp.int32) - 1, max_stages)
        number = jnp.broadcast_to(jnp.arange(len(place), dtype=jnp.int32)[:, None], place.shape)
        step = (
            jnp.zeros((max_stages, lane.size), jnp.int32).at[place, lane].set(number, mode="drop")
        )
        starts = jnp.where(stage < count, steps.starts[step, lane], jnp.inf)
        rates = jnp.take_along_axis(steps.rates, step[:, None], 0, mode="promise_in_bounds")
        # If no source says anything about the state, one even stage is as good as any.
        rates = jnp.where((stage < count)[:, None], rates, (stage == 0)[:, None] / size)
        failed = status != Status.OK
        monotone = ~failed & ~steps.takes_back
        starts = jnp.where(stage == 0, 0, starts)
        return (
            spoil(starts, failed),
            spoil(rates.astype(starts.dtype), failed),
            jnp.maximum(count, 1),
            monotone,
            status,
        )

    return over_batch(kernel, arrays, PRIOR_RANKS, chunk_size(size))


def path(
    covariance: ArrayLike,
    weights: ArrayLike,
    noise: ArrayLike = 1.0,
    *,
    max_stages: int | None = None,
) -> Path:
    """Find the optimal attention for all budgets at once, for any prior and any weights.

    Arguments may have leading batch axes, which broadcast. `max_stages` sets the length of the
    results. The default is twice the number of sources plus 4, and more if concrete inputs
    turn out to need it.
    """
    if max_stages is not None:
        max_stages = whole_number("max_stages", max_stages)
    arrays = arguments(covariance, {"weights": weights, "noise": noise})
    first = max_stages or default_stages(arrays[0].shape[-1])
    for factor in (1, 2, 4):
        starts, rates, count, monotone, status = _stages(factor * first, *arrays)
        raise_bad_input(Status, status)
        if (
            max_stages
            or not is_concrete(status)
            or not (np.asarray(status) == Status.TOO_MANY_STAGES).any()
        ):
            break
    return Path(starts, rates, count, monotone, status, *arrays)
