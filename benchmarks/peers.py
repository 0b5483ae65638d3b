"""The constant-boundary DDM beside its fastest peers in Python, hddm-wfpt and HSSM."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, in_new_process, median_time, missing, once, verdict
from jaxattn import ddm
from jaxattn._numerics.compiling import compiler_options

_TRIALS = 512
# Both sides' lapses: 2% of responses, uniform up to 5 s.
_LAPSES, _LAPSE_DENSITY = {"lapse": 0.02, "lapse_max": 5.0}, 0.1
_FULL = {"drift": 1.0, "height": 1.0, "non_decision": 0.3, "drift_sd": 0.8}
_FULL |= {"start_range": 0.4, "non_decision_range": 0.2}
_WORDS = {"by": "id", "choice": "word", "drift": "0 + stim_cat", "boundary": "constant", **_LAPSES}
_FREE = dict.fromkeys(("start", "drift_sd", "start_range"), "free")
_OUR_FIT = """
import sys, jaxattn
table = jaxattn.fit(sys.argv[1], **{}).table
print(table["log_likelihood"].to_json(orient="values"))
"""


def _full_model(values: dict[str, Any], **options: Any) -> ddm.DDM:
    rest = {name: value for name, value in values.items() if name != "height"}
    return ddm.DDM(boundary=ddm.Constant(values["height"]), **rest, **options)


def _per_trial(function: Callable[..., Any], *arguments: Any) -> float:
    def work() -> None:
        jax.block_until_ready(function(*arguments))

    work()
    return median_time(work, 101) / _TRIALS


def _with_gradient(log_densities: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.jit(jax.value_and_grad(lambda *given: log_densities(*given).sum()), **options)


def _full_densities() -> Iterator[Row]:
    from hddm_wfpt import wfpt

    rt, choice = map(np.asarray, _full_model(_FULL).sample(jax.random.key(0), _TRIALS))
    exact = _full_model(_FULL, resolution=4).log_prob(rt, choice)
    theirs = ddm.to_parameters(_full_model(_FULL), "hddm")
    ordered = [float(theirs[name]) for name in ("v", "sv", "a", "z", "sz", "t", "st")]
    signed = np.where(choice == 1, rt, -rt)

    def peer() -> np.ndarray:
        return wfpt.pdf_array(signed, *ordered, logp=True)

    base = _per_trial(peer)
    yield Row(
        "Full DDM, a trial: hddm-wfpt's default, value", base, error=abs(peer() - exact).max()
    )
    free = _FREE | {"start": 0, "lapse": 0, "boundary": "constant", "resolution": 1}
    likelihood = jaxattn.likelihood(pd.DataFrame({"rt": rt, "choice": choice}), **free)
    for title, function in {
        "`log_prob`": lambda values: _full_model(values).log_prob(rt, choice),
        "a fit's likelihood": likelihood.by_trial,
    }.items():
        seconds = _per_trial(_with_gradient(function, compiler_options=compiler_options()), _FULL)
        target = verdict(f"{seconds / base:.1f}x the cost; at most 2x", seconds <= 2 * base)
        error = abs(function(_FULL) - exact).max()
        yield Row(f"  {title}, value and gradient", seconds, error=error, verdict=target)


def _hssm_densities() -> Callable[..., Any]:
    """Return HSSM's log density as its own NumPyro sampler has it, in JAX."""
    import pytensor.tensor as pt
    from hssm.likelihoods import logp_ddm
    from pymc.sampling.jax import get_jaxified_graph

    inputs = [pt.dmatrix(), pt.dvector(), pt.dvector(), pt.dvector()]
    data, drift, height, delay = inputs
    function = get_jaxified_graph(inputs, [logp_ddm(data, drift, height, 0.5, delay)])
    return lambda rt, choice, *values: function(jnp.c_[rt, 2 * choice - 1], *values)[0]


def _simple_densities() -> Iterator[Row]:
    def ours(rt: Any, choice: Any, drift: Any, height: Any, delay: Any) -> Any:
        return ddm.DDM(drift, ddm.Constant(height), non_decision=delay).log_prob(rt, choice)

    rt, choice = ddm.DDM(1.0, ddm.Constant(1.0), non_decision=0.3).sample(
        jax.random.key(0), _TRIALS
    )
    values, peer = np.repeat([[1], [1], [0.3]], _TRIALS, 1), _hssm_densities()
    apart = abs(ours(rt, choice, *values) - peer(rt, choice, *values)).max()
    for title, function in {"HSSM": peer, "jaxattn": ours}.items():
        gradient = _with_gradient(lambda x, *data, f=function: f(*data, *x))
        seconds = _per_trial(gradient, jnp.asarray(values), rt, choice)
        yield Row(f"Simple DDM, a trial and its gradient: {title}", seconds, error=apart)


def _speed_acc() -> pd.DataFrame | None:
    path = Path(os.environ.get("JAXATTN_DATA", ""), "speed_acc.csv")
    if not path.is_file():
        return None
    kept = pd.read_csv(path).query("id <= 2 and not censor and response != 'error'")
    return kept.assign(word=(kept["response"] == "word") * 1)[["id", "stim_cat", "word", "rt"]]


def _whole_fits(study: pd.DataFrame) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        study.to_csv(path := f"{folder}/trials.csv", index=False)
        base, _, printed = in_new_process(["-m", "benchmarks.peers_hddm", path], {})
        seconds, _, ours = in_new_process(["-c", _OUR_FIT.format(_WORDS | _FREE), path], {})
    reached = 0.0
    for (_, own), (*drifts, given) in zip(study.groupby("id"), json.loads(printed), strict=True):
        drift = np.where(own["stim_cat"] == "word", *drifts)
        model = ddm.from_parameters("hddm", v=drift, **given, p_outlier=_LAPSES["lapse"])
        reached += model.log_prob(own["rt"].to_numpy(), own["word"].to_numpy()).sum()
    gain = np.sum(np.array(json.loads(ours), float)) - reached
    text = f"{base / seconds:.1f}x as fast, and {gain:.2f} higher; at least 2x, and no lower"
    yield Row("A cold full-DDM fit of 2 speed_acc subjects: hddm-wfpt and SciPy", base)
    yield Row("  jaxattn", seconds, verdict=verdict(text, base >= 2 * seconds and gain > -0.01))

    def warm(**options: Any) -> float:
        jaxattn.fit(study, **_WORDS, **options)
        return median_time(lambda: jaxattn.fit(study, **_WORDS, **options), 3)

    without, free = warm(non_decision_range=0), warm()
    text = verdict(f"{free / without:.1f}x; at most 1.5x", free <= 1.5 * without)
    yield Row("Their simple fit, compiled: no range of non-decision times", without)
    yield Row("  with that range free", free, verdict=text)


def _numpyro_on_hssm(trials: pd.DataFrame) -> tuple[float, str]:
    """Return the fewest effective draws of the same hierarchy, and its diagnostics."""
    import arviz
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS, init_to_median

    log_densities = _hssm_densities()
    (subject, labels), stimulus = pd.factorize(trials["subj_idx"]), pd.factorize(trials["stim"])[0]
    rt, choice = trials["rt"].to_numpy(), trials["response"].to_numpy()
    # Three drifts, and the logs of the height and of the non-decision time.
    centres, widths = np.array([0, 0, 0, 0.1, -1]), np.array([1.8, 1.8, 1.8, 1, 1])

    def model() -> None:
        mean = numpyro.sample("mean", distributions.Normal(centres, widths))
        spread = numpyro.sample("spread", distributions.HalfNormal(widths / 2))
        # Centred, which with this many trials mixes far better than standardised effects do.
        own = numpyro.sample("own", distributions.Normal(mean, spread).expand((len(labels), 5)))
        decided = log_densities(rt, choice, own[subject, stimulus], *jnp.exp(own[subject, 3:]).T)
        stray = np.log(_LAPSES["lapse"] * _LAPSE_DENSITY)
        numpyro.factor("trials", jnp.logaddexp(decided + np.log1p(-_LAPSES["lapse"]), stray).sum())

    kernel = NUTS(model, init_strategy=init_to_median)
    sizes = {"num_warmup": 300, "num_samples": 500, "num_chains": 2, "chain_method": "sequential"}
    sampler = MCMC(kernel, **sizes, progress_bar=False)
    sampler.run(jax.random.key(0))
    draws = sampler.get_samples(group_by_chain=True)
    shown = arviz.convert_to_dataset({n: np.asarray(draws[n]) for n in ("mean", "spread", "own")})
    worst = float(arviz.rhat(shown).to_array().max())
    return float(arviz.ess(shown).to_array().min()), f"R-hat {worst:.3f}"


def _hierarchies() -> Iterator[Row]:
    trials, found = jaxattn.datasets.load("cavanagh2011"), []
    base = once(lambda: found.append(_numpyro_on_hssm(trials)))
    base_rate = found[0][0] / base
    text = f"{base_rate:.1f} effective draws a second, {found[0][1]}"
    yield Row("Cavanagh, hierarchical simple DDM: NumPyro on HSSM", base, verdict=text)
    options = {"by": "subj_idx", "choice": "response", "drift": "0 + stim", "boundary": "constant"}
    options |= {"non_decision_range": 0, **_LAPSES}
    seconds = once(lambda: found.append(jaxattn.bayes.fit(trials, **options)))
    rate = found[1].diagnostics.ess_bulk / seconds
    text = f"{rate:.1f} a second, {found[1].status}: {rate / base_rate:.1f}x; at least 5x"
    yield Row("  jaxattn", seconds, verdict=verdict(text, rate >= 5 * base_rate))


def _full_hierarchy() -> Row:
    values = _FULL | {"drift": np.linspace(0.7, 1.3, 4)[:, None]}
    rt, choice = _full_model(values, **_LAPSES).sample(jax.random.key(0), (4, 400))
    columns = {"subject": np.indices(rt.shape)[0], "rt": rt, "choice": choice}
    study, found = pd.DataFrame({name: np.ravel(each) for name, each in columns.items()}), []
    options = {"by": "subject", "boundary": "constant", **_FREE, "start": 0}
    began = os.times()
    seconds = once(lambda: found.append(jaxattn.bayes.fit(study, **options)))
    minutes = (sum(os.times()[:2]) - sum(began[:2])) / 60
    text = f"{found[0].status}, in {minutes:.1f} CPU minutes; at most 4"
    met = minutes <= 4 and found[0].status == "converged"
    return Row("Hierarchical full DDM, 4 subjects x 400", seconds, verdict=verdict(text, met))


def rows(quick: bool) -> Iterator[Row]:
    if note := missing("hddm_wfpt", "hssm"):
        yield Row("hddm-wfpt and HSSM", verdict=note)
        return
    yield from _full_densities()
    if quick:
        return
    yield from _simple_densities()
    if (study := _speed_acc()) is None:
        yield Row("Whole fits", verdict="skipped: the data are not in JAXATTN_DATA")
        return
    yield from _whole_fits(study)
    yield from _hierarchies()
    yield _full_hierarchy()
