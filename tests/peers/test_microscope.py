"""Telemetry and the first bad value on a mesh, and a diagnosis against PyTorch's own gradients."""

import json
import random

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
TEXT = "".join(random.Random(0).choices("etaoin shr", k=400))
KEY = ["step", "module", "op", "kind", "format"]


def llama():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(LlamaConfig(**SIZES), attn_implementation="eager")


def flags_for(model, folder):
    """Three micro-batches a step, so that one of two ranks idles in the last round."""
    model.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(TEXT)
    flags = ["--model", folder / "model", "--data", folder / "text.txt", "--no-shuffle"]
    flags += ["--tokenizer", "bytes"]
    return [*flags, "--seq-len", 12, "--batch", 3, "--micro-batch", 1, "--threads", 1]


def test_a_mesh_records_what_one_rank_does(guardbit, tmp_path):
    flags = ["train", *flags_for(llama(), tmp_path), "--steps", 2]
    flags += ["--precision", "fp16-mixed,scale=0.001"]

    def run(fsdp, tp, observe=1):
        out = tmp_path / f"{fsdp}x{tp}-{observe}"
        summary = guardbit(*flags, "--fsdp", fsdp, "--tp", tp, "--observe", observe, "--out", out)
        if not observe:
            return summary["fingerprint"], None
        table = pd.read_json(out / "telemetry.jsonl", lines=True).set_index(KEY).sort_index()
        return summary["fingerprint"], table

    fingerprint, alone = run(1, 1)
    assert alone.flushed.max() > 0.1
    sharded_fingerprint, sharded = run(2, 1)
    assert sharded_fingerprint == fingerprint
    pd.testing.assert_frame_equal(sharded, alone)

    # Splitting the layers changes low bits, but each value is still counted once.
    split_fingerprint, split = run(2, 2)
    assert split_fingerprint == run(2, 2, observe=0)[0]
    pd.testing.assert_series_equal(split["count"], alone["count"])


def test_the_first_bad_value_is_found_on_the_rank_that_has_it(guardbit, tmp_path):
    model = llama()
    with torch.no_grad():
        # A feature in the second half of the layer, and so on the second rank of a split one.
        model.model.layers[1].mlp.up_proj.weight[90] *= 2e5
    flags = ["train", *flags_for(model, tmp_path), "--precision", "fp16-mixed,scale=none"]
    found = []
    for fsdp, tp in [(1, 1), (2, 2)]:
        out = tmp_path / f"{fsdp}x{tp}"
        done = guardbit.run(*flags, "--fsdp", fsdp, "--tp", tp, "--out", out)
        assert done.returncode == 3, done.stderr
        assert done.stderr.count("First bad value") == 1
        found.append(json.loads((out / "first_nonfinite.json").read_text()))
    assert [(f["module"], f["rank"]) for f in found] == [
        ("model.layers.1.mlp.up_proj", rank) for rank in (0, 1)
    ]
    site = guardbit("diagnose", "--from", out)["sites"][0]
    assert site["module"] == "model.layers.1.mlp"


def test_a_diagnosis_foresees_what_eager_pytorch_does(guardbit, tmp_path):
    model = llama()
    attention = model.model.layers[1].self_attn
    with torch.no_grad():
        attention.q_proj.weight *= 300
        attention.k_proj.weight *= 300
    found = guardbit("diagnose", *flags_for(model, tmp_path), "--precision", "fp16-mixed")
    scores, logits = found["pytorch"]
    assert (scores["verdict"], scores["module"]) == ("overflows", "model.layers.1.self_attn")

    rows = torch.tensor([list(TEXT[12 * i : 12 * i + 13].encode()) for i in range(3)])
    exact = model.double()(rows[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(exact.flatten(0, 1), rows[:, 1:].flatten())
    # transformers keeps RoPE, the norms and the softmax in fp32, even in a model of doubles.
    assert found["reference_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert logits["largest"] == pytest.approx(exact.abs().max().item(), rel=1e-5)
    assert not model.half()(rows[:, :-1]).logits.isfinite().all()
