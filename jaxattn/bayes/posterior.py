"""The result of a hierarchical fit, as a table and for ArviZ."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import arviz
import jax
import numpy as np
import pandas as pd
import xarray as xr

from jaxattn._numerics.checks import whole_number
from jaxattn.bayes.diagnostics import Diagnostics
from jaxattn.bayes.hierarchy import Point
from jaxattn.bayes.likelihood import Likelihood
from jaxattn.bayes.parameters import LINKS, describe_prior
from jaxattn.bayes.sampling import Draws, compiled, in_threads
from jaxattn.fitting import observation
from jaxattn.fitting.description import lapses
from jaxattn.tables.table import counted

_SAMPLE = ("chain", "draw")
_MOST_VALUES = 250_000_000  # of draws times trials


def _groups(likelihood: Likelihood) -> tuple[str, np.ndarray]:
    """Return the name of the groups' dimension, and their labels."""
    groups = likelihood.study.trials.groups
    taken = {*_SAMPLE, "trial", "rt", "choice", *(p.variable for p in likelihood.parameters)}
    if groups.columns.size == 1 and (name := groups.columns[0]) not in taken:
        return name, np.array(groups[name].tolist())
    return "group", np.array(["/".join(map(str, row)) for row in groups.to_numpy(object)] or [""])


def _variable(values: Any, coords: dict[str, np.ndarray]) -> xr.DataArray:
    """Label draws. With no formula there are no terms, and so no last axis."""
    coords = {axis: labels for axis, labels in coords.items() if labels.size}
    shape = (*values.shape[:2], *map(len, coords.values()))
    return xr.DataArray(np.reshape(values, shape), coords, (*_SAMPLE, *coords))


def named(likelihood: Likelihood, points: Point) -> xr.Dataset:
    """Name the draws: the population's values and spreads, then each group's."""
    (dimension, labels), variables, by_group = _groups(likelihood), {}, {}
    for parameter in likelihood.parameters:
        name, terms, varies = parameter.name, np.array(parameter.terms), parameter.varies
        every, (population, *spreads) = {f"{name}_term": terms}, parameter.priors
        variables[population] = _variable(points.values[population], every)
        for spread in spreads:
            varying = every if varies.all() else {f"{name}_varying_term": terms[varies]}
            variables[spread] = _variable(points.values[spread], varying)
            values = np.asarray(LINKS[parameter.reported_link](points.rows[..., parameter.place]))
            by_group[parameter.variable] = _variable(values, {dimension: labels} | every)
    if "non_decision_range" in by_group and "non_decision" in by_group:
        # As the likelihood caps it.
        widest = 2 * by_group["non_decision"]
        by_group["non_decision_range"] = by_group["non_decision_range"].clip(max=widest)
    counts = dict(zip(_SAMPLE, map(np.arange, points.top.shape), strict=False))
    return xr.Dataset(variables | by_group, counts)


class Run(NamedTuple):
    """The kept draws, and what they are of."""

    likelihood: Likelihood
    draws: Draws
    named: xr.Dataset
    mixing: pd.DataFrame

    @property
    def coefficients(self) -> np.ndarray:
        """The groups' coefficients, with the draws of all chains on the first axis."""
        return np.concatenate(self.draws.points.rows)


@dataclass(frozen=True, repr=False)
class Posterior:
    """The result of `jaxattn.bayes.fit`. A run that fails its checks gives no estimates.

    Attributes:
        diagnostics: The worst R-hat and effective sample sizes, the number of divergences, and
            the solver's error.
        seconds: The time taken to prepare, to warm up, to sample and to check.
    """

    diagnostics: Diagnostics
    seconds: dict[str, float]
    _run: Run

    @property
    def status(self) -> str:
        """One of converged, not_converged, divergent and inaccurate."""
        return next(iter(self.diagnostics.problems()), "converged")

    @property
    def priors(self) -> dict[str, Any]:
        """The priors in force, by variable."""
        return {
            name: prior for p in self._run.likelihood.parameters for name, prior in p.priors.items()
        }

    def _require_converged(self, remedy: str = "") -> None:
        if problems := self.diagnostics.problems():
            raise ValueError(f"this run is {self.status}. {' '.join(problems.values())}{remedy}")

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return each parameter's mean, s.d., central interval and diagnostics.

        The estimates are NaN unless the status is converged.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, but is {level!r}")
        names, columns = [], []
        for name, array in self._run.named.items():
            labels = itertools.product(*(array[axis].to_numpy() for axis in array.dims[2:]))
            names += [f"{name}[{', '.join(map(str, key))}]" if key else name for key in labels]
            columns.append(array.to_numpy().reshape(array.shape[0] * array.shape[1], -1))
        draws = np.hstack(columns)
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        estimates = pd.DataFrame(
            {"mean": draws.mean(0), "sd": draws.std(0, ddof=1), "lower": lower, "upper": upper}
        )
        estimates *= 1 if self.status == "converged" else np.nan
        return estimates.join(self._run.mixing).set_axis(pd.Index(names, name="parameter"))

    def _check_size(self, draws: int, remedy: str) -> None:
        if (size := draws * self._run.likelihood.study.trials.rt.size) > _MOST_VALUES:
            raise ValueError(f"{size:,} values are over the limit of {_MOST_VALUES:,}. {remedy}")

    @functools.cached_property
    def _pointwise(self) -> np.ndarray:
        likelihood, flat = self._run.likelihood, self._run.coefficients
        blocks = likelihood.blocks
        self._check_size(len(flat), "Pass log_likelihood=False.")
        densities = functools.partial(likelihood.log_densities, resolution=likelihood.resolution)
        with jax.enable_x64(True):
            kernel = compiled(densities, flat[0], blocks)
        values = in_threads(lambda draw: likelihood.by_trial(kernel(draw, blocks)), flat)
        return np.reshape(values, (*self._run.draws.points.top.shape[:2], -1))

    def to_arviz(self, *, log_likelihood: bool = True, unconverged: bool = False) -> Any:
        """Return the draws in ArviZ's own form: a DataTree, or before its version 1 InferenceData.

        Args:
            log_likelihood: Compute that of each trial at each draw, which `arviz.loo` needs.
            unconverged: Return a run that failed its checks too, to look for the cause.
        """
        if not unconverged:
            self._require_converged(" To look at its draws, pass unconverged=True.")
        trials, (dimension, labels) = (
            self._run.likelihood.study.trials,
            _groups(self._run.likelihood),
        )
        sample = {axis: self._run.named[axis] for axis in _SAMPLE}
        trial = {"trial": np.arange(trials.rt.size)}
        statistics = {
            name: (_SAMPLE, values) for name, values in self._run.draws.statistics.items()
        }
        responses = {"rt": ("trial", trials.rt), "choice": ("trial", trials.choice)}
        membership = {f"{dimension}_of_trial": ("trial", labels[trials.group_of_trial])}
        groups = {
            "posterior": self._run.named.assign_attrs(status=self.status),
            "sample_stats": xr.Dataset(statistics, sample),
            "observed_data": xr.Dataset(responses, trial),
            "constant_data": xr.Dataset(membership, trial),
        }
        if log_likelihood:
            pointwise = {"response": ((*_SAMPLE, "trial"), self._pointwise)}
            groups["log_likelihood"] = xr.Dataset(pointwise, sample | trial)
        groups = {name: dataset.copy(deep=True) for name, dataset in groups.items()}
        if arviz.__version__.startswith("0."):
            return arviz.InferenceData(**groups)
        return xr.DataTree.from_dict(groups)

    def simulate(self, draws: int = 100, seed: int = 0) -> pd.DataFrame:
        """Repeat the study at evenly spaced posterior draws: a row for each repeat and trial."""
        self._require_converged()
        likelihood, flat = self._run.likelihood, self._run.coefficients
        study, trials = likelihood.study, likelihood.study.trials
        draws = whole_number("draws", draws, len(flat))
        self._check_size(10 * draws, "Ask for fewer draws.")
        seeds = np.random.default_rng(seed).integers(2**62, size=draws)
        with jax.enable_x64(True):
            kernel = compiled(likelihood.simulate, flat[0], likelihood.blocks, seeds[0])

        def repeat(number: int) -> tuple[np.ndarray, np.ndarray]:
            def draw(attempt: int) -> Any:
                arguments = flat[number * len(flat) // draws], likelihood.blocks
                return likelihood.by_trial(kernel(*arguments, seeds[number] + attempt)).T

            return observation.recorded(draw, study.design, study.options.go_no_go)

        rt, choice = np.concatenate(in_threads(repeat, range(draws)), axis=1)
        rt = np.minimum(rt, trials.deadline or np.inf)
        repeats, trial = np.divmod(np.arange(rt.size), trials.rt.size)
        groups = {
            name: trials.groups[name].to_numpy()[trials.group_of_trial[trial]]
            for name in trials.groups
        }
        return pd.DataFrame(
            groups | {"repeat": repeats, "trial": trial, "rt": rt, "choice": choice.astype(int)}
        )

    def description(self) -> list[str]:
        """Say how the run ended, what was fitted to what, and with which priors."""
        study, family, found = (
            self._run.likelihood.study,
            self._run.likelihood.family,
            self.diagnostics,
        )
        settings = [f"{name}: {setting}" for name, setting in study.options.settings.items()]
        trials = study.trials
        chains, draws = self._run.draws.points.top.shape[:2]
        return [
            f"Status: {self.status}.",
            *found.problems().values(),
            f"NUTS: {chains} chains of {draws:,} draws. R-hat up to {found.r_hat:.3f}; at least "
            f"{min(found.ess_bulk, found.ess_tail):,.0f} effective draws; "
            f"{counted(found.divergences, 'divergence')}; {counted(found.restarts, 'restart')}; "
            f"numerical error {found.numerical_error:.0e}.",
            f"Data: {counted(trials.rt.size, 'trial')} in {counted(study.sizes.size, 'group')}. "
            f"The upper choice is {trials.upper}, and the lower {trials.lower}.",
            *trials.table.notes,
            *trials.notes,
            f"Model: {family.name} boundary {family.formula}; {'; '.join(settings)}.",
            *lapses(study),
            *(f"Prior: {name} ~ {describe_prior(prior)}" for name, prior in self.priors.items()),
        ]

    def __repr__(self) -> str:
        top = sum(self._run.named[name][0, 0].size for name in self.priors)
        formats = dict.fromkeys(("ess_bulk", "ess_tail"), "{:.0f}".format)
        table = self.summary()[:top].to_string(formatters=formats, float_format="{:.3f}".format)
        return "\n".join([*self.description(), "", table])
