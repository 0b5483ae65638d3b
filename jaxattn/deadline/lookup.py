"""A policy as a table to look things up in."""

from typing import NamedTuple

import numpy as np

from jaxattn.deadline.policy import Policy
from jaxattn.deadline.status import Action, Status


class Regions(NamedTuple):
    """A row for each range of beliefs with one move, in order of time, state and belief."""

    time: np.ndarray
    state: np.ndarray
    belief_from: np.ndarray
    belief_to: np.ndarray
    action: np.ndarray
    delay: np.ndarray


def regions(policy: Policy) -> Regions:
    """Tabulate one concrete policy. Near a range's ends, `decide` may do a little better."""
    if (status := Status(int(policy.status))) != Status.OK:
        raise ValueError(f"policy cannot be tabulated: {status.message}")
    moves, risks = np.asarray(policy.plans.moves), np.asarray(policy.plans.risks)
    weights = np.asarray(policy.plans.grid.weights, float)
    beliefs = weights[1] / weights.sum(0)
    time, state, node = np.nonzero(np.diff(moves, prepend=moves.dtype.type(-1)))

    # A range begins where its first plan breaks even with the plan before it.
    before = np.maximum(node - 1, 0)
    loss, gain = ((risks[time, state, node].astype(float) - risks[time, state, before]) * [1, -1]).T
    even = np.divide(loss, loss + gain, out=beliefs[node], where=loss + gain > 0)
    starts = np.clip(even, beliefs[before], beliefs[node])
    ends = np.where(np.roll(node, -1) == 0, 1, np.roll(starts, -1))
    delay, action = np.divmod(moves[time, state, node].astype(int), len(Action))
    time, *columns = (part[starts < ends] for part in (time, state, starts, ends, action, delay))

    skipped, first = policy.plans.skipped(policy.problem), np.flatnonzero(time == 0)
    rows = np.append(np.tile(first, skipped), np.arange(time.size))
    time = np.append(np.repeat(np.arange(skipped), first.size), time + skipped)
    return Regions(time, *(column[rows] for column in columns))
