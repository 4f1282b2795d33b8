"""Pythia-70m, whose scores and logits are too large for 16 bits."""

import json

import pytest
import torch
from test_real_models import download
from transformers import AutoModelForCausalLM, AutoTokenizer

PYTHIA = "EleutherAI/pythia-70m"
LENGTH = 64


@pytest.fixture(scope="module")
def text(shared_data):
    return (shared_data / "wikitext2-test.txt").read_text(encoding="utf-8")[:3000]


@pytest.fixture(scope="module")
def rows(text):
    ids = AutoTokenizer.from_pretrained(download(PYTHIA))(text).input_ids
    return torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)[:4]


@pytest.fixture
def flags(rows, tmp_path):
    lines = [json.dumps({"input_ids": row}) for row in rows.tolist()]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    return ["--model", PYTHIA, "--data", tmp_path / "rows.jsonl"]


def loss_of(rows, dtype):
    model = AutoModelForCausalLM.from_pretrained(
        download(PYTHIA), dtype=dtype, attn_implementation="eager"
    )
    logits = model.eval()(rows[:, :-1]).logits.flatten(0, 1).double()
    return torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten()).item()


def test_its_ids_and_its_loss_are_those_of_transformers(guardbit, text, rows, flags, tmp_path):
    spaced = f"{text}   three spaces,{' ' * 30}thirty, and e\u0301"
    (tmp_path / "a.txt").write_text(spaced, encoding="utf-8")
    ids = guardbit("tokenize", "--model", PYTHIA, "--data", tmp_path / "a.txt")["ids"]
    assert ids == AutoTokenizer.from_pretrained(download(PYTHIA))(spaced).input_ids
    ours = guardbit("eval", *flags, "--precision", "fp32")["loss"]
    assert ours == pytest.approx(loss_of(rows, torch.float32), rel=1e-4)


def test_it_shards_both_ways(guardbit, flags, tmp_path):
    def train(name, *mesh):
        steps = ["--steps", 1, "--batch", 2, "--micro-batch", 1, "--lora-rank", 4]
        return guardbit(
            "train", *flags, *steps, "--precision", "fp32", *mesh, "--out", tmp_path / name
        )

    alone = train("alone")
    assert train("fsdp", "--fsdp", 2)["fingerprint"] == alone["fingerprint"]
    assert train("tp", "--tp", 2)["loss"] == pytest.approx(alone["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "in_pytorch"),
    [
        ("bf16-mixed", {"scores": "inaccurate", "logits": "inaccurate"}),
        ("fp16-mixed", {"scores": "overflows"}),
    ],
)
def test_diagnose_blames_the_last_three_attentions(guardbit, flags, precision, in_pytorch):
    found = guardbit("diagnose", *flags, "--batch", 1, "--no-shuffle", "--precision", precision)
    blamed = {site["module"]: site["finding"] for site in found["sites"][:3]}
    assert set(blamed) == {f"gpt_neox.layers.{layer}.attention" for layer in (3, 4, 5)}
    assert all("magnifies" in finding for finding in blamed.values())
    assert max(found["cure"]["batch_errors"]) <= found["tolerance"] < found["gradient_error"]
    assert in_pytorch.items() <= {(check["role"], check["verdict"]) for check in found["pytorch"]}
