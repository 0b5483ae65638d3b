"""A fit as JSON and an archive of Parquet tables. Nothing in them is ever run.

The format holds reported estimates and evaluated formulas, never the optimiser's variables, so
that it outlives any change to the search. docs/saving.md describes it.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxattn
from jaxattn.fitting import settings
from jaxattn.fitting.design import Design
from jaxattn.fitting.families import NAMED
from jaxattn.fitting.modules import Own, OwnFamily
from jaxattn.fitting.optima import Estimates
from jaxattn.fitting.options import Options
from jaxattn.fitting.predictions import Predictions
from jaxattn.fitting.results import Fits
from jaxattn.fitting.study import Study
from jaxattn.fitting.terms import Term
from jaxattn.tables.table import InputError, Source, Table, listing
from jaxattn.tables.trials import Trials

KIND, FORMAT = "jaxattn fit", 2
INDEX, TABLES = "fit.json", "fit.tables.zip"
_PLAIN_OPTIONS = (
    *("settings", "rt", "choice", "stimulus", "lapse_max", "starts", "by_paths", "seed"),
    *("smoothness", "weight_decay", "intervals", "level", "resamples", "folds"),
    *("lapse_tail", "go_no_go"),
)
_OWN_FIELDS = ("labels", "in_network", "covariates")
_CDF_STEPS = 2**16 - 1  # predictions are for figures


def _frames(fits: Fits) -> dict[str, pd.DataFrame]:
    trials, design = fits.study.trials, fits.study.design
    coded = {"rt": trials.rt, "choice": trials.choice, "group": trials.group_of_trial}
    frames = {
        "fits": fits.table,
        "intervals": fits.intervals,
        "boundaries": fits.curves,
        "groups": trials.groups,
        "responses": coded | ({} if trials.sign is None else {"sign": trials.sign}),
        "columns": trials.table.frame,
        "covariates": design.covariates,
        **{f"term-{name}": term.matrix for name, term in design.terms.items()},
    }
    if design.gaze is not None:
        frames["looks"], frames["durations"] = design.gaze.swapaxes(0, 1)
    for number, (name, estimates) in enumerate(fits.optima.items()):
        frames[f"estimates-{number}"] = estimates.values
        if name in fits.predictions:
            rows, drift, times, cdf, shares = fits.predictions[name]
            frames[f"predicted-{number}"] = {
                "row": rows,
                "drift": drift,
                "lower_share": shares[:, 0],
                "upper_share": shares[:, 1],
            }
            frames[f"times-{number}"] = {"time": times}
            steps = np.round(np.clip(cdf.ravel(), 0, 1) * _CDF_STEPS)
            frames[f"cdf-{number}"] = {"cdf": steps.astype(np.uint16)}
    return {
        name: pd.DataFrame(frame).rename(columns=str)
        for name, frame in frames.items()
        if frame is not None
    }


def _own_entry(own: Own | None) -> dict[str, Any] | None:
    return None if own is None else {name: getattr(own, name) for name in _OWN_FIELDS}


def _digest(index: Mapping[str, Any], archive: bytes) -> str:
    rest = {name: entry for name, entry in index.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode() + archive).hexdigest()


def render(fits: Fits) -> dict[str, bytes]:
    """Return the contents of the two files, by name."""
    frames, buffer = _frames(fits), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, frame in frames.items():
            table = frame.to_parquet(index=False, compression="zstd")
            archive.writestr(zipfile.ZipInfo(f"{name}.parquet"), table)
    options, trials = fits.study.options, fits.study.trials
    index = {
        "kind": KIND,
        "format": FORMAT,
        "written_by": f"jaxattn {jaxattn.__version__}",
        "description": fits.lines,
        "boundaries": [
            {
                "name": family.name,
                "direct": family.name in options.direct,
                "own": _own_entry(family.own if isinstance(family, OwnFamily) else None),
            }
            for family in options.families
        ],
        "own_drift": _own_entry(options.drift),
        "options": {name: getattr(options, name) for name in (*_PLAIN_OPTIONS, "values", "shared")},
        # As text, since JSON has no infinity.
        "bounds": {
            n: [None if e is None else repr(e) for e in ends] for n, ends in options.bounds.items()
        },
        "terms": {n: {"fixed": t.fixed, "labels": t.labels} for n, t in fits.study.terms.items()},
        "choices": {"upper": trials.upper, "lower": trials.lower},
        "deadline": trials.deadline and float(trials.deadline),
        # Parquet forgets the order of levels that are numbers, and the first is a baseline.
        "levels": {
            name: {
                column: {"levels": values.cat.categories.tolist(), "ordered": values.cat.ordered}
                for column, values in frame.select_dtypes("category").items()
            }
            for name, frame in frames.items()
            if frame.select_dtypes("category").columns.size
        },
    }
    index["sha256"] = _digest(index, buffer.getvalue())
    return {TABLES: buffer.getvalue(), INDEX: json.dumps(index, indent=1).encode() + b"\n"}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    file = path / INDEX if path.is_dir() else path
    try:
        index = json.loads(file.read_bytes())
        if (
            not isinstance(index, dict)
            or index.get("kind") != KIND
            or not isinstance(index.get("format"), int)
        ):
            raise InputError(f"{file} is not a saved fit. Name the folder that holds {INDEX}.")
        if index["format"] > FORMAT:
            raise InputError(
                f"{file} has format {index['format']}, which is newer than this jaxattn's "
                f"({FORMAT}). Upgrade jaxattn to open it."
            )
        archive = file.with_name(TABLES).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise InputError(
            f"{file} is not a saved fit, or is cut short. Restore it from a copy."
        ) from None
    if index.get("sha256") != _digest(index, archive):
        raise InputError(
            f"{file} or its {TABLES} is cut short, altered, or from another fit. "
            "Restore both from a copy."
        )
    if index["format"] == 1:
        index["options"] |= {"lapse_tail": 0.0, "go_no_go": False}
    with zipfile.ZipFile(io.BytesIO(archive)) as tables:
        frames = {
            Path(n).stem: pd.read_parquet(io.BytesIO(tables.read(n))) for n in tables.namelist()
        }
    for name, columns in index["levels"].items():
        kinds = {c: pd.CategoricalDtype(e["levels"], e["ordered"]) for c, e in columns.items()}
        frames[name] = frames[name].astype(kinds)
    return index, frames


def _own(role: str, entry: Mapping[str, Any], module: Any) -> Own:
    saved = Own(
        role, None, tuple(entry["labels"]), tuple(entry["in_network"]), tuple(entry["covariates"])
    )
    if module is None:
        return saved
    given = Own.of(role, module)
    if (given.labels, given.covariates) != (saved.labels, saved.covariates):
        raise InputError(
            f"This {role} is not the one that was fitted, which has "
            f"{listing([*saved.labels, *saved.covariates]) or 'no numbers'}."
        )
    return given


def _options(index: Mapping[str, Any], boundary: Any, drift: Any) -> Options:
    entries, saved = index["boundaries"], index["options"]
    own = [entry["name"] for entry in entries if entry["own"]]
    given = (
        {}
        if boundary is None
        else boundary
        if isinstance(boundary, Mapping)
        else {"".join(own[:1]): boundary}
    )
    if set(given) - set(own) or (drift is not None and not index["own_drift"]):
        has = [*own, *(["a drift"] if index["own_drift"] else [])]
        raise InputError(f"This fit's own modules are: {listing(has) or 'none'}. Give only those.")
    options = Options(
        families=tuple(
            OwnFamily.of(e["name"], _own("boundary", e["own"], given.get(e["name"])))
            if e["own"]
            else NAMED[e["name"]]
            for e in entries
        ),
        direct=frozenset(entry["name"] for entry in entries if entry["direct"]),
        drift=index["own_drift"] and _own("drift", index["own_drift"], drift),
        bounds=settings.bounds(index["bounds"]),
        **{name: saved[name] for name in _PLAIN_OPTIONS},
    )
    return replace(options, values=tuple(saved["values"]), shared=tuple(saved["shared"]))


def _arrays(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    return {name: column.to_numpy() for name, column in frame.items()}


def _study(index: Mapping[str, Any], frames: Mapping[str, pd.DataFrame], options: Options) -> Study:
    coded, columns = _arrays(frames["responses"]), frames["columns"]
    rows = np.arange(len(columns))
    trials = Trials(
        table=Table(columns, (Source("the saved trials", list(columns)),), 0 * rows, rows),
        rt=coded["rt"],
        choice=coded["choice"],
        **index["choices"],
        groups=frames["groups"].reindex(range(coded["group"].max() + 1)),
        group_of_trial=coded["group"],
        deadline=index["deadline"],
        sign=coded.get("sign"),
        notes=(),
    )
    matrices = {
        name: frame.to_numpy() for name, frame in frames.items() if name.startswith("term-")
    }
    terms = {
        name: Term(entry["fixed"], tuple(entry["labels"]), matrices.get(f"term-{name}"))
        for name, entry in index["terms"].items()
    }
    gaze = np.stack([frames["looks"], frames["durations"]], axis=1) if "looks" in frames else None
    return Study(
        trials, options, Design(coded["group"], terms, _arrays(frames["covariates"]), gaze)
    )


def read(path: Path, boundary: Any, drift: Any, trust_formulas: bool) -> Fits:
    """Open a saved fit, given the user's modules if it has any."""
    index, frames = _read(path)
    options, table = _options(index, boundary, drift), frames["fits"]
    optima, predictions = {}, {}
    for number, family in enumerate(options.families):
        status = table["status"][table["boundary"] == family.name].to_numpy(object)
        optima[family.name] = Estimates(status, _arrays(frames[f"estimates-{number}"]))
        if f"cdf-{number}" in frames:
            rows, drifts, *shares = _arrays(frames[f"predicted-{number}"]).values()
            cdf = frames[f"cdf-{number}"].to_numpy().reshape(rows.size, 2, -1) / _CDF_STEPS
            times = frames[f"times-{number}"]["time"].to_numpy()
            predictions[family.name] = Predictions(
                rows, drifts, times, cdf, np.column_stack(shares)
            )
    return Fits(
        table,
        frames.get("intervals"),
        _study(index, frames, options),
        optima,
        predictions,
        frames["boundaries"],
        tuple(index["description"]),
        trust_formulas,
    )
