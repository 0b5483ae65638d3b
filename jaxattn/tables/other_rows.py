"""Telling time-outs from the rows that lab software writes for instructions and fixations.

Both have no response. But a time-out is like the answered trials in the other columns, and those
rows are not: they lack what every answered trial has, or have a label that none has.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxattn.tables.cells import numbers_or_nan
from jaxattn.tables.choices import follows_response
from jaxattn.tables.expressions import as_typed
from jaxattn.tables.misses import Kind
from jaxattn.tables.recording import Recording
from jaxattn.tables.spelling import GAPS, matches
from jaxattn.tables.table import InputError, Table, as_argument, counted, listing

_SAYS_A_MISS = r"(?i).*(too.?(slow|late)|time.?out|timed.?out|(^|[^a-z])miss|no.?resp|faster).*"
_MOST_LEVELS = 20  # of a column of numbers that names conditions
_FEWEST_REPEATS = 5
_MOST_LISTED = 3


class _Clue(NamedTuple):
    """A column in which some rows with no response are unlike every answered trial."""

    rows: np.ndarray
    fact: str
    condition: str  # one that these rows fail, and every answered trial meets
    code: str  # for --no-response, should they be time-outs after all
    is_of_response: bool


def _labels(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Code a column as it was written, with 0 for a gap, and its labels from 1."""
    codes, spellings = pd.factorize(column.astype("string") if column.dtype == object else column)
    text = pd.Series(np.asarray(spellings)).astype("string").str.strip()
    merged, labels = pd.factorize(text.mask(text.isin([*GAPS, "?", "undefined"])))
    return np.append(merged, -1)[codes] + 1, labels


def _clue(
    name: str, column: pd.Series, answered: np.ndarray, silent: np.ndarray, is_modelled: bool
) -> _Clue | None:
    is_of_response = follows_response(name)
    codes, labels = _labels(column)
    counts = np.bincount(codes[answered], minlength=len(labels) + 1)
    seen = labels[counts[1:] > 0]
    # A new label is a surprise only where the answered trials repeat theirs.
    repeats = not (counts[1:] == 1).any() and _FEWEST_REPEATS * len(seen) <= answered.sum()
    if repeats and len(seen) > _MOST_LEVELS:
        repeats = bool(np.isnan(numbers_or_nan(pd.Series(seen))).any())
    labels_tell = repeats and not (is_of_response or is_modelled)
    tells = np.append(True, labels_tell & ~matches(pd.Series(labels), _SAYS_A_MISS))
    rows = silent & (tells & (counts == 0))[codes]
    if not rows.any():
        return None
    found, typed = np.unique(codes[rows]), as_typed(name)
    new = [str(label) for label in labels[found[found > 0] - 1]]
    if not new:
        condition = f"{typed}.notna()"
    elif not len(seen):
        condition = f"{typed}.isna()"
    elif len(seen) <= _MOST_LISTED and not counts[0]:
        condition = f"{typed} == {seen[0]!r}" if len(seen) == 1 else f"{typed} in {list(seen)}"
    else:
        condition = f"{typed} not in {new}" + f" and {typed}.notna()" * (found[0] == 0)
    values = [*map(repr, new), *["empty"] * int(found[0] == 0)]
    fact = f"{name} is {listing(values[:_MOST_LISTED]).replace(', empty', ' or empty')}"
    return _Clue(rows, fact, condition, f"{name}={[*new, 'NA'][0]}", is_of_response)


def _best(clues: list[_Clue], marked: np.ndarray) -> list[_Clue]:
    """Put first the clue whose rows the most other columns agree on."""
    votes = np.sum([clue.rows for clue in clues], axis=0) - 1
    return sorted(
        clues,
        key=lambda clue: (
            (clue.rows & marked).any(),
            -votes[clue.rows].sum(),
            -clue.rows.sum(),
            clue.is_of_response,
            "==" not in clue.condition or not clue.condition[-2:-1].isalpha(),
            len(clue.condition),
        ),
    )


def _in_new_conditions(columns: pd.DataFrame, answered: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(columns), bool)
    for _, column in columns.items():
        rows |= (column.notna() & ~column.isin(column[answered].unique())).to_numpy(bool)
    return rows


def refuse(
    table: Table,
    columns: pd.DataFrame,
    recording: Recording,
    kinds: np.ndarray,
    by: Collection[str],
    modelled: Collection[str],
) -> None:
    """Refuse rows with no response that may not be trials, given every column of the table."""
    answered = (kinds == Kind.RESPONSE) | (kinds == Kind.CERTAIN)
    silent = (kinds >= Kind.UNCLEAR) & ~answered
    # A group may have no responses, and so may a no-go stimulus.
    apart = [*by, *(modelled if recording.go_no_go else ())]
    silent &= ~_in_new_conditions(table.frame[list(dict.fromkeys(apart))], answered)
    if not (silent.any() and answered.any()):
        return
    marked = silent & (kinds == Kind.MARKED)
    blank = silent & ~marked
    others = columns.drop(columns=[recording.rt, recording.choice], errors="ignore")
    found = (_clue(n, others[n], answered, silent, n in (*by, *modelled)) for n in others)
    clues = [clue for clue in found if clue]
    # A column that parts the silent rows shows two kinds of them. One that sets all of them apart
    # may be no more than a note of the miss.
    parting = [clue for clue in clues if (silent & ~clue.rows).any()]
    parting = [clue for clue in parting if (clue.rows & ~marked).any() or not blank.any()]
    if parting:
        clues, if_misses = _best(parting, marked), "see --no-response in the help"
    else:
        clues = [clue for clue in clues if not clue.is_of_response and not marked.any()]
        choice = table.frame[recording.choice]
        if marked.any() and choice[blank].hasnans and not recording.declares_gaps:
            empty, name = blank & choice.isna().to_numpy(), recording.choice
            fact = f"{name} is empty, but is {str(choice[marked].iloc[0])!r} for other misses"
            clues = [_Clue(empty, fact, f"{as_typed(name)}.notna()", f"{name}=NA", True)]
        if not (clues and blank.any()):
            return
        clues = _best(clues, marked)
        if_misses = f"add {recording.declaring(as_argument(clues[0].code))}"
    rows, where = clues[0].rows, recording.where
    facts = [clue.fact for clue in clues if (clue.rows & rows).any()][:_MOST_LISTED]
    condition = f"({where}) and {clues[0].condition}" if where else clues[0].condition
    raise InputError(
        f"{table.place(rows)}: there is no response in {counted(int(rows.sum()), 'row')} that may "
        f"not be trials. Unlike in any answered trial, {'; '.join(facts)}. If they are "
        f"instructions, fixations or the like, keep only the trials, with --where "
        f"{as_argument(condition)}. If they are time-outs, {if_misses}."
    )
