"""Matching a table's headers to standard columns, and inferring the scale of its contrasts."""

import re
from collections.abc import Collection, Mapping
from enum import IntEnum

import numpy as np
import pandas as pd

from surroundlab.base.errors import InputError
from surroundlab.data.tables.cells import MISSING, make_cell_error, normalize_cell
from surroundlab.data.tables.columns import (
    ANGLES,
    COLUMNS,
    CONTRASTS,
    STIMULI,
    get_standard_name,
    normalize_name,
    split_header,
)
from surroundlab.data.tables.expressions import escape_header

# Units that a header may contain, each with the expression that converts its column.
_LOG_CONVERSIONS = {
    "db": "10 ** ({} / 20)",
    "log": "10 ** {}",
    "log10": "10 ** {}",
    "log2": "2 ** {}",
    "ln": "exp({})",
}
_SIZE_CONVERSIONS = {"radius": "2 * {}", "radii": "2 * {}", "area": "2 * sqrt({} / 3.14159265)"}
_RADIANS = {"rad", "rads", "radian", "radians"}
NONSTANDARD_UNITS = {*_LOG_CONVERSIONS, *_SIZE_CONVERSIONS, *_RADIANS}
_AMBIGUOUS_ALIASES = ("count", "counts")
_PERCENT, _FRACTION, _AMBIGUOUS = 100, 1, 0
_MAX_FRACTION = 1.5
_MAX_GROUPS = 2000


class MatchRank(IntEnum):
    """How a header matches a standard name. The lowest value takes precedence."""

    DERIVED = 0
    MAPPED = 1
    EXACT = 2
    ALIAS = 3
    COMMENT = 4


class ColumnRecognizer:
    """Assigns standard names to columns. `columns` is the user's ``{name: header}`` mapping.

    The column `level` keeps its header, and is not converted, if that states a log or other unit.
    `assign_names` appends warnings to `notes`, and names with an ambiguous alias to `guessed`.
    """

    def __init__(self, columns: Mapping[str, str], level: str | None = None) -> None:
        self._pairs, self._level = [], level
        for name, header in columns.items():
            # Accept a reversed pair if only its second element is a standard name.
            is_standard = normalize_name(header) in map(normalize_name, COLUMNS)
            if is_standard and get_standard_name(name) is None:
                name, header = header, name
            self._pairs.append((get_standard_name(name) or name, str(header)))
        self.notes: list[str] = []
        self.guessed: list[str] = []

    def get_mapped_name(self, header: object) -> str | None:
        """Return the user's name for `header`. In a headerless file, "2" matches ``column2``."""
        for keeps_unit in (True, False):
            for name, mapped_header in self._pairs:
                keys = (normalize_name(mapped_header, whole=True), f"column{mapped_header}")
                if normalize_name(header, whole=keeps_unit) in keys:
                    return name
        return None

    def assign_names(
        self, source: str, cells: pd.DataFrame, derived: Collection[str], comments: Collection[str]
    ) -> dict[str, pd.Series]:
        """Return each column by its standard name, or by its header if it has none.

        `derived` are the headers that the user computed, and `comments` those from ``#`` lines.
        """
        mapped_names = set(map(self.get_mapped_name, cells))
        for mapped_name, mapped_header in self._pairs:
            if mapped_name not in mapped_names:
                headers = ", ".join(map(str, cells))
                raise InputError(f"{source}: has no column {mapped_header!r}; it has {headers}")
        matches = [self._match_header(str(header), derived, comments) for header in cells]
        columns: dict[str, pd.Series] = {}
        ranks: dict[str, MatchRank] = {}
        for index in sorted(range(len(matches)), key=lambda index: matches[index][1]):
            (name, rank), column = matches[index], cells.iloc[:, index]
            header = str(column.name)
            if name in columns and rank == ranks[name]:
                raise InputError(
                    f"{source}: columns {columns[name].name} and {header} both give {name}"
                )
            if name is None or name in columns:
                if header and get_standard_name(header) != header:
                    columns.setdefault(header, column)
                    ranks.setdefault(header, MatchRank.COMMENT)
                continue
            if rank is not MatchRank.DERIVED:
                self._check_scale(source, header, name, rank)
            if rank is MatchRank.ALIAS and normalize_name(header) in _AMBIGUOUS_ALIASES:
                self.guessed.append(name)
            columns[name], ranks[name] = column, rank
        return columns

    def _match_header(
        self, header: str, derived: Collection[str], comments: Collection[str]
    ) -> tuple[str | None, MatchRank]:
        if name := self.get_mapped_name(header):
            return name, MatchRank.MAPPED
        is_level = self._level is not None and normalize_name(header) == normalize_name(self._level)
        if is_level and NONSTANDARD_UNITS & set(split_header(header)):
            return None, MatchRank.COMMENT
        name = get_standard_name(header)
        is_exact = name is not None and normalize_name(header) == normalize_name(name)
        if header in derived:
            return name, MatchRank.DERIVED
        if header in comments:
            # A program's settings include such words as "rate", "size" and "n_trials".
            describes_display = is_exact and COLUMNS[str(name)].role in ("stimulus", "design")
            return (name if describes_display else None), MatchRank.COMMENT
        if name is None:
            # A header such as threshold_dB raises an error, unless a linear threshold exists too.
            words = [word for word in split_header(header) if word not in _LOG_CONVERSIONS]
            name = get_standard_name(" ".join(words))
            return (name if name in (*CONTRASTS, "diameter") else None), MatchRank.COMMENT
        return name, MatchRank.EXACT if is_exact else MatchRank.ALIAS

    def _check_scale(self, source: str, header: str, name: str, rank: MatchRank) -> None:
        def format_hint(conversion: str) -> str:
            expression = conversion.format(escape_header(header))
            return f"Convert it with `derive`, as in '{name} = {expression}'"

        words = split_header(header)
        if name in ANGLES and _RADIANS & set(words):
            raise InputError(
                f"{source}: column {header} is in radians, and {name} must be in degrees. "
                f"{format_hint('{} * 57.29577951')}"
            )
        if name not in (*CONTRASTS, "diameter"):
            return
        for word in words:
            if word in _LOG_CONVERSIONS:
                scale = "decibels" if word == "db" else "log units"
                raise InputError(
                    f"{source}: column {header} is in {scale}, and {name} must be linear. "
                    f"{format_hint(_LOG_CONVERSIONS[word])}"
                )
            if word in _SIZE_CONVERSIONS:
                size = "an area" if word == "area" else "a radius"
                if rank is not MatchRank.MAPPED:
                    raise InputError(
                        f"{source}: column {header} is {size}, not a diameter. "
                        f"{format_hint(_SIZE_CONVERSIONS[word])}"
                    )
                self.notes.append(
                    f"The column {header} was read as {name}. If it is {size}, "
                    f"every size here is wrong. {format_hint(_SIZE_CONVERSIONS[word])}."
                )


def infer_contrast_scales(
    source: str,
    cells: Mapping[str, pd.Series],
    numbers: Mapping[str, pd.Series],
    contrast: str | None,
    labels: Mapping[str, pd.Series],
    derived_scales: Mapping[str, int | None],
) -> dict[str, int]:
    """Return the divisor of each contrast column: 1 (fraction) or 100 (percent).

    `derived_scales` has the divisor of each derived column, by its header, if it is known.
    A unit in the header or percent signs take precedence, then `contrast`. Otherwise a column is
    in percent if most of its values exceed 1, and a fraction if none does. All columns must then
    agree, as must all groups of rows that `labels` define.
    """
    explicit = {
        name: derived_scales.get(str(column.name)) or read_explicit_scale(source, column)
        for name, column in cells.items()
    }
    if contrast is not None:
        scale = _PERCENT if contrast == "percent" else _FRACTION
        if None not in explicit.values() and scale not in explicit.values():
            cause = (
                "each contrast column states another unit" if cells else "no column is a contrast"
            )
            raise InputError(f"{source}: `contrast` has no effect, because {cause}")
        return {name: explicit[name] or scale for name in cells}
    inferred = {name: _infer_scale(numbers[name]) for name in cells if not explicit[name]}
    inferred_stimuli = {name: numbers[name] for name in inferred if name in STIMULI}
    if any(column.max() > _MAX_FRACTION for column in inferred_stimuli.values()):
        _check_unmixed_scales(source, inferred_stimuli, labels)
    scales = {*explicit.values(), *inferred.values()} - {None}
    columns_disagree = any(inferred.values()) and len(scales) > 1
    if columns_disagree or _AMBIGUOUS in scales:
        ranges = [
            f"{column.name} runs from {numbers[name].min():g} to {numbers[name].max():g}"
            for name, column in cells.items()
        ]
        raise InputError(
            f"{source}: is contrast in percent or a fraction? {'; '.join(ranges)}. Specify it with "
            "`contrast`, or add (%) or (fraction) to each column's name"
        )
    return {name: explicit[name] or inferred[name] or _FRACTION for name in cells}


def read_explicit_scale(source: str, column: pd.Series) -> int | None:
    """Return 100 if the header or the cells say percent, 1 for a fraction, and otherwise None."""
    if not pd.api.types.is_numeric_dtype(column):
        has_sign = {cell: str(cell).strip().endswith("%") for cell in column.unique()}
        if any(has_sign.values()):
            unsigned = [cell for cell in has_sign if not has_sign[cell]]
            invalid = [cell for cell in unsigned if normalize_cell(cell) not in {"0", *MISSING}]
            if invalid:
                cause = "has no % sign, and others do"
                raise make_cell_error(source, column, column.isin(invalid), cause)
            return _PERCENT
    return parse_scale(str(column.name))


def parse_scale(header: str) -> int | None:
    """Return 100 if `header` says percent, 1 for a fraction, and otherwise None."""
    if re.search(r"(?i)%|percent|pct", header):
        return _PERCENT
    return _FRACTION if re.search(r"(?i)fraction|proportion", header) else None


def _infer_scale(values: pd.Series) -> int | None:
    """Infer the scale from `values`. Return None for zeros, which fit either scale."""
    levels = np.unique(values[values > 0])
    if not levels.size:
        return None
    maximum, fraction_above_1 = levels[-1], np.mean(levels > 1)
    if maximum <= 1 or (maximum <= _MAX_FRACTION and fraction_above_1 < 0.25):
        return _FRACTION
    return _PERCENT if fraction_above_1 >= 0.5 and maximum > _MAX_FRACTION else _AMBIGUOUS


def _check_unmixed_scales(
    source: str, stimuli: Mapping[str, pd.Series], labels: Mapping[str, pd.Series]
) -> None:
    """Reject fractions among percentages, which would be read as very low contrasts."""
    max_contrast = pd.Series(np.fmax.reduce([column.to_numpy() for column in stimuli.values()]))
    for name, label in labels.items():
        groups = max_contrast.groupby(label.to_numpy(), sort=False)
        if 1 < groups.ngroups <= _MAX_GROUPS:
            # A group with one or two contrasts is a level of the design, such as "low".
            in_fractions = (groups.max() <= 1) & (groups.nunique() > 2)
            if in_fractions.any():
                raise InputError(
                    f"{source}: mixes percent and fractions. Where {name} is "
                    f"{in_fractions.idxmax()}, no contrast exceeds 1; elsewhere they reach "
                    f"{max_contrast.max():g}. Convert one group, for example with `derive`. If all "
                    'are in percent, pass `contrast="percent"`'
                )
    for name, column in stimuli.items():
        levels = np.unique(column[column > 0].round(8))
        fractions = levels[levels < 1]
        if len(fractions) > 2 and np.isin((100 * fractions).round(6), levels).all():
            raise InputError(
                f"{source}: mixes percent and fractions? Column {name} has both "
                f"{fractions[-1]:g} and {100 * fractions[-1]:g}, and likewise for each value below "
                '1. Convert one group. If all are in percent, pass `contrast="percent"`'
            )
