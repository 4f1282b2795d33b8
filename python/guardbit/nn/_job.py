"""`train`, `compare` and `diagnose` on a module. The engine calls back for each loss."""

import atexit
import hashlib
import json
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import _arrays, _engine, _formats, _program
from .._ambient import Ambient, using
from .._engine import InputError, Values
from .._graph import require_in_model
from .._tensor import Tensor
from . import _rule
from ._module import Module, ModuleList, joined, parts_of, set_trained


@atexit.register
def _leave() -> None:
    # After an uncaught error this rank must not wait for the others. Its exit ends them.
    if not hasattr(sys, "last_value"):
        _engine.leave()


def checked(data: Any, name: str) -> Any:
    is_sequence = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_sequence or isinstance(data, str | bytes | Mapping):
        raise InputError(
            f"{name} is {'not given' if data is None else 'a ' + type(data).__name__}. For a "
            "module it is a sequence, such as a list, each of whose items `loss` is called on."
        )
    if len(data) == 0:
        raise InputError(f"{name} is empty. Give at least one item.")
    return data


def checked_loss(loss: Any) -> Any:
    if not callable(loss):
        raise InputError("a module needs `loss`: a function of the module and one item of `data`.")
    return loss


def _contents(data: Any, depth: int = 8) -> Iterator[bytes]:
    """What can be told of the data without running the user's code, which may be slow or random."""
    if isinstance(data, list | tuple | dict) and depth > 0:
        yield b"%d items" % len(data)
        for item in data.items() if isinstance(data, dict) else data:
            yield from _contents(item, depth - 1)
    elif isinstance(data, int | float | str | bytes | np.generic):
        yield ascii(data.item() if isinstance(data, np.generic) else data).encode()
    elif (
        isinstance(data, np.ndarray | Tensor)
        and not (array := _arrays.as_numpy(data)).dtype.hasobject
    ):
        yield f"{array.dtype} {array.shape}".encode()
        for start in range(0, array.size, 1 << 20):
            yield array.flat[start : start + (1 << 20)].tobytes()


def _hash(data: Any) -> str:
    digest = hashlib.sha256()
    for piece in _contents(data):
        digest.update(piece + b",")
    return digest.hexdigest()


def _listed(model: Module) -> list[str]:
    """The paths of the items of the outermost ModuleLists."""
    paths: list[str] = []
    modules = dict(model.named_modules())
    for path in modules:
        is_item = path and isinstance(modules[path.rpartition(".")[0]], ModuleList)
        if is_item and not (paths and path.startswith(paths[-1] + ".")):
            paths.append(path)
    return paths


def _stages(model: Module, given: Any) -> list[str]:
    """Each is given as a module or as its path, and a ModuleList stands for its items."""
    modules = dict(model.named_modules())
    paths = {id(module): path for path, module in modules.items()}
    found = []
    for stage in [given] if isinstance(given, str | Module) else given:
        path = stage if isinstance(stage, str) else paths.get(id(stage))
        if not path or path not in modules:
            raise InputError(
                f"stages has {stage!r:.60}, which is no module inside the model. Give one or its "
                "path."
            )
        is_list = isinstance(modules[path], ModuleList)
        found += [joined(path, item) for item in _listed(modules[path])] if is_list else [path]
    return [path for path in modules if path in found]


def remembered(model: Any) -> Callable[[], None]:
    """Gives a function that puts the modules' attributes and the random states back."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    members = [member for _, own in attributes for member in own.values()]
    tensors = [(x, x._values) for x in members if isinstance(x, Tensor)]
    arrays = [(x, x.copy()) for x in members if isinstance(x, np.ndarray) and x.flags.writeable]
    generators = [
        (x.bit_generator, x.bit_generator.state)
        for x in members
        if isinstance(x, np.random.Generator)
    ]
    python_state, numpy_state = random.getstate(), np.random.get_state()

    def restore() -> None:
        for module, own in attributes:
            module.__dict__ = dict(own)
        for x, values in tensors:
            x._values = values
        for array, before in arrays:
            array[...] = before
        for generator, state in generators:
            generator.state = state
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    return restore


class _Model:
    """Calls the user's loss, with the run's values lent to the parameters."""

    def __init__(self, model: Module, loss: Any) -> None:
        self.model, self.loss = model, checked_loss(loss)
        self.modules = list(model.modules())
        self.parameters = list(model.parameters())
        self.names = {id(module): path for path, module in model.named_modules()}

    def __call__(
        self, tree: _engine.Tree, lent: list[Values], item: Any, is_training: bool
    ) -> Values:
        own = [p._values for p in self.parameters]
        modes = [] if is_training else [(m, m.training) for m in self.modules]
        try:
            for p, values in zip(self.parameters, lent, strict=True):
                p._values = values
            for module, _ in modes:
                module.training = False
            with using(Ambient(job=tree, names=self.names)):
                result = self.loss(self.model, item)
            if not isinstance(result, Tensor):
                raise InputError(
                    f"loss returned {result!r:.60}, a {type(result).__name__}. Return a Guardbit "
                    "tensor, with no .item() or .numpy() on the way."
                )
            require_in_model([result])
            return result._values
        finally:
            for p, values in zip(self.parameters, own, strict=True):
                p._values = values
            for module, mode in modes:
                module.training = mode


def run(words: list[str], flags: dict[str, Any]) -> tuple[Any, Path | None]:
    """Returns what the command prints with --json, and the folder that it wrote."""
    model = flags.pop("model")
    call = _Model(model, flags.pop("loss", None))
    data, held_out = checked(flags.pop("data", None), "data"), flags.pop("eval_data", None)
    # A module that was moved to a GPU is meant to run there.
    if gpus := [p.device for p in call.parameters if p.device != "cpu"]:
        flags["device"] = flags.get("device") or gpus[0]
    stages, count = flags.pop("stages", None), len(data)
    restore = (lambda: None) if words[0] == "train" else remembered(model)

    def loss(tree: _engine.Tree, lent: list[Values], index: int, is_training: bool) -> Values:
        # Each of a diagnosis's passes must compute the same function.
        if words[0] == "diagnose":
            restore()
        return call(
            tree, lent, data[index] if index < count else held_out[index - count], is_training
        )

    job = _engine.Job()
    job.name, job.parts, job.examples = type(model).__name__, parts_of(model), count
    job.loss, job.on_open = loss, restore
    job.blocks = _listed(model)
    job.stages = job.blocks if stages is None else _stages(model, stages)
    job.add_hash("data", _hash(data))
    if held_out is not None:
        job.held_out = len(checked(held_out, "eval_data"))
        job.add_hash("eval_data", _hash(held_out))
    if words[0] == "train":
        job.on_trained = lambda place, values: set_trained(call.parameters[place], values)
    try:
        return run_here(words, flags, job)
    finally:
        restore()


def run_here(
    words: list[str], flags: dict[str, Any], job: _engine.Job | None = None
) -> tuple[Any, Path | None]:
    """For a job, an optimizer's rule, or both, whose code is in this process."""
    flags = dict(flags)
    is_own = _rule.is_own(flags.get("optimizer"))
    rule = _rule.for_engine(flags.pop("optimizer")) if is_own else None

    def run_command(command: list[bytes], model: Any, log: Any, should_stop: Any) -> Any:
        return _engine.run_command(command, model, log, should_stop, rule)

    return hosted(words, flags, job, run_command)


def hosted(
    words: list[str], flags: dict[str, Any], model: Any, run_command: Any
) -> tuple[Any, Path | None]:
    """Runs a command in this process, with its log and its signals."""

    def log(text: bytes) -> None:
        _program.show(text.decode(errors="replace"))

    words = _formats.spelt_out([*words, *_program.words_for(flags), "--json"], runs_here=True)
    command = [os.fsencode(word) for word in words]
    with _program.deferring_signals(with_interrupt=True) as caught:
        try:
            result, out = run_command(command, model, log, lambda: bool(caught))
        except RuntimeError as stopped:
            if not caught:
                raise
            _program.show(f"{stopped}\n")
    return json.loads(_formats.by_name(result)), Path(os.fsdecode(out)).resolve() if out else None
