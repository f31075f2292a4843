"""Luminance encodings, and detection of frames and flat regions in images.

Filter responses are exactly 0 in flat regions, where the likelihood of a variance is unbounded. A
few such pixels would dominate a fit.
"""

import numpy as np
from scipy import ndimage

from surroundlab.base.arrays import Array, get_namespace
from surroundlab.base.errors import InputError
from surroundlab.base.jit import compile_kernel
from surroundlab.data.image_encodings import decode_srgb
from surroundlab.data.images import luminance

ENCODINGS = ("linear", "log", "srgb")
_LOG_OFFSET = 0.01
FLAT_SIDE = 16
"""In pixels. In a smaller flat square, filters of period 8 still see what lies around it."""
RINGING = 16
"""In pixels. A JPEG's ringing stays within one block, which is 16 px wide in a color file."""
_MIN_STEP_TO_RINGING = 4
_FLAT_TOLERANCE = 4e-7  # The relative rounding error of a sum of four float32 values.


def apply_encoding(values: Array, encoding: str, mean: Array) -> Array:
    """Apply a luminance encoding to each value.

    ``linear`` keeps the values. ``srgb`` undoes the sRGB display curve. ``log`` is
    ``log(values / mean + 0.01)``: the offset keeps black finite, and dividing by the image's
    `mean` keeps the result independent of exposure.
    """
    xp = get_namespace(values)
    if encoding == "log":
        return xp.log(xp.clip(values, 0, None) / mean + _LOG_OFFSET)
    return decode_srgb(values) if encoding == "srgb" else values


def compute_encoded_luminance(
    pixels: np.ndarray, encoding: str, name: str, usable: np.ndarray | bool = True
) -> np.ndarray:
    """Return the encoded luminance of a gray or RGB image. `name` identifies it in errors.

    The mean that ``log`` divides by is that of the `usable` pixels.
    """
    if encoding != "linear" and pixels.min() < 0:
        raise InputError(f"{name}: has negative values, which {encoding} luminance cannot take")
    if encoding == "srgb":
        if pixels.max() > 1:
            raise InputError(f"{name}: has values above 1, and srgb luminance takes 0..1")
        # The curve belongs to each channel, so it is undone before they are summed.
        return luminance(apply_encoding(pixels, encoding, None))
    gray = luminance(pixels)
    if encoding == "linear":
        return gray
    return apply_encoding(gray, encoding, gray.mean(where=usable) or 1.0)


def find_frame_interior(image: np.ndarray) -> tuple[slice, slice]:
    """Return the row and column slices of `image` inside any frame of constant lines or bars.

    An image that consists only of straight stripes has no frame.
    """
    top, left, (bottom, right) = 0, 0, image.shape
    while top < bottom and left < right:
        inner = image[top:bottom, left:right]
        if _is_constant(inner[0]):
            top += 1
        elif _is_constant(inner[-1]):
            bottom -= 1
        elif _is_constant(inner[:, 0]):
            left += 1
        elif _is_constant(inner[:, -1]):
            right -= 1
        else:
            top += _count_ringing_rows(inner)
            bottom -= _count_ringing_rows(inner[::-1])
            left += _count_ringing_rows(inner.T)
            right -= _count_ringing_rows(inner.T[::-1])
            return slice(top, bottom), slice(left, right)
    return np.s_[:, :]


def _is_constant(line: np.ndarray) -> bool:
    return bool((line == line[0]).all())


def _count_ringing_rows(image: np.ndarray) -> int:
    """Count the leading rows that belong to a bar: nearly constant, and ending in a step edge."""
    if min(image.shape) <= 2 * (RINGING + 1):
        return 0
    rows = image[: RINGING + 2]
    squares = ((rows[:-1] - rows[0].mean()) ** 2).mean(1)
    cumulative_rms = np.sqrt(squares.cumsum() / np.arange(1, len(rows)))
    step_sizes = np.abs(np.diff(rows, axis=0)).mean(1)
    ends = np.flatnonzero(step_sizes > _MIN_STEP_TO_RINGING * cumulative_rms)
    return int(ends[-1]) + 1 if len(ends) else 0


def find_flat_pixels(image: np.ndarray, side: int = FLAT_SIDE) -> np.ndarray:
    """Return whether each pixel is in a flat square of `side` pixels, or within `RINGING` of one.

    A square is flat if it is a function of the row plus a function of the column. That includes
    clipped highlights and shadows, and a drawing's fills, gradients and straight lines. The margin
    covers the region's edge.
    """
    centers = np.zeros(image.shape, bool)
    if not _mark_flat_squares(np.ascontiguousarray(image), side, centers):
        return centers
    return ndimage.maximum_filter(centers, side + 2 * RINGING)


@compile_kernel
def _mark_flat_squares(image: np.ndarray, side: int, centers: np.ndarray) -> bool:
    """Set `centers` for each square whose 2 x 2 cells are all flat, and return whether any is."""
    cell_count, half_side = side - 1, side // 2
    heights = np.zeros(image.shape[1] - 1, np.int32)  # Each column's run of flat cells.
    has_flat_square = False
    for y in range(1, len(image)):
        above, row = image[y - 1], image[y]
        tall_count = 0
        for x in range(len(heights)):
            mixed_diff = (row[x + 1] - row[x]) - (above[x + 1] - above[x])
            heights[x] = heights[x] + 1 if abs(mixed_diff) <= _FLAT_TOLERANCE * abs(row[x]) else 0
            tall_count += heights[x] >= cell_count
        if tall_count < cell_count:
            continue
        width = 0
        for x in range(len(heights)):
            width = width + 1 if heights[x] >= cell_count else 0
            if width >= cell_count:
                centers[y - half_side, x + 1 - half_side] = has_flat_square = True
    return has_flat_square
