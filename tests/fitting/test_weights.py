"""Weight fits and their validation, against explicit design matrices and SciPy."""

import numpy as np
import pytest
import skimage.data
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy import optimize

from surroundlab import InputError, data, fitting
from surroundlab.fitting.weights import band_store, blocks, likelihood, validation, weights_fit
from surroundlab.fitting.weights.blocks import make_pools
from surroundlab.fitting.weights.least_squares import (
    compute_window_moments,
    fit_least_squares,
    solve_nonnegative,
)
from surroundlab.statistics import anisotropy, make_basis
from surroundlab.statistics.bases import BASES
from surroundlab.statistics.pooling import PoolSettings
from tests import naive


@given(st.integers(1, 3), st.sampled_from([3, 5, 7]), st.integers(0, 12), st.integers(0, 12))
def test_compute_window_moments_matches_design_matrix(bands, window, rows, columns):
    rng = np.random.default_rng(rows)
    energy = rng.exponential(size=(bands, window + rows, window + columns)) ** 2
    x = sliding_window_view(energy, (bands, window, window)).reshape(-1, bands * window**2)
    x = np.column_stack([x, np.ones(len(x))])
    actual, expected = compute_window_moments(energy, window), x.T @ x
    np.testing.assert_allclose(actual, expected, atol=1e-12 * expected.max())


@given(st.integers(0, 1000), st.integers(3, 30))
def test_solve_nonnegative_matches_scipy_on_singular_systems(seed, rows):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(rows, 12)), rng.normal(size=rows)
    actual = solve_nonnegative(x.T @ x, x.T @ y)
    assert actual.min() >= 0
    assert np.linalg.norm(x @ actual - y) == pytest.approx(optimize.nnls(x, y)[1], abs=1e-6)


@pytest.mark.parametrize(("neighbors", "window"), [("space", 13), ("all", 5)])
def test_fit_weights_least_squares_matches_nnls(photographs, neighbors, window):
    bands = [make_basis(coarse=neighbors == "all").decompose(image) for image in photographs]
    fit = fitting.fit_weights(photographs, method="ls", window=window, neighbors=neighbors)
    for band in range(3):
        arrays, target = (
            (bands, band) if neighbors == "all" else ([stack[band] for stack in bands], 0)
        )
        expected = optimize.nnls(*naive.stack_design_matrices(arrays, window, target))[0]
        expected[-1] = max(expected[-1], 1e-6 * fit["mean_energy"][band])
        np.testing.assert_allclose(naive.as_parameters(fit, band), expected, rtol=0, atol=1e-8)


def test_fit_weights_likelihood_matches_lbfgsb(photographs):
    arrays = [make_basis().decompose(image)[1] for image in photographs]
    fit = fitting.fit_weights(arrays, basis=None, window=5)
    x, y = naive.stack_design_matrices(arrays, 5)
    expected = naive.fit_likelihood_lbfgsb(x, y, ftol=1e-15, gtol=1e-10)
    actual = naive.as_parameters(fit)
    assert (
        naive.compute_likelihood_loss(x, y, actual)
        <= naive.compute_likelihood_loss(x, y, expected) + 1e-8
    )
    np.testing.assert_allclose(actual[:-1], expected[:-1], atol=1e-3)
    assert np.mean(y / (x @ actual)) == pytest.approx(1, abs=1e-4)
    assert fit["converged"].all()
    assert (fit["weight"].squeeze().shape, fit["sigma2"].squeeze().shape) == ((5, 5), ())


@pytest.mark.parametrize("method", ["ml", "ls"])
def test_fit_weights_recovers_simulated_weights_and_offsets(method, rng):
    arrays = rng.standard_normal((4, 2, 300, 300))
    parent = arrays[:, 1] ** 2
    variance = 0.2 + 0.5 * np.roll(parent, (-1, 2), (1, 2)) + 0.3 * parent
    arrays[:, 0] *= np.sqrt(variance)
    fit = fitting.fit_weights(
        list(arrays), basis=None, window=5, neighbors="all", method=method
    ).sel(band="0")
    expected = xr.zeros_like(fit["weight"])
    expected.loc["1", 1, -2], expected.loc["1", 0, 0] = 0.5, 0.3
    np.testing.assert_allclose(fit["weight"], expected, atol=0.02)
    assert fit["sigma2"] == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("basis", BASES)
def test_fit_weights_is_equivariant_to_transposition(photographs, basis):
    options = {"basis": basis, "window": 3, "neighbors": "all", "method": "ls"}
    fit = fitting.fit_weights(photographs[:2], **options)
    transposed = fitting.fit_weights([image.T for image in photographs[:2]], **options)
    swap = {"horizontal": "vertical", "vertical": "horizontal"}
    swap |= {f"{a}-coarse": f"{b}-coarse" for a, b in swap.items()}
    names = {
        axis: [swap.get(name, name) for name in fit[axis].values]
        for axis in ("band", "neighbor_band")
    }
    np.testing.assert_allclose(
        transposed["weight"].sel(names).values.swapaxes(2, 3), fit["weight"], atol=1e-6
    )


@pytest.mark.parametrize("method", ["ml", "ls"])
@pytest.mark.parametrize("scale", [1e-6, 65535])
def test_fit_weights_is_invariant_to_scale_and_frame(photographs, method, scale):
    fit = fitting.fit_weights(photographs, window=5, method=method)
    scaled = fitting.fit_weights(
        [np.pad(scale * image, 3) for image in photographs], window=5, method=method
    )
    np.testing.assert_allclose(scaled["weight"], fit["weight"], atol=1e-4)
    np.testing.assert_allclose(scaled["sigma2"] / scale**2, fit["sigma2"], rtol=1e-2)


def test_fit_weights_gives_same_result_for_files_and_arrays():
    paths = data.sample_photographs()[2:4]
    from_files = fitting.fit_weights(paths, window=5)
    from_arrays = fitting.fit_weights(list(map(data.read_image, paths)), window=5)
    np.testing.assert_array_equal(from_files["weight"], from_arrays["weight"])


def test_fit_weights_gap_excludes_nearest_neighbors(photographs):
    weights = fitting.fit_weights(photographs, window=7, gap=1.5)["weight"]
    assert not weights.sel(dy=slice(-1, 1), dx=slice(-1, 1)).any()
    assert weights.sel(dy=2, dx=0).any()


def test_refit_pools_least_squares_matches_full_refits(photographs, rng):
    settings = PoolSettings(window=5, neighbors="all")
    image_blocks = band_store.get_usable_blocks(band_store.decompose_images(photographs, settings))
    pools = make_pools(image_blocks, settings)[1]
    counts = rng.multinomial(4, np.full(4, 0.25), 11)
    groups, estimates = [[block] for block in image_blocks], fit_least_squares(image_blocks, pools)
    refits = np.array(validation.refit_pools(groups, pools, "ls", estimates, counts))
    for draw, image_counts in enumerate(counts):
        resample = [image_blocks[index] for index in np.repeat(np.arange(4), image_counts)]
        expected = [estimate.parameters for estimate in fit_least_squares(resample, pools)]
        np.testing.assert_allclose(refits[:, draw], expected, atol=1e-8)


def test_refit_pools_newton_steps_match_spread_of_full_refits(photographs, rng):
    settings = PoolSettings(window=5)
    image_blocks = band_store.get_usable_blocks(band_store.decompose_images(photographs, settings))
    pool = make_pools(image_blocks, settings)[1][1]
    groups, _ = validation.make_groups(image_blocks, pool)
    assert sum(map(blocks.count_windows, groups)) == blocks.count_windows(image_blocks)
    estimate = likelihood.fit_likelihood(image_blocks, pool)
    counts = rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), 25)
    (refits,) = validation.refit_pools(groups, [pool], "ml", [estimate], counts)
    full_refits = []
    for draw in counts:
        resample = [block for group, n in zip(groups, draw, strict=True) for block in group * n]
        full_refits.append(likelihood.fit_likelihood(resample, pool, tolerance=1e-7).parameters)
    actual, expected = anisotropy(pool.weights(np.array([refits, full_refits]))[:, :, 0], 90)
    assert np.corrcoef(actual, expected)[0, 1] > 0.95
    assert 0.85 < actual.std() / expected.std() < 1.15


def test_assess_weights_shows_reduced_dependence_on_photographs(assessed):
    before, after = assessed["dependence"].mean("band")
    assert after < 0.1 * before
    assert (assessed["held_out_gain"] > 0.3).all()
    assert "blocks" in assessed.attrs["resampled"]
    assert (assessed["null_weight"].sum() < assessed["weight"].sum()).all()


def test_weight_fractions_select_correct_neighbors(photographs):
    fit = fitting.fit_weights(photographs[0], window=7, gap=1.5, neighbors="orientation")
    fit["weight"][:] = 0
    assert weights_fit.compute_innermost_fraction(fit) == 0
    assert weights_fit.compute_cross_band_fraction(fit, "vertical") == 0
    # The gap excludes the first ring, so the second is the innermost.
    fit["weight"].loc["vertical", "vertical", 2, -2] = 0.1
    fit["weight"].loc["vertical", "vertical", 0, 3] = 0.3
    fit["weight"].loc["vertical", "diagonal", 2, 0] = 0.6
    assert weights_fit.compute_innermost_fraction(fit) == pytest.approx(0.25)
    assert weights_fit.compute_cross_band_fraction(fit, "vertical") == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(0.2, 0.05, 0.75), (0.1, 0.2, np.nan), (0.004, 0, np.nan)]
)
def test_compute_removed_dependence_fraction_requires_decrease(before, after, expected):
    bits = [[0.5 * before, after], [1.5 * before, after]]
    fit = xr.Dataset({"dependence": (("band", "stage"), bits)}, {"stage": ["raw", "normalized"]})
    actual = weights_fit.compute_removed_dependence_fraction(fit)
    assert actual == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("basis", ["wavelet", "gabor"])
def test_assess_weights_excess_interval_covers_zero_on_noise(basis):
    covered = []
    for seed in range(4):
        images = list(np.random.default_rng(seed).standard_normal((12, 128, 128)))
        fit = fitting.assess_weights(
            fitting.fit_weights(images, basis=basis, window=5), images, resamples=100
        )
        oriented = fit.dropna("band", subset=["orientation"])
        covered += list(
            (oriented["anisotropy_excess_low"] <= 0) & (oriented["anisotropy_excess_high"] >= 0)
        )
    assert np.mean(covered) >= 0.85
    assert fit.attrs["resampled"] == "12 whole images"
    if basis == "wavelet":
        assert np.abs(fit["held_out_gain"]).max() < 0.005


def test_assess_weights_rejects_different_images(assessed, photographs):
    with pytest.raises(InputError, match="not the images"):
        fitting.assess_weights(assessed, photographs[1:])


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.ones((200, 200)), {}, "image 0: is constant"),
        (np.eye(40), {}, "too small.*need 76 x 76"),
        (np.full((200, 200), np.nan), {}, "NaN"),
        (np.tile(np.sin(np.arange(200.0)), (200, 1)), {}, "only 0 windows.*straight stripes"),
        (np.stack([np.eye(40), np.zeros((40, 40))]), {"basis": None}, "no contrast in the 1 band"),
        (np.eye(200), {"window": 12}, "odd"),
        (np.eye(200), {"window": 10_001}, "limit"),
        (np.eye(200), {"gap": 6}, "gap must be below"),
        (np.eye(200), {"wavelet": "morl"}, "discrete wavelet"),
    ],
)
def test_fit_weights_rejects_invalid_input(image, options, message):
    with pytest.raises(InputError, match=message):
        fitting.fit_weights([image], **options)


@pytest.mark.parametrize("method", ["ls", "ml"])
def test_pack_blocks_preserves_results(photographs, tmp_path, monkeypatch, method):
    rng = np.random.default_rng(0)
    for index in range(24):
        top, left, rows, columns = *rng.integers(100, size=2), *rng.integers(60, 100, 2)
        crop = photographs[index % 4][top : top + rows, left : left + columns]
        np.save(tmp_path / f"{index}.npy", crop)

    def fit_and_assess():
        fit = fitting.fit_weights(tmp_path, window=5, method=method)
        return fitting.assess_weights(fit, tmp_path, resamples=20)

    monkeypatch.setattr(validation, "_MAX_GROUPS", 6)
    monkeypatch.setattr(blocks, "_MIN_BLOCKS_TO_PACK", 2)
    packed = fit_and_assess()
    monkeypatch.setattr(blocks, "_SMALL_AREA", 0)
    unpacked = fit_and_assess()
    atol = 1e-9 if method == "ls" else 2e-3
    for name in ("weight", "null_weight", "held_out_gain", "dependence", "windows"):
        np.testing.assert_allclose(packed[name], unpacked[name], atol=atol)
    np.testing.assert_allclose(packed["weight_high"], unpacked["weight_high"], atol=0.01)


def test_assess_weights_doubles_gain_for_complex_coefficients():
    rng = np.random.default_rng(0)
    scale = np.kron(rng.lognormal(size=(6, 10, 10)), np.ones((6, 6)))
    pairs = list(scale * (rng.normal(size=scale.shape) + 1j * rng.normal(size=scale.shape)))
    gains = []
    for bands in (pairs, list(map(np.abs, pairs))):
        fit = fitting.fit_weights(bands, basis=None, window=3)
        gains.append(fitting.assess_weights(fit, bands, resamples=20)["held_out_gain"].item())
    # A pair is two Gaussians that share a variance, and a real coefficient is one.
    assert gains[0] == pytest.approx(2 * gains[1])
    assert gains[1] > 0.1


def test_assess_weights_anisotropy_interval_can_be_negative():
    image = skimage.data.camera()[200:500, 200:500]
    fit = fitting.assess_weights(fitting.fit_weights([image], window=3), [image], resamples=20)
    assert fit["anisotropy_excess_low"].sel(band="horizontal") < 0
