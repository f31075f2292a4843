"""Feature visualization, on small networks and on units with known optima."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from surroundlab import (
    Field,
    FunctionPopulation,
    InputError,
    cnn_probe,
    experiments,
    models,
    report,
)
from surroundlab.experiments.feature_visualization.gradient_ascent import Schedule
from surroundlab.experiments.feature_visualization.objectives import (
    Search,
    compute_exchanged_similarity,
    compute_relative_response,
)
from surroundlab.stimuli.apertures import make_region_masks

FAST = experiments.VisualizationSettings(steps=120, jitter=0, permutations=0, exchange=0)


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 32, 5),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 4, 5, 1, 0, 3),
    )
    network[4].bias.data[3] = -1000
    return cnn_probe.probe(network, "L3", input_size=48, rectify=False)


@pytest.fixture(scope="module")
def result(layer):
    settings = replace(FAST, steps=40, jitter=1, permutations=2, exchange=2, diameter=9)
    return experiments.visualize(layer, None, settings)


def test_visualize_surrounds_change_response_and_preserve_center(layer, result):
    suppressed, facilitated = result["response"].T
    assert (suppressed < result["center_response"]).all()
    assert (facilitated > result["center_response"]).all()
    inside = make_region_masks(layer.field, 9)[0][..., 0]
    assert (
        result["picture"].values[:, :, inside] == result["center_picture"].values[:, None, inside]
    ).all()
    np.testing.assert_allclose(
        layer.respond(result["picture"].values[1])[:, 1], result["response"][1], atol=1e-6
    )
    assert (np.abs(result["picture"] - 0.5) > 0.49).mean() < 0.012
    assert result["responsive"].values.tolist() == [True, True, True, False]


def test_visualize_permutes_and_exchanges_centers(layer, result):
    inside, centers = make_region_masks(layer.field, 9)[0][..., 0], result["center_picture"].values
    np.testing.assert_array_equal(
        result["permuted_center_picture"].sel(permutation="GBR"), centers[..., [1, 2, 0]]
    )
    np.testing.assert_array_equal(
        result["exchanged_picture"].sel(receiver=0, donor=1).values[inside], centers[1][inside]
    )
    assert (result["exchanged_response"] < result["exchanged_center_response"]).all()


def test_visualization_summary_uses_responsive_units_and_exchanged_centers(result):
    means = report.visualization_summary(result).set_index("measure")
    responsive = result.isel(unit=[0, 1, 2])
    responses = responsive["response"].sel(goal="suppressive") / responsive["center_response"]
    assert means.loc["suppressive_response", "n"] == 3
    np.testing.assert_allclose(means.loc["suppressive_response", "mean"], responses.mean())
    suppressive, facilitative = responsive["color_correlation"].mean("unit")
    np.testing.assert_allclose(
        means.loc["color_correlation_difference", "mean"], suppressive - facilitative
    )
    exchanged = result["exchanged_feature_similarity"].values
    np.testing.assert_allclose(
        compute_exchanged_similarity(result), (exchanged[0, 1] + exchanged[1, 0]) / 2
    )


def test_visualize_seed_is_independent_of_batch(layer, result):
    settings = replace(FAST, steps=40, jitter=1, diameter=9)
    same_seed = experiments.visualize(layer, [2], settings)
    other_seed = experiments.visualize(layer, [2], replace(settings, seed=1))
    np.testing.assert_allclose(same_seed["picture"][0], result["picture"][2], atol=1e-6)
    assert not np.allclose(other_seed["picture"][0], result["picture"][2], atol=1e-3)


def test_visualize_uses_center_image(layer):
    orange = np.ones((30, 50, 3)) * [0.9, 0.5, 0.1]
    result = experiments.visualize(layer, [0], replace(FAST, steps=2, diameter=9), center=orange)
    np.testing.assert_allclose(result["picture"][0, :, 9, 9], [orange[0, 0]] * 2, atol=1e-6)


def test_visualize_rejects_center_out_of_range(layer):
    with pytest.raises(InputError, match=r"center: must have values in 0\.\.1, not 200 to 200"):
        experiments.visualize(layer, [0], replace(FAST, diameter=9), center=np.full((9, 9), 200.0))


@pytest.mark.parametrize("reoptimize", [False, True])
def test_visualize_gabor_has_no_facilitation_beyond_filter(reoptimize):
    units = models.gabor_units(period=4, orientations=[90], reach=2.5)
    settings = replace(FAST, steps=40, diameter=6, reoptimize=reoptimize)
    result = experiments.visualize(units, None, settings)
    widened = compute_relative_response(result, "widened_response").sel(goal="facilitative")[0]
    assert widened[0] > 1.5
    np.testing.assert_allclose(widened[result["mask_diameter"][0] > 20], 1, atol=1e-4)


@pytest.fixture(scope="module")
def asymmetric_unit():
    def compute_pool(along, across):
        return np.exp(-((along - 3) ** 2 + across**2) / 0.8)

    units = models.gabor_units(period=4, orientations=[90], pool=compute_pool, reach=4.5, c50=0.3)
    return units, experiments.visualize(units, None, replace(FAST, diameter=14))


def test_visualize_recovers_known_pool(asymmetric_unit):
    units, result = asymmetric_unit
    difference = result["picture"].sel(goal="suppressive") - result["center_picture"]
    ((even, odd),) = units.basis.filter(difference.values.squeeze(), [0])
    energy = ndimage.gaussian_filter(even**2 + odd**2, 1)
    peaks = [np.unravel_index(image.argmax(), energy.shape) for image in (energy, units.pool[0, 0])]
    assert np.abs(np.subtract(*peaks)).max() <= 2
    assert np.corrcoef(energy.ravel(), units.pool[0, 0].ravel())[0, 1] > 0.8


def test_search_surround_finds_suppression_with_poisson_noise(asymmetric_unit):
    units, result = asymmetric_unit
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    center = result["center_picture"].values[0]
    search = experiments.search_surround(units, 0, center, 14, spikes=20)
    gradient_optimum = compute_relative_response(result, "response").sel(goal="suppressive").item()
    assert search["presentations"][-1] == 2000
    assert 1 - search["response"][-1] > 0.75 * (1 - gradient_optimum)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_surround_search_checks_call_order_and_visualize_requires_gradient():
    units = models.linear_unit()
    search = experiments.SurroundSearch(units.field, np.full(units.field.shape, 0.5), 8)
    with pytest.raises(InputError, match=r"ask\(\) must be called"):
        search.tell([1])
    np.testing.assert_array_equal(search.ask(), search.ask())
    with pytest.raises(InputError, match="needs 20"):
        search.tell([1])
    with pytest.raises(InputError, match="no gradient"):
        experiments.visualize(units, None, replace(FAST, diameter=8))


def test_visualize_handles_field_larger_than_input():
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Conv2d(3, 3, 9, padding=4) for _ in range(6)))
    units = cnn_probe.probe(network, "L6", input_size=16, rectify=False)
    result = experiments.visualize(units, None, replace(FAST, steps=10))
    assert (units.field.diameter, result["mask_diameter"].max() < 16) == (49, True)
    assert (result["response"].sel(goal="suppressive") < result["center_response"]).all()


@pytest.mark.parametrize(
    ("gray_level", "diameter", "message"),
    [(200, 8, "0..1"), (np.nan, 8, "0..1"), (0.9, 100, "divide"), (0.9, -3, "divide")],
)
def test_surround_search_rejects_invalid_center(gray_level, diameter, message):
    with pytest.raises(InputError, match=message):
        experiments.SurroundSearch(Field.square(32), np.full((32, 32), gray_level), diameter)


def make_linear_units(kernels, field):
    weights = torch.tensor(np.array(kernels), dtype=torch.float32).flatten(1)
    return FunctionPopulation(
        lambda images: (torch.as_tensor(images) - 0.5).flatten(1) @ weights.T,
        field,
        list(map(str, range(len(kernels)))),
    )


def test_visualize_reduces_jitter_for_phase_sensitive_units():
    field = Field.square(41)
    up, right = field.coordinates()
    envelope = np.exp(-(up**2 + right**2) / (2 * 3**2))
    kernels = [envelope * np.cos(2 * np.pi * right / period) for period in (4, 5, 16)]
    units = make_linear_units(kernels, field)
    settings = experiments.VisualizationSettings(diameter=16)
    result = experiments.visualize(units, None, replace(settings, exchange=0))
    max_responses = 0.5 * (np.abs(kernels) * make_region_masks(field, 16)[0][..., 0]).sum((1, 2))
    assert (result["center_response"] > 0.6 * max_responses).all()  # Contrast is limited.
    assert result["jitter"].values.tolist() == [0, 0, 2]
    assert "cut for those numbered 0, 1." in report.visualization_section(result).notes[0]
    forced = experiments.visualize(units, [0], replace(settings, jitter=2, steps=40))
    assert not forced["responsive"].item()


def test_visualize_early_stopping_matches_500_steps():
    field, batch_sizes = Field.square(12), []
    kernel = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=field.shape), 1)
    units = make_linear_units([kernel], field)

    def count_and_respond(images):
        batch_sizes.append(len(images))
        return units.function(images)

    changes, counts = [], []
    for steps in (None, 500):
        batch_sizes.clear()
        settings = replace(FAST, steps=steps, diameter=6)
        result = experiments.visualize(replace(units, function=count_and_respond), None, settings)
        center = result["center_response"].item()
        changes.append([center, *(result["response"].values[0] - center)])
        counts.append(sum(batch_sizes))
    assert np.divide(*changes).min() > 0.98
    assert counts[0] < 0.4 * counts[1]


def test_schedule_ends_converged_search_early():
    schedule, step = Schedule(None, [Search(0, 1, 5)] * 2), 0
    while (active := schedule.get_active_indices(step)).size:
        if schedule.should_record_scores(step):
            schedule.record_scores(step, np.array([min(step, 20), step])[active])
        step += 1
    assert schedule.end_steps.tolist() == [80, 200]


@pytest.mark.parametrize("is_adaptive", [True, False])
def test_visualize_permutation_detects_adaptive_surround(is_adaptive):
    """An adaptive unit is suppressed by its center's color; the other by its preferred color."""
    field, orange = Field.square(12, color=True), torch.tensor([1.0, 0, -1])
    inside, outside = (
        torch.tensor(mask / mask.sum()).float() for mask in make_region_masks(field, 6)
    )

    def respond(images):
        contrast = torch.as_tensor(images) - 0.5
        center, surround = (contrast * inside).sum((1, 2)), (contrast * outside).sum((1, 2))
        return (center @ orange - (surround * (center if is_adaptive else orange)).sum(1))[:, None]

    settings = replace(FAST, steps=30, diameter=6, permutations=2)
    result = experiments.visualize(FunctionPopulation(respond, field), None, settings)
    means = report.visualization_summary(result).set_index("measure")["mean"]
    kinds = ("permuted", "unchanged", "gained")
    # A cyclic permutation of RGB rotates a color by 120 degrees, whose cosine is -0.5.
    np.testing.assert_allclose(
        [means[f"suppressive_{kind}_color_correlation"] for kind in kinds],
        [1, -0.5, 1.5] if is_adaptive else [-0.5, -0.5, 0],
        atol=0.1,
    )


def test_visualize_paper_settings_saturate_and_use_natural_colors():
    field = Field.square(16, color=True)
    kernel = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(16, 16, 3)), (1, 1, 0))
    settings = replace(FAST, steps=30, diameter=8, limit_contrast=False, natural_colors=True)
    units = make_linear_units([kernel], field)
    pixels = experiments.visualize(units, None, settings)["picture"].values.reshape(-1, 3)
    assert (np.abs(pixels - 0.5) > 0.49).mean() > 0.012
    assert (pixels @ [1, 0, -1]).std() / 2**0.5 > 1.5 * (pixels @ [1, -2, 1]).std() / 6**0.5


def get_image_geometry(figure):
    """Return each image's shape, and its displayed height divided by its width."""
    images = figure.axes[0].images
    assert figure.axes[0].get_aspect() == 1
    boxes = [np.abs(np.diff(image.get_extent()))[[2, 0]] for image in images]
    return [image.get_array().shape[:2] for image in images], [a / b for a, b in boxes]


def test_gallery_figure_preserves_aspect_and_crops_small_stimulus():
    field = Field((36, 64), (17.5, 31.5), 36)
    wide = np.random.default_rng(0).normal(size=field.shape)
    small = wide * (np.hypot(*field.coordinates()) < 5)
    units = make_linear_units([wide, small], field)
    result = experiments.visualize(units, None, replace(FAST, steps=20, diameter=5, exchange=2))
    for figure in (report.gallery_figure(result), report.exchanged_figure(result)):
        shapes, aspects = get_image_geometry(figure)
        assert set(shapes) == {(36, 64)}
        np.testing.assert_allclose(aspects, 36 / 64)
    figure = report.gallery_figure(result.isel(unit=[1]))
    ((rows, columns), *_), (aspect, *_) = get_image_geometry(figure)
    assert 10 <= min(rows, columns) <= max(rows, columns) <= 32
    assert aspect == pytest.approx(rows / columns)
    panels = {item.name: item for item in report.visualization_section(result).items[:-1]}
    assert [ax.get_title() for ax in panels["likeness"].build().axes] == ["feature similarity"]
    assert "color" not in panels["likeness"].caption
