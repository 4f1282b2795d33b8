"""SageAttention (arXiv 2410.02367, 2505.11594): 8-bit and 4-bit attention need smoothed keys."""

from common import arguments, evaluate, show

args = arguments(__doc__)


def divergence(entries: str) -> str:
    return f"{evaluate(args, f'bf16-mixed,{entries}', reference='bf16-mixed')['kl']:.4f}"


show(
    [
        ("KL from bf16, int8 Q and K", divergence("attention.query=int8,attention.key=int8"), ""),
        (
            "With smoothed keys",
            divergence("attention.query=int8,attention.key=int8/smooth"),
            "almost no loss",
        ),
        ("All four operands in NVFP4", divergence("attention=nvfp4"), ""),
        ("With smoothed keys", divergence("attention=nvfp4/smooth"), "less loss"),
    ]
)
