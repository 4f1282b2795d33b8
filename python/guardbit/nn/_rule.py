"""An optimizer's rule of one's own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .. import _engine
from .._ambient import BARE, seeds_from, using
from .._engine import InputError, Values
from .._tensor import Tensor, tensor

_FLAGS = ("betas", "eps", "weight_decay")
_KEYWORDS = ("lr", "t", "name", *_FLAGS)


class Rule:
    """Subclass it with `step(self, weights, grad, *state, lr, ...)`, and give one as `optimizer`.

    `step` gets fp32 or fp64 tensors, and returns the new weights and then the new state, as tensors
    or arrays. Each is then rounded once to its role. After a `*` it names the numbers that it
    wants, of `lr`, `t`, `name`, `betas`, `eps` and `weight_decay`. The run refuses any of the last
    three that is given and not named.
    """

    state: Sequence[str] = ()
    """Names of the tensors that are kept for each parameter, and start at zero. The first is stored
    in `moments.first`, and any others in `moments.second`."""
    divisors: Sequence[str] = ()
    """Those whose root a step divides by. A recipe that flushes them to zero gets a warning."""
    takes_whole = False
    """Whether `step` needs whole parameters. If not, it gets flat pieces, which depend on the mesh,
    so each element's result must depend on that element alone."""
    step: Callable[..., Any]

    def covers(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the rule takes this parameter. AdamW takes the others."""
        return True


def is_own(optimizer: object) -> bool:
    return not isinstance(optimizer, str | None)


def _keywords_of(rule: Rule, title: str) -> list[str]:
    if not callable(getattr(rule, "step", None)):
        raise InputError(f"{title} needs a method step(self, weights, grad, *state, lr).")
    signature = inspect.signature(rule.step)
    wanted = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    keywords = [name for name in wanted if name in _KEYWORDS]
    try:
        signature.bind(*range(2 + len(rule.state)), **dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(
            f"{title}.step cannot be called: {error}. It takes the weights, the gradient and "
            f"{len(rule.state)} of state, and after a * any of {', '.join(_KEYWORDS)}."
        ) from None
    if "lr" not in keywords:
        raise InputError(f"{title}.step would ignore the learning rate. Add `*, lr` to it.")
    return keywords


def _checked(found: Any, title: str, like: Values, count: int) -> list[Values]:
    results = found if isinstance(found, tuple | list) else (found,)
    if len(results) != count or not all(hasattr(x, "shape") for x in results):
        raise InputError(
            f"{title}.step gave {', '.join(type(x).__name__ for x in results)}. Return the new "
            f"weights and then each tensor of the state, {count} in all."
        )
    for x in results:
        if list(x.shape) != list(like.shape):
            raise InputError(f"{title}.step gave the shape {list(x.shape)} for {list(like.shape)}.")
    return [tensor(x, like.format)._values for x in results]


def for_engine(rule: Any) -> _engine.Rule:
    if not isinstance(rule, Rule):
        raise InputError(
            f"the optimizer is {rule!r:.60}. Give adamw, muon, sgd, or an instance of a subclass "
            "of guardbit.Rule."
        )
    title = type(rule).__name__
    if isinstance(rule.state, str) or not set(rule.divisors) <= set(rule.state):
        raise InputError(f"{title}.state must be a tuple of names, and `divisors` some of those.")
    keywords = _keywords_of(rule, title)

    def step(name: str, given: list[Values], numbers: tuple[Any, ...], seed: int) -> list[Values]:
        lr, t, beta1, beta2, eps, decay = numbers
        offered = dict(zip(_KEYWORDS, (lr, t, name, (beta1, beta2), eps, decay), strict=True))
        with using(BARE, seeds=seeds_from(seed)):
            found = rule.step(*map(Tensor._of, given), **{key: offered[key] for key in keywords})
            return _checked(found, title, given[0], 1 + len(rule.state))

    def covers(name: str, shape: list[int]) -> bool:
        return bool(rule.covers(name, tuple(shape)))

    return _engine.own_rule(
        title,
        title.lower(),
        [(name, name in rule.divisors) for name in rule.state],
        [flag.replace("_", "-") for flag in _FLAGS if flag in keywords],
        bool(rule.takes_whole),
        None if type(rule).covers is Rule.covers else covers,
        step,
    )
