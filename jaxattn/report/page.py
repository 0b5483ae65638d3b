"""The report as one page."""

import base64
from collections.abc import Iterator
from html import escape
from importlib import resources

from jaxattn import __version__
from jaxattn.fitting.results.results import Results
from jaxattn.report import figures
from jaxattn.tables.markup import checks, tables, tag, within
from jaxattn.tables.table import counted

_MOST_PROBLEMS, _MOST_GROUPS = 50, 200
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _figure(picture: figures.Picture) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(picture.svg).decode()
    size = f'width="{100 * figures.WIDTH:.0f}" height="{100 * figures.HEIGHT:.0f}"'
    image = f'<img alt="{escape(picture.alt)}" {size} src="{source}">'
    return within("figure", [image, tag("figcaption", picture.caption)])


def _figures(fits: Results) -> Iterator[str]:
    trials = fits.study.trials
    if not fits.predictions:
        yield tag("p", "No group has estimates under every model, so no data are drawn.")
    elif (
        len(fits.study.sizes) > 1
        or trials.rt.size > next(iter(fits.predictions.values())).rows.size
    ):
        rows = next(iter(fits.predictions.values())).rows
        groups = counted(len(set(trials.group_of_trial[rows].tolist())), "group")
        some = f"{rows.size:,} of the " if rows.size < trials.rt.size else "all "
        yield tag(
            "p", f"Data and models are pooled over {some}{trials.rt.size:,} trials, in {groups}."
        )
    yield within("div", map(_figure, figures.pictures(fits)), 'class="figures"')


def _groups(fits: Results) -> Iterator[str]:
    yield tag("h2", "Each group")
    if (count := len(fits.study.sizes)) > _MOST_GROUPS:
        yield tag("p", f"These are the first {_MOST_GROUPS} of {count:,}. fits.csv has them all.")
    for name in fits.optima:
        yield tag("h3", name)
        for grid in fits.by_group(name, _MOST_GROUPS):
            yield from tables(grid)


def html(fits: Results, title: str | None = None) -> str:
    """Return a report as one page, which has no scripts and asks nothing of the network."""
    title, account = title or fits.study.model.title, fits.account()
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", title),
        within(
            "style", [resources.files("jaxattn.report").joinpath("page.css").read_text("utf-8")]
        ),
    ]
    body = [
        tag("h1", title),
        checks(account, _MOST_PROBLEMS),
        tag("h2", "What was fitted"),
        within("ul", (tag("li", line) for line in account.lines)),
        *([tag("h2", "Comparison")] if account.comparison else []),
        *(table for grid in account.comparison for table in tables(grid)),
        tag("h2", "Estimates"),
        *(table for grid in account.estimates for table in tables(grid)),
        tag("h2", "Figures"),
        *_figures(fits),
        *(_groups(fits) if len(fits.study.sizes) > 1 else ()),
        tag("footer", f"jaxattn {__version__}. Times are in seconds, and densities per second."),
    ]
    parts = [within("head", head), within("body", [within("main", body)])]
    return "<!DOCTYPE html>\n" + within("html", parts, 'lang="en"')
