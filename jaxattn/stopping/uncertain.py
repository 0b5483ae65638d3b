"""The uncertain-difference problem of Fudenberg, Strack and Strzalecki.

Two options have independent normal values, each seen through its own signal
value*t + noise*B_t, and time costs `cost` a unit. With v the posterior variance of each value
and a = (4*cost*noise^2)^(1/3), it is best to stop when the posterior means differ by

    k*(t) = a*y(2v/a^2),

for one curve y. If the prior means are equal, the signals then differ by b* = noise^2*k*/v.
"""

import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import as_parameter, cast, common_dtype
from jaxattn._numerics.boundary import Bend, GentleBoundary
from jaxattn._numerics.checks import (
    Requirement,
    all_hold,
    enforce,
    finite,
    guard,
    not_negative,
    on_host,
    positive,
    shield,
    spoil,
)
from jaxattn.stopping import _canonical
from jaxattn.stopping._premium import gain_of_learning, waiting_loss

# y(u)/u is largest here, so b* rises until u has fallen to this.
PEAK_U = 4.886009


class OptimalShape(GentleBoundary):
    """b(t) = scale*F(cube/q^3)/q, where q = 1 + pace*cube*t and F(u^3) = 2y(u)/u^2.

    This is b* in a form that stays smooth as `cube` goes to 0, where it is constant.
    """

    scale: Array
    pace: Array
    cube: Array

    def __call__(self, t: Array) -> Array:
        fall = 1 / (1 + self.pace * self.cube * t)
        return self.scale * fall * jnp.exp(_canonical.log_ratio(self.cube * fall**3))

    def scaled(self, factor: Array) -> Self:
        return type(self)(factor * self.scale, self.pace, self.cube)

    def bend(self, t: Array, height: Array, slope: Array) -> Bend:
        q, m = 1 + self.pace * self.cube * t, self.scale**2 * self.pace
        lag, *terms = _canonical.bend_terms(self.cube * (1 / q) ** 3)
        clock = t * (1 + q * (1 + q)) / (3 * self.scale**2) + (2 * jnp.log(q) + lag) / (3 * m)
        return Bend(clock, *(term * m**power for power, term in enumerate(terms, 1)))


class UncertainDifference(GentleBoundary):
    """The optimal rule for two options of unknown value. Called on t, it gives b*(t).

    It is a boundary for `ddm.DDM`, whose drift is then the difference in value and whose noise
    is `noise * sqrt(2)`. Parameters may be arrays, which broadcast.

    Attributes:
        cost: The cost of a unit of time, in units of value.
        prior_sd: The prior standard deviation of each option's value.
        noise: The volatility of each option's signal.
    """

    cost: Array = eqx.field(converter=as_parameter)
    prior_sd: Array = eqx.field(converter=as_parameter)
    noise: Array = eqx.field(converter=as_parameter, default=1.0)

    def requirements(self) -> list[Requirement]:
        with np.errstate(all="ignore"):
            u = self._first_u
        largest = _canonical.largest_u(common_dtype(self))
        wording = f"at most {(largest / 2) ** 0.5:.0e} times (4*cost*noise^2)^(1/3)"
        return [
            *(positive(name, getattr(self, name)) for name in ("cost", "prior_sd", "noise")),
            Requirement("prior_sd", self.prior_sd, u <= largest, wording),
        ]

    @property
    def _unit(self) -> Array:
        return (4 * self.cost) ** (1 / 3) * self.noise ** (2 / 3)

    @property
    def _first_u(self) -> Array:
        return 2 * (self.prior_sd / self._unit) ** 2

    @property
    def prior_time(self) -> Array:
        """How long the signals take to say as much as the prior."""
        return (self.noise / self.prior_sd) ** 2

    def _u(self, t: Array) -> Array:
        return self._first_u / (1 + t / self.prior_time)

    def _ratio(self, t: Array) -> Array:
        return jnp.exp(_canonical.log_ratio(self._u(t) ** 3))

    def _answer(self, quantity: Callable[..., Array], t: ArrayLike, *rest: ArrayLike) -> Array:
        arguments = [as_parameter(value) for value in (t, *rest)]
        times, *differences = on_host(arguments)
        enforce([not_negative("t", times), *(finite("difference", d) for d in differences)])
        return _evaluate(quantity, self, *arguments)

    def __call__(self, t: ArrayLike) -> Array:
        """Return b*(t), the boundary on the difference of the two signals."""
        return self._answer(_signal, t)

    def belief(self, t: ArrayLike) -> Array:
        """Return k*(t), the boundary on the difference of the posterior means."""
        return self._answer(_belief, t)

    def value(self, difference: ArrayLike = 0.0, t: ArrayLike = 0.0) -> Array:
        """Return the expected payoff from t on, above the average of the two posterior means.

        `difference` is that of the posterior means. Time before t is not charged.
        """
        return self._answer(_value, t, difference)

    def regret(self, difference: ArrayLike = 0.0, t: ArrayLike = 0.0) -> Array:
        """Return Chernoff's loss: the value forgone by wrong choices, plus the cost of time."""
        return self._answer(_regret, t, difference)

    def variance(self, t: ArrayLike) -> Array:
        """Return the posterior variance of the difference in value."""
        return _evaluate(_variance, self, as_parameter(t))

    def start(self, difference: ArrayLike) -> Array:
        """Return the DDM's start for this difference of prior means."""
        return self._answer(_start, 0.0, difference)

    def hyperbolic(self) -> tuple[Array, Array]:
        """Return g and h of the hyperbola 1/(g + h*t), to which b* tends from below."""
        return guard(_hyperbola, ~all_hold(self.requirements()), self)

    @property
    def peak_time(self) -> Array:
        """The time at which b* is highest."""
        return self._answer(_peak_time, 0.0)

    @property
    def monotone(self) -> Array:
        """Whether b* falls from the start. Under a wide prior it rises first."""
        return self._first_u <= PEAK_U

    def scaled(self, factor: Array) -> Self:
        return type(self)(factor * self.cost, factor * self.prior_sd, factor * self.noise)

    def first_height(self) -> Array:
        return self(0.0)

    def bend(self, t: Array, height: Array, slope: Array) -> Bend:
        cube = self._first_u**3
        shape = OptimalShape(1 / _hyperbola(self)[0], 1 / (self.prior_time * cube), cube)
        return shape.bend(t, height, slope)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(
    quantity: Callable[..., Array], rule: UncertainDifference, t: Array, *rest: Array
) -> Array:
    rule, t, rest = cast((rule, t, rest), common_dtype((rule, t, rest)))
    invalid = ~all_hold(rule.requirements())
    unasked = ~((t >= 0) & all_hold([finite("difference", value) for value in rest]))
    # Bad arguments get stand-ins, since shielding the rule from each would repeat its work.
    arguments = [jnp.where(unasked, 0, shield(value, invalid)) for value in (t, *rest)]
    return spoil(quantity(shield(rule, invalid), *arguments), invalid | unasked, (rule, t, rest))


def _hyperbola(rule: UncertainDifference) -> tuple[Array, Array]:
    return 2 * rule.cost / rule.prior_sd**2, 2 * rule.cost / rule.noise**2


def _variance(rule: UncertainDifference, t: Array) -> Array:
    return 2 * rule.prior_sd**2 / (1 + t / rule.prior_time)


def _start(rule: UncertainDifference, _: Array, difference: Array) -> Array:
    return difference * rule.prior_time


def _peak_time(rule: UncertainDifference, _: Array) -> Array:
    return rule.prior_time * jnp.maximum(rule._first_u / PEAK_U - 1, 0)


def _signal(rule: UncertainDifference, t: Array) -> Array:
    g, h = _hyperbola(rule)
    return rule._ratio(t) / (g + h * t)


def _belief(rule: UncertainDifference, t: Array) -> Array:
    return _signal(rule, t) / (rule.prior_time + t)


def _regret(rule: UncertainDifference, t: Array, difference: Array) -> Array:
    x, u = jnp.broadcast_arrays(jnp.abs(difference) / rule._unit, rule._u(t))
    loss = waiting_loss(x, u, _canonical.log_ratio)
    stops = jnp.abs(difference) >= _belief(rule, t)
    return rule._unit / 2 * jnp.where(stops, gain_of_learning(x, u), loss)


def _value(rule: UncertainDifference, t: Array, difference: Array) -> Array:
    size, boundary, u = jnp.abs(difference), _belief(rule, t), rule._u(t)
    premium = gain_of_learning(size, _variance(rule, t)) / 2 - _regret(rule, t, difference)
    # With little left to learn those two cancel, and the boundary is as good as constant.
    steady = (boundary - size) ** 2 / (4 * boundary)
    premium = jnp.where(u**3 < jnp.finfo(u.dtype).eps ** 0.6, steady, premium)
    return size / 2 + jnp.where(size < boundary, jnp.maximum(premium, 0), 0)
