"""Tensors, autograd and training in the precision that you choose."""

import importlib as _importlib

from . import _engine, nn
from ._ambient import autocast, manual_seed, no_grad, scope
from ._commands import (
    Result,
    bench,
    compare,
    diagnose,
    eval,
    formats,
    generate,
    lesson,
    merge,
    plan,
    replay,
    rows,
    samples,
    selftest,
    tokenize,
    train,
)
from ._engine import Diverged, InputError
from ._formats import define_format
from ._functions import (
    Event,
    add_residual,
    attention,
    cat,
    cross_entropy,
    dropout,
    gelu,
    linear,
    matmul,
    observe,
    rope,
    round,
    silu,
    swiglu,
    where,
)
from ._tensor import Tensor, tensor
from .nn._built_in import load
from .nn._function import Function
from .nn._optimizer import Optimizer
from .nn._rule import Rule

__version__: str = _engine.version

__all__ = [
    "Diverged",
    "Event",
    "Function",
    "InputError",
    "Optimizer",
    "Result",
    "Rule",
    "Tensor",
    "add_residual",
    "attention",
    "autocast",
    "bench",
    "cat",
    "compare",
    "cross_entropy",
    "define_format",
    "diagnose",
    "dropout",
    "eval",
    "formats",
    "gelu",
    "generate",
    "lesson",
    "linear",
    "load",
    "manual_seed",
    "matmul",
    "merge",
    "nn",
    "no_grad",
    "observe",
    "plan",
    "replay",
    "rope",
    "round",
    "rows",
    "samples",
    "scope",
    "selftest",
    "silu",
    "swiglu",
    "tensor",
    "tokenize",
    "train",
    "where",
]


def __getattr__(name: str) -> object:
    # It imports PyTorch, so it waits until it is asked for.
    if name == "torch":
        return _importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Tracebacks and pickles then name these by their public place.
for _class in (Diverged, Event, Function, InputError, Optimizer, Result, Rule, Tensor):
    _class.__module__ = __name__
