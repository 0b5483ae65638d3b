"""An account of some results, as plain text and as HTML. Every text passes through `tag`."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

_MOST_COLUMNS, _MOST_IN_NOTEBOOK = 7, 12


class Grid(NamedTuple):
    """A table of text, whose first column is names."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def columns(self, chosen: list[int]) -> "Grid":
        """Keep the names and these columns, without the rows that are then empty."""
        rows = [[row[0], *(row[i] for i in chosen)] for row in self.rows]
        header = [self.header[i] for i in (0, *chosen)]
        return Grid(self.title, header, [row for row in rows if set(row[1:]) != {"-"}] or rows)


class Problem(NamedTuple):
    """Something to know before using the numbers. It is grave if fits failed."""

    text: str
    grave: bool


class Account(NamedTuple):
    """What the terminal, the page and a notebook all show."""

    lines: Sequence[str]  # what was fitted to what
    tally: str
    problems: list[Problem]  # with the grave ones first
    comparison: list[Grid]
    estimates: list[Grid]

    def first_problems(self, most: int) -> list[Problem]:
        if rest := self.problems[most:]:
            return [
                *self.problems[:most],
                Problem(f"{len(rest):,} more of these are in fits.csv.", rest[0].grave),
            ]
        return self.problems


def tag(name: str, text: str, attributes: str = "") -> str:
    plain = "".join(c if c.isprintable() else " " for c in text) if not text.isprintable() else text
    # A notebook would typeset what lies between dollars, unless they are in separate elements.
    safe = escape(plain) if name == "title" else escape(plain).replace("$", "<span>$</span>")
    return f"<{name}{attributes and ' '}{attributes}>{safe}</{name}>"


def within(name: str, parts: Iterable[str], attributes: str = "") -> str:
    return f"<{name}{attributes and ' '}{attributes}>{''.join(parts)}</{name}>\n"


def tables(grid: Grid) -> Iterator[str]:
    """Yield a table in parts that are narrow enough to print."""
    numbers = list(range(1, len(grid.header)))
    parts = -(-len(numbers) // _MOST_COLUMNS)
    for index in range(parts):
        title, header, rows = grid.columns(
            numbers[index * len(numbers) // parts : (index + 1) * len(numbers) // parts]
        )
        head = within("tr", (tag("th", name, 'scope="col"') for name in header))
        body = (
            within("tr", [tag("th", name, 'scope="row"'), *(tag("td", cell) for cell in cells)])
            for name, *cells in rows
        )
        caption = tag("caption", title + ", continued" * (index > 0))
        table = within("table", [caption, within("thead", [head]), within("tbody", body)])
        yield within("div", [table], 'class="scrolls" tabindex="0"')


def checks(account: Account, most: int) -> str:
    found = account.first_problems(most)
    items = (within("li", [tag("strong" if grave else "span", text)]) for text, grave in found)
    state = "failed" if any(grave for _, grave in found) else "flagged" if found else "fine"
    parts = [tag("p", account.tally), within("ul", items) if found else ""]
    return within("div", parts, f'class="checks {state}"')


def for_notebook(account: Account) -> str:
    """Return the text and the tables, with no styles."""
    parts = [
        within("ul", (tag("li", line) for line in account.lines)),
        checks(account, _MOST_IN_NOTEBOOK),
        *(table for grid in (*account.comparison, *account.estimates) for table in tables(grid)),
    ]
    return within("div", parts, 'class="tex2jax_ignore mathjax_ignore"')
