"""The onsets of a response and of its suppression, from responses over time."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import ndimage, special

from surroundlab.base.errors import InputError
from surroundlab.data.rasters import Rasters, Window, read_rasters
from surroundlab.data.results import as_result
from surroundlab.data.tables.table_reading import Names, TableSource
from surroundlab.fitting import grouping
from surroundlab.statistics.inference import compute_bootstrap_interval, draw_bootstrap_counts

ALPHA = 0.01
ONSET_FRACTION = 0.2
ONSETS = ("response_onset", "suppression_onset", "delay")
_PEAK_FRACTION = 0.05
"""A peak is the largest mean over this fraction of the bins that follow the stimulus' onset."""
_MIN_TRIALS = 4
_RESAMPLE_COUNT = 400


class _Sample(NamedTuple):
    """The time courses of a unit or of a population, with its tests.

    `traces` is ``[draw, 2, bin]``: the response at the best level minus the baseline, and minus the
    response at the largest level. Draw 0 is the data, and the others resample `size` items.
    """

    psth: np.ndarray
    traces: np.ndarray
    size: int
    response_p: float
    suppression_p: float


def measure_time_course(
    table: TableSource | xr.DataArray,
    time: str | None = None,
    *,
    by: Names | None = None,
    stimulus: str = "diameter",
    bin_width: float | None = None,
    window: Window = None,
    seed: int = 0,
    **reading: Any,
) -> xr.Dataset:
    """Measure when each unit's response begins, and when the largest stimulus suppresses it.

    An onset is the time at which a trace rises to 20% of its peak. The traces are the response at
    the best level of `stimulus` minus the baseline, and minus the response at the largest level.
    Each trial is read at the level that is best on the other trials.

    Parameters
    ----------
    table
        A table with a row for each bin of each trial; NWB files with spike times; a data array; or
        ``.npz``, ``.npy`` or ``.mat`` rasters, whose axes are named in ``array_axes``.
    time
        The column or axis of times from the stimulus' onset. For NWB files, the column of the
        stimulus' onsets, by default ``start_time``.
    by
        The columns that identify a unit.
    stimulus
        The column whose largest level suppresses, such as ``surround_contrast``.
    bin_width
        For spike times, in seconds; by default 0.005.
    window
        The start and stop of the times to use. For spike times, the default is from up to 0.1 s
        before each trial to the end of the shortest one.
    seed
        Of the bootstrap.
    **reading
        Arguments of `read_table`.

    Returns
    -------
    xarray.Dataset
        A ``time-course`` result. For each ``group``, which is a unit in one condition: ``psth``,
        ``response``, ``difference``, ``suppression_index``, and ``response_onset``,
        ``suppression_onset`` and ``delay`` with 95% intervals. An onset is NaN unless its test has
        p < 0.01. Variables that start with ``population_`` describe the mean of responsive units.
    """
    rasters = read_rasters(table, time, bin_width, window, **reading)
    lab_table, times = rasters.table, rasters.times
    units, stimulus = grouping.resolve_column_names(lab_table, by), lab_table.resolve_name(stimulus)
    used = [*map(lab_table.resolve_name, units), stimulus, *lab_table.measures]
    conditions = grouping.find_condition_columns(lab_table, used)
    labels = {name: lab_table.parse_labels(name) for name in units}
    labels |= {name: grouping.label_rows(lab_table, name) for name in conditions}
    groups = grouping.split_by(labels, len(lab_table.rows))
    populations = grouping.split_by(dict(groups.levels[conditions]), len(groups.levels))
    levels, level_codes = np.unique(lab_table.parse_numbers(stimulus), return_inverse=True)
    if np.isnan(levels).any():
        raise InputError(f"{lab_table.source}: {stimulus} must be a number in every row")
    totals = rasters.values[:, times >= 0].sum(1, float)
    ones, stimuli = np.ones(len(totals), int), {stimulus: levels[level_codes]}
    trials = grouping.Trials(groups.code, 0 * ones, stimuli, totals, totals**2, ones)
    advice = "Give `by=COLUMN` for units, `condition=COLUMN` for a factor, or `pool=COLUMN`."
    grouping.reject_undeclared_factors(
        lab_table, lab_table.measures[0], [*used, *conditions], trials, advice
    )

    rng, names, notes = np.random.default_rng(seed), groups.names, list(lab_table.notes)
    is_baseline = times < 0
    if not is_baseline.any():
        is_baseline[: count_peak_bins(times)] = True
        notes.append(f"No bin precedes 0, so the first {is_baseline.sum()} give the baseline.")
    unit_rows, population_rows = {}, []
    for code in range(len(populations.levels)):
        responsive = []
        for group in np.flatnonzero(populations.code == code).tolist():
            folds = _average_folds(rasters, groups.code == group, level_codes, names[group])
            sample = _sample_unit(folds, times, is_baseline, rng)
            unit_rows[group] = _summarize_sample(sample, times)
            if sample.response_p < ALPHA:
                responsive.append(sample._replace(traces=sample.traces[:1].copy()))
        sample = _sample_population(responsive, sample, times, rng)
        population_rows.append(_summarize_sample(sample, times))

    variables = grouping.make_group_variables(groups)
    variables["group_condition"] = "group", np.array(populations.names)[populations.code]
    for prefix, dim, rows in (
        ("", "group", [unit_rows[group] for group in range(len(names))]),
        ("population_", "condition", population_rows),
    ):
        for key in rows[0]:
            values = np.array([row[key] for row in rows])
            variables[prefix + key] = (dim, *("level", "time")[3 - values.ndim :]), values
    coords = {"group": names, "condition": populations.names, "level": levels, "time": times}
    attrs = {"time_name": rasters.time_name, "value_name": rasters.value_name}
    settings = {"table": lab_table.name, "by": [*units, *conditions], "stimulus": stimulus}
    if pooled := grouping.find_unused_columns(lab_table, [*used, *conditions]):
        notes.append(f"Trials were pooled over {', '.join(pooled)}; `condition` separates them.")
    result = xr.Dataset(variables, coords, {**attrs, "notes": "\n".join(notes)})
    return as_result(result, "time-course", {**settings, "window": window, "seed": seed})


def count_peak_bins(times: np.ndarray) -> int:
    """Return the number of bins over which a peak is averaged."""
    return max(round(_PEAK_FRACTION * (times >= 0).sum()), 1)


def smooth_traces(traces: Any, times: np.ndarray, fraction: float = 1 / 3) -> np.ndarray:
    """Return the centered moving average of ``traces[..., bin]`` over `fraction` of a peak."""
    return ndimage.uniform_filter1d(traces, int(fraction * count_peak_bins(times) / 2) * 2 + 1)


def find_onsets(traces: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the start of the bin from which ``traces[..., bin]`` exceed 20% of their peak.

    This is where the isotonic regression of the rising part crosses that criterion, which is at
    the minimum of the cumulative sum of the trace minus the criterion. It needs no smoothing.
    """
    traces = traces[..., times >= 0]
    smoothed = ndimage.uniform_filter1d(traces, count_peak_bins(times))
    excess = traces - ONSET_FRACTION * smoothed.max(-1, keepdims=True)
    sums = excess.cumsum(-1) - excess
    sums[np.arange(traces.shape[-1]) > smoothed.argmax(-1, keepdims=True)] = np.inf
    return times[times >= 0][sums.argmin(-1)]


def _average_folds(rasters: Rasters, mask: np.ndarray, codes: np.ndarray, name: str) -> np.ndarray:
    """Return one unit's ``[fold, level, bin]``. A fold has at least one trial of each level."""
    values, counts = rasters.values[mask], np.bincount(codes[mask], minlength=codes.max() + 1)
    fold_count = counts[counts > 0].min()
    if fold_count < _MIN_TRIALS or np.count_nonzero(counts) < 2:
        raise InputError(
            f"{rasters.table.source}: {name} needs at least 2 levels of `stimulus` with "
            f"{_MIN_TRIALS} trials each; its trial counts are {counts[counts > 0].tolist()}"
        )
    folds = np.full((fold_count, len(counts), values.shape[1]), np.nan)
    for level in np.flatnonzero(counts):
        is_member = np.arange(counts[level]) % fold_count == np.arange(fold_count)[:, None]
        folds[:, level] = is_member / is_member.sum(1)[:, None] @ values[codes[mask] == level]
    return folds


def _test_any_positive(differences: np.ndarray) -> float:
    """Return the one-sided p of t-tests on ``[item, test]``, with Bonferroni's correction."""
    item_count, test_count = differences.shape
    sem = np.maximum(differences.std(0, ddof=1) / np.sqrt(item_count), 1e-12)
    return min(test_count * special.stdtr(item_count - 1, -(differences.mean(0) / sem).max()), 1.0)


def _draw_weights(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return weights ``[draw, item]`` for the mean of the data, and then of each resample."""
    return np.vstack([np.ones(size), draw_bootstrap_counts(size, _RESAMPLE_COUNT, rng)]) / size


def _sample_unit(
    folds: np.ndarray, times: np.ndarray, is_baseline: np.ndarray, rng: np.random.Generator
) -> _Sample:
    psth, folds = folds.mean(0), folds[:, np.isfinite(folds[0, :, 0])]
    # One level's baseline has so few spikes that its skew would inflate the t-test.
    means, baselines = folds[..., times >= 0].mean(2), folds[..., is_baseline].mean((1, 2))[:, None]
    best = folds[np.arange(len(folds)), (means.sum(0) - means)[:, :-1].argmax(1)]
    traces = np.stack([best - baselines, best - folds[:, -1]], 1)
    return _Sample(
        psth,
        np.tensordot(_draw_weights(len(folds), rng), traces, 1),
        len(folds),
        _test_any_positive(means - baselines),
        _test_any_positive(means[:, :-1] - means[:, -1:]),
    )


def _sample_population(
    units: list[_Sample], example: _Sample, times: np.ndarray, rng: np.random.Generator
) -> _Sample:
    """Average `units`, and resample them. `example` gives the arrays' shapes."""
    if len(units) < 2:
        return _Sample(example.psth * np.nan, example.traces * np.nan, len(units), np.nan, np.nan)
    traces = np.concatenate([unit.traces for unit in units])
    differences = traces[:, 1:, times >= 0].mean(2)
    traces = np.tensordot(_draw_weights(len(units), rng), traces, 1)
    psth = np.ma.masked_invalid([unit.psth for unit in units]).mean(0).filled(np.nan)
    # Either test suffices: few units have little power together, and weak units little alone.
    p = min(_test_any_positive(differences), len(units) * min(u.suppression_p for u in units))
    return _Sample(psth, traces, len(units), max(u.response_p for u in units), min(2 * p, 1.0))


def _summarize_sample(sample: _Sample, times: np.ndarray) -> dict[str, Any]:
    """Return the result's variables. Intervals include one bin each way, the onsets' resolution."""
    response, difference = sample.traces[0]
    smoothed = smooth_traces(sample.traces[0], times)
    is_responsive = sample.response_p < ALPHA
    is_suppressed = is_responsive and sample.suppression_p < ALPHA
    onsets = find_onsets(sample.traces, times)
    draws = np.column_stack([onsets, onsets[:, 1] - onsets[:, 0]])
    low, high = compute_bootstrap_interval(draws[1:], sample.size, signed=True)
    width = np.diff(times).mean()
    estimates = np.array([draws[0], low - width, high + width]).round(9)
    estimates[:, [not is_responsive, not is_suppressed, not is_suppressed]] = np.nan
    is_driven = (smoothed[0] > ONSET_FRACTION * smoothed[0].max()) & (times >= estimates[0, 0])
    variables = {
        name + suffix: value
        for name, column in zip(ONSETS, estimates.T, strict=True)
        for suffix, value in zip(("", "_low", "_high"), column, strict=True)
    }
    return variables | {
        "response_p": sample.response_p,
        "suppression_p": sample.suppression_p,
        "sample_size": sample.size,
        "psth": sample.psth,
        "response": response,
        "difference": difference,
        "suppression_index": smoothed[1] / np.where(is_driven, smoothed[0], np.nan),
    }
