"""Benchmark of the contour operator."""

import numpy as np

from benchmarks.cases import Case, generate_mosaics, save_inputs, time_calls
from surroundlab import models


def time_operator(operator, count):
    images, settings = (
        [image / 255 for image in generate_mosaics(count, (512, 512))],
        models.Inhibition(),
    )
    return time_calls(lambda: [float(operator(image, settings).mean()) for image in images])


def time_baseline(count):
    from tests import naive

    return time_operator(naive.inhibit, count)


CASES = [
    Case(
        "contours",
        (2, 20),
        "images of 512 x 512",
        lambda count: time_operator(lambda *args: models.inhibit(*args).response, count),
        time_baseline,
        lambda a, b: f"means differ by {np.abs(np.divide(a, b) - 1).max():.0e}",
        lambda count: ["contours", save_inputs(generate_mosaics(count, (512, 512)))],
    )
]
