"""The tables, verdict figure and page section for the scoreboard."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from surroundlab.data.results import check_kind
from surroundlab.experiments.comparison.scoreboard import UNDETERMINED_NOTE
from surroundlab.report import style
from surroundlab.report.page import (
    Panel,
    Section,
    Table,
    format_decimals,
    format_interval,
    join_phrases,
)
from surroundlab.report.scoreboard_plots import make_curve_panels, make_measured_panels

_VERDICT_COLORS = {
    "right size": "#6db6e3",
    "right direction": "#cfe6f5",
    "differs": "#f6c6a4",
    "inconclusive": "#e3e3e3",
    "not measured": "#ffffff",
    # Release 0.1.0's verdicts. They follow another rule, so the upgrade keeps them.
    "matches": "#6db6e3",
    "not measurable": "#ffffff",
}
_CALIBRATION_NOTE = "not a prediction: a parameter was calibrated on this finding"
_COLUMNS = [
    *("value", "low", "high", "verdict", "n", "note", "measure", "accepted_low", "accepted_high"),
    *("published", "source", "direction_low", "direction_high", "set_on"),
]
_INTERVAL_SOURCES = {
    "units": "are over its units",
    "images": "are over its training images",
    "exact": "have no width, since it is exact",
    "unknown": "are missing, since its fit has no resamples",
}


def scoreboard_table(board: xr.Dataset) -> pd.DataFrame:
    """Tabulate each observer's value and verdict for each phenomenon.

    Parameters
    ----------
    board
        A result of `scoreboard`.

    Returns
    -------
    pandas.DataFrame
        Each ``value`` with its interval, ``verdict`` and ``note``, beside the accepted range and
        the published finding.
    """
    check_kind(board, "scoreboard", "board")
    return board[_COLUMNS].to_dataframe(["observer", "phenomenon"]).reset_index()


def sweep_table(board: xr.Dataset) -> pd.DataFrame:
    """Tabulate the value and verdict for each observer, phenomenon and c50 of a sweep.

    Parameters
    ----------
    board
        A result of `sweep_c50`.

    Returns
    -------
    pandas.DataFrame
        ``value`` and ``verdict``, and whether that has ``changed`` from the verdict on the board.
    """
    check_kind(board, "scoreboard", "board", required_variable="swept_verdict")
    original = board["verdict"].sel(observer=board["swept_observer"]).drop_vars("observer")
    swept = board[["swept_value", "swept_verdict"]]
    swept["changed"] = board["swept_verdict"] != original
    table = swept.to_dataframe(["swept_observer", "phenomenon", "c50"]).reset_index()
    return table.rename(columns=lambda name: name.removeprefix("swept_"))


def verdict_figure(board: xr.Dataset) -> Figure:
    """Plot every verdict as a colored cell with its value.

    Parameters
    ----------
    board
        A result of `scoreboard`.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each phenomenon and a column for each observer. A star marks a row that one of
        the observer's parameters was calibrated on.
    """
    table = scoreboard_table(board)
    column_count, row_count = board.sizes["observer"], board.sizes["phenomenon"]
    size = max(3.4 + 0.56 * column_count, 6), 1.5 + 0.2 * row_count
    figure, ((ax,),) = style.make_panels(size=size)
    colors = np.array([to_rgb(_VERDICT_COLORS[verdict]) for verdict in table["verdict"]])
    ax.imshow(colors.reshape(column_count, row_count, 3).swapaxes(0, 1), aspect="auto")
    for index, cell in enumerate(table.itertuples()):
        if not np.isnan(cell.value):
            text = format_decimals(cell.value) + ("*" if cell.set_on == 1 else "")
            x, y = divmod(index, row_count)
            ax.text(x, y, text, ha="center", va="center", fontsize=7, in_layout=False)
    names = [style.format_label(name, 24) for name in board["observer"].values]
    ax.set_xticks(range(column_count), names, rotation=40, ha="left", rotation_mode="anchor")
    ax.xaxis.tick_top()
    ax.set_yticks(range(row_count), list(map(style.format_label, board["phenomenon"].values)))
    ax.tick_params(length=0, labelsize=8)
    if (board["set_on"] == 1).any():  # It is NaN where a file did not record it.
        ax.set_xlabel(f"* {_CALIBRATION_NOTE.capitalize()}.", fontsize=8)
    ax.spines[:].set_visible(False)
    handles = [
        Patch(facecolor=color, edgecolor=style.GRAY, label=verdict)
        for verdict, color in _VERDICT_COLORS.items()
        if verdict in set(table["verdict"])
    ]
    style.add_legend(figure, handles)
    return figure


def _make_sweep_table(board: xr.Dataset) -> Table:
    table = sweep_table(board)
    table["cell"] = table["verdict"] + "\n" + table["value"].map(format_decimals)
    has_changed = table.groupby(["observer", "phenomenon"])["changed"].transform("any")
    cells = (
        table[has_changed].set_index(["observer", "phenomenon", "c50"])["cell"].unstack(sort=False)
    )
    original = board["verdict"].to_series().reindex(cells.index).rename("on the scoreboard")
    rows = pd.concat([original, cells.rename(columns=lambda c50: f"c50 = {c50:g}")], axis=1)
    measured_count = int(board["swept_value"].notnull().any("c50").sum())
    caption = (
        f"{len(rows)} of {measured_count} verdicts change with the c50, the half-saturation "
        "contrast. Rows that never have a value are not counted. A row can lose its value, as "
        "when a unit stops saturating."
    )
    return Table(caption, rows.reset_index())


def _format_range(low: float, high: float) -> str:
    low_text, high_text = format_decimals(low), format_decimals(high)
    if np.isinf(low):
        return f"below {high_text}"
    return f"above {low_text}" if np.isinf(high) else f"{low_text} to {high_text}"


def _format_accepted_range(row: Any) -> str:
    accepted = row.accepted_low, row.accepted_high
    direction = row.direction_low, row.direction_high
    if direction == accepted or np.isnan(row.direction_low):
        return _format_range(*accepted)
    return f"{_format_range(*accepted)}\n(direction: {_format_range(*direction)})"


def _format_publication(row: Any) -> str:
    return f"{row.published}\n({row.source})" if row.source else row.published


def _format_cell(row: Any) -> str:
    value = "" if np.isnan(row.value) else format_interval(row.value, row.low, row.high)
    mark = f"* {_CALIBRATION_NOTE}" if value and row.set_on == 1 else ""
    note = "" if row.note.startswith(UNDETERMINED_NOTE) else row.note  # `_make_notes` has it once.
    return "\n".join(filter(None, (row.verdict, value, note, mark)))


def _make_notes(table: pd.DataFrame) -> list[str]:
    undetermined = table[table["note"].str.startswith(UNDETERMINED_NOTE)]
    return [
        f"The verdicts of {row.observer} are uncertain: {row.note}, and they depend on one of "
        "many equally good values."
        for row in undetermined.drop_duplicates("observer").itertuples()
    ]


def scoreboard_section(board: xr.Dataset) -> Section:
    """Return the page section with the verdicts, any sweep of c50, and the overlaid curves.

    Parameters
    ----------
    board
        A result of `scoreboard`.

    Returns
    -------
    Section
        For `write_report`.
    """
    table = scoreboard_table(board)
    table["cell"] = list(map(_format_cell, table.itertuples()))
    rows = table.drop_duplicates("phenomenon")
    cells = table.set_index(["phenomenon", "observer"])["cell"].unstack(sort=False)
    titles = [f"{row.phenomenon.replace('-', ' ')}\n({row.measure})" for row in rows.itertuples()]
    descriptions = pd.DataFrame(
        {
            "phenomenon": titles,
            "published": list(map(_format_publication, rows.itertuples())),
            "accepted": list(map(_format_accepted_range, rows.itertuples())),
        }
    )
    verdict_table = pd.concat([descriptions, cells.reset_index(drop=True)], axis=1)
    sources = [
        f"those of {name} {_INTERVAL_SOURCES[kind]}"
        for name, kind in zip(board["observer"].values, board["uncertainty"].values, strict=True)
    ]
    caption = (
        "Each verdict, with its value. They do not add up to a score: many rows test related "
        "effects, a plain filter passes some, and few units leave most inconclusive."
    )
    items: list[Panel | Table] = [
        Panel("verdicts", partial(verdict_figure, board), caption),
        Table(f"Of the intervals, {join_phrases(sources, 20)}.", verdict_table),
    ]
    if "swept_verdict" in board:
        items.append(_make_sweep_table(board))
    return Section(
        "Scoreboard",
        "An observer has the right size if its whole 95% interval lies in the range around a "
        "published value, and the right direction if it lies on the right side of no effect. It "
        "differs if the interval lies wholly on the wrong side, and is inconclusive if the "
        "interval spans that limit. The ranges are this project's reading of the findings.",
        [*items, *make_measured_panels(board), *make_curve_panels(board)],
        notes=_make_notes(table),
    )
