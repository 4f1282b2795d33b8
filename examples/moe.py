"""A small transformer with a mixture of experts, which learns to count in steps.

python examples/moe.py fp16-mixed
mpirun -n 3 python examples/moe.py fp16-mixed 3    # The same results, on three ranks.
"""

import sys
from typing import Any

import guardbit
import numpy as np
from guardbit import Tensor, nn

TOKENS, WIDTH, HEADS, EXPERTS, CHOSEN = 32, 32, 4, 4, 2


class Expert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        return self.down(guardbit.gelu(self.up(x), approximate="none"))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, WIDTH)
        scores, chosen = self.router(rows).topk(CHOSEN)
        gates, total = scores.softmax(-1), guardbit.tensor(np.zeros(rows.shape))
        for number, expert in enumerate(self.experts):
            token, slot = np.nonzero(chosen == number)
            if len(token) > 0:
                total = total.index_add(0, token, expert(rows[token]) * gates[token, slot, None])
        return total.reshape(x.shape)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Any:
        q, k, v = (
            layer(x).reshape(*x.shape[:2], HEADS, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        y = guardbit.attention(guardbit.rope(q), guardbit.rope(k), v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.attention = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.second_norm, self.mixture = nn.RMSNorm(WIDTH, 1e-5), Mixture()

    def forward(self, x: Tensor) -> Tensor:
        x = guardbit.add_residual(x, self.attention(self.first_norm(x)))
        return guardbit.add_residual(x, self.mixture(self.second_norm(x)))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = (
            nn.RMSNorm(WIDTH, 1e-5),
            nn.Linear(WIDTH, TOKENS, bias=False, logits=True),
        )

    def forward(self, ids: Any) -> Any:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss(net: Net, rows: Any) -> Tensor:
    return guardbit.cross_entropy(net(rows[:, :-1]).reshape(-1, TOKENS), rows[:, 1:].ravel())


# Each item is two rows, which count from one start in steps of 1 and of 3.
DATA = [(start + np.outer([1, 3], np.arange(17))) % TOKENS for start in range(TOKENS)]

if __name__ == "__main__":
    precision, ranks = [*sys.argv[1:], None, None][:2]
    run = guardbit.train(
        model=Net(),
        loss=loss,
        data=DATA,
        batch=3,
        steps=60,
        lr=0.01,
        precision=precision,
        fsdp=ranks,
    )
    print(f"loss {run['loss']:.4f}, fingerprint {run['fingerprint']}, in {run.out}")
