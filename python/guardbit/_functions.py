"""The ops that are not methods. `round` and `matmul` also serve other libraries' arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from . import _arrays
from ._ambient import current, seeds_from, under, using
from ._engine import InputError
from ._tensor import Event, Tensor, apply, indices, operands, whole

Array = TypeVar("Array")


def _exactly(data: Any, target: str = "fp64") -> Tensor:
    return data if isinstance(data, Tensor) else Tensor._of(_arrays.load(data, target))


def _as_given(model: Array, result: Tensor) -> Array:
    return cast(Array, result if isinstance(model, Tensor) else _arrays.like(model, result._values))


def _seeded(seed: int | None) -> AbstractContextManager[None]:
    return using(seeds=current.get().seeds if seed is None else seeds_from(seed))


def round(array: Array, value: str, *, seed: int | None = None) -> Array:
    """Rounds to a format, given as in a recipe: "bf16", "e4m3/stochastic", "e2m1/block32".

    Scale blocks lie along the last axis. The result is the same kind of array, in the same dtype
    if that holds every value of the format, and otherwise in float32 or float64.
    Without a `seed`, each call draws new random numbers. A Tensor's gradient passes unchanged.
    """
    value = _arrays.text_of(value, "the format")
    with _seeded(seed):
        return _as_given(array, apply("round", _exactly(array, value), format=value))


def _linear(x: Tensor, weight: Tensor, start: Tensor | None, trained: bool) -> Tensor:
    inputs = (x, weight) if start is None else (x, weight, start)
    return apply("linear" if trained else "frozen_linear", *inputs)


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """input @ weight.T + bias as a model's linear layer computes it, with one rounding at the end.

    Under `autocast`, a weight that does not require a gradient is first rounded to `frozen`.
    """
    x, w, *start = operands(input, weight, *([] if bias is None else [bias]))
    if w.ndim == 2 and 0 in w.shape:
        return _product(x, w.T, start[0] if start else None)
    return _linear(x, w, start[0] if start else None, w.requires_grad)


def _expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else apply("broadcast_to", x, integers=shape)


def _product(a: Tensor, b: Tensor, start: Tensor | None) -> Tensor:
    """The shapes are NumPy's. Each matrix of `b` is the weight of one layer."""
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        fits = a.shape[-1] == b.shape[-min(2, b.ndim)]
    except (ValueError, IndexError):
        fits = False
    if not fits:
        raise InputError(
            f"matmul: {list(a.shape)} x {list(b.shape)} is not [..., m, k] x [..., k, n]."
        )
    rows, columns = a.shape[-2:-1], b.shape[-1:] * (b.ndim > 1)
    shape, k, n = batch + rows + columns, a.shape[-1], math.prod(columns)
    layers = math.prod(batch) if b.ndim > 2 else 1
    height = math.prod(rows if b.ndim > 2 else batch + rows)
    x = _expand(a, (*batch, *rows, k)).reshape(layers, height, k)
    w = (_expand(b, (*batch, k, n)) if b.ndim > 2 else b).reshape(layers, k, n)
    c = None if start is None else _expand(start, shape).reshape(layers, height, n)
    if 0 in a.shape + b.shape:
        return (x @ w if c is None else x @ w + c).reshape(shape)
    parts = [
        _linear(x[i], w[i].T, None if c is None else c[i], b.requires_grad) for i in range(layers)
    ]
    return (cat(parts) if layers > 1 else parts[0]).reshape(shape)


def matmul(
    a: Array, b: Any, precision: str | None = None, *, start: Any = None, seed: int | None = None
) -> Array:
    """start + a @ b as a linear layer computes it, with `a` as the input and `b` as the weight.

    `precision` is a recipe, such as "fp32,matmul=fp16,accumulate=a100"; by default it is that of
    `autocast`, if any. `start` is the accumulator's first value, and broadcasts to the result.
    The result is the kind of array that `a` is, in its dtype if that holds `compute`.
    """
    if precision is not None:
        with under(precision):
            return matmul(a, b, start=start, seed=seed)
    with _seeded(seed):
        result = _product(_exactly(a), _exactly(b), None if start is None else _exactly(start))
    return _as_given(a, result)


def gelu(input: Tensor) -> Tensor:
    """The tanh form, as in GPT-2."""
    return apply("gelu", *operands(input))


def silu(input: Tensor) -> Tensor:
    return apply("silu", *operands(input))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return apply("concatenate", *operands(*tensors), integers=[whole(dim)])


def cross_entropy(input: Tensor, target: Any) -> Tensor:
    """The mean loss of [rows, classes] logits, kept wide. A negative target does not count."""
    targets = indices(target)
    counted = int((targets >= 0).sum())
    if targets.ndim != 1 or counted == 0:
        raise InputError("cross_entropy: give a class for each row, at least one not negative.")
    return apply("cross_entropy", *operands(input), number=1 / counted, integers=targets.tolist())


@contextmanager
def observe(observer: Callable[[Event], object]) -> Iterator[None]:
    """Calls `observer` after each op in the block, and later after that op's gradient.

    Ops that the observer runs follow no recipe, and nothing records or observes them.
    """
    with using(observers=(*current.get().observers, observer)):
        yield
