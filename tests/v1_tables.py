"""The seven full tables that `V1_DATASETS` summarizes, from a directory of laboratories' data."""

from dataclasses import replace

import numpy as np
import pandas as pd

from surroundlab import data

SUMMARIES = {dataset.name: dataset for dataset in data.V1_DATASETS}


def replace_rows(name, design, response):
    design = {column: np.asarray(values) for column, values in design.items()}
    return replace(SUMMARIES[name], design=design, response=list(response), points=None, series=())


def read_size_tuning(directory, sizes):
    """Average the units' curves at `sizes` times their summation fields, where measured."""
    table = pd.read_csv(directory / "tables/v1_size_tuning.csv")
    curves = []
    for _, trials in table.groupby("unit"):
        means = trials.groupby("diameter")["response"].mean()
        diameters, responses = np.log(means.index.to_numpy()), means.to_numpy() / means.max()
        first = np.argmax(responses >= 0.95)
        crossing = slice(max(first - 1, 0), first + 1)
        field = np.interp(0.95, responses[crossing], diameters[crossing])
        curves.append(np.interp(field + np.log(sizes), diameters, responses, np.nan, np.nan))
    return replace_rows("size", {"diameter": sizes}, np.nanmean(curves, 0))


def read_full_tables(directory):
    """Return each data set with all of its rows. Lengths are divided by the summation field."""
    cavanaugh = directory / "labs/cavanaugh"
    sizes = pd.read_csv(cavanaugh / "contrast_size.csv")
    annuli = pd.read_csv(cavanaugh / "neuronA_disc_annulus.csv")
    is_annulus = annuli["stimulus"] == "annulus"
    # The other directions differ by direction selectivity, which no static model has.
    directions = pd.read_csv(cavanaugh / "selectivity_fig3D_mean_of_34.csv")
    directions = directions[directions["direction_deg"].abs() <= 90]
    contrasts = pd.read_csv(cavanaugh / "selectivity_fig5A.csv").melt("center_contrast")
    pairs = pd.read_csv(directory / "labs/trott_born/center_by_surround.csv")
    differences = pairs["surround_orientation_absolute"] - pairs["center_orientation"]
    plaids = pd.read_csv(directory / "labs/busse/plaids.csv")
    datasets = [
        read_size_tuning(directory, np.geomspace(0.25, 8, 21)),
        replace_rows(
            "size-by-contrast",
            {"diameter": sizes["radius"] / 0.68, "center_contrast": sizes["contrast"]},
            sizes["response"],
        ),
        replace_rows(
            "disc-and-annulus",
            {"diameter": annuli["diameter"] / 1.3, "annulus": 1 * is_annulus},
            annuli["response"],
        ),
        replace_rows(
            "surround-orientation",
            {"surround_contrast": 1, "surround_orientation": directions["direction_deg"]},
            directions["mean_surround_response"],
        ),
        replace_rows(
            "contrast-by-surround",
            {
                "center_contrast": contrasts["center_contrast"],
                "surround_contrast": 0.5 * ~contrasts["variable"].str.contains("alone"),
                "surround_orientation": 90 * contrasts["variable"].str.contains("orthogonal"),
            },
            contrasts["value"],
        ),
        replace_rows(
            "center-by-surround",
            {
                "center_orientation": pairs["center_orientation"],
                "surround_contrast": pairs["surround_present"],
                "surround_orientation": differences.fillna(0),
            },
            pairs["response"],
        ),
        replace_rows(
            "plaids",
            {
                "center_orientation": -plaids["preferred_orientation"],
                "center_contrast": plaids["contrast_at_0"] / 100,
                "plaid_contrast": plaids["contrast_at_90"] / 100,
                "plaid_phase": 90,
            },
            plaids["response"],
        ),
    ]
    return {dataset.name: dataset for dataset in datasets}
