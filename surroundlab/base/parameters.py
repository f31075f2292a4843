"""Declared parameters, and populations that are built from functions of them or of images."""

import copy
import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from numbers import Real
from typing import Any, Protocol, Self, cast, runtime_checkable

import numpy as np

from surroundlab.base.arrays import Array
from surroundlab.base.errors import InputError, check_choice, check_range
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.population import (
    Field,
    Population,
    Stages,
    Units,
    check_images,
    describe_population,
    get_capabilities,
    get_unit_indices,
)

UNITS = ("", "response", "size", "slope", "gap", "per surround")
_START_FACTOR = 4.0
_OPEN_BOUND = 1e9
"""Stands for an infinite bound, in multiples of the default, so that the solver stays finite."""


@dataclass(frozen=True)
class Parameter:
    """The range of a model's parameter. Omitted ranges follow from its default in the function.

    Parameters
    ----------
    starts
        The range that starting points are drawn from; by default a quarter to four times the
        default. The first start is the default itself.
    bounds
        The allowed range; by default unbounded.
    unit
        What these numbers are multiples of, so that they suit any table: ``response``, the
        largest one, or their range if least squares fits a baseline;
        ``size``, the diameter at which that is nearly reached; ``slope``, the first
        divided by the second; ``gap``, the mean gap; ``per surround``, the reciprocal of the
        highest surround contrast; or ``""`` for absolute numbers.
    small
        The search is linear below this magnitude, and logarithmic above it.
    is_rate
        Whether it is a firing rate, which cannot be negative in a fit to counts.
    value
        Its current value in an image model. `declare_parameters` sets it.
    is_fixed
        For an image model: whether a fit holds it at `value` unless the fit gives it bounds.
    """

    starts: tuple[float, float] | None = None
    bounds: tuple[float, float] | None = None
    unit: str = ""
    small: float | None = None
    is_rate: bool = False
    value: float | None = None
    is_fixed: bool = False

    def __post_init__(self) -> None:
        check_choice("a parameter's unit", self.unit, UNITS)
        for name, limits in (("starts", self.starts), ("bounds", self.bounds)):
            if limits is not None and not (len(limits) == 2 and limits[0] < limits[1]):
                raise InputError(f"a parameter's {name} must be (low, high), not {limits}")

    def completed(self, default: float) -> Parameter:
        """Return a copy whose `starts`, `bounds` and `small` are set, relative to `default`."""
        scale = abs(default) or 1.0
        starts = self.starts
        if starts is None and default == 0:
            starts = -scale, scale
        elif starts is None:
            limits = default / _START_FACTOR, default * _START_FACTOR
            starts = min(limits), max(limits)
        low, high = self.bounds or (-math.inf, math.inf)
        bounds = max(low, -_OPEN_BOUND * scale), min(high, _OPEN_BOUND * scale)
        small = self.small
        if small is None:
            small = low / 1000 if low > 0 else scale / 10
        return replace(self, starts=starts, bounds=bounds, small=small)


@runtime_checkable
class Parametric(Protocol):
    """The capability of a population whose parameters can be set and fitted."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Each parameter by name, with its current ``value``."""

    def with_parameters(self, **values: float) -> Any:
        """Return the same model with other values for some of its `parameters`."""


def get_parameters(model: object) -> Mapping[str, Parameter]:
    """Return the parameters that `model` declares, which are none unless it is `Parametric`."""
    return model.parameters if isinstance(model, Parametric) else {}


def get_values(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Return each parameter's current value by name."""
    return {name: parameter.value for name, parameter in parameters.items()}


def get_numeric_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the keyword arguments of `function` whose defaults are finite numbers."""
    # An annotation may name what only a type checker imports.
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return {
        name: argument.default
        for name, argument in signature.parameters.items()
        if argument.kind is not argument.POSITIONAL_ONLY
        and isinstance(argument.default, Real)
        and not isinstance(argument.default, bool)
        and math.isfinite(argument.default)
    }


@dataclass(frozen=True)
class ModelFactory:
    """A function that builds a population, and the `parameters` that it takes by keyword."""

    build: Callable[..., Any]
    parameters: Mapping[str, Parameter]

    def create_population(self, **values: float) -> Any:
        """Build a `Parametric` population, with `values` replacing the current ones."""
        for name in values:
            check_choice("a parameter", name, self.parameters)
        parameters = {}
        for name, value in (get_values(self.parameters) | values).items():
            check_range(name, value, *self.parameters[name].bounds or (-math.inf, math.inf))
            parameter = self.parameters[name]
            if parameter.is_fixed and isinstance(parameter.value, int) and value == int(value):
                value = int(value)  # The command line and saved fits hold counts as floats.
            parameters[name] = replace(parameter, value=value)
        return replace(self, parameters=parameters).attach_to(self.build(**get_values(parameters)))

    def attach_to(self, population: Population) -> Any:
        """Make `population`, which was built with the current values, `Parametric`."""
        parametric = (
            population if isinstance(population, FactoryMade) else PopulationView(population)
        )
        return parametric.attach_factory(self)

    def extend_fingerprint(self, fingerprint: str) -> str:
        """Combine a fingerprint with the values, since a user's constant one would omit them."""
        return compute_fingerprint(fingerprint, get_values(self.parameters))


class FactoryMade:
    """The implementation of `Parametric` for populations that a `ModelFactory` builds."""

    # Not a dataclass field, so that `dataclasses.replace` gives a copy without stale values.
    _factory: ModelFactory | None = None

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """See `Parametric.parameters`."""
        return {} if self._factory is None else self._factory.parameters

    def with_parameters(self, **values: float) -> Self:
        """See `Parametric.with_parameters`."""
        if not values:
            return self
        if self._factory is None:
            raise InputError(f"{self!r} declares no parameters, so {min(values)} cannot be set")
        return self._factory.create_population(**values)

    def attach_factory(self, factory: ModelFactory) -> Self:
        """Return a copy that records the factory that built it."""
        population = copy.copy(self)
        object.__setattr__(population, "_factory", factory)  # Populations are frozen dataclasses.
        return population


@dataclass(frozen=True)
class FunctionPopulation(FactoryMade):
    """A function from a batch of images to responses ``[image, unit]``, as a population.

    Parameters
    ----------
    function
        Takes images ``[image, row, column]`` in 0..1, with a last axis of red, green and blue if
        the field has color. They are tensors if the field names a device.
    field
        The images' shape, and where in them the units lie.
    labels
        One name for each column of the responses. A single string names a single unit.
    name
        What tables and figures call the population.
    fingerprint
        Text that changes whenever the function's responses do. With one, responses are
        checkpointed, and the function may be called from several threads at once.
    ignores_polarity
        Whether an image and its negative get the same responses, as from a complex cell. Only half
        of a drifting grating's phases are then presented.
    compute_feature_maps
        A function from images of any size to `FeatureMaps`, which `fit_encoding` reads out.

    Examples
    --------
    >>> deviation = lambda images: images.std(axis=(1, 2))[:, None]
    >>> FunctionPopulation(deviation, Field.square(8)).respond(np.full((2, 8, 8), 0.5))
    array([[0.],
           [0.]])
    """

    function: Callable[[Array], Array]
    field: Field
    labels: Sequence[str] = ("0",)
    name: str = "function"
    fingerprint: str | None = None
    ignores_polarity: bool = False
    compute_feature_maps: Callable[[Array], Any] | None = None

    __repr__ = describe_population

    def __post_init__(self) -> None:
        if isinstance(self.labels, str):
            object.__setattr__(self, "labels", (self.labels,))  # The dataclass is frozen.

    def respond(self, images: Array, units: Units = None) -> Array:
        """See `Population.respond`."""
        responses = self.function(check_images(self.field, images))
        if tuple(responses.shape) != (len(images), len(self.labels)):
            raise InputError(
                f"{self.name} returned the shape {list(responses.shape)} for {len(images)} images "
                f"and {len(self.labels)} labels; it must return [image, unit]"
            )
        return responses[:, get_unit_indices(self, units)]

    def attach_factory(self, factory: ModelFactory) -> Self:
        """See `FactoryMade.attach_factory`. The fingerprint then covers the parameters' values."""
        fingerprint = self.fingerprint and factory.extend_fingerprint(self.fingerprint)
        return FactoryMade.attach_factory(replace(self, fingerprint=fingerprint), factory)


@dataclass(frozen=True, eq=False)
class PopulationView(FactoryMade):
    """Any population with its capabilities, under `new_name` or with a factory attached."""

    original: Population
    new_name: str | None = None

    __repr__ = describe_population

    @property
    def name(self) -> str:
        """See `Population.name`."""
        return self.new_name or self.original.name

    @property
    def field(self) -> Field:
        """See `Population.field`."""
        return self.original.field

    @property
    def labels(self) -> Sequence[str]:
        """See `Population.labels`."""
        return self.original.labels

    @property
    def fingerprint(self) -> str | None:
        """See `Population.fingerprint`."""
        fingerprint = self.original.fingerprint
        if fingerprint is None or self._factory is None:
            return fingerprint
        return self._factory.extend_fingerprint(fingerprint)

    @property
    def stages(self) -> Stages | None:
        """See `Staged`."""
        return get_capabilities(self.original).stages

    @property
    def ignores_polarity(self) -> bool:
        """See `PolarityInvariant`."""
        return get_capabilities(self.original).ignores_polarity

    @property
    def unit_groups(self) -> np.ndarray | None:
        """See `Grouped`."""
        return get_capabilities(self.original).unit_groups

    def respond(self, images: Array, units: Units = None) -> Array:
        """See `Population.respond`."""
        return self.original.respond(images, units)


def rename_population(population: Population, name: str) -> Population:
    """Return `population` under another name, which it keeps when its parameters are set."""
    view, parameters = PopulationView(population, name), get_parameters(population)
    if not parameters:
        return view
    return view.attach_factory(ModelFactory(partial(_build_renamed, population, name), parameters))


def _build_renamed(population: Any, name: str, /, **values: float) -> PopulationView:
    return PopulationView(population.with_parameters(**values), name)


def declare_parameters[Function: Callable[..., Any]](
    **parameters: Parameter,
) -> Callable[[Function], Function]:
    """Declare which arguments of a factory are parameters, and their ranges.

    A factory is a function that returns a population. Without this decorator, all of its keyword
    arguments with numeric defaults are parameters.

    Parameters
    ----------
    **parameters
        A `Parameter` for each such argument, which must have a numeric default.

    Returns
    -------
    callable
        A decorator. The decorated factory validates its arguments against their bounds, and its
        populations have ``parameters`` and ``with_parameters(**values)``.

    Examples
    --------
    >>> from surroundlab import Field, FunctionPopulation
    >>> @declare_parameters(exponent=Parameter(bounds=(0.5, 4)))
    ... def power_model(exponent=2.0):
    ...     respond = lambda images: images.std((1, 2))[:, None] ** exponent
    ...     return FunctionPopulation(respond, Field.square(8))
    >>> power_model().with_parameters(exponent=3).parameters["exponent"].value
    3
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        defaults = get_numeric_defaults(function)
        for name in parameters:
            check_choice(f"a parameter of {function.__name__}", name, defaults)
        declared = {name: replace(parameters[name], value=defaults[name]) for name in parameters}

        @wraps(function)
        def create_population(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            values = {name: arguments.pop(name) for name in declared if name in arguments}
            build = partial(_call_undecorated, create_population, **arguments)
            return ModelFactory(build, declared).create_population(**values)

        vars(create_population)["declared_parameters"] = declared
        return cast(Function, create_population)

    return decorate


def _call_undecorated(decorated: Any, /, **arguments: Any) -> Any:
    """Call the function behind a decorator. Only the decorated one can be pickled by its name."""
    return decorated.__wrapped__(**arguments)
