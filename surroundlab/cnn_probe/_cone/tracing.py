"""Tracing a network up to one layer into local steps, and the activations that each step reads.

The trace records ATen operators, with in-place ones made functional, so it does not depend on
which modules or functions the network's source code calls.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from surroundlab.base.errors import get_first_line
from surroundlab.cnn_probe._cone.convolution import Convolution

# ATen operator names. A layer with an unrecognized operator is evaluated on whole images.
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit_no_training")
_IDENTITIES = ("alias", "detach", "clone")
_POINTWISE_UNTAGGED = ("hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "_prelu_kernel")
# These borders are filled with NaN, so a cone that includes one fails its verification.
_UNMODELED_PADS = ("reflection_pad2d", "replication_pad2d")

type Shape = tuple[int, ...]


class NotLocalError(Exception):
    """The layer cannot be evaluated on a cone. The message gives the reason."""


class Box(NamedTuple):
    """Rows ``top:bottom`` and columns ``left:right``. They may extend outside the feature map."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.bottom - self.top, self.right - self.left

    @property
    def center(self) -> tuple[float, float]:
        """The middle row and column."""
        return (self.top + self.bottom - 1) / 2, (self.left + self.right - 1) / 2

    def to_slices(self, outer: Box) -> tuple[slice, slice, slice, slice]:
        """Return its index in a tensor ``[image, channel, row, column]`` that spans `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        columns = slice(self.left - outer.left, self.right - outer.left)
        return slice(None), slice(None), rows, columns


def intersect_boxes(a: Box | None, b: Box | None) -> Box | None:
    """Return the intersection of `a` and `b`. None is the empty box."""
    if a is None or b is None:
        return None
    rows = max(a.top, b.top), min(a.bottom, b.bottom)
    box = Box(*rows, max(a.left, b.left), min(a.right, b.right))
    return box if min(box.shape) > 0 else None


def merge_boxes(a: Box | None, b: Box | None) -> Box | None:
    """Return the bounding box of `a` and `b`."""
    if a is None or b is None:
        return a or b
    rows = min(a.top, b.top), max(a.bottom, b.bottom)
    return Box(*rows, min(a.left, b.left), max(a.right, b.right))


def subtract_box(outer: Box, inner: Box) -> list[Box]:
    """Return up to four boxes that tile `outer` minus `inner`."""
    boxes = (
        outer._replace(bottom=inner.top),
        outer._replace(top=inner.bottom),
        inner._replace(left=outer.left, right=inner.left),
        inner._replace(left=inner.right, right=outer.right),
    )
    return [box for box in boxes if min(box.shape) > 0]


def pad_to_box(maps: torch.Tensor, inner: Box, outer: Box, fill: float) -> torch.Tensor:
    """Pad `maps`, which span `inner`, with `fill` so that they span `outer`."""
    column_padding = inner.left - outer.left, outer.right - inner.right
    row_padding = inner.top - outer.top, outer.bottom - inner.bottom
    return functional.pad(maps, (*column_padding, *row_padding), value=fill)


def get_center_box(size: Sequence[int], radius: int) -> Box:
    """Return the box within `radius` of a map's center position, index ``size // 2``."""
    row, column = size[0] // 2, size[1] // 2
    return Box(row - radius, row + radius + 1, column - radius, column + radius + 1)


class Window(NamedTuple):
    """Along one axis, output i reads `span` inputs, starting at ``i * stride - padding``."""

    span: int = 1
    stride: int = 1
    padding: int = 0

    def get_input_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of inputs that the outputs ``start:stop`` read."""
        input_start = start * self.stride - self.padding
        return input_start, input_start + (stop - 1 - start) * self.stride + self.span

    def get_output_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of outputs that the inputs ``start:stop`` affect."""
        output_start = (start + self.padding - self.span) // self.stride + 1
        return output_start, (stop - 1 + self.padding) // self.stride + 1


@dataclass(frozen=True)
class Step:
    """One operation whose output at a position depends on a window of its inputs.

    `inputs` are indices of earlier steps. Step 0 is the image; any other without inputs is a
    constant. `shape` is the whole output's ``(channels, rows, columns)``. `apply` is the operation
    without padding, on any box of its inputs, and `fill` is their value outside their maps.
    """

    inputs: tuple[int, ...]
    shape: Shape
    apply: Callable[..., torch.Tensor]
    windows: tuple[Window, Window] = (Window(), Window())
    fill: float = 0.0

    @property
    def extent(self) -> Box:
        """The box of the whole output map."""
        return Box(0, self.shape[1], 0, self.shape[2])

    def get_input_box(self, box: Box) -> Box:
        """Return the box of inputs that the outputs in `box` read."""
        rows = self.windows[0].get_input_range(box.top, box.bottom)
        return Box(*rows, *self.windows[1].get_input_range(box.left, box.right))

    def get_output_box(self, box: Box) -> Box:
        """Return the box of outputs that the inputs in `box` affect."""
        rows = self.windows[0].get_output_range(box.top, box.bottom)
        return Box(*rows, *self.windows[1].get_output_range(box.left, box.right))


def compute_cone_boxes(steps: Sequence[Step], *, clip: bool, radius: int = 0) -> list[Box | None]:
    """Return the box of each step that the last step's center box depends on.

    Without `clip`, boxes extend outside the maps, and the first is the theoretical receptive field.
    """
    boxes: list[Box | None] = [None] * len(steps)
    boxes[-1] = get_center_box(steps[-1].shape[1:], radius)
    for index, step in reversed(list(enumerate(steps))):
        if clip:
            boxes[index] = intersect_boxes(boxes[index], step.extent)
        if box := boxes[index]:
            for source in step.inputs:
                boxes[source] = merge_boxes(boxes[source], step.get_input_box(box))
    return boxes


def trace_steps(
    forward: Callable[[torch.Tensor], torch.Tensor], example: torch.Tensor, device: str
) -> list[Step]:
    """Return the steps that compute ``forward(example)``, or raise `NotLocalError`."""
    try:
        from torch.fx.experimental.proxy_tensor import make_fx

        graph = make_fx(torch.func.functionalize(lambda images: forward(images)))(example)
        graph.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        builder = _StepBuilder(graph, device)
        builder.run(example)
    except NotLocalError:
        raise
    except Exception as error:  # The network, or a change in torch.fx, can raise any exception.
        raise NotLocalError(f"it cannot be traced ({get_first_line(error)[:80]})") from error
    return builder.steps


class _StepBuilder(fx.Interpreter):
    """Runs the graph once, for its shapes and constants, and converts each node to a step.

    The ``_add_*`` and ``_convert_*`` methods return the index of the resulting step.
    """

    def __init__(self, graph: fx.GraphModule, device: str) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # Otherwise torch appends debugging text to error messages.
        self.device = device
        self.steps: list[Step] = []
        self.step_indices: dict[fx.Node, int] = {}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder":
            self.step_indices[node] = self._add_step((), tuple(value.shape[1:]), torch.clone)
        elif node.op == "output":
            if self.step_indices.get(node.all_input_nodes[0]) != len(self.steps) - 1:
                raise NotLocalError("its output does not depend on the image")
        elif any(source in self.step_indices for source in node.all_input_nodes):
            output = value[0] if isinstance(value, tuple) else value
            self.step_indices[node] = self._convert_node(node, output)
        return value

    def _add_step(self, *fields: Any) -> int:
        self.steps.append(Step(*fields))
        return len(self.steps) - 1

    def _convert_node(self, node: fx.Node, output: Any) -> int:
        target: Any = node.target
        sources = [source for source in node.all_input_nodes if source in self.step_indices]
        source = self.step_indices[sources[0]]
        if target is operator.getitem and node.args[1] == 0:
            return source
        name = target.__name__.split(".")[0]
        unsupported = NotLocalError(f"it uses {name}, which is not a local operation on maps")
        if not (isinstance(output, torch.Tensor) and output.ndim == 4 and len(output) == 1):
            raise unsupported
        if name in _IDENTITIES:
            return source
        shape, kwargs = tuple(output.shape[1:]), self._bind_arguments(node)
        if name == "convolution" and len(sources) == 1 and not kwargs["transposed"]:
            weight, bias = kwargs["weight"].to(self.device), kwargs["bias"]
            bias = weight.new_zeros(len(weight)) if bias is None else bias.to(self.device)
            geometry = _to_pair(kwargs["stride"]), _to_pair(kwargs["dilation"]), kwargs["groups"]
            windows = _make_windows(weight.shape[2:], kwargs)
            return self._add_step((source,), shape, Convolution(weight, bias, *geometry), windows)
        if name == "max_pool2d_with_indices":
            options = {key: kwargs[key] for key in ("kernel_size", "stride", "dilation")}
            pool = partial(functional.max_pool2d, **options)
            windows = _make_windows(kwargs["kernel_size"], kwargs)
            return self._add_step((source,), shape, pool, windows, -math.inf)
        if name == "avg_pool2d":
            return self._add_average_pool(source, shape, kwargs)
        if name == "constant_pad_nd" or name in _UNMODELED_PADS:
            # torch lists the last axis first, and omits the axes that it does not pad.
            padding: list[int] = [*kwargs["pad" if "pad" in kwargs else "padding"], 0, 0]
            left, _right, top, _bottom, *nonspatial_padding = padding
            if not any(nonspatial_padding):
                windows = Window(padding=top), Window(padding=left)
                fill = kwargs.get("value", math.nan)
                return self._add_step((source,), shape, lambda maps: maps, windows, fill)
        if name in _BATCH_NORMS and len(sources) == 1 and not kwargs.get("training"):
            return self._add_batch_norm(source, shape, kwargs)
        if name == "relu" and (convolution := self._get_fusable_convolution(source)):
            return self._replace_operation(source, replace(convolution, rectify=True))
        is_channelwise = name in ("cat", "slice") and kwargs["dim"] in (1, -3)
        if torch.Tag.pointwise in target.tags or name in _POINTWISE_UNTAGGED or is_channelwise:
            return self._add_pointwise(node, shape)
        raise unsupported

    def _bind_arguments(self, node: fx.Node) -> dict[str, Any]:
        """Return the values of the arguments of `node` by name, including defaults."""
        arguments = node.normalized_arguments(self.module, normalize_to_only_use_kwargs=True)
        return fx.map_arg(arguments.kwargs, self.env.__getitem__) if arguments else {}

    def _get_fusable_convolution(self, index: int) -> Convolution | None:
        """Return step `index` if it is an unrectified convolution with one consumer."""
        operation = self.steps[index].apply
        is_shared = any(len(node.users) > 1 for node, i in self.step_indices.items() if i == index)
        if isinstance(operation, Convolution) and not operation.rectify and not is_shared:
            return operation
        return None

    def _replace_operation(self, index: int, operation: Convolution) -> int:
        self.steps[index] = replace(self.steps[index], apply=operation)
        return index

    def _add_batch_norm(self, source: int, shape: Shape, kwargs: dict[str, Any]) -> int:
        scale = torch.rsqrt(kwargs["running_var"] + kwargs["eps"])
        if kwargs["weight"] is not None:
            scale = scale * kwargs["weight"]
        bias = 0 if kwargs["bias"] is None else kwargs["bias"]
        shift = bias - kwargs["running_mean"] * scale
        scale, shift = scale.to(self.device), shift.to(self.device)
        if fused := self._get_fusable_convolution(source):
            weight, bias = fused.weight * scale.view(-1, 1, 1, 1), fused.bias * scale + shift
            return self._replace_operation(source, replace(fused, weight=weight, bias=bias))
        scale, shift = scale.view(-1, 1, 1), shift.view(-1, 1, 1)
        return self._add_step((source,), shape, lambda maps: maps * scale + shift)

    def _add_average_pool(self, source: int, shape: Shape, kwargs: dict[str, Any]) -> int:
        """Add window sums, times a constant map of ``1 / divisor``, which varies at the edges."""
        size, stride = kwargs["kernel_size"], kwargs["stride"]
        ones = torch.ones_like(kwargs["input"][:, :1])
        pool_ones = partial(functional.avg_pool2d, **{**kwargs, "input": ones})
        mean, count = pool_ones(), pool_ones(divisor_override=1)
        pool = partial(functional.avg_pool2d, kernel_size=size, stride=stride, divisor_override=1)
        sums = self._add_step((source,), shape, pool, _make_windows(size, kwargs))
        return self._add_step((sums, self._add_constant(mean / count, shape)), shape, torch.mul)

    def _add_constant(self, value: torch.Tensor, shape: Shape) -> int:
        full_shape = torch.broadcast_shapes(value.shape, (1, 1, *shape[1:]))
        maps = value.to(self.device).broadcast_to(full_shape)
        return self._add_step((), tuple(maps.shape[1:]), lambda: maps)

    def _add_pointwise(self, node: fx.Node, shape: Shape) -> int:
        inputs: dict[fx.Node, int] = {}
        constants: dict[fx.Node, Any] = {}
        for source in node.all_input_nodes:
            value = self.env[source]
            if source in self.step_indices:
                if tuple(value.shape[2:]) != shape[1:]:
                    raise NotLocalError("it spreads one position over a whole map")
                inputs[source] = self.step_indices[source]
            elif math.prod(value.shape[-2:]) > 1:
                inputs[source] = self._add_constant(value, shape)
            else:
                constants[source] = value.to(self.device)
        target, arguments = node.target, (node.args, node.kwargs)

        def apply_operator(*maps: torch.Tensor) -> torch.Tensor:
            tensors = {**constants, **dict(zip(inputs, maps, strict=True))}
            args, kwargs = fx.map_arg(arguments, tensors.__getitem__)
            return target(*args, **kwargs)  # type: ignore[operator]

        return self._add_step(tuple(inputs.values()), shape, apply_operator)


def _to_pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _make_windows(kernel_size: Any, kwargs: dict[str, Any]) -> tuple[Window, Window]:
    """Return the row and column windows of a convolution or pooling operator with `kwargs`."""
    sizes, dilations = _to_pair(kernel_size), _to_pair(kwargs.get("dilation", 1))
    strides = _to_pair(kwargs["stride"] or kernel_size)  # Pooling's default stride is its size.
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    rows, columns = map(Window, spans, strides, _to_pair(kwargs["padding"]), strict=True)
    return rows, columns
