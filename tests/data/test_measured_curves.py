"""Each curve in `data.published` is recomputed from its public source data."""

import numpy as np
import pandas as pd

from surroundlab import data, fitting, report
from surroundlab.data.published import MATCHES, THRESHOLDS


def test_matches_equal_mean_shift_in_near_surround(shared):
    table = pd.read_csv(shared / "data/labs/pokorny.csv")
    shifts = [(table[f"near{angle}"] - table["target"]).mean() for angle in MATCHES.x]
    np.testing.assert_allclose(1 + np.array(shifts) / 80, MATCHES.y, atol=0.001)


def test_thresholds_equal_geometric_mean_of_subject_ratios(shared):
    table = data.read_table(shared / "data/labs/canoluk.csv")
    fit = fitting.fit_psychometric(table, "iv", "dv", guess=0.5, by=["subject", "cond"])
    log_thresholds = np.log(
        report.psychometric_table(fit).pivot(index="subject", columns="cond")["threshold"]
    )
    actual = np.exp(
        log_thresholds[["same", "diff"]].sub(log_thresholds["iso"], axis=0).astype(float).mean()
    )
    np.testing.assert_allclose(actual, THRESHOLDS.y, rtol=0.01)
