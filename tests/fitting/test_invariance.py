"""A fit's conclusions depend on the data, not on their order, labels, units or baseline."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import erf

from surroundlab import InputError, fitting
from tests.synthetic import make_grid

FAST = {"resamples": 0, "folds": 0}
SIZES = np.geomspace(0.15, 8, 8)
SEEDS = st.integers(0, 10_000)


def compute_rog(x, kc=60, ks=2, wc=0.6, ws=2):
    return kc * erf(x / wc) ** 2 / (1 + ks * erf(x / ws) ** 2)


def simulate_conditions(rng, repeats):
    table = make_grid(condition=list("abc"), diameter=SIZES, trial=range(repeats))
    gain = table["condition"].map({"a": 30, "b": 60, "c": 110})
    return table.assign(response=rng.normal(3 + compute_rog(table["diameter"], gain), 2))


def assert_same_conclusions(actual, expected):
    for name in ("winner", "outcome", "needs_surround", "fits_badly"):
        verdicts = [getattr(fitting.verdicts(fit)["all"], name) for fit in (actual, expected)]
        assert verdicts[0] == verdicts[1]
    for name in ("r2", "cv_r2", "surround_p"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)
    for name in ("value", "low", "high"):
        widths = [fit[name].sel(model="rog-uniform", parameter="wc") for fit in (actual, expected)]
        np.testing.assert_allclose(*widths, rtol=1e-2)


@settings(max_examples=5)
@given(SEEDS, st.sampled_from([1, 3]), st.permutations(["x", "10", "9"]))
def test_fit_table_is_invariant_to_row_order_and_labels(seed, repeats, labels):
    rng = np.random.default_rng(seed)
    table = simulate_conditions(rng, repeats)
    shuffled = table.sample(frac=1, random_state=rng)
    shuffled["condition"] = shuffled["condition"].map(dict(zip("abc", labels, strict=True)))
    models = ["rog-uniform", "rog-gain"]
    assert_same_conclusions(
        *(fitting.fit_table(t, models, resamples=20) for t in (shuffled, table))
    )


@settings(max_examples=5)
@given(SEEDS, st.sampled_from([1, 3]), st.sampled_from([1e-9, 1e3]), st.sampled_from([-50, 1e4]))
def test_fit_table_is_invariant_to_response_units_and_baseline(seed, repeats, scale, baseline):
    table = simulate_conditions(np.random.default_rng(seed), repeats)
    shifted = table.assign(response=scale * (table["response"] + baseline))
    models = ["rog-uniform", "rog-gain"]
    actual, expected = (fitting.fit_table(t, models, resamples=20) for t in (shifted, table))
    assert_same_conclusions(actual, expected)
    lows = [
        fit["low"].sel(parameter=fit["parameter_name"] == "suppression_index")
        for fit in (actual, expected)
    ]
    assert ((lows[0] > 0) == (lows[1] > 0)).all()
    baselines = [fit["best_fit"].sel(parameter="R0") for fit in (actual, expected)]
    np.testing.assert_allclose(baselines[0] / scale - baseline, baselines[1], atol=0.01)


@settings(max_examples=5)
@given(SEEDS, st.sampled_from([0.01, 60]))
def test_fit_table_is_invariant_to_diameter_units(seed, scale):
    table = simulate_conditions(np.random.default_rng(seed), 3)
    scaled = table.assign(diameter=scale * table["diameter"])
    actual, expected = (fitting.fit_table(t, "rog-gain", resamples=0) for t in (scaled, table))
    np.testing.assert_allclose(actual["cv_r2"], expected["cv_r2"], atol=1e-4)
    widths = [fit["best_fit"].sel(parameter="wc") for fit in (actual, expected)]
    np.testing.assert_allclose(widths[0], scale * widths[1], rtol=1e-3)


@pytest.mark.parametrize("offset", [-1e4, -30, 1e4])
def test_size_measures_describe_evoked_response_on_large_offset(rng, offset):
    table = make_grid(diameter=SIZES, trial=range(8))
    table["response"] = rng.normal(offset + compute_rog(table["diameter"]), 0.3)
    values = fitting.fit_table(table, "rog", **FAST)["value"].sel(model="rog", group="all")
    curve = compute_rog(diameters := np.linspace(0, 8, 999))
    expected = 1 - curve[-1] / curve.max(), diameters[np.argmax(curve > 0.95 * curve.max())]
    actual = values.sel(parameter=["suppression_index", "summation_field"])
    np.testing.assert_allclose(actual, expected, rtol=0.04)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("min_diameter", [0.02, 0.2, 0.4])
def test_baseline_bound_contains_truth_and_is_tight_for_small_diameters(rng, sign, min_diameter):
    table = make_grid(diameter=np.geomspace(min_diameter, 8, 12), trial=range(4))
    exact = table.assign(response=sign * (3 + compute_rog(table["diameter"])))
    baseline = fitting.fit_table(exact, "rog", **FAST)["best_fit"].sel(parameter="R0")[0, 0]
    assert baseline == pytest.approx(3 * sign, abs=0.01)
    # A curve that rises as the root of the diameter would pull an unbounded baseline far down.
    concave = table.assign(response=sign * rng.normal(table["diameter"] ** 0.1, 0.001))
    baseline = fitting.fit_table(concave, "rog", **FAST)["best_fit"].sel(parameter="R0")[0, 0]
    means = sign * concave["response"]
    assert sign * baseline > means.min() - 0.4 * np.ptp(means)


@pytest.mark.parametrize(("ks", "baseline"), [(0, 0), (2, 0), (2, 1)])
def test_fit_table_measures_response_below_baseline(rng, ks, baseline):
    table = make_grid(diameter=SIZES, trial=range(8))
    response = baseline - compute_rog(table["diameter"], 0.6, ks)
    fit = fitting.fit_table(table.assign(response=rng.normal(response, 0.01)), resamples=20)
    assert fitting.verdicts(fit)["all"].needs_surround == (ks > 0)
    assert "below their baseline" in fit.attrs["notes"]
    rog, curve = fit.sel(model="rog", group="all"), compute_rog(np.linspace(0, 8, 999), ks=ks)
    index = rog["value"].sel(parameter="suppression_index")
    assert index == pytest.approx(1 - curve[-1] / curve.max(), abs=0.03)
    gain = rog.sel(parameter="kc")
    assert gain["low"] < -0.6 < gain["high"] < 0


def test_fit_table_keeps_suppression_of_field_smaller_than_every_stimulus(rng):
    table = make_grid(diameter=SIZES, trial=range(8))
    table["response"] = rng.normal(compute_rog(table["diameter"], wc=0.05), 1)
    fit = fitting.fit_table(table, "rog", **FAST)
    assert fitting.verdicts(fit)["all"].needs_surround


def test_fit_table_recovers_counts_suppressed_by_contrast(rng):
    table = make_grid(condition=["a", "b"], contrast=[0, 0.05, 0.1, 0.2, 0.5, 1], trial=range(100))
    gain = np.where(table["condition"] == "a", -30, -15)
    rate = 40 + gain * table["contrast"] ** 2 / (0.01 + table["contrast"] ** 2)
    fit = fitting.fit_table(table.assign(spike_count=rng.poisson(rate)), "response-gain", **FAST)
    actual = fit["value"].sel(model="response-gain", parameter=["Rmax[a]", "Rmax[b]", "R0"])
    np.testing.assert_allclose(actual[0], [-30, -15, 40], atol=1.5)


def test_shared_parameter_matches_inverse_variance_weighted_least_squares(rng):
    def compute_summation(diameter, gain=10.0, width=1.0):
        return gain * erf(diameter / width)

    table = make_grid(unit=[0, 1, 2], diameter=SIZES, trial=range(30))
    gains, noise = np.array([10, 10, 300]), np.array([0.5, 1, 150])
    unit, diameter = table["unit"].to_numpy(), table["diameter"].to_numpy()
    response = rng.normal(compute_summation(diameter, gains[unit], 0.7), noise[unit])
    expected = optimize.least_squares(
        lambda p: (response - compute_summation(diameter, p[unit], p[3])) / noise[unit], [*gains, 1]
    ).x[3]
    for loudness in (1, 1e3):
        table["response"] = response * np.where(unit == 2, loudness, 1)
        fit = fitting.fit_table(table, compute_summation, by="unit", share="width", resamples=20)
        width = fit.sel(model="compute_summation", parameter="width").isel(group=0)
        assert width["value"] == pytest.approx(expected, rel=0.003)
        assert width["low"] < expected < width["high"] < width["low"] + 0.06


@pytest.mark.parametrize("name", ["laser", "noise_sd", "cue_key", "sweep", "trial_no", "rt"])
@pytest.mark.parametrize("levels", [["off", "on"], [1, 2, 3, 4]])
def test_fit_table_rejects_factor_under_any_name(rng, name, levels):
    table = make_grid(**{name: levels}, diameter=SIZES)
    table = pd.concat([table] * (8 // len(levels) - 1), ignore_index=True)
    rate = compute_rog(table["diameter"], ks=np.where(table[name] == levels[0], 4, 0))
    with pytest.raises(InputError, match=f"the column {name} .* changes response"):
        fitting.fit_table(table.assign(response=rng.normal(rate, 1)), **FAST)


@pytest.mark.parametrize("repeats", [1, 5])
def test_fit_table_rejects_factor_confounded_with_stimuli(rng, repeats):
    table = make_grid(diameter=SIZES, trial=range(repeats))
    table = table.assign(
        response=rng.normal(compute_rog(table["diameter"]), 1),
        size_index=SIZES.searchsorted(table["diameter"]),
        drug=np.where(table["diameter"] > 2, "muscimol", "saline"),
    )
    with pytest.raises(InputError, match=r"drug .* is confounded with diameter(?!.*size_index)"):
        fitting.fit_table(table, **FAST)
    fitting.fit_table(table, "rog", pool="drug", **FAST)


def test_fit_table_accepts_blank_label_and_trial_counts(rng):
    table = pd.DataFrame({"diameter": [0, *SIZES], "kind": ["gray"] + 8 * ["grating"]})
    table["response"] = rng.normal(compute_rog(table["diameter"]), 1)
    fit = fitting.fit_table(table.assign(n=[20, 19] * 4 + [20]), "rog", **FAST)
    assert fitting.verdicts(fit)["all"].needs_surround


def test_fit_psychometric_accepts_columns_that_encode_the_answer(rng):
    table = make_grid(level=np.linspace(0.2, 0.6, 5), a=["f", "f", "f", "j"], b=range(30))
    is_hit = rng.random(len(table)) < 0.5 + 0.5 * erf((table["level"] - 0.4) / 0.15)
    table = table.assign(answer=is_hit * 1, c=np.where(is_hit, "yes", "no"))
    table["d"] = np.where(is_hit == (table["a"] == "f"), "f", "j")
    table["e"] = rng.normal(1 - 0.3 * is_hit, 0.1).round(3)
    fit = fitting.fit_psychometric(table, "level", "answer")
    assert fit["threshold"].item() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize(
    ("guess", "lowest", "raises"), [(0.5, 0.002, 0), (0.25, 0.016, 1), (0.5, 0.02, 1)]
)
def test_fit_table_requires_guess_rate_that_data_do_not_show(rng, guess, lowest, raises):
    table = make_grid(contrast=np.geomspace(lowest, 0.06, 7), surround_contrast=[0], n_trials=[80])
    detected = 1 / (1 + (0.02 / table["contrast"]) ** 4)
    table["correct"] = rng.binomial(80, guess + (1 - guess) * detected)
    if raises:
        with pytest.raises(InputError, match=r"do not show that the guess rate is 0\.5"):
            fitting.fit_table(table, "contrast-ratio", **FAST)
    fit = fitting.fit_table(table, "normalization", guess=guess if raises else None, **FAST)
    assert fit["r2"].max() > 0.85


def test_fit_table_fits_three_contrasts_and_explains_two(rng):
    table = make_grid(condition=["pre", "post"], contrast=[0.25, 0.5, 1], trial=range(8))
    gain, power = np.where(table["condition"] == "pre", 0.4, 0.2), table["contrast"] ** 2
    table["response"] = rng.normal(gain * power / (0.09 + power), 0.005)
    values = fitting.fit_table(table, **FAST)["value"].sel(model="response-gain", group="all")
    np.testing.assert_allclose(values.sel(parameter=["Rmax[pre]", "Rmax[post]"]), [0.4, 0.2], 0.05)
    with pytest.raises(InputError, match=r"at least 3 contrasts .* got 2 contrasts in 2"):
        fitting.fit_table(table[table["contrast"] < 1], **FAST)
