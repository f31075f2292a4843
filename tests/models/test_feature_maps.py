"""Whole-image feature maps equal each model's responses at the positions that they declare."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from timm.models import VisionTransformer
from torch import nn

from surroundlab import (
    Field,
    FunctionPopulation,
    InputError,
    base,
    cnn_probe,
    data,
    models,
)
from surroundlab.base.feature_maps import crop_with_gray


@pytest.fixture(scope="module")
def image(photographs):
    pixels = photographs[1][:90, 60:165]
    return (pixels - pixels.mean())[None] * 0.8 + 0.5


def respond_at(population, images, maps, index):
    center = np.add(maps.origin, maps.stride * np.array(index))
    corner = center - population.field.center
    np.testing.assert_array_equal(corner, corner.round())
    return population.respond(crop_with_gray(images, corner.astype(int), population.field.shape))


@pytest.mark.parametrize("index", [(11, 13), (1, 24)])
def test_standard_maps_and_controls_equal_central_units(image, index):
    angles = np.arange(0, 180, 15)
    units = models.standard_units(orientations=angles, far_gain=5, far_width=4, far_tuning=2)
    maps = base.compute_feature_maps(units, image)
    near_only = units.with_parameters(far_gain=0)
    for values, model in ((maps.values, units), (maps.controls["no far pool"], near_only)):
        expected = respond_at(model, image, maps, index)
        np.testing.assert_allclose(40 * values[:, 12:24, *index] ** 2, expected, rtol=0.06)


@pytest.mark.parametrize(("scale", "period"), list(enumerate([4, 8, 16, 32])))
def test_standard_maps_have_closed_form_at_each_scale(scale, period):
    grating = 0.5 + 0.15 * np.cos(2 * np.pi * np.arange(200) / period) * np.ones((1, 200, 1))
    maps = base.compute_feature_maps(models.standard_units(), grating)
    index, amplitude = (0, 12 * scale + 6, 25, 25), 0.02 + 0.3
    assert maps.values[index] ** 2 == pytest.approx(amplitude**2 / (0.1**2 + 0.3**2), rel=0.03)
    assert maps.controls["no normalization"][index] == pytest.approx(amplitude / 0.1, rel=0.01)


def test_scene_maps_sum_to_central_units(image, rng):
    # With one subunit in the sum, the far pool is centered on it, as it is in the maps.
    fit = xr.Dataset({"weight": (list("pstd"), rng.random((4, 2, 3, 3)))}, attrs={"kind": "scene"})
    units = models.scene_units(fit, subunit_width=0.25, near_width=0.8, far_gain=3)
    maps, angles = base.compute_feature_maps(units, image), np.deg2rad(np.arange(0, 180, 15))
    readout = np.exp(units.output_tuning * np.cos(2 * (angles - angles[::3, None])))
    near_only = units.with_parameters(far_gain=0)
    ratios = [
        readout @ values[0, 12:24, *index] ** 2 / respond_at(model, image, maps, index)[0]
        for values, model in ((maps.values, units), (maps.controls["no far pool"], near_only))
        for index in [(11, 13), (1, 24)]
    ]
    np.testing.assert_allclose(ratios, np.mean(ratios), rtol=0.02)


def test_fitted_maps_equal_central_units_and_keep_gradient(image, assessed):
    units = models.fitted_units(assessed)
    maps = base.compute_feature_maps(units, image)
    for index in [(0, 0), (9, 20)]:
        expected = respond_at(units, image, maps, index)
        np.testing.assert_allclose(maps.values[:, :3, *index] ** 2, expected, rtol=1e-3)
    tensor = torch.tensor(image, requires_grad=True)
    values = base.compute_feature_maps(units, tensor).values
    np.testing.assert_allclose(values.detach(), maps.values, atol=2e-3)
    assert torch.autograd.grad(values.sum(), tensor)[0].isfinite().all()


def test_coarser_scales_share_the_origin():
    images = np.full((1, 96, 96), 0.5)
    images[0, 40, 56] = 1
    values = base.compute_feature_maps(models.gabor_units(orientations=[0]), images).values[0]
    for scale_map in values**2:
        np.testing.assert_allclose(ndimage.center_of_mass(scale_map), (10, 14), atol=0.1)


@pytest.mark.parametrize("padding", [0, 2])
def test_layer_maps_cover_an_image_of_another_size(image, padding):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 4, 5, padding=padding),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 16, 5, 1, padding),
    )
    layer = cnn_probe.probe(network, "L2", input_size=32)
    normalized = cnn_probe.normalize_layer(layer, data.sample_textures(), window=3, partners=1)
    for units in (layer, normalized):
        maps = base.compute_feature_maps(units, image)
        assert maps.stride == 2
        assert max(maps.origin) < 2
        expected = respond_at(units, image, maps, (20, 31))
        assert expected.any()
        np.testing.assert_allclose(maps.values[:, :, 20, 31], expected, atol=1e-4)


def test_transformer_maps_lie_on_its_patches():
    torch.manual_seed(0)
    network = VisionTransformer(32, 8, embed_dim=12, depth=1, num_heads=1)
    layer = cnn_probe.probe(network, "blocks.0", input_size=32, rectify=False)
    images = np.full((2, 24, 28, 3), 0.5)
    images[1, 12:20, 6:14] = 1  # The patch [2, 1] of the input, on which the images are centered.
    maps = base.compute_feature_maps(layer, images)
    change = np.abs(maps.values[1] - maps.values[0]).sum(0)
    index = np.unravel_index(change.argmax(), change.shape)
    assert tuple(maps.origin + maps.stride * np.array(index)) == (15.5, 9.5)
    with pytest.raises(InputError, match="resize"):
        base.compute_feature_maps(layer, np.zeros((1, 40, 40, 3)))


@given(st.integers(8, 60), st.integers(8, 60))
def test_model_without_maps_slides_over_the_image(rows, columns):
    pixel = FunctionPopulation(lambda images: images[:, 2, 2, None], Field.square(5))
    images = np.random.default_rng(0).random((2, rows, columns))
    maps = base.compute_feature_maps(pixel, images)
    y, x = (
        np.int64(maps.origin[i] + maps.stride * np.arange(maps.values.shape[2 + i])) for i in (0, 1)
    )
    np.testing.assert_allclose(maps.values[:, 0], images[:, y[:, None], x], rtol=1e-6)
