"""The expected height of the upper envelope of the lines mean_i + slope_i * Z.

Every measurement gives its own slopes, but the same means. So the lines are sorted once, by mean.
In that order a line can reach the envelope only if its slope is a record, above or below all before
it, and the records come already sorted by slope. Each measurement then costs M steps, not M log M.

An accelerator would pay for a launch at each of those steps. So it merges envelopes in pairs,
which is more work in far fewer steps.

Arrays have a row for each line and a column, or lane, for each measurement.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxattn._numerics import devices
from jaxattn._numerics.arrays import longest, take
from jaxattn.learning._normal import distance, log_gain

_BITS = 16
_LOW_BITS = (1 << _BITS) - 1
_SHORT_ENVELOPES = (24, 96, 384, 1536)


def _put(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _pick(table: Array, rows: Array) -> Array:
    """Take a row of its own for each lane."""
    lanes = table.shape[1]
    return take(table.ravel(), rows * lanes + lax.iota("int32", lanes))


def _ranks(slopes: Array) -> tuple[Array, Array]:
    """Number the steep records from 1 and the flat ones from -1, with 0 for the rest; and count."""
    if devices.on_accelerator():
        both = jnp.stack([slopes, -slopes])
        is_record = jnp.pad(both[:, 1:] > lax.cummax(both, 1)[:, :-1], [(0, 0), (1, 0), (0, 0)])
        counts = jnp.cumsum(is_record, 1, jnp.int32)
        return is_record[0] * counts[0] - is_record[1] * counts[1], counts[:, -1]

    def meet(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        extremes, counts = state
        both = row * jnp.array([[1], [-1]], row.dtype)
        is_record = both > extremes
        counts = counts + is_record
        rank = jnp.where(is_record[0], counts[0], jnp.where(is_record[1], -counts[1], 0))
        return (jnp.maximum(extremes, both), counts), rank

    start = jnp.stack([slopes[0], -slopes[0]]), jnp.zeros((2, slopes.shape[1]), jnp.int32)
    (_, counts), ranks = lax.scan(meet, start, slopes)
    return ranks, counts


def _records(slopes: Array) -> tuple[Array, Array]:
    """List the lines whose slopes are records, by rising slope; and give the last one's place."""
    size, lanes = slopes.shape
    ranks, (steeper, flatter) = _ranks(slopes)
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


def _by_merging(gaps: Array, slopes: Array, last: Array) -> tuple[Array, Array]:
    """Like `_walk`, by merging the envelopes of runs of 1, 2, 4 and more lines, all at once.

    Each line keeps the span of Z in which it leads its run. Bisection finds where it meets the
    envelope of the neighbouring run, which narrows that span.
    """
    size, lanes = slopes.shape
    place = lax.broadcasted_iota("int32", slopes.shape, 0)

    def listed(kept: Array, rank: Array) -> Array:
        index = jnp.where(kept, rank, size) * lanes + lax.iota("int32", lanes)
        return _put(jnp.zeros((size + 1) * lanes, jnp.int32), index, place)[: size * lanes]

    def merge(level: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        enters, leaves = span
        leads = (enters < leaves) & (place <= last)
        before = jnp.cumsum(jnp.pad(leads, [(1, 0), (0, 0)]), 0, jnp.int32)
        leaders = listed(leads, before[:-1]).reshape(size, lanes)
        gap, slope, until = (_pick(each, leaders) for each in (gaps, slopes, leaves))
        run = (place >> level) ^ 1
        first, end = (_pick(before, jnp.minimum(each << level, size)) for each in (run, run + 1))

        def crossing(leader: Array) -> tuple[Array, Array]:
            leader = jnp.clip(leader, 0, jnp.maximum(end - 1, 0))
            at = (gaps - _pick(gap, leader)) / (slopes - _pick(slope, leader))
            return at, _pick(until, leader)

        def bisect(done: Array, leader: Array) -> Array:
            stride = 1 << (level - 1 - done)
            return leader + stride * jnp.greater(*crossing(leader + stride - 1))

        at = crossing(lax.fori_loop(jnp.int32(0), level, bisect, first))[0]
        is_flatter, meets = run & 1 == 1, first < end
        return (
            jnp.where(meets & ~is_flatter, jnp.maximum(enters, at), enters),
            jnp.where(meets & is_flatter, jnp.minimum(leaves, at), leaves),
        )

    always = jnp.full_like(gaps, -jnp.inf), jnp.full_like(gaps, jnp.inf)
    levels = 32 - lax.clz(longest(last).astype(jnp.int32))
    enters, leaves = lax.fori_loop(jnp.int32(0), levels, merge, always)
    # The flattest line pads the list, so it stays even if its crossings overflow.
    kept = (enters < leaves) & (place <= last) | (place == 0)
    steeper = lax.cumsum(kept.astype(jnp.int32), 0, reverse=True)
    return listed(kept, steeper - 1).reshape(size, lanes), longest(steeper[0])


def log_rise(gaps: Array, slopes: Array, deviations: Array) -> Array:
    """Return log E max_i(slopes_i/deviation * Z - gaps_i), for gaps that rise from 0."""
    size = len(slopes)
    fixed_gaps, fixed_slopes = lax.stop_gradient((gaps, slopes))
    records, last = _records(fixed_slopes)
    ordered = take(fixed_gaps, records), _pick(fixed_slopes, records), last
    if devices.on_accelerator():
        places, length = _by_merging(*ordered)
    else:
        places, length = _walk(_links(*ordered), last)

    def total(rows: int) -> Array:
        lines = _pick(records, places[:rows])
        gap, slope = take(gaps, lines), _pick(slopes, lines)
        rise = log_gain(distance(gap[:-1], gap[1:]) * deviations, slope[:-1] - slope[1:])
        return rise - jnp.log(deviations)

    sizes = [rows for rows in _SHORT_ENVELOPES if 1.5 * rows < size] + [size]
    branches = [functools.partial(total, rows) for rows in sizes]
    return lax.switch((length > jnp.array(sizes[:-1])).sum(), branches)
