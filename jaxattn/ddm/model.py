"""The drift-diffusion model.

Evidence start + drift*t + noise*B_t accumulates until it reaches +b(t), which is choice 1,
or -b(t), which is choice 0. The response follows after a non-decision time. With a constant
boundary this is Ratcliff's (1978) diffusion model, doi:10.1037/0033-295X.85.2.59.
"""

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

from jaxattn._numerics import batching, padding
from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.boundary import BoundaryFunction
from jaxattn._numerics.checks import (
    enforce,
    is_concrete,
    is_zero,
    on_host,
    probability,
    spoil,
    whole_number,
)
from jaxattn._numerics.draws import stream
from jaxattn._numerics.functions import as_tree
from jaxattn.ddm import _parts, _responses
from jaxattn.ddm._evaluation import integrated, log_density, run
from jaxattn.ddm._forward import queries as by_condition
from jaxattn.ddm._forward import responses as tabled
from jaxattn.ddm._parameters import HIGHEST_RESOLUTION, Parameters
from jaxattn.ddm._user_boundary import as_boundary
from jaxattn.ddm._varying import queries as by_trial
from jaxattn.ddm.drifts import DriftFunction


class DDM(Parameters):
    """A drift-diffusion model with a moving boundary.

    Parameters may be arrays, which broadcast against each other and against a method's
    arguments. One solve serves any array of drifts, non-decision times and lapse rates.
    Each element of the start, the noise and a curved boundary's parameters needs its own.

    Bad concrete parameters raise `ValueError`; bad traced ones give NaN. A result that the
    solver cannot make accurate is NaN too: raise `resolution`.

    Attributes:
        drift: Mean evidence per unit of time. It may vary within a trial: `Piecewise`, `Leaky`,
            `Conflict`, or any smooth function (t, x) -> drift of time and evidence. Trials that
            have the same parameters then share a solve, where that is cheaper.
        boundary: A built-in boundary, or any JAX function or Equinox module t -> b(t). With
            `Asymmetric`, the upper and the lower boundary differ.
        noise: Standard deviation of the evidence after one unit of time. It may be given as a
            function of time, which is then kept as `noise_curve`.
        start: Evidence at time 0, in the boundary's units: 0 is unbiased.
        non_decision: Time added to every decision.
        lapse: Share of responses that are guesses, at a time uniform from 0 to `lapse_max`.
        lapse_max: The latest time of a lapse, unless they have a tail.
        resolution: Multiplies the solver's panels and quadrature points.
        drift_sd: The drift is normal over trials, with this standard deviation.
        start_range: The start is uniform over trials, on an interval of this width around `start`.
        non_decision_range: The non-decision time is uniform over trials, on an interval of this
            width around `non_decision`.
        lapse_tail: The share s of lapses that come after `lapse_max`. Their density is flat until
            then, and afterwards falls as t**(-1/s).
        start_shape: The start has a Beta(shape, shape) distribution between the boundaries.
        non_decision_sd: The non-decision time is normal, with this standard deviation.
    """

    def __init__(
        self,
        drift: ArrayLike | DriftFunction,
        boundary: BoundaryFunction,
        noise: ArrayLike | Callable[[Array], Array] = 1.0,
        start: ArrayLike = 0.0,
        non_decision: ArrayLike = 0.0,
        lapse: ArrayLike = 0.0,
        lapse_max: ArrayLike = 10.0,
        resolution: int = 1,
        *,
        drift_sd: ArrayLike | None = None,
        start_range: ArrayLike | None = None,
        non_decision_range: ArrayLike | None = None,
        lapse_tail: ArrayLike | None = None,
        start_shape: ArrayLike | None = None,
        non_decision_sd: ArrayLike | None = None,
    ) -> None:
        resolution = whole_number("resolution", resolution, HIGHEST_RESOLUTION)
        self.drift = as_tree(drift) if callable(drift) else as_parameter(drift)
        self.boundary = as_boundary(boundary)
        self.noise = as_parameter(1.0 if callable(noise) else noise)
        self.noise_curve = as_tree(noise) if callable(noise) else None
        self.start_shape = None if start_shape is None else as_parameter(start_shape)
        self.non_decision_sd = _unless_zero(non_decision_sd)
        self.start = as_parameter(start)
        self.non_decision = as_parameter(non_decision)
        self.lapse = as_parameter(lapse)
        self.lapse_max = as_parameter(lapse_max)
        self.resolution = resolution
        self.drift_sd = _unless_zero(drift_sd)
        self.start_range = _unless_zero(start_range)
        self.non_decision_range = _unless_zero(non_decision_range)
        self.lapse_tail = _unless_zero(lapse_tail)

    def responses(self, rt: ArrayLike, choice: ArrayLike) -> tuple[Array, Array]:
        """Check that times and choices suit the model, and return them as floats and integers."""
        rt = as_parameter(rt)
        self.shape(rt=rt, choice=choice)
        times = on_host(rt)
        return rt, _responses.codes(choice, exempt=~((times > 0) & (times < np.inf)))

    @property
    def _is_steady(self) -> bool:
        return not (callable(self.drift) or self.unusual)

    def _shares(self, *arrays: Array) -> bool:
        return by_condition.is_needed(self) or by_condition.is_cheaper(self, *arrays)

    def _integrate(self, function: Callable[..., Any], *settings: int, **arrays: Array) -> Array:
        self.shape(**arrays)

        def answer(model: DDM, *own: Array) -> Array:
            if self._is_steady:
                return run(integrated, model, function, settings, *own)
            return by_condition.run(tabled.integral(function, *settings), model, *own)

        result = _padded(answer, self, *arrays.values())
        choice = arrays.get("choice")
        return result if choice is None or is_concrete(choice) else spoil(result, choice < 0)

    def _varying(self, marched: Callable[..., Any], shared: tabled.Query, *arrays: Array) -> Array:
        """Answer with a solve for each trial or for each condition, whichever is cheaper.

        The first of the arrays is the response times.
        """
        march = functools.partial(by_trial.run, marched)
        if not self._shares(*arrays):
            return _padded(march, self, *arrays)
        found = _padded(functools.partial(by_condition.run, shared), self, *arrays)
        if by_condition.is_needed(self) or not is_concrete(found):
            return found
        # Marching follows one trial, however far out in a tail it is. A missing time needs nothing.
        failed = np.isnan(found) & ~np.isnan(arrays[0])
        if not failed.any():
            return found
        return jnp.where(failed, _padded(march, self, *arrays), found)

    def log_prob(self, rt: ArrayLike, choice: ArrayLike) -> Array:
        """Return the log of the joint density of response time and choice (0 or 1).

        It is -inf where no response is possible. A NaN time gives NaN, and harms no gradient
        if that element is masked with `jnp.where`.
        """
        if not self._is_steady:
            return self._varying(
                by_trial.log_density, tabled.log_density, *self.responses(rt, choice)
            )
        return _padded(functools.partial(run, log_density), self, *self.responses(rt, choice))

    def cdf(self, rt: ArrayLike, choice: ArrayLike | None = None) -> Array:
        """Return the probability of a response by rt: this choice, or either if it is None."""
        if choice is None and callable(self.drift) and not self._shares(as_parameter(rt)):
            return 1 - self.survival(rt)
        return self._integrate(
            _responses.cdf, rt=as_parameter(rt), choice=_responses.optional_codes(choice)
        )

    def survival(self, rt: ArrayLike) -> Array:
        """Return the probability of no response by rt, trials that never end included."""
        if not self._is_steady:
            self.shape(rt=rt)
            shared = tabled.integral(_responses.survival)
            return self._varying(by_trial.survival, shared, as_parameter(rt))
        return self._integrate(_responses.survival, rt=as_parameter(rt))

    def choice_probability(self, choice: ArrayLike = 1) -> Array:
        """Return the probability that a trial ends in this choice."""
        return self._integrate(
            _responses.choice_probability, choice=_responses.optional_codes(choice)
        )

    def undecided_probability(self) -> Array:
        """Return the probability that a trial never ends, which a growing boundary allows."""
        return self._integrate(_responses.undecided)

    def moment(
        self, order: int, choice: ArrayLike | None = None, *, central: bool = False
    ) -> Array:
        """Return a moment of response time, given this choice or, if None, given any."""
        order = whole_number("order", order)
        return self._integrate(
            _responses.moment, order, central, choice=_responses.optional_codes(choice)
        )

    def mean(self, choice: ArrayLike | None = None) -> Array:
        """Return the mean response time, given this choice or, if None, given any."""
        return self.moment(1, choice)

    def variance(self, choice: ArrayLike | None = None) -> Array:
        """Return the variance of response time, given this choice or, if None, given any."""
        return self.moment(2, choice, central=True)

    def quantile(self, p: ArrayLike, choice: ArrayLike | None = None) -> Array:
        """Return the time by which a share p of this choice's responses have been made.

        With no choice it inverts `cdf`, and is infinite if too many trials never end.
        """
        p = as_parameter(p)
        enforce([probability("p", on_host(p))])
        valid, codes = probability("p", p).holds, _responses.optional_codes(choice)
        result = self._integrate(_responses.quantile, p=jnp.where(valid, p, 0.5), choice=codes)
        return spoil(result, ~valid, p)

    def sample(self, key: Array, shape: int | Sequence[int] | None = None) -> tuple[Array, Array]:
        """Draw response times and choices from the solved distribution.

        `shape` is that of the result, and defaults to that of the parameters. A trial that
        never ends has time inf and choice -1. Times are differentiable in every parameter.
        """
        shape = self.sample_shape(shape)
        if not self._is_steady:
            query, *arrays = tabled.draws(key, shape)
            return by_condition.run(query, self, *arrays)
        draw = jax.tree_util.Partial(_responses.sample, stream(key))
        # NumPy compiles nothing, but a long list is better made where it is used.
        xp = np if batching.padded_length(count := math.prod(shape)) > count else jnp
        trial = xp.arange(count, dtype=np.uint32).reshape(shape)
        return _padded(lambda model, own: run(integrated, model, draw, (), own), self, trial)


def _padded(answer: Callable[..., Any], model: DDM, *arrays: Array) -> Any:
    """Return `answer(model, *arrays)`, compiled for few numbers of trials."""

    def with_padding(pad: padding.Pad) -> Any:
        by_trial, rest = _parts.split(model)
        own = eqx.combine(_parts.map_trials(pad, by_trial), rest)
        return answer(own, *(pad(each, each.ndim) for each in arrays))

    shape = np.broadcast_shapes(model.shape(), *map(np.shape, arrays))
    return padding.in_few_lengths(with_padding, shape)


def _unless_zero(size: ArrayLike | None) -> Array | None:
    """Drop an option that is known to be 0, so that a model without it pays nothing for it."""
    array = None if size is None else as_parameter(size)
    return None if array is None or (is_zero(array) and not array.ndim) else array
