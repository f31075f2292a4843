"""Figures and the page section for a fit of normalization weights."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from surroundlab.data.results import check_kind, settings_of
from surroundlab.fitting.weights import weights_fit
from surroundlab.report import style
from surroundlab.report.page import (
    Panel,
    Section,
    Table,
    format_interval,
    format_number,
    join_phrases,
)

_MAX_BANDS = 8
_SERIES = (("", "images", style.BLUE), ("null_", "scrambled", style.GRAY))


def plot_weight_map(
    fit: xr.Dataset,
    band: str,
    neighbor_band: str | None = None,
    *,
    variable: str = "weight",
    largest: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one band's weights on a square-root color scale. Offsets outside the pool are blank.

    Parameters
    ----------
    fit
        A result of `fit_weights` or `assess_weights`.
    band
        The name of the band that is normalized, such as ``vertical``.
    neighbor_band
        The name of the band that the weights lie on; by default `band` itself.
    variable
        The maps to draw: ``weight``, or an assessed fit's ``null_weight``, ``weight_low`` or
        ``weight_high``.
    largest
        The weight at the top of the color scale; by default this map's largest.
    ax
        The target axes; by default a new figure with a color bar.

    Returns
    -------
    matplotlib.axes.Axes
        The map, with offsets in coefficients and ``dy`` running down.
    """
    check_kind(fit, "weights", "fit", required_variable=variable)
    ax = style.ensure_axes(ax)
    band_pair = fit.sel(band=band, neighbor_band=neighbor_band or band)
    weights = band_pair[variable].where(band_pair["in_pool"])
    radius = fit.sizes["dx"] / 2
    if not largest:
        largest = float(weights.max()) or 1  # A map of zeros still needs a scale.
    norm = PowerNorm(0.5, vmin=0, vmax=largest)
    image = ax.imshow(weights, style.MAP_COLORS, norm, extent=(-radius, radius, radius, -radius))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    style.label_axes(ax, style.format_label(band), "dx (coefficients)", "dy (coefficients)")
    if isinstance(ax, style.StandaloneAxes):
        ax.figure.colorbar(image, label="weight")
    return ax


def weight_maps_figure(fit: xr.Dataset) -> Figure:
    """Plot each band's within-band weights, and below them any phase-scrambled control's.

    Parameters
    ----------
    fit
        A result of `fit_weights` or `assess_weights`. Only the latter has a control.

    Returns
    -------
    matplotlib.figure.Figure
        A column for each of the first 8 bands, all on one square-root color scale.
    """
    check_kind(fit, "weights", "fit")
    bands = fit["band"].values[:_MAX_BANDS]
    rows = [(f"{prefix}weight", name) for prefix, name, _ in _SERIES if f"{prefix}weight" in fit]
    within_band = fit.sel(band=xr.DataArray(bands), neighbor_band=xr.DataArray(bands))
    largest = max(float(within_band[variable].max()) for variable, _ in rows)
    figure, axes = style.make_panels(len(rows), len(bands), size=(2.9, 2.6))
    for (variable, name), row in zip(rows, axes, strict=True):
        for band, ax in zip(bands, row, strict=True):
            plot_weight_map(fit, band, variable=variable, largest=largest, ax=ax)
            ax.set_title(f"{band}: {name}", fontsize=10)
            ax.label_outer()
    figure.colorbar(ax.images[0], ax=axes, label="weight", shrink=0.8)
    return figure


def cross_band_figure(fit: xr.Dataset, variable: str = "weight") -> Figure:
    """Plot every band's weights on every band of its pool.

    Parameters
    ----------
    fit
        A result of `fit_weights` or `assess_weights`.
    variable
        ``weight``, or an assessed fit's ``null_weight``. The control's color scale reaches at
        least the largest ``weight``, so that the two figures can be compared.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each of the first 8 bands, and a column for each of the first 16 neighbor bands.
    """
    check_kind(fit, "weights", "fit", required_variable=variable)
    bands = fit["band"].values[:_MAX_BANDS]
    neighbors = fit["neighbor_band"].values[: 2 * _MAX_BANDS]
    largest = max(float(fit[name].max()) for name in ("weight", variable))
    figure, axes = style.make_panels(len(bands), len(neighbors), size=(1.7, 1.6))
    for row, band in enumerate(bands):
        for column, neighbor in enumerate(neighbors):
            ax = axes[row, column]
            plot_weight_map(fit, band, neighbor, variable=variable, largest=largest, ax=ax)
            style.label_axes(ax, neighbor if row == 0 else "", "dx", f"{band}\ndy")
            ax.label_outer()
    figure.colorbar(ax.images[0], ax=axes, label="weight", shrink=0.8)
    source = "scrambled copies" if variable.startswith("null") else "images"
    figure.suptitle(f"Fitted to {source}: each row's weights on each column's band", fontsize=11)
    return figure


def anisotropy_figure(fit: xr.Dataset) -> Figure:
    """Plot the anisotropy of the images, of the phase-scrambled control, and their difference.

    Parameters
    ----------
    fit
        A result of `assess_weights`.

    Returns
    -------
    matplotlib.figure.Figure
        Three points for each band, with 95% intervals. Above 0, more weight lies along the
        stripes. A band with no single orientation has no points.
    """
    check_kind(fit, "weights", "fit", required_variable="anisotropy_excess")
    figure, axes = style.make_panels(size=(6.4, 2.8))
    ax, positions = axes[0, 0], np.arange(fit.sizes["band"])
    series = [(f"{prefix}anisotropy", name, color) for prefix, name, color in _SERIES]
    series.append(("anisotropy_excess", "excess", style.VERMILION))
    for shift, (variable, name, color) in zip((-0.18, 0, 0.18), series, strict=True):
        x = positions + shift
        ax.vlines(x, fit[f"{variable}_low"], fit[f"{variable}_high"], color)
        ax.plot(x, fit[variable], "o", color=color, label=name)
    ax.axhline(0, color=style.BLACK, linewidth=0.6)
    ax.set_xticks(positions, fit["band"].values)
    ax.set_xlim(-0.6, len(positions) - 0.4)
    style.label_axes(ax, x="band", y="anisotropy\n(across ← 0 → along)")
    style.add_legend(figure)
    return figure


def bow_tie_figure(fit: xr.Dataset) -> Figure:
    """Plot a coefficient's distribution given its neighbor, before and after normalization.

    Parameters
    ----------
    fit
        A result of `assess_weights`.

    Returns
    -------
    matplotlib.figure.Figure
        A column for each of the first 8 bands, with ``C`` above and ``C / sqrt(v)`` below. Each
        column of a histogram is divided by its maximum probability.
    """
    check_kind(fit, "weights", "fit", required_variable="conditional_histogram")
    bands = fit["band"].values[:_MAX_BANDS]
    figure, axes = style.make_panels(2, len(bands), size=(2.9, 2.6))
    for stage, symbol, row in zip(fit["stage"].values, ("C", "C / √v"), axes, strict=True):
        for band, ax in zip(bands, row, strict=True):
            selection = fit.sel(band=band, stage=stage)
            histogram = selection["conditional_histogram"].values
            scaled = histogram / np.maximum(histogram.max(0), 1e-12)
            extent = tuple(np.tile(selection["histogram_span"].values, 2))
            image = ax.imshow(scaled, "gray", vmin=0, vmax=1, origin="lower", extent=extent)
            style.label_axes(ax, f"{band}: {stage}", f"neighbor's {symbol}", symbol)
    figure.colorbar(image, ax=axes, label="probability / column maximum", shrink=0.8)
    return figure


def profiles_figure(fit: xr.Dataset) -> Figure:
    """Plot radial and angular profiles of the within-band weights, and of the control's.

    Parameters
    ----------
    fit
        A result of `assess_weights`.

    Returns
    -------
    matplotlib.figure.Figure
        A column for each of the first 8 bands: mean weight by distance above, and summed weight by
        direction below. Shading marks 95% intervals.
    """
    check_kind(fit, "weights", "fit", required_variable="radial_profile")
    bands = fit["band"].values[:_MAX_BANDS]
    figure, axes = style.make_panels(2, len(bands), size=(3.0, 2.2), sharey="row")
    profile_specs = (
        ("radial", "radius", "distance (coefficients)", "mean weight"),
        ("angular", "angle", "direction (degrees)", "summed weight"),
    )
    for (kind, axis, x_label, y_label), row in zip(profile_specs, axes, strict=True):
        for band, ax in zip(bands, row, strict=True):
            band_fit = fit.sel(band=band)
            for prefix, name, color in _SERIES:
                profile = f"{prefix}{kind}_profile"
                low, high = band_fit[f"{profile}_low"], band_fit[f"{profile}_high"]
                style.draw_band(ax, fit[axis], low, high, color)
                ax.plot(fit[axis], band_fit[profile], ".-", color=color, label=name)
            title = band if kind == "radial" else ""
            is_leftmost = ax is row[0]
            style.label_axes(ax, title, x_label, y_label if is_leftmost else "")
            if kind == "angular":
                ax.set_xticks([0, 45, 90, 135])
    style.add_legend(figure)
    return figure


def weights_section(fit: xr.Dataset) -> Section:
    """Return the page section for a fit of normalization weights.

    Parameters
    ----------
    fit
        A result of `assess_weights`; or of `fit_weights`, for which only the maps are shown.

    Returns
    -------
    Section
        Captioned weight maps, anisotropy, bow-ties and profiles, and a table of bands. Pools across
        bands add their maps. Notes say what was excluded, and which fits did not converge.
    """
    check_kind(fit, "weights", "fit")
    if "null_weight" not in fit:
        return _make_unassessed_section(fit)
    settings = settings_of(fit)
    items: list[Panel | Table] = [
        Panel("weight-maps", partial(weight_maps_figure, fit), _make_maps_caption(fit))
    ]
    if settings["neighbors"] != "space":
        for variable, source in (("weight", "the images"), ("null_weight", "scrambled copies")):
            fractions = [
                f"{band} {weights_fit.compute_cross_band_fraction(fit, band, variable):.0%}"
                for band in fit["band"].values
            ]
            caption = (
                f"Each row is one band's pool, fitted to {source}. Weight on other bands: "
                f"{join_phrases(fractions)}."
            )
            build = partial(cross_band_figure, fit, variable)
            items.append(Panel(f"cross-band-{variable}s", build, caption))
    oriented = fit.isel(band=np.flatnonzero(fit["orientation"].notnull()))
    finding = ""
    if oriented.sizes["band"]:
        finding = _make_anisotropy_caption(oriented)
        items.append(Panel("anisotropy", partial(anisotropy_figure, oriented), finding))
    items += [
        Panel("bow-ties", partial(bow_tie_figure, fit), _make_bow_tie_caption(fit)),
        Panel("profiles", partial(profiles_figure, fit), _make_profiles_caption(fit)),
        Table(
            "Held-out gain is the log-likelihood of held-out data minus that under a constant "
            "variance. A floored σ² is at its lower limit, a millionth of the band's mean energy.",
            _make_band_table(fit),
        ),
    ]
    method = {"ml": "maximum likelihood", "ls": "non-negative least squares"}[settings["method"]]
    unconverged = fit["band"].values[~(fit["converged"] & fit["null_converged"]).values]
    notes = _make_exclusion_notes(fit)
    if len(unconverged):
        notes.append(f"The fit or its control did not converge for: {', '.join(unconverged)}.")
    if fit.sizes["band"] > _MAX_BANDS:
        notes.append(f"Maps are drawn for the first {_MAX_BANDS} bands; the tables have all.")
    images = "1 image" if fit.sizes["image"] == 1 else f"{fit.sizes['image']} images"
    return Section(
        "Normalization weights",
        "Each coefficient's energy C² is predicted from its neighbors' as v = σ² + Σ w P², and "
        f"normalized as C² / v. The weights were fitted by {method} to "
        f"{int(fit['windows'].sum()):,} windows per band, from {images}. Intervals come from "
        f"resampling {fit.attrs['resampled']}.",
        items,
        {**settings, "images": [Path(name).name for name in fit["image"].values]},
        notes,
        finding,
    )


def _make_unassessed_section(fit: xr.Dataset) -> Section:
    caption = "Each band's weights on its neighbors in that band, on a square-root color scale."
    note = (
        "These weights have no intervals and no phase-scrambled control, so their shape may come "
        "from the filters alone. assess_weights adds both."
    )
    items = [Panel("weight-maps", partial(weight_maps_figure, fit), caption)]
    introduction = (
        "Each coefficient's energy C² is predicted from its neighbors' as v = σ² + Σ w P²."
    )
    notes = [note, *_make_exclusion_notes(fit)]
    return Section("Normalization weights", introduction, items, settings_of(fit), notes)


def _make_exclusion_notes(fit: xr.Dataset) -> list[str]:
    excluded = fit["windows_left_out"]
    if excluded.isnull().all():
        return [
            "This fit did not screen for flat or clipped regions, which can dominate it. Their "
            "extent is unknown, so fit it again."
        ]
    notes, total = [], excluded + fit["windows"]
    if excluded.any():
        fractions = (excluded / total).to_series().sort_values(ascending=False)
        worst = [f"{Path(name).name} {x:.1%}" for name, x in fractions[fractions > 0][:3].items()]
        notes.append(
            f"{float(excluded.sum() / total.sum()):.1%} of the windows were left out, as they "
            f"touch a border or a flat, clipped or transparent region. Most: {join_phrases(worst)}."
        )
    if copy_count := int(fit["copies_left_out"].sum()):
        input_count = copy_count + fit.sizes["image"]
        notes.append(f"Copies count once: {copy_count} of the {input_count} images were copies.")
    return notes


def _make_maps_caption(fit: xr.Dataset) -> str:
    fraction = weights_fit.compute_innermost_fraction(fit)
    return (
        f"The innermost ring of neighbors carries {fraction:.0%} of the weight within a band. "
        "Below is the phase-scrambled control, which has the images' spectra but no edges: "
        "structure there comes from the filters and the spectra. The color scale is a square "
        "root; the blank center is the coefficient itself."
    )


def _make_anisotropy_caption(fit: xr.Dataset) -> str:
    def describe_band(band: xr.Dataset) -> str:
        value = float(band["anisotropy_excess"])
        low, high = float(band["anisotropy_excess_low"]), float(band["anisotropy_excess_high"])
        text = f"{band['band'].item()} {format_interval(value, low, high)}"
        if np.isnan(low):
            return text
        if low > 0:
            return f"{text}, more along the stripes than the control"
        if high < 0:
            return f"{text}, less than the control"
        return f"{text}, not distinguishable from the control"

    findings = [describe_band(fit.sel(band=band)) for band in fit["band"].values]
    return (
        "Anisotropy is 1 if all weight lies along a band's stripes, and −1 if all lies across "
        f"them. Its excess over the phase-scrambled control: {join_phrases(findings)}."
    )


def _make_bow_tie_caption(fit: xr.Dataset) -> str:
    before, after = weights_fit.compute_mean_dependence(fit)
    fraction = weights_fit.compute_removed_dependence_fraction(fit)
    removed = "" if np.isnan(fraction) else f": {fraction:.0%} is removed"
    return (
        "A bow-tie shape means that a coefficient's variance grows with its diagonal neighbor's "
        f"magnitude. Their mutual information is {before:.3f} bits before normalization and "
        f"{after:.3f} after, on average over bands{removed}."
    )


def _make_profiles_caption(fit: xr.Dataset) -> str:
    angles = fit["angular_profile"].idxmax("angle").values
    peaks = [f"{band} {angle:g}°" for band, angle in zip(fit["band"].values, angles, strict=True)]
    return (
        "Directions are counter-clockwise from horizontal. The most weight lies at: "
        f"{join_phrases(peaks)}."
    )


def _make_band_table(fit: xr.Dataset) -> pd.DataFrame:
    floored = np.where(fit["sigma2_floored"], " (floored)", "")
    return pd.DataFrame(
        {
            "band": fit["band"].values,
            "sum of weights": fit["weight"].sum(("neighbor_band", "dy", "dx")).values,
            "σ²": [
                format_number(value) + note
                for value, note in zip(fit["sigma2"].values, floored, strict=True)
            ],
            "held-out gain (bits)": fit["held_out_gain"].values,
            "converged": np.where(fit["converged"], "yes", "no"),
            "iterations": fit["iterations"].values,
        }
    )
