"""Stops at the first infinity or NaN, on the user's own device and dtypes."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _engine
from .._engine import Diverged
from . import _scaling
from ._bad_values import Lineage
from ._memory import floats_in
from ._places import (
    Observing,
    Place,
    Places,
    is_in_checkpoint,
    refusing_compiled_functions,
    replacing,
    require_model,
    require_plain_tensors,
    source,
)
from ._signatures import results_of, signature_of

# A loop that never runs backward still has its records read, and dropped.
_MOST_PENDING = 200_000


class Watcher(Places):
    """Outside a model, it follows only what is computed from the model's results."""

    def __init__(self) -> None:
        super().__init__()
        self.lineage = Lineage(self)
        self.diverged: Diverged | None = None
        self._step, self._backward_pass = 1, -1
        self._is_updating = self._is_busy = False

    def see(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self._is_busy:
            return func(*args, **kwargs)
        if types:
            require_plain_tensors(types)
        if self._is_updating and not self.is_in_model and torch._C._current_graph_task_id() < 0:
            return func(*args, **kwargs)
        place, node = self.of(func)
        if node is not None and (task := torch._C._current_graph_task_id()) != self._backward_pass:
            self._backward_pass = task
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if signature_of(func).is_view or types:
            return func(*args, **kwargs)
        if node is None and not self.is_in_model:
            if not any(map(self.lineage.was_made_here, floats_in(args))):
                return func(*args, **kwargs)
        parents = self.lineage.inputs_of(func, args, kwargs, place, node)
        result = func(*args, **kwargs)
        results = results_of(func, args, kwargs, result, node is None)
        self.lineage.made(func, args, results, place, node, parents)
        return result

    def settle(self) -> None:
        with replacing(self, "_is_busy", True):
            fault = self.lineage.settle(True, lambda: _scaling.loss_scale()[1])
            scale = _scaling.loss_scale()[0] if fault else 1.0
        self.forget_old_nodes()
        if fault is not None and self.diverged is None:
            report = fault.report(max(1, self._step - (fault.phase == "update")), scale)
            self.diverged = Diverged(
                "a value is not finite.\n\n" + _engine.describe(json.dumps(report)).rstrip()
            )
            self.diverged.first_nonfinite = report
            raise self.diverged

    def _end_backward(self) -> None:
        # A checkpoint may run a backward pass of its own, inside a node of the real one.
        if torch._C._current_autograd_node() is None:
            self.settle()

    def left_model(self, output: Any) -> None:
        is_inference = not torch.is_grad_enabled() and not is_in_checkpoint()
        if is_inference or len(self.lineage.pending) > _MOST_PENDING:
            self.settle()

    def _begin_update(self, *_: Any) -> None:
        self._is_updating = True

    def _end_update(self, optimizer: Any, *_: Any) -> None:
        """An optimizer's step counts as one op for each weight."""
        self._is_updating, line = False, source()
        with replacing(self, "_is_busy", True):
            for p in floats_in(group["params"] for group in optimizer.param_groups):
                if p.grad is not None:
                    module = self.name_of_tensor(p).rpartition(".")[0]
                    place = Place(module, type(optimizer).__name__.lower(), line)
                    parents = [
                        self.lineage.record_of(x, place, "update")
                        for x in floats_in([p.grad.detach()])
                    ]
                    self.lineage.note(p.detach(), place, "update", parents)
        self._step += 1

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in (
                refusing_compiled_functions(),
                _scaling.noticing_scalers(),
                self.following(),
                register_optimizer_step_pre_hook(self._begin_update),
                register_optimizer_step_post_hook(self._end_update),
                Observing(self.see),
            ):
                stack.enter_context(part)
            try:
                yield
            except Exception:
                self.settle()  # A bad value that came first is the likelier cause.
                raise
            self.settle()


@contextmanager
def watch(model: nn.Module) -> Iterator[None]:
    """Raises `Diverged` for the first op that makes an infinity or a NaN from finite values.

    It changes no bit. It looks when a backward pass ends, when the model returns under `no_grad`,
    and when the block ends, so the error comes before an optimizer's step.
    """
    require_model(model, "watch")
    watcher = Watcher()
    watcher.name(model)
    with watcher.running():
        yield
