"""fp16 for RL (arXiv 2510.26788): two engines that round in other orders agree better in fp16.

The two engines here are the plain softmax and flash attention's.
"""

from common import arguments, evaluate, show

args = arguments(__doc__)
bf16, fp16 = (
    evaluate(args, f"{preset},softmax=flash", reference=preset)["kl"]
    for preset in ("bf16-true", "fp16-true")
)
show(
    [
        ("KL between the engines in bf16", f"{bf16:.2e}", ""),
        ("In fp16", f"{fp16:.2e}", ""),
        ("Times smaller", f"{bf16 / fp16:.0f}", "about 24"),
    ]
)
