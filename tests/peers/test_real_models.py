"""Published models on public data. A model that cannot be downloaded is skipped."""

import json
import math
from pathlib import Path

import pytest
import torch
from chats import read_rows, write_rows
from huggingface_hub import snapshot_download
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    folder = download(SMOL)
    rows = json.loads((shared_data / f"instructions-{language}.json").read_text(encoding="utf-8"))
    rows = [row for row in rows if not row["input"]][-4:]
    # As Windows saves it: tabs, CRLF and a BOM.
    data = tmp_path / "rows.json"
    text = json.dumps(rows, indent="\t", ensure_ascii=False)
    data.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--data", data, "--eval-data", data, "--precision", "fp32", "--lora-rank", 8]
    run = guardbit(
        "train", "--model", SMOL, *flags, "--steps", 2, "--batch", 4, "--out", tmp_path / "run"
    )
    assert run["eval_loss"] < run["first_eval_loss"]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, tmp_path / "run" / "adapter").eval()
    losses = []
    for row in rows:
        chat = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor(tokenizer(f"{prompt}{row['output']}<|im_end|>").input_ids)
        with torch.no_grad():
            logits = model(ids[None, :-1]).logits[0]
        each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses += each[len(tokenizer(prompt).input_ids) - 1 :].tolist()
    assert run["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_smollm2_has_transformers_loss_on_what_it_is_shown(guardbit, tmp_path):
    """The figures are from transformers, in fp32."""
    folder = Path(download(SMOL))

    def measure(row, *flags):
        data = write_rows(tmp_path / "row.jsonl", [row])
        found = guardbit("eval", *flags, "--data", data, "--precision", "fp32")
        return round(found["loss"], 4), found["tokens"]

    who = {"prompt": "Who are you?", "completion": "I am SmolLM, trained by Hugging Face."}
    assert measure(who, "--model", SMOL) == (1.4648, 13)
    assert measure(who, "--model", SMOL, "--template", "chatml") == (6.8077, 13)
    asked = "<|im_start|>user\nName a red fruit.<|im_end|>\n<|im_start|>assistant\n"
    assert measure({"prompt": asked, "completion": "A cherry."}, "--model", SMOL) == (3.0958, 4)

    for name in ["config.json", "model.safetensors"]:
        (tmp_path / name).symlink_to(folder / name)
    (tmp_path / "a.txt").write_text("The ferry leaves the harbour at nine and returns before dark.")
    flags = ["eval", "--model", tmp_path, "--data", tmp_path / "a.txt", "--precision", "fp32"]
    refusal = guardbit.run(*flags)
    assert refusal.returncode == 2 and "--tokenizer" in refusal.stderr
    found = guardbit(*flags, "--tokenizer", SMOL)
    assert (round(found["loss"], 4), found["tokens"]) == (5.4628, 11)


def test_a_tuned_smollm2_is_opened_as_it_was_trained_and_answers_as_peft(
    guardbit, shared_data, tmp_path
):
    folder, run = download(SMOL), tmp_path / "run"
    flags = ["--lora-rank", 8, "--steps", 2, "--precision", "fp16-mixed,frozen=int8,scale=1024"]
    flags += ["--data", shared_data / "instructions-zh.json", "--fsdp", 2, "--eval-split", 0.05]
    summary = guardbit("train", "--model", SMOL, *flags, "--out", run)
    opened = ["--adapter", run, "--data", run / summary["held_out"]]
    assert guardbit("eval", *opened)["loss"] == summary["eval_loss"]

    answers = guardbit("generate", *opened, "--precision", "fp32", "--max-tokens", 12)["answers"]
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, run / "adapter").eval()
    for row, answer in zip(read_rows(run / summary["held_out"]), answers, strict=True):
        chat = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0].tolist()
        assert answer["prompt_ids"] + answer["ids"] == ids


def test_a_base_model_learns_to_stop_or_is_refused(guardbit, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    download(name)
    rows = [{"prompt": f"What is {i} + {i}?", "completion": str(2 * i)} for i in range(40)]
    flags = ["train", "--model", name, "--data", write_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--template", "chatml", "--lora-rank", 8, "--steps", 25, "--batch", 4, "--lr", 1e-3]
    flags += ["--out", tmp_path / "run"]
    refusal = guardbit.run(*flags)
    assert refusal.returncode == 2 and "--modules-to-save lm_head" in refusal.stderr

    guardbit(*flags, "--modules-to-save", "lm_head")
    guardbit("merge", "--adapter", tmp_path / "run", "--out", tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert tokenizer.eos_token == "<|im_end|>" and 2 in model.config.eos_token_id
    prompt = tokenizer(
        "<|im_start|>user\nWhat is 45 + 45?<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=20, do_sample=False)[
        0, prompt.input_ids.numel() :
    ]
    assert len(ids) < 6 and ids[-1] == 2
