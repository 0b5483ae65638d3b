"""Starting points, from the data's moments."""

import numpy as np

from jaxattn.fitting.design import VALUES
from jaxattn.fitting.family import Units
from jaxattn.fitting.layout import Layout
from jaxattn.fitting.modules import OwnFamily

# Each start: the non-decision time as a share of the fastest responses, and the collapse.
_FIRST_STARTS = ((0.75, 0.0), (0.5, 0.5), (0.05, 0.9), (0.9, 0.2))
_MOST_ROWS = 20_000


def _recipes(layout: Layout) -> np.ndarray:
    """Extend the first starts with an evenly spread sequence."""
    count, family = layout.study.options.starts, layout.family
    has_shapes = len(family.limits) > 1 and not isinstance(family, OwnFamily)
    if not has_shapes and layout.study.terms["non_decision"].fixed is not None:
        count = 1
    later = np.arange(1, count + 1)[:, None] * [0.7548776662, 0.5698402910] % 1
    return np.concatenate([_FIRST_STARTS, 0.98 * later])[:count]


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

    def points(self, delay: float, collapse: float) -> list[np.ndarray]:
        study, layout, rows, group = self.study, self.layout, self.rows, self.group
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
            "non_decision_range": 0.5 * delay,
        }
        x = np.zeros(layout.size)
        for name, target in targets.items():
            self._aim(x, name, target, ones)
        # Given the boundary, the likeliest drifts solve this weighted regression.
        self._aim(x, "drift", (study.trials.side[rows] * height - start) / decision, decision**0.5)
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


def starts(layout: Layout) -> np.ndarray:
    """Return groups by starts by variables."""
    recipes = _recipes(layout)
    delays = np.transpose([layout.study.delay(share) for share in recipes[:, 0]])
    found = []
    for group, own_delays in enumerate(delays):
        own = _Group(layout, group)
        pairs = zip(own_delays, recipes[:, 1], strict=True)
        found.append([point for pair in pairs for point in own.points(*pair)])
    return np.array(found)
