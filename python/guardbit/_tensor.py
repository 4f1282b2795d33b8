"""The tensor, and the graph that joins its ops.

The engine's tape is one list, replayed once. A notebook has many graphs alive at a time, and drops
most without a backward pass. So each op has a tape of its own, which its result keeps alive.
"""

from __future__ import annotations

import heapq
import itertools
import math
import numbers
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from . import _arrays, _engine, _numpy
from ._ambient import BARE, current, next_seed, seeds_from, using
from ._engine import InputError, Values

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "matmul": operator.matmul,
}
_order = itertools.count()
# Threads may add to one tensor's `grad` at the same time.
_grad_lock = threading.Lock()
os.register_at_fork(
    before=_grad_lock.acquire, after_in_parent=_grad_lock.release, after_in_child=_grad_lock.release
)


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


class _Node:
    """A recorded op. A source is where an input's gradient goes."""

    def __init__(self, step: _engine.Step, sources: list[_Node | Tensor | None]) -> None:
        self.step: _engine.Step | None = step
        self.sources = sources
        self.order = next(_order)
        self.path, self.observers = current.get().path, current.get().observers

    def tell_observers(self, phase: Literal["forward", "backward"]) -> None:
        if self.step is None or not self.observers:
            return
        for op, *lists in self.step.take_events():
            inputs, outputs = (
                tuple(None if x is None else Tensor._of(x) for x in xs) for xs in lists
            )
            # With seeds of its own, an observer changes no later result.
            with using(BARE, seeds=seeds_from(self.order)):
                for observer in self.observers:
                    observer(Event(op, phase, self.path, inputs, outputs))


def apply(
    op: str, *inputs: Tensor, number: float = 0, integers: Sequence[int] = (), format: str = ""
) -> Tensor:
    """Runs one of the ops in ../ops.cpp."""
    now = current.get()
    sources = [(x._node or x) if now.recording and x.requires_grad else None for x in inputs]
    wanted = [source is not None for source in sources]
    step = _engine.Step(
        op,
        [x._values for x in inputs],
        wanted,
        number,
        integers,
        format,
        now.recipe,
        now.path,
        next_seed(),
        bool(now.observers),
    )
    node = _Node(step, sources)
    node.tell_observers("forward")
    return Tensor._of(step.result, node if any(wanted) else None)


def _backward(root: _Node | Tensor, dy: Values) -> None:
    # By identity. As on the engine's tape, the terms of a gradient are summed wide, latest first.
    terms: dict[int, list[Values]] = {}
    waiting: list[tuple[int, _Node]] = []
    leaves: list[Tensor] = []

    def send(source: _Node | Tensor, term: Values) -> None:
        if id(source) not in terms:
            if isinstance(source, _Node):
                heapq.heappush(waiting, (-source.order, source))
            else:
                leaves.append(source)
        terms.setdefault(id(source), []).append(term)

    send(root, dy)
    while waiting:
        node = heapq.heappop(waiting)[1]
        if node.step is None:
            raise InputError("backward: it has been through these ops before. Run them again.")
        gradients = node.step.backward(_engine.total(terms.pop(id(node))))
        node.tell_observers("backward")
        for source, gradient in zip(node.sources, gradients, strict=True):
            if source is not None and gradient is not None:
                send(source, gradient)
        node.step, node.sources = None, []
    for leaf in leaves:
        total = _engine.total(terms[id(leaf)])
        with _grad_lock:
            if leaf.grad is not None:
                total = _engine.total([total, leaf.grad._values])
            leaf.grad = Tensor._of(total)


def whole(index: Any) -> int:
    """Python takes True for 1, which to NumPy and PyTorch is a mask."""
    is_bool = isinstance(index, bool) or "bool" in str(getattr(index, "dtype", ""))
    if is_bool or not hasattr(index, "__index__"):
        raise TypeError(f"an index, axis or size is {index!r:.60}. Give an integer.")
    return operator.index(index)


def _sizes(shape: tuple[Any, ...]) -> list[int]:
    spread = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    return [whole(size) for size in spread]


class Tensor(_numpy.Operand):
    """An array of up to six axes on the CPU, in one number format. `tensor` makes one.

    Its methods follow PyTorch's. Each computes in fp32, or fp64, and rounds once: to the recipe's
    `compute` under `autocast`, and otherwise to the widest format among its inputs.
    """

    __slots__ = ("_values", "_node", "_is_watched", "grad", "__weakref__")

    _values: Values
    _node: _Node | None
    _is_watched: bool
    grad: Tensor | None

    def __init__(self) -> None:
        raise TypeError("Make a tensor with guardbit.tensor(data).")

    @classmethod
    def _of(cls, values: Values, node: _Node | None = None) -> Self:
        self = cls.__new__(cls)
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
    def requires_grad(self) -> bool:
        return self._is_watched or self._node is not None

    def backward(self, gradient: Any = None) -> None:
        """Adds to `grad` of each tensor that was made with `requires_grad` and led to this one."""
        if not self.requires_grad:
            raise InputError("backward: this depends on no tensor made with requires_grad=True.")
        if gradient is None and math.prod(self.shape) == 1:
            gradient = np.ones(self.shape)
        dy = None if gradient is None else tensor(gradient, self.dtype)
        if dy is None or dy.shape != self.shape:
            raise InputError(f"backward: give a gradient of the shape {list(self.shape)}.")
        _backward(self._node or self, dy._values)

    def detach(self) -> Tensor:
        return Tensor._of(self._values)

    def to(self, dtype: str) -> Tensor:
        """Rounded once to the nearest value of a format. Its gradient has this tensor's format."""
        return apply("cast", self, format=_arrays.text_of(dtype, "the dtype"))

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

    def __eq__(self, other: object) -> bool:
        # Python's own answer would be False for equal numbers.
        has_values = isinstance(other, numbers.Number | list | tuple) or hasattr(other, "__array__")
        if has_values and other is not self:
            raise TypeError("To compare values, use .numpy() or .item().")
        return other is self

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
        return (1, 0)  # The CPU.

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.dtype, self._is_watched)

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        return f"tensor({text}, dtype={self.dtype!r}{', requires_grad=True' * self.requires_grad})"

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

    def __pow__(self, exponent: float) -> Tensor:
        if exponent != 2:
            raise InputError(f"x ** {exponent}: only squares are built in. Use sqrt, exp and log.")
        return apply("square", self)

    def __matmul__(self, other: Any) -> Tensor:
        return apply("matmul", *operands(self, other))

    def __rmatmul__(self, other: Any) -> Tensor:
        return apply("matmul", *operands(other, self))

    # These give the tensor new memory, so what a recorded op has saved stays as it was.
    def _update(self, op: str, other: Any) -> Tensor:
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

    def __iadd__(self, other: Any) -> Tensor:
        return self._update("add", other)

    def __isub__(self, other: Any) -> Tensor:
        return self._update("subtract", other)

    def __imul__(self, other: Any) -> Tensor:
        return self._update("multiply", other)

    def __itruediv__(self, other: Any) -> Tensor:
        return self._update("divide", other)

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
        """Integers and slices with no step; or one array of row numbers, as in an embedding."""
        if not isinstance(key, tuple | slice) and np.ndim(_arrays.as_numpy(key)) > 0:
            rows = indices(key)
            rows = np.where((rows < 0) & (rows >= -len(self)), rows.astype("i8") + len(self), rows)
            taken = apply("take_rows", self, integers=rows.astype("i8").ravel().tolist())
            return taken.reshape(*rows.shape, self.shape[1])
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) > self.ndim:
            raise IndexError(f"{len(parts)} indices are too many for the shape {list(self.shape)}.")
        result = self
        for axis, part in reversed(list(enumerate(parts))):
            span = range(self.shape[axis])[part if isinstance(part, slice) else whole(part)]
            if isinstance(span, int):
                result = apply("slice", result, integers=[axis, span, span + 1])._without(axis)
            elif span.step == 1:
                result = apply("slice", result, integers=[axis, span.start, span.start + len(span)])
            else:
                raise InputError(f"a slice has the step {span.step}. Only 1 is supported.")
        return result


def indices(data: Any) -> Any:
    array = _arrays.as_numpy(data)
    if array.size > 0 and (array.dtype.kind not in "iu" or (array != array.astype("i4")).any()):
        raise InputError(f"indices are {array.dtype}. Give whole numbers that fit 32 bits.")
    return array


def operands(*data: Any) -> list[Tensor]:
    """An op's inputs as tensors. Lists and integers are rounded once, to the format of the work."""
    if any(_numpy.is_tracked(x) for x in data if not isinstance(x, Tensor)):
        raise InputError("a list would cut its tensors off from their gradients. Join them by cat.")
    given = [x if isinstance(x, Tensor) or _has_no_format(x) else tensor(x) for x in data]
    formats = [x.dtype for x in given if isinstance(x, Tensor)]
    # Under a recipe the op casts its inputs itself.
    is_wide = current.get().recipe is not None or not all(_engine.holds("fp32", f) for f in formats)
    return [x if isinstance(x, Tensor) else tensor(x, "fp64" if is_wide else "fp32") for x in given]


def _has_no_format(data: Any) -> bool:
    return type(data) in (float, list, tuple) or _arrays.as_numpy(data).dtype.kind in "biu"


def tensor(data: Any, dtype: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of an array, a list or a number, rounded once to `dtype`.

    By default a floating array keeps its format, and anything else becomes fp32.
    """
    if dtype is not None:
        dtype = _arrays.text_of(dtype, "the dtype")
    elif not isinstance(data, Tensor) and _has_no_format(data):
        dtype = "fp32"
    values = data._values if isinstance(data, Tensor) else _arrays.load(data, dtype or "fp64")
    result = Tensor._of(values)
    if dtype is not None:
        with using(observers=()):
            result = result.to(dtype)
    result._is_watched = requires_grad
    return result
