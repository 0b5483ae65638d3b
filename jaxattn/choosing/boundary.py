"""When to stop under a constant cost of time, while attention goes through its stages.

It is best to stop when the posterior mean reaches +-k(t). In the last stage k is the curve of
Fudenberg, Strack and Strzalecki (2018), doi:10.1257/aer.20150742. Before it, k is that curve times
a correction, which is a polynomial in the root of the time left in each stage. With
sd^2 = V(t) - V(u), smooth pasting asks at each of its nodes that

    Phi(-k(t)/sqrt(V(t))) = cost * the integral over u > t of
                            (phi((k(u) - k(t))/sd) - phi((k(u) + k(t))/sd)) / sd.

The nodes and the quadrature move smoothly with the parameters, and so k does too.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxattn._numerics import eager
from jaxattn._numerics.arrays import frozen
from jaxattn._numerics.gauss import LOG_ROOT_TWO_PI, normal_tail, unit_quadrature
from jaxattn._numerics.linear import invert, matmul
from jaxattn.choosing.learning import Learning, by_stage
from jaxattn.ddm import _series
from jaxattn.stopping import _canonical
from jaxattn.stopping._premium import gain_of_learning

_MOST_ITERATIONS = 30


def _basis(x: Array, count: int) -> Array:
    """Return polynomials on a last axis. None has a slope at the switch, where x is 0."""
    terms = jnp.concatenate([jnp.ones_like(x)[None], x**2 * _series.basis(2 * x - 1, count - 1)])
    return jnp.moveaxis(terms, 0, -1)


@functools.cache
def _nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes, and the matrix from values at them to the coefficients of `_basis`."""
    x = (1 + _series.nodes(count + 1)[1:]) / 2
    products = _series.vandermonde(2 * x - 1, count - 1)
    return x, np.linalg.inv(np.column_stack([np.ones(count), x[:, None] ** 2 * products]))


class _Curve(NamedTuple):
    """All of the boundary but the correction's coefficients."""

    learning: Learning
    cost: Array

    def plain(self, t: Float[Array, "stage ..."]) -> Array:
        """Return the log of the stored curve for the present variance and volatility."""
        steady = self.learning.volatility(t) ** 2 / (4 * self.cost)
        return jnp.log(steady) + _canonical.log_ratio(4 * steady**2 / self.learning.variance(t))

    def _spans(self) -> tuple[Array, Array, Array]:
        """Return how long a switch is felt before it, in the fall of the log volatility.

        Also return t + tau at the switch, and the reach of the stage's own coordinate.
        """
        starts, volatilities, sizes = self.learning
        age = sizes[:-1] / volatilities[1:]
        felt = lax.stop_gradient(1 / (1 + age * (4 * self.cost / volatilities[1:]) ** 2))
        return felt, age, jnp.arcsinh(jnp.sqrt(-jnp.log1p(-jnp.diff(starts) / age) / felt))

    def times(self, x: np.ndarray) -> Float[Array, "earlier node"]:
        felt, age, reach = (each[:, None] for each in self._spans())
        return self.learning.starts[1:, None] + age * jnp.expm1(-felt * jnp.sinh(reach * x) ** 2)

    def basis(self, t: Float[Array, "stage ..."], count: int) -> Float[Array, "earlier ... term"]:
        felt, _, reach = by_stage(self._spans(), t)
        starts, _, sizes = self.learning.aligned(t)
        left = starts[1:] - t[:-1]
        left -= lax.stop_gradient(jnp.minimum(left, 0))
        fall = jnp.log1p(left * self.learning.volatility(t)[:-1] / sizes[:-1]) / felt
        # Any nearer to the switch, the root's second derivative would magnify rounding error.
        least = jnp.finfo(t.dtype).eps ** 0.5 * jnp.tanh(reach) ** 2
        return _basis(jnp.arcsinh(jnp.sqrt(fall + least)) / reach, count)

    def later(self, t: Array, height: Array, count: int) -> tuple[Array, Array, Array]:
        """Return nodes and weights for the times after each t, by stage, and sd at the nodes."""
        learning, (starts, _, sizes) = self.learning, self.learning.aligned(t[None])
        own, inside = learning.in_each_stage(t)
        now = (learning.volatility(own) * inside).sum(0)
        age = (sizes * inside).sum(0) / now
        # The integrand changes over the time to cross the boundary, and over the belief's age.
        near = 1 / ((now / height) ** 2 + 1 / age)
        far = age + starts[-1] + (sizes[-1] / self.cost) ** (2 / 3)
        near, far = frozen((near, far))
        waits = jnp.where(starts > t, starts - t, 0)
        spans = jnp.concatenate([waits / (1 + waits / far), far[None]])
        edges = jnp.arcsinh(jnp.sqrt(spans / near + jnp.finfo(t.dtype).eps ** 2))[..., None]
        places, weights = (part.astype(t.dtype) for part in unit_quadrature(count))
        x = edges[:-1] + jnp.diff(edges, axis=0) * places
        near, far, waits, starts = (each[..., None] for each in (near, far, waits, starts))
        span = near * jnp.sinh(x) ** 2
        stretch = 1 / (1 - span / far)
        lengths = jnp.diff(edges, axis=0) * weights * near * jnp.sinh(2 * x) * stretch**2

        entered = jnp.where(waits > 0, starts, t[:, None])
        has_part = jnp.pad(waits[1:] > 0, [(0, 1), (0, 0), (0, 0)], constant_values=True)
        entered = jnp.where(has_part, entered, starts)
        passed = jnp.maximum(span * stretch - waits, 0)
        first, u = learning.volatility(entered), entered + passed
        following = jnp.pad(learning.volatilities[1:], (0, 1))[:, None, None]
        whole = first * following * jnp.diff(waits, axis=0, append=waits[-1:])
        resolved = jnp.cumsum(whole, 0) - whole + first * learning.volatility(u) * passed
        return u, lengths, jnp.sqrt(jnp.where(has_part, resolved, 1))


class Boundary(NamedTuple):
    """The optimal boundary k(t) on the posterior mean, as a curve and its corrections."""

    curve: _Curve
    series: Float[Array, "earlier term"]
    crossings: Float[Array, " stage"]  # roughly k^2 over the volatility's square, at each start
    error: Array  # relative

    def in_stages(self, t: Float[Array, "stage ..."]) -> Array:
        """Return k at times which are each in their own stage."""
        series = self.series.reshape(len(self.series), *[1] * (t.ndim - 1), self.series.shape[1])
        corrections = (self.curve.basis(t, series.shape[-1]) * series).sum(-1)
        return jnp.exp(self.curve.plain(t) + jnp.concatenate([corrections, 0 * t[-1:]]))

    def belief(self, t: Array) -> Array:
        own, inside = self.curve.learning.in_each_stage(t)
        return jnp.where(inside, self.in_stages(own), 0).sum(0)

    def value(self, lead: Array) -> Array:
        """Return the expected payoff at time 0, above the average of the options' prior means.

        It is what knowing the value would pay, less the cost of the time until stopping for a
        belief that goes on moving. Taking it from the boundary's own value cancels the far tail.
        """
        now = jnp.zeros(1, lead.dtype)
        first = self.belief(now)
        u, lengths, sd = self.curve.later(now, first, 96)
        sizes, heights = jnp.append(jnp.minimum(abs(lead), first), first), self.in_stages(u)
        below, above = ((sizes[:, None, None, None] + side * heights) / sd for side in (-1, 1))
        waiting = (lengths * (normal_tail(below) - normal_tail(above))).sum((1, 2, 3))
        variance = self.curve.learning.variance(self.curve.learning.starts)[0]
        premiums = gain_of_learning(sizes, variance) / 2 - self.curve.cost * waiting
        return abs(lead) / 2 + jnp.maximum(premiums[0] - premiums[1], 0)


@eager.jit(lambda learning, cost, resolution: len(learning.starts) * resolution <= 6)
def solve(learning: Learning, cost: Array, resolution: int) -> Boundary:
    """Solve by Newton's method, for stages that all have a length."""
    curve, count, dtype = _Curve(learning, cost), 4 + 10 * resolution, cost.dtype
    if not (earlier := len(learning.starts) - 1):
        crossings = (jnp.exp(curve.plain(learning.starts)) / learning.volatilities) ** 2
        return Boundary(curve, jnp.zeros((0, count), dtype), crossings, jnp.zeros((), dtype))
    places, to_series = (part.astype(dtype) for part in _nodes(count))
    nodes = curve.times(places)
    padded = jnp.concatenate([nodes, jnp.full_like(nodes[:1], learning.starts[-1])])
    padded = jnp.concatenate([learning.starts[:, None], padded], axis=1)
    plain, left = (f(padded)[:-1, 1:].ravel() for f in (curve.plain, learning.variance))
    crossings = (jnp.exp(curve.plain(padded)[:, 0]) / learning.volatilities) ** 2
    u, lengths, sd = curve.later(nodes.ravel(), jnp.exp(plain), 16 + 8 * resolution)
    later_plain, basis = curve.plain(u), curve.basis(u, count)

    def misfits(own: Array, later: Array) -> Array:
        height, heights = jnp.exp(plain + own), jnp.exp(later_plain + later)
        bell = jnp.exp(-(((heights - height[:, None]) / sd) ** 2) / 2)
        terms = lengths / sd * bell * -jnp.expm1(-2 * heights * height[:, None] / sd**2)
        needed = jnp.log(normal_tail(height * lax.rsqrt(left))) + LOG_ROOT_TWO_PI
        return jnp.log(cost * terms.sum((0, 2))) - needed

    def spread(values: Array) -> Array:
        series = matmul(values.reshape(earlier, count), to_series.T)
        return jnp.pad((basis * series[:, None, None]).sum(-1), [(0, 1), (0, 0), (0, 0)])

    def newton(state: tuple[Array, Array, Array, int]) -> tuple[Array, Array, Array, int]:
        values, _, _, iterations = state
        misfit, pull_back = jax.vjp(misfits, values, spread(values))
        by_own, by_later = pull_back(jnp.ones_like(misfit))
        by_series = (by_later[:-1, ..., None] * basis).sum(2).swapaxes(0, 1)
        inverse = invert(matmul(by_series, to_series).reshape(values.size, -1) + jnp.diag(by_own))
        step = matmul(inverse, misfit)
        size = jnp.abs(step).max()
        return frozen((values - step / jnp.maximum(1, 2 * size), inverse, size, iterations + 1))

    tolerance, size = float(jnp.finfo(dtype).eps) ** 0.45, plain.size
    values, inverse, change, _ = lax.while_loop(
        lambda state: (state[2] > tolerance) & (state[3] < _MOST_ITERATIONS),
        newton,
        (jnp.zeros(size, dtype), jnp.zeros((size, size), dtype), jnp.ones((), dtype), 0),
    )

    def divide(linearised: Callable[[Array], Array], change: Array) -> Array:
        return lax.custom_linear_solve(
            linearised,
            change,
            solve=lambda _, right: matmul(inverse, right),
            transpose_solve=lambda _, right: matmul(right, inverse),
        )

    values = lax.custom_root(lambda v: misfits(v, spread(v)), values, lambda _, v: v, divide)
    series = matmul(values.reshape(earlier, count), to_series.T)
    error = jnp.abs(series[:, -2:]).sum(1).max() / 10 + jnp.where(change > tolerance, jnp.inf, 0)
    return Boundary(curve, series, crossings, frozen(error))
