"""DeepSeek-V3 (arXiv 2412.19437): Hopper's fp8 sums need promotion, and fp8 then trains as bf16."""

import guardbit
import numpy as np
from common import arguments, gaps, show

args = arguments(__doc__)
# Positive numbers, so that the sum grows and the cut terms all err one way.
a, b = guardbit.round(np.random.default_rng(0).uniform(size=(2, 64, 4096)), "e4m3")


def largest_error(accumulate: str) -> str:
    found = guardbit.matmul(a, b.T, f"fp32,matmul=e4m3,accumulate={accumulate}")
    return f"{np.max(abs(found / (a @ b.T) - 1)):.2%}"


(gap,) = gaps(args, ["bf16-mixed", "deepseek-v3,accumulate=fp32"], steps=300, lr=1e-3)
show(
    [
        ("Largest error of 4096 terms on an H100", largest_error("h100"), "nearly 2%"),
        ("Promoted every 128 terms", largest_error("h100/promote128"), ""),
        ("Loss above bf16's, with fp32 sums", gap, "under 0.25%"),
    ]
)
