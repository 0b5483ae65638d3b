"""A model's starting values, as the optimiser's variables."""

import numpy as np
from jaxtyping import Float

from jaxattn.fitting.optimise.layout import Layout
from jaxattn.models.design import Regression

THOROUGH = 32  # the starts of a group whose first ones find several maxima


def _of_group(layout: Layout, group: int, count: int) -> Float[np.ndarray, "start variable"]:
    summary = layout.study.summary(group)
    guesses = list(layout.model.starts(summary, count))
    points = np.zeros((len(guesses), layout.size))
    for name, place in layout.places.of.items():
        parameter, matrix = layout.model.by_name[name], summary.design.terms[name].matrix
        weights = layout.linear_map(name, group, matrix)
        signed = (
            layout.linear_map(name, group, summary.design.signed(name))
            if parameter.signed
            else weights
        )
        # The variables that come nearest to giving every trial, or every element, the value 1.
        unit = (
            1 / weights.diagonal()
            if matrix is None
            else np.linalg.lstsq(weights, np.ones(len(weights)))[0]
        )
        for point, guess in zip(points, guesses, strict=True):
            target = guess[name]
            point[place] = target.solve(signed) if isinstance(target, Regression) else unit * target
    return points


def starts(
    layout: Layout, groups: np.ndarray, count: int
) -> Float[np.ndarray, "group start variable"]:
    """Return the starts of these groups. More starts begin with the same ones as fewer."""
    points = np.array([_of_group(layout, group, count) for group in groups])
    owners = np.repeat(groups, points.shape[1])
    return layout.from_linear(owners, points.reshape(owners.size, -1)).reshape(points.shape)
