"""Figures of simulated psychophysics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from surroundlab.base.errors import InputError
from surroundlab.base.population import Field
from surroundlab.data.results import Results, as_result_list, check_kind, settings_of
from surroundlab.experiments.psychophysics.thresholds import SWEEPS
from surroundlab.report import style
from surroundlab.stimuli.apertures import LAYOUTS
from surroundlab.stimuli.layouts import Display, Surround

ESTIMATE_SUFFIXES = ("median", "low", "high")
_MAX_DRAWN_UNITS = 8
_IMAGE_SIZE = 220
_RATIO_LABEL = "threshold / target-alone threshold"
_PARADIGM_LABELS = {
    "dipper": ("dipper", "pedestal contrast", "threshold contrast"),
    "flankers": ("Gabor flankers", "distance (periods)", _RATIO_LABEL),
    "tilt": ("tilt illusion", "surround orientation (degrees)", "repulsion (degrees)"),
}


def as_layout_results(
    results: Results, holding: str = "threshold_ratio_median"
) -> Sequence[xr.Dataset]:
    """Return results of `simulate_layouts` as a list, checking each for the variable `holding`."""
    results = as_result_list(results)
    for result in results:
        check_kind(result, "layouts", "each result", required_variable=holding)
    return results


def stimuli_figure(result: xr.Dataset, masks: Mapping[str, np.ndarray] | None = None) -> Figure:
    """Show the target alone and in each surround, at 45 degrees and at a raised contrast.

    Parameters
    ----------
    result
        A result of `simulate_layouts` or `layout_thresholds`.
    masks
        Custom surround masks by name, as passed to `simulate_layouts`.

    Returns
    -------
    matplotlib.figure.Figure
        An image for each layout.
    """
    check_kind(result, "layouts", "result")
    settings = {k: v for k, v in settings_of(result).items() if k in Surround.__dataclass_fields__}
    surround = Surround(**{**settings, "contrast": 0.6})
    if surround.unit == "px":
        period = float(result["period"].fillna(8).median())
        radii = {name: settings[name] / period for name in ("inner_radius", "outer_radius")}
        surround = replace(surround, unit="periods", **radii)
    period = max(_IMAGE_SIZE / (2.1 * surround.outer_radius), 3)
    display = Display(Field.square(_IMAGE_SIZE), period, 45)
    surrounds: dict[str, Surround | None] = {"target alone": None}
    surrounds |= {name: replace(surround, layout=name) for name in LAYOUTS}
    surrounds |= {name: replace(surround, mask=mask) for name, mask in (masks or {}).items()}
    figure, axes = style.make_wrapped_panels(len(surrounds), 6, size=(1.65, 1.75))
    for ax, (name, layout) in zip(axes, surrounds.items(), strict=True):
        style.show_image(ax, display.images(0.9, layout)[0], style.format_label(name, 20))
    return figure


def plot_thresholds(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot one observer's threshold ratios: the median with its interval, and up to 8 units.

    Parameters
    ----------
    result
        A result of `simulate_layouts`.
    ax
        The target axes; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The panel, with a bar for each layout.
    """
    as_layout_results(result)
    ax = style.ensure_axes(ax)
    positions, medians = np.arange(result.sizes["layout"]), result["threshold_ratio_median"]
    finite = result.where(np.isfinite(medians))
    heights = finite["threshold_ratio_median"] - 1
    ax.bar(positions, heights, 0.7, bottom=1, color="#c9dcea", label="median")
    ax.vlines(positions, finite["threshold_ratio_low"], finite["threshold_ratio_high"], style.BLACK)
    unit_count = result.sizes["unit"]
    for index in range(unit_count if unit_count <= _MAX_DRAWN_UNITS else 0):
        unit = result.isel(unit=index)
        x = positions + 0.6 * ((index + 0.5) / unit_count - 0.5) + 0.04
        color, label = style.get_color(index), style.format_label(unit["label"].item())
        ax.plot(x, unit["threshold_ratio"], "o", color=color, markersize=4, label=label)
        if "isotropic_ratio" in unit:
            name = "with an isotropic pool" if index == unit_count - 1 else None
            ax.plot(x, unit["isotropic_ratio"], "_", color=style.BLACK, markersize=7, label=name)
    transform = ax.get_xaxis_transform()
    for position in positions[~np.isfinite(medians.values)]:
        text = "not measurable" if np.isnan(medians[position]) else "unreachable"
        ax.text(position, 0.05, text, rotation=90, ha="center", fontsize=8, transform=transform)
    ax.axhline(1, color=style.BLACK, linewidth=0.6)
    names = [style.format_label(name, 14) for name in result["layout"].values]
    ax.set_xticks(positions, names, rotation=30)
    ax.set_xlim(-0.6, len(positions) - 0.4)
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 0.97), max(high, 1.1))
    ax.legend(fontsize=7, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    style.label_axes(ax, style.format_label(result.attrs["observer"]), y=_RATIO_LABEL)
    return ax


def get_sweep_label(sweep: str) -> str:
    """Return the swept quantity's name. The gap sweep is plotted against the inner radius."""
    return "inner radius" if sweep == "gap" else sweep


def sweeps_figure(results: Results) -> Figure:
    """Plot each observer's median threshold ratio along each sweep.

    Parameters
    ----------
    results
        One or more results of `simulate_layouts`.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each sweep, with each observer's 95% band.
    """
    results = as_layout_results(results)
    sweeps = [sweep for sweep in SWEEPS if f"{sweep}_sweep" in results[0]]
    if not sweeps:
        raise InputError("these results have no sweeps; pass `sweeps` to simulate_layouts")
    figure, axes = style.make_wrapped_panels(len(sweeps), 3, sharey=True)
    for sweep, ax in zip(sweeps, axes, strict=True):
        x = results[0][f"surround_{sweep}"]
        for index, result in enumerate(results):
            median, low, high = (result[f"{sweep}_sweep_{suffix}"] for suffix in ESTIMATE_SUFFIXES)
            color, label = style.get_color(index), style.format_label(result.attrs["observer"])
            style.draw_band(ax, x, low, high, color)
            ax.plot(x, median, ".-", color=color, label=label)
        ax.axhline(1, color=style.BLACK, linewidth=0.6)
        x_label = f"surround {get_sweep_label(sweep)} ({x.attrs['units']})"
        style.label_axes(ax, x=x_label, y="threshold ratio")
        if sweep == "contrast":
            style.set_log_axis(ax, "x")
        elif sweep in ("orientation", "phase"):
            ax.set_xticks(x)
    style.set_log_axis(axes[0], "y")
    style.add_legend(figure)
    return figure


def paradigms_figure(results: Results) -> Figure:
    """Plot a simulated subject's dipper function, flanker thresholds and tilt illusion.

    Parameters
    ----------
    results
        One or more results of `simulate_layouts` with any of those sweeps.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each, with each observer's 95% band. Dashes mark a panel's second condition.
    """
    results = as_layout_results(results)
    paradigms = [name for name in _PARADIGM_LABELS if f"{name}_sweep" in results[0]]
    if not paradigms:
        raise InputError("these results have no dipper, flankers or tilt; name one in `sweeps`")
    figure, axes = style.make_wrapped_panels(len(paradigms), 3, size=(3.6, 3.1))
    for name, ax in zip(paradigms, axes, strict=True):
        *condition_dims, x_dim = results[0][f"{name}_sweep_median"].dims
        x = results[0][x_dim].values
        for index, result in enumerate(results):
            estimates = [
                np.atleast_2d(result[f"{name}_sweep_{suffix}"]) for suffix in ESTIMATE_SUFFIXES
            ]
            for line_format, median, low, high in zip((".-", ".--"), *estimates, strict=False):
                style.draw_band(ax, x, low, high, style.get_color(index))
                ax.plot(x, median, line_format, color=style.get_color(index))
        for dim in condition_dims:
            solid_label, dashed_label = results[0][dim].values
            handles = [
                Line2D([], [], color=style.BLACK, label=solid_label),
                Line2D([], [], color=style.BLACK, linestyle="--", label=dashed_label),
            ]
            ax.legend(handles=handles, fontsize=8, frameon=False)
        if name == "dipper":
            style.set_stimulus_axis(ax, "pedestal_contrast", x)
        else:
            ax.axhline(1 if name == "flankers" else 0, color=style.BLACK, linewidth=0.6)
        if name == "tilt":
            ax.set_xticks(np.arange(0, 91, 15))
        elif np.isfinite(results[0][f"{name}_sweep_median"]).any():
            style.set_log_axis(ax, "y")
        style.label_axes(ax, *_PARADIGM_LABELS[name])
    style.add_legend(
        figure, style.make_color_handles([result.attrs["observer"] for result in results])
    )
    return figure


def matches_figure(results: Results) -> Figure:
    """Plot the median matched contrast divided by the true contrast, after Xing and Heeger.

    Parameters
    ----------
    results
        One or more results of `simulate_layouts` with ``matches=True``.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each observer, with a line for each center contrast.
    """
    results = as_layout_results(results, "matched_contrast_median")
    figure, axes = style.make_wrapped_panels(len(results), 3, sharey=True)
    for result, ax in zip(results, axes, strict=True):
        for index, contrast in enumerate(result["match_center"].values):
            match = result["matched_contrast_median"].isel(match_center=index) / contrast
            color, label = style.get_color(index), f"center {contrast:g}"
            ax.plot(result["match_surround"], match, ".-", color=color, label=label)
        ax.axhline(1, color=style.BLACK, linewidth=0.6)
        ax.set_xlim(*result["match_surround"].values[[0, -1]] * [1 / 1.2, 1.2])
        style.set_log_axis(ax, "x")
        title = style.format_label(result.attrs["observer"])
        style.label_axes(ax, title, "surround contrast", "matched / true contrast")
    style.add_legend(figure)
    return figure
