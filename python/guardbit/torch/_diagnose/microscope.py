"""Follows one pass of a diagnosis, op by op."""

import collections
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ... import _engine
from ..._ambient import Reach
from .._bad_values import MASKED, Lineage, Record, State
from .._memory import HALVES, borrow, each_float, floats_in
from .._places import Place, Places, name_of
from .._signatures import results_of, signature_of, written_by
from .reference import Choices, drawn_in_fp32, in_dtype
from .sites import Activity

aten = torch.ops.aten
_LAYER_PRODUCT = torch.ops.guardbit.layer_product.default
# The place of each product's input among its arguments.
_PRODUCTS = {
    aten.mm.default: 0,
    aten.addmm.default: 1,
    aten.bmm.default: 0,
    aten.convolution.default: 0,
    _LAYER_PRODUCT: 0,
}
# Ops that only join or move values. A module that has no others is no site.
_JOINS = {"add", "cast", "clone", "cat", "stack", "copy", "dropout"}


class WentBad(BaseException):
    """Nothing after the first bad value is worth computing. No model may catch this."""


@dataclass
class Knowledge:
    """What the reference has shown."""

    # Of the examined batch: each result's shape and sketch.
    sketches: dict[Any, tuple[torch.Size, _engine.Sketch]] = field(default_factory=dict)
    choices: dict[int, dict[Any, torch.Tensor]] = field(default_factory=dict)
    modules: Activity = field(default_factory=Activity)
    # The lines that cast to a narrower dtype, and the ops that have no fp64 form.
    casts: dict[str, None] = field(default_factory=dict)
    narrow_ops: dict[str, None] = field(default_factory=dict)


def _without_mask(x: torch.Tensor) -> torch.Tensor:
    """Each dtype has its own lowest number, which must not count as an error."""
    return x.masked_fill(x <= MASKED, -math.inf)


class Microscope(Places):
    def __init__(self, request: _engine.Request, known: Knowledge, stays_wide: bool) -> None:
        super().__init__()
        self._request, self._known, self._stays_wide = request, known, stays_wide
        self._reports, self._is_reference = request.reports, request.is_reference
        self.lineage = Lineage(self)
        self.choices = Choices(known.choices.setdefault(request.first_item, {}), self._is_reference)
        self.fault: Record | None = None
        self.near_limit: Record | None = None
        self.largest_gradient = self.operations = 0.0
        # The weights that a recipe has narrowed, by their memory, with their values from before.
        self.unrounded: dict[int, torch.Tensor] = {}
        self.wide_modules: set[str] = set()
        self._counts: collections.Counter[Any] = collections.Counter()
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._users_memory: set[torch.UntypedStorage] = set()
        self._reshuffles = request.reshuffles

    def entered(self, module: torch.nn.Module) -> None:
        self._known.modules.called.add(self.path)

    def _keep_copies(self, written: list[Any]) -> None:
        for x in written:
            if isinstance(x, torch.Tensor) and x.layout is torch.strided:
                if not self.lineage.was_made_here(x) or x.untyped_storage() in self._users_memory:
                    self._users_memory.add(x.untyped_storage())
                    self._overwritten.append((x.data, x.clone()))

    def undo_writes(self) -> None:
        """Those into tensors that were there before the pass, such as the user's data."""
        for x, before in reversed(self._overwritten):
            x.copy_(before)

    def finish(self) -> None:
        self.fault = self.fault or self.lineage.settle(True)

    def see(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        place, node = self.of(func)
        signature = signature_of(func)
        if signature.is_view or types:
            return func(*args, **kwargs)
        if node is not None and func is aten._to_copy.default and place.module in self.wide_modules:
            # A wide module's gradient must fit the module that gave it its input.
            maker = (
                self.maker_of(node.next_functions[0][0] or node) if node.next_functions else place
            )
            place = place._replace(module=maker.module)
        self._keep_copies(written_by(func, args, kwargs))
        kind = (place.module, place.op, node is None, name_of(func))
        self._counts[kind] += 1
        key = (*kind, self._counts[kind])

        parents = self.lineage.inputs_of(func, args, kwargs, place, node)
        is_choice = Choices.has_one(func, args)
        is_measured = (
            self._reports is not None and parents and not (signature.is_random or is_choice)
        )
        exact = self._exact(func, args, kwargs, node) if is_measured else None
        if is_choice:
            result = self.choices.run(func, args, kwargs, key)
        else:
            result = self._run(func, args, kwargs, place, node)
        results = results_of(func, args, kwargs, result, node is None)
        if self._reshuffles and func in _PRODUCTS:
            self._reshuffle(results[0])

        records = self.lineage.made(func, args, results, place, node, parents)
        self.fault = self.lineage.settle(False)
        for index, record in enumerate(records):
            if record.origin is record and record.given is None and not signature.written:
                self._explain(record, func, args, kwargs, node, index)
            if self.near_limit is None and record.is_near_limit:
                self.near_limit = record
        if self.fault is not None:
            raise WentBad
        if self._is_reference:
            self._learn(func, args, place, results, records, key)
        elif exact is not None:
            self._report(func, args, place, results, exact, records, key)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, place: Place, node: Any) -> Any:
        signature = signature_of(func)
        if signature.is_random:
            return drawn_in_fp32(func, args, kwargs, self._stays_wide)
        is_cast = func is aten._to_copy.default
        # In backward, a cast gives a gradient the dtype of its tensor, which autograd checks.
        if not self._stays_wide or signature.written or is_cast and node is not None:
            return func(*args, **kwargs)
        if (
            is_cast
            and args[0].dtype == torch.float64
            and kwargs.get("dtype") in (torch.float32, *HALVES)
        ):
            self._known.casts[Path(place.source).name] = None
        # A mistake of the model's is raised again by the second try.
        with suppress(RuntimeError):
            return in_dtype(func, args, kwargs, torch.float64)
        result = each_float(torch.Tensor.double, in_dtype(func, args, kwargs, torch.float32))
        self._known.narrow_ops[place.op] = None
        return result

    def _exact(self, func: Any, args: Any, kwargs: Any, node: Any) -> list[torch.Tensor] | None:
        """The op's results in fp64, on the same inputs and on weights that were never rounded."""

        def unrounded(x: torch.Tensor) -> torch.Tensor:
            before = self.unrounded.get(x.untyped_storage().data_ptr())
            return (
                x
                if before is None
                else before.as_strided(
                    x.shape, x.stride(), before.storage_offset() + x.storage_offset()
                )
            )

        try:
            result = in_dtype(func, each_float(unrounded, args), kwargs, torch.float64)
        except RuntimeError:
            return None  # It has no fp64 form.
        return None if result is None else results_of(func, args, kwargs, result, node is None)

    def _reshuffle(self, x: torch.Tensor) -> None:
        """Moves each value by about one rounding."""
        noise = torch.rand(
            x.shape,
            generator=torch.Generator().manual_seed(self._request.rounding_seed),
            device="cpu",
        )
        x.copy_(
            x.double() * (1 + (noise.to(x.device).double() - 0.5) * 2 * torch.finfo(x.dtype).eps)
        )
        self._reshuffles = False

    def _explain(
        self, record: Record, func: Any, args: Any, kwargs: Any, node: Any, index: int
    ) -> None:
        exact = self._exact(func, args, kwargs, node)
        if exact is None:
            return
        record.exact_peak = float(exact[index].abs().max())
        if func is not _LAYER_PRODUCT or not record.exact_peak <= torch.finfo(record.dtype).max:
            return
        roles = _engine.roles_at(_engine.Recipe(args[3]), args[4], Reach.ALWAYS)
        operands = min(roles["matmul"][0], key=_engine.largest_finite)
        if record.largest_input > _engine.largest_finite(operands):
            record.cause = ("matmul", operands)
        elif (sums := roles["accumulate"][0][0]) not in ("fp32", "fp64"):
            record.cause = ("accumulate", sums)

    def _learn(
        self, func: Any, args: Any, place: Place, results: Any, records: list[Record], key: Any
    ) -> None:
        is_forward = key[2]
        if func in _PRODUCTS and results:
            x = args[_PRODUCTS[func]]
            length = args[1][0].numel() if func is aten.convolution.default else x.shape[-1]
            self.operations += 2.0 * results[0].numel() * length
            self._known.modules.multiplying.add(place.module)
        if (
            is_forward
            and results
            and place.op not in _JOINS
            and any(x.requires_grad for x in floats_in(args))
        ):
            self._known.modules.computing.add(place.module)
        for index, (x, record) in enumerate(zip(results, records, strict=True)):
            if (
                not self._request.is_first
                or record.state in (State.UNSET, State.BAD)
                or name_of(func) == "cast"
            ):
                continue
            values = _without_mask(x) if record.state is State.MASK else x
            self._known.sketches[*key, index] = (x.shape, _engine.Sketch(_flat(values), 1))
            # A single number stays in fp32, so its gradient sets no limit to the loss scale.
            if not is_forward and x.numel() > 1:
                self.largest_gradient = max(self.largest_gradient, record.peak)

    def _report(
        self,
        func: Any,
        args: Any,
        place: Place,
        results: Any,
        exact: Any,
        records: list[Record],
        key: Any,
    ) -> None:
        assert self._reports is not None
        is_forward, compared = key[2], []
        for index, (x, wide, record) in enumerate(zip(results, exact, records, strict=False)):
            if record.state in (State.UNSET, State.BAD) or x.shape != wide.shape or x.numel() == 0:
                continue
            if record.state is State.MASK:
                x, wide = _without_mask(x), _without_mask(wide)
            elif x.numel() > 1:
                kind = "activation" if is_forward else "gradient"
                self._reports.count(place.module, place.op, kind, _flat(x))
            shape, truth = self._known.sketches.get((*key, index), (None, None))
            compared.append((_flat(x), _flat(wide), truth if shape == x.shape else None))
        if compared:
            x = args[_PRODUCTS[func]] if is_forward and func in _PRODUCTS else None
            self._reports.add(
                place.module,
                place.op,
                is_forward,
                compared,
                x if x is None else _flat(x),
                place.source,
            )


def _flat(x: torch.Tensor) -> _engine.Values:
    """As a matrix, since the engine's tensors have few axes."""
    return borrow(x.flatten(0, -2) if x.ndim > 2 else x)
