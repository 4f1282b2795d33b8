"""How an op reaches the engine, and the graph that joins recorded ops.

The engine's tape is one list, replayed once. A notebook has many graphs alive at a time, and drops
most without a backward pass. So each op has a tape of its own, which its result keeps alive. Only
inside `train`, `compare` and `diagnose` do all ops go onto one tape, which is the run's.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _engine
from ._ambient import BARE, current, next_seed, seeds_from, using
from ._engine import InputError, Values

if TYPE_CHECKING:
    from ._tensor import Tensor

_order = itertools.count()


class Node:
    """A recorded op. A source is where an input's gradient goes: a node, a tensor, or None."""

    def __init__(self, step: _engine.Step, sources: list[Any]) -> None:
        self.step: _engine.Step | None = step
        self.sources = sources
        self.order = next(_order)
        self.observers = current.get().observers

    def tell_observers(self, phase: str) -> None:
        if self.step is None or not self.observers:
            return
        for event in self.step.take_events():
            # With seeds of its own, an observer changes no later result.
            with using(BARE, seeds=seeds_from(self.order)):
                for observer in self.observers:
                    observer((phase, *event))


def apply(
    op: str,
    *inputs: Tensor,
    number: float = 0,
    integers: Sequence[int] = (),
    format: str = "",
    code: _engine.Code | None = None,
) -> Tensor:
    """Runs one of the ops in ../ops.cpp."""
    now = current.get()
    values = [x._values for x in inputs]
    if now.job is not None:
        if now.recording:
            require_in_model(inputs)
        # A loss that was rounded to 16 bits would have three digits, and could take no loss scale.
        is_a_number = (op in ("sum", "mean", "max") and not integers) or not any(
            x.shape for x in values
        )
        how = (now.recording, is_a_number, next(now.seeds) if now.seeds else None)
        result = _engine.run_in_job(op, values, number, integers, format, code, *how)
        return inputs[0]._of(result)
    if now.ops is not None:
        now.ops.add(op)
    sources = [(x._node or x) if now.recording and x.requires_grad else None for x in inputs]
    wanted = [source is not None for source in sources]
    where = (now.recipe, now.path, now.reach, next_seed(), bool(now.observers))
    step = _engine.Step(op, values, wanted, number, integers, format, code, *where)
    node = Node(step, sources)
    node.tell_observers("forward")
    return inputs[0]._of(step.result, node if any(wanted) and not step.result.has_codes else None)


def require_in_model(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if x._node is not None or x._is_watched and not x._values.is_parameter:
            raise InputError(
                f"a tensor of the shape {list(x.shape)} requires a gradient, but is not among the "
                "model's parameters, so it would not be trained. Make it an nn.Parameter, keep "
                "modules in an nn.ModuleList and not a list, or use .detach() or no_grad()."
            )


def backward(root: Any, dy: Values) -> Iterator[tuple[Any, Values]]:
    """Gives each tensor that the gradient reaches, with its gradient."""
    # By identity. As on the engine's tape, the terms of a gradient are summed wide, latest first.
    terms: dict[int, list[Values]] = {}
    waiting: list[tuple[int, Node]] = []
    leaves = []

    def send(source: Any, term: Values) -> None:
        if id(source) not in terms:
            if isinstance(source, Node):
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
        yield leaf, _engine.total(terms[id(leaf)])
