"""What makes two passes comparable: a reference that stays in fp64, and the same random numbers and
discrete choices in both."""

from typing import Any

import torch

from .._memory import FORMATS, each_float, floats_in
from .._signatures import signature_of

aten = torch.ops.aten


def in_dtype(func: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """The op's result with every float in `dtype`. It changes none of its inputs."""
    copy = bool(signature_of(func).written)
    args, kwargs = each_float(lambda x: x.to(dtype, copy=copy), (args, kwargs))
    if kwargs.get("dtype") in FORMATS:
        kwargs["dtype"] = dtype
    if func is torch.ops.guardbit.layer_product.default:
        args = (*args[:3], FORMATS[dtype], *args[4:6], False, 0, dtype)
    result = func(*args, **kwargs)
    return each_float(lambda x: x.to(dtype), result)


def drawn_in_fp32(func: Any, args: Any, kwargs: Any, is_wide: bool) -> Any:
    """PyTorch draws other numbers for other dtypes."""
    floats = floats_in(args)
    asked = kwargs.get("dtype") or (floats[0].dtype if floats else torch.float32)
    if asked not in FORMATS or "out" in kwargs:
        return func(*args, **kwargs)
    result = in_dtype(func, args, kwargs, torch.float32)
    if signature_of(func).written and func._schema.name.endswith("_"):
        return args[0].copy_(result)
    return each_float(lambda x: x.to(torch.float64 if is_wide else asked), result)


# Ops that pick elements: the place of `dim` among their arguments, and its default.
_PICKS = {
    aten.topk.default: (2, -1),
    aten.sort.default: (1, -1),
    aten.sort.stable: (1, -1),
    aten.max.dim: (1, None),
    aten.min.dim: (1, None),
    aten.argmax.default: (1, None),
    aten.argmin.default: (1, None),
}
_GATES = {
    aten.threshold_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu_backward.default,
}
_POOLS = {
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
}


class Choices:
    """A run that went another way than the reference would differ by far more than its rounding.
    That holds for a router's top k, and in backward for a ReLU's mask and a pooling's maximum."""

    def __init__(self, known: dict[Any, torch.Tensor], is_reference: bool) -> None:
        self._known, self._is_reference = known, is_reference
        # For picks, and for the choices of backward: how many differed, and how many there were.
        self._tallies = {True: [0, 0], False: [0, 0]}

    @property
    def flipped(self) -> float | None:
        """The share of the picks if there are any, since the others are far more."""
        return next((flips / all for flips, all in self._tallies.values() if all), None)

    def _count(self, differs: torch.Tensor, is_pick: bool) -> None:
        self._tallies[is_pick][0] += int(differs.sum())
        self._tallies[is_pick][1] += differs.numel()

    @staticmethod
    def has_one(func: Any, args: Any) -> bool:
        is_a_choice = func in _PICKS or func in _GATES or func in _POOLS
        return is_a_choice and args[0].is_floating_point() and args[0].numel() > 0

    def _instead_of(self, own: torch.Tensor, key: Any) -> torch.Tensor:
        if self._is_reference:
            self._known[key] = own.clone()
        given = self._known.get(key, own)
        return given if given.shape == own.shape else own

    def run(self, func: Any, args: Any, kwargs: Any, key: Any) -> Any:
        x = args[0]
        if func not in _PICKS:
            own = args[-1] if func in _POOLS else func(torch.ones_like(x), *args[1:], **kwargs) == 1
            given = self._instead_of(own, key)
            self._count(own != given, False)
            if func in _POOLS:
                return func(*args[:-1], given, **kwargs)
            return torch.where(
                given, x, x * args[2] if func is aten.leaky_relu_backward.default else 0
            )
        result = func(*args, **kwargs)
        own = result[1] if isinstance(result, tuple) else result
        given = self._instead_of(own, key).clone()
        if x.ndim == 0 or self._is_reference:
            return result
        place, default = _PICKS[func]
        dim = args[place] if place < len(args) else kwargs.get("dim", default)
        if func is aten.topk.default:
            differs = (own.sort(dim).values != given.sort(dim).values).any(dim)
        else:
            differs = own != given
        self._count(differs, True)
        if not isinstance(result, tuple):
            return given
        picked = x.gather(dim, given if given.ndim == x.ndim else given.unsqueeze(dim))
        return picked.reshape(given.shape), given
