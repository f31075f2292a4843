"""User constraints on a fit's parameters: fixed values, bounds and sharing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from surroundlab.base.errors import InputError
from surroundlab.models.curves.curve_model import CurveModel
from surroundlab.models.equations import is_built_in


@dataclass(frozen=True)
class Constraints:
    """Constraints by parameter name. A key ``model.name`` applies to that model only."""

    fix: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    share: Collection[str] = ()
    per_condition: Collection[str] | None = None

    def __post_init__(self) -> None:
        for name, value in self.fix.items():
            if not np.isfinite(value) or name in self.bounds:
                raise InputError(f"{name} in `fix` must be finite and not in `bounds`; got {value}")
        for name, bounds in self.bounds.items():
            if np.shape(bounds) != (2,) or not bounds[0] < bounds[1]:
                raise InputError(f"bounds of {name} must be (low, high), low < high; got {bounds}")

    def validate_for_models(self, models: Sequence[CurveModel]) -> None:
        """Raise `InputError` for an unknown or ambiguous name, or an invalid value."""
        for name in (*self.fix, *self.bounds, *self.share, *(self.per_condition or ())):
            owners = [model for model in models if _resolve_names([name], model)]
            if not owners:
                listings = [f"{model.name} has {', '.join(model.parameters)}" for model in models]
                raise InputError(f"no parameter is named {name!r}: {'; '.join(listings)}")
            # A name denotes the same parameter in two built-in models if its bounds are equal.
            declarations = [model.parameters for model in owners if is_built_in(model)]
            if len({declared[name].bounds for declared in declarations if name in declared}) > 1:
                options = " or ".join(f"{model.name}.{name}" for model in owners)
                raise InputError(f"{name} is ambiguous between these models; write {options}")
        for model in models:
            if model.choice and (shared := _resolve_names(self.share, model)):
                raise InputError(
                    f"{model.name} chooses a unit for each fit, so it cannot share {min(shared)}; "
                    "set it in `fix`, or share it for another model only, as MODEL.NAME"
                )
        for model in models:
            self.select_for_model(model)._check_limits(model)

    def _check_limits(self, model: CurveModel) -> None:
        """Check that values lie in the range for which an observer's responses are tabulated."""
        for name in model.limited:
            low, high = model.parameters[name].bounds or (-np.inf, np.inf)
            for value in [self.fix[name]] if name in self.fix else self.bounds.get(name, ()):
                if np.isfinite(value) and not low <= value <= high:
                    raise InputError(
                        f"{name} of {model.name} must lie from {low:g} to {high:g}; got {value:g}"
                    )
        if model.choice is None:
            return
        is_invalid_unit = model.choice in self.fix and self.fix[model.choice] not in model.options
        if is_invalid_unit or model.choice in self.bounds:
            raise InputError(
                f"{model.choice} of {model.name} can only be fixed, at a unit that responds to the "
                "table's stimuli; to restrict the candidates, set the observer's `units`"
            )

    def select_for_model(self, model: CurveModel) -> Constraints:
        """Return the constraints that apply to `model`, keyed by unqualified parameter names."""
        per_condition = self.per_condition
        if per_condition:
            # If every name belongs to another model, this one keeps its default list.
            per_condition = tuple(_resolve_names(per_condition, model).values()) or None
        return Constraints(
            {name: self.fix[key] for key, name in _resolve_names(self.fix, model).items()},
            {name: self.bounds[key] for key, name in _resolve_names(self.bounds, model).items()},
            tuple(_resolve_names(self.share, model).values()),
            per_condition,
        )

    def derive_for_control(self, control: CurveModel, models: Sequence[CurveModel]) -> Constraints:
        """Return constraints that leave the no-surround `control` as free as the other `models`.

        They are copied from the first model in which `control` is nested, or else from the first
        model's baseline and readout parameters.
        """
        parents = [model for model in models if _is_nested(control, model)]
        source = parents[0] if parents else models[0]
        name_map = {name: name for name in (control.parameters if parents else control.nuisances)}
        if source.baseline is not None and control.baseline is not None:
            name_map[source.baseline] = control.baseline
        inherited = self.select_for_model(source)
        per_condition = inherited.per_condition if parents else None
        if per_condition is not None:
            per_condition = tuple(name for name in per_condition if name in name_map)
        elif control.gain and source.gain in (inherited.per_condition or ()):
            per_condition = (control.gain,)
        # A model that lacks a parameter escapes its constraint, and would beat a control under it.
        name_map = {
            name: control_name
            for name, control_name in name_map.items()
            if name == source.baseline or all(name in model.parameters for model in models)
        }
        return Constraints(
            {name_map[name]: value for name, value in inherited.fix.items() if name in name_map},
            {name_map[name]: pair for name, pair in inherited.bounds.items() if name in name_map},
            tuple(name_map[name] for name in inherited.share if name in name_map),
            per_condition,
        )


def _is_nested(control: CurveModel, model: CurveModel) -> bool:
    return model.gain == control.gain and set(control.parameters) <= set(model.parameters)


def _resolve_names(keys: Collection[str], model: CurveModel) -> dict[str, str]:
    """Map each key that names a parameter of `model` to that name without its ``model.`` prefix."""
    stripped = {key: key.removeprefix(f"{model.name}.") for key in keys}
    return {key: name for key, name in stripped.items() if name in model.parameters}
