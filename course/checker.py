"""Checks the answers to the course's exercises. It says what is wrong, and never the solution."""

from collections.abc import Callable
from typing import Any

import guardbit
import numpy as np

Test = Callable[[Any], None]
_TESTS: dict[str, Test] = {}
_POSITIVE = [1.0, 1.3, 0.1, 3.0, 1000.0, 1.125, 1.375, 1.99]


class _Wrong(Exception):
    pass


def check(exercise: str, answer: Any) -> None:
    try:
        _TESTS[exercise](answer)
    except _Wrong as wrong:
        print("Not yet:", wrong)
    else:
        print("Right.")


def _exercise(test: Test) -> Test:
    _TESTS[test.__name__.removeprefix("_")] = test
    return test


def _require(is_right: Any, complaint: str) -> None:
    if not is_right:
        raise _Wrong(complaint)


def _same(found: Any, wanted: Any, what: str) -> None:
    _require(found is not None, "it returns None.")
    is_close = np.shape(found) == np.shape(wanted) and np.allclose(found, wanted, 1e-6, 0)
    _require(is_close, f"{what} should be {wanted}, and is {found}.")


@_exercise
def _gap_above(answer: Any) -> None:
    for dtype, bits in [(np.float16, 10), (np.float32, 23)]:
        for x in map(dtype, _POSITIVE):
            _same(answer(float(x), bits), np.spacing(x), f"the gap above {x} with {bits} bits")


@_exercise
def _round_to(answer: Any) -> None:
    for bits in (2, 7):
        for x in _POSITIVE:
            _same(answer(x, bits), guardbit.round(x, f"e8m{bits}"), f"{x} with {bits} bits")


@_exercise
def _pairwise_sum(answer: Any) -> None:
    _same(answer(np.ones(1024)), 1024, "the sum of 1,024 ones")
    _same(answer(np.array([256.0, 1, 1, 0])), 256, "with every sum rounded, (256 + 1) + (1 + 0)")


@_exercise
def _longest_interval(answer: Any) -> None:
    def is_exact(interval: int) -> Any:
        ones = np.ones(3000)
        return guardbit.matmul(ones, ones, f"fp32,accumulate=bf16/promote{interval}") == 3000

    _require(is_exact(answer), "the sum stalls before it is promoted.")
    _require(not is_exact(answer + 1), "that works, and so does a longer one.")


@_exercise
def _gradient_by_hand(answer: Any) -> None:
    values = np.array([-2.0, 0.0, 0.5])
    x: Any = guardbit.tensor(values, "fp64", requires_grad=True)
    (x * x.exp()).sum().backward()
    _same(answer(values), x.grad.numpy(), f"the gradient at {values}")


@_exercise
def _RoundToWhole(answer: Any) -> None:
    x: Any = guardbit.tensor([0.3, 1.8], requires_grad=True)
    y = answer.apply(x)
    (y * [3.0, 5.0]).sum().backward()
    _same(y.tolist(), [0, 2], "the result for [0.3, 1.8]")
    _same(x.grad.tolist(), [3, 5], "the gradient of 3 y[0] + 5 y[1]")


@_exercise
def _loss_scale(answer: Any) -> None:
    scaled = np.geomspace(1e-11, 1e-3, 9) * answer
    error = abs(guardbit.round(scaled, "fp16") / scaled - 1)
    _require(np.isfinite(error).all(), "the largest gradient overflows.")
    _require(error.max() <= 1e-3, f"a small gradient is off by {error.max():.1%}.")


@_exercise
def _next_scale(answer: Any) -> None:
    for given, wanted in [
        ((8.0, 5, True), (4, 0)),
        ((8.0, 5, False), (8, 6)),
        ((8.0, 1999, False), (16, 0)),
        ((8.0, 1999, True), (4, 0)),
    ]:
        _same(answer(*given), wanted, f"next_scale{given}")


@_exercise
def _quantise(answer: Any) -> None:
    weights = np.array([0.11, -0.7, 0.33, 0.04], np.float32)
    found = answer(weights)
    _require(found is not None, "it returns None.")
    integers, factor = found
    _same(integers, np.rint(integers), "each integer")
    _same(np.multiply(integers, factor), guardbit.round(weights, "int4"), "integers * factor")


@_exercise
def _lora_bytes(answer: Any) -> None:
    _same(answer(10, 20, 1), 580, "lora_bytes(10, 20, 1)")
    _same(answer(4096, 4096, 8), 9_437_184, "lora_bytes(4096, 4096, 8)")


@_exercise
def _part_of_mlp(answer: Any) -> None:
    rng = np.random.default_rng(0)
    x, up, down = (rng.standard_normal(shape) for shape in [(1, 3), (3, 8), (8, 3)])
    parts = [answer(x, up, down, rank) for rank in (0, 1)]
    _require(parts[0] is not None, "it returns None.")
    _same(parts[0] + parts[1], np.maximum(x @ up, 0) @ down, "the sum of the parts")
    for rank in (0, 1):
        nudged = (up + np.eye(24)[i].reshape(up.shape) for i in range(24))
        used = sum(not np.array_equal(answer(x, w, down, rank), parts[rank]) for w in nudged)
        _require(used <= 12, f"rank {rank} uses more than half of `up`.")


@_exercise
def _three_numbers(answer: Any) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        a, b, c = map(np.float16, answer)
        left, right = (a + b) + c, a + (b + c)
    _require(np.isfinite([left, right]).all(), "a sum overflows.")
    _require(left != right, f"both orders give {left}.")


def faulty_network() -> tuple[Any, list[Any]]:
    """A PyTorch network that overflows in fp16, and some batches for it."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)

        def forward(self, x: Any) -> Any:
            return x + self.down(self.up(x).relu())

    torch.manual_seed(0)
    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(*(Block() for _ in range(6))), nn.Linear(16, 4)
    with torch.no_grad():
        model.blocks[3].up.weight *= 2**17
        model.blocks[3].down.weight /= 2**17
    return model, [(torch.randn(32, 16), torch.randint(4, (32,))) for _ in range(4)]


@_exercise
def _culprit(answer: Any) -> None:
    import torch

    model, data = faulty_network()
    results = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, y, name=name: results.update({name: y}))
    with torch.autocast("cpu", torch.float16):
        model(data[0][0])
    _require(answer in results, f"there is no module {answer!r}.")
    _require(not results[answer].isfinite().all(), "that module's result is finite.")
    first = next(name for name, y in results.items() if not y.isfinite().all())
    _require(answer == first, "that module got its bad value from another, or holds the one.")


@_exercise
def _rescale(answer: Any) -> None:
    import torch

    model, [(x, _), *_] = faulty_network()
    before = model(x)
    answer(model)
    _require(torch.allclose(model(x), before, atol=1e-4), "it now computes something else in fp32.")
    with torch.autocast("cpu", torch.float16):
        _require(model(x).isfinite().all(), "it still overflows in fp16.")
