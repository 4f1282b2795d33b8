"""Muon and SGD against PyTorch's, and a user's own rule against its formula."""

import importlib.util
import json
import subprocess
from pathlib import Path

import guardbit as gb
import numpy as np
import pytest
import torch
from conftest import ROOT
from own_models import Mlp, are_same, classify, moe, points, script_on_ranks, seeded, weights
from safetensors.numpy import load_file
from test_pytorch import (
    CLIP,
    DECAY,
    RATE,
    TOLERANCE,
    assert_same_history,
    loss_of,
    make_adapter,
    make_base,
    text,  # noqa: F401 (it is a fixture)
    train,
)

_spec = importlib.util.spec_from_file_location("lion", ROOT / "examples" / "lion.py")
_lion = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_lion)
Lion = _lion.Lion

JOB = {"loss": classify, "data": points(6), "batch": 2, "schedule": "constant"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def torch_optimizers(named, name, momentum):
    options = {} if momentum is None else {"momentum": momentum}

    def groups(chosen):
        return [{"params": [p], "weight_decay": DECAY * (p.dim() == 2)} for p in chosen]

    if name == "sgd":
        return [torch.optim.SGD(groups(named.values()), RATE, **options)]
    hidden = [key for key, p in named.items() if p.dim() == 2 and "layers." in key]
    rest = [p for key, p in named.items() if key not in hidden]
    muon = torch.optim.Muon(groups(named[key] for key in hidden), RATE, **options)
    return [muon, torch.optim.AdamW(groups(rest), RATE)] if rest else [muon]


def both_histories(guardbit, text, name, momentum, has_adapter, precision="fp32"):  # noqa: F811
    """Each step's loss and gradient norm."""
    base = make_base(Path("base"), "qwen2", tie_word_embeddings=False)
    model = make_adapter(base, Path("adapter")) if has_adapter else base.load()
    flags = ["--model", base.folder, "--optimizer", name, "--precision", precision]
    flags += ["--adapter", "adapter"] * has_adapter + ["--momentum", momentum] * bool(momentum)
    ours = train(guardbit, text, Path("run"), *flags)

    named = {key: p for key, p in model.named_parameters() if p.requires_grad}
    optimizers, theirs = torch_optimizers(named, name, momentum), []
    for rows in text.batches:
        model.zero_grad()
        (loss := loss_of(model, rows)).backward()
        theirs.append((loss.item(), torch.nn.utils.clip_grad_norm_(named.values(), CLIP).item()))
        for optimizer in optimizers:
            optimizer.step()
    return ours, theirs


@pytest.mark.parametrize("momentum", [None, 0.9])
def test_twenty_steps_of_sgd_agree_with_pytorch(guardbit, text, momentum):  # noqa: F811
    assert_same_history(*both_histories(guardbit, text, "sgd", momentum, has_adapter=False))


def test_twenty_steps_of_muon_have_pytorch_s_losses(guardbit, text):  # noqa: F811
    # A sum in another order flips a few roundings to bf16. That moves the gradient's norm by more
    # than the tolerance even between two runs of PyTorch, so the next test compares the norms.
    ours, theirs = np.array(both_histories(guardbit, text, "muon", None, has_adapter=False))
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0], rtol=TOLERANCE)


@pytest.mark.parametrize("case", [(None, False), (0.8, True)])
def test_with_wide_iterations_muon_has_pytorch_s_norms_too(guardbit, text, monkeypatch, case):  # noqa: F811
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.double)
    assert_same_history(*both_histories(guardbit, text, "muon", *case, precision="fp64"))


def test_muon_rounds_where_pytorch_does():
    # With few and short sums, no rounding flips in most draws. One rounding more or less would
    # change every draw.
    same = 0
    for seed in range(10):
        p = torch.zeros(4, 32)
        p.grad = torch.randn(4, 32, generator=torch.Generator().manual_seed(seed))
        own = gb.tensor(p.numpy(), requires_grad=True)
        own.grad = gb.tensor(p.grad.numpy())
        torch.optim.Muon([p], 1.0).step()
        gb.Optimizer([own], 1.0, rule="muon").step()
        same += np.array_equal(own.numpy(), p.numpy())
    assert same > 5


@pytest.mark.parametrize(("name", "momentum"), [("muon", None), ("sgd", 0.9)])
def test_the_same_gradients_give_pytorch_s_weights(name, momentum):
    draw = np.random.default_rng(0).standard_normal
    shapes = {"layers.wide": (24, 40), "layers.tall": (40, 8), "layers.row": (1, 9), "bias": (5,)}
    theirs = {k: torch.tensor(draw(s, np.float32) / 10) for k, s in shapes.items()}
    ours = [gb.tensor(p.numpy(), requires_grad=True) for p in theirs.values()]
    optimizer = gb.Optimizer(ours, RATE, weight_decay=DECAY, rule=name, momentum=momentum)
    peers = torch_optimizers(theirs, name, momentum)
    for _ in range(20):
        for own, p in zip(ours, theirs.values(), strict=True):
            p.grad = torch.tensor(draw(p.shape, np.float32))
            own.grad = gb.tensor(p.grad.numpy())
        for each in [optimizer, *peers]:
            each.step()
    for own, p in zip(ours, theirs.values(), strict=True):
        assert np.abs(own.numpy() - p.numpy()).max() <= TOLERANCE


def test_lion_has_its_formula_and_obeys_the_recipe():
    def bf16(x):
        return torch.tensor(x).bfloat16().double().numpy()

    draw = np.random.default_rng(0).standard_normal
    w, m = draw((3, 700)), np.zeros((3, 700))
    own = gb.tensor(w, requires_grad=True)
    optimizer = gb.Optimizer(
        [own], 0.01, weight_decay=0.5, rule=Lion(), precision="fp64,moments=bf16"
    )
    for _ in range(20):
        g = bf16(draw(w.shape))
        own.grad = gb.tensor(g)
        optimizer.step()
        w = w * (1 - 0.01 * 0.5) - 0.01 * np.sign(0.9 * m + 0.1 * g)
        m = bf16(0.99 * m + 0.01 * g)
    assert np.array_equal(own.numpy(), w)


def test_lion_in_cpp_has_the_losses_of_lion_in_python(guardbit):
    example = guardbit.program.parent / "examples" / "lion"
    subprocess.run([example, "fp32", "cpp"], check=True)
    # A run that fails on its first step leaves the weights that it began with.
    assert subprocess.run([example, "fp32,grads=fp16,scale=1e9", "start"]).returncode == 1
    net, flat = moe.Net(), load_file("start/diverged/rank-0.safetensors")
    net.load_state_dict({name: flat[name].reshape(x.shape) for name, x in weights(net).items()})
    settings = {"batch": 3, "steps": 20, "lr": 0.003, "weight_decay": 0.1, "precision": "fp32"}
    gb.train(model=net, loss=moe.loss, data=moe.DATA, optimizer=Lion(), out="python", **settings)
    lines = (Path(run, "metrics.jsonl").read_text().splitlines() for run in ("cpp", "python"))
    in_cpp, in_python = ([json.loads(line)["loss"] for line in run] for run in lines)
    assert in_cpp == pytest.approx(in_python, rel=TOLERANCE)
    assert in_cpp[-1] < in_cpp[0]


WHOLE = """
class Normalised(gb.Rule):
    state, takes_whole = ("average",), True

    def covers(self, name, shape):
        return len(shape) == 2

    def step(self, w, g, m, *, lr, t):
        m = m.numpy() + (g.numpy() - m.numpy()) / t
        return w.numpy() - lr * m / np.linalg.norm(m, axis=0), m
"""


def test_a_rule_keeps_its_bits_through_a_resume_on_another_mesh():
    begin = f"""
import guardbit as gb, numpy as np
from own_models import *
{WHOLE}
net = seeded(Mlp)
job = dict(model=net, loss=classify, data=points(6), batch=2, schedule="constant")
job |= dict(optimizer=Normalised(), precision="bf16-true,update=stochastic,moments=int8")
"""
    script_on_ranks(2, begin + "gb.train(**job, steps=2, fsdp=2, out='run')")
    unbroken, resumed = {}, {}
    exec(begin + "gb.train(**job, steps=4)", unbroken)
    exec(begin + "gb.train(**job, steps=4, fsdp=1, out='run', resume=True)", resumed)
    assert are_same(weights(resumed["net"]), weights(unbroken["net"]))
    assert not are_same(weights(resumed["net"]), weights(seeded(Mlp)))
    for other, words in ((None, "Give that rule again"), (Lion(), "made with normalised")):
        with pytest.raises(gb.InputError, match=words):
            gb.train(model=Mlp(), **JOB, optimizer=other, steps=5, out="run", resume=True)


def test_a_rule_is_planned_trained_and_replayed_on_a_built_in_model():
    job = {"model": make_base(Path("base"), "llama").folder, "data": [{"text": "guard bit"}] * 8}
    with_lion, with_adam = gb.plan(**job, optimizer=Lion()), gb.plan(**job)
    assert 2 * with_lion["memory"]["moments"] == with_adam["memory"]["moments"]
    gb.train(**job, optimizer=Lion(), steps=2, out="run")
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["optimizer"], settings["batch"]) == ("lion", 8)
    assert gb.replay("run", optimizer=Lion())["same"]
    assert gb.eval(model="run", data=job["data"])["loss"] > 0


def test_a_rule_is_diagnosed_and_named_at_the_first_bad_value():
    erased = {"precision": "fp32,weights=bf16", "lr": 1e-5}
    found = gb.diagnose(model=seeded(Mlp), **JOB, **erased, optimizer=Lion())
    assert found["sites"][0]["role"] == "weights"

    class Squares(gb.Rule):
        state = ("sum",)

        def step(self, w, g, total, *, lr):
            return w - lr * total * g, total + 1e5

    with pytest.raises(gb.Diverged, match=r"The sum of \S+ overflowed, and fp16"):
        gb.train(model=Mlp(), **JOB, optimizer=Squares(), steps=5, precision="fp32,moments=fp16")


def rule(step, **members):
    return type("Own", (gb.Rule,), {"step": step, **members})()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"optimizer": Lion}, "an instance of a subclass"),
        ({"optimizer": Lion(), "betas": (0.9, 0.99)}, "--betas would be ignored: lion"),
        ({"optimizer": Lion(), "momentum": 0.9}, "lion would ignore it"),
        ({"optimizer": rule(lambda _, w, g, *, lr: w), "weight_decay": 0.1}, "--weight-decay"),
        ({"optimizer": rule(lambda _, w, g: w)}, "ignore the learning rate"),
        ({"optimizer": rule(lambda _, w, g, *, lr: w, state=["m"])}, "Own.step cannot be called"),
        ({"optimizer": rule(lambda _, w, g, *, lr: None)}, "Own.step gave NoneType"),
        ({"optimizer": rule(lambda _, w, g, *, lr: w[:1])}, r"Own.step gave the shape \[1\]"),
        ({"optimizer": type("Muon", (Lion,), {})()}, "Rename it"),
    ],
)
def test_a_rule_that_cannot_be_obeyed_is_refused(flags, words):
    with pytest.raises(gb.InputError, match=words):
        gb.train(model=Mlp(), **JOB, **flags)
