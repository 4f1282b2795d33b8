"""In a user's own PyTorch loop: watch, check, the optimizer, and a script that is run unchanged."""

import contextlib
import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import pytest
import torch
import transformers
from guardbit.torch import AdamW, check, watch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_nets import NETS, Apply, loss, make, plant, state_of

ROOT = Path(__file__).resolve().parents[2]


def train(net, data, optimizer=None, scaler=None, dtype=None):
    optimizer = optimizer or torch.optim.AdamW(net.parameters())
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            value = loss(net, batch)
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return nn.utils.parameters_to_vector(net.parameters())


def first_bad(net, work):
    with pytest.raises(gb.Diverged) as raised, watch(net):
        work()
    return raised.value.first_nonfinite


def llama(**more):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, intermediate_size=64, **more)
    )


@pytest.mark.parametrize("kind", NETS)
def test_watch_changes_no_bit(kind):
    plain = train(*make(kind))
    net, data = make(kind)
    with watch(net):
        assert torch.equal(train(net, data), plain)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_watch_leaves_pytorchs_fused_inference_alone():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False] * 3 + [True]])
    with torch.no_grad():
        plain = net(x, src_key_padding_mask=padding)
        with watch(net):
            assert torch.equal(net(x, src_key_padding_mask=padding), plain)


@pytest.mark.parametrize("fault", ["forward", "norm", "backward"])
@pytest.mark.parametrize("kind", ["mlp", "vit", "experts"])
def test_watch_names_the_op_before_a_weight_is_harmed(kind, fault):
    net, data = make(kind)
    path = plant(net, data[0], fault, 3)
    optimizer = torch.optim.AdamW(net.parameters())
    _, *before = state_of(net)
    bad = first_bad(net, lambda: train(net, data, optimizer, dtype=torch.float16))
    assert (bad["module"], bad["pass"] == "backward", bad["step"]) == (path, fault == "backward", 1)
    assert (
        bad["source"].startswith(str(ROOT / "tests/peers/torch_nets.py"))
        and bad["format"] == "fp16"
    )
    assert not optimizer.state and list(state_of(net)[1:]) == before


def test_watch_sees_through_a_recipe_and_a_checkpoint_in_either_order():
    net, data = make("mlp")
    path = plant(net, data[0], "backward", 0)
    net.forward = lambda x: checkpoint(net[1:], net[0](x), use_reentrant=True)
    for order in (1, -1):
        with pytest.raises(gb.Diverged) as raised, contextlib.ExitStack() as stack:
            for block in [watch(net), gb.autocast("fp16-mixed", net)][::order]:
                stack.enter_context(block)
            loss(net, data[0]).backward()
        assert raised.value.first_nonfinite["module"] == path


def test_watch_waits_for_the_device_once_in_a_step(monkeypatch):
    net, data = make("vit")
    reads = []
    for name in ("tolist", "item", "__bool__", "__float__", "cpu", "numpy"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: reads.append(1) or read(x))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with watch(net):
        for batch in data:
            loss(net, batch).backward()
            optimizer.step()
        assert len(reads) == len(data)


@pytest.mark.parametrize("is_fused", [False, True])
def test_overflows_that_a_scaler_cures_are_no_faults(is_fused):
    net, data = make("mlp")
    optimizer = torch.optim.AdamW(net.parameters(), fused=is_fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with watch(net):
        weights = train(net, 4 * data, optimizer, scaler, dtype=torch.float16)
    assert scaler.get_scale() < 2.0**22 and weights.isfinite().all()
    plant(net, data[0], "backward", 0)
    bad = first_bad(net, lambda: train(net, 8 * data, scaler=scaler, dtype=torch.float16))
    assert (bad["pass"], bad["loss_scale"]) == ("backward", 1)


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x: x.masked_fill(torch.eye(8, dtype=torch.bool), -torch.inf).softmax(-1),
        lambda x: (100 * x + torch.finfo(x.dtype).min * torch.eye(8, dtype=x.dtype)).softmax(-1),
        lambda x: (x + (torch.finfo(torch.float32).min * torch.eye(8)).half()).softmax(-1),
        lambda x: (x + torch.ones(8, 8).tril().log()).softmax(-1),
        lambda x: (x + nn.Transformer.generate_square_subsequent_mask(8)).softmax(-1),
        lambda x: x.masked_fill(torch.eye(8, dtype=torch.bool), torch.inf).amin(-1),
        lambda x: (0 * x).norm(dim=-1) + (0 * x).std(-1),
    ],
)
def test_masks_and_what_a_gradient_formula_masks_are_no_faults(harmless):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), Apply(harmless)).half()
    with watch(net):
        net(torch.randn(8, 8).half()).float().square().sum().backward()
    assert net[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_padding_in_a_half_transformer_is_no_fault(attention):
    torch.manual_seed(0)
    net, ids = llama(attn_implementation=attention).half(), torch.randint(64, (2, 8))
    mask = torch.tensor([[0] * 3 + [1] * 5, [1] * 8])
    with watch(net):
        net(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        assert net.generate(
            ids, attention_mask=mask, max_new_tokens=2, top_k=4, do_sample=True
        ).shape == (2, 10)


@pytest.mark.parametrize(
    "harmful, op, phase",
    [
        (lambda x: x.masked_fill(x == x, -torch.inf).softmax(-1), "softmax", "forward"),
        (lambda x: (-3e4 - x.abs()).half() * 4, "mul", "forward"),
        (lambda x: -(0 * x).log(), "log", "forward"),
        (lambda x: x.add_(1).mul_(1e38).mul_(1e3), "mul", "forward"),
        (lambda x: (0 * x).sqrt(), "sqrt", "backward"),
    ],
)
def test_what_looks_like_a_mask_can_be_a_fault(harmful, op, phase):
    net = nn.Sequential(nn.Linear(8, 8), Apply(harmful))
    bad = first_bad(net, lambda: net(torch.ones(8, 8)).sum().backward())
    assert (bad["module"], bad["op"], bad["pass"]) == ("1", op, phase)


def test_bad_data_a_bad_weight_and_a_bad_update_are_told_apart():
    net, data = make("mlp")
    with torch.no_grad():
        assert "Its input held" in first_bad(net, lambda: net(data[0][0] / 0))["finding"]
        rows = torch.stack([data[0][0], data[1][0] / 0])
        assert "Its input held" in first_bad(net, lambda: [net(x) for x in rows])["finding"]
    half = copy.deepcopy(net).half()
    bad = first_bad(half, lambda: train(half, [(x.half(), y) for x, y in data]))
    assert (bad["op"], bad["pass"], bad["role"], bad["step"]) == ("adamw", "update", "weights", 1)
    net[3].weight.data[0, 0] = -torch.inf
    assert "The tensor 3.weight" in first_bad(net, lambda: net(data[0][0]))["finding"]


def kinds(*given):
    found = check(*given)
    assert all(set(finding) == {"kind", "parameters", "finding", "fix"} for finding in found)
    return {finding["kind"]: finding["parameters"] for finding in found}


def test_a_sound_set_up_gives_no_finding():
    torch.manual_seed(0)
    scaler, off = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)
    net = llama()
    assert check(net, torch.optim.AdamW(net.parameters(), lr=1e-5), scaler) == []
    net, _ = make("mlp")
    net.bfloat16()
    assert check(net, torch.optim.AdamW(net.parameters(), lr=1e-2), off) == []
    assert check(net, AdamW(net, lr=1e-6, precision="bf16-true,update=kahan")) == []
    for dtype, own in ((torch.float16, scaler), (torch.bfloat16, None)):
        base = llama()
        for p in base.parameters():
            p.data = p.data.to(dtype)
        net = get_peft_model(base, LoraConfig(r=4))
        assert check(net, torch.optim.AdamW(net.parameters(), lr=1e-5), own) == []


def test_each_finding_names_its_parameters():
    torch.manual_seed(0)
    scaler = torch.amp.GradScaler("cpu")
    net = get_peft_model(llama().half(), LoraConfig(r=4, modules_to_save=["lm_head"]))
    found = kinds(net, None, scaler)
    assert found["fp16-under-scaler"] == ["base_model.model.lm_head.modules_to_save.default.weight"]
    assert found["narrowed-positions"][0].endswith("inv_freq")

    net, names = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4)), ["1.weight", "1.bias"]
    net[0].requires_grad_(False)
    assert kinds(net) == {} and kinds(net, None, scaler) == {"fp32-frozen-base": ["0.weight"]}
    with torch.autocast("cpu", torch.bfloat16):
        assert set(kinds(net, None, scaler)) == {"fp32-frozen-base", "scaler-on-bf16"}
    net[0].half()
    assert kinds(net) == {"half-inputs-to-fp32": names}
    with torch.autocast("cpu", torch.float16):
        assert kinds(net) == {}
    assert kinds(net.half(), torch.optim.Adam(net.parameters())) == {"fp16-adam-eps": names}
    assert kinds(net, torch.optim.Adam(net.parameters(), eps=1e-4)) == {}
    assert kinds(net.bfloat16(), None, scaler) == {"scaler-on-bf16": names}
    assert kinds(net, torch.optim.AdamW(net.parameters(), lr=1e-5)) == {"erased-updates": names}
    with pytest.raises(gb.InputError, match="in place of a"):
        check(net, scaler)


def run_script(*words, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(Path(gb.__file__).parents[1])}
    command = [sys.executable, "-m", "guardbit.torch", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


@pytest.mark.parametrize(
    "name, kind, status",
    [
        ("fp16_under_scaler", "fp16-under-scaler", 1),
        ("fp16_adam", "fp16-adam-eps", 3),
        ("bf16_erased_updates", "erased-updates", 0),
        ("scaler_on_bf16", "scaler-on-bf16", 0),
    ],
)
def test_each_example_gets_its_cause_and_its_fix(name, kind, status):
    run = run_script(ROOT / "examples" / "pytorch" / f"{name}.py")
    assert run.returncode == status, run.stderr
    assert run.stderr.startswith(f"guardbit: {kind}\n  cause") and "\n  fix " in run.stderr
    assert "nothing was checked" not in run.stderr


def test_a_script_runs_under_a_recipe_with_its_own_arguments(tmp_path):
    (tmp_path / "size.py").write_text("import sys\nSIZE = float(sys.argv[2])\n")
    (script := tmp_path / "train.py").write_text("""import sys, torch
from size import SIZE
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
torch.nn.init.constant_(net[0].weight, SIZE)
try:
    torch.nn.MSELoss()(net(torch.ones(2, 4)), torch.ones(2, 1)).backward()
except Exception:
    pass
sys.exit(7 if net[1](torch.ones(4)).dtype == torch.float16 else 8)
""")
    assert run_script("--precision", "fp16-mixed", script, "--precision", 1).returncode == 7
    run = run_script("--precision", "fp16-mixed", script, "--size", 3e4)
    assert run.returncode == 3 and f"source  {script}:6" in run.stderr and "module  0" in run.stderr
    run = run_script("--precision", "bf16-true,update=kahan", script)
    assert run.returncode == 2 and "`update` is the optimizer's" in run.stderr


def test_adamw_in_fp32_is_pytorchs():
    def trained(kind):
        net, data = make("cnn")
        net.to(memory_format=torch.channels_last)
        groups = [
            {"params": net[0].parameters(), "lr": 3e-3, "betas": (0.8, 0.9)},
            {"params": net[1:].parameters()},
        ]
        optimizer = kind(groups, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(4):
            for p in net.parameters():
                p.grad = torch.randn_like(p) if torch.rand(()) < 0.8 else None
            optimizer.step()
            schedule.step()
        return torch.cat([p.flatten() for p in net.parameters()])

    # Each of four steps rounds a weight of at most 1 a few times.
    assert torch.allclose(trained(AdamW), trained(torch.optim.AdamW), rtol=0, atol=4 * 4 * 2**-24)


@pytest.mark.parametrize(
    "recipe, dtype, moves",
    [
        (None, torch.bfloat16, False),
        ("bf16-true", torch.float32, False),
        ("bf16-true,update=stochastic", torch.bfloat16, True),
        ("bf16-true,update=kahan", torch.bfloat16, True),
        ("bf16-mixed", torch.bfloat16, True),
        ("fp32,moments=e4m3/block32", torch.float32, True),
    ],
)
def test_small_updates_arrive_as_the_recipe_says_and_resume(recipe, dtype, moves):
    def steps(p, optimizer):
        for _ in range(50):
            p.grad = torch.ones_like(p)
            optimizer.step()

    def start():
        p = nn.Parameter(torch.ones(64, 64, dtype=dtype))
        return p, AdamW([p], lr=2**-12, betas=(0.5, 0.5), weight_decay=0, precision=recipe)

    p, optimizer = start()
    steps(p, optimizer)
    torch.save([p.data, optimizer.state_dict()], saved := io.BytesIO())
    steps(p, optimizer)
    # Under a steady gradient, each step is the rate. A bf16 weight shows that to half a gap.
    assert 1 - p.double().mean().item() == pytest.approx(100 * 2**-12 * moves, abs=2**-9)
    again, resumed = start()
    again.data, state = torch.load(io.BytesIO(saved.getvalue()))
    resumed.load_state_dict(state)
    steps(again, resumed)
    assert torch.equal(again, p)


def test_adamw_takes_globs_and_keeps_narrow_moments():
    net, data = make("mlp")
    optimizer = AdamW(net, precision="fp32,moments=bf16,12:moments.second=fp32")
    train(net, data, optimizer)
    states = [optimizer.state[layer.weight] for layer in (net[0], net[12])]
    assert [state["exp_avg_sq"].dtype for state in states] == [torch.bfloat16, torch.float32]
    for params, recipe, words in [
        (net.parameters(), "fp32,0:weights=bf16", "names"),
        (net, "fp32,head:weights=bf16", "matches no module"),
        (net, "fp32,grads=bf16", "`grads`"),
    ]:
        with pytest.raises(gb.InputError, match=words):
            AdamW(params, precision=recipe)
