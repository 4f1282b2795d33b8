"""CUDA's autocast, on any device.

Autocast is a layer of PyTorch's dispatcher, above autograd, that also sees the ops inside other
ops. Ours takes the key that is kept for other vendors, and runs only in threads that ask for it.
`torch.autocast` still switches it on and off, so a model's own `enabled=False` is obeyed.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch._C import DispatchKey, DispatchKeySet

from .._memory import each_float, floats_in

# PyTorch tells which ops have a rule on CUDA. Those that are not listed here run in fp32.
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # On a card, cuDNN's op has their rule.
NARROW = _RECURRENT | set(
    """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul
    einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _cudnn_rnn
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention""".split()
)
_WIDEST = set(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()
)

_OURS = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
_THEIRS = ("CPU", "CUDA", "MPS", "XPU")
_ALL = functools.reduce(
    DispatchKeySet.add, (getattr(DispatchKey, f"Autocast{key}") for key in _THEIRS), _OURS
)


class Listener(Protocol):
    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor: ...

    def multiply(self, name: str, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        """The op's result, or None to leave it to PyTorch. `run` does that with no cast."""

    @property
    def has_own_products(self) -> bool: ...


_listeners: list[Listener] = []


@contextmanager
def autocast_set(devices: set[str], dtype: torch.dtype | None) -> Iterator[None]:
    """Like `torch.autocast`, which would turn itself off for a card that is not there."""
    before = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    try:
        for device, _, own in before:
            torch.set_autocast_enabled(device, dtype is not None)
            torch.set_autocast_dtype(device, dtype or own)
        yield
    finally:
        for device, was_enabled, own in before:
            torch.set_autocast_enabled(device, was_enabled)
            torch.set_autocast_dtype(device, own)


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    device = x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _dtype_for(name: str, narrow: torch.dtype, values: list[Any]) -> torch.dtype | None:
    if name in NARROW:
        return narrow
    if name in _WIDEST:
        return torch.float32 if any(x.dtype == torch.float32 for x in floats_in(values)) else narrow
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast, so CUDA's autocast refuses "
            "them. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
    return None if any(isinstance(value, torch.dtype) for value in values) else torch.float32


def _kernel(op: Any, name: str, has_rule: bool, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    listener, values = _listeners[0], [*args, *kwargs.values()]
    run = functools.partial(op.redispatch, keys - _ALL)
    floats = floats_in(values)
    if floats and listener.has_own_products:
        result = listener.multiply(name, args, kwargs, run)
        if result is not None:
            return result
    narrow = autocast_dtype(floats[0]) if floats and has_rule else None
    dtype = narrow and _dtype_for(name, narrow, values)
    if dtype is not None:
        args, kwargs = each_float(
            lambda x: x if x.dtype in (dtype, torch.float64) else listener.cast(x, dtype),
            (args, kwargs),
        )
    # As on CUDA, an op with a rule has no autocast inside it.
    inside = DispatchKeySet(DispatchKey.Undefined)
    if narrow is not None:
        inside = _ALL - _OURS if listener.has_own_products else _ALL
    with torch._C._ExcludeDispatchKeyGuard(inside):
        if name not in _RECURRENT:
            return run(*args, **kwargs)
        # A fused kernel would hide its products.
        with torch.backends.mkldnn.flags(False, allow_tf32=None):
            if not listener.has_own_products:
                return run(*args, **kwargs)
            with torch.backends.cudnn.flags(False):
                return run(*args, **kwargs)


@functools.cache
def _register() -> list[Any]:
    """Returns the libraries, whose kernels last as long as they do."""
    key = "AutocastPrivateUse1"
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, key)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has_rule = name in _RECURRENT or has_kernel(full_name, "AutocastCUDA")
        is_listed = has_rule or any(has_kernel(full_name, f"Autocast{k}") for k in _THEIRS)
        if space == "aten" and (is_listed or name == "_grouped_mm"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(op, functools.partial(_kernel, op, name, has_rule), key, with_keyset=True)
    return [others, aten]


@contextmanager
def cuda_rules(listener: Listener) -> Iterator[None]:
    _register()
    included = torch._C._dispatch_tls_local_include_set() | _OURS
    excluded = torch._C._dispatch_tls_local_exclude_set() - _OURS
    _listeners.append(listener)
    try:
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            yield
    finally:
        _listeners.pop()


def is_active() -> bool:
    return bool(_listeners)
