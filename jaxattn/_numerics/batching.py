"""How much work runs at once. Every batch size is decided here.

A CPU is quickest on what fits its cache. On an accelerator a launch costs microseconds whatever it
does, so it takes all that fits in a share of its memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxattn._numerics import devices

# This leaves room for a caller's own arrays, and for a `vmap` around the batch.
_SHARE_OF_MEMORY, _MOST_BYTES = 1 / 8, 5e9


class Work(NamedTuple):
    """A kind of work, by its smallest unit."""

    on_cpu: int  # the units that a CPU takes at once
    bytes: int  # a generous figure for what one holds in float64, with any gradient


SOLVE = Work(32, 400_000)  # of a built-in curved boundary, at resolution 1
DENSITY = Work(1 << 18, 160)  # at one time, from one start
DISTRIBUTION = Work(256, 400_000)  # of the decision times under one drift
MARCH = Work(32, 220_000)  # one trial of a varying drift, at resolution 1
SHORT_MARCH = Work(32, 50_000)  # one that takes a single step between its drift's switches
DRAW = Work(8192, 24)
PATH = Work(8192, 100)
STEERED_STEP = Work(2048 * 32, 40)  # of one path of the simulated likelihood
PRIOR_ENTRY = Work(1 << 12, 80)  # of a covariance, in attention
DESCENT_ENTRY = Work(1 << 11, 80)  # the same in a search, where all wait for the slowest
BELIEF_ENTRY = Work(1 << 15, 200)  # of a belief, or of a table that a learning rule fills
INDEX_ENTRY = Work(1 << 15, 6)  # of the tables behind a Bernoulli Gittins index
SITUATION_ENTRY = Work(1 << 16, 200)  # one time and state of a question about a deadline
POLICY_ENTRY = Work(1, 80)  # one time, state and belief before a deadline
PLAN = Work(256, 2_000_000)  # that takes a sample, in each of a batch of those problems
# A study's copies are drawn and packed on the host, so these bytes are far more than a trial holds.
RESAMPLED_TRIAL = Work(250_000, 1000)
# A fit's work is counted in plain trials, each of which is one closed-form density.
FITTED_TRIAL = Work(4096, 400)
TURN_TRIAL = Work(12_000, 1000)  # in the first turn of a fit that keeps its finished groups
BRIEF = 2048  # densities or draws that take a few milliseconds even if they are not optimised
BRIEF_FIT = 500_000  # plain trials, over all calls, that then take a few tenths of a second
_FILLS_A_LAUNCH = 1 << 21  # plain trials, under which an accelerator's time hardly falls
_PASSES = 16  # of that many lanes, in one call
_MOST_TASKS, _FILLS_A_TASK = 256, 4_000_000
# On a CPU: the work that is worth another thread, and that of a call that Ctrl-C waits for.
_LEAST_WORK, _MOST_WORK = 1024, 1 << 18


def budget() -> float:
    """Return the bytes that one batch may hold on an accelerator."""
    return min(_SHARE_OF_MEMORY * devices.device_bytes(), _MOST_BYTES)


def is_too_large(memory: Any) -> bool:
    """Say whether a compiled program, by its `memory_analysis`, needs half of the device."""
    return bool(memory) and memory.temp_size_in_bytes > devices.device_bytes() / 2


def at_once(work: Work, units: int = 1) -> int:
    """Return how many items run together, if each is this many units of the work."""
    most = budget() / work.bytes if devices.on_accelerator() else work.on_cpu
    return max(int(most // max(units, 1)), 1)


def evenly(count: int, most: int) -> int:
    """Return the size of equal batches that cover `count`. A CPU is far slower at odd sizes."""
    size = math.ceil(count / math.ceil(count / most))
    return min(math.ceil(size / 128) * 128, most, count)


def padded_length(count: int) -> int:
    """Return the length at which to run this many trials, so that similar counts share a kernel."""
    if not 32 < count <= 1 << 16:
        return count
    # Past a few thousand, the padding's own time would show.
    step = 1 << (count - 1).bit_length() - (0 if count <= 4096 else 2)
    return math.ceil(count / step) * step


def steps_in_pass() -> int:
    """Return how many steps a loop of unknown length takes before it looks whether to end."""
    return 4 if devices.on_accelerator() else 1


def envelopes_at_once(lines: int) -> int:
    """Return how many correlated knowledge gradients are found together."""
    if devices.on_accelerator():
        return at_once(BELIEF_ENTRY, lines)
    # Wide blocks are shared among threads, which pays only for a large covariance.
    return 56 if lines <= 512 else 160


def blocks_at_once(work: int) -> int:
    """Return how many blocks of a study run together in a likelihood that is one program."""
    return at_once(FITTED_TRIAL, work) if devices.on_accelerator() else 16


def _power_of_two_up_to(count: float) -> int:
    return 1 << (max(int(count), 1).bit_length() - 1)


def lanes_in_pass(work: int, blocks: float) -> int:
    """Return how many of a fit's lanes run as one batch, given each one's work in plain trials.

    `blocks` is how many each device has. Most rounds of a search have few points left, so a batch
    is only a small share of those. On a CPU a loop over lanes runs nearly as fast as a batch, is
    ready much sooner, and wastes nothing.
    """
    if not devices.on_accelerator():
        return 1
    wanted = max(_FILLS_A_LAUNCH / work, blocks / 8)
    return _power_of_two_up_to(min(wanted, at_once(FITTED_TRIAL, work)))


def lanes_in_call(width: int, batch: int, blocks: float) -> int:
    """Return how many lanes of this many trials a device takes in one call of a fit's kernel."""
    # In a large study, the cores would otherwise queue for Python between short calls.
    on_cpu = max(FITTED_TRIAL.on_cpu * (8 if blocks >= 1024 else 1) // width, 1)
    if not devices.on_accelerator():
        return on_cpu
    most = min(_PASSES * batch, at_once(FITTED_TRIAL, width))
    return _power_of_two_up_to(max(most, batch, on_cpu))


def lanes_for_a_core(work: int, blocks: int, lanes: int, cores: int) -> int:
    """Return how many of a call's lanes a CPU uses, so that its cores finish together."""
    most = min(max(_MOST_WORK // work, 1), lanes)
    calls = cores * math.ceil(blocks / (most * cores))
    return min(max(math.ceil(blocks / calls), _LEAST_WORK // work), most)


def rows_for_a_core(rows: int, chunks: float) -> int:
    """Return how many rows of an eager batch of this many chunks a core takes at once."""
    # Counting the cores reads a file, which a small batch should not wait for.
    if (worth := int(chunks // 16)) < 2 or (used := min(devices.cores(), worth)) < 2:
        return rows
    return math.ceil(rows / (used * math.ceil(chunks / (1024 * used))))


def sweep_limits(platform: str, memory: float) -> tuple[float, int, int]:
    """Return the most bytes, numbers computed and points in a batch of a sweep."""
    if platform == "cpu":
        return min(memory, 1 << 24), 1 << 31, 1 << 15
    return memory, 1 << 39, 1 << 20


def tasks(work: float, accelerators: Sequence[int]) -> int:
    """Return how many tasks a cluster makes of a fit of this many plain trials.

    `accelerators` has the number of devices of each worker that has any. Each such worker gets a
    task, and a second only once they are full.
    """
    if not accelerators:
        return _MOST_TASKS
    rounds = math.ceil(work / (_FILLS_A_TASK * sum(accelerators)))
    return min(rounds * len(accelerators), _MOST_TASKS)


def problems_at_once(count: int) -> int:
    """Return how many of these minimisations take their steps together, as one of few sizes."""
    if devices.on_accelerator():
        return 2048 if count <= 8192 else 32_768
    return 64 if count <= 4096 else 1024
