"""Decorators that compile numerical kernels with Numba."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np

_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with Numba, cached on disk and releasing the GIL.

    Sums may be reordered, which lets them vectorize; NaN and infinity keep their meaning.
    Kernels run in parallel through `map_work`'s threads. Numba's thread pool is avoided: it is
    not safe to enter from two threads, and it can change torch's thread count.
    """
    # Numba invalidates its cache only when the kernel's file changes, although it compiles in
    # constants and kernels from other files. It names the cache file after the function, so that
    # name gets a hash of all of them.
    function.__qualname__ += f"_{_hash_sources(function.__module__)}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        # Neither the installation nor the home directory is writable, as in many containers.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def compile_inner_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It is inlined into them, and cached with them."""
    options: dict[str, Any] = dict(_OPTIONS, no_cpython_wrapper=True, forceinline=True)
    return cast(Function, numba.njit(**options)(function))


@cache
def _hash_sources(module_name: str) -> str:
    """Hash a module's constants, and the files of its package that its kernels may call into."""
    package = module_name.partition(".")[0]
    digest = hashlib.sha256()
    modules = [sys.modules[module_name]]
    for module in modules:  # Breadth-first search: the list grows during the loop.
        if module.__file__ is not None:
            digest.update(Path(module.__file__).read_bytes())
        for source in map(_get_defining_module, list(vars(module).values())):
            if source and source not in modules and source.__name__.partition(".")[0] == package:
                modules.append(source)
    for name, value in vars(modules[0]).items():
        if not name.startswith("__"):
            digest.update(_serialize_constant(value))
    return digest.hexdigest()[:12]


def _serialize_constant(value: Any) -> bytes:
    """Serialize the numbers, strings and arrays in `value`, which Numba compiles in as constants.

    Other objects are omitted: their repr may hold a memory address, which differs by process.
    """
    if isinstance(value, tuple):
        return b"(%b)" % b"".join(map(_serialize_constant, value))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.tobytes()
    return f"{value!r},".encode() if isinstance(value, int | float | complex | str) else b""


def _get_defining_module(value: Any) -> ModuleType | None:
    """Return `value` if it is a module, or its module if it is a compiled function."""
    if isinstance(value, ModuleType):
        return value
    return sys.modules[value.__module__] if numba.extending.is_jitted(value) else None
