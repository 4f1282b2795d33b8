"""The loss scale: the user's own GradScaler, or else the recipe's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .. import _engine
from .._engine import InputError
from ._places import has_ranks, replacing


class _Now:
    """Not local to a thread, since a card's backward pass has threads of its own."""

    user_scaler: Any = None
    own_scaler: _engine.LossScaler | None = None


now = _Now()


@contextmanager
def noticing_scalers() -> Iterator[None]:
    scale = torch.amp.GradScaler.scale

    def noticed(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            now.user_scaler = scaler
        return scale(scaler, outputs)

    with (
        replacing(torch.amp.GradScaler, "scale", noticed),
        replacing(now, "user_scaler", now.user_scaler),
    ):
        yield


def loss_scale() -> tuple[float, bool]:
    """That of the backward pass that is running, and whether an overflow will lower it."""
    if now.own_scaler is not None:
        return now.own_scaler.scale, now.own_scaler.can_back_off()
    scale = 1.0 if now.user_scaler is None else now.user_scaler.get_scale()
    return scale, scale > 1


def scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    """In fp32 or wider, since a half loss could not hold the scale."""
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def nodes_behind(loss: torch.Tensor) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return nodes


def leaves_among(nodes: set[Any]) -> set[torch.Tensor]:
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _is_freed(*_: object) -> torch.Tensor:
    raise RuntimeError(
        "Trying to backward through the graph a second time. Give retain_graph=True."
    )


def _free(nodes: set[Any]) -> None:
    """Drops what the graph has saved, as a backward pass that need not be repeated would have."""
    names: dict[type, list[str]] = {}
    for node in nodes:
        if type(node) not in names:
            names[type(node)] = [name for name in dir(node) if name.startswith("_raw_saved_")]
        for name in names[type(node)]:
            saved = getattr(node, name)
            for slot in saved if isinstance(saved, tuple) else [saved]:
                with suppress(RuntimeError):  # It is empty, or a checkpoint holds it.
                    slot.register_hooks(lambda _: None, _is_freed)


def _unscale(gradients: Iterable[Any], scale: float) -> bool:
    """Returns whether all are finite."""
    overflows: dict[torch.device, torch.Tensor] = {}
    for gradient in gradients:
        if gradient is not None:
            values = gradient._values() if gradient.is_sparse else gradient
            values = torch.view_as_real(values) if values.is_complex() else values
            found = overflows.setdefault(values.device, values.new_zeros(1, dtype=torch.float32))
            torch._amp_foreach_non_finite_check_and_unscale_(
                [values], found, torch.full_like(found, 1 / scale)
            )
    return not any(found.item() for found in overflows.values())


def scaled_gradients(
    loss: torch.Tensor,
    scaler: _engine.LossScaler,
    differentiate: Callable[[torch.Tensor], Any],
    parameters: Iterable[torch.Tensor] | None,
    keeps_graph: bool,
) -> Any:
    """Runs `differentiate` on the scaled loss, and unscales what it returns or, with `parameters`,
    what it leaves in `.grad`.

    The user's loop does not know of the scale, and so would not skip a step. A pass that overflows
    is therefore run again at a lower scale.
    """
    if has_ranks():
        raise InputError(
            "under torch.distributed, the ranks cannot repeat a backward pass to find a loss "
            "scale. Use a torch.amp.GradScaler, or add scale=none to the recipe."
        )
    nodes = nodes_behind(loss)
    earlier = {} if parameters is None else {x: x.grad for x in {*leaves_among(nodes), *parameters}}
    if any(x._post_accumulate_grad_hooks for x in earlier):
        raise InputError(
            "a hook that runs as a gradient is accumulated would see the loss scale. Add "
            "scale=none to the recipe, and scale the loss yourself."
        )
    try:
        while True:
            for x in earlier:
                x.grad = None
            with replacing(now, "own_scaler", scaler), torch.enable_grad():
                result = differentiate(scaled(loss, scaler.scale))
            if parameters is None:
                # They may share their memory, and are about to be changed.
                result = tuple(x if x is None else x.clone() for x in result)
            is_finite = _unscale(result or [x.grad for x in earlier], scaler.scale)
            if is_finite or not scaler.can_back_off() or not loss.isfinite():
                break
            scaler.update(True)
    except BaseException:
        for x, gradient in earlier.items():
            x.grad = gradient
        raise
    if is_finite:
        scaler.update(False)
    for x, gradient in earlier.items():
        if gradient is not None:
            x.grad = gradient if x.grad is None else gradient.add_(x.grad)
    if not keeps_graph:
        _free(nodes)
    return result
