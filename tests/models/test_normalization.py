import numpy as np
import plenoptic
import pytest
import torch

from surroundlab import experiments, fitting, models, stimuli
from surroundlab.models.front_ends import ILLUSTRATIVE
from surroundlab.statistics import make_basis
from surroundlab.statistics.bases import BASES
from tests import naive


def test_normalization_units_average_energies_over_grid_shifts(rng):
    basis, weights = make_basis("gabor", level=1), rng.random((1, 4, 3, 3))
    units = models.normalization_units(basis, [2], weights)
    image = rng.random(units.field.shape)
    # A box of two pixels around a pixel's center takes half of each neighbor.
    fractions, start = {-1: 0.25, 0: 0.5, 1: 0.25}, (len(image) - basis.get_min_image_size(3)) // 2
    energy = sum(
        a * b * basis.decompose(image[start + dy :, start + dx :])[:, :3, :3] ** 2
        for dy, a in fractions.items()
        for dx, b in fractions.items()
    )
    assert units.respond(image[None]).item() == pytest.approx(
        energy[2, 1, 1] / (units.sigma2[0] + (weights[0] * energy).sum())
    )


@pytest.mark.parametrize("c50", [0.05, 0.3])
def test_fitted_units_half_saturate_at_c50(assessed, c50):
    units = models.fitted_units(assessed, c50=c50)
    period, orientation = units.basis.preferred_grating(1)
    gratings = stimuli.describe_gratings(
        period=period, orientation=orientation, diameter=999, contrast=[c50, 1]
    )
    half, full = units.respond(stimuli.draw_gratings(units.field, gratings, 1)[:, 0], [1])[:, 0]
    assert half / (full * (1 + c50**2)) == pytest.approx(0.5, abs=0.01)


def test_wavelet_unit_is_centered_on_its_filter(assessed):
    units = models.fitted_units(assessed)
    size = units.field.shape[0]
    positions = np.arange(size // 2 - 16, size // 2 + 17)
    lines = np.full((len(positions), size, size), 0.5)
    lines[np.arange(len(positions)), positions] = 1
    drive = units.energies(lines, np.array([0]))[0][:, 0]
    assert positions @ drive / drive.sum() == pytest.approx(units.field.center[0], abs=1e-6)


def test_fitted_units_on_tensors_match_arrays_and_finite_differences(assessed, rng):
    units = models.fitted_units(assessed)
    images = rng.random((2, *units.field.shape))
    tensor = torch.tensor(images, requires_grad=True)
    responses = units.respond(tensor)
    np.testing.assert_allclose(responses.detach(), units.respond(images))
    responses[0, 0].backward()
    step = 1e-6 * rng.standard_normal(images.shape)
    change = (units.respond(images + step) - units.respond(images - step))[0, 0] / 2
    assert (tensor.grad.numpy() * step).sum() == pytest.approx(change, rel=1e-5)


def test_normalize_matches_design_matrix(assessed, photographs):
    x, y = naive.make_design_matrix(make_basis().decompose(photographs[0])[1], 7)
    actual = models.normalize(assessed, photographs[0])["response"].sel(band="vertical")
    np.testing.assert_allclose(actual.values.ravel(), y / (x @ naive.as_parameters(assessed, 1)))


@pytest.mark.parametrize(
    ("basis", "luminance"),
    list(zip(BASES, ["log", "srgb", "linear", "log", "linear"], strict=True)),
)
def test_normalization_module_matches_normalize(photographs, basis, luminance):
    image = photographs[1][:100, :111]
    fit = fitting.fit_weights(
        image, basis=basis, window=3, neighbors="scale", luminance=luminance, method="ls"
    )
    actual = models.NormalizationModule(fit)(torch.tensor(image)[None, None])[0]
    expected = models.normalize(fit, image)["response"]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


def test_plenoptic_synthesizes_metamer(assessed, photographs):
    image = torch.tensor(photographs[1][:72, :72], dtype=torch.float32)[None, None]
    torch.manual_seed(0)
    metamer = plenoptic.Metamer(image, models.NormalizationModule(assessed))
    metamer.synthesize(40)
    assert metamer.losses[-1] < 0.3 * metamer.losses[0]


def test_curve_units_size_tuning_follows_rog():
    values = {"kc": 100, "ks": 2, "wc": 4, "ws": 7}
    tuning = experiments.size_tuning(models.curve_units("rog", values))
    periods = tuning["diameter"].values / 6
    is_large = periods > 5
    expected = models.curve_model("rog").response(periods[is_large], **values)
    np.testing.assert_allclose(tuning["size_response"][0, is_large], expected, rtol=0.12)


def test_curve_units_front_end_recovers_contrasts():
    units, values = models.curve_units("multiplicative"), ILLUSTRATIVE["multiplicative"]
    grating = stimuli.describe_gratings(period=6, orientation=90, diameter=999, contrast=0.3)
    actual = units.respond(stimuli.draw_gratings(units.field, grating)[0])
    expected = models.curve_model("multiplicative").response(0.3, 0.3, **values)
    np.testing.assert_allclose(actual, expected, rtol=0.01)
