"""PyTorch's tensors as the engine sees them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .. import _arrays, _engine

FORMATS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
DTYPES = {name: dtype for dtype, name in FORMATS.items()}
HALVES = (torch.float16, torch.bfloat16)


def borrow(x: torch.Tensor) -> _engine.Values:
    """On the CPU, the same memory. From any other device, a copy."""
    x = x.cpu().resolve_neg()
    # Weights that are mapped from a file can start at any byte.
    return _engine.borrow(to_dlpack(x.clone() if x.data_ptr() % x.element_size() else x))


def home_of(x: torch.Tensor) -> torch.device:
    """Where the engine can work on x: on its GPU, or else on the CPU."""
    return x.device if _arrays.gpu_of(x) is not None else torch.device("cpu")


def borrow_at_home(x: torch.Tensor) -> _engine.Values:
    """Drop the result before PyTorch reads what the engine has written."""
    return _arrays.borrow_on_gpu(x) or borrow(x)


def floats_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The dense floating tensors among an op's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in FORMATS and value.layout is torch.strided and not value.is_nested:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += floats_in(value)
    return found


def each_float(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """An op's arguments or results, with each floating tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.dtype in FORMATS else value
    if isinstance(value, dict):
        return {name: each_float(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [each_float(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def parameter_behind(x: torch.Tensor) -> torch.Tensor | None:
    """The parameter that x is, or is a view of."""
    base = x if x._base is None else x._base
    return base if isinstance(base, torch.nn.Parameter) else None
