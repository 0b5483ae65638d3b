"""Shortest paths through a network without cycles, whose arcs have independent normal costs.

A traveller who sees an arc's cost only after taking it should follow the least mean costs. One who
sees the costs of the arcs out of each junction on reaching it faces

    V(node) = E min over its arcs of (cost + V(the arc's end)).

One who sees every cost before the trip takes that day's shortest path.
"""

import functools
import graphlib
from collections.abc import Hashable, Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattn._numerics.checks import finite, guard, not_negative
from jaxattn._numerics.estimate import Estimate
from jaxattn._numerics.gauss import normal_tail, unit_quadrature
from jaxattn.learning._arguments import alike, by_alternative, has_nan
from jaxattn.learning._replications import replicate, replication_count

REVEALS = ("after", "junction", "before")
MOST_ARCS = 10_000
_MOST_EXITS = 64
_BREAKS = np.array([-7.5, -4, -2, 0, 2, 4, 7.5])
_PLACES, _WEIGHTS = unit_quadrature(10)


def _reached(start: Hashable, links: Iterable[tuple[Hashable, Hashable]]) -> set[Hashable]:
    onward: dict[Hashable, list[Hashable]] = {}
    for first, second in links:
        onward.setdefault(first, []).append(second)
    found, fresh = {start}, {start}
    while fresh := {node for old in fresh for node in onward.get(old, ())} - found:
        found |= fresh
    return found


class Network(eqx.Module):
    """One-way arcs, each a pair of any node names. Costs are given in the order of the arcs.

    Attributes:
        nodes: Those on some route, from the origin to the destination.
        exits: For each of them but the last, the numbers of its useful arcs, and then -1.
        ends: The number in `nodes` of each arc's end.
    """

    nodes: tuple[Hashable, ...] = eqx.field(static=True)
    exits: Array
    ends: Array

    def __init__(
        self, arcs: Iterable[tuple[Hashable, Hashable]], origin: Hashable, destination: Hashable
    ) -> None:
        pairs = [(start, end) for start, end in arcs]
        if len(pairs) > MOST_ARCS:
            raise ValueError(f"arcs has {len(pairs):,} arcs; the limit is {MOST_ARCS:,}")
        onward = [pair for pair in pairs if pair[0] != destination]
        useful = _reached(origin, onward) & _reached(destination, [pair[::-1] for pair in onward])
        if origin == destination or not useful:
            raise ValueError(f"arcs has no route from {origin!r} to another node {destination!r}")
        exits: dict[Hashable, list[int]] = {}
        for number, (start, end) in enumerate(pairs):
            if start != destination and start in useful and end in useful:
                exits.setdefault(start, []).append(number)
        try:
            after = {node: [pairs[arc][1] for arc in own] for node, own in exits.items()}
            self.nodes = tuple(graphlib.TopologicalSorter(after).static_order())[::-1]
        except graphlib.CycleError as error:
            raise ValueError(f"arcs must have no cycle, but has {error.args[1][::-1]}") from None
        if (most := max(map(len, exits.values()))) > _MOST_EXITS:
            raise ValueError(f"arcs has {most} out of one node; the limit is {_MOST_EXITS}")
        numbers = {node: number for number, node in enumerate(self.nodes)}
        self.exits = jnp.array([(exits[node] + [-1] * most)[:most] for node in self.nodes[:-1]])
        self.ends = jnp.array([numbers.get(end, 0) for _, end in pairs])

    def cost_to_go(self, mean: Array, variance: Array | None = None) -> Array:
        """Return V at each node. With variances, costs are seen at each junction."""

        def earlier(values: Array, node: Array) -> tuple[Array, None]:
            arcs = self.exits[node]
            totals, real = mean[arcs] + values[self.ends[arcs]], arcs >= 0
            if variance is None:
                return values.at[node].set(jnp.where(real, totals, jnp.inf).min()), None
            return values.at[node].set(_expected_least(totals, variance[arcs], real)), None

        start, nodes = jnp.zeros(len(self.nodes), mean.dtype), jnp.arange(len(self.exits))
        return lax.scan(earlier, start, nodes, reverse=True)[0]

    def route(self, costs: Array, cost_to_go: Array) -> tuple[Array, Array]:
        """Follow the least cost plus V. Mark the arcs taken, and all out of the nodes passed."""

        def leave(here: Array, node: Array) -> tuple[Array, tuple[Array, Array]]:
            arcs = self.exits[node]
            totals = jnp.where(arcs >= 0, costs[arcs] + cost_to_go[self.ends[arcs]], jnp.inf)
            arc, passes = arcs[jnp.argmin(totals)], here == node
            marks = jnp.where(passes, arc, -1), jnp.where(passes, arcs, -1)
            return jnp.where(passes, self.ends[arc], here), marks

        _, marks = lax.scan(leave, 0 * self.ends[0], jnp.arange(len(self.exits)))
        taken, seen = (jnp.zeros(costs.size + 1, bool).at[arcs].set(True)[:-1] for arcs in marks)
        return taken, seen


def _expected_least(means: Array, variances: Array, real: Array) -> Array:
    """Integrate the chance that every cost is higher, on panels that follow each one's scale."""
    varies = real & (variances != 0)
    spread = jnp.sqrt(jnp.where(varies, variances, 1))
    offsets = jnp.where(varies, spread, 0)[:, None] * _BREAKS.astype(means.dtype)
    breaks = jnp.where(real[:, None], means[:, None] + offsets, jnp.inf)
    breaks = jnp.sort(jnp.minimum(breaks, breaks[:, -1].min()).ravel())
    widths = jnp.diff(breaks)[:, None]
    points = breaks[:-1, None] + widths * _PLACES.astype(means.dtype)
    higher = jnp.where(varies, normal_tail((points[..., None] - means) / spread), 1).prod(-1)
    return breaks[0] + (higher * widths * _WEIGHTS.astype(means.dtype)).sum()


def known_reveal(reveal: str) -> str:
    if reveal not in REVEALS:
        raise ValueError(f"reveal must be one of {', '.join(REVEALS)}, but is {reveal!r}")
    return reveal


@eqx.filter_jit
def _trip_cost(
    key: Array, network: Network, reveal: str, replications: int, mean: Array, variance: Array
) -> Estimate:
    if reveal != "before":
        cost = network.cost_to_go(mean, variance if reveal == "junction" else None)[0]
        return Estimate(cost, jnp.zeros_like(cost))
    spread = jnp.sqrt(jnp.where(variance == 0, 1, variance)) * (variance != 0)

    def one_day(key: Array) -> Array:
        costs = mean + spread * jax.random.normal(key, mean.shape, mean.dtype)
        return network.cost_to_go(costs)[:1]

    (cost, error), _ = replicate(jax.vmap(one_day, out_axes=1), key, replications, mean.size)
    return Estimate(cost[0], error[0])


def trip_cost(
    key: Array,
    network: Network,
    mean: ArrayLike,
    variance: ArrayLike,
    reveal: str,
    replications: int = 10_000,
) -> Estimate:
    """Return the least expected cost of one trip, given each arc's mean and variance.

    `reveal` says when costs are seen: "after" taking an arc, at its "junction", or "before" the
    trip. Only the last is simulated, and so uses the key and has a standard error.
    """
    size = network.ends.size
    mean = by_alternative(finite, "mean", mean, size)
    variance = by_alternative(not_negative, "variance", variance, size)
    if mean.ndim > 1 or variance.ndim > 1:
        raise ValueError("mean and variance take no batch axes")
    mean, variance = alike(mean=jnp.broadcast_to(mean, size), variance=variance)
    replications = replication_count(replications)
    cost = functools.partial(_trip_cost, key, network, known_reveal(reveal), replications)
    return guard(cost, has_nan((mean, variance)), mean, variance)
