"""The population protocol: any model that maps images to responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from dataclasses import field as attribute
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from surroundlab.base.arrays import Array, get_namespace, is_tensor
from surroundlab.base.errors import InputError, check_count

GRAY = 0.5

type Units = Sequence[int] | np.ndarray | None
"""Indices into a population's units. None stands for all of them."""


class MeasuredFields(NamedTuple):
    """Where each unit of a network lies in its input, and how large its field is, in pixels.

    Attributes
    ----------
    centers
        Each unit's row and column. The population moves a stimulus there from the field's center.
    diameters
        Each unit's effective size, or NaN if nothing changed its response.
    reach
        The diameter of the smallest stimulus that covers every unit's field.
    """

    centers: tuple[tuple[float, float], ...]
    diameters: tuple[float, ...]
    reach: float


@dataclass(frozen=True)
class Field:
    """The patch of image that a population can see. Experiments draw nothing outside it.

    Parameters
    ----------
    shape
        Rows and columns of the images that `Population.respond` takes.
    center
        Row and column of the units' common center: 19.5 in a 40 px field.
    diameter
        Size of the receptive field in pixels. It exceeds `shape` where a network's field runs
        past the edge of its input.
    color
        Whether images have a last axis of red, green and blue.
    device
        The torch device to draw stimuli on, or None for NumPy.
    period
        The grating period in pixels that the units are built around, or None if they are
        broadband. Experiments choose their default stimuli by it.
    measured
        Each unit's own center and size, if they were measured. `diameter` is then their median.
    takes_linear
        Whether the units take linear luminance, so that image files are decoded for them.
        Otherwise they take a file's stored values, as a network does.

    Examples
    --------
    >>> Field.square(40, color=True)
    Field(shape=(40, 40), center=(19.5, 19.5), diameter=40, color=True, device=None, period=None)
    """

    shape: tuple[int, int]
    center: tuple[float, float]
    diameter: float
    color: bool = False
    device: str | None = None
    period: float | None = None
    measured: MeasuredFields | None = attribute(default=None, repr=False)
    takes_linear: bool = attribute(default=False, repr=False)

    @classmethod
    def square(
        cls,
        size: int,
        *,
        color: bool = False,
        device: str | None = None,
        period: float | None = None,
        takes_linear: bool = False,
    ) -> Field:
        """Return a field of `size` by `size` pixels with the units at its center.

        >>> Field.square(40).center
        (19.5, 19.5)
        """
        check_count("size", size, 1)
        middle = (size - 1) / 2
        return cls((size, size), (middle, middle), size, color, device, period, None, takes_linear)

    @property
    def visible_diameter(self) -> float:
        """`diameter`, or as much of it as the images hold."""
        return min(self.diameter, *self.shape)

    @property
    def on_cpu(self) -> bool:
        """Whether stimuli are NumPy arrays, or tensors on the CPU."""
        return self.device in (None, "cpu")

    def get_diameters(self, units: np.ndarray) -> np.ndarray:
        """Return the field diameter of each of `units`: as measured, or else the common one."""
        if self.measured is None:
            return np.full(len(units), float(self.diameter))
        return np.array(self.measured.diameters)[units]

    def group_by_position(self, units: np.ndarray) -> list[np.ndarray]:
        """Return indices into `units`, grouped by center, since a group can share a stimulus."""
        if self.measured is None:
            return [np.arange(len(units))]
        groups: dict[tuple[float, float], list[int]] = {}
        for index, unit in enumerate(units):
            groups.setdefault(self.measured.centers[unit], []).append(index)
        return list(map(np.array, groups.values()))

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's offset up (a column) and right (a row) from the center."""
        up = self.center[0] - np.arange(self.shape[0], dtype=float)
        right = np.arange(self.shape[1], dtype=float) - self.center[1]
        return up[:, None], right[None, :]

    def expand_channels(self, luminance: Array) -> Array:
        """Add a color axis to gray images ``[image, row, column]`` if this field takes one."""
        if not self.color:
            return luminance
        return get_namespace(luminance).broadcast_to(luminance[..., None], (*luminance.shape, 3))


@runtime_checkable
class Population(Protocol):
    """Units that share a field: a fitted model, a network's layer, or a function of your own."""

    @property
    def name(self) -> str:
        """What tables and figures call it."""

    @property
    def field(self) -> Field:
        """What the units can see."""

    @property
    def labels(self) -> Sequence[str]:
        """One name for each unit."""

    @property
    def fingerprint(self) -> str | None:
        """A digest of all that decides its responses.

        With one, responses are checkpointed, and `respond` may be called from several threads.
        """

    def respond(self, images: Array, units: Units = None) -> Array:
        """Return responses ``[image, unit]`` to images ``[image, row, column(, rgb)]``.

        Pixels lie in 0..1 around a gray of 0.5. Tensors give tensors, which keep their gradient
        if the population is differentiable.
        """


class EnergyFilters(Protocol):
    """The first stage of a population that starts by squaring the outputs of linear filters."""

    def energies(self, images: Array) -> Array:
        """Return ``[image, feature]``: sums of squared linear functions of ``images - 0.5``."""


class Stages(NamedTuple):
    """A population split into filters and a pointwise stage, as its attribute ``stages``.

    Energies follow a grating's phase and contrast in closed form. So experiments filter each
    display at three phases and one contrast, and only once for all models with these `filters`.

    Parameters
    ----------
    filters
        Has a method ``energies``; see `EnergyFilters`.
    respond
        From those energies, and an array of unit indices, to responses ``[image, unit]``.
    ignores_half_turns
        Whether rotating an image by 180 degrees leaves its responses unchanged.
    """

    filters: EnergyFilters
    respond: Callable[[Array, np.ndarray], Array]
    ignores_half_turns: bool = False


@runtime_checkable
class Staged(Protocol):
    """The capability of a population that starts from filter energies."""

    @property
    def stages(self) -> Stages | None:
        """Its two stages, or None if this instance cannot be split."""


@runtime_checkable
class PolarityInvariant(Protocol):
    """The capability of a population of complex cells."""

    @property
    def ignores_polarity(self) -> bool:
        """Whether an image and its negative get the same responses."""


@runtime_checkable
class Grouped(Protocol):
    """The capability of a population whose units are computed by separate models."""

    @property
    def unit_groups(self) -> np.ndarray | None:
        """Each unit's model index. Only units of one model gain from sharing a presentation."""


class Capabilities(NamedTuple):
    """The optional members of a population, with the defaults of one that declares none."""

    stages: Stages | None
    ignores_polarity: bool
    unit_groups: np.ndarray | None


def get_capabilities(population: Population) -> Capabilities:
    """Return what `population` declares through `Staged`, `PolarityInvariant` and `Grouped`."""
    return Capabilities(
        population.stages if isinstance(population, Staged) else None,
        isinstance(population, PolarityInvariant) and population.ignores_polarity,
        population.unit_groups if isinstance(population, Grouped) else None,
    )


def describe_population(population: Population) -> str:
    """Describe a population in one line, which serves as its ``repr``."""
    count, size = len(population.labels), population.field.diameter
    noun = "unit" if count == 1 else "units"
    return f"<{population.name}: {count} {noun}, {size:g} px field>"


def get_unit_indices(population: Population, units: Units) -> np.ndarray:
    """Return `units` as a validated array of indices."""
    count = len(population.labels)
    if units is None:
        return np.arange(count)
    indices = np.atleast_1d(units)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise InputError(f"units must be a list of whole numbers, not {units!r}")
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise InputError(f"{population.name} has units 0 to {count - 1}, not {outside[0]}")
    return indices


def as_float_images(images: Array) -> Array:
    """Return `images` as floats. Integers raise `InputError`, since their scale is unknown."""
    if is_tensor(images):
        holds_floats = images.is_floating_point()
    else:
        images = np.asarray(images)
        holds_floats = images.dtype.kind == "f"
    if not holds_floats:
        raise InputError(
            f"images must be floats in 0..1, not {images.dtype}: divide 8-bit pixels by 255"
        )
    return images


def check_images(field: Field, images: Array) -> Array:
    """Return `images` as floats, or raise `InputError` unless they have the field's shape."""
    images = as_float_images(images)
    expected = (*field.shape, 3) if field.color else field.shape
    if tuple(images.shape[1:]) != expected:
        raise InputError(
            f"images must have the shape [image, {', '.join(map(str, expected))}], "
            f"not {list(images.shape)}"
        )
    return images
