"""The engine's optimizer, for a loop of one's own."""

import math
from collections.abc import Iterable

import numpy as np

from .. import _engine, _program
from .._ambient import Reach, next_seed, refuse_in_job
from .._arrays import text_of
from .._engine import InputError
from .._tensor import Tensor
from ._module import Module, parts_of, set_trained
from ._rule import Rule, for_engine, is_own


def _check(name: str, value: float, limit: float = math.inf) -> None:
    if not 0 <= value < limit:
        raise InputError(f"{name} is {value}, and must be at least 0 and below {limit}.")


def check_settings(betas: Iterable[float], **others: float) -> None:
    for name, value in others.items():
        _check(name, value)
    for beta in betas:
        _check("a beta", beta, 1)


class Optimizer:
    """A rule under a recipe's `weights`, `grads`, `reduce`, `moments`, `update` and `scale`.

    `params` is a module, whose paths the recipe's globs then match, or any tensors. As in `train`,
    `weight_decay` is for matrices only, and `clip` is the largest gradient norm, or 0. `rule` is
    "adamw", "muon", "sgd" or a `Rule`, and a setting that it does not use is refused.
    """

    def __init__(
        self,
        params: Module | Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float = 0.0,
        *,
        rule: str | Rule = "adamw",
        momentum: float | None = None,
        clip: float = 0.0,
        precision: str | None = None,
    ) -> None:
        check_settings(
            () if betas is None else betas,
            lr=lr,
            eps=eps or 0,
            weight_decay=weight_decay,
            clip=clip,
        )
        given = list(params.parameters() if isinstance(params, Module) else params)
        if not all(isinstance(p, Tensor) and p._node is None for p in given):
            raise InputError(
                "Optimizer: give a module, or tensors that were made with requires_grad."
            )
        self._params = list({id(p): p for p in given if p.requires_grad}.values())
        if isinstance(params, Module):
            parts = parts_of(params, with_frozen=False)
        else:
            reaches = (Reach.ALWAYS if p.ndim == 2 else Reach.NONE for p in self._params)
            weights = [(str(i), p._values, True, next(reaches)) for i, p in enumerate(self._params)]
            parts = [("", "", Reach.ALWAYS, weights)]
        if precision is None:
            precision = (
                "fp32" if all(_engine.holds("fp32", p.dtype) for p in self._params) else "fp64"
            )
        numbers = {"eps": eps, "momentum": momentum, "weight_decay": weight_decay or None}
        flags: dict[str, object] = {k: float(x) for k, x in numbers.items() if x is not None}
        flags["betas"] = None if betas is None else [float(beta) for beta in betas]
        flags |= {"clip": float(clip), "optimizer": None if is_own(rule) else rule}
        self._engine = _engine.Optimizer(
            parts,
            text_of(precision, "the recipe"),
            [word.encode() for word in ["train", *_program.words_for(flags)]],
            for_engine(rule) if is_own(rule) else None,
            hash(next_seed()) % 2**64,
        )
        self.lr = lr
        self.grad_norm = math.nan
        """Of the last step: without the loss scale, and before clipping."""
        self._is_scaled = False

    @property
    def loss_scale(self) -> float:
        return self._engine.loss_scale

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, times the loss scale."""
        loss.backward(np.full(loss.shape, self.loss_scale) if math.prod(loss.shape) == 1 else None)
        self._is_scaled = True

    def step(self) -> bool:
        """Returns False if a gradient overflowed. Only the loss scale has changed then."""
        refuse_in_job("Optimizer.step", "The run has its own optimizer.")
        _check("lr", self.lr)
        if self.loss_scale != 1 and not self._is_scaled:
            raise InputError(
                "this recipe has a loss scale. Call optimizer.backward(loss), not loss.backward()."
            )
        gradients = [None if p.grad is None else p.grad._values for p in self._params]
        weights, self.grad_norm, is_skipped = self._engine.step(
            [p._values for p in self._params], gradients, self.lr
        )
        self._is_scaled = False
        for p, values in zip(self._params, weights, strict=True):
            if p.grad is not None and not is_skipped:
                set_trained(p, values)
        return not is_skipped

    def zero_grad(self) -> None:
        for p in self._params:
            p.grad = None
