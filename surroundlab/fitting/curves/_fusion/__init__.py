"""A fast path that evaluates an equation inside the solver's kernel. Only `solver` imports it.

`descent` traces elementwise NumPy code into a list of instructions and takes solver steps with it,
and `interpreter` executes those instructions on blocks of rows. No equation is compiled. One that
cannot be traced is evaluated by NumPy instead, with the same results up to rounding.

``python -m benchmarks.equation_backends`` compares this with NumPy and with Numba compiling the
equation, whose scalar calls of ``pow`` make the fits of contrast equations about twice as slow.
"""
