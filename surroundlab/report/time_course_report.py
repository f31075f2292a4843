"""The figures and page section for the latency of suppression."""

import re
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surroundlab.data.results import check_kind, settings_of
from surroundlab.fitting.grouping import ALL
from surroundlab.fitting.latency import ONSETS, smooth_traces
from surroundlab.report import style
from surroundlab.report.page import Panel, Section, Table, format_number
from surroundlab.report.tidy_tables import expand_group_column, format_column_name, variables_on

_MAX_UNITS, _MAX_CONDITIONS = 24, 6
_TRACES = {
    "response": ("response_onset", "best minus baseline", style.BLUE),
    "difference": ("suppression_onset", "best minus largest", style.VERMILION),
}


def tabulate_units(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Return the units' variables on `dims`, with the ``by`` columns in place of ``group``."""
    table = variables_on(result.drop_vars("group_condition"), "group", *dims)
    return expand_group_column(table, result)


def tabulate_population(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Return the population's variables on `dims`, in each condition."""
    table = variables_on(result, "condition", *dims)
    table = table.rename(columns={"level": settings_of(result)["stimulus"]})
    return table.rename(columns=lambda name: name.removeprefix("population_"))


def _select_populations(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return each condition's population by title, or its unit if only one is responsive."""
    names = {name: str(name).removeprefix("population_") for name in result}
    populations = result[[name for name in names if name != names[name]]]
    populations = populations.rename({name: names[name] for name in populations})
    samples = {}
    for condition in result["condition"].values:
        sample, title = populations.sel(condition=condition), "" if condition == ALL else condition
        is_member = (result["group_condition"] == condition) & result["response_onset"].notnull()
        if (count := int(is_member.sum())) > 1:
            samples[f"{count} units" + f" of {title}" * bool(title)] = sample
        elif count:
            sample = result.isel(group=is_member.values.argmax())
            samples[sample["group"].item()] = sample
    return samples


def _plot_psths(ax: Axes, result: xr.Dataset, sample: xr.Dataset, title: str) -> None:
    levels, name = result["level"].values, format_column_name(settings_of(result)["stimulus"])
    labeled = np.linspace(0, len(levels) - 1, 5).round()
    psths = smooth_traces(
        sample["psth"], result["time"].values, 1 if "group" in sample.coords else 1 / 3
    )
    for index, psth in enumerate(psths):
        color = colormaps[style.MAP_COLORS](0.9 * (1 - index / (len(levels) - 1)))
        label = f"{name} {levels[index]:g}" if index in labeled else None
        ax.plot(result["time"], psth, color=color, linewidth=0.8, label=label)
    time_name = re.sub(r"[\s_](ms|s)$", r" (\1)", result.time_name)
    x_label, y_label = map(format_column_name, (time_name, result.value_name))
    style.label_axes(ax, style.format_label(title), x_label, f"{y_label} per bin")


def _draw_populations(result: xr.Dataset) -> Figure:
    samples = list(_select_populations(result).items())[:_MAX_CONDITIONS]
    figure, axes = style.make_panels(len(samples), 3, size=(3.4, 2.6))
    times = result["time"].values
    for (left, middle, right), (title, sample) in zip(axes, samples, strict=True):
        _plot_psths(left, result, sample, title)
        for name, (onset, label, color) in _TRACES.items():
            middle.plot(times, smooth_traces(sample[name], times), color=color, label=label)
            if sample[onset].notnull():
                middle.axvline(float(sample[onset]), color=color, linestyle="--", linewidth=1)
                low, high = (float(sample[f"{onset}_{end}"]) for end in ("low", "high"))
                middle.axvspan(low, high, color=color, alpha=0.15, linewidth=0)
        last_onset = np.nanmax([sample[onset] for onset, _, _ in _TRACES.values()])
        stop = min(max(3 * last_onset, times[-1] / 4), times[-1])
        middle.set_xlim(max(times[0], -stop / 8), stop)
        style.label_axes(middle, "onsets", left.get_xlabel(), left.get_ylabel())
        right.plot(result["time"], sample["suppression_index"], color=style.BLACK, linewidth=1)
        right.axhline(0, color=style.GRAY, linewidth=0.5)
        right.set_xlim(left.get_xlim())
        style.label_axes(right, "", left.get_xlabel(), "suppression index")
    style.add_legend(figure, [h for ax in axes[0] for h in ax.get_legend_handles_labels()[0]])
    return figure


def _draw_units(result: xr.Dataset) -> Figure:
    figure, axes = style.make_wrapped_panels(min(result.sizes["group"], _MAX_UNITS), size=(2.6, 2))
    for index, ax in enumerate(axes):
        sample = result.isel(group=index)
        _plot_psths(ax, result, sample, sample["group"].item())
        for onset, _, color in _TRACES.values():
            label = onset.replace("_", " ")
            ax.axvline(float(sample[onset]), color=color, linestyle="--", linewidth=1, label=label)
    style.add_legend(figure)
    style.finalize_layout(figure, axes)
    return figure


def _describe_onsets(title: str, sample: xr.Dataset, time_name: str) -> str:
    match = re.search(r"[\s_(](ms|s)\)?$", time_name)
    response, suppression, delay = (
        "{} [{}, {}]".format(
            *(format_number(float(sample[name + end])) for end in ("", "_low", "_high"))
        )
        + (f" {match[1]}" if match else "")
        for name in ONSETS
    )
    text = f"suppression at {suppression}, a delay of {delay}"
    text = text if sample["delay"].notnull() else "there is no significant suppression"
    return f"For {title}, the response begins at {response}, and {text}."


def time_course_section(result: xr.Dataset) -> Section:
    """Return the page section with PSTHs, and the onsets of the response and of suppression.

    Parameters
    ----------
    result
        A result of `measure_time_course`.

    Returns
    -------
    Section
        The population's time courses and onsets, then those of the units.
    """
    check_kind(result, "time-course", "result")
    samples = _select_populations(result)
    findings = [_describe_onsets(*item, result.time_name) for item in samples.items()]
    counts = [int(result[name].count()) for name in ONSETS]
    findings.append(
        f"Responsive units: {counts[0]} of {result.sizes['group']}. Suppressed: {counts[1]}"
        + (f", with a median delay of {float(result['delay'].median()):g}." if counts[1] else ".")
    )
    caption = (
        "Left: the mean PSTH by stimulus. Middle: the response to a unit's best stimulus, chosen "
        "on other trials, minus the baseline and minus the response to the largest. Dashed lines "
        "mark where these reach 20% of their peaks, with 95% intervals. Right: the second divided "
        "by the first. Curves are smoothed for display."
    )
    items: list[Panel | Table] = [
        *([Panel("time-course", partial(_draw_populations, result), caption)] if samples else []),
        Panel("units", partial(_draw_units, result), f"PSTHs of up to {_MAX_UNITS} units."),
        Table(
            f"Onsets in the unit of {result.time_name}, with 95% intervals. An onset is given only "
            "if its test has p < 0.01.",
            tabulate_units(result).rename(columns=lambda name: name.replace("_", " ")),
        ),
    ]
    finding, notes = " ".join(findings), result.notes.splitlines()
    return Section("Time course", finding, items, settings_of(result), notes, finding)
