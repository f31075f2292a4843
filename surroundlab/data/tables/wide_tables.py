"""Melting a wide table, whose columns are a variable's levels, to one row for each value."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from surroundlab.base.errors import InputError
from surroundlab.data.tables.cells import (
    MAX_ROWS,
    MISSING,
    Sheet,
    compute_numeric_fraction,
    is_number,
    is_numeric_column,
    normalize_cell,
)
from surroundlab.data.tables.column_recognition import NONSTANDARD_UNITS
from surroundlab.data.tables.columns import (
    NUMERIC,
    NUMERIC_DESIGN,
    STIMULI,
    get_standard_name,
    split_header,
)
from surroundlab.data.tables.summaries import drop_summary_columns, get_labeled_statistics

# A point starts a number, as in ".25 deg", unless it follows a word, as in R's "size.2".
_NUMBER = r"[-\N{MINUS SIGN}]?(?:\d+(?:[.,]\d+)?|(?<![^\W_])\.\d+)"
_AFTER_LETTER = r"(?<=[^\W\d_])"
_OPTIONAL_WORDS = {"deg", "degree", "degrees", "px", "pixel", "pixels", "percent", "blank"}
_LIST_LEVELS_HINT = 'list the levels, as in `wide="diameter=0.1,0.2,…"`'

# Patterns for the headers of identifier columns, such as "cell" or "subject_id".
_ID_SUFFIX = r"[ _.]?(id|name|no|nr|num|number|#)?\.?"
_NEURON_ID = re.compile(f"(unit|cell|neuron){_ID_SUFFIX}", re.IGNORECASE)
_SUBJECT_ID = re.compile(f"(subject|subj|observer|participant){_ID_SUFFIX}", re.IGNORECASE)
_GENERIC_ID = re.compile(f"(id|name){_ID_SUFFIX}", re.IGNORECASE)
_TRIAL_ID = re.compile(f"(trial){_ID_SUFFIX}", re.IGNORECASE)
_ANIMAL_ID = re.compile(f"(animal|monkey|cat|mouse|rat|ferret){_ID_SUFFIX}", re.IGNORECASE)
_SITE_ID = re.compile(f"(penetration|electrode){_ID_SUFFIX}", re.IGNORECASE)
_SESSION_ID = re.compile(f"(date|day|session){_ID_SUFFIX}", re.IGNORECASE)

type _Levels = dict[int, dict[str, str]]
"""For the index of each melted column, ``{variable: level}``."""


class FieldPattern:
    """A pattern in which ``{name}`` captures text as a column, and ``*`` matches any text."""

    def __init__(self, argument: str, text: str) -> None:
        self.names: list[str] = re.findall(r"\{([^{}]+)\}", text)
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError(
                f"`{argument}` takes a pattern with each column once in braces, such as "
                f"'{{observer}}_{{cue}}_*'; not {text!r}"
            )
        regex = ""
        for token in re.split(r"(\{[^{}]+\}|\*)", text):
            if token == "*":
                regex += ".*?"
            elif token.strip("{}") in self.names and token.startswith("{"):
                is_numeric = get_standard_name(token.strip("{}")) in (*NUMERIC, *NUMERIC_DESIGN)
                regex += f"({_NUMBER})" if is_numeric else "(.+?)"
            else:
                regex += re.escape(token)
        self._regex = re.compile(regex, re.IGNORECASE)

    def match_fields(self, text: str) -> dict[str, str] | None:
        """Return ``{name: value}`` for each field, or None if `text` does not match."""
        match = self._regex.fullmatch(text)
        return None if match is None else dict(zip(self.names, match.groups(), strict=True))


class WideLayout:
    """``NAME`` takes levels from the headers, ``NAME=1,2,4`` lists them, and ``{a}_{b}`` splits."""

    def __init__(self, text: str, measure: str, axes: Sequence[str] = ()) -> None:
        name, _, level_list = (part.strip() for part in text.partition("="))
        self.name, self.measure = name, measure
        self.levels = [level.strip() for level in level_list.split(",")] if level_list else []
        self.pattern = FieldPattern("wide", text) if "{" in name else None
        keys = [get_standard_name(axis) or axis for axis in axes]
        orders = [
            ["unit", get_standard_name(name) or name],
            [get_standard_name(name) or name, "unit"],
        ]
        if axes and (keys not in orders or not self.levels):
            raise InputError(
                "`array_axes` names a matrix's rows and then its columns, as unit and the "
                f"variable whose levels `wide` lists; not {','.join(axes)} with {text!r}"
            )
        self.level_axis = 1 - keys.index("unit") if axes else None

    @property
    def has_numbers_in_headers(self) -> bool:
        """Whether the levels are numbers that only the headers give."""
        return _is_stimulus(self.name) and not self.levels

    def melt_cells(self, source: str, sheet: Sheet, unit_prefix: str) -> pd.DataFrame:
        """Return the sheet in long format, with a column for the variable and one for the measure.

        Rows without an identifier get a ``unit`` of `unit_prefix` plus their 1-based position.
        """
        cells, has_header = sheet.cells, sheet.has_header
        if has_header and not self.levels and "" in cells.columns[1:]:
            raise InputError(f"{source}: a column has cells but no header")
        if has_header:
            cells = self._drop_summaries(sheet)
            _check_single_header(source, cells)
        sheet.record.use("column", [name or "column1" for name in cells])
        if self.levels:
            cells, levels = self._assign_listed_levels(source, cells, sheet)
        elif not has_header and _is_stimulus(self.name):
            raise InputError(
                f'{source}: has no header, so list the levels: `wide="{self.name}=1,2,…"`'
            )
        else:
            levels = self._read_header_levels(source, cells)
        if len(cells) * len(levels) > MAX_ROWS:
            raise InputError(f"{source}: has more than {MAX_ROWS:,} rows when it is melted")
        labels = cells.iloc[:, [index for index in range(cells.shape[1]) if index not in levels]]
        # The top left cell may name the variable in the headers, and not the column below it.
        standard_name = get_standard_name(self.name)
        if self.has_numbers_in_headers and get_standard_name(cells.columns[0]) == standard_name:
            labels = labels.rename(columns={cells.columns[0]: "name"})
        keys = {get_standard_name(name) or name.lower() for name in (*labels, *levels[min(levels)])}
        if "unit" not in keys and not any(map(_is_stimulus, labels)):
            labels = _add_unit_column(labels, unit_prefix)
        labels = labels.rename(columns={"": "column1"})
        if not labels.columns.is_unique:
            raise InputError(f"{source}: two of its columns have the same header")
        for name in labels.columns.intersection([self.measure, *levels[min(levels)]]):
            sheet.record.retract_column(name, "that `wide` replaces")
        sources = [f"column {(has_header and cells.columns[i]) or i + 1}" for i in levels]
        if len(set(sources)) < len(sources):
            raise InputError(f"{source}: two of its columns have the same header")
        new_columns = {
            name: np.repeat([level[name] for level in levels.values()], len(cells))
            for name in levels[min(levels)]
        }
        new_columns[self.measure] = cells.iloc[:, list(levels)].to_numpy().ravel("F")
        melted = labels.iloc[np.tile(np.arange(len(cells)), len(levels))].assign(**new_columns)
        return melted.set_axis(pd.MultiIndex.from_product([sources, cells.index.rename(None)]))

    def _drop_summaries(self, sheet: Sheet) -> pd.DataFrame:
        cells = sheet.cells
        indices = candidates = _find_measure_columns(cells)
        if self.pattern is not None or self.has_numbers_in_headers:
            # A column whose header gives a level is data, and most other columns are labels.
            find_level = self.pattern.match_fields if self.pattern else re.compile(r"\d").search
            others = [index for index in indices if not find_level(cells.columns[index])]
            candidates = [i for i in others if get_labeled_statistics(cells.columns[i])]
            indices = [index for index in indices if index in candidates or index not in others]
        else:
            candidates = [index for index in indices if not is_number(cells.columns[index])]
        return drop_summary_columns(cells, indices, candidates, sheet.record)

    def _assign_listed_levels(
        self, source: str, cells: pd.DataFrame, sheet: Sheet
    ) -> tuple[pd.DataFrame, _Levels]:
        indices = _find_measure_columns(cells)
        level_count, is_all_numbers = len(self.levels), len(indices) == cells.shape[1]
        has_level_header = _is_level_row(cells.columns[indices], self.levels) and sheet.has_header
        if not sheet.has_header and _is_level_row(cells.iloc[0, indices], self.levels):
            sheet.record.exclude("row", cells.index[:1], "that repeat the levels of `wide`")
            cells, has_level_header = cells.iloc[1:], True
        fits_columns = len(indices) == level_count and self.level_axis != 0
        fits_rows = len(cells) == level_count and is_all_numbers and self.level_axis != 1
        if fits_columns and fits_rows and not has_level_header:
            raise InputError(
                f"{source}: has {level_count} rows and {level_count} columns, so either could be "
                f'the levels of {self.name}. Pass `array_axes="unit,{self.name}"` if each row is a '
                f'unit, or `array_axes="{self.name},unit"` if each column is'
            )
        if fits_columns and not sheet.is_ordered:
            raise InputError(
                f"{source}: does not store the order of {', '.join(cells.columns[indices])}; list "
                "them with `variable`, in the order of the levels of `wide`"
            )
        if fits_columns:
            pairs = zip(indices, self.levels, strict=True)
            return cells, {index: {self.name: level} for index, level in pairs}
        if fits_rows:
            # The rows are the levels, so the columns are the units.
            units = {index: {"unit": str(cells.columns[index])} for index in indices}
            return cells.assign(**{self.name: self.levels}), units
        raise InputError(
            f"{source}: `wide` lists {level_count} levels of {self.name}, but the table has "
            f"{len(indices)} columns of numbers and {len(cells)} rows"
        )

    def _read_header_levels(self, source: str, cells: pd.DataFrame) -> _Levels:
        headers = list(map(str, cells.columns))
        if self.pattern is not None:
            levels = dict(enumerate(map(self.pattern.match_fields, headers)))
        elif _is_stimulus(self.name):
            numbers = _parse_numeric_levels(source, cells, self.name)
            levels = {index: {self.name: number} for index, number in numbers.items()}
        else:
            levels = {index: {self.name: headers[index]} for index in _find_measure_columns(cells)}
        matches = {index: level for index, level in levels.items() if level}
        if len(matches) < 2:
            raise InputError(
                f"{source}: its headers {', '.join(headers[:12])} do not give levels of "
                f"{self.name}; {_LIST_LEVELS_HINT}"
            )
        return matches


def _is_stimulus(header: object) -> bool:
    return get_standard_name(header) in (*STIMULI, *NUMERIC_DESIGN)


def _is_row_identifier(header: object) -> bool:
    """Return whether the column `header` identifies a row, even if it holds numbers."""
    patterns = (_NEURON_ID, _SUBJECT_ID, _GENERIC_ID, _TRIAL_ID)
    return any(pattern.fullmatch(str(header)) for pattern in patterns)


def _is_level_row(row: pd.Series | pd.Index, levels: list[str]) -> bool:
    """Return whether the cells of `row` are `levels`, or each contain that number."""
    if len(row) != len(levels):
        return False
    texts = [str(cell).strip() for cell in row]
    numbers = [[text] if is_number(text) else re.findall(_NUMBER, text) for text in texts]
    actual = [matches[0].replace(",", ".") if matches else "" for matches in numbers]
    is_same = np.allclose(pd.to_numeric(actual, "coerce"), pd.to_numeric(levels, "coerce"))
    return is_same or texts == levels


def _check_single_header(source: str, cells: pd.DataFrame) -> None:
    """Reject the header of an appended table with other levels, which would be read as data."""
    header, column = str(cells.columns[0]), cells.iloc[:, 0]
    is_header = column.isin([cell for cell in column.unique() if _is_row_identifier(cell)])
    if (_is_row_identifier(header) or not header) and is_header.any():
        raise InputError(
            f"{source}, row {column.index[is_header][0]}: is a second header, with other columns; "
            "keep one header in each file"
        )


def _find_measure_columns(cells: pd.DataFrame) -> list[int]:
    """Return the indices of the numeric columns that are neither stimuli nor identifiers."""
    animal_headers = [name for name in cells if _ANIMAL_ID.fullmatch(str(name))]
    # Several animal names, or one beside a stimulus column, are the headers of measurements.
    if len(animal_headers) > 1 or any(map(_is_stimulus, cells)):
        animal_headers = []
    return [
        index
        for index, (name, column) in enumerate(cells.items())
        if name not in ("", *animal_headers)
        and not (_is_stimulus(name) or _is_row_identifier(name))
        and get_standard_name(name) != "n_trials"
        and compute_numeric_fraction(column) >= 0.5  # An invalid cell is reported later.
    ]


def _parse_numeric_levels(source: str, cells: pd.DataFrame, name: str) -> dict[int, str]:
    """Return ``{column_index: number}`` for the headers with one number, all worded alike."""
    headers = {
        index: re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", str(header))
        for index, (header, column) in enumerate(cells.items())
        if _has_level(source, str(header), column)
    }
    _check_wording(source, list(headers.values()), name)
    # A mark that every header has is a separator, as in "size-1, size-2" or R's "size.1, size.2".
    for mark in "-.":
        separator = _AFTER_LETTER + re.escape(mark) + r"(?=[-.\d])"
        if all(re.search(separator, header) for header in headers.values()):
            headers = {index: re.sub(separator, " ", header) for index, header in headers.items()}
    for header in headers.values():
        if re.search(_AFTER_LETTER + r"\.\d", header):  # R writes both -45 and .45 as X.45.
            raise InputError(
                f"{source}: the point in the header {header!r} is ambiguous; {_LIST_LEVELS_HINT}"
            )
    return {
        index: header if is_number(header) else re.findall(_NUMBER + " ?%?", header)[0].strip()
        for index, header in headers.items()
    }


def _has_level(source: str, header: str, column: pd.Series) -> bool:
    """Return whether `header` has one number. Reject a malformed header of a numeric column."""
    if is_number(header):
        return True
    if header.startswith("Unnamed: "):  # The index or the margin of a table that pandas saved.
        return False
    count = len(re.findall(_NUMBER, header))
    is_malformed = header.startswith("#") or count > 1 or normalize_cell(header) in MISSING - {""}
    if is_malformed and is_numeric_column(column):
        raise InputError(f"{source}: the header {header!r} is not one level; {_LIST_LEVELS_HINT}")
    return count == 1


def _check_wording(source: str, headers: list[str], name: str) -> None:
    """Reject levels in other units, and headers such as ``sem_1`` or ``R2`` among the levels."""
    headers_by_wording: dict[tuple[str, ...], list[str]] = {}
    for header in headers:
        words = [] if is_number(header) else split_header(re.sub(_NUMBER, " ", header))
        if NONSTANDARD_UNITS & set(words):
            raise InputError(
                f"{source}: the header {header!r} is not in the unit of {name}. Read its number "
                f"with {_format_wide_hint(header, 'level')}, and compute {name} with `derive`"
            )
        wording = tuple(
            word
            for word in words
            if word not in _OPTIONAL_WORDS and get_standard_name(word) != get_standard_name(name)
        )
        headers_by_wording.setdefault(wording, []).append(header)
    if len(headers_by_wording) > 1:
        majority, minority, *_ = sorted(headers_by_wording.values(), key=len, reverse=True)
        raise InputError(
            f"{source}: the headers {majority[0]!r} and {minority[0]!r} are worded differently, so "
            "they may not both be levels. Give a pattern for those that are, as in "
            + _format_wide_hint(majority[-1], name)
        )


def _format_wide_hint(header: str, name: str) -> str:
    """Return the `wide` argument that captures the first number in `header` as `name`."""
    pattern = re.sub(r"[\d.,]*\d", f"{{{name}}}", header, count=1)
    return f'`wide="{pattern}"`'


def _add_unit_column(labels: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Add ``unit`` to `labels`, from an identifier column or else as `prefix` plus a row count.

    No column is added if a neuron's identifier recurs in another session. It may be the same
    neuron or a different one, which the user specifies with `by`.
    """
    columns = [column for header, column in labels.items() if get_standard_name(header) is None]

    def select_columns(*regexes: re.Pattern[str]) -> list[pd.Series]:
        return [col for regex in regexes for col in columns if regex.fullmatch(str(col.name))]

    neuron_ids = select_columns(_NEURON_ID)
    id_columns = neuron_ids or select_columns(_SUBJECT_ID) or select_columns(_GENERIC_ID)
    if not id_columns:
        text_columns = [
            column
            for column in columns
            if not is_numeric_column(column) and not _ANIMAL_ID.fullmatch(str(column.name))
        ]
        factors = [column for header, column in labels.items() if get_standard_name(header)]
        factors += select_columns(_TRIAL_ID)
        if text_columns and _join_columns([text_columns[0], *factors]).is_unique:
            return labels.assign(unit=text_columns[0])
        return labels.assign(unit=[f"{prefix}{row + 1}" for row in range(len(labels))])
    # Neuron numbers often restart in each animal, which may be named only in its first row.
    parents = select_columns(_ANIMAL_ID, _SUBJECT_ID, _SITE_ID)
    parents = [column.mask(column == "").ffill() for column in parents]
    unit, qualified_unit = id_columns[0], _join_columns([*parents, id_columns[0]])
    if qualified_unit.nunique() > unit.nunique():
        unit = qualified_unit
    sessions = select_columns(_SESSION_ID)
    if neuron_ids and _join_columns([unit, *sessions]).nunique() > unit.nunique():
        return labels
    return labels.assign(unit=unit)


def _join_columns(columns: list[pd.Series]) -> pd.Series:
    head, *tail = {column.name: column.astype(str) for column in columns}.values()
    return head.str.cat(tail, sep=" ", na_rep="") if tail else head
