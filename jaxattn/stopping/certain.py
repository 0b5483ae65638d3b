"""Wald's problem: the size of the difference in value is known, and only its sign is not.

The values are (d, 0) or (0, d), equally likely. With s^2 = 2*noise^2, it is best to stop when
the signals differ by x*s^2/(2d), where x + sinh(x) = d^3/(cost*s^2).
"""

from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.boundary import Boundary
from jaxattn._numerics.checks import Requirement, all_hold, guard, positive


@jax.custom_jvp
def _root(target: Array) -> Array:
    """Solve x + sinh(x) = target. Newton's method falls to it from the first guess."""

    def improve(_: int, x: Array) -> Array:
        return x - (x + jnp.sinh(x) - target) / (1 + jnp.cosh(x))

    return jax.lax.fori_loop(0, 8, improve, jnp.minimum(target / 2, jnp.arcsinh(target)))


@_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = _root(*primals)
    return x, tangents[0] / (1 + jnp.cosh(x))


class CertainDifference(Boundary):
    """The optimal rule, which is a constant boundary on the difference of the two signals.

    Attributes:
        cost: The cost of a unit of time, in units of value.
        difference: How much more the better option is worth.
        noise: The volatility of each option's signal. The DDM's is `noise * sqrt(2)`.
    """

    is_straight: ClassVar[bool] = True
    cost: Array = eqx.field(converter=as_parameter)
    difference: Array = eqx.field(converter=as_parameter)
    noise: Array = eqx.field(converter=as_parameter, default=1.0)

    def requirements(self) -> list[Requirement]:
        return [positive(name, getattr(self, name)) for name in ("cost", "difference", "noise")]

    def _answer(self, quantity: Callable[[Self], Array]) -> Array:
        return guard(quantity, ~all_hold(self.requirements()), self)

    @property
    def log_odds(self) -> Array:
        """The log odds of being right at which to stop."""
        return self._answer(_log_odds)

    def first_height(self) -> Array:
        return self._answer(_height)

    def __call__(self, t: ArrayLike) -> Array:
        return self.first_height() + jnp.zeros_like(as_parameter(t))

    def value(self) -> Array:
        """Return the expected payoff, above the average of the two values."""
        return self._answer(_value)

    def regret(self) -> Array:
        """Return the value forgone by wrong choices, plus the cost of time."""
        return self._answer(_regret)

    def scaled(self, factor: Array) -> Self:
        return type(self)(factor * self.cost, factor * self.difference, factor * self.noise)


def _log_odds(rule: CertainDifference) -> Array:
    return _root(rule.difference**3 / (2 * rule.cost * rule.noise**2))


def _height(rule: CertainDifference) -> Array:
    return _log_odds(rule) * rule.noise**2 / rule.difference


def _value(rule: CertainDifference) -> Array:
    edge = jnp.tanh(_log_odds(rule) / 2)
    return edge * (rule.difference / 2 - rule.cost * _height(rule) / rule.difference)


def _regret(rule: CertainDifference) -> Array:
    time = _height(rule) / rule.difference * jnp.tanh(_log_odds(rule) / 2)
    return rule.difference * jax.nn.sigmoid(-_log_odds(rule)) + rule.cost * time
