"""What loading data costs as a file grows, and what refusing input past each limit costs.

Times are CPU seconds, so other work on the machine hardly moves them. It exits 1 if a figure is
past its bound:
12x the time and 3x the size in memory for 10x the file, 1 s for a long word, 2 s for a refusal.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import resource
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MB, MIB = 10**6, 2**20
MODEL = {
    "model_type": "llama",
    "vocab_size": 65536,
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
TRAIN = "train --model config.json --steps 1 --batch 1 --threads 1 --out run --overwrite"


class Cost(NamedTuple):
    seconds: float
    memory: int
    status: int
    message: str


def measure(program: Path, command: str, cap: int = resource.RLIM_INFINITY) -> Cost:
    process = subprocess.Popen(
        [program, *command.split()],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    assert process.stderr
    message = process.stderr.read().decode(errors="replace")
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10, process.returncode, message)


def write(name: str, *parts: str | bytes | Iterable[str]) -> None:
    """In pieces, because a child's peak memory starts from this process's."""
    Path(name).parent.mkdir(exist_ok=True)
    with gzip.open(name, "wb", 1) if name.endswith(".gz") else open(name, "wb") as file:
        for part in parts:
            for piece in [part] if isinstance(part, str | bytes) else part:
                file.write(piece.encode() if isinstance(piece, str) else piece)


def repeated(text: str, count: int) -> Iterator[str]:
    step = max(1, MIB // len(text))
    return (text * min(step, count - done) for done in range(0, count, step))


def falling_back(words: list[str]) -> dict[str, object]:
    """A tokenizer in the form of Llama 2's, to which a whole file is one word."""
    starts = {f"▁{word}"[:n] for word in words for n in range(2, len(word) + 2)}
    merges = [[start[:-1], start[-1]] for start in sorted(starts)]
    tokens = {*(f"<0x{byte:02X}>" for byte in range(256)), *starts, *"".join(starts)}
    vocabulary = {token: number for number, token in enumerate(sorted(tokens))}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace],
        },
        "model": {"byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }


def scaling(program: Path, tokenizer: str) -> bool:
    words = (ROOT / "docs/explanation/architecture.md").read_text().replace('"', "").split()
    lines = [" ".join(random.Random(i).choices(words, k=12)) for i in range(2000)]
    rows = [{"instruction": a, "output": b} for a, b in itertools.pairwise(lines)]
    turns = [[{"from": "human", "value": a}, {"from": "gpt", "value": a}] for a in lines]
    ids = {"input_ids": list(range(1000, 1030)), "labels": [-100] * 20 + list(range(1020, 1030))}
    listed = "".join(json.dumps(row) + "," for row in rows)
    jsonl = "".join(json.dumps(row) + "\n" for row in rows)
    cells = "".join(f'"0": "{line}", ' for line in lines[:1000])
    # A file's name and flags, and its parts. Every second part is repeated.
    kinds = {
        "text": ("data.txt", "", "\n".join(lines)),
        "text, with byte fallback": ("data.txt --tokenizer fallback.json", "", "\n".join(lines)),
        "JSON": ("data.json", "[", listed, '{"text": "x"}]'),
        "JSON, under a key, with NaN": (
            "data.json",
            '{"data": [',
            listed.replace("{", '{"input": NaN, '),
            '{"text": "x"}]}',
        ),
        "JSON, in columns": (
            "data.json",
            '{"prompt": {',
            cells,
            '"1": 1}, "completion": {',
            cells,
            '"1": 1}}',
        ),
        "JSONL": ("data.jsonl", "", jsonl),
        "JSONL, gzip": ("data.jsonl.gz", "", jsonl),
        "JSONL, `--eval-split`": ("data.jsonl --eval-split 1e-5", "", jsonl),
        "ShareGPT": ("data.jsonl", "", "".join(json.dumps({"conversations": t}) for t in turns)),
        "`input_ids`": ("data.jsonl", "", json.dumps(ids) + "\n"),
        "documents": ("data.jsonl", "", json.dumps({"text": " ".join(lines)}) + "\n"),
        "CSV": ("data.csv", "instruction,output\n", "".join(f'"{a}","{a}"\n' for a in lines)),
        "`.bin`": ("data.bin", "", "ab" * 1000),
    }
    write("fallback.json", json.dumps(falling_back(words)))

    def cost(data: str, *parts: str | Iterable[str]) -> Cost:
        name = data.split()[0]
        write(name, *parts)
        # Short rows, so that the one step costs next to nothing.
        flags = f"--seq-len 32 --template none --tokenizer {tokenizer} --data {data}"
        result = measure(program, f"{TRAIN} {flags}")
        os.remove(name)
        if result.status != 0:
            sys.exit(result.message)
        return result

    base = cost("data.txt", lines[:5])
    print(
        f"Beyond the {base.seconds:.2f} s and {base.memory / MB:.0f} MB of a run on five lines:\n"
    )
    print("| File | 10 MB | 100 MB | Ratio | Memory over size, at 100 MB |\n|---|---|---|---|---|")
    passed = True
    for kind, (data, *parts) in kinds.items():
        size = len("".join(parts[1::2]).encode())
        count = 10 * MB // size
        small, large = (
            cost(data, *(repeated(part, n if i % 2 else 1) for i, part in enumerate(parts) if part))
            for n in (count, 10 * count)
        )
        start = cost(data, lines[:5]) if "--tokenizer" in data else base
        short, long = small.seconds - start.seconds, large.seconds - start.seconds
        memory = (large.memory - start.memory) / (10 * count * size)
        # A time below the noise of starting up gives no ratio.
        ratio = f"{long / short:.1f}" if short > 0.1 else ""
        print(f"| {kind} | {short:.2f} s | {long:.2f} s | {ratio} | {memory:.2f} |")
        passed &= long <= 12 * max(short, 0.1) and memory <= 3

    print("\n| One word of a million letters | Time |\n|---|---|")
    mixed = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=MB))
    for kind, word in {"the same": "a" * MB, "random": mixed, "Chinese": "的是" * 500_000}.items():
        seconds = cost("data.txt", word).seconds - base.seconds
        print(f"| {kind} | {seconds:.2f} s |")
        passed &= seconds < 1
    return passed


def past_limits() -> Iterator[tuple[str, str]]:
    """Writes each input in turn, and gives its name and the command that must refuse it."""

    def sized(name: str, size: int, head: bytes = b"") -> None:
        write(name, head)
        os.truncate(name, size)

    def data(name: str, *parts: str | Iterable[str]) -> str:
        write(name, *parts)
        return f"{TRAIN} --tokenizer words.json --data {name}"

    def tokenizer(*parts: str | Iterable[str]) -> str:
        write("tokenizer.json", *parts)
        return "tokenize --data config.json --tokenizer tokenizer.json"

    def config(**changes: int) -> str:
        write("other.json", json.dumps(MODEL | changes))
        return "plan --model other.json"

    def header(length: int, *parts: str | Iterable[str]) -> str:
        write("model/config.json", json.dumps(MODEL))
        write("model/model.safetensors", struct.pack("<Q", length), *parts)
        os.truncate("model/model.safetensors", 8 + length)
        return "eval --model model --data config.json"

    words = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]},
    }
    write("words.json", json.dumps(words))
    command = data("data.txt")
    sized("data.txt", 2**32 + 1)
    yield "a data file", command
    write("data.packed", *[gzip.compress(b"a\n" * 2**24)] * 1000)
    yield "a gzip file", f"{TRAIN} --tokenizer words.json --data data.packed"
    # A frame of blocks that each repeat one byte 128 Ki times, as RFC 8878 has them.
    write("data.packed", b"\x28\xb5\x2f\xfd\x00\x58", b"\x02\x00\x10a" * 2**20, b"\x01\x00\x00")
    yield "a zstd file", f"{TRAIN} --tokenizer words.json --data data.packed"
    yield (
        "a row under a key",
        data("data.json", '{"data": [{"text": "', repeated("a ", 50 * MB), '"}]}'),
    )
    yield (
        "a cell of a column",
        data("data.json", '{"text": {"0": "', repeated("a ", 50 * MB), '"}}'),
    )
    yield "ids in a row", data("data.jsonl", '{"input_ids": [', repeated("1,", 50 * MB), "1]}")
    yield "a row of JSON", data("data.jsonl", '{"text": "', repeated("a ", 50 * MB), '"}')
    yield "a row of JSON, all lists", data("data.jsonl", '{"x": [', repeated("[],", 30 * MB))
    yield "a row of CSV", data("data.csv", 'text\n"', repeated("a\n", 50 * MB))
    yield "cells in a row", data("data.csv", "prompt,completion\n", repeated("a,", 4 * MB))
    yield "a word", data("data.txt", repeated("a", 100 * MB))
    yield "combining marks", data("data.txt", "a", repeated("\u0301\u0316", 25 * MB))
    yield "nesting in a row", data("data.json", '{"text": ', repeated("[", 100 * MB))
    yield "a JSON file", tokenizer(repeated(" ", 128 * MIB + 1))
    yield "nesting in JSON", tokenizer(repeated("[", 100 * MB))
    yield "values in JSON", tokenizer("[", repeated("[],", 40 * MB), "0]")
    yield "nesting after many values", tokenizer("[", repeated('{"a":0},', 2 * MB), "[" * 99)
    huge = {"model": {"vocab": {"a": 2**31}, "merges": []}}
    yield "a token id", tokenizer(json.dumps(words | huge))
    added = [{"id": 2 + n, "content": "a" * (n + 1)} for n in range(5000)]
    yield "an added token", tokenizer(json.dumps(words | {"added_tokens": added}))
    yield "a safetensors header", header(100 * MB + 1)
    yield "values in a header", header(90 * MB, '{"a":{"shape":[', repeated("1,", 44 * MB))
    command = config()
    sized("other.json", 16 * MIB + 1)
    yield "config.json", command
    yield "layers", config(num_hidden_layers=2**31)
    yield "width", config(hidden_size=2**31)
    yield "vocabulary", config(vocab_size=2**31)
    yield "LoRA rank", f"plan --model tiny --lora-rank {2**31}"
    write("flags.toml", "lr = [", repeated("1,", 50 * MB), "]")
    yield "a --config file", "plan --config flags.toml"
    write("flags.toml", "a", repeated(".a", 500_000), " = 1")
    yield "nesting in a --config file", "plan --config flags.toml"


def limits(program: Path) -> bool:
    print("\n| Past the limit on | Refused in | Memory |\n|---|---|---|")
    passed = True
    for name, command in past_limits():
        cost = measure(program, command, cap=10**9)
        print(f"| {name} | {cost.seconds:.2f} s | {cost.memory / MB:.0f} MB |")
        if cost.status != 2 or cost.seconds > 2:
            print(f"{name}: exit {cost.status}, {cost.message[:300]}", file=sys.stderr)
            passed = False
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "build/guardbit")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub id")
    parser.add_argument("--only", choices=["scaling", "limits"])
    options = parser.parse_args()
    program = options.program.resolve()
    parts: dict[str, Callable[[], bool]] = {
        "scaling": lambda: scaling(program, options.tokenizer),
        "limits": lambda: limits(program),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write("config.json", json.dumps(MODEL))
        results = [part() for name, part in parts.items() if options.only in (None, name)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
