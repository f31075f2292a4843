"""Write a small result of each kind, from simulated data and scikit-image's samples.

Run it with a release on the path, to add that release's files to the compatibility tests::

    PYTHONPATH=RELEASE_CHECKOUT python write_release_files.py format_1/COMMIT
"""

import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
import torch
import xarray as xr

from surroundlab import cnn_probe, data, experiments, fitting, stimuli
from surroundlab.data.results import as_result

SIZE_DESIGN = pd.DataFrame({"diameter": np.geomspace(0.1, 8, 10)})
SIZE_PARAMETERS = {"kc": 100, "ks": 2, "wc": 0.6, "ws": 2}


def make_curve_fits():
    """Yield fits to simulated responses of three units and to choices, and a design check."""
    tables = [
        fitting.simulate_table(SIZE_DESIGN, "rog", SIZE_PARAMETERS, repeats=3, seed=unit)
        for unit in range(3)
    ]
    table = pd.concat(tables, keys=range(3), names=["unit"]).reset_index(level=0)
    yield "curves", fitting.fit_table(table, ["rog", "dog"], by="unit", resamples=20)
    yield "design", fitting.check_design(SIZE_DESIGN, "rog", SIZE_PARAMETERS, experiments=3)

    center, ratio = np.tile(np.meshgrid([0.1, 0.2, 0.4], np.geomspace(0.3, 1.5, 6)), 30)
    center, ratio = center.ravel(), ratio.ravel()
    trials = pd.DataFrame({"center_contrast": center, "reference_contrast": center * ratio})
    trials["surround_contrast"] = 0.5
    trials["chose_center"] = np.random.default_rng(0).binomial(1, 1 / (1 + (ratio / 0.7) ** 5))
    yield "curves-choices", fitting.fit_table(trials, "normalization", resamples=0, folds=0)
    if hasattr(fitting, "fit_psychometric"):
        options = {
            "by": "center_contrast",
            "level": "reference_contrast",
            "outcome": "chose_center",
        }
        yield "psychometric", fitting.fit_psychometric(trials, **options)
    if hasattr(fitting, "fit_scene"):
        yield "curves-observers", fit_observers()


def fit_observers():
    table = fitting.simulate_table(SIZE_DESIGN, "rog", SIZE_PARAMETERS, repeats=3)
    return fitting.fit_table(table, ["scene", "standard-far"], resamples=0, folds=0)


def make_image_results():
    """Yield the results that come from scikit-image's samples."""
    images = [skimage.data.camera()[row : row + 96, 200:296] / 255 for row in range(100, 400, 60)]
    fit = fitting.fit_weights(images, window=3)
    yield "weights", fitting.assess_weights(fit, images, resamples=20)
    yield "mixture", fitting.fit_mixture(images, patches=2000, resamples=0)
    if hasattr(fitting, "fit_scene"):
        yield "scene", fitting.fit_scene([skimage.data.camera()], places=1500, resamples=0)
    contours = experiments.detect_contours(images[0][:24, :24], truth=np.eye(24, dtype=bool))
    yield "contours", contours
    scores = xr.Dataset({"performance": contours["performance"].expand_dims(image=["camera"])})
    yield "contour-scores", as_result(scores, "contour-scores", data.settings_of(contours))
    (textures,) = stimuli.synthesize_textures(skimage.data.gravel() / 255, size=128, steps=2)
    yield "textures", textures.isel(row=slice(16), column=slice(16))


def make_model_results():
    """Yield the results of experiments on a built-in model and on a random convolution."""
    column = experiments.examine("normalization", preset="quick")
    yield "tuning", column.result
    yield "scoreboard", experiments.scoreboard([column])
    yield "layouts", experiments.simulate_layouts("normalization", sweeps=["phase"])
    if hasattr(experiments, "predict"):
        responses = experiments.predict("linear", {"diameter": [1, 2, 4]})
        yield "responses", responses.isel(example=[0])

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 7, bias=False), torch.nn.ReLU())
    module[0].weight.data -= module[0].weight.data.mean((2, 3), keepdim=True)  # Ignore gray.
    layer = cnn_probe.probe(cnn_probe.load_network(module, input_size=15), "L1", rectify=False)
    settings = experiments.VisualizationSettings(steps=20, diameter=4, permutations=1, exchange=2)
    result = experiments.visualize(layer, [0, 1], settings=settings)
    yield "visualization", result
    center = result["center_picture"].values[0]
    yield "search", experiments.search_surround(layer, 0, center, 4, presentations=60)


def main():
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    for name, result in chain(make_model_results(), make_curve_fits(), make_image_results()):
        data.save_result(result, directory / f"{name}.nc")


if __name__ == "__main__":
    main()
