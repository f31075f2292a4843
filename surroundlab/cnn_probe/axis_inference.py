"""Inference of the role of each output axis, from where the output changes with the input.

Horizontal and vertical bands of a noise image are replaced in turn. Along a row axis, the change
follows only the horizontal bands. Along tokens it follows both kinds, and along channels neither.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from surroundlab.base.errors import InputError
from surroundlab.cnn_probe.layers import AXES_HINT, CHANNELS_FIRST, Axes, Layer, Network, Tokens

_BAND_COUNT, _MAX_EXTRA_TOKENS = 6, 32
_TARGET_PIXEL_COUNT, _MAX_SAMPLES = 40_000, 4
_MIN_R2, _MIN_R2_MARGIN = 0.6, 0.05
"""The centroids' R^2 that a grid needs in each direction, and its margin over any other grid."""
_MIN_CENTROID_STD = 0.01
"""Centroids with a lower standard deviation, as a fraction of the image, count as constant."""

type SpatialAxes = dict[int, str | Tokens]
"""The roles of the spatial axes, by axis index."""


def find_batch_axis(network: Network, layer: Layer, name: str, shape: tuple[int, ...]) -> int:
    """Return the batch axis of an output that has `shape` for 2 images."""
    shape_for_3 = network.compute_output(layer, network.generate_noise(3)).shape
    axes = _find_resized_axes(shape, shape_for_3)
    if len(axes) != 1 or (shape[axes[0]], shape_for_3[axes[0]]) != (2, 3):
        raise InputError(
            f"{name} has the shape {list(shape)} for 2 images and {list(shape_for_3)} for 3, so it "
            "has no batch axis. One axis may combine images with windows or time steps; probe the "
            "parent module"
        )
    return axes[0]


def infer_axes(network: Network, layer: Layer, name: str, shape: tuple[int, ...]) -> Axes:
    """Return the axes of an output that has `shape` for 2 images; raise if they are ambiguous."""
    batch_axis = find_batch_axis(network, layer, name, shape)
    if isinstance(network.module.get_submodule(layer.module), nn.Conv2d) and batch_axis == 0:
        return CHANNELS_FIRST  # True of any convolution, even one whose output is constant.
    candidates = [axis for axis, length in enumerate(shape) if axis != batch_axis and length > 1]
    spatial_axes: SpatialAxes = {}
    description = f"{name} has the shape {list(shape)} for 2 images"
    if len(candidates) > 1:
        spatial_axes = _infer_from_bands(network, layer, batch_axis, candidates)
        spatial_axes = spatial_axes or _infer_from_resizing(network, layer, shape)
        if not spatial_axes:
            raise InputError(f"{description}, and its axes form no spatial grid. {AXES_HINT}")
    roles = {**spatial_axes, batch_axis: "batch"}
    axes = tuple(roles.get(axis, "channel") for axis in range(len(shape)))
    if len(set(candidates) - set(spatial_axes)) > 1:
        raise InputError(
            f"{description}, in which several axes could be channels, heads or steps. {AXES_HINT}. "
            f'To take them all as units, use `axes="{",".join(map(str, axes))}"`'
        )
    return axes


def _find_resized_axes(shape: Sequence[int], new_shape: Sequence[int]) -> list[int]:
    if len(shape) != len(new_shape):
        return []
    return [axis for axis, length in enumerate(shape) if new_shape[axis] != length]


def _infer_from_resizing(network: Network, layer: Layer, shape: tuple[int, ...]) -> SpatialAxes:
    """Return the axes that grow with the input's height and width, if it accepts other sizes.

    This resolves deep layers, whose positions all have nearly the same receptive field.
    """
    images = network.generate_noise(2)
    try:
        outputs = (network.compute_output(layer, torch.cat([images] * 2, axis)) for axis in (2, 3))
        row_axes, column_axes = (_find_resized_axes(shape, output.shape) for output in outputs)
    except Exception:  # A network can raise any exception for an unsupported size.
        return {}
    if len(row_axes) == len(column_axes) == 1 and row_axes != column_axes:
        return {row_axes[0]: "row", column_axes[0]: "column"}
    return {}


def _infer_from_bands(
    network: Network, layer: Layer, batch_axis: int, axes: list[int]
) -> SpatialAxes:
    """Return the row and column axes among `axes`, or the one token axis, or nothing."""
    centroids = _measure_centroids(network, layer, batch_axis, axes)
    row_axes = [axis for axis in axes if _is_spatial_axis(centroids, axis, direction=0)]
    column_axes = [axis for axis in axes if _is_spatial_axis(centroids, axis, direction=1)]
    if row_axes and column_axes:
        return {row_axes[0]: "row", column_axes[0]: "column"}
    grids: SpatialAxes = {axis: grid for axis in axes if (grid := _fit_token_grid(centroids[axis]))}
    return grids if len(grids) == 1 and not (row_axes or column_axes) else {}


def _measure_centroids(
    network: Network, layer: Layer, batch_axis: int, axes: list[int]
) -> dict[int, np.ndarray]:
    """Return, for each of `axes`, the input centroids ``[vertical or horizontal, index]``.

    A centroid is the mean band position, in -0.5..0.5, weighted by the squared output change.
    """
    rows, columns = (torch.arange(side).tensor_split(_BAND_COUNT) for side in network.input_size)
    # A small image has few pixels per band, so it needs more noise samples.
    sample_count = min(math.ceil(_TARGET_PIXEL_COUNT / math.prod(network.input_size)), _MAX_SAMPLES)
    energy = torch.zeros(())
    for background, replacement in network.generate_noise(2 * sample_count, seed=2).split(2):
        images = background.repeat(1 + 2 * _BAND_COUNT, 1, 1, 1)
        for band in range(_BAND_COUNT):
            images[1 + band][:, rows[band]] = replacement[:, rows[band]]
            images[1 + _BAND_COUNT + band][:, :, columns[band]] = replacement[:, :, columns[band]]
        output = network.compute_output(layer, images)
        baseline, perturbed = output.split([1, 2 * _BAND_COUNT], batch_axis)
        energy = energy + (perturbed - baseline).square()
    band_centers = (np.arange(_BAND_COUNT) + 0.5) / _BAND_COUNT - 0.5
    centroids = {}
    for axis in axes:
        band_energy = torch.einsum(energy, list(range(energy.ndim)), [batch_axis, axis])
        weights = band_energy.double().numpy().reshape(2, _BAND_COUNT, -1)
        centroids[axis] = band_centers @ weights / np.maximum(weights.sum(1), np.finfo(float).tiny)
    return centroids


def _compute_r2(centroids: np.ndarray, positions: np.ndarray) -> float:
    """Return ``max(r, 0)^2`` for the correlation r of `centroids` with `positions`."""
    centroids, positions = centroids - centroids.mean(), positions - positions.mean()
    variance = centroids @ centroids / len(centroids)
    if variance < _MIN_CENTROID_STD**2:
        return 0
    return max(centroids @ positions, 0) ** 2 / (positions @ positions * len(centroids) * variance)


def _is_spatial_axis(centroids: dict[int, np.ndarray], axis: int, direction: int) -> bool:
    """Return whether centroids rise along `axis` in `direction`, with twice any other spread."""
    along, across = centroids[axis][direction], centroids[axis][1 - direction]
    other_stds = [centroids[other][direction].std() for other in centroids if other != axis]
    is_dominant = along.std() > 2 * max([across.std(), *other_stds])
    return is_dominant and _compute_r2(along, np.arange(len(along))) > _MIN_R2


def _fit_token_grid(centroids: np.ndarray) -> Tokens | None:
    """Return the unique grid that fits `centroids`. Extra tokens may precede and follow it."""
    token_count, scores = centroids.shape[1], {}
    for size in range(max(token_count - _MAX_EXTRA_TOKENS, token_count // 2), token_count + 1):
        for rows in (rows for rows in range(2, size // 2 + 1) if size % rows == 0):
            grid = np.indices((rows, size // rows), float).reshape(2, -1)
            grid -= grid.mean(1, keepdims=True)
            for skipped in range(token_count - size + 1):
                # A class or register token depends on all bands or none, so its centroid is 0.
                positions = np.zeros((2, token_count))
                positions[:, skipped : skipped + size] = grid
                row_r2, column_r2 = map(_compute_r2, centroids, positions, strict=True)
                if min(row_r2, column_r2) > _MIN_R2:
                    scores[Tokens(skipped, rows, size // rows)] = row_r2 + column_r2
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if not ranked or (len(ranked) > 1 and scores[ranked[0]] - scores[ranked[1]] < _MIN_R2_MARGIN):
        return None
    return ranked[0]
