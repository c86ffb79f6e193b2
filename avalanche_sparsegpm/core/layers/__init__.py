"""The layer kinds, one per module, and their common matrix representation."""

from importlib import import_module
from pkgutil import iter_modules

from .matrix import (
    INPUTS_FIRST,
    NO_BIAS,
    OUTPUTS_FIRST,
    PER_UNIT,
    STACKED_INPUTS_FIRST,
    STACKED_OUTPUTS_FIRST,
    Layer,
    LayerMatrix,
    Layout,
    append_ones_column,
)
from .registry import LayerKind, Observer, Product, StackedProduct, get_layer_kind, register

__all__ = [
    "INPUTS_FIRST",
    "NO_BIAS",
    "OUTPUTS_FIRST",
    "PER_UNIT",
    "STACKED_INPUTS_FIRST",
    "STACKED_OUTPUTS_FIRST",
    "Layer",
    "LayerKind",
    "LayerMatrix",
    "Layout",
    "Observer",
    "Product",
    "StackedProduct",
    "append_ones_column",
    "get_layer_kind",
    "register",
]

for _file in iter_modules(__path__):  # each kind registers itself
    import_module(f"{__name__}.{_file.name}")
