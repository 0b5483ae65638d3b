"""A model at given estimates: each trial's values, and trials simulated as they were recorded."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxattn.fitting import likelihood
from jaxattn.fitting.data.blocks import padded
from jaxattn.fitting.data.study import Study
from jaxattn.models.design import Design
from jaxattn.models.protocol import Values

# All that a model needs, by label, as groups or, for a posterior, as draws by groups.
Estimated = Mapping[str, Float[np.ndarray, "*draw group"]]
Simulated = tuple[Float[np.ndarray, "repeat trial"], Int[np.ndarray, "repeat trial"]]
_MOST_DRAWS = 200  # of a simulated trial, to find one that would have been kept


def parameter_values(study: Study, design: Design, estimates: Estimated) -> tuple[Values, Values]:
    """Return the parameters' values on these trials, and their data, as `trial_values` takes them.

    For trials of one group, what never varies has a length of 1.
    """
    groups = design.group_of_trial
    groups = groups[:1] if np.ptp(groups) == 0 else groups
    coefficients = {
        # A coefficient that a group cannot determine was held at 0.
        name: (own if study.terms[name].matrix is None else np.nan_to_num(own))[groups]
        for name, own in likelihood.by_parameter(study, estimates).items()
    }
    labels = {label for term in study.terms.values() for label in term.labels}
    data = {name: each[groups] for name, each in estimates.items() if name not in labels}
    structure, trials = likelihood.Structure.of(study), likelihood.Covariates.of(design)
    return likelihood.parameter_values(structure, coefficients, trials), data | design.data


@eqx.filter_jit
def _by_group(model: Any, values: Values, data: Values) -> Values:
    return jax.vmap(model.trial_values)(values, data)


def trial_values(study: Study, design: Design, estimates: Estimated) -> Values:
    """Return what the model's distribution takes. If order matters, groups must be whole."""
    found = parameter_values(study, design, estimates)
    if design.position is None:
        return study.model.trial_values(*found)
    _, group, sizes = np.unique(design.group_of_trial, return_inverse=True, return_counts=True)
    rows = padded(np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1]))
    inputs = jax.tree.map(lambda leaf: leaf[rows % len(leaf)], found)
    return {
        n: np.asarray(v)[group, design.position] for n, v in _by_group(study.model, *inputs).items()
    }


def patience(study: Study) -> float:
    """Return the time at which to give up a simulated trial that has no deadline."""
    return 100 * study.trials.rt.max()


def simulate(
    study: Study, values: Values, key: Any, shape: tuple[int, ...], end: float
) -> Simulated:
    """Return times and choices. With no response before the end, they are inf and -1."""
    rt, choice = map(np.asarray, study.model.simulate(values, key, shape, end))
    return np.where(rt >= end, np.inf, rt), np.where(rt >= end, -1, choice)


def _recorded(
    study: Study, design: Design, estimates: Estimated, seed: int, repeats: int, end: float
) -> Simulated:
    values, shape = trial_values(study, design, estimates), (repeats, design.group_of_trial.size)
    (rt_min, rt_max), go_no_go = design.kept_times, study.options.go_no_go
    rt, choice, key = np.array(np.nan), np.array(-1), jax.random.key(seed)
    for attempt in range(_MOST_DRAWS):
        times, choices = simulate(
            study, values, jax.random.fold_in(key, attempt) if attempt else key, shape, end
        )
        silent = choices < (1 if go_no_go else 0)
        inside = np.where(
            silent, go_no_go | (rt_max == np.inf), (rt_min <= times) & (times <= rt_max)
        )
        takes = inside & np.isnan(rt)
        rt = np.where(takes, np.where(silent, np.inf, times), rt)
        choice = np.where(takes, np.where(silent, -1, choices), choice)
        if not np.isnan(rt).any():
            break
    return rt, choice


def simulate_recorded(
    study: Study, design: Design, estimates: Estimated, seed: int, repeats: int, end: float
) -> Simulated:
    """Simulate trials as the study recorded them, with a repeat for each of any posterior draws.

    No response is inf and -1. A trial outside the range that was kept is drawn again, and is NaN
    and -1 if it never comes inside.
    """
    if design.position is None and all(each.ndim == 1 for each in estimates.values()):
        return _recorded(study, design, estimates, seed, repeats, end)
    size, count = design.group_of_trial.size, study.sizes.size
    repeat, rows = np.divmod(np.arange(repeats * size), size)
    design = design.on(rows, design.group_of_trial[rows] + count * repeat)
    estimates = {n: np.broadcast_to(v, (repeats, count)).ravel() for n, v in estimates.items()}
    history = {"rt": np.ones(rows.size), "choice": np.zeros(rows.size, int)}
    # With the same random numbers, each pass settles at least one more trial of every group.
    for _ in range(1 if design.position is None else design.position.max() + 1):
        own = design if design.position is None else replace(design, data=design.data | history)
        (rt,), (choice,) = _recorded(study, own, estimates, seed, 1, end)
        before, history = history, {"rt": np.fmin(rt, end), "choice": choice.astype(int)}
        if all(np.array_equal(before[name], history[name]) for name in history):
            break
    return rt.reshape(repeats, size), choice.reshape(repeats, size)


def recorded_cdf(
    cdf_at: Callable[[np.ndarray], np.ndarray],
    times: np.ndarray,
    kept_times: tuple[np.ndarray, ...],
    study: Study,
) -> tuple[Float[np.ndarray, "trial choice time"], Float[np.ndarray, "trial choice"]]:
    """Return each choice's chance of being recorded by each time, and at all, among trials kept.

    `cdf_at` takes trials by 1 by times, and returns a model's own trials by choices by times.
    """
    deadline, go_no_go = study.trials.deadline or np.inf, study.options.go_no_go
    rt_min, rt_max = (limit[:, None, None] for limit in kept_times)
    ends = np.clip(np.r_[times, np.inf, 0], rt_min, np.minimum(rt_max, deadline))
    cdf = cdf_at(np.concatenate([ends, np.full_like(rt_min, deadline)], axis=-1))
    cdf = cdf * (np.array([[0], [1]]) if go_no_go else 1)
    silent = (1 - cdf[..., -1:].sum(1, keepdims=True)) * (go_no_go | (rt_max == np.inf))
    cdf = cdf[..., :-2] - cdf[..., -2:-1]
    cdf /= cdf[..., -1:].sum(1, keepdims=True) + silent
    return cdf[..., :-1], cdf[..., -1]
