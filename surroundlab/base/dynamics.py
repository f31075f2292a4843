"""The capability of responses over time, and the adapter that averages them over a window."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from surroundlab.base.arrays import Array, get_namespace
from surroundlab.base.errors import InputError, check_range
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parameters import (
    FunctionPopulation,
    ModelFactory,
    PopulationView,
    get_parameters,
)

MAX_STEPS = 5000
_BATCH_PIXELS = 20_000_000


class UnstableError(InputError):
    """A recurrent model has no stable steady state for the stimulus at `index` in its batch."""

    index = 0


@runtime_checkable
class Dynamic(Protocol):
    """The capability of a model that responds over time."""

    def respond_over_time(self, frames: Array, time_step: float) -> Array:
        """Return ``[trial, time, unit]`` for frames ``[trial, time, row, column(, rgb)]``.

        Each trial starts at rest. A frame lasts `time_step` ms, and is read at its end.
        """


@dataclass(frozen=True, repr=False)
class _WindowAverage(FunctionPopulation):
    model: Dynamic | None = None


def get_dynamic_model(population: object) -> Any:
    """Return the `Dynamic` model that `population` is, views or averages, or else None."""
    while isinstance(population, PopulationView):
        population = population.original
    model = population.model if isinstance(population, _WindowAverage) else population
    return model if isinstance(model, Dynamic) else None


def compute_time_courses(model: Any, frames: Array, time_step: float) -> Array:
    """Return ``model.respond_over_time(frames, time_step)``, after validating its shape."""
    responses = model.respond_over_time(frames, time_step)
    if tuple(np.shape(responses)) != (expected := (*frames.shape[:2], len(model.labels))):
        raise InputError(
            f"respond_over_time of {model.name} returned the shape {list(np.shape(responses))}; it "
            f"must return [trial, time, unit], here {list(expected)}"
        )
    return responses


def average_window(model: Any, window: tuple[float, float], time_step: float = 1.0) -> Any:
    """Make a population from a model that responds over time, for any experiment or fit.

    Parameters
    ----------
    model
        Has a population's ``name``, ``field`` and ``labels``, and the method of `Dynamic`. Its
        ``fingerprint`` and its parameters are used if it has them.
    window, time_step
        The start and stop of the average from each image's onset, and a frame's duration, in ms.

    Returns
    -------
    FunctionPopulation
        `predict` presents a design with onsets to `model` itself.
    """
    dynamic = get_dynamic_model(model)
    if dynamic is None or not all(hasattr(dynamic, key) for key in ("name", "field", "labels")):
        raise InputError("`model` must have name, field, labels and respond_over_time")
    check_range("`time_step`", time_step, 1e-3)
    check_range("the start of `window`", window[0], 0)
    check_range("the stop of `window`", window[1], window[0] + time_step, MAX_STEPS * time_step)
    steps = [int(limit / time_step + 0.5) for limit in window]
    digest = getattr(model, "fingerprint", None) and compute_fingerprint(
        model.fingerprint, steps, time_step
    )
    respond = partial(_average_frames, dynamic, time_step, *steps)
    average = _WindowAverage(respond, model.field, model.labels, model.name, digest, model=dynamic)
    factory = ModelFactory(
        partial(_rebuild_average, model, window, time_step), get_parameters(model)
    )
    return factory.attach_to(average)


def _average_frames(model: Any, time_step: float, start: int, stop: int, images: Array) -> Array:
    shape, means = (stop, *images.shape[1:]), []
    batch_size = max(_BATCH_PIXELS // int(np.prod(shape)), 1)
    for batch in (images[i : i + batch_size, None] for i in range(0, len(images), batch_size)):
        frames = get_namespace(images).broadcast_to(batch, (len(batch), *shape))
        means.append(compute_time_courses(model, frames, time_step)[:, start:].mean(1))
    return get_namespace(means[0]).concatenate(means)


def _rebuild_average(model: Any, window: Any, time_step: float, /, **values: float) -> Any:
    return average_window(model.with_parameters(**values), window, time_step)
