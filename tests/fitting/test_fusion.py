"""A traced formula must match NumPy and SciPy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from surroundlab.base.jit import compile_kernel
from surroundlab.fitting.curves._fusion.descent import trace_function
from surroundlab.fitting.curves._fusion.interpreter import make_registers, run_program

EDGE_VALUES = [
    0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    3.0,
    -3.0,
    0.5,
    -0.5,
    1e-310,
    1e-200,
    709.7,
    709.9,
    -800.0,
]
FORMULAS = {
    "arithmetic": lambda a, b: -a + 2 * b / (a - 3) + np.square(b),
    "power": lambda a, b: a**b,
    "constant bases": lambda a, b: 0.0**a + 10**b,
    "constant exponents": lambda a, b: a**3 * b**-0.5 * a**0.5 * b**1,
    "exp": lambda a, b: np.exp(a),
    "logs": lambda a, b: np.log(a) * np.log2(b) * np.log10(b),
    "erf": lambda a, b: special.erf(a),
    "tails": lambda a, b: special.ndtr(a) * special.erfc(b / 4),
    "sigmoids": lambda a, b: special.expit(a) * np.tanh(b),
    "angles": lambda a, b: np.cos(np.radians(a)) * np.sin(np.deg2rad(b)),
    "clipping": lambda a, b: (
        np.maximum(a, b) + np.minimum(a, 0) + np.clip(b, -1, a) + np.clip(a, 0, None)
    ),
    "signs": lambda a, b: np.sign(a) * np.sqrt(abs(b)) + np.rint(b),
    "conditions": lambda a, b: np.where((a >= b) & ~(a == 0) | (b != b), a, b) + np.where(a, 1, 2),
    "boolean addition": lambda a, b: ((a > 0) + (b <= 0) * (a < 2)) * 3.0,
    "an input": lambda a, b: b,
    "a constant": lambda a, b: 4,
}


@compile_kernel
def call_program(program, registers, row_count):
    run_program(program, registers, row_count)


def evaluate_traced(function, *arrays):
    program, row_count = (
        trace_function(lambda traced: function(*traced), len(arrays)),
        len(arrays[0]),
    )
    registers = make_registers(program, row_count)
    registers[: len(arrays), :row_count] = arrays
    call_program(program, registers, row_count)
    return registers[program.input_count : program.input_count + program.output_count, :row_count]


@pytest.mark.parametrize("name", FORMULAS)
def test_run_program_matches_numpy_on_edge_values(name):
    formula, rng = FORMULAS[name], np.random.default_rng(0)
    edges = np.reshape(np.meshgrid(*[[*EDGE_VALUES, np.nan]] * 2), (2, -1))
    a, b = np.hstack([edges, rng.normal(0, 1, (2, 5000)) * np.exp(rng.uniform(-8, 3, (2, 5000)))])
    with np.errstate(all="ignore"):
        expected = formula(a, b)
    (actual,) = evaluate_traced(lambda a, b: [formula(a, b)], a, b)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("function", [np.exp, np.log, special.erf])
def test_elementary_functions_match_numpy_to_rounding_error(function):
    magnitudes = np.concatenate(
        [np.geomspace(1e-300, 7, 20_000), np.linspace(0, 7, 20_000), [np.inf]]
    )
    x = np.concatenate([magnitudes, -magnitudes])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            evaluate_traced(lambda x: [function(x)], x)[0], function(x), 2e-15
        )


@given(
    st.lists(st.tuples(st.sampled_from("+-*"), st.integers(0, 99), st.integers(0, 99)), max_size=25)
)
def test_trace_function_does_not_overwrite_live_registers(chain):
    def apply_chain(a, b):
        nodes = [a, b]
        for sign, left, right in chain:
            operation = {"+": np.add, "-": np.subtract, "*": np.multiply}[sign]
            result = operation(nodes[left % len(nodes)], nodes[right % len(nodes)])
            nodes.append(np.clip(result, -3, 3))
        return [nodes[-1], nodes[len(nodes) // 2], nodes[-1], nodes[0]]

    a, b = np.random.default_rng(0).normal(size=(2, 300))
    np.testing.assert_array_equal(evaluate_traced(apply_chain, a, b), apply_chain(a, b))


def test_run_program_is_independent_of_row_index():
    def evaluate_formula(x):
        return [special.erf(x) ** np.exp(x) + np.log(x)]

    x = np.random.default_rng(0).uniform(0, 3, 301)
    expected = [evaluate_traced(evaluate_formula, x[[row]])[0, 0] for row in range(len(x))]
    np.testing.assert_array_equal(evaluate_traced(evaluate_formula, x)[0], expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        lambda x: x - np.mean(x),
        lambda x: x if x > 0 else 0,
        lambda x: math.exp(x),
        lambda x: x * np.arange(3),
        lambda x: x * 1j,
        lambda x: np.asarray(x),
        lambda x: np.add(x, 1, where=x > 0),
        lambda x: special.gamma(x),
    ],
)
def test_trace_function_rejects_unsupported_operations(function):
    assert trace_function(lambda arrays: [function(*arrays)], 1) is None
