"""Parameter recovery for the orientation, gap, gain, annulus, pedestal and tilt equations."""

import numpy as np
import pytest
from scipy import integrate
from scipy.special import ndtr

from surroundlab import fitting, models, report
from tests import synthetic
from tests.synthetic import make_grid

FAST = {"resamples": 0, "folds": 0}
CONTRASTS = [0, 0.04, 0.08, 0.15, 0.3, 0.6, 1]
ANGLES = make_grid(center_contrast=[0.1, 0.3, 0.8], surround_orientation=range(0, 91, 15))
ANGLES["surround_contrast"] = 0.5
GAPS = make_grid(center_contrast=[0.1, 0.3, 0.8], surround_contrast=[0, 0.5], gap=[0, 0.5, 1, 2, 4])
CURVES = make_grid(condition=["alone", "surround"], center_contrast=CONTRASTS)
DISCS = make_grid(stimulus=["disc", "annulus"], diameter=np.geomspace(0.1, 8, 9))
PEDESTALS = make_grid(
    pedestal_contrast=[0, *np.geomspace(0.004, 0.3, 7)], surround_contrast=[0, 0.4]
)
POOL, TUNING = {"Rmax": 40, "s": 0.2, "n": 2.2}, {"untuned": 0.1, "tuned": 0.6, "sigma": 20}
CURVE = {"Rmax": 40, "c50": 0.15, "n": 2.2, "R0": 3}
FOLEY = {"K": 30, "p": 2.4, "q": 2, "z": 0.02, "w": 0.01}


def map_conditions(alone, surround):
    return {"alone": alone, "surround": surround}


CASES = [
    ("tuned-surround", ANGLES, POOL | TUNING, "response"),
    ("tuned-surround", ANGLES, {"s": 0.2, "n": 2.2, "sigma": 20} | TUNING, "matched_contrast"),
    (
        "tuned-ratio",
        ANGLES.drop(columns="center_contrast"),
        {"gain": 50, "v_untuned": 0.5, "v_tuned": 8, "sigma": 20},
        "threshold",
    ),
    ("surround-gap", GAPS, POOL | {"k": 0.6, "reach": 1.5}, "response"),
    (
        "tuned-surround-gap",
        ANGLES.merge(make_grid(gap=[0, 1, 3]), "cross"),
        POOL | TUNING | {"reach": 1.5},
        "response",
    ),
    (
        "orientation-curve",
        make_grid(surround_orientation=range(-75, 91, 15)),
        {"level": 30, "depth": 12, "sigma": 20},
        "response",
    ),
    (
        "direction-curve",
        make_grid(surround_orientation=range(0, 360, 20)),
        {"level": 30, "depth": 12, "opposite": 5, "sigma": 20},
        "response",
    ),
    ("response-gain", CURVES, CURVE | {"Rmax": map_conditions(40, 20)}, "response"),
    ("contrast-gain", CURVES, CURVE | {"c50": map_conditions(0.15, 0.3)}, "response"),
    (
        "both-gains",
        CURVES,
        CURVE | {"Rmax": map_conditions(40, 20), "c50": map_conditions(0.15, 0.3)},
        "response",
    ),
    ("subtraction", CURVES, CURVE | {"T": map_conditions(1, 12)}, "response"),
    ("rog", DISCS, {"kc": 80, "ks": 2, "wc": 0.7, "ws": 2.2, "R0": 3}, "response"),
    ("dog", DISCS, {"Ke": 120, "Ki": 20, "a": 0.7, "b": 2.2, "R0": 30}, "response"),
    ("foley", PEDESTALS, FOLEY, "threshold"),
    (
        "tilt",
        make_grid(surround_orientation=range(-90, 91, 10)),
        {"repulsion": 2.5, "peak": 18, "attraction": 0.6},
        "tilt_illusion",
    ),
]
# Without a no-surround condition, these parameters are identifiable only in combination.
UNIDENTIFIABLE = {
    "tuned-ratio": {"gain", "v_untuned", "v_tuned"},
    "tuned-surround": {"s", "untuned", "tuned"},
}


@pytest.mark.parametrize(("model", "design", "truth", "measure"), CASES)
def test_fit_table_tries_and_recovers_each_equation(model, design, truth, measure):
    table = fitting.simulate_table(design, model, truth, measure=measure, repeats=4, noise=0.0005)
    fit = fitting.fit_table(table, **FAST).squeeze("group")
    assert fit["aicc"].sel(model=model) < fit["aicc"].min() + 4
    actual = fit["best_fit"].sel(model=model).to_series()
    for name, value in truth.items():
        if isinstance(value, dict):
            assert actual[f"{name}[surround]"] == pytest.approx(value["surround"], 0.05)
        elif name not in UNIDENTIFIABLE.get(model, ()):
            assert actual[name] == pytest.approx(value, 0.05)


@pytest.mark.parametrize(
    "experiment",
    [
        synthetic.simulate_orientation_tuning(None, 1),
        synthetic.simulate_dipper(1),
        synthetic.simulate_tilt_illusion(),
    ],
    ids=lambda experiment: experiment.model,
)
def test_equations_match_reference_implementations(experiment):
    truth = experiment.truth | ({"s": 0.15, "untuned": 0.05} if "sigma" in experiment.truth else {})
    measure = experiment.measure.replace("spike_count", "response")
    table = fitting.simulate_table(
        experiment.design, experiment.model, truth, measure=measure, noise=0
    )
    np.testing.assert_allclose(table[measure], experiment.expected, 1e-6, 1e-3)


def test_annulus_response_matches_numerical_integral():
    def integrate_drive(width):
        return (
            2 / np.sqrt(np.pi) * integrate.quad(lambda x: np.exp(-x * x), 1 / width, 5 / width)[0]
        )

    annulus = {"annulus": 1, "outer_diameter": 5}
    actual = models.curve_model("rog").response(1, kc=80, ks=2, wc=0.7, ws=2.2, **annulus)
    assert actual == pytest.approx(
        80 * integrate_drive(0.7) ** 2 / (1 + 2 * integrate_drive(2.2) ** 2)
    )


def test_fit_table_recovers_and_plots_dipper_from_trials(rng):
    def compute_response(contrast, surround):
        return 30 * contrast**2.4 / (0.02**2 + contrast**2 + 0.01 * surround**2)

    table = PEDESTALS.merge(make_grid(target_contrast=np.geomspace(0.002, 0.1, 7)), "cross")
    pedestal, surround, target = table.to_numpy().T
    d_prime = compute_response(pedestal + target, surround) - compute_response(pedestal, surround)
    table = table.assign(n_trials=20_000, correct=rng.binomial(20_000, ndtr(d_prime / np.sqrt(2))))
    fit = fitting.fit_table(table, **FAST)
    actual = fit["value"].sel(model="foley", parameter=list(FOLEY)).squeeze()
    np.testing.assert_allclose(actual, list(FOLEY.values()), rtol=0.12)
    no_surround = report.dipper_figure(fit).axes[0].lines[0].get_ydata()
    assert no_surround.min() < 0.6 * no_surround[0] < 0.3 * no_surround[-1]
