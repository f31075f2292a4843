"""Detection of rows and columns whose values are a statistic of the others, such as their mean."""

import warnings
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal, InvalidOperation
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from surroundlab.data.tables.cells import MISSING, is_number, is_numeric_column, normalize_cell
from surroundlab.data.tables.columns import normalize_name, split_header
from surroundlab.data.tables.record import ReadingRecord

type _Statistic = Callable[[np.ndarray], Any]


def _count_values(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values).sum(0))


def _compute_sem(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nanstd(values, 0, ddof=1) / np.sqrt(_count_values(values)))


_STATISTICS: dict[str, _Statistic] = {
    "sum": partial(np.nansum, axis=0),
    "mean": partial(np.nanmean, axis=0),
    "median": partial(np.nanmedian, axis=0),
    "sd": partial(np.nanstd, axis=0, ddof=1),
    "population sd": partial(np.nanstd, axis=0),
    "sem": _compute_sem,
    "count": _count_values,
}
# A label only lowers the evidence that is required. The values must always match.
_LABELED_STATISTICS = {
    **dict.fromkeys(("sum", "total", "totals", "grandtotal"), ("sum", "count")),
    **dict.fromkeys(("mean", "average", "avg"), ("mean",)),
    **dict.fromkeys(("sd", "std", "stdev"), ("sd", "population sd")),
    **dict.fromkeys(("se", "sem"), ("sem",)),
    **dict.fromkeys(("n", "count"), ("count",)),
    "median": ("median",),
}
_MAX_COINCIDENCE_PROBABILITY = 1e-4
_MAX_LABELED, _MAX_UNLABELED = 6, 3
_MIN_OTHERS = 3
_CAUSE = "whose values are a statistic of the others"


def get_labeled_statistics(label: object) -> tuple[str, ...]:
    """Return the statistics that `label` may denote, as in ``Mean``, ``S.D.`` or ``mean rate``."""
    keys = (normalize_name(label), *(word for word in split_header(str(label))[:1] if word != "n"))
    return next((_LABELED_STATISTICS[key] for key in keys if key in _LABELED_STATISTICS), ())


def drop_summary_rows(cells: pd.DataFrame, record: ReadingRecord) -> pd.DataFrame:
    """Return `cells` without the closing rows that have a unique label and summarize the others."""
    start = max(len(cells) - _MAX_LABELED - _MAX_UNLABELED, 1)
    labels: dict[int, str] = {}
    non_data_rows = set()
    for column_index, (_, column) in enumerate(cells.items()):
        if pd.api.types.is_numeric_dtype(column):
            continue
        tail = {
            index: cell
            for index, cell in enumerate(column.iloc[start:], start)
            if isinstance(cell, str) and not is_number(cell) and cell.lower() not in MISSING
        }
        counts = column[column.isin(tail.values())].value_counts() if tail else pd.Series()
        unique_labels = {index: cell for index, cell in tail.items() if counts[cell] == 1}
        for index, label in unique_labels.items():
            if not get_labeled_statistics(labels.get(index)):
                labels[index] = label
        # A row that starts with text, in a column of numbers, cannot be data.
        above = column.iloc[: min(unique_labels, default=0)]
        if len(above) and is_number(str(above.iloc[0])) and is_numeric_column(above):
            non_data_rows |= {
                index
                for index in unique_labels
                if not any(is_number(str(cell)) for cell in cells.iloc[index, :column_index])
            }
    # Summaries close a table, so no unlabeled row of numbers follows them.
    for index in range(start, len(cells)):
        if index not in labels and any(is_number(str(cell)) for cell in cells.iloc[index].dropna()):
            labels = {row: label for row, label in labels.items() if row > index}
    indices = _find_summaries(cells, labels, non_data_rows, record)
    record.exclude("row", cells.index[indices], _CAUSE)
    return cells.drop(index=cells.index[indices]) if indices else cells


def drop_summary_columns(
    cells: pd.DataFrame, indices: list[int], candidates: Collection[int], record: ReadingRecord
) -> pd.DataFrame:
    """Return `cells` without those `candidates` that summarize the other columns of `indices`."""
    labels = {
        row: str(cells.columns[index]) for row, index in enumerate(indices) if index in candidates
    }
    transposed = pd.DataFrame(cells.iloc[:, indices].to_numpy(object).T, dtype=object)
    dropped = [indices[row] for row in _find_summaries(transposed, labels, (), record)]
    record.exclude("column", cells.columns[dropped], _CAUSE)
    return cells.iloc[:, [index for index in range(cells.shape[1]) if index not in dropped]]


def _find_summaries(
    cells: pd.DataFrame,
    labels: Mapping[int, str],
    non_data_rows: Collection[int],
    record: ReadingRecord,
) -> list[int]:
    """Return the largest set of rows in `labels` that each equal a statistic of all other rows."""
    if not labels:
        return []
    labeled = [row for row in sorted(labels) if get_labeled_statistics(labels[row])][-_MAX_LABELED:]
    has_number = np.vectorize(lambda cell: is_number(normalize_cell(cell)), [bool])
    cells = cells.loc[
        :,
        has_number(cells.iloc[[*labeled, *sorted(labels)[-_MAX_LABELED:]]].to_numpy(object)).any(0),
    ]
    codes, uniques = pd.factorize(cells.astype(str).to_numpy(object).ravel(), use_na_sentinel=False)
    codes = codes.reshape(cells.shape)
    texts = [normalize_cell(cell).replace(",", ".") for cell in uniques]
    values = np.asarray(pd.to_numeric(np.array(texts, object), "coerce"), float)[codes]
    rows = [row for row in sorted(labels) if np.isfinite(values[row]).any()]
    last_rows = [row for row in rows if row >= len(values) - _MAX_LABELED][-_MAX_UNLABELED:]
    labeled = [row for row in labeled if row in rows]
    steps = {
        row: np.array([_get_rounding_step(texts[code]) for code in codes[row]])
        for row in {*labeled, *last_rows}
    }

    def are_summaries(subset: frozenset[int]) -> bool:
        others = np.delete(values, list(subset), 0)
        compute_statistic = cache(lambda name: _STATISTICS[name](others))

        def is_summary(row: int) -> bool:
            is_filled = np.isfinite(values[row])
            # The statistic may have been computed before the other values were rounded.
            tolerance = np.where(steps[row] < 1, steps[row], 0.5) + 1e-6 * np.abs(values[row])
            matches = {}
            for name in _STATISTICS:
                gain = np.where((name == "sum") & (steps[row] < 1), np.sqrt(len(others)), 1)
                error = np.abs(compute_statistic(name) - values[row])
                matches[name] = (error <= gain * tolerance)[is_filled]
            if row in non_data_rows and (
                get_labeled_statistics(labels[row]) or matches["sum"].any()
            ):
                return bool(np.any(list(matches.values()), 0).all())
            names = {name for name in matches if matches[name].all()}
            if names & set(get_labeled_statistics(labels[row])):
                return True
            if not names - {"count"} or len(others) < _MIN_OTHERS:
                return False
            spread = np.nanmax(others, 0) - np.nanmin(others, 0)
            probability = np.fmin(2 * tolerance / spread, 1)[is_filled].prod()
            return bool(probability < _MAX_COINCIDENCE_PROBABILITY)

        return len(others) > 0 and all(map(is_summary, subset))

    subsets = {
        frozenset((*combination, *last_rows[start:]))
        for size in range(len(labeled) + 1)
        for combination in combinations(labeled, size)
        for start in range(len(last_rows) + 1)
    }
    ordered = sorted(filter(None, subsets), key=lambda rows: (len(rows), sorted(rows)))
    with warnings.catch_warnings(action="ignore"):  # Columns of text have no statistics.
        summaries = next(filter(are_summaries, reversed(ordered)), frozenset[int]())
    record.remarks += [
        f"{labels[row]} was read as data, since its values are not that statistic of the others."
        for row in labeled
        if row not in summaries and normalize_name(labels[row]) in _LABELED_STATISTICS
    ]
    return sorted(summaries)


def _get_rounding_step(text: str) -> float:
    """Return the value of the last printed digit of `text`, or NaN if it is not a number."""
    try:
        return 10.0 ** min(int(Decimal(text.removesuffix(".0")).as_tuple().exponent), 0)
    except InvalidOperation, ValueError:
        return np.nan
