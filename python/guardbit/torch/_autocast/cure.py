"""Gives modules a dtype of their own, with nothing but PyTorch.

`autocast` runs these functions and `diagnose` prints them, so the cure that a user copies is the
one that was tested.
"""

from typing import Any

import torch


def cast(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) is not dict and not isinstance(value, (list, tuple)):
        return value
    before = list(value.values()) if isinstance(value, dict) else value
    after = [cast(item, dtype) for item in before]
    if all(after[i] is item for i, item in enumerate(before)):
        return value  # The module may want to change the caller's own list.
    if isinstance(value, dict):
        return {key: after[i] for i, key in enumerate(value)}
    return type(value)(*after) if hasattr(value, "_fields") else type(value)(after)


class Wrapped:
    """A module's new `forward`. A closure would go on calling the old module in a deep copy."""

    def __init__(self, forward: Any, wrapper: Any, settings: Any) -> None:
        self.__wrapped__, self.wrapper, self.settings = forward, wrapper, settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(*self.settings, self.__wrapped__, *args, **kwargs)


def wrap(module: torch.nn.Module, wrapper: Any, *settings: Any) -> None:
    module.forward = Wrapped(module.forward, wrapper, settings)


def run_in(dtype: torch.dtype, autocast: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs under autocast to `dtype`, or else outside autocast on inputs of that dtype."""
    if not autocast:
        args, kwargs = cast(args, dtype), cast(kwargs, dtype)
    card = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    narrow = dtype if autocast else None
    with torch.autocast("cpu", narrow, autocast), torch.autocast(card.type, narrow, autocast):
        return forward(*args, **kwargs)


def convert(model: torch.nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Like `model.to(dtypes[""])`, with the other entries for the modules at those paths."""
    chosen: dict[torch.Tensor, torch.dtype] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        around = [outer for outer in dtypes if not outer or f"{path}.".startswith(f"{outer}.")]
        dtype = dtypes[max(around, key=len)]
        for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if x.is_floating_point() and x.element_size() > 1:
                # A tied weight is as wide as any of its modules needs.
                chosen[x] = torch.promote_types(chosen.get(x, dtype), dtype)
    for x, dtype in chosen.items():
        x.data = x.data.to(dtype)


class MixedInputs(torch.overrides.TorchFunctionMode):
    """Lets the ops that want all inputs in one dtype take the result of a wider module."""

    WIDEN = {"layer_norm", "group_norm", "rms_norm", "lerp"}
    NARROW = set(
        """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm baddbmm addmv einsum
        tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu
        batch_norm instance_norm scaled_dot_product_attention multi_head_attention_forward
        grid_sample lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()
    )
    WRITE = set(
        "__setitem index_put index_add index_copy scatter scatter_add masked_scatter".split()
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.rstrip("_") in self.WRITE and args[0].is_floating_point():
            args, kwargs = cast(args, args[0].dtype), cast(kwargs, args[0].dtype)
        elif name in self.WIDEN or name in self.NARROW:
            given = torch.utils._pytree.tree_leaves((args, kwargs))
            floats = [x for x in given if torch.is_tensor(x) and x.is_floating_point()]
            weights = [x for x in floats if isinstance(x, torch.nn.Parameter)]
            dtypes = {x.dtype for x in floats}
            is_left_to_autocast = floats and torch.is_autocast_enabled(floats[0].device.type)
            if len(dtypes) > 1 and (torch.float64 in dtypes or not is_left_to_autocast):
                narrowest = min(weights or floats, key=torch.Tensor.element_size)
                widest = max(floats, key=torch.Tensor.element_size)
                dtype = (widest if name in self.WIDEN else narrowest).dtype
                args, kwargs = cast(args, dtype), cast(kwargs, dtype)
        return func(*args, **kwargs)


def run_on_mixed_inputs(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with MixedInputs():
        return forward(*args, **kwargs)
