"""The figure and page sections for contour detection."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from surroundlab.data.results import check_kind, settings_of
from surroundlab.experiments.contour_detection import compute_remaining_energy_fraction
from surroundlab.report import style
from surroundlab.report.page import Panel, Section, Table


def contour_figure(examples: Mapping[str, tuple[np.ndarray | None, xr.Dataset]]) -> Figure:
    """Plot each image's energy before and after inhibition, its contours and any ground truth.

    Parameters
    ----------
    examples
        By name, a gray image ``[row, column]`` and its result from `detect_contours`.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each image. Energy before and after inhibition share a scale, on which darker is
        stronger. The ground truth and the score are shown only if every result has them.
    """
    for _, result in examples.values():
        check_kind(result, "contours", "each result")
    has_truth = all("truth" in result for _, result in examples.values())
    figure, axes = style.make_panels(len(examples), 5 if has_truth else 4, size=(2.1, 2.2))
    for row, (name, (image, result)) in zip(axes, examples.items(), strict=True):
        max_energy = np.quantile(result["energy"], 0.998) or 1
        score = f", P = {float(result['performance']):.2f}" if has_truth else ""
        stages = [
            ("energy", 1 - result["energy"].values / max_energy),
            ("after inhibition", 1 - result["response"].values / max_energy),
            (f"contours{score}", ~result["contours"].values),
        ]
        if image is not None:
            stages.insert(0, (style.format_label(name, 24), (image - image.min()) / np.ptp(image)))
        if has_truth:
            stages.append(("ground truth", ~result["truth"].values))
        for ax in row:
            ax.set_axis_off()
        for ax, (title, stage_image) in zip(row, stages, strict=False):
            style.show_image(ax, stage_image, title)
    return figure


def contours_section(
    table: pd.DataFrame,
    examples: Mapping[str, tuple[np.ndarray | None, xr.Dataset]],
    settings: Mapping[str, Any],
) -> Section:
    """Return the page section with the examples' stages and every image's score.

    Parameters
    ----------
    table
        A row for each image, shown whole. Its column ``performance`` is NaN where there was no
        ground truth.
    examples
        By name, a gray image ``[row, column]`` and its result from `detect_contours`.
    settings
        Those to list on the page, as `settings_of` gives them for a result.

    Returns
    -------
    Section
        `contour_figure` with the fraction of energy that remains after inhibition, and the table
        with its mean score.
    """
    items: list[Panel | Table] = []
    if examples:
        fraction = compute_remaining_energy_fraction(result for _, result in examples.values())
        caption = f"Darker is stronger. Here {fraction:.0%} of the energy remains after inhibition."
        items.append(Panel("contours", partial(contour_figure, examples), caption))
    scores = table["performance"].dropna()
    if len(scores):
        summary = f"Mean P is {scores.mean():.3f} over {len(scores)} images."
    else:
        summary = "There is no score without a ground truth (`truth`)."
    return Section(
        "Contours",
        "Gabor energy is inhibited by the energy around it, which removes texture and keeps "
        "isolated edges. The remainder is thinned and thresholded. The performance P is correct / "
        "(correct + false + missed) contour pixels, matched within 5 × 5 pixels; 1 is perfect.",
        [*items, Table(summary, table.rename(columns=lambda name: name.replace("_", " ")))],
        settings,
    )


def make_contour_maps_section(result: xr.Dataset) -> Section:
    """Return the page section for one result of `detect_contours`, which lacks the input image."""
    table = pd.DataFrame({"performance": [float(result.get("performance", np.nan))]})
    return contours_section(table, {"image": (None, result)}, settings_of(result))


def make_contour_scores_section(scores: xr.Dataset) -> Section:
    """Return the page section for the scores that ``surroundlab contours`` saves."""
    return contours_section(scores.to_dataframe().reset_index(), {}, settings_of(scores))
