"""The reader of formats 1 and 2, in which every fit was of the DDM under some boundaries."""

from typing import Any

import pandas as pd

from jaxattn.models.diffusion.boundaries import BOUNDARY_PARAMETERS, NAMED


def to_format_3(index: dict[str, Any], frames: dict[str, pd.DataFrame]) -> None:
    """Rewrite a saved fit's index and tables in place."""
    options = index["options"] = {"lapse_tail": 0.0, "go_no_go": False} | index["options"]
    # A matrix of the drift held the stimulus's sign, even with no formula.
    if "sign" in frames["responses"] and "term-drift" in frames:
        frames["term-drift"] = frames["term-drift"].mul(frames["responses"]["sign"], axis=0)
    terms = {
        name: entry | {"table": f"term-{name}"}
        for name, entry in index["terms"].items()
        if f"term-{name}" in frames and entry["labels"] != [name]
    }
    covariates = frames["covariates"]
    frames["limits"] = covariates.filter(["rt_min", "rt_max"])
    data = {key: f"data-{key}" for key in covariates if key not in frames["limits"]}
    frames |= {table: covariates[key].to_frame("value") for key, table in data.items()}
    data |= {name: name for name in ("looks", "durations") if name in frames}
    settings, table = options.pop("settings"), frames["fits"]
    timing = {name: options.pop(name) for name in ("lapse_max", "lapse_tail")}
    stored = {name: options.pop(name) for name in ("values", "smoothness", "weight_decay")}
    stored |= {"simulates": options.pop("by_paths"), "has_gaze": "looks" in frames}
    stored |= {"drift": index["own_drift"]} if index["own_drift"] else {}
    index["models"] = []
    for entry in index["boundaries"]:
        name, own = entry["name"], {"boundary": entry["own"]} if entry["own"] else {}
        others = set(BOUNDARY_PARAMETERS) - set(NAMED[name].names if entry["direct"] else ())
        columns = [f"boundary column {c}" for c in entry["own"]["covariates"]] if own else []
        index["models"].append(
            {
                "name": name,
                "kind": "ddm",
                "stored": stored | own | {"direct": entry["direct"]},
                "common": timing
                | {"settings": {n: s for n, s in settings.items() if n not in others}},
                "terms": {n: term for n, term in terms.items() if n not in others},
                "data": {
                    k: t for k, t in data.items() if k in columns or not k.startswith("boundary ")
                },
                "links": None,
                "status": table["status"][table["boundary"] == name].tolist(),
            }
        )
    index["choices"] = [index["choices"]["lower"], index["choices"]["upper"]]
