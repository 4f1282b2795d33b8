"""Adam on a model in fp16. The loss is NaN from the second step on.

python -m guardbit.torch examples/pytorch/fp16_adam.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(5):
    x, labels = torch.randn(16, 32).half(), torch.randint(4, (16,))
    loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step + 1}: loss {loss.item():.4f}")
