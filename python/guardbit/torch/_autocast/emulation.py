"""Runs a PyTorch model under a recipe, and then leaves it as it was."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import _engine
from ..._ambient import next_seed
from ..._engine import InputError
from .. import _scaling
from .._memory import floats_in, parameter_behind
from .._places import Places, is_in_checkpoint, refusing_compiled_functions, require_model
from . import casts
from .halves import HalfKernels
from .layers import Layer, Products
from .plan import Plan, plan_for

# A block often holds a single step, and must not have to find its loss scale anew.
_scalers: WeakKeyDictionary[nn.Module, dict[str, _engine.LossScaler]] = WeakKeyDictionary()


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return bool(torch.equal(a.view(integers), b.view(integers)))


def _changed_or(
    original: torch.Tensor | None, now: torch.Tensor, like: torch.Tensor
) -> torch.Tensor:
    """What has not been changed in the block gets back the digits that the cast had dropped."""
    if original is None or now.is_sparse or original.shape != now.shape:
        return now.to(like.dtype)
    return original if _same_bits(original.to(now), now) else original.copy_(now)


@contextmanager
def changed_by(
    plan: Plan, model: nn.Module, keeps_training: bool = True
) -> Iterator[dict[Any, Any]]:
    """Yields the tensors that it has cast, each with its values from before."""
    forwards = [(vars(module), vars(module).get("forward")) for module in model.modules()]
    before = {x: x.data for x in (*model.parameters(), *model.buffers()) if plan.dtypes}
    gradients = {x: x.grad for x in before if x.is_leaf}
    buffers = [
        (m, name, x) for m in model.modules() for name, x in m._buffers.items() if x in before
    ]
    try:
        plan.apply(model)
        before = {x: data for x, data in before.items() if x.dtype != data.dtype}
        for x in before:
            if x.grad is not None:
                x.grad = x.grad.to(x.dtype)
        yield before
    finally:
        for attributes, forward in forwards:
            attributes.pop("forward", None)
            if forward is not None:
                attributes["forward"] = forward
        for x, data in before.items():
            gradient, x.grad = x.grad, None
            x.data = _changed_or(data, x.data, data) if keeps_training else data
            if gradient is not None and keeps_training:
                x.grad = _changed_or(gradients.get(x), gradient, data)
        for module, name, x in buffers:
            # The model may have put a new tensor in a buffer's place.
            new = module._buffers.get(name)
            if x in before and new is not None and new is not x:
                module._buffers[name] = new.to(x.dtype)


class _Backward(TorchFunctionMode):
    """Turns autocast off for backward, and applies the loss scale."""

    def __init__(self, emulation: "Emulation") -> None:
        super().__init__()
        self.emulation = emulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch.Tensor.backward
            or func is torch.autograd.backward
            or func is torch.autograd.grad
        ):
            with casts.autocast_set(self.emulation.devices, None):
                return self._backward(func, args, kwargs)
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        scaler, losses = self.emulation.scaler, floats_in(args[:1])
        given = floats_in(kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs"))
        is_loss = len(losses) == 1 and losses[0].numel() == 1 and losses[0].grad_fn and not given
        if scaler is None or _scaling.now.user_scaler or not is_loss or kwargs.get("create_graph"):
            return func(*args, **kwargs)
        models = self.emulation.models
        return _scaling.scaled_gradients(
            losses[0],
            scaler,
            lambda scaled: func(scaled, *args[1:], **{**kwargs, "retain_graph": True}),
            None if func is torch.autograd.grad else [p for m in models for p in m.parameters()],
            bool(kwargs.get("retain_graph")),
        )


class Emulation(Places):
    """With `all_layers`, each layer is the engine's, so that two runs have the same ops."""

    def __init__(self, recipe: str, is_scaled: bool = True, all_layers: bool = False) -> None:
        super().__init__()
        self.recipe, self.devices = recipe, {"cpu"}
        scaler = _engine.LossScaler(_engine.Recipe(recipe))
        self.scaler = scaler if is_scaled and scaler.scale != 1 else None
        self.has_own_products = self._all_layers = all_layers
        self.multiply = Products(self._layer_for).multiply
        self._plans: WeakKeyDictionary[nn.Module, Plan] = WeakKeyDictionary()
        self._has_frozen = self._needs_block = self._has_ended = False
        self._casts: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        self._seeds: dict[tuple[str, int, int], int] = {}

    def adopt(self, model: nn.Module, plan: Plan) -> None:
        self.name(model)
        self._plans.update(dict.fromkeys(model.modules(), plan))
        self.devices |= {p.device.type for p in model.parameters()} - {"meta"}
        self.has_own_products |= not plan.is_plain
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        weights = (p for layer in layers for p in layer.parameters(recurse=False) if p.ndim > 1)
        self._has_frozen |= any(not p.requires_grad for p in weights)
        self._needs_block |= bool(plan.dtypes)

    def autocast_for(self, module: nn.Module) -> AbstractContextManager[None]:
        region = self._plans[module].regions[self.paths[module]]
        return casts.autocast_set(self.devices, region.autocast_dtype)

    @contextmanager
    def running(self, autocast: torch.dtype | None) -> Iterator[None]:
        if casts.is_active():
            raise InputError("a PyTorch model is under a recipe already. Use one block at a time.")
        with ExitStack() as stack:
            stack.callback(setattr, self, "_has_ended", True)
            for part in (
                refusing_compiled_functions(),
                _scaling.noticing_scalers(),
                self.following(),
                casts.cuda_rules(self),
                casts.autocast_set(self.devices, autocast),
                HalfKernels(self),
                _Backward(self),
            ):
                stack.enter_context(part)
            yield

    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # As on a card, all uses of a weight share one cast. It is kept only for one call of the
        # model, so that it cannot outlive an update.
        is_trained = isinstance(x, nn.Parameter) and x.requires_grad and torch.is_grad_enabled()
        if not is_trained or not self.is_in_model:
            return x.to(dtype)
        key = (id(x), dtype)
        if key not in self._casts:
            self._casts[key] = x.to(dtype)
        return self._casts[key]

    def entered(self, module: nn.Module) -> None:
        self._needs_block = self._needs_block or is_in_checkpoint()

    def left_model(self, output: Any) -> None:
        self._casts.clear()
        if self._needs_block:
            for x in floats_in(torch.utils._pytree.tree_leaves(output)):
                if x.grad_fn is not None:
                    x.grad_fn.register_prehook(self._require_block)

    def _require_block(self, _gradients: Any) -> None:
        if self._has_ended:
            raise InputError(
                "backward came after the end of autocast's block, but it needs the model as it was "
                "there, since weights were cast or a checkpoint runs again. Call it in the block."
            )

    def _layer_for(self, x: torch.Tensor, weight: torch.Tensor) -> Layer | None:
        module = self.module if self.is_in_model else next(iter(self.models), None)
        if module is None:
            return None
        path = self.paths[module]
        always, if_frozen = self._plans[module].products[path]
        is_frozen = if_frozen and self._is_frozen(weight)
        if not (always or is_frozen or self._all_layers):
            return None
        # A checkpoint's second run must round as its first did.
        key = (path, id(parameter_behind(weight)), weight.storage_offset())
        if torch._C._current_autograd_node() is None or key not in self._seeds:
            self._seeds[key] = hash(next_seed()) % 2**62
        narrow = casts.autocast_dtype(x) if x.dtype != torch.float64 else None
        compute = narrow or weight.dtype
        return Layer(self.recipe, path, is_frozen, self._seeds[key], compute)

    def _is_frozen(self, weight: torch.Tensor) -> bool:
        if self._has_frozen:
            parameter = parameter_behind(weight)
            return not (weight if parameter is None else parameter).requires_grad
        if torch.is_grad_enabled():
            raise InputError(
                f'the recipe "{self.recipe}" rounds frozen weights, but every weight is trained. '
                "Freeze the base with requires_grad_(False), or run under torch.no_grad()."
            )
        return True


@contextmanager
def autocast(recipe: str, model: nn.Module) -> Iterator[None]:
    require_model(model, "autocast")
    plan = plan_for(recipe, model)
    # Under autocast, a cure that needs this is passed over, to keep its code short.
    plan.has_mixed_inputs |= any(plan.islands)
    emulation = Emulation(recipe)
    emulation.adopt(model, plan)
    root = plan.regions[""]
    with ExitStack() as stack:
        is_narrow = any(region.compute.itemsize == 2 for region in plan.regions.values())
        if is_narrow or plan.dtypes or not plan.is_plain or emulation.scaler is not None:
            stack.enter_context(emulation.running(root.autocast_dtype))
        else:
            stack.enter_context(casts.autocast_set(emulation.devices, None))
        if emulation.scaler is not None:
            emulation.scaler = _scalers.setdefault(model, {}).setdefault(recipe, emulation.scaler)
        stack.enter_context(changed_by(plan, model))
        yield
