"""Kernels and hazards from absorbing sets, rate matrices and diffusions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import cast, common_dtype
from jaxattn._numerics.checks import (
    Requirement,
    enforce,
    finite,
    guard,
    is_concrete,
    not_negative,
    on_host,
    positive,
)
from jaxattn._numerics.linear import matmul
from jaxattn.deadline import _arguments

Coefficient = ArrayLike | Callable[[Array], ArrayLike]
_TERMS, _FEWEST_SQUARINGS, _MOST_SQUARINGS = 14, 6, 48


def _mask(event_states: Sequence[int], states: int) -> np.ndarray:
    given = np.atleast_1d(sorted(event_states) if isinstance(event_states, set) else event_states)
    if given.dtype == bool and given.shape == (states,):
        return given
    if given.ndim > 1 or given.dtype == bool or not np.isin(given, np.arange(states)).all():
        raise ValueError(
            f"event_states must be state numbers from 0 to {states - 1}, but is {event_states!r}"
        )
    return np.isin(np.arange(states), given)


def _given_survival(moves: Array, event: Array, ended: Array) -> tuple[Array, Array]:
    """Turn the chances of each move and of the event into a conditional kernel and a hazard."""
    survival = moves.sum(1)
    doomed = ended | (survival == 0)
    kernel = moves / jnp.where(doomed, 1, survival)[:, None]
    return (
        jnp.where(doomed[:, None], jnp.eye(len(moves), dtype=moves.dtype), kernel),
        jnp.where(doomed, 1, event / jnp.where(doomed, 1, event + survival)),
    )


def absorbed(kernel_1: ArrayLike, event_states: Sequence[int]) -> tuple[Array, Array]:
    """Return the kernel given survival, and the hazard."""
    kernel = _arguments.square("kernel_1", kernel_1)
    valid = _arguments.enforced(_arguments.stochastic("kernel_1", on_host(kernel)))
    return _absorbed(kernel, _mask(event_states, len(kernel)), valid)


@jax.jit
def _absorbed(kernel: Array, ended: Array, valid: Array) -> tuple[Array, Array]:
    def split(kernel: Array) -> tuple[Array, Array]:
        entering = jnp.where(ended, kernel, 0)
        return _given_survival(kernel - entering, entering.sum(1), ended)

    return guard(split, ~valid, kernel)


def _exponential(jumps: Array) -> Array:
    """Return the kernel for one unit of time, given the rates off the diagonal.

    Uniformisation and squaring subtract nothing, so small probabilities keep their digits and
    impossible moves stay exactly impossible.
    """
    leaving, identity = jumps.sum(1), jnp.eye(len(jumps), dtype=jumps.dtype)
    fastest = lax.stop_gradient(leaving.max())
    squarings = jnp.maximum(jnp.ceil(jnp.log2(2 * fastest)), _FEWEST_SQUARINGS)
    small = (jumps + identity * (fastest - leaving)) / 2**squarings

    def normalised(matrix: Array) -> Array:
        return matrix / matrix.sum(1, keepdims=True)

    def horner(k: Array, series: Array) -> Array:
        return identity + matmul(small, series) / (_TERMS - k).astype(small.dtype)

    def squared(k: Array, kernel: Array) -> Array:
        return lax.cond(k < squarings, lambda a: normalised(matmul(a, a)), lambda a: a, kernel)

    kernel = normalised(lax.fori_loop(0, _TERMS, horner, identity))
    return lax.fori_loop(0, _MOST_SQUARINGS, squared, kernel)


@jax.jit
def _sampled(
    jumps_0: Array, jumps_1: Array, hazard_rate: Array, step: Array, ended: Array, valid: Array
) -> tuple[Array, Array, Array]:
    arrays = (jumps_0, jumps_1, hazard_rate, step)
    jumps_0, jumps_1, hazard_rate, step = cast(arrays, common_dtype(arrays))
    diagonal = jnp.eye(len(jumps_0), dtype=bool)
    jumps_0, jumps_1 = jnp.where(diagonal, 0, jumps_0), jnp.where(diagonal, 0, jumps_1)
    fastest = jnp.maximum(jumps_0.sum(1), jumps_1.sum(1) + hazard_rate).max()
    failed = ~(valid & (2 * step * fastest <= 2.0**_MOST_SQUARINGS))

    def over_a_step(jumps_0: Array, jumps_1: Array, hazard_rate: Array, step: Array) -> tuple:
        entering = jnp.where(ended, jumps_1, 0)
        # The event is one more state, which is never left.
        with_event = jnp.column_stack([jumps_1 - entering, hazard_rate + entering.sum(1)])
        moves = _exponential(step * jnp.pad(with_event, ((0, 1), (0, 0))))
        kernel_1, hazard = _given_survival(moves[:-1, :-1], moves[:-1, -1], ended)
        return _exponential(step * jumps_0), kernel_1, hazard

    return guard(over_a_step, failed, jumps_0, jumps_1, hazard_rate, step)


def _generator(name: str, rates: Array) -> list[Requirement]:
    jumps = rates * ~np.eye(len(rates), dtype=bool)
    sums = rates.sum(1)
    balanced = (abs(sums) <= _arguments.ROW_TOLERANCE * jumps.sum(1)) | (rates.diagonal() == 0)
    return [
        not_negative(f"{name}, off its diagonal,", jumps),
        _arguments.row_sums(name, sums, balanced, "0, unless its diagonal entry is 0"),
    ]


def from_rates(
    rates_0: Any, rates_1: Any, hazard_rate: Any, step: Any, event_states: Sequence[int]
) -> tuple[Array, Array, Array]:
    """Return both kernels and the hazard over one step."""
    rates_0 = _arguments.square("rates_0", rates_0)
    rates_1 = _arguments.square("rates_1", rates_1, rates_0)
    hazard_rate = _arguments.per_state("hazard_rate", hazard_rate, len(rates_0))
    step = _arguments.scalar("step", step)
    enforce([finite("rates_0", on_host(rates_0)), finite("rates_1", on_host(rates_1))])
    valid = _arguments.enforced(
        [
            *_generator("rates_0", on_host(rates_0)),
            *_generator("rates_1", on_host(rates_1)),
            not_negative("hazard_rate", on_host(hazard_rate)),
            positive("step", on_host(step)),
        ]
    )
    ended = _mask(event_states, len(rates_0))
    return _refusing_overflow(_sampled(rates_0, rates_1, hazard_rate, step, ended, valid))


def _refusing_overflow(chains: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    if is_concrete(chains) and any(np.isnan(part).any() for part in chains):
        raise ValueError("step is too long for these rates: it holds over 1e14 jumps")
    return chains


def _bernoulli(z: Array) -> Array:
    """Return z/(exp(z) - 1)."""
    near_zero = abs(z) < 0.03
    size = jnp.where(near_zero, 1, abs(z))
    far = size * jnp.exp(-jnp.maximum(z, 0)) / -jnp.expm1(-size)
    return jnp.where(near_zero, 1 - z / 2 + z**2 / 12 - z**4 / 720, far)


def _jumps(drift: Array, volatility: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """Return the rates of jumps down and up, over gaps that are 0 at a reflecting end.

    Exponential fitting (Scharfetter and Gummel) keeps them positive however strong the drift.
    """
    spread = volatility**2 / 2

    def rate(gap: Array, toward: Array) -> Array:
        length = jnp.where(gap > 0, gap, 1)
        flux = 2 * spread / (length * (below + above)) * _bernoulli(-toward * length / spread)
        return jnp.where(gap > 0, flux, 0)

    return rate(below, -drift), rate(above, drift)


@jax.jit
def _diffusion_rates(*arrays: Array) -> tuple[Array, Array, Array, Array]:
    drift_0, drift_1, volatility, threshold, levels = cast(arrays, common_dtype(arrays))
    gaps = jnp.diff(levels)
    below, above = jnp.pad(gaps, (1, 0)), jnp.pad(gaps, (0, 1))
    # A level within rounding of the threshold is on it.
    ended = levels >= threshold - 1e-4 * gaps.min()
    last = ~ended & jnp.append(ended[1:], True)
    down_0, up_0 = _jumps(drift_0, volatility, below, above)
    down_1, up_1 = _jumps(drift_1, volatility, below, jnp.where(last, threshold - levels, above))
    return (
        jnp.diag(down_0[1:], -1) + jnp.diag(up_0[:-1], 1),
        jnp.diag(down_1[1:], -1) + jnp.diag(jnp.where(last, 0, up_1)[:-1], 1),
        jnp.where(last, up_1, 0),
        ended,
    )


def from_diffusion(
    drift_0: Any, drift_1: Any, volatility: Any, threshold: Any, levels: Any, step: Any, side: str
) -> tuple[Array, Array, Array]:
    """Return both kernels and the hazard of a birth-and-death chain on the levels."""
    if side not in ("above", "below"):
        raise ValueError(f'event_side must be "above" or "below", but is {side!r}')
    levels = _arguments.numbers("levels", levels)
    if levels.ndim != 1 or levels.size < 2:
        raise ValueError(f"levels must be a list of 2 or more, but has shape {levels.shape}")
    drift_0, drift_1, volatility = (
        _arguments.per_state(name, value(levels) if callable(value) else value, levels.size)
        for name, value in (("drift_0", drift_0), ("drift_1", drift_1), ("volatility", volatility))
    )
    threshold, step = _arguments.scalar("threshold", threshold), _arguments.scalar("step", step)
    sign, order = (1, slice(None)) if side == "above" else (-1, slice(None, None, -1))
    grid, limit = on_host((levels, threshold))
    enforce([finite("levels", grid)])
    rises, clear = grid[1:] - grid[:-1], sign * (limit - grid[order][0]) > 0
    valid = _arguments.enforced(
        [
            positive("the rise from each of the levels to the next", rises),
            finite("drift_0", on_host(drift_0)),
            finite("drift_1", on_host(drift_1)),
            positive("volatility", on_host(volatility)),
            finite("threshold", limit),
            Requirement("threshold", limit, clear, f"{side} at least one of the levels"),
            positive("step", on_host(step)),
        ]
    )

    # A threshold below is one above, in a mirror.
    def mirrored(values: Array) -> Array:
        return values[order] if values.ndim else values

    *rates, ended = guard(
        _diffusion_rates,
        ~jnp.asarray(valid),
        sign * mirrored(drift_0),
        sign * mirrored(drift_1),
        mirrored(volatility),
        sign * threshold,
        sign * mirrored(levels),
    )
    kernel_0, kernel_1, hazard = _refusing_overflow(_sampled(*rates, step, ended, valid))
    return kernel_0[order, order], kernel_1[order, order], hazard[order]
