"""A user-defined equation supports every feature of a built-in one."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import erf

from surroundlab import InputError, fitting, models, report
from surroundlab.fitting.curves.model_sources import is_equation
from surroundlab.models.curves import readouts
from surroundlab.models.curves.numerics import PerturbedArray

SIZE_DESIGN = pd.DataFrame({"diameter": np.geomspace(0.1, 10, 16)})
CONTRAST_DESIGN = pd.DataFrame(
    product([0.03, 0.06, 0.12, 0.25, 0.5, 0.8], [0, 0.05, 0.1, 0.2, 0.4, 0.8]),
    columns=["center_contrast", "surround_contrast"],
)
TRUE_PARAMETERS = {"kc": 90, "wc": 0.7, "ks": 2, "ws": 2.5}
NO_RESAMPLING = {"resamples": 0, "folds": 0}


def gain(diameter, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    return kc * erf(diameter / wc) ** 2 / (1 + ks * erf(diameter / ws) ** 2)


def call_math(size, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    return kc * math.erf(size / wc) ** 2 / (1 + ks * math.erf(size / ws) ** 2)


def respond_with_branch(diameter, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    if wc > ws:
        return np.zeros(len(diameter))
    return gain(diameter, kc, wc, ks, ws)


def respond_with_any(diameter, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    return 0 * diameter if np.any(wc > ws) else gain(diameter, kc, wc, ks, ws)


def respond_in_place(diameter, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    diameter /= 2
    response = np.zeros_like(diameter)
    response[:] = gain(2 * diameter, np.asarray(kc), wc, ks, ws)
    return response


def normalize_contrast(center_contrast, surround_contrast, top=10.0, c50=0.1, n=2.0, weight=1.0):
    pool = c50**2 + center_contrast**2 + weight * surround_contrast**2
    return top * center_contrast**n / pool


def get_values(fit, model, variable="value"):
    return fit[variable].sel(model=model).squeeze("group").to_series()


@pytest.mark.parametrize(
    "function", [gain, call_math, respond_with_branch, respond_with_any, respond_in_place]
)
def test_fit_table_matches_scipy_for_scalar_and_array_functions(function):
    table = fitting.simulate_table(SIZE_DESIGN, gain, TRUE_PARAMETERS, noise=0.01)
    expected, _ = optimize.curve_fit(gain, *table.values.T, list(TRUE_PARAMETERS.values()))
    fit = fitting.fit_table(table, [function, "rog"], **NO_RESAMPLING)
    np.testing.assert_allclose(
        get_values(fit, function.__name__)[list(TRUE_PARAMETERS)], expected, rtol=1e-3
    )
    np.testing.assert_array_equal(fit["diameter"], SIZE_DESIGN["diameter"])


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_fit_table_is_invariant_to_response_scale(scale):
    table = fitting.simulate_table(
        SIZE_DESIGN, gain, {**TRUE_PARAMETERS, "kc": 90 * scale}, noise=0
    )
    actual = get_values(fitting.fit_table(table, gain, **NO_RESAMPLING), "gain")
    np.testing.assert_allclose(actual[["kc", "wc"]], [90 * scale, 0.7], rtol=1e-4)


def test_user_equation_matches_built_in_intervals_and_measures():
    table = fitting.simulate_table(SIZE_DESIGN, gain, TRUE_PARAMETERS, noise=0.005, repeats=8)
    fit = fitting.fit_table(table, [gain, "rog"], fix={"R0": 0}, resamples=100)
    names = [*TRUE_PARAMETERS, "summation_field", "suppression_index"]
    for variable in ("value", "low", "high"):
        user_defined, built_in = (
            get_values(fit, model, variable)[names] for model in ("gain", "rog")
        )
        np.testing.assert_allclose(user_defined, built_in, rtol=1e-3)
    np.testing.assert_allclose(*fit["cv_r2"].values[0, :2], rtol=1e-4)
    assert report.winners(fit).startswith("No winner")
    assert report.plot_fit(fit).get_title() == "no clear winner"


def test_user_equation_supports_sharing_bounds_and_conditions():
    design = SIZE_DESIGN.merge(pd.DataFrame({"condition": ["dim", "bright"]}), "cross")
    gains = {"dim": 40, "bright": 100}
    tables = [
        fitting.simulate_table(
            design, gain, {**TRUE_PARAMETERS, "kc": gains, "wc": wc}, noise=0
        ).assign(unit=str(wc))
        for wc in (0.4, 0.8)
    ]
    options = {"by": "unit", "share": "ws", "per_condition": "kc", **NO_RESAMPLING}
    actual = fitting.fit_table(pd.concat(tables), gain, **options)["value"].sel(model="gain")
    expected = [[0.4, 2.5, 40, 100], [0.8, 2.5, 40, 100]]
    np.testing.assert_allclose(
        actual.sel(parameter=["wc", "ws", "kc[dim]", "kc[bright]"]), expected, 1e-4
    )
    bounded = fitting.fit_table(tables[0], gain, bounds={"ws": (3, 9)}, **NO_RESAMPLING)
    assert get_values(bounded, "gain")["ws[dim]"] == pytest.approx(3)


def test_user_equation_supports_custom_columns_and_negative_parameters():
    def compute_gaussian(value, time, peak=5.0, best=0.0, width=20.0, rest=1.0, decay=1.0):
        return rest + peak * np.exp(-((value - best) ** 2) / (2 * width**2) - decay * time)

    true_parameters = {"peak": 30, "best": -25, "width": 35, "rest": -4, "decay": -0.5}
    table = pd.DataFrame(product(range(-90, 91, 15), [0, 1, 2]), columns=["Value (deg)", "Time"])
    table["response"] = compute_gaussian(*table.values.T, **true_parameters)
    fit = fitting.fit_table(table.astype(str), compute_gaussian, resamples=20)
    np.testing.assert_allclose(
        get_values(fit, "compute_gaussian")[list(true_parameters)],
        list(true_parameters.values()),
        1e-5,
    )
    assert list(report.predictions_table(fit))[2:4] == ["value", "time"]
    assert report.plot_fit(fit).get_xlabel() == "value (deg)"


def test_fit_table_treats_column_as_condition_for_model_that_omits_it():
    def scale_by_contrast(diameter, contrast, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
        return np.sqrt(contrast) * gain(diameter, kc, wc, ks, ws)

    design = SIZE_DESIGN.merge(pd.DataFrame({"contrast": [0.25, 1]}), "cross")
    table = fitting.simulate_table(design, scale_by_contrast, TRUE_PARAMETERS, noise=0.001)
    fit = fitting.fit_table(table, [scale_by_contrast, "rog-uniform"], **NO_RESAMPLING)
    assert fit["parameters"].values.tolist() == [[4, 6, 5]]
    assert get_values(fit, "rog-uniform")["kc[contrast 0.25]"] == pytest.approx(45, rel=0.02)
    assert get_values(fit, "scale_by_contrast")["suppression_index[contrast 1]"] > 0.3


@pytest.mark.parametrize(
    ("measure", "fixed", "gain_status"),
    [("matched_contrast", {}, "cancels"), ("threshold", {"top": 30, "n": 2.4}, "fixed")],
)
def test_user_equation_fits_matches_and_thresholds(measure, fixed, gain_status):
    design = (
        CONTRAST_DESIGN if measure == "matched_contrast" else CONTRAST_DESIGN[["surround_contrast"]]
    )
    true_parameters = {"Rmax": 30, "a": 2.4, "b": 2, "s": 0.15, "k": 0.5}
    table = fitting.simulate_table(
        design, "normalization", true_parameters, measure=measure, noise=0
    )
    fit = fitting.fit_table(table, normalize_contrast, fix=fixed, **NO_RESAMPLING)
    np.testing.assert_allclose(
        get_values(fit, "normalize_contrast")[["c50", "weight"]], [0.15, 0.5], rtol=1e-4
    )
    assert get_values(fit, "normalize_contrast", "status")["top"] == gain_status


def test_user_equation_allows_unresolved_annotations(tmp_path):
    code = "def line(diameter: ArrayLike, slope: float = 1.0):\n    return slope * diameter\n"
    (tmp_path / "typed.py").write_text(code)
    table = SIZE_DESIGN.assign(response=3 * SIZE_DESIGN["diameter"])
    fit = fitting.fit_table(table, [f"{tmp_path}/typed.py:line"], **NO_RESAMPLING)
    assert fit["best_fit"].sel(model="line", parameter="slope").item() == pytest.approx(3)


def test_fit_table_uses_lowest_crossing():
    def compute_bimodal(center_contrast, surround_contrast, top=3.0, shift=1.0):
        log_contrast = np.log(center_contrast + 1e-9) - shift * surround_contrast
        return top * (np.exp(-((log_contrast + 4) ** 2)) + np.exp(-((log_contrast + 0.5) ** 2)))

    # These thresholds lie on the second mode, where a search that starts from them would stay.
    table = pd.DataFrame({"surround_contrast": np.linspace(0, 1, 6)})
    table["threshold"] = np.exp(-1.5 + table["surround_contrast"])
    fit = fitting.fit_table(table, compute_bimodal, fix={"top": 3}, **NO_RESAMPLING)
    lowest = -4 - np.sqrt(np.log(3))
    shift = np.linalg.lstsq(table[["surround_contrast"]], np.log(table["threshold"]) - lowest)[0]
    assert get_values(fit, "compute_bimodal", "best_fit")["shift"] == pytest.approx(
        shift[0], rel=0.2
    )


def raise_key_error(diameter, kc=1.0):
    return {}["missing"] * diameter * kc


def return_nan(diameter, kc=1.0):
    return kc * np.sqrt(diameter - 1)


def reject_large_width(diameter, kc=1.0, wc=0.2):
    assert np.all(wc < 0.25), "too wide"
    return kc * erf(diameter / wc)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raise_key_error, r"raise_key_error raised KeyError: 'missing'.*diameter=0.1, kc=1"),
        (return_nan, "return_nan returns NaN for diameter=0.1, kc=1"),
        (reject_large_width, r"reject_large_width raised AssertionError: too wide.* wc=0\.[2-9]"),
        (lambda diameter, k=1.0: k * diameter / diameter.max(), "depend on its own row only"),
        (lambda diameter, k=1.0: None, "one real number for each row"),
        (lambda diameter, k: k * diameter, "numbers as defaults"),
        (lambda radius, k=1.0: k * radius, "needs the columns radius"),
        (lambda *numbers: 0, "by a name of its own"),
        (lambda diameter, surround_contrast=0.0: diameter, "name of a column"),
    ],
)
def test_fit_table_error_names_invalid_function_and_arguments(function, message):
    with pytest.raises(InputError, match=message):
        fitting.fit_table(
            fitting.simulate_table(SIZE_DESIGN, gain, TRUE_PARAMETERS), function, **NO_RESAMPLING
        )


def test_fit_table_rejects_row_dependence_that_vanishes_at_defaults():
    def divide_by_maximum(diameter, k=30.0, s=0.0):
        return k * erf(diameter) * (1 - s * diameter / diameter.max())

    table = SIZE_DESIGN.assign(response=divide_by_maximum(SIZE_DESIGN["diameter"], s=0.5))
    with pytest.raises(InputError, match=r"s=0\.5 among the other rows.*its own row only"):
        fitting.fit_table(table, divide_by_maximum, **NO_RESAMPLING)


def test_fit_table_isolates_parameter_sets_from_guard_that_reduces_over_batch():
    def clamp_negative(diameter, k=30.0, w=0.5, s=0.1):
        if np.any(s < 0):
            s = 0 * s
        return k * erf(diameter / w) / (1 + s * diameter)

    table = SIZE_DESIGN.assign(response=clamp_negative(SIZE_DESIGN["diameter"], 50, 0.8, 0.02))
    fit = fitting.fit_table(table, clamp_negative, resamples=0)
    np.testing.assert_allclose(get_values(fit, "clamp_negative")[["k", "s"]], [50, 0.02], 1e-4)
    assert fit["cv_r2"].sel(model="clamp_negative") == pytest.approx(1)


def test_fit_table_refits_function_whose_batched_call_differs_at_solution():
    def scale_in_batches(diameter, k=1.0):
        return k * erf(diameter) * (1 + np.ndim(k) * (k > 20))

    table = SIZE_DESIGN.assign(response=100 * erf(SIZE_DESIGN["diameter"]))
    fit = fitting.fit_table(table, scale_in_batches, **NO_RESAMPLING)
    assert get_values(fit, "scale_in_batches")["k"] == pytest.approx(100)


@pytest.mark.parametrize("index", [8, 14])
def test_fit_table_locates_step_between_adjacent_stimuli(rng, index):
    def drop_at_edge(diameter, k=30.0, edge=2.0):
        return k * erf(diameter / 0.3) * (1 - 0.4 * (diameter > edge))

    below, above = SIZE_DESIGN["diameter"][[index, index + 1]]
    response = rng.normal(drop_at_edge(SIZE_DESIGN["diameter"], 50, 1.01 * below), 0.3)
    fit = fitting.fit_table(SIZE_DESIGN.assign(response=response), drop_at_edge, resamples=20)
    value, low, high = (
        get_values(fit, "drop_at_edge", k)["edge"] for k in ("value", "low", "high")
    )
    assert below < value < above
    np.testing.assert_allclose([low, high], [below, above], rtol=0.06)
    assert fit["parameters"].sel(model="drop_at_edge") == 2


def test_fit_table_reports_nan_near_solution():
    def truncate_at_width(diameter, kc=50.0, wc=0.2):
        return np.where(wc < 0.3, kc * erf(diameter / wc), np.nan)

    table = SIZE_DESIGN.assign(response=40 * erf(SIZE_DESIGN["diameter"]))
    notes = fitting.fit_table(table, truncate_at_width, **NO_RESAMPLING).attrs["notes"]
    assert "truncate_at_width returns NaN for diameter=0.1" in notes


def test_fit_table_rejects_duplicate_model_names():
    with pytest.raises(InputError, match="two models are named gain"):
        fitting.fit_table(SIZE_DESIGN.assign(response=1), [gain, partial(gain, kc=3.0)])


@pytest.mark.parametrize("name", models.CURVE_MODELS)
def test_role_probe_recovers_declared_gain_and_baseline(name):
    model = models.curve_model(name)
    stimuli = dict.fromkeys(model.columns.values(), np.linspace(0.05, 1, 9))
    if "surround_orientation" in stimuli:
        stimuli["surround_orientation"] = np.linspace(-170, 180, 9)
    undeclared = replace(model, gain=None, baseline=None, examined=False)
    probed = undeclared.examine(readouts.RESPONSE, stimuli)
    assert (probed.gain, probed.baseline) == (model.gain, model.baseline)
    assert probed.function.args[0] is model.function


@given(st.lists(st.floats(0.1, 5), min_size=4, max_size=4))
def test_perturbed_array_matches_separate_calls(numbers):
    x, inputs = SIZE_DESIGN["diameter"].to_numpy(), dict(zip(TRUE_PARAMETERS, numbers, strict=True))
    actual = gain(x, **{name: PerturbedArray(v, {name: v + 0.1}) for name, v in inputs.items()})
    np.testing.assert_array_equal(actual.value, gain(x, **inputs))
    for name, value in inputs.items():
        np.testing.assert_array_equal(
            actual.variants[name], gain(x, **{**inputs, name: value + 0.1})
        )


def test_is_equation_rejects_factory_with_keyword_arguments(tmp_path):
    file = tmp_path / "my.py"
    file.write_text(
        "def factory(c50=0.1, **more): ...\n"
        "def curve(size, top=1.0): ...\n"
        "def mistaken(diameter=1.0, top=1.0): ...\n"
    )
    names = "factory", "curve", "mistaken"
    assert [is_equation(f"{file}:{name}") for name in names] == [False, True, True]
