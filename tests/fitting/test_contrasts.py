"""Within-subject and between-group contrasts of fitted quantities."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtr

from benchmarks.psychometric import measure_contrast_false_positives
from surroundlab import InputError, fitting, report
from surroundlab.fitting.censoring import estimate_censored_effect
from surroundlab.statistics.inference import estimate_mean_effect
from tests import synthetic
from tests.synthetic import make_grid


def simulate_study(rng, effect, subject_count=16):
    """Simulate a surround that scales the PSE by 1.8 in controls and 1.8 / `effect` in patients."""
    table = make_grid(
        observer=range(subject_count),
        surround=["none", "parallel"],
        level=np.linspace(0.1, 0.9, 11),
    )
    table["group"] = np.where(table["observer"] % 2, "patient", "control")
    is_parallel, is_patient = table["surround"] == "parallel", table["group"] == "patient"
    noise = np.exp(rng.normal(0, 0.06, (subject_count, 2)))[table["observer"], 1 * is_parallel]
    pse = 0.3 * noise * np.where(is_parallel, 1.8, 1)
    pse /= np.where(is_parallel & is_patient, effect, 1)
    return table.assign(n_trials=30, chose=rng.binomial(30, ndtr((table["level"] - pse) / 0.08)))


def fit_study(table, **options):
    return fitting.fit_psychometric(table, "level", "chose", by="observer,surround", **options)


def test_contrasts_recover_simulated_group_effect(rng):
    fit = fit_study(simulate_study(rng, 1.35), between="group")
    contrasts = report.contrasts_table(fit).set_index("contrast")
    truths = {
        "parallel / none, in control": 1.8,
        "parallel: patient / control": 1 / 1.35,
        "parallel / none: patient / control": 1 / 1.35,
        "none: patient / control": 1,
    }
    for name, truth in truths.items():
        row = contrasts.loc[name]
        assert truth * 0.8 < row["low"] < truth < row["high"] < truth * 1.25
        assert (row["p"] < 0.05) == (truth != 1)
    thresholds = report.psychometric_table(fit).set_index(["surround", "observer"])["threshold"]
    ratios = report.ratios_table(fit).query("condition == 'parallel'").set_index("person")
    expected = thresholds["parallel"] / thresholds["none"]
    np.testing.assert_allclose(ratios["relative"][expected.index], expected)
    assert contrasts.loc["parallel / none", "value"] == pytest.approx(stats.gmean(expected))


@pytest.mark.parametrize(("n1", "n2"), [(6, 6), (12, 12), (12, 30), (14, None)])
def test_estimate_mean_effect_has_nominal_false_positive_rate(rng, n1, n2):
    effects = [
        estimate_mean_effect(rng.normal(0, 2, n1), n2 and rng.normal(0, 1, n2)) for _ in range(800)
    ]
    assert 0.025 < np.mean([effect.p < 0.05 for effect in effects]) < 0.075
    assert all((effect.p <= 0.05) == (effect.low * effect.high > 0) for effect in effects)


def test_estimate_mean_effect_equals_welch_test_for_small_samples(rng):
    first, second = rng.normal(1, 1, 4), rng.normal(0, 2, 5)
    test, effect = (
        stats.ttest_ind(first, second, equal_var=False),
        estimate_mean_effect(first, second),
    )
    np.testing.assert_allclose(effect[1:], [*test.confidence_interval(), test.pvalue])


def test_fit_table_compares_size_measures_between_groups():
    tables = [
        synthetic.simulate_size_tuning(12, "response", synthetic.draw_poisson, 20, ks).table(
            8, seed=0
        )
        for ks in (2, 6)
    ]
    table = (
        tables[0]
        .assign(area="V1")
        .merge(tables[1].assign(area="V2", unit=tables[1]["unit"] + 8), "outer")
    )
    fit = fitting.fit_table(table, "rog", by="unit", between="area", resamples=0, folds=0)
    row = report.contrasts_table(fit).set_index("quantity").loc["suppression_index"]
    low, high = (synthetic.simulate_size_tuning(12, "", None, 1, ks).truth for ks in (2, 6))
    assert row[["contrast", "scale"]].tolist() == ["V2 − V1", "difference"]
    assert 0 < row["low"] < high["suppression_index"] - low["suppression_index"] < row["high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "alone"}, "no condition is named 'alone'; there are none, parallel"),
        ({"between": "level"}, "has several values of level"),
    ],
)
def test_contrasts_reject_invalid_options(rng, options, message):
    with pytest.raises(InputError, match=message):
        fit_study(simulate_study(rng, 1, subject_count=2), **options)


@pytest.mark.parametrize("values", [[0] * 12 + [0.02, 0.03], [2.5, 3.12, 2.55, 2.48, 3.35, 2.53]])
def test_estimate_mean_effect_uses_t_interval_for_ties_and_small_samples(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(estimate_mean_effect(np.array(values))[1:3], expected)


def test_estimate_mean_effect_gives_nan_p_for_constant_samples():
    assert np.isnan(estimate_mean_effect(np.full(7, np.log(2.1)), np.full(9, np.log(2.1))).p)


def test_contrasts_compare_single_thresholds_without_model(rng):
    table = make_grid(subject=range(10), condition=["none", "parallel"], eye=["left", "right"])
    table["surround_contrast"] = 0.4 * (table["condition"] == "parallel")
    table["threshold"] = 0.01 * (1 + 5 * table["surround_contrast"]) * rng.normal(1, 0.02, 40)
    table["group"] = np.where(table["subject"] < 5, "A", "B")
    options = {"between": "group", "reference": "B", "resamples": 0, "folds": 0}
    fit = fitting.fit_table(table, by="subject", condition="eye", **options)
    actual = report.contrasts_table(fit).query("quantity == 'threshold'").set_index("contrast")
    assert actual.loc["parallel, left / none, left", "value"] == pytest.approx(3, 0.03)
    assert actual.loc["parallel, right: A / B", "value"] == pytest.approx(1, 0.05)


def test_contrasts_skip_condition_without_reference(rng):
    table = simulate_study(rng, 1).replace({"none": "orthogonal"})
    unpaired = table.query("surround == 'parallel'").assign(cell_size="large")
    table = table.assign(cell_size="small").merge(unpaired, "outer")
    fit = fitting.fit_psychometric(table, "level", "chose", by="observer,cell_size,surround")
    assert report.contrasts_table(fit)[["contrast", "n"]].to_numpy().tolist() == [
        ["small, parallel / small, orthogonal", 16]
    ]


def test_contrasts_use_differences_for_signed_levels(rng):
    table = simulate_study(rng, 1)
    contrasts = report.contrasts_table(fit_study(table.assign(level=table["level"] - 0.15)))
    assert contrasts["scale"].item() == "difference"
    assert contrasts["value"].item() == pytest.approx(0.24, abs=0.03)


def test_qualified_reference_is_not_read_as_group_name(rng):
    table = simulate_study(rng, 1).replace({"surround": {"none": "control", "parallel": "adapted"}})
    fit = fit_study(table, between="group", reference="surround=control")
    contrasts = report.contrasts_table(fit).set_index("contrast")
    assert contrasts.loc["adapted / control", "value"] == pytest.approx(1.8, rel=0.1)


def test_default_reference_is_smallest_numeric_level(rng):
    table = simulate_study(rng, 1).replace({"surround": {"none": "2", "parallel": "16"}})
    table = table.rename(columns={"surround": "delay"}).drop(columns="group")
    fit = fitting.fit_psychometric(table, "level", "chose", by="observer,delay")
    assert report.contrasts_table(fit)["value"].item() == pytest.approx(1.8, rel=0.1)


def test_paired_table_counts_each_unit_once():
    table = make_grid(unit=range(4), drug=["off", "on"], diameter=np.geomspace(0.1, 10, 10))
    truth = {"kc": 100, "wc": 0.6, "ws": 2}
    trials = pd.concat(
        fitting.simulate_table(rows, "rog", truth | {"ks": ks}, repeats=5, noise=0.02)
        for (_, rows), ks in zip(table.groupby("drug"), (3, 0.7), strict=True)
    )
    fit = fitting.fit_table(trials, "rog", by=["unit", "drug"], resamples=0, folds=0)
    assert report.paired_table(fit)[["n", "p"]].to_numpy().tolist() == [[4, 0.125]]
    captions = " ".join(item.caption for item in report.curves_section(fit).items)
    assert "s.e.m. of 4," in captions
    for index in report.units_table(fit).groupby("drug")["suppression_index"].median():
        assert f"suppression_index {index:.3g}" in captions


def censor_values(values, low, high):
    lower = np.where(values < low, -np.inf, np.minimum(values, high))
    return np.c_[lower, np.where(values > high, np.inf, np.maximum(values, low))]


def test_censored_mean_matches_scipy(rng):
    bounds = censor_values(rng.normal(3, 2, 40), 0.5, 4)
    censored = stats.CensoredData.interval_censored(*bounds.T)
    mode, count = np.array(stats.norm.fit(censored)), (bounds[:, 0] == bounds[:, 1]).sum()

    def compute_loss(offset):
        exact = bounds[bounds[:, 0] == bounds[:, 1], 0]
        distribution = stats.norm(*(mode + 1e-3 * offset))
        masses = np.diff(distribution.cdf(bounds[bounds[:, 0] < bounds[:, 1]]))
        return -distribution.logpdf(exact).sum() - np.log(masses).sum()

    hessian = [
        [
            compute_loss(u + v) - compute_loss(u - v) - compute_loss(v - u) + compute_loss(-u - v)
            for v in np.eye(2)
        ]
        for u in np.eye(2)
    ]
    sem = np.sqrt(np.linalg.inv(np.divide(hessian, 4e-6))[0, 0] * count / (count - 1))
    expected = [mode[0], *stats.t.interval(0.95, count - 1, mode[0], sem)]
    np.testing.assert_allclose(estimate_censored_effect(bounds)[:3], expected, rtol=1e-3)


def test_censored_contrasts_have_at_most_nominal_false_positive_rate():
    assert measure_contrast_false_positives(200, 8, 0.3).max() <= 0.05


def simulate_thresholds(thresholds, levels):
    """Return noiseless counts for `thresholds[surround][subject]`, with two alternatives."""
    subjects = range(len(thresholds["none"]))
    table = make_grid(subject=subjects, surround=list(thresholds), level=levels)
    threshold = [thresholds[row.surround][row.subject] for row in table.itertuples()]
    accuracy = 1 - 0.5 * 0.5 ** ((table["level"] / threshold) ** 3)
    return table.assign(n_trials=200, correct=np.rint(200 * accuracy))


def fit_thresholds(table, **options):
    options |= {"guess": 0.5, "by": "subject,surround"}
    return fitting.fit_psychometric(table, "level", "correct", **options)


def test_censored_thresholds_enter_means_and_ratios():
    ratios = 8 * np.exp(0.6 * stats.norm.ppf((np.arange(16) + 0.5) / 16))
    thresholds = {"none": np.resize([0.009, 0.011], 16), "parallel": 0.01 * ratios}
    fit = fit_thresholds(simulate_thresholds(thresholds, np.geomspace(0.003, 0.1, 9)))
    contrast = report.contrasts_table(fit).iloc[0]
    assert contrast[["n", "n_censored"]].tolist() == [16, 6]
    assert contrast["value"] == pytest.approx(8, rel=0.05)  # 5.6 without the censored subjects.
    assert report.means_table(fit)["value"].tolist() == pytest.approx([0.01, 0.08], rel=0.05)
    subject = report.ratios_table(fit).query("person == '15' and condition == 'parallel'").iloc[0]
    assert subject["relative_lower_bound"] == pytest.approx(0.1 / 0.011, rel=0.02)
    markers = [line for line in report.people_figure(fit).axes[0].lines if line.get_marker() == "^"]
    assert markers[0].get_ydata().tolist() == pytest.approx([0.1] * 6)


def test_fully_censored_condition_gives_one_sided_bound():
    thresholds = {"none": np.array([0.008, 0.01, 0.012, 0.014]), "parallel": np.ones(4)}
    fit = fit_thresholds(simulate_thresholds(thresholds, np.geomspace(0.003, 0.1, 9)))
    contrast = report.contrasts_table(fit).iloc[0]
    expected = stats.ttest_1samp(np.log(0.1 / thresholds["none"]), 0).confidence_interval().low
    assert contrast["low"] == pytest.approx(np.exp(expected), rel=0.03)
    assert np.isnan(contrast["value"])
    assert contrast["high"] == np.inf
    assert contrast["p"] < 0.01


def test_censored_thresholds_recover_ratio_in_published_data(shared):
    table = pd.read_csv(shared / "data/labs/mannion.csv").query("i_onset == 0")
    fit = fitting.fit_psychometric(table, "contrast", "correct", guess=0.25, by="i_subj_curr,i_ori")
    thresholds = report.psychometric_table(fit).pivot(index="i_subj_curr", columns="i_ori")
    orthogonal, parallel = np.log(thresholds["threshold"].to_numpy(float)).T
    bounds = censor_values(parallel, -np.inf, np.log(0.03)) - orthogonal[:, None]
    assert np.isinf(bounds).sum() > 10
    expected = np.mean(parallel - orthogonal)
    assert estimate_censored_effect(bounds).value == pytest.approx(expected, abs=0.03)


@pytest.fixture(scope="module")
def study():
    """Three conditions, groups with no default control, a bootstrap, and censored thresholds."""
    noise = np.exp(np.random.default_rng(0).normal(0, 0.3, (3, 12)))
    thresholds = dict(zip(["none", "near", "far"], noise * [[0.01], [0.08], [0.02]], strict=True))
    table = simulate_thresholds(thresholds, np.geomspace(0.003, 0.1, 7))
    table["group"] = np.where(table["subject"] % 2, "old", "young")
    return table, report.contrasts_table(fit_thresholds(table, between="group"))


@settings(max_examples=4)
@given(st.integers(0, 99), st.permutations("abcdefghijkl"), st.sampled_from([100, 0.37]))
def test_contrasts_ignore_row_order_subject_labels_and_units(study, seed, labels, unit):
    table, expected = study
    table = table.assign(subject=np.take(labels, table["subject"]), level=table["level"] * unit)
    fit = fit_thresholds(table.sample(frac=1, random_state=seed), between="group")
    assert expected["n_censored"].any()
    pd.testing.assert_frame_equal(report.contrasts_table(fit), expected, rtol=1e-3)


def test_renamed_groups_and_conditions_at_most_invert_contrasts(study):
    table, expected = study
    fit = fit_thresholds(table.replace({"young": "child", "near": "close"}), between="group")
    for column, transform in {"value": lambda value: np.abs(np.log(value)), "p": np.log}.items():
        pair = (
            np.sort(transform(rows[column])) for rows in (report.contrasts_table(fit), expected)
        )
        np.testing.assert_allclose(*pair)
