"""How often the default comparison finds a collapse that is not there, and one that is."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxattn
from benchmarks.harness import Row, missing, once, verdict
from jaxattn import ddm

TREATMENTS = ("plain", "normal non-decision time", "trimmed", "outliers", "rounded")
_TRIMMED_AT = (0.02, 0.96)  # quantiles
_FRAME = 0.016


class Design(NamedTuple):
    """One simulated study. Its `mix` says whether the drift, the start and the delay vary."""

    mix: tuple[bool, ...]
    treatments: tuple[str, ...]
    collapse: str | None = None


def designs() -> list[Design]:
    """Cross every mix of variabilities with each treatment alone, and with all at once."""
    treatments = [*((each,) for each in TREATMENTS), TREATMENTS]
    mixes = itertools.product((False, True), repeat=3)
    return [Design(*pair) for pair in itertools.product(mixes, treatments)]


def _simulate(design: Design, seed: int, subjects: int, trials: int) -> pd.DataFrame:
    """Draw a study. The variabilities are of the sizes that fits of the full DDM report."""
    random, shape = np.random.default_rng(seed), (subjects, trials)
    height, drift = (
        random.uniform(0.55, 1.0, (subjects, 1)),
        random.uniform(0.8, 2.2, (subjects, 1)),
    )
    drift = drift + design.mix[0] * 0.8 * random.normal(size=shape)
    start = design.mix[1] * 0.6 * height * random.uniform(-0.5, 0.5, shape)
    level = np.broadcast_to(height, shape)
    boundary = {
        None: lambda: ddm.Constant(level),
        "exponential": lambda: ddm.Exponential(2 * level, 1.2),
        "hyperbolic": lambda: ddm.Hyperbolic(0.4 / level, 1.5 / level),
    }[design.collapse]()
    paths = ddm.simulate_paths(jax.random.key(seed), ddm.DDM(drift, boundary, start=start), shape)

    rt, choice = np.array(paths.rt) + 0.4, np.array(paths.choice)
    rt += design.mix[2] * 0.15 * random.uniform(-0.5, 0.5, shape)
    if "normal non-decision time" in design.treatments:
        rt += 0.04 * random.normal(size=shape)
    if "outliers" in design.treatments:
        stray = random.uniform(size=shape) < 0.02
        rt = np.where(stray, np.exp(random.uniform(np.log(0.05), np.log(30), shape)), rt)
        choice = np.where(stray, random.integers(2, size=shape), choice)
    if "rounded" in design.treatments:
        rt = np.round(rt / _FRAME) * _FRAME
    ends = np.quantile(rt, _TRIMMED_AT) if "trimmed" in design.treatments else (0, np.inf)
    if "rounded" in design.treatments:
        ends = (np.floor(np.divide(ends, _FRAME)) + 0.5) * _FRAME
    columns = {"subject": np.arange(subjects)[:, None], "rt": rt, "choice": choice}
    columns |= {"rt_min": ends[0], "rt_max": ends[1]}
    return pd.DataFrame({name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()})


def scores(chosen: Sequence[Design], subjects: int, trials: int) -> pd.DataFrame:
    """Return each study's AIC under the default boundaries, summed as the comparison sums it."""
    found = {}
    for seed, design in enumerate(chosen):
        limits = {"rt_min": "rt_min", "rt_max": "rt_max"} if "trimmed" in design.treatments else {}
        fits = jaxattn.fit(_simulate(design, seed, subjects, trials), by="subject", **limits)
        comparison = fits.comparison()
        found[seed] = {**comparison["aic"], "groups": comparison["groups"].iloc[0]}
    return pd.DataFrame(found).T


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    if note := missing("formulaic"):
        yield Row("False and real collapses", verdict=note)
        return
    subjects, trials = 4, 400
    real = [
        Design((varies,) * 3, TREATMENTS if varies else ("plain",), collapse)
        for varies, collapse in itertools.product((False, True), ("exponential", "hyperbolic"))
    ]
    for truth, chosen in (("constant", designs()), ("collapsing", real)):
        found: list[pd.DataFrame] = []
        seconds = once(lambda: found.append(scores(chosen, subjects, trials)))  # noqa: B023
        aic = found[0]
        lead = aic["constant"] - aic[["exponential", "hyperbolic"]].min(axis=1, skipna=False)
        # A study with no verdict counts against us either way.
        wrong = int((~(lead < 0 if truth == "constant" else lead > 0)).sum())
        text = (
            f"the wrong kind wins {wrong}; a collapse leads in AIC by {lead.min():.1f} to "
            f"{lead.max():.1f}; {aic['groups'].sum():.0f} subjects have every fit"
        )
        work = f"{len(chosen)} studies of {subjects} x {trials} trials, {truth} boundary"
        yield Row(work, seconds, verdict=verdict(text, 10 * wrong <= len(chosen)))
