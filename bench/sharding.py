"""What sharding costs in speed and saves in memory on the CPU, beside PyTorch's FSDP2."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
ROWS, LENGTH = 4, 256  # For each data rank.
TP_RECIPES = {
    "LoRA, `fp32`": ["--precision=fp32", "--lora-rank=8"],
    "LoRA, `int8`": ["--precision=int8", "--lora-rank=8"],
    "Full, `bf16-mixed`": ["--precision=bf16-mixed"],
}


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        # A letter is a token, so every row is full.
        letters = random.Random(0).choices("abcdefgh ", k=16 * ROWS * LENGTH + 1)
        (folder / "text.txt").write_text("".join(letters))

    def guardbit(self, command: str, flags: list[str], program: str | None = None) -> Any:
        inputs = [f"--model={self.args.config}", f"--data={self.folder / 'text.txt'}"]
        words = [program or self.args.guardbit, command, *inputs, *flags, "--json"]
        return json.loads(output_of(words))

    def train(self, flags: list[str], program: str | None = None) -> Any:
        out = Path(tempfile.mkdtemp(dir=self.folder))
        summary = self.guardbit("train", ["--threads=1", *flags, f"--out={out}"], program)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        summary["rate"] = statistics.median(s["tokens"] / s["seconds"] for s in steps[1:])
        # A rank's file is exactly what it holds between steps: its weights and their moments.
        summary["held"] = max(f.stat().st_size for f in out.glob("checkpoints/*/rank-*"))
        shutil.rmtree(out)
        return summary

    def pytorch(self, flags: list[str]) -> float:
        meet = Path(tempfile.mkdtemp(dir=self.folder), "meet")
        command = [sys.executable, str(HERE / "torch_fsdp.py"), f"--config={self.args.config}"]
        command += [*flags, f"--batch={ROWS}", f"--meet={meet}", "--ranks=2"]
        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(output_of, [[*command, f"--rank={rank}"] for rank in range(2)])
        return float(json.loads(first)["tokens_per_second"])

    def speed(self) -> None:
        job = ["--lora-rank=8", f"--seq-len={LENGTH}", f"--steps={self.args.steps + 1}"]
        ours = [*job, "--precision=fp32", f"--micro-batch={ROWS}"]
        apart = sharded = peer = 0.0
        # Other work on the machine only ever slows a turn down, so each gets its best.
        for _ in range(self.args.rounds):
            with ThreadPoolExecutor(2) as pool:
                runs = pool.map(self.train, [[*ours, f"--batch={ROWS}"]] * 2)
            apart = max(apart, sum(run["rate"] for run in runs))
            sharded = max(sharded, self.train([*ours, f"--batch={2 * ROWS}", "--fsdp=2"])["rate"])
            peer = max(peer, self.pytorch(job))
        print("| LoRA in fp32, one thread a process | Tokens/s | `--fsdp 2` over it |")
        print("|---|---|---|")
        print(f"| Guardbit, `--fsdp 2` | {sharded:.0f} | |")
        print(f"| Guardbit, two separate runs side by side | {apart:.0f} | {sharded / apart:.2f} |")
        print(f"| PyTorch FSDP2 over gloo, 2 ranks | {peer:.0f} | {sharded / peer:.2f} |\n")

    def tp(self) -> None:
        # SmolLM2's 3 key-value heads cannot be halved. Heads half as large again keep its widths.
        config = json.loads(self.args.config.read_text())
        if config["num_key_value_heads"] == 3:
            config |= {"num_attention_heads": 6, "num_key_value_heads": 2}
        (self.folder / "config.json").write_text(json.dumps(config))
        job = [f"--model={self.folder / 'config.json'}", f"--seq-len={LENGTH}", f"--batch={ROWS}"]
        job.append(f"--steps={self.args.steps + 1}")
        sides = {"`--tp 2`": (["--tp=2"], None), "One rank, two threads": (["--threads=2"], None)}
        if self.args.against:
            sides[f"`--tp 2` of {self.args.against}"] = (["--tp=2"], self.args.against)
        print(f"| Tokens/s, and a rank's peak | {' | '.join(sides)} |")
        print("|---" * (1 + len(sides)) + "|")
        for name, recipe in TP_RECIPES.items():
            rounds = [
                [self.train([*job, *recipe, *mesh], program) for mesh, program in sides.values()]
                for _ in range(self.args.rounds)
            ]
            best = [max(runs, key=lambda run: run["rate"]) for runs in zip(*rounds, strict=True)]
            cells = [f"{run['rate']:.0f}, {run['peak_memory_bytes'] / 1e6:.0f} MB" for run in best]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        print()

    def memory(self) -> None:
        print("| Full training | Held between steps | x one rank | Peak | x one rank | `plan` |")
        print("|---|---|---|---|---|---|")
        one = None
        for mesh in self.args.meshes:
            flags = ["--batch=4", "--micro-batch=1", "--seq-len=128", "--steps=2"]
            fsdp, tp = mesh.split("x")
            flags += [f"--fsdp={fsdp}", f"--tp={tp}"]
            run, planned = self.train(flags), self.guardbit("plan", flags)["bytes_per_rank"]
            one = one or run
            held, peak = run["held"], run["peak_memory_bytes"]
            print(
                f"| {mesh} | {held / 1e9:.2f} GB | {held / one['held']:.2f} "
                f"| {peak / 1e9:.2f} GB | {peak / one['peak_memory_bytes']:.2f} "
                f"| {planned / 1e9:.2f} GB ({planned / peak - 1:+.0%}) |"
            )


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guardbit", default="build/guardbit")
    parser.add_argument("--config", type=Path, default=HERE / "smollm2-135m.json")
    parser.add_argument("--only", choices=["speed", "tp", "memory"])
    parser.add_argument("--against", metavar="PROGRAM", help="another build, to time its --tp too")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender takes")
    parser.add_argument("--meshes", nargs="+", default=["1x1", "4x1"], metavar="FSDPxTP")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for table in [args.only] if args.only else ["speed", "tp", "memory"]:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
