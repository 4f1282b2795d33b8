"""vLLM's fp8 cache (its blog, 2026-04-22): half the memory, but Hopper's sums fail on long rows.

This measures one query's attention, where they measure retrieval by a whole model.
"""

import guardbit
import numpy as np
from common import arguments, show

rng = np.random.default_rng(0)
keys = max(1024, int(131072 * arguments(__doc__, needs_text=False).scale))
q, k, v = (
    rng.normal(0, 1, (1, 1, 64)),
    rng.normal(0, 1, (1, keys, 64)),
    rng.normal(1, 1, (1, keys, 64)),
)


def attend(recipe: str) -> np.ndarray:
    with guardbit.autocast(recipe):
        return np.asarray(guardbit.attention(*map(guardbit.tensor, (q, k, v))).numpy())


def error(accumulate: str) -> str:
    found = attend(f"fp32,attention=e4m3/tensor,accumulate.attention={accumulate}")
    exact = attend("fp64")
    return f"{np.linalg.norm(found - exact) / np.linalg.norm(exact):.1%}"


narrow, wide = (
    guardbit.generate(model="tiny", prompt="Once", max_tokens=60, precision=recipe)["cache_bytes"]
    for recipe in ("bf16-mixed,cache=e4m3", "bf16-mixed")
)
show(
    [
        ("Memory of tiny's cache, of bf16's", f"{narrow / wide:.0%}", "50%"),
        (f"Error over {keys} keys, fp32 sums", error("fp32"), "91% retrieved"),
        ("With an H100's sums", error("h100"), "13% retrieved"),
        ("Promoted every 128 terms", error("h100/promote128"), "restored"),
    ]
)
