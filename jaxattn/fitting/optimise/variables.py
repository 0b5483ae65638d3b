"""The map from the optimiser's variables to coefficients, in NumPy or under JAX's derivatives.

A formula is linear in its own variables z. For an across-trial variability with no formula the
search moves u instead, with z^2 = u^2 + 2*k*u. The likelihood is even in z, and so flat at 0, which
would trap a search or a profile there. In u it has a slope.

A range can be at most twice its centre. So its z is relative to the least centre on any trial,
which turns that limit into a box.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxattn._numerics.arrays import namespace, without_dust

KNEE = 0.1  # k, in the variability's natural size
LEAST = 1e-4  # of z, where dz/du is still finite
# The least of several centres has a corner where two are equal. This rounds it off within 0.2%.
_SHARPNESS = 500


def to_search(z: Any) -> Any:
    """Return the u for a z."""
    return np.hypot(z, KNEE) - KNEE


class Places(NamedTuple):
    """Which variables belong to which parameter."""

    of: dict[str, slice]
    softened: tuple[str, ...]  # those whose variable is a u
    relative: tuple[str, str] | None = None  # a range, and the centre that it is relative to


class Weights(NamedTuple):
    """The map's numbers, with a row for each of the user's groups."""

    sizes: Float[np.ndarray, "group variable"]
    bases: dict[str, Float[np.ndarray, "group coefficient variable"]]
    fixed: dict[str, Float[np.ndarray, "group _"]]
    # A centre on its extreme trials, in units of its typical value. The padding counts for 0.
    centres: Float[np.ndarray, "group trial variable"] | None = None
    counts: Float[np.ndarray, "group trial"] | None = None


def extreme_trials(centres: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Keep each group's trials that weigh some variable most or least, and pad them alike."""
    kept = [np.unique(w[np.r_[w.argmin(0), w.argmax(0)]].round(13), axis=0) for w in centres]
    most = max(map(len, kept))
    counts = np.arange(most) < np.array([[len(each)] for each in kept])
    return np.array([np.pad(w, [(0, most - len(w)), (0, 0)], "edge") for w in kept]), 1.0 * counts


def least_centre(places: Places, weights: Weights, groups: Any, x: Any) -> Any:
    """Return a smooth lower bound on the centres, in units of their typical value."""
    assert places.relative and weights.centres is not None and weights.counts is not None  # noqa: PT018
    xp = namespace(x)
    centres = (weights.centres[groups] * x[:, None, places.of[places.relative[1]]]).sum(-1)
    if centres.shape[1] == 1:
        return without_dust(centres[:, 0])
    centres = xp.where(centres >= 0, centres, 0) + 1e-100
    least = centres.min(1)
    total = (weights.counts[groups] * (least[:, None] / centres) ** _SHARPNESS).sum(1)
    return without_dust(least * total ** (-1 / _SHARPNESS))


def coefficients(
    places: Places, weights: Weights, groups: Any, x: Float[Any, "point variable"]
) -> dict[str, Float[Any, "point _"]]:
    """Return every parameter's coefficients at each point."""
    xp, sizes = namespace(x), weights.sizes[groups]
    found = {name: value[groups] for name, value in weights.fixed.items()}
    for name, place in places.of.items():
        z = x[:, place]
        if name in places.softened:
            z = xp.where(z > 0, xp.sqrt(xp.where(z > 0, z * (z + 2 * KNEE), 1)), 0)
        if places.relative and name == places.relative[0]:
            z = z * least_centre(places, weights, groups, x)[:, None]
        z = z * sizes[:, place]
        found[name] = (
            (weights.bases[name][groups] * z[:, None]).sum(-1) if name in weights.bases else z
        )
    return found


def from_linear(places: Places, weights: Weights, groups: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the search's variables, given those in which the coefficients are linear."""
    x = z.copy()
    if places.relative:
        least = least_centre(places, weights, groups, z)
        x[:, places.of[places.relative[0]]] /= np.maximum(least, 1e-9)[:, None]
    for name in places.softened:
        x[:, places.of[name]] = to_search(x[:, places.of[name]])
    return x
