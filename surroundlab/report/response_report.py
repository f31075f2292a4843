"""The table, figures and page section for results of `predict`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from surroundlab.data.results import Results, as_result_list, settings_of
from surroundlab.experiments.gratings.experiment import Line, Plot
from surroundlab.experiments.prediction import get_design
from surroundlab.report import style
from surroundlab.report.page import Panel, Section, format_number, join_phrases
from surroundlab.report.tuning_plots import draw_plot

_MAX_UNIT_PANELS = 4
_RESERVED_COLUMNS = ("observer", "unit", "label", "response")


def responses_table(results: Results) -> pd.DataFrame:
    """Tabulate each unit's response to each row of a design, or to each image.

    Parameters
    ----------
    results
        One or more results of `predict`.

    Returns
    -------
    pandas.DataFrame
        ``observer``, ``unit``, the design's columns or ``image``, and ``response``.
    """
    tables = []
    for result in as_result_list(results, "responses"):
        design = get_design(result)
        design = design.rename(columns={name: f"design_{name}" for name in _RESERVED_COLUMNS})
        table = design.iloc[np.tile(np.arange(len(design)), result.sizes["unit"])]
        table = table.assign(response=result["response"].values.ravel())
        table.insert(0, "unit", np.repeat(result["unit"].values, len(design)))
        table.insert(0, "observer", result.attrs["observer"])
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def responses_figure(results: Results) -> Figure:
    """Plot responses against the design's main column, with a line for each level of the others.

    Parameters
    ----------
    results
        One or more results of `predict`.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each unit of an observer with up to four. A larger one gets one panel, with
        the mean ± s.e.m. of its units' responses, each divided by that unit's peak.
    """
    panels: list[tuple[xr.Dataset, bool]] = []
    for result in as_result_list(results, "responses"):
        if result.sizes["unit"] > _MAX_UNIT_PANELS:
            panels.append((result, True))
        else:
            panels += [(result.isel(unit=[index]), False) for index in range(result.sizes["unit"])]
    is_categorical = panels[0][0]["x"].dtype.kind in "OU"
    size = (4.0, 4.0 if is_categorical else 3.0)
    figure, axes = style.make_wrapped_panels(len(panels), 3, size=size)
    for (result, is_mean), ax in zip(panels, axes, strict=True):
        line = Line("response", split="series", over_peak_of="response" if is_mean else "")
        y_label = "response / unit's peak" if is_mean else "response"
        plot = Plot(
            "", "", "", "x", result.attrs["x_label"], y_label, lines=(line,), units="responsive"
        )
        draw_plot(plot, result, ax)
        if not is_mean:
            title = f"{result.attrs['observer']}, unit {result['label'].item()}"
            ax.set_title(style.format_label(title), fontsize=10)
    style.add_legend(figure)
    return figure


def _make_stimuli_figure(results: Sequence[xr.Dataset]) -> Figure:
    count = max(result.sizes["example"] for result in results)
    figure, axes = style.make_panels(len(results), count, size=(1.3, 1.5))
    for row, result in zip(axes, results, strict=True):
        files = get_design(result).get("image")
        for ax, example in zip(row, result["example"].values, strict=False):
            title = (
                f"row {example + 1}" if files is None else style.format_label(files[example], 15)
            )
            style.show_image(ax, result["picture"].sel(example=example).values, title)
        name = style.format_label(result.attrs["observer"], 16)
        alignment: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "center"}
        row[0].text(-0.1, 0.5, name, fontsize=8, transform=row[0].transAxes, **alignment)
    return figure


def _describe_range(result: xr.Dataset) -> str:
    responses = result["response"].values
    low, high = (format_number(float(f.reduce(responses, None))) for f in (np.fmin, np.fmax))
    return f"from {low} to {high} in {result.attrs['observer']}"


def _make_notes(results: Sequence[xr.Dataset]) -> list[str]:
    notes = []
    if unused := settings_of(results[0])["unused"]:
        notes.append(f"These columns do not affect the stimuli: {join_phrases(unused)}.")
    for result in results:
        name, count = result.attrs["observer"], result.sizes["unit"]
        if silent_count := int(result["response"].isnull().all("row").sum()):
            notes.append(
                f"No grating drives {silent_count} of {name}'s {count} units (left empty)."
            )
        if "sees_surround" in result and (outside_count := int((~result["sees_surround"]).sum())):
            notes.append(
                f"For {outside_count} of {name}'s {count} units, a surround of this design lies "
                "wholly outside the unit's field, so it can have no effect."
            )
    return notes


def responses_section(results: Results) -> Section:
    """Return the page section for results of `predict`.

    Parameters
    ----------
    results
        One or more, for the same design or images.

    Returns
    -------
    Section
        The responses and example stimuli, for `write_report`.
    """
    results = as_result_list(results, "responses")
    caption = (
        f"Responses to {results[0].sizes['row']} stimuli. An observer with more than "
        f"{_MAX_UNIT_PANELS} units is drawn as the mean of their peak-normalized responses. A band "
        "is one s.e.m., where the units are a sample. Each observer has its own response scale."
    )
    items = [Panel("responses", partial(responses_figure, results), caption)]
    if with_examples := [result for result in results if "picture" in result]:
        caption = "Example stimuli, cropped to the field of each observer's first responsive unit."
        items.append(Panel("displays", partial(_make_stimuli_figure, with_examples), caption))
    settings = settings_of(results[0])
    if "image" in settings["columns"]:
        introduction = "Each image was centered on the units. Responses are rectified."
    else:
        introduction = (
            "Each stimulus was built around each unit's preferred grating. Responses are "
            "rectified, and averaged over phases unless the design gives one."
        )
    del settings["unused"]
    finding = f"Responses range {join_phrases(list(map(_describe_range, results)))}."
    return Section(
        "Predicted responses", introduction, items, settings, _make_notes(results), finding
    )
