"""One subject's samples so far: a row for each, with its time and the state seen."""

from dataclasses import dataclass

import numpy as np

from jaxattn import deadline
from jaxattn.tables import cells, reading
from jaxattn.tables.problems import NamedProblem
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError, Table, listing


@dataclass(frozen=True)
class Record:
    """What has been seen, from the starting state at time 0 on, and the belief after each."""

    times: np.ndarray
    states: np.ndarray
    beliefs: np.ndarray
    notes: tuple[str, ...] = ()


def at_start(named: NamedProblem) -> Record:
    """Return the record before any sample."""
    return Record(np.array([0]), np.array([named.initial_state]), np.array([named.prior]))


def _times(table: Table, column: str, named: NamedProblem) -> np.ndarray:
    horizon, rows = named.problem.horizon, np.arange(len(table.frame))
    advice = f"Count each {named.step_name} since the start, from 0 to the horizon of {horizon}."
    times = cells.numbers(table, column, advice)
    if (gaps := np.isnan(times)).any():
        raise InputError(f"{table.place(gaps)}: column {column!r} has no value. {advice}")
    if (bad := (times < 0) | (times > horizon) | (times.round() != times)).any():
        raise InputError(
            f"{table.place(bad)}: {times[bad][0]:g} in column {column!r} is not a whole number "
            f"within the horizon. {advice}"
        )
    for row in np.flatnonzero(np.diff(times) <= 0)[:1] + 1:
        raise InputError(
            f"{table.place(rows == row)}: time {times[row]:g} follows time {times[row - 1]:g}. "
            "Give one subject's samples in order of time, at most one at each time."
        )
    return times.astype(int)


def _states(table: Table, column: str, named: NamedProblem) -> np.ndarray:
    seen = table.frame[column]
    if (gaps := seen.isna().to_numpy()).any():
        raise InputError(
            f"{table.place(gaps)}: column {column!r} has no value. "
            "Fill it in or, if the sample was missed, remove the row."
        )
    found = [named.states.find(value) for value in seen]
    if (unknown := np.array([state is None for state in found])).any():
        raise InputError(
            f"{table.place(unknown)}: {listing([repr(str(seen[unknown].iloc[0]))])} in column "
            f"{column!r} is not a state. {named.states.choices()}."
        )
    return np.array(found)


def read(
    data: reading.Data, time: str, state: str, request: Request, named: NamedProblem
) -> Record:
    """Read and filter the samples. A row at time 0 replaces the problem's initial state."""
    table = reading.read(data, request)
    times, states = _times(table, time, named), _states(table, state, named)
    names, notes, added = named.states.names, table.notes, int(times[0] > 0)
    if added:
        times, states = np.append(0, times), np.append(named.initial_state, states)
    elif states[0] != named.initial_state:
        notes += (f"The row at time 0 replaces the initial state, {names[named.initial_state]}.",)
    try:
        beliefs = deadline.filter_beliefs(named.problem, named.prior, times, states)
    except deadline.ImpossibleObservation as error:
        now, row = error.index, np.arange(len(table.frame)) == error.index - added
        raise InputError(
            f"{table.place(row)}: state {names[states[now]]} at time {times[now]} is impossible "
            f"under both hypotheses, after state {names[states[now - 1]]} at time {times[now - 1]} "
            "and what was known then. Mend the row, or give that move a chance in the model."
        ) from None
    return Record(times, states, np.asarray(beliefs), notes)
