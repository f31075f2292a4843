"""A network's layer as a population, and the measurement of its units' receptive fields.

Fields are measured from responses alone. Bands of a noise image are replaced by other noise, and
the response variance that each band causes is a unit's row or column profile. One pass serves all
units, and no gradient is needed.
"""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from surroundlab.base.arrays import (
    Array,
    choose_device,
    disable_autocast,
    is_tensor,
    to_numpy,
    use_full_precision,
)
from surroundlab.base.errors import InputError, check_choice, check_count
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parallel import map_work
from surroundlab.base.population import (
    GRAY,
    Field,
    MeasuredFields,
    Units,
    as_float_images,
    describe_population,
    get_unit_indices,
)
from surroundlab.cnn_probe._cone.cone import Cone
from surroundlab.cnn_probe._cone.tracing import Box, pad_to_box
from surroundlab.cnn_probe.evaluators import (
    CpuOnlyError,
    EvaluationPlan,
    WholeImageEvaluator,
    choose_evaluator,
    crop_center_window,
    find_peak_centroid,
    round_to_grid,
)
from surroundlab.cnn_probe.layers import Layer, Network, find_layer
from surroundlab.cnn_probe.networks import load_network
from surroundlab.stimuli.gratings import describe_gratings, draw_gratings

_FIELD_MODES = ("auto", "nominal", "measured")
_VARIANCE_FRACTION = 0.9
"""The effective size is twice the width that holds this fraction of the variance. In VGG16 that is
near the nominal field, so Pan's fractions of a field keep their meaning."""
_MAX_BANDS, _BATCH_SIZE, _PIXEL_BUDGET = 64, 32, 15_000_000
_MIN_IMAGES, _MAX_IMAGES_FOR_SIZES, _MAX_IMAGES = 8, 16, 64
_ROUNDING_TOLERANCE = 1e-5
_UNPICKLED_LAYERS: dict[tuple[str, str], LayerUnits] = {}
_UNPICKLE_LOCK = threading.Lock()


class ProbeArguments(NamedTuple):
    """The arguments of `probe` other than the network, which suffice to repeat the call."""

    layer: str
    rectify: bool
    device: str
    window: int
    axes: str | None
    fields: str


def probe(
    network: str | nn.Module | Network,
    layer: str,
    *,
    rectify: bool = True,
    device: str | None = None,
    window: int = 1,
    axes: str | None = None,
    fields: str = "auto",
    **options: Any,
) -> LayerUnits:
    """Return the center position (index ``size // 2``) of a layer's channels as a population.

    The layer is evaluated on that position's receptive-field cone only, after a check on noise
    that this equals a whole-image pass to 1e-4 of the largest response. A layer without such a
    cone runs on whole images; `LayerUnits.evaluation` and the log give the reason.

    Channels may come first or last, and positions may be tokens. An output with no positions, such
    as a digital twin's ``[batch, neuron]``, has one unit for each column.

    Parameters
    ----------
    network
        A `Network`, or a name or module for `load_network`.
    layer
        A module's name, or ``L<n>``; `Network.layers` lists them. ``cell:3[0]`` is the first member
        of what ``cell`` returns from its third call.
    rectify
        Apply a ReLU to the layer's output. Without it, a convolution gives its pre-activations,
        and so does a layer that is itself a ReLU.
    device
        A torch device. The default is CUDA if there is one and the network runs on it.
    window
        The odd width, in positions, of `LayerUnits.maps`. The field is enlarged to cover it.
    axes
        The role of each output axis, such as ``batch,row,column,channel``. ``1+14x14`` is a grid
        of tokens after one other token, and a number is the one index to read. By default they are
        inferred from responses to noise, and an ambiguous layout raises an error.
    fields
        ``nominal``: all units have the field that the architecture gives them. ``measured``: each
        has its own center and effective size. ``auto`` measures them in a layer that has no
        positions, depends on the whole image, or attends within windows.
    **options
        For `load_network`, such as ``input_size``, ``channels``, ``mean`` and ``std``. A network
        that is already loaded takes none.

    Returns
    -------
    LayerUnits
        One unit for each channel. Its ``respond`` gives activations ``[image, unit]``, and its
        ``field`` the receptive field in the pixels of the network's input.

    References
    ----------
    Pan, DeForge & Schwartz. Generalizing biological surround suppression based on center surround
    similarity via deep neural network models. Methods.

    Examples
    --------
    >>> network = nn.Sequential(nn.Conv2d(3, 4, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 3))
    >>> units = probe(network, "L2", input_size=64)
    >>> units.field.shape, units.respond(np.zeros((2, 10, 10, 3))).shape
    ((10, 10), (2, 6))
    """
    if not isinstance(network, Network):
        network = load_network(network, **options)
    elif options:
        raise InputError(f"pass {', '.join(options)} to load_network, not with a loaded network")
    is_default_device, device = device is None, choose_device(device)
    if network.dtype == torch.float64 and device.startswith("mps"):
        raise InputError(
            f"{network.name} is float64, which an MPS device lacks; call .float() on it, or use "
            '`device="cpu"`'
        )
    check_count("window", window, 1)
    check_choice("fields", fields, _FIELD_MODES)
    target = find_layer(network.survey, network.name, layer)
    if not rectify and isinstance(network.module.get_submodule(target.module), nn.ReLU):
        target = replace(target, at_input=True)
    name = f"{network.name}@{layer}"

    def prepare_layer(device: str) -> tuple[EvaluationPlan, Field]:
        with torch.no_grad(), use_full_precision(device), disable_autocast(device):
            plan = choose_evaluator(network, target, name, axes, device, window // 2, fields)
            return plan, _build_field(network, plan, device)

    try:
        plan, field = prepare_layer(device)
    except CpuOnlyError as error:
        if not is_default_device:
            raise
        logging.getLogger(__name__).warning("%s.", error)
        device = "cpu"
        plan, field = prepare_layer(device)
    if isinstance(plan.evaluator, WholeImageEvaluator):
        logging.getLogger(__name__).warning("%s runs %s.", name, plan.evaluation)
    return LayerUnits(
        name=name,
        field=field,
        labels=[str(channel) for channel in range(plan.shape[0])],
        network=network,
        layer=plan.layer,
        rectify=rectify,
        evaluation=plan.evaluation,
        receptive_field=plan.receptive_field,
        evaluator=plan.evaluator,
        arguments=ProbeArguments(layer, rectify, device, window, axes, fields),
    )


@dataclass(frozen=True, eq=False, repr=False)
class LayerUnits:
    """The result of `probe`: a population with one unit per channel, at a layer's center.

    Parameters
    ----------
    name
        ``network@layer``, its label in tables and figures.
    field
        The region of the network's input that affects the units. If their centers differ, an
        image of its shape is centered on each unit in turn.
    labels
        The channel indices, as strings.
    network
        The loaded network that the layer belongs to.
    layer
        The tensor in the forward pass that responses are read from.
    rectify
        Whether a ReLU is applied to them.
    evaluation
        Whether it runs on the cone or on whole images, and why.
    receptive_field
        Its top, bottom, left and right in input pixels. It may extend outside the image.
    evaluator
        The callable that computes the responses, as `evaluation` describes.
    arguments
        The arguments of `probe`, from ``layer`` to ``fields``.
    """

    name: str
    field: Field
    labels: Sequence[str]
    network: Network
    layer: Layer
    rectify: bool
    evaluation: str
    receptive_field: Box
    evaluator: Cone | WholeImageEvaluator
    arguments: ProbeArguments

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the network by name if it has one. Each worker builds the cone once."""
        source = self.network.recipe or self.network
        return _unpickle_layer, (self.fingerprint, self.name, self.field, source, self.arguments)

    def __repr__(self) -> str:
        return f"{describe_population(self).removesuffix('>')}, evaluated {self.evaluation}>"

    @property
    def shares_passes(self) -> bool:
        """Whether a pass to a deeper layer of the same loaded network serves this one too."""
        return isinstance(self.evaluator, WholeImageEvaluator)

    @property
    def input_settings(self) -> dict[str, Any]:
        """See `Network.input_settings`."""
        return self.network.input_settings

    @cached_property
    def fingerprint(self) -> str:
        """See `Population.fingerprint`. Responses to noise are a proxy for the network's code."""
        network = self.network
        with torch.no_grad():
            maps = crop_center_window(network.compute_maps(self.layer, network.generate_noise(1)))
        settings = self.layer, self.rectify, self.field, self.field.measured
        return compute_fingerprint(network.fingerprint, *settings, to_numpy(maps))

    def respond(self, images: Array, units: Units = None) -> Array:
        """See `Population.respond`. Images have the field's size, or the network's input's."""
        maps = self.maps(images, units)
        return maps[:, :, maps.shape[2] // 2, maps.shape[3] // 2]

    def maps(self, images: Array, units: Units = None) -> Array:
        """Return the responses of the whole window of positions: ``[image, unit, dy, dx]``."""
        device, indices = str(self.field.device), get_unit_indices(self, units)
        pixels = as_float_images(images)
        batch = pixels if is_tensor(pixels) else torch.from_numpy(np.array(pixels, order="C"))
        batch = self._to_input_layout(batch).to(device, self.network.dtype)
        with use_full_precision(device), disable_autocast(device):
            responses = self._evaluate_units(batch, indices)
        responses = responses.relu() if self.rectify else responses
        return responses.to(pixels.device) if is_tensor(pixels) else to_numpy(responses)

    def _to_input_layout(self, images: torch.Tensor) -> torch.Tensor:
        """Validate the shape of `images` and return them as ``[image, channel, row, column]``."""
        network = self.network
        shapes = dict.fromkeys([self.receptive_field.shape, self.field.shape, network.input_size])
        batch = images[..., None] if images.ndim == 3 else images
        has_valid_size = batch.ndim == 4 and batch.shape[1:3] in shapes
        if not has_valid_size or batch.shape[3] not in (1, network.channels):
            sizes = " or ".join(f"[image, {r}, {c}, {network.channels}]" for r, c in shapes)
            raise InputError(f"images must have the shape {sizes}, not {list(images.shape)}")
        return batch.permute(0, 3, 1, 2).expand(-1, network.channels, -1, -1)

    def _evaluate_units(self, images: torch.Tensor, units: np.ndarray) -> torch.Tensor:
        visible_box, measured = self.evaluator.visible_box, self.field.measured
        channels = torch.tensor(units, dtype=torch.long, device=images.device)
        for image_box in (self.network.input_box, visible_box, self.receptive_field):
            if image_box.shape == images.shape[2:]:
                return self.evaluator(images[visible_box.to_slices(image_box)], channels)
        assert measured is not None, "any other image size implies measured fields"
        groups, responses = self.field.group_by_position(units), []
        for group in groups:
            center = measured.centers[units[group[0]]]
            top, left = map(int, np.subtract(center, self.field.center))
            image_box = Box(top, top + self.field.shape[0], left, left + self.field.shape[1])
            recentered = pad_to_box(images, image_box, visible_box, GRAY)
            responses.append(self.evaluator(recentered, channels[group]))
        return torch.cat(responses, 1)[:, np.argsort(np.concatenate(groups))]


def _unpickle_layer(
    fingerprint: str,
    name: str,
    field: Field,
    source: Network | dict[str, Any],
    arguments: ProbeArguments,
) -> LayerUnits:
    key = fingerprint, arguments.device
    with _UNPICKLE_LOCK:
        if key not in _UNPICKLED_LAYERS:
            network = source if isinstance(source, Network) else load_network(**source)
            _UNPICKLED_LAYERS.clear()
            _UNPICKLED_LAYERS[key] = probe(network, **arguments._asdict())
        # Another machine may round a measured center differently, so `field` is preserved.
        return replace(_UNPICKLED_LAYERS[key], name=name, field=field)


def _build_field(network: Network, plan: EvaluationPlan, device: str) -> Field:
    """Return the field that experiments draw stimuli on."""
    visible_box, center = plan.evaluator.visible_box, plan.center
    shape, measured = visible_box.shape, None
    diameter: float = max(plan.receptive_field.shape)
    if plan.measure_fields:
        measured = _measure_fields(network, plan, device)
        sizes = [size for size in measured.diameters if not math.isnan(size)]
        diameter = round(float(np.median(sizes)), 1) if sizes else float(diameter)
        center = measured.centers[0]
    assert center is not None, "a plan has a center unless measure_fields is set"
    center = center[0] - visible_box.top, center[1] - visible_box.left
    if measured is not None and plan.shape[1:] == (1, 1):
        # An odd shape that covers any unit's inputs when it is centered on that unit.
        radius = int(measured.reach // 2)
        rows, columns = (2 * min(radius, side - 1) + 1 for side in network.input_size)
        # `_evaluate_units` does not recenter images of these shapes.
        while (rows, columns) in (network.input_size, shape, plan.receptive_field.shape):
            columns += 2
        shape, center = (rows, columns), ((rows - 1) / 2, (columns - 1) / 2)
    return Field(shape, center, diameter, network.channels == 3, device, measured=measured)


def _measure_fields(network: Network, plan: EvaluationPlan, device: str) -> MeasuredFields:
    unit_count, sides = plan.shape[0], network.input_size
    has_positions = plan.shape[1:] != (1, 1)
    if has_positions and plan.center is not None:
        bands = list(map(_assign_symmetric_bands, plan.center, sides, strict=True))
        profiles = _measure_profiles(network, plan, device, bands, _MAX_IMAGES_FOR_SIZES)
        centers = np.tile(plan.center, (unit_count, 1))
    else:
        bands = [np.arange(side) * min(side, _MAX_BANDS) // side for side in sides]
        profiles = _measure_profiles(network, plan, device, bands, _MAX_IMAGES)
        centers = np.tile(np.array(sides, float) // 2, (unit_count, 1))
        for axis, profile in enumerate(profiles):
            if has_positions and profile.any():
                centroid = find_peak_centroid(profile.sum(0))
                centers[:, axis] = round_to_grid(centroid, sides[axis], plan.shape[1 + axis])
            elif not has_positions:
                # Whole pixels, since a subpixel shift would blur a grating.
                for unit in np.flatnonzero(profile.any(1)):
                    centers[unit, axis] = round(find_peak_centroid(profile[unit]))
    sizes, reaches = np.full((2, unit_count), np.nan)
    for unit in np.flatnonzero(profiles[0].any(1) & profiles[1].any(1)):
        widths = [_compute_widths(profiles[axis][unit], centers[unit, axis]) for axis in (0, 1)]
        width, reaches[unit] = np.max(widths, 0)
        sizes[unit] = round(min(2 * width, reaches[unit]), 1)
    reach = float(np.nanmax(reaches)) if np.isfinite(reaches).any() else float(max(sides))
    return MeasuredFields(tuple(map(tuple, centers.tolist())), tuple(sizes.tolist()), reach)


def _assign_symmetric_bands(center: float, side: int) -> np.ndarray:
    """Return each pixel's band index, from log-spaced bins of its distance to `center`."""
    edges = [1, 2, 3, *(step * 2**octave for octave in range(10) for step in (4, 6))]
    bins = np.searchsorted(edges, np.abs(np.arange(side) - center), "right")
    return np.unique(bins, return_inverse=True)[1]


def _compute_widths(profile: np.ndarray, center: float) -> tuple[float, float]:
    """Return the widths around `center` that hold `_VARIANCE_FRACTION` and all of `profile`."""
    covering_widths = np.round(2 * np.abs(np.arange(len(profile)) - center) + 1)
    widths, width_indices = np.unique(covering_widths, return_inverse=True)
    fractions = np.cumsum(np.bincount(width_indices, profile)) / profile.sum()
    width = np.interp(_VARIANCE_FRACTION, [0, *fractions], [0, *widths])
    return width, covering_widths[profile > 0].max()


def _measure_profiles(
    network: Network, plan: EvaluationPlan, device: str, bands: list[np.ndarray], max_images: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return variance ``[unit, row]`` and ``[unit, column]``. `bands` label rows and columns."""
    in_rows, in_columns = (np.arange(labels.max() + 1)[:, None] == labels for labels in bands)
    size = network.input_size
    band_masks = [np.broadcast_to(mask[:, None], size) for mask in in_rows]
    band_masks += [np.broadcast_to(mask, size) for mask in in_columns]
    masks = torch.tensor(np.array([np.zeros(size, bool), *band_masks]))[:, None]
    image_count = int(np.clip(_PIXEL_BUDGET // masks.numel(), _MIN_IMAGES, max_images))
    replacements = network.generate_noise(image_count, seed=3)
    channels = torch.arange(plan.shape[0], device=device)
    crop = plan.evaluator.visible_box.to_slices(network.input_box)

    def measure_pair(pair: tuple[torch.Tensor, torch.Tensor]) -> np.ndarray:
        batches = (torch.where(mask, *pair)[crop].to(device) for mask in masks.split(_BATCH_SIZE))
        window = torch.cat([plan.evaluator(images, channels).cpu() for images in batches])
        responses = window[:, :, window.shape[2] // 2, window.shape[3] // 2].double().numpy()
        changes = np.abs(responses[1:] - responses[0])
        return np.where(changes > _ROUNDING_TOLERANCE * np.abs(responses).max(0), changes, 0) ** 2

    def measure_changes(backgrounds: torch.Tensor) -> np.ndarray:
        pairs = list(zip(replacements, backgrounds, strict=True))
        return np.array(list(map_work(measure_pair, pairs, label=f"{network.name}, fields")))

    squared_changes = measure_changes(network.generate_noise(image_count, seed=4))
    variance = squared_changes.sum(0)
    # A selective unit with a threshold rarely responds to noise, so gratings drive it instead.
    is_silent = squared_changes.any(1).mean(0) < 0.25
    if is_silent.any():
        gratings = _draw_background_gratings(network, image_count)
        variance[:, is_silent] += measure_changes(gratings).sum(0)[:, is_silent]
    by_row, by_column = np.split(variance.T, [len(in_rows)], 1)
    return (by_row / in_rows.sum(1)) @ in_rows, (by_column / in_columns.sum(1)) @ in_columns


def _draw_background_gratings(network: Network, image_count: int) -> torch.Tensor:
    """Return full-field gratings that span orientations, phases, and periods of 3 to 32 px."""
    indices = np.arange(image_count)
    gratings = describe_gratings(
        period=np.geomspace(3, 32, image_count),
        orientation=indices * 180 * (3 - 5**0.5) / 2,  # The golden angle spaces them evenly.
        phase=indices * 360 * 2**0.5,
        diameter=4 * max(network.input_size),
    )
    images = draw_gratings(Field(network.input_size, (0, 0), 1), gratings, 1)
    return torch.tensor(images, dtype=network.dtype)
