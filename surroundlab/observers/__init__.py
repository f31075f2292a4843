"""Load a built-in model or a saved fit as a population, with metadata for its intervals."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
