"""The keys of a model's, a tokenizer's or an adapter's files mean what they do to transformers."""

import json
import math
from collections import Counter

import pytest
import torch
from chats import make_model, make_tokenizer, template, write_rows
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.generation import logits_process

TEXT = "The <new> format rounds <other> numbers, and the next one rounds them again and again."


def edit(path, **changes):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**stored, **changes}))


def assert_same_loss(guardbit, folder, flags, model, tokenizer):
    (folder / "text.txt").write_text(TEXT)
    ids = tokenizer(TEXT, add_special_tokens=False, return_tensors="pt").input_ids
    found = guardbit("eval", *flags, "--data", folder / "text.txt", "--precision", "fp32")
    assert found["tokens"] == ids.numel() - 1
    assert found["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def adapt(model, **settings):
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted.eval()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "saved", [None, ["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_tokenizer_and_its_grown_vocabulary(guardbit, tmp_path, tied, saved):
    model = make_model(tmp_path / "base", make_tokenizer(None), tie_word_embeddings=tied)
    tokenizer = make_tokenizer(template("smollm2"))
    tokenizer.add_tokens(["<new>", "<other>"])
    tokenizer.eos_token = "<|im_end|>"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = adapt(model, modules_to_save=saved)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    flags = ["--model", tmp_path / "base", "--adapter", tmp_path / "adapter"]
    assert_same_loss(guardbit, tmp_path, flags, adapted, tokenizer)

    guardbit("merge", *flags, "--out", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    its_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (its_tokenizer.chat_template, its_tokenizer.eos_token) == (
        template("smollm2"),
        "<|im_end|>",
    )
    assert tokenizer.eos_token_id in merged.config.eos_token_id
    assert tokenizer.eos_token_id in merged.generation_config.eos_token_id
    assert_same_loss(guardbit, tmp_path, flags, merged, its_tokenizer)

    guardbit(
        "train", *flags, "--data", tmp_path / "text.txt", "--steps", 1, "--out", tmp_path / "run"
    )
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    again = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    its_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    assert_same_loss(guardbit, tmp_path, ["--adapter", tmp_path / "run"], again, its_tokenizer)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_layers_have_the_ranks_and_alphas_of_their_patterns(guardbit, tmp_path, use_rslora):
    tokenizer = make_tokenizer(None)
    patterns = {
        "rank_pattern": {"0.mlp.up_proj": 2, "[qk]_proj": 3, "proj": 5},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 40, "down_proj": 1},
    }
    adapted = adapt(make_model(tmp_path / "base", tokenizer), use_rslora=use_rslora, **patterns)
    adapted.save_pretrained(tmp_path / "adapter")
    flags = ["--model", tmp_path / "base", "--adapter", tmp_path / "adapter"]
    assert_same_loss(guardbit, tmp_path, flags, adapted, tokenizer)
    guardbit(
        "train", *flags, "--data", tmp_path / "text.txt", "--steps", 1, "--out", tmp_path / "run"
    )
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    again = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    assert_same_loss(guardbit, tmp_path, ["--adapter", tmp_path / "run"], again, tokenizer)


def test_an_adapters_revision_is_obeyed(guardbit, tmp_path, monkeypatch):
    tokenizer, cached = make_tokenizer(None), tmp_path / "hub/models--owner--name"
    (cached / "refs").mkdir(parents=True)
    for branch, digit, deviation in [("main", "a", 0.1), ("other", "b", 0.3)]:
        model = make_model(
            cached / "snapshots" / (digit * 40), tokenizer, initializer_range=deviation
        )
        (cached / "refs" / branch).write_text(digit * 40)
    adapted = adapt(model)
    adapted.save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    edit(config, base_model_name_or_path="owner/name", revision="other")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for base in ([], ["--model", "owner/name"]):
        assert_same_loss(
            guardbit, tmp_path, [*base, "--adapter", config.parent], adapted, tokenizer
        )
    edit(config, revision="no-such-branch")
    assert guardbit.run("generate", "--adapter", config.parent, "--prompt", "a").returncode == 2


@pytest.mark.parametrize(
    "changes",
    [
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 200.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 512,
            },
            "original_max_position_embeddings": 16,
        },
        {
            "model_type": "qwen3",
            "architectures": None,
            "use_sliding_window": True,
            "sliding_window": None,
            "max_window_layers": 0,
        },
    ],
)
def test_keys_of_config_json_are_obeyed(guardbit, tmp_path, changes):
    from transformers import AutoConfig

    tokenizer = make_tokenizer(None)
    make_model(tmp_path, tokenizer)
    edit(tmp_path / "config.json", **changes)
    stated = (tmp_path / "config.json").read_text()
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(stated)
    assert_same_loss(
        guardbit,
        tmp_path,
        ["--model", tmp_path],
        AutoModelForCausalLM.from_pretrained(tmp_path),
        tokenizer,
    )


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (
            "tokenizer_config.json",
            {
                "added_tokens_decoder": {
                    "9001": {"content": "<other>", "lstrip": True},
                    "9000": {"content": "<new>", "special": True},
                }
            },
        ),
        (
            "tokenizer_config.json",
            {"additional_special_tokens": ["<other>", "<new>"], "extra_special_tokens": None},
        ),
        (
            "tokenizer_config.json",
            {"pad_token": "<new>", "image_token": "<other>", "unk_token": "ing"},
        ),
        ("special_tokens_map.json", {"pad_token": {"content": "<new>"}}),
        ("added_tokens.json", {"<other>": 9001, "<new>": 9000}),
    ],
)
def test_added_tokens_count_wherever_they_are_declared(guardbit, tmp_path, file, changes):
    make_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    edit(tmp_path / file, **{key: value for key, value in changes.items() if value})
    (tmp_path / "text.txt").write_text(TEXT + " rounding")
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXT + " rounding").input_ids
    assert max(expected) >= len(make_tokenizer(None))
    assert (
        guardbit("tokenize", "--tokenizer", tmp_path, "--data", tmp_path / "text.txt")["ids"]
        == expected
    )


def test_greedy_ids_follow_generation_config(guardbit, tmp_path):
    tokenizer = make_tokenizer(None)
    make_model(tmp_path, tokenizer, tie_word_embeddings=True, initializer_range=0.1)
    prompt = tokenizer("The format", return_tensors="pt").input_ids

    def same_ids():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = model.generate(prompt, do_sample=False)[0, prompt.numel() :].tolist()
        assert (
            guardbit(
                "generate", "--model", tmp_path, "--prompt", "The format", "--precision", "fp32"
            )["ids"]
            == expected
        )
        return expected

    edit(tmp_path / "generation_config.json", max_new_tokens=20, _from_model_config=False)
    plain = same_ids()
    edit(tmp_path / "generation_config.json", repetition_penalty=3.0, do_sample=True, top_k=5)
    penalised = same_ids()
    assert penalised != plain
    late = next(token for token in penalised[5:] if token not in penalised[:5])
    edit(tmp_path / "config.json", eos_token_id=penalised[1])
    edit(tmp_path / "generation_config.json", eos_token_id=[late])
    assert same_ids() == penalised[: penalised.index(late) + 1]


def test_draws_follow_transformers_distribution(guardbit, tmp_path):
    tokenizer = make_tokenizer(None)
    model = make_model(tmp_path, tokenizer)
    edit(tmp_path / "generation_config.json", top_k=12, top_p=0.7, repetition_penalty=2.0)
    ids = tokenizer("The format", return_tensors="pt").input_ids
    scores = model(ids).logits[:, -1].detach()
    for step in [
        logits_process.RepetitionPenaltyLogitsProcessor(2.0),
        logits_process.TemperatureLogitsWarper(0.5),
        logits_process.TopKLogitsWarper(12),
        logits_process.TopPLogitsWarper(0.7),
    ]:
        scores = step(ids, scores)
    shares, draws = scores.softmax(-1)[0], 3000
    rows = write_rows(tmp_path / "ask.jsonl", [{"text": "The format"}] * draws)
    flags = ["--data", rows, "--max-tokens", 1, "--temperature", 0.5, "--precision", "fp32"]
    seen = Counter(
        answer["ids"][0] for answer in guardbit("generate", "--model", tmp_path, *flags)["answers"]
    )
    assert set(seen) == set(shares.nonzero().flatten().tolist()) and 2 < len(seen) < 12
    for token, count in seen.items():
        assert abs(count - draws * shares[token]) < 4 * math.sqrt(draws * shares[token])


def test_every_key_of_generation_config_is_obeyed_refused_or_changes_no_choice(guardbit, tmp_path):
    obeyed = "max_length max_new_tokens top_k top_p repetition_penalty eos_token_id"
    # The flag --temperature decides these, and is greedy by default.
    flagged = "do_sample temperature"
    harmless = (
        "early_stopping length_penalty diversity_penalty low_memory use_cache "
        "cache_implementation cache_config max_cache_len renormalize_logits "
        "remove_invalid_values pad_token_id bos_token_id decoder_start_token_id "
        "return_dict_in_generate compile_config disable_compile continuous_batching_config "
        "prefill_chunk_size transformers_version use_mtp speculation_type "
        "prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind "
    )
    make_model(tmp_path, make_tokenizer(None))
    for key in vars(GenerationConfig()).keys() - {*f"{obeyed} {flagged} {harmless}".split()}:
        if key.startswith(("_", "output_")) or "assistant" in key:
            continue
        (tmp_path / "generation_config.json").write_text(json.dumps({key: 2}))
        result = guardbit.run("generate", "--model", tmp_path, "--prompt", "a", "--temperature", 1)
        assert result.returncode == 2 and key in result.stderr, key
