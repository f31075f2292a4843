"""The responses of the standard and scene models, and training the latter."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from benchmarks.cases import Case, generate_mosaics, save_inputs, time_calls, time_without_answer
from surroundlab import data, fitting, models
from surroundlab.base.parameters import get_values
from surroundlab.models import standard


def sample_patches(count, field):
    windows = sliding_window_view(next(generate_mosaics(1, (512, 512))) / 255, field.shape)
    rows, columns = np.random.default_rng(0).integers(len(windows), size=(2, count))
    return windows[rows, columns]


def make_standard_pair():
    from tests import naive

    units = models.standard_units(far_gain=standard.FAR_GAIN)
    parameters = standard.FAR_GAIN, standard.FAR_WIDTH
    size, side = units.field.shape[0], units.bank.side
    return units, lambda: naive.make_standard_model(size, *parameters, side)


def make_scene_pair():
    from tests import naive

    fit = fitting.fit_scene(data.sample_photographs(), resamples=0)
    units = models.scene_units(fit)
    return units, lambda: naive.make_scene_model(
        fit["weight"].values, **get_values(units.parameters)
    )


def time_model(make_pair, count):
    units, _ = make_pair()
    images = sample_patches(count, units.field)
    return time_calls(lambda: units.respond(images).tolist())


def time_reference(make_pair, count):
    units, make_reference = make_pair()
    images, respond = sample_patches(count, units.field), make_reference()
    with fft.set_workers(-1):
        return time_calls(lambda: respond(images).tolist())


def describe_agreement(actual, expected):
    return f"differs by {np.abs(np.divide(actual, expected) - 1).max():.2%} at most"


def save_photographs(count):
    return save_inputs(generate_mosaics(count, (512, 768)))


def time_training(count):
    directory = save_photographs(count)
    return time_without_answer(lambda: fitting.fit_scene(directory))


def make_case(name, make_pair, sizes):
    sides = partial(time_model, make_pair), partial(time_reference, make_pair)
    return Case(name, sizes, "images", *sides, describe_agreement)


CASES = [
    make_case("standard-far", make_standard_pair, (24, 240)),
    make_case("scene", make_scene_pair, (100, 1000)),
    Case(
        "fit-scene",
        (20, 200),
        "images of 512 x 768",
        time_training,
        command=lambda n: ["fit-scene", save_photographs(n)],
    ),
]
