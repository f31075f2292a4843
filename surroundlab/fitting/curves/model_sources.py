"""What a fit takes as a model: an equation, or an observer that is shown the table's displays."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from surroundlab.base.errors import InputError
from surroundlab.base.references import load_reference, resolvers, split_reference
from surroundlab.data.tables.columns import NEURAL_MEASURES, STIMULI
from surroundlab.data.tables.lab_table import LabTable
from surroundlab.fitting.curves.constraints import Constraints
from surroundlab.fitting.curves.observations import Observations
from surroundlab.models.curves.curve_model import NO_SURROUND, CurveModel
from surroundlab.models.curves.readouts import Readout
from surroundlab.models.equations import CURVE_MODELS, curve_model
from surroundlab.stimuli.designs import LENGTHS, read_text_column

TEXT_COLUMN_CODES = {"layout": "surround_layout", "center_waveform": "center_wave"}
"""A fit reads only numbers, so each of a design's text columns gets one of integer codes."""
CONDITION_CODES = (TEXT_COLUMN_CODES["layout"], TEXT_COLUMN_CODES["center_waveform"])
"""The codes whose text levels are also conditions, and so label the figures."""


class DeferredModel(NamedTuple):
    """An observer's model, in two steps.

    `template` has what the table's columns determine. `build` presents the displays, and returns
    the whole model with a note on its method. That is slow, so it follows all checks of the table.
    """

    template: CurveModel
    build: Callable[[Observations, Constraints], tuple[CurveModel, str]]


class ImageModel(Protocol):
    """An observer that is to be fitted."""

    @property
    def name(self) -> str:
        """What tables and figures call it."""

    @property
    def source(self) -> dict[str, Any] | None:
        """The arguments that load it again, if there are any."""

    def plan_model(self, table: LabTable, readout: Readout) -> DeferredModel:
        """Find the columns that it reads. Raises `InputError` if the table cannot be drawn."""


def is_equation(source: Any) -> bool:
    """Return whether `source` is or names a function of a table's columns."""
    if isinstance(source, str) and (
        "@" in source and not Path(source.rpartition(":")[0]).is_file()
    ):
        return False  # A layer, or a saved fit with its factory.
    if split_reference(source):
        return not is_factory(load_reference(source))
    if isinstance(source, str):
        return source.lower() in (*CURVE_MODELS, NO_SURROUND)
    return callable(source) and not is_factory(source)


def is_factory(source: Any) -> bool:
    """Return whether `source` is a function that needs no argument and takes no stimulus column."""
    if isinstance(source, CurveModel) or not callable(source):
        return False
    try:
        signature = inspect.signature(source, annotation_format=Format.FORWARDREF)
    except ValueError:  # A built-in function may have no signature.
        return False
    return not any(
        argument.name in STIMULI
        or (argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD)
        for argument in signature.parameters.values()
    )


def resolve_models(
    models: Any, pixels_per_degree: float | None = None
) -> list[CurveModel | ImageModel]:
    """Return each distinct model, except the no-surround control, which every fit adds."""
    if models is None:
        return []
    is_list = isinstance(models, Sequence | np.ndarray) and not isinstance(models, str)
    resolved: dict[str, tuple[Any, CurveModel | ImageModel]] = {}
    for source in models if is_list else [models]:
        if isinstance(source, str) and source.lower() == NO_SURROUND:
            continue
        if is_equation(source):
            model: Any = curve_model(source)
            identity = model.function
        else:
            model = resolvers["observer_model"](source, pixels_per_degree)
            identity = model.source or source
        first_identity, _ = resolved.setdefault(model.name, (identity, model))
        if first_identity != identity or model.name == NO_SURROUND:
            raise InputError(
                f"two models are named {model.name}; rename your function, or name it with "
                "models.equation(function, name=...)"
            )
    return [model for _, model in resolved.values()]


def get_text_levels(table: LabTable) -> dict[str, np.ndarray]:
    """Return the sorted levels of each text column of a design. Their codes start at 1."""
    return {
        name: np.unique(read_text_column(table, name))
        for name in TEXT_COLUMN_CODES
        if name in table.rows
    }


def add_default_diameter(table: LabTable, readout: Readout) -> LabTable:
    """Add a diameter for a surrounded center that has none, with a note that says so.

    A model's summation field would not do: it is smaller than the filter, which the surround would
    then drive.
    """
    rows, lengths = table.rows, set(LENGTHS) & set(table.rows)
    if "diameter" in rows or "surround_contrast" not in rows:
        return table
    if lengths - {"period"} or (lengths and readout.measure in NEURAL_MEASURES):
        size = "each unit's summation field"
    elif readout.measure in NEURAL_MEASURES:
        rows, size = rows.assign(diameter=1.0), "1, so that the fitted period sets its size"
    else:
        period = table.parse_numbers("period") if lengths else 1.0
        rows, size = rows.assign(diameter=3 * period, period=period), "3 periods"
    note = f"The table has no diameter, so it is taken as {size}. Set it with `derive`."
    return replace(table, rows=rows, notes=(*table.notes, note))


def encode_text_columns(table: LabTable) -> LabTable:
    """Add the columns `TEXT_COLUMN_CODES`."""
    numbers = {
        TEXT_COLUMN_CODES[name]: 1.0 + levels.searchsorted(read_text_column(table, name))
        for name, levels in get_text_levels(table).items()
    }
    return replace(table, rows=table.rows.assign(**numbers))
