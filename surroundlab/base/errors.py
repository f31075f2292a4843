"""Exceptions for errors that a user can correct, and argument checks that raise them."""

import importlib.util
import math
from collections.abc import Collection
from numbers import Integral, Real

_EXTRA_MODULES = {
    "cnn": ("torch", "timm", "torchvision", "safetensors", "cma"),
    "textures": ("plenoptic",),
    "cluster": ("distributed",),
    "matlab": ("matio",),
    "nwb": ("pynwb",),
    "parquet": ("pyarrow",),
}


class SurroundlabError(Exception):
    """A failure with a one-line explanation, which the command line prints without a traceback."""


class InputError(SurroundlabError, ValueError):
    """A file or an argument cannot be used. The message names it and the cause."""


class MissingExtraError(SurroundlabError, ImportError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless `modules` are installed; by default, all of `extra`."""
    for module in modules or _EXTRA_MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f'this needs {module}: run pip install ".[{extra}]" in the surroundlab directory'
            )


def get_first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Raise `InputError` unless `value` is a finite number from `low` to `high`."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
        allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be {allowed}, not {value!r}")


def check_count(name: str, value: int, low: int, high: float = math.inf) -> None:
    """Raise `InputError` unless `value` is an integer from `low` to `high`."""
    if not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, not {value!r}")
    check_range(name, value, low, high)


def check_window(window: int, min_width: int) -> None:
    """Raise `InputError` unless `window` is an odd integer >= `min_width`."""
    check_count("window", window, min_width)
    if window % 2 == 0:
        raise InputError(f"window must be odd, so that it has a center, not {window}")
