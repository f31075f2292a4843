"""Exclusion of flat regions, bars, transparency, duplicates and mixed scales from image fits."""

import io

import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage, optimize

from surroundlab import InputError, data, fitting, models, report
from surroundlab.fitting.photographs import (
    Photograph,
    find_usable_patches,
    list_images,
    prepare_photograph,
    scramble_photograph,
)
from surroundlab.fitting.weights.least_squares import compute_masked_moments
from surroundlab.statistics import make_basis
from surroundlab.statistics.luminance import RINGING, find_flat_pixels
from tests import naive


def make_disc(shape, row, column, radius):
    y, x = np.indices(shape)
    return np.hypot(y - row, x - column) < radius


def to_uint8(image):
    return np.rint(255 * image).astype(np.uint8)


def apply_jpeg(image):
    content = io.BytesIO()
    Image.fromarray(to_uint8(image)).save(content, "JPEG", quality=90)
    return np.asarray(Image.open(content))


@pytest.fixture(scope="module")
def scenes():
    """Two photographs (a cat and a cup) without flat regions."""
    return [data.read_image(path)[:300, :400] for path in data.sample_photographs()[3:5]]


@pytest.fixture(scope="module")
def saturated(scenes):
    return [np.where(make_disc(scene.shape, 120, 150, 45), 1, scene) for scene in scenes]


@given(st.integers(1, 2), st.sampled_from([3, 5]), st.floats(0, 1), st.integers(0, 1000))
def test_compute_masked_moments_matches_design_matrix(bands, window, fraction, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 10, 2)
    energy = rng.exponential(size=(bands, rows + window - 1, columns + window - 1)) ** 2
    used = rng.random((rows, columns)) < fraction
    x = sliding_window_view(energy, (bands, window, window))[0][used]
    x = np.column_stack([x.reshape(len(x), bands * window**2), np.ones(len(x))])
    np.testing.assert_allclose(compute_masked_moments(energy, window, used), x.T @ x, atol=1e-8)


@given(st.integers(1, 8), st.integers(0, 1000))
def test_find_usable_patches_matches_sliding_window(size, seed):
    usable = np.random.default_rng(seed).random((12, 15)) > 0.02
    expected = sliding_window_view(usable, (size, size)).all((2, 3))
    np.testing.assert_array_equal(find_usable_patches(usable, size), expected)


@given(st.integers(4, 16), st.integers(2, 24), st.integers(2, 24), st.integers(0, 1000))
def test_find_flat_pixels_detects_fill_or_gradient_with_margin(side, height, width, seed):
    rng = np.random.default_rng(seed)
    image, fill_mask = rng.random((70, 80)), np.zeros((70, 80), bool)
    top, left = rng.integers(0, 45, 2)
    region = np.s_[top : top + height, left : left + width]
    image[region] = 0.3 + rng.choice([0, 0.01]) * np.arange(width)
    fill_mask[region] = min(height, width) >= side
    expected = ndimage.binary_dilation(fill_mask, np.ones((3, 3)), RINGING)
    np.testing.assert_array_equal(find_flat_pixels(image, side), expected)


def make_masked_design(images, band, window):
    basis, rows, targets = make_basis(), [], []
    span = basis.get_min_image_size(window)
    for image in images:
        usable = prepare_photograph(image, "linear", "", span).usable
        mask = sliding_window_view(usable, (span, span))[::4, ::4].all((2, 3)).ravel()
        x, y = naive.make_design_matrix(basis.decompose(image)[band], window)
        rows.append(x[mask])
        targets.append(y[mask])
    return np.concatenate(rows), np.concatenate(targets)


def test_least_squares_matches_nnls_on_usable_windows(saturated):
    fit = fitting.fit_weights(saturated, window=5, method="ls")
    x, y = make_masked_design(saturated, 1, 5)
    expected = optimize.nnls(x, y)[0]
    expected[-1] = max(expected[-1], 1e-6 * y.mean())
    np.testing.assert_allclose(naive.as_parameters(fit, 1), expected, rtol=0, atol=1e-8)
    assert fit["windows"].sum() == len(y)
    window_count = len(naive.make_design_matrix(make_basis().decompose(saturated[0])[0], 5)[1])
    assert (fit["windows"] + fit["windows_left_out"] == window_count).all()


def test_likelihood_reaches_optimum_on_usable_windows(saturated):
    actual = naive.as_parameters(fitting.fit_weights(saturated, window=3), 1)
    x, y = make_masked_design(saturated, 1, 3)
    expected = naive.fit_likelihood_lbfgsb(x, y, ftol=1e-15, gtol=1e-10)
    assert (
        naive.compute_likelihood_loss(x, y, actual)
        <= naive.compute_likelihood_loss(x, y, expected) + 1e-8
    )


@pytest.mark.parametrize("input_type", ["pixels", "jpeg", "coefficients"])
def test_fit_weights_ignores_saturated_highlight(scenes, saturated, input_type):
    convert = {"pixels": np.asarray, "jpeg": apply_jpeg, "coefficients": make_basis().decompose}
    basis = None if input_type == "coefficients" else "wavelet"
    clean, fit = (
        fitting.fit_weights(list(map(convert[input_type], images)), window=5, basis=basis)
        for images in (scenes, saturated)
    )
    np.testing.assert_allclose(fit["sigma2"], clean["sigma2"], rtol=0.3)
    np.testing.assert_allclose(fit["weight"], clean["weight"], atol=0.03)


def test_fit_weights_keeps_zeros_of_rectified_responses(saturated):
    rectified = np.maximum(make_basis().decompose(saturated[0]), 0)
    assert not fitting.fit_weights([rectified], basis=None, window=3)["windows_left_out"].any()


@pytest.mark.parametrize(("method", "luminance"), [("ml", "log"), ("ls", "linear")])
def test_fit_weights_ignores_transparent_pixels(scenes, tmp_path, method, luminance):
    transparent = make_disc(scenes[0].shape, 120, 150, 45) | make_disc(scenes[0].shape, 250, 300, 3)
    noise = np.random.default_rng(0).random(transparent.shape)
    arrays = [
        np.dstack([to_uint8(np.where(transparent, background, scenes[0])), to_uint8(~transparent)])
        for background in (scenes[0], noise)
    ]
    Image.fromarray(arrays[1]).save(tmp_path / "noise.png")
    plain_fit, noisy_fit = (
        fitting.assess_weights(
            fitting.fit_weights(image, window=3, method=method, luminance=luminance),
            image,
            resamples=20,
        ).drop_vars("image")
        for image in (arrays[0], tmp_path / "noise.png")
    )
    xr.testing.assert_allclose(plain_fit, noisy_fit)
    assert not prepare_photograph(arrays[0], "linear", "", 1).usable[transparent].any()


@pytest.mark.parametrize("method", ["ml", "ls"])
def test_assess_weights_ignores_flat_region(scenes, method):
    """Ten images are resampled whole, so cropping their flat regions changes no group."""
    crops = [scene[top : top + 100, :120] for scene in scenes for top in range(0, 200, 40)]
    padded = [np.pad(crop, ((0, 0), (0, 60)), constant_values=0.5) for crop in crops]
    for image in padded:
        image[0, -1] = 1  # Prevents the fill from being cropped as a border.
    cropped = [crop[:, :-RINGING] for crop in crops]
    with_fill, no_fill = (
        fitting.assess_weights(
            fitting.fit_weights(images, window=3, method=method), images, resamples=20
        )
        for images in (padded, cropped)
    )
    for name in ("windows", "weight", "weight_low", "sigma2_high", "held_out_gain", "dependence"):
        np.testing.assert_allclose(
            with_fill[name], no_fill[name], rtol=1e-3, atol=1e-4, err_msg=name
        )


@pytest.mark.parametrize("bar", [5, 61])
def test_assess_weights_ignores_black_bars_of_jpeg(scenes, bar):
    jpegs = [apply_jpeg(np.pad(scene, ((bar, bar), (0, 0)))) for scene in scenes]
    assert jpegs[0][bar - 2].any()  # JPEG ringing makes the bar nonconstant.
    barred, cropped = (
        fitting.assess_weights(fitting.fit_weights(images, window=3), images, resamples=20)
        for images in (jpegs, [jpeg[bar:-bar] for jpeg in jpegs])
    )
    xr.testing.assert_equal(*(fit.drop_vars("windows_left_out") for fit in (barred, cropped)))
    assert barred["windows_left_out"].all()


def test_scramble_photograph_keeps_spectrum_of_usable_pixels(rng):
    texture = 0.2 + 0.1 * ndimage.gaussian_filter(rng.standard_normal((256, 256)), (0.7, 1.5))
    usable = ~make_disc(texture.shape, 100, 100, 50)
    usable[200:220] = False
    scrambled = scramble_photograph(Photograph(np.where(usable, texture, 1), usable), rng)
    actual, expected = (
        make_basis().decompose(image).var((1, 2)) for image in (scrambled.values, texture)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.12)
    assert scrambled.values.mean() == pytest.approx(0.2, abs=0.002)
    np.testing.assert_array_equal(scrambled.usable, usable)


def test_fit_weights_excludes_sample_windows_only_in_astronaut():
    fit = fitting.fit_weights(data.sample_photographs(), window=5)
    assert not fit["sigma2_floored"].any()
    assert np.flatnonzero(fit["windows_left_out"]).tolist() == [0]
    (note,) = [note for note in report.weights_section(fit).notes if "left out" in note]
    assert "astronaut.png" in note


def test_prepare_photograph_keeps_quantized_dark_gradient(rng):
    sky = np.linspace(3, 6, 300)[:, None] + rng.normal(0, 0.4, (300, 300))
    assert prepare_photograph(np.rint(sky).astype(np.uint8), "linear", "", 1).usable.all()


def test_fit_weights_skips_drawing_and_rejects_it_as_only_image(scenes):
    drawing = 0.2 + 0.5 * make_disc((200, 200), 100, 100, 99)
    images = [drawing, *scenes]
    fit = fitting.assess_weights(fitting.fit_weights(images, window=5), images, resamples=20)
    assert fit["windows"][0] == 0
    np.testing.assert_array_equal(fit["weight"], fitting.fit_weights(scenes, window=5)["weight"])
    with pytest.raises(InputError, match="image 0: gives only 0 windows that are clear of flat"):
        fitting.fit_weights(drawing)


def test_duplicate_images_count_once_in_any_format(scenes, tmp_path):
    image = to_uint8(scenes[0])
    for number in range(11):
        Image.fromarray(image).save(tmp_path / f"{number:02}.png")
    tifffile.imwrite(tmp_path / "deep.tif", image.astype(np.uint16) * 257)
    many, one = (
        fitting.assess_weights(fitting.fit_weights(images, window=3), images, resamples=20)
        for images in (tmp_path, tmp_path / "00.png")
    )
    assert many["copies_left_out"].values.tolist() == [11]
    xr.testing.assert_equal(*(fit.drop_vars("copies_left_out") for fit in (many, one)))
    assert "11 of the 12 images were copies" in report.weights_section(many).notes[0]
    assert list_images(tmp_path) == [tmp_path / "00.png"]
    assert len(list_images([image, image[::-1], image[:, ::-1], image.copy()])) == 3


@pytest.mark.parametrize(("white", "dtype"), [(255, np.float32), (4095, np.uint16)])
@pytest.mark.parametrize("read", [list_images, fitting.fit_weights])
def test_mismatched_intensity_scale_raises_with_file_name(scenes, tmp_path, white, dtype, read):
    Image.fromarray(to_uint8(scenes[0])).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "odd.tif", (white * scenes[1]).astype(dtype))
    with pytest.raises(InputError, match=r"odd\.tif: is on another scale.*log luminance"):
        read(tmp_path)


def test_dark_images_and_log_luminance_pass_scale_check(scenes):
    assert len(list_images([to_uint8(scenes[0]), to_uint8(0.04 * scenes[1])])) == 2
    assert len(list_images([scenes[0], 0.1 * scenes[1]])) == 2
    mixed, uniform = (
        fitting.fit_weights([scenes[0], gain * scenes[1]], window=3, luminance="log")
        for gain in (255, 1)
    )
    np.testing.assert_allclose(mixed["weight"], uniform["weight"], atol=1e-6)


def test_uint8_array_is_fitted_and_normalized_like_its_file(scenes, tmp_path):
    image = to_uint8(scenes[0])
    Image.fromarray(image).save(tmp_path / "a.png")
    fit = fitting.fit_weights(tmp_path / "a.png", window=3)
    np.testing.assert_array_equal(fitting.fit_weights(image, window=3)["sigma2"], fit["sigma2"])
    xr.testing.assert_equal(models.normalize(fit, image), models.normalize(fit, image / 255))
