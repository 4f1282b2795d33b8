"""Lion (Chen et al., 2023) as an optimizer's rule of one's own, with 8-bit momentum.

python examples/lion.py TEXT_FILE
"""

import sys

import guardbit
from guardbit import Tensor


class Lion(guardbit.Rule):
    state = ("momentum",)

    def step(
        self, w: Tensor, g: Tensor, m: Tensor, *, lr: float, weight_decay: float
    ) -> tuple[Tensor, Tensor]:
        direction = (0.9 * m + 0.1 * g).sign()
        return w * (1 - lr * weight_decay) - lr * direction, 0.99 * m + 0.01 * g


if __name__ == "__main__":
    run = guardbit.train(
        model="tiny",
        data=sys.argv[1],
        steps=20,
        optimizer=Lion(),
        lr=3e-4,
        precision="bf16-mixed,moments=int8",
    )
    print(f"loss {run['loss']:.4f}")
