"""`guardbit.round` and `guardbit.matmul` inside PyTorch's autograd."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _arrays
from .._ambient import using
from .._tensor import Tensor, tensor


def _copied(x: torch.Tensor, requires_grad: bool = False) -> Tensor:
    lent = _arrays.borrow_on_gpu(x)
    data = x if lent is None else Tensor._of(lent.copy(lent.format))
    return tensor(data, requires_grad=requires_grad)


class _OnTheEngine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: torch.Tensor) -> Any:
        wanted = zip(inputs, ctx.needs_input_grad[1:], strict=True)
        ctx.inputs = [_copied(x, is_wanted) for x, is_wanted in wanted]
        ctx.likes = [x.new_empty(0) for x in inputs]
        with using(recording=True):
            ctx.result = function(*ctx.inputs)
        return _arrays.like(inputs[0], ctx.result._values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        ctx.result.backward(_copied(dy))
        return None, *(
            None if x.grad is None else _arrays.like(like, x.grad._values)
            for x, like in zip(ctx.inputs, ctx.likes, strict=True)
        )


def differentiably(function: Callable[..., Tensor], *inputs: Any) -> Any:
    """Runs a function of Guardbit's tensors on PyTorch's, and its gradient too."""
    return _OnTheEngine.apply(function, *map(torch.as_tensor, inputs))
