"""Means and contrasts over subjects, by Student's t on each subject's own estimates.

This is the summary-statistics approach: the subjects' spread includes their errors of estimation.
Unpaired groups are compared by Welch's (1947) test, doi:10.1093/biomet/34.1-2.28.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxattn._numerics.gauss import normal_quantile
from jaxattn.fitting.data import factors
from jaxattn.fitting.data.study import Study
from jaxattn.tables import cells, reading
from jaxattn.tables.reading import Data
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError, fold, listing

MEANS = ("n", "mean", "sd", "lower", "upper")
CONTRASTS = ("test", "n", "difference", "lower", "upper", "t", "df", "p", "effect_size")
_OWN = ("model", "estimate", "value", "subject", "contrast", *MEANS, *CONTRASTS)
_MOST_LEVELS = 12


def _free_name(name: str) -> str:
    return f"{name} (group)" if name in _OWN else name


class Sample(NamedTuple):
    """A row for each model, subject, condition and estimate that has a value."""

    values: pd.DataFrame
    conditions: list[str]  # the columns that tell apart the sets of independent subjects

    def sets(self, without: str = "") -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        keys = ["model", *self.conditions, "estimate", "contrast"]
        keys = [name for name in keys if name != without and name in self.values]
        for key, rows in self.values.groupby(keys, sort=False, observed=True):
            yield dict(zip(keys, key, strict=True)), rows


def _of_subjects(groups: pd.DataFrame, name: str, data: Data) -> pd.Series:
    """Read each group's label from a table that names the groups as the fit does."""
    table = reading.read(data, Request({name: "--between"}, (name, *groups)))
    if not (keys := [each for each in groups if each in table.frame]):
        raise table.no_column(factors.subject_column(groups) or "", "--subjects")
    known = pd.DataFrame({each: cells.labels(table, each) for each in (*keys, name)}).dropna()
    known = known.assign(**{each: known[each].map(cells.canonical) for each in keys})
    known = known.drop_duplicates()
    if (twice := known.duplicated(keys)).any():
        whose = listing(known[keys][twice].iloc[0])
        raise InputError(f"--subjects gives {listing(keys)} {whose} more than one {name}.")
    found = groups[keys].astype(object).map(cells.canonical).merge(known, "left")[name]
    if found.isna().any():
        whose = listing(groups[keys][found.isna().to_numpy()].iloc[0])
        raise InputError(f"--subjects has no {name} for {listing(keys)} {whose}. Add that row.")
    return found


def _between(study: Study, name: str, subjects: Data | None) -> pd.Series:
    """Return each group's label in a column that is not among those of the groups."""
    if subjects is not None:
        return _of_subjects(study.trials.groups, name, subjects)
    if fold(name) not in map(fold, study.trials.table.frame):
        raise InputError(
            f"The fit has no column {name!r}. Give --subjects, a table with that column and "
            f"{listing(study.trials.groups)}."
        )
    labels = cells.labels(study.trials.table, factors.column_named(study, name))
    by_group = labels.reset_index(drop=True).groupby(study.trials.group_of_trial)
    if (by_group.nunique(dropna=False) > 1).any() or labels.isna().any():
        raise InputError(f"{name} is not one label for each subject. Give it as --within.")
    return by_group.first()


def sample(
    study: Study,
    estimates: dict[str, pd.DataFrame],
    subject: str | None,
    factor_names: Sequence[str],
    between: str | None,
    subjects: Data | None,
) -> Sample:
    """Gather each model's estimates, which have a row for each group."""
    groups = study.trials.groups
    if subjects is not None and between is None:
        raise InputError("--subjects needs --between, the column to take from it.")
    candidates = groups[[name for name in groups if name not in (*factor_names, between)]]
    subject = subject or factors.subject_column(candidates)
    if subject not in candidates or len(groups) < 2:
        raise InputError(
            "Results over subjects need a fit with their column in --by. "
            f"This one has {listing(groups) or 'none'}."
        )
    if between is not None and between not in groups:
        groups = groups.assign(**{between: _between(study, between, subjects).array})
    keys = groups.drop(columns=subject).rename(columns=_free_name)
    parts = [
        keys.assign(model=model, subject=groups[subject], estimate=name, value=values)
        for model, table in estimates.items()
        for name, values in table.items()
    ]
    if not parts or (values := pd.concat(parts, ignore_index=True).dropna()).empty:
        raise InputError("No fit converged, so there is nothing to average. See the statuses.")
    return Sample(values, list(keys))


def _interval(centre: float, variance: float, df: float, level: float) -> list[float]:
    """Return the ends, t, df and p. Estimates that are all on one limit support none of them."""
    from scipy import special  # which a fit of one subject should not wait for

    if not 0 < variance < np.inf:
        return [np.nan] * 5
    reach, t = special.stdtrit(df, (1 + level) / 2) * variance**0.5, centre / variance**0.5
    return [centre - reach, centre + reach, t, df, 2 * special.stdtr(df, -abs(t))]


def _moments(values: pd.Series) -> tuple[int, float, float]:
    with np.errstate(invalid="ignore"):
        return len(values), values.mean(), values.var() if np.ptp(values) > 0 else np.nan


def means(found: Sample, level: float) -> pd.DataFrame:
    normal_quantile(level)  # which refuses a level outside 0 to 1
    rows = []
    for key, own in found.sets():
        n, mean, variance = _moments(own["value"])
        ends = _interval(mean, variance / n, n - 1, level)[:2]
        rows.append(key | dict(zip(MEANS, (n, mean, variance**0.5, *ends), strict=True)))
    return pd.DataFrame(rows)


def _pairs(name: str, levels: pd.Series) -> list[tuple[Any, Any, str]]:
    found = levels.drop_duplicates().sort_values().tolist()
    if len(found) > _MOST_LEVELS:
        raise InputError(f"{name} has {len(found)} levels. The limit is {_MOST_LEVELS}.")
    return [(a, b, f"{name}: {b} - {a}") for a, b in itertools.combinations(found, 2)]


def _by_level(found: Sample, study: Study, column: str) -> Sample:
    """Move a formula's factor out of the coefficients' names, into a column of its own."""
    labels = cells.labels(study.trials.table, column).drop_duplicates()
    named = {cells.canonical(label): label for label in labels}
    parts = []
    for _, rows in found.values.groupby("model", sort=False):
        stems: dict[str, dict[str, pd.DataFrame]] = {}
        offsets = set()
        for name, own in rows.groupby("estimate", sort=False):
            if level := factors.level_in(name, column):
                stem = name.partition("[")[0] + f"[{level.rest}]" * bool(level.rest)
                stems.setdefault(stem, {})[cells.canonical(level.label)] = own
                offsets |= {stem} if level.is_offset else set()
        for stem, by_label in stems.items():
            if stem in offsets and len(absent := named.keys() - by_label.keys()) == 1:
                everyone = pd.concat(by_label.values())
                everyone = everyone.drop_duplicates(["subject", *found.conditions])
                by_label[absent.pop()] = everyone.assign(value=0.0)
            parts += [
                own.assign(estimate=stem, **{_free_name(column): named.get(label, label)})
                for label, own in by_label.items()
            ]
    if not parts:
        raise InputError(
            f"--within {column} is neither in the fit's --by nor a label in its formulas. Fit "
            f'again with a formula such as "0 + C({column})" for a parameter that it may change.'
        )
    return Sample(pd.concat(parts), [*found.conditions, _free_name(column)])


def differences(found: Sample, study: Study, name: str) -> Sample:
    """Return each subject's difference between each two levels of a factor."""
    name = factors.column_named(study, name)
    if name not in study.trials.groups:
        found = _by_level(found, study, name)
    column, parts = _free_name(name), []
    for key, rows in found.sets(without=column):
        wide = rows.pivot(index="subject", columns=column, values="value")
        for first, second, contrast in _pairs(name, rows[column]):
            change = (wide[second] - wide[first]).dropna().rename("value").reset_index()
            parts += [change.assign(**key, contrast=contrast)] * bool(len(change))
    if not parts:
        raise InputError(f"No subject has estimates at two levels of {name}. Try --between.")
    return Sample(pd.concat(parts), [each for each in found.conditions if each != column])


def paired(changes: Sample, level: float) -> Iterator[dict[str, Any]]:
    for key, own in changes.sets():
        n, mean, variance = _moments(own["value"])
        test = _interval(mean, variance / n, n - 1, level)
        figures = "paired", n, mean, *test, mean / variance**0.5
        yield key | dict(zip(CONTRASTS, figures, strict=True))


def unpaired(found: Sample, name: str, level: float) -> Iterator[dict[str, Any]]:
    column = _free_name(name)
    if found.values[column].nunique() < 2:
        raise InputError(f"Every subject with estimates has the same {name}.")
    for key, rows in found.sets(without=column):
        for *labels, contrast in _pairs(name, rows[column]):
            own = [rows["value"][rows[column] == label] for label in labels]
            n, mean = np.array([(len(each), each.mean()) for each in own]).T
            with np.errstate(all="ignore"):
                variance = np.array([each.var() for each in own])
                df = (variance / n).sum() ** 2 / ((variance / n) ** 2 / (n - 1)).sum()
                change, spread = mean[1] - mean[0], variance.mean() ** 0.5
                test = _interval(change, (variance / n).sum(), df, level)
                figures = "Welch", int(n.sum()), change, *test, change / (spread or np.nan)
            both = {"contrast": "; ".join(filter(None, [key.get("contrast"), contrast]))}
            yield key | both | dict(zip(CONTRASTS, figures, strict=True))


def contrasts(
    found: Sample, study: Study, within: Sequence[str], between: str | None, level: float
) -> pd.DataFrame:
    normal_quantile(level)
    changes = [differences(found, study, name) for name in within]
    rows = [row for each in changes for row in paired(each, level)]
    if between is not None:
        rows += [row for each in (found, *changes) for row in unpaired(each, between, level)]
    order = ["model", *found.conditions, "estimate", "contrast", *CONTRASTS]
    table = pd.DataFrame(rows, columns=order, dtype=object)
    unused = [name for name in found.conditions if table[name].isna().all()]
    return table.drop(columns=unused).astype(dict.fromkeys(CONTRASTS[2:], float) | {"n": int})
