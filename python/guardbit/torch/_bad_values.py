"""Finds the op that first made an infinity or a NaN, from the extremes of each op's result.

The extremes stay on their device until `Lineage.settle` reads them all at once.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from .. import _engine
from ._memory import FORMATS, HALVES, floats_in, parameter_behind
from ._places import Place, Places, has_ranks
from ._signatures import signature_of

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
    is_weight = is_forgiven = has_half = False

    def __init__(self, x: torch.Tensor, place: Place, phase: str, parents: list["Record"]) -> None:
        self.dtype, self.place, self.phase, self.parents = x.dtype, place, phase, parents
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
            return self.low <= MASKED and self.high < -MASKED and not self.is_weight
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
            # A wide result can overflow too, where the op sums in the dtype of an input.
            self.has_half = any(record.dtype in HALVES for record in (self, *self.parents))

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
            "rank": torch.distributed.get_rank() if has_ranks() else 0,
            "step": step,
            "loss_scale": loss_scale,
            "finding": self._finding(format, limit),
            "source": self.place.source,
        }


class _Extremes:
    """Room on one device for the extremes of many tensors of one dtype.

    It is used again after each reading. Thousands of tiny new tensors would fragment the heap.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._chunks: list[torch.Tensor] = []
        self._slots: list[torch.Tensor] = []

    def measure(self, x: torch.Tensor, record: Record) -> None:
        at = 2 * len(self.records)
        if at == len(self._slots):
            with torch.inference_mode(False):
                self._chunks.append(torch.empty(max(8, at), dtype=x.dtype, device=x.device))
                self._slots += self._chunks[-1].unbind()
        if not x.is_contiguous():
            # In the order of its memory, or it would be copied first.
            x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
        torch.aminmax(x, out=(self._slots[at], self._slots[at + 1]))
        self.records.append(record)

    def filled(self) -> torch.Tensor:
        return torch.cat(self._chunks)[: 2 * len(self.records)]


class Lineage:
    """Which tensor came from which."""

    def __init__(self, places: Places) -> None:
        self._places = places
        # By its memory, so that a view shares the record of its base.
        self._known: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
        self.pending: list[Record] = []
        self._extremes: dict[Any, dict[Any, _Extremes]] = defaultdict(
            lambda: defaultdict(_Extremes)
        )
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
            self._extremes[x.device][x.dtype].measure(x, record)
            self.pending.append(record)
        return record

    def record_of(self, x: torch.Tensor, place: Place, phase: str) -> Record:
        record = self._known.get(x.untyped_storage())
        if record is None:
            record = self.note(x, place, phase, [])
            name = self._places.name_of_tensor(x)
            record.given = name and f"The tensor {name}"
            record.is_weight = parameter_behind(x) is not None
            if not record.is_weight:
                # The next batch may lie in the same memory, or beside it.
                del self._known[x.untyped_storage()]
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
        for by_dtype in self._extremes.values():
            if used := [room for room in by_dtype.values() if room.records]:
                numbers = iter(torch.cat([room.filled() for room in used]).tolist())
                for room in used:
                    for record in room.records:
                        record.low, record.high = next(numbers), next(numbers)
                    room.records = []
        records, self.pending = self.pending, []
        return records

    def settle(self, is_last: bool, forgives: Callable[[], bool] = bool) -> Record | None:
        """Waits for the device, and gives the first fault. `is_last` says that no backward node is
        under way, and `forgives` whether a loss scaler deals with a gradient's overflow."""

        def unless_forgiven(record: Record) -> Record | None:
            origin = record.origin
            assert origin is not None
            if origin.phase == "backward" and origin.has_half and not origin.is_forgiven:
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
