import numpy as np
import pytest
import pywt
from pyrtools.pyramids import SteerablePyramidFreq
from scipy import signal

from surroundlab import InputError
from surroundlab.statistics import make_basis, pool_mask
from surroundlab.statistics.bases import BASES


@pytest.mark.parametrize("name", BASES)
def test_decompose_grating_drives_matching_band(name):
    basis = make_basis(name, coarse=True)
    down, right = np.mgrid[:150, :150]
    for index, band in enumerate(basis.bands):
        angle = np.deg2rad(np.nan_to_num(band.orientation, nan=45))
        # Stripes at 45 degrees rise to the right on screen, where rows count downward.
        across = down * np.cos(angle) + right * np.sin(angle)
        grating = np.cos(2 * np.pi * across / basis.preferred_grating(index)[0])
        assert (basis.decompose(grating) ** 2).mean((1, 2)).argmax() == index, band.name


@pytest.mark.parametrize("name", BASES)
def test_decompose_equals_strided_correlation_with_aligned_kernels(name, rng):
    basis, image = make_basis(name, coarse=True), rng.random((91, 102))
    expected = np.array(
        [signal.correlate(image, kernel.conj(), "valid") for kernel in basis.kernels]
    )
    expected = expected[:, :: basis.stride, :: basis.stride]
    np.testing.assert_allclose(
        basis.decompose(image), np.abs(expected) if basis.is_complex else expected, atol=1e-12
    )
    centers = np.array([basis.compute_centroid(band) for band in range(len(basis.bands))])
    assert np.abs(centers - centers[0, 0]).max() <= basis.stride / 2 + 1e-6
    assert np.abs(basis.kernels.sum((1, 2))).max() < 1e-9


@pytest.mark.parametrize(
    ("wavelet", "level"), [("sym4", 2), ("haar", 1), ("db3", 3), ("bior4.4", 2)]
)
def test_decompose_wavelet_matches_pywavelets(wavelet, level, rng):
    image = rng.random((131, 150))
    actual = make_basis("wavelet", wavelet=wavelet, level=level).decompose(image)
    for band, expected in zip(actual, pywt.wavedec2(image, wavelet, level=level)[1], strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(expected, band.shape)
        assert np.abs(windows - band).max((2, 3)).min() < 1e-12


def test_decompose_steerable_matches_pyrtools(rng):
    image, basis = rng.standard_normal((128, 128)), make_basis("steerable")
    pyramid, margin = SteerablePyramidFreq(image, height=2, order=3).pyr_coeffs, basis.size // 4
    for band, index in zip(basis.decompose(image), (2, 1, 0, 3), strict=True):
        expected = pyramid[1, index][margin:, margin:][: len(band), : len(band)]
        assert np.sqrt(((band - expected) ** 2).mean()) < 0.05 * expected.std()


def test_pool_mask_selects_bands_by_neighbors():
    bands = make_basis("wavelet", coarse=True).bands

    def list_pooled_bands(neighbors, bands=bands):
        mask = pool_mask(bands, window=3, neighbors=neighbors)
        return np.flatnonzero(mask[0].any((1, 2))).tolist()

    kinds = ("space", "orientation", "scale", "all")
    assert list(map(list_pooled_bands, kinds)) == [[0], [0, 1, 2], [0, 3], [0, 1, 2, 3, 4, 5]]
    with pytest.raises(InputError, match="coarse=True"):
        list_pooled_bands("scale", bands[:3])
