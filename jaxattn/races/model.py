"""Races: each option has an accumulator, and the first to reach its threshold is chosen.

The accumulators are independent. So the density of a choice is that of its own accumulator's
time, multiplied by the chance that each of the others is still running.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxattn._numerics import padding, windows
from jaxattn._numerics.arrays import as_parameter, broadcast_shape, cast, common_dtype, is_floating
from jaxattn._numerics.boundary import Boundary, BoundaryFunction
from jaxattn._numerics.checks import (
    Requirement,
    all_hold,
    enforce,
    finite,
    is_concrete,
    is_zero,
    not_negative,
    on_host,
    positive,
    spoil,
    whole_number,
    whole_up_to,
)
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.functions import as_tree, refreshed
from jaxattn._numerics.lapses import LapseTimes, Overlay
from jaxattn.races import _ballistic, _curved, _diffusing
from jaxattn.races._interval import Term

# From times, and whether each accumulator wins, to its term.
Terms = Callable[[Array, Array], Term]

_HIGHEST_RESOLUTION = 4
_QUADRATURE = 4  # the resolution of a chance, which is checked against half of that


def _tolerance(value: Array) -> Array:
    return (1e-4 if value.dtype == jnp.float64 else 1e-3) * (1 + jnp.abs(value))


def _agreed(rough: Array, fine: Array) -> Array:
    """Return the finer value, or NaN where the two differ."""
    return spoil(fine, ~((rough == fine) | (jnp.abs(rough - fine) <= _tolerance(fine))))


class Race(eqx.Module):
    """The base class of `LBA` and `Diffusion`, with their densities, probabilities and draws.

    Every parameter broadcasts against `drift`, whose last axis is the options. So a vector gives
    each option a value, and a column gives each trial one. A method's arguments broadcast against
    the other axes. Bad concrete parameters raise `ValueError`, and bad traced ones give NaN.
    """

    drift: Array
    threshold: Any
    start_range: Any
    offered: Array

    def __check_init__(self) -> None:
        if not self.drift.ndim or not self.drift.shape[-1]:
            raise ValueError(
                f"drift must end in an axis of options, but has shape {self.drift.shape}"
            )
        if self._full_shape[-1] != self.options:
            raise ValueError(f"drift has one option, but a parameter has {self._full_shape[-1]}")
        own = on_host(self)
        has_any = own.offered.any(-1) if own.offered.ndim else own.offered
        wording = "true for some option on every trial"
        enforce([*own._requirements(), Requirement("offered", has_any, has_any, wording)])

    def _arrays(self) -> dict[str, Any]:
        """Return the parameters that broadcast."""
        return {name: v for name, v in vars(self).items() if isinstance(v, jax.Array | np.ndarray)}

    def _requirements(self) -> list[Requirement]:
        drift = finite("drift", self.drift)
        found = [drift._replace(holds=drift.holds | ~self.offered)]
        if self.start_range is not None:
            found.append(not_negative("start_range", self.start_range))
        return found + ([] if callable(self.threshold) else [positive("threshold", self.threshold)])

    @property
    def options(self) -> int:
        """The number of options."""
        return self.drift.shape[-1]

    @property
    def _full_shape(self) -> tuple[int, ...]:
        return broadcast_shape({name: each.shape for name, each in self._arrays().items()})

    def shape(self, **arguments: ArrayLike) -> tuple[int, ...]:
        """Return the shape that the trials and these arguments broadcast to."""
        shapes = {name: np.shape(each) for name, each in arguments.items()}
        return broadcast_shape({"the trials": self._full_shape[:-1], **shapes})

    def _replaced(self, arrays: dict[str, Array]) -> Self:
        return eqx.tree_at(lambda race: [vars(race)[n] for n in arrays], self, [*arrays.values()])

    def _made_safe(self, *arguments: Array) -> tuple[Self, Array]:
        """Return it in one dtype and with every value valid, and say which trials were not."""
        race = cast(self, common_dtype((self, arguments)))
        arrays = race._arrays()
        requirements = race._requirements()
        for name, _, holds, _ in requirements:
            if name in arrays:
                holds = holds & race.offered if name == "drift" else holds
                arrays[name] = jnp.where(holds, arrays[name], 1)
        valid = jnp.broadcast_to(all_hold(requirements), race._full_shape).all(-1)
        return race._replaced(arrays), ~valid

    def _options_first(self, rank: int) -> Self:
        """Move the options to a first axis, before `rank` others, so that loops run over trials."""

        def moved(array: Array) -> Array:
            padded = array.reshape((1,) * (rank + 1 - array.ndim) + array.shape)
            return jnp.moveaxis(padded, -1, 0) if array.ndim else array

        return self._replaced({name: moved(each) for name, each in self._arrays().items()})

    @abc.abstractmethod
    def _terms(self, resolution: int) -> Terms: ...

    @abc.abstractmethod
    def _times(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw each accumulator's time."""

    @property
    def _width(self) -> Array:
        return jnp.zeros((), self.drift.dtype) if self.start_range is None else self.start_range

    def _distances(self, key: Array, shape: tuple[int, ...], threshold: Array) -> Array:
        return threshold + self._width * jax.random.uniform(key, shape, self.drift.dtype)

    def unchecked_log_prob(self, t: Array, choice: Array, resolution: int = 1) -> Array:
        """Return the log density at positive times, or for a choice of -1 the log survival."""
        rank = len(self.shape(t=t, choice=choice))
        race = self._options_first(rank)
        wins = np.arange(self.options).reshape(-1, *[1] * rank) == choice
        exponents, factors = race._terms(resolution)(t, wins)
        exponents = jnp.where(race.offered, exponents, jnp.where(wins, -jnp.inf, 0))
        factors = jnp.where(race.offered, factors, 1) / jnp.where(wins, t, 1)
        return (exponents + jnp.log(factors)).sum(0)

    def _accurate_log_prob(self, t: Array, choice: Array) -> Array:
        return self.unchecked_log_prob(t, choice)

    def _marked(self, value: Array, failed: Array, *causes: Array) -> Array:
        own = [jnp.nan_to_num(each) for each in self._arrays().values() if is_floating(each)]
        sums = [each.sum(-1) if each.ndim else each for each in own]
        return spoil(value, jnp.broadcast_to(failed, value.shape), (sums, causes))

    @eqx.filter_jit
    def _log_prob(self, t: Array, choice: Array | None) -> Array:
        race, failed = self._made_safe(t)
        is_running = (t > 0) & (t < jnp.inf)
        # A later time would overflow, and by this one all that will ever end has ended.
        longest = 1e12 if race.drift.dtype == jnp.float64 else 1e8
        safe = jnp.clip(
            jnp.where(jnp.isnan(t), 1, t).astype(race.drift.dtype), 1 / longest, longest
        )
        if choice is None:
            value = jnp.where(t > 0, race._accurate_log_prob(safe, jnp.array(-1)), 0)
        else:
            value = jnp.where(is_running, race._accurate_log_prob(safe, choice), -jnp.inf)
            failed |= is_running & ~whole_up_to("choice", choice, self.options - 1).holds
        return self._marked(value, failed | jnp.isnan(t), t)

    def _padded_log_prob(self, t: Array, choice: Array | None) -> Array:
        def answer(pad: padding.Pad) -> Array:
            own = {name: pad(each, max(each.ndim - 1, 0)) for name, each in self._arrays().items()}
            given = jax.tree.map(lambda each: pad(each, each.ndim), (t, choice))
            return self._replaced(own)._log_prob(*given)

        return padding.in_few_lengths(
            answer, self.shape(rt=t, choice=0 if choice is None else choice)
        )

    def _choices(self, choice: ArrayLike, exempt: Any = False) -> Array:
        codes: Any = np.asarray(choice, float) if is_concrete(choice) else choice
        required = whole_up_to("choice", codes, self.options - 1)
        enforce([required._replace(holds=required.holds | exempt)])
        return jnp.asarray(codes)

    def log_prob(self, rt: ArrayLike, choice: ArrayLike) -> Array:
        """Return the log of the joint density of decision time and choice, which counts from 0.

        It is -inf where no such decision is possible. A NaN time gives NaN, and harms no gradient
        if that element is masked with `jnp.where`.
        """
        rt = as_parameter(rt)
        self.shape(rt=rt, choice=choice)
        times = on_host(rt)
        return self._padded_log_prob(rt, self._choices(choice, ~((times > 0) & (times < np.inf))))

    def survival(self, rt: ArrayLike) -> Array:
        """Return the probability of no decision by rt, trials that never end included."""
        self.shape(rt=rt)
        return jnp.exp(self._padded_log_prob(as_parameter(rt), None))

    @eqx.filter_jit
    def _chance(self, t: Array, choice: Array) -> Array:
        race, failed = self._made_safe(t)
        shape = self.shape(rt=t, choice=choice)
        dtype = race.drift.dtype
        closes = jnp.broadcast_to(jnp.where(t > 0, t, 0).astype(dtype), shape).reshape(1, -1)
        none = jnp.zeros((), dtype)
        overlay = Overlay(none, none, LapseTimes(none + 1, None), None)

        def found(resolution: int) -> Array:
            def log_density(race: Race, t: Array) -> Estimate:
                value = race.unchecked_log_prob(t.reshape(-1, *shape), choice, resolution)
                return Estimate(value.reshape(1, *t.shape), none)

            density = Partial(log_density, race)
            return windows.chances(density, overlay, 0 * (closes > 0), closes, resolution).value

        value = _agreed(found(_QUADRATURE // 2), found(_QUADRATURE)).reshape(shape)
        failed |= jnp.isnan(t) | ~whole_up_to("choice", choice, self.options - 1).holds
        return self._marked(value, failed, t)

    def cdf(self, rt: ArrayLike, choice: ArrayLike | None = None) -> Array:
        """Return the probability of a decision by rt: this choice, or any if it is None."""
        self.shape(rt=rt)
        if choice is None:
            return -jnp.expm1(self._padded_log_prob(as_parameter(rt), None))
        return self._chance(as_parameter(rt), self._choices(choice))

    def choice_probability(self, choice: ArrayLike) -> Array:
        """Return the probability that a trial ends in this choice."""
        return self.cdf(math.inf, choice)

    @eqx.filter_jit
    def _sample(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        race, failed = self._made_safe()
        times = jnp.where(race.offered, race._times(key, (*shape, self.options)), jnp.inf)
        first = times.min(-1)
        choice = jnp.where((first < jnp.inf) & ~failed, times.argmin(-1), -1)
        return self._marked(first, failed), choice

    def sample(self, key: Array, shape: int | Sequence[int] | None = None) -> tuple[Array, Array]:
        """Draw decision times and choices. A trial that never ends has time inf and choice -1.

        `shape` is that of the result, and defaults to that of the trials.
        """
        own = self.shape()
        sizes = own if shape is None else np.ravel(shape).tolist()
        wanted = tuple(whole_number("shape", size, least=0) for size in sizes)
        if broadcast_shape({"the trials": own, "shape": wanted}) != wanted:
            raise ValueError(f"shape must end in that of the trials, {own}, but is {wanted}")
        return self._sample(key, wanted)


def _flags(offered: ArrayLike) -> Array:
    with jax.ensure_compile_time_eval():
        return jnp.asarray(offered, bool)


class LBA(Race):
    """The linear ballistic accumulator of Brown and Heathcote (2008).

    On each trial an accumulator starts uniformly between 0 and `start_range`, and rises in a
    straight line until it reaches `start_range + threshold`.

    Attributes:
        drift: The mean of each option's slope, which is normal, and truncated to be positive.
        threshold: The height of the threshold above the highest start.
        start_range: The width of the starts, which may be 0.
        drift_sd: The standard deviation of the slope, before it is truncated.
        offered: False for an option that is not in the race. Its drift is then ignored.
    """

    drift_sd: Array

    def __init__(
        self,
        drift: ArrayLike,
        threshold: ArrayLike,
        start_range: ArrayLike,
        drift_sd: ArrayLike = 1.0,
        *,
        offered: ArrayLike = True,
    ) -> None:
        if callable(threshold):
            raise ValueError("the LBA's threshold must be a number; races.Diffusion's may collapse")
        self.drift = as_parameter(drift)
        self.threshold = as_parameter(threshold)
        self.start_range = as_parameter(start_range)
        self.drift_sd = as_parameter(drift_sd)
        self.offered = _flags(offered)

    def _requirements(self) -> list[Requirement]:
        return [*super()._requirements(), positive("drift_sd", self.drift_sd)]

    def _terms(self, resolution: int) -> Terms:
        own = self.drift, self.threshold, self.start_range, self.drift_sd
        return lambda t, wins: _ballistic.term(t, wins, *own)

    def _times(self, key: Array, shape: tuple[int, ...]) -> Array:
        first, second = jax.random.split(key)
        distances = self._distances(first, shape, self.threshold)
        return _ballistic.sample(second, distances, self.drift, self.drift_sd)


class Diffusion(Race):
    """The racing diffusion model of Tillman, Van Zandt and Logan (2020).

    An accumulator starts uniformly between 0 and `start_range`, and diffuses with unit noise until
    it reaches `start_range + threshold`. If every drift is negative, some trials never end.

    Attributes:
        drift: Each option's mean evidence per unit of time.
        threshold: The height of the threshold above the highest start. It collapses if it is a
            smooth function of time, such as `ddm.Exponential(1.5, 0.5)`. The function and
            `start_range` are then the same for all options and trials, and a result that cannot be
            made accurate is NaN. A `ddm.Linear` has a closed form, and goes on falling past 0.
        start_range: The width of the starts. A concrete 0 is stored as None, which saves work.
        offered: False for an option that is not in the race. Its drift is then ignored.
        resolution: From 1 to 4. It multiplies the grid's nodes for a curved threshold.
    """

    resolution: int = eqx.field(static=True)

    def __init__(
        self,
        drift: ArrayLike,
        threshold: ArrayLike | BoundaryFunction,
        start_range: ArrayLike,
        *,
        offered: ArrayLike = True,
        resolution: int = 1,
    ) -> None:
        self.drift = as_parameter(drift)
        width = as_parameter(start_range)
        self.start_range = None if is_zero(width) and not width.ndim else width
        self.offered = _flags(offered)
        self.resolution = whole_number("resolution", resolution, _HIGHEST_RESOLUTION)
        if not callable(threshold):
            self.threshold = as_parameter(threshold)
            return
        self.threshold = refreshed(as_tree(threshold))
        if self._width.ndim or jnp.ndim(threshold(jnp.zeros(()))):
            raise ValueError(
                "with a threshold that is a function, it and start_range must each give one "
                "number: use jax.vmap for several"
            )

    def _requirements(self) -> list[Requirement]:
        if not callable(self.threshold):
            return super()._requirements()
        return [*super()._requirements(), positive("threshold(0)", self.threshold(jnp.zeros(())))]

    def _line(self) -> tuple[Array, Array] | None:
        """Return the drift and the level threshold that have the same times, if there are any."""
        if not callable(self.threshold):
            return self.drift, self.threshold
        if not (isinstance(self.threshold, Boundary) and self.threshold.is_straight):
            return None
        height, slope = self.threshold.with_slope(jnp.zeros((), self.drift.dtype))
        return self.drift - slope, height

    def _terms(self, resolution: int) -> Terms:
        if line := self._line():
            return lambda t, wins: _diffusing.term(t, wins, *line, self.start_range)
        return _curved.Passage.of(self.threshold, self.drift, self._width, resolution).term

    def _accurate_log_prob(self, t: Array, choice: Array) -> Array:
        if self._line():
            return self.unchecked_log_prob(t, choice)
        return _agreed(*(self.unchecked_log_prob(t, choice, n * self.resolution) for n in (2, 3)))

    def _times(self, key: Array, shape: tuple[int, ...]) -> Array:
        if line := self._line():
            first, second = jax.random.split(key)
            return _diffusing.sample(second, self._distances(first, shape, line[1]), line[0])
        solved = _curved.Passage.of(self.threshold, self.drift, self._width, 2 * self.resolution)
        return solved.sample(key, shape)
