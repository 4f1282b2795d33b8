"""Checks the CUDA back end on a real GPU, or packs that check for a machine that has one.

It needs only Python's standard library, and PyTorch for the benchmark's other side. It goes on past
a failure, so that one run shows every fault. docs/cuda.md describes the stages.
"""

import argparse
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODULE = "libguardbit-cuda.so"
NCCL_MODULE = "libguardbit-nccl.so"
# The other machine has its own C library and CUDA Toolkit.
NOT_BUNDLED = re.compile(r"lib(c|m|dl|rt|pthread|resolv|cuda|cudart|cublasLt|nccl)\.so")

LLAMA_LIKE = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768}
SMALL = {**LLAMA_LIKE, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 320}
MODELS: dict[str, dict[str, Any]] = {
    # Between them: both fused head sizes, the plain kernel, biases, a norm per head, odd sizes.
    "qwen2": {**SMALL, "model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {**SMALL, "model_type": "qwen3", "head_dim": 128},
    "gpt2": {"model_type": "gpt2", "n_embd": 60, "n_head": 3, "n_layer": 2, "vocab_size": 301},
    "llama": {**SMALL, "model_type": "llama", "num_key_value_heads": 2},
    "qwen2.5-0.5b": {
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
    ("qwen3", (*LORA, "--lora-dropout", "0.1"), ["bf16-mixed", "fp16-mixed"]),
    ("gpt2", (), ["fp32", "bf16-mixed"]),
    ("gpt2", ("--lora-rank", "1"), ["int8"]),
]
# For each compute capability, the model of its tensor cores and a wrong one.
CORES = {"8.0": ("a100", "h100"), "9.0": ("h100", "a100")}
BATCH, LENGTH = 16, 1024
GEMM_RATE = """
import time, torch
x = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
for repeats in (5, 50):
    start = time.perf_counter()
    for _ in range(repeats):
        x @ x.T
    torch.cuda.synchronize()
print(repeats * 2 * 8192**3 / (time.perf_counter() - start))
"""


def flops_per_token(lora_rank: int) -> int:
    """Of the benchmark's products, with nothing counted twice. LoRA's own are under 3%."""
    c = MODELS["qwen2.5-0.5b"]
    width, layers = c["hidden_size"], c["num_hidden_layers"]
    kv_width = width // c["num_attention_heads"] * c["num_key_value_heads"]
    block = 2 * width + 2 * kv_width + 3 * c["intermediate_size"]
    weights = width * (layers * block + c["vocab_size"])
    return int((4 if lora_rank else 6) * weights + 6 * layers * width * LENGTH)


class Failure(Exception):
    pass


def require(holds: bool, report: str) -> str:
    if not holds:
        raise Failure(report)
    return report


def run(command: Iterable[object], environment: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    output = (done.stderr[-2000:] + done.stdout[-4000:]).strip()
    require(done.returncode == 0, f"exit {done.returncode} from {' '.join(words)}\n{output}")
    return done.stdout


def distance(a: list[float], b: list[float]) -> float:
    return math.sqrt(sum((x - y) ** 2 for x, y in zip(a, b, strict=True)) / len(a))


@dataclass
class Training:
    summary: dict[str, Any]
    losses: list[float]
    folder: Path


class Checker:
    def __init__(self, program: Path, work: Path, compiled: bool) -> None:
        self.compiled = compiled
        self.program = program
        self.work = work
        self.failures = 0
        self.environment = dict(os.environ)
        if (HERE / "lib").is_dir():
            toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64"
            folders = [str(HERE / "lib"), os.environ.get("LD_LIBRARY_PATH"), str(toolkit)]
            self.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        for name, config in MODELS.items():
            (work / name).mkdir()
            self.config(name).write_text(json.dumps(config))
        draw = random.Random(1)
        words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(200)]
        self.data = work / "text.txt"
        self.data.write_text(" ".join(draw.choices(words, k=60_000)))

    def config(self, model: str) -> Path:
        return self.work / model / "config.json"

    def guardbit(self, *flags: object, under: Iterable[object] = ()) -> Any:
        output = run([*under, self.program, *flags, "--json"], self.environment)
        return json.loads(output)

    def train(self, model: str, *flags: object, under: Iterable[object] = ()) -> Training:
        out = Path(tempfile.mkdtemp(dir=self.work)) / "run"
        common = ["--model", self.config(model), "--data", self.data, "--out", out]
        summary = self.guardbit("train", *common, *flags, under=under)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        return Training(summary, [json.loads(line)["loss"] for line in lines], out)

    def train_small(
        self, model: str, *flags: object, steps: int = 24, under: Iterable[object] = ()
    ) -> Training:
        shape = ["--seq-len", 150, "--batch", 4, "--micro-batch", 2, "--steps", steps]
        return self.train(model, *shape, "--lr", "1e-3", "--threads", 1, *flags, under=under)

    def check(self, checks: dict[str, Callable[[], str]], together: int = 8) -> None:
        def attempt(name: str) -> tuple[bool, str]:
            start = time.monotonic()
            try:
                passed, report = True, checks[name]()
            except Exception as error:  # noqa: BLE001 - the next check must still run.
                passed, report = False, str(error)
            return passed, f"{name} ({time.monotonic() - start:.0f} s): {report}"

        with ThreadPoolExecutor(together) as pool:
            for passed, line in pool.map(attempt, checks):
                self.failures += not passed
                print("ok  " if passed else "FAIL", line, flush=True)

    def selftest(self) -> None:
        self.check({"selftest": lambda: str(self.guardbit("selftest", "--device", "cuda"))})

    def sanitizer(self) -> None:
        sanitizer = shutil.which("compute-sanitizer")
        if sanitizer is None:
            print("skip sanitizer: compute-sanitizer is not on the PATH")
            return

        def check_under(tool: str, model: str | None) -> str:
            log = self.work / f"{tool}-{model}.log"
            under = [sanitizer, "--tool", tool, "--error-exitcode", 1, "--log-file", log]
            if tool != "memcheck":
                under += ["--kernel-name", "kns=guardbit"]
            try:
                if model is None:
                    self.guardbit("selftest", "--device", "cuda", under=under)
                else:
                    self.train_small(model, "--device", "cuda", steps=1, under=under)
            except Failure as failure:
                raise Failure(f"{failure}\n{log.read_text()[:3000]}") from None
            return log.read_text().splitlines()[-1].strip("= ")

        checks = {"memcheck of selftest": partial(check_under, "memcheck", None)}
        for tool in ("memcheck", "racecheck", "synccheck"):
            for model in ("qwen2", "qwen3", "gpt2"):
                checks[f"{tool} of {model}"] = partial(check_under, tool, model)
        self.check(dict(checks), together=len(checks))

    def against_cpu(self, model: str, flags: tuple[str, ...], precision: str) -> str:
        def losses(recipe: str, device: str) -> list[float]:
            return self.train_small(model, *flags, "--precision", recipe, "--device", device).losses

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
            together=min(os.cpu_count() or 1, 12),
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
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=compute_cap", "--format=csv,noheader"]
        capability = run(query).strip() if shutil.which("nvidia-smi") else "unknown"
        if capability not in CORES:
            print(f"skip instruction: there is no model of compute capability {capability}")
            return
        core, other = CORES[capability]
        self.check({f"accumulate={core} as mma.sync": partial(self.same_as_gpu, core, other)})

    def same_bits(self, model: str, flags: tuple[str, ...]) -> str:
        runs = [
            self.train_small(model, *flags, "--device", "cuda", *more)
            for more in ([], [], ["--recompute"])
        ]
        prints = {run.summary["fingerprint"] for run in runs}
        same = len(prints) == 1 and all(run.losses == runs[0].losses for run in runs)
        return require(same, f"fingerprints {sorted(prints)}")

    def inference(self) -> str:
        model = self.train_small("qwen2", "--device", "cuda").folder / "model"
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
        checks: dict[str, Callable[[], str]] = {"eval and generate": self.inference}
        for model, flags, _ in RUNS:
            checks[" ".join(["same bits:", model, *flags])] = partial(self.same_bits, model, flags)
        self.check(checks)

    def same_as_cpu(self, model: str, *flags: object) -> str:
        on_gpu = self.train_small(model, *flags, "--device", "cuda", "--exact", steps=6)
        # It says which step and tensor differ, which a fingerprint cannot.
        self.guardbit("replay", on_gpu.folder, "--threads", 1)
        runs = (on_gpu, self.train_small(model, *flags, steps=6))
        prints = {run.summary["fingerprint"] for run in runs}
        return require(len(prints) == 1, f"fingerprints {sorted(prints)}")

    def exact_at_full_size(self) -> str:
        shape = ["--device", "cuda", "--exact", "--batch", 1, "--seq-len", LENGTH]
        on_gpu = self.train("qwen2.5-0.5b", *shape, "--steps", 4, "--dtype", "bf16")
        self.guardbit("replay", on_gpu.folder, "--step", 2)
        shutil.rmtree(on_gpu.folder)
        return f"the CPU's bits, at {on_gpu.summary['tokens_per_second']:,.0f} tokens/s"

    def exact(self) -> None:
        checks: dict[str, Callable[[], str]] = {
            "exact selftest": lambda: str(self.guardbit("selftest", "--device", "cuda", "--exact"))
        }
        for model, flags, precisions in RUNS:
            for precision in precisions:
                checks[" ".join(["exact:", model, precision, *flags])] = partial(
                    self.same_as_cpu, model, *flags, "--precision", precision
                )
        self.check(checks)
        self.check({"exact: Qwen2.5-0.5B": self.exact_at_full_size})

    def on_mesh(self, model: str, *flags: object, fsdp: int, tp: int) -> Training:
        """Over NCCL, even on one rank. With too few GPUs the ranks share one, through sockets."""
        ranks, gpus = fsdp * tp, len(run(["nvidia-smi", "-L"]).splitlines())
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
        checks: dict[str, Callable[[], str]] = {
            "NCCL 1x1 as without it": partial(self.same_on_mesh, "qwen2", fsdp=1),
            "NCCL 2x1 as one rank": partial(self.same_on_mesh, "qwen2", fsdp=2),
            "NCCL 2x1, int8 LoRA": partial(self.same_on_mesh, "llama", *quantised, fsdp=2),
            "NCCL 1x2 in fp64": self.split_in_fp64,
            "NCCL 1x3, exact, as one CPU rank": self.split_exactly,
            "NCCL 2x2 as 1x2": partial(self.same_on_mesh, "llama", *quantised, fsdp=2, tp=2),
        }
        self.check(checks, together=3)

    def race(self, rank: int) -> str:
        shape = ["--device", "cuda", "--precision", "bf16-mixed", "--lora-rank", rank]
        shape += ["--batch", BATCH, "--seq-len", LENGTH]
        ours = self.train("qwen2.5-0.5b", *shape, "--steps", 22)
        shutil.rmtree(ours.folder)
        torch_step = [sys.executable, HERE / "torch_step.py", *shape, "--warmup", 3, "--steps", 10]
        torch_step += ["--config", self.config("qwen2.5-0.5b")]
        sides = {"Guardbit": ours.summary, "PyTorch": json.loads(run(torch_step))}
        if self.compiled:
            sides["torch.compile"] = json.loads(run([*torch_step, "--compile"]))
        rate = {name: side["tokens_per_second"] for name, side in sides.items()}
        memory = {name: side["peak_memory_bytes"] / 2**30 for name, side in sides.items()}
        report = f"{rate['Guardbit'] / rate['PyTorch']:.2f}x eager" + "".join(
            f"\n       {name:14}{rate[name]:9,.0f} tokens/s{memory[name]:6.1f} GiB"
            f"{rate[name] * flops_per_token(rank) / self.gemm_rate:5.0%} of the GEMM rate"
            f" of {self.gemm_rate / 1e12:.0f} TFLOP/s"
            for name in sides
        )
        leaner = memory["Guardbit"] < memory["PyTorch"]
        return require(rate["Guardbit"] >= 1.2 * rate["PyTorch"] and leaner, report)

    @cached_property
    def gemm_rate(self) -> float:
        return float(run([sys.executable, "-c", GEMM_RATE]))

    def benchmark(self) -> None:
        races: dict[str, Callable[[], str]] = {
            "Qwen2.5-0.5B, full": partial(self.race, 0),
            "Qwen2.5-0.5B, LoRA": partial(self.race, 16),
        }
        self.check(races, together=1)


def check_gpu(program: Path, stages: list[str], compiled: bool) -> int:
    with tempfile.TemporaryDirectory() as work:
        checker = Checker(program, Path(work), compiled)
        try:
            checker.train_small("gpt2", "--device", "cuda", steps=1)
        except Failure as failure:
            if str(failure).startswith("exit 2 "):
                print(str(failure).partition("\n")[2], file=sys.stderr)
                return 2
        for stage in stages:
            getattr(checker, stage)()
    print(f"{checker.failures} checks failed." if checker.failures else "Every check passed.")
    return 1 if checker.failures else 0


def bundle(program: Path, archive: Path) -> int:
    module = program.parent / "ops" / "cuda" / MODULE
    if not module.exists():
        print(f"{module} is missing. Install the CUDA Toolkit and build again.", file=sys.stderr)
        return 2
    files = {"bin/guardbit": program, f"lib/guardbit/{MODULE}": module}
    if (nccl := program.parent / "dist" / NCCL_MODULE).exists():
        files[f"lib/guardbit/{NCCL_MODULE}"] = nccl
    files |= {name: HERE / name for name in ("gpu_check.py", "torch_step.py")}
    for name, path in re.findall(r"(\S+) => (/\S+)", run(["ldd", program, module])):
        if not NOT_BUNDLED.match(name):
            files[f"lib/{name}"] = Path(path)
    with tarfile.open(archive, "w:gz", dereference=True, compresslevel=3) as packed:
        for name, path in files.items():
            packed.add(path, f"guardbit-gpu-check/{name}")
    print(f"{archive}: {archive.stat().st_size / 1e6:.0f} MB. On the machine with the GPU:")
    print(f"  tar xf {archive.name} && python3 guardbit-gpu-check/gpu_check.py")
    return 0


def main() -> int:
    stages = ["selftest", "sanitizer", "instruction", "training", "rerun", "exact", "nccl"]
    stages.append("benchmark")
    bundled = HERE / "bin" / "guardbit"
    built = bundled if bundled.exists() else HERE.parent / "build" / "guardbit"
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=stages, default=stages, help="stages to run")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--bundle", type=Path, metavar="FILE.tar.gz", help="pack, and do not run")
    parser.add_argument("--program", type=Path, default=built, help="the guardbit to check")
    options = parser.parse_args()
    if options.bundle:
        return bundle(options.program, options.bundle)
    return check_gpu(options.program, options.only, options.compile)


if __name__ == "__main__":
    sys.exit(main())
