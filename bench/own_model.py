"""A Python model of `tiny`'s shape beside the built-in one, and a product with a transposed weight.

Prints Markdown tables. docs/explanation/performance.md gives the method.
"""

import argparse
import os
import random
import re
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from turns import Contender, program, race

BUILD = Path(__file__).resolve().parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

import guardbit  # noqa: E402
from guardbit import Tensor, nn  # noqa: E402

TOKENS, WIDTH, MLP_WIDTH, HEADS, LAYERS = 257, 128, 512, 4, 4
ROWS, LENGTH = 8, 128


class Block(nn.Module):
    """If not `fused`, it is written with `+` and `*`, as a PyTorch user would."""

    def __init__(self, fused: bool) -> None:
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, MLP_WIDTH, False) for _ in range(2))
        self.down = nn.Linear(MLP_WIDTH, WIDTH, False)
        self.add = guardbit.add_residual if fused else lambda a, b: a + b
        self.gated = guardbit.swiglu if fused else lambda a, b: guardbit.silu(a) * b

    def forward(self, x: Tensor) -> Any:
        h = self.first_norm(x)
        q, k, v = (
            f(h).reshape(ROWS, LENGTH, HEADS, -1).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        y = guardbit.attention(guardbit.rope(q), guardbit.rope(k), v, is_causal=True)
        x = self.add(x, self.o(y.transpose(1, 2).reshape(x.shape)))
        h = self.second_norm(x)
        return self.add(x, self.down(self.gated(self.gate(h), self.up(h))))


class Tiny(nn.Module):
    def __init__(self, fused: bool) -> None:
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block(fused) for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, TOKENS, False, logits=True)
        self.head.weight = self.embedding.weight
        # As the built-in model draws it, so that the logits have the same sizes.
        with guardbit.no_grad():
            self.embedding.weight *= 0.02

    def forward(self, ids: Any) -> Any:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss(net: Tiny, rows: Any) -> Tensor:
    return guardbit.cross_entropy(net(rows[:, :-1]).reshape(-1, TOKENS), rows[:, 1:].ravel())


def train(kind: str, recipe: str, out: str) -> None:
    """For ever. It first notes the memory that Python itself has taken."""
    data = np.random.default_rng(0).integers(8, size=(64, ROWS, LENGTH + 1))
    Path(os.environ["PYTHONS_OWN"]).write_text(Path("/proc/self/status").read_text())
    flags = {"steps": 10**6, "lr": 1e-4, "save_every": 0, "precision": recipe, "out": out}
    guardbit.train(model=Tiny(kind == "fused"), loss=loss, data=data, **flags)


def compare_steps(folder: Path, threads: int, seconds: float) -> None:
    text, status = folder / "text.txt", folder / "status"
    text.write_text("".join(random.Random(0).choices("abcdefgh", k=(1 << 16) + 1)))
    os.environ["PYTHONS_OWN"] = str(status)
    print(
        "| Recipe | Model | Tokens/s | Of the built-in | Memory beyond Python's | Of the built-in |"
    )
    print("|---" * 6 + "|")
    for recipe in ("fp32", "bf16-mixed"):
        built_in: list[object] = [BUILD / "guardbit", "train", "--model=tiny", "--data", text]
        built_in += ["--out", "{out}", "--precision", recipe, "--lr=1e-4", "--steps=1000000"]
        commands = {"built-in": [*built_in, "--batch", ROWS, "--seq-len", LENGTH, "--save-every=0"]}
        for kind in ("fused", "plain"):
            commands[f"Python, {kind}"] = [
                sys.executable,
                __file__,
                "--train",
                kind,
                recipe,
                "{out}",
            ]
        contenders = {
            name: Contender([program(words, threads)]) for name, words in commands.items()
        }
        results = race(contenders, Path(tempfile.mkdtemp(dir=folder)), seconds)
        pythons_own = 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0])
        first = results["built-in"]
        for name, result in results.items():
            rate = result.rate / result.step * ROWS * LENGTH
            memory = result.peak_memory_bytes - (0 if result is first else pythons_own)
            print(f"| {recipe} | {name} | {rate:.0f} | {rate / first.rate:.2f} ", end="")
            print(f"| {memory / 1e6:.0f} MB | {memory / first.peak_memory_bytes:.2f} |", flush=True)


def compare_products() -> None:
    draw = np.random.default_rng(0).standard_normal
    x, w = draw((1, 2048), np.float32), draw((2048, 2048), np.float32)
    print("\n| [1, 2048] x [2048, 2048] | Milliseconds |\n|---|---|")
    for kind, make in (("tensors", guardbit.tensor), ("arrays", np.asarray)):
        names = {"guardbit": guardbit, "x": make(x), "w": make(w)}
        for text in ("x @ w.T", "guardbit.matmul(x, w.T)", "guardbit.matmul(x, w)")[
            kind == "arrays" :
        ]:
            seconds = min(timeit.repeat(text, globals=names, number=1, repeat=30))
            print(f"| `{text}` on {kind} | {1e3 * seconds:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=5, help="for each contender")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(*args.train)
    with tempfile.TemporaryDirectory() as scratch:
        compare_steps(Path(scratch), args.threads, args.seconds)
    compare_products()
