"""Detection thresholds and contrast matches from a single unit's responses.

The readout is the unit's rectified response R(Ct, Cs) to a Gabor of its preferred period and
orientation, with contrast Ct, in a surround of contrast Cs. `Person` is the population readout.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import xarray as xr

from surroundlab.base.parallel import map_work
from surroundlab.base.population import Population
from surroundlab.experiments.psychophysics.targets import GaborTarget, View, make_target_reader
from surroundlab.experiments.responses import make_response_key, supports_threads
from surroundlab.stimuli.layouts import Surround

BASELINE_THRESHOLD = 0.01
"""The threshold contrast of the target without a surround."""
_CONTRAST_GRID = np.append(0, np.geomspace(1e-3, 1, 16))
_GRID_BATCHES = np.split(np.arange(len(_CONTRAST_GRID)), [8, 12])
_BISECTION_COUNT = 6
_MIN_PARALLEL_GROUPS = 8
_MIN_RELATIVE_CHANGE = 1e-5

type UnitGroup = tuple[np.ndarray, np.ndarray]
"""A preferred period and orientation, and a mask of the units that have them."""
type Curves = Callable[[np.ndarray], np.ndarray]
"""From target contrasts to responses ``[step, surround, unit]``. NaN contrasts are skipped."""
type CurveFactory = Callable[[Sequence[Surround | None]], Curves]
"""From surrounds to their curves. None is the target without a surround."""


def find_first_crossing(curves: Curves, levels: np.ndarray) -> np.ndarray:
    """Return the lowest contrast at which each curve reaches its level ``[surround, unit]``.

    It is infinite if full contrast is insufficient. The crossing is bracketed on a fixed grid,
    bisected six times and interpolated, which solves a smooth curve to about 1e-5. Units with
    similar thresholds therefore share their images.
    """
    grid = _CONTRAST_GRID
    responses = np.full((len(grid), *levels.shape), np.nan)
    for steps in _GRID_BATCHES:
        is_pending = ~(responses >= levels).any(0) & ~np.isnan(levels)
        responses[steps] = curves(np.where(is_pending, grid[steps, None, None], np.nan))
    is_reached = responses >= levels
    upper = is_reached.argmax(0)
    bracket = np.stack([np.maximum(upper - 1, 0), upper])
    contrasts, responses = grid[bracket], np.take_along_axis(responses, bracket, 0)
    for _ in range(_BISECTION_COUNT):
        midpoint = np.where(upper > 0, contrasts.mean(0), np.nan)
        response = curves(midpoint[None])[0]
        is_replaced = np.stack([response < levels, response >= levels])
        contrasts = np.where(is_replaced, midpoint, contrasts)
        responses = np.where(is_replaced, response, responses)
    fraction = (levels - responses[0]) / np.where(upper > 0, responses[1] - responses[0], np.inf)
    crossing = contrasts[0] + fraction * (contrasts[1] - contrasts[0])
    return np.where(np.isnan(levels), np.nan, np.where(is_reached.any(0), crossing, np.inf))


def _measure_criterion(isolated_curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """Return ``R(0, 0)`` and the criterion ``R(0.01, 0) - R(0, 0)``, or NaN unless it is > 0."""
    blank, driven = isolated_curves(np.reshape([0, BASELINE_THRESHOLD], (2, 1, 1)))
    return blank, np.where(driven - blank > _MIN_RELATIVE_CHANGE * driven, driven - blank, np.nan)


def compute_threshold_ratios(factory: CurveFactory, surrounds: Sequence[Surround]) -> np.ndarray:
    """Return Ct / 0.01 as ``[surround, unit]``, where ``R(Ct, Cs) - R(0, Cs) = criterion``."""
    _, criterion = _measure_criterion(factory([None]))
    curves = factory(surrounds)
    (pedestal,) = curves(np.zeros((1, 1, 1)))
    # A criterion below the pedestal's rounding error would be met at random.
    levels = np.where(criterion > _MIN_RELATIVE_CHANGE * pedestal, pedestal + criterion, np.nan)
    return find_first_crossing(curves, levels) / BASELINE_THRESHOLD


def compute_matched_contrasts(
    factory: CurveFactory, surrounds: Sequence[Surround], contrasts: np.ndarray
) -> np.ndarray:
    """Return the lowest Cm that solves ``R(Cm, 0) = R(Ct, Cs)``, as ``[surround, contrast, unit]``.

    It is infinite if above 100%, and NaN if ``R(Ct, Cs) < R(0, 0)``.
    """
    isolated = factory([None])
    blank, criterion = _measure_criterion(isolated)
    levels = factory(surrounds)(contrasts[:, None, None]).swapaxes(0, 1)
    levels = np.where((levels < blank) | np.isnan(criterion), np.nan, levels)
    return find_first_crossing(isolated, levels.reshape(-1, levels.shape[-1])).reshape(levels.shape)


def make_curves(
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray], target_count: int, unit_count: int
) -> Curves:
    """Return curves that evaluate `measure` ``[pair, unit]`` once per target and contrast."""

    def evaluate_curves(contrasts: np.ndarray) -> np.ndarray:
        shape = np.broadcast_shapes(contrasts.shape, (target_count, unit_count))
        contrasts, responses = np.broadcast_to(contrasts, shape), np.full(shape, np.nan)
        mask = ~np.isnan(contrasts)
        if not mask.any():
            return responses
        # An axis of length 1 broadcasts: matches solve one target's curve for many levels.
        targets = np.broadcast_to(np.arange(target_count)[:, None], shape)[mask]
        units = np.broadcast_to(np.arange(unit_count), shape)[mask]
        levels, level_indices = np.unique(contrasts[mask], return_inverse=True)
        pairs, pair_indices = np.unique(targets * len(levels) + level_indices, return_inverse=True)
        pair_responses = measure(pairs // len(levels), levels[pairs % len(levels)])
        responses[mask] = pair_responses[pair_indices, units]
        return responses

    return evaluate_curves


def _make_unit_curves(
    population: Population, view: View, units: np.ndarray, surrounds: Sequence[Surround | None]
) -> Curves:
    reader = make_target_reader(population, units, [view], list(map(GaborTarget, surrounds)))
    return make_curves(lambda *pairs: reader(*pairs)[:, 0], len(surrounds), len(units))


def group_by_preference(tuning: xr.Dataset) -> list[UnitGroup]:
    """Return one group for each distinct preferred period and orientation."""
    preferences = np.stack([tuning["period"].values, tuning["orientation"].values], 1)
    gratings = np.unique(preferences[np.isfinite(preferences).all(1)], axis=0)
    return [(grating, (preferences == grating).all(1)) for grating in gratings]


def map_unit_groups(
    population: Population,
    tuning: xr.Dataset,
    solve: Callable[[CurveFactory], np.ndarray],
    shape: tuple[int, ...],
    *,
    label: str,
    dependencies: Sequence[object],
) -> np.ndarray:
    """Return ``[unit, *shape]``, from `solve` on each group of units with one preferred grating.

    `solve` returns ``[*shape, unit]``. `dependencies` are its other inputs, for the checkpoint key.
    """
    units = tuning["unit"].values

    def solve_group(group: UnitGroup) -> np.ndarray:
        grating, mask = group
        factory = partial(_make_unit_curves, population, View(*grating), units[mask])
        return np.moveaxis(solve(factory), -1, 0)

    def make_key(group: UnitGroup) -> str | None:
        grating, mask = group
        return make_response_key(population, label, grating, units[mask], *dependencies)

    results = np.full((len(units), *shape), np.nan)
    groups, title = group_by_preference(tuning), f"{population.name}, {label}"
    # A few groups are faster in sequence, with the threads used inside the population.
    parallel = supports_threads(population) and len(groups) >= _MIN_PARALLEL_GROUPS
    solved = map_work(
        solve_group, groups, label=title, key=make_key, parallel=parallel, remote=True
    )
    for (_, mask), solution in zip(groups, solved, strict=True):
        results[mask] = solution
    return results
