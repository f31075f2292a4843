"""Presenting a design whose center and surround have onsets, to a model that responds over time."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from surroundlab.base.arrays import to_numpy
from surroundlab.base.dynamics import MAX_STEPS, UnstableError, compute_time_courses
from surroundlab.base.errors import InputError, check_range
from surroundlab.base.parallel import map_work
from surroundlab.experiments.gratings.tuning import Presenter
from surroundlab.stimuli.designs import TIMING, Design
from surroundlab.stimuli.gratings import deduplicate_gratings, draw_gratings

_MAX_VALUES = 20_000_000
_CENTER_CONTRASTS = ["contrast", "plaid_contrast", "noise_contrast"]


def remove_timing(design: Design) -> Design:
    """Return `design` without its onsets and durations."""
    return replace(design, rows=design.rows.drop(columns=list(TIMING), errors="ignore"))


def record_time_courses(
    model: Any, presenter: Presenter, unit_mask: np.ndarray, design: Design
) -> xr.Dataset:
    """Return ``time_course[unit, row, time]``, and its mean ``response`` while the center is shown.

    Frames last 1 ms. A grating is static within a trial, and trials at each phase are averaged.
    """
    epochs, settings, field = design.get_epochs().round(), presenter.settings, model.field
    start, stop = min(epochs.min(), 0), epochs.max()
    check_range(f"the duration of a trial of {design.source} in ms", stop - start, 1, MAX_STEPS)
    times, units = np.arange(start, stop), presenter.tuning["unit"].values[unit_mask]
    shape = len(unit_mask), len(epochs), len(times)
    check_range("the number of units times rows times ms", int(np.prod(shape)), 1, _MAX_VALUES)
    is_visible = (epochs[..., :1] <= times) & (times < epochs[..., 1:])
    gratings = remove_timing(design).gratings(presenter.preference(unit_mask))

    def record_row(row: int) -> np.ndarray:
        distinct, inverse = deduplicate_gratings(gratings[:, row].copy())
        courses = np.zeros((len(units), len(times)))
        for index, grating in enumerate(distinct):
            states = np.repeat(grating, 4)  # Blank, surround alone, center alone, and both.
            states[_CENTER_CONTRASTS][:2], states["surround_contrast"][::2] = 0, 0
            phase_count = settings.phases if design.drifts[row] else 1
            images = draw_gratings(field, states, phase_count, edges=settings.edges)
            for phase in range(phase_count):
                frames = field.expand_channels(images[:, phase][[2, 1] @ is_visible[row]])
                try:
                    responses = to_numpy(compute_time_courses(model, frames[None], 1.0))[0]
                except UnstableError as error:
                    raise InputError(f"{design.source}, display {row + 1}: {error}") from error
                if not np.isfinite(responses).all():
                    raise InputError(f"{model.name} gave a NaN or infinite response")
                rectified = np.maximum(responses[:, units[inverse == index]], 0)
                courses[inverse == index] += rectified.T / phase_count
        return courses

    courses = np.full(shape, np.nan)
    rows = map_work(record_row, range(len(epochs)), label=f"{model.name}, time courses")
    courses[unit_mask] = np.stack(list(rows), 1)
    means = (courses * is_visible[:, 0]).sum(-1) / is_visible[:, 0].sum(-1)
    variables = {
        "response": (("unit", "row"), means),
        "time_course": (("unit", "row", "time"), courses),
    }
    return xr.Dataset(variables, {"time": ("time", times, {"units": "ms"})})
