"""Whole-image feature maps of the standard model and of fitted normalization weights.

Each model is repeated at several scales. A map holds the square root of the model's response, which
is an amplitude, as a layer's activation is.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import fft

from surroundlab.base.arrays import Array, convert_like, get_namespace, is_tensor
from surroundlab.base.feature_maps import (
    NO_FAR_POOL,
    NO_NORMALIZATION,
    FeatureMaps,
    crop_with_gray,
    make_gaussian_weights,
    resample_maps,
)
from surroundlab.base.population import GRAY
from surroundlab.models.energy import compute_pool, compute_response
from surroundlab.statistics.luminance import apply_encoding
from surroundlab.statistics.scene_pools import FWHM, PERIOD, Channel, compute_gabor_profile

STRIDE = 4
PERIOD_FACTORS = (0.5, 1, 2, 4)
ORIENTATIONS = np.arange(0.0, 180, 15)
_MARGIN_IN_PERIODS, _SAMPLES_PER_PERIOD, _MAX_SPACING = 3, 2.5, 6
_MIN_ENERGY = 1e-12


def stack_amplitudes(responses: Sequence[dict[str, Array]]) -> FeatureMaps:
    """Join each scale's responses, keyed by control or by ``""``, as amplitudes at `STRIDE`."""
    xp = get_namespace(responses[0][""])
    maps = {
        name: xp.concatenate([scale[name] for scale in responses], 1).clip(_MIN_ENERGY) ** 0.5
        for name in responses[0]
    }
    return FeatureMaps(maps.pop(""), STRIDE, (0, 0), maps)


@lru_cache(maxsize=64)
def _make_passbands(period: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return FFT indices ``[axis, orientation, index]`` around each Gabor's peak, and its gain."""
    spacing = min(period / _SAMPLES_PER_PERIOD, _MAX_SPACING)
    length = min(fft.next_fast_len(int(side / spacing), real=True), side)
    angles = np.deg2rad(ORIENTATIONS)
    peaks = np.rint(-side / period * np.array([np.cos(angles), np.sin(angles)])).astype(int)
    indices = (peaks[..., None] + np.arange(length) - length // 2) % side
    gains = [
        Channel(compute_gabor_profile, period, angle).gain((side, side))[np.ix_(rows, columns)]
        for angle, rows, columns in zip(ORIENTATIONS, *indices, strict=True)
    ]
    return indices, np.array(gains)


def compute_standard_maps(
    images: Array,
    *,
    widths: tuple[float, float],
    kappas: tuple[float, float],
    octave_weights: dict[float, float],
    c50: float,
    beta: float,
    far_gain: float,
    exponent: float,
) -> FeatureMaps:
    """Return `standard_units` at 12 orientations and 4 scales, on images padded with gray.

    `widths` and `kappas` are those of the near and far pools. `octave_weights` has each pooled
    frequency's weight, by its octaves above the unit's.
    """
    xp, contrast = get_namespace(images), images / GRAY - 1
    transforms: Any = xp.fft if is_tensor(images) else fft
    centers = [np.arange(0, length, STRIDE) for length in images.shape[1:]]
    pool_count, unit_octaves = 2 if far_gain else 1, -np.log2(PERIOD_FACTORS)
    differences = np.deg2rad(ORIENTATIONS[:, None] - ORIENTATIONS)
    tuning = np.exp(np.multiply.outer(kappas, np.cos(2 * differences)))
    preferred = 0.0  # Each pool's response to the preferred grating.
    for octave, weight in octave_weights.items():
        across, along = (f(differences[0]) / 2**octave for f in (np.cos, np.sin))
        gains = compute_gabor_profile(across, along), compute_gabor_profile(-across, along)
        preferred = preferred + weight * tuning[:, 0] @ np.hypot(*gains) ** 2
    tuning /= np.reshape(preferred, (2, 1, 1))

    drives, pools = {}, {unit: [0.0] * pool_count for unit in unit_octaves}
    for band in np.unique(np.add.outer(unit_octaves, list(octave_weights))):
        period = PERIOD / 2**band
        side = fft.next_fast_len(int(max(images.shape[1:]) + _MARGIN_IN_PERIODS * period), True)
        (rows, columns), gain = _make_passbands(period, side)
        spectra = transforms.fft2(contrast, (side, side))
        spectrum = xp.stack([image[rows[..., None], columns[:, None]] for image in spectra])
        spectrum = spectrum * convert_like(gain / side**2, contrast)
        length = gain.shape[-1]
        if band in pools:  # An inverse DFT at `centers` only. The omitted carrier is a phase.
            waves = [np.exp(2j * np.pi * np.outer(c, np.arange(length)) / side) for c in centers]
            drives[band] = abs(resample_maps(spectrum, *waves))
        output = transforms.ifft2(spectrum, norm="forward")
        energy, spacing = output.real**2 + output.imag**2, side / length
        for unit, index in np.ndindex(len(PERIOD_FACTORS), pool_count):
            if weight := float(octave_weights.get(band - unit_octaves[unit], 0)):
                sigma = widths[index] * PERIOD * PERIOD_FACTORS[unit] / np.sqrt(2 * FWHM)
                windows = [_make_window(c, spacing, side, sigma) for c in centers]
                pools[unit_octaves[unit]][index] += weight * resample_maps(energy, *windows)

    responses = []
    for unit, summed in pools.items():
        near, *far = map(mix_channels, tuning, summed, strict=False)
        variants = {"": near, NO_NORMALIZATION: 0}
        if far:
            variants |= {"": compute_pool(near, far[0], far_gain), NO_FAR_POOL: near}
        respond = partial(compute_response, drives[unit], c50=c50, beta=beta, exponent=exponent)
        responses.append({name: respond(pool) for name, pool in variants.items()})
    return stack_amplitudes(responses)


def _make_window(centers: np.ndarray, spacing: float, side: int, sigma: float) -> np.ndarray:
    """Return unit-area Gaussians ``[center, sample]``. Half of the margin precedes pixel 0."""
    start = (centers[-1] - side) / 2
    positions = (np.arange(round(side / spacing)) * spacing - start) % side + start
    distances = (positions - centers[:, None]) / sigma
    return np.exp(-(distances**2) / 2) * spacing / (sigma * np.sqrt(2 * np.pi))


def mix_channels(weights: np.ndarray, maps: Array) -> Array:
    """Apply `weights` ``[target, source]`` to the channels of `maps`."""
    return (convert_like(weights, maps) @ maps.reshape(*maps.shape[:2], -1)).reshape(maps.shape)


def compute_normalization_maps(units: Any, images: Array) -> FeatureMaps:
    """Return `NormalizationUnits` at every position, on images reduced by 1, 2 and 4."""
    xp, size = get_namespace(images), units.field.shape[0]
    transforms: Any = xp.fft if is_tensor(images) else fft
    blank = apply_encoding(convert_like(np.array(GRAY), images), units.luminance, GRAY)
    bands = np.union1d(units.bands, np.flatnonzero(units.pool.any((0, 2, 3))))
    is_driven = (units.bands[:, None] == bands)[..., None, None]
    kernels = np.stack([units.drive[:, None] * is_driven, units.pool[:, bands]])
    responses = []
    for scale in (1, 2, 4):
        reduced = images
        if scale > 1:
            blurs = (make_gaussian_weights(n, np.r_[:n:scale], scale / 2) for n in images.shape[1:])
            reduced = resample_maps(images, *blurs)
        rows, columns = reduced.shape[1:]
        padded = crop_with_gray(reduced, np.full(2, -(size // 2)), (rows + size, columns + size))
        outputs = units.basis.filter(apply_encoding(padded, units.luminance, GRAY) - blank, bands)
        energy = xp.stack([sum(part * part for part in parts) for parts in outputs], 1)
        shape = [fft.next_fast_len(length, real=True) for length in energy.shape[2:]]
        gains = transforms.rfft2(convert_like(kernels, energy), shape).conj()
        sums = xp.einsum("ibrc,subrc->siurc", transforms.rfft2(energy, shape), gains)
        step = STRIDE // scale
        drive, pool = transforms.irfft2(sums, shape)[..., :rows:step, :columns:step].clip(0)
        sigma2 = convert_like(units.sigma2[:, None, None], pool)
        responses.append({"": drive / (sigma2 + pool)})
        if units.pool.any():
            responses[-1][NO_NORMALIZATION] = drive / sigma2
    return stack_amplitudes(responses)
