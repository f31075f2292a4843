"""Operations on the values of an expression.

A value is a float or a text, as a scalar or a Series. True is 1.0, and NaN is missing.
"""

import ast
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from surroundlab.data.tables.cells import MAX_BYTES, MISSING, is_number

_LIST_CELL = re.compile(r"\[.+\]")
_RELATIVE_TOLERANCE = 1e-14


def is_text(value: Any) -> bool:
    """Return whether `value` is a text literal or a non-numeric column."""
    is_column = isinstance(value, pd.Series)
    return isinstance(value, str) or (is_column and not pd.api.types.is_numeric_dtype(value))


def is_text_label(value: Any) -> bool:
    """Return whether `value` is a text literal, or a text column that holds no number."""
    if isinstance(value, str) or not is_text(value):
        return isinstance(value, str)
    return not any(map(is_number, value.dropna().unique()))


def to_text(column: pd.Series) -> pd.Series:
    """Return `column` as text, with 1.0 as "1". Missing values stay NaN."""

    def format_cell(cell: object) -> str:
        return f"{cell:.15g}" if isinstance(cell, float) else str(cell).strip()

    return column.map(format_cell, na_action="ignore").astype(object)


def to_index(value: Any) -> Any:
    """Return a whole float as an int, as pandas requires for counts and positions."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_list(cell: Any) -> Any:
    """Return the items of a cell such as ``['left', 'up']`` as text; any other cell unchanged."""
    if not (isinstance(cell, str) and _LIST_CELL.fullmatch(cell)):
        return cell
    try:
        return list(map(str, ast.literal_eval(cell)))
    except ValueError, SyntaxError, TypeError:
        return cell


def clean_cell(cell: str) -> str | float:
    """Unwrap a list of one item, and return NaN for a missing cell. "none" is a condition."""
    if isinstance(items := parse_list(cell), list) and len(items) == 1:
        cell = items[0]
    return np.nan if cell.lower() in MISSING and cell != "none" else cell


def find_close_rows(first: pd.Series, second: pd.Series) -> pd.Series:
    """Test for equality up to rounding, so that 0.1 + 0.2 == 0.3. Integers must be equal."""
    is_close = np.isclose(first, second, _RELATIVE_TOLERANCE, 0)
    return (first == second) | (is_close & ((first % 1 != 0) | (second % 1 != 0)))


def combine_flags(function: Callable[[Any, Any], Any], flags: list[pd.Series]) -> pd.Series:
    """Apply three-valued logic: the result is missing only if a missing flag could change it."""
    return reduce(function, (flag.astype("boolean") for flag in flags)).astype(float)


def select_rows(flag: pd.Series, if_true: pd.Series, if_false: pd.Series) -> pd.Series:
    """Return `if_true` where `flag` is 1, `if_false` where it is 0, and otherwise NaN."""
    if is_text(if_true) or is_text(if_false):
        if_true, if_false = to_text(if_true), to_text(if_false)
    return if_true.where(flag == 1, if_false).mask(flag.isna())


def check_finite(value: Any) -> Any:
    """Reject a scalar that overflows. Rows are checked later, since `where` may exclude them."""
    if np.ndim(value) == 0 and not np.isfinite(value):
        raise OverflowError("a constant is too large, or undefined")
    return value


def check_text_size(character_count: int) -> None:
    """Raise if a text column of `character_count` characters would exceed `MAX_BYTES`."""
    if character_count > MAX_BYTES:
        raise ValueError(f"it gives {character_count:,} characters; the limit is {MAX_BYTES:,}")


def get_column_name(column: pd.Series) -> str:
    """Return the name of `column` for a message."""
    return str(column.name or "the value")


def list_levels(column: pd.Series) -> str:
    """List the first distinct values of `column` for a message."""
    return ", ".join(map(repr, column.dropna().unique()[:12].tolist()))
