"""Tensors, autograd and transformer training in the precision that you choose."""

from . import _engine
from ._ambient import autocast, manual_seed, no_grad, scope
from ._commands import Result, compare, diagnose, train
from ._engine import Diverged, InputError
from ._functions import cat, cross_entropy, gelu, linear, matmul, observe, round, silu
from ._tensor import Event, Tensor, tensor

__version__: str = _engine.version

__all__ = [
    "Diverged",
    "Event",
    "InputError",
    "Result",
    "Tensor",
    "autocast",
    "cat",
    "compare",
    "cross_entropy",
    "diagnose",
    "gelu",
    "linear",
    "manual_seed",
    "matmul",
    "no_grad",
    "observe",
    "round",
    "scope",
    "silu",
    "tensor",
    "train",
]

# Tracebacks and pickles then name these by their public place.
for _class in (Diverged, Event, InputError, Result, Tensor):
    _class.__module__ = __name__
