import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surroundlab import Field, InputError, data, experiments, stimuli
from surroundlab.base.arrays import to_numpy
from surroundlab.stimuli.designs import Preference

ROW = {
    "diameter": 2,
    "center_contrast": 0.3,
    "center_orientation": 20,
    "relative_angles": 1,
    "center_phase": 30,
    "pedestal_contrast": 0.1,
    "plaid_contrast": 0.2,
    "plaid_orientation": 60,
    "surround_contrast": 0.7,
    "surround_orientation": 45,
    "surround_phase": 90,
    "surround_period": 1.5,
    "inner_diameter": 3,
    "outer_diameter": 4.5,
}


def draw_reference_display(size, oversampling):
    """Draw `ROW` for a period of 8 px at 70 degrees, with oversampled apertures."""

    def draw_wave(orientation, period, phase):
        down, right = np.mgrid[:size, :size] - (size - 1) / 2
        across = -down * np.cos(np.deg2rad(orientation)) - right * np.sin(np.deg2rad(orientation))
        return np.cos(2 * np.pi * across / period + np.deg2rad(phase))

    side = size * oversampling
    radius = np.hypot(*np.mgrid[:side, :side] + 0.5 - side / 2) / oversampling
    center, ring = (
        inside.reshape(size, oversampling, size, oversampling).mean((1, 3))
        for inside in (radius <= 8, (radius > 12) & (radius <= 18))
    )
    pattern = center * (0.4 * draw_wave(90, 8, 30) + 0.2 * draw_wave(150, 8, 30))
    return 0.5 + 0.5 * (pattern + 0.7 * ring * draw_wave(135, 12, 120))


@pytest.mark.parametrize(("size", "device"), [(40, None), (41, None), (41, "cpu")])
@pytest.mark.parametrize(
    ("edges", "oversampling", "tolerance"), [("hard", 1, 1e-6), ("smooth", 40, 3e-3)]
)
def test_draw_design_matches_reference(size, device, edges, oversampling, tolerance):
    field = Field.square(size, device=device)
    actual = stimuli.draw_design(ROW, field, period=8, orientation=70, edges=edges)
    expected = draw_reference_display(size, oversampling)
    np.testing.assert_allclose(actual[0, 0], expected, atol=tolerance)


@given(st.floats(0, 28), st.floats(0, 1), st.floats(0, 1))
def test_draw_gratings_smooth_disc_has_exact_area(diameter, down, right):
    field = Field((31, 32), (15 + down - 0.5, 15 + right), 31)
    gratings = stimuli.describe_gratings(period=1e9, diameter=diameter)
    covered = 2 * stimuli.draw_gratings(field, gratings, 1, edges="smooth") - 1
    assert covered.sum() == pytest.approx(np.pi * diameter**2 / 4, abs=1e-6)


def test_draw_design_abutting_surround_is_continuous():
    design = {"diameter": [1.3, 9], "center_contrast": 0.8, "surround_contrast": 0.8}
    design["outer_diameter"] = 9
    small, large = stimuli.draw_design(design, Field.square(30, period=6))
    np.testing.assert_allclose(small, large, atol=1e-12)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"diameter": 16, "period": 8}, {"unit": "px"}),
        ({"Diameter (px)": 16}, {}),
        ({"diameter": 0.5, "period": 0.25}, {"pixels_per_degree": 32}),
        ({"size_deg": 0.5}, {"pixels_per_degree": 32}),
        ({"size (deg)": 3, "period": 1.5}, {}),
    ],
)
def test_draw_design_is_invariant_to_length_unit(columns, options):
    field = Field.square(24, period=8)
    expected = stimuli.draw_design({"diameter": 2}, field)
    np.testing.assert_allclose(stimuli.draw_design(columns, field, **options), expected)


def test_draw_design_layouts_match_display():
    field = Field.square(61, period=4, device="cpu")
    design = {"diameter": 0, "surround_contrast": 0.1, "layout": list(stimuli.LAYOUTS)}
    design |= {"inner_diameter": 4, "outer_diameter": 16}
    actual = to_numpy(stimuli.draw_design(design, field, orientation=30))[:, 0]
    display = stimuli.Display(field, 4, 30)
    expected = [display.images(0, stimuli.Surround(name))[0] for name in stimuli.LAYOUTS]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_read_design_deduplicates_trials():
    trials = pd.DataFrame({"unit": list("aabb"), "diameter": [1, 2, 1, 2], "response": 3})
    assert stimuli.read_design(trials).rows.to_dict("list") == {"diameter": [1, 2]}


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"diameter": 1, "suround_contrast": 1}, "is it surround_contrast"),
        ({"diameter": 1, "surround_orientation": [0, 90]}, "but no surround_contrast"),
        ({"diameter": 1, "plaid_contrast": 0.5}, "sum to 1.5"),
        ({"diameter": 1, "period": [1, 2]}, "its period varies"),
        ({"diameter (deg)": 1}, "`pixels_per_degree`"),
        ({"diameter (deg)": 1, "period (px)": 8}, "deg and px"),
        ({"diameter": 1, "surround_contrast": 1, "layout": "ends"}, "'ends' is not one of"),
        ({"diameter": [1, 2], "center_contrast": [1, 1, 1]}, "equally long"),
        ({"center_contrast": 1}, "give `diameter`"),
    ],
)
def test_draw_design_rejects_invalid_design(design, message):
    with pytest.raises(InputError, match=message):
        stimuli.draw_design(design, Field.square(20, period=4))


@pytest.mark.parametrize(
    "columns",
    [
        {"diameter": [2, 2, 0], "annulus": [0, 1, 0]},
        {"diameter": 2, "stimulus": ["Disc", "annulus", "blank"], "response": [9, 4, 1]},
        {
            "diameter": 2,
            "shape": ["disc", "ring", "none"],
            "contrast": [0.6, 0, 0],
            "surround_contrast": [0, 0.6, 0],
        },
    ],
)
def test_draw_design_draws_annuli_and_blanks(columns):
    field = Field.square(41, period=8)
    disc, ring, blank = stimuli.draw_design({"contrast": 0.6, **columns}, field)[:, 0]
    radius = np.hypot(*field.coordinates())
    stripes = 0.5 + 0.3 * np.cos(2 * np.pi * (np.arange(41) - 20) / 8) * np.ones((41, 1))
    inside, outside = radius < 7, (radius > 9) & (radius < 19)
    for image, patterned, gray in ((disc, inside, outside), (ring, outside, inside)):
        np.testing.assert_allclose(image[patterned], stripes[patterned], atol=1e-6)
        np.testing.assert_allclose(image[gray], 0.5)
    np.testing.assert_allclose(blank, 0.5)


def test_describe_gratings_rejects_unknown_property():
    with pytest.raises(InputError, match="not 'contrsat'"):
        stimuli.describe_gratings(period=8, contrsat=0.5)


def test_draw_design_square_wave_has_odd_harmonics():
    design = {"diameter": 99, "center_contrast": 0.5, "center_waveform": "Square"}
    images = stimuli.draw_design(design, Field.square(97), period=48, phases=4)[0]
    harmonics = np.abs(np.fft.rfft(images[:, 48, :96] - 0.5)[:, 2:12:2]) / 48 / 0.25
    np.testing.assert_allclose(
        harmonics, np.tile([4, 0, 4 / 3, 0, 4 / 5], (4, 1)) / np.pi, atol=0.015
    )


def test_draw_design_applies_plaid_period_and_noise_contrast():
    plaid = {"diameter": 99, "center_contrast": 0, "plaid_contrast": 0.5, "plaid_period": 2}
    column = stimuli.draw_design(plaid, Field.square(65), period=8)[0, 0, :64, 32]
    assert np.abs(np.fft.rfft(column - 0.5)).argmax() == 4
    noise = {"diameter": 99, "center_contrast": 0, "noise_contrast": 0.4}
    first, second, opposite, _ = stimuli.draw_design(noise, Field.square(65), period=8, phases=4)[0]
    np.testing.assert_array_equal(first, opposite)
    np.testing.assert_allclose(np.abs(first - 0.5), 0.2)
    assert (first[:, :-1:2] == first[:, 1::2]).all()
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1


@settings(max_examples=20, derandomize=True, deadline=None)
@given(center=st.integers(1, 179), surround=st.integers(0, 179))
def test_absolute_angles_are_drawn_as_given_or_rejected(center, surround):
    design = {"diameter": 2, "center_orientation": center, "surround_contrast": 1}
    design["surround_orientation"] = surround
    with pytest.raises(InputError, match="whether surround_orientation is relative"):
        stimuli.read_design(design)
    for flag, expected in ((0, surround), (1, center + surround)):
        parsed = stimuli.read_design(design | {"relative_angles": flag})
        (grating,) = parsed.gratings(Preference(8, 0, 16, 64))
        assert (grating["orientation"], grating["surround_orientation"]) == (center, expected)


@pytest.mark.parametrize(
    "shapes", [["center", "annulus"], ["annulus", "annulus"], ["spot", "Ring"]]
)
def test_unmarked_annuli_raise_with_working_remedy(shapes):
    table = pd.DataFrame({"diameter": [1, 2], "shape": shapes})
    with pytest.raises(InputError, match="would be drawn as a disc") as error:
        stimuli.read_design(table)
    remedy = re.search('derive="(.*?)"', str(error.value))[1]
    design = stimuli.read_design(data.read_table(table, derive=remedy))
    assert design.rows["surround_contrast"].tolist() == [shape == shapes[1] for shape in shapes]


def test_unknown_column_never_merges_recorded_displays():
    table = pd.DataFrame({"diameter": [1, 2, 1, 2], "sf": [1, 1, 4, 4], "response": [3, 4, 5, 6]})
    with pytest.raises(InputError, match="differ in sf"):
        stimuli.read_design(table)
    assert len(stimuli.read_design(data.read_table(table, pool="sf")).rows) == 2
    separate = stimuli.read_design(data.read_table(table, condition="sf"))
    assert separate.labels["sf"].astype(float).tolist() == [1, 1, 4, 4]
    assert list(stimuli.read_design(table[:2]).labels) == ["sf"]


def test_too_many_displays_raise_before_any_is_drawn():
    levels = np.linspace(0.1, 1, 20_001)
    with pytest.raises(InputError, match=r"20,001 distinct displays.*diameter has the most"):
        stimuli.read_design({"diameter": levels})
    with pytest.raises(InputError, match="center_contrast has the most"):
        experiments.predict("standard", {"diameter": 1, "center_contrast": levels})
    assert len(stimuli.read_design({"diameter": levels.round(2)}).rows) == 20_001
