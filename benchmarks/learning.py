"""Knowledge gradients and Gittins tables beside NumPy, and UCB1 beside MABWiser."""

import json
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks.harness import Row, in_new_process, median_time, missing, once, verdict
from jaxattn import learning

_NOISE = 0.5
_CHANCES = np.linspace(0.1, 0.9, 10)
_STEPS, _REPLICATIONS = 1000, 2000


def _timed(work: str, call: Callable[[], object], repeats: int) -> Row:
    def run() -> object:
        return jax.block_until_ready(call())

    first, seconds = once(run), median_time(run, repeats)
    return Row(work, seconds, max(first - seconds, 0))


def prior(size: int, shape: str) -> tuple[np.ndarray, np.ndarray]:
    """Return means and a smooth covariance. Concave means keep the most lines in play."""
    random, place = np.random.default_rng(0), np.linspace(0, 1, size)
    means = {
        "random": 0.3 * random.normal(size=size),
        "wavy": np.sin(7 * place) + 0.5 * np.sin(19 * place),
        "concave": -((place - 0.4) ** 2),
    }
    return means[shape], np.exp(-((place[:, None] - place) ** 2) / 0.02)


def _numpy_log_gradient(mean: np.ndarray, row: np.ndarray, variance: float) -> float:
    """Frazier, Powell and Dayanik's algorithm. Its inner loop is on lists, which are quickest."""
    from scipy.special import erfcx

    slopes = row / math.sqrt(variance + _NOISE)
    order = np.lexsort((mean, slopes))
    order = order[np.append(np.diff(slopes[order]) > 0, True)]
    a, b = mean[order].tolist(), slopes[order].tolist()
    kept, starts = [0], [-math.inf]
    for i in range(1, len(a)):
        while (start := (a[kept[-1]] - a[i]) / (b[i] - b[kept[-1]])) <= starts[-1]:
            del kept[-1], starts[-1]
        kept.append(i)
        starts.append(start)
    z = np.minimum(np.abs(starts[1:]), 1e6)
    logs = np.log1p(-z * math.sqrt(math.pi / 2) * erfcx(z / math.sqrt(2))) - z * z / 2
    logs += np.log(np.diff(slopes[order[kept]]))
    return logs.max() + math.log(np.exp(logs - logs.max()).sum() / math.sqrt(2 * math.pi))


def _gradients(size: int, shape: str) -> Row:
    belief = learning.Correlated(*prior(size, shape))
    work = f"All knowledge gradients, {size:,} alternatives, {shape} means"
    return _timed(
        work, lambda: learning.log_knowledge_gradient(belief, _NOISE), 21 if size < 1000 else 3
    )


def _gradients_beside_numpy(shape: str) -> Iterator[Row]:
    ours, (mean, covariance) = _gradients(300, shape), prior(300, shape)
    if note := missing("scipy"):
        yield from (ours, Row("The same in NumPy", verdict=note))
        return

    def loop() -> list[float]:
        return [_numpy_log_gradient(mean, row, row[x]) for x, row in enumerate(covariance)]

    found = learning.log_knowledge_gradient(learning.Correlated(mean, covariance), _NOISE)
    ours.error = float(np.max(np.abs(found - np.array(loop())) / np.maximum(1, np.abs(found))))
    theirs = Row("The same in NumPy", median_time(loop, 5))
    ratio = theirs.seconds / ours.seconds
    ours.verdict = verdict(f"{ratio:.1f}x faster; at least 10x", ratio >= 10)
    yield from (ours, theirs)


def time_large(size: int) -> None:
    """Print the times of a large problem. This has a process of its own."""
    jax.config.update("jax_enable_x64", True)
    row = _gradients(size, "concave")
    print(json.dumps([row.work, row.seconds, row.compiling]))


def _scaling() -> Iterator[Row]:
    small = _gradients(300, "concave").seconds
    program = "from benchmarks.learning import time_large; time_large(3000)"
    _, peak, printed = in_new_process(["-c", program], {})
    row, most = Row(*json.loads(printed), peak), 100 * math.log(3000) / math.log(300)
    growth = row.seconds / small
    row.verdict = verdict(
        f"{growth:.0f}x the time of 300; at most {most:.0f}x (M^2 log M), and under 2 GB",
        growth <= most and peak < 2e9,
    )
    yield row


def _mabwiser(steps: int) -> float:
    """Run UCB1 for one replication, and return its regret."""
    from mabwiser.mab import MAB, LearningPolicy

    arms, draws = list(range(10)), np.random.default_rng(0).random(steps).tolist()
    chances, bandit = _CHANCES.tolist(), MAB(arms, LearningPolicy.UCB1(alpha=1.0))
    bandit.fit(arms, [int(draws[arm] < chances[arm]) for arm in arms])
    earned = sum(chances)
    for draw in draws[10:]:
        arm = bandit.predict()
        bandit.partial_fit([arm], [int(draw < chances[arm])])
        earned += chances[arm]
    return steps * max(chances) - earned


def _ucb1() -> Iterator[Row]:
    problem = learning.Problem(learning.Running.empty(10), _STEPS, truth=_CHANCES, online=True)

    def run() -> learning.Simulation:
        return learning.simulate(jax.random.key(0), problem, learning.UCB1(), _REPLICATIONS)

    ours = _timed(f"UCB1 on 10 arms, per step of {_REPLICATIONS:,} x {_STEPS:,}", run, 3)
    ours.seconds /= _STEPS * _REPLICATIONS
    theirs = Row("The same in MABWiser", verdict=missing("mabwiser"))
    if not theirs.verdict:
        regrets, regret = run().final["regret"], _mabwiser(_STEPS)
        theirs.seconds = median_time(lambda: _mabwiser(_STEPS), 3) / _STEPS
        theirs.verdict = f"regret {regret:.0f}; ours {regrets.mean():.0f}, sd {regrets.std():.0f}"
        ratio = theirs.seconds / ours.seconds
        ours.verdict = verdict(f"{ratio:,.0f}x the steps a second; at least 300x", ratio >= 300)
    yield from (ours, theirs)


def _numpy_bernoulli(size: int, discount: float) -> np.ndarray:
    """Backward induction with Newton's method, to our depth, for a whole table at once."""
    a, b = 1 + np.indices((size, size)).reshape(2, -1, 1)
    depth, reward, change = int(4 - 11 / math.log(discount)), a / (a + b), np.inf
    while np.max(change) > 1e-7:
        gain = ((a + np.arange(depth + 1)) / (a + b + depth) - reward) / (1 - discount)
        time = np.full_like(gain, 1 / (1 - discount))
        for pulls in reversed(range(depth)):
            p = (a + np.arange(pulls + 1)) / (a + b + pulls)
            gain, time = np.maximum(gain, 0), time * (gain > 0)
            gain = p - reward + discount * (gain[:, :-1] + p * np.diff(gain))
            time = 1 + discount * (time[:, :-1] + p * np.diff(time))
        change = gain / time
        reward = reward + change
    return reward.reshape(size, size)


def _numpy_normal(size: int, discount: float) -> np.ndarray:
    """Backward induction to our depth, by Gauss-Legendre quadrature above each boundary.

    It carries the value of being able to retire, in units of the next change in the mean.
    """
    from scipy.special import ndtr

    horizon, found = 1 / (1 - discount), []
    length = 8 + 6 * math.sqrt(horizon)
    places, weights = np.polynomial.legendre.leggauss(int(1.8 * length))
    heights, weights = (places + 1) * length / 2, weights * length / 2

    def option(y: np.ndarray, rho: float, edge: float, later: np.ndarray) -> np.ndarray:
        short = edge - y
        retiring = np.exp(-short * short / 2) - math.sqrt(2 * math.pi) * y * ndtr(short)
        going_on = np.exp(-((short[:, None] + rho * heights) ** 2) / 2) @ (weights * later)
        return discount * (horizon * retiring + rho * rho * going_on) / math.sqrt(2 * math.pi)

    boundary, values = 0.0, 0 * heights
    for n in range(size + int(2 - 12 / math.log(discount)), 0, -1):
        rho, change = math.sqrt(n / (n + 2)), 1.0
        stage = rho, rho * boundary, values
        while abs(change) > 1e-7:
            pair = boundary + np.array([0, 1e-6])
            gain, nearby = horizon * pair + option(pair, *stage)
            change = 1e-6 * gain / (nearby - gain)
            boundary -= change
        values = option(boundary + heights, *stage)
        found.append(-boundary / math.sqrt(n * (n + 1)))
    return np.array(found[::-1][:size])


def _gittins(kind: str, size: int, discount: float) -> Iterator[Row]:
    table, peer = {
        "Bernoulli": (learning.gittins_bernoulli_table, _numpy_bernoulli),
        "normal": (learning.gittins_normal_table, _numpy_normal),
    }[kind]
    count = size * size if kind == "Bernoulli" else size
    work = f"A table of {count:,} {kind} Gittins indices, discount {discount}"
    ours = _timed(work, lambda: table(size, discount), 3)
    theirs, found = Row("The same in NumPy", verdict=missing("scipy")), []
    if not theirs.verdict:
        theirs.seconds = once(lambda: found.append(peer(size, discount)))
        ours.error = float(np.abs(table(size, discount) - found[0]).max())
        ours.verdict = f"{theirs.seconds / ours.seconds:,.1f}x faster"
    yield from (ours, theirs)


def rows(quick: bool) -> Iterator[Row]:
    """Errors are the largest differences from the NumPy results."""
    for shape in ("random",) if quick else ("random", "wavy", "concave"):
        yield from _gradients_beside_numpy(shape)
    yield from _ucb1()
    if not quick:
        yield from _scaling()
        yield from _gittins("Bernoulli", 40, 0.9)
        yield from _gittins("Bernoulli", 10, 0.99)
        yield from _gittins("normal", 1000, 0.9)
        yield from _gittins("normal", 1000, 0.99)
