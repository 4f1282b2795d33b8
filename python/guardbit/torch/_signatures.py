"""What one of PyTorch's ops reads, writes and returns."""

import functools
from typing import Any

import torch

from ._memory import floats_in
from ._places import name_of


class Signature:
    def __init__(self, func: Any) -> None:
        name, arguments = func.overloadpacket.__name__, func._schema.arguments
        self.written = [
            (place, argument.name)
            for place, argument in enumerate(arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        # In inference mode these come whole, and may copy.
        may_copy = name in ("to", "type_as", "contiguous", "reshape")
        is_reshape = name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        self.is_view = is_reshape or func.is_view and not may_copy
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
