"""What a recipe means for each module of a PyTorch model."""

import inspect
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _engine
from ..._ambient import Reach
from ..._engine import InputError
from .._memory import DTYPES, HALVES
from . import cure

_NO_PLACE = {
    "residual": "give the block its own `compute`",
    "scores": "give the attention module its own `compute`",
    "attention": "give the attention module its own `compute`",
    "softmax": "its attention rounds in PyTorch's own order",
    "cache": "it keeps its own cache, whose tensors guardbit.round can round",
    "muon": "guardbit.torch has only AdamW",
    "logits": "give the head its own `compute`",
    "grads": "a gradient has its parameter's dtype there",
    "reduce": "a gradient has its parameter's dtype there",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def roles_named(recipe: str) -> set[str]:
    return {role.lower() for role in re.findall(r"[,:]\s*(\w+)[\w.]*\s*=", recipe)}


def refuse_roles(recipe: str) -> None:
    named = roles_named(re.sub(r"accumulate\.(?=attention)", "", recipe, flags=re.IGNORECASE))
    for role in named & _NO_PLACE.keys():
        raise InputError(f"`{role}` cannot be set for a PyTorch model: {_NO_PLACE[role]}.")
    if _engine.Recipe(recipe).has_history:
        raise InputError(
            "a scale's history cannot be kept for a PyTorch model, whose steps Guardbit does not "
            "see. Use `fp8`, or /tensor in place of /history."
        )


class Region(NamedTuple):
    """The dtype of a module's tensors, that of its narrow ops, and whether autocast is on."""

    storage: torch.dtype
    compute: torch.dtype
    autocast: bool

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return self.compute if self.autocast else None


class Products(NamedTuple):
    """Whether a module's layers need the engine: all of them, or those with a frozen weight."""

    always: bool
    if_frozen: bool


@dataclass
class Plan:
    """What has to be done to a model, in the terms of cure.py."""

    text: str
    recipe: _engine.Recipe
    # That of the preset, which is what the user's own `torch.autocast` gives.
    ambient: Region
    regions: dict[str, Region]
    products: dict[str, Products]
    # For `convert`. Empty if every tensor stays as it is.
    dtypes: dict[str, torch.dtype]
    # The modules for `run_in`.
    islands: list[str]
    has_mixed_inputs: bool

    @property
    def is_plain(self) -> bool:
        return not any(any(products) for products in self.products.values())

    def apply(self, model: nn.Module) -> None:
        if self.dtypes:
            cure.convert(model, self.dtypes)
        for module in model.modules() if self.has_mixed_inputs else ():
            cure.wrap(module, cure.run_on_mixed_inputs)
        for path in self.islands:
            cure.wrap(model.get_submodule(path), cure.run_in, *self.regions[path][1:])

    def code(self) -> str:
        """`apply` as source, for a model in fp32."""
        body: list[str] = []
        parts: list[Any] = []
        if set(self.dtypes.values()) - {torch.float32}:
            entries = "".join(f"\n        {_quoted(p)}: {d}," for p, d in self.dtypes.items())
            body.append(f"convert(model, {{{entries}\n    }})")
            parts.append(cure.convert)
        if self.has_mixed_inputs:
            body += ["for module in model.modules():", "    wrap(module, run_on_mixed_inputs)"]
            parts += [cure.MixedInputs, cure.run_on_mixed_inputs]
        for path in self.islands:
            module = f"model.get_submodule({_quoted(path)})" if path else "model"
            _, dtype, autocast = self.regions[path]
            body.append(f"wrap({module}, run_in, {dtype}, {autocast})")
        if self.islands:
            parts += [cure.run_in, cure.cast, cure.wrap, cure.Wrapped]
        lines = [f"# {line}" for line in self._duties()] + (body or ["pass"])
        first = "def cure(model):\n" + "".join(f"    {line}\n" for line in lines)
        sources = [_without_annotations(inspect.getsource(part)) for part in parts]
        return "\n\n".join(["import torch\n", first, *sources])

    def _duties(self) -> list[str]:
        """What is left for the user's loop to do."""
        lines = ["Call this on the fp32 model."]
        if self.ambient.autocast:
            lines.append(f"Then run it under torch.autocast, with dtype={self.ambient.compute}.")
        scaler = _engine.LossScaler(self.recipe)
        if scaler.is_dynamic and self.regions[""].storage not in HALVES:
            lines.append("Train it with a torch.amp.GradScaler.")
        elif scaler.scale != 1:
            scale = "the largest loss scale that fits" if scaler.is_dynamic else f"{scaler.scale:g}"
            lines.append(f"To train it, multiply the loss by {scale}, and unscale in fp32.")
        if roles_named(self.text) & {"moments", "update"}:
            lines.append("Train it with guardbit.torch.AdamW, and the fix as its `precision`.")
        return lines


def _quoted(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)


def _without_annotations(source: str) -> str:
    return re.sub(r": Any\b| -> Any\b", "", source)


def _region(roles: dict[str, tuple[list[str], str]], is_mixed: bool) -> Region:
    (name,), (weights,) = roles["compute"][0], roles["weights"][0]
    if name not in DTYPES:
        raise InputError(
            f"compute={name} is no dtype that PyTorch computes in. Give fp64, fp32, fp16 or bf16, "
            f"and round the layers' operands with matmul={name}."
        )
    compute = DTYPES[name]
    if compute not in HALVES:
        return Region(compute, compute, False)
    has_masters = weights != name if is_mixed else DTYPES.get(weights) not in HALVES
    return Region(torch.float32 if has_masters else compute, compute, is_mixed or has_masters)


def _products(roles: dict[str, tuple[list[str], str]], usual: str) -> Products:
    (compute,), (frozen,) = roles["compute"][0], roles["frozen"][0]
    sums = "fp64" if compute == "fp64" else "fp32"
    always = set(roles["matmul"][0]) != {compute} or roles["accumulate"][0] != [sums]
    return Products(always, frozen not in (usual, compute, "fp32", "fp64"))


def plan_for(text: str, model: nn.Module) -> Plan:
    recipe = _engine.Recipe(text)
    refuse_roles(text)
    modules = dict(model.named_modules())
    recipe.check(list(modules))
    preset = _engine.roles_at(_engine.Recipe(text.partition(",")[0]), "", Reach.ALWAYS)
    is_mixed = preset["weights"] != preset["compute"]
    plan = Plan(text, recipe, _region(preset, is_mixed), {}, {}, {}, [], False)
    # The region that a module's caller is in, by the path of its parent.
    inside: dict[str, Region] = {}
    for path, module in modules.items():
        if ":" in text or not path:
            roles = _engine.roles_at(recipe, path, Reach.ALWAYS)
        region = plan.regions[path] = _region(roles, is_mixed)
        plan.products[path] = _products(roles, preset["compute"][0][0])
        parent = path.rpartition(".")[0]
        outer = inside[parent] if path else plan.ambient
        if not path or region.storage != plan.regions[parent].storage:
            plan.dtypes[path] = region.storage
        if path and isinstance(modules[parent], nn.MultiheadAttention):
            if (region, plan.products[path]) != (outer, plan.products[parent]):
                raise InputError(f"PyTorch never calls {path}, so name {parent} in the recipe.")
        inside[path] = outer if isinstance(module, _CONTAINERS) else region
        if inside[path] != outer:
            plan.islands.append(path)
            plan.has_mixed_inputs |= bool(path) and (
                not outer.autocast or region.compute == torch.float64
            )
    stored = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if stored <= {torch.float32} and set(plan.dtypes.values()) == {torch.float32}:
        plan.dtypes = {}
    # The caller's data is cast like the model. A recurrent layer checks its input before any op.
    for path, module in modules.items():
        is_rnn = plan.has_mixed_inputs and isinstance(module, nn.RNNBase)
        takes_data = not path and (plan.dtypes or plan.has_mixed_inputs)
        if (is_rnn or takes_data) and not plan.regions[path].autocast and path not in plan.islands:
            plan.islands.append(path)
    return plan
