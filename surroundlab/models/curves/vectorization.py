"""Probing a user's function: how to call it on arrays, and the roles of its parameters.

A fit evaluates thousands of parameter sets in one call, as arrays. Most NumPy functions accept that
unchanged. One that branches on a parameter, or uses ``math``, is called in a loop. The *plain*
call, with arrays of stimuli and scalar parameters, defines what the function means.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from surroundlab.base.errors import InputError
from surroundlab.base.parameters import Parameter
from surroundlab.base.references import describe_error
from surroundlab.models.curves.numerics import PerturbedArray, apply_perturbed, as_perturbed

type Arrays = Mapping[str, Any]
_PROBE_ROW_COUNT, _PROBE_DRAW_COUNT = 8, 24
_PROBE_FACTOR, _ZERO_SUBSTITUTE = 1.07, 0.3


@dataclass(frozen=True)
class PlainFunction:
    """Calls a function as ``curve_fit`` would: with arrays of stimuli and scalar parameters."""

    name: str
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    row_by_row: bool = False

    def __call__(self, inputs: Arrays) -> np.ndarray:
        count = len(next(iter(inputs.values())))
        changes = np.full(max(count - 1, 0), self.row_by_row)
        for name in self.parameters:
            changes |= inputs[name][1:] != inputs[name][:-1]
        responses = np.empty(count)
        for start, end in pairwise([0, *np.flatnonzero(changes) + 1, count] if count else []):
            arguments = {}
            for name, array in inputs.items():
                is_scalar = self.row_by_row or name in self.parameters
                arguments[name] = array[start] if is_scalar else array[start:end].copy()
            responses[start:end] = self._call_function(arguments, end - start)
        return responses

    def check_row_independence(self, inputs: Arrays, responses: np.ndarray) -> None:
        """Raise `InputError` unless a sample of rows gives the same `responses` in isolation."""
        for row in _sample_rows(len(responses)):
            isolated = self({key: array[[row]] for key, array in inputs.items()})
            if not has_equal_responses(isolated, responses[[row]], responses):
                arguments = format_arguments({key: array[row] for key, array in inputs.items()})
                raise InputError(
                    f"{self.name} returns {responses[row]:.6g} for {arguments} among the other "
                    f"rows, but {isolated[0]:.6g} for that row alone. A response must depend on "
                    "its own row only: not on a maximum or a mean over rows, nor on random numbers"
                )

    def _call_function(self, arguments: Arrays, count: int) -> Any:
        try:
            result = self.function(**arguments)
        except ArithmeticError:
            return np.nan  # Where NumPy gives NaN or infinity, math raises.
        except Exception as error:
            raise InputError(
                f"{self.name} {describe_error(error)}; it was given {format_arguments(arguments)}"
            ) from error
        with suppress(ValueError):
            result = np.asarray(result)
            if result.dtype.kind in "biuf" and result.shape in ((), (count,)):
                return result
        raise InputError(
            f"{self.name} must return one real number for each row, but for "
            f"{format_arguments(arguments)} it returned {' '.join(repr(result).split())[:60]}"
        )


def has_equal_responses(actual: Any, expected: np.ndarray, reference: np.ndarray) -> bool:
    """Compare responses, with a tolerance relative to the finite values in `reference`."""
    tolerance = 1e-10 * np.abs(reference).max(where=np.isfinite(reference), initial=0)
    return np.allclose(actual, expected, 1e-7, tolerance, equal_nan=True)


class ArrayFunctions(NamedTuple):
    """The fastest equivalent form of a function, and the `plain` calls that define it."""

    batched: Callable[..., Any]
    plain: PlainFunction


def format_arguments(arguments: Arrays) -> str:
    """Format `arguments` as ``name=value``, with an array as its range."""
    descriptions = []
    for name, value in arguments.items():
        low, high = np.min(value), np.max(value)
        descriptions.append(
            f"{name}={low:.6g}" if low == high else f"{name}={low:.6g} to {high:.6g}"
        )
    return ", ".join(descriptions)


def make_array_functions(
    name: str, function: Callable[..., Any], columns: Arrays, defaults: Mapping[str, float]
) -> ArrayFunctions:
    """Wrap `function` to accept broadcastable arrays and `PerturbedArray`s as keyword arguments.

    Raises `InputError` if, on `columns` and at its `defaults`, it raises an exception, is not
    finite, or makes one row's response depend on other rows.
    """
    with np.errstate(all="ignore"):
        loop = _make_checked_loop(name, function, columns, defaults)
        looped_function = make_looped_function(loop)
        flattened_function = partial(_call_flattened, partial(_call_verified, loop))
        probe_inputs = _make_probe_inputs(columns, defaults)
        # If the function raises on the extreme probe values, only the loop can name them.
        with suppress(InputError):
            expected = looped_function(**probe_inputs)
            for candidate in (function, flattened_function):
                if _is_equivalent(candidate, probe_inputs, expected):
                    batched = partial(_call_with_fallback, candidate, looped_function)
                    return ArrayFunctions(batched, loop)
    return ArrayFunctions(looped_function, loop)


def make_looped_function(plain: PlainFunction) -> Callable[..., Any]:
    """Wrap `plain` to accept broadcastable arrays and `PerturbedArray`s as keyword arguments."""
    return partial(_call_flattened, plain)


def _call_verified(plain: PlainFunction, inputs: Arrays) -> np.ndarray:
    """Call the function once on flat arrays, or in a loop if a sampled row's plain call differs.

    A function that rejects a `PerturbedArray` may reduce over its batch, as ``np.any(s < 0)`` does,
    so that one parameter set changes the response to another.
    """
    responses = np.asarray(plain.function(**{k: v.copy() for k, v in inputs.items()}), float)
    rows = _sample_rows(len(responses))
    expected = plain({name: array[rows] for name, array in inputs.items()})
    is_equal = has_equal_responses(responses[rows], expected, expected)
    return responses if is_equal else plain(inputs)


def _make_checked_loop(
    name: str, function: Callable[..., Any], columns: Arrays, defaults: Mapping[str, float]
) -> PlainFunction:
    count = len(next(iter(columns.values())))
    inputs = {**columns, **{key: np.full(count, value) for key, value in defaults.items()}}
    loop = PlainFunction(name, function, tuple(defaults))
    try:
        responses = loop(inputs)
    except InputError:
        loop = PlainFunction(name, function, tuple(defaults), row_by_row=True)
        responses = loop(inputs)
    for row in np.flatnonzero(~np.isfinite(responses))[:1]:
        arguments = format_arguments({key: array[row] for key, array in inputs.items()})
        result = "NaN" if np.isnan(responses[row]) else "infinity"
        raise InputError(f"{name} returns {result} for {arguments}")
    loop.check_row_independence(inputs, responses)
    return loop


def _sample_rows(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _PROBE_ROW_COUNT).astype(int))


def _make_probe_inputs(columns: Arrays, defaults: Mapping[str, float]) -> dict[str, Any]:
    """Return a few rows, with parameters far enough from `defaults` to reach any branch."""
    rng = np.random.default_rng(0)
    rows = _sample_rows(len(next(iter(columns.values()))))
    # The root search for a contrast perturbs a column too.
    probe_inputs = {
        name: PerturbedArray(array[rows], {name: 1.1 * array[rows]})
        for name, array in columns.items()
    }
    for name, default in defaults.items():
        values = (default or 1) * np.exp(rng.uniform(-2, 2, (_PROBE_DRAW_COUNT, 1)))
        probe_inputs[name] = PerturbedArray(values, {name: 1.1 * values})
    for array in probe_inputs.values():
        array.value.flags.writeable = False  # A function that modifies its input must get copies.
    return probe_inputs


def _is_equivalent(
    candidate: Callable[..., Any], probe_inputs: Arrays, expected: PerturbedArray
) -> bool:
    try:
        actual = as_perturbed(candidate(**probe_inputs))
        unperturbed = candidate(**{name: array.value for name, array in probe_inputs.items()})
        pairs = [(actual.value, expected.value), (unperturbed, expected.value)]
        for name, variant in expected.variants.items():
            pairs.append((actual.variants.get(name, actual.value), variant))
        return all(
            isinstance(actual_values, np.ndarray)
            and actual_values.dtype == float
            and actual_values.shape == expected_values.shape
            and np.allclose(actual_values, expected_values, 1e-7, 0, equal_nan=True)
            for actual_values, expected_values in pairs
        )
    except Exception:  # Code that was written for scalars can fail on arrays in any way.
        return False


def _call_flattened(call: Callable[[Arrays], Any], /, **inputs: Any) -> Any:
    """Apply `call` to broadcast, flattened copies of `inputs`, and again for each perturbation."""

    def call_once(*arrays: Any) -> np.ndarray:
        broadcast = np.broadcast_arrays(*arrays)
        flat = {name: array.flatten() for name, array in zip(inputs, broadcast, strict=True)}
        return np.asarray(call(flat), float).reshape(broadcast[0].shape)

    return apply_perturbed(call_once, *inputs.values())


def _call_with_fallback(
    function: Callable[..., Any], fallback: Callable[..., Any], /, **inputs: Any
) -> Any:
    try:
        return function(**inputs)
    except Exception:  # The loop either succeeds, or names the arguments for which it fails.
        return fallback(**inputs)


@dataclass(frozen=True)
class RoleProbe:
    """Infers parameters' roles and ranges by evaluating an array `function` on `columns`."""

    function: Callable[..., Any]
    columns: Mapping[str, np.ndarray]
    defaults: Mapping[str, float]

    @cached_property
    def _probe_values(self) -> dict[str, float]:
        """Values near the defaults, at which no zero or round number cancels a parameter."""
        return {
            name: _PROBE_FACTOR * (default or _ZERO_SUBSTITUTE)
            for name, default in self.defaults.items()
        }

    def _evaluate_with(self, changes: Mapping[str, float]) -> np.ndarray:
        values = {
            name: np.float64(value) for name, value in {**self._probe_values, **changes}.items()
        }
        try:
            with np.errstate(all="ignore"):
                return self.function(**self.columns, **values)
        except InputError:  # The function raises an error for these values.
            return np.array(np.nan)

    def is_additive(self, name: str, shifts: tuple[float, ...] = (0.5, 2)) -> bool:
        """Return whether adding `shifts` to the parameter `name` adds them to the response."""
        reference, value = self._evaluate_with({}), self._probe_values[name]
        return all(
            _is_close(self._evaluate_with({name: value + shift}), reference + shift)
            for shift in shifts
        )

    def find_gain(self, baseline: str | None) -> str | None:
        """Return the parameter that multiplies ``response - baseline``, if there is one."""
        zeroed = {} if baseline is None else {baseline: 0.0}
        driven = self._evaluate_with(zeroed)
        for name, value in self._probe_values.items():
            doubled = self._evaluate_with({**zeroed, name: 2 * value})
            if name != baseline and np.any(driven) and _is_close(doubled, 2 * driven):
                return name
        return None

    def infer_range(self, name: str, gain: str | None, baseline: str | None) -> Parameter:
        """Infer the start range and bounds of the parameter `name`, which declares none."""
        default, value = self.defaults[name], self._probe_values[name]
        if name == baseline:
            return Parameter((0, 0.3), (-1e3, 1e3), "response", small=0.5)
        if name == gain:
            # Center it on the value that gives the largest observed response, in any units.
            driven = self._evaluate_with({} if baseline is None else {baseline: 0.0})
            matching = value / (np.abs(driven).max() or 1)
            if np.isfinite(matching):
                return replace(Parameter().completed(matching), unit="response")
        if default == 0:
            # A default of 0 has no scale, so use the change that shifts the curve by its range.
            reference, step = self._evaluate_with({name: 0.0}), 1e-4
            slope = np.abs(self._evaluate_with({name: step}) - reference).max() / step
            scale = float(np.ptp(reference) / slope) if slope > 0 and np.ptp(reference) > 0 else 1.0
            return Parameter((-scale, scale), small=scale)
        mirrored = self._evaluate_with({name: -value})
        if not np.isfinite(mirrored).all() or _is_close(mirrored, self._evaluate_with({})):
            # A width that is only squared could have either sign, which would widen its interval.
            nearest, farthest = default * 1e-6, default * 1e9
            return Parameter(bounds=(min(nearest, farthest), max(nearest, farthest)))
        return Parameter()


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(actual - expected).max() <= 1e-9 * np.abs(expected).max())
