"""How often a spline's band covers the truth, and what a model's features cost."""

from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, median_time, missing, once, verdict
from jaxattn import ddm

_TRIALS = 400
_VALUES = np.array([-1.5, -0.5, 0.5, 1.5])
_TRUTH = {"drift[value]": 0.7, "g": 0.6, "h": 0.4, "non_decision": 0.3}


def _model() -> ddm.DDM:
    slope, g, h, delay = _TRUTH.values()
    return ddm.DDM(slope * _VALUES, ddm.Hyperbolic(g, h), non_decision=delay)


def _study(subjects: int, trials: int) -> pd.DataFrame:
    shape = (subjects, trials // _VALUES.size, _VALUES.size)
    rt, choice = _model().sample(jax.random.key(0), shape)
    columns = {"subject": np.arange(subjects)[:, None, None], "value": _VALUES}
    columns |= {"rt": rt, "choice": choice}
    return pd.DataFrame({name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()})


def _band() -> Row:
    study, found = _study(100, _TRIALS), []
    options = {
        "by": "subject",
        "drift": "0 + value",
        "non_decision": _TRUTH["non_decision"],
        "lapse": 0,
    }
    seconds = once(lambda: found.append(jaxattn.fit(study, boundary="spline", starts=1, **options)))
    early, late = (study["rt"] - _TRUTH["non_decision"]).quantile([0.05, 0.95])
    band = found[0].boundaries().query(f"{early} < t < {late}")
    true = np.asarray(_model().boundary(band["t"].to_numpy()))
    covered = ((band["lower"] < true) & (true < band["upper"])).mean()
    converged = (found[0].table["status"] == "converged").sum()
    note = f"{converged} converged; the 95% band covers {covered:.1%} of the middle 90% of times"
    return Row(f"Splines, 100 x {_TRIALS} trials from a hyperbola", seconds, verdict=note)


def _speed_cliff() -> Iterator[Row]:
    study, base = _study(20, _TRIALS), None
    for title, start in (
        ("one start", "free"),
        ("a start for each of 4 conditions", "0 + C(value)"),
    ):

        def work(start: str = start) -> None:
            jaxattn.fit(study, by="subject", drift="0 + value", boundary="hyperbolic", start=start)

        first, seconds = once(work), once(work)
        base = base or seconds
        yield Row(
            f"Fit, 20 x {_TRIALS} trials, {title}",
            seconds,
            first - seconds,
            verdict=f"{seconds / base:.1f}x",
        )


def _spreads() -> Iterator[Row]:
    drift, base = np.linspace(-1, 1, 100), None
    rt, choice = ddm.DDM(drift, ddm.Constant(1.2), non_decision=0.4).sample(jax.random.key(0))
    function = jax.jit(jax.value_and_grad(lambda model: model.log_prob(rt, choice).sum()))
    for name in (None, "drift_sd", "non_decision_range", "start_range"):
        spread = {name: 0.2} if name else {}
        model = ddm.DDM(drift, ddm.Hyperbolic(0.6, 0.2), 1, 0.1, 0.3, **spread)

        def work(model: ddm.DDM = model) -> None:
            jax.block_until_ready(function(model))

        compiling, seconds = once(work), median_time(work, 500)
        base = base or seconds
        note = f"{seconds / base:.2f}x" if name else ""
        if name == "drift_sd":
            note = verdict(f"{note}; under 1.2x", seconds < 1.2 * base)
        title = f"100 trials, hyperbolic, a start: value and gradient, {name or 'no spread'}"
        yield Row(title, seconds, compiling, verdict=note)


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    yield from _spreads()
    if note := missing("formulaic"):
        yield Row("Fits with formulas", verdict=note)
        return
    yield from _speed_cliff()
    yield _band()
