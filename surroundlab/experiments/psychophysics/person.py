"""A simulated subject, as a noisy population: d', thresholds, matches and perceived orientation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from surroundlab.base.errors import InputError, check_choice, check_range
from surroundlab.base.population import Population
from surroundlab.experiments.estimates import find_preferred_gratings
from surroundlab.experiments.gratings.size_experiments import SIZE
from surroundlab.experiments.gratings.tuning import SUMMATION_FIELD
from surroundlab.experiments.psychophysics import unit_readout
from surroundlab.experiments.psychophysics.targets import (
    Disc,
    GaborTarget,
    Target,
    TargetReader,
    View,
    make_target_reader,
)
from surroundlab.experiments.psychophysics.unit_readout import BASELINE_THRESHOLD, Curves
from surroundlab.observers.loading import ObserverSource, as_observer
from surroundlab.stimuli.designs import LENGTHS, DesignSource, read_design
from surroundlab.stimuli.layouts import Surround

SPONTANEOUS = 0.04
"""Sawada & Petrov's 1.6 of 40 spikes a second."""
THRESHOLD_D_PRIME = float(special.ndtri(0.75))
_MAX_ORIENTATION_GAP = 22.5
"""Between neighboring channels, in degrees."""
# Radau's rule integrates over a disc from its center and one ring. With eight points on the ring,
# it treats the ends and the flanks of the stripes equally.
_RING = np.sqrt(2 / 3) * np.outer([1, -1], np.exp(2j * np.pi * np.arange(4) / 8)).ravel()
_POSITION_WEIGHTS = {9: {0j: 1 / 4, **dict.fromkeys(_RING.tolist(), 3 / 32)}, 1: {0j: 1.0}}
"""For each number of positions: the fraction of the target's area that each represents."""

type Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From pairs of a target's index and its contrast to a value ``[pair, person]``."""


@dataclass(frozen=True)
class Channels:
    """A channel is one of `units` ``[person, unit]`` in one of `views`.

    Rotating or shifting the display is equivalent to rotating or shifting the units. The views are
    ordered by position and then by rotation, and the first position is the target's center.
    """

    population: Population
    units: np.ndarray
    orientations: np.ndarray
    views: list[View]
    position_count: int = 9
    spontaneous: float = SPONTANEOUS

    @classmethod
    def from_tuning(
        cls,
        population: Population,
        tuning: xr.Dataset,
        person_count: int,
        period: float | None,
        position_count: int,
        spontaneous: float,
    ) -> Channels:
        """Build channels from the preferred gratings of units that are ordered by person."""
        first_person = tuning.isel(unit=slice(tuning.sizes["unit"] // person_count))
        is_driven = first_person["period"].notnull().values
        if not is_driven.any():
            raise InputError(f"no grating drives {population.name}, so it can detect none")
        orientations = first_person["orientation"].values[is_driven]
        angles = np.sort(orientations % 180)
        gap = np.diff(angles, append=angles[0] + 180).max()
        rotations = np.linspace(0, gap, int(np.ceil(gap / _MAX_ORIENTATION_GAP)), endpoint=False)
        period = period or float(first_person["period"].median())
        views = [
            View(period, float(orientations[0] + rotation), position.real, position.imag)
            for position in _POSITION_WEIGHTS[position_count]
            for rotation in rotations
        ]
        units = tuning["unit"].values.reshape(person_count, -1)[:, is_driven]
        return cls(population, units, orientations, views, position_count, spontaneous)

    def _make_reader(self, targets: Sequence[Target], views: Sequence[View] = ()) -> TargetReader:
        """Return a reader of responses ``[pair, view, person, unit]``, by default in all views."""
        read = make_target_reader(self.population, self.units.ravel(), views or self.views, targets)
        return lambda indices, c: read(indices, c).reshape(len(indices), -1, *self.units.shape)

    @cached_property
    def _max_response(self) -> np.ndarray:
        """The largest response ``[person, 1]`` to a full-contrast Gabor, which is scaled to 1."""
        maximum = self._make_reader([GaborTarget()])(np.array([0]), np.ones(1)).max((0, 1, 3))
        return np.where(maximum > 0, maximum, np.nan)[:, None]

    @cached_property
    def _view_weights(self) -> np.ndarray:
        """The weight ``[view]`` of each channel in the mean over all channels."""
        rotation_count = len(self.views) // self.position_count
        weights = list(_POSITION_WEIGHTS[self.position_count].values())
        return np.repeat(weights, rotation_count) / (rotation_count * self.units.shape[1])

    def make_d_prime_reader(self, targets: Sequence[Target], pedestals: Any = 0.0) -> Measure:
        """Return a reader of d' for increments, with ``F = 1`` and one unit per square period."""
        read, pedestals = self._make_reader(targets), pedestals * np.ones(len(targets))
        pedestal_responses = read(np.arange(len(targets)), pedestals)
        areas = np.array([np.pi * target.radius**2 for target in targets])

        def compute_d_prime(indices: np.ndarray, increments: np.ndarray) -> np.ndarray:
            r1 = pedestal_responses[indices]
            r2 = read(indices, np.minimum(pedestals[indices] + increments, 1))
            variance = (2 * self.spontaneous * self._max_response + r1 + r2) * self._max_response
            mean = np.einsum("avpu,v->ap", (r2 - r1) ** 2 / variance, self._view_weights)
            return np.sqrt(areas[indices, None] * mean)

        return compute_d_prime

    def make_pooled_reader(self, targets: Sequence[Target]) -> Measure:
        """Return a reader of the channels' mean, weighted by their drive without a surround."""
        read_isolated = self._make_reader([target.remove_surround() for target in targets])
        count = len(targets)
        driven, blank = (read_isolated(np.arange(count), np.full(count, c)) for c in (1.0, 0.0))
        weights = np.maximum(driven - blank, 0) * self._view_weights[:, None, None]
        total = weights.sum((1, 3), keepdims=True) * self._max_response
        weights /= np.where(total > 0, total, np.nan)
        read = self._make_reader(targets)
        return lambda indices, c: np.einsum("avpu,avpu->ap", read(indices, c), weights[indices])

    def decode_orientation(self, targets: Sequence[Target], contrasts: np.ndarray) -> np.ndarray:
        """Return the central population vector's angle ``[target, person]``, -90 to 90 degrees."""
        views = self.views[: len(self.views) // self.position_count]
        read = self._make_reader([*targets, GaborTarget()], views)
        responses = read(np.arange(len(targets) + 1), np.append(contrasts, 0))
        relative_orientations = self.orientations - np.array([[view.orientation] for view in views])
        phasors = np.exp(2j * np.deg2rad(relative_orientations))
        vector = np.einsum("avpu,vu->ap", responses[:-1] - responses[-1], phasors)
        return np.where(vector == 0, np.nan, np.rad2deg(np.angle(vector)) / 2)


class Person:
    """A simulated subject, who reads out a noisy population of any observer's units.

    The units are replicated at nine positions within the target, and rotated to cover all
    orientations. Each has a response r, as a fraction of the largest to a full-contrast Gabor, and
    independent noise of variance ``N0 + F r``. For two displays::

        d'^2 = sum (r1 - r2)^2 / (var1 + var2)

    Each method takes a design (see `read_design`) whose center is the target, and returns
    ``[person, row]``. There is one person, unless the observer is a fit to several. A row whose
    surround lies outside the units' receptive fields gives NaN.

    Parameters
    ----------
    observer
        A population, an `Observer`, or a name that `load_observer` takes.
    lone_threshold
        The threshold contrast of a Gabor without a surround, which sets F. A fit to detection data
        has each subject's fitted F instead.
    spontaneous
        ``N0 / F``. The default is the standard model's spontaneous rate divided by its maximum.
    places
        The number of positions: 9, or 1 for only the target's center, which is nine times as fast.
    period
        The target's period in pixels; by default the units' median preferred period.
    preferred
        The result of `preferred_grating`, if it is already known.

    References
    ----------
    Schütt & Wichmann (2017). An image-computable psychophysical spatial vision model. Journal of
    Vision 17(12), 12. The form of the readout is recalled, and not checked against the paper.

    Examples
    --------
    >>> design = {"diameter": 3, "surround_contrast": 0.25, "surround_orientation": [0, 90]}
    >>> ((parallel, orthogonal),) = Person("standard-far").thresholds(design)
    >>> bool(parallel > orthogonal)
    True
    """

    def __init__(
        self,
        observer: ObserverSource,
        *,
        lone_threshold: float = BASELINE_THRESHOLD,
        spontaneous: float = SPONTANEOUS,
        places: int = 9,
        period: float | None = None,
        preferred: xr.Dataset | None = None,
    ) -> None:
        check_range("lone_threshold", lone_threshold, 1e-4, 1)
        check_choice("places", places, _POSITION_WEIGHTS)
        check_range("spontaneous", spontaneous, 1e-6)
        self.observer, self._baseline_threshold = as_observer(observer), lone_threshold
        population, people = self.observer.population, self.observer.people
        all_units = replace(self.observer, units=None) if people else self.observer
        self._people = people or {"person": np.nan}
        self._preferred = find_preferred_gratings(all_units, preferred=preferred)
        self.channels = Channels.from_tuning(
            population, self._preferred, len(self._people), period, places, spontaneous
        )
        self.field = population.field

    def __repr__(self) -> str:
        return f"<{self.observer.name} as {', '.join(self._people)[:60]}>"

    @property
    def tuning(self) -> xr.Dataset:
        """The target's ``period`` and ``orientation``, with each person as a ``unit``."""
        count, (period, orientation, *_) = len(self._people), self.channels.views[0]
        return xr.Dataset(
            {"period": ("unit", [period] * count), "orientation": ("unit", [orientation] * count)},
            {"unit": np.arange(count), "label": ("unit", list(self._people))},
            self._preferred.attrs,
        )

    @cached_property
    def sensitivity(self) -> np.ndarray:
        """Each person's ``1 / sqrt(F)``."""
        fitted = np.array(list(self._people.values()))
        read = self.channels.make_d_prime_reader([GaborTarget()])
        (d_prime,) = read(np.array([0]), np.array([self._baseline_threshold]))
        default = THRESHOLD_D_PRIME / np.where(d_prime > 0, d_prime, np.nan)
        return np.where(np.isnan(fitted), default, fitted)

    @cached_property
    def summation_field(self) -> float:
        """The units' median summation field, in periods of the target."""
        sizes = SIZE.add_to(self.observer.population, self._preferred)[SUMMATION_FIELD]
        return float(sizes.median()) / self.channels.views[0].period

    def d_prime(self, design: DesignSource) -> np.ndarray:
        """Return d' between each row and the same with no ``center_contrast`` on its pedestal."""
        targets, contrasts, pedestals = self._read_targets(design)
        read = self.channels.make_d_prime_reader(targets, pedestals)
        return (read(np.arange(len(targets)), contrasts) * self.sensitivity).T

    def proportion_correct(self, design: DesignSource) -> np.ndarray:
        """Return ``Φ(d')``, the accuracy of the optimal linear choice between two intervals."""
        return special.ndtr(self.d_prime(design))

    def thresholds(self, design: DesignSource) -> np.ndarray:
        """Return the contrast above any pedestal for 75% correct; infinite if none suffices."""
        targets, _, pedestals = self._read_targets(design, default_contrast=0)
        return self.compute_thresholds(targets, pedestals).T

    def matches(self, design: DesignSource) -> np.ndarray:
        """Return the contrast that gives each center the same pooled response without a surround.

        Units are weighted by their drive without a surround. A match above 100% is infinite.
        """
        targets, contrasts, pedestals = self._read_targets(design)
        read = self.channels.make_pooled_reader(targets)
        levels = read(np.arange(len(targets)), contrasts + pedestals)
        isolated = self._make_pooled_curves([target.remove_surround() for target in targets])
        is_absent = levels < isolated(np.zeros((1, 1, 1)))[0]
        return unit_readout.find_first_crossing(isolated, np.where(is_absent, np.nan, levels)).T

    def perceived_orientation(self, design: DesignSource) -> np.ndarray:
        """Return the perceived orientation in degrees, on the scale of ``center_orientation``.

        It is the population vector, on doubled angles, of the units at the target's center.
        """
        targets, contrasts, pedestals = self._read_targets(design)
        return self.channels.decode_orientation(targets, contrasts + pedestals).T

    def compute_thresholds(self, targets: Sequence[Target], pedestals: Any = 0.0) -> np.ndarray:
        """Return `thresholds` as ``[target, person]``, for a built-in experiment's targets."""
        read = self.channels.make_d_prime_reader(targets, pedestals)
        curves = unit_readout.make_curves(read, len(targets), len(self._people))
        nan_if_invisible = 0 * curves(np.zeros((1, 1, 1)))[0]
        levels = THRESHOLD_D_PRIME / self.sensitivity + nan_if_invisible
        return unit_readout.find_first_crossing(curves, levels)

    def compute_threshold_ratios(self, surrounds: Sequence[Surround]) -> np.ndarray:
        """Return a Gabor's thresholds ``[person, surround]``, divided by that with no surround."""
        targets = [GaborTarget(), *map(GaborTarget, surrounds)]
        baseline, *surrounded = self.compute_thresholds(targets)
        return np.transpose(surrounded / np.where(np.isfinite(baseline), baseline, np.nan))

    def match_gabors(self, surrounds: Sequence[Surround], contrasts: np.ndarray) -> np.ndarray:
        """Return `matches` of a Gabor as ``[person, surround, contrast]``."""

        def make_curves(contexts: Sequence[Surround | None]) -> Curves:
            return self._make_pooled_curves(list(map(GaborTarget, contexts)))

        matches = unit_readout.compute_matched_contrasts(make_curves, surrounds, contrasts)
        return np.moveaxis(matches, -1, 0)

    def _make_pooled_curves(self, targets: Sequence[Target]) -> Curves:
        read = self.channels.make_pooled_reader(targets)
        return unit_readout.make_curves(read, len(targets), len(self._people))

    def _read_targets(
        self, source: DesignSource, default_contrast: float = 1
    ) -> tuple[list[Target], np.ndarray, np.ndarray]:
        """Return each row's target, center contrast and pedestal contrast."""
        design = read_design(source, center_contrast=default_contrast)
        if "image" in design.rows:
            raise InputError(f"{design.source}: lists images, which have no target to detect")
        rows, period = design.rows.copy(), self.channels.views[0].period
        lengths = rows.columns.intersection(list(LENGTHS))
        rows[lengths] *= design.scale if design.in_periods else design.scale / period
        if design.needs_summation_field:
            rows["diameter"] = self.summation_field
        contrasts = rows.reindex(columns=["center_contrast", "pedestal_contrast"])
        center, pedestal = contrasts.fillna({"center_contrast": 1}).fillna(0).to_numpy().T
        return [Disc.from_row(row) for row in rows.to_dict("records")], center, pedestal
