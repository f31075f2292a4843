"""The tables, figures and page sections of a ranking and of a calibration."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from surroundlab.data.results import check_kind, settings_of
from surroundlab.experiments.comparison.ranking import MEAN
from surroundlab.report import style
from surroundlab.report.page import (
    Panel,
    Section,
    Table,
    format_decimals,
    format_interval,
    join_phrases,
)

_MAX_CURVE_OBSERVERS = 4
_MAX_LEGEND_SERIES = 8
_NEGATIVE_POSITION = -0.12
"""Where the figure shows a negative R², which has no lower bound."""
_METHOD = (
    "Each observer sees each experiment around its own preferred grating and summation field. R² "
    "is the fraction of the measured variance that its mean response explains, after fitting only "
    "the data set's free gain, baseline or scale. The mean counts a negative or missing R² as 0."
)


def _count_datasets(ranking: xr.Dataset) -> str:
    count = ranking.sizes["dataset"]
    return f"{count} data {'set' if count == 1 else 'sets'}"


def _check_ranking(result: xr.Dataset) -> None:
    if getattr(result, "attrs", {}).get("kind") != "calibration":
        check_kind(result, "ranking", "ranking")


def ranking_table(ranking: xr.Dataset) -> pd.DataFrame:
    """Tabulate each observer's R² on each data set, and its mean.

    Parameters
    ----------
    ranking
        A result of `rank_observers` or `calibrate`.

    Returns
    -------
    pandas.DataFrame
        ``observer``, ``dataset``, ``r2`` with its 95% interval ``low`` and ``high``, and
        ``is_held_out``, which is false if the observer was calibrated on that data set. Of its
        ``points``, ``measured_points`` were measurable. The last data set is ``mean``.
    """
    _check_ranking(ranking)
    scores = ranking[["r2", "low", "high", "is_held_out", "measured_points", "points"]]
    means = scores.sum("dataset").assign(
        r2=ranking["mean_r2"],
        low=ranking["mean_low"],
        high=ranking["mean_high"],
        is_held_out=ranking["is_held_out"].all("dataset"),
    )
    table = xr.concat([scores, means.expand_dims(dataset=[MEAN])], "dataset")
    table = table.to_dataframe(["observer", "dataset"]).reset_index()
    return table.astype({"is_held_out": bool})


def ranking_figure(ranking: xr.Dataset) -> Figure:
    """Plot each observer's R² with its interval, in one panel for the mean and for each data set.

    Parameters
    ----------
    ranking
        A result of `rank_observers` or `calibrate`.

    Returns
    -------
    matplotlib.figure.Figure
        An open marker is a data set that the observer was calibrated on.
    """
    table, names = ranking_table(ranking), ranking["observer"].values
    datasets = [MEAN, *ranking["dataset"].values]
    size = 2.6, 1.0 + 0.2 * len(names)
    figure, axes = style.make_wrapped_panels(len(datasets), size=size, sharey=True)
    for dataset, ax in zip(datasets, axes, strict=True):
        color = style.BLACK if dataset == MEAN else style.BLUE
        for y, row in enumerate(table[table["dataset"] == dataset].itertuples()):
            r2, low, high = np.array([row.r2, row.low, row.high], float)
            if np.isnan(r2):
                ax.text(0, y, "not measurable", va="center", fontsize=7, color=style.GRAY)
                continue
            ax.plot(np.clip([low, high], 0, 1), [y, y], color=color, linewidth=1)
            x, marker = (r2, "o") if r2 > -0.005 else (_NEGATIVE_POSITION, "<")
            face = color if row.is_held_out else "white"
            ax.plot(x, y, marker, color=color, markerfacecolor=face, markersize=5)
        ax.set(xlim=(-0.2, 1.05), ylim=(len(names) - 0.5, -0.5), xticks=[0, 0.5, 1])
        ax.set_yticks(range(len(names)), [style.format_label(name, 24) for name in names])
        ax.grid(axis="x", color="0.92")
        style.label_axes(ax, style.format_label(dataset, 28), "variance explained (R²)")
    style.remove_inner_labels(axes)
    markers = {
        "held out": ("o", style.BLUE),
        "calibrated on these data": ("o", "white"),
        "negative": ("<", style.BLUE),
    }
    handles = [
        Line2D([], [], linestyle="", marker=marker, color=style.BLUE, mfc=face, label=label)
        for label, (marker, face) in markers.items()
    ]
    style.add_legend(figure, [*handles, Line2D([], [], color=style.BLUE, label="95% interval")])
    return figure


def dataset_figure(ranking: xr.Dataset, observer: str | None = None) -> Figure:
    """Plot one observer's curves over each data set's measured points.

    Parameters
    ----------
    ranking
        A result of `rank_observers` or `calibrate`.
    observer
        Its name; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each data set, with its R². Circles are data, and lines are the observer.
    """
    _check_ranking(ranking)
    scores = ranking.sel(observer=observer or ranking["observer"].values[0])
    figure, axes = style.make_wrapped_panels(ranking.sizes["dataset"], size=(2.9, 2.7))
    for dataset, ax in zip(ranking["dataset"].values, axes, strict=True):
        points = scores.isel(point=scores["point_dataset"].values == dataset).sel(dataset=dataset)
        _plot_points(ax, points[["x", "series", "observed", "predicted"]].to_dataframe())
        x_label, r2 = points["x_label"].item(), points["r2"].item()
        style.set_stimulus_axis(ax, x_label.partition(" (")[0], points["x"].values)
        score = "not measurable" if np.isnan(r2) else f"R² = {format_decimals(r2)}"
        mark = "" if points["is_held_out"] else ", calibrated"
        title = f"{style.format_label(dataset, 28)}\n{score}{mark}"
        style.label_axes(ax, title, x_label, "relative response")
    name = style.format_label(scores["observer"].item())
    measured = Line2D([], [], linestyle="", marker="o", color="0.3", mfc="white", label="measured")
    style.add_legend(figure, [measured, Line2D([], [], color="0.3", label=name)])
    return figure


def _plot_points(ax: Axes, points: pd.DataFrame) -> None:
    groups = points.groupby("series", sort=False)
    colors = style.COLORS if groups.ngroups <= _MAX_LEGEND_SERIES else ()
    for index, (label, rows) in enumerate(groups):
        color = colors[index] if colors else colormaps[style.MAP_COLORS](index / groups.ngroups)
        rows = rows.sort_values("x")
        marker = "_" if rows["predicted"].count() == 1 else ""
        text = style.format_label(label, 34)
        ax.plot(rows["x"], rows["predicted"], marker=marker, ms=12, color=color, label=text)
        ax.plot(rows["x"], rows["observed"], "o", color=color, mfc="white", markersize=4)
    ax.set_ylim(min(0, ax.get_ylim()[0]), ax.get_ylim()[1] * (1.3 if groups.ngroups > 1 else 1))
    if 1 < groups.ngroups <= _MAX_LEGEND_SERIES:
        options = {"handlelength": 1, "columnspacing": 0.8, "labelspacing": 0.2}
        columns = 2 if points["series"].str.len().max() < 22 else 1
        ax.legend(fontsize=6.5, frameon=False, ncols=columns, loc="upper right", **options)


def _make_score_table(ranking: xr.Dataset) -> Table:
    table = ranking_table(ranking)
    cells = []
    for row in table.itertuples():
        text = format_interval(row.r2, row.low, row.high) + ("" if row.is_held_out else "*")
        if row.measured_points != row.points:
            text += f"\n{row.measured_points} of {row.points} points"
        cells.append("not measurable" if pd.isna(row.r2) else text)
    rows = table.assign(cell=cells).pivot(index="observer", columns="dataset", values="cell")
    rows = rows.loc[ranking["observer"].values, [MEAN, *ranking["dataset"].values]]
    caption = (
        "R², with a 95% interval from reweighting the data's points and the observer's units or "
        "training images. A star marks data that the observer was calibrated on, which are no test "
        "of it. A point beyond a layer's receptive field is not measurable, and is unexplained."
    )
    return Table(
        caption, rows.rename_axis(index="", columns=None).reset_index(allow_duplicates=True)
    )


def _make_details(ranking: xr.Dataset) -> list[Panel | Table]:
    items: list[Panel | Table] = []
    for index, name in enumerate(ranking["observer"].values[:_MAX_CURVE_OBSERVERS]):
        scores = ranking.isel(observer=index)
        count, size = int(scores["unit_count"]), format_decimals(scores["summation_field"])
        units = f"the mean of {count} units, whose median" if count > 1 else "one unit, whose"
        caption = f"The lines are {name}: {units} summation field is {size} periods wide."
        if count:
            items.append(
                Panel(f"curves-{index + 1}", partial(dataset_figure, ranking, name), caption)
            )
    sources = ranking[["points", "free", "citation"]].to_dataframe().reset_index()
    caption = "The data sets, and what is fitted in each. Their geometry is assumed, not confirmed."
    return [*items, Table(caption, sources.replace({"free": {"": "nothing"}}))]


def ranking_section(ranking: xr.Dataset) -> Section:
    """Return the page section with the ranking, and the leading observers' curves.

    Parameters
    ----------
    ranking
        A result of `rank_observers`.

    Returns
    -------
    Section
        For `write_report`.
    """
    means = ranking_table(ranking).query("dataset == @MEAN")
    phrases = [
        f"{row.observer} {format_interval(row.r2, row.low, row.high)}"
        + ("" if row.is_held_out else ", calibrated")
        for row in means.itertuples()
    ]
    finding = f"Mean R² on {_count_datasets(ranking)}: {join_phrases(phrases, 20)}."
    figure = Panel("ranking", partial(ranking_figure, ranking), "The same scores.")
    items = [_make_score_table(ranking), figure, *_make_details(ranking)]
    return Section("Variance explained", f"{finding} {_METHOD}", items, finding=finding)


def calibration_table(calibration: xr.Dataset) -> pd.DataFrame:
    """Tabulate the calibrated parameters.

    Parameters
    ----------
    calibration
        A result of `calibrate`.

    Returns
    -------
    pandas.DataFrame
        Each ``parameter``'s ``value`` and bounds, and the least and the greatest of its values in
        the fits that leave one data set out.
    """
    check_kind(calibration, "calibration", "calibration")
    table = calibration[["value", "lower_bound", "upper_bound"]]
    if "left_out_value" in calibration:
        table["left_out_min"] = calibration["left_out_value"].min("dataset")
        table["left_out_max"] = calibration["left_out_value"].max("dataset")
    return table.to_dataframe().reset_index()


def calibration_section(calibration: xr.Dataset) -> Section:
    """Return the page section with a calibration's scores, parameters and curves.

    Parameters
    ----------
    calibration
        A result of `calibrate`.

    Returns
    -------
    Section
        For `write_report`.
    """
    table, name = calibration_table(calibration), calibration["observer"].values[0]
    fitted, *left_out = map(format_decimals, calibration["mean_r2"].values)
    finding = f"Calibrated on {_count_datasets(calibration)}, {name} has a mean R² of {fitted}"
    finding += f", and of {left_out[0]} with each left out of the fit." if left_out else "."
    values = [f"{row.parameter} {row.value:.3g}" for row in table.itertuples()]
    finding += f" Its parameters are: {join_phrases(values, len(values))}."
    bounds = table[["lower_bound", "upper_bound"]].to_numpy().T
    is_at_bound = np.isclose(table["value"], bounds, 0.01, 1e-6 * np.ptp(bounds, axis=0)).any(0)
    notes = [f"{parameter} is at a bound." for parameter in table["parameter"][is_at_bound]]
    if not calibration["converged"]:
        notes.append("A fit did not converge; narrow the search with `bounds` or `fix`.")
    caption = "The range over the fits that leave one data set out shows which are determined."
    items: list[Panel | Table] = [
        _make_score_table(calibration),
        Panel("ranking", partial(ranking_figure, calibration), "The same scores."),
        Table(f"The fitted parameters. {caption * bool(left_out)}", table),
        *_make_details(calibration),
    ]
    settings = {"values": settings_of(calibration)["values"]}
    return Section("Calibration", f"{finding} {_METHOD}", items, settings, notes, finding)
