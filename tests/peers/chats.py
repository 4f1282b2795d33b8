"""Small models with published chat templates, and seeded conversations to lay out in them."""

import importlib.util
import json
import random
from functools import cache
from pathlib import Path

import torch
from test_tokenizers import build
from tokenizers import AddedToken, Tokenizer, decoders, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PIECES = [
    *[
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\xa0",
        "\x1c",
        "\u3000",
        "é",
        "e\u0301",
        "中文",
        "😀",
        "7",
        "42",
    ],
    *["the", " format", "A", ".", "?", "'s", "<think>", "</think>", "<think>\nso\n</think>\n\n"],
]


def template(name):
    """TRL keeps a copy of each, also of the models that not everyone can download."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def trained_tokenizer(is_llama):
    return build("llama3-style" if is_llama else "qwen-style").to_str()


def make_tokenizer(source, is_llama=False, markers=()):
    backend = Tokenizer.from_str(trained_tokenizer(is_llama))
    backend.add_special_tokens(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(markers))
    backend.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "</think>"]])
    if is_llama:
        bos = ("<|begin_of_text|>", backend.token_to_id("<|begin_of_text|>"))
        backend.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    ends = {"bos_token": "<|begin_of_text|>", "eos_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **ends)


def make_model(folder, tokenizer, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    settings = {**sizes, **ids, "num_attention_heads": 2, "initializer_range": 0.3, **settings}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def conversation(seed):
    chance = random.Random(seed)

    def text(least=0):
        return "".join(chance.choices(PIECES, k=chance.randint(least, 6)))

    messages = [{"role": "system", "content": text()}] * (chance.random() < 0.4)
    for _ in range(chance.randint(1, 3)):
        for role in chance.choices(
            ["user", "system", "assistant"], [8, 1, 1], k=chance.randint(0, 1)
        ):
            messages += [{"role": role, "content": text()}] * bool(messages)
        question = f"<tool_response>{text()}</tool_response>" if chance.random() < 0.1 else text()
        messages.append({"role": "user", "content": question})
        answer = {"role": "assistant", "content": text(), "weight": int(chance.random() < 0.8)}
        if chance.random() < 0.3:
            answer["reasoning_content"] = text()
        messages.append(answer)
    answer.update(content=f"{text()}B{text()}", weight=1)
    return messages + [{"role": "user", "content": text()}] * (chance.random() < 0.1)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
