"""The table and page section for simulated psychophysics."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from surroundlab.data import published
from surroundlab.data.results import Results, settings_of
from surroundlab.experiments.psychophysics.study import FLANKER_CONTRAST, PARADIGMS
from surroundlab.experiments.psychophysics.thresholds import SWEEPS
from surroundlab.report import style
from surroundlab.report.layout_plots import (
    ESTIMATE_SUFFIXES,
    as_layout_results,
    get_sweep_label,
    matches_figure,
    paradigms_figure,
    plot_thresholds,
    stimuli_figure,
    sweeps_figure,
)
from surroundlab.report.page import (
    Panel,
    Section,
    Table,
    format_decimals,
    format_interval,
    join_phrases,
)

_INTRODUCTIONS = {
    "unit": (
        "Petrov & McKee's layouts are rotated and scaled to each unit's preferred grating, and "
        "presented as images. The threshold is the target contrast that adds as much to the "
        "unit's response as the target without a surround does at {:.1%}."
    ),
    "person": (
        "Petrov & McKee's layouts are presented as images to copies of the units at all "
        "orientations and nine positions, whose variance grows with their response. The threshold "
        "is the contrast for 75% correct. The noise is calibrated for a threshold of {:.1%} "
        "without a surround, unless it was fitted to subjects."
    ),
}
_ATTRIBUTE_NOTES = {
    "undetermined": (
        "The data of {observer} do not determine {value}. These are the predictions of one of many "
        "equally good fits; choose among them by fitting again with `fix`."
    ),
    "undecided": (
        "The data of {observer} do not clearly favor {value}. These are the predictions of the "
        "first; fit one model alone to choose."
    ),
    "partly_undetermined": (
        "The data of {observer} do not determine {value}. Those parameters have one of many "
        "equally good values here."
    ),
}


def _format_medians(results: Sequence[xr.Dataset], name: str, **coordinates: object) -> str:
    """List each observer's median of the variable `name` at `coordinates`, with its interval."""
    phrases = []
    for result in results:
        estimate = (float(result[f"{name}_{s}"].sel(coordinates)) for s in ESTIMATE_SUFFIXES)
        phrases.append(f"{result.attrs['observer']} {format_interval(*estimate)}")
    return join_phrases(phrases)


def describe_thresholds(results: Sequence[xr.Dataset]) -> str:
    """Describe the effect of the annulus, and Petrov & McKee's comparisons of the layouts."""
    collinearity, area, area_excess = (
        _format_medians(results, "effect_ratio", effect=effect)
        for effect in ("collinearity", "area", "area-excess")
    )
    return (
        "The annulus multiplies the threshold by: "
        f"{_format_medians(results, 'threshold_ratio', layout='annulus')}. The threshold in a "
        "collinear bow-tie divided by that in a flanking one, which is about 1 in human subjects: "
        f"{collinearity}. The threshold in the annulus divided by that in half of it: {area}. The "
        f"same for the elevation above the threshold without a surround: {area_excess}. The human "
        f"area effect is {published.AREA_EFFECT}, which may mean either ratio."
    )


def _describe_markers(results: Sequence[xr.Dataset]) -> str:
    text = "Vertical lines are 95% intervals, over resampled units or training images."
    if any("isotropic_ratio" in result for result in results):
        text += (
            " Dashes are the same filters with their pool averaged over directions, so any "
            "differences between those layouts come from the shape of the filters."
        )
    return text


def _make_paradigms_caption(result: xr.Dataset) -> str:
    phrases = []
    if "dipper_sweep" in result:
        dipper = result["dipper_sweep_median"].isel(dipper_surround=0).to_pandas()
        min_ratio = format_decimals(dipper.min() / dipper[0])
        phrases.append(f"the best pedestal multiplies the threshold by {min_ratio}")
    if "flankers_sweep" in result:
        collinear = result["flankers_sweep_median"].sel(flankers="collinear").to_pandas()
        phrases.append(
            f"collinear Gabors of {FLANKER_CONTRAST:.0%} contrast multiply it by "
            f"{format_decimals(collinear.min())} to {format_decimals(collinear.max())}"
        )
    if "tilt_sweep" in result:
        max_repulsion = format_decimals(result["tilt_sweep_median"].to_pandas().max())
        phrases.append(
            f"an abutting surround repels a disc's orientation by up to {max_repulsion}°"
        )
    return f"For {result.attrs['observer']}, {'; '.join(phrases)}."


def layouts_table(results: Results) -> pd.DataFrame:
    """Tabulate the median threshold ratio and its interval, for each observer and layout.

    Parameters
    ----------
    results
        One or more results of `simulate_layouts`.

    Returns
    -------
    pandas.DataFrame
        ``threshold_ratio``, ``low`` and ``high``; how many ``units`` have a threshold, and how many
        an ``unreachable`` one; and the medians of ``share_outside`` and ``side_asymmetry``.
    """
    results = as_layout_results(results)
    tables = [
        pd.DataFrame(
            {
                "observer": result.attrs["observer"],
                "layout": result["layout"].values,
                "threshold_ratio": result["threshold_ratio_median"].values,
                "low": result["threshold_ratio_low"].values,
                "high": result["threshold_ratio_high"].values,
                "units": result["threshold_ratio"].count("unit").values,
                "unreachable": (result["threshold_ratio"] == np.inf).sum("unit").values,
                "share_outside": result["share_outside"].to_pandas().median().values,
                "side_asymmetry": result["side_asymmetry"].to_pandas().median().values,
                "undetermined": result.attrs.get("undetermined", ""),
            }
        )
        for result in results
    ]
    return pd.concat(tables, ignore_index=True)


def _make_thresholds_figure(results: Sequence[xr.Dataset]) -> Figure:
    size = (5.0 if len(results) > 1 else 7.0, 3.0)
    figure, axes = style.make_wrapped_panels(len(results), 2, size=size)
    for result, ax in zip(results, axes, strict=True):
        plot_thresholds(result, ax=ax)
    return figure


def layouts_section(results: Results, masks: Mapping[str, np.ndarray] | None = None) -> Section:
    """The page section for results of `simulate_layouts`.

    Parameters
    ----------
    results
        One or more results of `simulate_layouts`.
    masks
        Custom surround masks by name, as passed to `simulate_layouts`.

    Returns
    -------
    Section
        The stimuli, the thresholds, and any sweeps and matches, for `write_report`.
    """
    results = as_layout_results(results)
    first_result, table = results[0], layouts_table(results)
    settings = settings_of(first_result)
    scale = settings["degrees_per_period"] or 1
    length_unit = "deg" if settings["degrees_per_period"] else settings["unit"]
    annulus = table[table["layout"] == "annulus"].dropna(subset="share_outside")
    outside = [f"{row.observer} {row.share_outside:.0%}" for row in annulus.itertuples()]
    caption = (
        f"The surround runs from a radius of {scale * settings['inner_radius']:g} to "
        f"{scale * settings['outer_radius']:g} {length_unit}, at {100 * settings['contrast']:g}% "
        "contrast, which is raised here for visibility. Fraction of the annulus outside the "
        f"units' field: {join_phrases(outside) or 'not measurable'}."
    )
    items: list[Panel | Table] = [
        Panel("layouts", partial(stimuli_figure, first_result, masks), caption)
    ]
    caption = f"{describe_thresholds(results)} {_describe_markers(results)}"
    items.append(Panel("thresholds", partial(_make_thresholds_figure, results), caption))
    if sweeps := [sweep for sweep in SWEEPS if f"{sweep}_sweep" in first_result]:
        ranges = []
        for sweep in sweeps:
            curve = first_result[f"{sweep}_sweep_median"].to_pandas()
            low, high = format_decimals(curve.min()), format_decimals(curve.max())
            ranges.append(f"{low} to {high} with its {get_sweep_label(sweep)}")
        caption = (
            "The threshold in the annulus divided by that without a surround, as one property of "
            f"the annulus changes. For {first_result.attrs['observer']} it runs from "
            f"{join_phrases(ranges)}."
        )
        items.append(Panel("sweeps", partial(sweeps_figure, results), caption))
    if any(f"{name}_sweep" in first_result for name in PARADIGMS):
        caption = _make_paradigms_caption(first_result)
        items.append(Panel("paradigms", partial(paradigms_figure, results), caption))
    if "matched_contrast" in first_result:
        matches = _format_medians(results, "matched_contrast", match_center=0.2, match_surround=0.8)
        caption = (
            "Curves coincide where the surround scales all contrasts alike. A match above 100% or "
            "an absent one is not drawn. A center of 0.2 in a surround of 0.8 matches this "
            f"contrast without a surround: {matches}. A dash means that no contrast matches it. "
            "Unless it was fitted to subjects, a model can be suppressed far more than they are."
        )
        items.append(Panel("matches", partial(matches_figure, results), caption))
    caption = (
        "A unit is included if the target alone excites it and the surround reaches its field. "
        "End and side are geometric means over their two possible sides; the asymmetry is the "
        "ratio between those sides."
    )
    table = table.drop(columns="undetermined").rename(columns=lambda name: name.replace("_", " "))
    introduction = _INTRODUCTIONS[settings["readout"]].format(settings["lone_threshold"])
    settings = {name: value for name, value in settings.items() if value is not None}
    for result in results:
        if "c50" in result.attrs:
            settings[f"c50 of {result.attrs['observer']} (assumed)"] = result.attrs["c50"]
    items.append(Table(caption, table))
    return Section("Psychophysics layouts", introduction, items, settings, _make_notes(results))


def _make_notes(results: Sequence[xr.Dataset]) -> list[str]:
    notes = [
        f"The annulus changes the median threshold of {result.attrs['observer']}'s units by under "
        "2%, because nearly all of their normalization weight lies within its inner radius. A "
        "model with a far pool, such as scene, does reach it."
        for result in results
        if "isotropic_ratio" in result
        and abs(result["threshold_ratio_median"].sel(layout="annulus") - 1) < 0.02
    ]
    notes += [
        template.format(observer=result.attrs["observer"], value=result.attrs[attribute])
        for attribute, template in _ATTRIBUTE_NOTES.items()
        for result in results
        if attribute in result.attrs
    ]
    notes += [
        f"{result.attrs['observer']} has no threshold in the annulus: that lies outside its "
        "receptive field, or the target alone does not excite it."
        for result in results
        if result["threshold_ratio"].sel(layout="annulus").isnull().all()
    ]
    return notes
