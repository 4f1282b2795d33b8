"""NumPy's functions, when they are given a tensor. None may cut it off from its gradient unseen."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ._ambient import current
from ._engine import InputError


class Operand(ABC):
    """What this module needs of a tensor."""

    __slots__ = ()

    @property
    @abstractmethod
    def requires_grad(self) -> bool: ...

    @abstractmethod
    def numpy(self) -> Any: ...


def is_tracked(data: Any) -> bool:
    """Whether it is, or holds, a tensor whose gradient is being recorded."""
    if isinstance(data, list | tuple):
        return any(is_tracked(item) for item in data if not isinstance(item, float | int))
    return isinstance(data, Operand) and data.requires_grad and current.get().recording


def call(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Calls a NumPy function on copies, unless its result would need the gradient that it loses."""

    def plain(data: Any) -> Any:
        if type(data) in (list, tuple):
            return type(data)(map(plain, data))
        return data.numpy() if isinstance(data, Operand) else data

    has_gradient = is_tracked([*args, *options.values()])
    out = options.get("out")
    if any(isinstance(x, Operand) for x in (out if isinstance(out, tuple) else [out])):
        raise InputError("NumPy cannot write into a Guardbit tensor.")
    if out is None or not has_gradient:
        result = function(*plain(args), **{key: plain(value) for key, value in options.items()})
        parts = result if isinstance(result, list | tuple) else [result]
        kinds = {x.dtype.kind for x in parts if isinstance(x, np.ndarray | np.generic)}
        if not has_gradient or "f" not in kinds:
            return result
    raise InputError(
        f"numpy.{function.__name__} would cut this tensor off from its gradient. Use the tensor's "
        "own methods, or .detach() if no gradient is wanted."
    )
