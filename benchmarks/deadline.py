"""Testing under a deadline, beside two NumPy solvers. The error is the gap between the bounds."""

import json
import math
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import deadline_numpy
from benchmarks.harness import Row, in_new_process, median_time, once, verdict
from jaxattn import deadline

_TARGET, _GAP, _MEMORY = 10, 1e-3, 2e9
_SIZES = ((5, 100), (20, 100), (40, 100), (10, 25), (10, 400), (10, 800))


def walk(states: int, horizon: int) -> deadline.Problem:
    """A marker that tends down under hypothesis 0, and up, where the hazard is, under 1."""

    def kernel(up: float, down: float) -> np.ndarray:
        moves = up * np.eye(states, k=1) + down * np.eye(states, k=-1)
        return moves + np.diag(1 - moves.sum(1))

    return deadline.Problem(
        kernel(0.1, 0.2),
        kernel(0.2, 0.1),
        0.03 * np.linspace(0, 1, states) ** 2,
        horizon,
        false_alarm_cost=40,
        miss_cost=100,
        delay_cost=0.05,
        event_cost=150,
        sample_cost=0.5,
    )


def dense(states: int, horizon: int) -> deadline.Problem:
    """Random kernels, in which any state may follow any other."""
    random = np.random.default_rng(0)
    kernels = 0.7 * np.eye(states) + 0.3 * random.dirichlet(np.full(states, 3), (2, states))
    return deadline.Problem(
        *kernels,
        random.uniform(0, 0.02, states),
        horizon,
        false_alarm_cost=10,
        miss_cost=12,
        delay_cost=0.01,
        event_cost=14,
        sample_cost=0.1,
    )


def _ours(work: str, problem: deadline.Problem, repeats: int, **options: float) -> Row:
    gaps = []

    def run() -> None:
        gaps.append(float(jax.block_until_ready(deadline.solve(problem, **options)).gap))

    first, seconds = once(run), median_time(run, repeats)
    return Row(work, seconds, first - seconds if first > seconds + 1 else None, error=gaps[0])


def _against_numpy(name: str, problem: deadline.Problem, quick: bool) -> Iterator[Row]:
    title = f"Deadline, 10 states and 100 steps, {name}"
    ours, policy = _ours(f"{title}: solve", problem, 9), deadline.solve(problem)
    if not quick:
        # Between the grid's beliefs as well as at them.
        lower, upper = policy.bounds(np.linspace(0.001, 0.999, 999)[:, None], np.arange(10))
        ours.error = float(np.max(1 - lower / upper, initial=ours.error))
    odds, peers = np.asarray(policy.plans.grid.odds), []
    for label, peer in (
        ("NumPy, interpolating at every delay", deadline_numpy.textbook),
        ("our method in NumPy", deadline_numpy.ported),
    ):
        found = []
        seconds = median_time(
            lambda f=peer, to=found: to.append(f(problem, odds)), 1 if quick else 3
        )
        lower, upper = found[0]
        peers.append(Row(f"{title}: {label}", seconds, error=float((1 - lower / upper).max())))
    ratio = peers[0].seconds / ours.seconds
    text = f"{ratio:.1f}x faster; at least {_TARGET}x, with bounds within 0.1%"
    ours.verdict = verdict(text, ratio >= _TARGET and ours.error <= _GAP)
    peers[1].verdict = f"solve is {peers[1].seconds / ours.seconds:.1f}x faster"
    yield from (ours, *peers)


def time_sweep() -> None:
    """Print the seconds, the widest gap and the failures. This has a process of its own."""
    jax.config.update("jax_enable_x64", True)
    costs = {
        "sample_cost": np.geomspace(0.2, 5, 40)[:, None],
        "miss_cost": np.linspace(50, 150, 25),
    }
    found = []
    seconds = once(
        lambda: found.append(jax.block_until_ready(deadline.sweep(walk(10, 100), 0.3, 2, **costs)))
    )
    gap = float((1 - found[0].lower / found[0].risk).max())
    print(json.dumps([seconds, gap, int(np.count_nonzero(found[0].status))]))


def rows(quick: bool) -> Iterator[Row]:
    problem = walk(10, 100)
    yield from _against_numpy("a walk", problem, quick)
    if quick:
        return
    yield from _against_numpy("dense kernels", dense(10, 100), quick)

    gradient = jax.jit(jax.grad(lambda problem: deadline.solve(problem).risk(0.3, 2)))

    def differentiate() -> object:
        return jax.block_until_ready(gradient(problem))

    compiling = once(differentiate)
    work = "Deadline, the walk: solve, with the gradient in kernels, hazards and costs"
    yield Row(work, median_time(differentiate, 3), compiling)
    for states, horizon in _SIZES:
        work = f"Deadline, a walk of {states} states and {horizon:,} steps, on 512 beliefs: solve"
        yield _ours(work, walk(states, horizon), 1, points=512, tolerance=math.inf)

    program = "from benchmarks.deadline import time_sweep; time_sweep()"
    _, peak, printed = in_new_process(["-c", program], {})
    seconds, gap, failures = json.loads(printed)
    met = peak < _MEMORY and gap <= _GAP and not failures
    work = "Deadline, the walk: a sweep over 1,000 cost settings, compiling included"
    yield Row(work, seconds, None, peak, gap, verdict(f"{failures} failed; under 2 GB", met))
