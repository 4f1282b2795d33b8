"""fp16 and bf16 ops on the CPU, as a card does them: summed in fp32 and rounded once.

PyTorch's own are up to 30 times slower than its fp32, or are missing.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _engine
from ..._engine import InputError
from .._memory import HALVES, borrow, each_float, floats_in
from .._places import Places, require_plain_tensors

aten = torch.ops.aten
library = torch.library.Library("guardbit", "DEF")

# An op of PyTorch's, so that `watch` sees it like any other.
library.define("gemm(Tensor a, Tensor b, Tensor? addend) -> Tensor")


def _gemm(a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
    out = a.new_empty(a.shape[0], b.shape[1])
    _engine.gemm(borrow(a), borrow(b), None if addend is None else borrow(addend), borrow(out))
    return out


library.impl("gemm", _gemm, "CPU")

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution}
# On the CPU these are slow, or keep sums and statistics in half where a card does not. Each is
# listed with the number of its leading results that are half. The rest stay in fp32.
_WIDENED = {
    **dict.fromkeys(_PRODUCTS, 1),
    aten.convolution_backward: 3,
    aten._scaled_dot_product_flash_attention_for_cpu: 1,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 3,
    aten.native_layer_norm: 1,
    aten.native_layer_norm_backward: 3,
    aten.embedding_dense_backward: 1,
    aten.nll_loss_forward: 2,
}
_KNOWN_SPACES = {"aten", "prim", "guardbit", "profiler", "c10d", "_c10d_functional"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _in_fp32(func: Any, args: Any, kwargs: Any, dtype: torch.dtype, count: int | None) -> Any:
    args, kwargs = each_float(lambda x: x.float() if x.dtype == dtype else x, (args, kwargs))
    result = func(*args, **kwargs)
    if not isinstance(result, tuple) or count is None:
        return each_float(lambda x: x.to(dtype), result)
    return (*each_float(lambda x: x.to(dtype), result[:count]), *result[count:])


def _fits_gemm(a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor | None) -> bool:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or 0 in (*a.shape, *b.shape):
        return False
    return addend is None or addend.shape in (b.shape[1:], (a.shape[0], b.shape[1]))


def _as_on_a_card(func: Any, args: Any, kwargs: Any) -> Any:
    floats = floats_in(args)
    if not floats or floats[0].dtype not in HALVES or not floats[0].is_cpu:
        return func(*args, **kwargs)
    if func.overloadpacket in _PRODUCTS and any(x.dtype != floats[0].dtype for x in floats):
        return func(*args, **kwargs)  # For PyTorch's own message.
    if func in (aten.mm.default, aten.addmm.default) and len(floats) == len(args) and not kwargs:
        operands = (*args[1:], args[0]) if func is aten.addmm.default else (*args, None)
        if _fits_gemm(*operands):
            return torch.ops.guardbit.gemm.default(*operands)
    return _in_fp32(func, args, kwargs, floats[0].dtype, _WIDENED[func.overloadpacket])


class HalfKernels(TorchDispatchMode):
    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types:
            require_plain_tensors(types)
            return func(*args, **kwargs)
        if func.namespace not in _KNOWN_SPACES and self._places.is_in_model and floats_in(args):
            raise InputError(
                f"{func.name()} is a custom kernel, whose arithmetic no recipe can reach. Use the "
                'model\'s plain PyTorch form, such as attn_implementation="eager".'
            )
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        if (
            torch.is_inference_mode_enabled()
            and func._can_decompose()
            and has_kernel(func.name(), _COMPOSITE)
        ):
            # Autograd, which is off, would have taken an op such as linear apart.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.overloadpacket in _WIDENED and not func._schema.is_mutable:
            return _as_on_a_card(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            halves = [x for x in floats_in(args) if x.dtype in HALVES]
            if "not implemented for" not in str(error) or not halves or func._schema.is_mutable:
                raise
        return _in_fp32(func, args, kwargs, halves[0].dtype, None)
