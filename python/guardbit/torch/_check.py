"""Faults that show in a model, its optimizer and its scaler before anything has run."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._engine import InputError
from ._adamw import AdamW
from ._autocast.cure import Wrapped
from ._memory import DTYPES, FORMATS, HALVES

Finding = tuple[str, list[str], str, str]

# Rounding to nearest erases a step of under half the gap between weights. It is a fault once that
# holds for this share of the trained weights.
_MOST_ERASED = 0.2
_SAMPLE = 4096
_POSITIONS = re.compile(r"freq|theta|rope|rotary|(^|_)pos($|_|ition)")


@dataclass
class _Setup:
    model: nn.Module
    optimizer: Any
    has_scaler: bool
    # That of autocast, if it is on. A scaler has no other use than fp16 autocast.
    autocast: torch.dtype | None

    def __post_init__(self) -> None:
        self.names = {p: name for name, p in self.model.named_parameters()}
        groups = [{"params": self.names}] if self.optimizer is None else self.optimizer.param_groups
        self.groups: dict[nn.Parameter, Any] = {
            p: group
            for group in groups
            for p in group["params"]
            if p.requires_grad and p in self.names
        }

    def trained(self, *dtypes: torch.dtype) -> list[nn.Parameter]:
        return [p for p in self.groups if p.dtype in dtypes]

    def named(self, parameters: Any) -> list[str]:
        return [self.names[p] for p in parameters]

    def kept_in(self, role: str) -> dict[torch.Tensor, torch.dtype | None]:
        """The dtype in which the optimizer keeps each weight or second moment. None if its updates
        cannot be erased."""
        if not isinstance(self.optimizer, AdamW):
            return {p: p.dtype for p in self.groups}
        return {
            p: DTYPES.get(roles[role][0][0])
            if role != "weights" or roles["update"][0] == ["nearest"]
            else None
            for p, _, _, roles in self.optimizer._each()
            if p in self.groups
        }


def several(names: Iterable[str]) -> str:
    first, *others = names
    return first + (f" and {len(others)} more" if others else "")


def _under_scaler(setup: _Setup) -> Iterator[Finding]:
    if not setup.has_scaler:
        return
    if names := setup.named(setup.trained(torch.float16)):
        yield (
            "fp16-under-scaler",
            names,
            f"{several(names)} would be trained in fp16 under a GradScaler, which raises "
            '"Attempting to unscale FP16 gradients". An unscaled gradient would underflow there.',
            "Keep what is trained in fp32, and run under autocast. Before making the optimizer: "
            "for p in model.parameters(): p.data = p.data.float() if p.requires_grad else p.data",
        )
    names = setup.named(setup.trained(torch.bfloat16))
    if names or setup.autocast == torch.bfloat16:
        yield (
            "scaler-on-bf16",
            names,
            "A GradScaler is used on bf16 gradients. bf16 has the range of fp32, so it needs no "
            "loss scale, and on CUDA the scaler has no kernel to unscale a bf16 parameter's "
            "gradient.",
            "Remove the scaler, or make it with enabled=False.",
        )


def _vanishing_eps(setup: _Setup) -> Iterator[Finding]:
    # Our own adds eps in fp32.
    if setup.optimizer is None or isinstance(setup.optimizer, AdamW):
        return
    epsilons = {p: setup.groups[p].get("eps") for p in setup.trained(torch.float16)}
    lost = {p: eps for p, eps in epsilons.items() if isinstance(eps, float) and eps <= 2.0**-25}
    if names := setup.named(lost):
        yield (
            "fp16-adam-eps",
            names,
            f"{type(setup.optimizer).__name__} keeps its state for {several(names)} in fp16, "
            f"where eps = {max(lost.values()):g} rounds to zero, as does the square of a small "
            "gradient. The first step divides by zero.",
            "Keep the weights in fp32, under autocast with a GradScaler. Or use "
            'guardbit.torch.AdamW(..., precision="fp16-true,weights=fp32,moments=fp32").',
        )


def _erased_updates(setup: _Setup) -> Iterator[Finding]:
    if setup.optimizer is None:
        return
    erased, rates, formats = {}, [], set()
    for p, dtype in setup.kept_in("weights").items():
        group = setup.groups[p]
        # A schedule may still be warming up.
        rate = max(float(group.get(name) or 0) for name in ("lr", "initial_lr", "max_lr"))
        # Adam and its kin move each weight by about the rate. SGD moves it by the gradient too.
        is_sgd = isinstance(setup.optimizer, torch.optim.SGD)
        if (
            dtype not in HALVES
            or rate == 0
            or p.numel() == 0
            or p.is_meta
            or is_sgd
            and (p.grad is None or p.grad.is_sparse)
        ):
            continue
        stride = max(1, p.numel() // _SAMPLE) | 1
        step = rate * p.grad.flatten()[::stride].float().abs() if is_sgd else rate
        weights = p.detach().flatten()[::stride].to(dtype).abs()
        erased[p] = float(((weights.float() + step).to(dtype) == weights).float().mean())
        rates.append(rate)
        formats.add(FORMATS[dtype])
    share = sum(part * p.numel() for p, part in erased.items()) / max(
        1, sum(p.numel() for p in setup.groups)
    )
    if share > _MOST_ERASED:
        format = min(formats)
        yield (
            "erased-updates",
            setup.named(p for p, part in erased.items() if part > _MOST_ERASED),
            f"At a learning rate of {max(rates):g}, {share:.0%} of the trained weights would "
            f"never move: a step is under half the gap to the next {format} number, and is "
            "rounded away.",
            "Keep the weights in fp32, under autocast. Or use guardbit.torch.AdamW(..., "
            f'precision="{format}-true,update=kahan,moments=fp32").',
        )


def _casts_its_inputs(path: str, model: nn.Module) -> bool:
    """PEFT's adapters do, as do the modules that transformers keeps in fp32, and a cure's."""
    parts = path.split(".")
    outer = [
        model.get_submodule(".".join(parts[:count]))
        for count in range(len(parts) + 1)
        if path or count == 0
    ]
    kept = {
        name for module in outer for name in getattr(module, "_keep_in_fp32_modules", None) or ()
    }
    is_wrapped = any(type(module.forward).__name__ == Wrapped.__name__ for module in outer)
    return is_wrapped or any(part.startswith("lora_") or part in kept for part in parts)


def _fed_half_inputs(setup: _Setup) -> Iterator[Finding]:
    fed, half = [], None
    for path, module in setup.model.named_modules():
        own = [p for p in module.parameters(recurse=False) if p in setup.names]
        # On a card, these norms too want their input in the dtype of their weight.
        is_layer = any(p.ndim > 1 or isinstance(module, nn.LayerNorm | nn.GroupNorm) for p in own)
        if is_layer and own[0].dtype in HALVES:
            half = own[0].dtype
        elif (
            is_layer
            and half
            and own[0].dtype == torch.float32
            and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        ):
            fed += [] if _casts_its_inputs(path, setup.model) else setup.named(own)
    if fed and half and setup.autocast is None and not setup.has_scaler:
        yield (
            "half-inputs-to-fp32",
            fed,
            f"{several(fed)} is in fp32, after layers in {FORMATS[half]}, and autocast is off. "
            "Its op will be refused for inputs of another dtype.",
            f"Run the model under torch.autocast(dtype={half}), or cast that module's input with "
            ".float().",
        )


def _wide_base(setup: _Setup) -> Iterator[Finding]:
    frozen = [
        p for p in setup.names if p.ndim > 1 and not p.requires_grad and p.dtype == torch.float32
    ]
    count, narrow = (
        sum(p.numel() for p in frozen),
        setup.autocast or (torch.float16 if setup.has_scaler else None),
    )
    if narrow and setup.groups and 2 * count > sum(p.numel() for p in setup.names):
        size = f"{_engine.magnitude(2 * count / 1e6)} MB"
        yield (
            "fp32-frozen-base",
            setup.named(frozen),
            f"The frozen weights are in fp32, and autocast rounds them to {FORMATS[narrow]} again "
            f"at each use. That costs {size} more than storing them so, and up to {size} for the "
            "copies that backward keeps.",
            "Store them narrow: for p in model.parameters(): p.data = p.data if p.requires_grad "
            f"or p.ndim < 2 else p.data.to({narrow})",
        )


def _narrowed_positions(setup: _Setup) -> Iterator[Finding]:
    def is_exact(x: torch.Tensor) -> bool:
        return not x.is_meta and bool(
            (x == x.round()).all() and (x.abs() < 2 / torch.finfo(x.dtype).eps).all()
        )

    narrowed = {
        name: x
        for name, x in setup.model.named_buffers()
        if x.dtype in HALVES
        and _POSITIONS.search(name.rpartition(".")[2].lower())
        and not is_exact(x)
    }
    if narrowed:
        dtype = next(iter(narrowed.values())).dtype
        yield (
            "narrowed-positions",
            list(narrowed),
            f"A cast has rounded the buffer {several(narrowed)} to {FORMATS[dtype]}. A position "
            f"or a frequency in it is off by up to 1 part in {2 / torch.finfo(dtype).eps:.0f}, so "
            "an angle can be off by a radian that many tokens in.",
            "Casting it back does not restore the digits. Build the model in fp32 and cast its "
            f"parameters alone: for p in model.parameters(): p.data = p.data.to({dtype})",
        )


_CHECKS = (
    _under_scaler,
    _vanishing_eps,
    _erased_updates,
    _fed_half_inputs,
    _wide_base,
    _narrowed_positions,
)


def check(model: nn.Module, optimizer: Any = None, scaler: Any = None) -> list[dict[str, Any]]:
    """Each finding has `kind`, `parameters`, `finding` and `fix`. It runs nothing.

    If the model runs under `torch.autocast`, call this under it too.
    """
    for value, kind in (
        (model, nn.Module),
        (optimizer, torch.optim.Optimizer),
        (scaler, torch.amp.GradScaler),
    ):
        if not isinstance(value, kind) and (value is not None or kind is nn.Module):
            raise InputError(
                f"check: a {type(value).__name__} was given in place of a {kind.__name__}."
            )
    devices = [p.device.type for p in model.parameters() if not p.is_meta][:1] + ["cuda", "cpu"]
    autocast = next(
        (torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)), None
    )
    setup = _Setup(model, optimizer, scaler is not None and scaler.is_enabled(), autocast)
    fields = ("kind", "parameters", "finding", "fix")
    return [dict(zip(fields, found, strict=True)) for rule in _CHECKS for found in rule(setup)]
