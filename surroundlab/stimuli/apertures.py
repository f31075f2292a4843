"""Apertures: the pixel coverage of discs, rings and surround layouts.

Pixel coordinates are `up` (a column vector) and `right` (a row vector), from the field's center.
Hard edges give a coverage of 0 or 1, as in Pan et al. Smooth edges give the covered fraction.
"""

import numpy as np

from surroundlab.base.arrays import Array, get_namespace
from surroundlab.base.errors import InputError
from surroundlab.base.population import Field

LAYOUTS = ("annulus", "end", "side", "collinear", "flanking")
DISCS = "discs"
"""The layout of two opposed discs that fill the annulus' width."""
_EDGE_TOLERANCE = 1e-9
_HALF_DIAGONAL = 0.70711
_MAX_PATTERN_NORM = 1.5


def rotate_coordinates(up: Array, right: Array, orientation: Array) -> tuple[Array, Array]:
    """Return the coordinates along and across stripes of `orientation` degrees."""
    xp = get_namespace(orientation)
    angle = orientation * (np.pi / 180)
    cos, sin = xp.cos(angle), xp.sin(angle)
    return right * cos + up * sin, up * cos - right * sin


def make_disc_mask(up: Array, right: Array, diameter: Array) -> Array:
    """Return whether each pixel's radius is <= `diameter` / 2. A diameter of 0 is empty."""
    return (4 * (up**2 + right**2) <= diameter**2 * (1 + _EDGE_TOLERANCE)) & (diameter > 0)


def compute_disc_coverage(up: Array, right: Array, diameter: Array, smooth: bool) -> Array:
    """Return a disc's coverage of each pixel. With `smooth`, it sums exactly to the disc's area."""
    xp = get_namespace(up)
    if not smooth:
        return xp.asarray(make_disc_mask(up, right, diameter), dtype=up.dtype)
    radius = diameter / 2 + 1e-12
    rows = xp.concatenate([up + 0.5, up[..., -1:, :] - 0.5], -2)
    columns = xp.concatenate([right - 0.5, right[..., -1:] + 0.5], -1)
    area = _integrate_disc(rows, columns, radius)
    fraction = area[..., :-1, 1:] - area[..., :-1, :-1] - area[..., 1:, 1:] + area[..., 1:, :-1]
    # Away from the edge, that difference would leave rounding errors in uniform regions.
    depth = radius - xp.sqrt(up**2 + right**2)
    edge_coverage = xp.clip(fraction, 0, 1) * (depth > -_HALF_DIAGONAL)
    return xp.where(depth > _HALF_DIAGONAL, 1.0, edge_coverage)


def _integrate_disc(up: Array, right: Array, radius: Array) -> Array:
    """Return the signed area of the disc inside the rectangle from its center to each point."""
    xp = get_namespace(up)

    def integrate_arc(length: Array) -> Array:
        ratio = xp.clip(abs(length) / radius, 0, 1)
        return radius**2 / 2 * (ratio * xp.sqrt(1 - ratio**2) + xp.arcsin(ratio))

    clipped_area = integrate_arc(up) + integrate_arc(right) - np.pi / 4 * radius**2
    is_inside = up**2 + right**2 <= radius**2
    return xp.where(is_inside, up * right, xp.sign(up) * xp.sign(right) * clipped_area)


def compute_surround_coverage(
    up: Array, right: Array, layout: str, inner: Array, outer: Array, axis: Array, smooth: bool
) -> Array:
    """Return a surround's coverage of each pixel, between the diameters `inner` and `outer`.

    `axis` is the direction in degrees of the center's stripes, which ``end`` lies along and
    ``side`` across. For ``discs`` it is the direction of the line through both discs.
    """
    xp = get_namespace(up)
    if layout == DISCS:
        distance, width = (outer + inner) / 4, (outer - inner) / 2
        rise, run = distance * xp.sin(axis * (np.pi / 180)), distance * xp.cos(axis * (np.pi / 180))
        first_disc = compute_disc_coverage(up - rise, right - run, width, smooth)
        return xp.clip(
            first_disc + compute_disc_coverage(up + rise, right + run, width, smooth), 0, 1
        )
    outer_disc = compute_disc_coverage(up, right, outer, smooth)
    ring = xp.clip(outer_disc - compute_disc_coverage(up, right, inner, smooth), 0, 1)
    if layout == "annulus":
        return ring
    along, across = rotate_coordinates(up, right, axis)
    wedge = (abs(along) - abs(across)) / np.sqrt(2)
    depth = {"end": along, "side": across, "collinear": wedge, "flanking": -wedge}[layout]
    return ring * (xp.clip(depth + 0.5, 0, 1) if smooth else depth >= 0)


def make_region_masks(
    field: Field, diameter: float, hole: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks ``[row, column, 1]`` of the center, and of pixels outside it and `hole`."""
    up, right = field.coordinates()
    center = make_disc_mask(up, right, diameter)[..., None]
    excluded = make_disc_mask(up, right, max(diameter, hole))[..., None]
    return center, ~excluded


def check_surround(field: Field, diameter: float) -> None:
    """Raise `InputError` if `diameter` leaves the center or the surround without pixels."""
    center, surround = make_region_masks(field, diameter)
    if not (center.any() and surround.any()):
        rows, columns = field.shape
        raise InputError(
            f"a diameter of {diameter:g} px does not divide a field of {rows} x {columns} px into "
            "a center and a surround"
        )


def to_bounded_pixels(patterns: Array, mask: Array) -> Array:
    """Map patterns ``[image, row, column, channel]`` to pixels in 0..1, with bounded contrast.

    A ReLU network's response grows with contrast, so an unbounded image saturates at a rate that
    depends on the layer. The 4-norm within `mask` is therefore limited to 1.5 before the logistic
    function, which leaves at most 1.2% of the values outside 0.01..0.99.
    """
    xp, axes = get_namespace(patterns), (-3, -2, -1)
    value_count = xp.clip(mask.sum(axes) * patterns.shape[-1], 1, None)
    squares = patterns * patterns
    moment = (squares * squares * mask).sum(axes) / (value_count * _MAX_PATTERN_NORM**4)
    scale = xp.clip(moment, 1, None) ** -0.25
    return 0.5 + 0.5 * xp.tanh(patterns * (0.5 * scale)[:, None, None, None])
