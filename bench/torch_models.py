"""A PyTorch model's training step under Guardbit's recipes and `watch`, beside PyTorch's own fp32.

Prints a Markdown table. docs/explanation/performance.md gives the method.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from turns import Contender, program, race

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "build" / "python"))

KINDS = ["PyTorch fp32", "fp16-mixed", "bf16-mixed", "mxfp4", "watch", "torchao mxfp4"]


def with_torchao(model: Any) -> None:
    """Its emulated MX layer, with fp4 operands in all three products and fp32 around them."""
    import torch

    del sys.modules["torchao"]
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common import KernelPreference

    settings = (
        *[torch.float4_e2m1fn_x2] * 3,
        32,
        KernelPreference.EMULATED,
        config.MXFP8Dim0CastKernelChoice.TORCH,
        config.MXFP8Dim1CastKernelChoice.TORCH,
        config.ScaleCalculationMode.FLOOR,
        False,
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, w=module.weight: mx_mm.apply(x, w, *settings)


def train(kind: str, rows: int, length: int) -> None:
    """For ever, with a line for each step."""
    import guardbit
    import guardbit.torch
    import torch
    from torch_step import build_model

    torch.manual_seed(0)
    model = build_model(HERE / "smollm2-135m.json", "fp32", 0, "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    block: Any = contextlib.nullcontext()
    if kind == "watch":
        block = guardbit.torch.watch(model)
    elif kind.startswith("torchao"):
        with_torchao(model)
    elif not kind.startswith("PyTorch"):
        block = guardbit.autocast(kind, model)
    with block:
        while True:
            ids = torch.randint(model.config.vocab_size, (rows, length))
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(rows * length, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=10, help="for each contender")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--only", nargs="+", choices=KINDS[1:], default=KINDS[1:])
    parser.add_argument("--train", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train, args.rows, args.length)
    print("| Step | Tokens/s | Time, of PyTorch's fp32 | Peak memory |\n|---|---|---|---|")
    # In pairs, since all at once would not fit in memory.
    for kind in args.only:
        words = [sys.executable, __file__, "--rows", args.rows, "--length", args.length, "--train"]
        pair = {
            name: Contender([program([*words, name], args.threads)]) for name in (KINDS[0], kind)
        }
        with tempfile.TemporaryDirectory() as scratch:
            results = race(pair, Path(scratch), args.seconds)
        for name in pair if kind == args.only[0] else [kind]:
            result, ratio = results[name], results[KINDS[0]].rate / results[name].rate
            memory = f"{result.peak_memory_bytes / 1e9:.1f} GB"
            print(f"| {name} | {result.rate:.0f} | {ratio:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
