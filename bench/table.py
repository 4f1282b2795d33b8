"""Guardbit on the CPU beside PyTorch, torch.compile, oneDNN, OpenBLAS and the machine's limits.

Prints Markdown tables, and writes every figure as JSON. docs/performance.md gives the method.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
import transformers
from turns import Contender, Result, program, race, steps

HERE = Path(__file__).parent
PRESETS = {"fp32": "fp32", "bf16": "bf16-mixed", "fp16": "fp16-mixed", "int8": "int8"}
ENTRIES = [
    "matmul=nvfp4/unbiased",
    "matmul=nvfp4/4over6",
    "matmul=nvfp4/mse",
    "matmul=int4/block32/fp16/zeropoint",
    "matmul=int12",
    "matmul=levels:-1:0:1/block32",
    "softmax=flash",
    "attention=e4m3/row/smooth",
    "attention=nvfp4/smooth",
]
RANK = 8
PARTS = ["steps", "variants", "products", "kernels"]

Results = dict[str, Result]


@dataclass
class Model:
    name: str
    config: Any
    path: Path

    def linears(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each linear layer in a block."""
        c, width = self.config, self.config.hidden_size
        if c.model_type == "gpt2":
            inner = c.n_inner or 4 * width
            return [(width, 3 * width), (width, width), (width, inner), (inner, width)]
        q, kv = self.heads_width(), self.heads_width() // c.num_attention_heads
        kv, inner = kv * c.num_key_value_heads, c.intermediate_size
        return [(width, q), *2 * [(width, kv)], (q, width), *2 * [(width, inner)], (inner, width)]

    def heads_width(self) -> int:
        c = self.config
        return int(c.num_attention_heads * (getattr(c, "head_dim", 0) or 0) or c.hidden_size)

    def weights(self) -> int:
        """Those that a token is multiplied by."""
        c = self.config
        blocks = c.num_hidden_layers * sum(i * o for i, o in self.linears())
        return int(blocks + c.vocab_size * c.hidden_size)

    def flops(self, kind: str, length: int) -> float:
        """Of one token: the products that its kind of work needs, without the masked scores."""
        layers = self.config.num_hidden_layers
        scores = layers * self.heads_width() * (length + 1) / 2
        adapter = layers * RANK * sum(i + o for i, o in self.linears())
        return 2.0 * float(
            {
                "LoRA": 2 * self.weights() + 3 * adapter + 7 * scores,
                "full": 3 * self.weights() + 7 * scores,
            }.get(kind, self.weights() + 2 * scores)
        )


@dataclass
class Row:
    model: Model
    kind: str  # LoRA, full, evaluation or decoding.
    shape: tuple[int, int]

    @property
    def name(self) -> str:
        tokens = "" if self.kind == "decoding" else f", {self.shape[0]} x {self.shape[1]}"
        return f"{self.model.name}, {self.kind}{tokens}"


def table(head: list[str], rows: Iterable[list[str]]) -> None:
    print("\n| " + " | ".join(head) + " |\n" + "|---" * len(head) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.figures: dict[str, dict[str, Any]] = {}
        # A letter is a token, so every row is full.
        self.data = folder / "text.txt"
        self.data.write_text("".join(random.Random(0).choices("abcdefgh ", k=(1 << 16) + 1)))
        # In another process: one that has used OpenMP cannot fork.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            self.slow = {p for p in ("bf16-mixed", "fp16-mixed") if pool.apply(peers.is_slow, [p])}

    def model(self, name: str, source: object, fraction: int = 1) -> Model:
        """With the same fraction of the layers and of the vocabulary, the mix of work stays."""
        config = transformers.AutoConfig.from_pretrained(source)
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # Imports it once, for all forks.
        if fraction > 1:
            name = f"{name} / {fraction}"
            config.num_hidden_layers = max(1, round(config.num_hidden_layers / fraction))
            config.vocab_size = max(512, config.vocab_size // fraction)
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[: config.num_hidden_layers]
        config.max_position_embeddings = max(2048, config.max_position_embeddings)
        config.bos_token_id = config.eos_token_id = config.pad_token_id = None
        path = Path(tempfile.mkdtemp(dir=self.folder), "config.json")
        config.to_json_file(path, use_diff=False)
        return Model(name, config, path)

    def race(self, name: str, contenders: dict[str, Contender], seconds: float) -> Results:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            results = race(contenders, Path(folder), seconds * self.args.patience)
        self.figures[name] = {who: asdict(result) for who, result in results.items()}
        return results

    def kernel(self, *job: object, threads: int = 0, least_steps: int = 2) -> Contender:
        command = [self.args.build / "bench/kernels", "--endless", *job]
        return Contender([program(command, threads or self.args.threads)], least_steps)

    def ours(self, row: Row, recipe: str, *flags: str, threads: int = 0) -> Contender:
        if row.kind in ("evaluation", "decoding"):
            return self.kernel(
                "decode" if row.kind == "decoding" else "evaluate", row.model.path, recipe
            )
        command = [self.args.build / "guardbit", "train", "--model", row.model.path, *flags]
        command += ["--data", self.data, "--out", "{out}", "--precision", recipe, "--lr=1e-4"]
        command += ["--batch", row.shape[0], "--seq-len", row.shape[1], "--steps=1000000"]
        command += ["--lora-rank", RANK if row.kind == "LoRA" else 0, "--save-every=0"]
        return Contender([program(command, threads or self.args.threads)])

    def pytorch(self, row: Row, precision: str, compiled: bool) -> Contender:
        shape, least_steps = row.shape, 2
        if precision in self.slow and row.kind != "decoding":
            # One short row, of about 3 GFLOP. A whole step would take minutes.
            length = 3e9 / row.model.flops(row.kind, 1)
            shape, least_steps = (1, min(shape[1], max(16, int(length) // 16 * 16))), 1
        path, last = row.model.path, (self.args.threads, compiled)
        if row.kind in ("LoRA", "full"):
            rank = RANK if row.kind == "LoRA" else 0
            make = partial(peers.train, path, precision, rank, shape, *last)
        else:
            batch = shape if row.kind == "evaluation" else None
            make = partial(peers.infer, path, precision, batch, *last)
        return Contender([steps(make)], least_steps)

    def step_lines(self, row: Row) -> Iterable[list[str]]:
        decoding = row.kind == "decoding"
        contenders = {"limit": self.kernel("bandwidth" if decoding else "peak", least_steps=0)}
        for name, preset in PRESETS.items():
            if preset == "int8" and row.kind == "full":
                continue  # Only frozen weights can be int8.
            contenders[f"Guardbit {name}"] = self.ours(row, preset)
            if preset == "int8" and row.kind == "LoRA":
                continue  # PyTorch's int8 layers have no gradient.
            contenders[f"eager {name}"] = self.pytorch(row, preset, False)
            if preset != "int8" and preset not in self.slow and not self.args.no_compile:
                contenders[f"compiled {name}"] = self.pytorch(row, preset, True)
        if row.kind == "evaluation":  # Like PyTorch's int8, it also quantises activations.
            contenders["Guardbit llm-int8"] = self.ours(row, "llm-int8")
        results = self.race(row.name, contenders, 1.5)

        for name, size in zip([*PRESETS, "llm-int8"], (4, 2, 2, 1, 1), strict=True):
            if not (ours := results.get(f"Guardbit {name}")):
                continue
            need = (
                size * row.model.weights() if decoding else row.model.flops(row.kind, row.shape[1])
            )
            share = ours.rate * need / results["limit"].rate
            self.figures[row.name][f"Guardbit {name}"]["share_of_limit"] = share
            cells = [row.name if name == "fp32" else "", name, f"{ours.rate:.0f}", f"{share:.0%}"]
            cells += [f"{ours.rate / results['Guardbit fp32'].rate:.2f}"]
            memories = [f"{ours.peak_memory_bytes / 1e9:.2f}"]
            like = name.removeprefix("llm-")
            for peer in (results.get(f"{mode} {like}") for mode in ("eager", "compiled")):
                whole = peer is not None and peer.step == ours.step
                mark = "" if whole else "*"
                cells.append(
                    f"{peer.rate:.0f}{mark} ({ours.rate / peer.rate:.2f}x)" if peer else ""
                )
                memories += [f"{peer.peak_memory_bytes / 1e9:.2f}"] if peer and whole else []
            yield [*cells, " / ".join(memories)]

    def steps(self, rows: list[Row]) -> None:
        head = ["Work", "Format", "Tokens/s", "Of the limit", "x our fp32", "Eager", "Compiled"]
        lines = (line for row in rows for line in self.step_lines(row))
        table([*head, "GB: ours / eager / compiled"], lines)

    def variants(self, row: Row) -> None:
        recipes = ["fp32", "fp32,matmul=e5m4", "fp8", "mxfp8", "nf4", "llm-int8", "nvfp4"]
        recipes += ["fp8-delayed", "mxfp8-ceil", "deepseek-v3,accumulate=fp32"]
        recipes += [f"bf16-mixed,{entry}" for entry in ENTRIES]
        contenders = {f"`{recipe}`": self.ours(row, recipe) for recipe in recipes}
        contenders["`fp32 --observe 1`"] = self.ours(row, "fp32", "--observe=1")
        alone = self.ours(row, "fp32", threads=1).works * self.args.threads
        contenders[f"`fp32`, {len(alone)} one-thread runs side by side"] = Contender(alone)
        results = self.race(f"variants of {row.name}", contenders, 3)
        base = results["`fp32`"].rate
        lines = ([name, f"{r.rate:.0f}", f"{r.rate / base:.2f}"] for name, r in results.items())
        table([row.name, "Tokens/s", "x `fp32`"], lines)

    def product_line(self, name: str, m: int, n: int, k: int, layout: str) -> list[str]:
        contenders = {"Guardbit": self.kernel("gemm", m, n, k, layout)}
        for library in ("oneDNN", "OpenBLAS"):
            make = partial(peers.sgemm, library, m, n, k, layout, self.args.threads)
            contenders[library] = Contender([steps(make)])
        contenders["peak"] = self.kernel("peak", least_steps=0)
        label = f"{name}, {m} x {n} x {k}"
        ours, *others, peak = (r.rate / 1e9 for r in self.race(label, contenders, 0.9).values())
        rates = [f"{rate:.0f}" for rate in (ours, *others)]
        return [label, *rates, f"{ours / max(others):.2f}", f"{ours / peak:.0%}"]

    def products(self, model: Model) -> None:
        (inner, width), vocabulary = model.linears()[-1], model.config.vocab_size
        shapes = [
            ("attention's output", 1024, width, model.heads_width(), "NT"),
            ("MLP up", 1024, inner, width, "NT"),
            ("MLP down", 1024, width, inner, "NT"),
            ("input gradient", 1024, width, inner, "NN"),
            ("weight gradient", inner, width, 1024, "TN"),
            ("head", 256, vocabulary, width, "NT"),
            ("head's input gradient", 256, width, vocabulary, "NN"),
            ("LoRA's first factor", 1024, RANK, inner, "NT"),
        ]
        head = ["GFLOP/s, m x n x k", "Guardbit", "oneDNN", "OpenBLAS", "x the better", "Of peak"]
        table(head, (self.product_line(*shape) for shape in shapes))

    def kernels(self) -> None:
        one: Callable[[str], Contender] = partial(self.kernel, threads=1)
        contenders = {"PyTorch's cast to e5m2": Contender([steps(peers.cast_to_e5m2)])}
        for name in ("e5m2", "e4m3", "e3m2", "e5m4", "e7m12"):
            contenders[f"rounding to {name}"] = one(f"round/{name}")
        contenders["`accumulate=h100`, a multiply-add"] = one("sums/accumulate=h100")
        results = self.race("kernels", contenders, 0.7)
        lines = ([name, f"{1e9 / r.rate:.2f}"] for name, r in results.items())
        table(["On one thread", "ns an element"], lines)


def describe(args: argparse.Namespace) -> dict[str, str]:
    command = [args.build / "bench/kernels", "--benchmark_filter=^peak", "--benchmark_format=json"]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    output = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": names[0] if names else os.uname().machine,
        "Guardbit": json.loads(output)["context"]["device"],
        "PyTorch": torch.__version__,
        "transformers": transformers.__version__,
    }


def measure(args: argparse.Namespace, bench: Bench) -> None:
    sources = {"SmolLM2": HERE / "smollm2-135m.json", "GPT-2": HERE / "gpt2.json"}
    if args.model:
        sources = {Path(args.model).name: args.model}
    parts = [bench.model(name, source, args.fraction) for name, source in sources.items()]
    whole = bench.model(*next(iter(sources.items())))
    short, long = (4, 256), (1, 2048)
    rows = [Row(whole, "LoRA", short)]
    rows += [Row(m, k, s) for m in parts for k in ("LoRA", "full") for s in (short, long)]
    if not args.model:
        rows.append(Row(bench.model("`tiny`", HERE / "tiny.json"), "full", (8, 128)))
    rows += [Row(parts[0], "evaluation", short), Row(whole, "decoding", (1, 32))]
    del rows[1]  # The first row again, or a part of it.
    chosen = [row for row in rows if args.rows.lower() in row.name.lower()]
    if not chosen:
        sys.exit(f"--rows: none has {args.rows!r} in its name: {'; '.join(r.name for r in rows)}")

    if "steps" in args.only:
        bench.steps(chosen)
    if "variants" in args.only:
        bench.variants(Row(parts[0], "LoRA", short))
    if "products" in args.only:
        bench.products(whole)
    if "kernels" in args.only:
        bench.kernels()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a config.json, a folder or a hub id; only its shape is used")
    add("--fraction", type=positive, default=6, help="most rows take 1/N of the model [6]")
    add("--threads", type=positive, default=2, help="[2]")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the tables to make")
    add("--rows", default="", help="only the steps with this in their name")
    add("--patience", type=positive, default=1, help="time each contender N times as long [1]")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--build", type=Path, default=Path("build"))
    add("--json", type=Path, help="[bench.json in the build folder]")
    args = parser.parse_args()

    machine = describe(args)
    print("; ".join(f"{key}: {value}" for key, value in machine.items()))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        try:
            measure(args, bench)
        except (OSError, ValueError, RuntimeError) as error:
            sys.exit(f"bench: {error}")
        finally:
            report = {"machine": machine, "results": bench.figures}
            (args.json or args.build / "bench.json").write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
