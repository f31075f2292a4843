"""Mixture training, against Bessel functions, simulated data and a reference implementation."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy import linalg, special, stats

from surroundlab import InputError, data, fitting, models, report
from surroundlab.base.parallel import limit_blas_threads, running
from surroundlab.fitting import mixture_em, mixture_fit
from surroundlab.fitting.mixture_fit import compute_overlap_correlation, compute_ring_correlation
from surroundlab.models.flexible import make_symmetry_matrices, make_unit_filters
from tests import naive

FIVE_COMPONENT_PATH = Path(__file__).parents[1] / "data/format_1/mixture.nc"
PRIOR = 0.7
COVARIANCE = linalg.toeplitz(0.7 ** np.arange(24)) * np.outer(*[np.linspace(1, 2, 24)] * 2)


def simulate_outputs(rng, count):
    def draw_samples():
        gaussian = rng.multivariate_normal(np.zeros(24), COVARIANCE, count)
        return rng.rayleigh(size=(count, 1)) * gaussian

    outputs, is_separate = draw_samples(), rng.random(count) > PRIOR
    outputs[is_separate, 8:] = draw_samples()[is_separate, 8:]
    return outputs


def make_patches(outputs, symmetric=False):
    return mixture_em.Patches(outputs, np.ones(len(outputs)), symmetric)


def get_shared_prior(fit):
    return float(fit["prior"].sel(component="shared").mean())


@pytest.fixture(autouse=True)
def single_blas_thread():
    with limit_blas_threads():
        yield


@pytest.fixture(scope="module")
def five_photographs(photographs):
    return [*photographs, data.read_image(data.sample_photographs()[6])[:200, :230]]


@pytest.mark.parametrize(
    ("n", "length", "expected"),
    [(8, 3.0, (-12.749684, 0.834494)), (24, 6.0, (-40.297873, 0.656979))],
)
def test_compute_log_density_matches_reference_values(n, length, expected):
    actual = mixture_em.compute_log_density(np.array([length]), n)
    np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-6)


@pytest.mark.parametrize("n", [8, 16, 24])
def test_compute_log_density_matches_bessel_functions(n):
    length = np.geomspace(1e-6, 1e8, 20_001)
    lower, upper = special.kve(n / 2 - 1, length), special.kve(n / 2, length)
    expected = np.log(lower / length ** (n / 2 - 1) / (2 * np.pi) ** (n / 2)) - length
    log_p, u = mixture_em.compute_log_density(length, n)
    np.testing.assert_allclose(log_p, expected, 1e-12, 1e-12)
    np.testing.assert_allclose(u, upper / (length * lower), 1e-12)


def test_run_em_step_matches_reference_implementation(rng):
    outputs = simulate_outputs(rng, 5000)
    patches, history = make_patches(outputs), []
    parameters = mixture_em.initialize_parameters(patches)
    for _ in range(6):
        log_likelihood, _, parameters = mixture_em.run_em_step(patches, parameters)
        history.append(log_likelihood)
    prior, covariance, expected = naive.train_mixture(outputs, 6)
    np.testing.assert_allclose(history, expected, rtol=1e-10)
    np.testing.assert_allclose(parameters, mixture_em.pack_parameters(prior, covariance), atol=1e-9)


def test_train_mixture_maximizes_numerically_integrated_likelihood(rng):
    outputs = simulate_outputs(rng, 1000)
    v = np.geomspace(1e-3, 10, 100)
    log_weights = stats.rayleigh.logpdf(v) + np.log(v * np.log(v[1] / v[0]))

    def compute_log_likelihood(prior, covariance):
        def compute_log_p(members):
            gaussian = stats.multivariate_normal(cov=covariance[members, members])
            scaled = outputs[:, None, members] / v[:, None]
            terms = gaussian.logpdf(scaled) - gaussian.dim * np.log(v) + log_weights
            return special.logsumexp(terms, axis=1)

        log_separate = compute_log_p(slice(0, 8)) + compute_log_p(slice(8, 24))
        log_shared = compute_log_p(slice(0, 24))
        return np.logaddexp(np.log(prior) + log_shared, np.log(1 - prior) + log_separate).mean()

    parameters, history = mixture_em.train_mixture(make_patches(outputs))
    prior, covariance = mixture_em.unpack_parameters(parameters)
    maximum = compute_log_likelihood(prior, covariance)
    assert maximum == pytest.approx(history[-1], abs=1e-5)
    cross = np.zeros((24, 24))
    cross[:8, 8:] = rng.normal(0, 0.005, (8, 16))
    changes = [(0.01, 0), (0, 0.01 * covariance), (0, cross + cross.T), (0, 0.005 * np.eye(24))]
    for sign in (1, -1):
        for prior_change, covariance_change in changes:
            perturbed = prior + sign * prior_change, covariance + sign * covariance_change
            assert compute_log_likelihood(*perturbed) < maximum


def test_train_mixture_recovers_parameters_with_monotonic_likelihood(rng):
    parameters, history = mixture_em.train_mixture(make_patches(simulate_outputs(rng, 30_000)))
    prior, covariance = mixture_em.unpack_parameters(parameters)
    assert np.diff(history).min() >= 0
    assert prior == pytest.approx(PRIOR, abs=0.015)
    assert np.linalg.norm(covariance - COVARIANCE) < 0.03 * np.linalg.norm(COVARIANCE)


def test_run_em_step_treats_counts_and_symmetry_as_duplicates(rng):
    outputs, counts = simulate_outputs(rng, 1000), rng.integers(3, size=1000)
    repeated = np.repeat(outputs, counts, axis=0)
    copies = make_patches(
        np.concatenate([repeated @ mirror.T for mirror in make_symmetry_matrices()])
    )
    weighted = mixture_em.Patches(outputs, counts.astype(float), symmetric=True)
    actual, expected = (
        mixture_em.run_em_step(patches, mixture_em.initialize_parameters(patches))
        for patches in (weighted, copies)
    )
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)
    np.testing.assert_allclose(actual.end, expected.end, atol=1e-10)


@pytest.mark.parametrize("orientation", [0, 1])
def test_make_symmetry_matrices_matches_image_reflections(rng, orientation):
    filters = make_unit_filters(5, 8.3)[orientation]
    image = rng.random(filters.shape[1:])
    along, across = [(image[::-1], image[:, ::-1]), (image[::-1, ::-1].T, image.T)][orientation]
    outputs = np.tensordot([image, along, across, image[::-1, ::-1]], filters, ((1, 2), (1, 2)))
    np.testing.assert_allclose(make_symmetry_matrices() @ outputs[0], outputs, atol=1e-12)


def test_fit_mixture_on_white_noise_gives_overlap_and_shared_mixer(rng):
    fit = fitting.fit_mixture(rng.normal(0.5, 0.1, (600, 600)), patches=10_000, period=4)
    # Two Gaussian envelopes of sigma 0.56 periods, 1.5 periods apart.
    overlap = np.exp(-(1.5**2) / (4 * 0.56**2))
    np.testing.assert_allclose(compute_overlap_correlation(fit), overlap, atol=0.01)
    correlation = compute_ring_correlation(fit["joint_covariance"].values)
    np.testing.assert_allclose(correlation, overlap, atol=0.03)
    assert get_shared_prior(fit) > 0.95


def test_compute_ring_correlation_is_phase_invariant():
    covariance = 4 * np.eye(24)
    phase_shift = np.array([[0.6, -0.8], [0.8, 0.6]])
    covariance[:2, 12:14], covariance[12:14, :2] = 1.2 * phase_shift, 1.2 * phase_shift.T
    np.testing.assert_allclose(compute_ring_correlation(covariance), 0.3 * np.eye(8)[2])


def test_fit_mixture_without_symmetry_fits_each_orientation(rng):
    image = rng.normal(0.5, 0.02, (300, 300)) + rng.normal(0, 0.02, 300)  # Vertical streaks.
    fit = fitting.fit_mixture(image, patches=4000, symmetric=False)
    end_correlation = compute_ring_correlation(fit["joint_covariance"].values)[:, 0]
    assert end_correlation[2] > 0.8
    assert end_correlation[[0, 1, 3]].max() < 0.3
    assert len(report.mixture_figure(fit).axes[0].lines) == 4


def test_fit_mixture_scrambling_increases_shared_prior(five_photographs):
    image = five_photographs[1]
    natural, null = (fitting.fit_mixture(image, patches=4000, scrambled=s) for s in (False, True))
    assert get_shared_prior(natural) < 0.7 < 0.8 < get_shared_prior(null)
    assert "scrambled phases" in report.mixture_section(null).introduction


@pytest.mark.parametrize("region", ["clipped", "transparent"])
def test_fit_mixture_excludes_and_reports_unusable_region(rng, region):
    image = rng.normal(0.5, 0.1, (300, 400))
    region_mask = np.zeros(image.shape, bool)
    region_mask[50:250, 100:300] = True
    masked_images = {
        "clipped": np.where(region_mask, 1, image),
        "transparent": np.dstack([image, ~region_mask]),
    }
    clean, fit = (
        fitting.fit_mixture(source, patches=8000, period=4)
        for source in (image, masked_images[region])
    )
    overlap_fraction = (200 + 24) ** 2 / ((300 - 24) * (400 - 24))
    assert clean["left_out"].item() == 0
    assert overlap_fraction <= fit["left_out"].item() < 0.75  # The region also has a margin.
    variances = [np.trace(result["joint_covariance"][0]) for result in (clean, fit)]
    assert variances[1] == pytest.approx(variances[0], rel=0.05)
    assert "of image 0" in report.mixture_section(fit).notes[0]


def test_fit_mixture_resumes_and_round_trips(five_photographs, tmp_path, monkeypatch):
    run_fit = partial(fitting.fit_mixture, five_photographs, patches=2000, resamples=3)
    with running(checkpoints=tmp_path / "work"):
        fit = run_fit()
        training_calls = []

        def record_training(*arguments):
            training_calls.append(arguments)
            return mixture_em.train_mixture(*arguments)

        monkeypatch.setattr(mixture_fit, "train_mixture", record_training)
        xr.testing.assert_identical(run_fit(), fit)
    assert len(training_calls) == 1
    assert fit["resampled_prior"].std("resample").min() > 0
    table = report.mixture_table(fit)
    assert ((table["low"] >= 0) & (table["low"] < table["high"]) & (table["high"] <= 1)).all()
    data.save_result(fit, tmp_path / "mixture.nc")
    xr.testing.assert_identical(data.load_result(tmp_path / "mixture.nc"), fit)


def test_fit_mixture_patch_count_is_independent_of_image_count(rng):
    images = list(rng.normal(0.5, 0.1, (1100, 20, 20)))
    fit = fitting.fit_mixture(images, patches=1000, period=3, resamples=0)
    assert fit["patches"] == fit.attrs["groups"] == 1000


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.tile(0.5 + 0.4 * np.sin(np.arange(200.0)), (200, 1)), {}, "regular|with contrast"),
        (np.random.default_rng(0).random((45, 45)), {}, "only 49 patches"),
        (np.eye(99), {"period": 2}, "period must be from 3 to 16"),
        (np.eye(99), {"spacing": 3}, "spacing, for a period of 6 px, must be from 4.5"),
        (np.eye(99), {"patches": 2000, "symmetric": False}, "patches must be from 4000"),
    ],
)
def test_fit_mixture_rejects_invalid_input(image, options, message):
    with pytest.raises(InputError, match=message):
        fitting.fit_mixture(image, **options)


def test_five_component_file_renders_report_and_requires_retraining():
    fit = data.load_result(FIVE_COMPONENT_PATH)
    section = report.mixture_section(fit)
    np.testing.assert_array_equal(section.items[1].rows["prior"], fit["prior"])
    assert "fit-mixture" in section.notes[0]
    with pytest.raises(InputError, match=r"five components.*fit-mixture"):
        models.flexible_units(fit)
