"""What telemetry adds to a step, and the time and memory that diagnose takes."""

import argparse
import json
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path

from sharding import HERE, output_of


def step_times(command: list[str], out: Path, observe: int, steps: int) -> list[float]:
    output_of([*command, f"--out={out}", "--overwrite", f"--observe={observe}", f"--steps={steps}"])
    return [json.loads(line)["seconds"] for line in (out / "metrics.jsonl").open()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guardbit", default="build/guardbit")
    parser.add_argument("--config", type=Path, default=HERE / "smollm2-135m.json")
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=3, help="of steps, one of each observed")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "text.txt"), Path(folder, "run")
        data.write_text("".join(random.Random(0).choices("abcdefgh ", k=1 << 14)))
        flags = [f"--model={args.config}", f"--data={data}", f"--precision={args.precision}"]
        flags += ["--threads=2"]

        # The second has a tolerance that the recipe misses, so that it has to search.
        for more in ([], ["--tolerance=0.005"]):
            start = time.monotonic()
            found = json.loads(output_of([args.guardbit, "diagnose", *flags, *more, "--json"]))
            memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
            name, seconds = " ".join(more) or "with its defaults", time.monotonic() - start
            print(f"diagnose {name}: {seconds:.0f} s, {memory / 1e9:.1f} GB")
            print(f"  {found['passes']} passes of {found['tokens']} tokens. {found['finding']}")
        flags += ["--seq-len=256"]

        # Observed and plain steps take turns in one run, so that the machine's drift hits both.
        train = [args.guardbit, "train", *flags]
        train += [f"--batch={args.batch}", f"--lora-rank={args.lora_rank}"]
        mixed = step_times(train, out, 2, 2 * args.pairs + 1)
        off = statistics.median(step_times(train, out, 0, args.pairs + 1)[1:])
    between, observed = statistics.median(mixed[2::2]), statistics.median(mixed[1::2])
    print(f"a step with no --observe: {off:.2f} s; between observed ones: {between:.2f} s")
    print(f"an observed step: {observed:.2f} s, {observed / between - 1:+.0%}")


if __name__ == "__main__":
    main()
