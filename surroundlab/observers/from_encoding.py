"""The neurons of a `fit_encoding` result, as an observer."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr

from surroundlab.base.arrays import Array, convert_like, get_namespace
from surroundlab.base.errors import InputError, check_choice
from surroundlab.base.feature_maps import compute_feature_maps, make_gaussian_weights
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parameters import FunctionPopulation
from surroundlab.base.population import GRAY, MeasuredFields
from surroundlab.data.results import settings_of
from surroundlab.fitting.encoding.readout import apply_output_function
from surroundlab.observers.from_tables import load_named_factory, load_saved_source
from surroundlab.observers.observer import Observer, as_unit_sample

_BATCH_SIZE = 8


def make_encoding_observer(
    fit: xr.Dataset, name: str, selector: str | None, load: Callable[..., Observer]
) -> Observer:
    """Return the readouts of the model `selector`, or of the best one, at the field's center."""
    sources, shape = settings_of(fit)["observers"], tuple(settings_of(fit)["resized_shape"])
    if selector is not None and ".py:" in selector.lower():
        observer = load_named_factory(name, selector, sources, load)
        selector = observer.name
    else:
        selector = selector or list(sources)[fit["cv_r2"].values.mean(1).argmax()]
        check_choice(f"the model after {name}@", selector, sources)
        observer = load_saved_source(name, selector, sources[selector], load)
    model, readouts = observer.population, fit.sel(model=selector).dropna("channel")
    weights, output = readouts["weight"].values, readouts["output"].values
    maps = compute_feature_maps(model, model.field.expand_channels(np.full((1, *shape), GRAY)))
    channels = np.s_[:] if observer.units is None else observer.units
    if maps.values[:, channels].shape[1] != weights.shape[1]:
        raise InputError(f"{name}: {model.name} lacks the {weights.shape[1]} channels of the fit")
    index = np.rint(((np.array(shape) - 1) / 2 - maps.origin) / maps.stride)
    sigmas, sigma_indices = np.unique(readouts["site"].values[:, 2], return_inverse=True)
    axes = (make_gaussian_weights(maps.values.shape[2 + i], index[i], sigmas) for i in (0, 1))
    windows = np.einsum("sr,sc->rcs", *axes).reshape(-1, len(sigmas))

    def compute_responses(images: Array) -> Array:
        sums = []
        for start in range(0, len(images), _BATCH_SIZE):
            values = compute_feature_maps(model, images[start : start + _BATCH_SIZE]).values
            pooled = values.reshape(*values.shape[:2], -1) @ convert_like(windows, values)
            features = pooled[:, channels][..., sigma_indices]
            sums.append((features * convert_like(weights.T, values)).sum(1))
        total = get_namespace(sums[0]).concatenate(sums)
        return apply_output_function(total, convert_like(output, total))

    filter_size = 4 * model.field.period if model.field.period else model.field.diameter
    sizes = np.minimum(filter_size + 2 * maps.stride * sigmas[sigma_indices], min(shape))
    center = tuple((maps.origin + maps.stride * index).tolist())
    measured = MeasuredFields((center,) * len(sizes), tuple(sizes.tolist()), min(shape))
    # The maps have several scales, so the field has no period, and experiments search them all.
    field = replace(model.field, shape=shape, center=center, period=None, measured=measured)
    field = replace(field, diameter=float(np.median(sizes)))
    parts = field, channels, sigmas[sigma_indices], weights, output
    fingerprint = model.fingerprint and compute_fingerprint(model.fingerprint, *parts)
    labels, name = fit["unit"].values.tolist(), f"{name}@{selector}" if len(sources) > 1 else name
    return as_unit_sample(FunctionPopulation(compute_responses, field, labels, name, fingerprint))
