"""The HTML. Every text passes through `_tag`, which escapes it."""

import base64
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from jaxattn import __version__
from jaxattn.report import content, figures
from jaxattn.report.content import Grid
from jaxattn.tables.table import counted

if TYPE_CHECKING:
    from jaxattn.fitting.results import Fits

_MOST_PROBLEMS, _MOST_GROUPS, _MOST_COLUMNS = 50, 200, 7
_MOST_IN_SUMMARY = 12
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _tag(name: str, text: str, attributes: str = "") -> str:
    plain = "".join(c if c.isprintable() else " " for c in text) if not text.isprintable() else text
    # A notebook would typeset what lies between dollars, unless they are in separate elements.
    safe = escape(plain) if name == "title" else escape(plain).replace("$", "<span>$</span>")
    return f"<{name}{attributes and ' '}{attributes}>{safe}</{name}>"


def _within(name: str, parts: Iterable[str], attributes: str = "") -> str:
    return f"<{name}{attributes and ' '}{attributes}>{''.join(parts)}</{name}>\n"


def _tables(grid: Grid) -> Iterator[str]:
    """Yield a table in parts that are narrow enough to print."""
    numbers = list(range(1, len(grid.header)))
    parts = -(-len(numbers) // _MOST_COLUMNS)
    for index in range(parts):
        title, header, rows = grid.columns(
            numbers[index * len(numbers) // parts : (index + 1) * len(numbers) // parts]
        )
        head = _within("tr", (_tag("th", name, 'scope="col"') for name in header))
        body = (
            _within("tr", [_tag("th", name, 'scope="row"'), *(_tag("td", cell) for cell in cells)])
            for name, *cells in rows
        )
        caption = _tag("caption", title + ", continued" * (index > 0))
        table = _within("table", [caption, _within("thead", [head]), _within("tbody", body)])
        yield _within("div", [table], 'class="scrolls" tabindex="0"')


def _problems(fits: "Fits", most: int) -> str:
    found = content.problems(fits, most)
    items = (_within("li", [_tag("strong" if grave else "span", text)]) for text, grave in found)
    state = "failed" if any(grave for _, grave in found) else "flagged" if found else "fine"
    parts = [_tag("p", content.tally(fits)), _within("ul", items) if found else ""]
    return _within("div", parts, f'class="checks {state}"')


def _figure(picture: figures.Picture) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(picture.svg).decode()
    size = f'width="{100 * figures.WIDTH:.0f}" height="{100 * figures.HEIGHT:.0f}"'
    image = f'<img alt="{escape(picture.alt)}" {size} src="{source}">'
    return _within("figure", [image, _tag("figcaption", picture.caption)])


def _figures(fits: "Fits") -> Iterator[str]:
    trials = fits.study.trials
    if not fits.predictions:
        yield _tag("p", "No group has estimates under every boundary, so no data are drawn.")
    elif (
        len(fits.study.sizes) > 1
        or trials.rt.size > next(iter(fits.predictions.values())).rows.size
    ):
        rows = next(iter(fits.predictions.values())).rows
        groups = counted(len(set(trials.group_of_trial[rows].tolist())), "group")
        some = f"{rows.size:,} of the " if rows.size < trials.rt.size else "all "
        yield _tag(
            "p", f"Data and models are pooled over {some}{trials.rt.size:,} trials, in {groups}."
        )
    yield _within("div", map(_figure, figures.pictures(fits)), 'class="figures"')


def _groups(fits: "Fits") -> Iterator[str]:
    yield _tag("h2", "Each group")
    if (count := len(fits.study.sizes)) > _MOST_GROUPS:
        yield _tag("p", f"These are the first {_MOST_GROUPS} of {count:,}. fits.csv has them all.")
    for name in fits.optima:
        yield _tag("h3", name)
        for grid in content.by_group(fits, name, _MOST_GROUPS):
            yield from _tables(grid)


def html(fits: "Fits", title: str | None = None) -> str:
    """Return a report as one page, which has no scripts and asks nothing of the network."""
    title = title or "Drift-diffusion fits"
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _tag("title", title),
        _within(
            "style", [resources.files("jaxattn.report").joinpath("page.css").read_text("utf-8")]
        ),
    ]
    body = [
        _tag("h1", title),
        _problems(fits, _MOST_PROBLEMS),
        _tag("h2", "What was fitted"),
        _within("ul", (_tag("li", line) for line in fits.description())),
        _tag("h2", "Comparison"),
        *_tables(content.comparison(fits)),
        _tag("h2", "Estimates"),
        *(table for grid in content.estimates(fits) for table in _tables(grid)),
        _tag("h2", "Figures"),
        *_figures(fits),
        *(_groups(fits) if len(fits.study.sizes) > 1 else ()),
        _tag("footer", f"jaxattn {__version__}. Times are in seconds, and densities per second."),
    ]
    parts = [_within("head", head), _within("body", [_within("main", body)])]
    return "<!DOCTYPE html>\n" + _within("html", parts, 'lang="en"')


def summary_html(fits: "Fits") -> str:
    """Return the report's text and tables, with no styles, for a notebook."""
    grids = [content.comparison(fits), *content.estimates(fits)]
    parts = [
        _within("ul", (_tag("li", line) for line in fits.description())),
        _problems(fits, _MOST_IN_SUMMARY),
        *(table for grid in grids for table in _tables(grid)),
    ]
    return _within("div", parts, 'class="tex2jax_ignore mathjax_ignore"')
