"""An oracle that lists every outcome and minimises over histories, one step at a time.

It has no beliefs, no matrix powers and no grid.
"""

import itertools

import numpy as np

from jaxattn import deadline

COSTS = ("false_alarm_cost", "miss_cost", "delay_cost", "event_cost", "sample_cost")


def random_problem(seed, states=3, horizon=4, waived=False):
    """Return a problem in which sampling tends to pay. Odd seeds have impossible moves."""
    random = np.random.default_rng(seed)
    kernels = random.dirichlet(np.full(states, 2.0), (2, states))
    hazard = random.uniform(0, 0.1, states)
    if seed % 2:
        kernels[[0, 1], random.integers(states, size=2), random.integers(states, size=2)] = 0
        hazard[random.integers(states)] = seed % 4 == 1
    costs = np.array([10, 10, 0.05, 6, 0.1]) * np.exp(random.normal(0, [0.5, 0.5, 1.2, 1.2, 1]))
    return deadline.Problem(
        *(kernels / kernels.sum(-1, keepdims=True)),
        hazard,
        horizon,
        delay_waived_on_event=waived,
        **dict(zip(COSTS, costs.tolist(), strict=True)),
    )


def outcomes(problem, prior, state):
    """Return each outcome's chance, hypothesis, path, and step of the event (inf if none)."""
    kernels, hazard = np.array([problem.kernel_0, problem.kernel_1]), np.asarray(problem.hazard)
    horizon, rows = problem.horizon, []
    for truth, steps in [(0, horizon), *((1, steps) for steps in range(horizon + 1))]:
        for tail in itertools.product(range(problem.states), repeat=steps):
            path = np.array([state, *tail])
            chance = (prior if truth else 1 - prior) * kernels[truth, path[:-1], path[1:]].prod()
            if truth:
                chance *= (1 - hazard[path[:-1]]).prod() * (steps == horizon or hazard[path[-1]])
            event = steps + 1 if steps < horizon else np.inf
            rows.append((chance, truth, np.pad(path, (0, horizon - steps)), event))
    return tuple(map(np.array, zip(*rows, strict=True)))


def least_risk(problem, prior, state, interval=None):
    chance, truth, paths, event = outcomes(problem, prior, state)
    false_alarm, miss, delay, event_cost, sample = (float(getattr(problem, c)) for c in COSTS)

    def best(possible, time, last):
        mass_0, mass_1 = (chance[possible][truth[possible] == h].sum() for h in (0, 1))
        stop = delay * time * (mass_0 + mass_1) + min(miss * mass_1, false_alarm * mass_0)
        if time == problem.horizon or not possible.size:
            return stop
        ended, alive = possible[event[possible] == time + 1], possible[event[possible] > time + 1]
        price = event_cost + (not problem.delay_waived_on_event) * delay * (time + 1)
        onward = best(alive, time + 1, last)
        if interval in (None, time + 1 - last):
            seen = (alive[paths[alive, time + 1] == y] for y in range(problem.states))
            looking = sum(best(part, time + 1, time + 1) for part in seen)
            onward = min(onward, sample * chance[alive].sum() + looking)
        return min(stop, price * chance[ended].sum() + onward)

    return best(np.flatnonzero(chance > 0), 0, 0)
