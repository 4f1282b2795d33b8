"""Qiu and Yao (arXiv 2510.04212): a shared maximum biases flash attention's bf16 result.

The rows are made to be like those that they blame: two scores share the maximum, the others lie far
below it, and a feature of the values is mostly negative. Their exploding loss is not reproduced.
"""

import guardbit
import numpy as np
from common import arguments, show

rng = np.random.default_rng(0)
heads = max(16, int(256 * arguments(__doc__, needs_text=False).scale))


def mean_error(softmax: str, is_shared: bool) -> str:
    """In steps of bf16, which are 2^-6 between 2 and 4."""
    q, k = np.zeros((heads, 1, 64)), np.zeros((heads, 64, 64))
    top = rng.uniform(1, 4, (heads, 1))
    q[..., 0], k[..., 0] = 8, top - rng.uniform(12, 14, (heads, 64))
    k[:, :2, 0] = top - rng.uniform(0.1, 1, (heads, 1)) * [0, not is_shared]
    v = rng.normal(-3.5, 0.25, k.shape)
    v[:, :2] += 1
    inputs = [guardbit.tensor(guardbit.round(x, "bf16")) for x in (q, k, v)]
    with guardbit.autocast(f"bf16-mixed,softmax={softmax}"):
        found = guardbit.attention(*inputs).numpy()
    with guardbit.autocast("fp64"):
        return f"{np.mean(found - guardbit.attention(*inputs).numpy()) * 64:+.2f}"


show(
    [
        ("Mean error in bf16's steps, one maximum", mean_error("flash", False), "no bias"),
        ("With a shared maximum", mean_error("flash", True), "a negative bias"),
        ("With that maximum shifted", mean_error("flash-shifted", True), "cured"),
    ]
)
