"""Linear layers and convolutions under `matmul`, `accumulate` and `frozen`, on the engine."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ... import _engine
from ..._engine import InputError
from .._memory import HALVES, borrow_at_home, floats_in, home_of, parameter_behind
from .casts import autocast_dtype
from .halves import library

library.define(
    "layer_product(Tensor left, Tensor right, Tensor? bias, str recipe, str path, str phase, "
    "bool is_frozen, int seed, ScalarType dtype) -> Tensor"
)
_parsed = functools.lru_cache(64)(_engine.Recipe)


def _layer_product(
    left: torch.Tensor,
    right: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: str,
    path: str,
    phase: str,
    is_frozen: bool,
    seed: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows, columns = left.shape[phase == "wgrad"], right.shape[phase != "forward"]
    if left.numel() == 0 or right.numel() == 0:
        return left.new_zeros(rows, columns, dtype=dtype) + (0 if bias is None else bias.to(dtype))
    out = torch.empty(rows, columns, dtype=dtype, device=home_of(left))
    addend = None if bias is None else borrow_at_home(bias)
    operands = borrow_at_home(left), borrow_at_home(right), addend
    _engine.layer_product(
        _parsed(recipe), path, phase, *operands, is_frozen, seed, borrow_at_home(out)
    )
    return out.to(left.device)


library.impl("layer_product", _layer_product, "CompositeExplicitAutograd")


class Layer(NamedTuple):
    """One use of a weight."""

    recipe: str
    path: str
    is_frozen: bool
    seed: int
    compute: torch.dtype

    def product(self, phase: str, left: Any, right: Any, bias: Any, dtype: torch.dtype) -> Any:
        is_frozen = self.is_frozen and phase != "wgrad"
        how = (self.recipe, self.path, phase, is_frozen, self.seed, dtype)
        return torch.ops.guardbit.layer_product.default(left, right, bias, *how)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
        ctx.layer, ctx.dtypes = layer, (x.dtype, None if bias is None else bias.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return layer.product("forward", x, weight, bias, layer.compute)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Any) -> Any:
        (x, weight), layer, wanted = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        return (
            layer.product("dgrad", dy, weight, None, ctx.dtypes[0]) if wanted[0] else None,
            layer.product("wgrad", dy, x, None, weight.dtype) if wanted[1] else None,
            dy.sum(0).to(ctx.dtypes[1]) if wanted[2] else None,
            None,
        )


def _rows_by(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    return _Linear.apply(x, weight if layer.is_frozen else weight.to(layer.compute), bias, layer)


def linear(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    if weight.ndim == 1:
        return linear(x, weight[None], bias, layer)[..., 0]
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"linear: {list(x.shape)} does not fit a weight of {list(weight.shape)}."
        )
    rows = x.to(layer.compute).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    is_start = bias is not None and bias.shape == weight.shape[:1]
    y = _rows_by(rows, weight, bias if is_start else None, layer)
    y = y.reshape(*x.shape[:-1], len(weight))
    return y if is_start or bias is None else y + bias.to(y.dtype)


def convolution(layer: Layer, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    """Each patch of the input is a row of a linear layer, with the channel as its slowest axis."""
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    size = weight.shape[2:]
    axes = len(size)
    stride, padding, dilation, output_padding = (
        list(values) * (axes // len(values))
        for values in (stride, padding, dilation, output_padding)
    )
    spans = [step * (taps - 1) + 1 for step, taps in zip(dilation, size, strict=True)]
    # Patches overlap. Their gradients are summed wide, and rounded once by this cast.
    x = x.to(layer.compute).to(torch.promote_types(layer.compute, torch.float32))
    margins = [(margin, margin) for margin in padding]
    if is_transposed:
        # The same as a plain convolution, by the mirrored kernel, of the input spread out.
        lengths = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True)]
        spread = x.new_zeros(*x.shape[:2], *lengths)
        spread[(..., *(slice(None, None, step) for step in stride))] = x
        x, stride = spread, [1] * axes
        margins = [
            (span - 1 - margin, span - 1 - margin + more)
            for span, margin, more in zip(spans, padding, output_padding, strict=True)
        ]
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, 2 + axes)))
    x = functional.pad(x, [side for margin in reversed(margins) for side in margin])
    for axis in range(axes):
        x = x.unfold(2 + axis, spans[axis], stride[axis])[..., :: dilation[axis]]
    x = x.movedim(1, 1 + axes)  # [batch, *places, channels, *taps]
    patches = x.reshape(math.prod(x.shape[: 1 + axes]), groups, math.prod(weight.shape[1:]))
    weights = weight.flatten(1).chunk(groups)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = [
        _rows_by(rows, weights[group], biases[group], layer._replace(seed=layer.seed + group))
        for group, rows in enumerate(patches.unbind(1))
    ]
    y = torch.cat(parts, 1).unflatten(0, x.shape[: 1 + axes])
    return y.movedim(-1, 1).contiguous()


# These come apart into the ops that `Products.multiply` knows.
_COMPOSITES = {"matmul", "einsum", "tensordot", "linalg_multi_dot", "chain_matmul"}
_REFUSED = {"addbmm", "addmv", "bilinear", "conv_tbc", "_convolution"}
_MATRICES = {"mm", "addmm", "bmm", "baddbmm", "mv", "_grouped_mm"}


class Products:
    """Finds the layers among PyTorch's ops. A product is one if a parameter is a factor of it."""

    def __init__(self, layer_for: Callable[[Any, Any], Layer | None]) -> None:
        self._layer_for = layer_for
        # Inside an einsum, which may copy its operands: the weight, and which of the two it is.
        self._in_einsum: tuple[Any, int] | None = None

    def multiply(self, name: str, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        if name in ("linear", "convolution"):
            x, weight, bias = (*args, None)[:3]
            layer = self._layer_for(x, weight)
            if layer is None:
                return None
            return linear(x, weight, bias, layer) if name == "linear" else convolution(layer, *args)
        if name.startswith(("conv1", "conv2", "conv3", "conv_transpose")):
            # On its way to `convolution`, it checks that the input has the dtype of the bias.
            is_narrow = autocast_dtype(args[0]) is not None and args[0].dtype in HALVES
            return run(args[0].to(args[1].dtype) if is_narrow else args[0], *args[1:], **kwargs)
        factors = floats_in(args[name in ("addmm", "baddbmm") :])
        weights = [
            (x, i) for i, x in enumerate(factors) if x.ndim > 1 and parameter_behind(x) is not None
        ]
        found = self._in_einsum or (weights[-1] if weights else None)
        if found is None or name not in _COMPOSITES | _REFUSED | _MATRICES:
            return None
        layer = self._layer_for(factors[0], found[0])
        if layer is None:
            return None
        is_grouped = name == "_grouped_mm"
        if is_grouped and [x.ndim for x in factors] == [2, 3] and found[1] == 1:
            return _by_groups(args[0], args[1], args[2], layer)
        if name in _REFUSED or is_grouped or name == "einsum" and len(factors) > 2:
            raise InputError(
                f"{layer.path or 'the model'} multiplies by a weight with this {name}, which "
                "`matmul`, `accumulate` and `frozen` cannot reach. Write it as products of two "
                "matrices, or give that module plain formats in the recipe."
            )
        if name in _COMPOSITES:
            self._in_einsum = found if name == "einsum" else None
            try:
                return run(*args, **kwargs).to(layer.compute)
            finally:
                self._in_einsum = None
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        start = args[0] if name in ("addmm", "baddbmm") and beta != 0 else None
        if name == "addmm" and found[1] == 1 and alpha == beta == 1:
            return linear(factors[0], factors[1].mT, start, layer)
        y = _product(factors[0], factors[1], found[1], layer)
        y = y if alpha == 1 else y * alpha
        return y if start is None else y + beta * start.to(y.dtype)


def _product(a: Any, b: Any, weight_side: int, layer: Layer) -> Any:
    if a.ndim == 3:
        layers = (layer._replace(seed=layer.seed + i) for i in range(len(a)))
        return torch.stack(
            [_product(x, y, weight_side, next(layers)) for x, y in zip(a, b, strict=True)]
        )
    return linear(a, b.t(), None, layer) if weight_side == 1 else linear(b.t(), a, None, layer).t()


def _by_groups(x: Any, weights: Any, ends: Any, layer: Layer) -> Any:
    """Each expert multiplies its own run of rows. Rows past the last run belong to none."""
    *runs, rest = x.tensor_split(ends.tolist())
    parts = [
        linear(rows, weight.t(), None, layer._replace(seed=layer.seed + number))
        for number, (rows, weight) in enumerate(zip(runs, weights, strict=True))
    ]
    return functional.pad(torch.cat(parts), (0, 0, 0, len(rest)))
