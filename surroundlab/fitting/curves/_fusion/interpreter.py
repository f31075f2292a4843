"""The kernel that evaluates a traced formula, and its vectorizable elementary functions.

Numba's versions call the C library for one number at a time, five times slower than NumPy.
"""

import math
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from surroundlab.base.jit import compile_inner_kernel

LANES = 32
"""Rows are processed in multiples of this, so that a row's rounding is independent of its index."""
_CACHE_LINE_SIZE = 8  # In float64 values.
_BLOCK_SIZE = 256  # In rows, so that all registers stay in the CPU cache.
_LOG_OF_2 = math.log(2)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_MIN_NORMAL = 2.0**-1022
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(1 / power for power in range(21, 0, -2))
_NODES_PER_UNIT, _ERF_SATURATION = 128, 6.0
_NODES = np.arange(_ERF_SATURATION * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
_ERF_AT_NODES = np.array([math.erf(node) for node in _NODES])
_ERF_SLOPE_AT_NODES = 2 / math.sqrt(math.pi) * np.exp(-(_NODES**2))


@compile_inner_kernel
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@compile_inner_kernel
def _compute_power_of_2(exponent: int) -> float:
    return np.int64((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)


@compile_inner_kernel
def _compute_exp(x: float) -> float:
    """Return ``2^n exp(r)`` for ``x = n log 2 + r``, by Taylor series; 0 if below 1e-307."""
    clipped = x if x > -707.0 else -707.0
    clipped = clipped if clipped < 710.0 else 710.0
    n = np.rint(clipped * (1 / _LOG_OF_2))
    series = _evaluate_polynomial(_EXP_SERIES, clipped - n * _LOG_OF_2)
    result = series * _compute_power_of_2(min(int(n), _EXPONENT_BIAS))
    if n > _EXPONENT_BIAS:
        result += result
    if x < -707.0:
        return 0.0
    return x if math.isnan(x) else result


@compile_inner_kernel
def _compute_log(x: float) -> float:
    """Return ``n log 2 + 2 atanh((m - 1) / (m + 1))``, for ``x = 2^n m`` with m near 1."""
    is_subnormal = x < _MIN_NORMAL
    bits = np.float64(x * 2.0**_MANTISSA_BITS if is_subnormal else x).view(np.int64)
    n = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = np.int64(bits - (n << _MANTISSA_BITS)).view(np.float64)
    ratio = (m - 1) / (m + 1)
    result = (n - _MANTISSA_BITS if is_subnormal else n) * _LOG_OF_2
    result += 2 * ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)
    if x <= 0:
        return -math.inf if x == 0 else math.nan
    return result if x < math.inf else x


@compile_inner_kernel
def _compute_power(base: float, exponent: float, log_magnitude: float) -> float:
    """Return ``base ** exponent``. Powers of one base share ``log_magnitude = log |base|``."""
    magnitude = _compute_exp(0.0 if exponent == 0 or base == 1 else exponent * log_magnitude)
    if not base < 0:
        return magnitude
    if exponent != np.rint(exponent):
        return math.nan
    return magnitude if exponent / 2 == np.rint(exponent / 2) else -magnitude


@compile_inner_kernel
def _compute_erf(x: float) -> float:
    """Return ``erf(x)`` by Taylor series around the nearest tabulated node."""
    magnitude = abs(x) if abs(x) < _ERF_SATURATION else _ERF_SATURATION
    nearest = np.rint(magnitude * _NODES_PER_UNIT)
    node, index = nearest / _NODES_PER_UNIT, np.uint32(nearest)
    delta, square = magnitude - node, node * node
    series = (
        (square * (4 * square - 12) + 3) * (1 / 30),
        node * (3 - 2 * square) * (1 / 6),
        (2 * square - 1) * (1 / 3),
        -node,
        1.0,
    )
    result = _ERF_AT_NODES[index] + _ERF_SLOPE_AT_NODES[index] * delta * _evaluate_polynomial(
        series, delta
    )
    return x if math.isnan(x) else math.copysign(result, x)


class Operation(IntEnum):
    """The opcodes. Booleans are stored as 0 and 1."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    EQUAL = auto()
    WHERE = auto()
    COPY = auto()
    ABSOLUTE = auto()
    RINT = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    ERF = auto()
    ERFC = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()


class Program(NamedTuple):
    """A traced formula. Its registers hold inputs, outputs, constants and temporaries, in order.

    Each row of `instructions` is an `Operation`, the register of its result, and three operands.
    """

    instructions: np.ndarray
    constants: np.ndarray
    input_count: int
    output_count: int
    register_count: int


def make_registers(program: Program, row_count: int) -> np.ndarray:
    """Allocate ``[register, row]`` for at least `row_count` rows, and fill in the constants."""
    # Each register starts at a cache line. One line of padding avoids cache set conflicts.
    shape = (
        program.register_count,
        math.ceil(max(row_count, _BLOCK_SIZE) / LANES) * LANES + _CACHE_LINE_SIZE,
    )
    buffer = np.zeros(math.prod(shape) + _CACHE_LINE_SIZE)
    offset = -(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE_SIZE
    registers = buffer[offset : offset + math.prod(shape)].reshape(shape)
    start = program.input_count + program.output_count
    registers[start : start + len(program.constants)] = program.constants[:, None]
    return registers


@compile_inner_kernel
def run_program(program: Program, registers: np.ndarray, row_count: int) -> None:
    """Compute the first `row_count` rows of the output registers from the input registers."""
    code = program.instructions
    for start in range(0, row_count, _BLOCK_SIZE):
        count = min((row_count - start + LANES - 1) // LANES * LANES, _BLOCK_SIZE)
        for index in range(len(code)):
            result, a = registers[code[index, 1], start:], registers[code[index, 2], start:]
            b, c = registers[code[index, 3], start:], registers[code[index, 4], start:]
            operation = code[index, 0]
            if operation == Operation.ADD:
                for i in range(count):
                    result[i] = a[i] + b[i]
            elif operation == Operation.SUBTRACT:
                for i in range(count):
                    result[i] = a[i] - b[i]
            elif operation == Operation.MULTIPLY:
                for i in range(count):
                    result[i] = a[i] * b[i]
            elif operation == Operation.DIVIDE:
                for i in range(count):
                    result[i] = a[i] / b[i]
            elif operation == Operation.POWER:
                for i in range(count):
                    result[i] = _compute_power(a[i], b[i], c[i])
            elif operation == Operation.MAXIMUM:
                for i in range(count):
                    result[i] = np.maximum(a[i], b[i])
            elif operation == Operation.MINIMUM:
                for i in range(count):
                    result[i] = np.minimum(a[i], b[i])
            elif operation == Operation.LESS:
                for i in range(count):
                    result[i] = a[i] < b[i]
            elif operation == Operation.EQUAL:
                for i in range(count):
                    result[i] = a[i] == b[i]
            elif operation == Operation.WHERE:
                for i in range(count):
                    result[i] = b[i] if a[i] else c[i]
            elif operation == Operation.COPY:
                for i in range(count):
                    result[i] = a[i]
            elif operation == Operation.ABSOLUTE:
                for i in range(count):
                    result[i] = abs(a[i])
            elif operation == Operation.RINT:
                for i in range(count):
                    result[i] = np.rint(a[i])
            elif operation == Operation.SQRT:
                for i in range(count):
                    result[i] = math.sqrt(a[i])
            elif operation == Operation.EXP:
                for i in range(count):
                    result[i] = _compute_exp(a[i])
            elif operation == Operation.LOG:
                for i in range(count):
                    result[i] = _compute_log(a[i])
            elif operation == Operation.ERF:
                for i in range(count):
                    result[i] = _compute_erf(a[i])
            elif operation == Operation.ERFC:
                for i in range(count):
                    result[i] = math.erfc(a[i])
            elif operation == Operation.SIN:
                for i in range(count):
                    result[i] = math.sin(a[i])
            elif operation == Operation.COS:
                for i in range(count):
                    result[i] = math.cos(a[i])
            elif operation == Operation.TANH:
                for i in range(count):
                    result[i] = math.tanh(a[i])
