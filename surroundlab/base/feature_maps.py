"""The capability of a population to give whole-image feature maps, and Gaussian pooling of maps."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from surroundlab.base.arrays import Array, convert_like, get_namespace, is_tensor
from surroundlab.base.errors import InputError
from surroundlab.base.parameters import PopulationView
from surroundlab.base.population import GRAY, Population, as_float_images

CONTROLS = NO_FAR_POOL, NO_NORMALIZATION = "no far pool", "no normalization"
_MAX_SLIDING_RADIUS, _MIN_SLIDING_STRIDE = 5, 2


class FeatureMaps(NamedTuple):
    """What a model's ``compute_feature_maps(images)`` returns, for images of any size.

    Parameters
    ----------
    values
        ``[image, channel, row, column]``, an array or a tensor.
    stride, origin
        The distance between positions, and the row and column of the first, in pixels.
    controls
        The same maps with ``"no far pool"`` or with ``"no normalization"``, under those keys.
    """

    values: Array
    stride: float
    origin: tuple[float, float]
    controls: Mapping[str, Array] = {}


@runtime_checkable
class FeatureMapped(Protocol):
    """The capability of a population whose filters can be applied at every position."""

    def compute_feature_maps(self, images: Array) -> FeatureMaps:
        """Return the maps of `images`, which are as for ``respond`` but have any size."""


def compute_feature_maps(population: Population, images: Array) -> FeatureMaps:
    """Return the feature maps of any population.

    Parameters
    ----------
    population
        If it has no method ``compute_feature_maps``, its units are the channels, and its field is
        moved over a grid of at most 11 x 11 positions.
    images
        ``[image, row, column]`` in 0..1, with a last axis of red, green and blue for a color field.

    Returns
    -------
    FeatureMaps
        Tensors give tensors, with their gradient.
    """
    images = images if is_tensor(images) else np.asarray(as_float_images(images), np.float32)
    while isinstance(population, PopulationView):
        population = population.original
    if not isinstance(population, FeatureMapped):
        return _slide_field(population, images)
    maps = FeatureMaps(*population.compute_feature_maps(images))
    shape = tuple(maps.values.shape)
    if len(shape) != 4 or shape[0] != len(images) or not set(maps.controls) <= set(CONTROLS):
        layout = f"[image, channel, row, column], with controls among {CONTROLS}"
        raise InputError(f"the maps of {population.name} must be {layout}; got the shape {shape}")
    return maps


def _slide_field(population: Any, images: Array) -> FeatureMaps:
    field, shape = population.field, np.array(images.shape[1:3])
    stride = max(-(-int(shape.max()) // (2 * _MAX_SLIDING_RADIUS + 1)), _MIN_SLIDING_STRIDE)
    radii = (shape - 1) // 2 // stride
    first = np.floor((shape - 1) / 2 - field.center + 0.5).astype(int) - radii * stride
    responses = [
        population.respond(crop_with_gray(images, first + stride * np.array(index), field.shape))
        for index in np.ndindex(*(2 * radii + 1))
    ]
    values = get_namespace(responses[0]).stack(responses, -1)
    row, column = first + field.center
    return FeatureMaps(values.reshape(len(images), -1, *(2 * radii + 1)), stride, (row, column))


def crop_with_gray(images: Array, corner: Any, shape: Any) -> Array:
    """Return the `shape` pixels from `corner` of each image, with gray outside the image."""
    xp, size = get_namespace(images), (len(images), *map(int, shape), *images.shape[3:])
    cropped = xp.full(size, GRAY, dtype=images.dtype, device=images.device)
    start = np.maximum(corner, 0)
    stop = np.maximum(np.minimum(np.add(corner, shape), images.shape[1:3]), start)
    (top, left), (bottom, right) = start - corner, stop - corner
    cropped[:, top:bottom, left:right] = images[:, start[0] : stop[0], start[1] : stop[1]]
    return cropped


def make_gaussian_weights(length: int, centers: Any, sigma: Any) -> np.ndarray:
    """Return ``[center, position]``: Gaussians that each sum to 1 over `length` positions."""
    exponent = ((np.arange(length) - np.c_[centers]) / np.c_[sigma]) ** 2 / 2
    weights = np.exp(exponent.min(1, keepdims=True) - exponent)
    weights[weights < 1e-4] = 0
    return weights / weights.sum(1, keepdims=True)


def resample_maps(maps: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """Return ``rows @ maps @ columns.T`` for `maps` on ``[..., row, column]``."""
    # Products of tiny weights would be subnormal numbers, which are slow.
    left, right = (convert_like(w * (abs(w) > 1e-8), maps) for w in (rows, columns.T.copy()))
    return left @ (maps @ right)
