"""Optimal attention per prior, beside SciPy's SLSQP, CVXPY and scikit-learn's LARS."""

import json
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, in_new_process, median_time, missing, once, verdict
from jaxattn import attention

_PRIORS = 4096
_TARGETS = {(10, "solve"): 150, (10, "path"): 150}
Peer = Callable[[np.ndarray, np.ndarray, float], np.ndarray]


def priors(count: int, size: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Wishart covariances, positive weights, and budgets of about one unit a source."""
    random = np.random.default_rng(seed)
    root = random.normal(size=(count, size, size + 2))
    budgets = size * np.exp(random.uniform(-2, 1, count))
    return root @ root.swapaxes(1, 2) / size, random.uniform(0.2, 2, (count, size)), budgets


def _variance_and_gradient(
    paid: np.ndarray, precision: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    gain = np.linalg.solve(precision + np.diag(paid), weights)
    return weights @ gain, -(gain**2)


def _worst_gap(
    covariances: np.ndarray, weights: np.ndarray, budgets: np.ndarray, found: np.ndarray
) -> float:
    gaps = []
    for covariance, vector, budget, paid in zip(covariances, weights, budgets, found, strict=False):
        variance, gradient = _variance_and_gradient(paid, np.linalg.inv(covariance), vector)
        gaps.append(abs(paid @ gradient - budget * gradient.min()) / variance)
    return float(np.max(gaps))


def _slsqp(covariance: np.ndarray, weights: np.ndarray, budget: float) -> np.ndarray:
    from scipy.optimize import minimize

    ones = np.ones(weights.size)
    # A tighter tolerance takes several times as long, and hardly narrows the gap.
    return minimize(
        _variance_and_gradient,
        budget * ones / weights.size,
        (np.linalg.inv(covariance), weights),
        method="SLSQP",
        jac=True,
        bounds=[(0, None)] * weights.size,
        constraints={"type": "eq", "fun": lambda q: q.sum() - budget, "jac": lambda q: ones},
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x


def _cvxpy(covariance: np.ndarray, weights: np.ndarray, budget: float) -> np.ndarray:
    """Solve the problem as a quadratic program, which is far faster than as a semidefinite one."""
    import cvxpy

    w = cvxpy.Variable(weights.size)
    misfit = cvxpy.quad_form(weights - w, covariance, assume_PSD=True)
    problem = cvxpy.Problem(cvxpy.Minimize(misfit + cvxpy.square(cvxpy.norm1(w)) / budget))
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-9, tol_gap_rel=1e-9)
    return budget * np.abs(w.value) / np.abs(w.value).sum()


def _lars(covariance: np.ndarray, weights: np.ndarray, _: float) -> np.ndarray:
    from sklearn.linear_model import lars_path_gram

    prices, _, coefficients = lars_path_gram(
        covariance @ weights, covariance, n_samples=1, method="lasso", max_iter=10**5
    )
    return np.vstack([prices, coefficients])


def _lars_at(found: np.ndarray, budget: float) -> np.ndarray:
    price = np.interp(0, (np.abs(found[1:]).sum(0) - budget * found[0]), found[0])
    return np.abs([np.interp(price, found[0, ::-1], row[::-1]) for row in found[1:]]) / price


def _peer(work: str, module: str, peer: Peer, problems: tuple[np.ndarray, ...], count: int) -> Row:
    if note := missing(module):
        return Row(work, verdict=note)
    some, found = list(zip(*problems, strict=True))[:count], []
    with warnings.catch_warnings(action="ignore"):
        peer(*next(zip(*priors(1, 3), strict=True)))
        try:
            seconds = once(lambda: found.extend(peer(*problem) for problem in some)) / len(some)
        except Exception as error:  # a peer's failure is a result, and must not lose the others
            return Row(work, verdict=f"failed: {type(error).__name__}")
    if peer is _lars:
        found = [_lars_at(path, problem[2]) for path, problem in zip(found, some, strict=True)]
    return Row(work, seconds, error=_worst_gap(*problems, np.array(found)))


def _size(size: int, count: int, peer_count: int, with_cvxpy: bool) -> Iterator[Row]:
    problems = priors(count, size)
    covariances, weights, budgets = map(jnp.asarray, problems)
    calls = {
        "solve": (lambda: attention.solve(covariances, weights, budgets), "SLSQP", "scipy", _slsqp),
        "path": (lambda: attention.path(covariances, weights), "lars_path_gram", "sklearn", _lars),
    }
    title = f"{size} attributes, per prior of {count:,}"
    for name, (call, peer_name, module, peer) in calls.items():

        def run(call: Callable[[], object] = call) -> object:
            return jax.block_until_ready(call())

        compiling, seconds = once(run), median_time(run, 9) / count
        found = call().attention if name == "solve" else call().at(budgets)
        ours = Row(
            f"{title}: {name}", seconds, compiling, error=_worst_gap(*problems, np.asarray(found))
        )
        theirs = _peer(f"{title}: {peer_name}", module, peer, problems, peer_count)
        if theirs.seconds:
            ratio, target = theirs.seconds / seconds, _TARGETS.get((size, name), 1)
            ours.verdict = verdict(f"{ratio:,.1f}x faster; at least {target}x", ratio >= target)
        yield from (ours, theirs)
    if with_cvxpy:
        yield _peer(f"{title}: CVXPY", "cvxpy", _cvxpy, problems, min(peer_count, 50))


def time_million(name: str) -> None:
    """Print the seconds for a million priors, and the failures. This has a process of its own."""
    jax.config.update("jax_enable_x64", True)
    covariances, weights, budgets = priors(1000, 10)
    # A thousand priors, each with a thousand different additions to its diagonal.
    ridge = np.linspace(0, 0.5, 1000)[:, None, None, None] * np.eye(10)
    covariances = jax.jit(jnp.add)(covariances, ridge).block_until_ready()
    arguments = (covariances, weights, budgets) if name == "solve" else (covariances, weights)
    results = []
    seconds = once(
        lambda: results.append(jax.block_until_ready(getattr(attention, name)(*arguments)))
    )
    print(json.dumps([seconds, int(np.count_nonzero(results[0].status))]))


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        yield from _size(10, _PRIORS, 100, with_cvxpy=False)
        return
    for size, count, peer_count in (
        (3, _PRIORS, 500),
        (10, _PRIORS, 500),
        (30, _PRIORS, 100),
        (500, 1, 1),
    ):
        yield from _size(size, count, peer_count, with_cvxpy=True)
    for name in ("solve", "path"):
        program = f"from benchmarks.attention import time_million; time_million({name!r})"
        _, peak, printed = in_new_process(["-c", program], {})
        seconds, failures = json.loads(printed)
        target = verdict(f"{failures} failed; under 4 GB", peak < 4e9 and not failures)
        yield Row(
            f"A million priors with 10 attributes, compiling included: {name}",
            seconds,
            None,
            peak,
            None,
            target,
        )
