"""`guardbit tokenize` gives the ids of Hugging Face's `tokenizers` library."""

import json
import os
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[2]
GUARDBIT = os.environ.get("GUARDBIT", str(ROOT / "build/guardbit"))
DATA = Path(os.environ.get("GUARDBIT_SHARED_DATA", ROOT.parent / "shared/data"))

GPT2 = "openai-community/gpt2"
PUBLISHED = [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen3-0.6B"]
WITH_FALLBACK = ["normalizer", "first", "always", "never", "digits"]
TEXTS = [
    "tinyshakespeare.txt",
    "wikitext2-test.txt",
    "instructions-en.json",
    "instructions-zh.json",
    "tokenizer-vectors/gpt2.inp",
]

# Pieces on which patterns, normalisation and added tokens are most likely to differ.
AWKWARD = [
    *" \t\n\r\x00\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff",
    *"aZß'.,-_<|>0179½²٣Ⅷ中文あ한ſİ😀\u0301\u0323\u212b\u1112\u1161",
    *["  ", "\r\n", "\n\n", "'s", "'LL", "'Ve", " the", "ing", "12345", "e\u0301", "👩\u200d🔬"],
    *["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|im_", "<|eot_id|>", "<mask>", "<é>"],
]


def awkward_text(seed: int) -> str:
    return "start" + "".join(random.Random(seed).choices(AWKWARD, k=30_000))


def shared_text(name: str) -> str:
    if not (DATA / name).exists():
        pytest.skip(f"{DATA / name} is absent; set GUARDBIT_SHARED_DATA")
    return (DATA / name).read_bytes().decode("utf-8-sig")


def vector_inputs() -> list[str]:
    return shared_text("tokenizer-vectors/gpt2.inp").split("\n__ggml_vocab_test__\n")[:-1]


def build(style: str) -> Tokenizer:
    """A small tokenizer with the steps of Llama 3's or Qwen's, which not everyone can download."""
    is_llama = style == "llama3-style"
    digits = r"\p{N}{1,3}" if is_llama else r"\p{N}"
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer = Tokenizer(models.BPE())
    if not is_llama:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    prose = [page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md"))]
    tokenizer.train_from_iterator([awkward_text(0), *prose], trainer)
    if is_llama:
        # Without their merges, the last tokens can only be reached as whole words.
        saved = json.loads(tokenizer.to_str())
        saved["model"].update(ignore_merges=True, merges=saved["model"]["merges"][:-1000])
        tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"])
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True), AddedToken("<é>")])
    return tokenizer


def build_with_fallback(style: str) -> Tokenizer:
    """A small one on characters that falls back to bytes, in each form that Llama 2's has had."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    prose = [page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md"))]
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=3000, special_tokens=fixed, limit_alphabet=150, show_progress=False
    )
    tokenizer.train_from_iterator([scripts_text(0), *prose], trainer)
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    # Llama 2 has tokens for runs of spaces.
    for run in ["▁", "▁▁"]:
        saved["model"]["vocab"][2 * run] = len(saved["model"]["vocab"])
        saved["model"]["merges"].append([run, run])
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    if style == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    elif style == "digits":
        steps = [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Digits(True)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme=style, split=style == "always"
        )
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|im_end|>", normalized=True)])
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True, normalized=False), "<é>"])
    return tokenizer


def scripts_text(seed: int) -> str:
    """Latin, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, kana, Han, Hangul and emoji."""
    chance = random.Random(seed)
    starts = [0x61, 0xE0, 0x3B1, 0x430, 0x5D0, 0x627, 0x915, 0xE01, 0x3042, 0x4E00, 0xAC00, 0x1F600]
    words = (
        "".join(chr(start + int(chance.expovariate(0.2)) % 24) for _ in range(chance.randint(1, 6)))
        for start in chance.choices(starts, k=8000)
    )
    gaps = [" ", " ", " ", "", "  ", "\n", "▁", "<s>", "</s> ", "<0x41>", " <|im_end|>"]
    return "".join(word + chance.choice(gaps) for word in words)


def download(model: str) -> str:
    try:
        return hf_hub_download(model, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the tokenizer of {model} cannot be downloaded: {error}")


def ours(model: str, text: str, folder: Path) -> list[int]:
    file = folder / "text.txt"
    file.write_bytes(text.encode())
    command = [GUARDBIT, "tokenize", "--model", model, "--data", str(file), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    ids: list[int] = json.loads(result.stdout)["ids"]
    return ids


@pytest.fixture(scope="module", params=[*PUBLISHED, "llama3-style", "qwen-style", *WITH_FALLBACK])
def check(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Callable[[str], None]:
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param in PUBLISHED:
        model, peer = request.param, Tokenizer.from_file(download(request.param))
    else:
        make = build_with_fallback if request.param in WITH_FALLBACK else build
        model, peer = str(folder), make(request.param)
        peer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text('{"model_type": "llama"}')

    def same_ids(text: str) -> None:
        assert ours(model, text, folder) == peer.encode(text, add_special_tokens=False).ids

    return same_ids


@pytest.mark.parametrize("name", TEXTS)
def test_real_texts_give_the_same_ids(check: Callable[[str], None], name: str) -> None:
    check(shared_text(name))


def test_awkward_text_gives_the_same_ids(check: Callable[[str], None]) -> None:
    check(awkward_text(1))


@pytest.mark.parametrize("start", ["", " ", "<s>", "\n"])
def test_many_scripts_give_the_same_ids(check: Callable[[str], None], start: str) -> None:
    check(start + scripts_text(1))


def test_long_runs_give_the_same_ids(check: Callable[[str], None]) -> None:
    check("".join(piece * 50_001 for piece in ["a", " ", "7", "\n", "中", "!", "th", " \t"]))


def test_each_vector_gives_the_same_ids(check: Callable[[str], None]) -> None:
    # An end token parts them, so that each is split as if it stood alone.
    check("<|endoftext|>".join(vector_inputs()))


def test_gpt2_gives_the_published_vectors(tmp_path: Path) -> None:
    download(GPT2)
    lines = shared_text("tokenizer-vectors/gpt2.out").splitlines()
    for text, line in zip(vector_inputs(), lines, strict=True):
        assert ours(GPT2, text, tmp_path) == [int(word) for word in line.split()]
