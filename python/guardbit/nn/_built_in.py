"""A built-in model as a module. Its parameters are Python's, and its code is the engine's."""

from __future__ import annotations

import copy
import os
from typing import Any

from .. import _engine, _program
from .._ambient import Reach, current
from .._engine import InputError
from .._graph import apply
from .._indexing import classes
from .._tensor import Tensor
from ._module import Module, ModuleList, Parameter, joined

_FLAGS = (
    "adapter",
    "tokenizer",
    "seed",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "lora_dropout",
    "modules_to_save",
)


class Part(Module):
    def forward(self, *args: Any, **options: Any) -> Any:
        raise InputError(
            "a part of a built-in model cannot be called alone. Call the model, or its `hidden`."
        )


def _find(root: Module, path: str) -> Any:
    found: Any = root
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


class LanguageModel(Module):
    """Gives [..., tokens, vocabulary] logits for [..., tokens] ids. `guardbit.load` makes one."""

    def __init__(self, code: _engine.BuiltIn) -> None:
        parts = code.parts()
        lists = {parent for path, parent, *_ in parts if path.rpartition(".")[2].isdigit()}

        def made(path: str) -> Any:
            if _find(self, path) is None:
                parent, _, name = path.rpartition(".")
                setattr(made(parent), name, ModuleList() if path in lists else Part())
            return _find(self, path)

        self._code = code
        self._paths = [path for path, *_ in parts]
        self._names = []
        for path, _, reach, weights in parts:
            made(path)._reach = Reach(reach)
            for name, values, is_trained, weight_reach in weights:
                self._names.append(joined(path, name))
                owner, _, own_name = joined(path, name).rpartition(".")
                setattr(made(owner), own_name, Parameter(Tensor._of(values), is_trained))
                made(owner)._reach = Reach(reach)  # A LoRA factor's is that of its layer.
                if own_name == "weight":
                    made(owner)._weight_reach = Reach(weight_reach)
        made("lm_head").weight = _find(self, code.head_weight)

    def __deepcopy__(self, memo: dict[int, Any]) -> LanguageModel:
        memo[id(self._code)] = self._code  # It holds no weights.
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _run(self, input_ids: Any, has_head: bool) -> Tensor:
        ids, now = classes(input_ids), current.get()
        if ids.ndim == 0 or ids.size == 0:
            raise InputError(
                f"the ids have the shape {list(ids.shape)}. Give [..., tokens], with at least one."
            )
        modules = [_find(self, path) for path in self._paths]
        weights = [_find(self, name) for name in self._names]
        is_tied_as_before = _find(self, "lm_head.weight") is _find(self, self._code.head_weight)
        if not (
            is_tied_as_before
            and all(type(m) in (Part, ModuleList) for m in modules[1:])
            and all(isinstance(w, Tensor) for w in weights)
        ):
            raise InputError(
                "a built-in model runs its own layers, which cannot be replaced. Wrap it, and call "
                "`hidden`."
            )
        if now.ops is not None:
            now.ops.update(("attention", "embedding", "built-in model"))
        names = now.names or {}
        paths = [names.get(id(module), now.path) for module in modules]
        trained = [weight.requires_grad for weight in weights]
        code = self._code.code(
            ids.ravel().tolist(),
            ids.shape[-1],
            has_head,
            trained,
            paths,
            now.job if id(self) in names else None,
        )
        result = apply("code", *weights, code=code)
        return result.reshape(*ids.shape, result.shape[-1])

    def forward(self, input_ids: Any) -> Tensor:
        return self._run(input_ids, has_head=True)

    def hidden(self, input_ids: Any) -> Tensor:
        """[..., tokens, width]: what the head would be given."""
        result: Tensor = self._in_scope(lambda: self._run(input_ids, has_head=False))
        return result

    def encode(self, text: str) -> list[int]:
        """With no token added before or after."""
        return self._code.encode(text)

    def decode(self, ids: Any) -> str:
        return self._code.decode(classes(ids).astype("i8").ravel().tolist()).decode(
            errors="replace"
        )


def load(model: str | os.PathLike[str], **flags: object) -> LanguageModel:
    """Whatever `--model` takes, as a module, with fp32 weights under Hugging Face's names.

    The keywords are `train`'s that describe a model: `adapter`, `tokenizer`, `seed` and LoRA's.
    """
    for name in flags.keys() - set(_FLAGS):
        raise InputError(f"load does not take {name}. It takes {', '.join(_FLAGS)}.")
    return LanguageModel(_engine.BuiltIn(_program.words_for({"model": model, **flags})))
