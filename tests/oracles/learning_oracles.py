"""Slow, plain second methods for optimal learning. None shares code with the package."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
from scipy import optimize, signal, stats

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/learning.json").read_text())


def knowledge_gradient(mean, covariance, noise, some=None):
    """Integrate the highest line by Gauss-Legendre, between all the points where two cross."""
    places, weights = np.polynomial.legendre.leggauss(12)
    found = []
    for x in some or range(mean.size):
        row = covariance[x]
        slopes = row / np.sqrt(row[x] + noise[x]) if row[x] > 0 else 0 * row
        with np.errstate(all="ignore"):
            crossings = ((mean[:, None] - mean) / (slopes - slopes[:, None])).ravel()
        edges = np.union1d(crossings[np.abs(crossings) < 12], np.linspace(-12, 12, 49))
        half = np.diff(edges)[:, None] / 2
        z = edges[:-1, None] + half * (1 + places)
        best = mean.argmax()
        heights = ((mean - mean[best]) + (slopes - slopes[best]) * z[..., None]).max(-1)
        found.append((heights * stats.norm.pdf(z) * half * weights).sum())
    return np.array(found)


def posterior(mean, covariance, alternatives, values, noise):
    """Condition on all the measurements at once, through each alternative's average."""
    counts = np.bincount(alternatives, minlength=mean.size)
    seen = counts > 0
    averages = np.bincount(alternatives, values, mean.size)[seen] / counts[seen]
    total = covariance[np.ix_(seen, seen)] + np.diag((noise / np.maximum(counts, 1))[seen])
    gain = np.linalg.solve(total, covariance[seen]).T
    return mean + gain @ (averages - mean[seen]), covariance - gain @ covariance[seen]


def gittins_bernoulli(a, b, discount, depth):
    """Find the reward at which retiring ties, over the whole triangle of states."""

    def gain(reward):
        later = np.maximum((a + np.arange(depth + 1)) / (a + b + depth) - reward, 0)
        later /= 1 - discount
        for pulls in reversed(range(depth)):
            p = (a + np.arange(pulls + 1)) / (a + b + pulls)
            going_on = p - reward + discount * (p * later[1:] + (1 - p) * later[:-1])
            later = np.maximum(going_on, 0)
        return going_on[0]

    return optimize.brentq(gain, a / (a + b), 1, xtol=1e-13)


def gittins_normal(count, discount, depth, spacing):
    """Induct on a uniform grid of means, for unit noise. The error is of order spacing^2."""
    half = int(9 / np.sqrt(count) / spacing)
    means = np.arange(-half, half + 1) * spacing
    later = np.maximum(means, 0) / (1 - discount)
    for n in count + np.arange(depth)[::-1]:
        spread = 1 / np.sqrt(n * (n + 1)) / spacing
        reach = int(8 * spread) + 1
        weights = stats.norm.pdf(np.arange(-reach, reach + 1) / spread)
        padded = np.pad(later, reach, "reflect", reflect_type="odd")
        going_on = means + discount * signal.fftconvolve(padded, weights / weights.sum(), "valid")
        later = np.maximum(going_on, 0)
    return -np.interp(0, going_on, means)


def bellman(a, b, budget, online, discount=1.0, policy=None):
    """Recurse over every history. `policy(a, b)` gives the chance of each choice."""

    @functools.cache
    def value(a, b, left):
        means = np.divide(a, np.add(a, b))
        if not left:
            return 0 if online else means.max()
        choices = []
        for p, one in zip(means, np.eye(len(a)), strict=True):
            won, lost = value(tuple(a + one), b, left - 1), value(a, tuple(b + one), left - 1)
            later = p * won + (1 - p) * lost
            choices.append(p + discount * later if online else later)
        return max(choices) if policy is None else policy(np.array(a), np.array(b)) @ choices

    return value(tuple(a), tuple(b), budget)


def secretary(candidates, skip):
    """Try every order."""
    orders = list(itertools.permutations(range(candidates)))
    wins = 0
    for order in orders:
        bar = max(order[:skip], default=-1)
        wins += next((rank for rank in order[skip:] if rank > bar), None) == candidates - 1
    return wins / len(orders)
