"""diagnose on PyTorch's models: planted faults, real ones, and the cure as plain PyTorch."""

import ast
import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch_nets import FAULTS, NETS, Apply, gradient, loss, make, plant, state_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diagnose(net, data, precision, loss=loss, **flags):
    return gb.diagnose(model=net, loss=loss, data=data, precision=precision, **flags)


def cured(net, code):
    imports = [n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [ast.unparse(node) for node in imports] == ["import torch"]
    exec(code, names := {})
    names["cure"](net := copy.deepcopy(net))
    return net


def line_at(source):
    file, line = source.rsplit(":", 1)
    return Path(file).read_text().splitlines()[int(line) - 1]


def squares(net, x):
    return net(x).float().square().mean()


@pytest.mark.parametrize("kind", NETS)
def test_a_healthy_model_raises_no_alarm_and_is_left_as_it_was(kind):
    net, data = make(kind)
    loss(net, data[0]).backward()
    before = state_of(net)
    for recipe in ("fp32", "fp16-mixed", "bf16-mixed", "bf16-true", "fp8"):
        found = diagnose(net, data, recipe, batches=2)
        assert found["healthy"] and found["sites"] == [] and found["fix"] == recipe, found[
            "finding"
        ]
        assert (found["code"] is None) == (recipe == "fp8")
        assert state_of(net) == before


def test_planted_faults_are_named_and_cured():
    def error_under(recipe, net, batch):
        gradients = []
        for precision in ("fp32", recipe):
            net.zero_grad()
            torch.manual_seed(0)
            with gb.autocast(precision, net):
                loss(net, batch).backward()
            gradients.append(gradient(net))
        return (gradients[1] - gradients[0]).norm() / gradients[0].norm()

    misses, cases = [], list(itertools.product(range(2), NETS, FAULTS))
    for number, (seed, kind, fault) in enumerate(cases):
        net, data = make(kind, seed, batches=3)
        path = plant(net, data[0], fault, number)
        found = diagnose(
            net, data[:2], FAULTS[fault], tolerance=0.1 if fault == "outlier" else None
        )
        is_named = [site["name"] for site in found["sites"]] == [path]
        # On a batch that it has not seen, and with the flips of ReLUs and routers left in.
        if not is_named or not error_under(found["fix"], net, data[2]) < (
            0.3 if fault == "outlier" else 0.1
        ):
            misses.append((seed, kind, fault, path, found["finding"]))
        elif fault in ("forward", "norm", "backward"):
            bad = found["first_nonfinite"]
            assert (bad["module"], bad["pass"] == "backward") == (path, fault == "backward")
    assert len(misses) <= len(cases) // 20, misses


def test_its_error_is_the_one_that_pytorch_measures():
    net, data = make("mlp")
    found = diagnose(net, data, "bf16-mixed")
    loss(exact := copy.deepcopy(net).double(), (data[0][0].double(), data[0][1])).backward()
    with gb.autocast("bf16-mixed", net):
        loss(net, data[0]).backward()
    expected = (gradient(net) - gradient(exact)).norm() / gradient(exact).norm()
    # A sketch of 1021 numbers keeps a norm to 1 / sqrt(2 * 1021), and this is three times that.
    assert found["gradient_error"] == pytest.approx(expected.item(), rel=0.07)
    linear = [op for op in found["map"] if (op["op"], op["pass"]) == ("linear", "forward")]
    assert all(2**-8 / 10 < op["added"] < 2**-8 for op in linear) and len(linear) == 5
    assert linear[-1]["inherited"] > linear[0]["inherited"]


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(8, 8)
        nn.init.constant_(self.branch.bias, 3e4)

    def forward(self, x):
        return x + self.branch(x.tanh())


def test_a_residual_sum_is_named_with_its_line_and_a_true_cure_casts_the_model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), Sum(), Sum(), Sum(), nn.RMSNorm(8), nn.Linear(8, 8))
    data = list(torch.randn(4, 16, 8))
    found = diagnose(net, data, "fp16-true", loss=lambda net, x: net(x))
    bad = found["first_nonfinite"]
    assert (bad["module"], bad["op"]) == ("3", "add") and "x + self.branch" in line_at(
        bad["source"]
    )
    assert bad["magnitude"] == pytest.approx(9e4, rel=0.01) and "output_error" in found
    assert "x + self.branch" in line_at(found["sites"][0]["source"])
    fixed = cured(net, found["code"])
    assert fixed[0].weight.dtype == fixed[5].weight.dtype == torch.float16
    assert torch.allclose(fixed(data[0]).float(), net(data[0]), atol=0.01)


def test_two_causes_get_two_sites_and_a_report():
    net, data = make("vit")
    paths = {plant(net, data[0], "forward", 1), plant(net, data[0], "norm", 5)}
    found = diagnose(net, data, "fp16-mixed", out="found")
    assert {site["name"] for site in found["sites"]} == paths and found["cure"]["confirmed_on"] == 2
    assert json.loads(Path("found/diagnosis.json").read_text())["code"] == found["code"]
    # A deep copy of a cured model runs its own weights.
    fixed = copy.deepcopy(cured(net, found["code"]))
    with torch.autocast("cpu", torch.float16):
        value = loss(fixed, data[0])
    value.backward()
    assert value.item() == pytest.approx(loss(net, data[0]).item(), rel=0.01)
    assert all(p.grad is not None for p in fixed.parameters())


def test_a_gradient_too_large_for_the_layer_before_widens_that_layer():
    torch.manual_seed(0)
    steep = Apply(lambda x: x.detach() + (x - x.detach()) / 2**24 * 2**48 / 2**24 * 2**24)
    net = nn.Sequential(nn.Linear(8, 8), steep, nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    found = diagnose(net, list(torch.randn(4, 16, 8)), "fp16-mixed", loss=squares)
    assert [site["name"] for site in found["sites"]] == ["1", "0"]


def test_a_missing_loss_scale_is_the_cure_for_underflow():
    net, data = make("mlp")
    found = diagnose(net, data, "fp16-mixed,scale=none", loss=lambda *given: 1e-6 * loss(*given))
    assert found["sites"][0]["name"] == "scale" and "GradScaler" in found["code"]


def test_updates_are_tested_at_a_given_rate():
    net, data = make("mlp")
    assert "Give `lr`" in diagnose(net, data, "bf16-true")["notes"][-1]
    found = diagnose(net, data, "bf16-true", lr=1e-5)
    assert found["sites"][0]["name"] == "weights" and found["cure"]["update_error"] < 0.1


def test_random_numbers_and_data_are_the_same_in_every_pass():
    torch.manual_seed(0)
    noise = Apply(lambda x: x + torch.randn_like(x) + torch.rand(x.shape))
    net = nn.Sequential(
        Apply(lambda x: x.mul_(2)), nn.Linear(8, 8), noise, nn.Dropout(), nn.Linear(8, 8)
    )
    data = list(torch.randn(4, 16, 8))
    before = copy.deepcopy(data)
    assert diagnose(net, data, "fp16-mixed", loss=squares)["gradient_error"] < 0.005
    assert all(map(torch.equal, data, before))


def test_the_data_and_another_model_in_the_loss_get_no_gradient():
    torch.manual_seed(0)
    net, critic, x = nn.Linear(8, 8), nn.Linear(8, 1), torch.randn(16, 8, requires_grad=True)
    found = diagnose(net, [x], "fp16-mixed", loss=lambda net, x: squares(critic, net(x)))
    assert found["healthy"] and found["reference"] == "fp64"
    assert x.grad is critic.weight.grad is None


def test_a_stochastic_recipe_has_noise_and_little_bias():
    net, data = make("mlp")
    found = diagnose(net, data, "fp32,matmul=e5m3/stochastic", tolerance=1)
    assert found["bias"] < found["noise"] / 2


def test_a_reference_that_is_not_all_fp64_says_so():
    def only_fp32(x):
        assert x.dtype != torch.float64, "no doubles here"
        return x

    def notes_for(function):
        net = nn.Sequential(nn.Linear(32, 32), Apply(function), nn.Linear(32, 8))
        net.requires_grad_(False)
        found = diagnose(net, make("mlp")[1], "fp16-mixed", loss=lambda net, x: net(x[0]))
        assert found["healthy"]
        return found["reference"], " ".join(found["notes"])

    reference, notes = notes_for(lambda x: x.float())
    assert reference == "fp64" and "casts to fp32" in notes and Path(__file__).name in notes
    reference, notes = notes_for(
        lambda x: torch._weight_int8pack_mm(x, torch.eye(32, dtype=torch.int8), x.new_ones(32))
    )
    assert reference == "fp64" and "no fp64 form" in notes and "weight_int8pack_mm" in notes
    reference, notes = notes_for(only_fp32)
    assert reference == "fp32" and "no doubles here" in notes


def test_a_nan_that_no_format_causes_is_said_to_be_so():
    net, data = make("mlp")
    net.insert(1, Apply(torch.sqrt))
    found = diagnose(net, data, "fp16-mixed")
    assert "not finite either" in found["finding"] and found["fix"] is found["code"] is None
    assert (found["first_nonfinite"]["module"], found["first_nonfinite"]["op"]) == ("1", "sqrt")


@pytest.mark.parametrize("problem", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_model_comes_through_and_changes_nothing(problem):
    def fail(x):
        raise problem

    net, data = make("cnn")
    net.append(Apply(fail))
    before = state_of(net)
    with pytest.raises(problem):
        diagnose(net, data, "fp16-true")
    assert state_of(net) == before


def test_mistakes_are_named():
    net, data = make("mlp")
    for flags, words in [
        ({"fsdp": 2}, "fsdp cannot be obeyed"),
        ({"loss": None}, "needs `loss`"),
        ({"loss": lambda *given: loss(*given).item()}, "a float"),
        ({"loss": lambda *given: loss(*given).detach()}, "no gradient"),
        ({"data": iter(data)}, "sequence"),
        ({"precision": "fp16-mixed,residual=fp16"}, "`residual`"),
        ({"model": torch.compile(net)}, "torch.compile"),
    ]:
        with pytest.raises(gb.InputError, match=words):
            gb.diagnose(**{"model": net, "loss": loss, "data": data, **flags})


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_peft_model_with_checkpoints(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(
        **sizes, intermediate_size=64, use_cache=False
    )
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.gradient_checkpointing_enable()
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
    net, data = get_peft_model(base, lora).train(), list(torch.randint(64, (4, 2, 16)))
    flags = {"loss": lambda net, ids: net(input_ids=ids, labels=ids).loss}
    for recipe in ("fp16-mixed", "bf16-true", "int8"):
        assert diagnose(net, data, recipe, batches=1, **flags)["healthy"]
    path = [name for name, _ in net.named_modules() if name.endswith("base_layer")][-1]
    net.get_submodule(path).weight.data *= 1e8
    found = diagnose(net, data, "fp16-mixed", **flags)
    assert found["first_nonfinite"]["module"] == found["sites"][0]["name"] == path


# Each cure is run by a process that has no Guardbit, on other text.
KL_SCRIPT = """
import json, sys, torch
sys.modules.update(guardbit=None, torchao=None, bitsandbytes=None)
import transformers
kind, name, rows, cures = json.load(sys.stdin)
rows, found = {key: torch.tensor(ids) for key, ids in rows.items()}, []
torch.set_grad_enabled(False)
for recipe, code in cures.items():
    load = getattr(transformers, kind).from_pretrained
    model = load(name, dtype=torch.float32, attn_implementation="eager")
    truth = model(**rows).logits.log_softmax(-1)
    exec(code)
    cure(model)
    dtype = torch.float16 if "fp16" in recipe else torch.bfloat16
    with torch.autocast("cpu", dtype, enabled="mixed" in recipe):
        logits = model(**rows).logits
    kl = (truth.exp() * (truth - logits.float().log_softmax(-1))).sum(-1).mean(-1).max()
    wide = sum(p.numel() for p in model.parameters() if p.dtype == torch.float32)
    found.append((kl.item(), wide / model.num_parameters()))
print(json.dumps(found))
"""


def real_diagnoses(name, recipes, shared_data, batches):
    """Each with the KL divergence from fp32 under its cure, and its share of fp32 parameters."""
    kind = "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM"
    try:
        model = getattr(transformers, kind).from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    text = (shared_data / "wikitext2-test.txt").read_text(encoding="utf-8")[:20000]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False).input_ids

    def rows(*numbers):
        stretches = [ids[64 * number : 64 * (number + 1)] for number in numbers]
        if "t5" not in name:
            return {"input_ids": stretches, "labels": stretches}
        return {
            "input_ids": [s[:47] + [1] for s in stretches],
            "labels": [s[47:62] + [1] for s in stretches],
        }

    data = [{key: torch.tensor(value) for key, value in rows(i).items()} for i in range(batches)]
    found = [
        diagnose(model, data, recipe, loss=lambda m, item: m(**item).loss) for recipe in recipes
    ]
    del model
    job = json.dumps([kind, name, rows(30, 40), {d["recipe"]: d["code"] for d in found}])
    run = subprocess.run(
        [sys.executable, "-c", KL_SCRIPT], input=job, text=True, capture_output=True
    )
    assert run.returncode == 0, run.stderr
    return [(d, *measures) for d, measures in zip(found, json.loads(run.stdout), strict=True)]


def test_flan_t5_overflows_in_four_layers(shared_data):
    mixed, true = real_diagnoses("google/flan-t5-base", ["fp16-mixed", "fp16-true"], shared_data, 2)
    layers = {f"encoder.block.{n}.layer.1.DenseReluDense.wo" for n in (1, 2, 8, 11)}
    for found, kl, _ in (mixed, true):
        assert {site["name"] for site in found["sites"] if site["name"].endswith("wo")} == layers
        assert kl < 1e-3 and found["cure"]["parameter_share"] < 0.03
    assert true[2] < 0.03


def test_t5_small_raises_no_alarm(shared_data):
    ((found, kl, _),) = real_diagnoses("google-t5/t5-small", ["fp16-mixed"], shared_data, 2)
    assert found["healthy"] and kl < 1e-3


def test_pythia_has_two_causes(shared_data):
    half, brain = real_diagnoses(
        "EleutherAI/pythia-70m", ["fp16-mixed", "bf16-mixed"], shared_data, 2
    )
    causes = {f"gpt_neox.layers.{n}.attention" for n in (3, 4, 5)}
    for (found, kl, _), most in ((half, 1e-3), (brain, 5e-3)):
        names = {site["name"] for site in found["sites"]}
        assert names >= causes and names & {"embed_out", "lm_head"} and kl < most
        assert found["cure"]["parameter_share"] < 0.5
    assert "matmul(query, key" in line_at(half[0]["first_nonfinite"]["source"])
