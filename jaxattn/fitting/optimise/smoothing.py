"""Choosing the weight of a roughness penalty (Wood 2011, doi:10.1111/j.1467-9868.2010.00749.x)."""

import numpy as np
from jaxtyping import Float

# The most is that of an ordinary collapse's bends. More would narrow the band to a power law's.
_CHOICES = np.geomspace(1, 400, 27)
FIRST = _CHOICES[18]


def likeliest(
    x: Float[np.ndarray, "fit variable"],
    information: Float[np.ndarray, "fit variable variable"],
    roughness: Float[np.ndarray, "variable variable"],
    smoothness: Float[np.ndarray, " fit"],
) -> Float[np.ndarray, " fit"]:
    """Maximise each fit's marginal likelihood, in Laplace's approximation about its optimum.

    `information` includes the penalty at `smoothness`.
    """
    change = (_CHOICES - smoothness[:, None])[..., None, None] * roughness
    curvatures, axes = np.linalg.eigh(information[:, None] + change)
    along = np.einsum("psij,pik,pk->psj", axes, information, x)
    usable, curvatures = curvatures[..., 0] > 0, np.where(curvatures > 0, curvatures, 1)
    evidence = (along**2 / curvatures - np.log(curvatures)).sum(-1)
    evidence += np.linalg.matrix_rank(roughness) * np.log(_CHOICES)
    # With no maximum at all, more smoothing is the cure.
    return _CHOICES[::-1][np.where(usable, evidence, -np.inf)[:, ::-1].argmax(1)]
