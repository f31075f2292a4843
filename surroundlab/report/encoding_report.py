"""The tables, figures and page section of a `fit_encoding` result."""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy import special

from surroundlab.data.results import check_kind, settings_of
from surroundlab.fitting.encoding.pool_learning import UNTUNED
from surroundlab.observers.catalog import load_scene_fit
from surroundlab.report import style
from surroundlab.report.page import Panel, Section, Table, format_number
from surroundlab.statistics.inference import estimate_mean_effect

_COLUMNS = ("cv_r2", "noise_ceiling", "field_row", "field_column", "field_sigma", "p", "surround_p")
_ALPHA, _BEST_IMAGE_COUNT = 0.05, 10


def encoding_tables(fit: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Return the tidy tables of an encoding fit.

    Parameters
    ----------
    fit
        A result of `fit_encoding`.

    Returns
    -------
    dict
        ``encoding``, ``paired``, ``best_images`` and any ``suppression`` and ``pool``.
    """
    check_kind(fit, "encoding", "fit")
    controls = fit["control_r2"].to_dataset("control")
    controls = controls.rename({name: f"cv_r2_{name}".replace(" ", "_") for name in controls})
    ranks = np.argsort(-fit["observed"].values, 1)[:, :_BEST_IMAGE_COUNT]
    best = fit[["observed", "predicted"]].isel(image=xr.DataArray(ranks, dims=("unit", "rank")))
    results = {"encoding": fit[list(_COLUMNS)].merge(controls), "best_images": best}
    if fit.sizes["pair"]:
        images = fit["image"].values[fit["aperture_pairs"].values[:, 1]]
        results["suppression"] = _compute_ratios(fit, []).assign(image=("pair", images))
    tables = {"paired": _compare_models(fit)}
    for name, result in results.items():
        tables[name] = result.to_dataframe([*{"model": 0, "unit": 0, **result.sizes}]).reset_index()
    if "pool_weight" in fit:
        tables["pool"] = fit["pool_weight"].to_dataframe().reset_index()
    return tables


def _compare_models(fit: xr.Dataset) -> pd.DataFrame:
    """Return mean differences of held-out R² over units: between models, and from controls."""
    scores = dict(zip(fit["model"].values, fit["cv_r2"].values, strict=True))
    differences = {(a, b): scores[a] - scores[b] for a, b in combinations(scores, 2)}
    for (model, control), r2 in fit["control_r2"].to_series().dropna().groupby(level=[0, 1]):
        differences[model, control] = scores[model] - r2.to_numpy()
    if "pool_r2" in fit:
        differences["the learned pool", "an untuned pool"] = np.diff(fit["pool_r2"], axis=0)[0]
    rows = [(*key, *estimate_mean_effect(d), (d > 0).sum()) for key, d in differences.items()]
    return pd.DataFrame(rows, columns=["model", "against", "gain", "low", "high", "p", "better"])


def _compute_ratios(fit: xr.Dataset, summed_dims: list[str]) -> xr.Dataset:
    """Return the response at the large aperture divided by that at the small, if that is > 0."""
    pairs = fit[["observed", "predicted"]].isel(image=fit["aperture_pairs"]).drop_vars("image")
    sums = pairs.where(pairs["observed"].notnull().all("aperture")).sum(summed_dims)
    small, large = sums.isel(aperture=0), sums.isel(aperture=1)
    return (large / small.where(small > 0)).rename({name: f"{name}_ratio" for name in sums})


def _draw_scores(fit: xr.Dataset) -> Figure:
    has_controls = fit["control_r2"].notnull().any().item()
    figure, axes = style.make_wrapped_panels(1 + has_controls, size=(4, 3))
    quantiles = (np.arange(fit.sizes["unit"]) + 0.5) / fit.sizes["unit"]
    for index, r2 in enumerate(fit["cv_r2"].values):
        color, name = style.get_color(index), style.format_label(fit["model"].values[index])
        axes[0].plot(quantiles, np.sort(r2), ".-", ms=3, color=color, label=name)
        axes[-1].plot(r2, r2 - fit["control_r2"].values[index, -1], ".", ms=4, color=color)
    if np.isfinite(ceilings := np.sort(fit["noise_ceiling"].values)).any():
        axes[0].plot(quantiles, ceilings, ".--", ms=3, color=style.GRAY, label="noise ceiling")
    axes[-1].axhline(0, color=style.GRAY, linewidth=0.5)
    style.label_axes(axes[-1], "", "held-out R²", "gain from normalization")
    style.label_axes(axes[0], "", "quantile of units", "held-out R²")
    style.add_legend(figure)
    return figure


def _draw_fields(fit: xr.Dataset) -> Figure:
    figure, axes = style.make_wrapped_panels(fit.sizes["model"], size=(3.2, 3.2))
    (rows, columns), circle = settings_of(fit)["image_shape"], 1j ** np.linspace(0, 4, 40)
    for index, ax in enumerate(axes):
        units = fit.isel(model=index, unit=fit["p"].values[index] < _ALPHA)
        centers = units["field_column"].values + 1j * units["field_row"].values
        circles, color = centers + np.outer(circle, units["field_sigma"]), style.get_color(index)
        ax.plot(circles.real, circles.imag, color=color, alpha=0.2, linewidth=0.6)
        ax.plot(centers.real, centers.imag, ".", color=color, markersize=4)
        ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal")
        style.label_axes(ax, style.format_label(units["model"].item()), "column (px)", "row (px)")
    return figure


def _draw_examples(fit: xr.Dataset) -> Figure:
    figure, axes = style.make_panels(fit.sizes["example"], 2, size=(4.4, 1.6), width_ratios=(1, 3))
    index = int(fit["cv_r2"].values.mean(1).argmax())
    for example, (ax, image_ax) in enumerate(axes):
        unit = fit.isel(model=index, unit=fit["example_unit"].values[example], example=example)
        ax.plot(unit["predicted"], unit["observed"], ".", ms=1.5, color=style.get_color(index))
        ax.axline((float(unit["observed"].mean()),) * 2, slope=1, color=style.GRAY, linewidth=0.8)
        style.label_axes(ax, "", "held-out prediction", "mean response")
        title = f"unit {style.format_label(unit['unit'].item())}, R² {unit['cv_r2'].item():.2f}"
        images = np.pad(unit["thumbnail"], ((0, 0), (0, 0), (1, 1), (0, 0)), constant_values=255)
        style.show_image(image_ax, np.hstack(list(images)), title)
    style.remove_inner_labels(list(axes.flat))
    return figure


def _draw_suppression(fit: xr.Dataset) -> Figure:
    figure, axes = style.make_wrapped_panels(2, size=(3.6, 3.3))
    for ax, summed_dim, title in zip(axes, ("pair", "unit"), ("units", "photographs"), strict=True):
        ratios = _compute_ratios(fit, [summed_dim])
        for index, predicted in enumerate(ratios["predicted_ratio"].values):
            ax.plot(predicted, ratios["observed_ratio"], ".", ms=4, color=style.get_color(index))
        ax.axline((1, 1), slope=1, color=style.GRAY, linewidth=0.8)
        style.label_axes(ax, title, "predicted large / small", "observed large / small")
    style.add_legend(figure, style.make_color_handles(list(fit["model"].values)))
    return figure


def _draw_pool(fit: xr.Dataset) -> Figure:
    figure, axes = style.make_panels(2, fit.sizes["pool"], size=(2.6, 2.3), sharey=True)
    weights = (fit["pool_weight"] / fit["pool_weight"].sum(["pool", "scale", "angle"])).values
    photographs, totals = load_scene_fit()["weight"].values.sum(-1), weights.sum((2, 3)) + 1e-12
    jackknife = special.stdtrit(len(weights) - 2, 0.975) * np.sqrt(len(weights) - 2)
    for (row, ring), ax in np.ndenumerate(axes):
        is_determined = totals[-1, ring] > (margin := jackknife * totals[:-1, ring].std())
        fractions = weights[:, ring].sum(1 + row) / (totals[:, [ring]] if is_determined else np.nan)
        x = ["0°", "45°", "90°"] if row == 0 else fit["scale"].values
        margins, expected = jackknife * fractions[:-1].std(0), photographs[ring].sum(row)
        ax.errorbar(x, fractions[-1], margins, fmt="o-", c=style.BLACK, capsize=3, label="neurons")
        ax.plot(x, expected / expected.sum(), "s-", color=style.PINK, label="photographs")
        ax.plot(x, UNTUNED.sum(row), "--", color=style.GRAY, label="untuned")
        total = f"{totals[-1, ring]:.0%} ± {margin:.0%} of all"
        labels = ("", "scale") if row else (f"{fit['pool'].values[ring]}: {total}", "orientation")
        style.label_axes(ax, labels[0], f"relative {labels[1]}", "fraction" * (ring == 0))
        ax.set(ylim=(-0.05, 1.05), xmargin=0.2)
    style.add_legend(figure)
    return figure


_FIGURES = {"scores": _draw_scores, "fields": _draw_fields, "examples": _draw_examples}
_CAPTIONS = {
    "summary": "A unit is predicted if its held-out predictions correlate with its responses at p "
    "< 0.05. It needs a surround if the model also beats itself without its far pool or any pool.",
    "paired": "Mean gains in held-out R² with 95% intervals over units, and the units that gain.",
    "scores": "A dot is a unit. Each curve is sorted separately.",
    "fields": "The predicted units' readouts. A circle's radius is the Gaussian's sigma.",
    "examples": "The best-predicted units under the best model. A dot is an image, and the line is "
    "equality. On the right are the images with the largest mean responses.",
    "suppression": "Summed responses at the large aperture, divided by those at the small. The "
    "predictions are held out, and the line is equality.",
    "pool": "The pool that was learned from all units, by ring. The photographs' near pool omits "
    "the unit's own band. Margins are 95% jackknife intervals over folds.",
}


def encoding_section(fit: xr.Dataset) -> Section:
    """Return the page section of an encoding fit.

    Parameters
    ----------
    fit
        A result of `fit_encoding`.

    Returns
    -------
    Section
        Held-out scores, paired comparisons, fields, predictions and best images.
    """
    check_kind(fit, "encoding", "fit")
    r2, p, surround_p = (fit[name].to_pandas().T for name in ("cv_r2", "p", "surround_p"))
    summary = pd.DataFrame({"median R²": r2.median(), "mean R²": r2.mean()})
    summary["units predicted"], counts = (p < _ALPHA).sum(), (surround_p < _ALPHA).sum().astype(str)
    summary["units that need a surround"] = counts.where(surround_p.notna().any(), "not tested")
    summary = summary.sort_values("mean R²", ascending=False).reset_index()
    scores = [f"{row[0]} {row[1]:.3f} (mean {row[2]:.3f})" for row in summary.to_numpy()]
    finding = f"Median held-out R² of {len(r2)} units: {'; '.join(scores)}."
    paired = _compare_models(fit)
    if len(ceilings := fit["noise_ceiling"].dropna("unit")):
        finding += f" The median noise ceiling is {float(ceilings.median()):.2f}."
    for row in paired[~paired["against"].isin(summary["model"])].itertuples():
        gain, low, high = (format_number(value, 2) for value in (row.gain, row.low, row.high))
        finding += f" Against {row.against}, {row.model} gains {gain} [{low}, {high}]."
    figures = _FIGURES | ({"suppression": _draw_suppression} if fit.sizes["pair"] else {})
    figures |= {"pool": _draw_pool} if "pool_weight" in fit else {}
    tables = {"summary": summary, "paired": paired}
    items: list[Panel | Table] = [Table(_CAPTIONS[k], v) for k, v in tables.items() if len(v)]
    items += [Panel(name, partial(draw, fit), _CAPTIONS[name]) for name, draw in figures.items()]
    introduction = (
        f"{finding} Each unit reads a model's feature maps at one position, under a Gaussian, with "
        "a weight for each channel. All of these were chosen without the images that are scored."
    )
    notes = fit.attrs["notes"].splitlines()
    return Section("Encoding models", introduction, items, settings_of(fit), notes, finding)
