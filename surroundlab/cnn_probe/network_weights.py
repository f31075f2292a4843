"""A network's weights: loaded from a checkpoint without running its code, or reinitialized."""

import pickle
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

from surroundlab.base.errors import InputError
from surroundlab.cnn_probe.layers import Network, StopForward, iter_activations, summarize_keys

_WRAPPER_NAMES = ("module", "_orig_mod")
"""The components that DataParallel and ``torch.compile`` insert into keys, at any depth."""
_PREFERRED_PREFIXES = ("state_dict_ema.", "model_ema.", "state_dict.", "model_state_dict.")
"""In order of precedence. The moving averages come first, as in timm's ``load_checkpoint``."""
_SAFE_GLOBALS_LOCK = threading.Lock()
_MAX_DISABLED_GAIN = 1e-3


class WeightsReport(NamedTuple):
    """The keys of the tensors that a network lacks and of those skipped, and any choice of set."""

    missing: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    choice: str = ""

    def describe(self) -> str:
        """Return the report in sentences, or ``""`` if the weights matched exactly."""
        sentences = [self.choice] if self.choice else []
        if self.skipped:
            sentences.append(f"Skipped {summarize_keys(self.skipped)}, which did not fit.")
        if self.missing:
            sentences.append(
                f"No weights were loaded for {summarize_keys(self.missing)}, so layers that depend "
                "on them cannot be probed."
            )
        return " ".join(sentences)


def split_checkpoint_part(weights: str | Path) -> tuple[Path, str | None]:
    """Split ``FILE#PART`` into the path and the key of one network in the file, or None."""
    file, separator, part = str(weights).rpartition("#")
    if not separator or Path(weights).is_file():
        return Path(weights).expanduser(), None
    return Path(file).expanduser(), part


def load_weights(
    module: nn.Module, weights: str | Path, omitted: Collection[str] = ()
) -> WeightsReport:
    """Load the tensors of the checkpoint `weights` that fit `module`, whatever their keys' prefix.

    The other tensors of `module` are invalidated. The file may also hold weights for the
    submodules `omitted`, which `module` was built without.
    """
    path, part = split_checkpoint_part(weights)
    module_state = dict(_iter_tensors(module.state_dict()))
    module_keys = list(module_state)
    checkpoint = dict(_iter_tensors(_read_checkpoint(path)))
    if len(set(map(_strip_wrappers, module_keys))) == len(module_keys):
        checkpoint = {_strip_wrappers(key): tensor for key, tensor in checkpoint.items()}
        key_map = {_strip_wrappers(key): key for key in module_keys}
    else:  # The network has a submodule that is itself named "module".
        key_map = {key: key for key in module_keys}
    if part is None:
        prefix, choice = _find_prefix(path, checkpoint, key_map)
    else:
        prefix, choice = f"{part}.".lstrip("."), ""
    selected = {k.removeprefix(prefix): v for k, v in checkpoint.items() if k.startswith(prefix)}
    state = {
        key_map.get(key, key): tensor
        for key, tensor in selected.items()
        if key.partition(".")[0] not in omitted
    }
    resized = [key for key in state if module_state.get(key, state[key]).shape != state[key].shape]
    fitting = {key: tensor for key, tensor in state.items() if key not in resized}
    absent, unexpected = module.load_state_dict(fitting, strict=False)
    # safetensors stores tied tensors under one of their keys.
    addresses = {module_state[key].data_ptr() for key in fitting if key in module_state}
    invalid = {
        key
        for key in module_keys
        if key in absent and module_state[key].data_ptr() not in addresses
    }
    file_order = [] if path.suffix == ".safetensors" else list(state)  # That format sorts keys.
    for key in unexpected:
        if key in state and state[key].is_floating_point():  # Others are counters or indices.
            invalid.update(_find_affected_keys(module, module_keys, key, file_order))
    missing = invalidate_tensors(module, invalid)
    if missing and all(tensor.isnan().all() for tensor in module.parameters()):
        mismatches = summarize_keys([*resized, *unexpected] or missing)
        raise InputError(
            f"{path}: is not a plain state dict for this network, and holds none: they differ in "
            f"{mismatches}. Save network.state_dict(), and name the architecture that it came "
            "from, if need be as my_file.py:factory"
        )
    return WeightsReport(missing, (*resized, *unexpected), choice)


def _find_affected_keys(
    module: nn.Module, module_keys: list[str], extra_key: str, file_order: list[str]
) -> list[str]:
    """Return the keys of `module` whose function may have changed by omitting `extra_key`.

    These are the keys of the innermost submodule that would contain it, as a stage of ResNet-18
    would contain a further block of ResNet-34. At the top level, they are those saved after it.
    """
    names = {_strip_wrappers(name) for name, _ in module.named_modules(remove_duplicate=False)}
    parent = _strip_wrappers(extra_key).rpartition(".")[0]
    while parent not in names:
        parent = parent.rpartition(".")[0]
    if parent:
        return [key for key in module_keys if _strip_wrappers(key).startswith(f"{parent}.")]
    return file_order[file_order.index(extra_key) :] if file_order else []


def invalidate_tensors(module: nn.Module, keys: Collection[str]) -> tuple[str, ...]:
    """Fill the floating-point tensors `keys` with NaN, and return their keys.

    Every layer that depends on one then returns NaN, for which `probe` raises an error.
    """
    state = dict(_iter_tensors(module.state_dict()))
    float_keys = tuple(key for key in state if key in keys and state[key].is_floating_point())
    for key in float_keys:
        state[key].fill_(torch.nan)
    return float_keys


def _strip_wrappers(key: str) -> str:
    return ".".join(component for component in key.split(".") if component not in _WRAPPER_NAMES)


def _iter_tensors(content: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield ``(dotted key, tensor)`` for each tensor in nested dictionaries."""
    if isinstance(content, torch.Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _iter_tensors(value, f"{name}.{key}" if name else str(key))


def _find_prefix(
    path: Path, checkpoint: Mapping[str, torch.Tensor], module_keys: Collection[str]
) -> tuple[str, str]:
    """Return the prefix of `module_keys` in `checkpoint`, and a sentence if others fit as well."""
    match_counts: Counter[str] = Counter()
    for key in (key for key, tensor in checkpoint.items() if tensor.is_floating_point()):
        components = key.split(".")
        for start in range(len(components)):
            if ".".join(components[start:]) in module_keys:
                match_counts["".join(f"{component}." for component in components[:start])] += 1
    max_count = max(match_counts.values(), default=0)
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    if len(prefixes) <= 1:
        return "".join(prefixes), ""
    parts = {prefix: f"#{prefix.removesuffix('.')}" for prefix in prefixes}
    for preferred in _PREFERRED_PREFIXES:
        if candidates := [prefix for prefix in prefixes if prefix.startswith(preferred)]:
            prefixes = candidates
            break
    if len(prefixes) > 1:
        choices = " or ".join(f"{path}{parts[prefix]}" for prefix in prefixes[:6])
        raise InputError(f"{path}: holds several sets of weights that fit; choose {choices}")
    selected = parts.pop(prefixes[0])
    alternatives = " or ".join(f"{path.name}{part}" for part in parts.values())
    return prefixes[0], f"Loaded {path.name}{selected}; to use other weights, give {alternatives}."


class _ObjectStub:
    """Replaces any class or function that a checkpoint references, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _DictStub:
    """Replaces a dict subclass, since the safe unpickler of torch fills only built-in ones."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        try:
            return _load_with_stubs(path, _ObjectStub)
        except pickle.UnpicklingError:
            return _load_with_stubs(path, _DictStub)
    except Exception as error:  # Unpickling can raise any exception.
        raise InputError(
            f"{path}: is not a plain state dict, or a checkpoint that can be read without running "
            "code from it. If it is intact and you trust it, load it yourself and save "
            "network.state_dict()"
        ) from error


def _load_with_stubs(path: Path, stub_class: type) -> Any:
    """Load `path` with `stub_class` for each object, such as options, that torch would reject."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # The format from before torch 1.6 cannot be listed, but can be read.
        names = []
    stubs: list[Any] = [(_ObjectStub if "numpy" in name else stub_class, name) for name in names]
    with _SAFE_GLOBALS_LOCK, torch.serialization.safe_globals(stubs):
        return torch.load(path, map_location="cpu", weights_only=True)


@torch.no_grad()
def reinitialize_weights(module: nn.Module, name: str) -> None:
    """Replace the possibly trained weights of a user's `module` with random initial ones."""
    parameters = list(module.parameters())
    if not parameters:
        raise InputError(f"{name} has no parameters, so it has no untrained form")
    for parameter in parameters:
        parameter.fill_(torch.nan)  # Marks it, to detect any that is not reinitialized.
    # Children first, so that a parent's initialization takes precedence.
    for submodule in reversed(list(module.modules())):
        # MultiheadAttention has only a private method. If torch removes it, the check below raises.
        private_reset = getattr(submodule, "_reset_parameters", None)
        if reset := getattr(submodule, "reset_parameters", private_reset):
            reset()
    for key, parameter in module.named_parameters():
        if parameter.isnan().any():
            raise InputError(
                f"{name} cannot be made untrained, because no reset_parameters method initializes "
                f"{key}. Save its state_dict before training, and pass that file as `weights`"
            )


class _TensorUseMonitor(TorchFunctionMode):
    """Stops a pass before an operation on a stale tensor, and records the use of current ones."""

    def __init__(self, is_stale: Callable[[torch.Tensor], bool], current_ids: set[int]) -> None:
        super().__init__()
        self.is_stale, self.current_ids = is_stale, current_ids
        self.uses_stale = self.uses_current = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in iter_activations((args, kwargs)):
            if id(tensor) in self.current_ids:
                self.uses_current = True
            elif self.is_stale(tensor):
                self.uses_stale = True
                raise StopForward
        return func(*args, **kwargs or {})


@torch.no_grad()
def check_weights_replaced(network: Network, original: nn.Module, *, is_untrained: bool) -> None:
    """Raise `InputError` if `network`, a copy of `original`, computes with the former weights.

    `copy.deepcopy` does not copy functions, so a closure still refers to the original's tensors.
    A parameter that the module does not register is not reinitialized either.
    """
    addresses = {parameter.data_ptr() for parameter in original.parameters() if parameter.numel()}

    def is_stale(tensor: torch.Tensor) -> bool:
        if is_untrained and isinstance(tensor, nn.Parameter):
            return True
        return tensor.layout == torch.strided and tensor.data_ptr() in addresses

    monitor = _TensorUseMonitor(is_stale, set(map(id, network.module.parameters())))
    has_finished = False
    with suppress(StopForward, Exception), monitor:  # `Network.survey` reports any exception.
        network.module(network.standardize_images(network.generate_noise(1)))
        has_finished = True
    if monitor.uses_stale or (is_untrained and has_finished and not monitor.uses_current):
        raise InputError(
            f"the weights of {network.name} cannot be replaced, because its forward pass uses "
            "tensors that are not its registered parameters, as a closure or a plain list of "
            "layers does. Define forward as a method that reaches each layer through self, and "
            "store lists of layers in an nn.ModuleList"
        )


@torch.no_grad()
def enable_residual_branches(module: nn.Module) -> None:
    """Set near-zero constant gains to 1, and reinitialize near-zero constant weights.

    Many architectures initialize their residual branches to 0, which helps training. Only the
    shortcuts are then active, so the network has no surround whatever its structure.
    """
    for submodule in module.modules():
        for name, parameter in submodule.named_parameters(recurse=False):
            if not parameter.numel() or parameter.min() != parameter.max():
                continue
            if parameter.abs().max() > _MAX_DISABLED_GAIN:
                continue
            if name == "weight" and isinstance(submodule, nn.Conv2d | nn.Linear):
                submodule.reset_parameters()
            elif re.search("^weight$|gamma|gain|scale|lambda", name):
                parameter.fill_(1)
