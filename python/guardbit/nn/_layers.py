"""The layers. Each starts as PyTorch's does, from the numbers of `guardbit.manual_seed`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _engine
from .._ambient import Reach, current, next_seed
from .._engine import InputError
from .._functions import dropout
from .._graph import apply
from .._indexing import classes, whole
from .._tensor import Tensor, operands
from ._module import Module, Parameter


def _sizes(*given: int) -> list[int]:
    if any(whole(size) < 1 for size in given):
        raise InputError(f"a layer's sizes are {list(given)}, and must be at least 1.")
    return list(given)


def _drawn(shape: list[int], deviation: float = 0, bound: float = 0) -> Parameter:
    return Parameter(Tensor._of(_engine.draw(shape, deviation, bound, next_seed())))


def _place(layer: Module, device: str) -> None:
    for p in layer.parameters():
        p._values = p._values.on(str(device))


def _loaded(weight: Tensor, reach: Reach = Reach.NONE) -> Tensor:
    """In the format that a run would hold it in."""
    if weight._values.is_parameter or not current.get().has_recipe:
        return weight
    return apply("as_loaded", weight, number=weight.requires_grad, integers=[reach])


class Linear(Module):
    """x @ weight.T + bias.

    With `logits=True` it is a model's head: its result is in the recipe's `logits`, and a scaled
    format such as int8 reaches it only through a glob.
    """

    _weight_reach = Reach.ALWAYS

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        logits: bool = False,
        device: str = "cpu",
    ) -> None:
        self.in_features, self.out_features = _sizes(in_features, out_features)
        bound = 1 / math.sqrt(in_features)
        self.weight = _drawn([out_features, in_features], bound=bound)
        self.bias = _drawn([out_features], bound=bound) if bias else None
        if logits:
            self._reach = self._weight_reach = Reach.NAMED
        _place(self, device)

    def forward(self, input: Any) -> Tensor:
        inputs = operands(input, self.weight, *([] if self.bias is None else [_loaded(self.bias)]))
        op = "linear" if inputs[1].requires_grad else "frozen_linear"
        return apply(op, *inputs, integers=[1] * (self._reach == Reach.NAMED))


class Embedding(Module):
    """The row of `weight` for each id, in the recipe's `residual`."""

    _weight_reach = Reach.NAMED

    def __init__(self, num_embeddings: int, embedding_dim: int, *, device: str = "cpu") -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = _drawn(_sizes(num_embeddings, embedding_dim), deviation=1)
        _place(self, device)

    def forward(self, input: Any) -> Tensor:
        ids = classes(input)
        rows = apply(
            "embedding",
            _loaded(self.weight, Reach.NAMED),
            integers=ids.astype("i8").ravel().tolist(),
        )
        return rows.reshape(*ids.shape, rows.shape[1])


class _Norm(Module):
    def __init__(self, shape: int | Sequence[int], eps: float, has_weight: bool) -> None:
        self.normalized_shape = tuple(
            _sizes(*shape) if isinstance(shape, Sequence) else _sizes(shape)
        )
        self.eps = eps
        self.weight = Parameter(np.ones(self.normalized_shape, np.float32)) if has_weight else None

    def _normalise(self, op: str, input: Any, *bias: Tensor) -> Tensor:
        shape = self.normalized_shape
        x, gain = operands(
            input, np.ones(shape, np.float32) if self.weight is None else self.weight
        )
        if x.shape[-len(shape) :] != shape:
            raise InputError(f"{op}: an input of {list(x.shape)} does not end in {list(shape)}.")
        # An expert that no token has chosen gets no rows.
        if 0 in x.shape:
            return x * gain
        weights = [_loaded(weight) for weight in (gain, *bias)]
        if len(shape) == 1:
            return apply(op, x, *weights, number=self.eps)
        rows = x.reshape(-1, math.prod(shape))
        return apply(op, rows, *(w.reshape(-1) for w in weights), number=self.eps).reshape(x.shape)


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: str = "cpu",
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        zeros = np.zeros(self.normalized_shape, np.float32)
        self.bias = Parameter(zeros) if elementwise_affine and bias else None
        _place(self, device)

    def forward(self, input: Any) -> Tensor:
        return self._normalise("layer_norm", input, *([] if self.bias is None else [self.bias]))


class RMSNorm(_Norm):
    """By default `eps` is fp32's machine epsilon, under every recipe."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: str = "cpu",
    ) -> None:
        super().__init__(normalized_shape, 2.0**-23 if eps is None else eps, elementwise_affine)
        _place(self, device)

    def forward(self, input: Any) -> Tensor:
        return self._normalise("rms_norm", input)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
