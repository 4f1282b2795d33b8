"""A tree of named parameters, whose paths are the scopes that a recipe's globs match."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

from .. import _arrays, _engine
from .._ambient import Reach, current, refuse_in_job, using
from .._engine import InputError, Values
from .._tensor import Tensor, is_device, tensor

Kind = TypeVar("Kind")


class Parameter(Tensor):
    """A tensor that a module trains, or with `requires_grad=False` keeps frozen."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        self._values, self._node, self.grad = tensor(data)._values, None, None
        self.requires_grad = requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self._is_watched)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def set_trained(parameter: Tensor, values: Values) -> None:
    """It keeps its format if that loses nothing."""
    keeps = _engine.holds(parameter.dtype, values.format)
    parameter._values = (values.to(parameter.dtype) if keeps else values).on(parameter.device)


class Module:
    """Subclass it, set layers and parameters as attributes, and define `forward`."""

    training = True
    # Which scaled formats reach its own products, and its parameter `weight`.
    _reach, _weight_reach = Reach.ALWAYS, Reach.NONE

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method.")

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._in_scope(lambda: self.forward(*args, **options))

    def _in_scope(self, work: Callable[[], Any]) -> Any:
        now = current.get()
        names = now.names or {}
        if id(self) not in names:
            # A module that is no part of a job's model, such as a teacher, has its caller's scope.
            if now.job is not None:
                return work()
            names = {id(m): joined(now.path, path) for path, m in self.named_modules()} | names
            if now.paths is not None:
                now.paths.update(names.values())
        with using(replace(now, path=names[id(self)], reach=self._reach, names=names)):
            return work() if now.job is None else now.job.call(names[id(self)], work)

    def _own(self, kind: type[Kind]) -> list[tuple[str, Kind]]:
        return [(name, member) for name, member in vars(self).items() if isinstance(member, kind)]

    def _walk(self, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Under each of its paths, if a module has several."""
        yield path, self
        for name, child in self._own(Module):
            if id(child) not in (*above, id(self)):
                yield from child._walk(joined(path, name), (*above, id(self)))

    def _aliases(self) -> Iterator[tuple[str, Parameter]]:
        return (
            (joined(path, name), p) for path, m in self._walk() for name, p in m._own(Parameter)
        )

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This one and all inside it, parents first. One that is shared has its first path."""
        return _first_of_each(self._walk())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _first_of_each(self._aliases())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Tensor]:
        """The values as they are now. A shared parameter is there under each of its names."""
        return {name: parameter.detach() for name, parameter in self._aliases()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Copies arrays into the parameters, which keep their formats. A mistake changes none."""
        refuse_in_job("load_state_dict", "Call it before.")
        own = dict(self._aliases())
        given = {id(own[name]) for name in state_dict if name in own}
        unknown = [name for name in state_dict if name not in own]
        missing = [name for name, p in self.named_parameters() if id(p) not in given]
        if strict and (unknown or missing):
            raise InputError(
                f"load_state_dict: {missing[:8]} are missing, and {unknown[:8]} are unknown. "
                "Correct the names, or give strict=False."
            )
        loaded = []
        for name in filter(own.__contains__, state_dict):
            data, p = state_dict[name], own[name]
            values = data._values if isinstance(data, Tensor) else _arrays.load(data, p.dtype)
            if tuple(values.shape) != p.shape:
                raise InputError(f"load_state_dict: {name} is {list(p.shape)}, not {values.shape}.")
            loaded.append(
                (p, values.copy(p.dtype) if isinstance(data, Tensor) else values.to(p.dtype))
            )
        for p, values in loaded:
            p._values = values.on(p.device)

    def to(self, dtype: str) -> Self:
        """Stores the parameters in a format with no scale, or on "cpu", "cuda" or "cuda:N".

        A run takes its formats from the recipe. Its `device` is by default the module's.
        """
        refuse_in_job("Module.to", "The run chooses the formats and the device.")
        if is_device(dtype):
            for p in self.parameters():
                p._values, p.grad = p._values.on(dtype), None
            return self
        if tensor([[0]], dtype)._values.has_codes:
            raise InputError(
                f"{dtype} cannot hold every parameter. Freeze the layers, and use frozen={dtype}."
            )
        for p in self.parameters():
            p._values, p.grad = p._values.to(dtype), None
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)


def _first_of_each(named: Iterable[tuple[str, Kind]]) -> Iterator[tuple[str, Kind]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


class ModuleList(Module):
    """Modules with the names 0, 1, 2 and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)

    def _items(self) -> list[Any]:
        return [module for name, module in self._own(Module) if name.isdigit()]

    def append(self, module: Module) -> Self:
        self._put(len(self), module)
        return self

    def _put(self, index: int, module: Module) -> None:
        if not isinstance(module, Module):
            raise InputError(
                f"a ModuleList takes guardbit.nn modules, not a {type(module).__name__}."
            )
        setattr(self, str(index), module)

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __getitem__(self, index: Any) -> Any:
        return self._items()[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(range(len(self))[index], module)


def parts_of(model: Module, with_frozen: bool = True) -> list[Any]:
    """The model as python/tree.h takes it, with its parameters in the order of `parameters`."""
    first_names = {
        id(p): name for name, p in model.named_parameters() if with_frozen or p.requires_grad
    }
    parts, paths = [], {path for path, _ in model.named_modules()}
    for path, module in model.named_modules():
        if path.rpartition(".")[0] not in paths:
            raise InputError(f'the module "{path}" has a dot in its own name. Rename it.')
        weights = [
            (
                name,
                p._values,
                p.requires_grad,
                module._weight_reach if name == "weight" else Reach.NONE,
            )
            for name, p in module._own(Parameter)
            if first_names.get(id(p)) == joined(path, name)
        ]
        parts.append((path, path.rpartition(".")[0], module._reach, weights))
    return parts
