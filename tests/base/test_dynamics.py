"""A user's model of responses over time: the window adapter, and designs with onsets."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import signal

from surroundlab import Field, InputError, average_window, experiments, stimuli
from surroundlab.observers.loading import as_observer


@dataclass
class LeakyModel:
    """Leaky integrators of the energy within 4 px of the center, and of that plus beyond 8 px."""

    tau: float
    name = "leaky"
    field = Field.square(25, period=4)
    labels = ("center", "both")

    def respond_over_time(self, frames, time_step):
        radius, decay = np.hypot(*self.field.coordinates()), np.exp(-time_step / self.tau)
        energies = [((frames[..., mask] - 0.5) ** 2).mean(-1) for mask in (radius < 4, radius > 8)]
        return signal.lfilter(
            [1 - decay], [1, -decay], 8 * np.stack(energies, -1).cumsum(-1), axis=1
        )


def make_leaky_population(tau=20.0):
    return average_window(LeakyModel(tau), (10, 30), time_step=2)


def compute_mean_rise(tau, times):
    return np.mean(1 - np.exp(-times / tau))


def test_window_average_has_closed_form_for_each_parameter_value():
    observer, white = as_observer(make_leaky_population), np.ones((3, 25, 25))
    for tau in (20, 5):
        actual = observer.with_parameters(tau=tau).population.respond(white, [1])
        expected = 4 * compute_mean_rise(tau, np.arange(12, 31, 2))
        np.testing.assert_allclose(actual, np.full((3, 1), expected))


def test_design_presents_center_and_surround_at_their_times():
    design = {"diameter": 12, "outer_diameter": 40, "period": 4, "surround_contrast": 0.5}
    design |= {
        "center_duration": 40,
        "surround_onset": [-10, 15],
        "surround_duration": [20, np.nan],
    }
    result = experiments.predict(make_leaky_population, design, unit="px", preset="quick")
    ends = np.arange(-10, 40) + 1

    def compute_pulse(start, stop):
        rise, fall = (np.exp(-np.maximum(ends - time, 0) / 20) for time in (start, stop))
        return fall - rise

    center, both = result["time_course"].values
    np.testing.assert_allclose(center, [compute_pulse(0, 40)] * 2, atol=1e-6)
    expected = 0.25 * np.array([compute_pulse(-10, 10), compute_pulse(15, 40)])
    np.testing.assert_allclose(both - center, expected, atol=1e-6)
    np.testing.assert_allclose(result["response"][0], compute_mean_rise(20, np.arange(1, 41)), 1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"surround_contrast": 1, "surround_onset": 50}, "responds over time"),
        ({"center_duration": [20, 50]}, "responds over time"),
        ({"surround_onset": 50}, "no grating that it applies to"),
        ({"center_duration": 0.2}, "at least 1 ms"),
        ({"center_duration (s)": 2}, "must be in ms"),
    ],
)
def test_timing_that_cannot_be_shown_is_rejected(columns, message):
    with pytest.raises(InputError, match=message):
        stimuli.draw_design({"diameter": 2, **columns}, LeakyModel.field)


def test_wrong_shape_of_time_courses_is_rejected():
    model = LeakyModel(20)
    model.labels = ("only one",)
    with pytest.raises(InputError, match=r"must return \[trial, time, unit\]"):
        average_window(model, (0, 5)).respond(np.ones((1, 25, 25)))
