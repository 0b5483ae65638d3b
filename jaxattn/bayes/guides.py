"""Finding the normal approximation: by Laplace's method at first, and then from warm-up draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattn.bayes.hierarchy import Guide, Hierarchy, Point
from jaxattn.fitting.study import Study
from jaxattn.tables.table import InputError, listing

# From a row of coefficients for each problem, to their values and gradients.
Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_DIFFERENCE = 1e-4
_MOST_NEWTON_STEPS, _MOST_HALVINGS, _LAPLACE_ROUNDS = 40, 12, 6
_LEAST_GAIN = 0.01


def _floored(matrices: np.ndarray, scale: Any, floor: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Make matrices symmetric, and raise their eigenvalues in the units of `scale`."""
    units = scale[..., :, None] * scale[..., None, :]
    values, vectors = np.linalg.eigh(units * np.nan_to_num(matrices + matrices.mT) / 2)
    return (vectors * floor(values)[..., None, :]) @ vectors.mT / units


def _curvature(objective: Objective, x: np.ndarray, gradient: np.ndarray, scale: Any) -> Any:
    """Return minus each problem's Hessian."""
    columns = [
        (gradient - objective(x + step)[1]) / step.sum() for step in np.diag(_DIFFERENCE * scale)
    ]
    return np.stack(columns, axis=-1)


def _climb(objective: Objective, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Roughly maximise independent problems, by Newton's method with steps of at most `scale`."""
    value, gradient = objective(x)
    for _ in range(_MOST_NEWTON_STEPS):
        curvature = _curvature(objective, x, gradient, scale)
        curvature = _floored(curvature, scale, lambda values: np.maximum(np.abs(values), 0.1))
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        waiting, before = (step * gradient).sum(1) > _LEAST_GAIN, value
        step /= np.maximum(np.abs(step / scale).max(1, keepdims=True), 1)
        for _ in range(_MOST_HALVINGS):
            if not waiting.any():
                break
            new_value, new_gradient = objective(x + step)
            better = waiting & (new_value > value) & np.isfinite(new_gradient).all(1)
            x, gradient = np.where(better[:, None], [x + step, new_gradient], [x, gradient])
            value, waiting, step = np.where(better, new_value, value), waiting & ~better, step / 2
        if (value - before).max() < _LEAST_GAIN:
            break
    return x


def _first_rows(study: Study, hierarchy: Hierarchy) -> np.ndarray:
    """Start at the priors' centres, moved so that the fastest and slowest responses can occur."""
    rows, delay = np.tile(hierarchy.centre, (hierarchy.groups, 1)), study.delay(0.6)
    slower = np.maximum(study.summary.slowest / (2 * np.median(study.trials.rt)), 1)
    targets = {"non_decision": delay, "non_decision_range": 0.4 * delay}
    factors = {"rate": 1 / slower, "h": 1 / slower, "scale": slower}
    for parameter in hierarchy.parameters:
        design = np.ones((1, 1)) if parameter.matrix is None else parameter.matrix
        unit = np.linalg.lstsq(design, np.ones(len(design)))[0]
        if parameter.name in targets:
            rows[:, parameter.place] = np.log(targets[parameter.name])[:, None] * unit
        elif parameter.name in factors:
            rows[:, parameter.place] += np.log(factors[parameter.name])[:, None] * unit
    return rows


def _quadratics(curvature: Any, rows: Any, gradient: Any, scale: Any) -> tuple[Any, Any]:
    """Return the slopes and curvatures of concave quadratics with these gradients at `rows`."""
    curvature = _floored(curvature, scale, lambda values: np.maximum(values, 0))
    return gradient + (curvature @ rows[..., None])[..., 0], curvature


def _is_finite(value: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    return np.isfinite(value) & np.isfinite(gradient).all(1)


def marginal(hierarchy: Hierarchy, guide: Guide) -> tuple[tuple[Array, Point], Array]:
    """Return the top level's potential under the quadratics, at its centre, and the gradient."""

    def potential(centre: Array) -> tuple[Array, Point]:
        moved = guide._replace(centre=centre)
        return hierarchy.potential(jnp.zeros(hierarchy.size), moved, guide.log_likelihood)

    return jax.value_and_grad(potential, has_aux=True)(guide.centre)


def blank(hierarchy: Hierarchy) -> Guide:
    """Return a guide that knows nothing, with the shapes of any other."""
    slope, size = np.zeros((hierarchy.groups, hierarchy.scale.size)), hierarchy.top_size
    straight = np.outer([0.0, 1.0, 1.0], np.ones(hierarchy.size))
    return Guide(slope, slope[..., None] * slope[:, None], np.zeros(size), np.eye(size), straight)


def laplace(
    study: Study, hierarchy: Hierarchy, totals: Objective, at_centre: Callable[[Guide], Any]
) -> Guide:
    """Fit each group alone, then alternate between the population and the groups' modes.

    `totals` is the groups' log-likelihoods, and `at_centre` is `marginal`, compiled.
    """
    scale, rows = hierarchy.scale, _first_rows(study, hierarchy)
    if not (possible := _is_finite(*totals(rows))).all():
        groups = study.trials.groups[~possible].to_numpy(object) if study.sizes.size > 1 else []
        which = listing("/".join(map(str, key)) for key in groups)
        raise InputError(
            f"The trials{which and f' of {which}'} are impossible at the parameters' typical "
            "values. Check the fixed parameters, or allow for lapses."
        )

    def penalised(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (value, gradient), distance = totals(x), (x - hierarchy.centre) / scale
        return value - (distance**2).sum(1) / 2, gradient - distance / scale

    def top_level(top: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (potential, _), gradient = at_centre(guide._replace(centre=top[0]))
        return -potential[None], -gradient[None]

    rows = _climb(penalised, rows, scale)
    spread = np.maximum(rows.std(0), 0.01 * scale)[hierarchy.varying]
    guide = blank(hierarchy)._replace(centre=hierarchy.top_near(np.median(rows, axis=0), spread))
    top_scale = np.r_[scale, np.ones(spread.size)]
    for _ in range(_LAPLACE_ROUNDS):
        gradient = totals(rows)[1]
        slope, curvature = _quadratics(
            _curvature(totals, rows, gradient, scale), rows, gradient, scale
        )
        guide = guide._replace(slope=slope, curvature=curvature)
        guide = guide._replace(centre=_climb(top_level, guide.centre[None], top_scale)[0])
        moved = rows + 0.7 * (at_centre(guide)[0][1].rows - rows)
        rows = np.where(_is_finite(*totals(moved))[:, None], moved, rows)

    top = guide.centre[None]
    precision = _curvature(top_level, top, top_level(top)[1], top_scale)[0]
    precision = _floored(precision, top_scale, lambda values: np.maximum(values, 1))
    return guide._replace(root=np.linalg.cholesky(np.linalg.inv(precision)))


def refitted(guide: Guide, hierarchy: Hierarchy, top: Any, rows: Any, gradients: Any) -> Guide:
    """Improve a guide, given draws on a first axis and the log-likelihood's gradients at them.

    Regressing the gradients on the draws gives the mean curvature where the posterior lies.
    """
    scale, (count, size) = hierarchy.scale, top.shape
    moves, changes = ((each - each.mean(0)).swapaxes(0, 1) for each in (rows, gradients))
    products = moves.mT @ moves
    # The old curvature counts as a draw or so, which settles what the draws leave open.
    weight = (products / count + 1e-12 * np.diag(scale**2)) * np.eye(scale.size)
    curvature = np.linalg.solve(products + weight, weight @ guide.curvature - moves.mT @ changes)
    slope, curvature = _quadratics(curvature, rows.mean(0), gradients.mean(0), scale)
    trust, moves = count / (count + 5 * size), top - top.mean(0)
    covariance = trust * moves.T @ moves / count + (1 - trust) * guide.root @ guide.root.T
    return Guide(slope, curvature, top.mean(0), np.linalg.cholesky(covariance), guide.bend)


def bent(guide: Guide, positions: np.ndarray, gradients: np.ndarray) -> Guide:
    """Bend a straight guide, given draws on a first axis and the potential's gradients at them.

    A side's width lies between the reach of its draws and that which its gradients suggest.
    """
    shift = np.median(positions, axis=0)

    def width(side: np.ndarray) -> np.ndarray:
        # A few ideal draws keep a short warm-up from bending much.
        reach, steepness = ((side * each**2).sum(0) + 5 for each in (positions - shift, gradients))
        return (reach / steepness) ** 0.25

    left, right = width(positions < shift), width(positions > shift)
    # The bend reaches its widths only far out, so they are set further apart than measured.
    lean = (right / left) ** 0.3
    return guide._replace(bend=np.array([shift, left / lean, right * lean]))
