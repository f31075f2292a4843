"""Ranking and calibration, against closed forms and simulated truth."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from surroundlab import (
    Field,
    FunctionPopulation,
    InputError,
    data,
    experiments,
    observer_fitting,
    observers,
    report,
)
from surroundlab.experiments.comparison import ranking
from surroundlab.experiments.comparison.dataset_responses import DatasetDisplays, DatasetPresenter
from tests.v1_tables import SUMMARIES, read_full_tables

FIELD = Field.square(61, period=4)
RADIUS = np.hypot(*FIELD.coordinates())
SIZES = np.array([0.4, 0.6, 1, 1.5, 2, 3])


def make_ratio_model(gain=2.0, width=12.0):
    """Contrast energy under a narrow Gaussian, divided by that under a wide one."""
    windows = np.stack([np.exp(-((RADIUS / w) ** 2)) / (np.pi * w**2) for w in (7, width)], -1)

    def respond(images):
        center, surround = 8 * np.tensordot((images - 0.5) ** 2, windows, 2).T
        return (center / (1 + gain * surround))[:, None]

    return FunctionPopulation(respond, FIELD, name="ratio", ignores_polarity=True)


def compute_size_curve(sizes, gain, width):
    """Return the closed form of `make_ratio_model`, for discs in summation fields."""

    def respond(diameter):
        center, surround = (1 - np.exp(-((diameter / 2 / w) ** 2)) for w in (7, width))
        return center / (1 + gain * surround)

    diameters = np.linspace(0, 61, 4000)
    curve = respond(diameters)
    field = diameters[np.argmax(curve >= 0.95 * curve.max())]
    return respond(field * sizes) / respond(field)


def make_size_dataset(gain=2.0, width=12.0, name="sizes", sizes=SIZES, free=()):
    return data.MeasuredDataset(
        name, {"diameter": sizes}, compute_size_curve(sizes, gain, width), free
    )


def rank_one(observer, *datasets):
    return experiments.rank_observers([observer], datasets, preset="quick").squeeze("observer")


def test_prediction_matches_closed_form_around_summation_field():
    result = rank_one(make_ratio_model(), make_size_dataset())
    np.testing.assert_allclose(result["predicted"], result["observed"], atol=0.02)


def test_free_terms_recover_gain_baseline_and_scale():
    response = 5 + 30 * compute_size_curve(1.4 * SIZES, 2, 12)
    dataset = replace(make_size_dataset(), response=response, free=("gain", "baseline", "scale"))
    result = rank_one(make_ratio_model(), dataset)
    assert result["r2"] > 0.995
    assert result["scale"].item() == pytest.approx(1.4, rel=0.04)


@settings(max_examples=25)
@given(st.integers(0, 1000))
def test_r2_matches_linear_regression_and_rejects_negative_gain(seed):
    curve, response = np.random.default_rng(seed).random((2, 6))
    dataset = replace(make_size_dataset(), response=response, free=("gain", "baseline"))
    fit = ranking.fit_free_terms(DatasetDisplays(dataset), curve[None, None], np.ones((1, 6)))
    assert fit.r2[0] == pytest.approx(
        max(stats.linregress(curve, response).rvalue, 0) ** 2, abs=1e-9
    )


def test_points_beyond_layer_field_are_unexplained():
    population, sizes = make_ratio_model(), np.array([0.4, 0.6, 1, 2, 8, 16])
    tuning = experiments.preferred_grating(population).assign_attrs(input_size=61)
    surround = {"diameter": 1, "surround_contrast": 1, "inner_diameter": [1, 8, 16]}
    datasets = [
        make_size_dataset(sizes=sizes),
        data.MeasuredDataset("far", surround, [0.5, 1, 1], ()),
    ]
    displays = ranking.prepare_datasets(datasets)
    result = ranking.predict_datasets(observers.Observer(population), tuning, displays, 0)
    assert result["measured_points"].values.tolist() == [4, 0]
    deviations = np.array(datasets[0].response) - np.mean(datasets[0].response)
    expected = (deviations[:4] ** 2).sum() / (deviations**2).sum()
    np.testing.assert_allclose(result["r2"], [expected, np.nan], atol=0.02)


def test_silent_observer_has_no_score_and_ranks_last(tmp_path):
    silent = FunctionPopulation(lambda images: np.zeros((len(images), 1)), FIELD, name="silent")
    result = experiments.rank_observers(
        [silent, make_ratio_model()], [make_size_dataset()], preset="quick"
    )
    table = report.ranking_table(result).set_index(["observer", "dataset"])["r2"]
    assert table.index[0][0] == "ratio"
    assert np.isnan(table["silent", "sizes"])
    assert table["silent", "mean"] == 0
    assert "not measurable" in report.write_report(tmp_path / "page.html", result).read_text()


@pytest.mark.parametrize("point_count", [5, 9, 24])
def test_intervals_cover_true_r2(point_count):
    rng, dataset = np.random.default_rng(0), make_size_dataset(sizes=np.arange(1, point_count + 1))
    displays, hits = DatasetDisplays(replace(dataset, free=("gain", "baseline"))), []
    for seed in range(200):
        curve = rng.uniform(-1, 1, point_count) * np.sqrt(3)
        response = 2 * curve + rng.normal(size=point_count)  # The true R² is 0.8.
        displays.dataset = replace(displays.dataset, response=response)
        r2 = stats.linregress(curve, response).rvalue ** 2
        draws = ranking.draw_r2(displays, np.tile(curve, (400, 1, 1)), r2, seed)
        hits.append(np.quantile(draws, 0.025) <= 0.8 <= np.quantile(draws, 0.975))
    assert np.mean(hits) >= 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"design": {"diameter": [1, 2]}, "response": [1, 2]}, "needs 3"),
        ({"response": [1] * 6}, "constant"),
        ({"free": ("slope",)}, "slope"),
        ({"design": {"diameter": [1, 2]}}, "2 rows for 6"),
        ({"name": "mean"}, "distinct names"),
    ],
)
def test_invalid_dataset_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        ranking.prepare_datasets([replace(make_size_dataset(), **arguments)])


def make_lab_table():
    rows = pd.DataFrame(product("ab", SIZES, range(3)), columns=["unit", "size", "trial"])
    gain = rows["unit"].map({"a": 10, "b": 50})
    response = gain * compute_size_curve(rows["size"].to_numpy(), 2, 12)
    return rows.assign(size=0.37 * rows["size"], response=response)


def test_read_dataset_ignores_row_order_length_unit_and_unit_gain():
    table = make_lab_table()
    dataset = experiments.read_dataset(table)
    assert rank_one(make_ratio_model(), dataset)["r2"] > 0.995
    changed = table.sample(frac=1, random_state=0).rename(columns={"size": "size (deg)"})
    changed = experiments.read_dataset(changed.assign(**{"size (deg)": 60 * table["size"]}))
    np.testing.assert_allclose(changed.design["diameter"], dataset.design["diameter"])
    assert changed.fingerprint == dataset.fingerprint


@pytest.mark.parametrize("column", ["laser", "condition"])
def test_read_dataset_rejects_factor_that_no_design_draws(column):
    table = make_lab_table()
    table["response"] += np.random.default_rng(0).normal(0, 0.1, len(table))
    halved = table.assign(response=table["response"] / 2, **{column: "on"})
    with pytest.raises(InputError, match=column):
        experiments.read_dataset(pd.concat([table.assign(**{column: "off"}), halved]))


def test_calibrate_recovers_parameters_and_marks_data(tmp_path):
    datasets = [make_size_dataset(5, 15, "all"), make_size_dataset(5, 15, "contrasts")]
    # Size tuning alone hardly separates the gain from the width, and a contrast response does.
    datasets[1] = replace(datasets[1], design={"center_contrast": np.linspace(0.2, 1, 6)})
    truth = make_ratio_model(5, 15)
    datasets = [replace(d, response=rank_one(truth, d)["predicted"].values) for d in datasets]
    result = observer_fitting.calibrate(make_ratio_model, datasets, preset="quick")
    np.testing.assert_allclose(result["value"].sel(parameter=["gain", "width"]), [5, 15], rtol=0.02)
    assert result["is_held_out"].values.tolist() == [[False, False], [True, True]]
    assert result["r2"][0].min() > 0.9999
    assert result["r2"][1].sel(dataset="all") < 0.9  # Contrasts cannot determine the width.

    data.save_result(result, tmp_path / "calibration.nc")
    with pytest.raises(InputError, match="Name its factory"):
        observers.load_observer(tmp_path)
    observer = observers.calibrated_observer(result, make_ratio_model)
    scores = rank_one(observer, replace(datasets[0], name="renamed"), make_size_dataset(4, 15))
    assert scores["is_held_out"].values.tolist() == [False, True]
    assert scores["r2"][0].item() == pytest.approx(result["r2"][0, 0].item())


def test_left_out_score_does_not_depend_on_left_out_data():
    datasets = [make_size_dataset(3, 12, "strong"), make_size_dataset(0.5, 12, "weak")]
    result = observer_fitting.calibrate(
        make_ratio_model, datasets, fix={"width": 12}, preset="quick"
    )
    np.testing.assert_allclose(result["left_out_value"].squeeze(), [0.5, 3], rtol=0.15)
    assert (result["r2"][1] < result["r2"][0]).all()


def test_calibrate_requires_free_parameter():
    with pytest.raises(InputError, match="no free parameter"):
        observer_fitting.calibrate("linear")


def test_scene_explains_summaries_better_than_untuned_control():
    models = [
        replace(observers.load_observer(n), replicates=None) for n in ("scene-untuned", "scene")
    ]
    result = experiments.rank_observers(models)
    scene, control = (result.isel(observer=index) for index in (0, 1))
    assert scene["observer"] == "scene"
    assert scene["mean_r2"] > 0.9
    assert scene["summation_field"] >= 1.5
    assert not scene["is_held_out"].any()
    assert control["r2"].sel(dataset="surround-orientation") < 0.2


def test_scene_explains_full_tables(shared):
    observer = replace(observers.load_observer("scene"), replicates=None)
    result = rank_one(observer, *read_full_tables(shared / "data").values())
    assert result["mean_r2"] >= 0.88
    assert result["r2"].min() >= 0.75


def test_scene_suppression_follows_center_in_abutting_surround():
    angles = np.arange(-90, 90, 15)
    design = {"surround_contrast": 1, "surround_orientation": angles, "relative_angles": 1}
    for center in (0, 30, 45):
        result = experiments.predict("scene", {**design, "center_orientation": center})
        assert (np.abs(angles[result["response"].argmin("row")]) <= 15).all()


def test_interpolated_responses_match_directly_drawn_displays():
    observer, dataset = observers.load_observer("scene"), SUMMARIES["center-by-surround"]
    tuning = ranking.find_responsive_units(observer, "paper")
    presenter = DatasetPresenter(observer.population, tuning)
    (actual,), (size,) = presenter.compute_responses(
        observer.population, [DatasetDisplays(dataset)]
    )
    design = {**dataset.design, "diameter": size, "gap": 0.25, "relative_angles": 1}
    expected = experiments.predict(observer, design)["response"].values[0]
    np.testing.assert_allclose(actual.ravel(), expected / expected[0], atol=0.02)
