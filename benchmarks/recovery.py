"""How often intervals cover the truth, and what the spreads over trials cost."""

from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, median_time, missing, once, verdict
from jaxattn import ddm

_SUBJECTS = 500
_VALUES = np.array([-1.5, -0.5, 0.5, 1.5])
_TRUTH = {"drift[value]": 0.7, "g": 0.6, "h": 0.4, "non_decision": 0.3}


def _coverage(trials: int, time_outs: float) -> Row:
    work = f"Recovery, {_SUBJECTS} x {trials:,} trials, hyperbolic, {time_outs:.0%} time-outs"
    if note := missing("formulaic"):
        return Row(work, verdict=note)
    slope, g, h, delay = _TRUTH.values()
    model = ddm.DDM(slope * _VALUES, ddm.Hyperbolic(g, h), non_decision=delay)
    shape = (_SUBJECTS, trials // _VALUES.size, _VALUES.size)
    rt, choice = model.sample(jax.random.key(0), shape)
    columns = {"subject": np.arange(_SUBJECTS)[:, None, None], "value": _VALUES}
    columns |= {"rt": rt, "choice": choice}
    study = pd.DataFrame({name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()})
    options = {"by": "subject", "drift": "0 + value", "boundary": "hyperbolic", "lapse": 0}
    options |= {"deadline": study["rt"].quantile(1 - time_outs)} if time_outs else {}

    tables = []
    seconds = once(lambda: tables.append(jaxattn.fit(study, starts=2, **options).table))
    # A fit with no interval counts as a miss.
    covered = {
        name: ((tables[0][name] - true).abs() < 1.96 * tables[0][f"se_{name}"]).mean()
        for name, true in _TRUTH.items()
    }
    text = ", ".join(f"{name} {share:.1%}" for name, share in covered.items())
    met = all(0.92 <= share <= 0.98 for share in covered.values())
    return Row(work, seconds, verdict=verdict(f"95% intervals cover {text}; 92 to 98%", met))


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
    if not quick:
        yield from _spreads()
        yield from (
            _coverage(trials, share) for trials, share in ((400, 0), (400, 0.15), (3000, 0))
        )
