"""Contour scores with inhibition, without it, and of Canny.

Each method gets its own grid of settings. "Best" is its best single setting for all images. "Held
out" scores each image with the setting that is best for the others.
"""

from itertools import product

import numpy as np
from skimage import feature

from benchmarks.cases import SHARED
from surroundlab import data, experiments, models
from surroundlab.experiments.contour_detection import (
    DEFAULT_STRONG,
    DEFAULT_WEAK,
    match_ground_truth,
)
from surroundlab.models.inhibition import apply_hysteresis, thin_edges

THRESHOLDS = list(product((0.006, 0.009, DEFAULT_STRONG, 0.018), (DEFAULT_WEAK, 0.2, 0.4, 0.6)))
SIGMAS = (2.4, 2.8, 3.2, 4)


def make_detector(settings_grid):
    def sweep_settings(image):
        for settings in settings_grid:
            strength = thin_edges(models.inhibit(image, settings), settings)
            yield from (apply_hysteresis(strength, *pair) for pair in THRESHOLDS)

    return sweep_settings


def sweep_canny(image):
    for sigma, high, low in product((1.5, 2, 2.5, 3.2), (0.9, 0.94, 0.97, 0.985), (0.6, 0.8, 0.9)):
        yield feature.canny(image, sigma, low, high, use_quantiles=True, mode="reflect")


def main():
    directory = SHARED / "data/contours"
    pairs = [
        (data.read_image(path), data.read_image(truth) < 0.5)
        for path, truth in match_ground_truth(data.find_images([directory]), directory).items()
    ]
    methods = {
        "defaults": lambda image: [experiments.detect_contours(image)["contours"].values],
        "flanks, simple cells": make_detector(
            [models.Inhibition(*args) for args in product(SIGMAS[:3], (2, 2.6))]
        ),
        "flanks, complex cells": make_detector(
            [models.Inhibition(*args, cell="complex") for args in product(SIGMAS[:3], (1.6, 2))]
        ),
        "whole ring": make_detector(
            [models.Inhibition(*args, "ring") for args in product(SIGMAS[:3], (1, 1.5))]
        ),
        "no inhibition": make_detector(
            [
                models.Inhibition(sigma, 0, cell=cell)
                for sigma, cell in product(SIGMAS, ("simple", "complex"))
            ]
        ),
        "Canny": sweep_canny,
    }
    print("| Method | Best | Held out |\n|---|---|---|")
    for name, detect in methods.items():
        scores = np.array(
            [
                [models.contour_score(contours, truth)["performance"] for contours in detect(image)]
                for image, truth in pairs
            ]
        )
        held_out = scores[np.arange(len(scores)), (scores.sum(0) - scores).argmax(1)]
        print(f"| {name} | {scores.mean(0).max():.3f} | {held_out.mean():.3f} |", flush=True)


if __name__ == "__main__":
    main()
