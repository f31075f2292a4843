"""A normalization pool: its neighborhood, its predicted variance, and summaries of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from surroundlab.base.errors import InputError, check_choice, check_range, check_window
from surroundlab.base.jit import compile_kernel
from surroundlab.statistics.bases import Band, Basis, make_basis
from surroundlab.statistics.luminance import ENCODINGS

NEIGHBORS = ("space", "orientation", "scale", "all")
MAX_POOL_SIZE = 4000
PROFILE_ANGLES = np.arange(0.0, 180.0, 22.5)


def get_window_offsets(window: int) -> np.ndarray:
    """Return the offsets along one side of a window: -6 to 6 for 13."""
    return np.arange(window) - window // 2


def pool_mask(
    bands: Sequence[Band], *, window: int = 13, gap: float = 0, neighbors: str = "space"
) -> np.ndarray:
    """Return whether each neighbor is in each band's pool: ``[band, neighbor_band, dy, dx]``.

    Parameters
    ----------
    bands
        Those of a basis. Make it with ``coarse=True`` for the neighbors ``scale`` and ``all``.
    window
        The odd side of the square of neighbors, in coefficients.
    gap
        Neighbors no farther than this from the center, in coefficients, are left out in every
        band. With 0, only the coefficient itself is.
    neighbors
        ``space``: the band itself. ``orientation``: every band of its level. ``scale``: the band
        and its parent one level up. ``all``: every band of both levels.

    Returns
    -------
    numpy.ndarray
        Booleans. ``band`` runs over the bands that are not coarse, and ``neighbor_band`` over all.
        ``dy`` runs down and ``dx`` to the right, with the coefficient itself at the center.

    Examples
    --------
    >>> pool_mask([Band("vertical", 90)], window=3)[0, 0].astype(int)
    array([[1, 1, 1],
           [1, 0, 1],
           [1, 1, 1]])
    """
    check_choice("neighbors", neighbors, NEIGHBORS)
    check_window(window, 3)
    check_range("gap", gap, 0)
    if gap >= window // 2:
        raise InputError(f"gap must be below {window // 2} for a window of {window}, not {gap}")
    fine_indices = [index for index, band in enumerate(bands) if not band.coarse]
    if neighbors == "scale" and len(fine_indices) == len(bands):
        raise InputError("neighbors='scale' needs a basis that was made with coarse=True")
    pooled = np.zeros((len(fine_indices), len(bands)), bool)
    for index in fine_indices:
        pooled[index, index] = True
        if neighbors == "scale":
            pooled[index, bands[index].parent] = True
        elif neighbors == "orientation":
            pooled[index, fine_indices] = True
        elif neighbors == "all":
            pooled[index] = True
    pool_size = int(pooled[0].sum()) * window**2
    if pool_size > MAX_POOL_SIZE:
        raise InputError(
            f"a window of {window} with neighbors={neighbors!r} spans {pool_size:,} coefficients, "
            f"and the limit is {MAX_POOL_SIZE:,}: use a smaller window or fewer bands"
        )
    offsets = get_window_offsets(window)
    if gap == 0:
        # Other bands' coefficients at the center position stay in the pool.
        beyond_gap = np.ones((window, window), bool)
    else:
        beyond_gap = np.hypot(offsets[:, None], offsets) > gap
    mask = pooled[:, :, None, None] & beyond_gap
    mask[fine_indices, fine_indices, window // 2, window // 2] = False
    return mask


@dataclass(frozen=True)
class PoolSettings:
    """The decomposition of images into coefficients, and their neighborhood. See `fit_weights`."""

    basis: str | None = "wavelet"
    level: int = 2
    wavelet: str = "sym4"
    orientations: int = 4
    luminance: str = "linear"
    window: int = 13
    gap: float = 0
    neighbors: str = "space"

    def __post_init__(self) -> None:
        check_choice("luminance", self.luminance, ENCODINGS)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> PoolSettings:
        """Return the pool settings recorded in a result's `settings`."""
        return cls(**{field.name: settings[field.name] for field in fields(cls)})

    def get_basis(self) -> Basis | None:
        """Return the basis, or None if the inputs are already coefficients."""
        if self.basis is None:
            return None
        return make_basis(
            self.basis,
            level=self.level,
            wavelet=self.wavelet,
            orientations=self.orientations,
            coarse=self.neighbors in ("scale", "all"),
        )


def predict_variance(energy: np.ndarray, weights: np.ndarray, sigma2: float) -> np.ndarray:
    """Return ``v = sigma^2 + sum_k w_k P_k^2`` wherever the whole window fits.

    `energy` is ``[band, row, column]`` and `weights` is ``[band, dy, dx]``.
    """
    taps = np.argwhere(weights)
    tap_weights = weights[tuple(taps.T)]
    padding = -len(taps) % 4
    taps = np.ascontiguousarray(np.concatenate([taps, np.zeros((padding, 3), taps.dtype)]))
    tap_weights = np.concatenate([tap_weights, np.zeros(padding)])
    margin = weights.shape[-1] - 1
    variance = np.empty((energy.shape[1] - margin, energy.shape[2] - margin))
    _sum_taps(np.ascontiguousarray(energy), taps, tap_weights, sigma2, variance)
    return variance


@compile_kernel
def _sum_taps(
    energy: np.ndarray, taps: np.ndarray, weights: np.ndarray, constant: float, out: np.ndarray
) -> None:
    """Write `constant` plus the weighted taps to `out`, four taps a pass to reduce stores."""
    for y in range(out.shape[0]):
        row = out[y]
        for x in range(len(row)):
            row[x] = constant
        for k in range(0, len(weights), 4):
            a = energy[taps[k, 0], y + taps[k, 1], taps[k, 2] :]
            b = energy[taps[k + 1, 0], y + taps[k + 1, 1], taps[k + 1, 2] :]
            c = energy[taps[k + 2, 0], y + taps[k + 2, 1], taps[k + 2, 2] :]
            d = energy[taps[k + 3, 0], y + taps[k + 3, 1], taps[k + 3, 2] :]
            wa, wb, wc, wd = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
            for x in range(len(row)):
                row[x] += wa * a[x] + wb * b[x] + wc * c[x] + wd * d[x]


def crop_window_centers(maps: Any, window: int) -> Any:
    """Crop `maps` ``[..., row, column]`` to the centers of complete windows."""
    radius = window // 2
    return maps[..., radius:-radius, radius:-radius]


def _compute_polar_offsets(window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each offset's distance, and its angle in degrees counter-clockwise from horizontal."""
    dy, dx = get_window_offsets(window)[:, None], get_window_offsets(window)
    return np.hypot(dy, dx), np.rad2deg(np.arctan2(-dy, dx))


def anisotropy(weights: np.ndarray, orientation: float) -> np.ndarray:
    """Return ``(along - across) / (along + across)``, from -1 to 1.

    With t the angle between a neighbor's direction and the stripes, ``along = sum w cos^2 t`` and
    ``across = sum w sin^2 t``. A pool that is invariant under a 90-degree rotation scores 0 at any
    orientation, and so does an empty one. Filter overlap alone makes weights anisotropic, so
    compare the index with a phase-scrambled control, as `assess_weights` does.

    Parameters
    ----------
    weights
        Square maps ``[..., dy, dx]`` with an odd side. The middle entry is ignored.
    orientation
        Of the band's stripes, in degrees counter-clockwise from horizontal.

    Returns
    -------
    numpy.ndarray
        One index for each map, positive if more weight lies along the stripes. It is NaN for a
        band with no single orientation (NaN).

    Examples
    --------
    >>> vertical_pair = np.array([[0, 1, 0], [0, 0, 0], [0, 1, 0]])
    >>> float(anisotropy(vertical_pair, 90)), float(anisotropy(vertical_pair, 0))
    (1.0, -1.0)
    """
    distance, direction = _compute_polar_offsets(weights.shape[-1])
    alignment = np.cos(np.deg2rad(2 * (direction - orientation))) * (distance > 0)
    difference = (weights * alignment).sum((-2, -1))
    total = (weights * (distance > 0)).sum((-2, -1))
    return difference / np.where(total == 0, 1, total)


def radial_profile(weights: np.ndarray) -> np.ndarray:
    """Return the mean weight in rings of rounded radius 1 to ``window // 2``.

    Parameters
    ----------
    weights
        Square maps ``[..., dy, dx]`` with an odd side. The middle entry is ignored.

    Returns
    -------
    numpy.ndarray
        ``[..., radius]``, with radii in coefficients. Corners past the last ring are left out.
    """
    window = weights.shape[-1]
    distance, _ = _compute_polar_offsets(window)
    rings = np.rint(distance) == np.arange(1, window // 2 + 1)[:, None, None]
    return np.einsum("...yx,ryx->...r", weights, rings / rings.sum((1, 2), keepdims=True))


def angular_profile(weights: np.ndarray) -> np.ndarray:
    """Return the summed weight around each of `PROFILE_ANGLES`, pooling opposite directions.

    Sectors have the raised-cosine shape ``cos^2 2(direction - angle)`` within 45 degrees. Hard
    sectors would measure the square lattice, whose nearest neighbors lie on just two axes.

    Parameters
    ----------
    weights
        Square maps ``[..., dy, dx]`` with an odd side. The middle entry is ignored.

    Returns
    -------
    numpy.ndarray
        ``[..., angle]``, for 0, 22.5, ..., 157.5 degrees counter-clockwise from horizontal. The
        sectors overlap, so a profile sums to twice its map's weight.
    """
    distance, direction = _compute_polar_offsets(weights.shape[-1])
    alignment = np.cos(np.deg2rad(2 * (direction - PROFILE_ANGLES[:, None, None])))
    return np.einsum("...yx,ayx->...a", weights, np.maximum(alignment, 0) ** 2 * (distance > 0))


def make_isotropic(weights: np.ndarray) -> np.ndarray:
    """Replace each weight by the mean of all weights at exactly the same distance."""
    offsets = get_window_offsets(weights.shape[-1])
    squared_distances = offsets[:, None] ** 2 + offsets**2
    averaged = np.empty_like(weights)
    for squared_distance in np.unique(squared_distances):
        ring = squared_distances == squared_distance
        averaged[..., ring] = weights[..., ring].mean(-1, keepdims=True)
    return averaged
