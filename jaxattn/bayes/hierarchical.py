"""`jaxattn.bayes.fit`: from a table to checked posteriors."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxattn import cluster
from jaxattn._numerics import devices
from jaxattn.bayes import diagnostics, effects, predictive
from jaxattn.bayes.hierarchy import Hierarchy
from jaxattn.bayes.posterior import Posterior
from jaxattn.bayes.run import Run, named
from jaxattn.bayes.sampling import Chains, Draws, in_threads, joined
from jaxattn.bayes.target import Target
from jaxattn.fitting import columns, keywords, resuming
from jaxattn.fitting.data import preparation
from jaxattn.fitting.data.options import whole
from jaxattn.fitting.data.study import Study
from jaxattn.fitting.inference.resampling import folds
from jaxattn.fitting.keywords import Progress
from jaxattn.fitting.optimise.optima import Estimates, Status
from jaxattn.fitting.results import description, distributions, provenance
from jaxattn.models import catalogue
from jaxattn.report import files
from jaxattn.tables.reading import Data
from jaxattn.tables.table import InputError

_AUTOMATIC_DRAWS = (500, 750, 1000, 1500, 2000, 3000, 4000)
_HOPELESS_EXCESS = 0.03
_MOST_RESTARTS, _RESTART_STEP = 2, 0.6
_CHECKED_DRAWS = 40


class _Sampler(NamedTuple):
    """The sampler's keywords."""

    chains: int
    warmup: int
    counts: Sequence[int]  # of the draws, to try in turn
    target_accept: float
    resolution: int
    correlated: bool
    priors: Mapping[str, Any]
    compares: bool = False

    @classmethod
    def checked(cls, asked: Mapping[str, Any]) -> "_Sampler":
        acceptance, draws = asked["target_accept"], whole(asked, "draws", 10, 10**5)
        if not isinstance(acceptance, float) or not 0.5 <= acceptance < 1:
            raise InputError(f"target_accept must be from 0.5 to below 1, but is {acceptance!r}.")
        return cls(
            chains=whole(asked, "chains", 2, 64),
            warmup=whole(asked, "warmup", 20, 10**5),
            counts=(draws,) if draws else _AUTOMATIC_DRAWS,
            target_accept=acceptance,
            resolution=whole(asked, "resolution", 1, 4),
            correlated=bool(asked["correlated"]),
            priors=asked["priors"] or {},
        )

    def hierarchy(self, target: Target) -> Hierarchy:
        correlation = (
            effects.correlation_prior(target.effects, self.priors) if self.correlated else None
        )
        return Hierarchy(target.effects, target.study.sizes.size, correlation)


def _until_mixed(
    chains: Chains, target: Target, counts: Sequence[int], progress: Callable[..., None]
) -> tuple[Any, ...]:
    """Draw up to each count in turn, until the chains have mixed.

    After a divergence the draws are dropped and the step is shortened, but only twice.
    """
    parts: list[Draws] = []
    restarts = taken = 0
    for count in counts:
        while taken < count:
            parts.append(chains.draw(count - taken))
            progress("sampling", taken := taken + parts[-1].points.top.shape[1], count)
            if restarts < _MOST_RESTARTS and parts[-1].states.diverging.any():
                chains.scale_step(_RESTART_STEP)
                parts, restarts, taken = [], restarts + 1, 0
        draws = joined(parts)
        variables = named(target, draws.points)
        mixing = diagnostics.by_parameter(variables)
        found = diagnostics.worst(mixing, draws.states.diverging, restarts)
        # R-hat's excess over 1 falls as 1/count, so a large one shows that more draws are in vain.
        in_vain = not (found.r_hat - 1) * count < _HOPELESS_EXCESS * counts[-1]
        if found.mixed or found.divergences or in_vain:
            break
    return draws, variables, mixing, found


def _numerical_error(chains: Chains, target: Target, rows: np.ndarray, resolution: int) -> float:
    """Return the largest change in log-likelihood at twice the resolution.

    The draws are those at which each effect is most extreme, and others evenly spaced.
    """
    even = np.linspace(0, len(rows) - 1, _CHECKED_DRAWS).astype(int)
    rows = rows[np.unique(np.r_[rows.min(1).argmin(0), rows.max(1).argmax(0), even])]
    finer = predictive.pointwise(target.study, target.coefficients(rows), 2 * resolution).sum(1)
    return float(np.abs(finer - in_threads(lambda draw: chains.totals(draw)[0].sum(), rows)).max())


def _sampled(target: Target, sampler: _Sampler, progress: Callable[..., None]) -> Run:
    times, hierarchy, study = [time.perf_counter()], sampler.hierarchy(target), target.study
    progress("compiling", 0, sampler.warmup)
    chains = Chains(hierarchy, target, sampler.chains, sampler.warmup, sampler.target_accept)
    times.append(time.perf_counter())
    chains.warm_up(functools.partial(progress, "warm-up"))
    times.append(time.perf_counter())
    draws, variables, mixing, found = _until_mixed(chains, target, sampler.counts, progress)
    times.append(time.perf_counter())
    rows = np.concatenate(draws.points.rows)
    found = found._replace(
        numerical_error=_numerical_error(chains, target, rows, sampler.resolution)
    )
    stages = ("preparing", "warm-up", "sampling", "checking")
    seconds = dict(zip(stages, np.diff([*times, time.perf_counter()]).tolist(), strict=True))
    constants = {
        n: np.broadcast_to(v, rows.shape[:2])
        for n, v in study.model.constants(study.scales).items()
    }
    priors = {name: effects.outline(prior) for name, prior in hierarchy.priors.items()}
    return Run(
        variables,
        draws.statistics,
        constants | target.reported(rows),
        mixing,
        found,
        priors,
        seconds,
        {},
    )


def _held_out(target: Target, sampler: _Sampler, progress: Callable[..., None]) -> float:
    """Return the log-likelihood with each trial judged by a posterior that did not see it."""
    study, total, count = target.study, 0.0, target.study.options.folds or 0
    groups = np.arange(study.sizes.size)
    if study.sizes.min() < count:
        return np.nan
    for fold in range(count):
        progress("cross-validating", fold, count)
        seen, unseen = (
            study.regrouped(
                [study.members[g][(folds(study, g) == fold) == held] for g in groups.tolist()],
                groups,
                0 * groups,
            )
            for held in (False, True)
        )
        run = _sampled(
            Target(seen, sampler.priors, sampler.resolution, target), sampler, lambda *_: None
        )
        if run.status != "converged":
            return np.nan
        values = predictive.pointwise(unseen, run.coefficients, sampler.resolution)
        total += (np.logaddexp.reduce(values) - np.log(len(values))).sum()
    return total


def _scored(
    sampler: _Sampler, study: Study, progress: Callable[..., None] = lambda *_: None
) -> Run:
    target = Target(study, sampler.priors, sampler.resolution)
    run = _sampled(target, sampler, progress)
    if run.status == "converged" and sampler.compares:
        run.scores.update(predictive.leave_one_out(study, run, sampler.resolution))
    if run.status == "converged" and study.options.folds:
        run.scores[columns.HELD_OUT] = _held_out(target, sampler, progress)
    return run


def _runs(
    studies: Sequence[Study],
    sampler: _Sampler,
    scheduler: Any,
    out: Path | None,
    progress: Progress,
) -> list[Run]:
    """Sample each model, unless an earlier call finished that and kept it in `out`."""
    kept, runs = {}, {}
    for number, study in enumerate(studies):
        # The user's own code and priors may have changed in ways that do not show.
        if out is not None and not (study.model.runs_users_code or sampler.priors):
            kept[number] = resuming.Finished(out, resuming.fingerprint(study, repr(sampler)))
            for arrays in kept[number].parts():
                runs[number] = Run.from_arrays(arrays)
                progress(study.model.name, resuming.RESUMED, 1, 1)
    left = [number for number in range(len(studies)) if number not in runs]
    if scheduler is None:
        reports = [functools.partial(progress, studies[number].model.name) for number in left]
        found: Any = enumerate(
            _scored(sampler, studies[n], own) for n, own in zip(left, reports, strict=True)
        )
    else:
        found = cluster.run(scheduler, _scored, sampler, [studies[number] for number in left])
    for index, run in found:
        runs[number := left[index]] = run
        progress(
            studies[number].model.name,
            kept[number].keep(0, run.arrays()) if number in kept else "done",
            1,
            1,
        )
    return [runs[number] for number in range(len(studies))]


def run(table: Data, options: Mapping[str, Any], out: Path | None, progress: Progress) -> Posterior:
    """Fit hierarchically, given the keywords of `jaxattn.fit`."""
    asked = keywords.split(options)[0]
    sampler = _Sampler.checked(asked)
    studies = [
        replace(each, links=effects.links(each)) for each in preparation.studies(table, options)
    ]
    sampler, optima, predictions = sampler._replace(compares=len(studies) > 1), {}, {}
    with devices.float64(runs_users_code=any(study.model.runs_users_code for study in studies)):
        hierarchies = (
            sampler.hierarchy(Target(each, sampler.priors, sampler.resolution)) for each in studies
        )
        effects.check_names(sampler.priors, [name for each in hierarchies for name in each.priors])
        runs = _runs(studies, sampler, asked["scheduler"], out, progress)
        rows = distributions.sampled(np.arange(studies[0].trials.rt.size))
        for study, own in zip(studies, runs, strict=True):
            status = Status.CONVERGED if own.status == "converged" else Status.NOT_CONVERGED
            medians = {label: np.median(each, axis=0) for label, each in own.coefficients.items()}
            optima[study.model.name] = Estimates(np.full(study.sizes.size, status, object), medians)
            if status == Status.CONVERGED:
                predictions[study.model.name] = distributions.by_simulation(
                    study, rows, medians, own.coefficients
                )
    findings = (line for study in studies for line in study.model.findings(study.terms, None))
    return Posterior(
        studies={study.model.name: study for study in studies},
        optima=optima,
        predictions=predictions,
        lines=(*description.of_studies(studies), *findings),
        runs=dict(zip(optima, runs, strict=True)),
        resolution=sampler.resolution,
        provenance=provenance.of(table, options),
        _given_priors=sampler.priors,
    )


def fit(
    table: Data, *, progress: Callable[[str, int, int], None] | None = None, **options: Any
) -> Posterior:
    """Fit a hierarchical model by NUTS, in float64 on all cores.

    Each group of `by` has its own coefficients, which are normal about the population's on the
    scale of a link. This is `jaxattn.fit` with `method="bayes"`, except that the default boundary
    is the hyperbola alone. Bad input raises `ValueError`.

    Args:
        table: A DataFrame, a file, or several files, with a row for each trial.
        progress: Called with a stage, and the finished and total draws.
        **options: Those of `jaxattn.fit`, such as `by`, `priors`, `correlated` and `chains`.
    """
    if options.get("method") not in (None, "bayes"):
        raise InputError("A Bayesian fit does not take method. It samples the solved likelihood.")
    options, out = catalogue.with_one_boundary(options) | {"method": "bayes"}, options.get("out")
    report = progress or (lambda *_: None)
    return files.saved(
        lambda: run(table, options, out and Path(out), lambda _, *rest: report(*rest)), options
    )
