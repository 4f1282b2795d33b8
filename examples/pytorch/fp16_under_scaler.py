"""A new head is trained on a half base, under a gradient scaler. PyTorch refuses its gradients.

python -m guardbit.torch examples/pytorch/fp16_under_scaler.py
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
base, head = nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 4)
model = nn.Sequential(base, nn.GELU(), head).to(device, torch.float16)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
scaler = torch.amp.GradScaler(device)

for step in range(5):
    x, labels = torch.randn(16, 32, device=device), torch.randint(4, (16,), device=device)
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step + 1}: loss {loss.item():.4f}")
