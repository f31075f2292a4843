"""DivisiveNormalization, normalize_layer and flexible_layer."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from surroundlab import InputError, cnn_probe, fitting, models
from surroundlab.cnn_probe import DivisiveNormalization


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def randomize_parameters(layer):
    layer.root_weight.data.normal_()
    layer.log_sigma2.data.normal_()
    return layer


def test_divisive_normalization_follows_its_equation():
    layer, maps = randomize_parameters(DivisiveNormalization(3, 3)), torch.randn(2, 3, 4, 5)
    weight, sigma2 = layer.weight.detach().numpy(), layer.sigma2.detach().numpy()
    padded, expected = np.pad(maps, [(0, 0), (0, 0), (1, 1), (1, 1)]), np.empty(maps.shape)
    for image, channel, row, column in np.ndindex(*maps.shape):
        pool = (weight[channel] * padded[image, :, row : row + 3, column : column + 3] ** 2).sum()
        expected[image, channel, row, column] = 1 / np.sqrt(sigma2[channel] + pool)
    np.testing.assert_allclose(layer(maps).detach(), maps.numpy() * expected, rtol=1e-5)


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize(("value", "sigma2"), [(300.0, 1.0), (0.0, 1e-9), (1e-4, 1e-9)])
def test_divisive_normalization_is_stable_in_half_precision(mixed, value, sigma2):
    layer = DivisiveNormalization(4, 1, sigma2=sigma2)
    maps = torch.full((1, 4, 2, 2), value, dtype=torch.float16)
    with torch.autocast("cpu", torch.float16, enabled=mixed):
        actual = (layer if mixed else layer.half())(maps).detach()
    assert actual.dtype == torch.float16
    np.testing.assert_allclose(actual, value / np.sqrt(sigma2 + value**2), rtol=2e-3)


def test_training_recovers_a_simulated_pool_from_zero_weights(rng):
    fit = fitting.fit_weights(list(rng.normal(size=(2, 2, 40, 40))), basis=None, window=3)
    layer, maps = DivisiveNormalization.from_fit(fit), torch.randn(8, 2, 12, 12)
    assert layer.weight[0, 1].max() < 1e-9
    target = maps / 0.5**0.5
    target[:, 0, :, :-1] = maps[:, 0, :, :-1] / (0.5 + 2 * maps[:, 1, :, 1:] ** 2).sqrt()
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        (layer(maps) - target).square().mean().backward()
        optimizer.step()
    true_weight = np.zeros((2, 2, 3, 3))
    true_weight[0, 1, 1, 2] = 2
    np.testing.assert_allclose(layer.weight.detach(), true_weight, atol=0.05)
    np.testing.assert_allclose(layer.sigma2.detach(), 0.5, atol=0.02)


def test_from_fit_reproduces_the_fitted_response(photographs):
    fit = fitting.fit_weights(photographs, window=3, neighbors="orientation")
    normalized = models.normalize(fit, photographs[0])
    coefficients = torch.tensor(normalized["coefficient"].data).float()
    actual = DivisiveNormalization.from_fit(fit)(coefficients)
    expected = normalized["response"].values
    np.testing.assert_allclose(actual.detach()[:, 1:-1, 1:-1] ** 2, expected[:, 1:-1, 1:-1], 1e-3)


def test_invalid_input_raises_specific_errors(photographs):
    with pytest.raises(InputError, match="window must be odd"):
        DivisiveNormalization(4, 4)
    with pytest.raises(InputError, match=r"\[batch, 4, row, column\], not \[2, 8, 8, 4\]"):
        DivisiveNormalization(4)(torch.ones(2, 8, 8, 4))
    fit = fitting.fit_weights(photographs, window=3, neighbors="scale")
    with pytest.raises(InputError, match="neighbors='space' or 'orientation'"):
        DivisiveNormalization.from_fit(fit)
    layer = cnn_probe.probe(nn.Sequential(nn.Conv2d(1, 4, 3)), "L1", input_size=24)
    with pytest.raises(InputError, match="too few for each to be pooled with 7 others"):
        cnn_probe.flexible_layer(layer, photographs)


@pytest.mark.parametrize("window", [3, 5])
def test_cone_matches_a_hook_for_a_near_zero_pool(window):
    """With 32 channels and a window of 3, Winograd's rounding would exceed a small pool."""
    layer = randomize_parameters(DivisiveNormalization(32, window))
    layer.log_sigma2.data[:] = -25
    network = nn.Sequential(nn.Conv2d(1, 32, 1, bias=False), layer, nn.Conv2d(32, 2, 12))
    units = cnn_probe.probe(network, "L2", input_size=20, mean=0.5, std=1, rectify=False)
    assert units.evaluation.startswith("on the receptive")
    images = 0.5 + (torch.rand(64, 20, 20) - 0.5) * torch.where(torch.arange(20) < 9, 1, 1e-3)
    outputs = []
    with network[2].register_forward_hook(lambda *call: outputs.append(call[2].detach())):
        network(images[:, None] - 0.5)
    expected = outputs[0][:, :, 4, 4]
    assert (units.respond(images) - expected).abs().max() < 1e-4 * expected.abs().max()


def build_identity_network():
    """Return a network whose channels are the image's red, green and blue."""
    network = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False))
    network[0].weight.data[:, :, 0, 0] = torch.eye(3)
    return network


def test_normalize_layer_recovers_a_cross_channel_pool(rng):
    """Red's variance follows blue's energy at dx = 0 and 1. Green is independent."""
    red, green, blue = np.abs(rng.normal(size=(3, 4, 64, 64)))
    red *= np.sqrt(0.05 + 0.5 * blue**2 + 0.25 * np.roll(blue, -1, axis=2) ** 2)
    images = list(np.stack([red, green, blue], -1) / 16)
    layer = cnn_probe.probe(build_identity_network(), "L1", input_size=64)
    units = cnn_probe.normalize_layer(layer, images, window=3, partners=1)
    assert units.members[0].tolist() == [0, 2]
    true_weight = np.zeros((2, 3, 3))
    true_weight[1, 1, 1:] = 0.5, 0.25
    np.testing.assert_allclose(units.fit["weight"][0], true_weight, atol=0.03)

    stimuli = torch.rand(5, 3, 3, 3)
    expected = DivisiveNormalization.from_fit(units)(stimuli.permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(units.respond(stimuli), expected[:, :, 1, 1], rtol=1e-4)
    np.testing.assert_allclose(units.respond(stimuli, [2, 0]), expected[:, [2, 0], 1, 1], rtol=1e-4)
    refitted = cnn_probe.normalize_layer(layer, images, window=3, partners=1, c50=0.4)
    np.testing.assert_allclose(units.at_c50(0.4).respond(stimuli), refitted.respond(stimuli), 1e-5)


@pytest.fixture(scope="module")
def pixel_channels():
    """Each of 9 channels reads one pixel of a 3 x 3 block, so that maps can be simulated."""
    network = nn.Sequential(nn.Conv2d(1, 9, 3, 3)).double()
    network[0].weight.data[:] = torch.eye(9).view(9, 1, 3, 3)
    network[0].bias.data[:] = 0.001
    return cnn_probe.probe(network, "L1", input_size=312, mean=0.5, std=1)


def simulate_image(rng, mixers):
    """Return Gaussian noise times one of `mixers` for each block of 3 x 3 px."""
    return 0.5 + 0.01 * np.kron(mixers, np.ones((3, 3))) * rng.normal(size=(312, 312))


@pytest.fixture(scope="module")
def flexible(pixel_channels):
    """Mixers are drawn per position in one image of four, and per region in the others."""
    rng = np.random.default_rng(0)
    mixers = [np.kron(rng.rayleigh(size=(2, 2)), np.ones((52, 52))) for _ in range(3)]
    images = [simulate_image(rng, mixer) for mixer in (*mixers, rng.rayleigh(size=(104, 104)))]
    return cnn_probe.flexible_layer(pixel_channels, images, window=5)


def test_flexible_layer_recovers_the_shared_prior(flexible):
    # The fourth image's rings have no common mixer, so some patches are classified as shared.
    np.testing.assert_allclose(flexible.shared_prior, 0.8, atol=0.08)
    assert (flexible.field.diameter, flexible.name) == (15, "Sequential@L1+flexible")


def test_flexible_layer_follows_its_equation(flexible, rng):
    """The reference integrates SciPy's normal densities over the mixer."""
    unit, images = 4, 0.5 + 0.02 * rng.normal(size=(6, 15, 15))
    images[:3] = 0.5 + (images[:3] - 0.5) * np.pad(np.ones((3, 3)), 6, constant_values=0.4)
    images[:, 7, 7] = 0.53
    maps = (images - 0.5).reshape(6, 5, 3, 5, 3).transpose(0, 2, 4, 1, 3).reshape(6, 9, 5, 5)
    members = flexible.members[unit]
    ring = [(2, 4), (1, 3), (0, 2), (1, 1), (2, 0), (3, 1), (4, 2), (3, 3)]
    on_ring = [maps[:, channel, *position] for position, channel in product(ring, members[:2])]
    x = np.column_stack([maps[:, members, 2, 2], *on_ring])
    mixers = np.linspace(0.01, 8, 120)

    def integrate_mixer(group):
        signal = flexible.covariance[unit][group, group]
        joint, estimates = [], []
        for v in mixers:
            total = v**2 * signal + 0.1 * np.diag(signal.diagonal())
            joint.append(
                stats.multivariate_normal(cov=total).pdf(x[:, group]) * stats.rayleigh.pdf(v)
            )
            estimates.append((v * signal @ np.linalg.solve(total, x[:, group].T))[0])
        return np.sum(joint, 0) * np.diff(mixers)[0], np.average(estimates, 0, joint)

    (joint_evidence, joint_mean), (center_evidence, center_mean), (ring_evidence, _) = map(
        integrate_mixer, [slice(24), slice(8), slice(8, 24)]
    )
    prior = flexible.shared_prior[unit]
    separate = (1 - prior) * center_evidence * ring_evidence
    shared = prior * joint_evidence / (prior * joint_evidence + separate)
    assert shared.min() < 0.5 < shared.max()
    expected = 0.001 + flexible.scale[unit] * (shared * joint_mean + (1 - shared) * center_mean)
    np.testing.assert_allclose(flexible.respond(images)[:, unit], expected, rtol=1e-3)
    tensor = torch.tensor(images, requires_grad=True)
    responses = flexible.respond(tensor, [unit])
    np.testing.assert_allclose(responses.detach()[:, 0], expected, rtol=1e-3)
    assert responses.requires_grad
    assert replace(flexible, scale=2 * flexible.scale).fingerprint != flexible.fingerprint


def test_untrained_control_resets_divisive_normalization():
    trained = nn.Sequential(
        nn.Conv2d(3, 4, 3), randomize_parameters(DivisiveNormalization(4, 3, sigma2=0.5))
    )
    layer = cnn_probe.load_network(trained, untrained=True).module[1]
    np.testing.assert_allclose(layer.weight, 1 / 36, rtol=1e-6)
    np.testing.assert_allclose(layer.sigma2, 0.5, rtol=1e-6)


def test_normalize_layer_ignores_van_hateren_exposure(tmp_path):
    layer = cnn_probe.probe(nn.Sequential(nn.Conv2d(3, 4, 3)), "0", input_size=32)
    scene = np.kron(np.random.default_rng(0).integers(100, 200, (32, 48)), np.ones((32, 32)))
    scene.astype(">u2").tofile(tmp_path / "dim.iml")
    dim, rescaled = (
        cnn_probe.normalize_layer(layer, [image], window=3).sigma2
        for image in (tmp_path / "dim.iml", scene * 0.5 / scene.mean())
    )
    np.testing.assert_allclose(dim, rescaled, rtol=1e-3)
    with pytest.raises(InputError, match=r"0\.\.1"):
        cnn_probe.normalize_layer(layer, [scene], window=3)
