"""Populations' responses against closed forms, and against reference implementations.

The references build their filters and gratings without any code from the package.
"""

import numpy as np
import pytest
from scipy import signal, special

from surroundlab import InputError, models, stimuli

PERIOD = 4
SIGMA = 0.56 * PERIOD
VERTICAL = 90


def make_coordinates(radius, degrees):
    """Return each pixel's offset from the center, along and across stripes at `degrees`."""
    down, right = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    cos, sin = np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))
    return right * cos - down * sin, -down * cos - right * sin


def make_gabor(radius, degrees, aspect=1.0):
    """Return a zero-mean quadrature pair, whose modulus is its preferred grating's amplitude."""
    along, across = make_coordinates(radius, degrees)
    envelope = np.exp(-(across**2 + (aspect * along) ** 2) / (2 * SIGMA**2))
    envelope /= envelope.sum()
    kernel = 2 * envelope * np.exp(2j * np.pi * across / PERIOD)
    return kernel - envelope * kernel.sum()


def draw_grating(size, degrees, contrast=1.0, phase=0.0):
    _, across = make_coordinates(size // 2, degrees)
    return 0.5 + 0.5 * contrast * np.cos(2 * np.pi * across / PERIOD + phase)


def compute_reference_inhibition(image, alpha):
    """Return ``[E - alpha H]+`` for a vertical complex cell at the center of `image`."""
    angles = 22.5 * np.arange(8)
    kernels = [make_gabor(14, degrees, aspect=0.5) for degrees in angles]
    energies = np.abs([signal.correlate(image, kernel, "valid") for kernel in kernels])
    difference = np.abs(angles[energies.argmax(0)] - VERTICAL)
    weighted = energies.max(0) * np.exp(-(difference**2) / (2 * 60**2))

    middle = len(weighted) // 2
    along, across = make_coordinates(middle, VERTICAL)

    def make_gaussian(sigma):
        return np.exp(-(across**2 + 0.25 * along**2) / (2 * sigma**2)) / (2 * np.pi * sigma**2)

    ring = np.maximum(make_gaussian(4 * SIGMA) - make_gaussian(SIGMA), 0)
    flanks = [ring * (across >= SIGMA), ring * (across <= -SIGMA)]
    inhibition = min(np.average(weighted, weights=flank) for flank in flanks)
    energy = energies[list(angles).index(VERTICAL), middle, middle]
    return max(energy - alpha * inhibition, 0)


@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_inhibition_unit_matches_reference_implementation(photographs, alpha):
    unit = models.inhibition_unit(PERIOD, alpha)
    size = unit.field.shape[0]
    in_center = np.hypot(*make_coordinates(size // 2, 0)) <= 2 * PERIOD
    surrounds = [draw_grating(size, degrees, 0.5) for degrees in (0, 45, 90)]
    surrounds += [image[:size, :size] for image in photographs]
    images = np.where(in_center, draw_grating(size, VERTICAL), surrounds)
    expected = [compute_reference_inhibition(image, alpha) for image in images]
    assert min(expected) > 0
    np.testing.assert_allclose(unit.respond(images)[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("alpha", [0, 0.4, 1, 2])
def test_inhibition_unit_scales_full_grating_by_one_minus_alpha(alpha):
    unit, contrast = models.inhibition_unit(PERIOD, alpha), 0.6
    size = unit.field.shape[0]
    images = np.array([draw_grating(size, VERTICAL, contrast, phase) for phase in (0, 1, 2)])
    amplitude = contrast / 2
    np.testing.assert_allclose(unit.respond(images), max(1 - alpha, 0) * amplitude, atol=1e-3)


def test_inhibition_unit_requires_both_flanks():
    unit, uninhibited = models.inhibition_unit(PERIOD, 1), models.inhibition_unit(PERIOD, 0)
    size = unit.field.shape[0]
    _, across = make_coordinates(size // 2, VERTICAL)
    texture = draw_grating(size, VERTICAL)
    one_side = np.where(across > -PERIOD / 2, texture, 0.5)
    images = np.array([one_side, one_side[:, ::-1], texture])
    left, right, both = (unit.respond(images) / uninhibited.respond(images))[:, 0]
    assert left == pytest.approx(right, rel=1e-4)
    assert left > 0.9  # The filters blur a little energy into the blank flank.
    assert both < 0.01


@pytest.mark.parametrize(
    ("model", "values"),
    [("dog", {"Ke": 1, "Ki": 0.2, "a": 4, "b": 8}), ("rog", {"kc": 9, "ks": 2, "wc": 4, "ws": 8})],
)
def test_curve_units_match_size_equation(model, values):
    def compute_expected(x):
        center, surround = special.erf(x / 4), special.erf(x / 8)
        if model == "dog":
            return np.sqrt(np.pi) / 2 * (1 * 4 * center - 0.2 * 8 * surround)
        return 9 * center**2 / (1 + 2 * surround**2)

    units, sizes = models.curve_units(model, values), np.array([4.0, 5, 6, 8, 99])
    images = stimuli.draw_design({"diameter": sizes}, units.field)[:, 0]
    *discs, whole_field = units.respond(images)[:, 0]
    # The front end's Gabor blurs a disc's edge, and its mechanisms end at a diameter of 10.
    np.testing.assert_allclose(discs, compute_expected(sizes[:-1]), rtol=0.1)
    assert whole_field == pytest.approx(compute_expected(10), rel=0.002)


def test_curve_units_error_names_missing_parameter():
    with pytest.raises(InputError, match="needs a value for kc"):
        models.curve_units("rog", {"ks": 2})
