"""The tensor and its methods."""

from __future__ import annotations

import math
import numbers
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from . import _arrays, _engine, _graph, _indexing, _numpy
from ._ambient import current, refuse_in_job, using
from ._engine import InputError, Values
from ._graph import apply
from ._indexing import Discrete, whole

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "matmul": operator.matmul,
    "power": operator.pow,
}
# Threads may add to one tensor's `grad` at the same time.
_grad_lock = threading.Lock()
os.register_at_fork(
    before=_grad_lock.acquire, after_in_parent=_grad_lock.release, after_in_child=_grad_lock.release
)


def _sizes(shape: tuple[Any, ...]) -> list[int]:
    spread = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    return [whole(size) for size in spread]


def is_device(name: object) -> bool:
    return isinstance(name, str) and name.partition(":")[0] in ("cpu", "cuda")


class Top(NamedTuple):
    values: Tensor
    indices: Discrete


class Tensor(_numpy.Operand):
    """An array of up to six axes, in one number format. `tensor` makes one.

    Its methods follow PyTorch's. Each computes in fp32, or fp64, and rounds once: to the recipe's
    `compute` under `autocast`, and otherwise to the widest format among its inputs.
    """

    __slots__ = ("_values", "_node", "_is_watched", "grad", "__weakref__")

    _values: Values
    _node: _graph.Node | None
    _is_watched: bool
    grad: Tensor | None

    def __init__(self) -> None:
        raise TypeError("Make a tensor with guardbit.tensor(data).")

    @staticmethod
    def _of(values: Values, node: _graph.Node | None = None) -> Tensor:
        self = Tensor.__new__(Tensor)
        self._values, self._node, self._is_watched, self.grad = values, node, False, None
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        """The format's name, such as "bf16"."""
        return self._values.format

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._values.device

    @property
    def nbytes(self) -> int:
        """With the scales, if it has any."""
        return self._values.bytes

    @property
    def requires_grad(self) -> bool:
        if self._is_watched or self._node is not None:
            return True
        return current.get().job is not None and _engine.needs_gradient(self._values)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        refuse_in_job("requires_grad", "Set it before the call.")
        if self._node is not None or wanted and self._values.has_codes:
            raise InputError(
                "requires_grad is set only on a tensor of floats that no recorded op has made."
            )
        self._is_watched = bool(wanted)

    def backward(self, gradient: Any = None) -> None:
        """Adds to `grad` of each tensor that was made with `requires_grad` and led to this one."""
        refuse_in_job("backward", "Return the loss instead.")
        if not self.requires_grad:
            raise InputError("backward: this depends on no tensor made with requires_grad=True.")
        if gradient is None and math.prod(self.shape) == 1:
            gradient = np.ones(self.shape)
        dy = None if gradient is None else tensor(gradient, self.dtype, device=self.device)
        if dy is None or dy.shape != self.shape:
            raise InputError(f"backward: give a gradient of the shape {list(self.shape)}.")
        for leaf, total in _graph.backward(self._node or self, dy._values):
            with _grad_lock:
                if leaf.grad is not None:
                    total = _engine.total([total, leaf.grad._values])
                leaf.grad = Tensor._of(total)

    def detach(self) -> Tensor:
        return Tensor._of(self._values.detached())

    def to(self, dtype: str) -> Tensor:
        """Rounded once to the nearest value of a format, or moved to "cpu", "cuda" or "cuda:N".

        Its gradient has this tensor's format and device.
        """
        if is_device(dtype):
            return (
                self
                if _engine.open_device(dtype) == self.device
                else apply("to", self, format=dtype)
            )
        if self._values.has_codes and dtype == self.dtype:
            return self.detach()
        result = apply("cast", self, format=_arrays.format_of(dtype, "the dtype"))
        if result._values.has_codes and _numpy.is_tracked(self):
            raise InputError(
                f"a tensor of {dtype} has no gradient. Use guardbit.round, or .detach() first."
            )
        return result

    def numpy(self) -> Any:
        """A copy, as float32 if that holds the format, and otherwise as float64."""
        return _arrays.to_numpy(self._values)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> float:
        return float(self.numpy().item())

    def __float__(self) -> float:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def _compare(self, op: str, other: Any, swapped: bool = False) -> Any:
        is_number = isinstance(other, numbers.Real)
        if not (is_number or isinstance(other, list | tuple) or hasattr(other, "__array__")):
            return NotImplemented
        with using(recording=False):
            inputs = [self] if is_number else operands(self, other)
            truths = apply(
                op, *inputs, number=float(other) if is_number else 0, integers=[1] * swapped
            )
        return np.asarray(truths.numpy() != 0).view(Discrete)

    def __eq__(self, other: object) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: object) -> Any:
        equal = self._compare("equal", other)
        return equal if equal is NotImplemented else ~equal

    def __lt__(self, other: Any) -> Any:
        return self._compare("less", other)

    def __le__(self, other: Any) -> Any:
        return self._compare("less_equal", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare("less", other, swapped=True)

    def __ge__(self, other: Any) -> Any:
        return self._compare("less_equal", other, swapped=True)

    __hash__ = object.__hash__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a Guardbit tensor leaves only as a copy.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` comes here too, and gives a tensor."""
        if method != "__call__":
            return _numpy.call(getattr(ufunc, method), inputs, options)
        if options or ufunc.__name__ not in _OPERATORS:
            return _numpy.call(ufunc, inputs, options)
        a, b = inputs
        a = float(a) if isinstance(a, numbers.Real) else operands(a, b)[0]
        return _OPERATORS[ufunc.__name__](a, b)

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        return _numpy.call(function, args, options)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a Guardbit tensor leaves only as a copy.")
        capsule = self._values.export().__dlpack__(**options)
        _engine.mark_as_copy(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)  # The copy that leaves is on the CPU.

    def __reduce__(self) -> tuple[Any, ...]:
        make = tensor if self.device == "cpu" else partial(tensor, device=self.device)
        return make, (self.numpy(), self.dtype, self._is_watched)

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        more = f", device={self.device!r}" * (self.device != "cpu")
        more += ", requires_grad=True" * self.requires_grad
        return f"tensor({text}, dtype={self.dtype!r}{more})"

    def _combine(self, op: str, other: Any) -> Tensor:
        if isinstance(other, numbers.Real):
            return apply(f"{op}_number", self, number=float(other))
        return apply(op, *operands(self, other))

    def __add__(self, other: Any) -> Tensor:
        return self._combine("add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self._combine("subtract", other)

    def __mul__(self, other: Any) -> Tensor:
        return self._combine("multiply", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self._combine("divide", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> Tensor:
        return (-self)._combine("add", other)

    def __rtruediv__(self, other: Any) -> Tensor:
        if isinstance(other, numbers.Real):
            return apply("reciprocal", self, number=float(other))
        return apply("divide", *operands(other, self))

    def __neg__(self) -> Tensor:
        return apply("negate", self)

    def __pow__(self, exponent: Any) -> Tensor:
        return self._combine("power", exponent)

    def __rpow__(self, base: Any) -> Tensor:
        return apply("power", *operands(base, self))

    def __abs__(self) -> Tensor:
        return self.abs()

    def __matmul__(self, other: Any) -> Tensor:
        return apply("matmul", *operands(self, other))

    def __rmatmul__(self, other: Any) -> Tensor:
        return apply("matmul", *operands(other, self))

    # These give the tensor new memory, so what a recorded op has saved stays as it was.
    def _update(self, op: str, other: Any) -> Self:
        if self._values.is_parameter:
            refuse_in_job("an update of a parameter", "The optimizer makes those.")
        if current.get().job is not None:
            # Keeping the format that it was made in would take the sum out of the recipe's hands.
            self._values = self._combine(op, other)._values
            return self
        if self._is_watched and current.get().recording:
            raise InputError("a tensor made with requires_grad is updated only under no_grad().")
        with using(recipe=None):
            result = self._combine(op, other).to(self.dtype)
        if result.shape != self.shape:
            raise InputError(f"an update cannot turn {list(self.shape)} into {list(result.shape)}.")
        self._values = result._values
        # Under no_grad the update is not recorded, but what led to the tensor still is.
        if current.get().recording:
            self._node = result._node
        return self

    def __iadd__(self, other: Any) -> Self:
        return self._update("add", other)

    def __isub__(self, other: Any) -> Self:
        return self._update("subtract", other)

    def __imul__(self, other: Any) -> Self:
        return self._update("multiply", other)

    def __itruediv__(self, other: Any) -> Self:
        return self._update("divide", other)

    def abs(self) -> Tensor:
        return apply("abs", self)

    def sign(self) -> Tensor:
        return apply("sign", self)

    def clamp(self, min: float | None = None, max: float | None = None) -> Tensor:
        if any(isinstance(limit, Tensor) for limit in (min, max)):
            raise InputError("clamp: its limits are numbers. For tensors, use guardbit.where.")
        limits = [-math.inf if min is None else float(min), math.inf if max is None else float(max)]
        return apply("clamp", self, Tensor._of(_arrays.load(limits)))

    def exp(self) -> Tensor:
        return apply("exp", self)

    def log(self) -> Tensor:
        return apply("log", self)

    def sqrt(self) -> Tensor:
        return apply("sqrt", self)

    def relu(self) -> Tensor:
        return apply("relu", self)

    def sigmoid(self) -> Tensor:
        return apply("sigmoid", self)

    def tanh(self) -> Tensor:
        return apply("tanh", self)

    def _without(self, dim: int) -> Tensor:
        return self.reshape([n for axis, n in enumerate(self.shape) if axis != dim % self.ndim])

    def _reduce(self, op: str, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None:
            return apply(op, self).reshape([1] * self.ndim) if keepdim else apply(op, self)
        result = apply(op, self, integers=[whole(dim)])
        return result if keepdim else result._without(dim)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum", dim, keepdim)

    def mean(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduce("mean", dim, keepdim)

    def amax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduce("max", dim, keepdim)

    def _along(self, op: str, dim: int) -> Tensor:
        if whole(dim) in (-1, self.ndim - 1):
            return apply(op, self)
        return apply(op, self.transpose(dim, -1)).transpose(dim, -1)

    def softmax(self, dim: int) -> Tensor:
        return self._along("softmax", dim)

    def log_softmax(self, dim: int) -> Tensor:
        return self._along("log_softmax", dim)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return apply("reshape", self, integers=_sizes(shape))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return apply("transpose", self, integers=[whole(dim0), whole(dim1)])

    @property
    def T(self) -> Tensor:
        """With the last two axes swapped."""
        return self.transpose(-2, -1)

    def __getitem__(self, key: Any) -> Tensor:
        """As in NumPy. Integers and slices with no step give a view."""
        parts = _indexing.parts_of(key)
        if len(parts) == 1 and isinstance(rows := parts[0], np.ndarray) and rows.dtype != bool:
            rows = np.where((rows < 0) & (rows >= -len(self)), rows + len(self), rows)
            return _taken(self, rows, self.shape[1:])
        shape = np.broadcast_to(0, self.shape)[parts].shape
        if (spans := _indexing.spans(self.shape, parts)) is None:
            return _taken(self, _indexing.numbered(self.shape)[parts])
        result = self
        for axis, span in enumerate(spans):
            if len(span) < self.shape[axis]:
                result = apply("slice", result, integers=[axis, span.start, span.start + len(span)])
        return result if result is not self and result.shape == shape else result.reshape(shape)

    def gather(self, dim: int, index: Any) -> Tensor:
        return _taken(self, _indexing.along(self.shape, dim, index))

    def topk(self, k: int, dim: int = -1) -> Top:
        """The largest first. A NaN counts as largest, and of equal elements the first."""
        index = _largest(self, k, dim)
        return Top(self.gather(dim, index), index)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _largest(self.reshape(-1), 1, 0).reshape([1] * self.ndim * keepdim)
        return _largest(self, 1, dim) if keepdim else _largest(self, 1, dim).squeeze(dim)

    def scatter_add(self, dim: int, index: Any, src: Any) -> Tensor:
        places, src = _indexing.along(self.shape, dim, index), operands(self, src)[1]
        if src.ndim != places.ndim or (np.less(src.shape, places.shape)).any():
            raise InputError(
                f"scatter_add: {list(src.shape)} does not cover an index of {list(places.shape)}."
            )
        terms = src[tuple(map(slice, places.shape))]
        return _added(self.reshape(-1, 1), places, terms.reshape(places.size, 1)).reshape(
            self.shape
        )

    def index_add(self, dim: int, index: Any, source: Any) -> Tensor:
        rows, source = _indexing.indices(index), operands(self, source)[1]
        if _indexing.axis_of(self.shape, dim) != 0:
            return (
                self.transpose(0, dim)
                .index_add(0, rows, source.transpose(0, dim))
                .transpose(0, dim)
            )
        if rows.ndim != 1 or source.shape != (len(rows), *self.shape[1:]):
            raise InputError(
                f"index_add: {list(source.shape)} is not a slice of {list(self.shape)} for each "
                "index."
            )
        width = math.prod(self.shape[1:])
        return _added(
            self.reshape(len(self), width), rows, source.reshape(len(rows), width)
        ).reshape(self.shape)


def _taken(x: Tensor, places: Any, row: tuple[int, ...] = ()) -> Tensor:
    """The elements at these places, or the rows of this shape."""
    table = (math.prod(x.shape[: x.ndim - len(row)]), math.prod(row))
    x = x if x.shape == table else x.reshape(table)
    return apply("take_rows", x, integers=places.ravel().tolist()).reshape(*places.shape, *row)


def _added(table: Tensor, places: Any, rows: Tensor) -> Tensor:
    return apply("scatter_add", table, rows, integers=places.ravel().tolist())


def _largest(x: Tensor, k: int, dim: int) -> Any:
    with using(recording=False):
        found = apply("topk", x.transpose(dim, -1), integers=[whole(k)])
    return found.numpy().astype("i8").swapaxes(dim, -1).view(Discrete)


def operands(*data: Any) -> list[Tensor]:
    """An op's inputs as tensors. Lists and integers are rounded once, to the format of the work."""
    if any(_numpy.is_tracked(x) for x in data if not isinstance(x, Tensor)):
        raise InputError("a list would cut its tensors off from their gradients. Join them by cat.")
    given = [x if isinstance(x, Tensor) or _has_no_format(x) else tensor(x) for x in data]
    formats = [x.dtype for x in given if isinstance(x, Tensor)]
    # Under a recipe the op casts its inputs itself.
    is_wide = current.get().has_recipe or not all(_engine.holds("fp32", f) for f in formats)
    return [x if isinstance(x, Tensor) else tensor(x, "fp64" if is_wide else "fp32") for x in given]


def _has_no_format(data: Any) -> bool:
    if _arrays.is_torch(data):
        return not data.is_floating_point()
    return type(data) in (float, list, tuple) or _arrays.as_numpy(data).dtype.kind in "biu"


def tensor(
    data: Any,
    dtype: str | None = None,
    requires_grad: bool = False,
    *,
    copy: bool = True,
    device: Any = None,
) -> Tensor:
    """A copy of an array, a list or a number, rounded once to `dtype`.

    By default a floating array keeps its format, and anything else becomes fp32. With `copy=False`
    it reads the array's own memory, which must not change while a recorded op holds it.
    A copy of another library's array is on the CPU, unless `device` names a GPU.
    """
    device = None if device is None else _engine.open_device(str(device))
    if dtype is not None:
        dtype = _arrays.format_of(dtype, "the dtype")
    if isinstance(data, Tensor):
        result = data.detach()
    elif (
        copy and device not in (None, "cpu") and (lent := _arrays.borrow_on_gpu(data, exact=False))
    ):
        result = Tensor._of(lent.copy(lent.format))
    else:
        if dtype is None and copy and _has_no_format(data):
            dtype = "fp32"
        result = Tensor._of(_arrays.load(data, dtype or "fp64") if copy else _arrays.borrow(data))
    if not copy and dtype not in (None, result.dtype):
        raise InputError(f"making {dtype} of {result.dtype} takes a copy. Leave out copy=False.")
    if dtype is not None:
        with using(observers=()):
            result = result.to(dtype)
    if device is not None and device != result.device:
        if not copy:
            raise InputError(f"moving it to {device} takes a copy. Leave out copy=False.")
        result = Tensor._of(result._values.on(device))
    if requires_grad:
        result.requires_grad = True
    return result
