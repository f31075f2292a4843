"""Analytic observers: Gabor units, a linear filter, inhibition, and front ends for equations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from surroundlab.base.arrays import Array, to_numpy
from surroundlab.base.errors import InputError
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parallel import limit_blas_threads, map_work
from surroundlab.base.parameters import (
    FunctionPopulation,
    ModelFactory,
    Parameter,
    declare_parameters,
)
from surroundlab.base.population import GRAY, Field
from surroundlab.models.curves.curve_model import CurveModel
from surroundlab.models.curves.readouts import RESPONSE
from surroundlab.models.equations import ModelSource, curve_model, is_built_in
from surroundlab.models.equations.size_equations import compute_dog, compute_rog, dog, rog
from surroundlab.models.inhibition import Inhibition, find_pointwise_maximum
from surroundlab.models.normalization import DEFAULT_C50, NormalizationUnits, normalization_units
from surroundlab.statistics.bases import (
    GABOR_SIGMA,
    Band,
    Basis,
    make_gabor_basis,
    make_gabor_kernel,
)
from surroundlab.stimuli.apertures import rotate_coordinates

type PoolShape = Callable[[np.ndarray, np.ndarray], np.ndarray]

_PERIOD, _VERTICAL = 6.0, 90.0
_BATCH_SIZE = 16
ILLUSTRATIVE: dict[str, dict[str, float]] = {
    "normalization": {"Rmax": 1, "a": 2, "b": 2, "s": 0.1, "k": 1},
    "xing-heeger": {"k": 100, "p": 2.3, "q": 2, "a": 100, "We": 0.4, "pe": 0.3, "Wi": 50, "qi": 2},
    "multiplicative": {"A": 1, "a": 2, "b": 2, "s": 0.1, "B": 1, "q": 1, "g": 2},
    "rog": {"kc": 100, "ks": 1, "wc": 2.4, "ws": 6},
    "dog": {"Ke": 1, "Ki": 0.2, "a": 2.4, "b": 6},
}
"""Parameters for the built-in observers, which are not fitted to data. Widths are in periods."""


def gaussian_pool(along: float = 2.0, across: float = 2.0) -> PoolShape:
    """Return a Gaussian pool, with its sigmas along and across the unit's stripes in periods.

    Parameters
    ----------
    along
        The sigma toward the stripes' ends.
    across
        The sigma toward their flanks.

    Returns
    -------
    callable
        A `pool` for `gabor_units`: from distances along and across, in periods, to a weight that
        is 1 at the center.
    """
    return lambda a, b: np.exp(-((a / along) ** 2 + (b / across) ** 2) / 2)


def gabor_units(
    *,
    period: float = 8.0,
    orientations: Sequence[float] = (0.0, 45.0, 90.0, 135.0),
    pool: PoolShape | None = None,
    reach: float = 5.0,
    c50: float = DEFAULT_C50,
    name: str = "gabor",
) -> NormalizationUnits:
    """Build Gabor energy units, each divided by a pool of units of the same orientation.

    The response is ``C^2 / (sigma^2 + sum_k w_k P_k^2)``; see `normalization_units`. Unlike a
    fitted pool, this one may include the unit's position.

    Parameters
    ----------
    period
        The filters' period in pixels, > 2.
    orientations
        Each unit's preferred orientation, in degrees counter-clockwise from horizontal.
    pool
        The weight at a distance along and across the stripes, in periods. Weights are scaled to
        sum to 1. With None the units have no surround.
    reach
        The radius, in periods, past which the pool is 0.
    c50
        The contrast, as a fraction, at which a full-field preferred grating half-saturates a unit.
        Without a pool it only scales the response.
    name
        The population's name in tables and figures.

    Returns
    -------
    NormalizationUnits
        One unit for each orientation.

    Examples
    --------
    >>> gabor_units(orientations=[45], pool=gaussian_pool(along=3, across=1)).labels
    ['45deg']
    """
    basis = make_gabor_basis([period], orientations, stride=1)
    offsets = np.arange(-int(reach * period), int(reach * period) + 1) / period
    up, right = -offsets[:, None], offsets[None, :]
    weights = np.zeros((len(orientations), len(orientations), len(offsets), len(offsets)))
    if pool is not None:
        for unit, orientation in enumerate(orientations):
            shape = pool(*rotate_coordinates(up, right, np.float64(orientation)))
            shape = shape * (np.hypot(up, right) <= reach)
            if shape.min() < 0 or not shape.sum() > 0:
                raise InputError(
                    f"pool must be >= 0 and not all 0; got {shape.min():g} to {shape.max():g}"
                )
            weights[unit, unit] = shape / shape.sum()
    bands = range(len(orientations))
    return normalization_units(basis, bands, weights, c50=c50, takes_linear=True, name=name)


def linear_unit(period: float = _PERIOD, *, name: str = "linear") -> FunctionPopulation:
    """Build a control: one even, vertical Gabor filter, on a field padded for a surround.

    Parameters
    ----------
    period
        The filter's period in pixels.
    name
        The population's name in tables and figures.

    Returns
    -------
    FunctionPopulation
        One unit, whose response is the filter's signed output.
    """
    kernel = np.pad(make_gabor_kernel(period, _VERTICAL).real, int(3 * period))

    def respond(images: Array) -> np.ndarray:
        return np.tensordot(to_numpy(images) - GRAY, kernel, 2)[:, None]

    field = Field.square(len(kernel), period=period, takes_linear=True)
    return FunctionPopulation(respond, field, ["vertical"], name, compute_fingerprint(kernel))


@declare_parameters(alpha=Parameter(bounds=(0, np.inf), is_fixed=True))
def inhibition_unit(
    period: float = 4.0, alpha: float = 1.0, *, name: str = "inhibition"
) -> FunctionPopulation:
    """Build a vertical complex cell with Yao's two-flank inhibition, ``[E - alpha H]+``.

    E is the energy at the center pixel. H is as in `inhibit`: the minimum over the two flanks.

    Parameters
    ----------
    period
        The Gabor filters' period in pixels.
    alpha
        The strength of inhibition. At 1, uniform energy cancels.
    name
        The population's name in tables and figures.

    Returns
    -------
    FunctionPopulation
        One unit, on a field that contains both flanks.
    """
    settings = Inhibition(GABOR_SIGMA * period, alpha, cell="complex")
    kernels = np.array([settings.make_kernel(angle) for angle in settings.angles])
    basis = Basis(tuple(Band("", angle) for angle in settings.angles), kernels, 1)
    flank = settings.make_surround_kernel(_VERTICAL)
    similarity = settings.compute_similarity(_VERTICAL).astype(np.float32)
    flanks = np.stack([flank, flank[::-1, ::-1]], -1).astype(np.float32)
    vertical_index, center = list(settings.angles).index(_VERTICAL), len(flank) // 2

    def respond_to_batch(contrast: np.ndarray) -> np.ndarray:
        pairs = basis.filter(contrast, range(settings.orientations))
        squared = [even * even + odd * odd for even, odd in pairs]
        max_squared, argmax = find_pointwise_maximum(squared)
        inhibition = np.tensordot(np.sqrt(max_squared) * similarity[argmax], flanks, 2).min(1)
        return np.sqrt(squared[vertical_index][:, center, center]) - alpha * inhibition

    def respond(images: Array) -> np.ndarray:
        contrast = (to_numpy(images) - GRAY).astype(np.float32)
        batches = np.array_split(contrast, -(-len(contrast) // _BATCH_SIZE))
        with limit_blas_threads():
            responses = list(map_work(respond_to_batch, batches, parallel=True))
        return np.maximum(np.concatenate(responses), 0)[:, None]

    field = Field.square(len(flank) + basis.size - 1, period=period, takes_linear=True)
    return FunctionPopulation(
        respond, field, ["vertical"], name, compute_fingerprint(settings), ignores_polarity=True
    )


def curve_units(
    model: ModelSource,
    values: dict[str, Any] | None = None,
    *,
    labels: Sequence[str] = ("vertical",),
    name: str | None = None,
) -> FunctionPopulation:
    """Apply a contrast or size model to a vertical Gabor front end with a period of 6 px.

    A contrast model's Ct is the amplitude of the center's quadrature pair, and Cs the root mean
    square amplitude from 1.5 to 5 periods away. A size model's mechanisms sum amplitude with the
    radial weights for which a disc of diameter x gives ``erf(x / w)``; its widths are in periods.

    Parameters
    ----------
    model
        A built-in model, or any function of ``center_contrast`` and ``surround_contrast``.
    values
        Its parameters. Each may be an array, with one entry for each label. The default is
        `ILLUSTRATIVE`, or the function's defaults.
    labels, name
        The names of the units and of the population, in tables and figures.

    Returns
    -------
    FunctionPopulation
        One unit for each label.
    """
    equation = curve_model(model)
    if values is None:
        values = _get_default_values(equation)
    parameters = {
        key: Parameter(value=value, is_fixed=True)
        for key, value in values.items()
        if isinstance(value, int | float)
    }
    build = partial(_build_curve_units, equation, values, labels, name)
    return ModelFactory(build, parameters).create_population()


def _build_curve_units(
    model: CurveModel,
    values: dict[str, Any],
    labels: Sequence[str],
    name: str | None,
    /,
    **changes: float,
) -> FunctionPopulation:
    values = values | changes
    ring = gabor_units(
        period=_PERIOD, orientations=[_VERTICAL], pool=lambda a, b: 1.0 * (np.hypot(a, b) >= 1.5)
    )
    if set(model.columns.values()) <= {"center_contrast", "surround_contrast"}:
        respond = _make_contrast_front_end(ring, model, values)
    elif model.function in (rog.function, dog.function):
        respond = _make_size_front_end(ring, model, values)
    else:
        raise InputError(
            f"{model.name} cannot take images: only a function of center_contrast and "
            "surround_contrast, rog and dog have a front end"
        )

    def broadcast_responses(images: Array) -> np.ndarray:
        return np.broadcast_to(respond(to_numpy(images)), (len(images), len(labels)))

    # A user's function may be edited under the same name, so its responses are never cached.
    digest = compute_fingerprint(model.name, *values, *map(np.asarray, values.values()))
    fingerprint = digest if is_built_in(model) else None
    name = name or model.name
    return FunctionPopulation(broadcast_responses, ring.field, labels, name, fingerprint)


def _get_default_values(model: CurveModel) -> dict[str, float]:
    for name, values in ILLUSTRATIVE.items():
        if curve_model(name).function is model.function:
            return values
    return dict(model.defaults)


def _make_contrast_front_end(
    ring: NormalizationUnits, model: CurveModel, values: dict[str, Any]
) -> Callable[[np.ndarray], np.ndarray]:
    contrasts = np.linspace(0, 1, 5)
    probe_stimuli = {"center_contrast": contrasts, "surround_contrast": contrasts[:, None]}
    model = model.examine(RESPONSE, probe_stimuli)

    def respond(images: np.ndarray) -> np.ndarray:
        center, surround = np.sqrt(ring.energies(images, np.zeros(1, int))) / GRAY
        stimuli = {"center_contrast": center, "surround_contrast": surround}
        return model.observe(RESPONSE, stimuli, values)

    return respond


def _make_size_front_end(
    ring: NormalizationUnits, model: CurveModel, values: dict[str, Any]
) -> Callable[[np.ndarray], np.ndarray]:
    model.observe(RESPONSE, {"diameter": 1.0}, values)  # Validates the parameter names.
    narrow, wide = (np.reshape(values[name], -1) for name in model.ordered)

    def compute_drive(amplitude: np.ndarray, width: np.ndarray) -> np.ndarray:
        pixels = np.hypot(*Field.square(amplitude.shape[-1]).coordinates())
        radius = np.maximum(pixels, 0.25)[..., None] / _PERIOD
        weights = np.exp(-((2 * radius / width) ** 2)) / radius
        field_fraction = special.erf(2 * radius[0].min() / width)
        return np.tensordot(amplitude, weights * field_fraction / weights.sum((0, 1)), 2)

    def respond(images: np.ndarray) -> np.ndarray:
        ((even, odd),) = ring.basis.filter(images - GRAY, [0])
        amplitude = np.hypot(even, odd) / GRAY
        center, surround = compute_drive(amplitude, narrow), compute_drive(amplitude, wide)
        if model.function is dog.function:
            response = compute_dog(center, surround, values["Ke"] * narrow, values["Ki"] * wide)
        else:
            response = compute_rog(center, surround, values["kc"], values["ks"])
        return response + values.get("R0", 0)

    return respond
