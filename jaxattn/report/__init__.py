"""A fit as HTML: a whole page, or a summary for a notebook."""

from jaxattn.report.page import html, summary_html

__all__ = ["html", "summary_html"]
