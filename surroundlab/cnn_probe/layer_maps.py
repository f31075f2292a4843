"""Whole-image feature maps of a layer, alone or divided by its fitted pools."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from surroundlab.base.arrays import Array, convert_like, is_tensor, to_numpy, use_full_precision
from surroundlab.base.errors import InputError
from surroundlab.base.feature_maps import NO_NORMALIZATION, FeatureMaps, crop_with_gray
from surroundlab.cnn_probe._cone.cone import Cone
from surroundlab.cnn_probe._cone.tracing import compute_cone_boxes
from surroundlab.cnn_probe.layers import Network
from surroundlab.cnn_probe.networks import copy_module


@lru_cache(maxsize=1)
def _move_network(network: Network, device: str) -> Network:
    return replace(network, module=copy_module(network.module).to(device))


def compute_layer_maps(units: Any, images: Array) -> FeatureMaps:
    """Return the maps of `LayerUnits`. Unless it is convolutional, images are padded with gray."""
    network, device, evaluator = units.network, str(units.field.device), units.evaluator
    shape, input_size = np.array(images.shape[1:3]), np.array(network.input_size)
    is_convolutional = isinstance(evaluator, Cone) and all(s.inputs for s in evaluator.steps[1:])
    if is_convolutional:
        wider_field: Any = compute_cone_boxes(evaluator.steps, clip=False, radius=1)[0]
        stride = (wider_field.shape[0] - evaluator.receptive_field.shape[0]) // 2
        center_index = np.array(evaluator.steps[-1].shape[1:]) // 2
        origin = evaluator.receptive_field.center - center_index * stride
        corner = -(origin // stride).astype(int).clip(0) * stride  # For unpadded convolutions.
        input_size = shape - 2 * corner
    elif (shape > input_size).any():
        raise InputError(f"{units.name} takes at most {input_size} px, not {shape}; give `resize`")
    else:
        corner = (shape - input_size) // 2
    batch = crop_with_gray(torch.as_tensor(images), corner, input_size)
    batch = batch.reshape(*batch.shape[:3], -1).permute(0, 3, 1, 2).to(device, network.dtype)
    with use_full_precision(device):
        network = network if device == "cpu" else _move_network(network, device)
        values = network.compute_maps(units.layer, batch.expand(-1, network.channels, -1, -1))
    if not is_convolutional:
        map_shape, box = np.array(values.shape[2:]), evaluator.visible_box
        stride = float(input_size[0] / map_shape[0])
        center = np.add(units.field.center, (box.top, box.left))
        origin = center - map_shape // 2 * stride if map_shape.max() > 1 else (input_size - 1) / 2
    values = values.relu() if units.rectify else values
    row, column = (origin + corner).tolist()
    values = values.to(images.device) if is_tensor(images) else to_numpy(values)
    return FeatureMaps(values, stride, (row, column))


def compute_normalized_maps(units: Any, images: Array) -> FeatureMaps:
    """Return the maps of `NormalizedUnits`. The pools see 0 beyond the edges of the maps."""
    maps = compute_layer_maps(units.layer, images)
    drive = torch.as_tensor(maps.values)
    energy, weights = drive * drive, convert_like(units.pool, drive)
    denominator = convert_like(units.sigma2[:, None, None], drive)
    with use_full_precision(drive.device):
        for index, channels in enumerate(units.members.T):
            denominator = denominator + functional.conv2d(
                energy[:, channels], weights[:, [index]], padding="same", groups=len(channels)
            )
    values = drive * denominator.rsqrt()
    values = values if is_tensor(images) else to_numpy(values)
    return maps._replace(values=values, controls={NO_NORMALIZATION: maps.values})
