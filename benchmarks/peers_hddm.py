"""A full-DDM fit by hddm-wfpt and SciPy. It runs alone, so that it does not wait for JAX."""

import json
import sys

import numpy as np
import pandas as pd
from hddm_wfpt import wfpt
from scipy.optimize import minimize

_NAMES = "sv", "a", "z", "sz", "t", "st"
_START = [2, -2, 0.5, 1.3, 0.5, 0.1, 0.35, 0.1]  # the drifts for words and nonwords come first


def fit(trials: pd.DataFrame) -> list[object]:
    signed = np.where(trials["word"] == 1, trials["rt"], -trials["rt"])
    parts = [signed[trials["stim_cat"] == kind] for kind in ("word", "nonword")]

    def loss(x: np.ndarray) -> float:
        settings = {"logp": True, "p_outlier": 0.02, "w_outlier": 0.1}
        pairs = zip(parts, x[:2], strict=True)
        return -sum(wfpt.pdf_array(rt, v, *x[2:], **settings).sum() for rt, v in pairs)

    x = minimize(loss, _START, method="Nelder-Mead", options={"maxfev": 4000}).x.tolist()
    return [*x[:2], dict(zip(_NAMES, x[2:], strict=True))]


if __name__ == "__main__":
    print(json.dumps([fit(own) for _, own in pd.read_csv(sys.argv[1]).groupby("id")]))
