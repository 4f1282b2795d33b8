"""The mixture of experts in examples/, in both its languages."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import numpy as np
import pytest
import torch
from conftest import ROOT
from own_models import are_same, moe, on_ranks, script_on_ranks, seeded, weights
from safetensors.torch import load_file
from torch.nn import functional

RUN = {"loss": moe.loss, "data": moe.DATA, "batch": 3, "steps": 20, "lr": 0.01, "no_shuffle": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def example(guardbit):
    return guardbit.program.parent / "examples" / "moe"


def losses(run):
    return [
        json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()
    ]


def torch_loss(w, rows):
    """The same network, written without a look at which tokens an expert gets."""

    def layer(name, x):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        return functional.rms_norm(x, [32], w[f"{name}.weight"], 1e-5)

    def rope(x):
        angles = torch.outer(torch.arange(16.0), 10000 ** -(torch.arange(4) / 4)).repeat(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    x = w["embedding.weight"][rows[:, :-1]]
    for block in ("blocks.0", "blocks.1"):
        h = norm(f"{block}.first_norm", x)
        q, k, v = (
            layer(f"{block}.attention.{n}", h).view(2, 16, 4, 8).transpose(1, 2)
            for n in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True)
        x = x + layer(f"{block}.attention.out", y.transpose(1, 2).flatten(2))
        h = norm(f"{block}.second_norm", x)
        scores, chosen = layer(f"{block}.mixture.router", h).topk(2)
        for number in chosen.unique().tolist():
            expert = f"{block}.mixture.experts.{number}"
            gate = (scores.softmax(-1) * (chosen == number)).sum(-1, keepdim=True)
            x = x + gate * layer(f"{expert}.down", functional.gelu(layer(f"{expert}.up", h)))
    return functional.cross_entropy(
        layer("head", norm("norm", x)).flatten(0, 1), rows[:, 1:].flatten()
    )


def check_against_pytorch(start, run):
    w = {name: torch.tensor(x).requires_grad_() for name, x in start.items()}
    optimizer = torch.optim.AdamW(w.values(), weight_decay=0)
    expected = []
    for step in range(20):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 20)) / 2
        items = [torch.tensor(moe.DATA[(3 * step + i) % 32]) for i in range(3)]
        loss = sum(torch_loss(w, rows) for rows in items) / 3
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 1)
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses(run), expected, rtol=1e-4)
    ours = load_file(Path(run, "model", "model.safetensors"))
    assert ours.keys() == w.keys()
    difference = torch.cat([(ours[name] - w[name]).flatten() for name in w])
    assert difference.norm() < 1e-4 * torch.cat([x.flatten() for x in w.values()]).norm()


def test_python_agrees_with_pytorch_and_keeps_the_weights():
    net = seeded(moe.Net)
    start = weights(net)
    run = gb.train(model=net, **RUN, precision="fp32")
    check_against_pytorch(start, run.out)
    assert are_same(
        weights(net),
        {k: x.numpy() for k, x in load_file(run.out / "model/model.safetensors").items()},
    )


def test_cpp_agrees_with_pytorch(example):
    # A run that fails on its first step leaves the weights that it began with.
    assert subprocess.run([example, "fp32,grads=fp16,scale=1e9", "start"]).returncode == 1
    flat = load_file("start/diverged/rank-0.safetensors")
    start = {name: flat[name].reshape(x.shape).numpy() for name, x in weights(moe.Net()).items()}
    subprocess.run([example, "fp32", "run"], check=True)
    check_against_pytorch(start, "run")


def test_both_train_under_every_preset_that_needs_no_frozen_weight(guardbit, example):
    for preset in re.search("--precision: (.*)", guardbit.run("--help").stdout)[1].split(", "):
        # With Adam's moments in fp16, that one is there to fail.
        recipe = preset + ",moments=fp32" * (preset == "fp16-true")
        done = subprocess.run([example, recipe, f"cpp-{preset}"], capture_output=True, text=True)
        if preset in ("int8", "llm-int8", "nf4", "w4a8"):
            assert "cannot be trained" in done.stderr
            with pytest.raises(gb.InputError, match="freeze it"):
                gb.train(model=moe.Net(), **RUN, precision=recipe)
            continue
        assert done.returncode == 0, done.stderr
        for run in (f"cpp-{preset}", gb.train(model=seeded(moe.Net), **RUN, precision=recipe).out):
            assert losses(run)[-1] < 0.6 * losses(run)[0], run


@pytest.mark.parametrize("preset", ["int8", "llm-int8", "nf4"])
def test_the_experts_can_be_frozen_and_quantised(preset):
    net = seeded(moe.Net)
    for block in net.blocks:
        block.mixture.experts.requires_grad_(False)
    before = weights(net)
    with gb.autocast(preset):
        first = moe.loss(net, moe.DATA[0]).item()
    run = gb.train(model=net, **RUN | {"batch": 1, "steps": 60}, precision=preset)
    assert losses(run.out)[0] == first > 2 * run["loss"]
    assert all(
        np.array_equal(x, before[name]) == ("experts" in name) for name, x in weights(net).items()
    )


def go_back_to_step_10(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("step-20", "model", "summary.json"))


RECIPES = ["fp64", "fp16-mixed", "bf16-true,update=stochastic,grads=e4m3/block64/stochastic"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_python_has_the_same_bits_on_any_ranks_and_after_a_resume(ranks):
    flags = {"save_every": 10, "eval_split": 0.1}
    alone = []
    for i, recipe in enumerate(RECIPES):
        net = seeded(moe.Net)
        alone.append(gb.train(model=net, **RUN, **flags, precision=recipe, out=f"alone-{i}"))
        go_back_to_step_10(f"alone-{i}", f"resumed-{i}")
    script_on_ranks(
        ranks,
        f"""
import json, os
from own_models import *
job = dict(loss=moe.loss, data=moe.DATA, fsdp={ranks}, recompute={ranks == 3})
found = []
for i, recipe in enumerate({RECIPES}):
    net = seeded(moe.Net)
    found.append(gb.train(model=net, **job, **{flags}, batch=3, steps=20, lr=0.01,
                          no_shuffle=True, precision=recipe))
    found.append(gb.train(model=moe.Net(), **job, resume=True, out=f"resumed-{{i}}"))
rank = os.environ["OMPI_COMM_WORLD_RANK"]
json.dump([[r["fingerprint"], r["eval_loss"]] for r in found], open(rank + ".json", "w"))
np.savez(rank + ".npz", **weights(net))
""",
    )
    for rank in range(ranks):
        expected = [[run["fingerprint"], run["eval_loss"]] for run in alone for _ in range(2)]
        assert json.loads(Path(f"{rank}.json").read_text()) == expected
        assert are_same(dict(np.load(f"{rank}.npz")), weights(net))
    assert losses("runs/1") == losses("alone-0")


def test_cpp_has_the_same_bits_on_any_ranks_and_after_a_resume(example):
    alone = subprocess.check_output([example, "fp16-mixed", "alone"], text=True)
    go_back_to_step_10("alone", "resumed")
    for ranks, run in ((2, "two"), (3, "three"), (2, "resumed")):
        done = on_ranks(ranks, example, "fp16-mixed", run, ranks)
        assert done.stdout == alone * ranks, done.stderr
        assert losses(run) == losses("alone")


def test_cpp_splits_its_layers_over_ranks(example):
    subprocess.run([example, "fp64", "alone"], check=True)
    assert on_ranks(4, example, "fp64", "split", 2, 2).returncode == 0
    np.testing.assert_allclose(losses("split"), losses("alone"), rtol=1e-10)


def test_python_trains_on_the_simulated_gpu_as_on_the_cpu(guardbit, monkeypatch):
    module = guardbit.program.parent / "tests" / "cuda" / "libsimulated-cuda.so"
    if not module.exists():
        pytest.skip("this build has no CUDA headers")
    shutil.copytree(gb.__path__[0], "guardbit", ignore=shutil.ignore_patterns("*.p", "bin", "lib"))
    Path("guardbit/lib/guardbit").mkdir(parents=True)
    for name in ("guardbit/lib/guardbit/libguardbit-cuda.so", "libcuda.so.1"):
        Path(name).symlink_to(module)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    script = """
from own_models import *

class Clipped(gb.Function):
    forward = staticmethod(lambda ctx, x: x.numpy().clip(-9, 9))
    backward = staticmethod(lambda ctx, grad: grad.numpy())

def loss(net, rows):
    y = net(rows[:1, :3])
    return Clipped.apply(gb.where(y > 0, y, y.clamp(-1, 1) ** 3) - np.ones(32)).abs().mean()

for device in ("cpu", "cuda"):
    job = dict(model=(net := seeded(moe.Net)), loss=loss, data=moe.DATA, device=device)
    gb.train(**job, steps=2, precision="fp64", out=device)
    np.savez(device, **weights(net))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=1e-12)
    for name, x in np.load("cuda.npz").items():
        np.testing.assert_allclose(x, np.load("cpu.npz")[name], atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["overflow", "outlier", "huge result"])
def test_a_fault_in_one_expert_is_named_and_cured(seed, fault):
    gb.manual_seed(seed)
    net, path = moe.Net(), f"blocks.{seed % 2}.mixture.experts.{seed}"
    expert = dict(net.named_modules())[path]
    factors = np.full(64, 1 if fault == "outlier" else 1e5, np.float32)
    factors[seed] = 1e5
    with gb.no_grad():
        expert.up.weight *= factors[:, None]
        expert.down.weight /= 0.1 if fault == "huge result" else factors
    recipe = "fp32,matmul=int8" if fault == "outlier" else "fp16-mixed"
    job = {"model": net, "loss": moe.loss, "data": moe.DATA}
    found = gb.diagnose(**job, precision=recipe, tolerance=0.04)
    layers = (path, f"{path}.down") if fault == "outlier" else (f"{path}.up",)
    assert found["sites"][0]["name"] in layers
    cured = [entry.partition(":")[0] for entry in found["fix"][len(recipe) + 1 :].split(",")]
    assert all(module.startswith(path.partition(".experts")[0]) for module in cured), cured
    assert found["cure"]["confirmed_on"] > 0

    assert gb.diagnose(**job, seed=7, precision=found["fix"], tolerance=0.04)["healthy"]
    if fault == "overflow":
        with pytest.raises(gb.Diverged, match=path):
            gb.train(**job, precision=recipe)
        assert gb.train(**job, lr=1e-7, precision=found["fix"])["loss"] < 5


def test_cpp_names_a_fault_in_one_expert(example):
    path = "blocks.1.mixture.experts.2"
    text = subprocess.check_output([example, f"fp32,{path}:compute=e4m3"], text=True)
    assert f"1. {path}" in text
    fix = re.search(r"--precision '?([^'\n]+)", text)[1]
    assert subprocess.check_output([example, fix], text=True).startswith("All is well")


def test_flipped_choices_are_counted_and_do_not_count_as_error():
    net, rows = seeded(moe.Net), np.random.default_rng(0).integers(32, size=(32, 17))
    found = gb.diagnose(
        model=net, loss=moe.loss, data=[rows], precision="bf16-mixed,*router:compute=e8m3"
    )

    def first_choices(recipe):
        seen = []
        with gb.autocast(recipe), gb.observe(seen.append):
            net(rows[:, :-1])
        scores = next(e for e in seen if e.op == "linear" and e.scope.endswith("0.mixture.router"))
        return np.sort(np.argsort(-scores.outputs[0].numpy(), kind="stable")[:, :2])

    chosen = [first_choices(recipe) for recipe in ("fp64", found["recipe"])]
    in_first_block = (chosen[0] != chosen[1]).any(1).mean()
    assert in_first_block > 0.01 and found["flipped"] == pytest.approx(in_first_block, rel=0.5)
    assert found["gradient_error"] < 0.02


def test_the_guide_goes_from_an_empty_file_to_a_diagnosed_model():
    names = {}
    for block in (ROOT / "docs/how-to/own-models.md").read_text().split("```python\n")[1:]:
        exec(block.partition("```")[0], names)
    assert names["found"]["sites"][0]["name"] == "blocks.1.up" and names["cured"]["healthy"]
