"""An orthogonal wavelet pyramid of gray or opponent-color images, for arrays and tensors."""

from functools import lru_cache

import numpy as np
import pywt

from surroundlab.base.arrays import Array, convert_like, get_namespace
from surroundlab.statistics.dependence import OPPONENTS

COLORS = ("luminance", "red-green", "yellow-blue")
ORIENTATIONS = ("horizontal", "vertical", "diagonal")
_QUADRANTS = [0, 2, 1, 3]
"""The low-pass band and then `ORIENTATIONS`, among the products of low and high filters."""


@lru_cache(maxsize=32)
def _make_step(wavelet: str, length: int) -> np.ndarray:
    """Return the orthogonal matrix of one periodic wavelet step: low-pass rows, then high-pass."""
    return np.vstack(pywt.dwt(np.eye(length), wavelet, "periodization", axis=0))


def _mix_colors(images: Array, matrix: np.ndarray) -> Array:
    if images.shape[1] == 1:
        return images
    return get_namespace(images).einsum("ac,icrs->iars", convert_like(matrix, images), images)


def decompose_pyramid(images: Array, wavelet: str, levels: int) -> tuple[list[Array], Array]:
    """Return each level's bands ``[image, color and orientation, row, column]``, and the rest.

    `images` ``[image, gray or rgb, row, column]`` are mirrored to a multiple of ``2 ** levels``.
    """
    rows, columns = (
        np.pad(np.arange(n), (0, -n % 2**levels), "symmetric") for n in images.shape[2:]
    )
    low, bands = _mix_colors(images[:, :, rows][..., columns], OPPONENTS), []
    for _ in range(levels):
        count, colors, height, width = low.shape
        down, across = (convert_like(_make_step(wavelet, n), low) for n in (height, width))
        step = down @ low @ across.T
        step = step.reshape(count, colors, 2, height // 2, 2, width // 2).swapaxes(3, 4)
        step = step.reshape(count, colors, 4, height // 2, width // 2)[:, :, _QUADRANTS]
        low = step[:, :, 0]
        bands.append(step[:, :, 1:].reshape(count, -1, *low.shape[2:]))
    return bands, low


def reconstruct_pyramid(bands: list[np.ndarray], low: np.ndarray, wavelet: str) -> np.ndarray:
    """Return the padded images that `decompose_pyramid` gives `bands` and `low` for."""
    for level in reversed(bands):
        details = level.reshape(*low.shape[:2], 3, *low.shape[2:]).transpose(2, 0, 1, 3, 4)
        low = pywt.idwt2((low, tuple(details)), wavelet, "periodization")
    return _mix_colors(low, OPPONENTS.T)


def append_parents(level: Array, parents: Array | None) -> Array:
    """Return the bands of `level`, then `parents` on its grid, or zeros if it is the coarsest."""
    rows, columns = (np.arange(length) // 2 for length in level.shape[2:])
    upsampled = 0 * level if parents is None else parents[:, :, rows][..., columns]
    return get_namespace(level).concatenate([level, upsampled], 1)
