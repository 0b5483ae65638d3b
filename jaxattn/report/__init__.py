"""Reports: the page and the files of a fit, and what the other commands say and write."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxattn.fitting.results.results import Results

__all__ = ["html"]


def html(fits: "Results", title: str | None = None) -> str:
    """Return a fit's report as one page, which has no scripts and asks nothing of the network."""
    # Other commands' reports import this package, and should not wait for the fitting layer.
    from jaxattn.report import page

    return page.html(fits, title)
