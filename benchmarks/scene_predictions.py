"""`scene` on data that it was not calibrated on: ``python -m benchmarks.scene_predictions DATA``.

DATA is a directory with the laboratories' files ``li/``, ``foley/`` and ``mannion.csv``.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from surroundlab import data, experiments, fitting, observer_fitting, observers, report
from surroundlab.statistics.dependence import compute_variance_explained

LI_DIAMETERS = np.array([0.03, 0.06, 0.13, 0.28, 0.59, 1.2, 2.6, 5.4, 11, 24])


def score_annuli(directory, scene):
    (workbook,) = directory.glob("li/*.xlsx")
    sheet = pd.read_excel(workbook, "Fig2", header=None)
    for layer, rows in (("output", [2, 3]), ("input", [5, 6])):
        table = pd.DataFrame(
            {"diameter": np.tile(LI_DIAMETERS, 2), "annulus": np.repeat([0, 1], 10)}
        )
        table["response"] = sheet.iloc[rows, 2:12].to_numpy(float).ravel()
        datasets = [experiments.read_dataset(table, name=layer)]
        default = experiments.rank_observers([scene], datasets)
        fitted = observer_fitting.calibrate(scene, datasets)
        for name, result in (("default", default), ("calibrated on it", fitted)):
            annuli = result["predicted"].values[
                0, result["series"].str.contains("center contrast 0")
            ]
            print(
                f"Li, {layer} layers, {name}: R² {result['r2'].item():.2f}, annuli", annuli.round(2)
            )


def score_masking(directory):
    table = pd.read_csv(directory / "foley/foley_data.csv")
    mask, is_parallel = (
        10 ** (table["c_mask"] / 20) * (table["c_mask"] < 0),
        table["orientation"] == 0,
    )
    design = {"pedestal_contrast": mask * is_parallel, "plaid_contrast": mask * ~is_parallel}
    design |= {"plaid_orientation": table["orientation"], "diameter": 3}
    for name in ("scene", "scene-human"):
        observer = observers.load_observer(name)
        preferred, scores = experiments.preferred_grating(observer.population), {}
        for threshold in np.geomspace(0.01, 0.08, 7):  # Only the sensitivity is fitted.
            person = experiments.Person(
                observer, lone_threshold=threshold, places=1, preferred=preferred
            )
            decibels = 20 * np.log10(person.thresholds(design)[0].clip(max=1))
            scores[threshold] = compute_variance_explained(table["c_target"].to_numpy(), decibels)
        print(f"Foley, {name}: R² {max(scores.values()):.2f}", np.round([*scores.values()], 2))


def score_staircases(directory, scene):
    constants = ["diameter = 3", "outer_diameter = 20", "period = 1", "surround_contrast = 0.25"]
    derive = [*constants, "surround_orientation = 90 * (1 - i_ori)"]
    table = data.read_table(directory / "mannion.csv", derive=derive, where="i_onset == 1")
    fit = fitting.fit_table(
        table, [scene, "tuned-surround"], by="i_subj_curr", guess=0.25, resamples=0
    )
    print("Mannion", report.held_out_table(fit).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    labs, observer = Path(sys.argv[1]), replace(observers.load_observer("scene"), replicates=None)
    score_annuli(labs, observer)
    score_masking(labs)
    score_staircases(labs, observer)
