"""The likelihood and the fit command on the Krajbich data, beside PyDDM, and how fits scale."""

import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, in_new_process, median_time, missing, once, verdict
from jaxattn import ddm

REFERENCE = Path(__file__).parents[1] / "tests/reference/krajbich2010_log_likelihoods.csv"
_SUBJECT = 10
_NEAR_OPTIMUM = np.array([0.3123, 0.3850, 0.1184])  # drift per rating point, g and h
COMMAND = [
    *("--rt", "rt", "--rt-unit", "ms", "--choice", "choice", "--by", "subject"),
    *("--drift", "0 + I(leftrating - rightrating)", "--non-decision", "0", "--lapse", "0"),
    *("--boundary", "hyperbolic", "--boundary", "exponential", "--overwrite"),
]


def krajbich() -> pd.DataFrame | None:
    local = Path(os.environ.get("JAXATTN_DATA", ""), "krajbich2010_trials.csv")
    if local.is_file():
        return pd.read_csv(local)
    try:
        return None if missing("pooch") else jaxattn.datasets.load("krajbich2010")
    except ValueError:
        return None


def _our_likelihood(trials: pd.DataFrame, resolution: int) -> tuple[float, Row]:
    def total(x: jax.Array, rt: jax.Array, choice: jax.Array, value: jax.Array) -> jax.Array:
        model = ddm.DDM(x[0] * value, ddm.Hyperbolic(x[1], x[2]), resolution=resolution)
        return model.log_prob(rt, choice).sum()

    arrays = [jax.numpy.asarray(trials[name]) for name in ("rt", "choice", "value")]
    function = jax.jit(jax.value_and_grad(total) if resolution == 1 else lambda *a: (total(*a),))

    def evaluate() -> float:
        return float(jax.block_until_ready(function(_NEAR_OPTIMUM, *arrays))[0])

    compiling = once(evaluate)
    work = f"Subject {_SUBJECT}, hyperbolic: jaxattn, value and gradient"
    return evaluate(), Row(work, median_time(evaluate, 2000 if resolution == 1 else 1), compiling)


def _pyddm_likelihood(trials: pd.DataFrame, exact: float) -> Row:
    work = f"Subject {_SUBJECT}, hyperbolic: PyDDM at its default grid, value"
    if note := missing("pyddm"):
        return Row(work, verdict=note)
    import paranoid.settings
    import pyddm

    # PyDDM turns these run-time checks off itself while it fits.
    paranoid.settings.Settings.set(enabled=False)
    slope, g, h = _NEAR_OPTIMUM.tolist()
    model = pyddm.gddm(
        drift=lambda value: slope * value,
        bound=lambda t: 1 / (g + h * t),
        mixture_coef=0,
        conditions=["value"],
        T_dur=float(np.ceil(trials["rt"].max())),
    )
    sample = pyddm.Sample.from_pandas_dataframe(trials, "rt", "choice")
    loss = pyddm.LossLikelihood(
        sample, required_conditions=["value"], dt=model.dt, T_dur=model.T_dur
    )
    error = abs(loss.loss(model) + exact)
    return Row(work, median_time(lambda: loss.loss(model), 9), error=error)


def _command(study: pd.DataFrame, peer_seconds: float | None) -> Iterator[Row]:
    work = "Whole command, 39 subjects and 2 boundaries"
    if note := missing("typer", "formulaic", "matplotlib", "platformdirs"):
        yield Row(work, verdict=note)
        return
    with tempfile.TemporaryDirectory() as folder:
        study.to_csv(data := Path(folder, "trials.csv"), index=False)
        Path(folder, "cache").mkdir()
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache")),
            "JAXATTN_NO_CACHE": "0",
        }
        arguments = ["-m", "jaxattn", "fit", str(data), *COMMAND, "--out", folder]
        (cold, peak, _), (warm, warm_peak, _) = (
            in_new_process(arguments, environment) for _ in range(2)
        )
        found = pd.read_csv(Path(folder, "fits.csv")).set_index(["subject", "boundary"])
    reference = pd.read_csv(REFERENCE, index_col="subject").stack()
    error = np.abs(found["log_likelihood"].to_numpy() - reference[found.index].to_numpy()).max()
    target = verdict("under 1.5 GB", peak < 1.5e9)
    if peer_seconds:
        evaluations = cold / peer_seconds
        target = (
            verdict(f"{evaluations:.0f} PyDDM values; at most 100", evaluations <= 100)
            + f"; {target}"
        )
    yield Row(f"{work}: cold", cold, cold - warm, peak, error, target)
    yield Row(f"{work}: warm", warm, None, warm_peak, error)


def simulate(subjects: int, trials: int) -> pd.DataFrame:
    """Return a study in which every trial has its own drift."""
    value = np.random.default_rng(0).normal(size=subjects * trials)
    model = ddm.DDM(
        0.6 * value, ddm.Hyperbolic(0.5, 0.3), non_decision=0.3, lapse=0.02, lapse_max=5
    )
    rt, choice = model.sample(jax.random.key(0))
    subject = np.repeat(np.arange(subjects), trials)
    return pd.DataFrame({"subject": subject, "value": value, "rt": rt, "choice": choice})


def time_fit(path: str) -> None:
    """Print the first and the second time of a fit. This runs in a process of its own."""
    study = pd.DataFrame(dict(np.load(path)))
    drift = "free" if missing("formulaic") else "0 + value"
    fit = functools.partial(
        jaxattn.fit, study, by="subject", drift=drift, boundary="hyperbolic", lapse_max=5
    )
    tables = []
    seconds = [once(lambda: tables.append(fit().table)) for _ in range(2)]
    if not (tables[0]["status"] == "converged").all():
        raise RuntimeError(f"not every fit converged:\n{tables[0]['status'].value_counts()}")
    print(json.dumps([*seconds, tables[0]["numerical_error"].max(skipna=False)]))


def _scaling() -> Iterator[Row]:
    everything = simulate(1, 1_000_000)
    for sizes in ([(40, 100), (400, 100)], [(1, 10_000), (1, 100_000), (1, 1_000_000)]):
        previous = None
        for subjects, trials in sizes:
            study = everything.head(subjects * trials).assign(
                subject=np.repeat(np.arange(subjects), trials)
            )
            with tempfile.TemporaryDirectory() as folder:
                np.savez(path := Path(folder, "study.npz"), **study)
                program = f"from benchmarks.ddm_fit import time_fit; time_fit({str(path)!r})"
                _, peak, printed = in_new_process(
                    ["-c", program], {"JAX_ENABLE_COMPILATION_CACHE": "0"}
                )
            first, second, error = json.loads(printed)
            targets = []
            if previous:
                cold, warm = first / previous[0], second / previous[1]
                text = f"{cold:.1f}x the time, {warm:.1f}x without compiling; at most 10x"
                targets.append(verdict(text, max(cold, warm) <= 10))
            if trials == 1_000_000:
                targets.append(verdict("under 4 GB", peak < 4e9))
            work = f"Simulated hyperbolic fit, {subjects} x {trials:,} trials"
            yield Row(work, second, first - second, peak, error, "; ".join(targets))
            previous = first, second


def rows(quick: bool) -> Iterator[Row]:
    study = krajbich()
    if study is None:
        yield Row("The Krajbich data", verdict="skipped: not downloaded, and not in JAXATTN_DATA")
    else:
        own = study[study["subject"] == _SUBJECT]
        value = (own["leftrating"] - own["rightrating"]).astype(float)
        trials = pd.DataFrame({"rt": own["rt"] / 1000, "choice": own["choice"], "value": value})
        (found, ours), (exact, _) = _our_likelihood(trials, 1), _our_likelihood(trials, 4)
        ours.error, peer = abs(found - exact), _pyddm_likelihood(trials, exact)
        if peer.seconds and ours.seconds:
            ratio = peer.seconds / ours.seconds
            ours.verdict = verdict(f"{ratio:.0f}x faster; at least 300x", ratio >= 300)
        yield from (ours, peer)
        if not quick:
            yield from _command(study, peer.seconds)
    if not quick:
        yield from _scaling()
