"""Every torch path on a GPU, against the CPU."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
import xarray as xr
from timm.models import SwinTransformer, VisionTransformer
from torch import nn
from torch.nn import functional

from surroundlab import (
    Field,
    InputError,
    cnn_probe,
    data,
    experiments,
    fitting,
    models,
    observers,
    stimuli,
)
from surroundlab.cnn_probe._cone.convolution import supports_split_precision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ("cpu", "cuda")


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert np.nanmax(np.abs(expected)) > 0
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.nanmax(np.abs(expected)))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return cnn_probe.load_network(torchvision.models.vgg11().features, mean=0.45, std=0.1)


def probe_devices(network, layer, **options):
    return [cnn_probe.probe(network, layer, device=device, **options) for device in DEVICES]


def test_draw_gratings_matches_cpu():
    gratings = stimuli.describe_gratings(
        period=7, diameter=[10, 12.5], orientation=30, inner=16, outer=40, position=45
    )
    cpu, cuda = (stimuli.draw_gratings(Field.square(41, device=name), gratings) for name in DEVICES)
    assert cuda.is_cuda
    assert_close(cuda.cpu(), cpu, 1e-6)


@pytest.mark.parametrize(
    ("name", "layer", "on_cone"),
    [
        ("vgg16", "L7", True),
        ("vgg16", "L13", True),
        ("resnet18", "layer2", True),
        ("tf_mobilenetv3_small_minimal_100", "blocks.1", True),
        ("convnext_atto", "stages.0", False),
    ],
)
def test_responses_and_gradients_match_cpu(name, layer, on_cone):
    torch.manual_seed(0)
    loaded = cnn_probe.load_network(timm.create_model(name), mean=0.45, std=0.25)
    images, results = torch.rand(40, 224, 224, 3), []
    images[20:, :108], images[20:, 116:] = 0.5, 0.5
    for units in probe_devices(loaded, layer, rectify=False):
        assert units.evaluation.startswith("on the receptive") == on_cone
        inputs = images[:4].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(units.respond(inputs).square().sum(), inputs)
        results.append([units.respond(images), units.respond(images[20:], [1, 5]), gradient])
    for cpu, cuda in zip(results[0][:2], results[1][:2], strict=True):
        assert_close(cuda, cpu)
    assert (results[1][2] - results[0][2]).norm() < 0.02 * results[0][2].norm()


def test_cudnn_backend_passes_its_verification():
    has_fast_tf32 = not torch.version.hip and torch.cuda.get_device_capability() in ((8, 0), (9, 0))
    assert supports_split_precision(torch.device("cuda")) == has_fast_tf32


def test_grating_experiments_and_layouts_match_cpu(network):
    results = []
    for units in probe_devices(network, "L3"):
        settings = replace(experiments.grating_settings(units.field, "quick"), least_variance=0)
        tuning = experiments.run_experiments(units, settings=settings, units=np.arange(24))
        results.append((tuning, experiments.layout_thresholds(units, tuning)))
    (cpu, cpu_layouts), (cuda, cuda_layouts) = results
    assert cpu["included"].any()
    np.testing.assert_array_equal(cuda["status"], cpu["status"])
    for name in ("peak", "size_response", "rotated_tuning", "contrast_response"):
        assert_close(cuda[name], cpu[name], 1e-3)
    np.testing.assert_allclose(
        cuda_layouts["threshold_ratio"], cpu_layouts["threshold_ratio"], rtol=0.01
    )


def test_user_precision_settings_are_preserved_and_ignored(network):
    images = torch.rand(64, 224, 224, 3)
    cpu, cuda = probe_devices(network, "L5")
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(cuda.respond(images), cpu.respond(images))
        test_draw_gratings_matches_cpu()
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_visualize_matches_cpu_and_is_deterministic(network):
    settings = experiments.VisualizationSettings(steps=100, diameter=14, permutations=0, exchange=0)
    layers = probe_devices(network, "L4", rectify=False)
    cpu, cuda, repeated = (
        experiments.visualize(units, np.arange(8), settings) for units in [*layers, layers[1]]
    )
    np.testing.assert_array_equal(cuda["picture"], repeated["picture"])
    assert_close(cuda["response"], cpu["response"], 0.1)
    assert_close(np.diag(layers[0].respond(cuda["picture"].values[:, 1])), cuda["response"][:, 1])


def test_search_surround_matches_cpu(network):
    results = []
    for units in probe_devices(network, "L3"):
        center = np.random.default_rng(0).random((*units.field.shape, 3))
        unit = int(units.respond(center[None]).argmax())
        results.append(experiments.search_surround(units, unit, center, 9, presentations=60))
    assert_close(results[1]["response"], results[0]["response"], 1e-2)


def backpropagate_sum(units, images):
    inputs = images.clone().requires_grad_()
    responses = units.respond(inputs)
    return responses.detach().cpu(), torch.autograd.grad(responses.sum(), inputs)[0].cpu()


@pytest.mark.parametrize(
    "normalize",
    [
        lambda *args: cnn_probe.normalize_layer(*args, window=3),
        lambda *args: cnn_probe.normalize_layer(*args, window=3, partners=2),
        cnn_probe.flexible_layer,
    ],
    ids=["own channel", "across channels", "flexible"],
)
def test_normalized_layers_match_cpu(normalize):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 5), nn.ReLU(), nn.Conv2d(8, 10, 3))
    layers = probe_devices(cnn_probe.load_network(network, input_size=64), "L2")
    images = torch.rand(6, 64, 64, 3)
    cpu, cuda = (
        backpropagate_sum(normalize(layer, data.sample_photographs()[:2]), images.to(device))
        for layer, device in zip(layers, DEVICES, strict=True)
    )
    for actual, expected in zip(cuda, cpu, strict=True):
        assert_close(actual, expected, 1e-3)


class DigitalTwin(nn.Module):
    """A core, and a readout with one position per neuron."""

    def __init__(self):
        super().__init__()
        self.core = nn.Sequential(
            nn.Conv2d(1, 32, 5, padding=2), nn.ELU(), nn.Conv2d(32, 32, 3, padding=1), nn.ELU()
        )
        self.register_buffer("rows", torch.tensor([10, 18, 25, 12]))
        self.register_buffer("columns", torch.tensor([10, 32, 53, 40]))
        self.features = nn.Parameter(torch.randn(32, 4))

    def forward(self, images):
        return (self.core(images - 0.5)[..., self.rows, self.columns] * self.features).sum(1)


class CpuOnlyNetwork(nn.Module):
    """Its filters are not a parameter or buffer, so `to` does not move them."""

    def __init__(self):
        super().__init__()
        self.filters = torch.randn(3, 1, 7, 7)

    def forward(self, images):
        return functional.conv2d(images - 0.5, self.filters)[:, :, 8, 20]


GRAY_INPUT = {"input_size": (36, 64), "channels": 1}


@pytest.mark.parametrize(
    ("build", "layer", "options"),
    [
        (DigitalTwin, "output", GRAY_INPUT),
        (lambda: VisionTransformer(64, 8, embed_dim=24, depth=2, num_heads=2), "blocks.1", {}),
        (
            lambda: SwinTransformer(64, 2, embed_dim=8, depths=(2,), num_heads=(1,), window_size=4),
            "layers.0",
            {},
        ),
    ],
    ids=["digital twin", "vit", "swin"],
)
def test_measured_fields_and_tuning_match_cpu(build, layer, options):
    torch.manual_seed(0)
    loaded = cnn_probe.load_network(build(), **options or {"input_size": 64})
    cpu, cuda = probe_devices(loaded, layer)
    assert cuda.field.measured.centers == cpu.field.measured.centers
    assert cuda.field.measured.reach == cpu.field.measured.reach
    assert_close(cuda.field.measured.diameters, cpu.field.measured.diameters, 0.01)
    settings = replace(experiments.grating_settings(cpu.field, "quick"), periods=(5, 8))
    expected, actual = (
        experiments.run_experiments(units, "preferred", settings=settings, units=range(4))
        for units in (cpu, cuda)
    )
    assert_close(actual["size_response"], expected["size_response"], 1e-3)


def test_probe_falls_back_for_a_cpu_only_network():
    network, images = CpuOnlyNetwork(), torch.rand(3, 36, 64)
    units = cnn_probe.probe(network, "output", rectify=False, **GRAY_INPUT)
    assert_close(units.respond(images), network(images[:, None]))
    with pytest.raises(InputError, match="runs on the CPU and not on cuda"):
        cnn_probe.probe(network, "output", device="cuda", **GRAY_INPUT)


def test_probe_accepts_cuda_modules_and_checkpoints(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 5), cnn_probe.DivisiveNormalization(8)).cuda()
    torch.save(network.state_dict(), tmp_path / "epoch.pt")
    images = torch.rand(4, 9, 9, 3)
    expected = deepcopy(network).cpu()(images.permute(0, 3, 1, 2))[:, :, 2, 2].detach()
    fresh = nn.Sequential(nn.Conv2d(3, 8, 5), cnn_probe.DivisiveNormalization(8))
    for source, weights in ((network, None), (fresh, tmp_path / "epoch.pt")):
        for units in probe_devices(source, "output", weights=weights, input_size=9, rectify=False):
            assert_close(units.respond(images), expected)
    assert network[0].weight.is_cuda


@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 1000])
def test_divisive_normalization_matches_cpu(precision, scale):
    torch.manual_seed(0)
    maps, results = (scale * torch.rand(4, 16, 12, 12)).to(precision).float(), []
    for device in DEVICES:
        layer = cnn_probe.DivisiveNormalization(16).to(device)
        mixed = device == "cuda" and precision is not None
        with torch.autocast(device, precision, mixed):
            output = layer(maps.to(device, precision if mixed else None))
        output.float().square().sum().backward()
        results.append([output.detach().float().cpu(), layer.root_weight.grad.cpu()])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, 0.02 if precision else 0.002)


@pytest.mark.parametrize("name", ["standard-far", "scene", "flexible"])
def test_built_in_models_accept_cuda_tensors(name):
    units = observers.load_observer(name).population
    images = torch.rand(3, *units.field.shape)
    cpu, cuda = (backpropagate_sum(units, images.to(device)) for device in DEVICES)
    for actual, expected in zip(cuda, cpu, strict=True):
        assert_close(actual, expected, 1e-3)


@pytest.fixture(scope="module")
def small_layers():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 12, 9), nn.ReLU(), cnn_probe.DivisiveNormalization(12, 15))
    loaded = cnn_probe.load_network(network, input_size=64, mean=0.5, std=0.1)
    return probe_devices(loaded, "output")


def test_predict_and_fit_table_match_cpu(small_layers):
    design = pd.DataFrame({"diameter": np.geomspace(0.3, 6, 10)})
    table = design.assign(
        response=models.curve_model("rog").response(design["diameter"], kc=60, ks=2, wc=0.6, ws=2)
    )
    cpu, cuda = (
        [
            experiments.predict(units, design)["response"],
            experiments.predict(units, images=data.sample_photographs()[:2])["response"],
            fitting.fit_table(table, [units], resamples=0, folds=0)["r2"],
        ]
        for units in small_layers
    )
    for actual, expected in zip(cuda, cpu, strict=True):
        assert_close(actual, expected, 1e-3)


def test_simulate_layouts_matches_cpu(small_layers):
    cpu, cuda = (experiments.simulate_layouts(units, readout="person") for units in small_layers)
    assert_close(cuda["threshold_ratio"], cpu["threshold_ratio"], 0.01)


def test_scoreboard_with_textures_matches_cpu(small_layers, rng):
    dims, families = ("sample", "row", "column"), []
    for size in np.linspace(0.04, 0.12, 7):
        noise = rng.normal(0, size, (4, 64, 64))
        variables = {"texture": (dims, 0.5 + size * np.sign(noise)), "noise": (dims, 0.5 + noise)}
        families.append(xr.Dataset(variables, attrs={"source": str(size)}))
    cpu, cuda = (
        experiments.scoreboard([experiments.examine(units, preset="quick", textures=families)])
        for units in small_layers
    )
    np.testing.assert_allclose(cuda["value"], cpu["value"], rtol=0.01, atol=0.005)


@pytest.mark.parametrize(
    "arguments",
    [
        "probe pan-alexnet --untrained --layers L2 --quick --units 16",
        "visualize pan-alexnet --untrained --layer L2 --units 0-1 --steps 20 --natural-colors",
    ],
)
def test_commands_finish_without_a_warning(arguments, tmp_path):
    """Their figures are drawn in forks of a process that holds the GPU."""
    command = [sys.executable, "-m", "surroundlab", *arguments.split(), "--out", tmp_path]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert (tmp_path / "report.html").exists(), errors
    assert "Warning" not in errors
    assert "CUDA" not in errors


def test_fitted_models_match_cpu(photographs):
    fit = fitting.fit_weights(photographs, window=5)
    units, module = models.fitted_units(fit), models.NormalizationModule(fit).cuda()
    images = np.random.default_rng(0).random((3, *units.field.shape))
    assert_close(units.respond(torch.tensor(images).float().cuda()).cpu(), units.respond(images))
    actual = module(torch.tensor(photographs[0]).float().cuda()[None, None])[0].cpu()
    assert_close(actual, models.normalize(fit, photographs[0])["response"])


def test_fit_encoding_matches_cpu(network):
    images = np.random.default_rng(0).random((80, 32, 32, 3))
    layers = probe_devices(network, "L2")
    maps = [layer.compute_feature_maps(images).values for layer in layers]
    assert_close(*maps)
    responses = maps[0][:, :, 5, 9] @ np.random.default_rng(1).random((len(layers[0].labels), 3))
    cpu, cuda = (
        fitting.fit_encoding(images, responses, layer, device=device)
        for layer, device in zip(layers, (None, "cuda"), strict=True)
    )
    assert_close(cuda["site"], cpu["site"])
    assert_close(cuda["predicted"], cpu["predicted"], 1e-2)


def test_synthesize_textures_converges_in_a_batch():
    source = data.sample_textures()[1]
    cpu, cuda = (
        stimuli.synthesize_textures(source, 2, size=128, device=device)[0] for device in DEVICES
    )
    # The loss of both is measured on the CPU.
    assert cuda["converged"].all()
    assert cuda["loss"].max() < 2 * cpu["loss"].max()
    assert np.abs(np.diff(cuda["texture"], axis=0)).mean() > 0.02
