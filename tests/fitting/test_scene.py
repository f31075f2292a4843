"""The scene model's fit, against SciPy and simulated images."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import fft, ndimage, optimize

from surroundlab import InputError, data, fitting, observers, report, running
from surroundlab.data.images import encode_png
from surroundlab.fitting import scene_fit
from surroundlab.fitting.photographs import Photograph
from surroundlab.fitting.scene_fit import fit_pool
from surroundlab.statistics import scene_pools


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_fit_pool_matches_scipy_and_recovers_weights(seed):
    rng = np.random.default_rng(seed)
    design = np.column_stack([rng.lognormal(0, 1.5, (6000, 3)), np.ones(6000)])
    true_parameters = np.array([0.6, 0, 0.2, 0.1])
    energy = design @ true_parameters * rng.exponential(size=6000)
    actual, converged = fit_pool(energy, design, np.full(6000, 1 / 6000))

    def compute_loss(parameters):
        return np.mean(np.log(design @ parameters) + energy / (design @ parameters))

    reference = optimize.minimize(compute_loss, np.full(4, 0.3), bounds=[(1e-9, None)] * 4)
    assert converged
    assert compute_loss(actual) <= reference.fun + 1e-6
    np.testing.assert_allclose(actual, true_parameters, atol=0.06)


def test_compute_band_energies_matches_subsampled_filter_outputs(rng):
    image = rng.normal(size=(201, 230))
    for channel in (1, 6):
        gain = scene_pools.CHANNELS[channel].gain(image.shape)
        expected = np.abs(fft.ifft2(fft.fft2(image) * gain))[::2, ::2] ** 2
        actual = scene_fit.compute_band_energies(image)[..., channel]
        interior, atol = np.s_[35:-35, 35:-35], 0.03 * expected.mean()
        np.testing.assert_allclose(actual[interior], expected[interior], 0.01, atol=atol)


def simulate_streaks(rng, along, across):
    """Return oriented noise with envelopes smoothed by the sigmas `along` and `across`, in px."""
    shape, image = (256, 256), 0
    down, right = fft.fftfreq(256)[:, None], fft.fftfreq(256)
    for index, degrees in enumerate(scene_pools.ORIENTATIONS):
        cos, sin = np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))
        u, v = along * (right * cos - down * sin), across * (down * cos + right * sin)
        lowpass = np.exp(-2 * np.pi**2 * (u**2 + v**2))
        envelope = fft.ifft2(fft.fft2(rng.normal(size=shape)) * lowpass).real
        gain = scene_pools.CHANNELS[index].gain(shape) ** 3
        carrier = fft.ifft2(fft.fft2(rng.normal(size=shape)) * gain).real
        image = image + carrier * np.exp(envelope / envelope.std())
    return 1 + image / np.abs(image).max()


@pytest.mark.parametrize(("along", "across", "direction"), [(24, 4, "ends"), (4, 24, "flanks")])
def test_fit_scene_recovers_simulated_anisotropy(rng, along, across, direction):
    images = [simulate_streaks(rng, along, across) for _ in range(6)]
    fit = fitting.fit_scene(images, luminance="linear", places=3000, resamples=20)
    fractions = fitting.scene_shares(fit).query("pool == 'inner'").set_index("level")
    assert fractions.loc[direction, "share"] > 0.7
    assert fractions.loc[direction, "share_low"] > 0.5
    assert fractions.loc[0, "share"] > 0.8
    assert fit["gain"].sel(pool="inner") > 0.3 > fit["null_gain"].sel(pool="inner")


def test_sample_rows_excludes_unusable_regions(rng):
    pixels = 1 + 0.1 * rng.normal(size=(300, 300))
    usable = np.ones(pixels.shape, bool)
    usable[:, 200:] = False
    pixels[:, 200:] = 3
    rows = scene_fit.sample_rows(Photograph(pixels, usable), 200, rng)
    unscrambled = rows[~rows["null"]]
    assert set(unscrambled["pool"]) == {0, 1, 2, 3}
    assert unscrambled["groups"].min() > 0.02 * np.median(unscrambled["groups"])
    assert unscrambled["energy"].max() < 100 * np.median(unscrambled["energy"])


def test_fit_scene_decodes_srgb_and_is_exposure_invariant(tmp_path):
    encoded = ndimage.zoom(data.read_image(data.sample_photographs()[6]), 0.6, order=1)
    (tmp_path / "encoded.png").write_bytes(encode_png(encoded, bits=16))
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    srgb_fit = fitting.fit_scene(tmp_path, places=1000)
    linear_fit = fitting.fit_scene(900 * linear, places=1000, luminance="linear")
    np.testing.assert_allclose(srgb_fit["weight"], linear_fit["weight"], atol=5e-3)


def test_fit_scene_resumes_and_loads_as_observer(tmp_path, monkeypatch):
    photographs = data.sample_photographs()[1:6]
    with running(checkpoints=tmp_path / "work"):
        fit = fitting.fit_scene(photographs, places=1000, resamples=3)
        monkeypatch.setattr(scene_fit, "compute_band_energies", None)
        assert fitting.fit_scene(photographs, places=1000, resamples=3).identical(fit)
    data.save_result(fit, tmp_path / "saved/scene.nc")
    observer = observers.load_observer(tmp_path / "saved", far_gain=2)
    assert (observer.uncertainty, len(observer.replicates.labels)) == ("images", 12)
    assert observer.assumptions["far_gain"] == 2
    null = observers.fitted_observer(observers.scrambled_fit(fit), far_gain=2)
    populations = observer.population, observer.control, null.population
    assert len({population.fingerprint for population in populations}) == 3
    assert "outer ring" in report.write_report(tmp_path / "page.html", fit).read_text("utf-8")


def test_fit_scene_rejects_images_too_small_for_outer_ring(rng):
    with pytest.raises(InputError, match="too small"):
        fitting.fit_scene(rng.random((100, 400)))
    with pytest.raises(InputError, match="outer pool needs"):
        fitting.fit_scene(rng.random((165, 165)))
