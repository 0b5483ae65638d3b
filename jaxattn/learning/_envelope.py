"""The expected height of the upper envelope of the lines mean_i + slope_i * Z.

Every measurement gives its own slopes, but the same means. So the lines are sorted once, by mean.
In that order a line can reach the envelope only if its slope is a record, above or below all before
it, and the records come already sorted by slope. Each measurement then costs M steps, not M log M.

Arrays have a row for each line and a column, or lane, for each measurement.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics.arrays import longest, take
from jaxattn.learning._normal import distance, log_gain

_BITS = 16
_LOW_BITS = (1 << _BITS) - 1
_SHORT_ENVELOPES = (24, 96, 384, 1536)


def _put(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _records(slopes: Array) -> tuple[Array, Array]:
    """List the lines whose slopes are records, by rising slope; and give the last one's place."""
    size, lanes = slopes.shape

    def meet(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        extremes, counts = state
        both = row * jnp.array([[1], [-1]], row.dtype)
        is_record = both > extremes
        counts = counts + is_record
        rank = jnp.where(is_record[0], counts[0], jnp.where(is_record[1], -counts[1], 0))
        return (jnp.maximum(extremes, both), counts), rank

    start = jnp.stack([slopes[0], -slopes[0]]), jnp.zeros((2, lanes), jnp.int32)
    (_, (steeper, flatter)), ranks = lax.scan(meet, start, slopes)
    # The best line, number 0, is left in the gap between the two kinds. A spare row takes the rest.
    places = jnp.where(ranks == 0, size, flatter + ranks) * lanes + lax.iota("int32", lanes)
    numbers = lax.broadcasted_iota("int32", slopes.shape, 0)
    lines = _put(jnp.zeros((size + 1) * lanes, jnp.int32), places, numbers)
    return lines[: size * lanes].reshape(size, lanes), steeper + flatter


def _links(gaps: Array, slopes: Array, last: Array) -> Array:
    """For lines sorted by slope, find the one before each on the envelope of those up to it."""
    size, lanes = slopes.shape
    lane, points = lax.iota("int32", lanes), jnp.stack([gaps, slopes], -1).reshape(-1, 2)

    def crossing(flat: Array, steep: Array) -> Array:
        return (steep[:, 0] - flat[:, 0]) / (steep[:, 1] - flat[:, 1])

    # Two places share one integer so that a step compiles to one pass over the lanes.
    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        places, links = state
        line, top = places >> _BITS, places & _LOW_BITS
        under = take(links, top * lanes + lane)
        new, old, older = (take(points, place * lanes + lane) for place in (line, top, under))
        buried = (top > 0) & (crossing(old, new) <= crossing(older, old))
        onward = jnp.where(line < last, (line + 1) << _BITS | line, places)
        places = jnp.where(buried, line << _BITS | under, onward)
        return places, _put(links, (places >> _BITS) * lanes + lane, places & _LOW_BITS)

    # Each line is added once and dropped at most once, so this ends within 2 * size steps.
    def some_steps(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, places, links = state
        later, links = lax.fori_loop(0, size // 32 + 2, step, (places, links))
        return places, later, links

    start = lane + 1, jnp.zeros(lanes, jnp.int32), jnp.zeros(size * lanes, jnp.int32)
    return lax.while_loop(lambda state: longest(state[0] != state[1]), some_steps, start)[2]


def _walk(links: Array, last: Array) -> tuple[Array, Array]:
    """List the envelope from its steepest line down, then repeat its flattest; give its length."""
    lanes = last.size

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, place, places = state
        following = take(links, place * lanes + lax.iota("int32", lanes))
        return count + 1, following, lax.dynamic_update_index_in_dim(places, place, count, 0)

    start = jnp.int32(0), last, jnp.zeros_like(links).reshape(-1, lanes)
    count, _, places = lax.while_loop(lambda state: longest(state[1]) > 0, step, start)
    return places, count + 1


def log_rise(gaps: Array, slopes: Array, deviations: Array) -> Array:
    """Return log E max_i(slopes_i/deviation * Z - gaps_i), for gaps that rise from 0."""
    size, lanes = slopes.shape
    lane = lax.iota("int32", lanes)

    def pick(table: Array, rows: Array) -> Array:
        return take(table.ravel(), rows * lanes + lane)

    fixed_gaps, fixed_slopes = lax.stop_gradient((gaps, slopes))
    records, last = _records(fixed_slopes)
    links = _links(take(fixed_gaps, records), pick(fixed_slopes, records), last)
    places, length = _walk(links, last)

    def total(rows: int) -> Array:
        lines = pick(records, places[:rows])
        gap, slope = take(gaps, lines), pick(slopes, lines)
        rise = log_gain(distance(gap[:-1], gap[1:]) * deviations, slope[:-1] - slope[1:])
        return rise - jnp.log(deviations)

    sizes = [rows for rows in _SHORT_ENVELOPES if 1.5 * rows < size] + [size]
    branches = [functools.partial(total, rows) for rows in sizes]
    return lax.switch((length > jnp.array(sizes[:-1])).sum(), branches)
