"""Quadrature filters, and the bands, regions and groups of the scene model's pools.

Training and the model both take these definitions from here.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

FWHM = 4 * np.log(2)
"""``exp(-FWHM x^2 / w^2)`` is a Gaussian whose full width at half height is w."""
_GABOR_ACROSS, _GABOR_ALONG = 0.92, 1.26
"""The envelope's full widths at half height, in periods (Sawada & Petrov 2017)."""

type Profile = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps frequencies across and along the stripes, relative to the filter's, to a gain."""
PERIOD = 8.0
"""The units' preferred period, in pixels."""
ORIENTATIONS = (0.0, 45.0, 90.0, 135.0)
POOLS = {"near": (0.0, 1.0), "inner": (1.0, 2.25), "middle": (2.25, 5.0), "outer": (5.0, 7.75)}
"""Each pool's inner and outer radius, in periods. All but the first are rings of the far pool."""
RINGS = tuple(POOLS)[1:]
SCALES = {"own": 1.0, "coarser": 2.0}
"""A band's period divided by the unit's. A finer band would take nearly all of the near pool's
weight, and since the preferred grating does not drive it, that pool could not be scaled."""
RELATIVE_ORIENTATIONS = (0.0, 45.0, 90.0)
"""The absolute difference between a band's orientation and the unit's."""
DIRECTIONS = ("ends", "obliques", "flanks")
"""A sector's direction relative to the unit's stripes: 0, +/-45 and 90 degrees."""
GROUPS = (len(SCALES), len(RELATIVE_ORIENTATIONS), len(DIRECTIONS))
SOFT_EDGE = 0.25
"""Neighboring pools overlap by this many periods on each side of their border."""


def compute_gabor_profile(across: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Return the gain of Sawada & Petrov's Gabor: 1.5 octaves by 40 degrees, and nonzero at DC."""
    distance = (_GABOR_ACROSS * (across - 1)) ** 2 + (_GABOR_ALONG * along) ** 2
    return np.exp(-(np.pi**2) * distance / FWHM)


def compute_steerable_profile(across: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Return the gain of a complex steerable pyramid's band. Four orientations tile in energy."""
    frequency = np.maximum(np.hypot(across, along), 1e-9)
    octaves = np.clip(np.log2(frequency), -1, 1)
    return np.cos(np.pi / 2 * octaves) * np.maximum(across / frequency, 0) ** 3


class Channel(NamedTuple):
    """A filter with a `profile`, for stripes of a `period` in pixels and an `orientation`."""

    profile: Profile
    period: float
    orientation: float

    def gain(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the ``fft2`` gain, scaled so the preferred grating gives its amplitude."""
        down, right = fft.fftfreq(shape[0])[:, None], fft.fftfreq(shape[1])
        cos, sin = np.cos(np.deg2rad(self.orientation)), np.sin(np.deg2rad(self.orientation))
        across, along = -down * cos - right * sin, right * cos - down * sin
        gain = self.profile((across * self.period).astype("f4"), (along * self.period).astype("f4"))
        return 2 * gain.astype(np.float32)


CHANNELS = tuple(
    Channel(compute_steerable_profile, PERIOD * scale, orientation)
    for scale in SCALES.values()
    for orientation in ORIENTATIONS
)


def get_unit_channel(orientation: int) -> int:
    """Return the index in `CHANNELS` of the filter of the unit ``ORIENTATIONS[orientation]``."""
    return list(SCALES).index("own") * len(ORIENTATIONS) + orientation


def make_sectors(
    pool: str, up: np.ndarray, right: np.ndarray, axes: ArrayLike = ORIENTATIONS
) -> np.ndarray:
    """Return ``[axis, ...]``: the membership of each point in a pool's bow-tie sectors.

    Points are in pixels from the unit. There is one sector along each of `axes`. Edges are
    soft, so that a coarse grid sums energy as a fine one does.
    """
    radius, angle = np.hypot(up, right) / PERIOD, np.arctan2(up, right)
    inner, outer = POOLS[pool]
    ring = _compute_soft_disc(radius, outer) - (_compute_soft_disc(radius, inner) if inner else 0)
    off_axis = np.cos(2 * (angle - np.deg2rad(axes)[:, None, None]))
    # Direction is undefined at the center, where all four bow-ties meet.
    tuning = 1 - np.exp(-((2 * radius) ** 2))
    return ring * (tuning * np.maximum(off_axis, 0) ** 2 + (1 - tuning) / len(ORIENTATIONS))


def _compute_soft_disc(radius: np.ndarray, edge: float) -> np.ndarray:
    return (1 + np.sin(np.pi / 2 * np.clip((edge - radius) / SOFT_EDGE, -1, 1))) / 2


def make_grouping_matrix() -> np.ndarray:
    """Return the weights ``[unit, channel, axis, *GROUPS]`` that average energies into groups."""
    count = len(ORIENTATIONS)

    def count_steps(first: int, second: int) -> int:
        return min((first - second) % count, (second - first) % count)

    members = np.zeros((count, len(SCALES), count, count, *GROUPS))
    for unit, band, axis in product(range(count), repeat=3):
        angle, direction = count_steps(unit, band), count_steps(unit, axis)
        for scale in range(len(SCALES)):
            members[unit, scale, band, axis, scale, angle, direction] = 1
    members = members.reshape(count, len(CHANNELS), count, *GROUPS)
    return members / members.sum((1, 2), keepdims=True)


def get_pool_groups(pool: str) -> np.ndarray:
    """Return the mask ``[scale, relative orientation, direction]`` of the groups in `pool`.

    The near pool excludes the unit's band, whose overlapping filters would take all of the weight.
    """
    allowed = np.ones(GROUPS, bool)
    if pool == "near":
        allowed[list(SCALES).index("own"), RELATIVE_ORIENTATIONS.index(0)] = False
    return allowed
