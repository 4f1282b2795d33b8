"""Tables and functions as formats, and delayed scaling, from Python."""

import json
from pathlib import Path

import guardbit as gb
import ml_dtypes
import numpy as np
import pytest
import torch
from conftest import ROOT

TINY = {"model": "tiny", "data": ROOT / "samples/text.txt", "steps": 2, "seq_len": 16, "batch": 2}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(weight):
    made = gb.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    made.load_state_dict({"weight": weight})
    return made


def weighted_sum(model, item):
    return (model(gb.tensor(item[0])) * gb.tensor(item[1])).sum()


def problem(items):
    """The inputs and the output's gradients grow and shrink from item to item."""
    rng = np.random.default_rng(0)
    sizes = 2 ** rng.uniform(-3, 3, (items, 2))
    data = [(a * rng.standard_normal((5, 12)), b * rng.standard_normal((5, 7))) for a, b in sizes]
    return rng.standard_normal((7, 12)).astype("f"), [[x.astype("f") for x in d] for d in data]


def losses(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def test_a_table_trains_in_another_process_and_its_run_needs_no_definition(guardbit):
    gb.define_format("five", levels=np.array([2, 0.5, 0, -0.5, -2]))
    assert gb.round([1.3, -0.2, -9], "five") == [2, 0, -2]
    assert gb.formats("five/block32")["formats"][0]["name"] == "five/block32"
    recipe = "bf16-mixed,matmul.weight=five/block32,moments.first=five/block32/stochastic"
    found = gb.compare(precision=["bf16-mixed", recipe], seeds=1, out="both", **TINY)
    assert found["recipes"][1]["recipe"] == recipe
    run = Path("both/recipe-2/seed-0")
    assert "=five:-2:-0.5:0:0.5:2/block32" in json.loads((run / "run.json").read_text())["recipe"]
    assert guardbit("replay", run)["same"]


def test_a_function_sees_each_operand_with_its_summed_axis_last():
    shapes = []

    def halves(x):
        shapes.append(x.shape)
        x *= 2  # Its own copy.
        return np.rint(x) / 2

    gb.define_format("halves", function=halves)
    weight, [(x, dy)] = problem(1)
    inputs = [gb.tensor(a, requires_grad=True) for a in (x, weight)]
    with gb.autocast("fp32,matmul=halves"):
        y = gb.linear(*inputs)
    y.backward(gb.tensor(dy))
    assert shapes == [(5, 12), (7, 12), (7, 5), (12, 5), (5, 7), (12, 7)]
    x, weight, dy = (np.rint(2 * a) / 2 for a in (x, weight, dy))
    for found, expected in zip(
        [y, inputs[0].grad, inputs[1].grad], [x @ weight.T, dy @ weight, dy.T @ x], strict=True
    ):
        np.testing.assert_array_equal(found.numpy(), expected)


def test_a_function_has_the_bits_of_the_built_in_format_that_it_restates():
    gb.define_format("again", function=lambda x: gb.round(x, "nvfp4"))
    model = gb.load("tiny")
    flags = {"data": [model.encode("One fish, two fish, red fish")], "steps": 2, "seeds": 1}
    found = gb.compare(
        model=model,
        loss=lambda m, ids: gb.cross_entropy(m(ids[:-1]), ids[1:]),
        precision=[f"bf16-mixed,matmul={name},attention={name}" for name in ("nvfp4", "again")],
        **flags,
    )
    assert found["recipes"][1]["verdict"] == "identical"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: x[:1], r"returned the shape \[1, 12\]"),
        (lambda x: None, "returned None"),
        (lambda x: "text", "returned 'text'"),
    ],
)
def test_a_function_that_fails_is_named(function, message):
    gb.define_format("faulty", function=function)
    weight, data = problem(1)
    recipe = "fp32,matmul=faulty"
    for call in (
        lambda: gb.round(weight, "faulty"),
        lambda: gb.matmul(data[0][0], weight.T, recipe),
        lambda: gb.compare(
            model=layer(weight), loss=weighted_sum, data=data, steps=1, precision=["fp32", recipe]
        ),
    ):
        with pytest.raises(gb.InputError, match=f'"faulty".*{message}'):
            call()


def test_what_a_definition_cannot_do_is_refused():
    gb.define_format("same", function=lambda x: x)
    with pytest.raises(gb.InputError, match=r'"same" is a function.*guardbit\.load'):
        gb.train(precision="fp32,matmul=same", **TINY)
    for how in ({}, {"levels": [0, 1], "function": abs}, {"levels": "01"}, {"levels": [[0, 1]]}):
        with pytest.raises(gb.InputError, match="unsound"):
            gb.define_format("unsound", **how)


class Delayed:
    """Transformer Engine's cast, with one history."""

    def __init__(self, dtype):
        self.dtype, self.maxima, self.now = dtype, [], 0.0

    def __call__(self, x):
        top = np.float32(ml_dtypes.finfo(self.dtype).max)
        scale = np.float32(max(self.maxima[-3:])) / top if self.maxima else np.float32(1)
        self.now = max(self.now, abs(x).max())
        return np.clip(x / scale, -top, top).astype(self.dtype).astype("d") * scale

    def advance(self):
        self.maxima.append(self.now)
        self.now = 0.0


def test_delayed_scaling_follows_transformer_engine_through_a_resume():
    weight, data = problem(16)
    flags = {"loss": weighted_sum, "data": data, "batch": 2, "no_shuffle": True, "out": "run"}
    flags |= {"optimizer": "sgd", "lr": 0.01, "schedule": "constant", "warmup": 0, "clip": 0}
    flags |= {"precision": "fp32,matmul=e4m3/history3,matmul.grad=e5m2/history3"}
    gb.train(model=layer(weight), steps=3, **flags)
    gb.train(model=layer(weight), steps=8, resume=True, **flags)

    casts = [Delayed(ml_dtypes.float8_e4m3fn) for _ in "xw"] + [Delayed(ml_dtypes.float8_e5m2)]
    of_x, of_weight, of_dy = casts
    expected = []
    for pair in zip(data[::2], data[1::2], strict=True):
        expected.append(np.mean([np.sum(of_x(x) @ of_weight(weight).T * dy) for x, dy in pair]))
        weight = (weight - 0.01 * sum(of_dy(dy / 2).T @ of_x(x) for x, dy in pair)).astype("f")
        for cast in casts:
            cast.advance()
    np.testing.assert_allclose(losses("run"), expected, rtol=1e-4)


def test_delayed_scaling_is_refused_where_no_history_can_be_kept():
    x = gb.tensor(np.ones((2, 2), "f"), requires_grad=True)
    with pytest.raises(gb.InputError, match="history"), gb.autocast("fp8-delayed"):
        gb.linear(x, x)
    with pytest.raises(gb.InputError, match="history"):
        gb.autocast("fp8-delayed", torch.nn.Linear(2, 2)).__enter__()
