"""Apply fitted normalization weights, as a population or to whole images."""

import numpy as np
import xarray as xr

from surroundlab.base.errors import InputError, check_choice
from surroundlab.data.images import as_pixels
from surroundlab.data.results import check_kind, settings_of
from surroundlab.models.normalization import DEFAULT_C50, NormalizationUnits, normalization_units
from surroundlab.statistics.bases import Basis
from surroundlab.statistics.luminance import compute_encoded_luminance
from surroundlab.statistics.pooling import (
    PoolSettings,
    crop_window_centers,
    make_isotropic,
    predict_variance,
)


def get_settings_and_basis(fit: xr.Dataset) -> tuple[PoolSettings, Basis]:
    """Return the settings and the basis of a `fit_weights` result that was fitted to images."""
    check_kind(fit, "weights", "fit")
    settings = PoolSettings.from_settings(settings_of(fit))
    basis = settings.get_basis()
    if basis is None:
        raise InputError("fit has no basis to filter images with: it was fitted to coefficients")
    return settings, basis


def get_band_indices(fit: xr.Dataset) -> list[int]:
    """Return the indices, in the basis, of the bands that `fit` normalizes."""
    return fit.indexes["neighbor_band"].get_indexer(fit["band"].values).tolist()


def fitted_units(
    fit: xr.Dataset,
    *,
    c50: float = DEFAULT_C50,
    weights: str = "weight",
    isotropic: bool = False,
    name: str = "fitted",
) -> NormalizationUnits:
    """Build a population from a result of `fit_weights`, with one unit for each band.

    The fitted ``sigma^2`` describes the lowest-contrast regions of photographs, and would saturate
    the units near 0.1% contrast. So the weights are kept and ``sigma^2`` is set by `c50`, which is
    an assumption; see `normalization_units`.

    Parameters
    ----------
    fit
        A result of `fit_weights` or `assess_weights`. It must have a basis.
    c50
        The contrast, as a fraction, at which a full-field preferred grating half-saturates a unit.
    weights
        The fit's variable to use, such as ``null_weight``. ``resampled_weight`` gives every band
        of the first bootstrap refit, then every band of the second, and so on.
    isotropic
        Average the weights over directions.
    name
        The population's name in tables and figures.

    Returns
    -------
    NormalizationUnits
        Units labeled by their bands, which apply the fit's luminance encoding to their input.

    Examples
    --------
    >>> from surroundlab import data, fitting
    >>> fit = fitting.fit_weights(data.sample_photographs()[2], window=5)
    >>> fitted_units(fit).labels
    ['horizontal', 'vertical', 'diagonal']
    """
    settings, basis = get_settings_and_basis(fit)
    choices = [str(variable) for variable in fit if str(variable).endswith("weight")]
    check_choice("weights", weights, choices)
    maps = fit[weights].transpose(..., "band", "neighbor_band", "dy", "dx").values.astype(float)
    maps = maps.reshape(-1, *maps.shape[-3:])
    refit_count = len(maps) // fit.sizes["band"]
    bands = get_band_indices(fit) * refit_count
    if isotropic:
        maps = make_isotropic(maps)
    return normalization_units(basis, bands, maps, c50=c50, luminance=settings.luminance, name=name)


def normalize(fit: xr.Dataset, image: np.ndarray) -> xr.Dataset:
    """Normalize an image with a fit's weights and its fitted ``sigma^2``.

    Each coefficient C becomes ``R = C^2 / v``, with ``v = sigma^2 + sum_k w_k P_k^2`` over its
    neighbors P.

    Parameters
    ----------
    fit
        A result of `fit_weights`. It must have a basis.
    image
        ``[row, column]`` or ``[row, column, rgb]``, on the scale of the fitted images, since
        ``sigma^2`` depends on it. Integers are scaled to 0..1, as in files.

    Returns
    -------
    xarray.Dataset
        ``coefficient`` C, ``variance`` v and ``response`` R, each on ``[band, row, column]``,
        wherever the whole window fits inside the image. The coordinates are the pixel positions
        of the kernels' centers.

    References
    ----------
    Simoncelli & Schwartz (1999). Modeling surround suppression in V1 neurons with a
    statistically-derived normalization model. Advances in Neural Information Processing Systems 11.

    Examples
    --------
    >>> from surroundlab import data, fitting
    >>> image = data.read_image(data.sample_photographs()[2])
    >>> normalized = normalize(fitting.fit_weights(image, window=5), image)
    >>> round(float(normalized["response"].mean()), 2)  # v predicts C^2.
    1.0
    """
    settings, basis = get_settings_and_basis(fit)
    pixels = as_pixels(np.asarray(image), "image")
    min_size = basis.get_min_image_size(settings.window)
    if min(pixels.shape[:2]) < min_size:
        raise InputError(f"image: is too small; this fit needs {min_size} x {min_size} pixels")
    coefficients = basis.decompose(compute_encoded_luminance(pixels, settings.luminance, "image"))
    energy = coefficients**2
    band_fits = zip(fit["weight"].values, fit["sigma2"].values, strict=True)
    variance = np.stack([predict_variance(energy, weight, sigma2) for weight, sigma2 in band_fits])
    centers = crop_window_centers(coefficients[get_band_indices(fit)], settings.window)
    offset = (min_size - 1) / 2
    dims = ("band", "row", "column")
    return xr.Dataset(
        {
            "coefficient": (dims, centers),
            "variance": (dims, variance),
            "response": (dims, centers**2 / variance),
        },
        coords={
            "band": fit["band"].values,
            "row": offset + basis.stride * np.arange(variance.shape[1]),
            "column": offset + basis.stride * np.arange(variance.shape[2]),
        },
    )
