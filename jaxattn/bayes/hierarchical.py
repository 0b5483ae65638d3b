"""`jaxattn.bayes.fit`: from a table to a checked posterior."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn import workflow
from jaxattn.bayes import diagnostics, parameters, posterior
from jaxattn.bayes.diagnostics import Diagnostics
from jaxattn.bayes.hierarchy import Hierarchy
from jaxattn.bayes.likelihood import Likelihood
from jaxattn.bayes.posterior import Posterior, Run
from jaxattn.bayes.sampling import Chains, Draws, compiled, in_threads, joined
from jaxattn.fitting.settings import as_label, as_names
from jaxattn.tables.reading import Data
from jaxattn.tables.table import InputError, listing

Progress = Callable[[str, int, int], None]

_SUPPORTED = {
    *("rt", "rt_unit", "choice", "upper", "by", "where", "drop_missing", "deadline", "stimulus"),
    *("coding", "columns", "encoding", "decimal", "sheet", "drift", "non_decision", "start"),
    *("noise", "lapse", "lapse_max", "drift_sd", "start_range", "non_decision_range"),
    *("height", "rate", "g", "h", "scale", "shape", "rt_min", "rt_max", "go_no_go"),
    *("no_response", "signed_rt", "header", "file_pattern"),
}
_AUTOMATIC_DRAWS = (500, 750, 1000, 1500, 2000, 3000, 4000)
_HOPELESS_EXCESS = 0.03
_DRAWS_AT_ONCE = 25
_MOST_RESTARTS, _RESTART_STEP = 2, 0.6
_CHECKED_DRAWS = 40


def _check_options(boundary: object, options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in inspect.signature(workflow.fit).parameters:
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}")
        if name not in _SUPPORTED:
            raise InputError(
                f"A Bayesian fit does not take {name}. Leave it out, or write your own NumPyro "
                "model with bayes.Responses."
            )
    if not isinstance(boundary, str) or boundary.strip().casefold() not in parameters.BOUNDARIES:
        raise InputError(
            f"boundary must be one of {listing(parameters.BOUNDARIES)}, but is {boundary!r}. For "
            "any other, write your own NumPyro model with bayes.Responses."
        )


def _check_sampler(
    chains: int, warmup: int, draws: int | None, target_accept: float, seed: int, resolution: int
) -> None:
    ranges = {
        "resolution": (resolution, 1, 4),
        "chains": (chains, 2, 64),
        "warmup": (warmup, 20, 10**5),
        "seed": (seed, 0, 2**32 - 1),
    }
    ranges |= {} if draws is None else {"draws": (draws, 10, 10**5)}
    for name, (value, least, most) in ranges.items():
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            raise InputError(
                f"{name} must be a whole number from {least} to {most:,}, but is {value!r}."
            )
    if not isinstance(target_accept, float) or not 0.5 <= target_accept < 1:
        raise InputError(f"target_accept must be from 0.5 to below 1, but is {target_accept!r}.")


def _sample(
    chains: Chains, likelihood: Likelihood, counts: Sequence[int], progress: Progress
) -> tuple[Run, Diagnostics]:
    """Draw up to each count in turn, until the chains have mixed.

    After a divergence the draws are dropped and the step is shortened, but only twice.
    """
    parts: list[Draws] = []
    restarts = taken = 0
    for count in counts:
        while taken < count:
            parts.append(chains.draw(size := min(_DRAWS_AT_ONCE, count - taken)))
            progress("sampling", taken := taken + size, count)
            if restarts < _MOST_RESTARTS and parts[-1].statistics["diverging"].any():
                chains.step_size *= _RESTART_STEP
                parts, restarts, taken = [], restarts + 1, 0
        draws = joined(parts)
        named = posterior.named(likelihood, draws.points)
        mixing = diagnostics.by_parameter(named)
        found = diagnostics.worst(mixing, draws.statistics["diverging"], restarts)
        # R-hat's excess over 1 falls as 1/count, so a large one shows that more draws are in vain.
        in_vain = not (found.r_hat - 1) * count < _HOPELESS_EXCESS * counts[-1]
        if found.mixed or found.divergences or in_vain:
            break
    return Run(likelihood, draws, named, mixing), found


def _numerical_error(chains: Chains, run: Run) -> float:
    """Return the largest change in log-likelihood at twice the resolution.

    The draws are those at which each coefficient is most extreme, and others evenly spaced.
    """
    likelihood, rows = run.likelihood, run.coefficients
    even = np.linspace(0, len(rows) - 1, _CHECKED_DRAWS).astype(int)
    chosen = np.unique(np.r_[rows.min(1).argmin(0), rows.max(1).argmax(0), even])
    finer = functools.partial(likelihood.log_densities, resolution=2 * likelihood.resolution)
    kernel = compiled(finer, rows[0], likelihood.blocks)

    def change(draw: np.ndarray) -> float:
        return kernel(draw, likelihood.blocks).sum() - chains.totals(draw)[0].sum()

    return float(np.abs(in_threads(change, rows[chosen])).max())


def fit(
    table: Data,
    *,
    boundary: str = "hyperbolic",
    priors: Mapping[str, Any] | None = None,
    shared: str | Sequence[str] | None = None,
    chains: int = 4,
    warmup: int = 200,
    draws: int | None = None,
    target_accept: float = 0.85,
    seed: int = 0,
    resolution: int = 1,
    progress: Progress | None = None,
    **options: Any,
) -> Posterior:
    """Fit a hierarchical drift-diffusion model by NUTS, in float64 on all cores.

    Each group of `by` has its own coefficients, which are normal about the population's: on the
    log scale for what is positive, and the logit for lapses. Bad input raises `ValueError`.

    Args:
        table: A DataFrame, a file, or several files, with a row for each trial.
        boundary: constant, linear, exponential, hyperbolic or weibull.
        priors: NumPyro distributions in place of the defaults, by the name of the variable,
            as in "population_drift" and "spread_drift".
        shared: Parameters, or coefficients such as "drift[value]", that all groups share.
        chains: How many chains to run.
        warmup: The draws of each chain that only tune the sampler.
        draws: The draws to keep from each chain. By default it takes from 500 to 4,000, and
            stops once R-hat and the effective sample sizes pass.
        target_accept: The rate of acceptance to tune for. Higher is slower and safer.
        seed: That of the sampler.
        resolution: That of the solver.
        progress: Called with a stage, and the finished and total draws.
        **options: Those of `jaxattn.fit` for the data and the model, such as `by` and `drift`.
    """
    _check_options(boundary, options)
    _check_sampler(chains, warmup, draws, target_accept, seed, resolution)
    report, times = progress or (lambda *_: None), [time.perf_counter()]
    study = workflow.prepare(table, boundary=boundary, **options)
    with jax.enable_x64(True):
        free = parameters.free_parameters(study, [*map(as_label, as_names(shared))], priors or {})
        likelihood = Likelihood(study, free, resolution)
        sampler = Chains(Hierarchy(free, study.sizes.size), likelihood, chains, seed)
        times.append(time.perf_counter())
        sampler.warm_up(warmup, target_accept, functools.partial(report, "warm-up"))
        times.append(time.perf_counter())
        counts = _AUTOMATIC_DRAWS if draws is None else (draws,)
        run, found = _sample(sampler, likelihood, counts, report)
        times.append(time.perf_counter())
        found = found._replace(numerical_error=_numerical_error(sampler, run))
    stages = ("preparing", "warm-up", "sampling", "checking")
    seconds = dict(zip(stages, np.diff([*times, time.perf_counter()]).tolist(), strict=True))
    return Posterior(found, seconds, run)
