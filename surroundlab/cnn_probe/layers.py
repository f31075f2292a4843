"""A network's layers: their names, their output axes, and forward passes that stop at one."""

import re
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from surroundlab.base.arrays import disable_autocast, to_numpy
from surroundlab.base.errors import InputError
from surroundlab.base.files import compute_fingerprint
from surroundlab.cnn_probe._cone.tracing import Box

type Axes = tuple[str | int | Tokens, ...]
"""For each axis: a role from `CHANNELS_FIRST`, a grid of tokens, or the one index to read."""
type OutputCallback = Callable[[torch.Tensor], None]

CHANNELS_FIRST: Axes = ("batch", "channel", "row", "column")
AXES_HINT = (
    "Name each axis in `axes`: batch, channel, row, column, a grid of tokens such as 1+14x14, or "
    "an index to read, such as -1 for the last step"
)
_ROOT_NAME = "output"
_MAX_LISTED_NAMES, _MAX_LISTED_KEYS = 40, 4
_STATEFUL_FORWARD_LOCK = threading.RLock()


class Tokens(NamedTuple):
    """An axis that holds a grid of positions in row-major order, after `skipped` other tokens."""

    skipped: int
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.skipped}+{self.rows}x{self.columns}".removeprefix("0+")


def parse_axes(text: str, shape: tuple[int, ...]) -> Axes:
    """Parse axes such as ``batch,1+14x14,channel``, and check them against `shape` for 2 images.

    >>> parse_axes("batch, -1, 1+2x3, channel", (2, 5, 7, 4))
    ('batch', -1, Tokens(skipped=1, rows=2, columns=3), 'channel')
    """
    labels = str(text).lower().replace(" ", "").split(",")
    mismatch = f"the axes {text!r} do not fit an output of the shape {list(shape)} for 2 images"
    if len(labels) != len(shape):
        raise InputError(f"{mismatch}, which has {len(shape)} axes. {AXES_HINT}")
    axes: list[str | int | Tokens] = []
    for label, length in zip(labels, shape, strict=True):
        if grid := re.fullmatch(r"(?:(\d+)\+)?([1-9]\d*)x([1-9]\d*)", label):
            tokens = Tokens(int(grid[1] or 0), int(grid[2]), int(grid[3]))
            is_valid = tokens.skipped + tokens.rows * tokens.columns <= length
            axes.append(tokens)
        elif re.fullmatch(r"-?\d+", label):
            is_valid = -length <= int(label) < length
            axes.append(int(label))
        elif label in CHANNELS_FIRST:
            is_valid = label != "batch" or length == 2
            axes.append(label)
        else:
            raise InputError(f"an axis cannot be {label!r}. {AXES_HINT}")
        if not is_valid:
            raise InputError(f"{mismatch}: {label} names an axis of length {length}")
    grid_count = sum(isinstance(axis, Tokens) for axis in axes)
    row_count, column_count = grid_count + axes.count("row"), grid_count + axes.count("column")
    if axes.count("batch") != 1 or row_count != column_count or row_count > 1:
        raise InputError(
            "`axes` must have one batch, and at most one grid of tokens or one pair of row and "
            f"column; got {text!r}"
        )
    return tuple(axes)


def reshape_to_maps(output: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Return `output` as ``[image, channel, row, column]``; 1 x 1 maps if it has no positions."""
    roles = list(axes)
    if output.ndim == len(roles) - 1:  # The network squeezed a batch of one image.
        output = output.unsqueeze(roles.index("batch"))
    if axes == CHANNELS_FIRST:
        return output
    for index, axis in reversed(list(enumerate(axes))):
        if isinstance(axis, Tokens):
            output = output.narrow(index, axis.skipped, axis.rows * axis.columns)
            output = output.unflatten(index, (axis.rows, axis.columns))
            roles[index : index + 1] = "row", "column"
        elif isinstance(axis, int):
            output = output.select(index, axis)
            del roles[index]
    output = output.permute(sorted(range(len(roles)), key=lambda i: CHANNELS_FIRST.index(roles[i])))
    map_size = output.shape[-2:] if "row" in roles else (1, 1)
    return output.reshape(len(output), -1, *map_size)


@dataclass(frozen=True)
class Layer:
    """A tensor in the forward pass: the output, or the input, of one call of a module.

    It is `dense` if its maps are 1 x 1, as in a convolutional classifier head. `member` is its key
    path within a tuple, dictionary or dataclass, and `order` counts the tensors before it.
    `is_stateful` means that the network stores activations in attributes, so passes need a lock.
    `probe` sets `axes`, and `stops_forward`: whether the pass may stop here.
    """

    module: str
    call: int = 1
    at_input: bool = False
    dense: bool = False
    member: tuple[Any, ...] = ()
    order: int = 0
    is_stateful: bool = False
    axes: Axes = CHANNELS_FIRST
    stops_forward: bool = True


class Survey(NamedTuple):
    """One forward pass: its layers by name, each module's call count, and its error, if any."""

    layers: dict[str, Layer]
    call_counts: dict[str, int]
    failure: str | None


def enumerate_layers(network: nn.Module, image: torch.Tensor) -> Survey:
    """Run `network` on `image`, and name every tensor that its modules return.

    ``L<n>`` is the n-th convolution to run, together with a batch norm that follows it directly.
    A module that runs more than once is named with its call, as in ``layer1.0.relu:2``, and a
    member of its output as in ``cell[0]`` or ``core[v1]``. The root module is ``output``.
    """
    counts = Counter({name: 0 for name, _ in network.named_modules()})
    layers: list[Layer] = []
    convolutions: list[Layer] = []
    convolved = convolved_copy = torch.empty(0)

    def record_call(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal convolved, convolved_copy
        counts[name] += 1
        for member, tensor in iter_activations(output):
            dense = tensor.shape[2:] == (1, 1)
            layers.append(Layer(name, counts[name], dense=dense, member=member, order=len(layers)))
        if not (isinstance(output, torch.Tensor) and output.ndim == 4):
            return
        layer = layers[-1]
        if isinstance(module, nn.Conv2d):
            convolutions.append(layer)
            convolved, convolved_copy = output, output.clone()
        elif "BatchNorm" in type(module).__name__ and inputs and inputs[0] is convolved:
            if not torch.allclose(convolved, convolved_copy, 0, 0, equal_nan=True):
                return  # An in-place operation, such as a ReLU or a residual sum, came between.
            # timm fuses the activation into its norms; their first child's input precedes it.
            if children := [child for child, _ in module.named_children()]:
                layer = replace(layer, module=f"{name}.{children[0]}", at_input=True)
            convolutions[-1] = layer

    failure, initial_state = None, _collect_state(network)
    with ExitStack() as hooks, torch.no_grad(), _AutocastOverride(image.device):
        for name, module in network.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise InputError(f"{name or 'the network'} is TorchScript, which has no hooks")
            hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        try:
            network(image)
        except Exception as error:
            # If a classifier needs another input size, the layers before it are still usable.
            failure = _describe_failure(error, image)
    by_name = {f"L{number}": layer for number, layer in enumerate(convolutions, 1)}
    for layer in layers:
        name = layer.module or ("" if _ROOT_NAME in counts else _ROOT_NAME)
        call_suffix = f":{layer.call}" if counts[layer.module] > 1 else ""
        by_name[name + call_suffix + "".join(f"[{key}]" for key in layer.member)] = layer
    if any(tensor is not initial_state.get(key) for key, tensor in _collect_state(network).items()):
        by_name = {name: replace(layer, is_stateful=True) for name, layer in by_name.items()}
    return Survey(by_name, dict(counts), failure)


def iter_activations(output: Any, path: tuple = ()) -> Iterator[tuple[tuple, torch.Tensor]]:
    """Yield ``(key path, tensor)`` for each floating-point tensor nested in `output`."""
    if isinstance(output, torch.Tensor) and output.is_floating_point():
        yield path, output
    else:
        for key, value in _get_members(output).items():
            yield from iter_activations(value, (*path, key))


def _get_members(container: Any) -> Mapping[Any, Any]:
    """Return the members of a module's output by key, index or field name; none for other types."""
    if isinstance(container, Mapping):
        return container
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    if is_dataclass(container):
        return {field.name: getattr(container, field.name, None) for field in fields(container)}
    return vars(container) if isinstance(container, SimpleNamespace) else {}


class _AutocastOverride(TorchFunctionMode):
    """Disables autocast around each operation, since a forward pass may enable it at any point."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with disable_autocast(self.device):
            return func(*args, **kwargs or {})


def _collect_state(network: nn.Module) -> dict[tuple, torch.Tensor]:
    """Return every tensor in the attributes of the modules of `network`, by key path."""
    return dict(iter_activations({name: vars(module) for name, module in network.named_modules()}))


def _describe_failure(error: Exception, image: torch.Tensor) -> str:
    """Describe a network's `error`, with the innermost traceback line outside torch."""
    torch_directory = Path(torch.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if torch_directory not in Path(frame.filename).parents]
    location = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    channels, rows, columns = image.shape[1:]
    return (
        f"raised {type(error).__name__}{location}: {' '.join(str(error).split())} (Its input had "
        f"{channels} x {rows} x {columns} values; `channels` and `input_size` change that.)"
    )


def find_layer(survey: Survey, network: str, name: str) -> Layer:
    """Return the layer `name`, or raise `InputError` with the reason and the valid names."""
    layers, call_counts = survey.layers, survey.call_counts
    if not isinstance(name, str):
        raise InputError(f"layer must be a name such as 'L5', not {name!r}")
    if name in layers:
        return layers[name]
    if re.fullmatch(r"l\d+", name) and name.upper() in layers:
        return layers[name.upper()]
    module = re.split(r"[:\[]", name)[0]
    members = [key for key in layers if key.startswith(f"{name}[")]
    if len(members) == 1:
        return layers[members[0]]
    if outputs := [key for key in layers if re.split(r"[:\[]", key)[0] == module]:
        is_reused = call_counts.get(module, 0) > 1 and not members
        reason = "runs more than once" if is_reused else "names no single tensor"
        choices = _join_names(members or outputs)
        raise InputError(f"{name} {reason} in {network}; choose one of {choices}")
    children = [key for key in layers if key.startswith(f"{module}.")]
    hint = f"; choose one of {_join_names(_limit_depth(children))}" if children else ""
    if call_counts.get(module):
        raise InputError(f"{module} of {network} returns no tensor of activations{hint}")
    could_exist = module in (*call_counts, _ROOT_NAME) or re.fullmatch(r"[Ll]\d+", name)
    if survey.failure and (could_exist or not layers):
        raise InputError(f"before reaching {name}, {network} {survey.failure}")
    if module in call_counts:
        raise InputError(
            f"{module} is a module of {network}, but its forward pass never calls it"
            f"{hint or '; probe the parent module'}"
        )
    convolutions = [key for key in layers if re.fullmatch(r"L\d+", key)]
    valid_names = [f"L1 to L{len(convolutions)}"] if convolutions else []
    valid_names += _limit_depth([key for key in layers if key and key not in convolutions])
    raise InputError(f"{network} has no layer {name!r}; it has {_join_names(valid_names)}")


def _limit_depth(names: list[str]) -> list[str]:
    """Drop the most deeply nested `names` until at most `_MAX_LISTED_NAMES` remain."""
    for depth in sorted({name.count(".") for name in names}, reverse=True):
        outer_names = [name for name in names if name.count(".") <= depth]
        if len(outer_names) <= _MAX_LISTED_NAMES:
            return names if outer_names == names else [*outer_names, "and their submodules"]
    return names


def summarize_keys(keys: Sequence[str]) -> str:
    """List the first few state dict `keys`, and count the rest."""
    remainder = f" and {len(keys) - _MAX_LISTED_KEYS} more" if len(keys) > _MAX_LISTED_KEYS else ""
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + remainder


def _join_names(names: list[str]) -> str:
    limit = 2 * _MAX_LISTED_NAMES
    return ", ".join(names if len(names) <= limit else [*names[:limit], "…", names[-1]])


class StopForward(BaseException):
    """Ends a forward pass early. An ``except Exception`` in the network does not catch it."""


@dataclass(frozen=True, eq=False)
class Network:
    """A frozen torch module on the CPU, with the size and standardization of its input.

    `load_network` returns one, and `probe` accepts it.

    Parameters
    ----------
    name
        Its label in tables and figures.
    module
        A private copy, or a factory's result, in evaluation mode and without weight gradients.
    input_size
        Rows and columns of its input, in pixels.
    channels
        1 for gray input, or 3 for red, green and blue.
    mean, std
        ``[channel, 1, 1]``, or one value for all channels. The module receives
        ``(pixels - mean) / std``, for pixels in 0..1.
    dtype
        The precision of its weights and input: float32 or float64.
    recipe
        The arguments of `load_network` that reload it, if it was loaded by a public name.
    weights_note
        Which set of weights was chosen and which tensors were skipped, if any.
    missing_weights
        The keys of the tensors that no weights were loaded for. They hold NaN.
    """

    name: str
    module: nn.Module
    input_size: tuple[int, int]
    channels: int
    mean: torch.Tensor
    std: torch.Tensor
    dtype: torch.dtype
    recipe: dict[str, Any] | None = None
    weights_note: str = ""
    missing_weights: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.name}: a network for {self.input_size[0]} x {self.input_size[1]} px images>"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights, `input_size`, `mean` and `std`."""
        tensors = [*self.module.parameters(), *self.module.buffers(), self.mean, self.std]
        return compute_fingerprint(self.input_size, *map(to_numpy, tensors))

    @cached_property
    def survey(self) -> Survey:
        """The result of `enumerate_layers` for one noise image."""
        return enumerate_layers(self.module, self.standardize_images(self.generate_noise(1)))

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers that can be probed, by name; see `enumerate_layers`."""
        return self.survey.layers

    @property
    def input_settings(self) -> dict[str, Any]:
        """The attributes by which a result records the input's size and standardization."""
        # The shortest decimal that identifies a float32, such as 0.485.
        mean, std = ([float(str(v)) for v in t.numpy().ravel()] for t in (self.mean, self.std))
        settings = {"input_size": list(self.input_size), "input_mean": mean, "input_std": std}
        return settings | ({"weights_note": self.weights_note} if self.weights_note else {})

    @property
    def input_box(self) -> Box:
        """The box of the whole input image."""
        return Box(0, self.input_size[0], 0, self.input_size[1])

    def standardize_images(self, images: torch.Tensor) -> torch.Tensor:
        """Return ``(images - mean) / std`` for ``images[image, channel, row, column]`` in 0..1."""
        return (images - self.mean.to(images.device)) / self.std.to(images.device)

    def generate_noise(self, image_count: int, seed: int = 0) -> torch.Tensor:
        """Return uniform noise ``[image, channel, row, column]``, for tracing and verification."""
        shape = (image_count, self.channels, *self.input_size)
        return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=self.dtype)

    def compute_maps(self, layer: Layer, images: torch.Tensor) -> torch.Tensor:
        """Return the whole feature maps ``[image, channel, row, column]`` of `layer`."""
        return reshape_to_maps(self.compute_output(layer, images), layer.axes)

    def compute_output(
        self,
        layer: Layer,
        images: torch.Tensor,
        callbacks: Sequence[tuple[Layer, OutputCallback]] = (),
    ) -> torch.Tensor:
        """Return the raw output of `layer`. `callbacks` get those of other layers that run."""
        outputs = []

        def store_output(output: torch.Tensor) -> None:
            if layer.stops_forward:
                outputs.append(output)
                raise StopForward
            outputs.append(output.clone())  # A later in-place ReLU would modify the original.

        lock = _STATEFUL_FORWARD_LOCK if layer.is_stateful else nullcontext()
        with lock, ExitStack() as hooks, suppress(StopForward):
            for hooked_layer, callback in (*callbacks, (layer, store_output)):
                hooks.enter_context(self._register_hook(hooked_layer, callback))
            with _AutocastOverride(images.device):
                self.module(self.standardize_images(images))
        if not outputs:
            raise InputError(f"{layer.module} of {self.name} runs for some images, and not others")
        return outputs[0]

    def _register_hook(self, layer: Layer, callback: OutputCallback) -> AbstractContextManager[Any]:
        """Register a hook that passes the tensor of `layer` to `callback`, in this thread only."""
        thread_id, call_count = threading.get_ident(), 0

        def handle_call(value: Any) -> None:
            nonlocal call_count
            if threading.get_ident() != thread_id:
                return
            call_count += 1
            if call_count == layer.call:
                for key in layer.member:
                    value = _get_members(value)[key]
                callback(value.to(self.dtype))

        submodule = self.module.get_submodule(layer.module)
        if layer.at_input:
            return submodule.register_forward_pre_hook(lambda _, inputs: handle_call(inputs[0]))
        return submodule.register_forward_hook(lambda _, inputs, output: handle_call(output))
