"""What the check runs. It needs only Python's standard library, and a Python process of its own
does whatever needs PyTorch."""

import argparse
import functools
import importlib.util
import json
import math
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .runner import Check, Failure, Runner, Skipped, require

BENCH = Path(__file__).resolve().parents[1]
STAGES = ["timing", "selftest", "step", "training", "exact", "python", "benchmark", "nccl"]
STAGES += ["rerun", "instruction", "compiled", "sanitizer"]

LLAMA_LIKE = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768}
SMALL = {**LLAMA_LIKE, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 320}
MODELS: dict[str, dict[str, Any]] = {
    # Between them: both fused head sizes, the plain kernel, biases, a norm per head, odd sizes.
    "qwen2": {**SMALL, "model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {**SMALL, "model_type": "qwen3", "head_dim": 128},
    "gpt2": {"model_type": "gpt2", "n_embd": 60, "n_head": 3, "n_layer": 2, "vocab_size": 301},
    "neox": {
        "model_type": "gpt_neox",
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 320,
    },
    "llama": {**SMALL, "model_type": "llama", "num_key_value_heads": 2},
    # Qwen2.5-0.5B's shape.
    "large": {
        **LLAMA_LIKE,
        "model_type": "qwen2",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}
LORA = ("--lora-rank", "8", "--lora-alpha", "16")
RUNS: list[tuple[str, tuple[str, ...], list[str]]] = [
    ("qwen2", (), ["fp32", "tf32", "bf16-mixed", "bf16-true", "fp16-mixed"]),
    ("qwen2", LORA, ["bf16-mixed", "fp16-mixed", "int8", "nf4", "llm-int8"]),
    ("llama", (), ["fp8", "mxfp8", "mxfp4", "nvfp4", "bf16-true,update=stochastic"]),
    ("llama", (), ["fp8-delayed", "mxfp8-ceil", "deepseek-v3", "w8a8"]),
    ("llama", LORA, ["fp8", "w4a8"]),
    ("qwen2", (), ["bf16-mixed,attention=e4m3/row/smooth,softmax=flash"]),
    ("qwen2", (), ["bf16-mixed,matmul=int4/block32/fp16/zeropoint/mse/reuse"]),
    ("qwen2", ("--optimizer", "muon"), ["bf16-mixed,moments.first=e4m3/block64/stochastic"]),
    ("qwen2", ("--optimizer", "sgd"), ["bf16-mixed"]),
    ("neox", (), ["bf16-mixed"]),
    ("qwen3", (*LORA, "--lora-dropout", "0.1"), ["bf16-mixed", "fp16-mixed"]),
    ("gpt2", (), ["fp32", "bf16-mixed"]),
    ("gpt2", ("--lora-rank", "1"), ["int8"]),
]
# For each compute capability, the model of its tensor cores and a wrong one.
CORES = {
    "8.0": ("a100", "h100"),
    "8.9": ("ada", "h100"),
    "9.0": ("h100", "a100"),
    "10.0": ("b200", "a100"),
}
# Both sides give the median of the timed steps, and the memory that their pool has reserved.
WARM_UP, TIMED = 3, 10


def distance(a: list[float], b: list[float]) -> float:
    return math.sqrt(sum((x - y) ** 2 for x, y in zip(a, b, strict=True)) / len(a))


@dataclass
class Training:
    summary: dict[str, Any]
    losses: list[float]
    seconds: list[float]
    folder: Path


@dataclass
class Speed:
    tokens_per_second: float
    peak_memory_bytes: int

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s in {self.peak_memory_bytes / 2**30:.1f} GiB"


class Checker:
    def __init__(self, runner: Runner, options: argparse.Namespace, work: Path) -> None:
        self.run, self.check, self.options, self.work = runner.run, runner.check, options, work
        for name, config in MODELS.items():
            (work / name).mkdir()
            self.config(name).write_text(json.dumps(config))
        if options.config:
            shutil.copy(options.config, self.config("large"))
        draw = random.Random(1)
        words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(200)]
        self.data = work / "text.txt"
        self.data.write_text(" ".join(draw.choices(words, k=60_000)))
        self.speed, self.losses = functools.cache(self._speed), functools.cache(self._losses)

    def config(self, model: str) -> Path:
        return self.work / model / "config.json"

    def guardbit(self, *flags: object, under: Iterable[object] = ()) -> Any:
        return json.loads(self.run([*under, self.options.program, *flags, "--json"]))

    def train(self, model: str, *flags: object, under: Iterable[object] = ()) -> Training:
        """It saves no weights, unless a flag gives their dtype."""
        out = Path(tempfile.mkdtemp(dir=self.work)) / "run"
        common = ["--model", self.config(model), "--data", self.data, "--out", out]
        common += [] if "--dtype" in flags else ["--no-weights"]
        summary = self.guardbit("train", *common, *flags, under=under)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        return Training(summary, [x["loss"] for x in steps], [x["seconds"] for x in steps], out)

    def train_small(
        self, model: str, *flags: object, steps: int = 24, under: Iterable[object] = ()
    ) -> Training:
        shape = ["--seq-len", 150, "--batch", 4, "--micro-batch", 2, "--steps", steps]
        return self.train(model, *shape, "--lr", "1e-3", "--threads", 1, *flags, under=under)

    def timed_work(self, precision: str, rank: int) -> list[object]:
        shape = ["--batch", self.options.batch, "--seq-len", self.options.seq_len]
        return [*shape, "--device", "cuda", "--precision", precision, "--lora-rank", rank]

    def _speed(self, precision: str, rank: int) -> Speed:
        run = self.train("large", *self.timed_work(precision, rank), "--steps", WARM_UP + TIMED)
        tokens = self.options.batch * self.options.seq_len
        require(run.losses[-1] < run.losses[0], f"the loss does not fall: {run.losses}")
        return Speed(
            tokens / statistics.median(run.seconds[WARM_UP:]), run.summary["peak_memory_bytes"]
        )

    def timing(self) -> None:
        self.check({"bf16-mixed, full": lambda: str(self.speed("bf16-mixed", 0))})

    def selftest(self) -> None:
        self.check({"selftest": lambda: str(self.guardbit("selftest", "--device", "cuda"))})

    def in_python(self, *words: object) -> str:
        code = f"import runpy, sys; sys.path.insert(0, {str(BENCH)!r}); "
        code += "runpy.run_module('gpu.in_python', run_name='__main__')"
        return self.run([sys.executable, "-c", code, *words], limit=200).strip()

    def step(self) -> None:
        shape = (self.config("large"), min(self.options.batch, 4), self.options.seq_len)
        self.check({"whole steps against PyTorch": partial(self.in_python, "step", *shape)})

    def python(self) -> None:
        self.check(
            {f"Python: {x}": partial(self.in_python, x) for x in ("tensors", "module", "autocast")}
        )

    def sanitizer(self) -> None:
        sanitizer = shutil.which("compute-sanitizer")

        def check_under(tool: str, model: str | None) -> str:
            if sanitizer is None:
                raise Skipped("compute-sanitizer is not on the PATH")
            log = self.work / f"{tool}-{model}.log"
            under = [sanitizer, "--tool", tool, "--error-exitcode", 1, "--log-file", log]
            if tool != "memcheck":
                under += ["--kernel-name", "kns=guardbit"]
            try:
                if model is None:
                    self.guardbit("selftest", "--device", "cuda", under=under)
                else:
                    flags = [
                        "--device",
                        "cuda",
                        "--precision",
                        "fp8" if model == "llama" else "bf16-mixed",
                    ]
                    self.train_small(model, *flags, steps=1, under=under)
            except Failure as failure:
                raise Failure(f"{failure}\n{log.read_text()[:3000]}") from None
            return log.read_text().splitlines()[-1].strip("= ")

        checks = {"memcheck of selftest": partial(check_under, "memcheck", None)}
        for tool in ("memcheck", "racecheck", "synccheck"):
            for model in ("qwen2", "qwen3", "gpt2", "llama"):
                checks[f"{tool} of {model}"] = partial(check_under, tool, model)
        self.check(checks, together=len(checks))

    def _losses(self, model: str, flags: tuple[str, ...], recipe: str, device: str) -> list[float]:
        return self.train_small(model, *flags, "--precision", recipe, "--device", device).losses

    def against_cpu(self, model: str, flags: tuple[str, ...], precision: str) -> str:
        losses = partial(self.losses, model, flags)
        exact = losses("fp64", "cpu")
        allowed = 1e-10 if precision == "fp64" else 4 * distance(losses(precision, "cpu"), exact)
        found = distance(losses(precision, "cuda"), exact)
        return require(found <= allowed, f"{found:.2e} from fp64, of {allowed:.2e} allowed")

    def training(self) -> None:
        self.check(
            {
                " ".join([model, precision, *flags]): partial(
                    self.against_cpu, model, flags, precision
                )
                for model, flags, precisions in RUNS
                for precision in ["fp64", *precisions]
            },
            together=12,
        )

    def same_as_gpu(self, core: str, other: str) -> str:
        def fingerprint(accumulate: str, under: Iterable[object] = ()) -> str:
            flags = ["--device", "cuda", "--precision", f"bf16-mixed,accumulate={accumulate}"]
            return str(
                self.train_small("qwen2", *flags, steps=4, under=under).summary["fingerprint"]
            )

        own = ["env", "GUARDBIT_CUDA_MMA=1"]
        # The scalar model on the host, with subnormals and overflow.
        only = ["--filter", f"accumulate={core} of bf16"]
        self.guardbit("selftest", "--device", "cuda", *only, under=own)
        # The run on the instruction names the other model, so it can agree only by not using one.
        model, gpu, wrong = fingerprint(core), fingerprint(other, own), fingerprint(other)
        return require(model == gpu != wrong, f"{core} {model}, GPU {gpu}, {other} {wrong}")

    def instruction(self) -> None:
        def check() -> str:
            gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            query = [
                "nvidia-smi",
                f"--id={gpu}",
                "--query-gpu=compute_cap",
                "--format=csv,noheader",
            ]
            capability = self.run(query).strip() if shutil.which("nvidia-smi") else "unknown"
            if capability not in CORES:
                raise Skipped(f"there is no model of compute capability {capability}")
            return self.same_as_gpu(*CORES[capability])

        self.check({"the model of the tensor cores against mma.sync": check})

    def same_bits(self, model: str, flags: tuple[str, ...]) -> str:
        runs = [
            self.train_small(model, *flags, "--device", "cuda", *more)
            for more in ([], [], ["--recompute"])
        ]
        prints = {run.summary["fingerprint"] for run in runs}
        same = len(prints) == 1 and all(run.losses == runs[0].losses for run in runs)
        return require(same, f"fingerprints {sorted(prints)}")

    def inference(self) -> str:
        model = self.train_small("qwen2", "--device", "cuda", "--dtype", "fp32").folder / "model"
        text = self.work / "short.txt"
        text.write_text(self.data.read_text()[:2000])

        def results(device: str) -> tuple[list[int], list[float]]:
            flags = ["--model", model, "--precision", "fp64", "--device", device]
            prompt = ["--prompt", "the", "--max-tokens", 80, "--temperature", 0]
            sample = self.guardbit("generate", *flags, *prompt)
            loss = self.guardbit("eval", *flags, "--data", text, "--seq-len", 150)["loss"]
            return sample["ids"], [loss, *sample["logprobs"]]

        (ids, numbers), (cpu_ids, cpu_numbers) = results("cuda"), results("cpu")
        require(ids == cpu_ids, "the GPU and the CPU generate different tokens")
        found = distance(numbers, cpu_numbers)
        return require(found <= 1e-10, f"{len(ids)} equal tokens, and {found:.2e} apart in fp64")

    def rerun(self) -> None:
        checks: dict[str, Check] = {"eval and generate": self.inference}
        for model, flags, precisions in RUNS:
            words = (*flags, "--precision", precisions[-1])
            checks[" ".join(["same bits:", model, *words])] = partial(self.same_bits, model, words)
        self.check(checks)

    def same_as_cpu(self, model: str, *flags: object) -> str:
        on_gpu = self.train_small(model, *flags, "--device", "cuda", "--exact", steps=6)
        # It says which step and tensor differ, which a fingerprint cannot.
        self.guardbit("replay", on_gpu.folder, "--threads", 1)
        runs = (on_gpu, self.train_small(model, *flags, steps=6))
        prints = {run.summary["fingerprint"] for run in runs}
        return require(len(prints) == 1, f"fingerprints {sorted(prints)}")

    def exact_at_full_size(self) -> str:
        shape = ["--device", "cuda", "--exact", "--batch", 1, "--seq-len", self.options.seq_len]
        on_gpu = self.train("large", *shape, "--steps", 4)
        self.guardbit("replay", on_gpu.folder, "--step", 2)
        return f"the CPU's bits, at {on_gpu.summary['tokens_per_second']:,.0f} tokens/s"

    def exact(self) -> None:
        checks: dict[str, Check] = {
            "exact selftest": lambda: str(self.guardbit("selftest", "--device", "cuda", "--exact"))
        }
        for model, flags, precisions in RUNS:
            for precision in precisions:
                checks[" ".join(["exact:", model, precision, *flags])] = partial(
                    self.same_as_cpu, model, *flags, "--precision", precision
                )
        self.check(checks)
        self.check({"exact: the large model": self.exact_at_full_size})

    def on_mesh(self, model: str, *flags: object, fsdp: int, tp: int) -> Training:
        """Over NCCL, even on one rank. With too few GPUs the ranks share one, through sockets."""
        ranks, gpus = fsdp * tp, len(self.run(["nvidia-smi", "-L"]).splitlines())
        under = ["env", "NCCL_DEBUG=WARN", "NCCL_DEBUG_FILE=/dev/stderr"]
        under += [f"GUARDBIT_SHARE_GPU={int(gpus < ranks or ranks == 1)}"]
        under += ["GUARDBIT_RANKS=1"] if ranks == 1 else []
        mesh = ["--device", "cuda", "--fsdp", fsdp, "--tp", tp, "--timeout", 45]
        return self.train_small(model, *flags, *mesh, steps=8, under=under)

    def same_on_mesh(self, model: str, *flags: object, fsdp: int, tp: int = 1) -> str:
        sharded = self.on_mesh(model, *flags, fsdp=fsdp, tp=tp)
        if tp == 1:
            plain = self.train_small(model, *flags, "--device", "cuda", steps=8)
        else:
            plain = self.on_mesh(model, *flags, fsdp=1, tp=tp)
        prints = {run.summary["fingerprint"] for run in (sharded, plain)}
        same = len(prints) == 1 and sharded.losses == plain.losses
        return require(same, f"fingerprints {sorted(prints)}, last loss {sharded.losses[-1]:.4f}")

    def split_in_fp64(self) -> str:
        split = self.on_mesh("llama", "--precision", "fp64", fsdp=1, tp=2)
        exact = self.train_small("llama", "--precision", "fp64", steps=8)
        found = distance(split.losses, exact.losses)
        return require(found <= 1e-10, f"{found:.2e} from one CPU rank")

    def split_exactly(self) -> str:
        split = self.on_mesh("gpt2", "--exact", fsdp=1, tp=3)
        return str(self.guardbit("replay", split.folder, "--threads", 1))

    def nccl(self) -> None:
        quantised = (*LORA, "--precision", "fp16-mixed,frozen=int8")
        checks: dict[str, Check] = {
            "NCCL 1x1 as without it": partial(self.same_on_mesh, "qwen2", fsdp=1),
            "NCCL 2x1 as one rank": partial(self.same_on_mesh, "qwen2", fsdp=2),
            "NCCL 2x1, int8 LoRA": partial(self.same_on_mesh, "llama", *quantised, fsdp=2),
            "NCCL 1x2 in fp64": self.split_in_fp64,
            "NCCL 1x3, exact, as one CPU rank": self.split_exactly,
            "NCCL 2x2 as 1x2": partial(self.same_on_mesh, "llama", *quantised, fsdp=2, tp=2),
        }
        self.check(checks, together=3)

    def race(self, rank: int, lead: float, *torch_flags: str) -> str:
        """Guardbit must be `lead` times as fast as PyTorch, in less memory."""
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
            raise Skipped(f"{sys.executable} lacks PyTorch, transformers or PEFT")
        command = [sys.executable, BENCH / "torch_step.py", *self.timed_work("bf16-mixed", rank)]
        command += ["--config", self.config("large"), "--warmup", WARM_UP, "--steps", TIMED]
        ours, said = (
            self.speed("bf16-mixed", rank),
            json.loads(self.run([*command, *torch_flags], 300)),
        )
        theirs = Speed(said["tokens_per_second"], said["peak_memory_bytes"])
        ratio = ours.tokens_per_second / theirs.tokens_per_second
        is_leaner = ours.peak_memory_bytes < theirs.peak_memory_bytes
        return require(ratio >= lead and is_leaner, f"{ratio:.2f}x: {ours}, against {theirs}")

    def fp8_against_bf16(self) -> str:
        fp8, bf16 = self.speed("fp8", 0), self.speed("bf16-mixed", 0)
        ratio = fp8.tokens_per_second / bf16.tokens_per_second
        return require(ratio > 1, f"{ratio:.2f}x: {fp8}, against {bf16}")

    def benchmark(self) -> None:
        races: dict[str, Check] = {
            "fp8 against bf16": self.fp8_against_bf16,
            "full, against eager PyTorch": partial(self.race, 0, 1.2),
            "LoRA, against eager PyTorch": partial(self.race, 16, 1.2),
        }
        self.check(races, together=1)

    def compiled(self) -> None:
        self.check({"full, against torch.compile": partial(self.race, 0, 1, "--compile")})
