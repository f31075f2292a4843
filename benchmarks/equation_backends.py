"""CPU time of whole default `fit` commands, for each way of evaluating an equation in the solver.

Run ``python -m benchmarks.equation_backends``. The backends are:

tracer
    The package's `fitting.curves._fusion`.
numpy
    Batched NumPy, which is the package's fallback.
numba
    Numba compiles the equation, its finite differences and the likelihood into one loop over rows,
    which the solver's cached kernel calls. LLVM eliminates the repeated subexpressions.
numba-simd
    The same, with the source rewritten to call `interpreter`'s vectorizable exp, log, pow and erf.

The Numba backends are prototypes for responses and choices only. They compile in every process;
the time that takes is listed separately, as a disk cache could save it for built-in equations.
"""

import argparse
import ast
import inspect
import math
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from scipy import special

from benchmarks import own_equation
from benchmarks.released import ROOT, prepare_table_fit
from surroundlab.base.jit import compile_inner_kernel, compile_kernel
from surroundlab.fitting.curves import solver_kernels
from surroundlab.fitting.curves._fusion import descent, interpreter
from surroundlab.models.curves import readouts

BACKENDS = ("tracer", "numpy", "numba", "numba-simd")
COMMANDS = {
    "v1_size_tuning": partial(prepare_table_fit, "v1_size_tuning"),
    "contrast_trials": partial(prepare_table_fit, "contrast_trials"),
    "log-gaussian": partial(own_equation.prepare_command, own_equation.compute_log_gaussian, 64),
}
BLOCK_SIZE, ROW_STRIDE = 256, 264


@numba.extending.intrinsic
def call_erf(_typing_context, _x):
    """Call the C library's erf, declared pure so that LLVM can merge equal calls."""

    def generate_code(_context, builder, _signature, arguments):
        signature = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()])
        function = cgutils.get_or_insert_function(builder.module, signature, "erf")
        function.attributes.add("readnone")
        function.attributes.add("nounwind")
        return builder.call(function, arguments)

    return numba.float64(numba.float64), generate_code


@compile_inner_kernel
def compute_power(base, exponent):
    return interpreter._compute_power(base, exponent, interpreter._compute_log(abs(base)))


class PowerRewriter(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow) and not isinstance(node.right, ast.Constant):
            return ast.Call(ast.Name("compute_power", ast.Load()), [node.left, node.right])
        return node


@cache
def compile_scalar_function(function, simd):
    """Compile `function` and the functions that it calls, for scalar arguments."""
    scalar_numpy = ModuleType("scalar_numpy")
    vars(scalar_numpy).update({name: value for name, value in vars(np).items() if name[0] != "_"})
    scalar_numpy.clip = compile_inner_kernel(lambda x, low, high: min(max(x, low), high))
    scalar_numpy.where = compile_inner_kernel(lambda condition, a, b: a if condition else b)
    if simd:
        scalar_numpy.exp, scalar_numpy.log = interpreter._compute_exp, interpreter._compute_log
    namespace = dict(function.__globals__, compute_power=compute_power)
    for name in function.__code__.co_names:
        if namespace.get(name) is special.erf:
            namespace[name] = interpreter._compute_erf if simd else call_erf
        elif namespace.get(name) is np:
            namespace[name] = scalar_numpy
        elif isinstance(namespace.get(name), FunctionType):
            namespace[name] = compile_scalar_function(namespace[name], simd)
    if not simd:
        return compile_inner_kernel(FunctionType(function.__code__, namespace))
    tree = PowerRewriter().visit(ast.parse(inspect.getsource(function)))
    tree.body[0].decorator_list = []
    exec(ast.unparse(tree), namespace)
    return compile_inner_kernel(namespace[function.__name__])


def compile_objective(objective, simd):
    """Generate and compile `objective.compute_terms` as a C function of a pointer to registers."""
    model, array_count = objective.model, objective.array_count
    equation = model.function.args[0] if isinstance(model.function, partial) else model.function
    count = len(model.parameters)
    inputs = {
        name: f"x{i}" for i, name in enumerate([*objective.columns, *model.parameters], count + 3)
    }
    observed, weight, largest = (f"x{count + i}" for i in range(3))

    def format_response(inputs):
        names = inspect.signature(equation).parameters
        return f"equation({', '.join(inputs.get(model.columns.get(n, n), 'None') for n in names)})"

    def format_mean(inputs):
        if objective.readout.is_response:
            return format_response(inputs)
        assert objective.readout is readouts.CHOICE
        reference = {"center_contrast": inputs["reference_contrast"], "surround_contrast": "0.0"}
        difference = f"{format_response(inputs)} - {format_response(inputs | reference)}"
        return f"0.5 + (1 - {inputs['lapse']}) / 2 * erf(({difference}) * 0.5**0.5)"

    terms = [f"{weight} * deviance", f"scale * ({observed} - mean)"] + [
        f"({format_mean(inputs | {name: f'x{i}'})} - mean) * (scale * 1e6)"
        if name in objective.fitted_names
        else "0.0"
        for i, name in enumerate(model.parameters)
    ]
    loop_body = [
        *(f"x{i} = registers[{i}, row]" for i in range(array_count - 1)),
        f"mean = {format_mean(inputs)}",
        f"deviance, variance = likelihood({observed}, mean, {largest})",
        f"scale = math.sqrt({weight} / variance)",
        *(f"registers[{i}, row] = {term}" for i, term in enumerate(terms, array_count)),
    ]
    source = f"""def compute_terms(pointer, row_count):
    registers = numba.carray(pointer, ({array_count + len(terms)}, {ROW_STRIDE}))
    for row in range(row_count): {"; ".join(loop_body)}"""
    namespace = {
        "equation": compile_scalar_function(equation, simd),
        "likelihood": compile_scalar_function(objective.likelihood.compute_misfit, simd),
        "erf": interpreter._compute_erf if simd else call_erf,
        "math": math,
        "numba": numba,
    }
    exec(source, namespace)
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    return numba.cfunc("void(CPointer(float64), int64)", **options)(namespace["compute_terms"])


@compile_kernel
def run_compiled_steps(batch, runs, active, compute_terms, registers, array_count, tolerance):
    """Take steps as `descent._run_steps` does, calling `compute_terms` instead of a program."""
    block = np.empty(len(active), np.int64)
    for _ in range(24):
        index = 0
        while index < len(active):
            run_count, row_count = 0, np.int64(0)
            while index < len(active) and row_count + runs.cell_count[active[index]] <= BLOCK_SIZE:
                if runs.remaining_steps[active[index]] > 0:
                    block[run_count], run_count = active[index], run_count + 1
                    row_count += runs.cell_count[active[index]]
                index += 1
            solver_kernels.gather_inputs(batch, runs, block[:run_count], registers)
            compute_terms(registers.ctypes, row_count)
            terms = registers[array_count:]
            solver_kernels.update_runs(batch, runs, block[:run_count], terms, tolerance)


def install_backend(backend):
    """Replace the solver's two calls into `_fusion`. Each compilation's time goes to stderr."""
    functions, lock = {}, threading.Lock()

    def run_steps(batch, runs, active, objective, _warm_start, tolerance):
        assert runs.cell_count.max() <= BLOCK_SIZE
        key = objective.model, objective.fitted_names
        with lock:
            if key not in functions:
                start = time.thread_time()
                functions[key] = compile_objective(objective, backend == "numba-simd")
                print(f"\ncompiled {time.thread_time() - start}", file=sys.stderr)
        count = objective.array_count
        registers = np.zeros((count + len(objective.model.parameters) + 2, ROW_STRIDE))
        run_compiled_steps(batch, runs, active, functions[key].ctypes, registers, count, tolerance)

    if backend == "numpy":
        descent.trace_objective = lambda _objective: None
    elif backend != "tracer":
        descent.trace_objective, descent.run_steps = lambda objective: objective, run_steps


def time_command(command_name, backend, cold):
    """Return the CPU seconds of a command, and the part spent on compiling its equations."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        if cold:
            environment["NUMBA_CACHE_DIR"] = str(Path(directory, "cache"))
        code = f"import {__spec__.name} as backends; backends.install_backend({backend!r}); "
        code += "from surroundlab.cli.app import main; main()"
        command = [sys.executable, "-c", code, *map(str, COMMANDS[command_name]()), "--out", "fit"]
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        result = subprocess.run(
            command, env=environment, check=True, capture_output=True, text=True
        )
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    lines = [line for line in result.stderr.splitlines() if line.startswith("compiled ")]
    return seconds, sum(float(line.split()[1]) for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs; the median counts")
    parser.add_argument("--cold", action="store_true", help="start with an empty Numba cache")
    options = parser.parse_args()
    print("| Command | Backend | CPU s | Compiling equations | Ratio |\n|" + "---|" * 5)
    for name in options.commands:
        rounds = [
            [time_command(name, backend, options.cold) for backend in options.backends]
            for _ in range(options.rounds)
        ]
        medians = np.median(rounds, 0)
        for backend, (seconds, compile_seconds) in zip(options.backends, medians, strict=True):
            figures = f"{seconds:.1f} | {compile_seconds:.1f} | {seconds / medians[0, 0]:.2f}"
            print(f"| {name} | {backend} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
