"""Published models on public data. A model that cannot be downloaded is skipped."""

import json
import math

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

FILES = ["config.json", "tokenizer*.json", "generation_config.json", "model.safetensors"]


def download(name):
    try:
        return snapshot_download(name, allow_patterns=FILES)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


def test_gpt2_has_pytorchs_perplexity_on_wikitext(guardbit, shared_data, tmp_path):
    folder, length = download("openai-community/gpt2"), 1024
    text = (shared_data / "wikitext2-test.txt").read_text(encoding="utf-8")[:5500]
    (tmp_path / "part.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text).input_ids)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    total = 0.0
    with torch.no_grad():
        for start in range(0, len(ids) - 1, length):
            window = ids[start : start + length + 1]
            logits = model(window[None, :-1]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()

    flags = ["--data", tmp_path / "part.txt", "--seq-len", length, "--precision", "fp32"]
    result = guardbit("eval", "--model", "openai-community/gpt2", *flags)
    assert result["tokens"] == len(ids) - 1 > length
    assert result["perplexity"] == pytest.approx(math.exp(total / result["tokens"]), rel=1e-4)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_peft_has_the_loss_of_a_tuned_smollm2(guardbit, shared_data, tmp_path, language):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = download(name)
    rows = json.loads((shared_data / f"instructions-{language}.json").read_text(encoding="utf-8"))
    rows = [row for row in rows if not row["input"]][-4:]
    # As Windows saves it: tabs, CRLF and a BOM.
    data = tmp_path / "rows.json"
    text = json.dumps(rows, indent="\t", ensure_ascii=False)
    data.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--data", data, "--eval-data", data, "--precision", "fp32", "--lora-rank", 8]
    run = guardbit(
        "train", "--model", name, *flags, "--steps", 2, "--batch", 4, "--out", tmp_path / "run"
    )
    assert run["eval_loss"] < run["first_eval_loss"]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, tmp_path / "run" / "adapter").eval()
    losses = []
    for row in rows:
        prompt = f"<|im_start|>user\n{row['instruction']}<|im_end|>\n<|im_start|>assistant\n"
        ids = torch.tensor(tokenizer(f"{prompt}{row['output']}<|im_end|>").input_ids)
        with torch.no_grad():
            logits = model(ids[None, :-1]).logits[0]
        each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses += each[len(tokenizer(prompt).input_ids) - 1 :].tolist()
    assert run["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)
