"""A hierarchical collapsing-boundary fit to the Cavanagh data, by NUTS."""

from collections.abc import Iterator

import jaxattn
from benchmarks.harness import Row, missing, once, verdict

_WORK = "Cavanagh, 14 subjects, hyperbolic: hierarchical NUTS"


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    if note := missing("numpyro", "arviz", "formulaic", "pooch"):
        yield Row(_WORK, verdict=note)
        return
    try:
        trials = jaxattn.datasets.load("cavanagh2011")
    except ValueError:
        yield Row(_WORK, verdict="skipped: not downloaded, and not in JAXATTN_DATA")
        return

    options = {"by": "subj_idx", "choice": "response", "drift": "0 + stim", "non_decision_range": 0}
    runs = []
    seconds = once(lambda: runs.append(jaxattn.bayes.fit(trials, **options)))
    posterior, found = runs[0], runs[0].diagnostics
    steps = posterior.to_arviz(
        log_likelihood=False, posterior_predictive=False, unconverged=True
    ).sample_stats["n_steps"]
    text = f"R-hat {found.r_hat:.4f}, {found.divergences} divergences, {found.restarts} restarts"
    yield Row(
        f"{_WORK}, {steps.shape[0]} x {steps.shape[1]:,} draws",
        seconds,
        posterior.seconds["preparing"],
        error=found.numerical_error,
        verdict=verdict(f"{text}; under 1.01", posterior.status == "converged"),
    )
    population = (
        posterior.summary().filter(like="population_", axis=0)["ess_bulk"].min(skipna=False)
    )
    fewest = {"bulk": found.ess_bulk, "tail": found.ess_tail, "population, bulk": population}
    rates = "; ".join(f"{name} {n:,.0f}, {n / seconds:.1f} a second" for name, n in fewest.items())
    yield Row("  The fewest effective draws of any parameter", verdict=rates)
    yield Row(
        "  Sampling alone",
        posterior.seconds["sampling"],
        verdict=f"{steps.mean().item():.1f} gradients a draw",
    )
