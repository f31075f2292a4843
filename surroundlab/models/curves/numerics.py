"""Batched numerical methods for models: finite differences, root finding and interpolation.

Root finding uses reverse communication, so that both NumPy code and kernels can drive it: each
row's search proposes a log contrast, and is updated with the excess (response - criterion) there.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from surroundlab.base.jit import compile_inner_kernel, compile_kernel

_ELEMENTWISE = (np.where, np.clip)
MIN_LOG_CONTRAST, MAX_LOG_CONTRAST = math.log(1e-5), math.log(1e3)
_TOLERANCE = 1e-7
_SCAN_BATCH_SIZE = 100_000
_GUESS_OFFSET, _GUESS_RADIUS = 1e-4, 1.5
_MAX_LOCAL_STEPS, _MAX_BRACKET_STEPS = 8, 60

_STARTING, _LOCAL, _SCANNING, _BRACKETED, DONE = range(5)
SEARCH_STATE = np.dtype(
    [(name, float) for name in ("current", "previous", "previous_excess", "low", "high")]
    + [(name, int) for name in ("stage", "remaining_steps", "has_value")]
)
"""`current` is the log contrast to evaluate next; or the root, once `stage` is `DONE`."""

type Excess = Callable[[Any, np.ndarray], np.ndarray]
"""Maps row indices and log contrasts ``[..., row]`` to response - criterion."""


class PerturbedArray(NDArrayOperatorsMixin):
    """An array's `value`, and its `variants` under a perturbation of each named parameter.

    NumPy operations propagate both, so an unmodified function yields its finite differences. In
    ``kc * erf(x / wc)``, the slow `erf` runs for the value and for ``wc``, but not for ``kc``.

    >>> gain = PerturbedArray(np.array(2.0), {"gain": np.array(2.5)})
    >>> (3 * gain + 1).variants
    {'gain': np.float64(8.5)}
    """

    __slots__ = ("value", "variants")

    def __init__(self, value: Any, variants: Mapping[str, Any]) -> None:
        self.value, self.variants = value, variants

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # A plain array's ``a += b`` arrives with ``out``, and binds the new array to ``a`` anyway.
        has_perturbed_out = isinstance(options.pop("out", [None])[0], PerturbedArray)
        if (
            method != "__call__"
            or options
            or has_perturbed_out
            or ufunc.signature
            or ufunc.nout > 1
        ):
            return NotImplemented
        return apply_perturbed(ufunc, *inputs)

    def _reject_in_place(self, _other: Any) -> Any:
        """Make Python evaluate ``a += b`` as ``a = a + b``."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _reject_in_place

    def __array_function__(self, function: Any, _types: Any, inputs: Any, options: Any) -> Any:
        if function not in _ELEMENTWISE or options:
            return NotImplemented
        return apply_perturbed(function, *inputs)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("converting a PerturbedArray to an ndarray would drop its variants")

    def __bool__(self) -> bool:
        raise TypeError("a PerturbedArray has no truth value, since its variants may differ")


def apply_perturbed(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to the values of `inputs`, and once more for each perturbed parameter."""
    values = list(inputs)
    changes: dict[str, list[tuple[int, Any]]] = {}
    for index, argument in enumerate(inputs):
        if isinstance(argument, PerturbedArray):
            values[index] = argument.value
            for name, variant in argument.variants.items():
                changes.setdefault(name, []).append((index, variant))
    if not changes:
        return function(*values)
    variants = {}
    for name, replacements in changes.items():
        arguments = values.copy()
        for index, variant in replacements:
            arguments[index] = variant
        variants[name] = function(*arguments)
    return PerturbedArray(function(*values), variants)


def as_perturbed(array: Any) -> PerturbedArray:
    """Return `array` as a `PerturbedArray`, without variants if it is a plain array."""
    return array if isinstance(array, PerturbedArray) else PerturbedArray(array, {})


@compile_inner_kernel
def start_search(search: Any, guess: float) -> None:
    """Start at `guess`; or, if that is NaN or outside the contrast range, with an upward scan."""
    if MIN_LOG_CONTRAST < guess < MAX_LOG_CONTRAST:
        search.stage, search.current = _STARTING, guess - _GUESS_OFFSET
        search.low = max(guess - _GUESS_RADIUS, MIN_LOG_CONTRAST)
        search.high = min(guess + _GUESS_RADIUS, MAX_LOG_CONTRAST)
    else:
        search.stage, search.current, search.has_value = _SCANNING, MIN_LOG_CONTRAST, False


@compile_inner_kernel
def update_search(search: Any, excess: float, step: float) -> None:
    """Advance `search`, given the `excess` at ``search.current``. A scan increases by `step`."""
    evaluated = search.current
    if search.stage == _STARTING:
        search.stage, search.remaining_steps = _LOCAL, _MAX_LOCAL_STEPS
        search.current += _GUESS_OFFSET
    elif search.stage != _SCANNING:
        _step_secant(search, excess)
    elif excess >= 0 and evaluated == MIN_LOG_CONTRAST:
        search.stage, search.current = DONE, -math.inf
    elif excess >= 0:
        search.stage, search.remaining_steps = _BRACKETED, _MAX_BRACKET_STEPS
        search.low = search.previous
        _step_secant(search, excess)
    else:
        search.has_value |= not math.isnan(excess)
        search.current += step
        if search.current >= MAX_LOG_CONTRAST:
            search.stage, search.current = DONE, math.inf if search.has_value else math.nan
    search.previous, search.previous_excess = evaluated, excess


@compile_inner_kernel
def _step_secant(search: Any, excess: float) -> None:
    """Take a secant step, or bisect the bracket if that step would leave it."""
    if excess >= 0:
        search.high = search.current
    else:
        search.low = search.current
    delta = excess * (search.previous - search.current) / (excess - search.previous_excess)
    is_inside = search.low <= search.current + delta <= search.high
    search.current = search.current + delta if is_inside else (search.low + search.high) / 2
    search.remaining_steps -= 1
    if is_inside and abs(delta) < _TOLERANCE:
        search.stage = DONE
    elif search.remaining_steps == 0 and search.stage == _LOCAL:
        start_search(search, math.nan)
    elif search.remaining_steps == 0:
        # At a discontinuity the bracket shrinks although the secant steps never converge.
        search.stage = DONE
        if not search.high - search.low < _TOLERANCE:
            search.current = math.nan


def find_lowest_crossing(
    excess: Excess, count: int, step: float, guess: np.ndarray | None = None
) -> np.ndarray:
    """Find the lowest log contrast at which `excess` reaches 0, for each of `count` rows.

    It is infinite if no contrast does, and NaN where the response is NaN. Contrasts are scanned
    upward in log steps of `step`. A rising crossing near `guess` is accepted without a scan; it is
    the lowest one if the response has a single peak.
    """
    searches = np.zeros(count, SEARCH_STATE)
    _start_searches(searches, np.full(count, np.nan) if guess is None else np.array(guess, float))

    def refine_roots(rows: np.ndarray) -> None:
        while len(rows):
            excess_values = excess(
                rows if len(rows) < count else slice(None), searches["current"][rows]
            )
            rows = _update_searches(searches, rows, np.array(excess_values, float, ndmin=2), step)

    refine_roots(np.flatnonzero(searches["stage"] != _SCANNING))
    # In NumPy, one call on the whole grid is faster than one call for each point.
    scanned_rows = np.flatnonzero(searches["stage"] == _SCANNING)
    grid = np.arange(MIN_LOG_CONTRAST, MAX_LOG_CONTRAST + step, step)[:, None]
    batch_size = max(_SCAN_BATCH_SIZE // len(grid), 1)
    for start in range(0, len(scanned_rows), batch_size):
        rows = scanned_rows[start : start + batch_size]
        refine_roots(
            _update_searches(searches, rows, np.array(excess(rows, grid), float, order="C"), step)
        )
    return searches["current"].copy()


@compile_kernel
def _start_searches(searches: np.ndarray, guesses: np.ndarray) -> None:
    for row in range(len(searches)):
        start_search(searches[row], guesses[row])


@compile_kernel
def _update_searches(
    searches: np.ndarray, rows: np.ndarray, excess: np.ndarray, step: float
) -> np.ndarray:
    """Update `rows` with ``excess[point, row]``, and return those still refining a crossing."""
    bracketed_rows, count = np.empty(len(rows), np.int64), 0
    for column, row in enumerate(rows):
        for point in range(len(excess)):
            update_search(searches[row], excess[point, column], step)
            if searches[row].stage != _SCANNING:
                break
        if searches[row].stage != _SCANNING and searches[row].stage != DONE:
            bracketed_rows[count], count = row, count + 1
    return bracketed_rows[:count]


class Axis(NamedTuple):
    """A table's `nodes` along one quantity, and the `transform` that makes them evenly spaced."""

    nodes: np.ndarray
    transform: Callable[[Any], Any] = np.positive

    def locate_value(self, value: Any) -> Any:
        """Return the fractional index of `value`, which may be a `PerturbedArray`."""
        first, second = self.transform(self.nodes[:2])
        return (self.transform(value) - first) / (second - first)


def apply_to_rows(function: Callable[..., np.ndarray], *inputs: Any) -> Any:
    """Apply a function of equally long vectors to inputs that broadcast and may be perturbed."""

    def call_flattened(*arrays: Any) -> np.ndarray:
        shape = np.broadcast(*arrays).shape
        rows = [array if np.shape(array) == shape else np.full(shape, array) for array in arrays]
        return function(*map(np.ravel, rows)).reshape(shape)

    return apply_perturbed(call_flattened, *inputs)


def interpolate_table(table: np.ndarray, *positions: Any) -> Any:
    """Return `table` at fractional indices, one for each axis. Indices are clipped to the table.

    It is fastest where only the last index changes from one row to the next.
    """
    flat, shape = table.ravel(), np.array(table.shape)
    return apply_to_rows(
        lambda *rows: _interpolate_rows(flat, shape, np.array(rows, float)), *positions
    )


@compile_kernel
def split_position(position: float, node_count: int) -> tuple[int, float]:
    """Return the integer and fractional parts of an index, after clipping it to the nodes."""
    clipped = min(max(position, 0.0), node_count - 1.0)
    return int(clipped), clipped - int(clipped)


@compile_kernel
def _interpolate_rows(flat: np.ndarray, shape: np.ndarray, positions: np.ndarray) -> np.ndarray:
    last, row_count = len(shape) - 1, positions.shape[1]
    values, corner_count = np.full(row_count, np.nan), 0
    corners, weights = np.empty(2**last, np.int64), np.empty(2**last)
    for row in range(row_count):
        has_moved = row == 0
        for axis in range(last):
            has_moved |= positions[axis, row] != positions[axis, row - 1]
        if has_moved:
            corner_count = _set_corners(shape, positions[:last, row], corners, weights)
        if corner_count == 0 or math.isnan(positions[last, row]):
            continue
        below, fraction = split_position(positions[last, row], shape[last])
        above, low, high = min(below + 1, shape[last] - 1), 0.0, 0.0
        for corner in range(corner_count):
            low += weights[corner] * flat[corners[corner] + below]
            high += weights[corner] * flat[corners[corner] + above]
        values[row] = low + fraction * (high - low)
    return values


@compile_kernel
def _set_corners(
    shape: np.ndarray, position: np.ndarray, corners: np.ndarray, weights: np.ndarray
) -> int:
    """Fill in the flat offsets and weights of the nodes around `position`; return their count."""
    if math.isnan(position.sum()):
        return 0
    corners[0], weights[0], corner_count, stride = 0, 1.0, 1, shape.prod()
    for axis in range(len(position)):
        stride //= shape[axis]
        below, fraction = split_position(position[axis], shape[axis])
        for corner in range(corner_count):
            corners[corner] += below * stride
            if fraction > 0:
                corners[corner_count + corner] = corners[corner] + stride
                weights[corner_count + corner] = weights[corner] * fraction
                weights[corner] *= 1 - fraction
        if fraction > 0:
            corner_count *= 2
    return corner_count
