"""Derived columns and row filters: an interpreter for a subset of Python, on typed columns.

Only the operations listed here exist, so an expression cannot reach a file or exhaust memory.
"""

import ast
import operator
import re
from collections.abc import Callable
from itertools import pairwise
from keyword import iskeyword
from typing import Any

import numpy as np
import pandas as pd

from surroundlab.base.errors import InputError, get_first_line
from surroundlab.data.tables.cells import (
    is_number,
    is_numeric_column,
    make_cell_error,
    normalize_cell,
    parse_numbers,
)
from surroundlab.data.tables.columns import find_columns
from surroundlab.data.tables.expression_values import (
    check_finite,
    check_text_size,
    clean_cell,
    combine_flags,
    find_close_rows,
    get_column_name,
    is_text,
    is_text_label,
    list_levels,
    parse_list,
    select_rows,
    to_index,
    to_text,
)

_QUOTED_NAME = re.compile(r"`([^`]+)`")
_ASSIGNMENT = re.compile(r"\s*(`[^`]+`|[^=<>!]+?)\s*=(?!=)(.+)", re.DOTALL)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]+`|[&|]""")
_ZERO_PADDED_ID = re.compile(r"0\d+")
_ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
_ORDERINGS = {ast.Lt: np.less, ast.LtE: np.less, ast.Gt: np.greater, ast.GtE: np.greater}
_FUNCTIONS = (
    *("abs", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "floor", "ceil"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
_NUMERIC_METHODS = (
    *("abs", "round", "clip", "between", "diff", "cumsum"),
    *("min", "max", "mean", "median", "std", "sum"),
)
_METHODS = (
    *("isna", "notna", "isnull", "notnull", "fillna", "ffill", "bfill", "shift"),
    *("where", "mask", "isin", "map", "replace", "astype", *_NUMERIC_METHODS),
)
_TEXT_METHODS = (
    *("lower", "upper", "strip", "len", "contains", "startswith", "endswith"),
    *("replace", "slice", "split"),
)
_KEYWORDS = ("decimals", "lower", "upper", "inclusive", "case", "na", "start", "stop", "other")


def split_assignment(text: str) -> tuple[str, str]:
    """Return the name and the expression of ``NAME = EXPRESSION``."""
    match = _ASSIGNMENT.fullmatch(text)
    if match is None:
        raise InputError(f"`derive` takes 'NAME = EXPRESSION', not {text!r}")
    return match[1].strip("`"), match[2].strip()


def escape_header(header: object) -> str:
    """Return `header` as an expression refers to it: in backticks, unless it is an identifier."""
    text = str(header)
    return text if text.isascii() and text.isidentifier() and not iskeyword(text) else f"`{text}`"


def extract_names(text: str) -> list[str]:
    """Return every token of the expression `text` that might name a column."""
    return [*_QUOTED_NAME.findall(text), *re.findall(r"[^\W\d]\w*", text)]


class Expression:
    """An expression on a table's `cells`. `argument` names its origin for errors.

    After evaluation, `headers` lists the columns that it read, and `reads_percent_cells` says
    whether it converted a cell such as ``20%`` to a fraction.
    """

    def __init__(self, source: str, argument: str, text: str, cells: pd.DataFrame) -> None:
        self._source, self._cells = source, cells
        self._context = f"{source}: `{argument}` {text[:200]!r}"
        self._quoted_names: dict[str, str] = {}
        self._propagates_missing = True
        self.headers: list[str] = []
        self.reads_percent_cells = False

        def translate_token(match: re.Match[str]) -> str:
            if match[0].startswith("`"):
                # Longer than any name in `text`, so it cannot collide with one.
                placeholder = "_" * (text.count("_") + 1) + str(match.start())
                self._quoted_names[placeholder] = match[0][1:-1]
                return f" {placeholder} "
            return {"&": " and ", "|": " or "}.get(match[0], match[0])  # Precedence as in pandas.

        try:
            self._tree = ast.parse(_TOKEN.sub(translate_token, text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(
                f"{self._context} is not a valid expression. Compare with ==, put text in quotes, "
                "and put a name with dots or spaces in backticks"
            ) from error
        self._literals = {n.value for n in ast.walk(self._tree) if isinstance(n, ast.Constant)}

    def derive_column(self) -> pd.Series:
        """Return each row's value, with NaN where a cell that it depends on is missing.

        Otherwise a trial with no answer would count as one with the other answer.
        """
        self._propagates_missing = True
        result = self._evaluate_tree(self._to_series)
        if isinstance(self._tree, ast.Name) and is_text(result):
            return self._get_cells(self._tree.id)  # A copy keeps labels such as "NA".
        return result

    def evaluate_rows(self) -> pd.Series:
        """Return whether each row satisfies the expression. A missing cell equals nothing."""
        self._propagates_missing = False
        return self._evaluate_tree(self._to_boolean) == 1

    def _evaluate_tree(self, convert: Callable[[Any], pd.Series]) -> pd.Series:
        try:
            with np.errstate(all="ignore"):
                return convert(self._evaluate(self._tree))
        except InputError:
            raise
        except Exception as error:  # A pandas method raises any type for an invalid argument.
            raise InputError(
                f"{self._context} cannot be computed: {get_first_line(error)}"
            ) from error

    def _evaluate(self, node: ast.expr | None) -> Any:
        match node:
            case None | ast.Constant(None):
                return None
            case ast.Constant(str(text)):
                return text
            case ast.Constant(int(number) | float(number)):
                return check_finite(np.float64(number))
            case ast.Name(name):
                return self._infer_type(self._get_cells(name))
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return tuple(map(self._evaluate, items))
            case ast.Dict(keys, values):
                return dict(
                    zip(map(self._evaluate, keys), map(self._evaluate, values), strict=True)
                )
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return 1 - self._to_boolean(self._evaluate(operand))
            case ast.UnaryOp(sign, operand):
                factor = -1 if isinstance(sign, ast.USub) else 1
                return 0 + factor * self._to_number(self._evaluate(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._apply_operator(op, self._evaluate(left), self._evaluate(right))
            case ast.BoolOp(op, operands):
                flags = [self._to_boolean(self._evaluate(operand)) for operand in operands]
                return combine_flags(operator.and_ if type(op) is ast.And else operator.or_, flags)
            case ast.Compare(left, ops, comparators):
                pairs = pairwise(map(self._evaluate, [left, *comparators]))
                flags = [self._compare(op, *pair) for op, pair in zip(ops, pairs, strict=True)]
                return combine_flags(operator.and_, flags)
            case ast.IfExp(test, body, orelse):
                flag = self._to_boolean(self._evaluate(test))
                branches = (self._to_series(self._evaluate(item)) for item in (body, orelse))
                return select_rows(flag, *branches)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                function = getattr(np, name)
                if len(arguments) != function.nin:  # A further argument would be NumPy's `out`.
                    raise TypeError(f"{name} takes {function.nin} argument(s)")
                values = [self._to_number(self._evaluate(item)) for item in arguments]
                return check_finite(function(*values))
            case ast.Call(ast.Attribute(ast.Attribute(receiver, "str"), name)) if (
                name in _TEXT_METHODS
            ):
                return self._call_text_method(self._evaluate_text(receiver), name, node)
            case ast.Call(ast.Attribute(receiver, name)) if name in _METHODS:
                return self._call_method(self._to_series(self._evaluate(receiver)), name, node)
            case ast.Subscript(ast.Attribute(receiver, "str"), ast.Slice(start, stop, step)):
                bounds = (to_index(self._evaluate(item)) for item in (start, stop, step))
                return self._evaluate_text(receiver).str.slice(*bounds)
            case ast.Subscript(ast.Attribute(receiver, "str"), index):
                sequences = self._evaluate_text(receiver).map(parse_list)
                return sequences.str.get(to_index(self._evaluate(index))).astype(object)
        operation = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        for placeholder, name in reversed(self._quoted_names.items()):
            operation = operation.replace(placeholder, name)
        raise InputError(
            f"{self._context}: {operation} is not a supported operation. Put a name with dots or "
            f"spaces in backticks. The functions are {', '.join(_FUNCTIONS)}; the methods are "
            f"{', '.join(_METHODS)}; and those of .str are {', '.join(_TEXT_METHODS)}"
        )

    def _get_cells(self, name: str) -> pd.Series:
        name = self._quoted_names.get(name, name)
        matches = find_columns(name, list(self._cells))
        if len(matches) != 1:
            raise InputError(
                f"{self._context} names {name}, which is not one column; the table has "
                f"{', '.join(filter(None, map(str, self._cells)))}. Put text in quotes, and a "
                "name with dots or spaces in backticks"
            )
        self.headers = list(dict.fromkeys([*self.headers, *matches]))
        return self._cells[matches[0]]

    def _infer_type(self, cells: pd.Series) -> pd.Series:
        """Return `cells` as floats if all are numbers and none is an ID such as ``007``."""
        if pd.api.types.is_numeric_dtype(cells):
            return cells.astype(float)
        texts = to_text(cells).fillna("")
        # A cell that the expression quotes, such as 'None', is compared as written.
        values = {
            cell: cell if cell in self._literals else clean_cell(cell) for cell in texts.unique()
        }
        column = texts.map(values).astype(object)
        labels = column.dropna().drop_duplicates()
        is_label = any(
            _ZERO_PADDED_ID.fullmatch(label) or (label in self._literals and not is_number(label))
            for label in labels
        )
        return self._to_number(column) if is_numeric_column(labels) and not is_label else column

    def _evaluate_text(self, node: ast.expr) -> pd.Series:
        """Return the receiver of ``.str``: for a column, its cells as they are written."""
        if not isinstance(node, ast.Name):
            return to_text(self._to_series(self._evaluate(node)))
        texts = to_text(self._get_cells(node.id))
        return texts.where(texts.map(clean_cell, na_action="ignore").notna())

    def _to_series(self, value: Any) -> pd.Series:
        if isinstance(value, tuple | dict):
            raise TypeError("a list or a mapping is not a value for a row")
        if isinstance(value, str):
            check_text_size(len(value) * len(self._cells))
            return pd.Series(value, self._cells.index, object)
        return pd.Series(np.nan if value is None else value, self._cells.index)

    def _to_number(self, value: Any) -> Any:
        if isinstance(value, str | tuple | dict):
            raise TypeError(f"{value!r} is not a number")
        if not is_text(value):
            return value
        texts = value.fillna("")
        numbers = parse_numbers(self._source, {"": texts})[""]
        is_percent = texts.isin([cell for cell in texts.unique() if cell.endswith("%")])
        if not is_percent.any():
            return numbers
        if (is_unsigned := ~is_percent & (numbers.abs() > 0)).any():
            raise make_cell_error(self._source, texts, is_unsigned, "has no % sign, and others do")
        self.reads_percent_cells = True
        return numbers / 100

    def _to_boolean(self, value: Any) -> pd.Series:
        flags = self._to_number(self._to_series(value))
        if len(invalid := flags[flags.notna() & ~flags.isin([0, 1])]):
            raise ValueError(f"a condition must be true or false; got {invalid.iloc[0]:g}")
        return flags if self._propagates_missing else flags.fillna(0)

    def _apply_operator(self, op: ast.operator, left: Any, right: Any) -> Any:
        has_number = isinstance(left, float) or isinstance(right, float)
        if (
            isinstance(op, ast.Add)
            and not has_number
            and (is_text_label(left) or is_text_label(right))
        ):
            texts = [to_text(self._to_series(value)) for value in (left, right)]
            check_text_size(sum(text.fillna("").str.len().sum() for text in texts))
            return texts[0] + texts[1]
        return check_finite(_ARITHMETIC[type(op)](self._to_number(left), self._to_number(right)))

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> pd.Series:
        operands = [self._to_series(left)]
        if type(op) in _ORDERINGS:
            operands.append(self._to_series(right))
            if is_text(left) and is_text(right) and (is_text_label(left) or is_text_label(right)):
                first, second = (operand.fillna("") for operand in operands)
                is_equal = first == second
            else:
                first, second = operands = list(map(self._to_number, operands))
                is_equal = find_close_rows(first, second)
            is_true = np.where(
                is_equal, isinstance(op, ast.LtE | ast.GtE), _ORDERINGS[type(op)](first, second)
            )
            is_true = operands[0].notna() & operands[1].notna() & is_true
        elif isinstance(right, tuple) or isinstance(op, ast.Eq | ast.NotEq):
            is_true = pd.Series(False, self._cells.index)
            for item in right if isinstance(right, tuple) else [right]:
                is_true |= self._find_equal_rows(left, item)
            operands += [right] if isinstance(right, pd.Series) else []
            is_true ^= isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        else:
            raise TypeError("`in` takes a list; use .str.contains() for text, .isna() for no value")
        is_missing = np.any([operand.isna() for operand in operands], 0)
        return is_true.astype(float).mask(is_missing & self._propagates_missing)

    def _find_equal_rows(self, left: Any, right: Any) -> pd.Series:
        """Compare row by row. A text such as "1" equals that number, whatever other rows hold."""
        operands = first, second = self._to_series(left), self._to_series(right)
        for texts in filter(is_text, operands):
            lists = [
                cell
                for cell in texts.dropna().unique()
                if isinstance(parse_list(cell), list) and cell not in self._literals
            ]
            if lists:
                cause = "has several items; select one with .str[0] or .str[-1]"
                raise make_cell_error(self._source, texts, texts.isin(lists), cause)
        if is_text(first) and is_text(second):
            # "1.0" equals "1", but the IDs "007" and "7" differ.
            numbers = [self._parse_numeric_cells(item, keep_ids=True) for item in operands]
            is_equal = (first == second) | find_close_rows(*numbers)
        else:
            is_equal = find_close_rows(*map(self._parse_numeric_cells, operands))
        are_columns = isinstance(left, pd.Series) and isinstance(right, pd.Series)
        if not is_equal.any() and (are_columns or is_text(left) or is_text(right)):
            column, other = (left, right) if isinstance(left, pd.Series) else (right, left)
            column = self._to_series(column)
            if are_columns:
                cause = f"never equals {get_column_name(other)}, which has {list_levels(other)}"
            else:
                cause = f"is never {other if isinstance(other, str) else float(other)!r}"
            raise InputError(
                f"{self._context}: {get_column_name(column)} {cause}; it has {list_levels(column)}"
            )
        return is_equal

    def _parse_numeric_cells(self, column: pd.Series, keep_ids: bool = False) -> pd.Series:
        """Return `column` as floats, with NaN for each cell that is not a number."""
        if not is_text(column):
            return column
        cells = column.dropna().drop_duplicates()
        texts = cells.map(lambda cell: normalize_cell(cell).replace(",", "."))
        is_numeric = np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float))
        if keep_ids:
            is_numeric &= ~cells.str.fullmatch(_ZERO_PADDED_ID.pattern).astype(bool)
        return self._to_number(column.where(column.isin(cells[is_numeric])))

    def _evaluate_arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        keywords = {}
        for keyword in call.keywords:
            if keyword.arg not in _KEYWORDS:
                raise TypeError(f"the keyword argument {keyword.arg} is not supported")
            keywords[keyword.arg] = to_index(self._evaluate(keyword.value))
        return [to_index(self._evaluate(item)) for item in call.args], keywords

    def _call_method(self, column: pd.Series, name: str, call: ast.Call) -> Any:
        if name == "astype":
            (type_name,) = (ast.unparse(item).strip("'") for item in call.args)
            if type_name in ("str", "string"):
                return to_text(column)
            numbers = self._to_number(column)
            conversions = {
                "float": numbers,
                "int": np.trunc(numbers),
                "bool": np.sign(numbers) ** 2,
            }
            if type_name.rstrip("2346") not in conversions:
                raise TypeError(f"astype takes str, float, int or bool; got {type_name}")
            return conversions[type_name.rstrip("2346")]
        arguments, keywords = self._evaluate_arguments(call)
        match name, [*arguments, *keywords.values()]:
            case "isin", [levels]:
                return self._compare(ast.In(), column, levels)
            case "fillna", [other]:
                return select_rows(column.notna(), column, self._to_series(other))
            case "where" | "mask", [condition, *others] if len(others) < 2:
                flag = self._to_boolean(condition)
                other = self._to_series(others[0] if others else None)
                return select_rows(flag if name == "where" else 1 - flag, column, other)
            case "map" | "replace", [dict(mapping)]:
                return self._recode_levels(column, mapping, column if name == "replace" else None)
            case "replace", [old, new]:
                mapping = dict.fromkeys(old if isinstance(old, tuple) else [old], new)
                return self._recode_levels(column, mapping, column)
            case "isin" | "fillna" | "where" | "mask" | "map" | "replace", _:
                raise TypeError(f"these arguments of {name} are not supported")
        if name in _NUMERIC_METHODS:
            column = self._to_number(column)
        result = getattr(column, name)(*arguments, **keywords)
        if name == "between" and self._propagates_missing:
            return result.astype(float).mask(column.isna())
        return result if is_text(result) else result.astype(float)

    def _recode_levels(
        self, column: pd.Series, mapping: dict[Any, Any], default: pd.Series | None
    ) -> pd.Series:
        result = self._to_series(default)
        for old, new in mapping.items():
            result = select_rows(self._find_equal_rows(column, old), self._to_series(new), result)
        return result

    def _call_text_method(self, texts: pd.Series, name: str, call: ast.Call) -> pd.Series:
        arguments, keywords = self._evaluate_arguments(call)
        filled = texts.fillna("")
        if name == "replace":
            old, new = arguments
            added_size = filled.str.count(re.escape(old)).sum() * len(new)
            check_text_size(filled.str.len().sum() + added_size)
        result = getattr(filled.str, name)(*arguments, **keywords)
        if name == "split":
            result = result.map(repr)  # A list cell, which `.str[0]` indexes.
        if pd.api.types.is_numeric_dtype(result):
            default = keywords.get("na", np.nan if self._propagates_missing else 0)
            return result.astype(float).mask(texts.isna(), default)
        return result.astype(object).mask(texts.isna())
