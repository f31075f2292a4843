"""A table's distinct displays, and how its lengths convert to an observer's pixels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from surroundlab.base.errors import InputError
from surroundlab.data.tables.columns import split_header
from surroundlab.data.tables.lab_table import LabTable, check_annuli_without_surround
from surroundlab.fitting.curves.model_sources import TEXT_COLUMN_CODES, get_text_levels
from surroundlab.fitting.curves.observations import Observations
from surroundlab.stimuli.designs import LENGTHS, get_display_columns, resolve_length_unit
from surroundlab.stimuli.gratings import get_pixels_per_length

MAX_DISPLAYS = 20_000


@dataclass(frozen=True)
class DisplayColumns:
    """The columns of a table that describe its displays.

    Attributes
    ----------
    source
        The table's files, for messages.
    names
        The columns, with the text ones under their `TEXT_COLUMN_CODES`.
    levels
        The levels of each text column.
    pixels_per_length
        The scale, if the lengths are absolute.
    in_periods
        Whether the lengths are in periods of each unit's preferred grating.
    has_several_diameters
        Whether the center's diameter varies.
    """

    source: str
    names: list[str]
    levels: Mapping[str, np.ndarray]
    pixels_per_length: float | None
    in_periods: bool
    has_several_diameters: bool

    @classmethod
    def from_table(
        cls, table: LabTable, pixels_per_degree: float | None, *, solves_contrast: bool
    ) -> DisplayColumns:
        """Validate a table as a design. With `solves_contrast`, the measure sets the center's."""
        annulus_columns = []
        if "annulus" in table.rows:
            check_annuli_without_surround(table)
            annulus_columns = [name for name in ("annulus", "outer_diameter") if name in table.rows]
        discs = replace(table, rows=table.rows.drop(columns=annulus_columns))
        design = get_display_columns(discs, center_contrast=0 if solves_contrast else 1)
        unit = resolve_length_unit(table, None, pixels_per_degree)
        scale = 1.0 if unit == "px" else None
        if pixels_per_degree is not None:
            scale = get_pixels_per_length(unit, pixels_per_degree)
        names = [*(TEXT_COLUMN_CODES.get(name, name) for name in design), *annulus_columns]
        for header in () if "diameter" in design else table.rows:
            if {"radius", "radii", "area"} & set(split_header(str(header))):
                raise InputError(
                    f"{table.source}: has {header} but no diameter; add that with `derive`"
                )
        varies = "diameter" in design and design["diameter"].nunique() > 1
        return cls(table.source, names, get_text_levels(table), scale, unit == "periods", varies)

    @property
    def lengths(self) -> list[str]:
        """The columns that are lengths, except the grating's period."""
        return [name for name in self.names if name in LENGTHS and name != "period"]

    @property
    def is_period_preferred(self) -> bool:
        """Whether the table's ``period`` stands for each unit's preferred one."""
        return "period" in self.names and self.pixels_per_length is None and not self.in_periods

    @property
    def has_free_scale(self) -> bool:
        """Whether nothing relates the table's lengths to the observer's pixels."""
        has_scale = self.is_period_preferred or self.in_periods or self.pixels_per_length
        return bool(self.lengths) and not has_scale

    @property
    def is_size_curve(self) -> bool:
        """Whether the diameter is the only length, so that one size curve serves every scale."""
        is_only_length = self.lengths == ["diameter"] and self.has_several_diameters
        return is_only_length and (self.is_period_preferred or "period" not in self.names)

    def compute_scale(self, columns: Mapping[str, Any], preferred_period: Any) -> Any:
        """Return the pixels per unit of length. With a free scale, ``period`` is the fitted one."""
        if self.pixels_per_length is not None:
            return self.pixels_per_length
        if self.is_period_preferred or self.has_free_scale:
            return preferred_period / columns["period"]
        return preferred_period

    def check_periods(self, data: Observations) -> None:
        """Raise `InputError` for periods that cannot be related to a unit's preferred one."""
        for name in {"surround_period", "plaid_period"} & set(self.names):
            if self.has_free_scale:
                raise InputError(f"{self.source}: has {name}, so it needs the center's period too")
        if self.is_period_preferred:
            periods = pd.Series(data.columns["period"])
            if (periods.groupby(data.group).nunique() > 1).any() or (periods <= 0).any():
                raise InputError(
                    f"{self.source}: its period varies within one fit or is not positive, so it "
                    "cannot stand for an observer's preferred one. Fit each separately with "
                    '`by="period"`, or give `pixels_per_degree`'
                )

    def check_conditions(self, data: Observations, model_name: str) -> None:
        """Raise `InputError` for two conditions with identical displays."""
        cells = pd.DataFrame({column: data.columns.get(column, 0) for column in self.names})
        cells = cells.assign(group=data.group, condition=data.condition)
        for column in {"surround_contrast", "center_contrast"} & set(cells):
            cells = cells[cells[column] > 0] if column in data.columns else cells
        if "surround_contrast" in cells:  # Staircases give each condition different contrasts.
            cells = cells.drop(columns="center_contrast", errors="ignore")
        cells = cells.drop_duplicates()
        duplicates = cells[cells.duplicated(list(cells.columns.drop("condition")), keep=False)]
        if len(duplicates):
            first, second, *_ = (data.conditions[i] for i in duplicates["condition"].unique())
            raise InputError(
                f"{self.source}: no column says how the displays of the conditions {first!r} and "
                f"{second!r} differ, so {model_name} would be shown the same. Add one, as in "
                "`derive=\"surround_orientation = 90 * (condition == 'orthogonal')\"`. If the "
                "displays were the same, use `by`, or name what differs with `per_condition`"
            )


@dataclass(frozen=True)
class Displays:
    """The distinct `rows` of those `columns` that a model is evaluated on only at their levels."""

    columns: DisplayColumns
    rows: pd.DataFrame

    @classmethod
    def from_stimuli(
        cls,
        columns: DisplayColumns,
        stimuli: Mapping[str, np.ndarray],
        continuous: Collection[str],
        max_count: int,
    ) -> Displays:
        """Deduplicate `stimuli`, without the `continuous` columns that the model interpolates."""
        rows = pd.DataFrame({n: stimuli[n] for n in columns.names if n not in continuous})
        rows = rows.drop_duplicates(ignore_index=True) if rows.size else pd.DataFrame(index=[0])
        if len(rows) > max_count:
            column = rows.nunique().idxmax()
            raise InputError(
                f"{columns.source}: has {len(rows):,} distinct displays, and an observer can be "
                f"fitted to {max_count:,} of this kind. {column} has the most levels; round it, as "
                f'in `derive="{column} = {column}.round(1)"`'
            )
        return cls(columns, rows)

    @cached_property
    def _varying_names(self) -> list[str]:
        return [name for name in self.rows if self.rows[name].nunique() > 1]

    def _hash_rows(self, columns: Any) -> Any:
        """Return one number for each row. Irrational weights keep different rows distinct."""
        return sum(np.sqrt(np.pi + i) * columns[name] for i, name in enumerate(self._varying_names))

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        hashes = np.asarray(self._hash_rows(self.rows))
        return np.sort(hashes), np.argsort(hashes)

    def find_index(self, columns: Mapping[str, Any]) -> Any:
        """Return each row's display index as a float, or NaN if it matches no display."""
        if not self._varying_names:
            return 0.0
        (sorted_hashes, order), hashes = self._sorted_hashes, self._hash_rows(columns)
        index = np.minimum(sorted_hashes.searchsorted(hashes), len(order) - 1)
        return np.where(sorted_hashes[index] == hashes, order[index], np.nan)

    def to_design(self) -> pd.DataFrame:
        """Return the rows with their text columns decoded."""
        texts = {
            name: levels[self.rows[TEXT_COLUMN_CODES[name]].to_numpy(int) - 1]
            for name, levels in self.columns.levels.items()
        }
        return self.rows.drop(columns=[TEXT_COLUMN_CODES[name] for name in texts]).assign(**texts)

    def make_outside_field_error(self, model_name: str) -> InputError:
        """Return the error for a surround that lies entirely outside an observer's field."""
        column = next(n for n in ("inner_diameter", "gap", "diameter") if n in self.columns.names)
        return InputError(
            f"{self.columns.source}: at its largest {column}, the surround lies outside the field "
            f"of {model_name}. Check the unit of the lengths and the period, or exclude those rows "
            "with `where`"
        )
