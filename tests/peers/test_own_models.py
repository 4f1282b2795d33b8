"""train, compare and diagnose on a module: odd models, mistakes, and what is left as it was."""

import json
import random
import signal
import sys
from pathlib import Path

import guardbit as gb
import numpy as np
import pytest
import torch
from guardbit import nn
from own_models import Mlp, are_same, classify, on_ranks, points, script_on_ranks, seeded, weights

JOB = {"loss": classify, "data": points(6)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_replay_confirms_a_module_s_run_and_finds_a_change_in_its_code():
    run = gb.train(model=seeded(Mlp), **JOB, eval_data=points(2), steps=5, save_every=3)
    net = seeded(Mlp)
    start = weights(net)
    found = gb.replay(run.out, model=net, **JOB)
    assert (found["first_step"], found["last_step"], found["same"]) == (4, 5, True)
    assert gb.replay(run.out, model=net, **JOB, step=2)["same"]
    assert are_same(weights(net), start)
    with pytest.raises(RuntimeError, match="Step 4 is the first that differs .* in its loss"):
        gb.replay(run.out, model=net, data=JOB["data"], loss=lambda *x: classify(*x) * 1.01)


# Every way of calling its stages that FSDP's one order of turns does not allow for.
AWKWARD = """
class Awkward(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))
        self.layers[1].weight = self.layers[0].weight
        self.gain, self.unused = nn.Parameter(1.5), nn.Parameter(np.ones((3, 3), np.float32))

    def forward(self, x):
        is_rare = x.numpy()[0, 0] > 1
        for i in range(2):
            x = self.layers[1 - i](self.norms[i](x))
        x = self.layers[2](self.layers[3](self.layers[2](x)).tanh())
        x = self.layers[4](x) if is_rare else x
        return (x * self.gain)[:, :4]

AWKWARD_JOB = dict(loss=classify, data=points(12), no_shuffle=True, batch=2, lr=0.01, clip=0,
                   weight_decay=0.5, schedule="constant", precision="fp32")
"""


def test_shared_and_unused_parameters_move_as_in_pytorch_on_any_ranks():
    exec(AWKWARD, names := dict(globals()))
    net, job = seeded(names["Awkward"]), names["AWKWARD_JOB"]
    w = {name: torch.tensor(x, requires_grad=True) for name, x in weights(net).items()}
    groups = [{"params": [x], "weight_decay": 0.5 * (x.ndim > 1)} for x in w.values()]
    optimizer, rare_steps = torch.optim.AdamW(groups, 0.01), 0

    def layer(i, x):
        return x @ w[f"layers.{i * (i != 1)}.weight"].T + w[f"layers.{i}.bias"]

    for step in range(12):
        optimizer.zero_grad()
        for rows, labels in job["data"][2 * step % 12 :][:2]:
            x = torch.tensor(rows)
            for i in range(2):
                x = layer(
                    1 - i, torch.layer_norm(x, [16], w[f"norms.{i}.weight"], w[f"norms.{i}.bias"])
                )
            x = layer(2, layer(3, layer(2, x)).tanh())
            x = layer(4, x) if rows[0, 0] > 1 else x
            (
                torch.nn.functional.cross_entropy((x * w["gain"])[:, :4], torch.tensor(labels)) / 2
            ).backward()
        rare_steps += w["layers.4.bias"].grad is not None
        optimizer.step()
    assert 0 < rare_steps < 12

    start = weights(net)
    gb.train(model=net, **job, steps=12)
    for name, x in weights(net).items():
        np.testing.assert_allclose(x, w[name].detach(), atol=1e-4, err_msg=name)
        assert np.array_equal(x, start[name]) == name.startswith(("unused", "layers.5"))
    script = f"""
import os
from own_models import *
{AWKWARD}
gb.train(model=seeded(Awkward), **AWKWARD_JOB, steps=5, fsdp=3, out="sharded")
gb.train(model=(net := Awkward()), **AWKWARD_JOB, steps=12, fsdp=3, out="sharded", resume=True,
         stages=[net.norms, "layers.3"])
np.savez(os.environ["OMPI_COMM_WORLD_RANK"], **weights(net))
"""
    script_on_ranks(3, script)
    assert all(are_same(dict(np.load(f"{rank}.npz")), weights(net)) for rank in range(3))


MISHAPS = """
import json, os
from own_models import *
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))

class Deep(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, midway=lambda x: x):
        return self.layers[2](midway(self.layers[1](self.layers[0](x))))

class Broken(gb.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: 1 / 0)

def on_one_item(spoil):
    data = list(enumerate(points(4)))
    def loss(net, item):
        return spoil(net, item[1][0]) if item[0] == 3 else classify(net, item[1])
    return dict(loss=loss, data=data)

cases = {
    "raises": on_one_item(lambda net, x: net(x, lambda x: {}["boom"])),
    "raises in backward": on_one_item(lambda net, x: net(x, Broken.apply).sum()),
    "wrong shape": on_one_item(lambda net, x: net(x, lambda x: x[:, :3])),
    "none": on_one_item(lambda net, x: None),
    "float": on_one_item(lambda net, x: net(x).sum().item()),
    "vector": on_one_item(lambda net, x: net(x).sum(0)),
    "constant": on_one_item(lambda net, x: net(x).sum().detach()),
    "nan": on_one_item(lambda net, x: (net(x) * 0 - 1).log().sum()),
    "empty": dict(loss=classify, data=[]),
    "sound": dict(loss=classify, data=points(4)),
}
said = {}
for name, job in cases.items():
    net = seeded(Deep)
    before = weights(net)
    try:
        said[name] = gb.train(model=net, **job, batch=2, no_shuffle=True, fsdp=ranks)["fingerprint"]
    except Exception as error:
        said[name] = f"{type(error).__name__}: {error}"
        assert are_same(weights(net), before)
json.dump(said, open(f"{rank}-of-{ranks}.json", "w"))
"""


def test_each_mishap_is_a_clear_error_on_every_rank():
    exec(MISHAPS, {})
    script_on_ranks(2, MISHAPS)
    alone, first, second = (
        json.loads(Path(f"{n}.json").read_text()) for n in ("0-of-1", "0-of-2", "1-of-2")
    )
    expected = {
        "raises": "KeyError: 'boom'",
        "raises in backward": "ZeroDivisionError",
        "wrong shape": "InputError: linear: an input of [8, 3] does not fit",
        "none": "InputError: loss returned None",
        "float": "a float. Return a Guardbit tensor",
        "vector": "InputError: the loss has the shape [16]",
        "constant": "depends on no trainable parameter",
        "nan": "Diverged: step 2: the loss is not finite",
        "empty": "InputError: data is empty",
        "sound": alone["sound"],
    }
    for name, words in expected.items():
        assert all(words in said[name] for said in (alone, first, second)), (name, first[name])
    assert "Error" not in alone["sound"] and first["raises"].startswith("RuntimeError: on rank 1")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("assert os.environ['OMPI_COMM_WORLD_RANK'] == '0', 'only here'", "only here"),
        ("gb.manual_seed(os.getpid())", "differ in the starting weights"),
    ],
)
def test_a_rank_that_goes_its_own_way_ends_the_job(script, words):
    train = "gb.train(model=Mlp(), loss=classify, data=points(4), fsdp=2)"
    lines = ["import os", "from own_models import *", train, script, train]
    done = on_ranks(2, sys.executable, "-c", "\n".join(lines))
    assert done.returncode != 0 and words in done.stderr


class Forgetful(Mlp):
    def __init__(self):
        super().__init__()
        self.more = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.more[0](super().forward(x))


class Bare(nn.Module):
    def __init__(self):
        self.trained, self.frozen = (nn.Parameter(np.ones((4, 4)), flag) for flag in (True, False))


def inside(block):
    def loss(net, batch):
        with block:
            return classify(net, batch)

    return {"loss": loss}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"loss": None}, "needs `loss`"),
        ({"data": None}, "not given"),
        ({"data": "text.txt"}, "a sequence"),
        ({"data": iter([])}, "a sequence"),
        ({"lora_rank": 4}, "--lora-rank is for the built-in"),
        ({"seq_len": 4}, "--seq-len is for the built-in"),
        ({"micro_batch": 2}, "one micro-batch"),
        ({"fsdp": 2}, "mpirun -n 2"),
        ({"tp": 2}, "Use fsdp"),
        ({"model": Bare(), "precision": "int8"}, "would reach nothing"),
        ({"stages": ["side"]}, "no module inside"),
        ({"precision": "fp32,side:compute=bf16"}, "nearest path"),
        ({"eval_split": 0.99}, "all of them held out"),
        ({"model": Forgetful()}, "nn.ModuleList"),
        ({"model": Mlp().requires_grad_(False)}, "no trainable parameter"),
        ({"model": torch.nn.Linear(2, 2)}, "guardbit.nn.Module"),
        (inside(gb.autocast("fp32")), "a second recipe"),
        (inside(gb.observe(print)), "observe=N"),
        ({"loss": lambda net, batch: classify(net, batch).backward()}, "Return the loss"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(flags, words):
    with pytest.raises(gb.InputError, match=words):
        gb.train(**{"model": Mlp(), **JOB, **flags})


def test_a_run_goes_on_only_with_its_own_model_and_data(guardbit):
    gb.train(model=Mlp(), **JOB, steps=2, out="run")
    wider = Mlp()
    wider.down = nn.Linear(64, 5)
    for change, words in (({"model": wider}, "shapes"), ({"data": points(6, 1)}, "the examples")):
        with pytest.raises(gb.InputError, match=words):
            gb.train(**{"model": Mlp(), **JOB, **change}, steps=4, out="run", resume=True)
    assert "Mlp, a model of your own" in guardbit.run("train", "--resume", "--out", "run").stderr
    assert (
        gb.train(model=Mlp(), loss=classify, data=points(6, 1), from_="run", steps=3)["steps"] == 3
    )


def test_ctrl_c_saves_the_run_and_leaves_its_weights_in_the_module():
    calls = []

    def loss(net, batch):
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        calls.append(batch)
        return classify(net, batch)

    stopped, whole, short = seeded(Mlp), seeded(Mlp), seeded(Mlp)
    flags = {"data": JOB["data"], "schedule": "constant"}
    with pytest.raises(KeyboardInterrupt):
        gb.train(model=stopped, loss=loss, **flags, steps=9, out="run")
    gb.train(model=short, loss=classify, **flags, steps=3)
    assert are_same(weights(stopped), weights(short))
    gb.train(model=stopped, loss=classify, **flags, resume=True, out="run")
    gb.train(model=whole, loss=classify, **flags, steps=9)
    assert are_same(weights(stopped), weights(whole))


class Restless(Mlp):
    def __init__(self):
        super().__init__()
        self.calls, self.mean, self.dropout = 0, gb.tensor(0.0), nn.Dropout(0.3)

    def forward(self, x):
        self.calls += 1
        self.mean += x.mean() * random.random()
        noise = np.random.standard_normal(x.shape) if self.training else 0
        return super().forward(self.dropout((x + noise).to("fp64")))


def test_compare_and_diagnose_leave_everything_as_it_was():
    def state_after(command):
        random.seed(1), np.random.seed(1)
        net = seeded(Restless)
        classify(net, JOB["data"][0]).backward()
        result = command(net)
        drawn = (
            random.random(),
            np.random.random(),
            gb.round(np.full(64, 0.3), "e2m1/stochastic").tolist(),
        )
        gradients = [p.grad.tolist() for p in net.parameters()]
        return result, (
            drawn,
            gradients,
            net.calls,
            net.mean.item(),
            [p.tolist() for p in net.parameters()],
        )

    untouched = state_after(id)[1]
    found, state = state_after(lambda net: gb.diagnose(model=net, **JOB, precision="fp32"))
    assert state == untouched and found["healthy"]
    flags = {"precision": ["fp32", "fp32,scale=4"], "seeds": 2, "eval_data": points(2, 1)}
    compared, state = state_after(lambda net: gb.compare(model=net, **JOB, **flags))
    assert state == untouched and compared["held_out"]
    assert compared["recipes"][1]["verdict"] == "identical"


def test_held_out_items_are_measured_without_dropout():
    net, held_out = seeded(Restless), points(3, 1)
    run = gb.train(model=net, **JOB, eval_data=held_out, eval_every=2, observe=1, precision="fp64")
    assert net.training and (run.out / "telemetry.jsonl").stat().st_size > 0
    with gb.autocast("fp64"):
        expected = np.mean([classify(net.eval(), item).item() for item in held_out])
    assert run["eval_loss"] == pytest.approx(expected, rel=1e-12)


def with_outlier():
    net = seeded(Mlp)
    with gb.no_grad():
        net.up.weight *= 1e5
        net.down.weight /= 1e5
    return net


def test_one_item_gives_a_fix_that_is_said_to_be_unconfirmed():
    found = gb.diagnose(
        model=seeded(Mlp), loss=classify, data=points(1), precision="fp32,up:matmul=e2m1/tensor"
    )
    assert [site["name"] for site in found["sites"]] == ["up"]
    assert "unconfirmed" in found["finding"] and found["cure"]["confirmed_on"] == 0


def test_a_result_that_is_no_loss_is_judged_itself():
    net, recipe = seeded(Mlp).requires_grad_(False), "fp32,down:frozen=e4m3"
    job = {
        "model": net,
        "loss": lambda net, batch: net(batch[0]),
        "data": JOB["data"],
        "no_shuffle": True,
    }
    found = gb.diagnose(**job, precision=recipe)
    x, w = JOB["data"][0][0], {name: torch.tensor(x).double() for name, x in weights(net).items()}
    hidden = torch.nn.functional.gelu(
        torch.tensor(x).double() @ w["up.weight"].T + w["up.bias"], approximate="tanh"
    )
    exact = hidden @ w["down.weight"].T + w["down.bias"]
    weight, bias = (w[f"down.{n}"].to(torch.float8_e4m3fn).double() for n in ("weight", "bias"))
    error = ((hidden @ weight.T + bias - exact).norm() / exact.norm()).item()
    assert found["output_error"] == pytest.approx(error, rel=1e-3) and "gradient_error" not in found
    assert (
        found["sites"][0]["name"] == "down" and found["cure"]["output_error"] < found["tolerance"]
    )
    assert gb.diagnose(**job, precision=recipe, tolerance=3 * error, out=found.out, overwrite=True)[
        "healthy"
    ]
    overflowed = gb.diagnose(**job | {"model": with_outlier()}, precision="fp16-mixed")
    assert overflowed["first_nonfinite"]["module"] == "up" and overflowed["fix"]


@pytest.mark.parametrize("recipe", ["fp32", "fp16-mixed"])
def test_a_masks_infinities_an_empty_tensor_and_a_scalar_raise_no_alarm(recipe):
    def loss(net, batch):
        y = net(batch[0])
        scores = gb.where(np.tri(8, dtype=bool), y @ y.T, -np.inf) * 0.5
        return ((scores.softmax(-1) @ y - 1) ** 2).mean() + net(batch[0][:0]).sum()

    found = gb.diagnose(model=seeded(Mlp), loss=loss, data=JOB["data"], precision=recipe)
    assert found["healthy"], found["finding"]
    assert all(op["added"] < 0.01 for op in found["map"])


def test_a_run_that_diverged_is_diagnosed_from_its_folder():
    # The squares of such small gradients are zero in fp16, and the next gradient may be zero too.
    def loss(net, batch):
        return net(batch[0])[:, batch[1][0]].mean() * 1e-3

    job = JOB | {"model": seeded(Mlp), "loss": loss}
    with pytest.raises(gb.Diverged, match="same model and data"):
        gb.train(**job, steps=20, precision="fp16-mixed,moments=fp16", eps=1e-20, out="run")
    assert gb.diagnose(**job, from_="run")["sites"][0]["name"] == "moments"


def test_a_negative_loss_has_not_blown_up(capsys):
    job = JOB | {"model": Mlp(), "loss": lambda net, batch: classify(net, batch) - 50}
    assert gb.train(**job, out="run")["loss"] < -40 and "blown up" not in capsys.readouterr().err
    assert gb.diagnose(**job, from_="run")["retraining"] is None


def test_a_comparison_goes_on_from_the_same_weights():
    job = JOB | {"out": "runs", "eval_data": points(2, 1)}
    gb.compare(model=seeded(Mlp), **job, precision=["fp32", "bf16-mixed"], seeds=1)
    with pytest.raises(gb.InputError, match="starting weights"):
        gb.compare(model=Mlp(), **job, resume=True, seeds=2)
    assert len(gb.compare(model=seeded(Mlp), **job, resume=True, seeds=2)["runs"]) == 4


def test_a_loss_keeps_its_digits_and_can_take_any_scale():
    def loss(net, batch):
        return (classify(net, batch) + 1000) * 1e-9 + (net(batch[0]) * 0).mean()

    flags = {"data": points(1), "steps": 1, "precision": "fp16-mixed"}
    plain = gb.train(model=seeded(Mlp), loss=classify, **flags)["loss"]
    run = gb.train(model=seeded(Mlp), loss=loss, **flags)
    assert run["loss"] == pytest.approx((plain + 1000) * 1e-9, rel=4 * 2**-24, abs=0)
    assert run["skipped_steps"] == 0
    tiny = {"loss": lambda net, batch: classify(net, batch) * 1e-9, "data": points(4)}
    found = gb.diagnose(model=seeded(Mlp), **tiny, precision="fp16-mixed")
    assert [site["name"] for site in found["sites"]] == ["scale"]
