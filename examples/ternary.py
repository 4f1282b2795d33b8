"""Two ternary quantisers train SmolLM2's LoRA beside NVFP4: python ternary.py TEXT_FILE STEPS"""

import sys

import guardbit as gb
import numpy as np

# Each keeps the signs of the large values: by the whole weight's spread, and by each row's.
gb.define_format("fore", function=lambda x: np.sign(x) * (abs(x) > 0.6 * (s := x.std())) * 1.2 * s)
gb.define_format("back", function=lambda x: np.sign(x) * (abs(x) > (s := x.std(1)[:, None])) * s)
model = gb.load("HuggingFaceTB/SmolLM2-135M", lora_rank=8)
ids = model.encode(open(sys.argv[1], encoding="utf-8").read(50_000))
found = gb.compare(
    model=model, data=[ids[i : i + 65] for i in range(0, len(ids) - 65, 64)], seeds=1,
    loss=lambda m, row: gb.cross_entropy(m(row[:-1]), row[1:]), steps=int(sys.argv[2]),
    precision=["nvfp4", "bf16-mixed,matmul.forward.weight=fore,matmul.dgrad.grad=back"],
)  # fmt: skip
print(*(f"{row['loss']:.2f}  {row['recipe']}" for row in found["recipes"]), sep="\n")
