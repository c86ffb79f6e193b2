"""Gradient projection and sparsity for continual learning, as Avalanche plugins.

The names in `__init__.pyi` are imported lazily, so that the command line starts quickly and the
torch-only core never imports Avalanche.
"""

import lazy_loader

from .formats.aliases import install_alias_importer

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

install_alias_importer()
