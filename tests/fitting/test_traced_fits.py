"""A fit of a traced equation must match the fit that evaluates it with NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from surroundlab import fitting, models
from surroundlab.fitting.curves import solver
from surroundlab.fitting.curves._fusion import descent
from surroundlab.fitting.curves.plan import LIKELIHOODS
from surroundlab.fitting.curves.solver_kernels import Objective
from surroundlab.models.curves import readouts
from tests import synthetic

DIAMETERS = np.geomspace(0.1, 10, 14)


def make_size_table(seed=0):
    rng = np.random.default_rng(seed)
    means = models.curve_model("rog").response(DIAMETERS, kc=80, ks=2, wc=0.6, ws=2, R0=3)
    return pd.DataFrame(
        {"diameter": np.tile(DIAMETERS, 6), "spike_count": rng.poisson(np.tile(means, 6))}
    )


@pytest.mark.parametrize("likelihood", LIKELIHOODS.values(), ids=LIKELIHOODS)
@pytest.mark.parametrize("model", models.CURVE_MODELS.values(), ids=models.CURVE_MODELS)
def test_trace_objective_supports_every_built_in_equation(model, likelihood):
    columns = (*model.columns.values(), *model.optional)
    objective = Objective(
        model, readouts.RESPONSE, likelihood, columns, frozenset(model.parameters)
    )
    assert descent.trace_objective(objective).terms.output_count == 2 + len(model.parameters)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_traced_fit_matches_numpy_estimates_and_intervals(likelihood, monkeypatch):
    actual = fitting.fit_table(make_size_table(), "rog", likelihood=likelihood, resamples=100)
    monkeypatch.setattr(descent, "trace_objective", lambda _: None)
    expected = fitting.fit_table(make_size_table(), "rog", likelihood=likelihood, resamples=100)
    for name in ("deviance", "cv_r2", "value", "low", "high"):
        np.testing.assert_allclose(actual[name], expected[name], 2e-3, 1e-6)


@pytest.mark.parametrize(
    "design",
    [synthetic.simulate_matches(3), synthetic.simulate_dipper(2), synthetic.simulate_choices(0.05)],
)
def test_traced_fit_matches_numpy_for_every_readout(design, monkeypatch):
    table, options = design.table(2, 0), {"by": "unit", "resamples": 50}
    with monkeypatch.context() as patched:
        patched.setattr(Objective, "find_crossings", None)  # No search may fall back on NumPy.
        actual = fitting.fit_table(table, design.model, **options).sel(model=design.model)
    monkeypatch.setattr(descent, "trace_objective", lambda _: None)
    expected = fitting.fit_table(table, design.model, **options).sel(model=design.model)
    for name in ("deviance", "cv_r2", "value", "low", "high"):
        np.testing.assert_allclose(actual[name], expected[name], 2e-3, 1e-6)


def test_fit_table_falls_back_to_numpy_for_untraceable_function():
    def compute_gamma_cdf(diameter, top=30.0, shape=2.0):
        return top * special.gammainc(shape, diameter)

    table = pd.DataFrame({"diameter": DIAMETERS, "response": compute_gamma_cdf(DIAMETERS, 55, 1.3)})
    fit = fitting.fit_table(table, compute_gamma_cdf, resamples=0).sel(model="compute_gamma_cdf")
    np.testing.assert_allclose(fit["value"].sel(parameter=["top", "shape"])[0], [55, 1.3], 1e-5)


@pytest.mark.parametrize(
    "design",
    [
        synthetic.simulate_matches(3),
        synthetic.simulate_contrast_responses(synthetic.draw_poisson, 3),
    ],
)
def test_verify_loss_accepts_elementwise_user_function(design, monkeypatch):
    def compute_normalization(center_contrast, surround_contrast, top=30.0, n=2.0, c50=0.1, k=0.3):
        return top * center_contrast**n / (c50**2 + center_contrast**2 + k * surround_contrast**2)

    verify_loss, results = solver._verify_loss, []
    monkeypatch.setattr(
        solver, "_verify_loss", lambda *arguments: results.append(verify_loss(*arguments))
    )
    fitting.fit_table(design.table(3, 0), compute_normalization, by="unit", resamples=50)
    assert len(results) >= 4
    assert all(results)


def test_fit_table_retraces_after_closure_changes():
    offset = [0.0]

    def compute_line(diameter, slope=1.0):
        return offset[0] + slope * diameter

    table, slopes = pd.DataFrame({"diameter": DIAMETERS, "response": 5 + 2 * DIAMETERS}), []
    for offset[0] in (0.0, 5.0):
        fit = fitting.fit_table(table, compute_line, resamples=0)
        slopes.append(fit["value"].sel(model="compute_line", parameter="slope").item())
    assert slopes[0] > 2.5
    assert slopes[1] == pytest.approx(2)


def catch_exceptions(diameter, a=30.0, b=1.0):
    try:
        return a * np.log1p(diameter / b)
    except Exception:
        return 0 * diameter


def step_at_stimulus(diameter, a=1.0, b=1.0):
    return np.where(np.log10(diameter) >= 3, a, b) + diameter**5 / 1e20


def start_at_stimulus(diameter, a=1.0, b=1.0):
    return a * (np.log10(diameter * 1000) - 3) ** b


def rectify_in_place(diameter, a=1.0, b=1.0):
    drive = 2 * diameter
    drive *= a
    drive += b
    np.maximum(drive, 0, out=drive)
    return drive


@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (catch_exceptions, [55, 0.7]),
        (step_at_stimulus, [9, 2]),
        (start_at_stimulus, [9, 1.5]),
        (rectify_in_place, [0.01, -0.9]),
    ],
)
def test_fit_table_checks_traced_result(function, truth):
    diameters = np.array([1.0, 3, 10, 30, 100, 300, 1000, 3000, 10_000])
    table = pd.DataFrame({"diameter": diameters, "response": function(diameters, *truth)})
    fit = fitting.fit_table(table, function, resamples=0).sel(model=function.__name__)
    np.testing.assert_allclose(fit["best_fit"].sel(parameter=["a", "b"])[0], truth, 1e-4)


def test_match_search_skips_contrasts_with_nan_response():
    def compute_square_root(center_contrast, surround_contrast, floor=0.02, weight=3.0):
        return (center_contrast - floor) ** 0.5 / (1 + weight * surround_contrast)

    model = models.equation(compute_square_root)
    inputs = {"center_contrast": 0.03, "surround_contrast": 1.0, **model.defaults}
    assert np.exp(readouts.MATCH.predict(model.respond, inputs)) == pytest.approx(0.02 + 0.01 / 16)
