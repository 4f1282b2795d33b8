"""Whole training steps on the CPU: Guardbit under each preset, beside PyTorch in fp32."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PRESETS = ["fp32", "bf16-mixed", "fp16-mixed", "int8"]

Figures = tuple[float, float]  # Tokens a second, and peak bytes.


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def shared_flags(args: argparse.Namespace) -> list[str]:
    names = ["lora_rank", "batch", "seq_len", "threads"]
    return [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in names]


def time_pytorch(args: argparse.Namespace) -> Figures:
    command = [sys.executable, str(HERE / "torch_step.py"), f"--config={args.config}"]
    result = json.loads(output_of([*command, f"--steps={args.steps}", *shared_flags(args)]))
    return result["tokens_per_second"], result["peak_memory_bytes"]


def time_guardbit(args: argparse.Namespace, preset: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "text.txt"), Path(folder, "run")
        # A letter is a token, so every row is full.
        letters = random.Random(0).choices("abcdefgh ", k=16 * args.batch * args.seq_len + 1)
        data.write_text("".join(letters))
        command = [args.guardbit, "train", f"--model={args.config}", f"--data={data}", "--json"]
        command += [f"--out={out}", f"--precision={preset}", f"--steps={args.steps + 1}"]
        summary = json.loads(output_of(command + shared_flags(args)))
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(step["seconds"] for step in steps[1:])
    return args.batch * args.seq_len / seconds, summary["peak_memory_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guardbit", default="build/guardbit")
    parser.add_argument("--config", type=Path, default=HERE / "smollm2-135m.json")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender takes")
    args = parser.parse_args()

    runs: dict[str, list[Figures]] = {}
    for _ in range(args.rounds):
        runs.setdefault("PyTorch fp32", []).append(time_pytorch(args))
        for preset in PRESETS:
            runs.setdefault(f"Guardbit {preset}", []).append(time_guardbit(args, preset))

    # Other work on the machine only ever slows a turn down, so each gets its best.
    best = {
        name: (max(r for r, _ in turns), max(m for _, m in turns)) for name, turns in runs.items()
    }
    peer_rate, peer_memory = best["PyTorch fp32"]
    print("| | Tokens/s | x PyTorch | x our fp32 | Peak memory | x PyTorch |")
    print("|---|---|---|---|---|---|")
    for name, (rate, memory) in best.items():
        print(
            f"| {name} | {rate:.0f} | {rate / peer_rate:.2f} "
            f"| {rate / best['Guardbit fp32'][0]:.2f} "
            f"| {memory / 1e9:.2f} GB | {memory / peer_memory:.2f} |"
        )


if __name__ == "__main__":
    main()
