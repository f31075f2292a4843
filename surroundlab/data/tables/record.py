"""The record of the files, variables, columns and rows that `read_table` used or excluded."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from surroundlab.data.tables.columns import normalize_name

type Kind = Literal["file", "variable", "column", "row"]
_MAX_LISTED_ITEMS = 10
_MAX_LISTED_SOURCES = 3


class Entry(NamedTuple):
    """Names or row numbers of one `kind` that were used, or that were excluded for one `cause`.

    `source` is their file, sheet or melted column, and is empty if there is only one. The cause of
    used items is empty. `is_reported` is false for items that hold no data, such as blank rows.
    """

    kind: Kind
    source: str
    items: Collection[Any]
    cause: str = ""
    is_reported: bool = False


@dataclass(eq=False)
class ReadingRecord:
    """Lists each file, variable, column and row of the input once, as used or as excluded.

    `remarks` are messages about data that were used.
    """

    entries: list[Entry] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def use(self, kind: Kind, items: Iterable[Any]) -> None:
        """Record that `items` were used."""
        self._add_entries(kind, items, "", False)

    def exclude(
        self, kind: Kind, items: Iterable[Any], cause: str, *, is_reported: bool = True
    ) -> None:
        """Record that `items` were excluded. `cause` completes a phrase such as "Rows that"."""
        self._add_entries(kind, items, cause, is_reported)

    def _add_entries(self, kind: Kind, items: Iterable[Any], cause: str, is_reported: bool) -> None:
        groups: dict[Any, Collection[Any]]
        if isinstance(items, pd.MultiIndex):  # Rows, as (source, number).
            numbers = items.get_level_values(1).to_numpy()
            indices = pd.Series(numbers).groupby(items.codes[0], sort=False).indices
            groups = {items.levels[0][code]: numbers[rows] for code, rows in indices.items()}
        else:
            groups = {"": items.to_numpy() if isinstance(items, pd.Index) else list(items)}
        self.entries += [
            Entry(kind, source, group, cause, is_reported)
            for source, group in groups.items()
            if len(group)
        ]

    def retract_column(self, header: object, cause: str) -> None:
        """Exclude the column `header` from every source in which it is recorded as used."""
        key = normalize_name(header, whole=True)
        for index, entry in enumerate(list(self.entries)):
            if entry.kind == "column" and not entry.cause:
                matches = [name for name in entry.items if normalize_name(name, whole=True) == key]
                if matches:
                    remaining = [name for name in entry.items if name not in matches]
                    self.entries[index] = entry._replace(items=remaining)
                    self.entries.append(Entry("column", entry.source, matches, cause, True))

    def extend(self, other: ReadingRecord, source: str) -> None:
        """Append `other`, the record of the single file or sheet `source`."""
        self.entries += [entry._replace(source=source) for entry in other.entries]
        self.remarks += other.remarks

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each item, with the columns kind, source, item and cause."""
        rows = [
            (entry.kind, entry.source, item, entry.cause)
            for entry in self.entries
            for item in entry.items
        ]
        return pd.DataFrame(rows, columns=["kind", "source", "item", "cause"], dtype=object)

    def format_notes(self) -> list[str]:
        """Return one sentence for each reported cause of exclusion, followed by the remarks."""
        groups: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.entries:
            if entry.is_reported:
                groups.setdefault((entry.kind, entry.cause), []).append(entry)
        notes = []
        for (kind, cause), entries in groups.items():
            items_by_source: dict[str, list[Any]] = {}
            for entry in entries:
                items_by_source.setdefault(entry.source, []).extend(entry.items)
            count = sum(len(entry.items) for entry in entries)
            examples = [
                format_items(items) + (f" of {source}" if source else "")
                for source, items in list(items_by_source.items())[:_MAX_LISTED_SOURCES]
            ]
            text = "; ".join(examples + ["…"] * (len(items_by_source) > _MAX_LISTED_SOURCES))
            notes.append(f"{kind.capitalize()}s {cause} were excluded ({count:,}): {text}.")
        return [*notes, *dict.fromkeys(self.remarks)]


def format_items(items: Collection[Any]) -> str:
    """Join the first few `items` for a message."""
    texts = list(map(str, np.fromiter(items, object, min(len(items), _MAX_LISTED_ITEMS))))
    return ", ".join(texts + ["…"] * (len(items) > _MAX_LISTED_ITEMS))
