"""How often the uncertainty that a fit shows by default covers the truth."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, missing, once, verdict
from jaxattn import Fits, ddm

_SUBJECTS = 300
_COMMON = {"drift": 1.0, "non_decision": 0.35}
TRUTHS = {
    "constant": {"height": 1.0, **_COMMON, "non_decision_range": 0.15},
    "hyperbolic": {"g": 0.7, "h": 0.5, **_COMMON, "non_decision_range": 0.0},
}


def study(boundary: str, subjects: int, trials: int, lapses: bool = False, **options: Any) -> Fits:
    """Simulate subjects, and fit them with the defaults, which assume that they lapse."""
    truth = dict(TRUTHS[boundary])
    rest = {name: truth.pop(name) for name in (*_COMMON, "non_decision_range")}
    rest |= {"lapse": 0.02, "lapse_max": 4.0, "lapse_tail": 0.25} if lapses else {}
    model = ddm.DDM(boundary=getattr(ddm, boundary.title())(**truth), **rest)
    rt, choice = model.sample(jax.random.key(trials), (subjects * trials,))
    subject = np.repeat(np.arange(subjects), trials)
    table = pd.DataFrame({"subject": subject, "rt": rt, "choice": choice})
    return jaxattn.fit(table, by="subject", boundary=boundary, **options)


def shown(fits: Fits, truth: Mapping[str, float]) -> pd.DataFrame:
    """Say, for each subject and parameter, whether it has a standard error and is covered.

    The interval is 1.96 standard errors each way, or else the profile. No interval is a miss.
    """
    table, parts = fits.table.set_index("subject"), {}
    for name, true in truth.items():
        has_error = table[f"se_{name}"].notna()
        covered = (table[name] - true).abs() < 1.96 * table[f"se_{name}"]
        if fits.intervals is not None:
            own = fits.intervals.query("parameter == @name").set_index("subject")
            profiled = (own["lower"] <= true) & (true <= own["upper"])
            covered |= profiled.reindex(table.index, fill_value=False) & ~has_error
        parts[name] = pd.DataFrame({"has_error": has_error, "covered": covered})
    return pd.concat(parts, names=["parameter"]).reset_index()


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    if note := missing("formulaic"):
        yield Row("Coverage of the default uncertainty", verdict=note)
        return
    for boundary, lapses in (("constant", True), ("constant", False), ("hyperbolic", False)):
        for trials in (100, 400):
            found: list[Fits] = []
            # The drift's coverage is nearest to the limit here, so it is measured more finely.
            subjects = 1500 if (boundary, lapses, trials) == ("constant", False, 400) else _SUBJECTS
            seconds = once(lambda: found.append(study(boundary, subjects, trials, lapses)))  # noqa: B023
            yield Row(
                f"{subjects} x {trials} trials, {boundary}{'' if lapses else ', no lapses'}",
                seconds,
            )
            for name, own in shown(found[0], TRUTHS[boundary]).groupby("parameter", sort=False):
                share, by_error = own["covered"].mean(), own["covered"][own["has_error"]]
                text = (
                    f"{share:.1%}; of the {by_error.size} standard errors, {by_error.sum()} cover"
                )
                yield Row(f"  {name}", verdict=verdict(text, 0.92 <= share <= 0.98))
