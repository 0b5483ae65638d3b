"""Checked trials: response times in seconds, choices as 0 and 1, and their groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from jaxattn.tables import cells, formulas, time_ranges
from jaxattn.tables.table import InputError, Table, counted, fold, listing, no_such_column
from jaxattn.tables.time_ranges import Kept, Limit

CODINGS = ("stimulus", "accuracy")
UNITS = {"s": 1, "ms": 1000}
# Typical response times lie between these, in seconds, so a median outside shows a wrong unit.
_FASTEST_MEDIAN, _SLOWEST_MEDIAN = 0.02, 60.0
_UPPER_WORDS = {"correct", "hit", "accept", "approach", "high", "go"}
_LOWER_WORDS = {"0", "-1", "false", "lower", "left", "no", "error", "incorrect", "wrong"}
_NO_RESPONSE = "no response"
_IF_TIME_OUTS = ", or --deadline if they are time-outs, with --go-no-go for that task."


@dataclass(frozen=True)
class Trials:
    """Trials ready to fit."""

    table: Table
    rt: np.ndarray
    choice: np.ndarray  # -1 for no response, whose time is the deadline
    upper: str
    lower: str
    groups: pd.DataFrame  # a row for each group, with the columns that it is named by
    group_of_trial: np.ndarray
    deadline: float | None
    sign: np.ndarray | None  # under stimulus coding, 1 where the upper choice is right, else -1
    notes: tuple[str, ...]
    # Each trial's "rt_min" and "rt_max", if times were kept only within a range.
    kept_times: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def timed_out(self) -> np.ndarray:
        return self.choice < 0

    @property
    def side(self) -> np.ndarray:
        """1 for the upper choice, -1 for the lower, and 0 for a time-out."""
        return np.where(self.timed_out, 0.0, 2.0 * self.choice - 1)

    @property
    def keys(self) -> list[tuple[object, ...]]:
        """Each group's labels."""
        return list(self.groups.itertuples(index=False, name=None)) or [()]

    def group_number(self, group: object) -> int:
        """Find a group by its label, or its tuple of labels. None is the only one."""
        keys, key = self.keys, group if isinstance(group, tuple) else (group,)
        if group is None and len(keys) == 1:
            return 0
        if key not in keys:
            known = listing(repr(key[0] if len(key) == 1 else key or None) for key in keys)
            raise ValueError(f"group must be one of {known}, but is {group!r}")
        return keys.index(key)


def canonical(label: object) -> str:
    """Return one spelling for 1, 1.0 and "1", or for Left and left."""
    try:
        return f"{float(str(label)) + 0:.15g}"
    except ValueError:
        return fold(label)


def _default_upper(labels: list[str]) -> str | None:
    if len(labels) == 1:
        return None if labels[0] in _LOWER_WORDS else labels[0]
    try:
        return max(labels, key=float)
    except ValueError:
        return max(labels, key=lambda label: (label in _UPPER_WORDS, label))


def _choices(table: Table, name: str, upper: object) -> tuple[np.ndarray, str, str]:
    codes, spellings = pd.factorize(table.frame[name])
    merged, labels = pd.factorize(np.array([canonical(spelling) for spelling in spellings]))
    codes, labels = merged[codes], [str(label) for label in labels]
    if len(labels) > 2:
        order = np.argsort(-np.bincount(codes), kind="stable")
        main, others = [labels[i] for i in order[:2]], [labels[i] for i in order[2:]]
        raise InputError(
            f"{table.place(~np.isin(codes, order[:2]))}: column {name!r} has "
            f"{listing(map(repr, others))} besides {main[0]!r} and {main[1]!r}, "
            "but a choice has two labels. Mend these rows, or leave them out with --where."
        )
    shown = {
        label: label if label.lstrip("-")[:1].isdigit() else str(spellings[np.argmax(merged == i)])
        for i, label in enumerate(labels)
    }
    chosen = _default_upper(labels) if upper is None else canonical(upper)
    if chosen not in labels and len(labels) == 2:
        raise InputError(
            f"--upper {upper} is not a choice in column {name!r}: {listing(shown.values())}."
        )
    is_upper = np.array([label == chosen for label in labels])
    upper_text = shown.pop(chosen, "(none)") if chosen else "(none)"
    return is_upper[codes].astype(np.int8), upper_text, next(iter(shown.values()), "(none)")


def _seconds(table: Table, name: str, unit: str | None, group_of_trial: np.ndarray) -> np.ndarray:
    given = cells.numbers(table, name)
    if (bad := ~((given > 0) & np.isfinite(given))).any():
        raise InputError(
            f"{table.place(bad)}: the response time {given[bad][0]:g} in column {name!r} is not "
            f'a positive number. Mend it, or leave it out with --where "{name} > 0".'
        )
    rt = given / UNITS[unit or "s"]
    # Files and groups are judged one by one, since they may come from different programs.
    for part in (table.source_of_row, group_of_trial):
        by_part = pd.Series(rt).groupby(part)
        median = by_part.transform("median").to_numpy()
        judged = (by_part.transform("size").to_numpy() >= 3) | (part is table.source_of_row)
        if unit is None and (slow := judged & (median > _SLOWEST_MEDIAN)).any():
            raise InputError(
                f"{table.place(slow)}: column {name!r} has a median of {median[slow][0]:g}, which "
                "looks like milliseconds. Add --rt-unit ms, or --rt-unit s if they are seconds."
            )
        if unit == "ms" and (fast := judged & (median < _FASTEST_MEDIAN)).any():
            raise InputError(
                f"{table.place(fast)}: column {name!r} has a median of {1000 * median[fast][0]:g}, "
                "which looks like seconds. Use --rt-unit s, and one unit throughout."
            )
    return rt


def without_gaps(table: Table, used: list[str], responses: list[str], drop: bool) -> Table:
    gaps = table.frame[[name for name in dict.fromkeys(used) if name in table.frame]].isna()
    for name in () if drop else gaps:
        if (rows := gaps[name].to_numpy()).any():
            raise InputError(
                f"{table.place(rows)}: column {name!r} has no value in "
                f"{counted(int(rows.sum()), 'row')}. "
                "Fill it in, or add --drop-missing to leave such rows out"
                + (_IF_TIME_OUTS if name in responses else ".")
            )
    return table.without(gaps.any(axis=1).to_numpy(), "with a missing value (--drop-missing)")


def _refuse_blank_trials(table: Table) -> None:
    """Where a row holds only a time and a choice, a blank one may be a time-out or nothing."""
    narrow = np.array([len(source.header) <= 2 for source in table.sources])[table.source_of_row]
    same_file = np.diff(table.source_of_row, append=-1) == 0
    before_gap = narrow & same_file & (np.diff(table.position_of_row, append=0) > 1)
    if before_gap.any():
        raise InputError(
            f"{table.place(before_gap)}: the next row holds no trial, and may be a time-out. "
            "If it is, write the deadline as its time. If not, remove it."
        )


def _timed_out(
    table: Table, rt: str, choice: str, unit: str | None, deadline: float, go_no_go: bool
) -> np.ndarray:
    """Find the rows with no response before the deadline, however the file shows that."""
    no_time, no_choice = (table.frame[name].isna().to_numpy() for name in (rt, choice))
    seconds = np.full(no_time.size, np.nan)
    if not no_time.all():
        seconds[~no_time] = cells.numbers(table.without(no_time, ""), rt) / UNITS[unit or "s"]
    if go_no_go:
        labels = table.frame[choice].map(canonical, na_action="ignore").to_numpy(object)
        go = set(labels[~no_choice & (seconds > 0) & (seconds < deadline)])
        no_choice = no_choice | ~pd.Series(labels).isin(go).to_numpy()
    late = (seconds >= deadline) | no_choice & ~(seconds > 0)
    if late.mean() > (0.99 if go_no_go else 0.9):
        raise InputError(
            f"--deadline {deadline:g} s makes time-outs of {late.mean():.0%} of the trials. "
            "Give it in seconds, and add --rt-unit ms if the times are milliseconds."
        )
    return late


def _go_and_no_go(
    table: Table, late: np.ndarray, choice: str, upper: object, stimulus: str | None
) -> tuple[str, str]:
    """Name the one response, and its absence as the choices or the stimuli name it."""
    codes, go, other = _choices(table.without(late, ""), choice, None)
    if np.ptp(codes):
        raise InputError(
            f"With --go-no-go only one response has a time, but column {choice!r} has times for "
            f"both {go} and {other}. Leave the time empty where there was no response."
        )
    go = go if codes[0] else other
    if upper is not None and canonical(upper) != canonical(go):
        raise InputError(f"With --go-no-go the upper boundary is the response, {go}, not {upper}.")
    named = table.frame[stimulus or choice].dropna().unique()
    others = {canonical(label): str(label) for label in named if canonical(label) != canonical(go)}
    return go, next(iter(others.values())) if len(others) == 1 else _NO_RESPONSE


def _within_range(
    kept: Kept, late: np.ndarray, deadline: float | None, go_no_go: bool
) -> tuple[np.ndarray, Kept]:
    """Say which rows stay. In the range returned, an `rt_max` of inf means that time-outs do."""
    end, rt_max = deadline or np.inf, kept.rt_max
    if kept.needs_a_time and not go_no_go and (late & ~kept.inside).any():
        # To drop only some of the time-outs would bias their share.
        rt_max = np.minimum(rt_max, end)
    rt_max = np.where(rt_max > end, np.inf, rt_max)
    silent_stay = (go_no_go | (rt_max == np.inf)) & (kept.rt_min < rt_max)
    return np.where(late, silent_stay, kept.inside), kept._replace(rt_max=rt_max)


def _range_note(kept: Kept) -> str:
    def ends(limit: np.ndarray) -> str:
        return f"{limit[0]:g} s" if (limit == limit[0]).all() else "each trial's limit"

    parts = [f"from {ends(kept.rt_min)}"] * bool(kept.rt_min.any())
    parts += [f"up to {ends(kept.rt_max)}"] * bool(np.isfinite(kept.rt_max).any())
    return f"Times {' '.join(parts)} are kept, and the likelihood is conditioned on that."


def _selected(
    table: Table, rt: str, unit: str | None, where: str | None, limits: tuple[Limit, Limit]
) -> tuple[Table, Kept | None]:
    """Apply all of `where` but what it says of the times, and work out their range."""
    times, rest = time_ranges.split(table, where, rt)
    fails = np.zeros(len(table.frame), bool)
    if rest is not None:
        fails = ~formulas.condition(table, rest, "--where")
    per_second, selected = UNITS[unit or "s"], table.without(fails, "by --where")
    # As in pandas, a limit such as rt.mean() is of all the rows.
    kept = time_ranges.kept(table if times else selected, rt, per_second, where, *limits)
    return selected, kept.on(~fails) if kept and times else kept


def signs(table: Table, name: str, upper: str, lower: str) -> np.ndarray:
    codes, spellings = pd.factorize(table.frame[name])
    meaning = {canonical(upper): 1.0, canonical(lower): -1.0}
    signs = np.array([meaning.get(canonical(spelling), 0) for spelling in spellings])[codes]
    if (unknown := signs == 0).any():
        raise InputError(
            f"{table.place(unknown)}: --stimulus column {name!r} has "
            f"{str(spellings[codes[unknown][0]])!r}, but must name the right choice: "
            f"{upper} or {lower}."
        )
    return signs


def check(
    table: Table,
    *,
    rt: str,
    rt_unit: str | None,
    choice: str,
    upper: object,
    by: tuple[str, ...],
    formula_of: Mapping[str, str],
    needed: tuple[str, ...] = (),
    where: str | None,
    drop_missing: bool,
    deadline: float | None,
    stimulus: str | None,
    coding: str,
    rt_min: Limit = None,
    rt_max: Limit = None,
    go_no_go: bool = False,
) -> Trials:
    """Select, check and code the trials of a table."""
    for name in by:
        if name not in table.frame:
            raise no_such_column(table.sources[0].name, table.sources[0].header, name, "--by")
    if deadline is not None:
        _refuse_blank_trials(table)
    if go_no_go and choice not in table.frame:
        has_time = cells.numbers(table, rt) > 0
        table = replace(table, frame=table.frame.assign(**{choice: np.where(has_time, 1, np.nan)}))
    table, kept = _selected(table, rt, rt_unit, where, (rt_min, rt_max))
    lacking = int(table.frame[rt].isna().sum())
    if kept is not None:
        late = np.zeros(len(table.frame), bool)
        if deadline is not None:
            late = _timed_out(table, rt, choice, rt_unit, deadline, go_no_go)
        stays, kept = _within_range(kept, late, deadline, go_no_go)
        if not stays.any():
            # A wrong unit is the likeliest cause, and has a message of its own.
            timed = table.without(~(cells.numbers(table, rt) > 0), "with no time")
            _seconds(timed, rt, rt_unit, np.zeros(len(timed.frame)))
        options = [("--where", bool(time_ranges.split(table, where, rt).times))]
        options += [("--rt-min", rt_min is not None), ("--rt-max", rt_max is not None)]
        reason = " and ".join(option for option, given in options if given)
        table, kept = table.without(~stays, f"by {reason}, for their times"), kept.on(stays)

    covariates = [name for formula in formula_of.values() for name in formulas.names_in(formula)]
    before = table
    table = without_gaps(table, [*by, *needed, *covariates, stimulus or ""], [], drop_missing)
    late = np.zeros(len(table.frame), bool)
    if deadline is not None:
        late = _timed_out(table, rt, choice, rt_unit, deadline, go_no_go)
    gaps = table.frame[[rt, choice]].isna().any(axis=1).to_numpy() & ~late
    if not drop_missing:
        without_gaps(table.without(late, ""), [rt, choice], [rt, choice] * (not deadline), False)
    table, late = table.without(gaps, "with a missing response (--drop-missing)"), late[~gaps]
    kept = kept and kept.on(before.has_rows_of(table))

    keys = pd.DataFrame({name: cells.labels(table, name) for name in by}, index=table.frame.index)
    group_of_trial = np.zeros(len(keys), np.int64)
    if by:
        group_of_trial = keys.groupby(list(by), observed=True).ngroup().to_numpy()
    groups = keys.iloc[np.unique(group_of_trial, return_index=True)[1]].reset_index(drop=True)
    answered, seconds = table.without(late, ""), np.full(late.size, deadline or np.nan, float)
    seconds[~late] = _seconds(answered, rt, rt_unit, group_of_trial[~late])
    choices = np.full(late.size, -1, np.int8)
    notes = []
    if go_no_go:
        choices[~late], (upper, lower) = 1, _go_and_no_go(table, late, choice, upper, stimulus)
        notes.append(
            f"Go/no-go: {late.sum():,} had no response before {deadline:g} s, which means the "
            "lower boundary, or too slow."
        )
    else:
        choices[~late], upper, lower = _choices(answered, choice, upper)
        if (late.any() or (lacking and not deadline)) and not np.ptp(choices[~late]):
            raise InputError(
                f"Every response in column {choice!r} is {upper if choices.max() else lower}, and "
                "the other trials have none. If that is the task, add --go-no-go and its "
                "--deadline. If not, give the deadline as --rt-max too, to fit the responses alone."
            )
        if deadline:
            notes.append(f"Time-outs: {late.sum():,} had no response before {deadline:g} s.")
    kept_times = {}
    if kept and (kept.rt_min.any() or np.isfinite(kept.rt_max).any()):
        kept_times = {"rt_min": kept.rt_min, "rt_max": kept.rt_max}
        notes.append(_range_note(kept))
    sign = None if stimulus is None else signs(table, stimulus, upper, lower)
    if sign is not None and coding == "accuracy":
        choices = np.where(late, -1, (choices == 1) == (sign > 0)).astype(np.int8)
        sign, upper, lower = None, "correct", "error"
    elif sign is not None:
        notes.append(f"Stimulus coding: the drift is toward the choice that {stimulus} names.")
    coded = (seconds, choices, upper, lower, groups, group_of_trial, deadline, sign)
    return Trials(table, *coded, tuple(notes), kept_times)
