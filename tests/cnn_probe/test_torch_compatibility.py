"""Fallbacks for torch's private and experimental names, and isolation from precision flags."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.fx.experimental import proxy_tensor

from surroundlab import Field, FunctionPopulation, InputError, cnn_probe, experiments, models
from surroundlab.base.arrays import use_full_precision
from surroundlab.cnn_probe._cone import convolution, cpu_convolution, tracing

backends = torch.backends


@pytest.mark.skipif(not backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("change", ["missing", "other values"])
def test_changed_onednn_operators_fall_back_to_conv2d(change, monkeypatch, request, caplog):
    request.addfinalizer(cpu_convolution.has_onednn_operators.cache_clear)
    cpu_convolution.has_onednn_operators.cache_clear()
    original = torch.ops.mkldnn._convolution_pointwise
    changed = None if change == "missing" else lambda *args: original(*args[:7], "none", [], "")
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", changed)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 7))
    units = cnn_probe.probe(network, "L2", input_size=9, rectify=False)
    assert units.evaluation.startswith("on the receptive")
    images = torch.rand(4, 9, 9, 3, requires_grad=True)
    actual, expected = units.respond(images), network(images.permute(0, 3, 1, 2))[:, :, 0, 0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), images) for y in (actual, expected)))
    assert caplog.text.count("run through conv2d") == 1


class FakeCudaTensor(torch.Tensor):
    is_cpu, is_cuda = False, True


@pytest.mark.parametrize("build", ["cuda", "rocm", "missing", "other values"])
def test_convolution_uses_cudnn_only_if_it_works(build, monkeypatch, request, caplog):
    request.addfinalizer(convolution.supports_split_precision.cache_clear)
    convolution.supports_split_precision.cache_clear()
    scale = 2 if build == "other values" else 1
    cudnn = Mock(side_effect=lambda maps, weight, *_, **__: scale * torch.conv2d(maps, weight))
    monkeypatch.setattr(torch, "cudnn_convolution", None if build == "missing" else cudnn)
    monkeypatch.setattr(torch.version, "hip", "7.0" if build == "rocm" else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))  # H100 or MI250.
    torch.manual_seed(0)
    maps, weight, bias = torch.randn(2, 64, 5, 5), torch.randn(4, 64, 3, 3), torch.randn(4)
    operation = convolution.Convolution(weight, bias, (1, 1), (1, 1), 1)
    actual = operation(maps.as_subclass(FakeCudaTensor))
    assert (actual - torch.conv2d(maps, weight, bias)).abs().max() < 1e-3
    assert cudnn.call_count == {"cuda": 2, "other values": 1}.get(build, 0)  # One verifies it.
    assert ("run through conv2d" in caplog.text) == (build in ("missing", "other values"))


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (proxy_tensor, "make_fx", None),
        (torch.fx.Node, "normalized_arguments", None),
        (tracing, "_BATCH_NORMS", ()),  # As if torch renamed the operators.
    ],
)
def test_changed_tracing_falls_back_to_whole_images(owner, name, replacement, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    units, images = cnn_probe.probe(network, "L1", input_size=9), torch.rand(2, 9, 9, 3)
    assert units.evaluation.startswith("on whole images")
    expected = network(images.permute(0, 3, 1, 2))[:, :, 3, 3].relu()
    torch.testing.assert_close(units.respond(images), expected)


def test_untrained_attention_raises_without_private_reset_method(monkeypatch):
    attention = nn.MultiheadAttention(4, 1)
    assert cnn_probe.load_network(attention, untrained=True).module.in_proj_weight.isfinite().all()
    monkeypatch.delattr(nn.MultiheadAttention, "_reset_parameters")
    with pytest.raises(InputError, match="no reset_parameters method initializes in_proj_weight"):
        cnn_probe.load_network(attention, untrained=True)


def get_precision_flags(device):
    """Return the convolution and matmul flags, which are accessible without a GPU."""
    if device == "cuda":
        return [backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision]
    return [backends.mkldnn.conv.fp32_precision, backends.mkldnn.matmul.fp32_precision]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("is_global", [True, False])
def test_use_full_precision_overrides_and_restores_flags(device, is_global):
    defaults = get_precision_flags(device)
    matmul = backends.cuda.matmul if device == "cuda" else backends.mkldnn.matmul
    owner = backends if is_global else matmul
    original, owner.fp32_precision = owner.fp32_precision, "tf32"
    try:
        user_flags = get_precision_flags(device)
        with suppress(ZeroDivisionError), use_full_precision(device):
            inner_flags = get_precision_flags(device)
            raise ZeroDivisionError
        assert (inner_flags, get_precision_flags(device)) == (["ieee", "ieee"], user_flags)
    finally:
        owner.fp32_precision = original
    assert get_precision_flags(device) == defaults  # Inherited flags stay unset.


def test_probe_traces_under_cuda_precision_flags():
    """While the new flags are set, torch raises an error on reading its legacy ones."""
    with use_full_precision("cuda"):
        units = cnn_probe.probe(nn.Sequential(nn.Conv2d(3, 2, 3)), "L1", input_size=8, device="cpu")
    assert units.evaluation.startswith("on the receptive")


def test_use_full_precision_restores_flags_after_the_last_thread():
    defaults, entered, may_exit = get_precision_flags("cuda"), threading.Event(), threading.Event()

    def read_flags_later():
        with use_full_precision("cuda"):
            entered.set()
            may_exit.wait(60)
            return get_precision_flags("cuda")

    with ThreadPoolExecutor(1) as pool:
        with use_full_precision("cuda"):
            future = pool.submit(read_flags_later)
            entered.wait(60)
        may_exit.set()
    assert future.result() == ["ieee", "ieee"]
    assert get_precision_flags("cuda") == defaults != ["ieee", "ieee"]


def test_mps_device_receives_no_float64(assessed, monkeypatch):
    """A mock of `torch.tensor` records each dtype that is sent to the device."""
    make_tensor, dtypes = torch.tensor, set()

    def record_dtype(values, dtype=None, device=None):
        tensor = make_tensor(values, dtype=dtype)
        if device == "mps":
            dtypes.add(tensor.dtype)
        return tensor

    monkeypatch.setattr(torch, "tensor", record_dtype)
    field = Field.square(8, color=True, device="mps")
    units = FunctionPopulation(lambda images: images[:, 3, 4, :1] - images[:, 4, 2, :1], field)
    experiments.visualize(units, None, experiments.VisualizationSettings(2, natural_colors=True))
    dtypes |= {
        tensor.dtype for tensor in models.NormalizationModule(assessed).state_dict().values()
    }
    assert dtypes == {torch.float32, torch.bool}


class ThroughNumpy(nn.Module):
    def forward(self, images):
        return torch.tensor(images.detach().numpy()[:, 0, 3, 2:5])


def test_probe_falls_back_to_cpu_if_the_default_device_fails(monkeypatch, caplog):
    """The meta device simulates a GPU: NumPy can read neither."""
    monkeypatch.setattr("surroundlab.cnn_probe.layer_units.choose_device", lambda _: "meta")
    options, images = {"input_size": 8, "channels": 1}, torch.rand(2, 8, 8)
    units = cnn_probe.probe(ThroughNumpy(), "output", **options)
    torch.testing.assert_close(units.respond(images), images[:, 3, 2:5])
    assert "runs on the CPU and not on meta" in caplog.text
    with pytest.raises(InputError, match="runs on the CPU and not on meta"):
        cnn_probe.probe(ThroughNumpy(), "output", device="meta", **options)
