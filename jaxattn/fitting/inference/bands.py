"""The standard errors of the fitted boundaries, by the delta method."""

import re

import numpy as np
import pandas as pd

from jaxattn._numerics.optimiser import Box
from jaxattn.fitting.curves import Curves
from jaxattn.fitting.inference import uncertainty
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.fitting.optimise.optima import Optima, Status
from jaxattn.models.specification import HEIGHT


def tabulate(layout: Layout, optima: Optima, is_quadratic: np.ndarray) -> pd.DataFrame:
    """Return the boundaries of the fits that have numbers, all at the fit's own noise."""
    study, curves = layout.study, Curves.of(layout.study, optima.has_numbers)
    groups, names = curves.groups, study.model.curve_names

    def heights(x: np.ndarray) -> np.ndarray:
        return curves.heights(layout.estimates(groups, x))

    shaping = np.zeros(layout.size, bool)
    for name in layout.places.of.keys() & set(names):
        shaping[layout.places.of[name]] = True
    # With a collapse held on its limit, a band would claim to know that there is none.
    known = ~uncertainty.active_limits(layout, optima)[:, shaping].any(1)
    known &= is_quadratic[:, [re.split(r"[.\[]", n)[0] in names for n in study.fitted]].all(1)
    known &= optima.status == Status.CONVERGED
    x, covariance = optima.x[groups], uncertainty.covariances(layout, optima)[groups]
    # A network's many weights move only the curve that they belong to.
    moves = (np.diagonal(covariance, axis1=1, axis2=2) > 0) & (shaping | (layout.decay == 0))
    change = uncertainty.slopes(heights, x, Box(*(limit[groups] for limit in layout.box)), moves)
    with np.errstate(invalid="ignore"):
        error = np.sqrt(((change @ covariance) * change).sum(-1))
    return curves.table(**{HEIGHT: heights(x)}, se=np.where(known[groups, None], error, np.nan))
