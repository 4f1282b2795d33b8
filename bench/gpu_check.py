"""Checks the CUDA back end on a real GPU, or packs that check for a machine that has one.

It goes on past a failure, so that one run shows every fault, and takes the most telling stages
first. It exits 0 if all passed, 1 after a failure, and 3 if time ran out.
docs/how-to/cuda.md describes the stages.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from gpu import bundle
from gpu.runner import Failure, Runner
from gpu.stages import STAGES, Checker

HERE = Path(__file__).resolve().parent


def check_gpu(options: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as work:
        environment = bundle.environment(options.program, options.package, Path(work))
        runner = Runner(options.seconds, options.out, environment)
        checker = Checker(runner, options, Path(work))
        try:
            checker.train_small("gpt2", "--device", "cuda", steps=1)
        except (Failure, TimeoutError) as failure:
            # There is no GPU to check. Any other failure is for the stages to show.
            if str(failure).startswith("exit 2 "):
                print(str(failure).partition("\n")[2], file=sys.stderr)
                return 2
        for stage in options.only:
            runner.stage = stage
            getattr(checker, stage)()
    return runner.conclude()


def main() -> int:
    is_bundled = (HERE / "guardbit").is_dir()
    package = HERE / "guardbit" if is_bundled else HERE.parent / "build/python/guardbit"
    program = package / "bin/guardbit" if is_bundled else HERE.parent / "build/guardbit"
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STAGES, default=STAGES, help="the stages to run, in order")
    add("--seconds", type=float, default=540, help="the deadline for all of them [540]")
    add("--out", type=Path, default=Path("gpu-check.jsonl"), help="gets a line as each check ends")
    add("--config", type=Path, help="the large model's config.json [Qwen2.5-0.5B's shape]")
    add("--batch", type=int, default=16, help="its rows in a timed step [16]")
    add("--seq-len", type=int, default=1024, help="its tokens in a row [1024]")
    add("--bundle", type=Path, metavar="FILE.tar.gz", help="pack the check, and do not run it")
    add("--program", type=Path, default=program, help="the guardbit to check")
    add("--package", type=Path, default=package, help="the folder of the Python package to check")
    options = parser.parse_args()
    if options.bundle:
        return bundle.pack(options.package, options.bundle)
    return check_gpu(options)


if __name__ == "__main__":
    sys.exit(main())
