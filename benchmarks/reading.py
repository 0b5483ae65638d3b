"""Reading and checking a million trials, beside pandas reading the same file unchecked."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Row, median_time
from jaxattn.fitting.data import preparation

ROWS, DEADLINE = 1_000_000, 1.5


def _tables() -> dict[str, tuple[pd.DataFrame, float | None]]:
    random = np.random.default_rng(0)
    columns = {
        "subject": np.arange(ROWS) // 1000,
        "trial": np.arange(ROWS) % 1000,
        "condition": random.choice(["easy", "hard"], ROWS),
        "value": random.normal(size=ROWS).round(2),
        "rt": (0.3 + random.gamma(2, 0.3, ROWS)).round(3),
        "choice": random.integers(2, size=ROWS),
    }
    clean = pd.DataFrame(columns).astype({"choice": "Int64"})
    misses = clean.copy()
    misses.loc[clean["rt"] >= DEADLINE, ["rt", "choice"]] = None
    wide = misses.assign(**{f"setting{i}": random.integers(5, size=ROWS) for i in range(24)})
    return {
        "6 columns": (clean, None),
        "6 columns, with time-outs": (misses, DEADLINE),
        "30 columns, with time-outs": (wide, DEADLINE),
    }


def rows(quick: bool) -> Iterator[Row]:
    if quick:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trials.csv")
        for name, (table, deadline) in _tables().items():
            table.to_csv(path, index=False)
            ours = functools.partial(
                preparation.studies, path, {"by": "subject", "deadline": deadline}
            )
            yield Row(f"A million rows, {name}", median_time(ours, 3))
            yield Row("  pandas.read_csv", median_time(functools.partial(pd.read_csv, path), 3))
