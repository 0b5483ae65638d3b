"""The optimiser's variables for across-trial variabilities.

A term is linear in its own variables z. For a variability with no formula the search moves u
instead, with z^2 = u^2 + 2*k*u. The likelihood is even in z, and so flat at 0, which would trap a
search or a profile there. In u it has a slope.

The range of non-decision time can be at most twice its centre. So its z is relative to the least
centre on any trial, which turns that limit into a box.
"""

from typing import NamedTuple

import numpy as np

KNEE = 0.1  # k, in the variability's natural size
LEAST = 1e-4  # of z, where dz/du is still finite
# The least of several centres has a corner where two are equal. This rounds it off within 0.2%.
_SHARPNESS = 500


def to_search(z: np.ndarray | float) -> np.ndarray:
    """Return the u for a z."""
    return np.hypot(z, KNEE) - KNEE


def _from_search(u: np.ndarray) -> np.ndarray:
    return np.sqrt(u * (u + 2 * KNEE))


class RelativeRange(NamedTuple):
    """The place of the range among the variables, and the centres that limit it."""

    variable: int
    centre_variables: slice
    typical: np.ndarray  # each group's centre, roughly
    weights: np.ndarray  # groups by trials by those variables, in units of that

    def least_centre(self, groups: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a smooth lower bound on the centres, and its gradient."""
        weights = self.weights[groups]
        centres = np.einsum("pti,pi->pt", np.nan_to_num(weights), x[:, self.centre_variables])
        centres = np.where(np.isnan(weights[..., 0]), np.inf, np.maximum(centres, 1e-300))
        least = centres.min(1, keepdims=True)
        shrink = ((least / centres) ** _SHARPNESS).sum(1, keepdims=True) ** (-1 / _SHARPNESS)
        slopes = (shrink * least / centres) ** (_SHARPNESS + 1)
        smooth = np.where(least > 1e-13, shrink * least, 0)[:, 0]
        return smooth, np.einsum("pt,pti->pi", slopes, np.nan_to_num(weights))


def extreme_trials(weights: list[np.ndarray]) -> np.ndarray:
    """Keep each group's trials that weigh some variable most or least. The padding is NaN."""
    kept = [np.unique(w[np.r_[w.argmin(0), w.argmax(0)]].round(13), axis=0) for w in weights]
    most = max(map(len, kept))
    return np.array([np.pad(w, [(0, most - len(w)), (0, 0)], constant_values=np.nan) for w in kept])


class Reparameterisation(NamedTuple):
    """The map from the search's variables to those in which the terms are linear."""

    softened: np.ndarray  # the variables that are a u
    relative: RelativeRange | None

    def of_groups(self, groups: np.ndarray) -> "Reparameterisation":
        own = self.relative
        return self._replace(
            relative=own and own._replace(typical=own.typical[groups], weights=own.weights[groups])
        )

    def to_linear(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        z = x.copy()
        z[:, self.softened] = _from_search(x[:, self.softened])
        if own := self.relative:
            z[:, own.variable] *= own.least_centre(groups, x)[0]
        return z

    def from_linear(self, groups: np.ndarray, z: np.ndarray) -> np.ndarray:
        x = z.copy()
        if own := self.relative:
            x[:, own.variable] /= np.maximum(own.least_centre(groups, z)[0], 1e-9)
        x[:, self.softened] = to_search(x[:, self.softened])
        return x

    def pull_back(self, groups: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Carry a gradient in the linear variables back to x."""
        gradient, u = gradient.copy(), x[:, self.softened]
        if own := self.relative:
            least, slopes = own.least_centre(groups, x)
            by_centre = gradient[:, own.variable] * _from_search(x[:, own.variable])
            gradient[:, own.centre_variables] += by_centre[:, None] * slopes
            gradient[:, own.variable] *= least
        gradient[:, self.softened] *= (u + KNEE) / np.maximum(_from_search(u), LEAST)
        return gradient

    def idle(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Mark the range where a centre of 0 leaves it nothing to do."""
        idle = np.zeros(x.shape, bool)
        if own := self.relative:
            idle[:, own.variable] = own.least_centre(groups, x)[0] == 0
        return idle
