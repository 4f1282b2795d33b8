"""Stochastic rounding for bf16 (arXiv 2502.20566): no fp32 copy, and no loss of accuracy."""

import guardbit
from common import SMOLLM2, arguments, gaps, show

args = arguments(__doc__)
stochastic = "bf16-true,update=stochastic,moments=bf16/stochastic"
# Updates are lost when they are small beside their weights.
nearest, drawn = gaps(args, ["bf16-mixed", "bf16-true", stochastic], steps=150, lr=5e-5)
mixed, pure = (
    sum(guardbit.plan(model=SMOLLM2, precision=recipe)["memory"].values())
    for recipe in ("bf16-mixed", stochastic)
)
show(
    [
        ("Loss above mixed precision's, to nearest", nearest, "worse"),
        ("With stochastic rounding", drawn, "as good or better"),
        ("Memory saved on SmolLM2, by plan", f"{1 - pure / mixed:.0%}", "up to 30%"),
    ]
)
