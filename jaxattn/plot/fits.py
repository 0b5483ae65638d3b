"""The figure of a fit: the boundaries, and data against model."""

from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from jaxattn.plot.fits_boundaries import boundaries, has_boundaries
from jaxattn.plot.fits_curves import choice_curve, response_times, time_curve
from jaxattn.plot.fits_selection import long_label

if TYPE_CHECKING:
    from jaxattn.fitting.results.results import Results


def figure(fits: "Results", title: str | None = None) -> Figure:
    """Draw the fitted boundaries, and the data against the models, pooled over groups."""
    result = Figure(figsize=(10, 7.2))
    result.subplots_adjust(0.075, 0.09, 0.985, 0.91 if title else 0.95, wspace=0.2, hspace=0.32)
    if title:
        result.suptitle(long_label(title, 100))
    if not fits.predictions:
        result.text(0.5, 0.5, "No group has a fit to draw: see the statuses.", ha="center")
        return result
    drawn = [boundaries] if has_boundaries(fits) else []
    for number, draw in enumerate([*drawn, response_times, choice_curve, time_curve], 1):
        draw(fits, result.add_subplot(2, 2, number))
    return result
