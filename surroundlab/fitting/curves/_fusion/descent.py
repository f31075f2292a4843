"""Tracing an equation into a program, and taking the solver's steps with that program."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from surroundlab.base.jit import compile_kernel
from surroundlab.fitting.curves import solver_kernels
from surroundlab.fitting.curves._fusion.interpreter import (
    LANES,
    Operation,
    Program,
    make_registers,
    run_program,
)
from surroundlab.fitting.curves.solver_kernels import Batch, Objective, Runs
from surroundlab.models.curves import numerics
from surroundlab.models.curves.curve_model import CurveModel
from surroundlab.models.curves.readouts import COARSE_STEP

_MAX_NODES = 20_000
_Node = tuple[Any, ...]
"""``("input", index)``, ``("constant", value)``, or an operation and its operands' node indices."""


class _TracedArray(NDArrayOperatorsMixin):
    """A symbolic array: node `index` on `tape`. Unsupported operations raise `TypeError`."""

    __slots__ = ("index", "is_boolean", "tape")

    def __init__(self, tape: dict[_Node, int], node: _Node, is_boolean: bool = False) -> None:
        if len(tape) > _MAX_NODES:
            raise TypeError(f"the formula has more than {_MAX_NODES} operations")
        # Reusing an equal node eliminates common subexpressions.
        self.tape, self.index, self.is_boolean = tape, tape.setdefault(node, len(tape)), is_boolean

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # ``a += b`` binds the new array to ``a`` anyway.
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, None, inputs, options)

    def __array_function__(self, function: Any, _types: Any, inputs: Any, options: Any) -> Any:
        if options or function not in _RULES or not all(map(_is_operand, inputs)):
            return NotImplemented
        return _RULES[function](*inputs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced array has no values")

    def __bool__(self) -> NoReturn:
        raise TypeError("a branch cannot be traced")


def _is_operand(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, _TracedArray | int | float | None)


def _as_traced(tape: dict[_Node, int], value: Any) -> _TracedArray:
    return (
        value if isinstance(value, _TracedArray) else _TracedArray(tape, ("constant", float(value)))
    )


def _record_operation(
    operation: Operation, *operands: Any, is_boolean: bool = False
) -> _TracedArray:
    tape = next(value.tape for value in operands if isinstance(value, _TracedArray))
    indices = [_as_traced(tape, value).index for value in operands]
    return _TracedArray(tape, (operation, *indices), is_boolean)


def _is_boolean(value: Any) -> bool:
    return value.is_boolean if isinstance(value, _TracedArray) else np.asarray(value).dtype == bool


def _record_preserving_type(operation: Operation, *operands: Any) -> _TracedArray:
    """Record `operation`, whose result NumPy makes boolean if the last two operands are."""
    return _record_operation(operation, *operands, is_boolean=all(map(_is_boolean, operands[-2:])))


def _record_add(a: Any, b: Any) -> _TracedArray:
    return (
        _record_or(a, b)
        if _is_boolean(a) and _is_boolean(b)
        else _record_operation(Operation.ADD, a, b)
    )


def _record_or(a: Any, b: Any) -> _TracedArray:
    return _record_logical(Operation.MAXIMUM, a, b)


def _record_logical(operation: Operation, *operands: Any) -> _TracedArray:
    if not all(map(_is_boolean, operands)):
        raise TypeError("logical operations are traced for booleans only")
    return _record_operation(operation, *operands, is_boolean=True)


def _record_power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, _TracedArray) and exponent == 0.5:
        return np.sqrt(base)
    if not isinstance(exponent, _TracedArray) and exponent in (1, 2, 3, 4):
        return math.prod(
            [base] * (int(exponent) - 1), start=1.0 * base if base.is_boolean else base
        )
    return _record_operation(Operation.POWER, base, exponent, np.log(np.abs(base)))


def _record_clip(a: Any, low: Any, high: Any) -> Any:
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


_record_less = partial(_record_operation, Operation.LESS, is_boolean=True)
_record_equal = partial(_record_operation, Operation.EQUAL, is_boolean=True)
_RULES: dict[Any, Callable[..., Any]] = {
    np.add: _record_add,
    np.subtract: partial(_record_operation, Operation.SUBTRACT),
    np.multiply: partial(_record_preserving_type, Operation.MULTIPLY),
    np.divide: partial(_record_operation, Operation.DIVIDE),
    np.negative: lambda a: -1.0 * a,
    np.power: _record_power,
    np.square: lambda a: _record_power(a, 2),
    np.maximum: partial(_record_preserving_type, Operation.MAXIMUM),
    np.minimum: partial(_record_preserving_type, Operation.MINIMUM),
    np.clip: _record_clip,
    np.where: lambda condition, a, b: _record_preserving_type(Operation.WHERE, condition, a, b),
    np.less: _record_less,
    np.greater: lambda a, b: _record_less(b, a),
    np.less_equal: lambda a, b: _record_less(a, b) | _record_equal(a, b),
    np.greater_equal: lambda a, b: _record_less(b, a) | _record_equal(a, b),
    np.equal: _record_equal,
    np.not_equal: lambda a, b: ~_record_equal(a, b),
    np.bitwise_or: _record_or,
    np.bitwise_and: partial(_record_logical, Operation.MINIMUM),
    np.invert: lambda a: _record_logical(Operation.EQUAL, a, False),
    np.absolute: partial(_record_preserving_type, Operation.ABSOLUTE),
    np.sign: lambda a: np.where(a > 0, 1.0, np.where(a < 0, -1.0, a)),
    np.rint: partial(_record_operation, Operation.RINT),
    np.sqrt: partial(_record_operation, Operation.SQRT),
    np.exp: partial(_record_operation, Operation.EXP),
    np.log: partial(_record_operation, Operation.LOG),
    np.log2: lambda a: np.log(a) / np.log(2),
    np.log10: lambda a: np.log(a) / np.log(10),
    np.sin: partial(_record_operation, Operation.SIN),
    np.cos: partial(_record_operation, Operation.COS),
    np.tanh: partial(_record_operation, Operation.TANH),
    np.radians: lambda a: a * (np.pi / 180),
    np.deg2rad: lambda a: a * (np.pi / 180),
    special.erf: partial(_record_operation, Operation.ERF),
    special.erfc: partial(_record_operation, Operation.ERFC),
    special.ndtr: lambda a: special.erfc(a * -(0.5**0.5)) / 2,
    special.expit: lambda a: 1 / (1 + np.exp(-a)),
}


def trace_function(
    function: Callable[[list[Any]], Sequence[Any]], input_count: int
) -> Program | None:
    """Convert `function`, which maps a list of arrays to a list of arrays, to a `Program`.

    Returns None if it uses an operation that is not in `_RULES`. The program can differ from
    `function` in rounding, or if `function` catches the `TypeError`, so callers must verify it.

    >>> trace_function(lambda arrays: [np.exp(-arrays[0] / arrays[1])], 2).output_count
    1
    >>> trace_function(lambda arrays: [np.sort(arrays[0])], 1) is None
    True
    """
    tape: dict[_Node, int] = {}
    inputs = [_TracedArray(tape, ("input", index)) for index in range(input_count)]
    try:
        with np.errstate(all="ignore"):
            results = function(inputs)
        outputs = [_as_traced(tape, output).index for output in results]
    except Exception:  # Code that needs real arrays can fail on symbolic ones in any way.
        return None
    return _assemble_program(list(tape), input_count, outputs)


def _assemble_program(nodes: list[_Node], input_count: int, outputs: list[int]) -> Program:
    """Drop unused nodes, and assign each other one a register that its last reader releases."""
    last_reader = dict.fromkeys(outputs, len(nodes))
    for index, (kind, *operands) in reversed(list(enumerate(nodes))):
        if index in last_reader and isinstance(kind, Operation):
            for operand in operands:
                last_reader.setdefault(operand, index)
    live_nodes = sorted(last_reader)
    constants = [index for index in live_nodes if nodes[index][0] == "constant"]
    register = {index: index for index in range(input_count)}
    register |= {index: i for i, index in enumerate(constants, input_count + len(outputs))}
    first_temporary = count = input_count + len(outputs) + len(constants)
    instructions: list[list[int]] = []
    free_registers: list[int] = []
    for index in live_nodes:
        operation, *operands = nodes[index]
        if not isinstance(operation, Operation):
            continue
        if index in outputs:
            register[index] = input_count + outputs.index(index)
        elif free_registers:
            register[index] = free_registers.pop()
        else:
            register[index], count = count, count + 1
        sources = [register[operand] for operand in operands]
        instructions.append([operation, register[index], *sources, 0, 0][:5])
        released = {register[operand] for operand in operands if last_reader[operand] == index}
        free_registers += sorted(position for position in released if position >= first_temporary)
    for position, index in enumerate(outputs, input_count):
        if register[index] != position:
            instructions.append([Operation.COPY, position, register[index], 0, 0])
    values = np.array([nodes[index][1] for index in constants], float)
    return Program(np.array(instructions, np.uint32), values, input_count, len(outputs), count)


_STEPS_PER_CALL = 24
_SEARCH_BATCH_SIZE = 1024
"""In rows. A few rows of a root search need many iterations, whose overhead a batch amortizes."""


class Programs(NamedTuple):
    """The traced `Objective.compute_terms` and, for a match or a threshold, `compute_excess`."""

    terms: Program
    excess: Program | None


_program_cache: WeakKeyDictionary[CurveModel, dict[Any, Programs | None]] = WeakKeyDictionary()


def trace_objective(objective: Objective) -> Programs | None:
    """Return the cached programs of `objective`, or None if its model cannot be traced."""
    model, readout, columns = objective.model, objective.readout, objective.columns
    cache = _program_cache.setdefault(model, {})
    key = (
        readout.level,
        readout.substitute_contrast,
        objective.likelihood,
        columns,
        objective.fitted_names,
    )
    if key not in cache:
        terms, excess = trace_function(objective.compute_terms, objective.array_count), None
        if readout.is_log:
            input_count = len(columns) + len(model.parameters) + 1
            excess = trace_function(objective.compute_excess, input_count)
        cache[key] = Programs(terms, excess) if terms and (excess or not readout.is_log) else None
    return cache[key]


def run_steps(
    batch: Batch, runs: Runs, active: np.ndarray, programs: Programs, warm_start: bool, tol: float
) -> None:
    """Take several steps in each `active` run. Without `warm_start`, each scans for crossings."""
    row_count, search = runs.cell_count[active].max(), None
    if programs.excess is not None:
        row_count = max(row_count, _SEARCH_BATCH_SIZE)
        search = programs.excess, make_registers(programs.excess, row_count), warm_start
    registers = make_registers(programs.terms, row_count)
    _run_steps(batch, runs, active, programs.terms, registers, search, tol)


@compile_kernel
def _run_steps(
    batch: Batch,
    runs: Runs,
    active: np.ndarray,
    program: Program,
    registers: np.ndarray,
    search: tuple[Program, np.ndarray, bool] | None,
    tolerance: float,
) -> None:
    capacity, block = registers.shape[1] // LANES * LANES, np.empty(len(active), np.int64)
    terms = registers[program.input_count : program.input_count + program.output_count]
    for _ in range(_STEPS_PER_CALL):
        index = 0
        while index < len(active):
            # Collect as many unfinished runs as the registers can hold.
            run_count = 0
            row_count: Any = np.int64(0)
            while index < len(active) and row_count + runs.cell_count[active[index]] <= capacity:
                if runs.remaining_steps[active[index]] > 0:
                    block[run_count], run_count = active[index], run_count + 1
                    row_count += runs.cell_count[active[index]]
                index += 1
            solver_kernels.gather_inputs(batch, runs, block[:run_count], registers)
            if search is not None:
                inputs = registers[
                    program.input_count - search[0].input_count : program.input_count
                ]
                _find_crossings(inputs, row_count, *search)
                solver_kernels.store_crossings(runs, block[:run_count], inputs[-1])
            run_program(program, registers, row_count)
            solver_kernels.update_runs(batch, runs, block[:run_count], terms, tolerance)


@compile_kernel
def _find_crossings(
    inputs: np.ndarray, row_count: int, excess: Program, registers: np.ndarray, warm_start: bool
) -> None:
    """Replace the initial guesses in ``inputs[-1]`` by the log contrasts where `excess` is 0."""
    searches, pending = np.empty(row_count, numerics.SEARCH_STATE), np.empty(row_count, np.uint64)
    contrast_index = len(inputs) - 1
    for row in range(row_count):
        numerics.start_search(searches[row], inputs[contrast_index, row] if warm_start else np.nan)
        pending[row] = row
    while row_count:
        for register in range(contrast_index):
            for i in range(row_count):
                registers[register, i] = inputs[register, pending[i]]
        for i in range(row_count):
            registers[contrast_index, i] = searches[pending[i]].current
        run_program(excess, registers, row_count)
        evaluated_count, row_count = row_count, 0
        for i in range(evaluated_count):
            search = searches[pending[i]]
            numerics.update_search(search, registers[excess.input_count, i], COARSE_STEP)
            if search.stage == numerics.DONE:
                inputs[contrast_index, pending[i]] = search.current
            else:
                pending[row_count], row_count = pending[i], row_count + 1
