"""The engine's AdamW, for a PyTorch loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._ambient import Reach, next_seed
from .._arrays import text_of
from .._engine import InputError
from ..nn._optimizer import check_settings
from ._autocast.plan import refuse_roles
from ._memory import DTYPES, FORMATS, borrow_at_home, home_of


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` under a recipe's `weights`, `moments` and `update`.

    With no `precision`, all are in each parameter's dtype, as in PyTorch. A recipe's globs need the
    parameters' names: give the model, or its `named_parameters()`.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        precision: str | None = None,
    ) -> None:
        check_settings(betas, lr=lr, eps=eps, weight_decay=weight_decay)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # In the groups, so that a state_dict has them.
        settings.update(precision=precision, seed=hash(next_seed()) % 2**63)
        super().__init__(
            params.named_parameters() if isinstance(params, nn.Module) else params, settings
        )
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        if precision is not None and ":" in precision:
            modules = [
                name.rsplit(".", depth)[0]
                for name in names
                for depth in range(1, name.count(".") + 1)
            ]
            _engine.Recipe(precision).check_globs(["", *modules])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check(group)
        except InputError:
            self.param_groups.pop()
            raise

    @staticmethod
    def _check(group: dict[str, Any]) -> None:
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise InputError(f"AdamW has no {option}.")
        if group["precision"] is not None:
            recipe = text_of(group["precision"], "the recipe")
            _engine.Recipe(recipe)
            refuse_roles(recipe)
            if ":" in recipe and "param_names" not in group:
                raise InputError(
                    "a glob needs the parameters' names. Give AdamW the model, or its "
                    "named_parameters()."
                )
        for p in group["params"]:
            if p.requires_grad and (
                p.dtype not in FORMATS or type(p) not in (nn.Parameter, torch.Tensor)
            ):
                raise InputError(
                    f"AdamW cannot train a {type(p).__name__} of {p.dtype}. Give plain tensors of "
                    "16 bits or more."
                )

    def _each(self) -> Any:
        """Each parameter, with its group and what its recipe says."""
        for group in self.param_groups:
            known: dict[Any, Any] = {}
            names = group.get("param_names") or [""] * len(group["params"])
            for name, p in zip(names, group["params"], strict=True):
                if p.dtype not in FORMATS:
                    continue
                text = group["precision"] or "fp32,weights={0},moments={0}".format(FORMATS[p.dtype])
                where = (
                    name.rpartition(".")[0] if ":" in text else "",
                    Reach.ALWAYS if p.ndim > 1 else Reach.NONE,
                )
                if (text, where) not in known:
                    recipe = _engine.Recipe(text)
                    known[text, where] = (recipe, *where), _engine.roles_at(recipe, *where)
                yield p, group, *known[text, where]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [
            (number, *item) for number, item in enumerate(self._each()) if item[0].grad is not None
        ]
        for _, p, group, *_ in work:
            check_settings(group["betas"], lr=float(group["lr"]))
            if p.grad.is_sparse:
                raise InputError(
                    "AdamW takes no sparse gradient. Make the embedding with sparse=False."
                )
        for number, p, group, where, roles in work:
            self._step(p, group, where, roles, hash((group["seed"], number)) % 2**64)
        return loss

    def _step(
        self, p: torch.Tensor, group: dict[str, Any], where: Any, roles: Any, seed: int
    ) -> None:
        state, weights = self.state[p], DTYPES[roles["weights"][1]]
        dtypes = {
            "exp_avg": DTYPES[roles["moments.first"][1]],
            "exp_avg_sq": DTYPES[roles["moments.second"][1]],
        }
        if roles["update"][0] == ["kahan"]:
            dtypes["remainder"] = weights
        at_home = {"device": home_of(p), "memory_format": torch.contiguous_format}
        for name, dtype in dtypes.items():
            state[name] = (
                state[name].to(dtype=dtype, **at_home).contiguous()
                if name in state
                else torch.zeros_like(p, dtype=dtype, **at_home)
            )
        values = p
        if torch.promote_types(weights, p.dtype) != p.dtype:
            # The parameter is a working copy. Where the user has written into it, that holds.
            master = state.get("master", p).to(p.device, weights)
            values = torch.where(master.to(p.dtype) == p, master, p)
        updated = values.to(dtype=weights, copy=True, **at_home)
        state["step"] = torch.tensor(float(state.get("step", 0)) + 1, dtype=torch.float64)
        if p.numel() > 0:
            flat = [borrow_at_home(x.flatten()) for x in (updated, p.grad, *map(state.get, dtypes))]
            numbers = map(
                float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            )
            arguments: Any = (*where, *flat[:2], flat[2:], int(state["step"]), *numbers, seed)
            _engine.adamw_step(*arguments)
            del flat, arguments  # This gives the memory back to PyTorch's stream.
        if values is not p:
            state["master"] = updated
        p.copy_(updated)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, it does not cast the state to its parameter's dtype."""
        own = [{name: group[name] for name in ("precision", "seed")} for group in self.param_groups]
        for saved, ours in zip(state_dict["param_groups"], own, strict=False):
            self._check({**ours, **saved, "params": [], "param_names": []})
        super().load_state_dict(state_dict)
        for group, saved, ours in zip(
            self.param_groups, state_dict["param_groups"], own, strict=True
        ):
            # The recipe is the one that this optimizer was given, so that a run can change it.
            group.update(precision=ours["precision"], seed=group.get("seed", ours["seed"]))
            for p, number in zip(group["params"], saved["params"], strict=True):
                if number in state_dict["state"]:
                    self.state[p] = {
                        name: torch.as_tensor(x).clone()
                        for name, x in state_dict["state"][number].items()
                    }
