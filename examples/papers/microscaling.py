"""Recipes for MXFP8 (arXiv 2506.08027), and for MXFP4 in backward (arXiv 2502.20586)."""

from common import arguments, gaps, show


def in_backward(name: str) -> str:
    return f"bf16-mixed,matmul.dgrad={name},matmul.wgrad={name}"


rows = {
    "mxfp8": ("Loss above bf16's, MXFP8 with OCP's scale", "can diverge"),
    "mxfp8-ceil": ("With the scale rounded up", "as bf16"),
    in_backward("mxfp4"): ("MXFP4 in backward, to nearest", "worse"),
    in_backward("mxfp4/unbiased/hadamard64"): ("Unbiased and rotated", "nearly as bf16"),
}
found = gaps(arguments(__doc__), ["bf16-mixed", *rows], steps=300, lr=1e-3)
show([(what, gap, theirs) for (what, theirs), gap in zip(rows.values(), found, strict=True)])
