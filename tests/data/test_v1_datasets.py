"""Each summary in `V1_DATASETS` is recomputed from its source table."""

import numpy as np
import pandas as pd
import pytest

from tests.v1_tables import SUMMARIES, read_full_tables, read_size_tuning


@pytest.fixture
def tables(shared):
    return {
        name: pd.DataFrame(
            {**dataset.design, "response": dataset.response}, range(len(dataset.response))
        )
        for name, dataset in read_full_tables(shared / "data").items()
    }


def assert_summary_matches(name, table, scale=1.0):
    """Match each row of the summary's design to the nearest rows of `table`, and average them."""
    summary = SUMMARIES[name]
    design = pd.DataFrame(summary.design)
    distances = np.abs(design.to_numpy()[:, None] - table[list(design)].to_numpy())
    distances = (distances * np.where(design.columns == "diameter", 0.01, 1)).sum(-1)
    is_nearest = np.isclose(distances, distances.min(1, keepdims=True))
    rows = pd.Series(is_nearest @ table["response"] / is_nearest.sum(1))
    expected = rows.groupby(np.array(summary.points or rows.index)).mean() / scale
    np.testing.assert_allclose(summary.response, expected, atol=0.0051)


def test_size_matches_mean_of_units(shared):
    expected = read_size_tuning(shared / "data", SUMMARIES["size"].design["diameter"])
    np.testing.assert_allclose(SUMMARIES["size"].response, expected.response, atol=0.005)


def test_cavanaugh_summaries_match_tables(tables):
    assert_summary_matches("surround-orientation", tables["surround-orientation"])
    for name in ("size-by-contrast", "disc-and-annulus", "contrast-by-surround"):
        assert_summary_matches(name, tables[name], tables[name]["response"].max())


def test_center_by_surround_matches_mirrored_table(tables):
    table = tables["center-by-surround"]
    angles = ["center_orientation", "surround_orientation"]
    table = pd.concat([table, table.assign(**-table[angles])])
    table[angles] = (table[angles] + 60) % 180 - 60
    assert_summary_matches("center-by-surround", table, table["response"].max())


def test_plaids_match_mirrored_table(tables):
    table = tables["plaids"]
    swapped = table.rename(
        columns={"center_contrast": "plaid_contrast", "plaid_contrast": "center_contrast"}
    )
    table = pd.concat([table, swapped.assign(center_orientation=table["center_orientation"] + 90)])
    has_contrast = table["center_contrast"] > 0
    table["center_orientation"] = abs((table["center_orientation"] + 90) % 180 - 90) * has_contrast
    assert_summary_matches("plaids", table)
