"""`diagnose` on a PyTorch model. The engine's search asks for each pass: see python/pytorch.cpp."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import _engine
from ..._ambient import Reach, seeds_from, using
from ..._arrays import text_of
from ..._engine import InputError, Values
from ...nn import _job
from .._autocast.emulation import Emulation, changed_by
from .._autocast.plan import plan_for
from .._check import several
from .._memory import FORMATS, HALVES, borrow
from .._places import Observing, require_model
from .._scaling import leaves_among, nodes_behind, scaled
from .microscope import Knowledge, Microscope, WentBad
from .sites import described

_KEYWORDS = set(
    """precision reference tolerance batch batches seed threads out overwrite lr betas eps
    clip""".split()
)
# Casting the weights and comparing their gradients cost about as much as this many tokens do.
_OVERHEAD_TOKENS = 128


class _IsNoLoss(BaseException):
    pass


def _is_mostly_offset(x: torch.Tensor) -> bool:
    return x.ndim > 0 and x.shape[-1] > 1 and bool(x.mean(-1).norm() > 10 * x.std(-1).norm())


class Subject:
    def __init__(self, model: nn.Module, loss: Any, data: Any, flags: dict[str, Any]) -> None:
        self.name, self.items = type(model).__name__, len(data)
        self._model, self._loss, self._data = model, loss, data
        self._recipe = recipe = flags["precision"]
        self._seed, self._has_rate = int(flags.get("seed") or 0), flags.get("lr") is not None
        self._all_layers = not plan_for(recipe, model).is_plain
        self._trained = {
            name: p
            for name, p in model.named_parameters()
            if p.requires_grad and p.dtype in FORMATS
        }
        self._known, self._is_loss = Knowledge(), bool(self._trained)
        # The error of a model that cannot run in fp64.
        self._refusal: Exception | None = None
        self._has_offset = False
        self._restore = _job.remembered(model)

    def trained(self) -> list[tuple[str, str, Values]]:
        named = self._trained.items() if self._has_rate else ()
        return [(*name.rpartition(".")[::2], borrow(p.detach().flatten())) for name, p in named]

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """Each pass starts from the model as it was given, and leaves no trace in it."""
        model = self._model
        tables = [
            (table, dict(table)) for m in model.modules() for table in (m._buffers, m._parameters)
        ]
        gradients = {p: p.grad for p in model.parameters()}
        buffers = {x: x.data for x in model.buffers()}
        generators = [
            (x, x.get_state())
            for m in model.modules()
            for x in vars(m).values()
            if isinstance(x, torch.Generator)
        ]
        cards = {p.device for p in gradients if p.device.type != "cpu"}
        with torch.random.fork_rng(
            list(cards), device_type=next((card.type for card in cards), "cuda")
        ):
            try:
                for p in gradients:
                    p.grad = None
                for x, data in buffers.items():
                    x.data = data.clone()
                self._seed_torch = (
                    torch.manual_seed if cards else torch.default_generator.manual_seed
                )
                yield
            finally:
                self._restore()
                for table, before in tables:
                    table.clear()
                    table.update(before)
                for x, data in buffers.items():
                    x.data = data
                for p, gradient in gradients.items():
                    p.grad = gradient
                for generator, state in generators:
                    generator.set_state(state)

    def _result_of(self, index: int) -> torch.Tensor:
        self._seed_torch((self._seed + index) % 2**63)
        with torch.set_grad_enabled(self._is_loss):
            result = self._loss(self._model, self._data[index])
        if not isinstance(result, torch.Tensor) or result.dtype not in FORMATS:
            raise InputError(
                f"loss returned {result!r:.60}, a {type(result).__name__}. Return one floating "
                "tensor, such as the .loss or the .logits of the model's output."
            )
        if self._is_loss and result.numel() != 1:
            raise _IsNoLoss
        if self._is_loss and not result.requires_grad:
            raise InputError(
                "the loss has no gradient. Compute it outside no_grad, and do not detach it."
            )
        return result

    def _backward(self, loss: torch.Tensor, weight: float) -> None:
        # The data, or another model in the loss, must not be left with a gradient.
        others = leaves_among(nodes_behind(loss)) - set(self._model.parameters())
        gradients = {x: x.grad for x in others}
        try:
            for x in others:
                x.grad = None
            with torch.enable_grad():
                scaled(loss, weight).backward()
        finally:
            for x, gradient in gradients.items():
                x.grad = gradient

    def _pass(self, request: _engine.Request, recipe: str) -> tuple[str, list[Values]]:
        model, plan = self._model, plan_for(recipe, self._model)
        root, results = plan.regions[""], []
        emulation = Emulation(recipe, is_scaled=False, all_layers=self._all_layers)
        emulation.adopt(model, plan)
        scope = Microscope(
            request, self._known, request.is_reference and root.compute == torch.float64
        )
        scope.name(model)
        scope.wide_modules = {
            path for path, region in plan.regions.items() if region.compute.itemsize > 2
        }
        seeds = seeds_from(hash((self._seed, request.first_item, request.rounding_seed)))
        with (
            self._as_it_was(),
            changed_by(plan, model, keeps_training=False) as before,
            using(seeds=seeds),
        ):
            scope.unrounded = {
                x.untyped_storage().data_ptr(): data
                for x, data in before.items()
                if x.stride() == data.stride()
            }
            try:
                with (
                    emulation.running(root.autocast_dtype),
                    scope.following(),
                    Observing(scope.see),
                ):
                    for index in range(request.first_item, request.first_item + request.items):
                        result = self._result_of(index)
                        results.append(result.detach())
                        if self._is_loss:
                            self._backward(result, request.loss_scale / request.items)
            except WentBad:
                pass
            finally:
                scope.undo_writes()
            scope.finish()
            is_whole = self._is_loss and scope.fault is None
            loss = sum(map(float, results)) / request.items if is_whole else math.nan
            if self._is_loss:
                results = [
                    torch.zeros(1) if p.grad is None else p.grad.to_dense()
                    for p in self._trained.values()
                ]
        if request.is_reference and not self._is_loss:
            self._has_offset = self._has_offset or any(map(_is_mostly_offset, results))
        parameters = sum(p.numel() for p in model.parameters())
        facts = {
            "first_nonfinite": scope.fault and scope.fault.report(),
            "near_limit": scope.near_limit and scope.near_limit.report(),
            "loss": loss if math.isfinite(loss) else None,
            "flipped": scope.choices.flipped,
            "is_loss": self._is_loss,
            "largest_gradient": scope.largest_gradient,
            "operations": scope.operations + 6.0 * parameters * _OVERHEAD_TOKENS,
        }
        return json.dumps(facts), [] if scope.fault else [borrow(x.flatten()) for x in results]

    def run(self, request: _engine.Request) -> tuple[str, list[Values]]:
        if request.is_reference and request.is_first:
            self._known.sketches.clear()
        recipe = "fp32" if request.is_reference and self._refusal else request.recipe
        try:
            return self._pass(request, recipe)
        except _IsNoLoss:
            self._is_loss = False
        except (InputError, MemoryError):
            if request.is_reference or recipe == self._recipe:
                raise
            return self._cannot_run()
        except Exception as error:
            if request.is_reference and recipe == "fp64":
                self._refusal = error
            elif request.is_reference or recipe == self._recipe:
                raise
            else:
                return self._cannot_run()
        return self.run(request)

    def _cannot_run(self) -> tuple[str, list[Values]]:
        """A cure that the model does not accept is no cure."""
        facts = dict.fromkeys(["first_nonfinite", "near_limit", "loss", "flipped"])
        return json.dumps(
            {**facts, "is_loss": self._is_loss, "largest_gradient": 0, "operations": 0}
        ), []

    def describe(self) -> str:
        plan = plan_for(self._recipe, self._model)
        return json.dumps(described(self._model, plan, self._known.modules))

    def bytes(self, recipe: str) -> str:
        """The weights with autocast's copies, and the gradients and Adam's state."""
        try:
            plan = plan_for(recipe, self._model)
        except InputError:
            return "1e300"
        roles = _engine.roles_at(plan.recipe, "", Reach.NONE)
        state = sum(int(roles[role][1][2:]) // 8 for role in ("moments.first", "moments.second"))
        total = 0
        for name, p in self._model.named_parameters():
            storage, compute, autocast = plan.regions[name.rpartition(".")[0]]
            size = storage.itemsize + (
                compute.itemsize if autocast and p.ndim > 1 and storage != compute else 0
            )
            if p.requires_grad and self._is_loss:
                size += storage.itemsize * (2 if roles["update"][0] == ["kahan"] else 1) + state
            total += p.numel() * size
        return json.dumps(max(total, 1))

    def conclude(self, fix: str | None) -> str:
        plan = None if fix is None else plan_for(fix, self._model)
        found: dict[str, Any] = {
            "code": plan.code() if plan and plan.is_plain else None,
            "notes": [],
        }
        if self._refusal is not None:
            found["reference"] = "fp32"
            found["notes"].append(
                f"The model does not run in fp64, so the reference is fp32: {self._refusal!r:.200}"
            )
        elif self._known.casts:
            found["notes"].append(
                f"The model casts to fp32 or narrower itself, at {several(self._known.casts)}. A "
                "recipe obeys that, and the reference stays in fp64."
            )
        if self._known.narrow_ops and self._refusal is None:
            ops = ", ".join(self._known.narrow_ops)
            found["notes"].append(
                "With no fp64 form, these ran in fp32 in the reference, and are not in the map: "
                f"{ops}."
            )
        if self._has_offset:
            found["notes"].append(
                "The output is mostly an offset that its last axis shares, which hides the error "
                "in the differences. If these are logits, return their log_softmax, or the loss."
            )
        if plan and self._is_loss and not self._has_rate and plan.regions[""].storage in HALVES:
            found["notes"].append(
                "The weights are half, which can erase updates. Give `lr` to have that tested."
            )
        return json.dumps(found)


def diagnose(flags: dict[str, Any]) -> tuple[Any, Path | None]:
    model, loss = flags.pop("model"), _job.checked_loss(flags.pop("loss", None))
    data = _job.checked(flags.pop("data", None), "data")
    require_model(model, "diagnose")
    for name in flags.keys() - _KEYWORDS:
        if flags[name] is not None and flags[name] is not False:
            raise InputError(
                f"{name} cannot be obeyed for a PyTorch model. diagnose takes "
                f"{', '.join(sorted(_KEYWORDS))}."
            )
    flags["precision"] = text_of(flags.get("precision") or "bf16-mixed", "the recipe")
    subject = Subject(model, loss, data, flags)
    return _job.hosted(["diagnose"], flags, subject, _engine.diagnose_external)
