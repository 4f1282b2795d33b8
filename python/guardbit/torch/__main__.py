"""Runs an unchanged script under `check` and `watch`, and under a recipe if one is given."""

import argparse
import functools
import runpy
import sys
import textwrap
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._engine import Diverged, InputError, Recipe
from ._autocast.cure import cast
from ._autocast.emulation import Emulation
from ._autocast.plan import plan_for, refuse_roles, roles_named
from ._check import check
from ._places import replacing, require_model
from ._watch import Watcher


def _say(finding: dict[str, Any]) -> None:
    lines = [f"guardbit: {finding['kind']}"]
    for label, text in (("cause", finding["finding"]), ("fix", finding["fix"])):
        lines.append(
            textwrap.fill(
                text,
                100,
                initial_indent=f"  {label:8}",
                subsequent_indent=" " * 10,
                break_on_hyphens=False,
            )
        )
    print("\n".join(lines), file=sys.stderr, flush=True)


class _Script:
    """A model is any module with parameters that the script calls from outside the others."""

    def __init__(self, recipe: str | None) -> None:
        self.watcher, self.emulation = Watcher(), recipe and Emulation(recipe)
        self.findings: dict[str, dict[str, Any]] = {}
        self.has_model = False
        self._made: dict[type, weakref.WeakSet[Any]] = {}
        self._checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def start(self, stack: ExitStack) -> None:
        for kind in (torch.optim.Optimizer, torch.amp.GradScaler):
            stack.enter_context(replacing(kind, "__init__", self._noting(kind)))
        call = nn.Module.__call__
        stack.enter_context(
            replacing(nn.Module, "__call__", lambda *a, **k: self._call(call, *a, **k))
        )
        if self.emulation:
            stack.enter_context(self.emulation.running(None))
        stack.enter_context(self.watcher.running())

    def _noting(self, kind: Any) -> Callable[..., None]:
        initialise, made = kind.__init__, self._made.setdefault(kind, weakref.WeakSet())

        @functools.wraps(initialise)
        def noted(new: Any, *args: Any, **kwargs: Any) -> None:
            initialise(new, *args, **kwargs)
            made.add(new)
            self._checked.clear()

        return noted

    def _check(self, model: nn.Module) -> None:
        own = set(model.parameters())
        optimizers = [
            o
            for o in self._made[torch.optim.Optimizer]
            if any(p in own for g in o.param_groups for p in g["params"])
        ]
        scaler = next((s for s in self._made[torch.amp.GradScaler] if s.is_enabled()), None)
        for optimizer in optimizers or [None]:
            for finding in check(model, optimizer, scaler):
                if self.findings.setdefault(finding["kind"], finding) is finding:
                    _say(finding)

    def _adopt(self, model: nn.Module) -> None:
        require_model(model, "the script")
        self.has_model = True
        self.watcher.name(model)
        if self.emulation:
            plan = plan_for(self.emulation.recipe, model)
            self.emulation.adopt(model, plan)
            plan.apply(model)

    def _call(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_known = module in self.watcher.paths
        is_model = module in self.watcher.models or not is_known
        # In backward, a checkpoint calls a part again, under the autocast that it had.
        is_inner = (
            self.watcher.is_in_model or not is_model and torch._C._current_graph_task_id() >= 0
        )
        if is_inner or not is_known and next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        if not is_known:
            self._adopt(module)
        with self.emulation.autocast_for(module) if self.emulation else nullcontext():
            if is_model and module not in self._checked:
                self._checked.add(module)
                self._check(module)
            result = call(module, *args, **kwargs)
        # The script's loss is outside the recipe, and was written for fp32.
        return cast(result, torch.float32) if self.emulation and is_model else result


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m guardbit.torch", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--precision", metavar="RECIPE", help="run the script's models under this recipe"
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    path = Path(options.script)
    if not path.is_file():
        parser.error(f"{path} is no file.")
    sys.argv, sys.path[0] = [options.script, *options.arguments], str(path.resolve().parent)
    try:
        if options.precision is not None:
            Recipe(options.precision)
            refuse_roles(options.precision)
            for role in roles_named(options.precision) & {"moments", "update"}:
                raise InputError(
                    f"`{role}` is the optimizer's. Give it to guardbit.torch.AdamW in the script."
                )
        script, ending = _Script(options.precision), None
        with ExitStack() as stack:
            script.start(stack)
            try:
                runpy.run_path(options.script, run_name="__main__")
            except SystemExit as exit:
                ending = exit
        if script.watcher.diverged is not None:
            raise script.watcher.diverged  # The script has caught it.
    except (Diverged, InputError) as error:
        print(f"guardbit: {error}", file=sys.stderr)
        return 3 if isinstance(error, Diverged) else 2
    if not script.has_model:
        print(
            "guardbit: the script called no module with parameters, so nothing was checked.",
            file=sys.stderr,
        )
    if ending is not None:
        raise ending
    return 0


if __name__ == "__main__":
    sys.exit(main())
