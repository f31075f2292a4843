import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from surroundlab import statistics
from surroundlab.statistics import inference
from surroundlab.statistics.dependence import compute_feature_similarity
from surroundlab.statistics.inference import compute_bootstrap_interval, draw_bootstrap_counts
from surroundlab.statistics.luminance import compute_encoded_luminance, find_frame_interior


@given(st.integers(0, 1000), st.floats(0, 180))
def test_anisotropy_is_zero_for_fourfold_symmetry(seed, orientation):
    weights = np.random.default_rng(seed).random((7, 7))
    symmetric = sum(np.rot90(weights, turn) for turn in range(4))
    assert statistics.anisotropy(symmetric, orientation) == pytest.approx(0, abs=1e-12)


def test_profile_angles_are_counter_clockwise():
    rising = np.fliplr(np.eye(5))
    assert statistics.anisotropy(rising, 45) == pytest.approx(1)
    assert statistics.angular_profile(rising).argmax() == 2
    np.testing.assert_allclose(statistics.radial_profile(np.ones((5, 5))), 1)


def test_magnitude_information_spans_zero_to_three_bits(rng):
    first, second = rng.standard_normal((2, 50_000))
    assert statistics.magnitude_information(first, second) < 0.001
    assert statistics.magnitude_information(first, -3 * first) == pytest.approx(3, abs=0.001)


def test_significance_tests_agree_with_scipy(rng):
    values = rng.normal(0.2, 1, (15, 2))
    paired = stats.ttest_rel(*values.T)
    np.testing.assert_allclose(inference.run_t_test(values[:, 0] - values[:, 1]), paired)
    np.testing.assert_allclose(
        inference.run_repeated_measures_anova(values), (paired[0] ** 2, paired[1])
    )


@pytest.mark.parametrize("contrast_sd", [0, 5])
def test_anova_p_is_uniform_under_null(rng, contrast_sd):
    tables = rng.normal(size=(1500, 60, 4)) + 5 * rng.normal(size=(1500, 60, 1))
    tables += contrast_sd * rng.normal(size=(1500, 60, 1)) * [1, 0, -1, 0]
    p_values = np.array([inference.run_repeated_measures_anova(table)[1] for table in tables])
    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.015)
    assert contrast_sd or stats.kstest(p_values, "uniform").pvalue > 0.01


def test_bootstrap_interval_has_nominal_coverage_for_ten_items(rng):
    samples = rng.normal(size=(10, 2000))
    low, high = compute_bootstrap_interval(draw_bootstrap_counts(10, 400, rng) @ samples / 10, 10)
    assert 0.93 < np.mean((low < 0) & (high > 0)) < 0.97


def test_find_frame_interior_removes_frames_but_not_stripes(rng):
    image = rng.random((5, 6))
    framed = np.pad(np.pad(image, ((0, 0), (2, 2)), constant_values=1), ((1, 3), (0, 0)))
    np.testing.assert_array_equal(framed[find_frame_interior(framed)], image)
    stripes = np.tile(image[0], (9, 1))
    assert stripes[find_frame_interior(stripes)].shape == (9, 6)


def test_compute_encoded_luminance_applies_log_and_srgb(rng):
    image = rng.random((4, 4))
    np.testing.assert_allclose(
        compute_encoded_luminance(image, "log", ""), compute_encoded_luminance(9 * image, "log", "")
    )
    assert compute_encoded_luminance(np.full((1, 1), 0.5), "srgb", "").item() == pytest.approx(
        0.21404, abs=1e-5
    )


def test_feature_similarity_distinguishes_orientations():
    down, right = np.mgrid[-20:20, -20:20]
    center = (np.hypot(down, right) < 10)[..., None]
    vertical, horizontal = (0.5 + 0.5 * np.cos(axis)[..., None] for axis in (right, down))
    assert compute_feature_similarity(vertical, center, ~center) > 0.9
    assert compute_feature_similarity(np.where(center, vertical, horizontal), center, ~center) < 0.2


@pytest.mark.parametrize("size", [2, 3, 5])
def test_bootstrap_interval_has_nominal_coverage_for_few_items(size, rng):
    samples = rng.normal(size=(size, 2000))
    draws = draw_bootstrap_counts(size, 1000, rng) @ samples / size
    low, high = compute_bootstrap_interval(draws, size, signed=True)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.02)
