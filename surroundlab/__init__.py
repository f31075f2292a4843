"""Center-surround interactions in images, models, networks and lab data."""

from typing import Any

import lazy_loader

from surroundlab.base.constants import VERSION as __version__  # noqa: F401
from surroundlab.base.references import resolvers

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _resolve_observer_model(source: Any, pixels_per_degree: float | None) -> Any:
    from surroundlab.observer_fitting.observer_model import make_observer_model

    return make_observer_model(source, pixels_per_degree)


# `fitting.fit_table` takes observers as models, and they are built by packages above `fitting`.
resolvers["observer_model"] = _resolve_observer_model
