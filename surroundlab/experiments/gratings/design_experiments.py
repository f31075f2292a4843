"""Experiments that are declared as a table of stimuli and a statistic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from surroundlab.base.errors import InputError, check_choice
from surroundlab.base.references import describe_error
from surroundlab.experiments.gratings.experiment import (
    UNIT_CHOICES,
    Experiment,
    Line,
    Plot,
    Summary,
)
from surroundlab.experiments.gratings.orientation_experiments import ORIENTATION
from surroundlab.experiments.gratings.size_experiments import SIZE
from surroundlab.experiments.gratings.tuning import INCLUDED, SUMMATION_FIELD, Presenter
from surroundlab.stimuli.designs import DesignSource, read_design


def design_experiment(
    name: str,
    design: DesignSource,
    statistic: Callable[[np.ndarray], Any],
    *,
    measure: str | None = None,
    null: float | None = None,
    units: str = "responsive",
) -> Experiment:
    """Declare an experiment that presents a design and reduces each unit's responses to a scalar.

    Parameters
    ----------
    name
        The name of the experiment, and of the variable that holds the statistic. The responses are
        saved as ``<name>_response``.
    design
        A table of gratings, relative to each unit's preferred one; see `read_design`.
    statistic
        A function from responses ``[unit, row]`` to values ``[unit]``. NaN excludes a unit.
    measure
        A short description of the statistic, for captions.
    null
        The statistic's value under the null hypothesis, for a t-test.
    units
        The units to measure: all ``responsive`` ones, or those ``included`` by Pan's criteria.

    Returns
    -------
    Experiment
        An experiment for `run_experiments`, `Phenomenon` and the ``probe`` command.

    Examples
    --------
    >>> from surroundlab import models
    >>> design = {"center_contrast": 0.25, "surround_contrast": [0, 0.5]}
    >>> ratio = design_experiment("ratio", design, lambda r: r[:, 1] / r[:, 0])
    >>> units = models.gabor_units(orientations=[90], pool=models.gaussian_pool())
    >>> bool(ratio.run(units)["ratio"] < 0.5)
    True
    """
    check_choice("units", units, UNIT_CHOICES)
    if not name or "/" in name:
        raise InputError(f"an experiment's name must be non-empty and contain no '/'; got {name!r}")
    table = read_design(design)
    if "image" in table.rows:
        raise InputError(f"{table.source}: lists images; present those with predict")
    x_label, x, series = table.get_plot_axes()
    row_dim, responses_name = f"{name}_row", f"{name}_response"

    def measure_design(presenter: Presenter) -> dict[str, Any]:
        tuning = presenter.tuning
        unit_mask = tuning[INCLUDED] if units == INCLUDED else tuning[SUMMATION_FIELD].notnull()
        responses = presenter.show_design(name, unit_mask, table)
        unit_values = np.full(len(responses), np.nan)
        if unit_mask.any():
            unit_values[unit_mask] = _apply_statistic(name, statistic, responses[unit_mask])
        coords = {f"{name}_x": (row_dim, x), f"{name}_series": (row_dim, series)}
        return {
            name: ("unit", unit_values),
            responses_name: xr.DataArray(responses, coords, ("unit", row_dim)),
        }

    plot = Plot(
        name,
        f"The experiment {name}. The mean of {measure or 'its statistic'} is",
        quotes=name,
        x=f"{name}_x",
        x_label=x_label,
        y_label="response / unit's maximum",
        lines=(Line(responses_name, split=f"{name}_series", over_peak_of=responses_name),),
        units=units,
    )
    return Experiment(
        name,
        measure_design,
        adds=[name, responses_name],
        needs=[ORIENTATION if units == INCLUDED else SIZE],
        summaries=[Summary(name, units, null, trend=measure or name)],
        plots=[plot],
        gratings=lambda _: len(table.rows),
    )


def _apply_statistic(
    name: str, statistic: Callable[[np.ndarray], Any], responses: np.ndarray
) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            unit_values = np.asarray(statistic(responses.copy()), float)
    except Exception as error:
        raise InputError(
            f"the statistic of {name} {describe_error(error)}. Its argument is responses "
            f"[unit, row], here of shape {list(responses.shape)}"
        ) from error
    if unit_values.shape != (len(responses),):
        raise InputError(
            f"the statistic of {name} must return one value for each of {len(responses)} units; "
            f"got shape {list(unit_values.shape)}. Its argument is responses [unit, row]"
        )
    # Division by a response of 0 gives infinity, which is no estimate of the effect.
    return np.where(np.isfinite(unit_values), unit_values, np.nan)
