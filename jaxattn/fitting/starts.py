"""Starting points, from the data's moments."""

import numpy as np

from jaxattn.fitting.design import VALUES
from jaxattn.fitting.family import Units
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.modules import OwnFamily

# Each start: the earliest non-decision time as a share of the fastest responses, the collapse,
# and the range of non-decision time as a share of what is left until the median response.
_FIRST_STARTS = (
    (0.7, 0.0, 0.2),
    (0.5, 0.5, 0.3),
    (0.05, 0.9, 0.1),
    (0.9, 0.2, 0.6),
    # A wide range, and then decisions that are nearly instant, each have maxima of their own.
    (0.99, 0.3, 1.1),
    (0.975, 0.7, 0.02),
    # So does a collapse that stands in for the range. This one is tried only if that is fitted.
    (0.6, 0.5, 0.01),
)
THOROUGH = 32  # the starts of a group whose first ones find several maxima
# The steps of Roberts's sequence, which spreads any number of points evenly over a cube.
_STEPS = 1.2207440846 ** -np.arange(1.0, 4)
_MOST_ROWS = 20_000


def first_count(layout: Layout) -> int:
    """Return how many starts every group tries."""
    study = layout.study
    if study.terms["non_decision"].fixed is not None:
        return study.options.starts or 4
    fits_range = study.fixed("non_decision_range") is None
    return study.options.starts or len(_FIRST_STARTS) - (not fits_range)


def _recipes(layout: Layout, count: int) -> np.ndarray:
    """Extend the first starts with an evenly spread sequence."""
    study, family = layout.study, layout.family
    has_shapes = len(family.limits) > 1 and not isinstance(family, OwnFamily)
    if not has_shapes and study.terms["non_decision"].fixed is not None:
        count = 1
    later = np.arange(1.0, count + 1)[:, None] * _STEPS % 1
    # Most maxima are near the fastest responses, and with lapses some are past them.
    later[:, 0] = 1 - (1 - later[:, 0]) ** 2
    later = later * [1.1 if study.has_lapses else 0.995, 0.98, 1.3]
    return np.concatenate([_FIRST_STARTS, later])[:count]


class _Group:
    """Starting points for one group."""

    def __init__(self, layout: Layout, group: int) -> None:
        study = self.study = layout.study
        rows = study.members[group]
        self.layout, self.group, self.rows = layout, group, rows[:: 1 + rows.size // _MOST_ROWS]
        self.units = Units(*(unit[group] for unit in study.units))
        self.weights = {}
        for name, part in layout.parts.items():
            if size := (term := study.terms[name].on(self.rows)).size:
                matrix = np.ones((self.rows.size, size)) if term.matrix is None else term.matrix
                self.weights[name] = matrix @ part.basis[group]
        if study.options.values and "drift" in self.weights:
            upper, lower = (study.design.covariates[name][self.rows, None] for name in VALUES)
            self.weights["drift"] = self.weights["drift"] * 0.75 * (upper - lower)

    def _aim(self, x: np.ndarray, name: str, target: np.ndarray | float, root: np.ndarray) -> None:
        if name in self.weights:
            solution = np.linalg.lstsq(self.weights[name] * root[:, None], target * root)[0]
            x[self.layout.parts[name].variables] = solution

    def points(self, delay: float, collapse: float, variability: float) -> list[np.ndarray]:
        study, layout, rows, group = self.study, self.layout, self.rows, self.group
        width = 0.5 * delay
        if "non_decision" in self.weights and "non_decision_range" in self.weights:
            width = variability * max(study.summary.median[group] - delay, 0.1 * delay)
            delay += width / 2
        time, noise, ones = self.units.time, study.noise_unit[group], np.ones(rows.size)
        start = study.terms["start"].fixed or 0
        reach = abs(start) + (study.fixed("start_range") or 0) / 2
        rt = np.minimum(study.trials.rt[rows], study.summary.slowest[group])
        decision = np.maximum(rt - delay, 0.05 * time)
        height = max(1.1 * noise * np.sqrt(decision.mean()), 1.3 * reach)
        targets = {
            "non_decision": delay,
            "noise": noise,
            "lapse": 0.02,
            "discount": 0.5,
            "drift_sd": 0.5 * height / time,
            "start_range": 0.3 * (height - reach),
            "non_decision_range": width,
        }
        x = np.zeros(layout.size)
        for name, target in targets.items():
            self._aim(x, name, target, ones)
        # Given the boundary, the likeliest drifts solve this weighted regression.
        side = study.trials.side[rows] - study.options.go_no_go * study.trials.timed_out[rows]
        self._aim(x, "drift", (side * height - start) / decision, decision**0.5)
        if own := study.options.drift:
            x[layout.shape_size : layout.coordinate_count] = own.initial / own.scales

        # In their own parameters, some families reach the constant boundary only at infinity.
        collapse = max(collapse, 0.1) if layout.direct else collapse
        guesses = layout.family.guesses(height / self.units.height, collapse, self.units.span)
        if not layout.direct:
            return [np.r_[guess, x[len(guess) :]] for guess in guesses]
        return [self._directly(x.copy(), np.array([guess])) for guess in guesses]

    def _directly(self, x: np.ndarray, guess: np.ndarray) -> np.ndarray:
        layout, groups = self.layout, np.array([self.group])
        unit = np.nan_to_num(layout.unit(groups, x[None]), nan=1)
        shape = layout.family.report(guess, self.study.units_of(groups), unit)
        if rate := self.study.fixed("rate") if "rate" in shape else 0:
            shape["height"] = np.maximum(
                shape["height"], 1.1 * rate * self.study.summary.last[groups]
            )
        for name in layout.family.names:
            self._aim(x, name, shape[name], np.ones(self.rows.size))
        return x


def starts(layout: Layout, groups: np.ndarray, count: int) -> np.ndarray:
    """Return groups by starts by variables. More starts begin with the same ones as fewer."""
    recipes = _recipes(layout, count)
    delays = np.transpose([layout.study.delay(share) for share in recipes[:, 0]])
    found = []
    for group in groups:
        own = _Group(layout, group)
        each = zip(delays[group], *recipes[:, 1:].T, strict=True)
        found.append([point for recipe in each for point in own.points(*recipe)])
    points = np.array(found)
    owners = np.repeat(groups, points.shape[1])
    flat = layout.reparameterisation.from_linear(owners, points.reshape(owners.size, -1))
    return flat.reshape(points.shape)
