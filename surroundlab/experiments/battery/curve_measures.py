"""Helpers of the battery's experiments: recording responses, and measuring curves.

Curves are ``[unit, step]``. Crossings are interpolated, so no measure is quantized to the grid.
"""

from typing import Any

import numpy as np
import xarray as xr

from surroundlab.experiments.gratings.tuning import SUMMATION_FIELD, Presenter, compute_ratio
from surroundlab.models.curves.readouts import PEAK_FRACTION
from surroundlab.stimuli.gratings import NYQUIST_PERIOD

ORIENTATION_OFFSET = 22.5
"""The orientation of a non-preferred grating, in degrees from the preferred one."""
FREQUENCY_OFFSET = 0.5
"""The frequency of a non-preferred grating, in octaves from the preferred one."""


def record_responses(
    presenter: Presenter, label: str, unit_mask: xr.DataArray | None = None, /, **columns: Any
) -> xr.DataArray:
    """Return `Presenter.show`, with NaN where a period is below the Nyquist period.

    By default, `unit_mask` selects all units that have a summation field.
    """
    if unit_mask is None:
        unit_mask = presenter.tuning[SUMMATION_FIELD].notnull()
    periods = {name: column for name, column in columns.items() if name.endswith("period")}
    clipped_periods = {name: column.clip(min=NYQUIST_PERIOD) for name, column in periods.items()}
    responses = presenter.show(label, unit_mask, **columns | clipped_periods)
    for column in periods.values():
        responses = responses.where(column >= NYQUIST_PERIOD)
    return responses


def record_evoked(presenter: Presenter, label: str, /, **columns: Any) -> xr.DataArray:
    """Return `record_responses` minus each unit's baseline."""
    return record_responses(presenter, label, **columns) - record_baseline(presenter)


def record_baseline(presenter: Presenter) -> xr.DataArray:
    """Return each unit's response to uniform gray."""
    return record_responses(presenter, "blank", center_contrast=0)


def shift_period(presenter: Presenter, octaves: xr.DataArray | float) -> xr.DataArray:
    """Return each unit's period at a frequency `octaves` above its preferred one."""
    return presenter.tuning["period"] / 2**octaves


def stack_curves(dim: str, curves: dict[str, xr.DataArray]) -> xr.DataArray:
    """Stack curves ``[unit, step]`` to ``[unit, dim, step]``, with their keys as the coordinate."""
    stacked = xr.concat(list(curves.values()), dim).assign_coords({dim: list(curves)})
    return stacked.transpose("unit", dim, ...)


def make_unit_variables(**arrays: np.ndarray | xr.DataArray) -> dict[str, Any]:
    """Return dataset variables on the dimension ``unit``."""
    return {name: ("unit", np.asarray(array)) for name, array in arrays.items()}


def find_crossing(steps: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the interpolated step at which each curve first reaches its level; NaN if never.

    >>> find_crossing(np.array([0, 10, 20]), np.array([[0.0, 1.0, 3.0]]), np.array([2.0]))
    array([15.])
    """
    reached, units = curves >= levels[:, None], np.arange(len(curves))
    upper = reached.argmax(1)
    lower = np.maximum(upper - 1, 0)
    rise = np.where(upper > 0, curves[units, upper] - curves[units, lower], np.inf)
    fraction = (levels - curves[units, lower]) / rise
    return np.where(reached.any(1), steps[lower] + fraction * (steps[upper] - steps[lower]), np.nan)


def compute_peak(curves: np.ndarray) -> np.ndarray:
    """Return each curve's maximum, ignoring NaN; NaN unless it is positive."""
    maximum = np.fmax.reduce(curves, 1)
    return np.where(maximum > 0, maximum, np.nan)


def interpolate_summation_field(curves: xr.DataArray) -> np.ndarray:
    """Return the diameter at which size curves ``[unit, diameter]`` reach 95% of their peaks."""
    levels = PEAK_FRACTION * compute_peak(curves.values)
    return find_crossing(curves["diameter"].values, curves.values, levels)


def compute_fwhm(steps: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return the full width at half maximum; NaN unless a curve falls to half on both sides."""
    peak_index = np.nan_to_num(curves, nan=-np.inf).argmax(1)[:, None]
    index, level = np.arange(len(steps)), -compute_peak(curves) / 2
    right = np.where(index >= peak_index, -curves, -np.inf)
    left = np.where(index <= peak_index, -curves, -np.inf)
    with np.errstate(invalid="ignore"):
        return find_crossing(steps, right, level) - find_crossing(steps[::-1], left[:, ::-1], level)


def compute_equivalent_width(steps: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return ``area of the positive part / peak``. Unlike the FWHM, it exists for broad curves."""
    return np.trapezoid(np.fmax(curves, 0), steps) / compute_peak(curves)


def compute_c50(curves: xr.DataArray, amplitude: np.ndarray | None = None) -> np.ndarray:
    """Return the contrast c at which ``R(c) - R(0) = amplitude / 2``.

    `curves` is ``[unit, contrast]`` from contrast 0. `amplitude` defaults to ``max(R) - R(0)``.
    """
    contrasts, evoked = curves[curves.dims[1]].values, curves.values - curves.values[:, :1]
    amplitude = compute_peak(evoked) if amplitude is None else amplitude
    c50 = find_crossing(contrasts, evoked, amplitude / 2)
    return np.where(c50 > 0, c50, np.nan)


def compute_reduction(masked: xr.DataArray, unmasked: xr.DataArray) -> np.ndarray:
    """Return ``1 - masked / unmasked``, clipped to [0, 1] so that facilitation counts as 0."""
    return 1 - np.clip(compute_ratio(masked.values, unmasked.values), 0, 1)
