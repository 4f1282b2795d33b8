"""Where an op is running: its module, its pass, and the line that called it."""

import bisect
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._engine import InputError

_LIBRARIES = tuple(
    f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
# Names that a user knows, for the ops that PyTorch runs in their place.
_PLAIN_NAMES = {"_to_copy": "cast", "gemm": "mm", "layer_product": "linear"}
_COMPILED = "torch.compile hides a model's ops from Guardbit. Run the model without it."


class Place(NamedTuple):
    module: str
    op: str
    source: str


@functools.cache
def name_of(func: Any) -> str:
    name: str = func.overloadpacket.__name__
    if "scaled_dot_product" in name:
        return "attention"
    return _PLAIN_NAMES.get(name) or name.strip("_").removeprefix("native_").removeprefix("safe_")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_in_checkpoint() -> bool:
    return any(
        frame.f_code.co_filename.endswith("torch/utils/checkpoint.py") for frame in _frames()
    )


def source() -> str:
    """The FILE:LINE of the innermost caller outside PyTorch and Guardbit."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def has_ranks() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def require_model(model: Any, caller: str) -> None:
    """Refuses what runs its ops out of sight."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{caller}: the model is a {type(model).__name__}. Give a torch.nn.Module."
        )
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{path or 'the model'} is TorchScript. Give the module as it was written."
            )
        if hasattr(module.forward, "_torchdynamo_orig_callable") or module._compiled_call_impl:
            raise InputError(_COMPILED)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"{name} is lazy, and has no values yet. Call the model once first.")
        require_plain_tensors([type(parameter)])


def require_plain_tensors(types: Any) -> None:
    for kind in types:
        has_own_ops = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if has_own_ops and kind.__name__ != "FakeTensor":
            raise InputError(
                f"a {kind.__name__} runs its own ops, out of Guardbit's sight. Use a model with "
                "plain tensors, on one rank."
            )


@contextmanager
def refusing_compiled_functions() -> Iterator[None]:
    """Under a dispatch mode, PyTorch would silently run them uncompiled."""

    def refuse(*_: Any, **__: Any) -> None:
        raise InputError(_COMPILED)

    from torch._dynamo import convert_frame

    with replacing(convert_frame.CatchErrorsWrapper, "__call__", refuse):
        yield


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Observing(TorchDispatchMode):
    """Hands each op to a function, which runs it."""

    def __init__(self, see: Callable[[Any, Any, Any, Any], Any]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.see(func, types, args, kwargs or {})


class _Stack(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


class Places:
    """Follows the calls of modules. Its hooks are PyTorch's global ones, so no model is changed."""

    def __init__(self) -> None:
        self.paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._tensor_names: dict[int, str] = {}
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stack = _Stack()
        # The numbers of autograd's nodes, rising, and the place that made each.
        self._numbers: list[int] = []
        self._makers: list[Place] = []

    def name(self, model: nn.Module) -> None:
        self.models.add(model)
        self.paths.update({module: path for path, module in model.named_modules()})
        for name, x in (*model.named_buffers(), *model.named_parameters()):
            self._tensor_names[id(x)] = name

    @contextmanager
    def following(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True) as leaving,
        ):
            try:
                yield
            finally:
                hooks._global_forward_hooks_always_called.pop(leaving.id, None)

    def entered(self, module: nn.Module) -> None:
        """For a subclass."""

    def left_model(self, output: Any) -> None:
        """For a subclass: the outermost module has returned."""

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if module in self.paths:
            self._stack.modules.append(module)
            self.entered(module)

    def _leave(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        stack = self._stack.modules
        if stack and stack[-1] is module:
            stack.pop()
            if not stack:
                self.left_model(output)

    @property
    def is_in_model(self) -> bool:
        return bool(self._stack.modules)

    @property
    def module(self) -> nn.Module:
        return self._stack.modules[-1]

    @property
    def path(self) -> str:
        stack = self._stack.modules
        return self.paths[stack[-1]] if stack else ""

    def of(self, func: Any) -> tuple[Place, Any]:
        """For a dispatch mode. In backward, it gives the forward op's place and autograd's node."""
        stack, node = self._stack.modules, torch._C._current_autograd_node()
        # A checkpoint runs its forward again inside backward, with gradients enabled.
        if node is not None and not stack and not torch.is_grad_enabled():
            return self.maker_of(node), node
        op = name_of(func)
        if op in ("mm", "addmm") and stack and isinstance(stack[-1], nn.Linear):
            op = "linear"
        place = Place(self.path, op, source())
        # Autograd has numbered this op's node by now.
        number = torch._C._autograd._get_sequence_nr() - 1
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._makers.append(place)
        return place, None

    def maker_of(self, node: Any) -> Place:
        if hasattr(node, "variable"):
            return Place(self.name_of_tensor(node.variable).rpartition(".")[0], "accumulate", "")
        index = bisect.bisect_right(self._numbers, node._sequence_nr()) - 1
        place = self._makers[index] if index >= 0 else Place("", node.name(), "")
        is_own_function = isinstance(node, torch.autograd.function.BackwardCFunction)
        if is_own_function and place.op != "linear":
            return place._replace(op=node.name().removesuffix("Backward"))
        return place

    def name_of_tensor(self, x: torch.Tensor) -> str:
        """That of a parameter or a buffer, or else nothing."""
        return self._tensor_names.get(id(x if x._base is None else x._base), "")

    def forget_old_nodes(self) -> None:
        """So that a long run takes no more and more memory."""
        del self._numbers[:-200_000], self._makers[:-200_000]
