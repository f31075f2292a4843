"""Steady states and time courses of a stabilized supralinear network (SSN).

Steady states come from Euler steps whose lengths adapt to each stimulus (Barzilai & Borwein 1988).
A step of any positive length amplifies every mode whose eigenvalue has a positive real part. So,
unlike a root finder, the iteration does not converge to an unstable fixed point.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surroundlab.base.dynamics import UnstableError
from surroundlab.base.jit import compile_kernel
from surroundlab.base.parallel import limit_blas_threads

_TOLERANCES = {"float32": 1e-5, "float64": 1e-8}
"""Of the residual ``tau dr/dt`` relative to the rates, both as Euclidean norms."""
_BATCH_SIZE, _CHECK_INTERVAL = 64, 4
_ATTEMPTS = ((np.inf, 300), (0.1, 2000), (0.02, 20_000))
"""The longest step in multiples of the shortest time constant, and the number of steps."""
_TIME_COURSE_STEP = 0.01
"""In multiples of the shortest time constant."""
_JITTER = 0.02
"""Perturbs the time constants, which excites the modes that a symmetric stimulus does not."""


@dataclass(frozen=True, eq=False)
class SupralinearNetwork:
    """The network ``tau dr/dt = -r + gain [W r + h]+^exponent``, with rates ``r[row, column]``.

    Parameters
    ----------
    weights
        Pairs of square matrices ``(A, B)`` as ``[target, source]``, with ``W = sum kron(A, B)``. A
        connects rows, such as cell types and positions, and B columns, such as orientations.
    time_constants
        ``[row]``, in ms.
    gain, exponent
        Of the power law.
    name
        The network and its parameters, for errors.

    Examples
    --------
    >>> pair = SupralinearNetwork([([[1, -2], [2, -1]], [[1]])], [20, 10])
    >>> pair.solve_steady_states(np.ones((1, 2, 1))).ravel().round(2)
    array([0.04, 0.42])
    """

    weights: Sequence[tuple[np.ndarray, np.ndarray]]
    time_constants: np.ndarray
    gain: float = 1.0
    exponent: float = 2.0
    name: str = "the network"

    def solve_steady_states(self, inputs: np.ndarray) -> np.ndarray:
        """Return the stable rates for ``inputs[stimulus, row, column]``, or raise `InputError`.

        The relative residual is 1e-8, or 1e-5 for `inputs` in single precision.
        """
        rates = np.full(inputs.shape, np.nan, np.result_type(inputs, np.float32))
        with limit_blas_threads(), np.errstate(all="ignore"):
            for start in range(0, len(inputs), _BATCH_SIZE):
                pending = np.arange(start, min(start + _BATCH_SIZE, len(inputs)))
                for attempt in _ATTEMPTS:
                    # One stimulus that fails the last attempt suffices for the error.
                    for batch in pending[:, None] if attempt is _ATTEMPTS[-1] else [pending]:
                        batch_inputs = inputs[batch].astype(rates.dtype)
                        rates[batch] = self._relax_rates(batch_inputs, *attempt)
                        if attempt is _ATTEMPTS[-1] and np.isnan(rates[batch]).any():
                            raise self._make_error(int(batch[0]), inputs)
                    pending = pending[np.isnan(rates[pending, 0, 0])]
        return rates

    def integrate_rates(self, inputs: np.ndarray, time_step: float) -> np.ndarray:
        """Return the rates after each step of ``inputs[trial, time, row, column]``, from rest."""
        time_constants = np.asarray(self.time_constants)[:, None, None]
        substep_count = int(np.ceil(time_step / (_TIME_COURSE_STEP * time_constants.min())))
        fractions = time_step / substep_count / time_constants
        courses = np.array(inputs.transpose(1, 2, 3, 0), float, order="C")
        rates = np.zeros(courses.shape[1:])
        with limit_blas_threads(), np.errstate(all="ignore"):
            for frame in courses:
                for _ in range(substep_count):
                    state = rates
                    for weight in (0.5, 1):  # The midpoint method.
                        total = np.maximum(self._sum_inputs(self.weights, state, frame), 0)
                        state = rates + weight * fractions * (
                            self.gain * total**self.exponent - state
                        )
                    rates = state
                frame[:] = rates
        if (has_diverged := ~np.isfinite(rates).all((0, 1))).any():
            raise self._make_error(int(has_diverged.argmax()), inputs)
        return courses.transpose(3, 0, 1, 2)

    def _make_error(self, index: int, inputs: np.ndarray) -> UnstableError:
        error = UnstableError(
            f"{self.name} is unstable: its rates diverge or oscillate for stimulus {index + 1} of "
            f"{len(inputs)}, whose strongest input is {inputs[index].max():.3g}"
        )
        error.index = index
        return error

    @staticmethod
    def _sum_inputs(weights: Sequence, rates: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Return ``total + W rates``, for arrays ``[row, column, stimulus]``."""
        for rows, columns in weights:
            term = (rows @ (columns @ rates).reshape(len(rates), -1)).reshape(rates.shape)
            total = np.add(term, total, out=term)
        return total

    def _relax_rates(self, inputs: np.ndarray, max_step: float, step_count: int) -> np.ndarray:
        """Return the steady states of one batch, or NaN where the iteration did not converge."""
        solutions, dtype = np.full_like(inputs, np.nan), inputs.dtype
        tolerance = _TOLERANCES[dtype.name]
        weights = [[np.asarray(matrix, dtype) for matrix in pair] for pair in self.weights]
        time_constants = np.asarray(self.time_constants)[:, None] / np.min(self.time_constants)
        jitter = 1 + _JITTER * np.random.default_rng(0).uniform(-1, 1, inputs.shape[1:])
        decay_rates = (jitter / time_constants).astype(dtype).ravel()
        constants = np.array([self.gain, self.exponent, min(max_step, time_constants.max())], dtype)
        indices, inputs = np.arange(len(inputs)), np.ascontiguousarray(inputs.transpose(1, 2, 0))
        (rates, slopes), steps = np.zeros((2, *inputs.shape), dtype), np.zeros(len(indices), dtype)
        for step in range(step_count if len(indices) else 0):
            total = self._sum_inputs(weights, rates, inputs)
            flat = [array.reshape(-1, len(indices)) for array in (total, rates, slopes)]
            residuals = _advance_rates(flat[0], flat[1], flat[2], steps, decay_rates, constants)
            if step % _CHECK_INTERVAL == 0 and not (is_active := residuals > tolerance).all():
                has_converged = residuals <= tolerance  # NaN is neither.
                solutions[indices[has_converged]] = rates[..., has_converged].transpose(2, 0, 1)
                indices, inputs, rates, slopes, steps = (
                    array.compress(is_active, -1)
                    for array in (indices, inputs, rates, slopes, steps)
                )
                if not len(indices):
                    break
        return np.maximum(solutions, 0)


@compile_kernel
def _advance_rates(
    total: np.ndarray,
    rates: np.ndarray,
    slopes: np.ndarray,
    steps: np.ndarray,
    decay_rates: np.ndarray,
    constants: np.ndarray,
) -> np.ndarray:
    """Take one Euler step in place on ``[unit, stimulus]``, and return the relative residuals."""
    gain, exponent, max_step = constants
    sums, zero = np.zeros((5, len(steps)), rates.dtype), rates.dtype.type(0)
    residual_norms, rate_norms, slope_norms, change_norms, products = sums
    for unit in range(len(rates)):
        outputs, unit_rates, unit_slopes = total[unit], rates[unit], slopes[unit]
        if exponent != 2:  # The main loop squares, since a general power would not vectorize.
            outputs[:] = np.maximum(outputs, zero) ** (exponent / 2)
        for i in range(len(steps)):
            output = max(outputs[i], zero)
            residual = gain * output * output - unit_rates[i]
            change = residual * decay_rates[unit] - unit_slopes[i]
            residual_norms[i] += residual * residual
            rate_norms[i] += unit_rates[i] * unit_rates[i]
            slope_norms[i] += unit_slopes[i] * unit_slopes[i]
            change_norms[i] += change * change
            products[i] += change * unit_slopes[i]
            unit_slopes[i] = residual * decay_rates[unit]
    for i in range(len(steps)):
        # The step that minimizes the slope of the last mode, or a fraction of its time scale.
        factor = max(-products[i], 0.2 * np.sqrt(slope_norms[i] * change_norms[i]))
        steps[i] = min(steps[i] * factor / (change_norms[i] + 1e-37), max_step) or 0.02
    for unit in range(len(rates)):
        for i in range(len(steps)):
            rates[unit, i] += steps[i] * slopes[unit, i]
    # An infinite rate must not pass as a small relative residual.
    return np.sqrt(residual_norms / (rate_norms + 1e-30)) + 0 * rate_norms
