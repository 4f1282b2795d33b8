"""Other libraries' arrays, into the engine and back. Neither way rounds."""

import functools
import sys
from contextlib import suppress
from typing import Any, cast

import numpy as np

from . import _engine
from ._engine import InputError, Values, from_narrow_dlpack, holds, is_double

_FORMATS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def is_torch(data: object) -> bool:
    # Whoever holds one of its tensors has imported it.
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def is_torch_module(model: object) -> bool:
    return "torch.nn" in sys.modules and isinstance(model, sys.modules["torch.nn"].Module)


def dtype_as_format(value: Any) -> Any:
    """The name of a dtype of PyTorch's or NumPy's. Any other value stays as it is."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].dtype):
        return str(value).removeprefix("torch.")
    is_numpy = (
        isinstance(value, np.dtype) or isinstance(value, type) and issubclass(value, np.generic)
    )
    return np.dtype(value).name if is_numpy else value


def _dtype_name(array: Any) -> str:
    return array.dtype.name if isinstance(array.dtype, np.dtype) else str(array.dtype)[6:]


def text_of(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise InputError(f'{what} is {name!r:.60}. Give it by name, as text such as "bf16".')
    return name


def format_of(value: object, what: str) -> str:
    return text_of(dtype_as_format(value), what)


def _from_dlpack(data: Any) -> Any:
    try:
        return np.from_dlpack(data)
    except (BufferError, RuntimeError):
        if data.__dlpack_device__()[0] != 1:
            raise InputError("the array is not on the CPU. Copy it there first.") from None
        return to_numpy(from_narrow_dlpack(data))


def as_numpy(data: Any) -> Any:
    """The same numbers, in a type that NumPy has."""
    if is_torch(data):
        narrow = data.is_floating_point() and data.element_size() < 4
        return (data.float() if narrow else data).numpy(force=True)
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise InputError("a masked array would lose its mask. Give .filled(0) or .compressed().")
    if not hasattr(data, "__dlpack__"):
        return np.asarray(data)
    # Only `__array__` can bring an array from another device, but it may refuse a narrow type.
    if hasattr(data, "__array__"):
        with suppress(TypeError, ValueError, RuntimeError, BufferError):
            return np.asarray(data)
    return _from_dlpack(data)


def _rounded_to_odd(exact: Any) -> Any:
    """As float64, with an odd last bit wherever digits were lost.

    The nearest float64 may be a tie of a narrower format, and would then be rounded twice.
    """
    with np.errstate(over="ignore"):
        wide = exact.astype(np.float64)
    moves = (wide != exact) & (wide.view(np.int64) % 2 == 0)
    return np.where(moves, np.nextafter(wide, np.where(exact > wide, np.inf, -np.inf)), wide)


@functools.cache
def _can_open(device: str) -> bool:
    try:
        return bool(_engine.open_device(device))
    except InputError:
        return False


def gpu_of(data: Any) -> tuple[str, int] | None:
    """For PyTorch's floats on a GPU that this build can use: that GPU, and the current stream."""
    if not (is_torch(data) and data.is_cuda and _can_open(str(data.device))):
        return None
    stream = sys.modules["torch"].cuda.current_stream(data.device).cuda_stream
    return (str(data.device), stream) if _dtype_name(data) in _FORMATS else None


def borrow_on_gpu(data: Any, exact: bool = True) -> Values | None:
    """The same memory, if `gpu_of` finds a GPU. The exact kernels give the CPU's bits there.

    PyTorch's stream sees what is written to it once the result has been dropped.
    """
    if (gpu := gpu_of(data)) is None:
        return None
    capsule = sys.modules["torch"].utils.dlpack.to_dlpack(data.detach().resolve_neg())
    return _engine.borrow_on_gpu(capsule, gpu[0], exact, gpu[1])


def borrow(data: Any) -> Values:
    if (values := borrow_on_gpu(data, exact=False)) is not None:
        return values
    try:
        if not isinstance(data, np.ma.MaskedArray):
            return _engine.borrow(data.detach().resolve_neg() if is_torch(data) else data)
    except TypeError:
        pass
    raise InputError(
        f"this {type(data).__name__} cannot be borrowed. Give an array of floats on the CPU, "
        "or a PyTorch tensor on a GPU."
    )


def load(data: Any, target: str = "fp64", may_borrow: bool = False) -> Values:
    """To be rounded to `target`. Integers become fp64, and floats below 16 bits fp32."""
    array = as_numpy(data)
    if not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"an array of {array.dtype} cannot be used. Give real numbers, as floats.")
    whole, long = array.dtype.kind in "biu", array.dtype == np.longdouble
    format = _FORMATS.get(_dtype_name(data if is_torch(data) else array))
    format = format or ("fp64" if whole or long else "fp32")
    has_integers = whole or isinstance(data, list | tuple)
    if (long or has_integers and (abs(array) >= 2.0**53).any()) and not is_double(target):
        array = _rounded_to_odd(np.asarray(data if isinstance(data, list | tuple) else array, "g"))
    wide = np.require(array, np.float64 if format == "fp64" else np.float32, "AE")
    is_readable = all(stride >= 0 and stride % wide.itemsize == 0 for stride in wide.strides)
    values = _engine.borrow(wide if is_readable else wide.copy())
    return values.to(format) if may_borrow else values.copy(format)


def to_numpy(values: Values) -> Any:
    """A copy, as float32 if that holds the format, and otherwise as float64."""
    return np.asarray(values.export(keeps_half=False))


def like(model: Any, values: Values) -> Any:
    """`values` as the kind of array that `model` is, in its dtype if that holds their format."""
    if values.device != "cpu" and gpu_of(model) is not None:
        torch = sys.modules["torch"]
        wide = torch.float32 if holds("fp32", values.format) else torch.float64
        keeps = holds(_FORMATS[_dtype_name(model)], values.format)
        result = model.new_empty(values.shape, dtype=model.dtype if keeps else wide)
        cast(Values, borrow_on_gpu(result)).assign(values)
        return result
    array = to_numpy(values)
    if isinstance(model, int | float | list | tuple) and not isinstance(model, np.generic):
        return array.tolist()
    typed = model if is_torch(model) else as_numpy(model)
    own = _FORMATS.get(_dtype_name(typed))
    keeps = own is not None and holds(own, values.format)
    if is_torch(model):
        result = sys.modules["torch"].from_numpy(array)
        return result.to(model.device, model.dtype if keeps else result.dtype)
    if keeps:
        array = array.astype(typed.dtype, copy=False)
    return array[()] if isinstance(model, np.generic) else array
