"""Flexible normalization: units that infer whether center and surround share a mixer.

``x = v g + n``, with ``g ~ N(0, C)``, ``n ~ N(0, N)`` and a Rayleigh mixer v::

    p(x)     = sum_v p(v) N(x; 0, v^2 C + N)
    E[g | x] = sum_v p(v | x) v C (v^2 C + N)^-1 x

With ``W' N W = I`` and ``W' C W = diag(s)``, the entries of ``y = W' x`` are independent for any
given v, with the variances ``v^2 s + 1``. So all values of v cost one matrix product.

A unit has 24 filter outputs, in (even, odd) pairs. The first 8 are the center's, at 0, 45, 90 and
135 degrees from the preferred orientation. The other 16 have the preferred orientation, at 8
positions counter-clockwise around a ring, starting at one end of the stripes. So every unit's
filters are a rotation of the horizontal unit's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from surroundlab.base.arrays import Array, convert_like, get_namespace, is_tensor
from surroundlab.base.errors import InputError, check_range
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parallel import limit_blas_threads, map_work
from surroundlab.base.parameters import FactoryMade, Parameter, declare_parameters
from surroundlab.base.population import (
    GRAY,
    Field,
    Units,
    check_images,
    describe_population,
    get_unit_indices,
)
from surroundlab.data.results import check_kind, settings_of
from surroundlab.statistics.bases import GABOR_SIGMA
from surroundlab.statistics.luminance import apply_encoding

ORIENTATIONS = (0.0, 45.0, 90.0, 135.0)
RING_POSITIONS = tuple(45.0 * step for step in range(8))
"""Degrees around the ring from a unit's stripes: 0 and 180 are its ends, 90 and 270 its flanks."""
GROUPS = {"center": slice(0, 8), "surround": slice(8, 24), "joint": slice(0, 24)}
"""The groups of a unit's outputs that can have a mixer in common."""
PREFERRED_PAIR = slice(0, 2)
"""The center's filters at the preferred orientation."""
OUTPUT_COUNT = 24
PERIOD_RANGE = (3, 16)
"""The minimum and maximum period, in pixels."""
_FILTER_RADIUS = 3 * GABOR_SIGMA  # In periods.
DEFAULT_NOISE = 0.1
"""The ratio of noise variance to signal variance, ``tr N / tr C``. It is assumed, not fitted."""
NOISE = Parameter(bounds=(1e-4, 10), is_fixed=True)
RETRAIN_MESSAGE = (
    "This mixture has five components, a form that surroundlab no longer runs. Train it again "
    "on the same images, with surroundlab fit-mixture or fitting.fit_mixture"
)
_MAX_NORM = 1e6
_RESPONSES_PER_BATCH = 4096
_MIXER_STEP = 0.15
"""The grid step between small mixers, in log units."""
_MIXER_KNEE = 4.0
"""Above this mixer the steps become linear, since the posterior's width in v stays near 0.5."""
_MIN_EXPONENT = -50.0


class ScaleMixture(NamedTuple):
    """One group of filters in each of several units, factored by `factor_covariances`."""

    whitener: Array
    """``[unit, n, n]``: W'."""
    colorer: Array
    """``[unit, n, n]``: its inverse."""
    precision: Array
    """``[unit, v, n]``: ``1 / (v^2 s + 1)``."""
    constant: Array
    """``[unit, v, 1]``: ``log p(v) + log N(0; 0, v^2 C + N)``."""
    gain: Array
    """``[unit, n, v]``: ``v s / (v^2 s + 1)``."""


def _make_mixer_grid(min_mixer: float, max_mixer: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of v from `min_mixer` to `max_mixer`, and each log Rayleigh probability.

    The spacing changes smoothly from logarithmic to linear, which keeps sums over the grid
    within about 1e-5 of the integrals.

    >>> v, log_probability = _make_mixer_grid(0.005, 20)
    >>> len(v), round(float(np.exp(log_probability) @ v**2), 6)
    (79, 2.0)
    """
    steps = np.arange(
        np.log(min_mixer / _MIXER_KNEE), max_mixer / _MIXER_KNEE + _MIXER_STEP, _MIXER_STEP
    )
    v = _MIXER_KNEE * np.logaddexp(0, steps)
    widths = _MIXER_KNEE * special.expit(steps) * _MIXER_STEP
    log_probability = np.log(v * widths) - v**2 / 2
    # The first point also represents all smaller v, whose probabilities are a geometric series.
    log_probability[0] -= np.log1p(-np.exp(-2 * _MIXER_STEP))
    return v, log_probability


def _decompose_covariances(
    covariance: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return s ``[unit, n]`` and W' ``[unit, n, n]``, the generalized eigensystem of C and N."""
    noise_whitener = np.linalg.inv(np.linalg.cholesky(noise))
    signal, rotation = np.linalg.eigh(noise_whitener @ covariance @ noise_whitener.swapaxes(1, 2))
    return signal, rotation.swapaxes(1, 2) @ noise_whitener


def factor_covariances(covariance: np.ndarray, noise: np.ndarray, max_norm: float) -> ScaleMixture:
    """Factor C and N ``[unit, n, n]`` for outputs with ``sqrt(x' C^-1 x) <= max_norm``."""
    signal, whitener = _decompose_covariances(covariance, noise)
    # Below min_mixer, noise dominates the signal. The posterior's mode is below sqrt(max_norm).
    min_mixer = min(0.03 / np.sqrt(signal.sum(1).max()), 0.01)
    v, log_probability = _make_mixer_grid(min_mixer, np.sqrt(max_norm) + 6)
    precision = 1 / (v[:, None] ** 2 * signal[:, None, :] + 1)
    log_determinant = np.linalg.slogdet(2 * np.pi * noise)[1][:, None] - np.log(precision).sum(2)
    gain = v[:, None] * signal[:, None, :] * precision
    constant = (log_probability - log_determinant / 2)[..., None]
    return ScaleMixture(whitener, np.linalg.inv(whitener), precision, constant, gain.swapaxes(1, 2))


def compute_posterior(group: ScaleMixture, outputs: Array) -> tuple[Array, Array]:
    """Return ``log p(x)`` ``[unit, image]`` and ``E[g | x]`` for `outputs` ``[unit, n, image]``."""
    xp = get_namespace(outputs)
    whitened = group.whitener @ outputs
    log_joint = group.constant - group.precision @ (whitened * whitened / 2)
    peak = xp.amax(log_joint, axis=1, keepdims=True)
    # Smaller terms are negligible, and numbers near underflow are very slow.
    joint = xp.exp(xp.clip(log_joint - peak, _MIN_EXPONENT, None))
    total = joint.sum(axis=1, keepdims=True)
    estimate = group.colorer @ (whitened * (group.gain @ joint) / total)
    return (peak + xp.log(total))[:, 0], estimate


def make_unit_filters(period: float, spacing: float) -> np.ndarray:
    """Return ``[orientation, output, row, column]`` for a ring of radius `spacing` pixels."""
    check_range("period", period, *PERIOD_RANGE)
    check_range(f"spacing, for a period of {period:g} px,", spacing, 0.75 * period, 8 * period)
    radius = math.floor(spacing + _FILTER_RADIUS * period)
    down, right = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    pixels = right - 1j * down  # Complex coordinates, so that multiplication rotates them.
    pairs = []
    for orientation in ORIENTATIONS:
        rotated = pixels / _make_phasor(orientation)
        center = [_make_gabor(rotated / _make_phasor(angle), period) for angle in ORIENTATIONS]
        ring = [
            _make_gabor(rotated - spacing * _make_phasor(angle), period) for angle in RING_POSITIONS
        ]
        pairs.append(center + ring)
    even_and_odd = np.stack([np.real(pairs), np.imag(pairs)], axis=2)
    return even_and_odd.reshape(len(ORIENTATIONS), OUTPUT_COUNT, *pixels.shape)


def _make_phasor(degrees: float) -> complex:
    return np.exp(1j * np.deg2rad(degrees))


def _make_gabor(pixels: np.ndarray, period: float) -> np.ndarray:
    """Return a horizontal complex Gabor, truncated to a disc, at subpixel coordinates `pixels`."""
    distance = np.abs(pixels) / period
    # Rounding error must not decide whether a pixel on the boundary is included.
    is_inside = distance.round(9) <= _FILTER_RADIUS
    envelope = np.exp(-(distance**2) / (2 * GABOR_SIGMA**2)) * is_inside
    envelope /= envelope.sum()
    carrier = np.exp(2j * np.pi * pixels.imag / period)
    return 2 * envelope * (carrier - (envelope * carrier).sum())


def compute_white_noise_covariance(filters: np.ndarray) -> np.ndarray:
    """Return the outputs' covariance ``[orientation, output, output]`` for unit-variance pixels."""
    flat = filters.reshape(*filters.shape[:2], -1)
    return flat @ flat.swapaxes(1, 2)


@cache
def make_symmetry_matrices() -> np.ndarray:
    """Return ``[4, output, output]``: the linear maps of a unit's outputs under reflections.

    They are the identity, reflections along and across the stripes, and rotation by 180 degrees.
    """
    # A reflection maps each filter to another one or to its negative, for any period and spacing.
    filters = make_unit_filters(period=4, spacing=6)[0]
    views = [filters, filters[:, ::-1], filters[:, :, ::-1], filters[:, ::-1, ::-1]]
    inverse = np.linalg.pinv(filters.reshape(OUTPUT_COUNT, -1))
    return np.array([view.reshape(OUTPUT_COUNT, -1) @ inverse for view in views]).round()


@dataclass(frozen=True, eq=False)
class FlexibleUnits(FactoryMade):
    """One unit for each orientation of each mixture. See `flexible_units`.

    Parameters
    ----------
    name
        The population's name in tables and figures.
    field
        The image patch that is the units' input.
    labels
        One name for each unit.
    filters
        ``[orientation, output, row, column]``, centered in the field.
    luminance
        The encoding that pixels pass through first.
    log_odds
        ``[unit]``: the prior's log odds that center and surround share a mixer.
    groups
        The ``center``, ``surround`` and ``joint`` scale mixtures of all units.
    """

    name: str
    field: Field
    labels: Sequence[str]
    filters: np.ndarray
    luminance: str
    log_odds: np.ndarray
    groups: dict[str, ScaleMixture]

    __repr__ = describe_population

    @cached_property
    def fingerprint(self) -> str:
        """See `Population.fingerprint`."""
        arrays = [array for group in self.groups.values() for array in group]
        return compute_fingerprint(self.luminance, self.filters, self.log_odds, *arrays)

    @property
    def ignores_polarity(self) -> bool:
        """Whether an image and its negative give the same responses."""
        return self.luminance == "linear"

    def respond(self, images: Array, units: Units = None) -> Array:
        """See `Population.respond`."""
        responses, _ = self._infer_units(images, units)
        return responses

    def shared_probability(self, images: Array, units: Units = None) -> Array:
        """Return the posterior probability that a unit's center and surround share a mixer.

        It measures the inferred homogeneity of the two, and gates surround suppression
        (Coen-Cagli, Kohn & Schwartz 2015).

        Parameters
        ----------
        images
            ``[image, row, column]``, as for `respond`.
        units
            The indices of the units; by default all.

        Returns
        -------
        array or tensor
            ``[image, unit]``, from 0 to 1.
        """
        _, shared = self._infer_units(images, units)
        return shared

    def _infer_units(self, images: Array, units: Units) -> tuple[Array, Array]:
        """Return the responses and the probabilities of a shared mixer, each ``[image, unit]``."""
        images, indices = check_images(self.field, images), get_unit_indices(self, units)
        xp = get_namespace(images)
        with limit_blas_threads():
            outputs = self._filter_images(images)
            log_odds = convert_like(self.log_odds[indices, None], outputs)
            groups = {
                name: ScaleMixture(*(convert_like(array[indices], outputs) for array in group))
                for name, group in self.groups.items()
            }
            batch_size = max(_RESPONSES_PER_BATCH // len(indices), 16)

            def infer_batch(start: int) -> tuple[Array, Array]:
                batch = outputs[indices % len(ORIENTATIONS), :, start : start + batch_size]
                return mix_estimates(groups, log_odds, batch)

            starts = range(0, max(len(images), 1), batch_size)
            batches = map_work(infer_batch, starts, parallel=not is_tensor(images))
            responses, shared = zip(*batches, strict=True)
        return xp.concatenate(responses), xp.concatenate(shared)

    def _filter_images(self, images: Array) -> Array:
        """Return the filters' outputs ``[orientation, output, image]``."""
        size = self.filters.shape[-1]
        margin = (self.field.shape[0] - size) // 2
        crop = images[:, margin : margin + size, margin : margin + size]
        if crop.dtype.itemsize < 4:  # Half precision cannot hold the squared outputs.
            crop = crop.float() if is_tensor(crop) else crop.astype(np.float32)
        # Subtracting gray first makes a blank image give exactly 0.
        blank = apply_encoding(convert_like(np.array(GRAY), crop), self.luminance, GRAY)
        contrast = (apply_encoding(crop, self.luminance, GRAY) - blank).reshape(len(crop), size**2)
        outputs = convert_like(self.filters.reshape(-1, size**2), crop) @ contrast.T
        return outputs.reshape(len(ORIENTATIONS), OUTPUT_COUNT, len(crop))


def mix_estimates(
    groups: dict[str, ScaleMixture], log_odds: Array, outputs: Array
) -> tuple[Array, Array]:
    """Return responses and ``p(shared | x)`` for `outputs` ``[unit, output, image]``."""
    pair, shared = estimate_pair(groups, log_odds, outputs)
    # Unlike a square root, torch's norm has a finite gradient at 0.
    return get_namespace(outputs).linalg.norm(pair, axis=1).T, shared.T


def estimate_pair(
    groups: dict[str, ScaleMixture], log_odds: Array, outputs: Array
) -> tuple[Array, Array]:
    """Return ``E[g | x]`` of the first two outputs, ``[unit, 2, image]``, and ``p(shared | x)``."""
    xp = get_namespace(outputs)
    log_p, estimate = {}, {}
    for name, indices in GROUPS.items():
        log_p[name], estimate[name] = compute_posterior(groups[name], outputs[:, indices])
    posterior_log_odds = log_odds + log_p["joint"] - log_p["center"] - log_p["surround"]
    shared = (1 + xp.tanh(posterior_log_odds / 2)) / 2  # The logistic, without overflow.
    joint, center = estimate["joint"][:, PREFERRED_PAIR], estimate["center"][:, PREFERRED_PAIR]
    return center + shared[:, None] * (joint - center), shared


def has_five_components(fit: xr.Dataset) -> bool:
    """Return whether `fit` is a five-component mixture, which surroundlab 0.1 saved."""
    return fit.sizes["component"] == 5


@declare_parameters(noise=NOISE)
def flexible_units(
    fit: xr.Dataset,
    *,
    noise: float = DEFAULT_NOISE,
    resampled: bool = False,
    name: str = "flexible",
) -> FlexibleUnits:
    """Build units from a result of `fit_mixture`: the center's ``E[g | x]``, pooled over phase.

    A unit observes noisy filter outputs: ``x = v g + n``, with ``g ~ N(0, C)``,
    ``n ~ N(0, N)`` and a Rayleigh mixer v. For a group of filters with one mixer::

        p(x)     = sum_v p(v) N(x; 0, v^2 C + N)
        E[g | x] = sum_v p(v | x) v C (v^2 C + N)^-1 x

    The center and the surround are one such group, or two independent ones. The two estimates
    are averaged by their posterior probabilities, and the response is the modulus of that average
    over the unit's preferred even and odd filter.

    Parameters
    ----------
    fit
        A result of `fit_mixture`.
    noise
        ``tr N / tr C`` over a unit's 24 filters, from 0.0001 to 10. N is the filters' covariance
        under white noise. With more noise, responses stay linear up to a higher contrast.
    resampled
        Return the units of each bootstrap refit in sequence, instead of those of the full fit.
    name
        The population's name in tables and figures.

    Returns
    -------
    FlexibleUnits
        Four units for each mixture, which prefer stripes at 0, 45, 90 and 135 degrees and the
        fit's period. Tensors keep their gradient. The method ``shared_probability(images)`` gives
        the posterior probability that center and surround share a mixer.

    References
    ----------
    Coen-Cagli, Dayan & Schwartz (2012). Cortical surround interactions and perceptual salience via
    natural scene statistics. PLoS Computational Biology 8(3), e1002405.

    Coen-Cagli, Kohn & Schwartz (2015). Flexible gating of contextual influences in natural vision.
    Nature Neuroscience 18, 1648-1655.

    Festa, Aschner, Davila, Kohn & Coen-Cagli (2021). Neuronal variability reflects probabilistic
    inference tuned to natural image statistics. Nature Communications 12, 3635.

    Examples
    --------
    >>> from surroundlab import data, fitting
    >>> flexible_units(fitting.fit_mixture(data.sample_photographs()[2:4], patches=4000))
    <flexible: 4 units, 51 px field>
    """
    check_kind(fit, "mixture", "fit")
    if has_five_components(fit):
        raise InputError(RETRAIN_MESSAGE)
    if resampled and "resample" not in fit.dims:
        raise InputError("fit has no refits: train the mixture with `resamples`, on >= 5 images")
    settings = settings_of(fit)
    period, luminance = settings["period"], settings["luminance"]
    filters = make_unit_filters(period, settings["spacing"])
    prefix = "resampled_" if resampled else ""
    prior = fit[f"{prefix}prior"].sel(component="shared").values.ravel()
    covariance = fit[f"{prefix}joint_covariance"].values.reshape(-1, OUTPUT_COUNT, OUTPUT_COUNT)
    mixture_count = len(prior) // len(ORIENTATIONS)

    white = np.tile(compute_white_noise_covariance(filters), (mixture_count, 1, 1))
    pixel_variance = noise * np.trace(covariance, 0, 1, 2) / np.trace(white, 0, 1, 2)
    noise_cov = pixel_variance[:, None, None] * white
    max_norm = _compute_max_norm(covariance, white, filters.shape[-1], luminance)
    groups = {
        group: factor_covariances(covariance[:, span, span], noise_cov[:, span, span], max_norm)
        for group, span in GROUPS.items()
    }
    # With a margin of one period, the largest gratings extend beyond the filters.
    field = Field.square(filters.shape[-1] + 2 * round(period), period=period)
    labels = [f"{angle:g}deg" for angle in ORIENTATIONS] * mixture_count
    return FlexibleUnits(name, field, labels, filters, luminance, special.logit(prior), groups)


def _compute_max_norm(
    covariance: np.ndarray, white: np.ndarray, size: int, luminance: str
) -> float:
    """Return an upper bound on ``sqrt(x' C^-1 x)`` for images in 0..1 of `size` x `size` pixels."""
    amplitude = np.ptp(apply_encoding(np.array([0.0, 1.0]), luminance, GRAY)) / 2
    min_variance = _decompose_covariances(covariance, white)[0].min()
    if min_variance < (size * amplitude / _MAX_NORM) ** 2:
        raise InputError(
            "fit's training images had too little contrast for inputs in 0..1: scale them to that "
            "range, and retrain the mixture"
        )
    return size * amplitude / np.sqrt(min_variance)
