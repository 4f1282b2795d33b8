"""Fine-tuning in bf16 at a small rate. Nothing fails, and hardly a weight moves.

python -m guardbit.torch examples/pytorch/bf16_erased_updates.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
x, labels = torch.randn(16, 32).bfloat16(), torch.randint(4, (16,))
start = nn.utils.parameters_to_vector(model.parameters())

for _ in range(50):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()

moved = nn.utils.parameters_to_vector(model.parameters()) != start
print(f"{moved.float().mean():.0%} of the weights have moved")
