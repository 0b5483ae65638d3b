"""Simulation beside ssm-simulators, the simulated likelihood, and the optimal boundary."""

import functools
import json
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.ddm_fit import REFERENCE, krajbich
from benchmarks.harness import Row, in_new_process, median_time, missing, once, verdict
from jaxattn import ddm, stopping

_TRIALS = 1_000_000
_KRAJBICH = {"rt_unit": "ms", "by": "subject", "non_decision": 0, "lapse": 0}
_DRIFT = "0 + I(leftrating - rightrating)"
# Each boundary, with the same model as ssm-simulators names it.
_MODELS = {
    "constant": (ddm.Constant, (1.0,), "ddm", {"a": 1.0}),
    "linear": (ddm.Linear, (1.5, 0.5), "angle", {"a": 1.5, "theta": np.arctan(0.5)}),
    "Weibull": (ddm.Weibull, (1.5, 2.0, 1.5), "weibull", {"a": 1.5, "alpha": 1.5, "beta": 2.0}),
}


def _bias(rt: np.ndarray, upper: np.ndarray, model: ddm.DDM) -> str:
    pairs = {"mean time": (rt, model.mean()), "P(upper)": (upper, model.choice_probability())}
    return ", ".join(
        f"{name} {drawn.mean() / exact - 1:+.2%} (s.e. {drawn.std() / drawn.size**0.5 / exact:.2%})"
        for name, (drawn, exact) in pairs.items()
    )


def _simulators(name: str, quick: bool) -> Iterator[Row]:
    family, shape, peer_name, theta = _MODELS[name]
    model, peer = ddm.DDM(1.0, family(*shape)), Row(f"A trial, {name} boundary: ssm-simulators")
    peer.verdict = missing("ssms")
    if not peer.verdict:
        from ssms.basic_simulators.simulator import simulator

        count, drawn = _TRIALS // (20 if quick else 4), {}
        theta = {"v": 1.0, "z": 0.5, "t": 0.0, **theta}
        peer.seconds = once(
            lambda: drawn.update(simulator(theta, peer_name, count, random_state=1))
        )
        peer.seconds /= count
        peer.verdict = _bias(drawn["rts"].astype(float), drawn["choices"] > 0, model)
    yield peer

    ours: dict[str, tuple[Callable[..., tuple], int]] = {
        "simulate_paths": (lambda key: ddm.simulate_paths(key, model, _TRIALS), 15),
        "sample": (lambda key: model.sample(key, _TRIALS), 200),
    }
    for title, (draw, target) in ours.items():

        def work(seed: int = 0, draw: Callable[..., tuple] = draw) -> tuple:
            return jax.block_until_ready(draw(jax.random.key(seed)))[:2]

        first, seconds = once(work), median_time(work, 5)
        rt, choice = np.concatenate([work(seed) for seed in range(1 if quick else 10)], axis=1)
        note = _bias(rt, choice, model)
        if peer.seconds:
            ratio = peer.seconds * _TRIALS / seconds
            note += "; " + verdict(f"{ratio:.0f}x faster; at least {target}x", ratio >= target)
        yield Row(
            f"A trial, {name} boundary: {title}", seconds / _TRIALS, first - seconds, verdict=note
        )


def time_workload() -> None:
    """Print the first and second time of a million paths and a gradient, and its error."""
    jax.config.update("jax_enable_x64", True)
    model = ddm.DDM(0.3 * np.linspace(-5, 5, 100), ddm.Hyperbolic(0.4, 0.12))
    rt, choice = model.sample(jax.random.key(0))

    @jax.jit
    @jax.value_and_grad
    def total(model: ddm.DDM) -> jax.Array:
        return ddm.path_log_prob(jax.random.key(1), model, rt, choice, paths=10_000).value.sum()

    seconds = [once(lambda: jax.block_until_ready(total(model))) for _ in range(2)]
    print(json.dumps([*seconds, float(abs(total(model)[0] - model.log_prob(rt, choice).sum()))]))


def _workload() -> Row:
    program = "from benchmarks.stopping import time_workload; time_workload()"
    _, peak, printed = in_new_process(["-c", program], {})
    first, second, error = json.loads(printed)
    work = "A million paths and a gradient: 100 trials, hyperbolic"
    return Row(work, second, first - second, peak, error, verdict("under 2 GB", peak < 2e9))


def _fits(study: pd.DataFrame) -> Iterator[Row]:
    fit, rows = functools.partial(jaxattn.fit, drift=_DRIFT, **_KRAJBICH), {}
    reference = pd.read_csv(REFERENCE)
    for name in ("hyperbolic", "optimal"):
        first = once(functools.partial(fit, study, boundary=name))
        seconds = median_time(functools.partial(fit, study, boundary=name), 3)
        found = fit(study, boundary=name).table["log_likelihood"]
        error = (found - reference[name]).abs().max(skipna=False)
        rows[name] = Row(f"Krajbich, 39 subjects: {name}", seconds, first - seconds, error=error)
    (warm, compiling), (base, base_compiling) = (
        (rows[name].seconds, rows[name].compiling) for name in ("optimal", "hyperbolic")
    )
    cold, warm = (warm + compiling) / (base + base_compiling), warm / base
    text = f"{cold:.1f}x the hyperbola's time, {warm:.1f}x without compiling; at most 3x"
    rows["optimal"].verdict = verdict(text, max(cold, warm) <= 3)
    yield from rows.values()

    some, tables = study[study["subject"].isin(reference["subject"][:6])], []
    first, second = (
        once(lambda: tables.append(fit(some, boundary="hyperbolic", method="paths").table))
        for _ in range(2)
    )
    error = (tables[0]["log_likelihood"] - reference["hyperbolic"][:6]).abs().max(skipna=False)
    yield Row("Krajbich, 6 subjects: hyperbolic, by paths", second, first - second, error=error)


def _general_solver() -> Row:
    rule, t = stopping.UncertainDifference(0.05, 1.0, 1.0), np.geomspace(1e-3, 100, 200)

    def work() -> jax.Array:
        return stopping.solve(0.05, rule.variance).belief(t).block_until_ready()

    first, seconds = once(work), median_time(work, 9)
    error = float(np.abs(work() / rule.belief(t) - 1).max())
    return Row("stopping.solve, relative error in k", seconds, first - seconds, error=error)


def rows(quick: bool) -> Iterator[Row]:
    for name in list(_MODELS)[: 1 if quick else None]:
        yield from _simulators(name, quick)
    if quick:
        return
    yield from (_workload(), _general_solver())
    study = krajbich()
    if note := "skipped: no Krajbich data" if study is None else missing("formulaic"):
        yield Row("Fits of the optimal boundary", verdict=note)
    else:
        yield from _fits(study)
