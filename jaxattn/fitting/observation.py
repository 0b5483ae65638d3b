"""How a study's trials were recorded, laid out in blocks for `ddm._observed`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from jaxattn import ddm
from jaxattn.ddm._observed import Conditions, Recording
from jaxattn.fitting.design import Design
from jaxattn.fitting.family import Family
from jaxattn.fitting.modules import OwnFamily

if TYPE_CHECKING:
    from jaxattn.fitting.study import Study

ROWS = 4  # of `pack`'s array
_MOST_DRAWS = 200  # of a simulated trial, to find one that would have been kept
_DELAYS = ("non_decision", "non_decision_range")


class Observation(NamedTuple):
    """What a kernel needs to know of time-outs and trimming."""

    recording: Recording
    slots: int  # enough for any block's conditions
    shares_times: bool  # a group's trials have one non-decision time, and one range kept

    @classmethod
    def of(cls, study: "Study", family: Family, slots: int) -> "Observation | None":
        """Describe a study, unless all its trials are plain responses."""
        if not slots:
            return None
        rt_min, rt_max = study.design.kept_times
        # One kernel serves a steady drift, whichever ends are cut.
        either = study.design.is_truncated and not study.solves_each
        recording = Recording(
            censored=study.trials.deadline is not None,
            go_no_go=study.options.go_no_go,
            drops_fast=either or bool((rt_min > 0).any()),
            drops_slow=either or bool((rt_max < np.inf).any()),
            may_not_end=isinstance(family, OwnFamily) or family.name in study.options.direct,
        )
        first = np.array([rows[0] for rows in study.members])[study.trials.group_of_trial]
        shares_times = all((limit == limit[first]).all() for limit in (rt_min, rt_max))
        shares_times &= all(study.terms[n].matrix is None for n in _DELAYS if n in study.terms)
        return cls(recording, slots, shares_times and not study.solves_each)

    def conditions(
        self,
        model_of: Callable[[dict[str, Any]], ddm.DDM],
        by_trial: Mapping[str, Array],
        packed: Array,
        deadline: Any,
    ) -> Conditions:
        """Pick one block's conditions out of its trials' values, given its part of `pack`."""
        of_trial, source = packed[0].astype(int), packed[1, : self.slots].astype(int)
        timed = source[:1] if self.shares_times else source
        values = {
            name: each[timed if name in _DELAYS else source] for name, each in by_trial.items()
        }
        return Conditions(model_of(values), of_trial, deadline, *packed[2:, timed])


def pack(design: Design, rows: np.ndarray, silent: np.ndarray) -> tuple[np.ndarray, int]:
    """Find the conditions in blocks of rows, in which -1 is padding. Return the most in a block.

    The array has, for each block: each slot's condition, each condition's first slot, and each
    slot's least and greatest time.
    """
    needs = (rows >= 0) & (silent[rows] | design.is_truncated)
    if not needs.any():
        return np.zeros((len(rows), 0, rows.shape[1])), 0
    block, slot = np.nonzero(needs)
    cell = design.on(rows[needs]).distinct()[1]
    _, firsts, pair = np.unique(block * (cell.max() + 1) + cell, True, True)
    condition = np.arange(firsts.size) - np.searchsorted(block[firsts], block[firsts])
    packed = np.zeros((len(rows), ROWS, rows.shape[1]))
    packed[block, 0, slot], packed[block[firsts], 1, condition] = condition[pair], slot[firsts]
    filled = np.where(rows < 0, rows[:, :1], rows)
    packed[:, 2:] = np.stack([limit[filled] for limit in design.kept_times], axis=1)
    return packed, int(condition.max()) + 1


def recorded(
    draw: Callable[[int], tuple[np.ndarray, np.ndarray]], design: Design, go_no_go: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate times and choices as the study recorded them. No response is inf and -1.

    `draw` takes the number of the attempt. A trial outside the range that was kept is drawn again,
    and is NaN and -1 if it never comes inside.
    """
    (rt_min, rt_max), rt, choice = design.kept_times, np.array(np.nan), np.array(-1)
    for attempt in range(_MOST_DRAWS):
        times, choices = draw(attempt)
        silent = choices < (1 if go_no_go else 0)
        inside = np.where(
            silent, go_no_go | (rt_max == np.inf), (rt_min <= times) & (times <= rt_max)
        )
        takes = inside & np.isnan(rt)
        rt = np.where(takes, np.where(silent, np.inf, times), rt)
        choice = np.where(takes, np.where(silent, -1, choices), choice)
        if not np.isnan(rt).any():
            break
    return rt, choice


def recorded_cdf(
    cdf_at: Callable[[np.ndarray], np.ndarray],
    times: np.ndarray,
    kept_times: tuple[np.ndarray, ...],
    study: "Study",
) -> tuple[np.ndarray, np.ndarray]:
    """Return each choice's chance of being recorded by each time, and at all, among trials kept.

    `cdf_at` takes trials by 1 by times, and returns a model's own trials by choices by times.
    """
    deadline, go_no_go = study.trials.deadline or np.inf, study.options.go_no_go
    rt_min, rt_max = (limit[:, None, None] for limit in kept_times)
    ends = np.clip(np.r_[times, np.inf, 0], rt_min, np.minimum(rt_max, deadline))
    cdf = cdf_at(np.concatenate([ends, np.full_like(rt_min, deadline)], axis=-1))
    cdf = cdf * np.array([[not go_no_go], [True]])
    silent = (1 - cdf[..., -1:].sum(1, keepdims=True)) * (go_no_go | (rt_max == np.inf))
    cdf = cdf[..., :-2] - cdf[..., -2:-1]
    cdf /= cdf[..., -1:].sum(1, keepdims=True) + silent
    return cdf[..., :-1], cdf[..., -1]
