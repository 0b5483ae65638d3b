"""The exact optimal attention n(t) for every budget t."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics import eager
from jaxattn._numerics.arrays import as_parameter, longest
from jaxattn._numerics.batch_last import chunk_size, over_batch
from jaxattn._numerics.checks import (
    enforce,
    is_concrete,
    not_negative,
    on_host,
    shield,
    spoil,
    whole_number,
)
from jaxattn._numerics.status import Solved, first_fault, raise_bad_input
from jaxattn._numerics.threads import on_every_core
from jaxattn.attention import _homotopy
from jaxattn.attention._face import differentiable
from jaxattn.attention._prior import (
    PRIOR_RANKS,
    Prior,
    arguments,
    check_prior,
    duality_gap,
    gap_tolerance,
)
from jaxattn.attention.solver import polish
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
        status: Values of `Status`. Unless it is OK, the numbers are NaN. But if a trace ran out
            of the default room for stages, `at` and `variance` still answer.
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
    _has_limit: bool = eqx.field(static=True, kw_only=True, default=True)  # max_stages was given

    def at(self, t: ArrayLike) -> Array:
        """Return n(t), the best split of a budget t. t broadcasts against the batch axes.

        Its variance is within 1e-8 of the least possible, in ratio, or within 1e-4 in float32.
        Where rounding makes that impossible to confirm, it is NaN.
        """
        return _at(self, check_times(t).astype(self.starts.dtype))[0]

    def variance(self, t: ArrayLike) -> Array:
        """Return the least posterior variance that a budget t can buy."""
        return _at(self, check_times(t).astype(self.starts.dtype))[1]

    @property
    def sources(self) -> Array:
        """Which sources' attention changes in each stage."""
        return jnp.abs(self.rates) > 0


def _at(path: Path, t: Array) -> tuple[Array, Array]:
    """Return the attention, and the variance that it leaves."""
    # The search is slow to compile and seldom needed, which concrete values can show.
    if is_concrete((path, t)):
        attention, variance = _evaluate(False, path, t)
        if not np.isnan(variance).any():
            return attention, variance
    return _evaluate(True, path, t)


@eager.jit()
def _evaluate(may_search: bool, path: Path, t: Array) -> tuple[Array, Array]:
    """Read the stages. Where they are blurred or missing, search for this one budget's optimum."""

    def kernel(
        covariance: Array, weights: Array, noise: Array, t: Array, *stages: Array
    ) -> tuple[Array, Array]:
        starts, rates, status = stages
        prior, budget = lax.stop_gradient((Prior.of(covariance, weights, noise), t))
        attention = accumulate(starts, rates, budget)
        # What a source that has left keeps is rounding error in what it gained and lost.
        dust = jnp.finfo(t.dtype).eps ** 0.75 * accumulate(starts, jnp.abs(rates), budget)
        attention = jnp.where(attention < dust, 0, attention)
        variance, gain = prior.posterior(attention)
        gap = duality_gap(attention, gain) + prior.gap_rounding(attention, gain, attention, True)
        certified = (gap <= gap_tolerance(t.dtype) * variance) | prior.is_known()
        certified &= status == Status.OK
        unlisted = (status == Status.TOO_MANY_STAGES) & (not path._has_limit)
        valid = (t >= 0) & (t < jnp.inf) & ((status == Status.OK) | unlisted)
        found, blurred = (attention, variance, certified), valid & ~certified

        def afresh() -> tuple[Array, Array, Array]:
            searched = polish(prior, budget, attention, blurred)
            return jax.tree.map(functools.partial(jnp.where, blurred), searched, found)

        if may_search:
            found = lax.cond(longest(blurred), afresh, lambda: found)
        optimum, variance, solved = found
        zero = jnp.zeros_like(attention)
        problem = (covariance, weights, noise, t, zero, zero + jnp.inf)
        return differentiable(optimum, variance, ~(valid & solved), *problem)

    stages = lax.stop_gradient((path.starts, path.rates, path.status))
    arrays = (path.covariance, path.weights, path.noise, t, *stages)
    ranks = (*PRIOR_RANKS, 0, 1, 2, 0)
    return over_batch(kernel, arrays, ranks, chunk_size(path.weights.shape[-1]))


def path_status(status: Array, unfinished: Array, drift: Array) -> Array:
    """Mark a path that ran out of steps, or that rounding took too far from its prior."""
    inaccurate = ~(drift < (1e-6 if drift.dtype == jnp.float64 else 1e-3))
    return first_fault(status, {Status.TOO_MANY_STAGES: unfinished, Status.INACCURATE: inaccurate})


@eager.jit()
def _stages(max_stages: int, *arrays: Array) -> tuple[Array, ...]:
    size = arrays[0].shape[-1]

    def kernel(covariance: Array, weights: Array, noise: Array) -> tuple[Array, ...]:
        given = (covariance, weights, noise)
        status = check_prior(*given)
        prior = Prior.of(*shield(given, status != Status.OK))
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
            spoil(starts, failed, given),
            spoil(rates.astype(starts.dtype), failed, given),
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
    results. The default is at least twice the number of sources plus 4, and more if concrete
    inputs turn out to need it.
    """
    if max_stages is not None:
        max_stages = whole_number("max_stages", max_stages)
    arrays = arguments(covariance, {"weights": weights, "noise": noise})
    size = arrays[0].shape[-1]
    first = max_stages or max(2 * size + 4, min(3 * size + 4, 24))
    for factor in (1, 2, 4):
        compiled = functools.partial(_stages, factor * first)
        found = on_every_core(compiled, arrays, PRIOR_RANKS, chunk_size(size))
        starts, rates, count, monotone, status = found
        raise_bad_input(Status, status)
        if (
            max_stages
            or not is_concrete(status)
            or not (np.asarray(status) == Status.TOO_MANY_STAGES).any()
        ):
            break
    return Path(starts, rates, count, monotone, status, *arrays, _has_limit=max_stages is not None)
