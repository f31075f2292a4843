"""The SSN's solver against published networks and SciPy, and the image model's phenomena."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize

from surroundlab import InputError, average_window, experiments, fitting, models, stimuli
from surroundlab.base.parallel import limit_blas_threads
from surroundlab.models.ssn import get_column_bank
from surroundlab.models.ssn_solver import SupralinearNetwork
from tests import ssn_reference

LINE_RATES = {
    5: [0.0168, 0.0945, 0.2368, 0.3799, 0.4907, 0.5941, 0.5201, 0.4893],
    20: [0.4070, 2.7773, 5.2847, 5.8491, 5.5336, 1.8537, 0.9104, 2.1478],
    40: [2.2943, 7.8719, 9.8249, 9.4768, 8.3400, 0.8910, 0.9377, 4.6576],
}
RING_RATES = {2: [0.1888, 0.2055], 10: [11.7375, 9.1922], 50: [38.6120, 26.8402]}
VERTICAL = 6


@pytest.fixture(autouse=True)
def single_blas_thread():
    with limit_blas_threads():  # The matrices are too small to gain from threads.
        yield


@pytest.fixture(scope="module")
def units():
    return models.ssn_units()


def compute_design_inputs(units, design):
    images = stimuli.draw_design(design, units.field)[:, 0]
    return images, units.compute_inputs(get_column_bank().energies(images)).astype(float)


def compute_max_growth_rate(network, inputs, rates):
    """Return the largest real part of the Jacobian's eigenvalues, per ms, for an exponent of 2."""
    weights, time_constants = ssn_reference.make_dense_system(network)
    gains = 2 * network.gain * np.maximum(weights @ rates.ravel() + inputs.ravel(), 0)
    jacobian = (gains[:, None] * weights - np.eye(len(weights))) / time_constants[:, None]
    return np.linalg.eigvals(jacobian).real.max()


@pytest.mark.parametrize("contrast", LINE_RATES)
def test_line_network_has_published_rates(contrast):
    network, inputs = ssn_reference.make_line_network([0, 0.5, 1, 1.5, 2, 4, 6, 8], contrast)
    actual = network.solve_steady_states(inputs)[:, 25, 0]
    np.testing.assert_allclose(actual, LINE_RATES[contrast], atol=1e-3)


@pytest.mark.parametrize("contrast", RING_RATES)
def test_ring_network_has_published_rates(contrast):
    network, inputs = ssn_reference.make_ring_network(contrast)
    actual = network.solve_steady_states(inputs)[:, 0, 0]
    np.testing.assert_allclose(actual, RING_RATES[contrast], atol=1e-3)


@given(st.integers(0, 10_000))
def test_steady_state_of_random_network_is_stable(seed):
    rng = np.random.default_rng(seed)
    weights = [(rng.uniform(0, 1, (4, 4)) * [1, 1, -2, -2], rng.uniform(0, 0.7, (3, 3)))]
    network = SupralinearNetwork(weights, np.array([20, 20, 10, 10]))
    inputs = rng.uniform(0, 0.5, (1, 4, 3))
    expected = ssn_reference.integrate_dense(network, inputs, 1, 1e-8, max_time=1000)
    if np.isfinite(expected).all():
        rates = network.solve_steady_states(inputs)
        np.testing.assert_allclose(rates, expected, atol=1e-5)
        assert compute_max_growth_rate(network, inputs, rates) < 0


def test_fixed_point_of_oscillating_network_is_an_error():
    weights, inputs = [(np.array([[3, -4], [3, -2]]), np.ones((1, 1)))], np.array([[[1], [0.2]]])
    rates = SupralinearNetwork(weights, np.array([20, 1])).solve_steady_states(inputs)
    slow = SupralinearNetwork(weights, np.array([20, 200]), name="slow inhibition")
    assert compute_max_growth_rate(slow, inputs, rates) > 0  # It has the same fixed point.
    with pytest.raises(InputError, match=r"slow inhibition is unstable.*stimulus 2 of 2"):
        slow.solve_steady_states(np.concatenate([0.001 * inputs, inputs]))


def test_symmetric_saddle_is_not_returned():
    network = SupralinearNetwork([(np.array([[0, -2], [-2, 0]]), np.ones((1, 1)))], np.ones(2))
    inputs = np.ones((1, 2, 1))
    saddle = optimize.brentq(lambda rate: (1 - 2 * rate) ** 2 - rate, 0, 0.5)
    assert compute_max_growth_rate(network, inputs, np.full(2, saddle)) > 0
    np.testing.assert_allclose(sorted(network.solve_steady_states(inputs).flat), [0, 1], atol=1e-6)


def test_steady_states_equal_dense_integration(units, photographs):
    images, _ = compute_design_inputs(units, {"diameter": [1, 3, 12], "center_contrast": 0.7})
    images = np.concatenate([images, [photograph[:129, :129] for photograph in photographs]])
    inputs = units.compute_inputs(get_column_bank().energies(images)).astype(float)
    expected = ssn_reference.integrate_dense(units.network, inputs, 1, 1e-6)[:, 0, ::3]
    errors = np.abs(units.respond(images) - expected) / expected.max(1, keepdims=True)
    assert errors.max() < 1e-3


def test_time_course_equals_scipy_and_settles(units):
    images, inputs = compute_design_inputs(units, {"diameter": 6})
    weights, time_constants = ssn_reference.make_dense_system(units.network)

    def compute_slopes(_, rates):
        return (np.maximum(weights @ rates + inputs.ravel(), 0) ** 2 - rates) / time_constants

    times, rest = np.arange(5, 61, 5), np.zeros(len(weights))
    expected = integrate.solve_ivp(
        compute_slopes, (0, 60), rest, t_eval=times, rtol=1e-6, atol=1e-9
    )
    frames = np.concatenate([np.full((2, 129, 129), 0.5), images.repeat(12, 0)])
    actual = units.respond_over_time(frames[None], 5)[0, :, 2]
    np.testing.assert_allclose(actual, [0, 0, *expected.y[VERTICAL]], atol=0.002 * actual.max())
    settled = average_window(units, (300, 310), 10).respond(images)
    np.testing.assert_allclose(settled, units.respond(images), atol=1e-3 * settled.max())


def test_summation_field_widens_at_low_contrast(units):
    diameters = np.append(np.geomspace(1, 6, 24), 16)
    design = {"diameter": np.tile(diameters, 2), "center_contrast": np.repeat([1, 0.06], 25)}
    high, low = units.respond(stimuli.draw_design(design, units.field)[:, 0])[:, 2].reshape(2, -1)
    assert high[-1] < 0.7 * high.max()
    high_size, low_size = (diameters[np.argmax(r >= 0.95 * r.max())] for r in (high, low))
    assert low_size > 1.1 * high_size


def test_surround_lowers_excitation_and_inhibition(units):
    _, inputs = compute_design_inputs(units, {"diameter": 3, "surround_contrast": [0, 1]})
    rates = units.network.solve_steady_states(inputs).reshape(2, 2, -1)
    weights = ssn_reference.make_dense_system(units.network)[0][VERTICAL].reshape(2, -1)
    alone, surrounded = np.abs(np.vecdot(rates, weights))
    assert (surrounded < alone).all()


def test_photographs_set_far_tuning(photographs):
    fit = fitting.fit_scene(photographs, places=1000, resamples=0)
    learned = models.ssn_units(fit)
    expected = models.scene_units(fit).far[0, 0].sum((1, 2))
    assert "far_tuning" not in learned.parameters
    np.testing.assert_allclose(learned.network.weights[1][1][0], expected / expected.sum())


def test_instability_names_parameters_and_grating(units):
    with pytest.raises(InputError, match=r"j_ee=90.*is unstable.*a grating with diameter="):
        experiments.size_tuning(units.with_parameters(j_ee=90))
