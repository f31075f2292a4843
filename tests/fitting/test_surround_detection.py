"""False positives and false negatives of the test for a surround."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import erf, ndtr

from surroundlab import InputError, fitting, report
from tests import synthetic
from tests.synthetic import make_grid

FAST = {"resamples": 0, "folds": 0}
SIZES = np.geomspace(0.1, 10, 12)


def measure_detection_rate(table, *models, **options):
    fit = fitting.fit_table(table, *models, by="unit", **FAST, **options)
    return np.mean([verdict.needs_surround for verdict in fitting.verdicts(fit).values()])


def get_values(fit, model, parameter, variable="value"):
    return fit[variable].sel(model=model, parameter=parameter).values


def test_monotonic_curve_needs_no_surround(rng):
    table = make_grid(unit=range(40), diameter=SIZES, trial=range(10))
    table["response"] = rng.normal(5 + 40 * erf(table["diameter"]), 3)
    assert measure_detection_rate(table) <= 0.05


@pytest.mark.parametrize("averaged", [False, True])
def test_poisson_variance_is_not_detected_as_surround(rng, averaged):
    table = make_grid(unit=range(200), diameter=SIZES, trial=range(8))
    table["response"] = rng.poisson(1 + 40 * erf(table["diameter"] / 2) ** 2)
    if averaged:
        table = table.groupby(["unit", "diameter"])[["response"]].mean()
    assert measure_detection_rate(table) <= 0.05


@pytest.mark.parametrize("column", ["drug", "condition"])
@pytest.mark.parametrize(("k", "expected"), [(0, 0), (0.5, 1)])
def test_drug_effect_is_not_detected_as_surround(rng, column, k, expected):
    levels = {column: ["saline", "drug"], "center_contrast": [0, 0.05, 0.1, 0.3, 1]}
    table = make_grid(unit=range(8), **levels, surround_contrast=[0, 0.5], trial=range(10))
    driven = synthetic.compute_normalization(
        table["center_contrast"], table["surround_contrast"], k
    )
    table["spike_count"] = rng.poisson(3 + np.where(table[column] == "drug", 30, 50) * driven)
    assert measure_detection_rate(table, condition=[column] if column == "drug" else []) == expected


def test_baseline_threshold_does_not_bias_suppression(rng):
    table = make_grid(
        location=["fovea", "periphery"], surround_contrast=[0, 0.1, 0.4], trial=range(5)
    )
    baseline = np.where(table["location"] == "fovea", 0.01, 0.015) * np.exp(rng.normal(0, 0.02, 30))
    table["threshold"] = baseline * (1 + 4 * table["surround_contrast"])
    fit = fitting.fit_table(table, "contrast-ratio", condition="location", **FAST)
    actual = get_values(fit, "contrast-ratio", ["v[fovea]", "v[periphery]"])
    np.testing.assert_allclose(actual, 4, rtol=0.06)


def test_flat_orientation_tuning_at_two_levels_needs_no_surround(rng):
    angles = range(0, 180, 15)
    table = make_grid(
        unit=range(20), condition=[30, 24], surround_orientation=angles, trial=range(5)
    )
    assert measure_detection_rate(table.assign(response=rng.normal(table["condition"], 2))) <= 0.05


def test_five_diameters_with_repeats_detect_strong_surround(rng):
    table = make_grid(diameter=[0.25, 0.5, 1, 3, 9], trial=range(40))
    table["response"] = rng.normal(np.repeat([24, 51, 58, 31, 30], 40), 3)
    fit = fitting.fit_table(table, "rog", resamples=50)
    assert report.winners(fit).endswith("A surround is needed.")
    assert get_values(fit, "rog", "suppression_index", "low") > 0.4


def test_match_bias_is_fixed_for_subject_without_baseline_matches(rng):
    table = make_grid(unit=["A", "B"], center_contrast=[0.1, 0.2, 0.4], surround_contrast=[0, 0.8])
    table = table.query("unit == 'A' or surround_contrast > 0")
    perceived = table["center_contrast"] / (1 + 0.8 * table["surround_contrast"])
    fit = fitting.fit_table(
        table.assign(matched_contrast=perceived), "contrast-ratio", by="unit", **FAST
    )
    np.testing.assert_allclose(get_values(fit, "contrast-ratio", "v"), 0.8, 1e-4)
    assert get_values(fit, "contrast-ratio", "match_gain", "status").tolist() == [
        "estimated",
        "fixed",
    ]


def test_fit_table_recovers_strong_facilitation(rng):
    table = make_grid(surround_contrast=[0, 0.1, 0.25, 0.5], trial=range(4))
    table["threshold"] = 0.01 * (1 - 0.9 * table["surround_contrast"]) * rng.normal(1, 0.01, 16)
    fit = fitting.fit_table(table, "contrast-ratio", **FAST)
    assert get_values(fit, "contrast-ratio", "v") == pytest.approx(-0.9, 0.03)


def test_tilt_illusion_is_detected_despite_bias():
    table = synthetic.simulate_tilt_illusion().table(1, seed=0)
    fit = fitting.fit_table(table.assign(tilt_illusion=table["tilt_illusion"] - 2), **FAST)
    assert fitting.verdicts(fit)["all"].needs_surround
    assert get_values(fit, "tilt", "bias") == pytest.approx(-2, abs=0.4)


def test_fit_table_reads_blanks_among_discs_and_annuli():
    design = make_grid(kind=["disc", "annulus"], diameter=SIZES)
    truth = {"kc": 80, "ks": 2, "wc": 0.7, "ws": 2.2, "R0": 3}
    table = fitting.simulate_table(design, "rog", truth, noise=0)
    blank = pd.DataFrame({"kind": ["Blank"], "diameter": 1, "response": 3})
    fit = fitting.fit_table(pd.concat([table, blank]), "rog", **FAST)
    np.testing.assert_allclose(get_values(fit, "rog", list(truth))[0], list(truth.values()), 1e-3)
    with pytest.raises(InputError, match="'bar' is not a disc"):
        fitting.fit_table(pd.concat([table, blank.assign(kind="bar")]), **FAST)


def test_size_measures_use_diameters_of_their_condition():
    table = synthetic.simulate_size_tuning(16, "response", lambda rate, _: rate, 1).table(1, seed=0)
    table = pd.concat([table.assign(condition="all"), table[:9].assign(condition="small")])
    fit = fitting.fit_table(table, "rog", **FAST)
    statuses = get_values(
        fit, "rog", ["surround_diameter[all]", "surround_diameter[small]"], "status"
    )
    assert statuses.tolist() == [["derived", "above range"]]


def test_varied_reference_contrast_gives_pse(rng):
    table = make_grid(reference_contrast=np.linspace(0.1, 0.6, 9), surround_contrast=[0, 0.8])
    perceived = 0.4 / (1 + 0.5 * table["surround_contrast"])
    choices = rng.binomial(300, ndtr((perceived - table["reference_contrast"]) / 0.06))
    table = table.assign(center_contrast=0.4, n_trials=300, chose_center=choices)
    by_model = fitting.fit_table(table, "contrast-ratio", **FAST)["pse"]
    model_free = fitting.fit_psychometric(table, "reference_contrast", "chose_center")["threshold"]
    np.testing.assert_allclose([by_model, model_free], [[0.4, 0.4 / 1.4]] * 2, atol=0.01)
    with pytest.raises(InputError, match="Is its coding inverted"):
        fitting.fit_table(table.assign(chose_center=300 - choices), **FAST)


def test_fit_table_rejects_wrong_default_guess_rate():
    table = synthetic.simulate_staircases(4, 200, 0, 0.25).drop(columns="run")
    faint = pd.DataFrame({"level": 0.002, "answer": [0, 0, 0, 1] * 40})
    table = pd.concat([table, faint]).set_axis(["contrast", "correct"], axis=1)
    with pytest.raises(InputError, match=r"`guess=0\.25`"):
        fitting.fit_table(table.assign(surround_contrast=0.2), **FAST)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"diameter": SIZES, "response": [*range(11), -999]}, "code for no value"),
        ({"surround_orientation": np.linspace(0, 2.6, 6), "response": range(6)}, "radians"),
    ],
)
def test_fit_table_rejects_missing_value_code_and_radians(table, message):
    with pytest.raises(InputError, match=message):
        fitting.fit_table(table, **FAST)


def test_surround_p_is_calibrated_for_model_that_does_not_nest_the_control():
    null = synthetic.simulate_contrast_responses(synthetic.draw_overdispersed, 1, k=0)
    options = {"by": "unit", "starts": 4, "resamples": 0, "folds": 0}
    fit = fitting.fit_table(null.table(150, 0), "contrast-gain", **options)
    assert (fit["surround_p"].sel(model="contrast-gain") < 0.05).mean() < 0.09
