"""A Gabor target in the surround layouts of Petrov & McKee (2006)."""

from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any

import numpy as np
from scipy import ndimage

from surroundlab.base.errors import InputError, check_choice, check_range
from surroundlab.base.population import GRAY, Field
from surroundlab.stimuli.apertures import LAYOUTS, compute_surround_coverage, rotate_coordinates
from surroundlab.stimuli.gratings import UNITS, check_period, describe_gratings, draw_gratings

ONE_SIDED = ("end", "side")
TARGET_SIGMA = 2**-0.5
"""In periods."""


@dataclass(frozen=True)
class Surround:
    """A grating of the target's period, within a layout or a mask.

    The default radii and contrast are recalled from Petrov & McKee, not checked against the paper.

    Parameters
    ----------
    layout
        One of `LAYOUTS`.
    contrast
        As a fraction.
    orientation, phase
        In degrees, relative to the target.
    inner_radius, outer_radius, unit
        In ``periods`` of the grating, or in ``px``.
    opposite
        Put ``end`` or ``side`` on the other side of the target.
    mask
        A custom coverage from 0 to 1 that replaces the layout. It is drawn for a vertical target,
        spans the square around the outer radius, and rotates with the target.
    degrees_per_period
        The period on a real display. Sweeps of radii in periods are then given in degrees.
    """

    layout: str = "annulus"
    contrast: float = 0.1
    orientation: float = 0.0
    phase: float = 0.0
    inner_radius: float = 2.0
    outer_radius: float = 8.0
    unit: str = "periods"
    opposite: bool = False
    mask: np.ndarray | None = dataclass_field(default=None, repr=False, compare=False)
    degrees_per_period: float | None = None

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        check_choice("unit", self.unit, ("periods", "px"))
        check_range("surround contrast", self.contrast, 0, 1)
        check_range("inner radius", self.inner_radius, 0)
        if not self.inner_radius < self.outer_radius < np.inf:
            raise InputError(
                f"the outer radius must be finite and exceed the inner one, {self.inner_radius:g}; "
                f"got {self.outer_radius:g}"
            )
        mask = self.mask
        if mask is not None and not (mask.ndim == 2 and len(set(mask.shape)) == 1):
            raise InputError(f"a mask must be a square gray image, not {list(mask.shape)}")
        if mask is not None and not (mask.min() >= 0 and 0 < mask.max() <= 1):
            raise InputError(
                "a mask must have values from 0 to 1, not all 0; draw the surround in white, on "
                "a black or transparent background"
            )
        if mask is not None and mask.max() <= 1 / 255:
            raise InputError(
                f"a mask's largest value is {mask.max():.2g} of white, so it would show no "
                "surround; save it with the surround in white, which is 255 in 8 bits and not 1"
            )

    def get_radii(self, period: float) -> tuple[float, float]:
        """Return the inner and outer radius in pixels."""
        scale = period if self.unit == "periods" else 1
        return self.inner_radius * scale, self.outer_radius * scale


def layout_geometry(
    *,
    contrast: float = 0.1,
    inner_radius: float | None = None,
    outer_radius: float | None = None,
    period: float | None = None,
    unit: str = "periods",
) -> tuple[Surround, float | None]:
    """Return a surround and a period for `simulate_layouts`, from lengths in any unit.

    Parameters
    ----------
    contrast
        Of the surround, as a fraction.
    inner_radius, outer_radius
        Of the surround, in `unit`; by default 2 and 8 periods.
    period
        In pixels; by default each unit's own. With ``deg`` it is in degrees, and scales the model
        to the display: each unit's own period stands for it.
    unit
        ``periods``, ``px`` or ``deg``.

    Returns
    -------
    surround : Surround
        With its radii in periods or pixels.
    period : float or None
        In pixels, if it is not each unit's own.
    """
    check_choice("the unit of lengths", unit, UNITS)
    arguments = {"inner_radius": inner_radius, "outer_radius": outer_radius}
    radii: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    if unit != "periods" and len(radii) == 1:
        raise InputError(f'with unit="{unit}", give both `inner_radius` and `outer_radius`')
    if unit != "deg":
        if period is not None:
            check_period(period)
        return Surround(contrast=contrast, unit=unit if radii else "periods", **radii), period
    if period is None:
        raise InputError(
            'unit="deg" needs `period`, the grating period in degrees, which scales the model to '
            "the display"
        )
    check_range("`period`", period, 1e-6)
    in_periods = {name: radius / period for name, radius in radii.items()}
    return Surround(contrast=contrast, degrees_per_period=period, **in_periods), None


@dataclass(frozen=True)
class Display:
    """A renderer of a target and its surrounds, rotated and scaled to one grating.

    Parameters
    ----------
    field
        The patch of image to draw. The images are NumPy arrays, whatever its device.
    period, orientation
        Of the target, in pixels and degrees.
    softness
        The width of a ramp at a surround's edges, in periods.
    """

    field: Field
    period: float
    orientation: float
    softness: float = 0.0

    def __post_init__(self) -> None:
        check_period(self.period)
        check_range("the edge softness", self.softness, 0, 4)

    def _draw_grating(self, mask: np.ndarray | None = None, **properties: float) -> np.ndarray:
        gratings = describe_gratings(period=self.period, orientation=self.orientation, **properties)
        field = replace(self.field, device=None)
        return draw_gratings(field, gratings, 1, edges="smooth", mask=mask)[0, 0]

    def target(self) -> np.ndarray:
        """Return the cosine-phase Gabor at full contrast, from -1 to 1."""
        return self._draw_grating(sigma=TARGET_SIGMA * self.period) / GRAY - 1

    def compute_coverage(self, surround: Surround) -> np.ndarray:
        """Return the fraction of each pixel that `surround` covers.

        Edges are antialiased, so that the four partial layouts have the same area on any grid.
        """
        up, right = self.field.coordinates()
        inner, outer = surround.get_radii(self.period)
        if surround.mask is not None:
            size = len(surround.mask)
            axes = rotate_coordinates(up, right, np.float64(self.orientation))
            positions = (1 - np.stack(axes) / outer) * size / 2 - 0.5
            return ndimage.map_coordinates(surround.mask, positions, float, 1, "grid-constant")
        axis = np.float64(self.orientation + 180 if surround.opposite else self.orientation)
        layout = surround.layout
        return compute_surround_coverage(up, right, layout, 2 * inner, 2 * outer, axis, smooth=True)

    def draw_background(self, surround: Surround | None) -> np.ndarray:
        """Return the luminance ``[row, column]`` of `surround` alone, or uniform gray for None."""
        if surround is None:
            return np.full(self.field.shape, GRAY)
        coverage = self.compute_coverage(surround)
        if self.softness:
            # A blurred edge rises from 2% to 98% over four sigmas.
            coverage = ndimage.gaussian_filter(coverage, self.softness * self.period / 4)
        return self._draw_grating(
            coverage,
            outer=2 * surround.get_radii(self.period)[1],
            surround_contrast=surround.contrast,
            surround_orientation=self.orientation + surround.orientation,
            surround_phase=surround.phase,
        )

    def is_visible(self, surround: Surround) -> bool:
        """Return whether any part of `surround` lies within the receptive field."""
        radius = self.field.visible_diameter / 2
        if surround.mask is None:
            return surround.get_radii(self.period)[0] < radius
        return bool(
            self.compute_coverage(surround)[np.hypot(*self.field.coordinates()) < radius].any()
        )

    def compute_fraction_outside(self, surround: Surround) -> float:
        """Return the fraction of the surround's area that lies outside the field."""
        inner, outer = surround.get_radii(self.period)
        area = np.pi * (outer**2 - inner**2) / (1 if surround.layout == "annulus" else 2)
        if surround.mask is not None:
            area = 4 * outer**2 * surround.mask.mean()
        return max(1 - float(self.compute_coverage(surround).sum() / area), 0.0)

    def images(self, contrasts: np.ndarray | float, surround: Surround | None = None) -> np.ndarray:
        """Return the target's luminance ``[contrast, row, column]``, alone or in `surround`."""
        return (
            self.draw_background(surround)
            + GRAY * np.reshape(contrasts, (-1, 1, 1)) * self.target()
        )
