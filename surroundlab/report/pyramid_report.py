"""The page section of a `fit_pyramid` result."""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from surroundlab.data.results import check_kind, settings_of
from surroundlab.report import style
from surroundlab.report.page import Panel, Section


def _draw_bow_ties(fit: xr.Dataset) -> Figure:
    figure, axes = style.make_panels(2, fit.sizes["neighbor"], size=(2.7, 2.6))
    for (stage, neighbor), ax in np.ndenumerate(axes):
        pair = fit.isel(stage=stage, neighbor=neighbor)
        histogram = pair["conditional_histogram"].values
        scaled = histogram / np.maximum(histogram.max(0), 1e-12)
        ax.imshow(scaled, "gray", vmin=0, vmax=1, origin="lower", extent=(-1, 1, -1, 1))
        title = f"other {pair['neighbor'].item()}: {pair['dependence'].item():.2f} bits"
        style.label_axes(ax, title, "neighbor (scaled)", ("C (scaled)", "C / √v (scaled)")[stage])
    return figure


def make_pyramid_section(fit: xr.Dataset) -> Section:
    """Return the bow-ties across position, orientation, scale and color, with their dependence."""
    check_kind(fit, "pyramid", "fit")
    before, after = fit["dependence"].mean("neighbor").values
    finding = f"Dependence on a neighbor is {before:.3f} bits, and {after:.3f} after normalization."
    caption = (
        "The finest vertical band given a neighbor, before (above) and after normalization, in the "
        "fitted images. Each column is divided by its maximum, which is white. A bow-tie means "
        "that the variance grows with the neighbor's magnitude."
    )
    panel, notes = Panel("bow-ties", partial(_draw_bow_ties, fit), caption), fit.attrs["notes"]
    return Section(
        "A normalized pyramid", finding, [panel], settings_of(fit), notes.splitlines(), finding
    )
