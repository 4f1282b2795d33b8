"""An op of one's own."""

import copy
from typing import Any

from .. import _engine
from .._ambient import BARE, seeds_from, using
from .._engine import InputError, Values
from .._graph import apply
from .._numpy import is_tracked
from .._tensor import Tensor, tensor


class Context:
    """What `forward` leaves for `backward`. Anything but a tensor can be set as an attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


class _Gaps:
    """A list with its tensors taken out, since the engine holds those, and may widen them."""

    def __init__(self, items: Any) -> None:
        self.places = [i for i, item in enumerate(items) if isinstance(item, Tensor)]
        self.rest = [None if isinstance(item, Tensor) else item for item in items]

    def filled(self, values: list[Values]) -> tuple[Any, ...]:
        items = list(self.rest)
        for place, x in zip(self.places, values, strict=True):
            items[place] = Tensor._of(x)
        return tuple(items)


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, grad)`, and call `apply`.

    As in any op, the inputs are cast by the recipe and widened to fp32 or fp64, and the result and
    each gradient are rounded once. Both methods may work in NumPy, and return arrays. `diagnose`
    runs them again in fp64, so they should depend on their arguments alone.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function needs a forward method.")

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        raise NotImplementedError("a Function needs a backward method, to have a gradient.")

    @classmethod
    def apply(cls, *args: Any) -> Tensor:
        name, given = cls.__name__, _Gaps(args)
        if not given.places or is_tracked(given.rest):
            raise InputError(
                f"{name}.apply: give at least one tensor, and each as an argument of its own."
            )
        needs = tuple(map(is_tracked, args))
        first_call: list[tuple[Context, _Gaps]] = []

        def values_of(result: Any, method: str) -> Values:
            if not isinstance(result, Tensor | int | float) and not hasattr(result, "__array__"):
                raise InputError(
                    f"{name}.{method} gave a {type(result).__name__}. Give one tensor or array."
                )
            return tensor(result, "fp64" if isinstance(result, int | float) else None)._values

        def forward(inputs: list[Values], seed: int) -> list[Values]:
            ctx = Context(needs)
            with using(BARE, seeds=seeds_from(seed)):
                result = values_of(cls.forward(ctx, *given.filled(inputs)), "forward")
            saved, ctx.saved_tensors = ctx.saved_tensors, ()
            if not first_call:
                first_call.append((ctx, _Gaps(saved)))
            return [result, *(x._values for x in saved if isinstance(x, Tensor))]

        def backward(dy: Values, saved: list[Values], seed: int) -> list[Values | None]:
            ctx = copy.copy(first_call[0][0])
            ctx.saved_tensors = first_call[0][1].filled(saved)
            with using(BARE, seeds=seeds_from(seed)):
                found = cls.backward(ctx, Tensor._of(dy))
                found = found if isinstance(found, tuple | list) else (found,)
                if len(found) != len(needs):
                    raise InputError(
                        f"{name}.backward gave {len(found)} gradients for {len(needs)} arguments. "
                        "Give None for one that has none."
                    )
                return [
                    None if found[i] is None else values_of(found[i], "backward")
                    for i in given.places
                ]

        code = _engine.own_op(name, forward, backward)
        return apply("code", *(args[i] for i in given.places), code=code)
