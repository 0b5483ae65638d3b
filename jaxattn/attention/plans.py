"""Plans that can be followed: shares of attention, constant by stages, and never negative.

The functions here take one concrete prior.
"""

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.checks import Requirement, enforce, on_host
from jaxattn.attention._prior import one_prior
from jaxattn.attention.exact import Path, accumulate, check_times, path
from jaxattn.attention.posterior import posterior_covariance
from jaxattn.attention.status import Status

_MOST_MYOPIC_STAGES_PER_SOURCE = 50


class Plan(eqx.Module):
    """From each of `starts` on, attention is split as that row of `shares`."""

    starts: Array
    shares: Array

    def __init__(self, starts: ArrayLike, shares: ArrayLike) -> None:
        self.starts, self.shares = as_parameter(starts), as_parameter(shares)

    def __check_init__(self) -> None:
        starts, shares = on_host((self.starts, self.shares))
        if starts.ndim != 1 or shares.ndim != 2 or len(shares) != len(starts) or not len(starts):
            raise ValueError(
                f"shares must have a row for each start, "
                f"but the shapes are {shares.shape} and {starts.shape}"
            )
        sums = shares.sum(1)
        enforce(
            [
                Requirement("starts[0]", starts[0], starts[0] == 0, "0"),
                Requirement("starts", starts[1:], starts[1:] >= starts[:-1], "in order"),
                Requirement("shares", shares, shares >= 0, "0 or more"),
                Requirement("each row's sum of shares", sums, abs(sums - 1) < 1e-4, "1"),
            ]
        )

    def at(self, t: ArrayLike) -> Array:
        """Return the attention paid to each source by each time t."""
        t = check_times(t)
        paid = accumulate(self.starts[:, None], self.shares[..., None], t.ravel())
        return paid.T.reshape(*t.shape, len(paid))


def solved_path(covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike) -> Path:
    """Return one prior's path, or raise if it could not be found."""
    found = path(*one_prior("a plan", covariance, weights=weights, noise=noise))
    if not found.converged:
        raise ValueError(Status(int(found.status)).message)
    return found


def optimal_plan(covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike = 1.0) -> Plan:
    """Return the uniformly optimal strategy, or raise ValueError if there is none."""
    found = solved_path(covariance, weights, noise)
    if not found.monotone:
        raise ValueError(
            "no uniformly optimal strategy exists: the best attention for a larger budget takes "
            "some back from a source. Use best_plan, or myopic_plan."
        )
    return myopic_from(found)


def myopic_plan(covariance: ArrayLike, weights: ArrayLike, noise: ArrayLike = 1.0) -> Plan:
    """Return the plan that lowers the variance as fast as it can at every moment.

    Each of its stages is the first stage of the path that begins at the posterior so far.
    """
    return myopic_from(solved_path(covariance, weights, noise))


def myopic_from(found: Path) -> Plan:
    """Return the myopic plan of a solved prior. If the path is monotone, that is the path."""
    ahead = on_host(found)
    if ahead.monotone:
        return Plan(ahead.starts[: ahead.stage_count], ahead.rates[: ahead.stage_count])
    starts, shares, paid, now = [], [], np.zeros_like(ahead.weights), 0.0
    instant = np.finfo(paid.dtype).eps ** 0.6
    for _ in range(_MOST_MYOPIC_STAGES_PER_SOURCE * paid.size):
        # Rounding breaks the ties that the last stage ended on, which adds stages of no length.
        ends = np.append(ahead.starts[1:], np.inf)
        stage = int(np.argmax(ends > instant * now))
        share = np.maximum(ahead.rates[stage], 0)
        starts.append(now)
        shares.append(share / share.sum())
        if np.isinf(ends[stage]):
            return Plan(np.array(starts, paid.dtype), np.array(shares))
        now, paid = now + ends[stage], paid + ends[stage] * shares[-1]
        posterior = _nearest_semi_definite(
            np.asarray(posterior_covariance(found.covariance, paid, found.noise))
        )
        ahead = on_host(solved_path(posterior, found.weights, found.noise))
    raise ValueError("the myopic plan does not settle; the covariance is too nearly singular")


def _nearest_semi_definite(covariance: np.ndarray) -> np.ndarray:
    """Undo rounding that has taken a singular posterior just below semi-definite."""
    spread = np.sqrt(np.maximum(np.diag(covariance), np.finfo(covariance.dtype).tiny))
    values, vectors = np.linalg.eigh(covariance / spread / spread[:, None])
    root = spread[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    return covariance if values[0] >= 0 else root @ root.T
