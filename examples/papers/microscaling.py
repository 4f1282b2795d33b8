"""Recipes for MXFP8 (arXiv 2506.08027), and for MXFP4 in backward (arXiv 2502.20586)."""

import tempfile

import guardbit
from common import arguments, gaps, show, training

args = arguments(__doc__)


def in_backward(name: str) -> str:
    return f"matmul.dgrad={name},matmul.wgrad={name}"


def bias(name: str) -> str:
    """The part of the gradient's error that the mean of many roundings would still have."""
    flags = {key: training(args, 1)[key] for key in ("model", "data", "seq_len", "batch")}
    with tempfile.TemporaryDirectory() as out:
        found = guardbit.diagnose(
            precision=f"fp32,{in_backward(name)}", batches=1, out=out, **flags
        )
    return f"{found['gradient_error' if found['bias'] is None else 'bias']:.1%}"


unbiased = "mxfp4/unbiased/hadamard64"
recipes = ["mxfp8", "mxfp8-ceil", *(f"bf16-mixed,{in_backward(f)}" for f in ("mxfp4", unbiased))]
losses = gaps(args, ["bf16-mixed", *recipes], steps=300, lr=1e-3)
show(
    [
        ("Loss above bf16's, MXFP8 with OCP's scale", losses[0], "can diverge"),
        ("With the scale rounded up", losses[1], "as bf16"),
        ("MXFP4 in backward, to nearest", losses[2], "worse"),
        ("Unbiased and rotated", losses[3], "nearly as bf16"),
        ("The gradient's bias, MXFP4 to nearest", bias("mxfp4"), "biased"),
        ("Unbiased and rotated", bias(unbiased), "none"),
    ]
)
