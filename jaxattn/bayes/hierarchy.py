"""The hierarchical posterior, in coordinates in which it is nearly a standard normal.

A group's coefficients are population + spread*e, with e standard normal. If its log-likelihood
were the quadratic b'x - x'Hx/2, then given the population and the spreads S, e would be normal
with precision P = I + SHS and mean P^-1 S (b - H population). The sampler moves e's standardised
distance from that mean. So there is no funnel, whether the data say much about a group or little.
A smooth bend then gives each coordinate one width on its left and another on its right. All this
only chooses the coordinates: the density is the exact one, with its Jacobian.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions.transforms import biject_to

from jaxattn.bayes.parameters import LINKS, Parameter


class Guide(NamedTuple):
    """A normal approximation, which defines the coordinates."""

    slope: Any  # b, for each group
    curvature: Any  # H, likewise
    centre: Any  # of the unconstrained population values and spreads
    root: Any  # of their covariance
    bend: Any  # each coordinate's shift, and its widths on the left and on the right

    def log_likelihood(self, rows: Array) -> Array:
        """Return the sum of the groups' quadratics."""
        return (rows * (self.slope - (self.curvature * rows[:, None]).sum(-1) / 2)).sum()


class Point(NamedTuple):
    """What a position stands for."""

    top: Any  # the unconstrained population values and spreads
    values: dict[str, Any]  # the same, as their priors see them
    rows: Any  # each group's coefficients
    log_prior: Any  # with the Jacobian


def _inverse_roots(matrices: Array) -> Array:
    """Return the inverses of Cholesky factors, by elimination: batched LAPACK can hang."""
    size = matrices.shape[-1]

    def step(work: Array, index: Array) -> tuple[Array, Array]:
        row = work[:, index] * lax.rsqrt(work[:, index, index])[:, None]
        return work - row[:, :size, None] * row[:, None], row[:, size:]

    identity = jnp.broadcast_to(jnp.eye(size), matrices.shape)
    rows = lax.scan(step, jnp.concatenate([matrices, identity], -1), jnp.arange(size))[1]
    return rows.swapaxes(0, 1)


class Hierarchy:
    """The priors and the change of coordinates. A position is the top level's, then the groups'."""

    def __init__(self, parameters: Sequence[Parameter], groups: int) -> None:
        self.parameters, self.groups = parameters, groups
        self.centre, self.scale, varies = (
            np.concatenate([getattr(parameter, name) for parameter in parameters])
            for name in ("centre", "scale", "varies")
        )
        self.varying = np.flatnonzero(varies)
        self.top_size = self.scale.size + self.varying.size
        self.size = self.top_size + groups * self.varying.size
        self._priors, self._spreads = {}, []
        first = self.scale.size
        for parameter in parameters:
            place = slice(first, first := first + int(parameter.varies.sum()))
            for variable, own in zip(parameter.priors, (parameter.place, place), strict=False):
                self._priors[variable] = (parameter.priors[variable], own)
            self._spreads += list(parameter.priors)[1:]

    def top_near(self, population: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Unconstrain these values. One that its prior rules out goes to the prior's middle."""
        values = np.r_[population, spread]
        for parameter in self.parameters:
            values[parameter.place] = LINKS[parameter.reported_link](values[parameter.place])
        for prior, place in self._priors.values():
            inside = prior.support(values[place])
            with np.errstate(all="ignore"):
                values[place] = np.where(inside, biject_to(prior.support).inv(values[place]), 0)
        return values

    def point(self, position: Array, guide: Guide) -> Point:
        """Carry a position to the model's parameters."""
        shift, left, right = guide.bend
        mean, tilt, radius = (left + right) / 2, (right - left) / 2, jnp.sqrt(1 + position**2)
        log_prior = jnp.log(mean + tilt * position / radius).sum()
        position = shift + mean * position + tilt * (radius - 1)
        top = guide.centre + (guide.root * position[: self.top_size]).sum(-1)
        values = {}
        for variable, (prior, place) in self._priors.items():
            constrain = biject_to(prior.support)
            values[variable] = constrain(top[place])
            log_prior += prior.log_prob(values[variable]).sum()
            log_prior += constrain.log_abs_det_jacobian(top[place], values[variable]).sum()
        population = jnp.concatenate(
            [LINKS[p.reported_link].inv(values[next(iter(p.priors))]) for p in self.parameters]
        )
        rows = jnp.broadcast_to(population, (self.groups, population.size))
        if not self._spreads:
            return Point(top, values, rows, log_prior)

        own, spread = self.varying, jnp.concatenate([values[name] for name in self._spreads])
        pull = spread * (guide.slope - (guide.curvature * population).sum(-1))[:, own]
        scaled = spread[:, None] * guide.curvature[:, own[:, None], own] * spread
        roots = _inverse_roots(jnp.eye(own.size) + scaled)
        standard = (roots * pull[:, None]).sum(-1) + position[self.top_size :].reshape(pull.shape)
        offsets = (roots * standard[..., None]).sum(1)
        log_prior += jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum() - (offsets**2).sum() / 2
        return Point(top, values, rows.at[:, own].add(spread * offsets), log_prior)

    def potential(
        self, position: Array, guide: Guide, log_likelihood: Callable[[Array], Array]
    ) -> tuple[Array, Point]:
        """Return minus the log posterior density of a position, up to a constant."""
        point = self.point(position, guide)
        return -point.log_prior - log_likelihood(point.rows), point
