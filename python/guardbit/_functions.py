"""The ops that are not methods. `round` and `matmul` also serve other libraries' arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import numpy as np

from . import _arrays, _numpy
from ._ambient import current, refuse_in_job, seeds_from, under, using
from ._engine import InputError, Values
from ._graph import apply
from ._indexing import classes, whole
from ._tensor import Tensor, operands

Array = TypeVar("Array")


def _exactly(*data: Any, target: str = "fp64") -> list[Tensor]:
    """Arrays are read in place, unless a gradient or an observer could hold them past the call."""
    now = current.get()
    may_borrow = not (
        now.observers or now.job or _numpy.is_tracked([x for x in data if isinstance(x, Tensor)])
    )

    def values(array: Any) -> Values:
        if (lent := _arrays.borrow_on_gpu(array)) is None:
            return _arrays.load(array, target, may_borrow)
        return lent if may_borrow else lent.copy(lent.format)

    return [x if isinstance(x, Tensor) else Tensor._of(values(x)) for x in data]


def _as_given(model: Array, result: Tensor) -> Array:
    return cast(Array, result if isinstance(model, Tensor) else _arrays.like(model, result._values))


def _seeded(seed: int | None) -> AbstractContextManager[None]:
    return using(seeds=current.get().seeds if seed is None else seeds_from(seed))


def _differentiably(function: Callable[..., Tensor], *inputs: Any) -> Any:
    if not any(map(_arrays.is_torch, inputs)):
        raise InputError("differentiable is for PyTorch's tensors. Guardbit's own always are.")
    from .torch._functions import differentiably

    return differentiably(function, *inputs)


def round(
    array: Array, value: Any, *, seed: int | None = None, differentiable: bool = False
) -> Array:
    """Rounds to a format, given as in a recipe: "bf16", "e4m3/stochastic", "e2m1/block32". A dtype
    of PyTorch's or NumPy's will do too.

    Scale blocks lie along the last axis. The result is the same kind of array, in the same dtype
    if that holds every value of the format, and otherwise in float32 or float64.
    Without a `seed`, each call draws new random numbers. A Tensor's gradient passes unchanged,
    and with `differentiable` so does that of a PyTorch tensor.
    """
    if differentiable:
        return cast(Array, _differentiably(lambda x: round(x, value, seed=seed), array))
    value = _arrays.format_of(value, "the format")
    with _seeded(seed):
        return _as_given(array, apply("round", *_exactly(array, target=value), format=value))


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


def _product(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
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
    if b.ndim == 2 and 0 not in a.shape + b.shape:
        c = None if start is None else _expand(start, shape).reshape(height, n)
        return _linear(a.reshape(height, k), b.T, c, b.requires_grad).reshape(shape)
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
    a: Array,
    b: Any,
    precision: Any = None,
    *,
    start: Any = None,
    seed: int | None = None,
    differentiable: bool = False,
) -> Array:
    """start + a @ b as a linear layer computes it, with `a` as the input and `b` as the weight.

    `precision` is a recipe, such as "fp32,matmul=fp16,accumulate=a100"; by default it is that of
    `autocast`, if any. `start` is the accumulator's first value, and broadcasts to the result.
    The result is the kind of array that `a` is, in its dtype if that holds `compute`. A dtype as
    `precision` is the format of the operands. With `differentiable`, PyTorch's backward runs the
    layer's other two products.
    """
    if differentiable:

        def product(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
            return matmul(a, b, precision, start=start, seed=seed)

        return cast(Array, _differentiably(product, a, b, *([] if start is None else [start])))
    if (format := _arrays.dtype_as_format(precision)) is not precision:
        precision = "fp64" if format == "float64" else f"fp32,matmul={format}"
    if precision is not None:
        with under(precision):
            return matmul(a, b, start=start, seed=seed)
    with _seeded(seed):
        result = _product(*_exactly(a, b, *([] if start is None else [start])))
    return _as_given(a, result)


def gelu(input: Tensor, approximate: Literal["tanh", "none"] = "tanh") -> Tensor:
    """By default the tanh form, as in GPT-2. PyTorch's default is "none", the exact one."""
    if approximate not in ("tanh", "none"):
        raise InputError(f'gelu: approximate is {approximate!r}. Give "tanh" or "none".')
    return apply("gelu" if approximate == "tanh" else "exact_gelu", *operands(input))


def silu(input: Tensor) -> Tensor:
    return apply("silu", *operands(input))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, with one rounding."""
    return apply("swiglu", *operands(gate, up))


def add_residual(stream: Tensor, branch: Tensor) -> Tensor:
    """stream + branch, in the recipe's `residual` where `+` would be in its `compute`."""
    return apply("add_residual", *operands(stream, branch))


def where(condition: Any, input: Any, other: Any) -> Tensor:
    """`input` where the condition holds, and `other` elsewhere."""
    truths = Tensor._of(_arrays.load(np.asarray(_arrays.as_numpy(condition) != 0, np.float32)))
    sides = operands(input, other)
    formats = [x.dtype for x in (input, other) if isinstance(x, Tensor)]
    if len(formats) == 1 and not current.get().has_recipe:
        # A number must not make the result wider than the tensor beside it.
        given = zip((input, other), sides, strict=True)
        sides = [x.to(formats[0]) if isinstance(data, int | float) else x for data, x in given]
    return apply("where", truths, *sides)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return apply("dropout", *operands(input), number=p) if training and p != 0 else input


def _as_tokens(x: Tensor) -> Tensor:
    """[..., heads, tokens, size] as the fused ops take it: [all tokens, heads * size]."""
    return x.transpose(-3, -2).reshape(-1, x.shape[-3] * x.shape[-1])


def _as_heads(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.reshape(*shape[:-3], shape[-2], shape[-3], shape[-1]).transpose(-3, -2)


def _require_heads(op: str, *tensors: Tensor) -> None:
    for x in tensors:
        if x.ndim < 3 or 0 in x.shape:
            raise InputError(f"{op}: {list(x.shape)} is not [..., heads, tokens, size].")


def rope(input: Tensor, base: float = 10000.0) -> Tensor:
    """Turns [..., heads, tokens, size] by position. As in Llama, i is paired with i + size / 2."""
    (x,) = operands(input)
    _require_heads("rope", x)
    if x.shape[-1] % 2 != 0 or not 0 < base < math.inf:
        raise InputError(
            f"rope: it needs an even size and a base above 0, not {x.shape[-1]} and {base}."
        )
    return _as_heads(apply("rope", _as_tokens(x), number=base, integers=x.shape[-2:]), x.shape)


def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *, is_causal: bool = False
) -> Tensor:
    """PyTorch's scaled_dot_product_attention, on [..., heads, tokens, size].

    `key` and `value` may have fewer heads, each for a group of the query's. A mask is added to the
    scores, or is True where a query may see a key. `is_causal` alone takes the fused kernel.
    """
    q, k, v = operands(query, key, value)
    _require_heads("attention", q, k, v)
    (heads, tokens, _), (*batch, shared, keys, size) = q.shape[-3:], k.shape
    if (
        is_causal
        and attn_mask is None
        and k.shape == v.shape
        and q.shape == (*batch, heads, keys, size)
    ):
        return _as_heads(
            apply("causal_attention", *map(_as_tokens, (q, k, v)), integers=[tokens, size]), q.shape
        )
    if heads != shared and heads % shared == 0 and k.shape[:-1] == v.shape[:-1]:
        k, v = (
            _expand(x[..., None, :, :], (*batch, shared, heads // shared, *x.shape[-2:])).reshape(
                *batch, heads, *x.shape[-2:]
            )
            for x in (k, v)
        )
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        attn_mask = _arrays.as_numpy(attn_mask)
        if attn_mask.dtype.kind in "iu":
            raise InputError(
                "attention: a mask of integers could mean either. Give truths, or floats to add."
            )
        attn_mask = np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
    if is_causal:
        later = np.triu(np.full((tokens, keys), -np.inf, np.float32), 1)
        attn_mask = later if attn_mask is None else attn_mask + later
    return apply("attention", q, k, v, *operands(*([] if attn_mask is None else [attn_mask])))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return apply("concatenate", *operands(*tensors), integers=[whole(dim)])


def cross_entropy(input: Tensor, target: Any) -> Tensor:
    """The mean loss of [rows, classes] logits, kept wide. A negative target does not count."""
    targets = classes(target)
    counted = int((targets >= 0).sum())
    if targets.ndim != 1 or counted == 0:
        raise InputError("cross_entropy: give a class for each row, at least one not negative.")
    return apply("cross_entropy", *operands(input), number=1 / counted, integers=targets.tolist())


@dataclass(frozen=True)
class Event:
    """One op that has just run."""

    op: str
    phase: Literal["forward", "backward"]
    scope: str
    """The path of the innermost `scope`, or ""."""
    inputs: tuple[Tensor | None, ...]
    """Forward: the inputs, after their casts. Backward: the gradient of the result."""
    outputs: tuple[Tensor | None, ...]
    """Forward: the result. Backward: each input's gradient, or None where none is wanted."""


@contextmanager
def observe(observer: Callable[[Event], object]) -> Iterator[None]:
    """Calls `observer` after each op in the block, and later after that op's gradient.

    Ops that the observer runs follow no recipe, and nothing records or observes them.
    """
    refuse_in_job("observe", "Give train observe=N instead.")

    def tell(seen: Any) -> None:
        phase, op, path, *lists = seen
        inputs, outputs = (tuple(x and Tensor._of(x) for x in values) for values in lists)
        observer(Event(op, phase, path, inputs, outputs))

    with using(observers=(*current.get().observers, tell)):
        yield
