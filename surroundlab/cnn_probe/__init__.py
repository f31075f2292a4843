"""Layers of PyTorch networks as populations. Needs the ``cnn`` extra."""

import lazy_loader

from surroundlab.base.errors import require_extra

require_extra("cnn")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
