"""Finds the op that first made an infinity or a NaN, from the extremes of each op's result.

The extremes stay on their device until `Lineage.settle` reads them all at once.
"""

import functools
import math
import weakref
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from .. import _engine
from ._memory import FORMATS, HALVES, floats_in
from ._places import Place, Places, name_of

# A mask is made from a number at least this far below zero: half of fp16's limit.
MASKED = -32752.0


class State(Enum):
    FINITE = "finite"
    MASK = "huge or infinite on purpose"
    BAD = "not finite"
    UNSET = "partly memory that was never written"


class Record:
    """What is known of one tensor."""

    state = State.FINITE
    low = high = 0.0
    # The record at which its infinity or NaN arose.
    origin: "Record | None" = None
    # Of a result that is not finite: what the op gives in fp64, if that was run.
    exact_peak: float | None = None
    largest_input = 0.0
    # The role and the format to blame, where they are not the result's own.
    cause: tuple[str, str] | None = None
    # A name, for a tensor that no op was seen to make.
    given: str | None = None
    is_forgiven = False

    def __init__(self, x: torch.Tensor, place: Place, phase: str, parents: list["Record"]) -> None:
        self.dtype, self.place, self.phase, self.parents = x.dtype, place, phase, parents
        self.extremes: Any = None
        self.numbers: list[float] = []
        self.node: int | None = None
        self.is_in_model = False

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_near_limit(self) -> bool:
        is_short = self.dtype == torch.float16 and self.phase == "forward"
        return is_short and self.state is State.FINITE and self.peak > -MASKED

    def _is_mask(self) -> bool:
        if self.phase != "forward" or math.isnan(self.high):
            return False
        if self.given is not None:
            return self.low <= MASKED and self.high < -MASKED
        masks = [parent for parent in self.parents if parent.state is State.MASK]
        if self.high == math.inf:
            return math.inf in self.numbers or any(mask.high == math.inf for mask in masks)
        is_asked = masks or any(number <= MASKED for number in self.numbers)
        return self.low <= MASKED and bool(is_asked or self.place.op in ("log", "log_"))

    def classify(self) -> None:
        """After its parents."""
        if self.state is State.UNSET:
            return
        is_finite = math.isfinite(self.low) and math.isfinite(self.high)
        if is_finite and self.low > MASKED:
            return
        origins = [parent.origin for parent in self.parents if parent.origin is not None]
        if any(parent.state is State.UNSET for parent in self.parents):
            self.state = State.UNSET
        elif self._is_mask() and all(parent.state is not State.BAD for parent in self.parents):
            # The log of zero may be meant as a mask. If harm comes of it, it is to blame.
            self.state = State.MASK
            self.origin = self if self.place.op in ("log", "log_") else next(iter(origins), None)
        elif not is_finite:
            self.state, self.origin = State.BAD, next(iter(origins), self)
            finite = (p.peak for p in self.parents if p.state is State.FINITE)
            self.largest_input = max(finite, default=0.0)

    def _finding(self, format: str, limit: float) -> str:
        what = "Its result" if self.phase == "forward" else "The gradient of its input"
        holds = f"{format} holds at most {_engine.magnitude(limit)}"
        if self.given is not None:
            return f"{self.given or 'Its input'} held a NaN or an infinity before the op ran."
        if self.phase == "update":
            return f"The step made a weight that is not finite in {format}, from finite gradients."
        if self.is_near_limit:
            size, most = _engine.magnitude(self.peak), _engine.magnitude(limit)
            return f"Its result reached {size}, over half of the {most} that {format} holds."
        if self.cause is not None:
            inner = (
                "A running sum" if self.cause[0] == "accumulate" else "An operand of its product"
            )
            return f"{inner} overflowed, and {holds}."
        if self.exact_peak is None:
            inputs = f"Its finite inputs reached {_engine.magnitude(self.largest_input)}"
            kind = (
                "has a NaN" if math.isnan(self.high) else "overflowed, or came of dividing by zero"
            )
            return f"{what} {kind}. {inputs}, and {holds}."
        if not math.isfinite(self.exact_peak):
            return f"{what} is not finite in fp64 either, on the same inputs."
        if self.exact_peak > limit:
            return f"{what} reached {_engine.magnitude(self.exact_peak)}, and {holds}."
        return f"A value inside it overflowed, and {holds}."

    def report(self, step: int = 0, loss_scale: float = 1.0) -> dict[str, Any]:
        """With the fields of `first_nonfinite`."""
        role = "weights" if self.phase == "update" else "compute"
        role, format = self.cause or (role, FORMATS[self.dtype])
        limit = _engine.largest_finite(format)
        size = self.peak if self.is_near_limit else self.exact_peak or 0.0
        is_known = self.is_near_limit or limit < size < math.inf
        return {
            "module": self.place.module,
            "op": self.place.op,
            "pass": self.phase,
            "role": role,
            "format": format,
            "magnitude": size if is_known else None,
            "limit": limit,
            "rank": torch.distributed.get_rank() if _has_ranks() else 0,
            "step": step,
            "loss_scale": loss_scale,
            "finding": self._finding(format, limit),
            "source": self.place.source,
        }


def _has_ranks() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class Signature:
    """What matters here of one of PyTorch's ops."""

    def __init__(self, func: Any) -> None:
        name, arguments = func.overloadpacket.__name__, func._schema.arguments
        self.written = [
            (place, argument.name)
            for place, argument in enumerate(arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        is_cast = name in (
            "to",
            "type_as",
            "contiguous",
            "reshape",
        )  # Whole only in inference mode.
        self.is_view = (
            func.is_view
            and not is_cast
            or name == "_unsafe_view"
            or torch.Tag.inplace_view in func.tags
        )
        self.is_unset = "empty" in name
        self.is_random = (
            torch.Tag.nondeterministic_seeded in func.tags and name_of(func) != "attention"
        )
        takes_shape = name.endswith("_like") or name.startswith("new_")
        fills = self.is_random and self.written or name in ("copy_", "fill_", "zero_")
        self.reads_first = not (takes_shape or fills)


signature_of = functools.cache(Signature)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    written = signature_of(func).written
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in written]


def results_of(
    func: Any, args: Any, kwargs: Any, result: Any, is_forward: bool
) -> list[torch.Tensor]:
    """In forward, what follows an op's first result is its own business, such as a norm's mean."""
    if result is None:
        return floats_in(written_by(func, args, kwargs))
    return floats_in(result[:1] if is_forward and isinstance(result, tuple) else [result])


class Lineage:
    """Which tensor came from which."""

    def __init__(self, places: Places) -> None:
        self._places = places
        # By its memory, so that a view shares the record of its base.
        self._known: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
        self.pending: list[Record] = []
        # Bad results of the running backward node. Its formula may yet mask them out.
        self._loose: list[Record] = []

    def was_made_here(self, x: torch.Tensor) -> bool:
        record = self._known.get(x.untyped_storage())
        return record is not None and record.given is None

    def note(
        self,
        x: torch.Tensor,
        place: Place,
        phase: str,
        parents: list[Record],
        is_unset: bool = False,
    ) -> Record:
        record = self._known[x.untyped_storage()] = Record(x, place, phase, parents)
        if is_unset:
            record.state = State.UNSET
        elif x.numel() > 0 and not x.is_meta:
            # A transposed tensor would be copied first.
            dense = (
                x
                if x.is_contiguous()
                else x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
            )
            record.extremes = torch.aminmax(dense)
            self.pending.append(record)
        return record

    def record_of(self, x: torch.Tensor, place: Place, phase: str) -> Record:
        record = self._known.get(x.untyped_storage())
        if record is None:
            record = self.note(x, place, phase, [])
            name = self._places.name_of_tensor(x)
            record.given = name and f"The tensor {name}"
        return record

    def inputs_of(self, func: Any, args: Any, kwargs: Any, place: Place, node: Any) -> list[Record]:
        """Before the op runs."""
        read = floats_in(args if signature_of(func).reads_first else args[1:])
        if kwargs:
            read += floats_in(value for name, value in kwargs.items() if name != "out")
        phase = "forward" if node is None else "backward"
        return [self.record_of(x, place, phase) for x in read]

    def made(
        self,
        func: Any,
        args: Any,
        results: list[torch.Tensor],
        place: Place,
        node: Any,
        parents: list[Record],
    ) -> list[Record]:
        phase = "forward" if node is None else "backward"
        records = [
            self.note(x, place, phase, parents, signature_of(func).is_unset) for x in results
        ]
        for record in records:
            if node is None:
                record.numbers = [value for value in args if type(value) in (float, int)]
                record.is_in_model = self._places.is_in_model
            else:
                record.node = node._sequence_nr()
        return records

    def _read(self) -> list[Record]:
        records, self.pending = self.pending, []
        groups: dict[Any, dict[Any, list[Record]]] = {}
        for record in records:
            groups.setdefault(record.extremes[0].device, {}).setdefault(record.dtype, []).append(
                record
            )
        for by_dtype in groups.values():
            stacks = [
                torch.stack([x for r in alike for x in r.extremes]) for alike in by_dtype.values()
            ]
            numbers = iter(torch.cat(stacks).tolist())
            for alike in by_dtype.values():
                for record in alike:
                    record.low, record.high, record.extremes = next(numbers), next(numbers), None
        return records

    def settle(self, is_last: bool, forgives: Callable[[], bool] = bool) -> Record | None:
        """Waits for the device, and gives the first fault. `is_last` says that no backward node is
        under way, and `forgives` whether a loss scaler deals with a gradient's overflow."""

        def unless_forgiven(record: Record) -> Record | None:
            origin = record.origin
            assert origin is not None
            if origin.phase == "backward" and origin.dtype in HALVES and not origin.is_forgiven:
                origin.is_forgiven = forgives()
            # Such a gradient must still not get into a weight.
            is_harmless = origin.is_forgiven and not record.is_in_model and record.phase != "update"
            return None if is_harmless else origin

        def first_loose() -> Record | None:
            loose, self._loose = self._loose, []
            return next(filter(None, map(unless_forgiven, loose)), None)

        for record in self._read():
            is_new_node = (
                self._loose and record.given is None and record.node != self._loose[0].node
            )
            if is_new_node and (fault := first_loose()):
                return fault
            record.classify()
            if self._loose:
                self._loose = [loose for loose in self._loose if loose not in record.parents]
            record.parents = []
            if record.state is not State.BAD or record.given is not None:
                continue
            if record.node is not None:
                self._loose.append(record)
            elif fault := unless_forgiven(record):
                return fault
        return first_loose() if is_last else None
