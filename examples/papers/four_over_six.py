"""Four over six (arXiv 2512.02010): two scales to choose from narrow NVFP4's gap in perplexity."""

from common import arguments, evaluate, show

args = arguments(__doc__)
plain = evaluate(args, "bf16-mixed")["perplexity"]
usual, chosen = (
    evaluate(args, f"bf16-mixed,matmul={name}")["perplexity"] - plain
    for name in ("nvfp4", "nvfp4/4over6")
)
show(
    [
        ("SmolLM2's perplexity in bf16", f"{plain:.2f}", ""),
        ("Gap with NVFP4 weights and activations", f"{usual:+.2f}", ""),
        ("Gap with four over six", f"{chosen:+.2f}", ""),
        ("The gap is smaller by", f"{1 - chosen / usual:.1%}", "up to 19.9%"),
    ]
)
