"""Steady states of the stabilized supralinear network, and the latency of suppression."""

import numpy as np

from benchmarks.cases import Case, time_calls, time_without_answer
from benchmarks.latency_calibration import simulate_counts
from surroundlab import fitting, models, stimuli
from surroundlab.models.ssn import get_column_bank

_TIME_STEPS = 2 ** np.arange(3, -3, -0.25)


def make_problem(count):
    """Return the default network, and its single-precision inputs for random gratings."""
    units, rng = models.ssn_units(), np.random.default_rng(0)
    design = {
        "diameter": rng.uniform(0.5, 6, count),
        "center_contrast": rng.uniform(0.03, 1, count),
        "surround_contrast": rng.choice([0, 0.5, 1], count),
        "surround_orientation": rng.uniform(0, 180, count),
    }
    images = stimuli.draw_design(design, units.field)[:, 0]
    return units.network, units.compute_inputs(get_column_bank().energies(images))


def time_solver(count):
    network, inputs = make_problem(count)
    return time_calls(lambda: network.solve_steady_states(inputs)[:, 0].tolist())


def time_dense_euler(count):
    """Time the best of the fixed steps that converge, in the same precision."""
    from tests.ssn_reference import integrate_dense

    network, inputs = make_problem(count)
    timings = []
    for step in _TIME_STEPS:
        if np.isfinite(integrate_dense(network, inputs, step, max_time=1000)).all():
            timings.append(time_calls(lambda s=step: integrate_dense(network, inputs, s)[:, 0]))
        if len(timings) == 2:
            break
    seconds, rates = min(timings, key=lambda timing: timing[0])
    return seconds, rates.tolist()


def describe_agreement(actual, expected):
    errors = np.abs(np.subtract(actual, expected)).max(1) / np.max(expected, 1)
    return f"differs by {errors.max():.1e} of the peak rate at most"


def time_latencies(count):
    counts = simulate_counts(count, 20)
    return time_without_answer(lambda: fitting.measure_time_course(counts, "time_ms", by="unit"))


def save_counts(count):
    simulate_counts(count, 20).to_dataframe("spike_count").to_csv("counts.csv")
    return ["time-course", "counts.csv", "--time", "time_ms", "--by", "unit"]


CASES = [
    Case("ssn", (200,), "stimuli", time_solver, time_dense_euler, describe_agreement),
    Case("time-course", (15, 150), "units", time_latencies, command=save_counts),
]
