"""From the ways in which Python names elements, to their places in a tensor."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _arrays, _numpy
from ._engine import InputError


class Discrete(np.ndarray):
    """Indices or truth values. They have no format and no gradient, so they are NumPy's."""

    def numpy(self) -> Any:
        return np.array(self)


def whole(index: Any) -> int:
    """Python takes True for 1, which to NumPy and PyTorch is a mask."""
    is_bool = isinstance(index, bool) or "bool" in str(getattr(index, "dtype", ""))
    if is_bool or not hasattr(index, "__index__"):
        raise TypeError(f"an index, axis or size is {index!r:.60}. Give an integer.")
    return operator.index(index)


def indices(data: Any) -> Any:
    array = _arrays.as_numpy(data)
    if array.size > 0 and (array.dtype.kind not in "iu" or (array != array.astype("i4")).any()):
        raise InputError(f"indices are {array.dtype}. Give whole numbers that fit 32 bits.")
    return array


def classes(data: Any) -> Any:
    """As `indices`, but a tensor of whole numbers serves too: `tensor` makes floats of them."""
    if isinstance(data, _numpy.Operand) and ((values := data.numpy()) % 1 == 0).all():
        data = values.astype("i8")
    return indices(data)


def axis_of(shape: Sequence[int], dim: int) -> int:
    if not -len(shape) <= whole(dim) < len(shape):
        raise InputError(f"the shape {list(shape)} has no axis {dim}.")
    return dim % len(shape)


def parts_of(key: Any) -> tuple[Any, ...]:
    """Each part of a key as None, ..., a slice, an integer, or an array of indices or of truths."""

    def checked(part: Any) -> Any:
        if part is None or part is ... or isinstance(part, slice):
            return part
        if type(part) is int or np.ndim(array := _arrays.as_numpy(part)) == 0:
            return whole(part)
        return array if array.dtype == bool else indices(array).astype("i8")

    return tuple(map(checked, key if isinstance(key, tuple) else (key,)))


def spans(shape: Sequence[int], parts: tuple[Any, ...]) -> list[range] | None:
    """The stretch of each axis that the parts take, if they make a view."""
    if any(isinstance(p, np.ndarray) or getattr(p, "step", None) not in (None, 1) for p in parts):
        return None
    kept = [part for part in parts if part is not None]
    at = kept.index(...) if ... in kept else len(kept)
    before, after = kept[:at], kept[at + 1 :]
    kept = before + [slice(None)] * (len(shape) - len(before) - len(after)) + after
    found = [range(size)[part] for size, part in zip(shape, kept, strict=True)]
    return [range(span, span + 1) if isinstance(span, int) else span for span in found]


def numbered(shape: Sequence[int]) -> Any:
    """Each element's place in row-major order."""
    if math.prod(shape) >= 2**31:
        raise InputError(f"the shape {list(shape)} has too many elements to be indexed one by one.")
    return np.arange(math.prod(shape), dtype="i4").reshape(shape)


def along(shape: Sequence[int], dim: int, index: Any) -> Any:
    """The places that `gather` reads, and that `scatter_add` adds to."""
    index = indices(index).astype("i8")
    grids = list(np.indices(index.shape, sparse=True))
    try:
        grids[axis_of(shape, dim)] = index
        return indices(np.ravel_multi_index(grids, shape))
    except (ValueError, IndexError):
        raise InputError(
            f"an index of the shape {list(index.shape)} reaches outside {list(shape)}, or has not "
            f"its number of axes, or there is no axis {dim}."
        ) from None
