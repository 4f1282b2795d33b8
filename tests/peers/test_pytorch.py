"""Guardbit against PyTorch, transformers and PEFT, in fp32, on small random models."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from conftest import Guardbit
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

torch.set_num_threads(1)

# PEFT cautions against adapting tied layers, which these tests do on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")

TOLERANCE = 1e-4
STEPS, BATCH, LENGTH = 20, 4, 24
RATE, DECAY, CLIP = 2e-3, 0.1, 1.0

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
# The four wavelengths are 6, 24, 89 and 334 positions: kept, blended and stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 200.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {**SIZES, "rope_parameters": LLAMA3_ROPE, "pad_token_id": ord("e")},
    "qwen2": SIZES,
    "qwen3": {**SIZES, "head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "gpt_neox": {**SIZES, "rotary_pct": 0.5},
}


@dataclass
class Base:
    """A checkpoint that transformers wrote. Its tokenizer gives each byte its value."""

    family: str
    folder: Path

    def load(self) -> Any:
        return load_model(self.folder)

    @property
    def embedding(self) -> str:
        return {"gpt2": "wte", "gpt_neox": "embed_in"}.get(self.family, "embed_tokens")


@dataclass
class Text:
    """Exactly one pass of STEPS batches, and its first batch alone."""

    path: Path
    start: Path
    batches: torch.Tensor


def load_model(folder: Path) -> Any:
    model, notes = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values()), notes
    return model.eval()


def disturb(model: Any) -> None:
    """Moves biases, gains and B off the values that would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)


def byte_tokenizer() -> Any:
    backend = Tokenizer(
        models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def make_base(folder: Path, family: str, **settings: Any) -> Base:
    torch.manual_seed(1)
    ids = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    config = AutoConfig.for_model(family, **{**FAMILIES[family], **ids, **settings})
    model = AutoModelForCausalLM.from_config(config)
    disturb(model)
    model.save_pretrained(folder, max_shard_size="1GB" if config.tie_word_embeddings else "50KB")
    byte_tokenizer().save_pretrained(folder)
    return Base(family, folder)


def make_adapter(base: Base, folder: Path, **settings: Any) -> Any:
    torch.manual_seed(2)
    usual = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    config = LoraConfig(**{**usual, **settings}, fan_in_fan_out=base.family == "gpt2")
    model = get_peft_model(base.load(), config)
    disturb(model)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(
    scope="module",
    params=[(family, tied) for family in FAMILIES for tied in (True, False)],
    ids=lambda case: f"{case[0]}-{'tied' if case[1] else 'untied'}",
)
def base(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Base:
    family, tied = request.param
    return make_base(tmp_path_factory.mktemp(family), family, tie_word_embeddings=tied)


@pytest.fixture(scope="module")
def text(tmp_path_factory: pytest.TempPathFactory) -> Text:
    words = ["every", "sum", "is", "rounded", "once", "and", "the", "guard", "bit", "stays."]
    size = STEPS * BATCH * LENGTH + 1
    data = " ".join(random.Random(3).choices(words, k=size)).encode()[:size]
    folder = tmp_path_factory.mktemp("text")
    (folder / "all.txt").write_bytes(data)
    (folder / "start.txt").write_bytes(data[: BATCH * LENGTH + 1])
    windows = torch.tensor(list(data)).unfold(0, LENGTH + 1, LENGTH)
    return Text(folder / "all.txt", folder / "start.txt", windows.reshape(STEPS, BATCH, -1))


def loss_of(model: Any, rows: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train_pytorch(model: Any, text: Text) -> list[tuple[float, float]]:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() == 2], "weight_decay": DECAY},
        {"params": [p for p in trained if p.dim() != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE)
    history = []
    for rows in text.batches:
        optimizer.zero_grad()
        loss = loss_of(model, rows)
        torch.autograd.backward(loss)
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, CLIP).item()))
        optimizer.step()
    return history


def train(guardbit: Guardbit, text: Text, out: Path, *flags: object) -> list[tuple[float, float]]:
    settings = (
        f"--precision fp32 --threads 1 --steps {STEPS} --batch {BATCH} --micro-batch 3 "
        f"--seq-len {LENGTH} --no-shuffle --lr {RATE} --schedule constant --warmup 0 "
        f"--weight-decay {DECAY} --clip {CLIP}"
    )
    guardbit("train", "--data", text.path, "--out", out, *settings.split(), *flags)
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(step["loss"], step["grad_norm"]) for step in steps]


def assert_same_history(ours: list[tuple[float, float]], theirs: list[tuple[float, float]]) -> None:
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=TOLERANCE, atol=0)


def assert_same_loss(guardbit: Guardbit, text: Text, model: Any, *flags: object) -> None:
    settings = f"--precision fp32 --threads 1 --seq-len {LENGTH}"
    result = guardbit("eval", "--data", text.start, *settings.split(), *flags)
    assert result["tokens"] == BATCH * LENGTH
    assert result["loss"] == pytest.approx(loss_of(model, text.batches[0]).item(), rel=TOLERANCE)


def assert_same_logits(ours: Any, theirs: Any, text: Text) -> None:
    rows = text.batches[0]
    expected = theirs(input_ids=rows).logits
    assert (ours(input_ids=rows).logits - expected).norm() <= TOLERANCE * expected.norm()


def merge(guardbit: Guardbit, base: Base, adapter: Path, out: Path) -> Any:
    flags = ["--model", base.folder, "--adapter", adapter, "--out", out, "--precision", "fp32"]
    result = guardbit.run("merge", *flags)
    assert result.returncode == 0, result.stderr
    return load_model(out)


def test_full_training_agrees_and_transformers_loads_the_result(
    guardbit: Guardbit, base: Base, text: Text, tmp_path: Path
) -> None:
    model = base.load()
    ours = train(guardbit, text, tmp_path / "run", "--model", base.folder)
    assert_same_history(ours, train_pytorch(model, text))

    folder = tmp_path / "run" / "model"
    exported = load_model(folder)
    assert exported.config.tie_word_embeddings == model.config.tie_word_embeddings
    assert_same_logits(exported, model, text)
    assert_same_loss(guardbit, text, exported, "--model", folder)
    assert AutoTokenizer.from_pretrained(folder).encode("a bit") == list(b"a bit")


@pytest.mark.parametrize("saved", ["nothing", "head", "embedding"])
def test_lora_training_agrees_and_peft_loads_the_result(
    guardbit: Guardbit, base: Base, text: Text, tmp_path: Path, saved: str
) -> None:
    norm = "ln_f" if base.family == "gpt2" else "norm"
    modules = {"nothing": None, "head": ["lm_head", norm], "embedding": [base.embedding, "1.mlp"]}
    model = make_adapter(base, tmp_path / "start", modules_to_save=modules[saved])
    flags = ["--model", base.folder, "--adapter", tmp_path / "start"]
    assert_same_history(train(guardbit, text, tmp_path / "run", *flags), train_pytorch(model, text))

    adapter = tmp_path / "run" / "adapter"
    name = "adapter_model.safetensors"
    assert load_file(adapter / name).keys() == load_file(tmp_path / "start" / name).keys()
    exported = PeftModel.from_pretrained(base.load(), adapter)
    assert_same_logits(exported, model, text)
    assert_same_logits(merge(guardbit, base, adapter, tmp_path / "merged"), exported, text)


def test_peft_loads_an_adapter_made_from_flags(
    guardbit: Guardbit, base: Base, text: Text, tmp_path: Path
) -> None:
    flags = f"--lora-rank 2 --lora-alpha 5 --lora-dropout 0.1 --modules-to-save {base.embedding}"
    train(guardbit, text, tmp_path / "run", "--model", base.folder, *flags.split())
    adapter = tmp_path / "run" / "adapter"
    exported = PeftModel.from_pretrained(base.load(), adapter)
    assert_same_loss(guardbit, text, exported, "--model", base.folder, "--adapter", adapter)


def test_greedy_generation_agrees(guardbit: Guardbit, base: Base) -> None:
    prompt = torch.tensor([list(b"The guard bit")])
    theirs = base.load().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=40,
        return_dict_in_generate=True,
        output_logits=True,
    )
    ids = theirs.sequences[0, prompt.shape[1] :].tolist()
    logprobs = [
        step[0].log_softmax(0)[i].item() for step, i in zip(theirs.logits, ids, strict=True)
    ]

    flags = "--precision fp32 --threads 1 --template none --temperature 0 --max-tokens 40"
    ours = guardbit("generate", "--model", base.folder, "--prompt", "The guard bit", *flags.split())
    assert ours["ids"] == ids
    assert ours["logprobs"] == pytest.approx(logprobs, rel=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "target_modules": None},
        {"target_modules": r".*\.1\..*(up|o)_proj"},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"exclude_modules": ["0.mlp.up_proj", "k_proj"]},
        {"target_modules": ["lm_head", "v_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_pefts_options_are_honoured(
    guardbit: Guardbit, text: Text, tmp_path: Path, settings: dict[str, Any]
) -> None:
    biases = {"attention_bias": True, "mlp_bias": True}
    base = make_base(tmp_path / "base", "llama", tie_word_embeddings=True, **biases)
    adapter = tmp_path / "adapter"
    model = make_adapter(base, adapter, **settings)
    assert_same_loss(guardbit, text, model, "--model", base.folder, "--adapter", adapter)
    assert_same_logits(merge(guardbit, base, adapter, tmp_path / "merged"), model, text)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_parallel_residual": False, "attention_bias": False},
        {"rotary_pct": 1.0, "rotary_emb_base": 50, "hidden_act": "gelu_fast"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_gpt_neox_options_are_honoured(
    guardbit: Guardbit, text: Text, tmp_path: Path, settings: dict[str, Any]
) -> None:
    base = make_base(tmp_path, "gpt_neox", **settings)
    assert_same_loss(guardbit, text, base.load(), "--model", base.folder)


def test_real_configs_are_read_or_refused(guardbit: Guardbit, shared_data: Path) -> None:
    def plan(name: str) -> Any:
        return guardbit("plan", "--model", shared_data / "configs" / f"{name}.config.json")

    assert plan("llama-3.1-8b")["bytes_per_rank"] == plan("llama-3.1-8b.v5")["bytes_per_rank"]
    assert plan("qwen3-0.6b")["bytes_per_rank"]
    refused = guardbit.run("plan", "--model", shared_data / "configs" / "gpt2-gptq.config.json")
    assert refused.returncode == 2
    assert "quantised (gptq)" in refused.stderr
