"""Detection thresholds and contrast matches in a surround, for any population."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import xarray as xr

from surroundlab.base.errors import InputError, check_choice
from surroundlab.base.population import Population
from surroundlab.data.results import as_result
from surroundlab.experiments.gratings.preferred import resolve_tuning
from surroundlab.experiments.psychophysics import unit_readout
from surroundlab.experiments.psychophysics.person import Person
from surroundlab.stimuli.apertures import LAYOUTS
from surroundlab.stimuli.layouts import ONE_SIDED, Display, Surround

SWEEPS = ("contrast", "orientation", "phase", "gap", "width")
GRID_CONTRASTS = (0.05, 0.1, 0.2, 0.4, 0.8)
_DEFAULT_SURROUND = Surround()


def _resolve_preferences(population: Population | Person, tuning: xr.Dataset | None) -> xr.Dataset:
    if isinstance(population, Person):
        return population.tuning
    return resolve_tuning(population, tuning)[["period", "orientation"]]


def _list_dependencies(surrounds: Sequence[Surround]) -> list[object]:
    return [item for surround in surrounds for item in (surround, surround.mask)]


def detection_thresholds(
    population: Population | Person, surrounds: Sequence[Surround], tuning: xr.Dataset | None = None
) -> np.ndarray:
    """Return thresholds ``[unit, surround]``, divided by the 1% threshold without a surround.

    A threshold is the Ct that solves ``R(Ct, Cs) - R(0, Cs) = criterion``, for a Gabor target of
    each unit's preferred period and orientation. Cs is the surround's contrast.

    Parameters
    ----------
    population
        The units, each read out separately; or a `Person`.
    surrounds
        Any number of `Surround`.
    tuning
        Their preferred gratings, from `preferred_grating`; by default they are measured now.

    Returns
    -------
    numpy.ndarray
        Infinite where full contrast is insufficient. NaN for a unit that the target does not excite
        without a surround, or whose receptive field excludes the surround.
    """
    return _compute_ratios(population, surrounds, _resolve_preferences(population, tuning))


def _compute_ratios(
    population: Population | Person, surrounds: Sequence[Surround], tuning: xr.Dataset
) -> np.ndarray:
    if isinstance(population, Person):
        return population.compute_threshold_ratios(surrounds)
    return unit_readout.map_unit_groups(
        population,
        tuning,
        lambda factory: unit_readout.compute_threshold_ratios(factory, surrounds),
        (len(surrounds),),
        label="thresholds",
        dependencies=_list_dependencies(surrounds),
    )


def layout_thresholds(
    population: Population | Person,
    tuning: xr.Dataset | None = None,
    *,
    surround: Surround = _DEFAULT_SURROUND,
    masks: Mapping[str, np.ndarray] | None = None,
) -> xr.Dataset:
    """Measure detection thresholds in Petrov & McKee's five layouts, and in any custom `masks`.

    Each layout is rotated and scaled to each unit's preferred grating.

    Parameters
    ----------
    population
        The units, each read out separately; or a `Person`.
    tuning
        Their preferred gratings, from `preferred_grating`; by default they are measured now.
    surround
        Its contrast and radii apply to every layout.
    masks
        Custom surrounds by name, as for `Surround`.

    Returns
    -------
    xarray.Dataset
        A ``layouts`` result with, on ``[unit, layout]``:

        - ``threshold_ratio``. For ``end`` and ``side`` it is the geometric mean of the two possible
          sides, and ``side_asymmetry`` is the larger divided by the smaller. That separates a
          filter's asymmetry, such as a wavelet's, from the pool's anisotropy.
        - ``share_outside``: the fraction of the surround outside the unit's receptive field.

    References
    ----------
    Petrov & McKee (2006); Yao (2009), fig. 4.7.

    Examples
    --------
    >>> from surroundlab import models
    >>> units = models.gabor_units(orientations=[45], pool=models.gaussian_pool())
    >>> ratios = layout_thresholds(units)["threshold_ratio"].squeeze()
    >>> bool(ratios.sel(layout="annulus") > ratios.sel(layout="collinear") > 1)
    True
    """
    tuning = _resolve_preferences(population, tuning)
    masks = masks or {}
    if reserved := set(masks) & set(LAYOUTS):
        raise InputError(f"a mask cannot be named {reserved.pop()!r}, which is a built-in layout")
    layouts = {name: replace(surround, layout=name) for name in LAYOUTS}
    layouts |= {name: replace(surround, mask=mask) for name, mask in masks.items()}
    opposites = [replace(layouts[name], opposite=True) for name in ONE_SIDED]
    thresholds = _compute_ratios(population, [*layouts.values(), *opposites], tuning)
    default_side = thresholds[:, : len(layouts)]
    opposite_side = default_side.copy()
    opposite_side[:, [LAYOUTS.index(name) for name in ONE_SIDED]] = thresholds[:, len(layouts) :]
    outside_fractions = np.full(default_side.shape, np.nan)
    for grating, mask in unit_readout.group_by_preference(tuning):
        display = Display(population.field, *grating)
        outside_fractions[mask] = [
            display.compute_fraction_outside(layout) for layout in layouts.values()
        ]
    larger, smaller = (
        np.maximum(default_side, opposite_side),
        np.minimum(default_side, opposite_side),
    )
    asymmetry = larger / np.where(np.isfinite(smaller) & (smaller > 0), smaller, np.nan)
    dims = ("unit", "layout")
    result = tuning.assign_coords(layout=list(layouts)).assign(
        threshold_ratio=(dims, np.sqrt(default_side * opposite_side)),
        side_asymmetry=(dims, asymmetry),
        share_outside=(dims, outside_fractions),
    )
    omitted = ("layout", "opposite", "mask")
    settings = {name: value for name, value in asdict(surround).items() if name not in omitted}
    settings["readout"] = "person" if isinstance(population, Person) else "unit"
    settings["lone_threshold"] = unit_readout.BASELINE_THRESHOLD
    return as_result(result, "layouts", settings)


def _make_sweep(sweep: str, surround: Surround) -> dict[float, Surround]:
    """Return the surround for each value of the swept property.

    ``gap`` moves the inner radius and keeps the outer one; ``width`` does the reverse.
    """
    check_choice("sweep", sweep, SWEEPS)
    inner, outer = surround.inner_radius, surround.outer_radius
    fractions = np.array([1 / 12, 1 / 6, 1 / 3, 1 / 2, 2 / 3, 1])
    if sweep == "width":
        widths = ((outer - inner) * fractions).tolist()
        return {width: replace(surround, outer_radius=inner + width) for width in widths}
    name, values = {
        "contrast": ("contrast", np.array([0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8])),
        "orientation": ("orientation", np.arange(0.0, 91, 15)),
        "phase": ("phase", np.arange(0.0, 181, 45)),
        "gap": ("inner_radius", outer * np.array([1, 1.5, 2, 3, 4, 6]) / 8),
    }[sweep]
    return {value: replace(surround, **{name: value}) for value in values.tolist()}


def threshold_sweep(
    population: Population | Person,
    sweep: str,
    tuning: xr.Dataset | None = None,
    *,
    surround: Surround = _DEFAULT_SURROUND,
) -> xr.DataArray:
    """Measure threshold ratios against the surround's contrast, orientation, phase, gap or width.

    Parameters
    ----------
    population
        The units, each read out separately; or a `Person`.
    sweep
        ``contrast``, ``orientation``, ``phase``, ``gap`` or ``width``.
    tuning
        Their preferred gratings, from `preferred_grating`; by default they are measured now.
    surround
        The values of the other properties.

    Returns
    -------
    xarray.DataArray
        `detection_thresholds` on ``[unit, surround_<sweep>]``.
    """
    tuning, steps = _resolve_preferences(population, tuning), _make_sweep(sweep, surround)
    units = {"contrast": "fraction", "orientation": "degree", "phase": "degree"}
    axis, levels, unit = f"surround_{sweep}", np.array(list(steps)), units.get(sweep, surround.unit)
    if unit == "periods" and surround.degrees_per_period is not None:
        levels, unit = levels * surround.degrees_per_period, "deg"
    return xr.DataArray(
        _compute_ratios(population, list(steps.values()), tuning),
        coords={"unit": tuning["unit"].values, axis: (axis, levels, {"units": unit})},
        dims=("unit", axis),
        name=f"{sweep}_sweep",
    )


def contrast_matches(
    population: Population | Person,
    tuning: xr.Dataset | None = None,
    *,
    surround: Surround = _DEFAULT_SURROUND,
    center_contrasts: Sequence[float] = GRID_CONTRASTS,
    surround_contrasts: Sequence[float] = GRID_CONTRASTS,
) -> xr.DataArray:
    """Measure Xing and Heeger's grid: the contrast without a surround that matches each display.

    Parameters
    ----------
    population
        The units, each read out separately; or a `Person`.
    tuning
        Their preferred gratings, from `preferred_grating`; by default they are measured now.
    surround
        Its layout and radii.
    center_contrasts, surround_contrasts
        The grid, as fractions.

    Returns
    -------
    xarray.DataArray
        On ``[unit, match_surround, match_center]``. A match above 100% is infinite, and an absent
        one is NaN. Nothing is clipped.
    """
    tuning, contrasts = _resolve_preferences(population, tuning), np.array(center_contrasts, float)
    if not ((contrasts >= 0) & (contrasts <= 1)).all():
        raise InputError(f"`center_contrasts` must be from 0 to 1; got {center_contrasts}")
    surrounds = [replace(surround, contrast=contrast) for contrast in surround_contrasts]
    if isinstance(population, Person):
        matches = population.match_gabors(surrounds, contrasts)
    else:
        matches = unit_readout.map_unit_groups(
            population,
            tuning,
            lambda factory: unit_readout.compute_matched_contrasts(factory, surrounds, contrasts),
            (len(surrounds), len(contrasts)),
            label="matches",
            dependencies=[contrasts, *_list_dependencies(surrounds)],
        )
    coords = {
        "unit": tuning["unit"].values,
        "match_surround": list(surround_contrasts),
        "match_center": contrasts,
    }
    return xr.DataArray(matches, coords=coords, dims=list(coords), name="matched_contrast")
