"""Trials packed into blocks of one width, so that one compiled kernel serves every group.

The trials of a block share a group, a start and a noise level, and so one solve. Any time-outs
come first.
"""

from dataclasses import dataclass

import numpy as np

from jaxattn.tables.table import InputError

_WIDTHS = (16, 128, 512, 2048, 8192, 32768)
_SOLVE_COST_IN_TRIALS = 1000
MOST_CELLS = 2000


@dataclass(frozen=True)
class Blocks:
    """Row numbers by block, with -1 as padding. A group's blocks are consecutive."""

    rows: np.ndarray
    filled: np.ndarray  # padded with a real row instead, so that its parameters are valid
    first: np.ndarray
    count: np.ndarray
    late_slots: int  # enough to hold any block's time-outs

    def of_groups(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the blocks of each entry of `groups`: the entry's index, and the block."""
        owner = np.repeat(np.arange(groups.size), self.count[groups])
        return owner, self.first[groups][owner] + _rank_within(self.count[groups])


def _rank_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of consecutive runs of these sizes."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def pack(
    group_of_trial: np.ndarray, geometry: list[np.ndarray], timed_out: np.ndarray, by_paths: bool
) -> Blocks:
    """Pack trials, given the design matrices of the parameters that need their own solve."""
    cell = group_of_trial
    if geometry:
        cell = np.unique(np.column_stack([cell, *geometry]), axis=0, return_inverse=True)[1].ravel()
    order, sizes = np.lexsort((~timed_out, cell)), np.bincount(cell)
    group_of_cell = group_of_trial[order[np.cumsum(sizes) - 1]]
    if (most := np.bincount(group_of_cell).max()) > MOST_CELLS:
        raise InputError(
            f"--start, --start-range and --noise take {most:,} values in one group, and each "
            f"needs its own solve. The limit is {MOST_CELLS:,}: round their covariates."
        )

    overhead = 1 if by_paths else _SOLVE_COST_IN_TRIALS
    width = min(_WIDTHS, key=lambda w: (-(-sizes // w)).sum() * (overhead + w))
    blocks_of_cell = -(-sizes // width)
    rows = np.full((blocks_of_cell.sum(), width), -1)
    turn, own_blocks = _rank_within(sizes), np.repeat(blocks_of_cell, sizes)
    first_block = np.repeat(np.cumsum(blocks_of_cell) - blocks_of_cell, sizes)
    rows[first_block + turn % own_blocks, turn // own_blocks] = order
    count = np.bincount(group_of_cell, blocks_of_cell).astype(int)
    late_slots = -(-int((timed_out[rows] & (rows >= 0)).sum(1).max()) // 8) * 8
    filled = np.where(rows < 0, rows[:, :1], rows)
    return Blocks(rows, filled, np.cumsum(count) - count, count, late_slots)
