"""Random programs of the documented ops, beside PyTorch, forward and backward.

In fp64 the whole program is compared, from Python and from C++. In a narrower format each op is,
on the inputs that it really got, so that the bound is that of one rounding.
"""

import json
import math
import random
import subprocess
from types import SimpleNamespace

import guardbit as gb
import numpy as np
import pytest
import torch
from torch.nn import functional

# Each format's unit roundoff, and its smallest subnormal number.
FORMATS = {
    "fp64": (2.0**-53, 2.0**-1074),
    "fp32": (2.0**-24, 2.0**-149),
    "tf32": (2.0**-11, 2.0**-136),
    "fp16": (2.0**-11, 2.0**-24),
    "bf16": (2.0**-8, 2.0**-133),
    "e5m2": (2.0**-3, 2.0**-16),
    "e4m3": (2.0**-4, 2.0**-9),
}


class Torch:
    linear, silu, cat = functional.linear, functional.silu, torch.cat

    def gelu(x):
        return functional.gelu(x, approximate="tanh")

    def matmul(a, b):
        return a @ b

    def cross_entropy(x, target):
        return functional.cross_entropy(x, torch.tensor(target))

    no_grad = torch.no_grad


def update(lib, x, y, method, recorded):
    """An update of a fresh copy, since views share their memory in PyTorch and not here."""
    x = x * 1
    with lib.no_grad() if not recorded else torch.enable_grad():
        return getattr(x, method)(y)


class Program:
    """Draws one op at a time, as a function of the library and a list of shapes for new inputs."""

    def __init__(self, seed, has_no_grad=True):
        self.has_no_grad = has_no_grad
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)

    def size(self):
        return self.random.choice([0, 1, 1, 2, 2, 3, 3, 3, 5, 40])

    def shape(self):
        return [self.size() for _ in range(self.random.randrange(4))]

    def values(self, shape):
        """Away from zero, so that a quotient stays in every format's range."""
        return self.numbers.uniform(0.5, 2, shape) * self.numbers.choice([-1, 1], shape)

    def partner(self, shape):
        """A shape that broadcasts with this one."""
        kept = shape[self.random.randint(0, len(shape)) :]
        return [self.size() if n == 1 else self.random.choice([1, n, n]) for n in kept]

    def op(self, shape):
        choice, rank = self.random.choice, len(shape)
        binary = choice(["__add__", "__sub__", "__mul__", "__truediv__"])
        total = choice(["__add__", "__sub__", "__mul__", "__radd__", "__rsub__", "__rmul__"])
        number, listed = self.values([]).item(), self.values(shape[-1:]).round(0).tolist()
        unary, function = choice(["relu", "sigmoid", "tanh", "__neg__"]), choice(["gelu", "silu"])
        in_place, recorded = choice(["__iadd__", "__isub__"]), choice([True, not self.has_no_grad])

        def as_operand(lib):
            return listed if lib is gb else torch.tensor(listed, dtype=torch.float64)

        ops = [
            (lambda lib, x, y: getattr(x, binary)(y), [self.partner(shape)]),
            (lambda lib, x: getattr(x, binary)(number), []),
            (lambda lib, x: getattr(x, total)(number), []),
            (lambda lib, x: x * as_operand(lib), []),
            (lambda lib, x: getattr(x, unary)(), []),
            (lambda lib, x: getattr(lib, function)(x), []),
            (lambda lib, x: x**2, []),
            (lambda lib, x: x.sum(), []),
            (lambda lib, x, y: update(lib, x, y, in_place, recorded), [shape[1:]]),
            (lambda lib, x: x.reshape(shape[::-1]), []),
        ]
        if rank == 0:
            fresh = choice(["exp", "log", "sqrt"])
            return choice(
                [*ops, (lambda lib, x, y: getattr(y**2, fresh)() * x, [self.shape()], "several")]
            )

        axis, other, keep = (
            self.random.randrange(-rank, rank),
            self.random.randrange(rank),
            choice([True, False]),
        )
        reduce = choice(["sum", "mean", "amax"]) if shape[axis] else "sum"
        soft, width = choice(["softmax", "log_softmax"]), self.size()
        key = tuple(
            self.random.randrange(-n, n)
            if n and choice([True, False])
            else slice(choice([None, 1, -2]), choice([None, 2, -1]))
            for n in shape[: other + 1]
        )
        longer = [width if i == axis % rank else n for i, n in enumerate(shape)]
        ops += [
            (lambda lib, x: getattr(x, reduce)(axis, keepdim=keep), []),
            (lambda lib, x: getattr(x, soft)(axis), []),
            (lambda lib, x: x.transpose(axis, other), []),
            (lambda lib, x: x[key], []),
            (lambda lib, x, y: lib.cat([y, x], axis), [longer]),
            (lambda lib, x, w, b: lib.linear(x, w, b), [[width, shape[-1]], [width]]),
            (lambda lib, x, w: lib.matmul(x, w), [[shape[-1], *choice([[], [width]])]]),
        ]
        if rank >= 2:
            ops += [(lambda lib, x, w: x @ w, [[*choice([[], shape[:-2]]), shape[-1], width]])]
        if rank == 2 and 0 not in shape:
            rows = self.random.choices(range(-shape[0], shape[0]), k=width)
            targets = self.random.choices(range(shape[1]), k=shape[0])
            ops += [
                (lambda lib, x: x[rows], []),
                (lambda lib, x: lib.cross_entropy(x, targets), []),
            ]
        return choice(ops)


def run(lib, op, inputs, dy):
    """The result and each input's gradient, as arrays."""
    result = op(lib, *inputs)
    result.backward(dy if lib is gb else torch.from_numpy(dy))
    gradients = [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in inputs]
    return [result.detach().numpy(), *gradients]


def twins(arrays, dtype):
    ours = [gb.tensor(array, dtype, requires_grad=True) for array in arrays]
    return ours, [torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True) for x in ours]


def draw_whole(program):
    """Six ops, as a function that gives one number; and the values of its inputs."""
    arrays, steps = [program.values(program.shape())], []

    def results(lib, *inputs):
        made = [inputs[0]]
        for op, source, own in steps:
            made.append(op(lib, made[source], *(inputs[i] for i in own)))
        return made

    def total(lib, *inputs):
        # Every result counts, so that most tensors are used more than once.
        return sum(x.tanh().sum() for x in results(lib, *inputs))

    for _ in range(6):
        made = results(Torch, *twins(arrays, "fp64")[1])
        source = program.random.choice([i for i, x in enumerate(made) if not i or x.numel() < 5000])
        op, shapes, *_ = program.op(list(made[source].shape))
        steps.append((op, source, range(len(arrays), len(arrays) + len(shapes))))
        arrays += map(program.values, shapes)
    return total, arrays


def check_whole(results, total, arrays):
    expected = run(Torch, total, twins(arrays, "fp64")[1], np.ones(()))
    # Half of fp64's digits are left to what six ops in a row make of each other's roundings.
    for got, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(
            np.ravel(got), exact.ravel(), rtol=2**-26, atol=2**-26, strict=True
        )


def test_a_whole_program_in_python():
    for seed in range(1000):
        total, arrays = draw_whole(Program(seed))
        check_whole(run(gb, total, twins(arrays, "fp64")[0], np.ones(())), total, arrays)


def trace(total, arrays, monkeypatch):
    """The engine's ops that a program comes to, as replay.cpp takes them."""
    steps, made, real_step = [], [], gb._engine.Step

    def place_of(values, is_watched=False):
        if not any(values is x for x in made):
            numbers = np.asarray(values.to("fp64").export()).ravel().tolist()
            steps.append({"values": numbers, "shape": values.shape, "is_watched": is_watched})
            made.append(values)
        return next(place for place, x in enumerate(made) if x is values)

    def step(op, inputs, wanted, number, integers, format, *rest):
        result = real_step(op, inputs, wanted, number, integers, format, *rest).result
        places = list(map(place_of, inputs))
        steps.append(dict(op=op, inputs=places, number=number, integers=integers, format=format))
        made.append(result)
        return SimpleNamespace(result=result)

    inputs = twins(arrays, "fp64")[0]
    for x in inputs:
        place_of(x._values, is_watched=True)
    with monkeypatch.context() as patch:
        patch.setattr(gb._engine, "Step", step)
        return {"result": place_of(total(gb, *inputs)._values), "steps": steps}


def test_a_whole_program_on_one_tape_in_cpp(guardbit, monkeypatch):
    programs = [draw_whole(Program(seed, has_no_grad=False)) for seed in range(1000, 1500)]
    lines = [json.dumps(trace(*program, monkeypatch)) for program in programs]
    replay = guardbit.program.parent / "tests" / "replay"
    answers = subprocess.check_output(replay, input="\n".join(lines), text=True).splitlines()
    for answer, program in zip(answers, programs, strict=True):
        check_whole(json.loads(answer), *program)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("recipe", [False, True])
def test_each_op_rounds_once(dtype, recipe):
    roundoff, subnormal = FORMATS[dtype]
    wide_roundoff = min(roundoff, FORMATS["fp32"][0])
    for program in map(Program, range(400)):
        shape = program.shape()
        op, shapes, *is_several = program.op(shape)
        ours, theirs = twins([program.values(s) for s in [shape, *shapes]], dtype)
        result_shape = op(Torch, *theirs).shape
        if is_several or max(x.numel() for x in theirs) > 100 or math.prod(result_shape) > 100:
            continue
        dy = gb.round(np.asarray(program.values(result_shape) / 2), dtype)
        with (
            gb.autocast(f"{'fp64' if dtype == 'fp64' else 'fp32'},compute={dtype}")
            if recipe
            else gb.scope("a")
        ):
            results = run(gb, op, ours, dy)
        # The wide work is a few steps on each of at most 100 terms, which are below 8 in size.
        wide_error = 8 * 100 * 8 * wide_roundoff
        for got, exact in zip(results, run(Torch, op, theirs, dy), strict=True):
            assert got.shape == exact.shape
            np.testing.assert_allclose(got, exact, rtol=roundoff, atol=subnormal / 2 + wide_error)
