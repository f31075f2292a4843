"""Feature visualization's search specifications, centers and summaries. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from skimage import transform

from surroundlab.base.errors import check_range
from surroundlab.base.population import GRAY, Field, Population
from surroundlab.data.images import as_pixels, check_pixel_range, crop_center, luminance
from surroundlab.experiments.gratings.preferred import preferred_grating
from surroundlab.experiments.gratings.protocol import COLUMNS, drop_invalid_errors, make_summary_row
from surroundlab.experiments.gratings.size_experiments import size_tuning
from surroundlab.experiments.gratings.tuning import SUMMATION_FIELD, compute_ratio, grating_settings
from surroundlab.stimuli.apertures import make_region_masks

GOALS = {"suppressive": -1, "facilitative": 1}
"""The kinds of surround, each with the sign of the response change that it maximizes."""
SIMILARITY_MEASURES = ("color_correlation", "feature_similarity")
"""The variables that measure the similarity of a center and its surround."""
_MAX_CENTER_FRACTION = 0.7
"""The maximum center diameter, as a fraction of the visible receptive field."""


@dataclass(frozen=True)
class Search:
    """The optimization problem for one image.

    Attributes
    ----------
    sign
        +1 to maximize the unit's response, and -1 to minimize it.
    diameter
        The center's diameter in pixels.
    center
        With None, the center is optimized on gray. Otherwise it is fixed to these pixels
        ``[row, column, channel]``, and the region outside `mask_diameter` is optimized.
    jitter
        The maximum random shift of the image in each step, in pixels.
    """

    unit: int
    sign: int
    diameter: float
    center: np.ndarray | None = None
    mask_diameter: float = 0.0
    jitter: int = 0


@dataclass(frozen=True)
class OptimizerOptions:
    """The optimizer options that all searches share; see `VisualizationSettings`."""

    steps: int | None = None
    seed: int = 0
    limit_contrast: bool = True
    natural_colors: bool = False


def get_visible_diameters(field: Field, units: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return each unit's receptive-field diameter in pixels, limited to the image size."""
    diameters = np.nan_to_num(field.get_diameters(np.asarray(units)), nan=field.diameter)
    return np.minimum(diameters, min(field.shape))


def choose_center_diameters(
    population: Population, units: np.ndarray, diameter: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's summation field (NaN if `diameter` is set) and center diameter, in px."""
    field_diameters = get_visible_diameters(population.field, units)
    if diameter is not None:
        check_range("diameter", diameter, 2, field_diameters.max())
        return np.full(len(units), np.nan), np.full(len(units), float(diameter))
    tuning = size_tuning(population, preferred_grating(population, units=units))
    gsf = tuning[SUMMATION_FIELD].values
    min_fraction, _ = grating_settings(population.field).field_range
    lower = np.maximum(min_fraction * field_diameters, 1.5)
    upper = np.maximum(_MAX_CENTER_FRACTION * field_diameters, lower)
    return gsf, np.where(np.isnan(gsf), field_diameters / 2, gsf).clip(lower, upper)


def render_center(image: np.ndarray, field: Field, diameter: float) -> np.ndarray:
    """Return the central square of `image`, resized to fill a disc of `diameter` on gray."""
    pixels = as_pixels(np.asarray(image), "center")
    check_pixel_range("center", pixels)
    pixels = np.atleast_3d(pixels if field.color else luminance(pixels))
    side = min(pixels.shape[:2])
    size = int(np.ceil(diameter)) + 1
    square = transform.resize(crop_center(pixels, (side, side)), (size, size))
    up, right = field.coordinates()
    rows = np.floor(size / 2 - up).astype(int).clip(0, size - 1)
    columns = np.floor(size / 2 + right).astype(int).clip(0, size - 1)
    inside, _ = make_region_masks(field, diameter)
    stimulus = np.where(inside, square[rows, columns], GRAY)
    return np.broadcast_to(stimulus, (*field.shape, 3 if field.color else 1)).astype(np.float32)


def compute_relative_response(result: xr.Dataset, name: str) -> xr.DataArray:
    """Return ``result[name]`` divided by ``center_response``, or NaN for unresponsive units."""
    center_response = result["center_response"].where(result["responsive"])
    return result[name].copy(data=compute_ratio(result[name].values, center_response.values))


def compute_exchanged_similarity(result: xr.Dataset) -> float:
    """Return the mean feature similarity of other units' centers to their suppressive surrounds."""
    is_exchanged = result["donor"] != result["receiver"]
    responsive = result["responsive"].sel(unit=result["receiver"])
    return float(result["exchanged_feature_similarity"].where(is_exchanged & responsive).mean())


def summarize_surrounds(results: Sequence[xr.Dataset]) -> pd.DataFrame:
    """Return a row for each observer and measure; see `report.visualization_summary`."""
    return pd.concat(map(_summarize_result, results), ignore_index=True)


def _summarize_result(result: xr.Dataset) -> pd.DataFrame:
    rows = []
    for name, measure in _compute_measures(result).items():
        by_goal = {goal: measure.sel(goal=goal).values for goal in GOALS}
        null = 0 if name.startswith("gained_") else None
        for goal in GOALS:
            rows.append(make_summary_row(f"{goal}_{name}", by_goal[goal], null))
        if name.removeprefix("permuted_") in SIMILARITY_MEASURES:
            difference = by_goal["suppressive"] - by_goal["facilitative"]
            rows.append(make_summary_row(f"{name}_difference", difference, null=0))
    table = pd.DataFrame(rows, columns=COLUMNS)
    table.insert(0, "observer", result.attrs["observer"])
    return drop_invalid_errors(table, result)


def _compute_measures(result: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return each measure on ``[unit, goal]``, with NaN for unresponsive units."""
    widened = compute_relative_response(result, "widened_response")
    measures = {
        "response": compute_relative_response(result, "response"),
        "surround_alone": compute_relative_response(result, "surround_alone"),
        "half_widened_response": widened.sel(widening=0.5, drop=True),
    }
    for name in SIMILARITY_MEASURES:
        measures[name] = result[name].where(result["responsive"])
        permuted, unchanged = f"permuted_{name}", f"unchanged_{name}"
        for variant in (permuted, unchanged):
            if variant in result:
                measures[variant] = result[variant].mean("permutation").where(result["responsive"])
        if unchanged in measures:
            measures[f"gained_{name}"] = measures[permuted] - measures[unchanged]
    return measures
