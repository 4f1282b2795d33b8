"""8-bit Muon (arXiv 2509.23106): momentum in linear blocks trains as momentum in fp32 does."""

import guardbit
from common import arguments, gaps, show, training

args = arguments(__doc__)
recipes = ["bf16-mixed", "bf16-mixed,moments.first=int8/block1024"]
(gap,) = gaps(args, recipes, steps=150, optimizer="muon", lr=0.01)
wide, narrow = (
    guardbit.plan(precision=recipe, optimizer="muon", **training(args, 150))["memory"]["moments"]
    for recipe in recipes
)
show(
    [
        ("Loss above that with fp32 momentum", gap, "the same"),
        ("Optimizer state saved", f"{1 - narrow / wide:.0%}", "up to 62%"),
    ]
)
