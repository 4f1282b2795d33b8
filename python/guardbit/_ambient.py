"""What ops consult as they run: the recipe, the scope, the observers and the seed."""

from __future__ import annotations

import itertools
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from . import _engine
from ._arrays import is_torch_module, text_of
from ._engine import InputError


class Reach(IntEnum):
    """Which scaled formats, such as int8, reach a tensor or a product. As in engine/recipe.h."""

    NONE = 0
    NAMED = 1
    ALWAYS = 2


@dataclass(frozen=True)
class Ambient:
    recipe: _engine.Recipe | None = None
    path: str = ""
    reach: Reach = Reach.ALWAYS
    # The scopes that have been entered under the recipe, and the ops that have run.
    paths: set[str] | None = None
    ops: set[str] | None = None
    # The path of each module of the model that is running, by its id.
    names: dict[int, str] | None = None
    # Inside `train`, `compare` or `diagnose`: the engine's copy of the model. The job then has the
    # recipe, the tape and the observers.
    job: _engine.Tree | None = None
    observers: tuple[Callable[[Any], object], ...] = ()
    recording: bool = True
    # Those of the whole process, if None.
    seeds: Iterator[tuple[int, int]] | None = None

    @property
    def has_recipe(self) -> bool:
        return self.recipe is not None or self.job is not None


def seeds_from(seed: int) -> Iterator[tuple[int, int]]:
    """One for each op."""
    return zip(itertools.repeat(operator.index(seed) % 2**64), itertools.count())


BARE = Ambient(recording=False)
current = ContextVar("guardbit", default=Ambient())  # noqa: B039 (it is frozen)
_seed, _forks = 0, 0
_seeds = seeds_from(_seed)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _start_child() -> None:
    # It has none of its parent's helper threads, and must not wait for them.
    _engine.set_thread_count(1)
    # Each child draws its own random numbers, and the same ones when the program is run again.
    manual_seed(hash((_seed, _forks)))


os.register_at_fork(before=_count_fork, after_in_child=_start_child)


@contextmanager
def using(base: Ambient | None = None, **changes: Any) -> Iterator[None]:
    token = current.set(replace(base or current.get(), **changes))
    try:
        yield
    finally:
        current.reset(token)


def next_seed() -> tuple[int, int]:
    return next(current.get().seeds or _seeds)


def manual_seed(seed: int) -> None:
    """Restarts the random numbers of stochastic rounding. A process starts at seed 0."""
    global _seed, _seeds, _forks
    _seed, _seeds, _forks = operator.index(seed), seeds_from(seed), 0


def refuse_in_job(what: str, instead: str) -> None:
    if current.get().job is not None:
        raise InputError(f"{what} cannot be used inside train, compare or diagnose. {instead}")


@contextmanager
def under(precision: str) -> Iterator[None]:
    """Ops in the block follow this recipe."""
    refuse_in_job(
        "a second recipe", "Give `precision` an entry for that module, as in head:compute=fp32."
    )
    recipe, paths = _engine.Recipe(text_of(precision, "the recipe")), {current.get().path}
    with using(recipe=recipe, paths=paths, ops=set()):
        yield
    # Ops check their own formats. A full check would also refuse what only a LoRA layer cannot do.
    if ":" in precision:
        recipe.check(sorted(paths))


# The roles that only some ops obey, with those ops.
_OPS_OF_ROLES = {
    **{
        role: {"attention", "causal_attention"}
        for role in ("scores", "attention", "accumulate.attention", "softmax")
    },
    "cache": {"built-in model"},
    "residual": {"add_residual", "embedding"},
}


def _refuse_idle_roles(precision: str) -> None:
    entries, now = precision.split(","), current.get()
    for role, ops in _OPS_OF_ROLES.items():
        if role not in precision.lower() or ops & (now.ops or set()):
            continue
        naming = re.compile(rf"(^|:)\s*{role}(\.\w+)*\s*=", re.IGNORECASE)
        others = [entry for entry in entries if not naming.search(entry)]
        asked, without = _engine.Recipe(precision), _engine.Recipe(",".join(others))
        for path in now.paths or ():
            own, usual = (_engine.roles_at(r, path, Reach.ALWAYS)[role] for r in (asked, without))
            if own != usual:
                raise InputError(
                    f"autocast cannot obey `{role}`: the block ran no {min(ops)}. Use that op, or "
                    "put your own in a scope, and give that its own `compute`."
                )


def _refuse_torch_layer(module: Any, _inputs: object) -> None:
    is_layer = type(module).forward.__module__.startswith("torch.") and not [*module.children()]
    if is_layer and current.get().recipe is not None:
        raise InputError(
            f"autocast cannot apply a recipe to PyTorch's {type(module).__name__}. Give it the "
            "model too: guardbit.autocast(recipe, model)."
        )


def _refusing_torch_layers() -> AbstractContextManager[object]:
    if "torch.nn" not in sys.modules:
        return nullcontext()
    hooks = sys.modules["torch.nn"].modules.module
    handle: AbstractContextManager[object] = hooks.register_module_forward_pre_hook(
        _refuse_torch_layer
    )
    return handle


@contextmanager
def autocast(precision: str = "bf16-mixed", model: Any = None) -> Iterator[None]:
    """Ops in the block follow this recipe, and so will their gradients.

    With a `torch.nn.Module`, that runs as it would on an NVIDIA card, and is then left as it was.
    What it cannot obey is an InputError: a PyTorch layer with no `model` and, when the block ends,
    a glob that has matched no scope, or a role such as `scores` that no op has had a use for.
    """
    if is_torch_module(model):
        from .torch._autocast import emulation

        with emulation.autocast(text_of(precision, "the recipe"), model):
            yield
        return
    if model is not None and not hasattr(model, "named_modules"):
        raise InputError(
            f"autocast: the model is a {type(model).__name__}. Give a module, or none."
        )
    with under(precision), _refusing_torch_layers():
        yield
        _refuse_idle_roles(precision)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Names the ops in the block, for a recipe's globs and for observers. Scopes nest."""
    outer = current.get()
    path = f"{outer.path}.{name}" if outer.path else name
    if outer.paths is not None:
        outer.paths.add(path)
    with using(path=path):
        yield


@contextmanager
def no_grad() -> Iterator[None]:
    """Ops in the block are not recorded for `backward`."""
    with using(recording=False):
        yield
