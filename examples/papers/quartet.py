"""Quartet II (arXiv 2601.22813): what each way of rounding to NVFP4 costs on normal numbers."""

from typing import Any

import guardbit
import numpy as np
from common import arguments, show

rng = np.random.default_rng(0)


def ms_eden(x: Any) -> Any:
    """Codes round to nearest. Each 128 values' scales then undo the shrinkage, at random."""
    blocks = x.reshape(-1, 8, 16)
    outer = abs(x).max() / (6 * 256)
    scales = guardbit.round(abs(blocks).max(-1, keepdims=True) / (6 * outer), "e4m3")
    codes = guardbit.round(blocks / np.maximum(scales * outer, 1e-30), "e2m1")
    kept = (blocks * codes * scales * outer).sum((1, 2), keepdims=True)
    correction = (blocks**2).sum((1, 2), keepdims=True) / np.maximum(kept, 1e-30)
    scales = guardbit.round(scales * correction, "e4m3/stochastic/saturate")
    return (codes * scales * outer).reshape(x.shape)


guardbit.define_format("ms-eden", function=ms_eden)
rows = 16 * max(1, int(64 * arguments(__doc__, needs_text=False).scale))
x = rng.standard_normal((rows, 1024), dtype=np.float32)
published = {
    "nvfp4": "9.0",
    "nvfp4/block16x16": "12.4",
    "nvfp4/4over6": "7.6",
    "nvfp4/unbiased": "23.5",
    "ms-eden/hadamard128": "under half of 23.5",
}
show(
    [
        (
            f"Squared error x 1000, {name}",
            f"{np.mean((guardbit.round(x, name) - x) ** 2) * 1e3:.1f}",
            figure,
        )
        for name, figure in published.items()
    ]
)
