"""The normalized pyramid, against PyWavelets, its own formula and its inverse."""

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from surroundlab import InputError, data, fitting, models
from surroundlab.statistics.pyramids import decompose_pyramid


@pytest.fixture(scope="module")
def pixels():
    return data.read_pixels(data.sample_photographs()[3])[60:210, 100:260]


@pytest.fixture(scope="module")
def fit(pixels):
    return fitting.fit_pyramid([pixels, pixels[..., 0]], levels=2, color=True, window=3)


def test_pyramid_equals_pywavelets(rng):
    image = rng.random((64, 32))
    bands, low = decompose_pyramid(image[None, None], "sym4", 2)
    expected_low, *expected = pywt.wavedec2(image, "sym4", "periodization", 2)
    np.testing.assert_allclose(low[0, 0], expected_low, atol=1e-7)
    for actual, details in zip(bands, expected[::-1], strict=True):
        np.testing.assert_allclose(actual[0], details, atol=1e-7)


def test_module_divides_by_the_fitted_pool(fit, pixels):
    images = pixels.transpose(2, 0, 1)[None, :, :148]
    (fine,), (coarse,) = decompose_pyramid(images, "sym4", 2)[0]
    energy = np.concatenate([fine, coarse.repeat(2, 1).repeat(2, 2)]) ** 2
    terms = zip(energy, fit["weight"].values[0, 4], strict=True)
    variance = fit["sigma2"].values[0, 4] + sum(ndimage.correlate(*t, mode="wrap") for t in terms)
    outputs = models.PyramidNormalization(fit)(torch.tensor(images))
    actual = outputs[0, 1, : 3 * variance.size].reshape(3, *variance.shape)[1].numpy()
    np.testing.assert_allclose(actual, fine[4] / np.sqrt(variance), atol=1e-9)
    assert (actual[8:-8, 8:-8] ** 2).mean() == pytest.approx(1, abs=0.1)  # v predicts C^2.
    assert (fit["dependence"][1] < 0.5 * fit["dependence"][0]).all()
    assert "image 1" in fit.attrs["notes"]


@given(st.integers(4, 24), st.integers(4, 24))
def test_inverse_restores_images_of_any_size(fit, pixels, rows, columns):
    module = models.PyramidNormalization(fit)
    images = torch.tensor(pixels[:rows, :columns]).permute(2, 0, 1)[None]
    np.testing.assert_allclose(module.invert(module(images), (rows, columns)), images, atol=1e-6)


def test_outputs_of_no_image_raise_an_error(fit):
    with pytest.raises(InputError, match="no image"):
        models.PyramidNormalization(fit).invert(torch.full((1, 3, 64), 10.0), (8, 8))
