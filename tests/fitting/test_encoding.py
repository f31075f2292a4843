"""`fit_encoding`, against simulated neurons, slow references and null simulations."""

import zipfile
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats

from surroundlab import (
    Field,
    FunctionPopulation,
    InputError,
    base,
    data,
    experiments,
    fitting,
    models,
    observers,
    report,
    running,
)
from surroundlab.fitting.encoding import readout
from surroundlab.fitting.encoding.recordings import read_recording
from surroundlab.statistics.bases import make_gabor_kernel

GABORS = models.gabor_units(period=6, orientations=[0, 45, 90, 135], reach=3)


def compute_pixel_maps(images):
    values = np.stack([images, (images - 0.5) ** 2], 1)[:, :, ::2, ::2]
    return base.FeatureMaps(values, 2, (0, 0))


PIXELS = FunctionPopulation(None, Field.square(8), compute_feature_maps=compute_pixel_maps)


@pytest.fixture(scope="module")
def images():
    rng, photographs = np.random.default_rng(0), map(data.read_image, data.sample_photographs())
    patches = []
    for photograph, _ in product(photographs, range(30)):
        row, column = (rng.integers(length - 40) for length in photograph.shape)
        patch = np.rot90(photograph[row : row + 40, column : column + 40], rng.integers(4))
        patches.append((patch - patch.mean() + 0.5).clip(0, 1))
    return np.array(patches)


def simulate_gabor_neurons(images, positions, rng, *, period=6, exponent=1):
    responses = []
    for index, (row, column) in enumerate(positions):
        kernel = make_gabor_kernel(period, 45 * index, radius=10)
        patches = images[:, row - 10 : row + 11, column - 10 : column + 11]
        responses.append(np.abs(np.tensordot(patches, kernel)) ** exponent)
    return add_noise(np.transpose(responses), rng)


def add_noise(responses, rng):
    return responses / responses.std(0) + rng.normal(0, 0.3, responses.shape)


def test_positions_of_simulated_neurons_are_recovered(images, rng):
    positions = rng.integers(10, 30, (16, 2))
    responses = simulate_gabor_neurons(images, positions, rng)
    fit = fitting.fit_encoding(images, responses, GABORS).squeeze("model")
    errors = np.stack([fit["field_row"], fit["field_column"]], 1) - positions
    assert np.hypot(*errors.T).max() <= 2
    assert fit["cv_r2"].min() > 0.7
    assert (fit["p"] < 1e-4).all()


def test_positions_are_in_the_pixels_of_images_before_resizing(rng):
    large = ndimage.gaussian_filter(rng.random((200, 48, 64)), (0, 2, 2))
    fit = fitting.fit_encoding(large, large[:, 12:14, 44:46].mean((1, 2)), PIXELS, resize=24)
    assert (fit["field_row"].item(), fit["field_column"].item()) == (12.5, 44.5)


@given(st.integers(0, 1000), st.integers(1, 30))
def test_evidence_equals_gaussian_marginal_likelihood(seed, channel_count):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(20, channel_count)), rng.normal(size=(20, 1))
    actual = readout._compute_evidence(x.T @ x, x.T @ y, (y**2).sum(0), 21)[0][:, 0]
    expected = []
    for penalty in [*readout.PENALTIES * (x**2).sum() / channel_count, np.inf]:
        shape = np.eye(20) + x @ x.T / penalty
        variance = (y.T @ np.linalg.solve(shape, y)).item() / 20
        expected.append(stats.multivariate_normal(cov=variance * shape).logpdf(y[:, 0]))
    np.testing.assert_allclose(actual, np.subtract(expected[:-1], expected[-1]), atol=1e-6)


def test_weights_equal_ridge_regression_on_each_units_own_images(rng):
    images = rng.random((80, 12, 12))
    responses = add_noise(np.stack([images[:, 4, 6], images[:, 4, 6], -images[:, 8, 2]], 1), rng)
    responses[rng.random(responses.shape) < 0.2] = np.nan
    fit = fitting.fit_encoding(images, responses, PIXELS).squeeze("model")
    for unit, (row, column, sigma) in enumerate(fit["site"].values):
        window = stats.norm.pdf(
            np.hypot(np.arange(6)[:, None] - row, np.arange(6) - column) / sigma
        )
        is_observed = np.isfinite(responses[:, unit])
        x = np.tensordot(compute_pixel_maps(images[is_observed]).values, window / window.sum())
        x -= x.mean(0)
        penalty = fit["penalty"].values[unit] * (x**2).sum() / 2
        expected = np.linalg.solve(
            x.T @ x + penalty * np.eye(2), x.T @ responses[is_observed, unit]
        )
        np.testing.assert_allclose(fit["weight"][unit], expected, atol=0.01)
    assert fit["field_row"].values.tolist() == [4, 4, 8]
    on_torch = fitting.fit_encoding(images, responses, PIXELS, device="cpu").squeeze("model")
    np.testing.assert_allclose(on_torch["predicted"], fit["predicted"], atol=1e-3)


def test_held_out_predictions_do_not_depend_on_their_own_fold(rng):
    images, groups = rng.random((90, 40, 40)), np.arange(90) // 3
    responses = add_noise(images[:, 4, 6:12] + images[:, 20, 30:36], rng)
    responses[rng.random(responses.shape) < 0.1] = np.nan
    fit = fitting.fit_encoding(images, responses, PIXELS, groups=groups)
    assert np.ptp(fit["fold"].values.reshape(30, 3), axis=1).max() == 0
    is_test = fit["fold"].values == 0
    responses[is_test] = 5 + 30 * images[is_test, 34, 10:16]
    changed = fitting.fit_encoding(images, responses, PIXELS, groups=groups)
    differences = abs(changed["predicted"] - fit["predicted"]).values
    assert differences[..., is_test].max() < 1e-3 < 1 < differences[..., ~is_test].max()


def test_shuffled_responses_give_no_variance_and_nominal_p(images, rng):
    responses = simulate_gabor_neurons(images, rng.integers(10, 30, (8, 2)), rng)
    fit = fitting.fit_encoding(images, rng.permuted(np.tile(responses, 50), axis=0), PIXELS)
    assert -0.02 < fit["cv_r2"].median() < 0
    assert 0.01 <= (fit["p"] < 0.05).mean() <= 0.08


def test_only_neurons_with_a_far_pool_need_a_surround(images, rng):
    images, model = images[::2], models.standard_units(far_gain=20, far_width=4, far_tuning=4)
    maps = base.compute_feature_maps(model, images)
    with_surround, near_only = (
        v[:, 12:24, 5, 4] for v in (maps.values, maps.controls["no far pool"])
    )
    energy = simulate_gabor_neurons(images, np.full((12, 2), 18), rng, period=8, exponent=2)
    responses = np.hstack([add_noise(with_surround, rng), add_noise(near_only, rng), energy])
    fit = fitting.fit_encoding(images, responses, model, folds=3)
    counts = (fit["surround_p"].values.reshape(3, 12) < 0.05).sum(1)
    assert counts[0] >= 9
    assert counts[1:].sum() <= 1


@pytest.mark.parametrize("angle", [0, 90])
def test_learned_pool_recovers_simulated_tuning(rng, angle):
    distance = np.hypot(*np.ogrid[-5:6, -5:6]) / 2
    is_inner = (distance >= 1) & (distance < 2.25)
    gains = rng.exponential(size=(2, 200, 48, 1, 1))
    amplitudes = rng.random((200, 48, 11, 11)) * np.where(is_inner, 2 * gains[0], gains[1])

    def look_up_maps(batch):
        values = amplitudes[np.rint(255 * batch[:, 0, 0]).astype(int)]
        return base.FeatureMaps(values, 4, (0, 0), {"no normalization": values})

    model = FunctionPopulation(None, Field.square(8), compute_feature_maps=look_up_maps)
    energies = np.roll((amplitudes[:, 12:24] ** 2)[..., is_inner].mean(-1), angle // 15, 1)
    pools = ndimage.convolve1d(energies, np.array([1, 2, 3, 2, 1]) / 9, mode="wrap")
    responses = add_noise(amplitudes[:, 12:24, 5, 5] / np.sqrt(1 + pools), rng)
    indices = np.arange(200, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    fit = fitting.fit_encoding(indices, responses, model, learn_normalization=True, folds=2)
    weights = fit["pool_weight"][-1].sel(pool="inner")
    assert weights.sel(scale="own", angle=angle) > max(0.8 * weights.sum(), 0.4)
    untuned, learned = fit["pool_r2"].mean("unit").values
    assert learned > untuned + 0.01


def test_noise_ceiling_equals_r2_of_true_rates(rng):
    images = rng.random((300, 8, 8))
    rates = 8 * images[:, 2, :]
    counts = rng.poisson(rates.T[..., None], (8, 300, 4)).astype(float)
    counts[:, ::2, 2:] = np.nan
    fit = fitting.fit_encoding(images, counts, PIXELS, response_axes="unit,image,repeat")
    expected = 1 - ((np.nanmean(counts, 2).T - rates) ** 2).mean(0) / np.nanmean(counts, 2).var(1)
    assert fit["noise_ceiling"].mean() == pytest.approx(expected.mean(), abs=0.02)


def test_directory_zip_array_and_table_give_one_recording(tmp_path, rng):
    pixels, counts = rng.integers(256, size=(12, 9, 9), dtype=np.uint8), rng.random((2, 12, 3))
    names = [f"image{index}.png" for index in range(12)]
    (tmp_path / "images").mkdir()
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name, image in zip(names, pixels, strict=True):
            Image.fromarray(image).save(tmp_path / "images" / name)
            archive.write(tmp_path / "images" / name, name)
    np.savez(tmp_path / "both.npz", images=pixels, responses=counts)
    table = pd.DataFrame(product("ab", names, range(3)), columns=["unit", "image", "trial"])
    table["response"] = counts.ravel()
    paths = table.assign(image=[str(tmp_path / "images" / name) for name in table["image"]])
    for source, responses, axes in [
        (tmp_path / "images", counts, "unit,image,repeat"),
        (tmp_path / "images.zip", counts.T, "repeat,image,unit"),
        (tmp_path / "both.npz", tmp_path / "both.npz", "unit,image,repeat"),
        (tmp_path / "images.zip", table, None),
        (None, paths, None),
    ]:
        recording = read_recording(source, responses, axes, None, None, None)
        np.testing.assert_array_equal([stored.values for _, stored in recording.images], pixels)
        np.testing.assert_allclose(recording.mean, counts.mean(2).T)
        np.testing.assert_allclose(recording.noise, counts.var(2, ddof=1).T / 3)


def test_copies_are_held_out_together_and_constant_units_are_named(rng):
    images = np.tile(rng.random((30, 8, 8)), (2, 1, 1))
    fit = fitting.fit_encoding(images, np.stack([rng.random(60), np.ones(60)], 1), PIXELS)
    np.testing.assert_array_equal(fit["fold"][:30], fit["fold"][30:])
    assert fit["unit"].values.tolist() == ["0"]
    assert "30 images are copies" in fit.attrs["notes"]
    assert "Excluded" in fit.attrs["notes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"responses": np.ones((30, 30))}, "Name each axis"),
        ({"responses": np.ones((30, 2, 3))}, "Name each axis"),
        ({"responses": np.ones((2, 30)), "response_axes": "image,unit"}, "must have that length"),
        ({"responses": np.full(30, np.inf)}, "finite"),
        ({"responses": np.ones(30)}, "constant"),
        ({"images": np.ones((30, 8))}, r"\[image, row, column"),
        ({"images": None}, "needs `images`"),
        ({"groups": range(29)}, "each of 30 images"),
        ({"groups": np.arange(30) % 3}, "folds"),
        ({"apertures": range(30)}, "differ within"),
        ({"resize": 600}, "512 px"),
        ({"models": [PIXELS, PIXELS]}, "distinct names"),
        ({"learn_normalization": True}, "needs scene or standard"),
        ({"responses": pd.DataFrame({"image": ["a.png"], "response": [1]})}, "not among"),
    ],
)
def test_invalid_arguments_name_their_cause(rng, arguments, message):
    defaults = {"images": rng.random((30, 8, 8)), "responses": rng.random(30), "models": PIXELS}
    with pytest.raises(InputError, match=message):
        fitting.fit_encoding(**defaults | arguments)


def test_undeclared_factor_stops_the_fit(rng):
    table = pd.DataFrame(
        product(range(30), ["on", "off"], range(3)), columns=["image", "laser", "n"]
    )
    table["response"] = rng.normal(size=180) + 3 * (table["laser"] == "on")
    with pytest.raises(InputError, match="laser"):
        fitting.fit_encoding(rng.random((30, 8, 8)), table, PIXELS)


def test_suppression_ratios_pair_the_apertures_of_each_photograph(rng, tmp_path):
    large = rng.random((60, 12, 12))
    small = np.pad(large[:, 3:9, 3:9], ((0, 0), (3, 3), (3, 3)), constant_values=0.5)
    images = np.concatenate([large, small])
    responses = 2 - 8 * ((images - 0.5) ** 2).mean((1, 2))
    labels = {"groups": np.arange(120) % 60, "apertures": np.repeat([12, 6], 60)}
    fit = fitting.fit_encoding(images, responses, PIXELS, **labels)
    ratios = report.encoding_tables(fit)["suppression"]
    np.testing.assert_allclose(ratios["observed_ratio"], responses[:60] / responses[60:])
    np.testing.assert_allclose(ratios["predicted_ratio"], ratios["observed_ratio"], atol=0.12)
    assert "suppression" in [
        getattr(item, "name", "") for item in report.encoding_section(fit).items
    ]


def test_saved_fit_is_a_differentiable_observer_with_the_neurons_tuning(images, rng, tmp_path):
    responses = simulate_gabor_neurons(images, np.array([[12, 12], [28, 20], [20, 20]]), rng)
    data.save_result(fitting.fit_encoding(images, responses, "gabor-energy"), tmp_path / "fit.nc")
    units = observers.load_observer(tmp_path).population
    assert units.field.center == (20, 20)
    assert np.corrcoef(units.respond(images)[:, 2], responses[:, 2])[0, 1] > 0.9
    settings = experiments.grating_settings(units.field, "quick")
    tuning = experiments.preferred_grating(units, settings=settings, units=[2])
    assert (tuning["orientation"].item(), tuning["period"].item()) == (90, 6)
    tensor = torch.tensor(images[:1], requires_grad=True)
    assert torch.autograd.grad(units.respond(tensor).sum(), tensor)[0].abs().max() > 0


def test_second_run_resumes_from_checkpoints(rng, tmp_path, monkeypatch):
    images, responses = rng.random((40, 12, 12)), rng.random((40, 2))
    with running(checkpoints=tmp_path):
        expected = fitting.fit_encoding(images, responses, GABORS)
        monkeypatch.setattr(readout.ReadoutProblem, "pool_sites", None)
        assert fitting.fit_encoding(images, responses, GABORS).identical(expected)
