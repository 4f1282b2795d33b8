"""Modules and layers, with PyTorch's names, shapes and paths."""

from ._layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm
from ._module import Module, ModuleList, Parameter

__all__ = [
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
]

# Tracebacks and pickles then name these by their public place.
for _name in __all__:
    globals()[_name].__module__ = __name__
