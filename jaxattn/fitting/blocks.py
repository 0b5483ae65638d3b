"""Trials packed into blocks of one width, so that one compiled kernel serves every group.

The trials of a block share a group, a boundary, a start and a noise level, and so one solve.
Time-outs that are alike are kept once, with a count.
"""

from dataclasses import dataclass

import numpy as np

from jaxattn.ddm._spreads import DELAY_NODES
from jaxattn.fitting import observation
from jaxattn.fitting.design import Design
from jaxattn.tables.table import InputError

_WIDTHS = (16, 128, 512, 2048, 8192, 32768)
_SOLVE_COST_IN_TRIALS, _MARCHING_WIDTH = 1000, 32
MOST_CELLS = 2000


@dataclass(frozen=True)
class Blocks:
    """Row numbers by block, with -1 as padding. A group's blocks are consecutive."""

    rows: np.ndarray
    filled: np.ndarray  # padded with a real row instead, so that its parameters are valid
    first: np.ndarray
    count: np.ndarray
    conditions: int  # enough for any block's time-outs and trimming
    # Blocks by (time, choice, then any rows of `observation.pack`) by slots. Padding has the time
    # NaN, and n time-outs the choice -n.
    responses: np.ndarray

    def of_groups(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the blocks of each entry of `groups`: the entry's index, and the block."""
        owner = np.repeat(np.arange(groups.size), self.count[groups])
        return owner, self.first[groups][owner] + rank_within(self.count[groups])


def rank_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of consecutive runs of these sizes."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _counted_choices(design: Design, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to keep, and choices in which a time-out counts its twins."""
    kept, counted, late = choice >= 0, choice.astype(float), np.flatnonzero(choice < 0)
    if late.size:
        firsts, cell = design.on(late).distinct()
        kept[late[firsts]], counted[late[firsts]] = True, -np.bincount(cell)
    return np.flatnonzero(kept), counted


def pack(
    design: Design,
    geometry: list[str],
    rt: np.ndarray,
    choice: np.ndarray,
    *,
    solves_each: bool,
    by_paths: bool,
    like: Blocks | None = None,
) -> Blocks:
    """Pack trials, given the terms and covariates of which each value needs its own solve.

    `solves_each` says that trials share no solve anyway. Blocks `like` others share their kernels.
    """
    kept, counted = _counted_choices(design, choice)
    cell = design.distinct(geometry)[1][kept]
    # A varying drift's block costs what its dearest trial costs, so those alike go together.
    marches, effort = solves_each and not by_paths, []
    if marches:
        effort = [rt[kept], *([] if design.gaze is None else [(design.gaze[kept, 1] > 0).sum(1)])]
    order, sizes = kept[np.lexsort((*effort, choice[kept] >= 0, cell))], np.bincount(cell)
    group_of_cell = design.group_of_trial[order[np.cumsum(sizes) - 1]]
    if (most := np.bincount(group_of_cell).max()) > MOST_CELLS and not solves_each:
        raise InputError(
            f"The boundary, --start, --start-range and --noise take {most:,} values in one group, "
            f"and each needs its own solve. The limit is {MOST_CELLS:,}: round their covariates."
        )

    # A range of non-decision time makes each trial dearer, and the solve no more so.
    dearer = DELAY_NODES // 2 if "non_decision_range" in design.terms else 1
    overhead = 1 if solves_each else _SOLVE_COST_IN_TRIALS // dearer
    width = min(_WIDTHS, key=lambda w: (-(-sizes // w)).sum() * (overhead + w))
    width = like.rows.shape[1] if like else _MARCHING_WIDTH if marches else width
    blocks_of_cell = -(-sizes // width)
    rows = np.full((blocks_of_cell.sum(), width), -1)
    turn, own_blocks = rank_within(sizes), np.repeat(blocks_of_cell, sizes)
    first_block = np.repeat(np.cumsum(blocks_of_cell) - blocks_of_cell, sizes)
    # Otherwise trials are dealt round, which spreads the time-outs thinly.
    block, slot = divmod(turn, width) if marches else divmod(turn, own_blocks)[::-1]
    rows[first_block + block, slot] = order
    count = np.bincount(group_of_cell, blocks_of_cell).astype(int)
    observed, conditions = observation.pack(design, rows, choice < 0)
    # Few sizes mean few kernels, but each of a varying drift's conditions costs a solve.
    conditions = -(-conditions // 8) * 8
    if conditions and not marches:
        conditions = 1 << (conditions - 1).bit_length()
    responses = np.where(rows < 0, np.nan, rt[rows]), np.where(rows < 0, 0, counted[rows])
    return Blocks(
        rows,
        np.where(rows < 0, rows[:, :1], rows),
        np.cumsum(count) - count,
        count,
        conditions and max(conditions, like.conditions if like else 0),
        np.concatenate([np.stack(responses, 1), observed], 1),
    )
